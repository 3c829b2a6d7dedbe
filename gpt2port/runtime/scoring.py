"""Perplexity, KL divergence and top-1 agreement.

The logits of one window are 200 MB for GPT-2, so they are computed and reduced in vocabulary blocks that fit in cache.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpt2port.runtime.decoders import supports_kv_cache
from gpt2port.runtime.kernels import Kernels, apply_linear_slice
from gpt2port.runtime.linear import has_original_forward
from gpt2port.runtime.model import GPTModel
from gpt2port.runtime.model_utils import get_model_device, use_eval_mode
from gpt2port.tensors.torch_bridge import use_full_precision

_VOCAB_BLOCK_SIZE = 1024


class Predictions(NamedTuple):
    """A model's next-token logits, computed on demand."""

    vocab_size: int
    compute_logits: Callable[[int, int], Tensor]  # ids (start, stop) -> a new float32 [token_count, stop - start]


def iter_windows(ids: Iterable[int], context_size: int) -> Iterator[list[int]]:
    """Yield windows of up to `context_size` + 1 ids. They overlap by one id, so that each id is a target once."""
    remaining = iter(ids)
    window = list(itertools.islice(remaining, 1))
    while targets := list(itertools.islice(remaining, context_size)):
        window = [window[-1], *targets]
        yield window


def supports_blockwise_logits(model: GPTModel) -> bool:
    """Return whether computing the logits in blocks is equivalent to `model.forward`."""
    is_float32 = all(type(p) is nn.Parameter and p.dtype == torch.float32 for p in model.parameters())
    return is_float32 and supports_kv_cache(model) and has_original_forward(model.out_head, nn.Linear)


def predict_logits(model: GPTModel, sequences: Iterable[list[int]], vocab_size: int) -> Predictions:
    """Run each of `sequences` separately. The result covers all their tokens, and retains only the LM head."""
    device, kernels = get_model_device(model), Kernels()
    with use_full_precision(device), use_eval_mode(model), torch.no_grad():
        inputs = [torch.tensor([ids], device=device) for ids in sequences]
        outputs = [model.compute_hidden_states(x, torch.arange(x.shape[1], device=device), kernels) for x in inputs]
    hidden_states, lm_head = torch.cat(outputs, dim=1), model.out_head

    def compute_logits(start: int, stop: int) -> Tensor:
        with use_full_precision(device):
            return apply_linear_slice(lm_head, hidden_states, slice(start, stop))[0]

    return Predictions(vocab_size, compute_logits)


@dataclass
class Score:
    """Running totals over the scored tokens, in nats."""

    token_count: int = 0
    total_loss: float = 0.0
    total_kl: float = 0.0
    top1_match_count: int = 0

    @property
    def loss(self) -> float:
        return self.total_loss / self.token_count

    @property
    def kl(self) -> float:
        return max(self.total_kl / self.token_count, 0.0)  # rounding can make it slightly negative

    @property
    def top1(self) -> float:
        return self.top1_match_count / self.token_count

    @property
    def is_valid(self) -> bool:
        return not math.isnan(self.total_loss + self.total_kl)

    def add_predictions(
        self, predictions: Predictions, targets: list[int] | None, reference: Predictions | None = None
    ) -> None:
        """Accumulate the loss on `targets`, and KL(`reference` || `predictions`) over their common vocabulary."""
        common_size = min(predictions.vocab_size, reference.vocab_size) if reference else 0
        q, p = _BlockwiseSoftmax(targets), _BlockwiseSoftmax(None)
        if reference:
            weighted_diffs = []
            for start, stop in _iter_vocab_blocks(0, common_size):
                q_logits, _ = q.add_block(predictions.compute_logits(start, stop), start, track_argmax=True)
                p_logits, p_exps = p.add_block(reference.compute_logits(start, stop), start, track_argmax=True)
                diff = p_logits.sub_(q_logits.to(p_exps.device)).mul_(p_exps)
                weighted_diffs.append(diff.nan_to_num_(nan=0.0, posinf=math.inf).sum(-1))  # 0 log 0 is 0
            self.total_kl += float(_compute_kl(p, q, _stack_float64(weighted_diffs)).sum())
            self.top1_match_count += int((q.compute_argmax() == p.compute_argmax()).sum())
        for start, stop in _iter_vocab_blocks(common_size, predictions.vocab_size):
            q.add_block(predictions.compute_logits(start, stop), start)
        logsumexp = q.compute_logsumexp()
        self.token_count += len(logsumexp)
        if targets:
            self.total_loss += float(logsumexp.sum() - _stack_float64([torch.cat(q.target_logits)]).sum())


class _BlockwiseSoftmax:
    """The statistics of a softmax over the vocabulary. Each list has one tensor [token_count] per block."""

    def __init__(self, targets: list[int] | None) -> None:
        self.targets = torch.tensor(targets or [], dtype=torch.long, device="cpu")
        self.target_logits: list[Tensor] = []  # only of the targets in that block
        self.maxima: list[Tensor] = []
        self.argmax_ids: list[Tensor] = []
        self.exp_sums: list[Tensor] = []  # of exp(logit - maximum)

    def add_block(self, logits: Tensor, start: int, track_argmax: bool = False) -> tuple[Tensor, Tensor]:
        """Subtract the row maxima from `logits` in place. Return the result and its exponential."""
        (rows,) = torch.where((start <= self.targets) & (self.targets < start + logits.shape[1]))
        self.target_logits.append(logits[rows, self.targets[rows] - start])
        if track_argmax:
            maxima, columns = logits.max(-1)
            self.argmax_ids.append(columns + start)
        else:
            maxima = logits.amax(-1)  # several times faster
        maxima.clamp_(min=torch.finfo(maxima.dtype).min)  # a module may mask a whole block with -inf
        exps = logits.sub_(maxima[:, None]).exp()
        self.maxima.append(maxima)
        self.exp_sums.append(exps.sum(-1))
        return logits, exps

    def compute_logsumexp(self) -> Tensor:
        return (_stack_float64(self.maxima) + _stack_float64(self.exp_sums).log()).logsumexp(0)

    def compute_argmax(self) -> Tensor:
        best_blocks = _stack_float64(self.maxima).argmax(0, keepdim=True)
        return torch.stack(self.argmax_ids).cpu().gather(0, best_blocks)[0]


def _compute_kl(p: _BlockwiseSoftmax, q: _BlockwiseSoftmax, weighted_diffs: Tensor) -> Tensor:
    """Return KL(p || q) per token. `weighted_diffs` has each block's sum of exp(a) * (a - b), on the shifted logits."""
    log_p = _stack_float64(p.maxima) - p.compute_logsumexp()  # of each block's top id: [block_count, token_count]
    log_q = _stack_float64(q.maxima) - q.compute_logsumexp()
    return (log_p.exp() * (weighted_diffs + _stack_float64(p.exp_sums) * (log_p - log_q))).sum(0)


def _iter_vocab_blocks(start: int, stop: int) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([*range(start, stop, _VOCAB_BLOCK_SIZE), stop])


def _stack_float64(blocks: list[Tensor]) -> Tensor:
    return torch.stack(blocks).cpu().double()  # a small KL divergence is a difference of large logits
