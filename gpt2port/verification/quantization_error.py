"""Measures the quantization error of a cast or quantized model: its KL divergence from its source.

A quantizer may reorder and rescale channels, or move one weight to make up for another, so only logits are compared.
Importing this module imports torch.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpt2port.formats.history import History, Operation
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import build_slots
from gpt2port.model import loss
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.evaluation_text import EVALUATION_TEXT
from gpt2port.model.schema import LM_HEAD_WEIGHT, TOKEN_EMBEDDING, WEIGHT, get_role
from gpt2port.options import GELU_FORMS
from gpt2port.quantization.calibration_data import sample_sequences
from gpt2port.runtime.model import GPTModel
from gpt2port.runtime.model_builder import build_inference_model
from gpt2port.runtime.scoring import Score, iter_windows, predict_logits
from gpt2port.tensors import ComputedTensor, Tensor
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.lazy import Region
from gpt2port.tensors.quantized import BLOCK_SIZE, StoredQuantizedTensor
from gpt2port.tensors.torch_bridge import use_full_precision_cpu
from gpt2port.utils.arguments import format_option
from gpt2port.verification.comparison import format_config_differences
from gpt2port.verification.model_checks import build_probe_ids
from gpt2port.verification.origin import OriginComparison, compare_origin
from gpt2port.verification.report import Check, QuantizationMetrics

_TOKEN_COUNT = 512
_SAMPLE_LENGTH = 64
_SAMPLE_SEED = 271828  # not the quantizer's, so that it has not seen these samples
_MAX_LOSS_RATIO = 0.5  # relative to a uniform distribution's loss. 124M has 0.33 on the passage.

_MAX_KL_RATIO = 2  # relative to round-to-nearest
_MIN_KL_LIMIT = 1e-4
_NEGLIGIBLE_KL = 1e-3  # a KL that never fails a calibration
_MAX_KL_LIMIT = 1.5  # nats; above this, a file is indistinguishable from a corrupt one


class Baseline:
    """A source's predictions on a text that it models well. Only its LM head is kept, to hold one model at a time."""

    def __init__(self, source: Checkpoint) -> None:
        model, config, tokenizer = build_inference_model(source), source.config, source.valid_tokenizer
        ids = loss.try_encode_text(EVALUATION_TEXT, tokenizer)[:_TOKEN_COUNT] if tokenizer else []
        passage = list(iter_windows(ids or build_probe_ids(config, _TOKEN_COUNT), config.n_ctx))
        self.text = "the built-in passage" if ids else "ids from all over the vocabulary"
        self.sequences = [window[:-1] for window in passage] or [[0]]
        if config.is_classifier:
            self.predictions = predict_logits(model, self.sequences, _get_output_size(source))
            return
        if passage and ids:
            self.predictions, score = predict_logits(model, self.sequences, source.n_tokens), Score()
            score.add_predictions(self.predictions, ids[1:])
            if score.loss < _MAX_LOSS_RATIO * loss.compute_uniform_loss(config):
                return
        self.text, self.sequences = "the source's own samples", _generate_samples(model, source)
        self.predictions = predict_logits(model, self.sequences, source.n_tokens)

    def compute_metrics(self, checkpoint: Checkpoint, bits: Mapping[str, int] = {}) -> QuantizationMetrics:
        """Score `checkpoint` against the baseline. `bits` first rounds each named variable to that bit width."""
        variables = checkpoint.variables
        rounded = {name: _round_to_nearest(variables[name], bits[name]) for name in bits.keys() & variables}
        model, score = build_inference_model(replace(checkpoint, variables=variables | rounded)), Score()
        predictions = predict_logits(model, self.sequences, _get_output_size(checkpoint))
        score.add_predictions(predictions, None, self.predictions)
        return QuantizationMetrics(score.kl, score.top1, score.token_count, self.text)


def check_quantization_error(
    source: Checkpoint, output: Checkpoint, history: History, by_digest: OriginComparison | None
) -> tuple[Check, QuantizationMetrics | None]:
    """Check that `output` was quantized from `source`, with a KL divergence that rounding explains.

    `history` is that of `output`, and `by_digest` is the result of `compare_source_digest`.
    """
    steps = [step for step in history if step.operation is Operation.QUANTIZE]
    bits = _get_bit_widths(output)
    if earlier_steps := steps[:-1] if bits else steps:  # their rounding remains in the values
        min_bits = min(_parse_bit_count(step.dtype or "") for step in earlier_steps)
        matrices = [name for name in output.variables if name == TOKEN_EMBEDDING or get_role(name).kind == WEIGHT]
        bits = {name: min(bits.get(name, min_bits), min_bits) for name in {*matrices, LM_HEAD_WEIGHT}}
    comparable_source = source
    if {source.config.activation, output.config.activation} <= set(GELU_FORMS):  # llama.cpp has only one of the two
        comparable_source = source.replace_config(activation=output.config.activation)
    origin = by_digest or compare_origin(source, output, steps, bits.keys())
    if mismatches := format_config_differences(comparable_source, output) + origin.differing:
        detail = f"differs from {source.path} in {summarize_names(mismatches)}{origin.evidence}"
        return Check("source", "failed", detail, "source_mismatch"), None

    baseline = Baseline(source)
    metrics, round_to_nearest = baseline.compute_metrics(output), baseline.compute_metrics(comparable_source, bits)
    limit = min(max(_MAX_KL_RATIO * round_to_nearest.kl, _MIN_KL_LIMIT), _MAX_KL_LIMIT)
    is_close = metrics.kl <= limit
    verdict = "quantized, and close to" if is_close else "farther than quantizing explains from"
    detail = f"{verdict} {source.path}: {metrics} (KL limit {limit:.2g})"
    if is_close and not origin.is_conclusive:
        detail += (
            "; the file has no digest of its source, which may therefore be a fine-tune of this model, or its base"
        )
        return Check("source", "skipped", detail, "source_digest_missing"), metrics
    return Check.from_condition("source", is_close, detail, "kl_within_limit", "kl_exceeds_limit"), metrics


def check_calibration(baseline: Baseline, metrics: QuantizationMetrics, model: Checkpoint, output: Checkpoint) -> Check:
    """Check the calibrated `output` against round-to-nearest. The other checks take the calibrated weights as given."""
    round_to_nearest = baseline.compute_metrics(model, _get_bit_widths(output))
    detail = f"KL {metrics.kl:.2g}, where plain rounding to as many bits has {round_to_nearest.kl:.2g}"
    if metrics.kl > max(round_to_nearest.kl, _NEGLIGIBLE_KL):
        detail += f"; another text for {format_option('calibrate')}, or none, may do better"
    is_close = metrics.kl <= max(_MAX_KL_RATIO * round_to_nearest.kl, _NEGLIGIBLE_KL)
    return Check.from_condition("calibrated", is_close, detail, "calibration_within_limit", "calibration_increased_kl")


def _get_output_size(checkpoint: Checkpoint) -> int:
    return checkpoint.config.n_out if checkpoint.config.is_classifier else checkpoint.n_tokens


def _generate_samples(model: GPTModel, source: Checkpoint) -> list[list[int]]:
    length = min(_SAMPLE_LENGTH, source.config.n_ctx)
    with use_full_precision_cpu():
        return sample_sequences(model, source, math.ceil(_TOKEN_COUNT / length), length - 1, _SAMPLE_SEED)


def _parse_bit_count(dtype: str) -> int:
    """Return the bit width in the name of a ggml type, such as q4_k or iq3_xxs."""
    return int(re.findall("[1-8]", dtype)[0])


def _get_bit_widths(output: Checkpoint) -> dict[str, int]:
    """Return the bit width of each quantized variable."""
    bits = {}
    for variable, slot in build_slots(output.table, output.sizes).items():
        stored = output.container.tensors.get(slot.names[0])
        if isinstance(stored, StoredQuantizedTensor):
            bits[variable] = _parse_bit_count(stored.block_type)
    if output.is_tied and TOKEN_EMBEDDING in bits:
        bits[LM_HEAD_WEIGHT] = bits[TOKEN_EMBEDDING]
    return bits


def _round_to_nearest(matrix: Tensor, bit_width: int) -> Tensor:
    """Round `matrix` with one absmax scale for each block of input channels, which are its axis 1 in the schema."""
    blocks = matrix.cast("float32").unflatten(1, matrix.shape[1] // math.gcd(matrix.shape[1], BLOCK_SIZE))

    def compute_region(region: Region) -> Array:  # `flatten` requests whole blocks
        values = blocks.view(region)
        scales = np.maximum(np.abs(values).max(2, keepdims=True) / 2 ** (bit_width - 1), 1e-30)
        return np.round(values / scales) * scales

    return ComputedTensor(blocks.shape, "float32", compute_region).flatten(1)
