"""gpt2port generate"""

import json
import os
import select
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpt2port
import models
from assertions import assert_contains_values, assert_error
from commands import run_cli, run_cli_expecting_error, spawn_cli
from gpt2port.cli.text_model import TextModel
from gpt2port.options import SourceOptions, get_declared_options
from gpt2port.runtime.strategy import PRESETS
from gpt2port.source_loader import load_checkpoint


class ModelFixture:
    """A random model with a retrained tokenizer, whose <|endoftext|> is id 0."""

    def __init__(self, directory):
        self.directory = directory
        self.tokenizer = models.train_tokenizer(directory)
        self.hf = models.TinyGPT2(n_vocab=self.tokenizer.get_vocab_size(), n_ctx=64).build_hf_model()
        self.hf.save_pretrained(directory)

    def get_completions(self, *arguments, **options):
        return json.loads(run_cli("generate", self.directory, *arguments, "--json", **options).stdout)["completions"]

    def save_constant_output_model(self, text):
        """Save a model whose logits depend only on the position: after any one token, it outputs `text` and EOS."""
        ids = [*self.tokenizer.encode(text).ids, 0]
        hf = models.TinyGPT2(n_vocab=self.hf.config.vocab_size, n_ctx=64, n_embd=64).build_hf_model(
            tie_word_embeddings=False
        )
        with torch.no_grad():
            for parameter in hf.parameters():
                parameter.zero_()
            hf.transformer.ln_f.weight.fill_(1)
            hf.transformer.wpe.weight.copy_(torch.eye(64))
            hf.lm_head.weight[ids, range(len(ids))] = 1
        hf.save_pretrained("constant")
        self.tokenizer.save_model("constant")
        return "constant"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return ModelFixture(tmp_path_factory.mktemp("model"))


def test_a_phrase_alone_is_a_prompt_for_the_last_downloaded_release(real_124m):
    gpt2port.download("124M")
    result = run_cli("generate", "I am")
    text = 'I am not a fan of the idea of a "big-budget" movie. I think it\'s a waste of money. I'
    assert result.stdout == text + "\n"
    assert "124M" in result.stderr


@pytest.mark.parametrize("beams", [1, 3])
def test_json_has_the_ids_and_logprobs_of_transformers(model, beams):
    prompts = ["the quick brown fox", "I am"]
    rows = model.get_completions(*prompts, "--max-new-tokens", 6, "--num-beams", beams, "--ignore-eos")
    for prompt, row in zip(prompts, rows, strict=True):
        prompt_ids = model.tokenizer.encode(prompt).ids
        ids = model.hf.generate(torch.tensor([prompt_ids]), max_new_tokens=6, num_beams=beams)
        new_ids = ids[0, len(prompt_ids) :].tolist()
        logprobs = model.hf(ids).logits[0, -7:-1].log_softmax(-1)[range(6), new_ids].tolist()
        assert row == {
            "prompt": prompt,
            "continuation": model.tokenizer.decode(new_ids, skip_special_tokens=False),
            "prompt_ids": prompt_ids,
            "new_ids": new_ids,
            "logprobs": pytest.approx(logprobs, abs=1e-4),
            "reached_eos": False,
            "stop": None,
        }


def test_prints_each_prompt_with_its_continuation_up_to_eos(model):
    source = model.save_constant_output_model(" lazy dog")
    assert run_cli("generate", source, "a", "b").stdout == "a lazy dog\n---\nb lazy dog\n"
    assert run_cli("generate", source, "a", "--num-beams", 2).stdout == "a lazy dog\n"
    assert run_cli("generate", source, "a", "--ignore-eos").stdout.startswith("a lazy dog<|endoftext|>")
    assert run_cli("generate", source, "a", "--eos-id", model.tokenizer.encode(" lazy").ids[0]).stdout == "a\n"


def test_a_stop_string_is_omitted_even_if_it_begins_or_ends_inside_a_token(model):
    source = model.save_constant_output_model(" the lazy dog\n\\n")
    assert model.tokenizer.encode(" lazy").tokens == ["Ġlaz", "y"]
    for stops, expected in [(["zy d"], "a the la"), (["dog", "e l"], "a th"), (["\\n"], "a the lazy dog")]:
        flags = [word for stop in stops for word in ("--stop", stop)]
        assert run_cli("generate", source, "a", *flags).stdout == expected + "\n"
    assert run_cli("generate", source, "a", "--stop", "\\\\n").stdout == "a the lazy dog\n\n"
    (row,) = json.loads(run_cli("generate", source, "a", "--stop", "zy", "--json").stdout)["completions"]
    assert (row["continuation"], row["stop"], row["reached_eos"]) == (" the la", "zy", False)


def test_num_samples_gives_different_texts_for_each_prompt(model):
    rows = model.get_completions("the dog", "a", "--num-samples", 3, "--seed", 1, "--ignore-eos")
    assert [row["prompt"] for row in rows] == ["the dog"] * 3 + ["a"] * 3
    assert len({row["continuation"] for row in rows}) == 6
    assert (
        run_cli("generate", model.save_constant_output_model("!"), "a", "--num-samples", 2, "--top-k", 1).stdout
        == "a!\n---\na!\n"
    )


def test_repetition_options_match_transformers(model):
    (row,) = model.get_completions("the dog", "--ignore-eos", "--repetition-penalty", 1.3, "--no-repeat-ngram-size", 2)
    options = {"max_new_tokens": 25, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    assert [row["prompt_ids"] + row["new_ids"]] == model.hf.generate(
        torch.tensor([row["prompt_ids"]]), **options
    ).tolist()


def test_interactive_loads_the_model_once_and_matches_separate_runs(model):
    options = ("--preset", "story", "--seed", 3)
    result = run_cli("generate", model.directory, "--interactive", *options, input=b"\xef\xbb\xbfthe\r\n\r\na\\\r\ndog")
    assert result.stdout == "".join(
        run_cli("generate", model.directory, text, *options).stdout for text in ["the", "a\ndog"]
    )
    assert result.stderr.count("model.safetensors") == 1


def test_interactive_on_a_terminal_continues_after_invalid_utf8_and_sigint(model):
    controller, terminal = pytest.importorskip("pty").openpty()
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import gpt2port.__main__"
    source = model.save_constant_output_model(" lazy dog")
    command = [
        sys.executable,
        "-c",
        code,
        "generate",
        source,
        "--interactive",
        "--ignore-eos",
        "--max-new-tokens=999999",
    ]
    environment = os.environ | {"PYTHONIOENCODING": "utf-8:strict"}
    process = subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment)

    def read_until(expected):
        output = b""
        while expected not in output:
            assert select.select([controller], [], [], 120)[0], output
            output += os.read(controller, 1)
        return output

    try:
        read_until(b">>> ")
        os.write(controller, "Привет x\n".encode("cp1251"))
        assert b"UTF-8" in read_until(b">>> ")
        for prompt in (b"a", b"b"):
            os.write(controller, prompt + b"\n")
            read_until(prompt + b" lazy dog")
            process.send_signal(signal.SIGINT)
            read_until(b">>> ")
        os.write(controller, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()


def test_an_ambiguous_first_argument_suggests_a_command(model):
    assert_error(
        run_cli_expecting_error("generate", "Hello", "--seed", 1), "source_not_found", "generate 124M Hello --seed 1"
    )
    assert_error(
        run_cli_expecting_error("generate", "I am", "You are"), "source_not_found", "generate 124M 'I am' 'You are'"
    )
    assert_error(
        run_cli_expecting_error("generate", "I love AC/DC"), "source_not_found", "generate 124M 'I love AC/DC'"
    )
    assert_error(run_cli_expecting_error("generate", "my model.pth", input="a"), "source_not_found", "my model.pth")
    Path(model.save_constant_output_model("!")).rename("my model")
    assert run_cli("generate", "my model", input="a").stdout == "a!\n"


def test_a_multiline_file_suggests_a_working_command_with_whole(model):
    Path("my prompt.txt").write_text("the\ndog\n")
    stderr = run_cli("generate", model.directory, "--file", "my prompt.txt", "--json").stderr
    arguments = shlex.split(stderr[stderr.index("generate --whole") :])
    assert [row["prompt"] for row in json.loads(run_cli(*arguments).stdout)["completions"]] == ["the\ndog"]


def test_streams_whole_characters(model):
    assert len(model.tokenizer.encode("🙂").ids) == 4
    defaults = {name: option.default for name, (_, option) in get_declared_options(SourceOptions).items()}
    checkpoint = load_checkpoint(model.save_constant_output_model("🙂ß!"), defaults, need_tokenizer=True)
    text_model, chunks = TextModel(checkpoint, "cpu"), []
    text_model.complete(["a"], on_text=lambda _, text: chunks.append(text), max_new_tokens=20, eos_id=0)
    assert chunks == ["🙂", "ß", "!"]
    assert text_model.complete(["a"], max_new_tokens=5)[0]["continuation"] == "🙂\ufffd"


def test_control_characters_are_escaped(model):
    source = model.save_constant_output_model("\x1b[2J\r\x07")
    assert run_cli("generate", source, "\x1b", color=True).stdout == "\\x1b\\x1b[2J\\r\\x07\n"


def test_an_unencodable_character_is_escaped(model):
    process = spawn_cli("generate", model.save_constant_output_model("🙂!"), "a", env={"PYTHONIOENCODING": "cp1252"})
    assert (process.communicate()[0], process.returncode) == ("a\\U0001f642!\n", 0)


@pytest.mark.parametrize(
    "data", ["the dog\ncafé\n", "the dog\ncafé", "\ufeffthe dog\r\ncafé\r\n", "\nthe dog\n  \n\ncafé\n\n"], ids=ascii
)
def test_prompts_from_a_file_or_stdin_match_arguments(model, data):
    expected = model.get_completions("the dog", "café")
    Path("prompts.txt").write_bytes(data.encode())
    assert model.get_completions("--file", "prompts.txt") == expected
    for arguments in [(), ("-",), ("--file", "-")]:
        assert model.get_completions(*arguments, input=data.encode()) == expected


def test_whole_takes_several_lines_as_one_prompt(model):
    assert model.get_completions("--whole", input=b"\xef\xbb\xbfthe\r\n\r\ndog\r\n") == model.get_completions(
        "the\n\ndog"
    )


def test_an_empty_prompt_and_endoftext_are_the_token(model):
    empty, literal, embedded = model.get_completions("", "<|endoftext|>", "a<|endoftext|>a")
    assert empty["prompt_ids"] == literal["prompt_ids"] == embedded["prompt_ids"][1:-1] == [0]
    assert empty["new_ids"] == literal["new_ids"]


def test_a_prompt_longer_than_the_context_is_truncated_with_a_note(model):
    result = run_cli("generate", model.directory, "a", "!" * 70, "!" * 64, "--json")
    _, truncated, untruncated = json.loads(result.stdout)["completions"]
    assert truncated["new_ids"] == untruncated["new_ids"]
    (note,) = [line for line in result.stderr.splitlines() if line.split()[0] == "note"]
    assert_contains_values(note, 2, 70, 64)


def test_a_seed_repeats_a_preset_and_an_option_overrides_it(model):
    def generate_ids(*arguments):
        return model.get_completions("the dog", "--ignore-eos", *arguments)[0]["new_ids"]

    story = ("--preset", "story", "--seed")
    assert generate_ids(*story, 1) == generate_ids(*story, 1) != generate_ids(*story, 2)
    assert generate_ids(*story, 1, "--top-k", 1) == generate_ids() != generate_ids(*story, 1)


def test_dtype_changes_the_precision(model):
    full, half = (model.get_completions("a", "--dtype", d, "--device", "cpu")[0] for d in ("float32", "bf16"))
    assert 0 < abs(full["logprobs"][0] - half["logprobs"][0]) < 0.2


@pytest.mark.quick
def test_help_shows_the_presets_without_importing_torch_or_numpy():
    code = "import sys; sys.modules.update(torch=None, numpy=None); from gpt2port.cli import main; main()"
    process = subprocess.run([sys.executable, "-c", code, "generate", "--help"], capture_output=True, text=True)
    rows = [line.split() for line in process.stdout.splitlines()]
    assert len(PRESETS) == 9
    for name, preset in PRESETS.items():
        values = (preset.temperature, preset.top_k, preset.top_p, preset.no_repeat_ngram_size)
        assert [name, *(str(value or "off") for value in values)] in rows


@pytest.mark.parametrize(
    ("arguments", "values"),
    [
        (["--top-p", 1.5], ["--top-p", 1.5]),
        (["--preset", "qa", "--num-beams", 2], ["--num-beams", "--preset"]),
        (["--file", "-"], ["prompts", "file"]),
        (["--eos-id", 1, "--ignore-eos"], ["--eos-id", "--ignore-eos"]),
        (["--stop", ""], ["--stop"]),
        (["--interactive"], ["--interactive", "PROMPT"]),
        (["--num-samples", 2, "--temperature", 0], ["--temperature 0.8"]),
        (["--repetition-penalty", 0], ["--repetition-penalty", 0]),
        (["--file", "missing.txt"], ["missing.txt"]),
    ],
    ids=str,
)
def test_a_usage_error_names_the_options(model, arguments, values):
    result = run_cli("generate", model.directory, "a", *arguments, input=b"b", status=2)
    assert_contains_values(result.stderr.partition("Error:")[2], *values)
    assert not result.stdout


@pytest.mark.parametrize(
    ("arguments", "data", "code", "values"),
    [
        (["--interactive"], b"a" * 500_001, "limit_exceeded", [500_000]),
        (["a", "--device", "abacus"], b"", "invalid_option", ["abacus"]),
        (["a", "--context-size", 65], b"", "invalid_option", [65, 64]),
        ([], b"\n \n", "invalid_option", ["stdin"]),
        ([], "café".encode("utf-16")[:-1], "unsupported_format", ["UTF-16"]),
        ([], "I am".encode("utf-16-le"), "unsupported_format", ["UTF-8"]),
        (["--interactive"], "café".encode("latin-1"), "invalid_option", ["UTF-8"]),
        (["caf\udce9"], b"", "invalid_option", ["UTF-8"]),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_invalid_input_is_rejected(model, arguments, data, code, values):
    assert_error(run_cli_expecting_error("generate", model.directory, *arguments, input=data), code, *values)
