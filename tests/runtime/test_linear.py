"""GPTModel's oneDNN linear layers behave like torch's default implementation."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import gpt2port
import peers
from gpt2port.runtime.generation import complete
from gpt2port.runtime.linear import can_use_onednn
from models import TinyGPT2, randomize_parameters

pytestmark = pytest.mark.skipif(not can_use_onednn(), reason="needs oneDNN on an x86 CPU")

SIZES = TinyGPT2(n_vocab=301, n_ctx=64, n_embd=256, n_layer=1)  # large enough for the oneDNN path
IDS = torch.randint(301, (3, 64), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model():
    model = gpt2port.GPTModel(SIZES.cfg | {"tie_head": True})
    randomize_parameters(model)
    return model.train()


def compute_loss(logits):
    return nn.functional.cross_entropy(logits.flatten(0, 1), IDS.flatten())


def compute_gradients(model):
    return torch.autograd.grad(
        compute_loss(model(IDS)), [tensor for tensor in model.parameters() if tensor.requires_grad]
    )


def run_without_onednn(function):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return function()


def assert_close(actual, expected):
    scale = max(tensor.abs().max().item() for tensor in expected)
    torch.testing.assert_close(list(actual), list(expected), rtol=1e-4, atol=1e-5 * scale)


def test_every_linear_layer_uses_onednn_and_gradients_match_torch(model):
    with torch.profiler.profile() as profile:
        actual = compute_gradients(model)
    names = [event.name for event in profile.events()]
    assert names.count("mkldnn::_linear_pointwise") == 7 * 3 and "aten::addmm" not in names
    assert_close(actual, run_without_onednn(lambda: compute_gradients(model)))


def test_logits_support_inplace_operations(model):
    def compute_inplace_gradients():
        return torch.autograd.grad(model(IDS).div_(2).sum(), list(model.parameters()))

    assert_close(compute_inplace_gradients(), run_without_onednn(compute_inplace_gradients))


def test_second_derivatives_batched_gradients_and_jvp_match_torch(model):
    ff, x = model.trf_blocks[0].ff, torch.randn(3, 64, 256, requires_grad=True)
    cotangents = torch.randn(2, 3, 64, 256)

    def compute_second_derivatives():
        first = torch.autograd.grad(ff(x).square().sum(), [x, *ff.parameters()], create_graph=True)
        return torch.autograd.grad(sum(tensor.square().sum() for tensor in first), [x, *ff.parameters()])

    def compute_batched_gradients():
        return torch.autograd.grad(ff(x), [x, *ff.parameters()], cotangents, is_grads_batched=True)

    def compute_jvp():
        with forward_ad.dual_level():
            return [forward_ad.unpack_dual(ff(forward_ad.make_dual(x, cotangents[0]))).tangent]

    for function in (compute_second_derivatives, compute_batched_gradients, compute_jvp):
        assert_close(function(), run_without_onednn(function))


def test_torch_func_grad_matches_autograd(model):
    compute_grad = torch.func.grad(lambda weights: compute_loss(torch.func.functional_call(model, weights, IDS)))
    assert_close(compute_grad(dict(model.named_parameters())).values(), compute_gradients(model))


@pytest.mark.parametrize(
    "hook_type", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
@pytest.mark.parametrize("name", ["out_head", "trf_blocks.0.ff.layers", "trf_blocks.0.ff.layers.2"])
def test_module_hooks_are_called(model, hook_type, name):
    module, called_modules = model.get_submodule(name), []
    with getattr(module, f"register_{hook_type}")(lambda called, *_: called_modules.append(called)):
        compute_gradients(model)
    assert called_modules == [module]


def test_global_hooks_and_flop_counter_see_every_linear_layer(model):
    called_modules = set()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: called_modules.add(module)):
        model(IDS)
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    assert called_modules >= set(layers)
    with FlopCounterMode(display=False) as counter:
        model(IDS)
    assert counter.get_total_flops() >= sum(2 * IDS.numel() * layer.weight.numel() for layer in layers)


def test_lora_gradients_match_torch(model):
    peft = peers.require_module("peft")
    config = peft.LoraConfig(target_modules=["W_query", "layers.0"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    actual = compute_gradients(adapted)
    assert len(actual) == 4
    assert_close(actual, run_without_onednn(lambda: compute_gradients(adapted)))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing_preserves_gradients(model, use_reentrant):
    expected, block = compute_gradients(model), model.trf_blocks[0]
    forward = block.forward
    block.forward = lambda x: checkpoint(forward, x, use_reentrant=use_reentrant)
    compute_loss(model(IDS)).backward()
    assert_close([tensor.grad for tensor in model.parameters()], expected)


def test_model_compiles_without_graph_breaks(model):
    assert_close(compute_gradients(torch.compile(model, fullgraph=True, backend="aot_eager")), compute_gradients(model))


def test_autocast_applies_to_linear_layers(model):
    with torch.autocast("cpu"):
        assert model(IDS).dtype == torch.bfloat16


def test_ddp_gradients_match(model, tmp_path):
    expected = compute_gradients(copy.deepcopy(model))
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(2):  # a missing gradient is detected only in the next step
            model.zero_grad()
            compute_loss(wrapped(IDS)).backward()
    finally:
        dist.destroy_process_group()
    assert_close([tensor.grad for tensor in model.parameters()], expected)


def test_checkpointed_block_allows_removing_a_hook_before_recomputation(model):
    block, x = model.trf_blocks[0], torch.randn(3, 64, 256, requires_grad=True)
    expected = torch.autograd.grad(block(x).square().sum(), [x, *block.parameters()])
    with block.att.out_proj.register_forward_hook(lambda *_: None):
        y = checkpoint(block, x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.square().sum(), [x, *block.parameters()]), expected)


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_parameter_may_be_a_strided_view(model, name):
    def compute_outputs():
        rows = complete(model, IDS[:, :60], 1)
        return model(IDS), torch.tensor([row.logprobs for row in rows])

    expected, layer = compute_outputs(), model.trf_blocks[0].att.W_value
    values = getattr(layer, name).detach()
    setattr(layer, name, nn.Parameter(torch.stack([values, values + 9], dim=-1)[..., 0]))
    assert_close(compute_outputs(), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16])
def test_other_dtypes_use_torchs_matmul(model, dtype):
    model.to(dtype)
    assert torch.equal(model(IDS), run_without_onednn(lambda: model(IDS)))


def test_patched_linear_forward_is_called(model):
    with mock.patch.object(nn.Linear, "forward", autospec=True, side_effect=nn.Linear.forward) as forward:
        model(IDS)
    assert forward.call_count == 7


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_traced_onnx_export_matches_the_model(model):
    onnxruntime = peers.require_module("onnxruntime")
    torch.onnx.export(model.eval(), (IDS,), "traced.onnx", input_names=["ids"], dynamo=False)
    (logits,) = onnxruntime.InferenceSession("traced.onnx").run(None, {"ids": IDS.numpy()})
    assert_close([torch.from_numpy(logits)], [model(IDS)])
