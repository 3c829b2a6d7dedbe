"""Variants of attention: head count, mask, scale, softmax, RoPE, ALiBi and sliding window."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Self

import numpy as np

from gpt2port.introspection.faults import Fault
from gpt2port.introspection.stage_variants import count_differing_fields
from gpt2port.model.config import ModelConfig, list_head_counts
from gpt2port.model.reference import compute_softmax
from gpt2port.tensors.dtypes import Array

WRONG_HEAD_COUNT = "wrong_head_count"
_MASKED_SCORE = -1e9  # not -inf, so that a fully masked row gives no NaN
_MAX_WINDOW = 15  # doctor's 16 tokens show no longer one

# Whether the query in each row attends to the key in each column.
_MASKS: dict[str, Callable[[Array, Array], Array]] = {
    "causal": np.greater_equal,
    "none": lambda row, column: np.ones_like(row, bool),
    "reversed": np.less_equal,
    "self": np.equal,
    "earlier": np.greater,
    "later": np.less,
    "next": lambda row, column: row + 1 >= column,
}
_make_reversed_fault = partial(Fault, "reversed_causal_mask", "reversed causal mask")
_make_off_by_one_fault = partial(Fault, "causal_mask_off_by_one", "causal mask off by one")
_MASK_FAULTS = {
    "none": Fault("no_causal_mask", "no causal mask", "Set the scores of later tokens to -inf before the softmax."),
    "reversed": _make_reversed_fault("Tokens attend to later ones, not earlier. Transpose the mask."),
    "self": Fault("attention_across_batch", "attention across the batch", "Swap batch and time: batch_first=True."),
    "earlier": _make_off_by_one_fault("Tokens do not attend to themselves. Mask only triu(diagonal=1)."),
    "later": _make_reversed_fault("It masks exactly the scores that it should keep. Negate the mask."),
    "next": _make_off_by_one_fault("Tokens attend to the next one. Mask all of triu(diagonal=1)."),
}


def _apply_masked_softmax(axis: int, scores: Array, mask: Array) -> Array:
    return compute_softmax(np.where(mask, scores, _MASKED_SCORE).swapaxes(axis, -1)).swapaxes(axis, -1)


# From the scores [H, T, T] and the mask to the attention weights.
_SOFTMAXES: dict[str, Callable[[Array, Array], Array]] = {
    "keys": partial(_apply_masked_softmax, 2),
    "queries": partial(_apply_masked_softmax, 1),
    "heads": partial(_apply_masked_softmax, 0),
    "zero_fill": lambda scores, mask: compute_softmax(scores * mask),
    "mask_added": lambda scores, mask: compute_softmax(scores + mask),
    "mask_after": lambda scores, mask: compute_softmax(scores) * mask,
    "none": np.multiply,
}
_SOFTMAX_FAULTS = {
    "queries": Fault("softmax_over_queries", "softmax over the queries", "Take it over the keys: dim=-1."),
    "heads": Fault("softmax_over_heads", "softmax over the wrong axis", "Take it over keys, not heads: dim=-1."),
    "zero_fill": Fault("mask_filled_with_zero", "mask filled with 0, so not causal", "Fill it with -inf: exp(0) is 1."),
    "mask_added": Fault("binary_mask_added", "mask of 0 and 1 added, so not causal", "Use bool, or 0 and -inf."),
    "mask_after": Fault("mask_after_softmax", "mask after the softmax, so not causal", "Mask with -inf before it."),
    "none": Fault("no_softmax", "no softmax", "Apply one to the masked scores."),
}
_ALIBI = Fault("alibi", "ALiBi", "It biases the scores by distance. GPT-2 only adds a position embedding.")
_ROPE = Fault("rotary_positions", "rotary positions", "It applies RoPE. GPT-2 only adds a position embedding.")
_SPLIT_BY_RESHAPE = Fault(
    "heads_split_without_transpose",
    "heads split with no transpose",
    "Use view(B, T, n_head, -1).transpose(1, 2), not view(B, n_head, T, -1).",
)
_MERGE_BY_RESHAPE = Fault(
    "heads_merged_without_transpose", "heads merged with no transpose", "Call transpose(1, 2) before the reshape."
)


@dataclass(frozen=True)
class AttentionVariant:
    n_head: int
    mask: str = "causal"  # a key of _MASKS
    scale: float | None = None  # the factor on the scores; None is 1 / sqrt(head_dim)
    splits_by_reshape: bool = False  # [T, C] is reshaped to [H, T, head_dim] with no transpose
    merges_by_reshape: bool = False  # the same in reverse
    rope_pairing: str | None = None  # which channels of a head rotate together: "halves" or "interleaved"
    rope_base: float = 1e4
    rotary_fraction: float = 1.0
    softmax: str = "keys"  # a key of _SOFTMAXES
    has_alibi: bool = False
    window_size: int | None = None

    def __call__(self, qkv: Array, query_size: int | None = None) -> Array:
        """Return the merged heads [T, `query_size`]. K and V may be smaller than Q if `query_size` is given."""
        length, query_size = len(qkv), query_size or qkv.shape[1] // 3
        kv_size, head_dim = (qkv.shape[1] - query_size) // 2, query_size // self.n_head
        if query_size % self.n_head or kv_size % head_dim or query_size % kv_size:
            return np.full((length, query_size), np.nan, qkv.dtype)
        q, k, v = (self._split_heads(part, head_dim) for part in np.split(qkv, [query_size, query_size + kv_size], -1))
        if self.rope_pairing:
            q, k = self._apply_rope(q), self._apply_rope(k)
        scores = q @ k.swapaxes(1, 2) * (self.scale or head_dim**-0.5)
        row, column = np.indices((length, length))
        if self.has_alibi:
            slopes = 2 ** (-8 * np.arange(1, self.n_head + 1) / self.n_head)
            scores -= slopes[:, None, None] * abs(row - column)
        mask = _MASKS[self.mask](row, column) & (row - column < (self.window_size or length))
        heads = _SOFTMAXES[self.softmax](scores, mask) @ v
        return (heads if self.merges_by_reshape else heads.swapaxes(0, 1)).reshape(length, -1)

    def compute_without_projection(self, qkv: Array, query_size: int | None = None) -> Array:
        """Return NaN for the "self" mask, whose output is V. Every trace contains V, so that must not match."""
        return self(qkv, query_size) * (np.nan if self.mask == "self" else 1)

    def _split_heads(self, x: Array, head_dim: int) -> Array:
        """Reshape [T, C] to [H, T, `head_dim`], repeating grouped KV heads."""
        if self.splits_by_reshape:
            heads = x.reshape(-1, len(x), head_dim)
        else:
            heads = x.reshape(len(x), -1, head_dim).swapaxes(0, 1)
        return heads.repeat(self.n_head // len(heads), 0)

    def _apply_rope(self, x: Array) -> Array:
        """Rotate `x` [H, T, head_dim]. The channel order may change, since only dot products follow."""
        x, unrotated = np.split(x, [int(x.shape[-1] * self.rotary_fraction) // 2 * 2], -1)
        a, b = np.split(x, 2, -1) if self.rope_pairing == "halves" else (x[..., 0::2], x[..., 1::2])
        angles = np.outer(np.arange(x.shape[1]), self.rope_base ** -np.linspace(0, 1, a.shape[-1], endpoint=False))
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos, unrotated], -1)

    @lru_cache(maxsize=32)  # noqa: B019  # a search repeats it for each candidate and layout
    def list_alternatives(
        self, hidden_size: int, layer: int, any_head_count: bool = True
    ) -> tuple[AttentionVariant, ...]:
        """Return the common variants, sorted by similarity to this one."""
        variants = []
        for n_head in list_head_counts(hidden_size) if any_head_count else [self.n_head]:
            standard = type(self)(n_head)
            scales = [None, 1.0, hidden_size**-0.5, n_head / hidden_size]
            layer_scales = [standard._get_scale(hidden_size) / (layer + 1), 1 / (layer + 1)] if layer else []
            variants += [replace(standard, mask=mask, scale=scale) for mask in _MASKS for scale in scales]
            variants += [replace(standard, scale=scale) for scale in layer_scales]
            variants += standard._list_rare_variants()
        # Two simultaneous faults are tried only with this variant's head count.
        for mask, scale in itertools.product(("causal", "none"), (None, 1.0, hidden_size**-0.5)):
            variants += type(self)(self.n_head, mask, scale)._list_rare_variants()
        variants += [replace(self, window_size=size) for size in range(2, _MAX_WINDOW + 1)]
        return tuple(sorted(dict.fromkeys([self, *variants]), key=partial(count_differing_fields, self)))

    def _list_rare_variants(self) -> list[Self]:
        rotations = itertools.product((1.0, 0.5, 0.25), ("halves", "interleaved"))
        return [
            *self.list_reshape_variants(),
            *(replace(self, rope_pairing=pairing, rotary_fraction=fraction) for fraction, pairing in rotations),
            *(replace(self, softmax=name) for name in _SOFTMAX_FAULTS),
            replace(self, has_alibi=True),
        ]

    def list_reshape_variants(self) -> list[Self]:
        flags = [(True, True), (False, True), (True, False)]
        return [replace(self, splits_by_reshape=splits, merges_by_reshape=merges) for splits, merges in flags]

    def list_factories(self) -> list[Callable[[float], Self]]:
        """Return functions from a scale, or from 1 / `rope_base`, to a variant like this one."""
        factories: list[Callable[[float], Self]] = [lambda scale: replace(self, scale=scale)]
        if self.rope_pairing:
            factories.append(lambda inverse_base: replace(self, rope_base=1 / inverse_base))
        return factories

    def find_faults(self, config: ModelConfig, layer: int) -> list[Fault]:
        head_advice = f"It runs {self.n_head} heads, and these weights need {config.n_head}."
        window_advice = f"Each token attends to only the last {self.window_size}. In GPT-2 it attends to all."
        faults = [
            Fault(WRONG_HEAD_COUNT, "wrong head count", head_advice) if self.n_head != config.n_head else None,
            _MASK_FAULTS.get(self.mask),
            self._find_scale_fault(config, layer),
            _SPLIT_BY_RESHAPE if self.splits_by_reshape else None,
            _MERGE_BY_RESHAPE if self.merges_by_reshape else None,
            _ROPE if self.rope_pairing else None,
            _SOFTMAX_FAULTS.get(self.softmax),
            _ALIBI if self.has_alibi else None,
            Fault("sliding_window", "sliding window", window_advice) if self.window_size else None,
        ]
        return list(filter(None, faults))

    def _find_scale_fault(self, config: ModelConfig, layer: int) -> Fault | None:
        expected = dict(enumerate(config.attention_scales or ())).get(layer)  # `config` may have fewer layers
        actual = self._get_scale(config.n_embd)
        if are_scales_close([actual], [replace(self, scale=expected)._get_scale(config.n_embd)]):
            return None
        advice = f"Divide the scores by sqrt(head_dim) = sqrt({config.n_embd // self.n_head})."
        if expected:
            advice = f"These weights need the scores divided by {1 / expected:.4g}."
        if actual == 1:
            return Fault("no_attention_scale", "no attention scale", advice)
        return Fault("wrong_attention_scale", "wrong attention scale", f"{advice} It divides by {1 / actual:.4g}.")

    def _get_scale(self, hidden_size: int) -> float:
        return self.scale or 1 / math.sqrt(hidden_size / self.n_head)


def are_scales_close(measured: Sequence[float], expected: Sequence[float]) -> bool:
    """Return whether attention scales are equal within the probe's precision."""
    return all(math.isclose(a, b, rel_tol=3e-5) for a, b in zip(measured, expected, strict=True))
