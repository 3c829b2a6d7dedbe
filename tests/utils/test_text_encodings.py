"""A byte order mark selects the encoding, wherever a user's text is read."""

import json
from pathlib import Path

import numpy as np
import pytest

import gpt2port
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.quantization.text_file import read_calibration_ids
from gpt2port.tokenizer import Tokenizer
from models import TinyGPT2, train_tokenizer

pytestmark = pytest.mark.quick
parametrize_encodings = pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
TEXT = "the café\n模型 \U0001f98a\n"


def encode_as_on_windows(text, encoding):
    return ("\ufeff" + text.replace("\n", "\r\n")).encode(encoding)


@pytest.fixture
def tokenizer():
    return train_tokenizer(TinyGPT2(n_vocab=300, n_ctx=64).save_hf("model"))


@parametrize_encodings
def test_evaluate_scores_the_text(tokenizer, encoding):
    data = encode_as_on_windows(TEXT, encoding)
    Path("text.txt").write_bytes(data)
    expected = pytest.approx(gpt2port.evaluate("model", tokenizer.encode(TEXT).ids).perplexity)
    assert gpt2port.evaluate("model", Path("text.txt")).perplexity == expected
    for name in ("text.txt", "-"):
        result = run_cli("eval", "model", "--file", name, "--device", "cpu", "--json", input=data)
        assert json.loads(result.stdout)["perplexity"] == expected


@parametrize_encodings
@pytest.mark.parametrize("arguments", [["--file", "text.txt"], [], ["--interactive"]])
def test_generate_reads_the_prompt(tokenizer, encoding, arguments):
    data = encode_as_on_windows("the café\n", encoding)
    Path("text.txt").write_bytes(data)
    result = run_cli("generate", "model", *arguments, "--max-new-tokens", 1, "--json", input=data)
    assert [completion["prompt"] for completion in json.loads(result.stdout)["completions"]] == ["the café"]


@parametrize_encodings
@pytest.mark.parametrize("repeat_count", [1, 30_001], ids=["whole", "sampled"])
def test_calibration_reads_the_text(tokenizer, encoding, repeat_count):
    Path("text.txt").write_bytes(encode_as_on_windows(TEXT * repeat_count, encoding))
    actual = tokenizer.decode(read_calibration_ids(Path("text.txt"), Tokenizer.find(Path("model"))))
    assert actual.startswith(TEXT) and actual.endswith(TEXT) and set(actual) == set(TEXT)


@parametrize_encodings
def test_a_table_is_read(tokenizer, encoding):
    Path("own.toml").write_bytes(encode_as_on_windows('extends = "hf"\ndescription = "café"\n', encoding))
    assert json.loads(run_cli("mappings", "show", "own.toml", "--json").stdout)["description"] == "café"


def test_file_of_token_ids_is_not_decoded_as_utf16(tokenizer):
    np.array([198, 464, 2068, 7586], "<u2").tofile("train.bin")
    assert_error(
        run_cli_expecting_error("eval", "model", "--file", "train.bin"), "unsupported_format", "train.bin", "UTF-8"
    )
