"""Aligns two models weight by weight, whatever their layouts, for `diff` and `verify --against`."""

import math
from typing import Any

import numpy as np

from gpt2port.export.changes import truncate_vocabulary
from gpt2port.export.rewrites import apply_exact_rewrites
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import build_slots
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import (
    BIAS,
    LM_HEAD_BIAS,
    LM_HEAD_WEIGHT,
    NORM_WEIGHT,
    TOKEN_EMBEDDING,
    WEIGHT,
    get_module_path,
    get_role,
    get_schema_table,
)
from gpt2port.tensors import Tensor, zeros
from gpt2port.utils.notes import Note

type TensorPair = tuple[Tensor | None, Tensor | None]


def align_weights(a: Checkpoint, b: Checkpoint) -> dict[str, TensorPair]:
    """Return the pair of tensors for each weight. A tied LM head is the embedding, and an absent bias is zero."""
    if not (a.has_builtin_schema and b.has_builtin_schema):
        return {name: (a.variables.get(name), b.variables.get(name)) for name in a.variables | b.variables}
    first, second = (checkpoint.variables for checkpoint in _trim_unshared_padding(a, b))
    deeper = max(a, b, key=lambda checkpoint: checkpoint.config.n_layer)
    pairs = {}
    for _, name, _ in get_schema_table().iter_variables(deeper.sizes):
        if present := first.get(name) or second.get(name):
            pairs[name] = (_get_effective_tensor(name, first, present), _get_effective_tensor(name, second, present))
    return pairs | {name: (a.extra_heads[name], b.extra_heads[name]) for name in a.extra_heads if name in b.extra_heads}


def apply_output_rewrites(source: Checkpoint, output: Checkpoint) -> Checkpoint:
    """Return `source` after the rewrites that converting to `output` applies, or `source` itself if there are none."""
    n_head = source.config.n_head or output.config.n_head
    if not n_head or (source.config.n_layer, source.config.n_embd) != (output.config.n_layer, output.config.n_embd):
        return source
    with_n_head = source.replace_config(n_head=n_head)
    slots = build_slots(output.table, output.sizes | {"n_head": output.config.n_head or n_head})
    if LM_HEAD_BIAS not in output.variables or output.variables[LM_HEAD_BIAS].is_zero():
        slots.pop(LM_HEAD_BIAS, None)  # an earlier conversion moved it
    rewritten = apply_exact_rewrites(with_n_head, output.config.attention_scales, slots)
    return source if rewritten is with_n_head else rewritten


def find_config_differences(a: Checkpoint, b: Checkpoint) -> dict[str, tuple[Any, Any]]:
    """Return both values of each config field that differs. An unknown `n_head` is not a difference."""
    if not (a.has_builtin_schema and b.has_builtin_schema):
        return {}
    first, second = _trim_unshared_padding(a, b)
    differences = first.config.find_differences(second.config)
    differences.pop("n_out", None)  # the LM head's shape already shows it
    if None in differences.get("n_head", ()):
        del differences["n_head"]
    if scales := differences.get("attention_scales"):
        differences["attention_scales"] = (scales[0] or "GPT-2's", scales[1] or "GPT-2's")
    return differences


def format_config_differences(a: Checkpoint, b: Checkpoint) -> list[str]:
    return [f"{key} ({first} and {second})" for key, (first, second) in find_config_differences(a, b).items()]


def list_comparison_omissions(a: Checkpoint, b: Checkpoint) -> list[Note]:
    """Return notes on the data that the weight comparison omits."""
    notes = []
    for checkpoint, trimmed in zip((a, b), _trim_unshared_padding(a, b), strict=True):
        if padding_count := checkpoint.config.n_vocab - trimmed.config.n_vocab:
            text = f"did not compare the {padding_count} rows of zeros that only {checkpoint.path} has"
            notes.append(Note("vocabulary_padding_not_compared", text))
    for checkpoint, other in ((a, b), (b, a)):
        if unshared_names := [name for name in checkpoint.extra_heads if name not in other.extra_heads]:
            text = f"did not compare the extra head that only {checkpoint.path} has: {summarize_names(unshared_names)}"
            notes.append(Note("extra_head_not_compared", text))
    if a.own_tokenizer and b.own_tokenizer and a.own_tokenizer.describe_difference(b.own_tokenizer):
        notes.append(Note("tokenizers_differ", "the two have different tokenizers"))
    return notes


def compute_relative_change(pair: TensorPair) -> float | None:
    """Return |B - A| / |A|, or None if the shapes are incompatible."""
    a, b = pair
    if a is None or b is None or a.shape[1:] != b.shape[1:]:
        return None
    row_count = min(a.shape[0], b.shape[0])  # a longer vocabulary or context is compared where both have rows
    squared_difference = squared_norm = 0.0
    for x, y in zip(*(t.slice_axis(0, 0, row_count).cast("float32").iter_blocks() for t in (a, b)), strict=True):
        squared_norm += float(np.square(x, dtype=np.float64).sum())
        squared_difference += 0 if np.array_equal(x, y) else float(np.square(np.subtract(y, x, dtype=np.float64)).sum())
    return math.sqrt(squared_difference / squared_norm) if squared_norm else float(squared_difference > 0)  # |A| = 0


def _trim_unshared_padding(a: Checkpoint, b: Checkpoint) -> tuple[Checkpoint, Checkpoint]:
    """Drop the all-zero vocabulary padding if the two vocabulary sizes differ."""
    if a.config.n_vocab == b.config.n_vocab:
        return a, b
    return truncate_vocabulary(a, a.n_tokens), truncate_vocabulary(b, b.n_tokens)


def _get_effective_tensor(name: str, variables: dict[str, Tensor], template: Tensor) -> Tensor | None:
    """Return the tensor `name` or its implied value, or None if the model lacks the whole layer."""
    if name in variables:
        return variables[name]
    if name == LM_HEAD_WEIGHT:
        return variables[TOKEN_EMBEDDING]
    module_path = get_module_path(name)
    has_layer = name == LM_HEAD_BIAS or any(f"{module_path}/{kind}" in variables for kind in (WEIGHT, NORM_WEIGHT))
    return zeros(template.shape, template.dtype) if get_role(name).kind == BIAS and has_layer else None
