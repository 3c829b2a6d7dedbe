"""A mismatch that float32 rounding explains is no error, and float64 hides no real fault."""

import re

import pytest
import torch

import gpt2port
import peers
from assertions import expect_error
from classes import compute_logits
from gpt2port.runtime.model import Operations
from models import TinyGPT2

SIZE = TinyGPT2(n_ctx=48, n_embd=64, n_layer=12)


def build_ill_conditioned_model(**changes):
    model = SIZE.build_hf_model(**changes)
    with torch.no_grad():
        for block in model.transformer.h:
            block.attn.c_attn.weight[:, : 2 * SIZE.n_embd] *= 16
            block.ln_1.weight.fill_(1)
            block.mlp.c_proj.weight *= 0.05
    return model


@pytest.mark.parametrize("activation", ["gelu_new", "gelu"])
def test_save_passes_both_comparisons_in_float64(activation):
    model = build_ill_conditioned_model(activation_function=activation)
    expected = compute_logits(build_ill_conditioned_model(activation_function=activation).double(), SIZE.ids)
    assert (compute_logits(model, SIZE.ids) - expected).abs().max() > 0.01
    checks = {check.name: check for check in gpt2port.save(model, "out", to="hf").verification.checks}
    assert "float64" in checks["module"].detail and "float64" in checks["reference"].detail
    output = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out")
    assert torch.equal(compute_logits(output, SIZE.ids), compute_logits(model, SIZE.ids))
    assert gpt2port.doctor(model, "out").ok


def test_a_sliding_window_is_still_rejected():
    def add_window(module, args, kwargs):
        distances = torch.arange(args[0].shape[1])[:, None] - torch.arange(args[0].shape[1])
        return args, kwargs | {"attention_mask": ((distances >= 0) & (distances < 40))[None, None]}

    model = build_ill_conditioned_model()
    model.transformer.h[3].attn.register_forward_pre_hook(add_window, with_kwargs=True)
    with expect_error("unsupported_model", "GPT2LMHeadModel", SIZE.n_ctx):
        gpt2port.save(model, "out", to="hf")


@pytest.mark.parametrize("is_ill_conditioned", [False, True])
def test_a_fault_in_the_bundled_model_still_fails_the_reference_check(tiny, monkeypatch, is_ill_conditioned):
    """With ordinary weights, even a fault that float64 would not show."""
    attend = Operations.compute_attention

    def attend_with_fault(self, q, k, v, dropout):
        return attend(self, q, k, v * (1.01 if is_ill_conditioned or q.dtype == torch.float32 else 1), dropout)

    (build_ill_conditioned_model() if is_ill_conditioned else tiny.build_hf_model()).save_pretrained("source")
    monkeypatch.setattr(Operations, "compute_attention", attend_with_fault)
    with expect_error("verification_failed") as caught:
        gpt2port.convert("source", "out", to="hf")
    assert re.search("failed +reference", str(caught.value))
