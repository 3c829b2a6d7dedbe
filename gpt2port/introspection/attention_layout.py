"""Completes an inferred binding from traced values: the order of Q, K and V, and the transposed square matrices."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from gpt2port.introspection.attention_variants import AttentionVariant
from gpt2port.introspection.binding import Binding
from gpt2port.introspection.faults import GROUPED_QUERIES, WRONG_HEAD_DIM
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.trace_matching import TracedValues, compute_relative_error
from gpt2port.mapping.slots import Slot
from gpt2port.model import reference, schema
from gpt2port.model.config import ModelConfig, list_head_counts
from gpt2port.model.schema import build_layer_path, get_module_path, get_role
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import Array

_MAX_FINALISTS = 6  # both orders of Q and K, for the three likeliest indices of V


class _AttentionLayout(NamedTuple):
    order: tuple[int, ...]  # `Rule.order`: for each stored chunk, its index in Q, K, V
    transpose_qkv: bool
    transpose_out: bool
    variant: AttentionVariant

    def list_factories(self) -> list[Callable[[float], _AttentionLayout]]:
        def build_layout(factory: Callable[[float], AttentionVariant], constant: float) -> _AttentionLayout:
            return self._replace(variant=factory(constant))

        return [partial(build_layout, factory) for factory in self.variant.list_factories()]


def resolve_attention_layout(
    binding: Binding, weights: Mapping[str, Tensor], guess: ModelConfig, trace: Trace, traced: TracedValues
) -> Binding:
    """Return the binding with which one layer's attention reproduces the model's. All layers get that layout."""
    layer = min(1, guess.n_layer - 1)  # if a norm is misplaced, the input of layer 0 is too small to discriminate
    qkv_stage, out_stage = build_layer_path(layer, schema.QKV), build_layer_path(layer, schema.ATTENTION_OUT)
    qkv_slot = binding.slots[build_layer_path(layer, schema.QKV, schema.WEIGHT)]
    x = trace.uses[qkv_slot.names[0]].input
    if x is None or any(step.implementation in (GROUPED_QUERIES, WRONG_HEAD_DIM) for step in binding.structural_faults):
        return binding

    def read_orientations(stage: str) -> dict[bool, dict[str, Tensor]]:
        """Return the variables of `stage` by whether its matrix is transposed, which only a square one can be."""
        slots = {variable: slot for variable, slot in binding.slots.items() if get_module_path(variable) == stage}
        orientations, matrix = {False: slots}, f"{stage}/{schema.WEIGHT}"
        if slots and all(weights[name].shape[-2:] == (guess.n_embd, guess.n_embd) for name in slots[matrix].names):
            orientations[True] = slots | {matrix: _transpose_slot(slots[matrix])}
        return {transpose: Binding(oriented).read_variables(weights) for transpose, oriented in orientations.items()}

    qkv_variables, out_variables = read_orientations(qkv_stage), read_orientations(out_stage)
    stored_qkv = {
        transpose: reference.apply_linear(x, qkv_variables[transpose], qkv_stage) for transpose in qkv_variables
    }

    def compute_output(layout: _AttentionLayout) -> Array:
        chunks = stored_qkv[layout.transpose_qkv].reshape(len(x), len(layout.order), -1)
        qkv = chunks[:, np.argsort(layout.order)].reshape(len(x), -1)
        if variables := out_variables[layout.transpose_out]:
            return reference.apply_linear(layout.variant(qkv), variables, out_stage)
        return layout.variant.compute_without_projection(qkv)

    layouts = (
        _AttentionLayout(order, transpose_qkv, transpose_out, variant)
        for order, variant in _generate_orders(guess, qkv_slot.rule.shares)
        for transpose_qkv, transpose_out in itertools.product(qkv_variables, out_variables)
    )
    return _apply_layout(binding, _select_layout(layouts, compute_output, traced, guess.n_embd, layer), guess)


def _generate_orders(guess: ModelConfig, shares: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], AttentionVariant]]:
    """Yield each permutation of Q, K and V: whole, then interleaved per head for each head count, and per channel."""
    likely_n_head = guess.n_head or 1
    fused_count = shares[0] if sum(shares) == 3 else 3  # how many of the three the first parameter holds
    for group_count in dict.fromkeys([1, likely_n_head, *list_head_counts(guess.n_embd)]):
        groups = range(group_count)
        for permutation in itertools.permutations(range(3)):
            parameters = (permutation[:fused_count], permutation[fused_count:])
            order = tuple(part * group_count + group for parts in parameters for group in groups for part in parts)
            yield order, AttentionVariant(likely_n_head if group_count in (1, guess.n_embd) else group_count)


def _select_layout(
    layouts: Iterator[_AttentionLayout],
    compute_output: Callable[[_AttentionLayout], Array],
    traced: TracedValues,
    hidden_size: int,
    layer: int,
) -> _AttentionLayout:
    """Return the layout whose output was traced. If none was, the attention has a fault, so try its other variants."""
    errors: dict[_AttentionLayout, float] = {}
    with_correct_v = []
    for layout in layouts:
        output = compute_output(layout)
        if output in traced:
            return layout
        # The first token attends only to itself, so its row depends only on V, whatever the scores are.
        nearest = traced.find_nearest(output)
        first_row_error = compute_relative_error(output[:1], nearest[:1])
        errors[layout] = first_row_error + compute_relative_error(output.ravel(), nearest.ravel())
        if first_row_error <= traced.tolerance:
            with_correct_v.append(layout)
        if len(with_correct_v) == 2:  # both orders of Q and K
            break

    finalists = with_correct_v or sorted(errors, key=errors.__getitem__)[:_MAX_FINALISTS]
    alternatives = [
        [layout._replace(variant=variant) for variant in layout.variant.list_alternatives(hidden_size, layer)]
        for layout in finalists
    ]
    # Interleaved, so that every finalist is tried with each simple fault before any is tried with a rare one.
    interleaved = itertools.chain.from_iterable(zip(*alternatives, strict=False))
    match = traced.find_variant(compute_output, interleaved, _AttentionLayout.list_factories)
    if not match:  # with a fault that mixes the tokens, the correct layout may have a large error
        group_counts = (1, finalists[0].variant.n_head, next(iter(errors)).variant.n_head)
        likely = [layout for layout in errors if len(layout.order) // 3 in group_counts]
        variants = list(likely[0].variant.list_alternatives(hidden_size, layer, any_head_count=False))
        for n_head in list_head_counts(hidden_size):
            variants += AttentionVariant(n_head).list_reshape_variants()
        combinations = (layout._replace(variant=variant) for variant in variants for layout in likely)
        match = traced.find_variant(compute_output, combinations)
    return match[0] if match else finalists[0]


def _apply_layout(binding: Binding, layout: _AttentionLayout, config: ModelConfig) -> Binding:
    transposes = {schema.QKV: layout.transpose_qkv, schema.ATTENTION_OUT: layout.transpose_out}
    if config.n_inner == config.n_embd:  # square MLP matrices are assumed to be stored like the output projection
        transposes |= dict.fromkeys([schema.MLP_IN, schema.MLP_OUT], layout.transpose_out)
    slots = {}
    for variable, slot in binding.slots.items():
        role = get_role(variable)
        if role.component == schema.QKV:
            slot = _reorder_slot(slot, layout.order)
        slots[variable] = (
            _transpose_slot(slot) if role.kind == schema.WEIGHT and transposes.get(role.component) else slot
        )
    return replace(binding, slots=slots)


def _reorder_slot(slot: Slot, order: tuple[int, ...]) -> Slot:
    """Sort the names if each chunk consists of whole parameters, as in a built-in table. Otherwise set `order`."""
    if len(slot.names) % len(order) == 0 and not slot.rule.shares:
        chunks = np.reshape(slot.names, (len(order), -1))
        return replace(slot, names=chunks[np.argsort(order)].ravel().tolist())
    return slot if list(order) == sorted(order) else replace(slot, rule=replace(slot.rule, order=order))


def _transpose_slot(slot: Slot) -> Slot:
    return replace(slot, rule=replace(slot.rule, transpose=not slot.rule.transpose))
