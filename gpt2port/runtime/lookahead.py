"""Lookahead: speculative decoding with drafts from prompt lookup.

A forward pass is bound by memory bandwidth, so it costs little more for several tokens than for one. If a sequence's
suffix occurred earlier, the tokens that followed it are run in the same pass. Their logits are used only while the
search selects those same tokens, so a wrong draft does not change the result.
"""

from torch import nn

from gpt2port.runtime.model_utils import get_model_device
from gpt2port.runtime.strategy import DecodingStrategy

# With a shorter match or a higher temperature, too many drafts are rejected.
MIN_MATCH_LENGTH = 3
MAX_TEMPERATURE = 0.5
# A pass takes barely longer for 16 tokens, which fill a vector register, than for one, and little longer for 32.
MAX_DRAFT_LENGTH = 15
MAX_TOKENS_PER_PASS = 32


def should_use_lookahead(model: nn.Module, strategy: DecodingStrategy) -> bool:
    is_cpu = get_model_device(model).type == "cpu"
    return is_cpu and strategy.temperature <= MAX_TEMPERATURE and not strategy.penalizes_repetition


def propose_drafts(sequences: list[list[int]], limits: list[int]) -> list[list[int]]:
    """Return at most `limits[i]` draft tokens for sequence i. The sequences with a match share the token budget."""
    budget = MAX_TOKENS_PER_PASS - len(sequences)
    cycles = [_find_cycle(ids) if min(limit, budget) > 0 else [] for ids, limit in zip(sequences, limits, strict=True)]
    length = min(MAX_DRAFT_LENGTH, budget // max(1, sum(map(bool, cycles))))
    return [(cycle * length)[: min(length, limit)] for cycle, limit in zip(cycles, limits, strict=True)]


def _find_cycle(ids: list[int]) -> list[int]:
    """Return the tokens after the longest earlier match of a suffix: [4, 1, 2, 3] for [1, 2, 3, 4, 1, 2, 3]."""
    best_length, cycle = MIN_MATCH_LENGTH - 1, []
    for end in [end for end in range(len(ids) - 2, -1, -1) if ids[end] == ids[-1]]:
        length = 1
        while length <= min(end, MAX_DRAFT_LENGTH) and ids[end - length] == ids[-1 - length]:
            length += 1
        if length > best_length:
            best_length, cycle = length, ids[end + 1 :]
    return cycle
