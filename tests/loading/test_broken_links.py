"""A broken link is ignored if its file would never be read, and an error if that file could change the model."""

from pathlib import Path

import pytest

import gpt2port
from assertions import assert_error
from commands import run_cli_expecting_error
from models import TinyGPT2, train_tokenizer


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.model", "spiece.model", "pytorch_model.bin"])
def test_broken_link_is_ignored_if_another_file_takes_precedence(name):
    expected = train_tokenizer(TinyGPT2(n_vocab=300).save_hf("model")).encode("the fox").ids
    Path("model", name).symlink_to("missing")
    gpt2port.convert("model", "out", to="hf")
    assert gpt2port.load_tokenizer("out").encode("the fox") == expected


@pytest.mark.parametrize("name", ["vocab.txt", "tokenizer.model", "meta.pkl"])
def test_broken_link_to_the_only_vocabulary_is_an_error(tiny, name):
    (tiny.save_hf("model") / name).symlink_to("missing")
    assert_error(
        run_cli_expecting_error("convert", "model", "out.pth", "--to", "nanogpt"), "corrupt_file", name, "link"
    )


def test_broken_link_to_the_checkpoint_state_is_an_error_only_with_several_checkpoints(tiny):
    gpt2port.convert(tiny.save_hf("source"), "model", to="openai", verify=False)
    Path("model/checkpoint").unlink()
    Path("model/checkpoint").symlink_to("missing")
    tiny.assert_same_logits(gpt2port.load("model"))
    Path("model/model.ckpt.index").copy("model/other.index")
    assert_error(run_cli_expecting_error("convert", "model"), "corrupt_file", Path("model/checkpoint"), "link")
