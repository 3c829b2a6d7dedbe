"""An invalid `tokenizer` option raises a tokenizer error, not an error about weights."""

import string
from pathlib import Path

import pytest

import gpt2port
from assertions import expect_error

pytestmark = pytest.mark.quick


def test_text_file_is_reported_as_not_a_tokenizer(tiny):
    Path("settings.json").write_text('{"learning_rate": 0.001, "dataset": "poems"}')
    with expect_error("tokenizer_error", "settings.json", "tokenizer.json"):
        gpt2port.convert(tiny.save_hf("source"), tokenizer="settings.json")


@pytest.mark.parametrize("characters", ["abc", string.printable, "x" * 5000], ids=["short", "printable", "long"])
def test_vocabulary_string_is_reported_as_a_missing_path(tiny, characters):
    with expect_error("tokenizer_error", characters[:3], "list(...)"):
        gpt2port.convert(tiny.save_hf("source"), tokenizer=characters)
