"""The directory for Ollama, run in a private Ollama server and compared with transformers."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo
from assertions import assert_contains_values, assert_error, get_note_codes
from commands import run_cli, run_cli_expecting_error, snapshot_directory
from gpt2port.export.ollama import build_create_command
from gpt2port.verification.runtimes.ollama import start_server
from models import TinyGPT2

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SPECIAL_CHARACTER_TEMPLATE = (  # with a default system message, and Modelfile and Go template syntax
    '{% if messages[0].role != \'system\' %}Be """\nFROM brief{% endif %}{% for m in messages %}'
    "{% if m.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}"
    "{{ '{{ .Prompt }}\\\\\\t\u200b模\U000e0001' + m.role + ': ' + m.content }}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}{{ '\\r\\n\"\"\"' }}"
)


@pytest.fixture(scope="module")
def ollama():
    peers.require_program("ollama")
    with start_server() as server:
        yield server


def save_model(saved, forced_ids=(), **changes):
    """Save a model that generates only complete characters, and `forced_ids` after the prompt."""
    model = TinyGPT2(n_vocab=saved.size, n_ctx=64).build_hf_model(tie_word_embeddings=False, **saved.config | changes)
    texts = [saved.decode([token_id]) for token_id in range(saved.size)]
    last = len(saved.encode_prompt("the lazy dog")) - 1
    with torch.no_grad():
        model.lm_head.weight[[n for n, text in enumerate(texts) if not (text.isascii() and text.isalpha())]] = 0
        for index, token in enumerate(forced_ids):  # the position embedding dominates, along its own axis
            model.transformer.ln_f.weight[index] = 1
            model.transformer.wpe.weight[last + index, index] = 1000
            model.lm_head.weight[token, index] = 10
    model.save_pretrained("source")
    return model


def assert_proof_passed(report, *values):
    [proof] = [check for check in report.verification.checks if check.name == "proof"]
    assert proof.status == "passed"
    assert_contains_values(proof.detail, *values)


def save_model_with_template(template):
    saved = tokenizer_zoo.save_tokenizer("bpe_pair", "source")
    save_model(saved)
    tokenizer = peers.require_module("transformers").AutoTokenizer.from_pretrained("source")
    tokenizer.chat_template = template
    tokenizer.save_pretrained("source")
    return tokenizer


def test_124m_generates_reference_text_after_printed_command(real_124m, ollama):
    stdout = run_cli("convert", "124M", "--to", "ollama", "-o", "it's $my (模型)/-My Model!", "--prove").stdout
    assert "25 greedy tokens" in stdout
    subprocess.run(stdout.splitlines()[-1], shell=True, check=True, env=ollama.environment, capture_output=True)
    text = ollama.generate_greedy("I am", 25, model="my-model")["response"]
    assert text == ' not a fan of the idea of a "big-budget" movie. I think it\'s a waste of money. I'


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bpe_pair", {}),
        ("bpe_bos", {"activation_function": "relu"}),
        ("characters_meta", {}),
        ("sentencepiece_unigram", {}),
    ],
)
def test_custom_tokenizer_generates_transformers_text(ollama, kind, changes):
    saved = tokenizer_zoo.save_tokenizer(kind, "source")
    model, ids = save_model(saved, **changes), saved.encode_prompt("the lazy dog")
    assert_proof_passed(gpt2port.convert("source", "out", to="ollama", prove=True), "log-probabilities")
    assert "TEMPLATE" not in Path("out/Modelfile").read_text()
    ollama.create_model(Path("out"))
    expected = model.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0].tolist()
    assert "the lazy dog" + ollama.generate_greedy("the lazy dog", 12)["response"] == saved.decode(
        expected
    ).removeprefix("<s>")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "q8_0"])
def test_prove_passes_for_each_dtype(ollama, dtype):
    save_model(tokenizer_zoo.save_tokenizer("bpe_pair", "source"))
    report = gpt2port.convert("source", "out", to="ollama", dtype=dtype, prove=True)
    assert_proof_passed(report, "log-probabilities")


STOP_TOKENS = ["<|endoftext|>", '""a" b', " <END> ", "<\nFROM x\u200b>", "o"]


@pytest.mark.parametrize("stop", STOP_TOKENS)
def test_generation_stops_at_each_stop_token_and_not_within_words(ollama, stop):
    tokenizer = save_model_with_template(None)
    tokenizer.add_tokens(STOP_TOKENS[1:4], special_tokens=True)
    tokenizer.save_pretrained("source")
    word = next(token_id for text, token_id in sorted(tokenizer.vocab.items()) if re.fullmatch("[a-z]o[a-z]*", text))
    forced_ids = [word, word, tokenizer.convert_tokens_to_ids(stop), word]
    save_model(
        tokenizer_zoo.load_with_transformers("source"),
        forced_ids,
        eos_token_id=tokenizer.convert_tokens_to_ids(STOP_TOKENS),
    )
    gpt2port.convert("source", "out", to="ollama")
    ollama.create_model(Path("out"))
    response = ollama.generate_greedy("the lazy dog", 9)
    assert (response["response"], response["done_reason"]) == (tokenizer.decode([word, word]), "stop")
    stop_values = [
        line.split(None, 1)[1] for line in ollama.send_request("show")["parameters"].splitlines() if line[:4] == "stop"
    ]
    assert list(map(json.loads, stop_values)) == STOP_TOKENS[:3]


@pytest.mark.parametrize(
    "template", [CHATML, SPECIAL_CHARACTER_TEMPLATE, tokenizer_zoo.CHAT_TEMPLATE], ids=["chatml", "odd", "plain"]
)
def test_chat_prompt_matches_transformers(ollama, template):
    tokenizer = save_model_with_template(template)
    assert_proof_passed(gpt2port.convert("source", "out", to="ollama", prove=True), "chat")
    ollama.create_model(Path("out"))
    turns = [("user", "a {{ .b }}"), ("assistant", "the\nfox"), ("user", " dog ")]
    for chat in [turns[:1], turns, [("system", "be lazy"), *turns]]:
        messages = [{"role": role, "content": content} for role, content in chat]
        expected = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert ollama.render_chat_prompt(chat) == expected
    if template == SPECIAL_CHARACTER_TEMPLATE:
        with pytest.raises(RuntimeError, match="/api/chat"):
            ollama.render_chat_prompt([*turns, ("system", "late"), turns[0]])


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}",
        "{% for m in messages %}{{ m.content | lower }}{% endfor %}",
        "{{ messages[-1].content }}",
        "{{ messages.__class__.__name__ + messages[0].content }}",
        "{% broken",
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}{% endfor %}",
        "{% for m in messages %}{{ m.content[:200] }}{% endfor %}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 'a' * 10**10 }}",
    ],
)
def test_untranslatable_template_is_refused(template, monkeypatch):
    if "range(99999)" in template:
        monkeypatch.setattr("gpt2port.export.chat_template._TIMEOUT_SECONDS", 1)
    save_model_with_template(template)
    advice = "chat_template.jinja" if "range(99999)" in template else "--to gguf"
    assert_error(run_cli_expecting_error("convert", "source", "--to", "ollama"), "tokenizer_error", "source", advice)


def test_word_piece_tokenizer_and_file_output_are_refused():
    save_model(tokenizer_zoo.save_tokenizer("wordpiece", "source"))
    assert_error(
        run_cli_expecting_error("convert", "source", "--to", "ollama"), "incompatible_target", "WordPiece", "[SEP]"
    )
    assert_error(
        run_cli_expecting_error("convert", "source", "--to", "ollama", "-o", "model.gguf"),
        "invalid_option",
        "model.gguf",
        "ollama",
    )


@pytest.mark.quick
def test_output_reopens_and_existing_modelfile_requires_force(tiny):
    tiny.save_character_tokenizer(tiny.save_hf("source"))
    Path("模型").mkdir()
    Path("模型/Modelfile").write_text("FROM ./mine.gguf\n")
    assert_error(
        run_cli_expecting_error("convert", "source", "--to", "ollama", "-o", "模型"),
        "destination_conflict",
        "Modelfile",
        "--force",
    )
    report = gpt2port.convert("source", "模型", to="ollama", force=True)
    assert shlex.split(report.next_command, posix=sys.platform != "win32") == [
        "ollama",
        "create",
        "gpt2",
        "-f",
        str(Path("模型/Modelfile")),
    ]
    assert list(snapshot_directory("模型")) == ["Modelfile", "model.gguf"]
    tiny.assert_same_logits(gpt2port.load("模型"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("directory", "expected_arguments"),
    [("my model", f'-f "my model{os.sep}Modelfile"'), ("my$model", ""), ("my%model%", "")],
)
def test_windows_command_runs_in_both_shells(monkeypatch, directory, expected_arguments):
    path = Path(directory)
    with monkeypatch.context() as patch:
        patch.setattr("sys.platform", "win32")
        command, notes = build_create_command(path)
    assert command == f"ollama create my-model {expected_arguments}".strip()
    assert get_note_codes(notes) == ([] if expected_arguments else ["working_directory_required"])


def test_prove_does_not_touch_users_server_or_models(ollama, monkeypatch):
    save_model(tokenizer_zoo.save_tokenizer("bpe_pair", "source"))
    home = Path(ollama.environment["HOME"])
    for name in ("HOME", "OLLAMA_HOST", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, ollama.environment[name])
    before = (home / "log").read_bytes().count(b"[GIN]"), sorted(home.rglob("*"))
    gpt2port.convert("source", "out", to="ollama", prove=True)
    assert ((home / "log").read_bytes().count(b"[GIN]"), sorted(home.rglob("*"))) == before


def test_prove_fails_on_edited_modelfile(ollama):
    save_model_with_template(CHATML)
    gpt2port.convert("source", "out", to="ollama")
    modelfile = Path("out/Modelfile")
    original_text = modelfile.read_text()
    for old, new, expected_text in [
        ("num_ctx 64", "num_ctx 48", "num_ctx"),
        ("penalty 1.0", "penalty 9.0", "repeat_penalty"),
        ("assistant\\n", "bot\\n", "bot"),
    ]:
        modelfile.write_text(original_text.replace(old, new))
        [failure] = [check for check in gpt2port.verify("out", prove=True).checks if check.status == "failed"]
        assert expected_text in failure.detail
    modelfile.unlink()
    assert_error(run_cli_expecting_error("verify", "out", "--prove"), "verification_failed", "Modelfile")


def test_generation_tag_is_translated():
    save_model_with_template(
        "{% for m in messages %}{% generation %}{{ m.role }}: {{ m.content }}{% endgeneration %}{% endfor %}"
    )
    assert '"assistant: "' in (gpt2port.convert("source", "out", to="ollama").path / "Modelfile").read_text()


def test_onnx_output_shadowed_by_gguf_is_refused(tiny):
    run_cli("convert", tiny.save_character_tokenizer(tiny.save_hf("source")), "--to", "ollama", "-o", "out")
    assert_error(
        run_cli_expecting_error("convert", "source", "--to", "onnx", "-o", "out"), "destination_conflict", "model.gguf"
    )


def test_template_without_system_branch_skips_system_messages(ollama):
    tokenizer = save_model_with_template(
        "{% for m in messages %}{% if m.role == 'user' %}User: {{ m.content }}\n{% elif m.role == 'assistant' %}"
        "Bot: {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}Bot:"
    )
    gpt2port.convert("source", "out", to="ollama", verify=False)
    ollama.create_model(Path("out"))
    chat = [("user", "the"), ("assistant", "lazy"), ("user", "dog")]
    messages = [{"role": role, "content": content} for role, content in chat]
    assert ollama.render_chat_prompt(chat) == tokenizer.apply_chat_template(messages, tokenize=False)
    expected = tokenizer.apply_chat_template([{"role": "system", "content": "be lazy"}, *messages], tokenize=False)
    assert ollama.render_chat_prompt([("system", "be lazy"), *chat]) == expected
