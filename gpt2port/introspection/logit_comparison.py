"""Compares a model's logits with those of the reference on a checkpoint, and locates the first difference.

The probe runs 7 tokens on random weights. A sliding window, a mask on one token id or a clamp shows only here.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from gpt2port.errors import AdapterError, Gpt2PortError, UnsupportedModelError
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.binding import ATTENTION, NORM_BY_SUBLAYER
from gpt2port.introspection.embedding import embed_ids
from gpt2port.introspection.execution import CannotRunError, run_model
from gpt2port.introspection.faults import NO_LM_HEAD, RUN_OWN_CODE_ADVICE, SOFTMAX_OUTPUT, UNKNOWN, Fault, Step
from gpt2port.introspection.findings import Finding, collect_findings
from gpt2port.introspection.measurement import ProbeResult
from gpt2port.introspection.probe_weights import list_pad_ids
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.trace_matching import TracedValues
from gpt2port.model import reference, schema
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig
from gpt2port.model.reference import LogitDiff, Variables
from gpt2port.model.schema import build_layer_path, split_layer_index
from gpt2port.tensors import InMemoryTensor, Tensor
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.torch_bridge import to_torch
from gpt2port.tokenizer import GPT2_VOCAB_SIZE
from gpt2port.verification.model_checks import describe_precision

_SPECIAL_ID_ATTRIBUTES = tuple(
    f"{role}_{kind}" for role in ("eos", "eot", "eod", "bos", "sep") for kind in ("id", "idx", "token", "token_id")
)
_MAX_EXHAUSTIVE_VOCAB_SIZE = 1024  # up to this size, every token id is tried and every logit compared
_FULL_ROW_COUNT = 32  # above it, this many positions have all their logits compared, and the others the first ones
_MIN_TOKEN_COUNT, _MAX_FILLER_SEQUENCES = 1000, 8  # a short context gets several sequences
_MAX_ELEMENT_COUNT = 2**28  # 1 GiB, for the model's logits and for one layer's attention scores
_STAGE_TOLERANCE = 1e-4  # relative to a row's norm
_NOISE_SAMPLE_COUNT = 3
_NOISE_MARGIN = 8  # an error may be this many times the measured rounding noise
_MAX_LIMIT_FACTOR = 200  # about 1% of the largest logit; more would hide a real difference
_MIN_NOISE_POSITIONS = 8
_MIN_PROBABILITY = 1e-30  # smaller ones approach float32's underflow


class PositionErrors(NamedTuple):
    ids: list[int]
    by_position: Array  # the largest logit difference at each position that the model returns
    limit: float
    dtype: str  # in which the model and the reference computed

    @property
    def logit_diff(self) -> LogitDiff:
        return LogitDiff(float(self.by_position.max()), self.limit)

    @property
    def first_position(self) -> int:
        """The index in `ids` of the first returned position whose error exceeds the limit."""
        return len(self.ids) - len(self.by_position) + int(np.argmax(self.by_position > self.limit))


@dataclass
class LogitComparator:
    model: BaseModelView
    probe_result: ProbeResult
    checkpoint: Checkpoint  # gives the expected logits
    run_model: Callable[..., Array]  # `execution.run_model`, with its model, weights and trace already bound
    crop_length: int | None  # the length to which the model crops a longer sequence
    base_tensors: Mapping[str, Tensor] = field(default_factory=dict)  # with the adapters merged in, to locate a fault
    output_fault: Fault | None = None  # see `ProbeResult.find_output_fault`

    def verify_logits(self) -> str:
        """Raise unless the model's logits match the checkpoint's. Return the measurement as a report line."""
        n_ctx = self.checkpoint.config.n_ctx
        results = self.compare_logits(n_ctx, self.build_sequences)
        ids, diff = results[-1].ids, results[-1].logit_diff
        if not diff.is_within_tolerance:
            raise self._build_mismatch_error(ids, diff)
        worst = max((errors.logit_diff for errors in results), key=lambda diff: diff.tolerance_ratio)
        dtype = max(errors.dtype for errors in results)
        context = "its whole context" if len(ids) == n_ctx else f"its context is {n_ctx}"
        texts = "one text" if len(results) == 1 else f"{len(results)} texts"
        return (
            f"the module's own logits are within {worst.max_diff:.1e} of the extracted weights' "
            f"on {texts} of {len(ids)} tokens ({context}; limit {worst.tolerance:.1e}){describe_precision(dtype)}"
        )

    def compare_logits(self, length: int, build_sequences: Callable[[int], list[list[int]]]) -> list[PositionErrors]:
        """Return the errors on sequences of at most `length` tokens, up to the first that exceeds the limit."""
        config = self.checkpoint.config
        memory_bound = min(_MAX_ELEMENT_COUNT // config.n_out, math.isqrt(_MAX_ELEMENT_COUNT // (config.n_head or 1)))
        length, results = min(self.crop_length or length, length, memory_bound), []
        try:
            for ids in build_sequences(length):
                results.append(self._measure_errors(ids))
                if not results[-1].logit_diff.is_within_tolerance:
                    break
        except CannotRunError:  # its masks may be smaller than its position embedding
            if length := find_max_length(lambda shorter: self.run_model(build_sequences(shorter)[:1]), length):
                return self.compare_logits(length, build_sequences)
            raise
        return results

    # ---- Input sequences

    @cached_property
    def _allowed_ids(self) -> Array:
        config, excluded_ids = self.checkpoint.config, list_pad_ids(self.model)
        if config.is_classifier:  # it reads the last token that is not padding
            excluded_ids.append(self.checkpoint.settings.get_special_ids(config.n_vocab).pad or 0)
        allowed_ids = np.setdiff1d(np.arange(config.n_vocab), excluded_ids)
        return allowed_ids if len(allowed_ids) else np.arange(config.n_vocab)

    def build_sequences(self, length: int, min_token_count: int = _MIN_TOKEN_COUNT) -> list[list[int]]:
        """Return random sequences that include every token id that a class may treat specially."""
        generator = np.random.default_rng(0)
        if self.checkpoint.config.n_vocab <= _MAX_EXHAUSTIVE_VOCAB_SIZE:
            required_ids = generator.permutation(self._allowed_ids)
        else:
            required_ids = np.intersect1d(self._allowed_ids, self._list_special_ids())

        # A mask on a token id has no effect at the first or last position.
        start = 1 if length > 2 else 0
        filler_count = min(_MAX_FILLER_SEQUENCES, math.ceil(min_token_count / length))
        count = max(math.ceil(len(required_ids) / (length - 2 * start)), filler_count)
        sequences = generator.choice(self._allowed_ids, (count, length))
        for sequence, ids in zip(sequences, np.array_split(required_ids, count), strict=True):
            sequence[start : start + len(ids)] = ids
        return [sequence.tolist() for sequence in sequences]

    def _list_special_ids(self) -> list[float]:
        """Return the first and last ids, where tokenizers put special tokens, and every id configured as one."""
        n_vocab, tokenizer = self.checkpoint.config.n_vocab, self.checkpoint.own_tokenizer
        configured = self.checkpoint.settings.get_special_ids(n_vocab)
        ids = [configured.bos, configured.pad, *configured.stop]
        ids += [*range(4), *range(n_vocab - 4, n_vocab), GPT2_VOCAB_SIZE - 1]
        if tokenizer and not tokenizer.error_message:
            ids += map(tokenizer.get_role_id, ("bos", "eos", "pad", "unk", "sep", "cls"))
        attribute_ids = self.model.get_numeric_attributes(*_SPECIAL_ID_ATTRIBUTES, include_configs=True)
        return [token_id for token_id in ids if token_id is not None] + attribute_ids

    # ---- Errors by position

    def _measure_errors(self, ids: list[int]) -> PositionErrors:
        """Compare in float32, and after a mismatch in float64.

        A float32 constant in the model's code or a rewritten weight leaves a rounding error in float64 too. So if the
        errors are still too large, or the model does not run in float64, the limit allows for the measured noise.
        """
        errors = self._compute_errors(ids, self.run_model([ids]))
        if not errors.logit_diff.is_within_tolerance:
            with suppress(CannotRunError):
                errors = self._compute_errors(ids, self.run_model([ids], dtype=torch.float64), "float64")
        if errors.logit_diff.is_within_tolerance:
            return errors
        noise = _measure_rounding_noise(self.checkpoint.variables, self.checkpoint.config, ids)
        return errors._replace(limit=_adjust_limit_for_noise(errors.by_position, errors.limit, noise))

    def _compute_errors(
        self, ids: list[int], output: Array, dtype: str = "float32", hidden_states: Array | None = None
    ) -> PositionErrors:
        """Compare the model's `output` with the logits of `hidden_states`: by default the reference's for `ids`."""
        variables, config = self.checkpoint.variables, self.checkpoint.config
        if hidden_states is None:
            hidden_states = reference.compute_hidden_states(variables, config, ids, dtype)
        hidden_states = hidden_states[-len(output) :]
        if output.shape != (len(hidden_states), config.n_embd if self.output_fault == NO_LM_HEAD else config.n_out):
            return PositionErrors(ids, np.array([math.inf]), reference.compute_tolerance(hidden_states), dtype)
        errors, limit = np.zeros(len(output)), 0.0
        full_rows = np.unique(np.linspace(0, len(output) - 1, _FULL_ROW_COUNT).astype(int))
        for rows, column_count in [(np.arange(len(output)), _MAX_EXHAUSTIVE_VOCAB_SIZE), (full_rows, config.n_out)]:
            expected = _compute_first_logits(hidden_states[rows], variables, column_count)
            actual = output[rows, :column_count]
            if self.output_fault == NO_LM_HEAD:
                model_variables = self.probe_result.binding.read_variables(self.base_tensors)
                actual = _compute_first_logits(output[rows], model_variables, column_count)
            elif self.output_fault == SOFTMAX_OUTPUT:
                actual = _invert_softmax(actual, expected)
            errors[rows] = np.maximum(errors[rows], np.abs(actual - expected).max(-1))
            limit = max(limit, reference.compute_tolerance(expected))
        return PositionErrors(ids, np.where(np.isnan(errors), math.inf, errors), limit, dtype)

    # ---- Locating a difference

    def _build_mismatch_error(self, ids: list[int], diff: LogitDiff) -> Gpt2PortError:
        name = self.model.name
        if self.model.adapter_names and self._compute_errors(ids, self._run_base(ids)).logit_diff.is_within_tolerance:
            return AdapterError(
                f"{name}'s logits differ by up to {diff.max_diff:.2g} from those of its base with the adapters merged.",
                "Merge them with its own code first, such as PEFT's merge_and_unload() or loralib's eval().",
            )
        finding, details = self.locate_difference(ids)
        details = [f"the first stage that differs is {finding.place}", *details] if finding.stage else details
        return UnsupportedModelError(
            f"{name} does not compute GPT-2 on every text: on one of {len(ids)} tokens, its logits differ by up to "
            f"{diff.max_diff:.2g} from those of its weights as GPT-2 (limit {diff.tolerance:.1e}).",
            *(f"  {line}" for line in details),
            RUN_OWN_CODE_ADVICE,
        )

    def locate_difference(self, ids: list[int]) -> tuple[Finding, list[str]]:
        """Return a finding at the first stage that differs on `ids`, if one does, and lines on the first position."""
        finding = Finding.from_fault(UNKNOWN, "")
        if (position := self._find_first_position(ids)) is None:
            return finding, []
        prefix, location = ids[: position + 1], f"the first position that differs is {position}, counted from 0"
        if not (stage := self._find_first_stage(prefix)):
            return finding, [f"{location}, but no stage does"]
        (finding,) = collect_findings([Step(stage, UNKNOWN)], self.probe_result.binding, self.checkpoint.config)
        return finding, [location + self._describe_trigger(prefix, split_layer_index(stage)[1] == ATTENTION)]

    def _find_first_position(self, ids: list[int]) -> int | None:
        def is_different(position: int) -> bool:
            return not self._measure_errors(ids[: position + 1]).logit_diff.is_within_tolerance

        errors = self._measure_errors(ids)
        if errors.logit_diff.is_within_tolerance:
            return None
        if len(errors.by_position) == len(ids):
            return errors.first_position
        return bisect.bisect_left(range(len(ids) - 1), True, key=is_different)  # it returns only the last position

    def _describe_trigger(self, ids: list[int], is_attention: bool) -> str:
        """Return a clause on whether the difference at the end of `ids` depends on the position or on a token id.

        All ids are replaced first, and then only the last or the one before it, whose key may be masked.
        """
        allowed_ids, position = self._allowed_ids, len(ids) - 1
        other_ids = allowed_ids[(np.searchsorted(allowed_ids, ids) + 1) % len(allowed_ids)].tolist()
        if position and all(self._find_first_position(other) == position for other in (other_ids, ids[::-1])):
            return ", with other ids too" + (", as under a sliding window" if is_attention else "")
        for index in range(max(0, position - 1), position + 1):
            if self._find_first_position([*ids[:index], other_ids[index], *ids[index + 1 :]]) is None:
                return f"; it matches with another id in place of the id {ids[index]} at {index}"
        return f", which has the id {ids[position]}"

    def _find_first_stage(self, ids: list[int]) -> str | None:
        """Return the first stage whose residual stream is not in the trace. No rewrite changes the residual stream."""
        variables, config = self.checkpoint.variables, self.checkpoint.config
        output = self._run_base(ids, trace := Trace(config.n_embd))
        traced = TracedValues(trace.values, _STAGE_TOLERANCE)
        if (x := embed_ids(variables, ids)) not in traced:
            return schema.TOKEN_EMBEDDING
        for layer, (sublayer, norm) in itertools.product(range(config.n_layer), NORM_BY_SUBLAYER.items()):
            normalized = reference.apply_layer_norm(x, variables, build_layer_path(layer, norm), config)
            if sublayer == ATTENTION:
                x = x + reference.apply_attention(normalized, variables, layer, config)
            else:
                x = x + reference.apply_mlp(normalized, variables, build_layer_path(layer, sublayer), config)
            if x not in traced:
                return build_layer_path(layer, sublayer)
            x = traced.find_nearest(x)  # so that small errors do not accumulate
        x = reference.apply_layer_norm(x, variables, schema.FINAL_NORM, config)
        errors = self._compute_errors(ids, output, hidden_states=x)
        return None if errors.logit_diff.is_within_tolerance else schema.LM_HEAD

    def _run_base(self, ids: list[int], trace: Trace | None = None) -> Array:
        weights = {name: to_torch(tensor.cast("float32").to_numpy()) for name, tensor in self.base_tensors.items()}
        return run_model(self.model, weights, [ids], trace)


def _adjust_limit_for_noise(errors: Array, limit: float, noise: Array) -> float:
    """Return `limit`, increased if the rounding `noise` accounts for `errors`. Both have one value for each position.

    Sharp attention amplifies rounding at a few positions, which differ between runs. So both arrays are compared in
    sorted order, and one noisy position does not excuse a smaller error at many.
    """
    noise = noise[-max(len(errors), _MIN_NOISE_POSITIONS) :]  # the model may return only the last position
    limits = np.minimum(limit + _NOISE_MARGIN * np.sort(noise)[-len(errors) :], _MAX_LIMIT_FACTOR * limit)
    is_noise = (np.sort(errors) <= limits).all()
    exceeds_all_noise = errors.max() > limits[-1]  # then the higher limit locates the first difference better
    return float(limits[-1]) if is_noise or exceeds_all_noise else limit


def _measure_rounding_noise(variables: Variables, config: ModelConfig, ids: Sequence[int]) -> Array:
    """Return the change of the reference's logits at each position, when the embeddings change by one ULP."""
    positions = reference.lookup_embeddings(variables[schema.POSITION_EMBEDDING], range(len(ids)))
    ulp = np.spacing(np.abs(reference.lookup_embeddings(variables[schema.TOKEN_EMBEDDING], ids)) + np.abs(positions))

    def compute_logits(embedding: Array) -> Array:
        perturbed = {**variables, schema.POSITION_EMBEDDING: InMemoryTensor(embedding)}
        hidden_states = reference.compute_hidden_states(perturbed, config, ids)
        return _compute_first_logits(hidden_states, variables, _MAX_EXHAUSTIVE_VOCAB_SIZE)

    expected = compute_logits(positions)
    signs = np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (_NOISE_SAMPLE_COUNT, *positions.shape))
    return np.asarray(np.max([np.abs(compute_logits(positions + sign * ulp) - expected).max(-1) for sign in signs], 0))


def find_max_length(run_with_length: Callable[[int], object], failing_length: int) -> int:
    """Return the greatest length below `failing_length` for which `run_with_length` raises no CannotRunError."""

    def is_too_long(length: int) -> bool:
        try:
            run_with_length(length)
        except CannotRunError:
            return True
        return False

    return bisect.bisect_left(range(1, failing_length), True, key=is_too_long)


def _compute_first_logits(hidden_states: Array, variables: Variables, count: int) -> Array:
    lm_head = {
        name: variables[name]
        for name in (schema.TOKEN_EMBEDDING, schema.LM_HEAD_WEIGHT, schema.LM_HEAD_BIAS)
        if name in variables
    }
    sliced = {name: tensor.slice_axis(0, 0, min(count, tensor.shape[0])) for name, tensor in lm_head.items()}
    return reference.apply_lm_head(hidden_states, sliced)


def _invert_softmax(output: Array, expected: Array) -> Array:
    """Return the logits behind a softmax or log-softmax `output`. Only each row's offset is taken from `expected`."""
    is_probability = output.min() >= 0
    log_probabilities = np.log(np.maximum(output, _MIN_PROBABILITY)) if is_probability else output
    logits = log_probabilities - log_probabilities.max(-1, keepdims=True) + expected.max(-1, keepdims=True)
    if is_probability:  # one that underflowed gives only an upper bound
        return np.where(output < _MIN_PROBABILITY, np.minimum(logits, expected), logits)
    return np.asarray(logits)
