"""Models that `save`, `--class` and `doctor` must neither reject nor misdiagnose."""

from pathlib import Path

import pytest
import torch
from torch import nn

import gpt2port
import peers
from assertions import assert_contains_values, assert_has_note, expect_error
from classes import assert_logits_close, compute_logits
from gpt2port.introspection.probe import probe_model
from gpt2port.introspection.user_model import UserModel, build_model_from_factory
from gpt2port.model import reference
from models import randomize_parameters

IDS = torch.tensor([[5, 17, 3, 44, 9, 21, 30, 2]])


def build_large_attention_model(factor):
    transformers = peers.require_module("transformers")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=400, n_positions=512, n_embd=32, n_layer=4, n_head=4)
    config.bos_token_id = config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
        parameter.data *= factor if "c_attn" in name else 1
    return model


def test_rounding_that_large_attention_logits_amplify_is_no_difference():
    """`save` allows for noise up to about 1% of the largest logit. From a factor of 12 on, there can be more."""
    model, ids = build_large_attention_model(8), torch.arange(512)[None] % 400
    exact = compute_logits(build_large_attention_model(8).double(), ids)
    assert (
        reference.compute_tolerance(exact.numpy())
        < (compute_logits(model, ids) - exact).abs().max()
        < 0.01 * exact.abs().max()
    )
    gpt2port.save(model, "out", to="hf")
    exported = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out")
    assert_logits_close(exported, IDS, compute_logits(model, IDS))
    assert gpt2port.doctor(model, "out").ok


@pytest.mark.parametrize("factor", [4, 8])
def test_amplified_rounding_masks_no_window(factor):
    def add_window_mask(module, args, kwargs):
        distance = torch.arange(args[0].shape[1])[:, None] - torch.arange(args[0].shape[1])
        mask = torch.where((distance >= 0) & (distance < 256), 0.0, -torch.inf)
        return args, kwargs | {"attention_mask": mask[None, None]}

    model = build_large_attention_model(factor)
    model.transformer.h[3].attn.register_forward_pre_hook(add_window_mask, with_kwargs=True)
    with expect_error("unsupported_model", "GPT2LMHeadModel", 512):
        gpt2port.save(model, "out", to="hf")


MODEL_SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

import gpt2port

class Block(nn.Module):
    def __init__(self, window, scale, q_is_k):
        super().__init__()
        self.window, self.scale, self.q_is_k = window, scale, q_is_k
        self.a, self.b = nn.LayerNorm(16), nn.LayerNorm(16)
        self.q, self.k, self.v, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.up, self.down = nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x):
        distance = torch.arange(x.shape[1])[:, None] - torch.arange(x.shape[1])
        normed, layers = self.a(x), (self.k if self.q_is_k else self.q, self.k, self.v)
        q, k, v = (layer(normed).unflatten(-1, (2, 8)).transpose(1, 2) for layer in layers)
        attended = F.scaled_dot_product_attention(q, k, v, (distance >= 0) & (distance < self.window))
        x = x + self.scale * self.out(attended.transpose(1, 2).flatten(2))
        return x + self.scale * self.down(F.relu(self.up(self.b(x))))

class CustomModel(nn.Module):
    def __init__(self, crop=80, window=80, scale=1, q_is_k=False):
        super().__init__()
        self.crop, self.tokens, self.positions = crop, nn.Embedding(90, 16), nn.Embedding(80, 16)
        self.blocks = nn.Sequential(*(Block(window, scale, q_is_k) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, 90, bias=False)

    def forward(self, ids):
        ids = ids[:, -self.crop :]
        return self.head(self.norm(self.blocks(self.tokens(ids) + self.positions(torch.arange(ids.shape[1])))))

class Versioned(CustomModel):
    def state_dict(self, **options):
        return super().state_dict(**options) | {"version": torch.tensor([2.0])}

class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(90, 16), nn.Embedding(80, 16)
        block = nn.TransformerEncoderLayer(16, 2, 64, dropout=0.0, batch_first=True, norm_first=True)
        self.body = nn.TransformerEncoder(block, 2, nn.LayerNorm(16), enable_nested_tensor=False)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        return self.body(self.tokens(ids) + self.positions.weight[: ids.shape[1]], mask) @ self.tokens.weight.T

def bundled():
    sizes = dict(vocab_size=90, context_length=80, emb_dim=16, n_heads=2, n_layers=2)
    return gpt2port.GPTModel(sizes | dict(drop_rate=0.0, qkv_bias=False))

def with_mish():
    model = bundled()
    model.trf_blocks[0].ff.layers[1] = nn.Mish()
    return model

def broken():
    model = bundled()
    model.trf_blocks[0].ff.layers[1] = nn.Unflatten(-1, (7, 7))
    return model

cropping = lambda: CustomModel(crop=32)
cropping_window = lambda: CustomModel(crop=32, window=24)
window = lambda: CustomModel(window=32)
zero_scale = lambda: CustomModel(scale=0)
q_is_k = lambda: CustomModel(q_is_k=True)
"""


def build_trained(factory):
    Path("model.py").write_text(MODEL_SOURCE)
    model = randomize_parameters(build_model_from_factory(f"model.py:{factory}")).eval()
    torch.save(model.state_dict(), "model.pth")
    return model


def assert_export_computes(expected):
    assert_logits_close(
        peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out"), IDS, expected, atol=1e-3
    )


def test_a_class_that_crops_its_input_is_compared_up_to_that_length():
    model = build_trained("cropping")
    assert_has_note(gpt2port.save(model, "out", to="hf").notes, "input_cropped", 32)
    assert_export_computes(compute_logits(model, IDS))
    assert gpt2port.doctor(model, "out").ok
    with expect_error("unsupported_model", "blocks.0", 24):
        gpt2port.save(build_trained("cropping_window"), "other", to="hf")


@pytest.mark.parametrize("factory", ["bundled", "Versioned"])
def test_a_class_takes_its_own_state_dict(factory):
    model = build_trained(factory)
    gpt2port.convert("model.pth", "out", to="hf", model_class=f"model.py:{factory}")
    assert_export_computes(compute_logits(model, IDS))


def test_a_class_takes_a_causal_mask_that_it_lacks_but_no_other_value():
    model = build_trained("Versioned")
    state, causal = model.state_dict(), torch.ones(80, 80).tril()
    torch.save(state | {"blocks.0.mask": causal}, "model.pth")
    assert_logits_close(gpt2port.load("model.pth", model_class="model.py:Versioned"), IDS, compute_logits(model, IDS))
    for name, tensor, code in [
        ("version", torch.tensor([3.0]), "layout_mismatch"),
        ("blocks.0.mask", causal.triu(-8), "unsupported_model"),
    ]:
        torch.save(state | {name: tensor}, "model.pth")
        with expect_error(code, name):
            gpt2port.load("model.pth", model_class="model.py:Versioned")


@pytest.mark.parametrize(
    ("factory", "code", "value"),
    [("with_mish", "unsupported_model", "Mish"), ("broken", "module_execution_failed", "RuntimeError")],
)
def test_the_error_for_a_model_class_does_not_suggest_disabling_verification(factory, code, value):
    build_trained(factory)
    with expect_error(code, value) as caught:
        gpt2port.convert("model.pth", "out", to="hf", verify=False, model_class=f"model.py:{factory}")
    assert "verify" not in str(caught.value)


def build_with_lora(factory, target, **options):
    peft = peers.require_module("peft")
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=[target], **options)
    return peft.get_peft_model(build_trained(factory), config).eval()


def test_lora_on_multihead_attention_is_refused_by_name():
    model = build_with_lora("Encoder", "self_attn")
    with expect_error("adapter_error", "nn.MultiheadAttention"):
        gpt2port.save(model, "out", to="hf")
    gpt2port.save(model.merge_and_unload(), "out", to="hf")


def test_lora_that_torchs_fused_layer_skips_is_merged():
    model = build_with_lora("Encoder", "linear1")
    gpt2port.save(model, "out", to="hf")
    assert_export_computes(model.train()(IDS)[0].detach())  # training takes no fused path


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize(("factory", "target"), [("bundled", "W_value"), ("bundled", "out_head")])
def test_lora_bias_on_a_layer_without_a_bias_is_refused_with_a_valid_workaround(factory, target):
    model = build_with_lora(factory, target, lora_bias=True)
    with expect_error("adapter_error", "lora_bias", target):
        gpt2port.save(model, "out", to="hf")
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and layer.bias is None and "lora" not in name:
            layer.bias = nn.Parameter(torch.zeros(layer.out_features))
    gpt2port.save(model, "out", to="hf")
    assert_export_computes(compute_logits(model, IDS))


def test_doctor_detects_a_window_that_is_longer_than_its_short_text():
    gpt2port.save(build_trained("CustomModel"), "out", to="hf")
    diagnosis = gpt2port.doctor(build_trained("window"), "out")
    assert (diagnosis.code, diagnosis.place) == ("unknown_cause", "blocks.0")
    assert_contains_values(diagnosis.findings[0].advice, 32)


@pytest.mark.parametrize(
    ("factory", "wrong_code"), [("zero_scale", "parallel_residual"), ("q_is_k", "grouped_query_attention")]
)
def test_a_fault_that_no_value_confirms_is_not_reported(factory, wrong_code):
    model = build_trained(factory)
    findings = probe_model(UserModel(model)).find_faults()
    codes = {finding.code for finding in findings}
    assert "unknown_cause" in codes and wrong_code not in codes
    with expect_error("unsupported_model", *(finding.as_feature for finding in findings)):
        gpt2port.save(model, "out", to="hf")


def test_a_class_that_runs_a_text_in_chunks_is_not_treated_as_truncating(tiny):
    class Chunked(type(tiny.build_book_model())):
        def forward(self, ids):
            return torch.cat([super(Chunked, self).forward(chunk) for chunk in ids.split(10, 1)], 1)

    with expect_error("unsupported_model", "Chunked", tiny.n_ctx):
        gpt2port.save(randomize_parameters(Chunked(tiny.cfg)), "out.pth")
