"""A GGUF that the gguf package's commands have edited opens, or gets an error with the command that repairs it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gpt2port
import tokenizer_zoo as zoo
from assertions import assert_error
from commands import flip_bit, run_cli_expecting_error
from models import TinyGPT2

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def _write_gguf():
    TinyGPT2(n_vocab=zoo.save_tokenizer("bpe_pair", "source").size).save_hf("source", eos_token_id=0)
    gpt2port.convert("source", "model.gguf", verify=False)


def run_gguf_command(command):
    name, *arguments = command.split()
    module = f"gguf.scripts.{name.replace('-', '_')}"
    subprocess.run([sys.executable, "-m", module, *arguments, "--force"], capture_output=True, check=True)


def convert_to_config(path):
    assert gpt2port.convert(path, "output", to="hf").verified
    return json.loads(Path("output/config.json").read_text())


@pytest.mark.parametrize(
    ("command", "path", "expected_eos"),
    [
        ("gguf-set-metadata model.gguf tokenizer.ggml.eos_token_id 5", "model.gguf", 5),
        ("gguf-new-metadata model.gguf edited.gguf --special-token-by-id eos 5", "edited.gguf", 5),
        ("gguf-new-metadata model.gguf edited.gguf --special-token-by-id eot 5", "edited.gguf", [0, 5]),
    ],
)
def test_edited_stop_id_is_read(command, path, expected_eos):
    run_gguf_command(command)
    assert convert_to_config(path)["eos_token_id"] == expected_eos


def test_other_edit_opens_after_the_command_in_the_error():
    run_gguf_command("gguf-set-metadata model.gguf gpt2.attention.layer_norm_epsilon 0.001")
    error = run_cli_expecting_error("inspect", "model.gguf")
    assert_error(error, "corrupt_file", "--remove-metadata gpt2port.record")
    run_gguf_command(re.search("`(.*)`", str(error))[1])
    assert convert_to_config("edited.gguf")["layer_norm_epsilon"] == 0.001


def test_flipped_bit_in_the_vocabulary_is_rejected():
    flip_bit("model.gguf", Path("model.gguf").read_bytes().index(b"<|endoftext|>"))
    assert_error(run_cli_expecting_error("inspect", "model.gguf"), "corrupt_file", "checksum")
