"""Exact rewrites of the weights, for a program that lacks one of the model's features. See docs/rewrites.md."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpt2port.mapping.slots import Slot
from gpt2port.model import relu
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.query_scaling import rescale_queries
from gpt2port.model.schema import BIAS, FINAL_NORM, LM_HEAD_BIAS, LM_HEAD_WEIGHT, NORM_WEIGHT, TOKEN_EMBEDDING
from gpt2port.tensors import ComputedTensor, InMemoryTensor, Tensor, dtypes, zeros
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.lazy import Region
from gpt2port.utils.notes import RewriteNote

type Scales = tuple[float, ...] | None  # as in ModelConfig

FINAL_NORM_WEIGHT, FINAL_NORM_BIAS = f"{FINAL_NORM}/{NORM_WEIGHT}", f"{FINAL_NORM}/{BIAS}"
_MAX_RELATIVE_ERROR = 1e-5  # of a folded bias, relative to max(1, its largest magnitude)


def apply_exact_rewrites(
    checkpoint: Checkpoint, attention_scales: Scales, slots: Mapping[str, Slot], *, reads_values: bool = True
) -> Checkpoint:
    """Return a checkpoint with the same logits, for a layout or module that has `attention_scales` and `slots`.

    Each rewrite adds a `RewriteNote`. A feature that has no rewrite is left unchanged, for the caller to refuse.
    """
    checkpoint = _fold_attention_scales(checkpoint, attention_scales)
    if LM_HEAD_BIAS in checkpoint.variables and LM_HEAD_BIAS not in slots and FINAL_NORM_BIAS in slots:
        if not reads_values:
            text = "the head's bias, unless it is zero, will go into the final norm or the LM head, if that is exact"
            return _remove_head_bias(checkpoint, {}, RewriteNote("head_bias_undetermined", text))
        if not checkpoint.variables[LM_HEAD_BIAS].is_zero():
            can_untie = LM_HEAD_WEIGHT in slots and not slots[LM_HEAD_WEIGHT].rule.tied
            return _fold_bias_into_norm(checkpoint) or (_fold_bias_into_head(checkpoint) if can_untie else checkpoint)
    return checkpoint


def rewrite_relu_as_gelu(checkpoint: Checkpoint) -> Checkpoint:
    """Scale the MLP weights so that GELU computes ReLU. The config keeps ReLU, which gives the same logits."""
    checkpoint = _upcast_weights(checkpoint)
    text = (
        "ReLU as GELU, with each MLP's input multiplied and its output divided by 2^16; "
        "run this file in float32 on the CPU, and never quantize it"
    )
    variables = relu.scale_mlp_weights(checkpoint.variables, checkpoint.config)
    return replace(checkpoint, variables=variables).add_notes(RewriteNote("relu_as_gelu", text))


def _fold_attention_scales(checkpoint: Checkpoint, attention_scales: Scales) -> Checkpoint:
    old_config, new_config = checkpoint.config, replace(checkpoint.config, attention_scales=attention_scales)
    if new_config == old_config:
        return checkpoint
    checkpoint = _upcast_weights(checkpoint)
    variables = rescale_queries(checkpoint.variables, old_config, new_config)
    text = "each layer's attention scale into Q's weights and bias; these weights need the target's scale"
    note = RewriteNote("attention_scale_folded", text)
    return replace(checkpoint, variables=variables, model_config=new_config).add_notes(note)


def _fold_bias_into_norm(checkpoint: Checkpoint) -> Checkpoint | None:
    """W @ x + b equals W @ (x + shift) if W @ shift = b. Return None unless float32 can represent such a shift."""
    if checkpoint.config.n_out > checkpoint.config.n_embd:
        return None
    checkpoint = _upcast_weights(checkpoint)
    variables = checkpoint.variables
    head = _read_float64(variables.get(LM_HEAD_WEIGHT, variables[TOKEN_EMBEDDING]))
    bias = _read_float64(variables[LM_HEAD_BIAS])
    shift = np.linalg.pinv(head) @ bias
    residual = np.abs(head @ shift - bias)
    rounding_error = np.abs(head) @ np.abs(shift) * np.finfo(np.float32).eps  # large if rows are nearly dependent
    if (residual + rounding_error).max() > _MAX_RELATIVE_ERROR * max(1, np.abs(bias).max()):
        return None
    norm_bias = InMemoryTensor(_read_final_norm_bias(checkpoint) + shift).cast(variables[FINAL_NORM_WEIGHT].dtype)
    note = RewriteNote("head_bias_folded_into_norm", "the head's bias into the final norm's bias")
    return _remove_head_bias(checkpoint, {FINAL_NORM_BIAS: norm_bias}, note)


def _fold_bias_into_head(checkpoint: Checkpoint) -> Checkpoint:
    """A normalized vector n has mean 0, so n + 1 has mean 1, which the LM head can multiply by any bias.

    The final norm is changed to output n + 1. Each row of the head absorbs the old norm weight, and is then shifted
    by a constant, which is orthogonal to n, until its sum equals that row's total bias.
    """
    checkpoint = _upcast_weights(checkpoint)
    variables, hidden_size = checkpoint.variables, checkpoint.config.n_embd
    head, bias = variables.get(LM_HEAD_WEIGHT, variables[TOKEN_EMBEDDING]), _read_float64(variables[LM_HEAD_BIAS])
    norm_weight, norm_bias = _read_float64(variables[FINAL_NORM_WEIGHT]), _read_final_norm_bias(checkpoint)

    def compute_region(region: Region) -> Array:
        rows, columns = region
        old = _read_float64(head.slice_axis(0, rows.start, rows.stop))
        total_bias = (old * norm_bias).sum(1) + bias[rows]  # BLAS would round differently from machine to machine
        new = old * norm_weight
        new += ((total_bias - new.sum(1)) / hidden_size)[:, None]
        return dtypes.cast(new[:, columns], "float64", head.dtype)

    ones = InMemoryTensor(np.ones(hidden_size)).cast(head.dtype)
    new_head = ComputedTensor(head.shape, head.dtype, compute_region)
    updates = {LM_HEAD_WEIGHT: new_head, FINAL_NORM_WEIGHT: ones, FINAL_NORM_BIAS: ones}
    text = "the head's bias, with the final norm's weight and bias, into the head's matrix"
    text += ", which unties it" if checkpoint.is_tied else ""
    return _remove_head_bias(checkpoint, updates, RewriteNote("head_bias_folded_into_head", text))


def _remove_head_bias(checkpoint: Checkpoint, updates: dict[str, Tensor], note: RewriteNote) -> Checkpoint:
    variables = {name: tensor for name, tensor in checkpoint.variables.items() if name != LM_HEAD_BIAS}
    checkpoint = checkpoint.drop_extra_heads()  # they read the final norm, which has changed
    return replace(checkpoint, variables=variables | updates).add_notes(note)


def _upcast_weights(checkpoint: Checkpoint) -> Checkpoint:
    """Cast to at least float32, since 16 bits would round a rewritten weight."""
    variables = {name: t.cast(dtypes.promote_dtypes([t.dtype, "float32"])) for name, t in checkpoint.variables.items()}
    if checkpoint.dtype not in ("float16", "bfloat16"):
        return replace(checkpoint, variables=variables)
    note = RewriteNote("upcast_to_float32", f"{checkpoint.dtype} as float32, in which the next rewrite is exact")
    return replace(checkpoint, variables=variables, dtype="float32").add_notes(note)


def _read_final_norm_bias(checkpoint: Checkpoint) -> Array:
    return _read_float64(checkpoint.variables.get(FINAL_NORM_BIAS, zeros([checkpoint.config.n_embd], "float32")))


def _read_float64(tensor: Tensor) -> Array:
    return tensor.cast("float64").to_numpy()
