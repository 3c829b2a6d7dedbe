"""What a state dict's config and buffers state is applied or refused, whatever the class computes."""

import copy
import itertools
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import classes
import gpt2port
from assertions import expect_error
from classes import assert_logits_close, compute_logits
from introspection.test_architecture_differences import Variant
from introspection.test_load_into import assert_load_fails
from introspection.test_own_state_dict import build_lora_model
from models import randomize_parameters


@pytest.mark.parametrize(
    ("feature", "entry", "unrelated"),
    [
        ("rotary", {"use_rope": False}, {"rope_scaling": None, "use_alibi": False, "max_position_embeddings": 1024}),
        ("rotary", {"pos_encoding": "learned"}, {"causal": True}),
        ("post-norm", {"norm_first": True}, {"norm_type": "layernorm"}),
        ("rms", {"norm_type": "layernorm"}, {"norm_first": True}),
    ],
)
def test_a_config_with_the_gpt2_value_excludes_a_measured_fault(tiny, feature, entry, unrelated):
    model = Variant(tiny, feature)
    torch.save({"model": model.state_dict(), "config": tiny.hparams | entry}, "run.pth")
    assert_load_fails(model, "run.pth", "unsupported_model", *entry)
    torch.save({"model": model.state_dict(), "config": tiny.hparams | unrelated}, "run.pth")
    assert gpt2port.load_into(model, "run.pth").findings == []


def test_a_saved_peft_alpha_must_be_the_models(tiny):
    peft, base = pytest.importorskip("peft"), tiny.build_hf_model()
    config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(base, config)
    for entry in ({"lora_alpha": 32}, {"lora_attn_alpha": 2}, {"alpha": 32}, {"use_rslora": True}):
        torch.save({"model": model.state_dict(), "lora_config": {"r": 4} | entry}, "run.pth")
        assert_load_fails(model, "run.pth", "unsupported_model", *entry)
    torch.save({"model": model.state_dict(), "lora_config": {"r": 4, "lora_alpha": 8, "alpha_pattern": {}}}, "run.pth")
    assert gpt2port.load_into(model, "run.pth").findings == []
    torch.save({"model": model.state_dict(), "args": {"rank": 0, "alpha": 0.5, "lora_alpha": 8}}, "run.pth")
    assert gpt2port.load_into(model, "run.pth").findings == []


def test_a_saved_alpha_must_fit_the_measured_scale(tiny):
    model = build_lora_model(tiny)  # scale 4, rank 2
    torch.save({"model": model.state_dict(), "config": tiny.cfg | {"lora_alpha": 1}}, "run.pth")
    assert_load_fails(model, "run.pth", "unsupported_model", "lora_alpha=1")
    for key in ("use_rslora", "rslora", "lora_use_rslora"):
        torch.save({"model": model.state_dict(), "config": {"lora_alpha": 8, key: True}}, "run.pth")
        assert_load_fails(model, "run.pth", "unsupported_model", "lora_alpha=8")
    torch.save({"model": model.state_dict(), "config": {"lora_alpha": 4 * 2**0.5}}, "run.pth")  # only rsLoRA's
    assert_load_fails(model, "run.pth", "unsupported_model", "lora_alpha=5.6")
    torch.save({"model": model.state_dict(), "config": tiny.cfg | {"lora_alpha": 8}}, "run.pth")
    assert gpt2port.load_into(model, "run.pth").findings == []


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("add_hook", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), nn.utils.weight_norm])
def test_a_reparametrized_embedding_is_not_tied_to_a_missing_head(tiny, add_hook):
    saved = tiny.build_hf_model()
    add_hook(saved.transformer.wte)
    state_dict, config = saved.state_dict(), saved.config.to_dict()
    torch.save({"model": state_dict, "config": config}, "run.pth")
    assert_logits_close(gpt2port.load("run.pth"), tiny.ids, compute_logits(saved, tiny.ids))
    del state_dict["lm_head.weight"]
    torch.save({"model": state_dict, "config": config}, "run.pth")
    with expect_error("unsupported_model", "transformer.wte.weight", "gpt2port.save"):
        gpt2port.load("run.pth")
    assert_load_fails(tiny.build_hf_model(), "run.pth", "unsupported_model", "transformer.wte.weight")


class MaskedLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight * self.mask, self.bias)


def build_masked_model(size, dtype=torch.float32, book=False):
    model = size.build_book_model() if book else classes.Fused(size)
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.in_features == 4 * size.n_embd:
            layer.__class__ = MaskedLinear
            layer.register_buffer("mask", torch.ones_like(layer.weight, dtype=dtype))
    return model


@pytest.mark.parametrize(("dtype", "book"), list(itertools.product([torch.float32, torch.bool], [False, True])))
def test_learned_masks_are_loaded(tiny, dtype, book):
    model = build_masked_model(tiny, dtype, book)
    saved = randomize_parameters(copy.deepcopy(model))
    for layer in saved.modules():
        if type(layer) is MaskedLinear:
            layer.mask[:, ::2] = 0
    torch.save(saved.state_dict(), "model.pth")
    assert not gpt2port.doctor(model, "model.pth").ok
    gpt2port.load_into(model, "model.pth")
    assert_logits_close(model, tiny.ids, compute_logits(saved, tiny.ids), atol=0)
    if not book:
        assert_load_fails(classes.Fused(tiny), "model.pth", "layout_mismatch", "mask")
        source = "import models\nfrom introspection.test_saved_facts import build_masked_model\n"
        Path("model.py").write_text(f"{source}build = lambda: build_masked_model(models.TinyGPT2())\n")
        with expect_error("unsupported_model", "does not compute GPT-2"):
            gpt2port.load("model.pth", model_class="model.py:build")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_complex_buffer_is_loaded_and_a_causal_mask_keeps_its_convention(tiny, save):
    saved, model = classes.Fused(tiny), classes.Fused(tiny)
    causal = torch.ones(tiny.n_ctx, tiny.n_ctx, dtype=torch.bool).tril()
    for module, mask in ((saved, causal), (model, ~causal)):
        module.register_buffer("freqs_cis", torch.randn(tiny.n_ctx, 4, dtype=torch.complex64))
        module.register_buffer("mask", mask)
    save({name: tensor.clone() for name, tensor in saved.state_dict().items()}, "checkpoint")
    gpt2port.load_into(model, "checkpoint")
    assert torch.equal(model.freqs_cis, saved.freqs_cis)
    assert torch.equal(model.mask, torch.ones_like(causal).triu(1))


class WrappedUpperChannels(classes.Fused):
    def positions(self, length):
        rows = super().positions(length)
        return torch.cat([rows[..., :64], rows[..., torch.arange(length) % 20, 64:]], -1)


def test_a_late_position_fault_in_the_upper_channels_is_found(tiny):
    size = replace(tiny, n_embd=128, n_ctx=32)
    gpt2port.save(classes.Fused(size), "model.safetensors")
    assert_load_fails(WrappedUpperChannels(size), "model.safetensors", "unsupported_model", "differs is 20")


def test_a_complex_tensor_is_not_skipped_by_a_layout(tiny):
    checkpoint = tiny.build_nanogpt_checkpoint()
    checkpoint["model"]["_orig_mod.table"] = torch.ones(tiny.n_ctx, 4, dtype=torch.complex64)
    torch.save(checkpoint, "ckpt.pt")
    with expect_error("layout_mismatch", "table"):
        gpt2port.load("ckpt.pt")
