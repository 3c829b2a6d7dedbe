"""Detects which saved weights include their LoRA update, by comparison with the base model. No file states it."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpt2port.adapters.lora_layers import LORA_B, LoraLayer, apply_lora_layers, list_input_first_layers
from gpt2port.errors import AdapterError
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.tensors import Tensor

_MIN_DISTANCE_RATIO = 10  # a rounding error is far below an update, and the distance to another model far above it


def find_merged_layers(
    model: Checkpoint, original: Mapping[str, Tensor], layers: Mapping[str, LoraLayer], advice: Sequence[str]
) -> list[str]:
    """Return the layers whose weight in `model` is W + scale * B @ A. LoRA freezes W, so any other equals `original`.

    A scale of 0 declares that the layer is merged, which is accepted unless its weight equals the original's.
    A replaced or resized layer has no original, so it takes the merge state of the other layers if they all agree.
    """

    def build_error(name: str, cause: str = "differs from the base's, with or without the LoRA update") -> AdapterError:
        return AdapterError(f"{model.path}: the weight of {name} {cause}.", *advice)

    merged_layers: list[str] = []
    replaced_layers: list[str] = []
    trained_layers, input_first_layers = [], list_input_first_layers(model.slots)
    for name, layer in layers.items():
        key = f"{name}.weight"
        weight = model.container.tensors[key]
        if layer.scale and not layer.table.merges_in_eval:
            continue
        if key not in original or original[key].shape != weight.shape:
            (replaced_layers if layer.scale else merged_layers).append(name)
            continue
        if not layer.tensors[LORA_B].is_zero():
            trained_layers.append(name)
        unmerged = {key: original[key].cast(weight.dtype)}
        base_distance = compute_distance({key: weight}, unmerged, [key])
        if not layer.scale:
            if not base_distance and name in trained_layers:
                raise build_error(name, "equals the base's, so its LoRA update is not merged")
            merged_layers.append(name)
        elif base_distance:
            merged = apply_lora_layers(unmerged, {name: layer}, input_first_layers, model.path)
            merged_distance = compute_distance({key: weight}, merged, [key])
            if _MIN_DISTANCE_RATIO * merged_distance < base_distance:
                merged_layers.append(name)
            elif _MIN_DISTANCE_RATIO * base_distance > merged_distance:
                raise build_error(name)
    merge_states = {name in merged_layers for name in trained_layers}
    if replaced_layers and len(merge_states) != 1:
        cause = "is not in the base with that shape, and the other layers do not show whether it is merged"
        raise build_error(replaced_layers[0], cause)
    return merged_layers + replaced_layers if True in merge_states else merged_layers


def compute_distance(actual: Mapping[str, Tensor], expected: Mapping[str, Tensor], names: Iterable[str]) -> float:
    """Return the Euclidean distance between the tensors called `names`."""
    norms = [
        np.linalg.norm(actual_block - expected_block)
        for name in names
        for actual_block, expected_block in zip(
            actual[name].cast("float32").iter_blocks(), expected[name].cast("float32").iter_blocks(), strict=True
        )
    ]
    return math.hypot(*norms)
