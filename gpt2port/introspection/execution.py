"""Runs a user's model on other weights. A private copy runs under a `TensorGuard`, so the original is only read."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from gpt2port.errors import ModuleExecutionError
from gpt2port.introspection.calling_convention import get_language_model
from gpt2port.introspection.private_copy import create_private_copy
from gpt2port.introspection.reparametrization import remove_reparametrizations
from gpt2port.introspection.tensor_guard import TensorGuard
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.user_model import UserModel, is_sharded, is_square, set_tensor
from gpt2port.runtime.model_utils import extract_logits
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.torch_bridge import CPU, use_full_precision
from gpt2port.utils import torch_private

type StateDict = Mapping[str, torch.Tensor]

_MIN_SHARED_MASK_SIZE = 1 << 16  # elements


class CannotRunError(ModuleExecutionError):
    """The model's code raised an exception, or returned no logits."""

    @property
    def reason(self) -> str:
        return self.args[0]


def run_model(
    model: UserModel,
    weights: StateDict,
    batch: Sequence[Sequence[Any]],
    trace: Trace | None = None,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype | None = torch.float32,
    training: bool = False,
) -> Array:
    """Return the logits of `batch[0]`: [T, n_out], or only the last row if the model returns only that.

    The default `device` is the CPU, with the model's own as a fallback. `dtype` overrides the casts in the model's
    code; None keeps its own dtypes. Dropout is disabled even with `training`.
    """
    rows = [model.call.pad_ids(ids) for ids in batch]
    weights = {**weights, **{name: mask for name, mask in model.call.masks.items() if name in model.buffers}}
    for run_device in [device] if device else dict.fromkeys([CPU, model.device]):
        try:
            with use_full_precision(run_device), torch_private.disable_compiler(), torch.no_grad():
                ids = torch.tensor(rows, device=run_device)
                output = _run_copy(model, weights, ids, trace, dtype, training)
            logits = extract_logits(output)
            if logits is None:
                raise TypeError(f"it returned {output!r:.60}")
            return model.call.extract_first_sequence(logits.cpu().float(), len(batch), len(batch[0])).numpy()
        except Exception as error:
            last_error = error
    message = " ".join(str(last_error).split())
    raise CannotRunError(
        f"{model.name} cannot be run: {type(last_error).__name__}: {message[:300]}",
        f"It must take ids of shape {[len(batch), len(batch[0])]} as its first argument, and return logits.",
    ) from last_error


@contextmanager
def create_guarded_copy(model: UserModel) -> Iterator[nn.Module]:
    """Yield a private copy that shares the model's weights copy-on-write."""
    guard = TensorGuard()
    with create_private_copy(model.module, guard.get_substitute) as copy, guard:
        yield copy


def get_state_dict(model: UserModel) -> dict[str, Any]:
    """Return the state dict of a copy, since `state_dict()` and its hooks may modify the module."""
    with create_guarded_copy(model) as copy:
        model.adjust_copy(copy, CPU, None)
        return copy.state_dict()


def _run_copy(
    model: UserModel, weights: StateDict, ids: torch.Tensor, trace: Trace | None, dtype: Any, training: bool
) -> Any:
    parameter_dtypes = {parameter.dtype for parameter in model.parameters.values()}
    replaced_dtypes = {torch.float16, torch.bfloat16, torch.float32} | (parameter_dtypes & {torch.float64})
    guard = TensorGuard(dict.fromkeys(replaced_dtypes - {dtype}, dtype) if dtype else {})
    substitutes = _create_substitutes(model, weights, guard, ids.device, dtype)
    ids, keywords = model.call.build_inputs(ids)
    originals = model.tensors
    # The trace receives a call before the guard substitutes its tensors, so it needs the originals' names too.
    names = [name for name in weights if name in model.parameters]
    named_parameters = [(name, tensors[name]) for tensors in (originals, substitutes) for name in names]

    with create_private_copy(model.module, guard.get_substitute) as copy:
        for name in model.computed_weights:
            remove_reparametrizations(copy.get_submodule(name.rpartition(".")[0]))
        model.adjust_copy(copy, ids.device, dtype)
        # Until here, both names of a tied weight refer to one substitute, which has the weight's Python attributes.
        modules = dict(copy.named_modules(remove_duplicate=False))
        for name, substitute in substitutes.items():
            vars(substitute).update(vars(guard.get_substitute(originals[name])))
            set_tensor(modules, name, substitute)
        for module in copy.modules():  # a TorchFunctionMode disables the fast path that this layer takes for users
            if trace is None and type(module).forward is nn.TransformerEncoderLayer.forward:
                vars(module)["forward"] = guard.suspend_mode()(module.forward)
        with guard:
            set_mode = copy.train if training else copy.eval
            set_mode()  # some LoRA layers write to their weights here
            with trace.record_forward(copy, named_parameters, ids) if trace else nullcontext():
                return get_language_model(copy)(ids, **keywords)


def _create_substitutes(
    model: UserModel, weights: StateDict, guard: TensorGuard, device: torch.device, dtype: torch.dtype | None
) -> dict[str, torch.Tensor]:
    """Return the copy's tensor for each parameter and buffer name: from `weights`, or else from the model."""

    def convert_tensor(tensor: torch.Tensor, is_parameter: bool, dtype: torch.dtype) -> torch.Tensor:
        if is_parameter and (tensor.is_meta or is_sharded(tensor)):  # it is unbound, or `weights` would contain it
            return torch.zeros(tensor.shape, device=device, dtype=dtype)
        # A buffer is copied, unless it is a large mask. Those total hundreds of MiB, and are shared like the weights.
        is_large_mask = is_square(tensor) and tensor.numel() >= _MIN_SHARED_MASK_SIZE
        dtype = dtype if is_parameter or tensor.is_floating_point() else tensor.dtype
        return guard.share_storage(tensor).to(device, dtype, copy=not (is_parameter or is_large_mask))

    originals = model.tensors
    weights_by_original = {id(originals[name]): tensor for name, tensor in weights.items()}
    substitutes: dict[str, torch.Tensor] = {}
    converted: dict[int, torch.Tensor] = {}  # so that a tensor with two names is converted once
    for name, original in originals.items():
        source = weights.get(name, weights_by_original.get(id(original), original))
        if id(source) not in converted:
            converted[id(source)] = convert_tensor(source, name in model.parameters, dtype or original.dtype)
        # Each name in `weights` gets a distinct object, so that the trace can distinguish a tied weight's names.
        substitutes[name] = converted[id(source)].detach() if name in weights else converted[id(source)]
        guard.set_substitute(original, substitutes[name])
    return substitutes
