"""Linear layers through oneDNN, forward and backward. On some x86 CPUs, torch's default takes twice as long.

The layers remain plain `nn.Linear`s. One that is wrapped, hooked or being traced is called normally.
"""

from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt2port.utils.torch_private import (
    apply_onednn_linear,
    has_backward_hooks,
    has_forward_hooks,
    has_global_forward_hooks,
    has_onednn_linear,
    has_saved_tensor_hooks,
    is_transforming,
)

# oneDNN repacks the weight on every call, which a smaller matmul does not amortize.
_MIN_ROWS = 32
_MIN_MULTIPLICATIONS = 1 << 23


def call_module(module: nn.Module, x: Tensor) -> Tensor:
    """Return `module(x)`, using oneDNN for an nn.Linear, including one inside an nn.Sequential."""
    if not _is_eager_on_cpu(x):
        return module(x)
    if _is_unmodified(module, nn.Sequential):
        for child in module:
            x = call_module(child, x)
        return x
    if _is_unmodified(module, nn.Linear) and _should_use_onednn(x, module):
        y = _OneDNNLinear.apply(x.flatten(0, -2).contiguous(), module.weight, module.bias)
        return y.unflatten(0, x.shape[:-1])
    return module(x)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b` for float32 CPU tensors, without autograd."""
    return apply_onednn_linear(a, b.T, None) if can_use_onednn() else a @ b


def has_original_forward(module: nn.Module, module_type: type[nn.Module]) -> bool:
    """Return whether calling `module` runs exactly `module_type.forward`, with no override, patch or forward hook."""
    forward = getattr(module.forward, "__func__", None)
    if forward is None or forward is not module_type.forward:
        return False
    defining_module = getattr(forward, "__globals__", {}).get("__name__")  # the class itself may be patched
    return defining_module == module_type.__module__ and not has_forward_hooks(module)


def can_use_onednn() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability().startswith("AVX")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and has_onednn_linear()
    )


def _is_eager_on_cpu(x: Tensor) -> bool:
    """Return False under a compiler, a tracer or `torch.func`, which must see torch's standard operators."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        and not torch.is_autocast_enabled("cpu")
        and not torch.overrides.has_torch_function((x,))
        and not is_transforming()
        and not has_saved_tensor_hooks()  # a checkpointed block must save the same tensors when it is recomputed
    )


def _is_unmodified[M: nn.Module](module: nn.Module, module_type: type[M]) -> TypeGuard[M]:
    has_hooks = has_global_forward_hooks() or has_backward_hooks(module)
    return type(module) is module_type and has_original_forward(module, module_type) and not has_hooks


def _should_use_onednn(x: Tensor, layer: nn.Linear) -> bool:
    weight = layer.weight
    operands = [x, weight] if layer.bias is None else [x, weight, layer.bias]
    row_count = x.shape[:-1].numel()
    return (
        all(type(t) in (nn.Parameter, Tensor) and t.is_cpu and t.dtype == torch.float32 for t in operands)
        and weight.layout == torch.strided
        and weight.is_contiguous()
        and x.shape[-1] == weight.shape[1]
        and row_count >= _MIN_ROWS
        and row_count * weight.numel() >= _MIN_MULTIPLICATIONS
        and can_use_onednn()
    )


class _OneDNNLinear(torch.autograd.Function):
    """`F.linear` on matrices. The backward pass applies this function too, so it supports double backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)  # a frozen layer saves no input
        return apply_onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        grad_output = grad_output.contiguous()
        linear = _OneDNNLinear.apply if _is_eager_on_cpu(grad_output) else F.linear
        return (
            linear(grad_output, weight.T, None) if needs_x else None,
            linear(grad_output.T, x.T, None) if needs_weight else None,
            grad_output.sum(0) if needs_bias else None,
        )
