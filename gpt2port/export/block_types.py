"""Chooses each matrix's quantization block type from its shape alone, so that a dry run knows the file size."""

from collections.abc import Mapping

from gpt2port.model import schema
from gpt2port.model.schema import LM_HEAD_WEIGHT, MLP_OUT, QKV, TOKEN_EMBEDDING, WEIGHT, build_layer_path, get_role
from gpt2port.tensors.quantized import BLOCK_BYTES, BLOCK_SIZE

_MAX_SIZE_RATIO = 1.035  # of q4's matrices to Q4_K_M's


def choose_block_types(dtype: str, sizes: Mapping[str, int], will_calibrate: bool) -> dict[str, str]:
    """Return the block type of each matrix, given its element count in `sizes`.

    q4 is about as large as llama.cpp's Q4_K_M. It starts from 5-bit blocks. Above that budget, the least sensitive
    matrices get 4 bits; below it, the most sensitive get 8. Without calibration the LM head always gets 8, even if
    that exceeds the budget, as it does in a model with few layers.
    """
    if dtype == "q8_0":
        return dict.fromkeys(sizes, "q8_0")
    layers = range(sum(get_role(name).component == QKV and get_role(name).is_layer_matrix for name in sizes))
    lm_head = LM_HEAD_WEIGHT if LM_HEAD_WEIGHT in sizes else TOKEN_EMBEDDING
    q4_k_m_bits = sum(size * _get_q4_k_m_bits(name, len(layers), lm_head) for name, size in sizes.items())

    def is_within_budget(types: dict[str, str]) -> bool:
        bits = sum(size * BLOCK_BYTES[types[name]] * 8 / BLOCK_SIZE for name, size in sizes.items())
        return bits <= _MAX_SIZE_RATIO * q4_k_m_bits

    # Both orders are by the KL divergence that quantizing one weight adds, as measured on 124M.
    least_sensitive = [TOKEN_EMBEDDING] if LM_HEAD_WEIGHT in sizes else []
    for component in (MLP_OUT, schema.ATTENTION_OUT, schema.MLP_IN, QKV):
        least_sensitive += [build_layer_path(n, component, WEIGHT) for n in layers]
    most_sensitive = [build_layer_path(n, QKV, WEIGHT) for n in sorted(layers, key=lambda n: abs(2 * n - layers[-1]))]

    types = dict.fromkeys(sizes, "q5_0")
    if not will_calibrate:  # a 5-bit LM head then adds far more error than 4 bits in all other matrices
        types[lm_head] = "q8_0"
    for name in least_sensitive:
        if not is_within_budget(types):
            types[name] = "iq4_nl"
    for name in most_sensitive:
        if is_within_budget(types | {name: "q8_0"}):
            types[name] = "q8_0"
    return types


def _get_q4_k_m_bits(name: str, n_layer: int, lm_head: str) -> float:
    """llama-quantize uses Q6_K for the LM head and for two matrices of some layers, and Q4_K for the rest."""
    role = get_role(name)
    if role.layer is None:
        is_q6_k = lm_head in (name, TOKEN_EMBEDDING)
    else:
        is_outer_layer = not n_layer // 8 <= role.layer < 7 * n_layer // 8
        is_third_layer = (role.layer - n_layer // 8) % 3 == 2
        is_q6_k = (is_outer_layer or is_third_layer) and role.is_layer_matrix and role.component in (QKV, MLP_OUT)
    return 6.5625 if is_q6_k else 4.5
