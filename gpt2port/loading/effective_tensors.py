"""Computes the weights of a state dict that was saved under torch's pruning or weight_norm hooks."""

import functools
from dataclasses import replace

import numpy as np

from gpt2port.errors import OptimizerStateError, UnsupportedModelError
from gpt2port.formats.container import Container
from gpt2port.mapping.names import summarize_names
from gpt2port.tensors import ComputedTensor, Tensor, dtypes
from gpt2port.tensors.dtypes import Array
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note


def merge_reparametrized_tensors(container: Container) -> Container:
    """Replace NAME_orig and NAME_mask, or NAME_v and NAME_g, with the tensor NAME that torch computes from them.

    The names of `torch.nn.utils.parametrize` do not determine the function, so those tensors are left as they are.
    """
    tensors, merged = dict(container.tensors), []
    for stored_name, values in container.tensors.items():
        name, _, suffix = stored_name.rpartition("_")
        factor_name = {"orig": f"{name}_mask", "v": f"{name}_g"}.get(suffix, "")
        factor = tensors.get(factor_name)
        if factor is None or name in tensors or not {values.dtype, factor.dtype} <= dtypes.FLOAT_DTYPES.keys():
            continue
        if weight := _apply_mask(values, factor) if suffix == "orig" else _apply_weight_norm(values, factor):
            del tensors[stored_name], tensors[factor_name]
            tensors[name] = weight.cast(values.dtype)
            merged.append(name)
    if not merged:
        return container
    names = summarize_names(merged)
    note = Note("effective_weights", f"took the effective values of {names}, computed by pruning or weight_norm")
    error = OptimizerStateError(
        f"{container.path} computes {names} by pruning or weight_norm, so its optimizer state is for other parameters.",
        f"Omit {format_option('optimizer')}.",
    )
    return replace(container, tensors=tensors, notes=[*container.notes, note], optimizer_read_error=error)


def reject_reparametrized_tie(container: Container, tied_names: list[str]) -> None:
    """Raise if one of `tied_names`, which each stand for two weights, is computed and not stored in `container`.

    A module that shares the parameter uses it without the hook, and code that reads the attribute gets the result.
    """
    if names := [name for name in tied_names if name not in container.tensors]:
        raise UnsupportedModelError(
            f"{container.path} computes the tied weight {summarize_names(names)} by pruning or weight_norm, "
            "and does not show whether the embedding and the LM head both use the result.",
            "Load it into the model with those hooks, and call gpt2port.save on that, "
            f"or give {format_option('model_class', 'FILE.py:FACTORY')}.",
        )


def _apply_mask(values: Tensor, mask: Tensor) -> Tensor | None:
    if values.shape != mask.shape:
        return None
    values, mask = values.cast("float64"), mask.cast("float64")
    return ComputedTensor(values.shape, "float64", lambda region: values.view(region) * mask.view(region))


def _apply_weight_norm(direction: Tensor, magnitude: Tensor) -> Tensor | None:
    """The norm is over the axes on which `magnitude` has length 1, or over all axes if it is a scalar."""
    shape = magnitude.shape or (1,) * len(direction.shape)
    axes = tuple(axis for axis, length in enumerate(shape) if length == 1)
    if len(shape) != len(direction.shape) or len(axes) < len(shape) - 1:
        return None
    if any(length not in (1, expected) for length, expected in zip(shape, direction.shape, strict=True)):
        return None
    direction = direction.cast("float64")

    @functools.cache
    def compute_factors() -> Array:
        norms = np.sqrt(np.square(direction.view_all()).sum(axes, keepdims=True))
        return np.broadcast_to(magnitude.cast("float64").view_all() / norms, direction.shape)

    return ComputedTensor(direction.shape, "float64", lambda region: direction.view(region) * compute_factors()[region])
