"""A generation config in a GGUF and a Modelfile, checked in llama.cpp and Ollama against transformers."""

import json
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo as zoo
from assertions import assert_error, assert_has_note
from commands import run_cli_expecting_error
from gpt2port.verification.runtimes import llama_cpp
from gpt2port.verification.runtimes.ollama import start_server
from models import TinyGPT2

PROMPT = "the lazy dog"


def save_model(**generation_config):
    """Return a model that generates only letters, and its tokenizer, after saving both with `generation_config`."""
    tokenizer = zoo.save_tokenizer("bpe_pair", "source")
    model = TinyGPT2(n_vocab=tokenizer.size, n_ctx=128).build_hf_model(tie_word_embeddings=False)
    texts = [tokenizer.decode([token_id]) for token_id in range(tokenizer.size)]
    with torch.no_grad():
        model.lm_head.weight[[not (text.isascii() and text.isalpha()) for text in texts]] = 0
    model.save_pretrained("source")
    Path("source/generation_config.json").write_text(json.dumps(generation_config))
    return peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("source"), tokenizer


def generate_text(model, tokenizer, **options):
    prompt_ids = tokenizer.encode(PROMPT)
    return tokenizer.decode(model.generate(torch.tensor([prompt_ids]), **options)[0, len(prompt_ids) :])


@pytest.fixture(scope="module")
def ollama():
    peers.require_program("ollama")
    with start_server() as server:
        yield server


def test_llama_cpp_samples_from_transformers_distribution():
    peers.require_program("llama-server")
    model, tokenizer = save_model(do_sample=True, temperature=0.5, top_k=20, top_p=0.9, repetition_penalty=1.3)
    prompt_ids = tokenizer.encode(PROMPT)
    output = model.generate(
        torch.tensor([prompt_ids]), max_new_tokens=1, output_scores=True, return_dict_in_generate=True
    )
    expected = {index: value for index, value in enumerate(output.scores[0][0].softmax(-1).tolist()) if value}
    gpt2port.convert("source", "model.gguf", verify=False)
    with llama_cpp.start_server(Path("model.gguf"), tokenizer.size) as server:
        answer = server.send_request(
            "/completion", prompt=prompt_ids, n_predict=1, n_probs=100, post_sampling_probs=True
        )
    actual = {entry["id"]: entry["prob"] for entry in answer["completion_probabilities"][0]["top_probs"]}
    assert actual == pytest.approx(expected, abs=1e-3)
    assert answer["generation_settings"]["repeat_last_n"] == 128


@pytest.mark.parametrize("greedy_config", [{"do_sample": False}, {"temperature": 5.0, "top_p": 0.99}])
def test_ollama_generates_transformers_text_with_default_options(ollama, greedy_config):
    model, tokenizer = save_model(**greedy_config, repetition_penalty=1.5, max_new_tokens=10)
    expected = generate_text(model, tokenizer)
    assert expected != generate_text(model, tokenizer, repetition_penalty=1.0)
    gpt2port.convert("source", "output", to="ollama", prove=True)
    ollama.create_model(Path("output"))
    assert ollama.send_request("generate", prompt=PROMPT, options={"num_thread": 1})["response"] == expected


def test_ollama_reads_the_sampling_parameters_and_stop_strings(ollama):
    stop_strings = ["\nUser:", "\n\n", 'a "b"', " end "]
    save_model(do_sample=True, temperature=0.3, stop_strings=stop_strings, num_beams=4)
    report = gpt2port.convert("source", "output", to="ollama", verify=False)
    ollama.create_model(Path("output"))
    parameters = [line.split(None, 1) for line in ollama.send_request("show")["parameters"].splitlines()]
    assert [json.loads(value) for name, value in parameters if name == "stop"] == ["<|endoftext|>", *stop_strings]
    actual = {name: float(value) for name, value in parameters if name != "stop"}
    assert actual == {"num_ctx": 128, "repeat_penalty": 1, "temperature": 0.3, "top_k": 50, "top_p": 1, "min_p": 0}
    assert_has_note(report.notes, "generation_settings_omitted", "num_beams=4")


@pytest.mark.quick
def test_stop_string_that_could_end_its_modelfile_value_is_refused():
    save_model(stop_strings=['"""\nFROM other'])
    assert_error(run_cli_expecting_error("convert", "source", "--to", "ollama"), "incompatible_target", "stop_strings")


@pytest.mark.quick
def test_keys_in_config_json_apply_only_without_a_generation_config():
    save_model()
    config_path = Path("source/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"do_sample": True, "top_k": 7}))
    gpt2port.convert("source", "ignored", to="ollama", verify=False)
    assert "top_k" not in Path("ignored/Modelfile").read_text()
    Path("source/generation_config.json").unlink()
    gpt2port.convert("source", "applied", to="ollama", verify=False)
    assert "PARAMETER top_k 7\n" in Path("applied/Modelfile").read_text()
