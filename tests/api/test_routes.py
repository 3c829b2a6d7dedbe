"""Converts each kind of tokenizer with random settings through random layouts, into transformers and llama.cpp."""

import json
import random
import subprocess
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.verification.runtimes.llama_cpp import start_server
from models import TinyGPT2

ROUTE_STEPS = ["hf", "gptmodel", "gptmodel-fast", "build-nanogpt", "mingpt", "openai", "llmc", "gguf", "load and save"]


def save_random_model(seed, kinds):
    """Save a model as `source`. Return the RNG, the tokenizer kind, the reference tokenizer and the settings."""
    rng = random.Random(seed)
    kind = kinds[seed % len(kinds)]
    tokenizer = tokenizer_zoo.save_tokenizer(kind, "source")
    ordinary_ids = range(tokenizer.size - 20, tokenizer.size - 10)
    settings = {
        "eos_token_id": rng.choice([rng.choice(ordinary_ids), rng.sample(ordinary_ids, 2)]),
        "pad_token_id": rng.choice([None, 0]),
        "resid_pdrop": rng.choice([0.0, 0.25]),
        "my_note": f"run {seed}",
    }
    tiny = TinyGPT2(seed, n_vocab=tokenizer.size + rng.choice([0, 0, 7]), n_ctx=64)
    tiny.save_hf("source", **settings, **tokenizer.config)
    return rng, kind, tokenizer, settings


def convert_through_random_layouts(rng, kind, length):
    path = "source"
    steps = [step for step in ROUTE_STEPS if step != "gguf" or kind not in tokenizer_zoo.UNSUPPORTED_BY_GGUF]
    for index, step in enumerate(rng.choices(steps, k=length)):
        if step == "load and save":
            path = gpt2port.save(gpt2port.load(path), f"{index}.pth").path
        else:
            path = gpt2port.convert(path, f"{index}/", to=step).path
    return path


def generate_completion(source, prompt, token_count):
    result = run_cli("generate", source, "--max-new-tokens", token_count, "--json", "--", prompt)
    return json.loads(result.stdout)["completions"][0]


@pytest.mark.parametrize("seed", range(len(tokenizer_zoo.KINDS)))
def test_random_route_preserves_ids_and_settings_in_transformers(seed):
    rng, kind, reference, settings = save_random_model(seed, tokenizer_zoo.KINDS)
    converted_path = convert_through_random_layouts(rng, kind, 3)
    gpt2port.convert(converted_path, "end", to="hf", prove=True)

    transformers = peers.require_module("transformers")
    model, tokenizer = (
        getattr(transformers, f"Auto{x}").from_pretrained("end") for x in ("ModelForCausalLM", "Tokenizer")
    )
    texts = reference.generate_texts(8, seed)
    assert [tokenizer(text).input_ids for text in texts] == [reference.encode(text) for text in texts]
    assert {key: getattr(model.config, key) for key in settings} == settings
    assert tokenizer.chat_template == reference.chat_template

    actual, prompt = generate_completion(converted_path, "the fox", 12), reference.encode_prompt("the fox")
    ids = torch.tensor([prompt])
    expected = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)[0].tolist()
    assert actual["prompt_ids"] == prompt
    assert prompt + actual["new_ids"] == (expected[:-1] if actual["reached_eos"] else expected)


@pytest.mark.parametrize("seed", range(len(tokenizer_zoo.KINDS)))
def test_gguf_after_random_route_runs_in_llama_cpp_or_is_refused(seed):
    peers.require_program("llama-server")
    rng, kind, _, _ = save_random_model(seed, tokenizer_zoo.KINDS)
    converted_path = convert_through_random_layouts(rng, kind, 1)
    if kind in tokenizer_zoo.UNSUPPORTED_BY_GGUF:
        assert_error(
            run_cli_expecting_error("convert", converted_path, "-o", "end.gguf"),
            "tokenizer_error",
            tokenizer_zoo.UNSUPPORTED_BY_GGUF[kind],
        )
    else:
        assert "llama.cpp" in str(gpt2port.convert(converted_path, "end.gguf", prove=True).verification.checks[-1])


def train_and_convert(kind, prompt, continuation):
    """Train a model to follow `prompt` with `continuation` and stop. Save it as `source`, and as out.gguf."""
    reference = tokenizer_zoo.save_tokenizer(kind, "source")
    torch.manual_seed(0)
    stop = reference.roles.get("sep", reference.encode("\\")[0])
    model = TinyGPT2(n_vocab=reference.size, n_ctx=64).build_hf_model(eos_token_id=stop, **reference.config)
    ids = torch.tensor([[*reference.encode_prompt(prompt + continuation), stop, *reference.encode_prompt("a")]])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(120):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("source")
    return reference, gpt2port.convert("source", "out.gguf")


def run_llama_simple(prompt, token_count):
    """Return the prompt as llama.cpp tokenized it, and its continuation."""
    command = [peers.require_program("llama-simple"), "-m", "out.gguf", "-n", str(token_count), prompt]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout.removesuffix("\n")


def test_character_model_generates_same_text_in_llama_cpp():
    train_and_convert("characters_meta", "Hello", " world, I am a fox!")
    actual = generate_completion("source", "Hello", 40)
    assert actual["reached_eos"] and actual["continuation"] == " world, I am a fox!"
    assert run_llama_simple("Hello", 40) == "Hello" + actual["continuation"]


def test_word_piece_model_generates_same_text_in_llama_cpp():
    peers.require_program("llama-server")
    reference, conversion = train_and_convert("wordpiece", "你好", "世界模型权重")
    actual = generate_completion("source", "你好", 40)
    assert actual["reached_eos"] and actual["continuation"] == " 世 界 模 型 权 重"

    # The server adds no token to a prompt that starts with an id, and the report says so.
    cls_id = reference.roles["cls"]
    assert any(f'[{cls_id}, "your text"]' in note for note in conversion.notes)
    with start_server(Path("out.gguf"), reference.size) as server:
        response = server.send_request("/completion", prompt=[cls_id, "你好"], n_predict=40, temperature=0)
    assert (response["content"], response["stop_type"]) == (actual["continuation"], "eos")

    # Given text alone, llama.cpp closes it with [SEP], and so continues another prompt.
    with_sep = generate_completion("source", "你好[SEP]", 3)
    assert run_llama_simple("你好", 3) == "[CLS] 你 好[SEP]" + with_sep["continuation"]


def test_gguf_without_tokenizer_is_refused(tiny):
    error = run_cli_expecting_error("convert", tiny.save_hf("source"), "-o", "out.gguf")
    assert_error(error, "tokenizer_error", "--tokenizer")
    assert "124M" not in str(error)
