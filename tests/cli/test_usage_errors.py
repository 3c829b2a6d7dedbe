"""Aliases are accepted, and a usage error suggests the correct command."""

import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import GPT2LMHeadModel

import gpt2port
from assertions import assert_contains_values, assert_error
from commands import run_cli, run_cli_expecting_error, snapshot_directory
from gpt2port.formats import resolve_format_name
from gpt2port.mapping import find_builtin_layout, list_builtin_layouts, load_table, loading

pytestmark = pytest.mark.quick


@pytest.fixture
def source(tiny):
    tiny.save_hf(Path("source"))
    return "source"


def get_suggestions(line):
    """Return the commands that the usage error of `line` suggests. No file may have changed."""
    before = snapshot_directory()
    message = run_cli(*shlex.split(line), status=2).stderr
    assert snapshot_directory() == before
    return [text.removeprefix("  cli ") for text in message.splitlines() if text.startswith("  cli ")]


@pytest.mark.parametrize(
    "flags",
    ["--to transformers", "--to HuggingFace", "--format hf", "--format hf --to safetensors", "--to hf --format pt"],
)
def test_each_alias_of_hf_gives_an_output_that_transformers_loads(tiny, source, flags):
    run_cli("convert", source, "out", *flags.split())
    tiny.assert_same_logits(GPT2LMHeadModel.from_pretrained("out"))


@pytest.mark.parametrize(
    ("name", "dtype"), [("bf16", torch.bfloat16), ("FP16", torch.half), ("half", torch.half), ("f32", torch.float)]
)
def test_dtype_and_format_aliases_are_accepted(source, name, dtype):
    run_cli("convert", source, "--to", "safetensors", "--dtype", name, "--no_verify")
    [output] = Path().glob("*.safetensors")
    assert safetensors.torch.load_file(output)["tok_emb.weight"].dtype == dtype
    assert next(gpt2port.load(source, dtype=name).parameters()).dtype == dtype


def test_keywords_accept_the_same_aliases(tiny, source):
    state = gpt2port.state_dict(source, "transformers", dtype=np.float16, from_layout="huggingface")
    assert state["transformer.wte.weight"].equal(tiny.build_hf_model().transformer.wte.weight.half())
    gpt2port.save(tiny.build_hf_model(), "out", format="transformers", dtype="fp32")
    tiny.assert_same_logits(GPT2LMHeadModel.from_pretrained("out"))


@pytest.mark.parametrize(
    ("name", "values"), [("int8", ["q8_0"]), ("Q4_K_M", ["q4", "llama-quantize"]), ("auto", ["--dtype"])]
)
def test_an_unsupported_dtype_suggests_the_nearest(name, values):
    stderr = run_cli("convert", "124M", "out.gguf", "--dtype", name, status=2).stderr
    assert_contains_values(stderr.splitlines()[-1], *values)
    assert ("bfloat16" in stderr) == (name == "auto")


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("--to safetensors --format pth", "safetensors"),
        ("--to nanogpt --format hf", "nanogpt"),
        ("--to out.gguf", "out.gguf"),
        ("--from source/model.safetensors", "source/model.safetensors"),
        ("--from pytorch", "pytorch"),
        ("hf://me/mine", "push"),
        ("huggingface.co/me/mine", "push"),
        ("https://me:secret@huggingface.co/me/mine", "https://huggingface.co/me/mine"),
    ],
)
def test_a_misplaced_argument_is_rejected(source, line, value):
    assert_error(run_cli_expecting_error("convert", source, *line.split()), "invalid_option", value)


@pytest.mark.parametrize("name", ["transformers", "safetensors"])
def test_a_users_table_takes_precedence_over_an_alias_and_a_format(source, name):
    Path(name).write_text('extends = "nanogpt"')
    run_cli("convert", source, "out.pt", "--to", name, "--activation", "exact")
    assert "model_args" in torch.load("out.pt")


def test_each_alias_names_one_layout_and_is_not_inherited():
    for name in list_builtin_layouts():
        for alias in loading._read_toml(loading.BUILTIN_TABLES / f"{name}.toml").get("aliases", []):
            assert (find_builtin_layout(alias), resolve_format_name(alias)) == (name, None)
        assert "aliases" not in load_table(name).document


@pytest.mark.parametrize("force", ["", " --force"])
def test_the_second_match_of_a_glob_is_never_replaced(source, force):
    run_cli("convert", source, "a.pth")
    Path("b.pth").write_bytes(b"the only copy")
    [command] = get_suggestions("convert a.pth b.pth" + force)
    assert "-o b.pth" in command
    run_cli(*shlex.split(command))
    assert "tok_emb.weight" in torch.load("b.pth")


def test_the_second_of_two_directories_is_not_replaced_either(tiny, source):
    tiny.save_hf(Path("source2"))
    assert get_suggestions("convert source source2 --to hf --force") == ["convert source -o source2 --to hf --force"]


@pytest.mark.parametrize("suffix", ["", "/", "/model.ckpt"])
def test_a_second_model_is_not_shadowed_by_an_output_in_its_directory(source, suffix):
    for directory in ("run1", "run2"):
        gpt2port.convert(source, directory, to="openai", verify=False)
    assert get_suggestions(f"convert run1{suffix} run2{suffix} --to hf") == [
        f"convert run1{suffix} -o run2{suffix} --to hf"
    ]


def test_the_directory_of_a_trainers_run_is_a_second_model_too(tiny, source):
    tiny.save_hf(Path("run2/checkpoint-500"))
    assert get_suggestions("convert source run2 --to hf") == ["convert source -o run2 --to hf"]


def test_a_later_layout_overrides_an_earlier_one_and_a_directory_may_be_named_for_its_dtype(source):
    run_cli("convert", source, "fp16", "--to", "nanogpt", "--to", "hf", "--dtype", "fp16")
    assert Path("fp16/model.safetensors").is_file()


def test_a_dry_run_may_name_a_file_that_exists(source):
    Path("b.pth").write_bytes(b"the only copy")
    run_cli("convert", source, "b.pth", "--dry-run")
    assert Path("b.pth").read_bytes() == b"the only copy"


def test_an_output_may_be_an_existing_directory(source):
    Path("out").mkdir()
    run_cli("convert", source, "out")
    assert len(list(Path("out").glob("*.pth"))) == 1


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("convert 124M --output_dir 'my model'", ["convert 124M --output 'my model'"]),
        ("convert --outfile=x.gguf --model 124M --outtype f16", ["convert 124M --output x.gguf --dtype f16"]),
        ("convert 124M --gguf --fp16", ["convert 124M --to gguf --dtype float16"]),
        ("convert 124M gguf", ["convert 124M --to gguf", "convert 124M -o gguf"]),
        ("convert 124M to gguf", ["convert 124M --to gguf"]),
        ("convert 124M to x.gguf", ["convert 124M -o x.gguf"]),
        ("convert 124M fp16", ["convert 124M --dtype float16", "convert 124M -o fp16"]),
        ("convert 124M 355M", ["convert 124M -o 355M"]),
        ("convert 124M --source hub", []),
        ("convert 124M --to hf --to safetensors", []),
        ("convert 124M --to=hf --to=safetensors", []),
        ("convert 124M --format hf --format pth", []),
        ("convert --source 124M --to openai", ["convert 124M --to openai"]),
        ("convert 124M to fp16", ["convert 124M --dtype fp16"]),
        ("quantize 124M --dtype=q4", ["convert 124M --dtype=q4 --to gguf"]),
        ("quantize 124M x.gguf", ["convert 124M x.gguf --dtype q8_0"]),
        ("merge base adapter", ["convert ADAPTER OUTPUT --base BASE --to hf"]),
        ("download 124M 355M", []),
        ("convert a.pth b.pth c.pth", []),
        ("convert a.pth b.pth -o c.pth", []),
        ("export 124M x.onnx", ["convert 124M x.onnx"]),
        ("124M", ["convert 124M", "inspect 124M"]),
        ("layouts", ["mappings list"]),
        ("verify a b --full", ["verify a --against b --full"]),
        ("evaluate 124M text.txt", ["evaluate 124M --file text.txt"]),
        ("download 124M models", ["download 124M --dir models"]),
        ("download --model_size 124M -o models", ["download 124M --dir models"]),
    ],
)
def test_a_usage_error_suggests_the_correct_command(line, expected):
    quote = '"' if sys.platform == "win32" else "'"
    assert get_suggestions(line) == [command.replace("'", quote) for command in expected]


def test_help_version_and_info_are_commands(source):
    assert run_cli("help").stdout == run_cli("--help").stdout
    assert run_cli("help", "mappings", "show").stdout == run_cli("mappings", "show", "--help").stdout
    assert run_cli("version").stdout == run_cli("--version").stdout
    assert run_cli("info", source).stdout == run_cli("inspect", source).stdout


def test_converts_help_starts_with_the_common_options():
    lines = run_cli("convert", "--help").stdout.splitlines()
    flags = [line.split()[0] for line in lines if line.startswith("  -")]
    assert flags[:4] == ["-o,", "--to", "--format", "--dtype"]
    assert flags[-1] == "--reader"
