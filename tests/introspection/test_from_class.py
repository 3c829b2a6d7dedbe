"""--class: a bare state dict, with the layout and hyperparameters of the class that saved it."""

from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.introspection.user_model import build_model_from_factory
from models import extract_logits, randomize_parameters

MODEL_SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

class CustomGPT(nn.Module):
    def __init__(self, hidden_size=32, is_post_norm=False, is_tied=False):
        super().__init__()
        self.tokens, self.out = nn.Embedding(95, hidden_size), nn.Linear(hidden_size, 95, bias=not is_tied)
        self.register_buffer("positions", torch.randn(16, hidden_size))
        block = nn.TransformerEncoderLayer(hidden_size, 8, 48, batch_first=True, norm_first=not is_post_norm)
        self.body = nn.TransformerEncoder(block, 2, nn.LayerNorm(hidden_size), enable_nested_tensor=False)
        if is_tied:
            self.out.weight = self.tokens.weight

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.out(self.body(self.tokens(ids) + self.positions[: ids.shape[1]], mask))

def on_meta():
    with torch.device("meta"):
        return CustomGPT()

wide = lambda: CustomGPT(hidden_size=64)
post_norm = lambda: CustomGPT(is_post_norm=True)
tied = lambda: CustomGPT(is_tied=True)
"""
IDS = torch.arange(3, 83, 5)[None]


@pytest.fixture
def saved_model(tiny):
    """Its positions are a random buffer, which only the file can give."""
    Path("model.py").write_text(MODEL_SOURCE)
    tiny.save_character_tokenizer(".")
    model = randomize_parameters(build_model_from_factory("model.py:CustomGPT"))
    torch.save(model.state_dict(), "model.pth")
    return model


def assert_same_logits(actual, expected):
    np.testing.assert_allclose(extract_logits(actual(IDS)), extract_logits(expected(IDS)), atol=2e-4)


@pytest.mark.parametrize(
    ("factory", "prefix"), [("CustomGPT", ""), ("on_meta", "module._orig_mod."), ("CustomGPT", "model.")]
)
def test_a_state_dict_converts_to_transformers_with_its_class_logits_and_its_tokenizer(saved_model, factory, prefix):
    state = {prefix + name: tensor for name, tensor in saved_model.state_dict().items()}
    torch.save({"state_dict": state, "epoch": 3}, "model.pth")
    assert_error(run_cli_expecting_error("convert", "model.pth"), "layout_mismatch", "--class")
    run_cli("convert", "model.pth", "--class", f"model.py:{factory}", "--to", "hf", "-o", "out", "--prove")
    transformers = peers.require_module("transformers")
    assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("out"), saved_model)
    assert transformers.AutoTokenizer.from_pretrained("out")("!#")["input_ids"] == [1, 3]


def test_every_command_and_function_accepts_the_option(saved_model):
    flag = ["--class", "model.py:CustomGPT"]
    run_cli("convert", "model.pth", *flag, "--to", "hf", "-o", "out")
    assert "n_head 8" in run_cli("inspect", "model.pth", *flag).stdout
    assert "module" in run_cli("verify", "model.pth", *flag).stdout
    run_cli("verify", "out", "--against", "model.pth", *flag)
    run_cli("diff", "model.pth", "out", *flag)
    assert run_cli("generate", "model.pth", "I am", *flag).stdout == run_cli("generate", "out", "I am").stdout
    assert_same_logits(gpt2port.load("model.pth", model_class="model.py:CustomGPT"), saved_model)
    error = run_cli_expecting_error("convert", "model.pth", *flag, "--to", "hf", "-o", "model.pth", "--force")
    assert_error(error, "destination_conflict", "model.pth")


def test_the_class_overrides_a_layout_that_has_its_names(tiny):
    model = tiny.build_book_model()
    for block in model.trf_blocks:
        block.ff.layers[1] = torch.nn.ReLU()
    torch.save(model.state_dict(), "model.pth")
    Path("model.py").write_text(
        "import torch\nfrom llms_from_scratch.ch04 import GPTModel\n"
        f"model = GPTModel({tiny.cfg})\nfor block in model.trf_blocks: block.ff.layers[1] = torch.nn.ReLU()"
    )
    assert_same_logits(gpt2port.load("model.pth", model_class="model.py:model"), model)


def test_the_files_dtype_is_kept(saved_model):
    torch.save(build_model_from_factory("model.py:tied").bfloat16().state_dict(), "model.pth")
    assert gpt2port.inspect("model.pth", model_class="model.py:tied").dtype == "bfloat16"


@pytest.mark.parametrize("options", [[], ["--no-verify"]])
@pytest.mark.parametrize(
    ("factory", "code", "value"),
    [
        ("wide", "layout_mismatch", 64),
        ("post_norm", "unsupported_model", "post-norm"),
        ("tied", "layout_mismatch", "out.bias"),
    ],
)
def test_a_class_that_does_not_fit_or_is_not_gpt2_is_rejected_with_a_short_error(
    saved_model, factory, code, value, options
):
    error = run_cli_expecting_error("convert", "model.pth", "--class", f"model.py:{factory}", "--to", "hf", *options)
    assert_error(error, code, value)
    assert len(str(error).splitlines()) <= 5


def test_a_tie_that_the_file_does_not_have_is_rejected(saved_model):
    error = run_cli_expecting_error("convert", "model.pth", "--class", "model.py:tied", "--skip", "out.bias")
    assert_error(error, "layout_mismatch", "tokens.weight", "out.weight")
