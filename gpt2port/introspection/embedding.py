"""Measures the input of a model's first block: a multiple of each token's row, plus a row for each position.

With the token embedding set to zero, only the positions remain. So they can be read from the model, whether it stores
them in a parameter or a buffer, or computes them.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from gpt2port.errors import UnsupportedModelError
from gpt2port.introspection import faults
from gpt2port.introspection.binding import Binding
from gpt2port.introspection.execution import CannotRunError, StateDict, run_model
from gpt2port.introspection.faults import Fault, Step
from gpt2port.introspection.trace import BlocksReached, Trace
from gpt2port.introspection.trace_matching import (
    TracedValues,
    compute_relative_error,
    find_scale_factor,
    round_measurement,
)
from gpt2port.introspection.user_model import UserModel
from gpt2port.model import reference
from gpt2port.model.config import ModelConfig
from gpt2port.model.reference import Variables
from gpt2port.model.schema import ATTENTION_NORM, NORM_WEIGHT, POSITION_EMBEDDING, TOKEN_EMBEDDING, build_layer_path
from gpt2port.tensors.dtypes import Array

DEFAULT_CONTEXT_LENGTH = 1024  # for a model with no position embedding and no declared context length
_TOLERANCE = 1e-3  # the small probe embeddings lose precision when they are added to sinusoids
_CONTEXT_ATTRIBUTES = (
    *("block_size", "context_length", "context_len", "context_size", "context_window", "ctx_len", "n_ctx"),
    *("n_positions", "max_position_embeddings", "max_seq_len", "max_seq_length", "max_len", "max_length"),
)


@dataclass(frozen=True)
class MeasuredEmbedding:
    index: int  # of its result in `Trace.pre_block_values`
    token_scale: float = 1.0
    position_scale: float = 1.0
    position_fault: Fault | None = None  # the kind of positions, unless they are a multiple of a parameter's first rows
    is_shifted: bool = False  # position i receives token i - 1

    @property
    def steps(self) -> tuple[Step, ...]:
        advice = "Do not multiply the {} embedding by {:.4g}.".format
        scaled_tokens = Fault("scaled_embedding", "scaled embedding", advice("token", self.token_scale))
        scaled_positions = Fault("scaled_positions", "scaled positions", advice("position", self.position_scale))
        steps = [
            (TOKEN_EMBEDDING, faults.SHIFTED_INPUT if self.is_shifted else None),
            (TOKEN_EMBEDDING, scaled_tokens if self.token_scale != 1 else None),
            (POSITION_EMBEDDING, scaled_positions if self.position_scale != 1 else None),
            (POSITION_EMBEDDING, self.position_fault),
        ]
        return tuple(Step(stage, fault) for stage, fault in steps if fault)


def embed_ids(variables: Variables, ids: Sequence[int]) -> Array:
    """Return GPT-2's embedding of `ids`, without positions if `variables` has no position embedding."""
    tokens = reference.lookup_embeddings(variables[TOKEN_EMBEDDING], ids)
    if POSITION_EMBEDDING not in variables:
        return tokens
    return tokens + reference.lookup_embeddings(variables[POSITION_EMBEDDING], range(len(ids)))


def match_standard_embedding(
    variables: Variables, guess: ModelConfig, ids: Sequence[int], pre_block_values: list[Array], traced: TracedValues
) -> MeasuredEmbedding | None:
    """Return GPT-2's embedding if the first norm received it. This saves the extra run of `measure_embedding`."""
    if POSITION_EMBEDDING not in variables or build_layer_path(0, ATTENTION_NORM, NORM_WEIGHT) not in variables:
        return None
    x = embed_ids(variables, ids)
    if reference.apply_layer_norm(x, variables, build_layer_path(0, ATTENTION_NORM), guess) not in traced:
        return None
    errors = [compute_relative_error(x, value) for value in pre_block_values]
    indices = [index for index, error in enumerate(errors) if error <= traced.tolerance]
    return MeasuredEmbedding(indices[-1]) if indices else None


def measure_embedding(
    variables: Variables, ids: list[int], pre_block_values: list[Array], position_values: list[Array]
) -> MeasuredEmbedding | None:
    """Describe the last of `pre_block_values` that is linear in the tokens, given the result of `trace_positions`."""
    tokens = reference.lookup_embeddings(variables[TOKEN_EMBEDDING], ids)
    likely_scales = (1.0, math.sqrt(tokens.shape[1]))
    indices = reversed(range(min(len(pre_block_values), len(position_values))))
    for index, shift in itertools.product(indices, range(min(2, len(ids)))):
        positions = position_values[index][shift:]
        token_addends = pre_block_values[index][shift:] - positions
        token_scale = find_scale_factor(tokens[: len(ids) - shift], token_addends, _TOLERANCE)
        if token_scale is None:
            continue
        position_scale = None
        if POSITION_EMBEDDING in variables:
            learned = reference.lookup_embeddings(variables[POSITION_EMBEDDING], range(shift, len(ids)))
            position_scale = find_scale_factor(learned, positions)
            if not position_scale and np.ptp(positions - learned) < 1e-8:
                continue  # the first norm has added its epsilon to the input
        return MeasuredEmbedding(
            index,
            token_scale=round_measurement(token_scale, *likely_scales),
            position_scale=round_measurement(position_scale or 1.0, *likely_scales),
            position_fault=None if position_scale else _classify_positions(positions),
            is_shifted=shift > 0,
        )
    return None


def trace_positions(model: UserModel, binding: Binding, weights: StateDict, ids: list[int]) -> list[Array]:
    """Return the values that the model computes before its first block when its token embedding is zero."""
    (name,) = binding.slots[TOKEN_EMBEDDING].names
    zeros = torch.from_numpy(np.zeros(model.parameters[name].shape, np.float32))
    trace = _trace_until_blocks(model, binding, {**weights, name: zeros}, ids)
    return [value[: len(ids)] for value in trace.pre_block_values]


def read_positions(
    model: UserModel, binding: Binding, weights: StateDict, embedding: MeasuredEmbedding, length: int
) -> Array:
    """Return what the model adds at each position of a sequence of `length` tokens: [length, C]."""
    values = trace_positions(model, binding, weights, [1] * length)  # id 0 is often padding, which may get no position
    if len(values) <= embedding.index:
        raise UnsupportedModelError(
            f"{model.name} does not run a sequence of {length} tokens in one pass, as GPT-2 does.",
            faults.RUN_OWN_CODE_ADVICE,
        )
    return values[embedding.index]


def measure_crop_length(model: UserModel, binding: Binding, weights: StateDict, context_length: int) -> int | None:
    """Return the length to which the model truncates a sequence of `context_length` tokens, if it does."""
    (name,) = binding.slots[TOKEN_EMBEDDING].names

    def is_partly_embedded(length: int) -> bool:
        uses = _trace_until_blocks(model, binding, weights, [1] * length).uses
        return name in uses and not uses[name].lookup_ids  # which is set only for the whole sequence

    def is_truncated_to(length: int) -> bool:
        """Exclude a model that runs a long sequence in chunks, which also embeds one part at a time."""
        ids = [index % len(model.parameters[name]) for index in range(1, length + 2)]
        whole, *parts = (run_model(model, weights, [sequence]) for sequence in (ids, ids[1:], ids[:-1]))
        return any(part.shape == whole.shape and np.allclose(part, whole, atol=1e-6) for part in parts)

    with suppress(CannotRunError):
        if is_partly_embedded(context_length):
            length = bisect.bisect_left(range(1, context_length), True, key=is_partly_embedded)
            if length and is_truncated_to(length):
                return length
    return None


def get_declared_context_length(model: UserModel, hidden_size: int) -> int | None:
    """Return the smallest context length that the model's attributes, masks and position buffers imply."""
    lengths = [int(value) for value in model.get_numeric_attributes(*_CONTEXT_ATTRIBUTES, include_configs=True)]
    for buffer in model.buffers.values():
        shape = [size for size in buffer.shape if size > 1]
        if len(shape) == 2 and shape[1] in (shape[0], hidden_size):
            lengths.append(shape[0])
    return min((length for length in lengths if length > 1), default=None)


def _trace_until_blocks(model: UserModel, binding: Binding, weights: StateDict, ids: list[int]) -> Trace:
    trace = Trace(binding.infer_config(model).n_embd, stops_at_blocks=True)
    with suppress(BlocksReached):
        run_model(model, weights, [ids], trace)
    return trace


def _classify_positions(positions: Array) -> Fault:
    if not positions.any():
        return faults.NO_POSITIONS
    if (positions == positions[0]).all():
        return faults.CONSTANT_POSITIONS
    # At any frequency and phase, a sinusoid is proportional to the sum of its two neighbors.
    rows = positions.astype(np.float64)
    middle, neighbors = rows[1:-1], rows[:-2] + rows[2:]
    factors = (middle * neighbors).sum(0) / (np.square(middle).sum(0) + 1e-30)
    is_sinusoidal = len(middle) > 1 and np.abs(neighbors - factors * middle).max() <= _TOLERANCE * np.abs(rows).max()
    return faults.SINUSOIDAL_POSITIONS if is_sinusoidal else faults.WRONG_POSITIONS
