"""Conversions between lazy tensors and torch tensors, and contexts that run torch in full precision."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from gpt2port.errors import InvalidOptionError
from gpt2port.tensors.dtypes import FLOAT_DTYPES, Array
from gpt2port.tensors.lazy import ComputedTensor, MetaTensor, Region, Tensor
from gpt2port.tensors.parallel import map_in_parallel, run_on_calling_thread

Device = str | torch.device

CPU = torch.device("cpu")
_MATMUL_FUNCTIONS = {
    *("linear", "matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "tensordot", "conv1d"),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
}


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def to_torch(values: Array) -> torch.Tensor:
    """Return a torch tensor that shares the memory of `values`."""
    if values.dtype == FLOAT_DTYPES["bfloat16"]:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def to_numpy(tensor: torch.Tensor) -> Array:
    """Return `tensor` as an array, which shares its memory if it is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(FLOAT_DTYPES["bfloat16"])
    return tensor.numpy()


def from_torch(tensor: torch.Tensor) -> Tensor:
    """Return a lazy tensor that copies one region at a time from the device of `tensor`."""
    dtype = get_dtype_name(tensor.dtype)
    if dtype not in FLOAT_DTYPES:
        return MetaTensor(tensor.shape, dtype)

    def view(region: Region) -> Array:
        return to_numpy(tensor.detach()[region])

    if tensor.is_cpu:
        return ComputedTensor(tensor.shape, dtype, view)
    return ComputedTensor(tensor.shape, dtype, lambda region: run_on_calling_thread(lambda: view(region)))


def materialize_tensors(tensors: Mapping[str, Tensor], device: Device) -> dict[str, torch.Tensor]:
    device = resolve_device(device)

    def load_tensor(tensor: Tensor) -> torch.Tensor:
        values = to_torch(tensor.to_numpy())
        return values if device == CPU else run_on_calling_thread(lambda: values.to(device))

    return dict(zip(tensors, map_in_parallel(load_tensor, tensors.values()), strict=True))


def resolve_device(device: Device) -> torch.device:
    try:
        if (resolved := torch.empty(0, device=device).device).type != "meta":
            return resolved
        cause = "it stores no values"
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = str(error).splitlines()[0]
    raise InvalidOptionError(f"The device {device} cannot be used: {cause}.", "Choose another, such as cpu.")


def iter_tensors(value: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors in `value`, the arguments or the result of a torch function."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_tensors(item)


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def use_full_precision_cpu() -> AbstractContextManager[None]:
    """Run gpt2port's torch code on the CPU in full precision, whatever the caller has configured for training."""
    return use_full_precision(CPU)


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Override the caller's autocast, TF32 and default device, in this thread only.

    If the caller set a default device, it becomes `device`, since code that was written under one relies on it.
    """
    with ExitStack() as stack:
        if torch.get_default_device() != CPU:
            stack.enter_context(device)
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if _has_reduced_precision_matmul(device):
            stack.enter_context(_Float64MatmulMode())
        yield


def _has_reduced_precision_matmul(device: torch.device) -> bool:
    """Return whether float32 matmuls run in TF32 or bfloat16. A CPU is probed, since many ignore the setting."""
    if device.type == "cuda":
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    if device.type != "cpu":
        return False
    probe = torch.full((64, 64), 1 + 2**-20, dtype=torch.float32, device=device)
    return not torch.equal(probe @ torch.eye(64, dtype=torch.float32, device=device), probe)


class _Float64MatmulMode(TorchFunctionMode):
    """Runs float32 matmuls in float64. Setting `fp32_precision` instead would affect every thread."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        is_matmul = getattr(func, "__name__", "").strip("_") in _MATMUL_FUNCTIONS and kwargs.get("out") is None
        if not is_matmul or next(iter_tensors((args, kwargs))).dtype != torch.float32:
            return func(*args, **kwargs)
        args, kwargs = map_tensors(
            lambda tensor: tensor.double() if tensor.dtype == torch.float32 else tensor, (args, kwargs)
        )
        return map_tensors(torch.Tensor.float, func(*args, **kwargs))
