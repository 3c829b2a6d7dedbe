"""GPTQ, in the form that needs no matrix inverse (LDLQ).

Input channels are quantized in order, and each compensates for the errors of earlier, correlated channels.
With the Hessian H = U Uᵀ and U upper triangular, errors e cost |Uᵀ e|², a sum with one term per channel.
"""

import numpy as np
import torch
from torch import Tensor

from gpt2port.errors import NonFiniteValueError
from gpt2port.runtime.linear import matmul
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.quantized import (
    BLOCK_SIZE,
    LEVELS,
    PackedTensor,
    compute_signed_absmax,
    invert_scales,
    pack_blocks,
    require_in_range,
    round_to_nearest_level,
)
from gpt2port.utils.arguments import format_option

_TOKEN_CHUNK_SIZE = 1024
_OUTPUT_CHUNK_SIZE = 4096
_PANEL_SIZE = 256  # input channels per matmul
# Each candidate scale maps a block's largest weight to one of these fractions of the outermost level.
_SCALE_SEARCH_GRIDS = {
    "q8_0": np.linspace(0.93, 1.0, 4),
    "q5_0": np.linspace(0.88, 1.09, 8),
    "iq4_nl": np.r_[np.linspace(0.85, 1.15, 6), np.linspace(-0.8, -1.0, 3)],
}


def factorize_hessian(inputs: Tensor, damping: float) -> Tensor:
    """Return U for `inputs` [token_count, in_features].

    `damping` times the median of the diagonal, which is robust to outlier channels, is added to the diagonal. That
    prevents overfitting to correlations in the calibration text.
    """
    in_features = inputs.shape[1]
    hessian = torch.zeros(in_features, in_features)
    for chunk in inputs.split(_TOKEN_CHUNK_SIZE):
        channels = chunk.T.contiguous()
        for start in range(0, in_features, _PANEL_SIZE):  # only the upper triangle is read
            panel = slice(start, start + _PANEL_SIZE)
            hessian[panel, start:] += matmul(channels[start:], channels[panel].T).T
    diagonal = hessian.diagonal()
    if not diagonal.sum().isfinite():
        raise NonFiniteValueError(
            "The model overflows float32 on the calibration text.", f"Give {format_option('calibrate', 'none')}."
        )
    jitter = 1e-4 * diagonal + 1e-6 * diagonal.mean() + 1e-20  # for float32 rounding errors and inactive channels
    diagonal += damping * diagonal.median() + jitter
    return torch.linalg.cholesky(hessian.flip(0, 1)).flip(0, 1)


def quantize_matrix(weight: Tensor, factor: Tensor, block_type: str) -> PackedTensor:
    """Quantize `weight` [in_features, out_features], and return it transposed. `factor` is U."""
    feedback = (factor / factor.diagonal()).T
    costs = factor.diagonal().square()
    chunks = weight.split(_OUTPUT_CHUNK_SIZE, dim=1)
    packed_chunks = [_quantize_chunk(chunk.contiguous(), feedback, costs, block_type) for chunk in chunks]
    return PackedTensor(np.concatenate(packed_chunks), block_type)


def _quantize_chunk(weight: Tensor, feedback: Tensor, costs: Tensor, block_type: str) -> Array:
    errors = torch.empty_like(weight)
    levels = np.empty(weight.shape, np.int8)
    scales = np.empty((len(weight) // BLOCK_SIZE, weight.shape[1]), np.float32)
    for start in range(0, len(weight), BLOCK_SIZE):
        block, panel_start = slice(start, start + BLOCK_SIZE), start - start % _PANEL_SIZE
        if start == panel_start:
            panel = slice(start, start + _PANEL_SIZE)
            panel_targets = weight[panel] + matmul(feedback[panel, :start], errors[:start]) if start else weight[panel]
        previous = slice(panel_start, start)
        targets = panel_targets[start - panel_start :][:BLOCK_SIZE] + feedback[block, previous] @ errors[previous]
        scale = scales[start // BLOCK_SIZE] = _search_scale(targets.numpy(), costs[block].numpy(), block_type)

        # NumPy has a fraction of torch's overhead per operation.
        inverse_scale = invert_scales(scale)
        block_feedback, originals = feedback[block, block].numpy(), weight[block].numpy()
        block_errors = errors[block].numpy()
        for row, values in enumerate(targets.numpy()):
            compensated = values + block_feedback[row, :row] @ block_errors[:row]
            level = round_to_nearest_level(compensated * inverse_scale, block_type)
            levels[start + row] = level
            block_errors[row] = originals[row] - level * scale
    return pack_blocks(levels.T, scales.T, block_type)


def _search_scale(values: Array, costs: Array, block_type: str) -> Array:
    """Return the scale with the lowest weighted squared error per column of `values` [BLOCK_SIZE, out_features]."""
    extremes = compute_signed_absmax(values, 0) / _SCALE_SEARCH_GRIDS[block_type].astype(np.float32)[:, None]
    require_in_range(extremes, block_type)
    candidates = (extremes / LEVELS[block_type][0]).astype(np.float16).astype(np.float32)
    losses = []
    for scale in candidates:
        errors = round_to_nearest_level(values * invert_scales(scale), block_type)
        errors *= scale
        errors -= values
        losses.append(costs @ np.square(errors, out=errors))
    return np.take_along_axis(candidates, np.argmin(losses, axis=0)[None], axis=0)[0]
