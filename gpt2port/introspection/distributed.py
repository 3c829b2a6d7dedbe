"""Shards and collective calls, for a model under DDP or FSDP2."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from gpt2port import errors
from gpt2port.introspection.user_model import is_sharded
from gpt2port.tensors import Tensor
from gpt2port.utils import torch_private


def get_local_shard(parameter: Any, values: Tensor) -> tuple[torch.Tensor, Tensor]:
    """Return this process's shard of `parameter`, and the corresponding slice of `values`."""
    if not is_sharded(parameter):
        return parameter.detach(), values
    for axis, indices in enumerate(torch_private.get_local_ranges(parameter)):
        values = values.slice_axis(axis, indices.start, indices.stop)
    return parameter.detach().to_local(), values


def gather_tensors[K](tensors: Mapping[K, Any]) -> dict[K, Any]:
    """Return the full `tensors` on the CPU in process 0. The others hold one at a time, and get an empty dict."""
    gathered: dict[int, Any] = {}
    for identity, value in {id(value): value for value in tensors.values()}.items():
        value = value.detach().full_tensor() if is_sharded(value) else value
        if dist.get_rank() == 0:
            gathered[identity] = value.detach().cpu() if isinstance(value, torch.Tensor) else value
    return {key: gathered[id(value)] for key, value in tensors.items()} if gathered else {}


def run_in_all_processes[T](function: Callable[[], T], group: Any = None) -> T:
    """Call `function`. If it fails in one process of `group`, raise an error with that code in all, so none blocks."""
    failures: list[tuple[type[Exception], str] | None] = [None] * dist.get_world_size(group)
    try:
        with errors.wrap_resource_errors():
            result = function()
    except Exception as error:
        # A subclass from another module may have another constructor.
        public_classes = (base for base in type(error).__mro__ if base.__module__ == errors.__name__)
        error_class = next(public_classes, errors.ModuleExecutionError)
        dist.all_gather_object(failures, (error_class, f"In process {dist.get_rank()}: {error}"), group)
        raise
    dist.all_gather_object(failures, None, group)
    for error_class, message in filter(None, failures):
        raise error_class(*message.splitlines())
    return result


def run_in_first_process[T](function: Callable[[], T]) -> T:
    """Call `function` in process 0, and return its result or raise its error in all processes."""
    results: list[Any] = [run_in_all_processes(function if dist.get_rank() == 0 else lambda: None)]
    dist.broadcast_object_list(results, src=0)
    return results[0]
