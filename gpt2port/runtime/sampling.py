"""From logits to a token: repetition penalties, then temperature, then top-k, then top-p."""

import numpy as np
import torch
from torch import Tensor

from gpt2port.runtime.strategy import DecodingStrategy

# Probabilities of .5 and .3 reach top_p=.8, although their float32 sum may be a rounding error below it.
TOP_P_TOLERANCE = 1e-6


def apply_repetition_penalty(scores: Tensor, sequences: list[list[int]], strategy: DecodingStrategy) -> Tensor:
    """Apply `repetition_penalty` and `no_repeat_ngram_size` to a copy of `scores`, as transformers does.

    `scores` is [batch_size, vocab_size]. `sequences` include their prompts.
    """
    scores = scores.clone()
    penalty = strategy.repetition_penalty
    for row, ids in zip(scores, sequences, strict=True):
        if penalty != 1:
            indices = _build_index_tensor(ids, row)
            original = row[indices]
            row[indices] = torch.where(original < 0, original * penalty, original / penalty)
        if ngram_size := strategy.no_repeat_ngram_size:
            row[_build_index_tensor(_find_banned_tokens(ids, ngram_size), row)] = -torch.inf
    return scores


def _find_banned_tokens(ids: list[int], ngram_size: int) -> list[int]:
    """Return the tokens that would complete an n-gram that `ids` already contains."""
    suffix = ids[len(ids) - ngram_size + 1 :]
    return [ids[last] for last in range(ngram_size - 1, len(ids)) if ids[last - ngram_size + 1 : last] == suffix]


def _build_index_tensor(ids: list[int], scores: Tensor) -> Tensor:
    count = len(scores)  # a prompt may contain a vocabulary padding id, which has no score
    return torch.tensor([token for token in set(ids) if token < count], dtype=torch.long, device=scores.device)


def sample_tokens(logits: Tensor, strategy: DecodingStrategy, uniforms: list[float]) -> Tensor:
    """Return one id per row of float32 `logits` [batch_size, vocab_size], given a uniform number in [0, 1) per row.

    Among equal logits the lower id ranks first, so top_k=1 and top_p=0 are both greedy search.
    """
    if strategy.temperature == 0:
        return logits.max(dim=-1, keepdim=True).indices

    costs = -logits
    # NumPy sorts many times faster than torch, which always computes the indices too.
    sorted_costs = torch.from_numpy(np.sort(costs.numpy())) if costs.is_cpu else costs.sort().values
    sorted_costs = sorted_costs[:, : strategy.top_k].contiguous()
    # With the maximum logit at zero, no temperature within float32's range can overflow.
    temperature = min(max(strategy.temperature, 1e-30), 1e30)
    probabilities = (sorted_costs[:, :1] - sorted_costs).div_(temperature).softmax(dim=-1)
    # The CPU always accumulates in float64. CUDA's summation order varies, which in float32 could change a sample.
    cdf = probabilities.cumsum(dim=-1, dtype=torch.float64 if logits.is_cuda else None).float()

    top_p = 1.0 if strategy.top_p is None else strategy.top_p - TOP_P_TOLERANCE
    last_rank = torch.searchsorted(cdf, cdf[:, -1:] * top_p)
    target = cdf.gather(-1, last_rank) * cdf.new_tensor(uniforms)[:, None]
    rank = torch.searchsorted(cdf, target, right=True).minimum(last_rank)
    return _find_ids_by_rank(rank, sorted_costs, costs)


def _find_ids_by_rank(rank: Tensor, sorted_costs: Tensor, costs: Tensor) -> Tensor:
    """Find each id by its cost. Ids with equal costs are ranked in ascending order."""
    cost = sorted_costs.gather(-1, rank)
    rows, ids = (costs == cost).nonzero().t().contiguous()
    first_match = torch.searchsorted(rows, torch.arange(len(costs), device=costs.device))
    return ids[first_match[:, None] + rank - torch.searchsorted(sorted_costs, cost)]
