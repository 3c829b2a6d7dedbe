"""Validates and writes values into a user's tensors in place, on any device, in any dtype, and sharded or not."""

import operator
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpt2port.errors import IncompatibleTargetError, ModuleExecutionError, NonFiniteValueError
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.distributed import get_local_shard
from gpt2port.introspection.user_model import set_tensor
from gpt2port.tensors import Tensor, map_in_parallel
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.tensors.lazy import Region
from gpt2port.tensors.parallel import run_on_calling_thread
from gpt2port.tensors.torch_bridge import get_dtype_name, to_numpy, to_torch

_CHUNK_BYTES = 8 << 20  # the size of the buffer for a copy to another dtype or device

type Writes = dict[str, tuple[torch.Tensor, Tensor]]  # by name: the destination, and its new values


def validate_writes(writes: Writes, buffer_names: Collection[str], source_path: Path) -> None:
    """Read this process's part of all values, which verifies the source's checksums and detects NaN and overflow.

    A buffer may be boolean, or a mask with infinite values.
    """
    shards = {name: get_local_shard(*write) for name, write in writes.items()}
    map_in_parallel(lambda name: _validate_values(source_path, name, name in buffer_names, *shards[name]), shards)


def _validate_values(source_path: Path, name: str, is_buffer: bool, destination: torch.Tensor, values: Tensor) -> None:
    if not is_buffer and get_dtype_name(destination.dtype) not in FLOAT_DTYPES:
        raise IncompatibleTargetError(
            f"{name} has the unsupported dtype {destination.dtype}.", "Load the weights first, and quantize afterwards."
        )
    may_overflow = not is_buffer and destination.dtype == torch.float16 and values.dtype != "float16"
    for region in values.iter_regions(_CHUNK_BYTES):
        if not may_overflow:
            values.view(region)
        elif abs(values.cast("float32").view(region)).max(initial=0) > torch.finfo(torch.float16).max:
            raise NonFiniteValueError(
                f"{source_path} has a value for {name} outside the range of float16.",
                "Use bfloat16, which has float32's range.",
            )


@torch.no_grad()
def write_parameters(
    model: BaseModelView, writes: Writes, untrained_copies: dict[str, str], device: torch.device
) -> None:
    """Apply `writes`, and update PEFT's `untrained_copies`. Meta parameters and masks are allocated on `device`."""
    destinations = {name: tensor for name, (tensor, _) in writes.items()}
    for module in model.full_model.fsdp_modules:  # an unsharded copy would keep the old values
        module.reshard()
    _materialize_meta_parameters(destinations, device)
    for name, mask in model.call.masks.items():
        if not any(model.buffers.get(name) is tensor for tensor in destinations.values()):
            set_tensor(model.modules, name, mask.to(device))
    shards = [get_local_shard(*write) for write in writes.values()]
    map_in_parallel(lambda shard: copy_values(*shard), shards)
    # A backward pass over an earlier graph must fail, as it does after any other in-place write.
    torch.autograd.graph.increment_version(list(destinations.values()))
    for copy_name, original_name in untrained_copies.items():
        model.full_model.parameters[copy_name].detach().copy_(model.parameters[original_name].detach())


@torch.inference_mode(False)
def _materialize_meta_parameters(parameters: dict[str, torch.Tensor], device: torch.device) -> None:
    """Allocate the meta `parameters` on `device`: all of them, or after an error none.

    Each keeps its identity, since tied modules and optimizers refer to it.
    """
    swapped: list[tuple[torch.Tensor, torch.Tensor]] = []
    for name, parameter in parameters.items():
        if parameter.is_meta:
            allocated = torch.empty_like(parameter, device=device)
            if isinstance(parameter, nn.Parameter):
                allocated = nn.Parameter(allocated, parameter.requires_grad)
            vars(allocated).update(vars(parameter))
            try:
                torch.utils.swap_tensors(parameter, allocated)
            except RuntimeError:
                for tensors in swapped:
                    torch.utils.swap_tensors(*tensors)
                raise ModuleExecutionError(
                    f"{name} is on the meta device, and another tensor still refers to it.",
                    "Delete the outputs of earlier forward passes, and any view of it, before loading.",
                ) from None
            swapped.append((parameter, allocated))


def copy_values(destination: torch.Tensor, values: Tensor) -> None:
    """Read `values` directly into `destination` if device and dtype allow that, and otherwise in chunks."""
    if destination.is_cpu and get_dtype_name(destination.dtype) == values.dtype:
        values.to_numpy(out=to_numpy(destination))
        return

    def write_region(region: Region, chunk: torch.Tensor) -> None:
        with torch.inference_mode(destination.is_inference()):
            destination[region] = chunk.to(destination.device)

    run: Any = operator.call if destination.is_cpu else run_on_calling_thread
    for region in values.iter_regions(_CHUNK_BYTES):
        chunk = values
        for axis, span in enumerate(region):
            chunk = chunk.slice_axis(axis, span.start, span.stop)
        run(partial(write_region, region, to_torch(chunk.to_numpy())))
