"""Measures whether Adam's moments belong to the weights of a given layer.

Scaling a channel in the component that produces it, and inversely in the matrix that consumes it, preserves the loss.
So for every channel, the sum of weight * gradient is equal on both sides. `exp_avg` is an average of recent gradients,
which makes the two sums correlate across channels for the layer's own weights, and not for those of another layer.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpt2port.model import schema
from gpt2port.model.adam import EXP_AVG, EXP_AVG_SQ, ParamState
from gpt2port.model.schema import BIAS, LM_HEAD_WEIGHT, NORM_WEIGHT, TOKEN_EMBEDDING, WEIGHT, build_layer_path
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import Array

type Chain = tuple[str, ...]  # the variables that produce the channels, followed by the matrix that consumes them

_NORM_PAIRS = ((schema.ATTENTION_NORM, schema.QKV), (schema.MLP_NORM, schema.MLP_IN))
# These correlate less: both sides drift with training, and GELU is only approximately homogeneous.
_MATRIX_PAIRS = ((schema.QKV, schema.ATTENTION_OUT), (schema.MLP_IN, schema.MLP_OUT))
_MAX_CHANNEL_COUNT = 256
_MIN_CONFIRMING_Z_SCORE = 3.0  # required of every norm, so a wrong order has to reach it by chance several times
_MIN_CONTRADICTING_Z_SCORE = 6.0  # required only once


@dataclass
class MomentEvidence:
    """The evidence for and against one assignment of optimizer entries to variables."""

    variables: Mapping[str, Tensor]
    entries: Mapping[str, ParamState]
    layer_count: int
    _z_scores: dict[tuple[Chain, Chain], float] = field(default_factory=dict)

    def is_confirmed(self) -> bool:
        """Return whether the moments of every trained norm, and of the next matrix, match their own weights."""
        chains = [chain for pair in _NORM_PAIRS for chain in self._list_chains(*pair) if self._is_trained(*chain)]
        if chains and self._is_trained(LM_HEAD_WEIGHT) and self._has_untied_lm_head:
            chains.append(self._build_chain(schema.FINAL_NORM, LM_HEAD_WEIGHT))
        return bool(chains) and all(self._get_z_score(chain, chain) > _MIN_CONFIRMING_Z_SCORE for chain in chains)

    def find_contradiction(self) -> str | None:
        """Return a clause that names moments which match other weights than their own."""
        if self._is_trained(TOKEN_EMBEDDING) and self._has_untied_lm_head:
            head, embedding = (self._build_chain(schema.FINAL_NORM, name) for name in (LM_HEAD_WEIGHT, TOKEN_EMBEDDING))
            is_swapped = self._get_z_score(embedding, head) > _MIN_CONTRADICTING_Z_SCORE
            if is_swapped and self._get_z_score(head, head) <= _MIN_CONFIRMING_Z_SCORE:
                return "the moments assigned to the token embedding match the weights of the LM head"
        for pair in _NORM_PAIRS + _MATRIX_PAIRS:
            chains = self._list_chains(*pair)
            z_scores = {chain: self._get_z_score(chain, chain) for chain in chains if self._is_trained(*chain)}
            if z_scores and z_scores[worst := min(z_scores, key=z_scores.__getitem__)] <= _MIN_CONFIRMING_Z_SCORE:
                for layer, chain in enumerate(chains):
                    if self._get_z_score(worst, chain) > _MIN_CONTRADICTING_Z_SCORE:
                        return f"the moments assigned to layer {chains.index(worst)} match the weights of layer {layer}"
        return None

    def _is_trained(self, *names: str) -> bool:
        return all(name in self.entries and self.entries[name].moments for name in names)

    @cached_property
    def _has_untied_lm_head(self) -> bool:
        """Whether the LM head is a separate parameter with the shape of the token embedding."""
        head = schema.drop_tied_lm_head(self.variables).get(LM_HEAD_WEIGHT)
        return head is not None and head.shape == self.variables[TOKEN_EMBEDDING].shape

    def _build_chain(self, producer: str, matrix: str) -> Chain:
        names = [f"{producer}/{kind}" for kind in (NORM_WEIGHT, WEIGHT, BIAS)]
        return (*(name for name in names if name in self.variables), matrix)

    def _list_chains(self, producer: str, consumer: str) -> list[Chain]:
        """Return the chain of two components in each layer."""
        return [
            self._build_chain(build_layer_path(layer, producer), build_layer_path(layer, consumer, WEIGHT))
            for layer in range(self.layer_count)
        ]

    @np.errstate(all="ignore")
    def _get_z_score(self, moment_chain: Chain, weight_chain: Chain) -> float:
        """Correlate the two sums over the last channels, which in the fused Q, K and V are those of V."""
        key = (moment_chain, weight_chain)
        if key not in self._z_scores and len(moment_chain) > 1 and self._is_trained(*moment_chain):
            channel_count = min(self.variables[weight_chain[-1]].shape[1], _MAX_CHANNEL_COUNT)
            *producers, consumer = zip(moment_chain, weight_chain, strict=True)
            produced = np.sum([self._compute_sums(*names, -1, channel_count) for names in producers], axis=0)
            consumed = self._compute_sums(*consumer, 1, channel_count)
            # The weights have moved along Adam's update since the averaged gradients were computed: a covariate.
            columns = (np.stack([produced[0], consumed[0], produced[1], consumed[1]]) / np.sqrt(consumed[2])).T
            columns = columns[np.isfinite(columns).all(1)]
            self._z_scores[key] = _compute_partial_rank_z_score(columns[:, :2], columns[:, 2:])
        return self._z_scores.get(key, 0.0)

    def _compute_sums(self, moment_name: str, weight_name: str, axis: int, channel_count: int) -> Array:
        """Return [3, channels]: the sums of weight * exp_avg, of update * exp_avg and of exp_avg squared."""
        moments = self.entries[moment_name].moments
        tensors = (self.variables[weight_name], moments[EXP_AVG], moments[EXP_AVG_SQ])
        weight, exp_avg, exp_avg_sq = (_read_last_channels(tensor, axis, channel_count) for tensor in tensors)
        update = exp_avg / (np.sqrt(exp_avg_sq) + 1e-12)
        return np.stack([(factor * exp_avg).sum(1) for factor in (weight, update, exp_avg)])


def _read_last_channels(tensor: Tensor, axis: int, channel_count: int) -> Array:
    """Return [channel_count, values per channel] in float64."""
    axis %= len(tensor.shape)
    values = tensor.slice_axis(axis, tensor.shape[axis] - channel_count, tensor.shape[axis]).cast("float64").to_numpy()
    return np.moveaxis(values, axis, 0).reshape(channel_count, -1)


def _compute_partial_rank_z_score(samples: Array, covariates: Array) -> float:
    """Return the Fisher z-score of Spearman's correlation of `samples` [N, 2], after regressing out `covariates`."""
    design = np.column_stack([covariates, np.ones(len(samples))])
    degrees_of_freedom = len(samples) - design.shape[1] - 2
    if degrees_of_freedom <= 0:
        return 0.0
    residuals = samples - design @ np.linalg.lstsq(design, samples)[0]
    if not residuals.any(0).all():
        return 0.0
    correlation = np.corrcoef(residuals.argsort(0).argsort(0), rowvar=False)[0, 1]
    return math.atanh(np.clip(correlation, -0.999, 0.999)) * math.sqrt(degrees_of_freedom)
