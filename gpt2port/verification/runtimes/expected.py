"""The source's outputs, which a runtime must reproduce, and the comparisons that all runtimes share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from gpt2port.model.config import ModelConfig
from gpt2port.model.reference import LogitDiff
from gpt2port.tensors.dtypes import Array
from gpt2port.tokenizer import Tokenizer
from gpt2port.tokenizer.comparison import build_sample_texts, find_first_difference


@dataclass
class ExpectedOutputs:
    config: ModelConfig
    ids: list[int]  # a prompt and its greedy continuation; for a classifier, any ids
    logits: Array  # [len(ids), n_out], from the float32 NumPy reference on the weights as they are stored
    samples: dict[str, list[int]]  # text -> its ids in the source's tokenizer, with BOS, [CLS] and [SEP]
    stop_ids: tuple[int, ...]
    closing_ids: list[int] = field(default_factory=list)  # those of each sample's ids that follow its text
    chat_templates: dict[str, str] = field(default_factory=dict)
    pad_id: int | None = None  # as its config states it
    new_tokens: int = 0  # how many of the ids are the continuation
    tokenizer: Tokenizer | None = None  # for a program that takes only text

    def with_tokenizer(self, tokenizer: Tokenizer | None) -> Self:
        """Return a copy that also expects the token ids and chat templates of `tokenizer`."""
        if tokenizer is None:
            return self
        samples = {text: tokenizer.encode(text) for text in build_sample_texts(tokenizer)}
        suffix_ids, templates = tokenizer.suffix_ids, tokenizer.chat_templates
        return replace(self, tokenizer=tokenizer, samples=samples, closing_ids=suffix_ids, chat_templates=templates)

    @property
    def logit_std(self) -> float:
        """The scale of the tolerances for log-probabilities."""
        return float(self.logits.std(axis=-1).mean())

    def compute_logprobs(self, position: int) -> Array:
        logits = self.logits[position].astype(np.float64)
        return logits - np.logaddexp.reduce(logits)

    def compare_samples(self, encode: Callable[[str], list[int]]) -> Comparison:
        for text, ids in self.samples.items():
            if (actual := encode(text)) != ids:
                start = find_first_difference(actual, ids)
                excerpt = slice(start, start + 6)
                detail = f"{text!r:.60} has {actual[excerpt]} from token {start + 1} on, not {ids[excerpt]}"
                return Comparison(False, detail)
        return Comparison(True, "the same token ids")

    def compare_stop_ids(self, actual: Iterable[int]) -> Comparison:
        """Compare the stop ids, ignoring those outside the vocabulary, which are never generated."""
        actual_ids = sorted({token_id for token_id in actual if token_id < self.config.n_vocab})
        expected_ids = sorted({token_id for token_id in self.stop_ids if token_id < self.config.n_vocab})
        if actual_ids != expected_ids:
            return Comparison(False, f"it stops at {actual_ids}, and the source at {expected_ids}")
        return Comparison(True, "the same stop ids")


class Comparison(NamedTuple):
    is_match: bool
    detail: str


def compare_error(subject: str, error: float, limit: float, context: str = "") -> Comparison:
    relation = "within" if error <= limit else "off by"
    return Comparison(error <= limit, f"{subject} {relation} {error:.1e}{context} (limit {limit:.1e})")


def compare_logits(actual: Array, expected: Array, context: str = "") -> Comparison:
    if actual.shape != expected.shape:
        return Comparison(False, f"logits of shape {list(actual.shape)}, not {list(expected.shape)}")
    diff = LogitDiff.from_logits(actual, expected)
    return compare_error("logits", diff.max_diff, diff.tolerance, context or f" on {len(actual)} tokens")
