"""The reference forward pass in NumPy, over the schema's variables.

It shares no code with the bundled model and uses no table, so it is an independent check of both.
It holds one weight matrix at a time. It reads the weights as float32, and computes in `dtype`: float32 or float64.
T is the sequence length, C the hidden_size, H the head count and D the head_dim.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpt2port.model.config import ModelConfig
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import Array

type Variables = Mapping[str, Tensor]

_QUERY_BLOCK_SIZE = 128  # queries whose attention scores are in memory at once, so that memory is linear in T


def compute_logits(variables: Variables, config: ModelConfig, ids: Sequence[int], dtype: str = "float32") -> Array:
    """[T] -> [T, n_out]"""
    return apply_lm_head(compute_hidden_states(variables, config, ids, dtype), variables)


def compute_hidden_states(
    variables: Variables, config: ModelConfig, ids: Sequence[int], dtype: str = "float32"
) -> Array:
    """[T] -> [T, C]"""
    positions = lookup_embeddings(variables["model/wpe"], range(len(ids)))
    x = lookup_embeddings(variables["model/wte"], ids).astype(dtype) + positions  # [T, C]
    for layer in range(config.n_layer):
        block = f"model/h{layer}"
        x = x + apply_attention(apply_layer_norm(x, variables, f"{block}/ln_1", config), variables, layer, config)
        x = x + apply_mlp(apply_layer_norm(x, variables, f"{block}/ln_2", config), variables, f"{block}/mlp", config)
    return apply_layer_norm(x, variables, "model/ln_f", config)


def lookup_embeddings(embedding: Tensor, ids: Sequence[int]) -> Array:
    """[T] -> [T, C]"""
    return np.concatenate([read_float32(embedding.slice_axis(0, i, i + 1)).copy() for i in ids])


def apply_layer_norm(x: Array, variables: Variables, name: str, config: ModelConfig) -> Array:
    """[T, C] -> [T, C]"""
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + config.epsilon)
    return add_bias(x * read_float32(variables[f"{name}/g"]), variables, name)


def apply_attention(x: Array, variables: Variables, layer: int, config: ModelConfig) -> Array:
    """[T, C] -> [T, C]"""
    name, head_dim = f"model/h{layer}/attn", config.get_head_dim()
    qkv = apply_linear(x, variables, f"{name}/c_attn")  # [T, 3C]
    q, k, v = qkv.reshape(len(x), 3, -1, head_dim).transpose(1, 2, 0, 3)  # each [H, T, D]
    scale = config.attention_scales[layer] if config.attention_scales else 1 / math.sqrt(head_dim)
    context = _compute_causal_attention(q * scale, k, v)  # [H, T, D]
    return apply_linear(context.swapaxes(0, 1).reshape(len(x), -1), variables, f"{name}/c_proj")


def _compute_causal_attention(q: Array, k: Array, v: Array) -> Array:
    """Return softmax(q @ k.T + mask) @ v, for inputs of [H, T, D], one head and one block of queries at a time."""
    head_count, length, _ = q.shape
    context = np.empty(v.shape, v.dtype)
    for start in range(0, length, _QUERY_BLOCK_SIZE):
        stop = min(start + _QUERY_BLOCK_SIZE, length)
        mask = np.triu(np.full((stop - start, stop), -np.inf, np.float32), start + 1)
        for h in range(head_count):
            context[h, start:stop] = compute_softmax(q[h, start:stop] @ k[h, :stop].T + mask) @ v[h, :stop]
    return context


def apply_mlp(x: Array, variables: Variables, name: str, config: ModelConfig) -> Array:
    """[T, C] -> [T, C]"""
    hidden = apply_activation(apply_linear(x, variables, f"{name}/c_fc"), config.activation)
    return apply_linear(hidden, variables, f"{name}/c_proj")


def apply_lm_head(x: Array, variables: Variables) -> Array:
    """[T, C] -> [T, n_out]"""
    matrix = variables.get("model/head/w", variables["model/wte"]).cast("float32")  # [n_out, C]
    output = np.concatenate([x @ matrix.view(rows).T for rows in matrix.iter_regions()], axis=1)
    return add_bias(output, variables, "model/head")


def apply_linear(x: Array, variables: Variables, name: str) -> Array:
    """[T, in] -> [T, out]"""
    return add_bias(x @ read_float32(variables[f"{name}/w"])[0], variables, name)


def add_bias(x: Array, variables: Variables, name: str) -> Array:
    return x + read_float32(variables[f"{name}/b"]) if f"{name}/b" in variables else x


def apply_activation(x: Array, activation: str) -> Array:
    if activation == "relu":
        return np.maximum(x, 0)
    if activation == "silu":
        return x * (1 + np.tanh(x / 2)) / 2  # x * sigmoid(x), with no overflow
    return _apply_gelu(x, activation)


def _apply_gelu(x: Array, form: str) -> Array:
    if form == "exact":
        return np.multiply(0.5 * x, 1 + _compute_erf(x / math.sqrt(2)))
    return np.multiply(0.5 * x, 1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _compute_erf(x: Array) -> Array:
    """NumPy has no erf. For float32 this is formula 7.1.26 of Abramowitz and Stegun, accurate to 1.5e-7."""
    if x.dtype == np.float64:
        return np.asarray(np.vectorize(math.erf, [np.float64])(x))
    t = 1 / (1 + 0.3275911 * np.abs(x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    return np.copysign(1 - series * np.exp(-x * x), x)


def compute_softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.divide(weights, weights.sum(-1, keepdims=True), out=weights)


def read_float32(tensor: Tensor) -> Array:
    return tensor.cast("float32").view_all()


class LogitDiff(NamedTuple):
    """The difference between a program's logits and the reference's."""

    max_diff: float  # the largest absolute difference; infinite for a NaN or a shape mismatch
    tolerance: float

    @classmethod
    def from_logits(cls, actual: Array, expected: Array) -> LogitDiff:
        """`actual` may have only the last positions, as some modules return."""
        expected = expected[-len(actual) :]
        max_diff = float(np.abs(actual - expected).max()) if actual.shape == expected.shape else math.inf
        return cls(math.inf if math.isnan(max_diff) else max_diff, compute_tolerance(expected))

    @property
    def is_within_tolerance(self) -> bool:
        return self.max_diff <= self.tolerance

    @property
    def tolerance_ratio(self) -> float:
        return self.max_diff / self.tolerance


def compute_tolerance(logits: Array) -> float:
    """Return how far two correct float32 programs may differ: about 50 times their difference on the releases."""
    return 2e-4 + 5e-5 * float(np.abs(logits).max())
