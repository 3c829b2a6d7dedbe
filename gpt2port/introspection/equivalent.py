"""The standard GPT-2 that is equivalent to a model whose differences can be folded into its weights.

`save` converts the model's weights to that GPT-2's, and `load_into` does the inverse.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpt2port.export.changes import truncate_context
from gpt2port.export.rewrites import FINAL_NORM_BIAS, FINAL_NORM_WEIGHT, apply_exact_rewrites
from gpt2port.introspection import faults
from gpt2port.introspection.attention_variants import are_scales_close
from gpt2port.introspection.binding import ATTENTION
from gpt2port.introspection.config_estimation import derive_config
from gpt2port.introspection.embedding import get_declared_context_length, read_positions
from gpt2port.introspection.execution import CannotRunError
from gpt2port.introspection.faults import Implementation, Step
from gpt2port.introspection.findings import Finding
from gpt2port.introspection.measurement import ProbeResult
from gpt2port.introspection.parameter_plan import get_target_slots
from gpt2port.introspection.stage_variants import SIGMOID_GELU_FACTOR, ActivationVariant, NormVariant, OutputScale
from gpt2port.introspection.user_model import UserModel
from gpt2port.model import reference, schema
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import build_layer_path, scale_tensor, split_layer_index
from gpt2port.tensors import ComputedTensor, InMemoryTensor, Tensor
from gpt2port.tensors.dtypes import Array
from gpt2port.utils.notes import RewriteNote

_FINAL_NORM_VARIABLES = (FINAL_NORM_WEIGHT, FINAL_NORM_BIAS)
_CHUNK_ROWS = 1024  # of the LM head
_ROUNDING_TOLERANCE = 2e-6  # relative to the largest value
_POSITION_TOLERANCE = 1e-4  # likewise; sinusoids at late positions differ about this much between two devices


class EquivalentModel:
    """Folds what can be folded. For positions that are not a parameter, the caller must supply their table."""

    def __init__(self, probe_result: ProbeResult) -> None:
        self.factors: dict[str, float] = {}  # the standard variable is the model's times this
        self.offset_weights: list[str] = []  # the norm weights to which the model adds 1
        self.identity_variables: dict[str, Tensor] = {}  # for the variables that the model lacks
        self.features: list[str] = []  # a description of each rewritten difference
        self._hidden_size = probe_result.config.n_embd
        folded: list[Step] = []
        if embedding := probe_result.embedding:
            folded = [step for step in embedding.steps if step.implementation != faults.SHIFTED_INPUT]
            if (scale := embedding.token_scale) != 1:
                self._add_factor(f"token embedding's factor of {scale:.4g}", scale, schema.TOKEN_EMBEDDING)
            if (scale := embedding.position_scale) != 1:
                self._add_factor(f"positions' factor of {scale:.4g}", scale, schema.POSITION_EMBEDDING)
        steps = [step for step in probe_result.steps if step not in folded]
        steps = [Step(step.stage, variant) for step in steps if (variant := self._fold_variant(*step))]
        self.features = list(dict.fromkeys(self.features))
        # That of the standard GPT-2, with only the faults that no rewrite removes.
        self.probe_result = replace(probe_result, steps=steps, config=derive_config(probe_result.config, steps))

    @property
    def changes_last_hidden_state(self) -> bool:
        """Whether the rewrite changes the input of an extra head."""
        return any(name in self.factors or name in self.offset_weights for name in _FINAL_NORM_VARIABLES)

    def to_standard_variables(self, variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert the model's `variables` to those of the standard GPT-2."""
        result = _untie_lm_head(variables) if schema.TOKEN_EMBEDDING in self.factors else dict(variables)
        result |= self.identity_variables
        result |= {name: _add_constant(result[name], 1) for name in self.offset_weights}
        return _scale_variables(result, self.factors)

    def to_model_variables(self, variables: Mapping[str, Tensor], is_tied: bool) -> dict[str, Tensor]:
        """Convert the standard GPT-2's `variables` to those of the model, whose LM head may be tied."""
        result, factors = dict(variables), dict(self.factors)
        if scale := factors.get(schema.TOKEN_EMBEDDING):
            head = result.get(schema.LM_HEAD_WEIGHT)
            if not is_tied:
                result = _untie_lm_head(result)
            elif head is None:  # the LM head shrinks with the embedding, so the final norm compensates
                factors |= {name: factors.get(name, 1) / scale for name in _FINAL_NORM_VARIABLES}
            elif are_tensors_close(scale_tensor(head, scale), result[schema.TOKEN_EMBEDDING]):  # `save` untied it
                result[schema.TOKEN_EMBEDDING] = result.pop(schema.LM_HEAD_WEIGHT)
                del factors[schema.TOKEN_EMBEDDING]
        result = _scale_variables(result, {name: 1 / factor for name, factor in factors.items()})
        return result | {name: _add_constant(result[name], -1) for name in self.offset_weights}

    def _fold_variant(self, stage: str, variant: Implementation) -> Implementation | None:
        """Fold a difference into the weights of `stage` if that is exact, and return what remains of `variant`."""
        layer, component = split_layer_index(stage)
        block, norm_weight = build_layer_path(layer or 0), f"{stage}/{schema.NORM_WEIGHT}"
        match variant:
            case NormVariant(adds_one_to_weight=True):
                self.offset_weights.append(norm_weight)
                self.features.append("norms' factor of 1 + weight")
                return self._fold_variant(stage, replace(variant, adds_one_to_weight=False))
            case NormVariant(is_unbiased=True, has_epsilon_outside=False):
                variance_ratio = 1 - 1 / self._hidden_size
                self._add_factor("norms' unbiased variance", math.sqrt(variance_ratio), norm_weight)
                return replace(variant, is_unbiased=False, epsilon=variant.epsilon * variance_ratio)
            case ActivationVariant("sigmoid_gelu"):
                feature, up = "sigmoid GELU, which is a SiLU between two factors,", f"{block}/{schema.MLP_IN}"
                self._add_factor(feature, SIGMOID_GELU_FACTOR, f"{up}/{schema.WEIGHT}", f"{up}/{schema.BIAS}")
                self._add_factor(feature, 1 / SIGMOID_GELU_FACTOR, f"{block}/{schema.MLP_OUT}/{schema.WEIGHT}")
                return ActivationVariant("silu")
            case OutputScale(factor, is_logits=True):
                self._add_factor(f"logits' factor of {factor:.4g}", factor, *_FINAL_NORM_VARIABLES, schema.LM_HEAD_BIAS)
            case OutputScale(factor):
                out = f"{block}/{schema.ATTENTION_OUT if component == ATTENTION else schema.MLP_OUT}"
                self._add_factor(
                    "factor on the residual branches", factor, f"{out}/{schema.WEIGHT}", f"{out}/{schema.BIAS}"
                )
            case faults.NO_NORM_WEIGHT:
                self.features.append("norms' missing weight, as ones,")
                self.identity_variables[norm_weight] = InMemoryTensor(np.ones(self._hidden_size, np.float32))
            case faults.NO_OUTPUT_PROJECTION:
                self.features.append("attention's missing output projection, as the identity,")
                identity = np.eye(self._hidden_size, dtype=np.float32)[None]
                self.identity_variables[f"{block}/{schema.ATTENTION_OUT}/{schema.WEIGHT}"] = InMemoryTensor(identity)
            case _:
                return variant
        return None

    def _add_factor(self, feature: str, factor: float, *variables: str) -> None:
        self.features.append(feature)
        for name in variables:
            self.factors[name] = self.factors.get(name, 1) * factor


def adapt_checkpoint(
    checkpoint: Checkpoint, model: UserModel, probe_result: ProbeResult
) -> tuple[Checkpoint, list[Finding]]:
    """Return weights with which `model` computes the logits of `checkpoint`, and the differences that remain.

    If no rewrite achieves that, return `checkpoint` unchanged, with all differences.
    """
    source, config = checkpoint.config, probe_result.config
    differences = probe_result.find_differences(source)
    equivalent, codes = EquivalentModel(probe_result), {finding.code for finding in differences}
    remaining = equivalent.probe_result.find_differences(replace(source, attention_scales=config.attention_scales))
    if (
        probe_result.run_error
        or (config.n_embd, config.n_layer, config.n_head) != (source.n_embd, source.n_layer, source.n_head)
        or equivalent.identity_variables  # the model has no parameters for the source's values of these
        or not all(finding.code in codes and finding.is_tolerated for finding in remaining)
    ):
        return checkpoint, differences
    if probe_result.embedding and probe_result.embedding.position_fault:
        n_ctx = min(source.n_ctx, get_declared_context_length(model, config.n_embd) or source.n_ctx)
        truncated = truncate_context(checkpoint, n_ctx)
        if not _has_fixed_positions(model, probe_result, truncated.variables[schema.POSITION_EMBEDDING]):
            return checkpoint, differences
        checkpoint = truncated

    scales = config.attention_scales
    if scales and source.attention_scales and are_scales_close(scales, source.attention_scales):
        scales = source.attention_scales
    checkpoint = apply_exact_rewrites(checkpoint, scales, get_target_slots(model, probe_result.binding))
    is_tied = probe_result.binding.is_tied(model)
    if is_tied and schema.LM_HEAD_WEIGHT in checkpoint.variables and schema.LM_HEAD_BIAS in probe_result.binding.slots:
        checkpoint = _retie_lm_head(checkpoint)
    variables = equivalent.to_model_variables(checkpoint.variables, is_tied)
    if equivalent.changes_last_hidden_state or schema.TOKEN_EMBEDDING in equivalent.factors:
        checkpoint = checkpoint.drop_extra_heads()
    notes = [
        RewriteNote("feature_compensated", f"the weights, to compensate for the {feature.rstrip(',')}")
        for feature in equivalent.features
    ]
    return replace(checkpoint, variables=variables).add_notes(*notes), remaining


def _has_fixed_positions(model: UserModel, probe_result: ProbeResult, expected: Tensor) -> bool:
    """Return whether the model adds the position embedding `expected`, from values that loading does not overwrite."""
    binding, embedding = probe_result.binding, probe_result.embedding
    if schema.POSITION_EMBEDDING in binding.slots or not embedding:
        return False
    try:
        actual = read_positions(model, binding, {}, embedding, expected.shape[0])
    except CannotRunError:
        return False
    return are_tensors_close(InMemoryTensor(actual), expected, _POSITION_TOLERANCE)


def _retie_lm_head(checkpoint: Checkpoint) -> Checkpoint:
    """Undo the rewrite that folds a tied LM head's bias into its matrix, if the LM head has that form.

    For a normalized vector n, row i of the LM head gives head[i] @ (old_weight * n + old_bias). If some weight has

        head[i] * old_weight = tokens[i] * weight + constant[i]

    then that is tokens[i] @ (weight * n) + head[i] @ old_bias, since n sums to 0, which cancels the constant.
    """
    variables = dict(checkpoint.variables)
    head, tokens = variables.pop(schema.LM_HEAD_WEIGHT), variables[schema.TOKEN_EMBEDDING]
    if head.shape != tokens.shape or not variables.keys() >= set(_FINAL_NORM_VARIABLES):
        return checkpoint
    old_weight, old_bias = (reference.read_float32(variables[name]) for name in _FINAL_NORM_VARIABLES)

    def read_chunk(tensor: Tensor, start: int) -> Array:
        return tensor.slice_axis(0, start, min(start + _CHUNK_ROWS, tensor.shape[0])).cast("float64").to_numpy()

    # Least squares on the first chunk. Centering a row removes its constant.
    sample, target = read_chunk(tokens, 0), read_chunk(head, 0) * old_weight
    gram = np.diag(np.square(sample).sum(0)) - sample.T @ sample / head.shape[1]
    weight = np.linalg.lstsq(gram, (sample * (target - target.mean(1, keepdims=True))).sum(0))[0]

    biases = []
    for start in range(0, head.shape[0], _CHUNK_ROWS):
        head_rows = read_chunk(head, start)
        constants = head_rows * old_weight - read_chunk(tokens, start) * weight
        if np.ptp(constants, axis=1).max() > _ROUNDING_TOLERANCE * np.abs(head_rows * old_weight).max():
            return checkpoint
        biases.append(head_rows @ old_bias)
    head_bias = reference.read_float32(variables[schema.LM_HEAD_BIAS]) if schema.LM_HEAD_BIAS in variables else 0
    bias = np.concatenate(biases) + head_bias
    updates = {FINAL_NORM_WEIGHT: weight, FINAL_NORM_BIAS: np.zeros_like(weight), schema.LM_HEAD_BIAS: bias}
    variables |= {name: InMemoryTensor(values.astype(np.float32)) for name, values in updates.items()}
    note = RewriteNote("head_rewritten", "the LM head as the embedding with a bias")
    return replace(checkpoint, variables=variables).add_notes(note)


def _untie_lm_head(variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {**variables, schema.LM_HEAD_WEIGHT: variables.get(schema.LM_HEAD_WEIGHT, variables[schema.TOKEN_EMBEDDING])}


def _scale_variables(variables: dict[str, Tensor], factors: dict[str, float]) -> dict[str, Tensor]:
    return variables | {name: scale_tensor(variables[name], factors[name]) for name in variables if name in factors}


def _add_constant(tensor: Tensor, constant: float) -> Tensor:
    return ComputedTensor(tensor.shape, "float32", lambda region: tensor.cast("float32").view(region) + constant)


def are_tensors_close(first: Tensor, second: Tensor, tolerance: float = _ROUNDING_TOLERANCE) -> bool:
    """Compare relative to the largest value. NaN passes here, and is reported when the weights are written."""
    if first.shape != second.shape:
        return False
    pairs = zip(first.cast("float32").iter_blocks(), second.cast("float32").iter_blocks(), strict=True)
    return not any(np.abs(a - b).max() > tolerance * np.abs(a).max() for a, b in pairs)
