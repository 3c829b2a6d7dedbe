"""Wraps every private torch API that gpt2port uses.

torch may change these in any release. tests/utils/test_torch_private.py has a test for each.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

# ---- A module's own dicts. Changing one bypasses the module's `__setattr__`.


def get_own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def get_own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def get_own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


# ---- Hooks


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_forward_hooks() -> bool:
    """Return whether a forward hook is registered for all modules."""
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_hooks or hooks._global_forward_pre_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    """Return whether `module` has backward hooks, or any are registered for all modules."""
    hooks = torch.nn.modules.module
    has_global = hooks._global_backward_hooks or hooks._global_backward_pre_hooks
    return bool(module._backward_hooks or module._backward_pre_hooks or has_global)


def get_forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def get_pruned_name(hook: Any) -> str:
    """Return the name of the tensor that a hook of `torch.nn.utils.prune` computes."""
    return hook._tensor_name


def remove_hooks(module: nn.Module, predicate: Callable[[Any], bool]) -> None:
    """Remove the forward, forward-pre and state-dict-pre hooks that satisfy `predicate`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._state_dict_pre_hooks):
        for key, hook in list(hooks.items()):
            if predicate(hook):
                del hooks[key]


class StateDictEditor(nn.Module):
    """A module that edits its part of a state dict, also when it is saved or loaded inside a larger module.

    torch's public hooks would not do: they belong to an instance, so a model pickled without them would lack them.
    """

    def edit_before_save(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Add entries to `state_dict`; they precede the module's own."""

    def edit_before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Edit `state_dict`, which is a copy of the caller's."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.edit_before_save(destination, prefix)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.edit_before_load(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def disable_torch_function() -> AbstractContextManager[Any]:
    """Disable every `TorchFunctionMode` in this thread."""
    return torch._C.DisableTorchFunction()


def has_torch_dispatch(tensor: Tensor) -> bool:
    """Return whether the tensor's class intercepts operators, as a wrapper around quantized values does."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


# ---- torch.compile


def unwrap_compiled_module(module: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` wrapped in `module`, or None."""
    return module._modules.get("_orig_mod")


def unwrap_compiled_function(function: FunctionType) -> Any:
    """Return the function that `torch.compile` wrapped in `function`, or None."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None  # `functools.wraps` copies the attribute to a user's own wrapper
    return getattr(function, "_torchdynamo_orig_callable", None)


def disable_compiler() -> AbstractContextManager[Any]:
    """Run compiled functions eagerly, in this thread only.

    `torch.compiler.set_stance` would affect every thread. But torch.compile also skips a thread that claims to be
    inside a fake tensor's kernel. No fake tensor is created, since the mode is never entered.
    """
    if "torch._dynamo" not in sys.modules:  # nothing is compiled
        return nullcontext()
    mode = torch._subclasses.FakeTensorMode()
    mode.in_kernel_invocation = True
    return torch._guards.tracing(torch._guards.TracingContext(mode))


# ---- Transforms


def is_transforming() -> bool:
    """Return whether `torch.func`, forward-mode AD or a dispatch mode such as a FLOP counter is active."""
    is_forward_mode = torch.autograd.forward_ad._current_level >= 0
    return is_forward_mode or torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0


def has_saved_tensor_hooks() -> bool:
    """Return whether saved-tensor hooks are active, as under activation checkpointing."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


# ---- TorchScript


def unwrap_scripted_function(function: Any) -> Any:
    """Return the function that `torch.jit.script` or `torch.jit.trace` compiled, or None if it was not kept."""
    return getattr(function, "_torchdynamo_inline", None)


# ---- FSDP


def is_flattened_by_fsdp1(module: nn.Module) -> bool:
    return "_flat_param" in module._parameters


def iter_unsharded_parameters(module: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield (unsharded copy, sharded parameter) for each parameter that FSDP2 left all-gathered in `module`."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    for group in filter(None, groups):
        for parameter in group.fsdp_params:
            if parameter.sharded_state.name != "SHARDED":
                owner = parameter._module_info
                yield owner.module._parameters[owner.param_name], parameter.sharded_param


def get_local_ranges(sharded: Any) -> list[range]:
    """Return the indices of the DTensor `sharded` that this rank holds, for each axis."""
    (chunk,) = sharded.__create_chunk_list__()  # as torch.distributed.checkpoint asks
    return [range(start, start + length) for start, length in zip(chunk.offsets, chunk.sizes, strict=True)]


# ---- oneDNN's matrix products


def has_onednn_linear() -> bool:
    """Return whether this build of torch has the operators below."""
    return hasattr(torch.ops.mkldnn, "_linear_pointwise") and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


def has_bfloat16_instructions() -> bool:
    """Return whether the CPU has bfloat16 instructions that oneDNN may use."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16") and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def pack_onednn_weight(weight: Tensor, rows: int) -> Tensor:
    """Return a copy of a linear `weight` in oneDNN's packed layout, for inputs of about `rows` rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gelu: str | None = None) -> Tensor:
    """Apply `F.linear` with a plain or packed `weight`, and then `F.gelu(approximate=gelu)` unless `gelu` is None."""
    fused = "gelu" if gelu else "none"
    bias = None if bias is None else bias.contiguous()  # oneDNN ignores its strides
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, fused, [], gelu or "")


def apply_onednn_linear_add(x: Tensor, weight: Tensor, bias: Tensor, addend: Tensor) -> Tensor:
    """Return `F.linear(x, weight, bias) + addend`, rounded to the weight's dtype only after the sum."""
    return torch.ops.mkldnn._linear_pointwise.binary(x, addend, weight, bias.contiguous(), "add")
