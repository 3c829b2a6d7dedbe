"""A model's loss on a short passage, which is external evidence of how to interpret its file.

No tensor shape implies the head count, the activation, a square matrix's orientation or the tokenizer.
A trained model has a low loss only if all of those are right.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpt2port.errors import Gpt2PortError
from gpt2port.model import reference
from gpt2port.model.config import ModelConfig, list_head_counts
from gpt2port.model.schema import ATTENTION_OUT, LM_HEAD, QKV, get_role
from gpt2port.options import GELU_FORMS
from gpt2port.tensors import Tensor, concatenate
from gpt2port.tensors.dtypes import Array
from gpt2port.tokenizer import GPT2_VOCAB_SIZE, Tokenizer

# Each repeats a phrase: even a model of another language can copy, but only with the right head count.
PASSAGES = (
    "The old library on Mill Street opens at nine in the morning and closes at five in the afternoon. "
    "Every morning, Mrs. Alder unlocks the door of the old library on Mill Street, and every afternoon "
    "Mrs. Alder locks it again.",
    "河边的老图书馆每天早上九点开门，下午五点关门。每天早上，王老师打开河边的老图书馆的大门。",  # noqa: RUF001
)
# The first passage in GPT-2's tokenizer, so that no network is needed.
PASSAGE_IDS = (
    464, 1468, 5888, 319, 9212, 3530, 9808, 379, 5193, 287, 262, 3329, 290, 20612, 379, 1936, 287, 262,
    6672, 13, 3887, 3329, 11, 9074, 13, 317, 6499, 23872, 262, 3420, 286, 262, 1468, 5888, 319, 9212, 3530,
    11, 290, 790, 6672, 9074, 13, 317, 6499, 19253, 340, 757, 13,
)  # fmt: skip
_MIN_TOKEN_COUNT = 8  # the loss of fewer tokens is mostly noise
_MAX_TOKEN_COUNT = 128
_MIN_LOSS_MARGIN = 0.3  # in nats per token; n_head=24 instead of 12 raises distilgpt2's loss by 0.37
_MIN_HEAD_DIM = 8
_TEMPERATURES = (1, 1.5, 2.5)
# GPT-2's ids of: the of and to a in is that for it was I you on with as had
_COMMON_WORD_IDS = (262, 286, 290, 284, 257, 287, 318, 326, 329, 340, 373, 314, 345, 319, 351, 355, 550)
_MIN_COMMON_WORDS = 3
_OVERFIT_VOCABULARY_SIZE = 64  # an overfit model gives nearly all its probability to so few tokens


@dataclass(frozen=True)
class Measurement[T]:
    value: T | None  # None if no candidate is clearly the best
    evidence: str


@dataclass(frozen=True)
class ModelHypothesis:
    """One interpretation of a file's tensors as a model."""

    variables: Mapping[str, Tensor]
    config: ModelConfig
    difference: str = ""  # how it differs from the interpretation that was loaded

    def compute_logits(self, ids: Sequence[int]) -> Array:
        """Return the logits that predict `ids[1:]`. A classifier uses its embedding as the LM head."""
        variables = self.variables
        if self.config.is_classifier:
            variables = {name: tensor for name, tensor in variables.items() if get_role(name).component != LM_HEAD}
        # If n_head is unknown, any value will do: even with a wrong one, a model predicts the token frequencies.
        return reference.compute_logits(variables, replace(self.config, n_head=self.config.n_head or 1), ids[:-1])

    def replace_config(self, difference: str = "", **changes: Any) -> ModelHypothesis:
        return ModelHypothesis(self.variables, replace(self.config, **changes), difference)


def encode_passages(tokenizer: Tokenizer | None, config: ModelConfig) -> list[list[int]]:
    """Return the ids of each passage that `tokenizer` (None for GPT-2's) can encode, truncated to the context."""
    if tokenizer is None or tokenizer.identity == "gpt2":
        passages = [list(PASSAGE_IDS)] if config.n_vocab >= GPT2_VOCAB_SIZE else []
    else:
        # A character-level tokenizer may have no capitals.
        passages = [try_encode_text(text, tokenizer) or try_encode_text(text.lower(), tokenizer) for text in PASSAGES]
    passages = [ids[: min(config.n_ctx, _MAX_TOKEN_COUNT)] for ids in passages]
    return [ids for ids in passages if len(ids) >= _MIN_TOKEN_COUNT]


def try_encode_text(text: str, tokenizer: Tokenizer) -> list[int]:
    """Encode `text`, or return no ids if any of it is out of the vocabulary."""
    try:
        ids = tokenizer.encode_prompt(text)
    except Gpt2PortError:
        return []
    return [] if tokenizer.get_role_id("unk") in ids[1:] else ids


def compute_loss(logits: Array, ids: Sequence[int]) -> float:
    """Return the mean cross-entropy in nats, given `logits` [T, V] and `ids` [T + 1]."""
    return float(-_compute_log_softmax(logits)[np.arange(len(logits)), list(ids[1:])].mean())


def compute_uniform_loss(config: ModelConfig) -> float:
    """Return the loss of a uniform distribution over the vocabulary."""
    return math.log(config.n_vocab)


def measure_head_count(hypothesis: ModelHypothesis, passages: list[list[int]]) -> Measurement[int]:
    """Find the divisor of hidden_size with clearly the lowest loss on one of the passages."""
    counts = _list_plausible_head_counts(hypothesis.config.n_embd)
    candidates = {count: hypothesis.replace_config(n_head=count) for count in counts}
    return _select_candidate(candidates, passages, lambda count: f"{count} heads", temperatures=(1,))


def measure_activation(hypothesis: ModelHypothesis, passages: list[list[int]]) -> Measurement[str]:
    """Find the activation with clearly the lowest loss."""
    labels = _get_activation_labels(hypothesis.config)
    candidates = {activation: hypothesis.replace_config(activation=activation) for activation in labels}
    # A wrong activation can lower the loss of an overconfident model, so each candidate gets its best temperature.
    return _select_candidate(candidates, passages, labels.__getitem__, _TEMPERATURES)


def _get_activation_labels(config: ModelConfig) -> dict[str, str]:
    """Return the activations that a loss can distinguish, which excludes the other form of GELU."""
    return {config.activation if config.activation in GELU_FORMS else "tanh": "GELU", "relu": "ReLU", "silu": "SiLU"}


def _select_candidate[T](
    candidates: Mapping[T, ModelHypothesis],
    passages: list[list[int]],
    describe: Callable[[T], str],
    temperatures: Sequence[float],
) -> Measurement[T]:
    evidence = "there is no text to run, since no tokenizer fits the model"
    for ids in passages if len(candidates) > 1 else []:
        losses = {
            key: _compute_best_loss(model.compute_logits(ids), ids, temperatures) for key, model in candidates.items()
        }
        best, second, *_ = sorted(losses, key=losses.__getitem__)
        evidence = f"loss {losses[best]:.2f} with {describe(best)}, and {losses[second]:.2f} with {describe(second)}"
        # Near the uniform loss, the ranking is noise.
        is_below_uniform = losses[best] < 0.75 * compute_uniform_loss(candidates[best].config)
        if is_below_uniform and losses[second] - losses[best] >= _MIN_LOSS_MARGIN:
            return Measurement(best, evidence)
    return Measurement(None, evidence)


def _compute_best_loss(logits: Array, ids: Sequence[int], temperatures: Sequence[float]) -> float:
    return min(compute_loss(logits / temperature, ids) for temperature in temperatures)


def find_better_hypothesis(
    hypothesis: ModelHypothesis, logits: Array, ids: Sequence[int]
) -> tuple[ModelHypothesis, float] | None:
    """Return an alternative with a decisively lower loss on `ids` than `hypothesis`'s `logits`, and that loss.

    An out-of-domain model is often overconfident, and then almost any corruption lowers its loss. So `hypothesis` gets
    its best temperature, and an alternative must also have a far lower loss on `ids` than on `ids` reversed.
    """
    baseline_loss = _compute_best_loss(logits, ids, _TEMPERATURES)
    scored = [
        (compute_loss(alternative.compute_logits(ids), ids), alternative)
        for alternative in _iter_alternatives(hypothesis)
    ]
    loss, best = min(scored, key=lambda pair: pair[0])
    max_loss = min(baseline_loss - _MIN_LOSS_MARGIN, 0.9 * baseline_loss)
    if not (loss <= max_loss and loss < 0.75 * compute_uniform_loss(hypothesis.config)):
        return None
    reversed_ids = ids[::-1]
    return (best, loss) if loss < 0.75 * compute_loss(best.compute_logits(reversed_ids), reversed_ids) else None


def detect_tokenizer_mismatch(hypothesis: ModelHypothesis) -> float | None:
    """Return the loss on GPT-2's ids if it shows that the model was trained with another tokenizer.

    Such a model has a low entropy, but no lower loss than a uniform distribution. An untrained one has a high entropy.
    """
    ids = PASSAGE_IDS[: hypothesis.config.n_ctx]
    if len(ids) < _MIN_TOKEN_COUNT:
        return None
    logits = hypothesis.compute_logits(ids)
    log_probabilities = _compute_log_softmax(logits)
    entropy = float(-(np.exp(log_probabilities) * log_probabilities).sum(-1).mean())
    loss, uniform_loss = compute_loss(logits, ids), compute_uniform_loss(hypothesis.config)
    is_mismatch = loss > 0.95 * uniform_loss and entropy < 0.8 * uniform_loss
    return loss if is_mismatch and not _is_overfit_on_gpt2_ids(np.exp(log_probabilities).mean(0)) else None


def _is_overfit_on_gpt2_ids(token_probabilities: Array) -> bool:
    """An overfit model has a high loss on any other text, but the few tokens that it predicts include common words."""
    top_ids = np.argsort(token_probabilities)[-_OVERFIT_VOCABULARY_SIZE:]
    predicted_ids = top_ids[token_probabilities[top_ids] > 1e-3]
    is_overfit = token_probabilities[top_ids].sum() > 0.9
    return bool(is_overfit and np.isin(predicted_ids, _COMMON_WORD_IDS).sum() >= _MIN_COMMON_WORDS)


def is_trained_on_gpt2_ids(hypothesis: ModelHypothesis) -> bool:
    """Return whether the loss on English in GPT-2's ids is far below that of a uniform distribution."""
    ids = PASSAGE_IDS[: hypothesis.config.n_ctx]
    if hypothesis.config.n_vocab <= max(ids) or len(ids) < _MIN_TOKEN_COUNT:
        return False
    return compute_loss(hypothesis.compute_logits(ids), ids) < 0.7 * compute_uniform_loss(hypothesis.config)


def _iter_alternatives(hypothesis: ModelHypothesis) -> Iterator[ModelHypothesis]:
    variables, config = hypothesis.variables, hypothesis.config
    for n_head in _list_plausible_head_counts(config.n_embd):
        if n_head != config.n_head:
            yield hypothesis.replace_config(f"{n_head} heads in place of {config.n_head}", n_head=n_head)
    labels = _get_activation_labels(config)
    for activation, label in labels.items():
        if activation != config.activation:
            yield hypothesis.replace_config(f"{label} in place of {labels[config.activation]}", activation=activation)

    projections, qkv = {}, {}
    for name, tensor in variables.items():
        role = get_role(name)
        if role.is_layer_matrix and role.component == ATTENTION_OUT:
            projections[name] = tensor.transpose()
        elif role.is_layer_matrix and role.component == QKV:
            qkv[name] = concatenate([part.transpose() for part in tensor.split(2, 3)], 2)
    yield ModelHypothesis({**variables, **projections}, config, "attention's output matrices transposed")
    yield ModelHypothesis({**variables, **qkv}, config, "the Q, K and V matrices transposed")
    yield ModelHypothesis({**variables, **projections, **qkv}, config, "all of attention's square matrices transposed")


def _list_plausible_head_counts(hidden_size: int) -> list[int]:
    return [
        count for count in list_head_counts(hidden_size) if hidden_size // count >= _MIN_HEAD_DIM or hidden_size <= 128
    ]


def _compute_log_softmax(logits: Array) -> Array:
    logits = logits - logits.max(-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
