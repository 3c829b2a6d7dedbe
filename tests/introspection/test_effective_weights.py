"""Pruned, parametrized and quantized weights are saved with the values that `forward` uses."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import classes
import gpt2port
import peers
from assertions import assert_has_note, expect_error
from classes import assert_logits_close, compute_logits, take_snapshot
from gpt2port.introspection.user_model import build_model_from_factory
from models import randomize_parameters

pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated:FutureWarning")


class LowRankUpdate(nn.Module):
    def __init__(self, row_count, column_count):
        super().__init__()
        self.left, self.right = nn.Parameter(torch.randn(row_count, 2)), nn.Parameter(torch.randn(2, column_count))

    def forward(self, weight):
        return weight + 0.1 * self.left @ self.right


def prune_twice(layer):
    prune.l1_unstructured(layer, "weight", 0.3)
    prune.ln_structured(layer, "weight", 0.25, n=2, dim=1)
    prune.l1_unstructured(layer, "bias", 0.5)


METHODS = {
    "prune": prune_twice,
    "weight_norm hook": nn.utils.weight_norm,
    "spectral_norm hook": nn.utils.spectral_norm,
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "parametrize": lambda layer: parametrize.register_parametrization(
        layer, "weight", LowRankUpdate(*layer.weight.shape)
    ),
}


class Int8Tensor(torch.Tensor):
    """Weight-only quantization, as a wrapper subclass that implements no `dequantize`."""

    rounds_inputs = False

    @staticmethod
    def __new__(cls, integers, scale):
        return torch.Tensor._make_wrapper_subclass(cls, integers.shape, dtype=scale.dtype)

    def __init__(self, integers, scale):
        self.integers, self.scale = integers, scale

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not nn.functional.linear:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        x, weight, *bias = args
        return function((x * 8).round() / 8 if cls.rounds_inputs else x, weight.integers * weight.scale, *bias)

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        if operator is not torch.ops.aten.detach.default:
            raise NotImplementedError(operator)
        return cls(args[0].integers, args[0].scale)


class DynamicInt8Tensor(Int8Tensor):
    rounds_inputs = True


def quantize_mlps(model, tensor_class):
    for layer in (block.ff.layers[0] for block in model.trf_blocks):
        scale = layer.weight.detach().abs().amax(1, keepdim=True) / 127
        integers = (layer.weight.detach() / scale).round().to(torch.int8)
        layer.weight = nn.Parameter(tensor_class(integers, scale), requires_grad=False)
    return model


def assert_output_computes(model, ids, directory="out"):
    output = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained(directory)
    assert_logits_close(output, ids, compute_logits(model, ids))


@pytest.mark.parametrize("method", METHODS)
def test_save_writes_the_weights_after_the_last_optimizer_step(tiny, method):
    model = randomize_parameters(classes.Fused(tiny)).train()
    for layer in model.layers:
        METHODS[method](layer.fused)
        METHODS[method](layer.mlp[2])
    model(tiny.ids)[1].square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.01).step()  # after this, the attribute that a hook set is stale
    before = take_snapshot(model)
    report = gpt2port.save(model, "out", to="hf")
    assert take_snapshot(model) == before
    assert_has_note(report.notes, "effective_weights", "fused")
    assert_output_computes(model, tiny.ids)


def test_pruning_a_tied_head_unties_it(tiny):
    prune.l1_unstructured((model := tiny.build_hf_model()).lm_head, "weight", 0.3)
    gpt2port.save(model, "out", to="hf")
    assert_output_computes(model, tiny.ids)


def test_a_weight_whose_hook_never_runs_keeps_the_value_that_forward_reads(tiny):
    model = randomize_parameters(classes.Builtin(tiny))
    prune.l1_unstructured(projection := model.layers[0].attention.out_proj, "weight", 0.3)
    projection.weight_orig.data *= 2
    gpt2port.save(model, "out", to="hf")
    assert_output_computes(model, tiny.ids)


def test_a_sparse_weight_is_written_dense(tiny):
    model = tiny.build_book_model()
    expected = compute_logits(model, tiny.ids)
    model.out_head.weight = nn.Parameter(model.out_head.weight.detach().to_sparse())
    gpt2port.save(model, "out", to="hf")
    assert_logits_close(
        peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out"), tiny.ids, expected
    )


@pytest.mark.filterwarnings("ignore")
def test_packed_int8_layers_are_rejected(tiny):
    with expect_error("unsupported_model", "W_query", "torch.ao"):
        gpt2port.save(torch.ao.quantization.quantize_dynamic(tiny.build_book_model(), {nn.Linear}), "out", to="hf")


def test_a_wrapper_subclass_is_dequantized(tiny):
    model = quantize_mlps(tiny.build_book_model(), Int8Tensor)
    gpt2port.save(model, "out", to="hf")
    assert type(model.trf_blocks[0].ff.layers[0].weight) is Int8Tensor
    assert_output_computes(model, tiny.ids)
    assert gpt2port.doctor(model, "out").ok


def test_a_subclass_that_quantizes_activations_is_rejected(tiny):
    with expect_error("unsupported_model", "layers.0.weight", "DynamicInt8Tensor"):
        gpt2port.save(quantize_mlps(tiny.build_book_model(), DynamicInt8Tensor), "out", to="hf")


def test_the_class_option_applies_the_stored_pruning_mask(tiny):
    Path("model.py").write_text(
        "import classes, models\nfrom torch.nn.utils import prune\n"
        "def build():\n    model = classes.Fused(models.TinyGPT2())\n"
        "    prune.random_unstructured(model.layers[1].out, 'weight', 0.5)\n    return model\n"
    )
    torch.save((model := randomize_parameters(build_model_from_factory("model.py:build"))).state_dict(), "model.pth")
    gpt2port.convert("model.pth", "out", to="hf", model_class="model.py:build")
    assert_output_computes(model, tiny.ids)


@pytest.mark.parametrize("method", METHODS)
def test_a_reparametrized_model_takes_its_own_state_dict(tiny, method):
    saved, model = (randomize_parameters(classes.Fused(tiny), seed) for seed in (1, 2))
    for module in (saved, model):
        METHODS[method](module.eval().layers[1].fused)
    torch.save(saved.state_dict(), "model.pth")
    gpt2port.load_into(model, "model.pth")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert gpt2port.doctor(model, "model.pth").ok


@pytest.mark.parametrize(
    ("prepare_saved", "prepare_target"),
    [
        (prune_twice, lambda layer: None),
        (prune_twice, lambda layer: [prune.identity(layer, name) for name in ("weight", "bias")]),
        *((partial(nn.utils.weight_norm, dim=dim), lambda layer: None) for dim in (0, 1, None)),
    ],
)
def test_a_reparametrized_state_dict_loads_into_an_unpruned_model(tiny, prepare_saved, prepare_target):
    saved, model = classes.Fused(tiny), classes.Fused(tiny)
    prepare_saved(saved.layers[1].fused)
    prepare_target(model.layers[1].fused)
    torch.save(randomize_parameters(saved).state_dict(), "model.pth")
    gpt2port.load_into(model, "model.pth")
    assert_logits_close(model, tiny.ids, compute_logits(saved, tiny.ids))


@pytest.mark.parametrize(("method", "name"), [("prune", "pruning"), ("weight_norm", "parametrization")])
def test_a_function_that_needs_plain_parameters_names_the_method(tiny, method, name):
    METHODS[method]((model := randomize_parameters(classes.Fused(tiny))).layers[0].out)
    before = take_snapshot(model)
    for call in [
        lambda: gpt2port.load_into(model, tiny.save_hf("source")),
        lambda: gpt2port.save(model, "out", to="hf", optimizer=torch.optim.AdamW(model.parameters())),
        lambda: gpt2port.infer(model),
    ]:
        with expect_error("incompatible_target", "layers.0.out.weight", name):
            call()
    assert take_snapshot(model) == before
