"""transformers raises for the tokenizer of an output that has none, and loads one that is added later."""

import shutil
from pathlib import Path

import pytest

import gpt2port
import peers
from assertions import expect_error
from models import TinyGPT2

TINY = TinyGPT2(n_vocab=95)


@pytest.mark.quick
def test_no_tokenizer_class_loads_an_empty_vocabulary():
    transformers = peers.require_module("transformers")
    gpt2port.convert(TINY.save_hf("source"), "first", to="hf")
    for _ in range(2):
        gpt2port.convert("first", "output", to="hf", force=True)
    for class_name in ("GPT2Tokenizer", "GPT2TokenizerFast", "AutoTokenizer"):
        with pytest.raises((ValueError, OSError)):
            getattr(transformers, class_name).from_pretrained("output")
    assert transformers.AutoModelForCausalLM.from_pretrained("output").config.vocab_size == 95
    with expect_error("tokenizer_error", "output", "tokenizer="):
        gpt2port.load_tokenizer("output")


def test_tokenizer_added_later_loads():
    transformers = peers.require_module("transformers")
    tokenizer = transformers.GPT2Tokenizer(vocab={"a": 0, "b": 1, "ab": 2}, merges=[("a", "b")])
    tokenizer.save_pretrained("tokenizer")
    for output in ("copied", "replaced", "pair"):
        gpt2port.convert(TINY.save_hf("source"), output, to="hf", verify=False)
    shutil.copy("tokenizer/tokenizer.json", "copied")
    gpt2port.convert("source", "replaced", to="hf", tokenizer="tokenizer", force=True, verify=False)
    gpt2port.convert("copied", "converted", to="hf", verify=False)
    tokenizer.backend_tokenizer.model.save("pair")  # vocab.json and merges.txt
    gpt2port.convert("pair", "converted_pair", to="hf", verify=False)
    for output in ("copied", "replaced", "converted", "converted_pair"):
        assert transformers.GPT2Tokenizer.from_pretrained(output).encode("aab") == [0, 2]


def test_existing_tokenizer_config_is_not_replaced():
    Path("output").mkdir()
    Path("output/tokenizer_config.json").write_text('{"model_max_length": 7}')
    gpt2port.convert(TINY.save_hf("source"), "output", to="hf", force=True, verify=False)
    assert Path("output/tokenizer_config.json").read_text() == '{"model_max_length": 7}'
