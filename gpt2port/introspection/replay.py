"""Replays a model's forward pass in NumPy, to determine how the model computes each stage.

A stage is explained when one of its variants gives a value that is in the trace, so the model's division into
submodules is irrelevant. The replay continues from the traced value, so one fault does not hide the next.
After an unexplained stage, it resynchronizes with the value that the model passed to the following stage.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from gpt2port.introspection import faults
from gpt2port.introspection.attention_variants import AttentionVariant
from gpt2port.introspection.binding import ATTENTION, MLP, NORM_BY_SUBLAYER
from gpt2port.introspection.embedding import embed_ids
from gpt2port.introspection.faults import Implementation, Step
from gpt2port.introspection.stage_variants import (
    ALL_ACTIVATIONS,
    CONFIG_ACTIVATIONS,
    ActivationVariant,
    NormVariant,
    OutputScale,
)
from gpt2port.introspection.trace import ParameterUse
from gpt2port.introspection.trace_matching import (
    TracedValues,
    compute_relative_error,
    find_scale_factor,
    round_measurement,
)
from gpt2port.model import reference, schema
from gpt2port.model.config import ModelConfig
from gpt2port.model.reference import Variables
from gpt2port.model.schema import build_layer_path, get_module_path, get_role, split_layer_index
from gpt2port.tensors.dtypes import Array

_MAX_NORM_INTERMEDIATES = 8  # values that a norm computes between its input and its weight


class _Candidate(NamedTuple):
    """A hypothesis for the model's hidden states at some stage, with the steps that lead to it."""

    x: Array
    steps: tuple[Step, ...] = ()
    is_unexplained: bool = False  # the last stage was not explained, so `x` is an estimate or NaN
    residual: Array | None = None  # what the next output is added to, if that is not `x`

    def add_step(self, stage: str, implementation: Implementation, x: Array | None = None) -> _Candidate:
        return _Candidate(self.x if x is None else x, (*self.steps, Step(stage, implementation)))


type _StageMatcher = Callable[[_Candidate, bool], list[_Candidate]]  # from the input and `search` to the outputs


class Replay:
    """Expects the variants of `guess` at first, and then those of the previous stage of the same kind.

    `uses` has the first use of each stage's parameters. With `search`, a method also tries every other variant, which
    is about 100 times slower. GPT-2's own variant of a stage is computed by the reference.
    """

    def __init__(
        self,
        variables: Variables,
        guess: ModelConfig,
        traced: TracedValues,
        uses: Mapping[str, ParameterUse],
        *,
        epsilons: Sequence[float] = (),
        extra_norms: Variables | None = None,
    ) -> None:
        self._variables = {**variables, **(extra_norms or {})}
        self._extra_norms = [
            get_module_path(name) for name in extra_norms or () if get_role(name).kind == schema.NORM_WEIGHT
        ]
        self._config = replace(guess, attention_scales=None)
        self._traced = traced
        self._uses = uses
        self._likely_epsilons = epsilons
        self._norm_variant = NormVariant(guess.epsilon)
        self._attention_variant = AttentionVariant(guess.n_head or 1)
        self._activation_variant = ActivationVariant(guess.activation)
        self._block_input = np.zeros(0)  # of the block whose attention was matched last
        self._partial_match: _Candidate | None = None  # set when a norm is explained, but not the stage after it
        self._searches_head_counts = True  # until a search fails with all of them, as it would in every layer

    def explain_logits(
        self, ids: Sequence[int], logits: Array, embedded: Array | None = None, embedding_steps: tuple[Step, ...] = ()
    ) -> list[Step]:
        """Return the steps from `ids` to `logits`, with an UNKNOWN step for each unexplained stage.

        `embedded` is the first block's input, computed by `embedding_steps`. The default is GPT-2's embedding.
        """
        start = _Candidate(embed_ids(self._variables, ids) if embedded is None else embedded, embedding_steps)
        candidates, previous = [self._apply_extra_norm(start, schema.TOKEN_EMBEDDING)], schema.TOKEN_EMBEDDING
        for layer, (sublayer, norm) in itertools.product(range(self._config.n_layer), NORM_BY_SUBLAYER.items()):
            matcher = partial(self._match_sublayer, layer, sublayer)
            stages = (build_layer_path(layer, norm), build_layer_path(layer, sublayer))
            outputs, start = self._advance_or_resynchronize(candidates, matcher, previous, *stages)
            previous = build_layer_path(layer)
            candidates = [self._apply_extra_norm(output, previous) for output in outputs]
            candidates = candidates or [self._mark_unexplained(start, layer, sublayer)]
        matcher = partial(self._match_output, logits)
        outputs, start = self._advance_or_resynchronize(
            candidates, matcher, previous, schema.FINAL_NORM, schema.LM_HEAD
        )
        end = outputs[0] if outputs else self._partial_match or start.add_step(schema.FINAL_NORM, faults.UNKNOWN)
        return list(end.steps)

    def _advance_stage(self, candidates: list[_Candidate], matcher: _StageMatcher) -> list[_Candidate]:
        """Return the outputs for the first candidate that matches. Search only if none matches without."""
        self._partial_match = None
        for search, candidate in itertools.product((False, True), candidates):
            if outputs := matcher(candidate, search):
                return outputs
        return []

    # ---- Recovery from unexplained stages

    def _advance_or_resynchronize(
        self, candidates: list[_Candidate], matcher: _StageMatcher, previous: str, norm: str, stage: str
    ) -> tuple[list[_Candidate], _Candidate]:
        """Return the outputs of `stage` and the input used, which is the traced one if no candidate matches."""
        start = candidates[0]
        if not start.is_unexplained:
            outputs = self._advance_stage(candidates, matcher)
            if outputs or self._partial_match:
                return outputs, start
        traced_input, is_confirmed = self._find_traced_input(norm, stage)
        prefers_traced = is_confirmed or start.x not in self._traced
        if start.is_unexplained:
            start = _Candidate(traced_input if prefers_traced else start.x, start.steps)
        elif prefers_traced and compute_relative_error(traced_input, start.x) > self._traced.tolerance:
            start = start.add_step(previous, faults.UNKNOWN, traced_input)
        else:
            return [], start
        return self._advance_stage([start], matcher), start

    def _find_traced_input(self, norm: str, stage: str) -> tuple[Array, bool]:
        """Return the model's input to `norm` and `stage`, and whether a variant of that norm confirms it."""
        values = self._traced.values
        end = min((self._uses[name].value_count for name in (norm, stage) if name in self._uses), default=len(values))
        recent = values[max(0, end - _MAX_NORM_INTERMEDIATES) : end] or values[:1]
        if not self._has_weight(norm):
            return recent[-1], False
        # Any multiple of the input has the same norm under another epsilon, so the expected epsilon comes first.
        for variant in dict.fromkeys(self._norm_variant.list_alternatives(())):
            for value in recent if variant.epsilon == self._norm_variant.epsilon else []:
                if self._compute_norm(value, norm, variant) in self._traced:
                    return value, True
        for value in recent:
            if self._match_norm(_Candidate(value), norm, search=True):
                return value, True
        return recent[-1], False

    def _mark_unexplained(self, start: _Candidate, layer: int, sublayer: str) -> _Candidate:
        """Add an UNKNOWN step for the norm or the sublayer. In the first case, match the sublayer on its own input."""
        stage = build_layer_path(layer, sublayer)
        if self._partial_match:
            return _Candidate(start.x * np.nan, self._partial_match.steps, is_unexplained=True)
        traced_input = self._uses[stage].input if stage in self._uses else None
        if traced_input is not None and compute_relative_error(traced_input, start.x) > self._traced.tolerance:
            normed = start.add_step(build_layer_path(layer, NORM_BY_SUBLAYER[sublayer]), faults.UNKNOWN, traced_input)
            if output := self._match_branch(normed, layer, sublayer, search=True):
                return _Candidate(start.x + output.x, output.steps, is_unexplained=True)
            start = normed
        return _Candidate(start.x * np.nan, (*start.steps, Step(stage, faults.UNKNOWN)), is_unexplained=True)

    # ---- Connections between stages. Each method returns candidates, GPT-2's first, and the next stage selects one.

    def _match_sublayer(self, layer: int, sublayer: str, start: _Candidate, search: bool) -> list[_Candidate]:
        """Match half a block: in GPT-2, x + f(norm(x)), where f is `sublayer`."""
        block, norm = build_layer_path(layer), build_layer_path(layer, NORM_BY_SUBLAYER[sublayer])
        if sublayer == ATTENTION:
            self._block_input = start.x
        for normed in self._match_norm_or_substitutes(start, norm, search):
            if output := self._match_branch(normed, layer, sublayer, search):
                sums = self._list_residual_sums(start, normed.x, self._apply_extra_norm(output, block), layer, sublayer)
                if sublayer == ATTENTION:  # the MLP may read the block's input too
                    sums.append(sums[0].add_step(block, faults.PARALLEL_RESIDUAL, start.x)._replace(residual=sums[0].x))
                return sums
            if normed.steps[-1].stage == norm and self._has_weight(norm) and start.residual is None:
                stage = build_layer_path(layer, sublayer)
                self._partial_match = self._partial_match or normed.add_step(stage, faults.UNKNOWN)
        return self._match_without_pre_norm(layer, sublayer, start, search)

    def _match_without_pre_norm(self, layer: int, sublayer: str, start: _Candidate, search: bool) -> list[_Candidate]:
        """Match norm(x + f(x)), x + norm(f(x)), norm(f(x)) or x + f(x)."""
        block, norm = build_layer_path(layer), build_layer_path(layer, NORM_BY_SUBLAYER[sublayer])
        output = self._match_branch(start, layer, sublayer, search)
        if not output:
            return []
        sums = self._list_residual_sums(start, start.x, output, layer, sublayer)
        for total in sums:
            if total.x is not output.x and self._has_weight(norm):
                for normed in self._match_norm_or_substitutes(total.add_step(block, faults.POST_NORM), norm, search):
                    return [normed]
        if normed_output := self._match_norm(output.add_step(block, faults.POST_NORM), norm, search):
            return self._list_residual_sums(start, start.x, normed_output, layer, sublayer)
        return [total.add_step(norm, faults.NO_NORM) for total in sums] if search else []

    def _list_residual_sums(
        self, start: _Candidate, normed: Array, output: _Candidate, layer: int, sublayer: str
    ) -> list[_Candidate]:
        """Return the ways to combine a sublayer's `output` with its input. A rare one counts only if it was traced."""
        block, stage = build_layer_path(layer), build_layer_path(layer, sublayer)
        x = start.x if start.residual is None else start.residual
        standard = _Candidate(x + output.x, output.steps)
        is_traced = standard.x in self._traced
        rare = [
            output.add_step(block, faults.RESIDUAL_AFTER_NORM, normed + output.x),
            output.add_step(block, faults.RESIDUAL_FROM_BLOCK_INPUT, self._block_input + output.x),
            output.add_step(block, faults.DOUBLE_RESIDUAL, x + normed + output.x),
            output.add_step(block, faults.DOUBLE_RESIDUAL, x + x + output.x),
        ]
        if not is_traced:
            if match := self._traced.find_variant(lambda activate: x + activate(output.x), CONFIG_ACTIVATIONS):
                rare.append(output.add_step(stage, faults.ACTIVATION_ON_OUTPUT, match[1]))
            for value in self._traced.values:
                if (factor := find_scale_factor(output.x, value)) and not np.isclose(factor, 1):
                    rare.append(output.add_step(stage, OutputScale(round_measurement(factor)), x + value))
        rare = [total for total in rare if total.x in self._traced and not np.array_equal(total.x, standard.x)]
        if start.residual is not None and not is_traced:
            # Only a sum of both outputs proves a parallel residual. The attention's output may have been discarded.
            return [total for total in rare if isinstance(total.steps[-1].implementation, OutputScale)]
        no_residual = output.add_step(block, faults.NO_RESIDUAL)
        return [standard, *rare, no_residual] if is_traced else [*rare, standard, no_residual]

    def _match_norm_or_substitutes(self, start: _Candidate, stage: str, search: bool) -> Iterator[_Candidate]:
        """Yield the norm `stage`, or else the block's first norm and a norm without parameters."""
        if normed := self._match_norm(start, stage, search):
            yield normed
            return
        layer, component = split_layer_index(stage)
        first_norm = build_layer_path(layer or 0, schema.ATTENTION_NORM)
        if component == schema.MLP_NORM and (normed := self._match_norm(start, first_norm, search=False)):
            yield normed.add_step(first_norm, faults.SHARED_NORM)
        if not self._has_weight(stage) and (normed := self._match_norm(start, stage, search, needs_weight=False)):
            yield normed.add_step(stage, faults.NO_NORM_WEIGHT)

    def _apply_extra_norm(self, start: _Candidate, stage: str) -> _Candidate:
        """Return the output of a norm that GPT-2 lacks, if the model passed `start` to one, or else `start`."""
        is_embedding = stage == schema.TOKEN_EMBEDDING
        for norm in self._extra_norms:
            if normed := self._match_norm(start, norm, search=is_embedding and norm == self._extra_norms[0]):
                return start.add_step(stage, faults.EMBEDDING_NORM if is_embedding else faults.EXTRA_NORM, normed.x)
        return start

    def _match_output(self, logits: Array, start: _Candidate, search: bool) -> list[_Candidate]:
        """Match the final norm and the LM head against the `logits` that the model returned."""
        candidates = []
        if normed := self._match_norm(start, schema.FINAL_NORM, search):
            self._partial_match = self._partial_match or normed.add_step(schema.LM_HEAD, faults.UNKNOWN)
            candidates.append(normed)
        elif self._has_weight(schema.FINAL_NORM):  # a model may normalize only its last position, which is not traced
            variant = self._norm_variant
            candidates.append(
                start.add_step(schema.FINAL_NORM, variant, self._compute_norm(start.x, schema.FINAL_NORM, variant))
            )
        elif normed := self._match_norm(start, schema.FINAL_NORM, search, needs_weight=False):
            candidates.append(normed.add_step(schema.FINAL_NORM, faults.NO_NORM_WEIGHT))
        for candidate in [*candidates, start.add_step(schema.FINAL_NORM, faults.NO_FINAL_NORM)]:
            for output in self._list_head_outputs(candidate, logits):
                has_shape = output.x.shape == logits.shape
                if has_shape and compute_relative_error(output.x, logits) <= self._traced.tolerance:
                    return [output]
        return []

    def _list_head_outputs(self, start: _Candidate, logits: Array) -> Iterator[_Candidate]:
        hidden_states = start.x[-len(logits) :]
        scores = reference.apply_lm_head(hidden_states, self._variables)
        yield _Candidate(scores, start.steps)
        yield start.add_step(schema.LM_HEAD, faults.NO_LM_HEAD, hidden_states)
        if logits.min() >= 0:
            yield start.add_step(schema.LM_HEAD, faults.SOFTMAX_OUTPUT, reference.compute_softmax(scores))
        elif logits.max() <= 0:
            yield start.add_step(
                schema.LM_HEAD, faults.SOFTMAX_OUTPUT, np.log(reference.compute_softmax(scores) + 1e-38)
            )
        if scores.shape == logits.shape and (factor := find_scale_factor(scores, logits, self._traced.tolerance)):
            scale = OutputScale(round_measurement(factor, self._config.n_embd**-0.5), is_logits=True)
            yield start.add_step(schema.LM_HEAD, scale, logits)

    # ---- Stages. Each method returns the traced output of its stage, or None if no variant reproduces it.

    def _match_norm(self, start: _Candidate, stage: str, search: bool, needs_weight: bool = True) -> _Candidate | None:
        if needs_weight and not self._has_weight(stage):
            return None
        variants = self._norm_variant.list_alternatives(self._likely_epsilons) if search else [self._norm_variant]
        # With no weight, a large epsilon makes any multiple of the input look like a norm.
        list_factories = NormVariant.list_factories if search and self._has_weight(stage) else None
        match = self._traced.find_variant(partial(self._compute_norm, start.x, stage), variants, list_factories)
        if not match:
            return None
        self._norm_variant, output = match
        return start.add_step(stage, self._norm_variant, output)

    def _match_branch(self, start: _Candidate, layer: int, sublayer: str, search: bool) -> _Candidate | None:
        return (self._match_attention if sublayer == ATTENTION else self._match_mlp)(start, layer, search)

    def _match_attention(self, start: _Candidate, layer: int, search: bool) -> _Candidate | None:
        variables, hidden_size = self._variables, self._config.n_embd
        compute_qkv = cache(lambda: reference.apply_linear(start.x, variables, build_layer_path(layer, schema.QKV)))
        out_matrix = variables.get(build_layer_path(layer, schema.ATTENTION_OUT, schema.WEIGHT))
        qkv_size = variables[build_layer_path(layer, schema.QKV, schema.WEIGHT)].shape[-1]

        def compute(variant: AttentionVariant) -> Array:
            if out_matrix is None:
                return variant.compute_without_projection(compute_qkv(), hidden_size)
            query_size = out_matrix.shape[1]
            if variant == AttentionVariant(self._config.n_head or 0) and qkv_size == 3 * query_size == 3 * hidden_size:
                return reference.apply_attention(start.x, variables, layer, self._config)
            heads = variant(compute_qkv(), query_size)
            return reference.apply_linear(heads, variables, build_layer_path(layer, schema.ATTENTION_OUT))

        variants = [self._attention_variant]
        if search:
            variants += self._attention_variant.list_alternatives(hidden_size, layer, self._searches_head_counts)[1:]
        match = self._traced.find_variant(compute, variants, AttentionVariant.list_factories if search else None)
        is_normed = any(isinstance(step.implementation, NormVariant) for step in start.steps[-2:])
        if not match:
            if search and is_normed:
                self._searches_head_counts = False
            return None
        variant, output = match

        # An unnormalized input can be so small that all scores are about 0. Then every variant matches.
        if not is_normed and compute(replace(variant, scale=1e-9)) in self._traced:
            return _Candidate(output, start.steps)
        self._attention_variant = variant
        return start.add_step(build_layer_path(layer, ATTENTION), variant, output)

    def _match_mlp(self, start: _Candidate, layer: int, search: bool) -> _Candidate | None:
        intermediate = reference.apply_linear(start.x, self._variables, build_layer_path(layer, schema.MLP_IN))
        is_gated = (
            intermediate.shape[1] != self._variables[build_layer_path(layer, schema.MLP_OUT, schema.WEIGHT)].shape[1]
        )

        def compute_output(gate: Array, up: Array | float, activate: ActivationVariant) -> Array:
            return reference.apply_linear(activate(gate) * up, self._variables, build_layer_path(layer, schema.MLP_OUT))

        for gate, up in itertools.permutations(np.split(intermediate, 2, -1), 2) if is_gated else [(intermediate, 1.0)]:
            compute = partial(compute_output, gate, up)
            variants = [self._activation_variant, *(ALL_ACTIVATIONS if search else [])]
            match = self._traced.find_variant(compute, variants, ActivationVariant.list_factories if search else None)
            if match:
                self._activation_variant, output = match
                return start.add_step(build_layer_path(layer, MLP), self._activation_variant, output)
        return None

    def _has_weight(self, norm: str) -> bool:
        return f"{norm}/{schema.NORM_WEIGHT}" in self._variables

    def _compute_norm(self, x: Array, stage: str, variant: NormVariant) -> Array:
        if not self._has_weight(stage):
            return variant(x)
        if variant == NormVariant(self._config.epsilon):
            return reference.apply_layer_norm(x, self._variables, stage, self._config)
        weight = reference.read_float32(self._variables[f"{stage}/{schema.NORM_WEIGHT}"]) + variant.adds_one_to_weight
        return reference.add_bias(variant(x) * weight, self._variables, stage)
