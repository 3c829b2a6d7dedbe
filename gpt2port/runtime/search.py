"""The decoding loops: greedy search or sampling, and beam search."""

import dataclasses
import itertools
import random
from typing import NamedTuple

import torch
from torch import Tensor

from gpt2port.errors import InvalidOptionError, NonFiniteValueError, UnsupportedModelError
from gpt2port.runtime.decoders import Decoder, Ids
from gpt2port.runtime.lookahead import propose_drafts
from gpt2port.runtime.sampling import apply_repetition_penalty, sample_tokens
from gpt2port.runtime.sequences import SequenceState
from gpt2port.runtime.strategy import DecodingStrategy
from gpt2port.utils.arguments import format_option_name


class Beam(NamedTuple):
    score: float  # the sum of the log-probabilities, after any penalty
    ids: Ids
    logprobs: list[float]
    parent: int  # the index, in the previous step's batch, of the beam that it continues

    @property
    def mean_score(self) -> float:
        return self.score / len(self.ids)


@dataclasses.dataclass
class Search:
    decoder: Decoder
    strategy: DecodingStrategy
    n_tokens: int | None
    vocab_size: int | None  # of the token embedding, if known
    lookahead_limit: int = 0  # the maximum length of a sequence with its draft: the context size, or 0 to disable

    def run_sampling(self, states: list[SequenceState]) -> None:
        """Run greedy search or sampling. Sequences advance independently, and leave the batch when they finish."""
        parents = None
        while states:
            sequences = [state.prompt + state.result.ids for state in states]
            draft_limits = [
                min(state.criteria.max_new_tokens - 1 - len(state.result.ids), self.lookahead_limit - len(ids))
                for state, ids in zip(states, sequences, strict=True)
            ]
            drafts = propose_drafts(sequences, draft_limits)
            logits, logprobs = self._compute_scores(sequences, parents, drafts)
            if self.strategy.penalizes_repetition:
                logits = apply_repetition_penalty(logits, sequences, self.strategy)
                if logits.amax(dim=-1).isinf().any():
                    raise self._build_exhausted_error()
            # Each random number is keyed by sequence and position, so neither batching nor lookahead changes it.
            uniforms = [
                random.Random(f"{state.seed}/{len(state.result.ids) + offset}").random()
                for state, draft in zip(states, drafts, strict=True)
                for offset in range(1 + len(draft))
            ]
            tokens = sample_tokens(logits, self.strategy, uniforms)
            all_samples = zip(tokens[:, 0].tolist(), logprobs.gather(-1, tokens)[:, 0].tolist(), strict=True)
            for state, draft in zip(states, drafts, strict=True):
                samples = [next(all_samples) for _ in range(1 + len(draft))]
                for (token, logprob), draft_token in itertools.zip_longest(samples, draft):
                    state.append_token(token, logprob)
                    if state.is_finished or token != draft_token:  # later samples depend on the rejected token
                        break
            parents = [index for index, state in enumerate(states) if not state.is_finished]
            states = [states[index] for index in parents]

    def run_beam_search(self, groups: list[list[SequenceState]]) -> None:
        """Find the sequences with the best mean log-probability, as transformers does with its defaults.

        A group has the output sequences of one prompt, which receive its beams from best to worst.
        """
        criteria = groups[0][0].criteria
        # Each beam proposes more than num_beams candidates, since some of them may finish.
        candidate_count = self.strategy.num_beams * (2 if criteria.stop_strings else 1) + len(criteria.eos_ids)
        active = {group[0]: [Beam(0.0, [], [], -1)] for group in groups}
        finished: dict[SequenceState, list[Beam]] = {state: [] for state in active}
        parents = None
        while active:
            sequences = [state.prompt + beam.ids for state, beams in active.items() for beam in beams]
            _, logprobs = self._compute_scores(sequences, parents, [[] for _ in sequences])
            scores = logprobs
            if self.strategy.penalizes_repetition:
                scores = apply_repetition_penalty(logprobs, sequences, self.strategy)
            top = scores.topk(min(candidate_count, scores.shape[1]))
            columns = (top.indices, top.values, logprobs.gather(-1, top.indices))
            proposals = enumerate(zip(*(column.tolist() for column in columns), strict=True))
            for state, beams in list(active.items()):  # each prompt consumes its own beams from the shared iterator
                candidates = [
                    Beam(beam.score + score, [*beam.ids, token], [*beam.logprobs, logprob], parent)
                    for beam, (parent, proposal) in zip(beams, proposals, strict=False)
                    for token, score, logprob in zip(*proposal, strict=True)
                    if score > -torch.inf
                ]
                active[state] = self._select_beams(state, candidates, finished[state])
            active = {state: beams for state, beams in active.items() if beams}
            parents = [beam.parent for beams in active.values() for beam in beams]

        for group in groups:
            if len(finished[group[0]]) < len(group):
                raise self._build_exhausted_error()
            for state, beam in zip(group, finished[group[0]], strict=False):
                for token, logprob in zip(beam.ids, beam.logprobs, strict=True):
                    if not state.is_finished:
                        state.append_token(token, logprob)
                state.mark_finished()

    def _select_beams(self, state: SequenceState, candidates: list[Beam], finished: list[Beam]) -> list[Beam]:
        """Merge the best finished `candidates` into `finished`. Return the beams that remain active."""
        num_beams = self.strategy.num_beams
        active: list[Beam] = []
        for rank, beam in enumerate(sorted(candidates, key=lambda beam: beam.score, reverse=True)):
            if len(active) == num_beams:
                break
            if not state.would_finish(beam.ids):
                active.append(beam)
            elif rank < num_beams:
                finished.append(beam)
        finished[:] = sorted(finished, key=lambda beam: beam.mean_score, reverse=True)[:num_beams]
        if active and len(finished) == num_beams and active[0].mean_score <= finished[-1].mean_score:
            return []
        return active

    def _build_exhausted_error(self) -> InvalidOptionError:
        if not self.strategy.no_repeat_ngram_size:
            return InvalidOptionError(
                f"The model has fewer than {self.strategy.num_samples} distinct continuations of this length.",
                f"Lower {format_option_name('num_samples')}.",
            )
        return InvalidOptionError(
            f"Every token would repeat an n-gram of size {self.strategy.no_repeat_ngram_size}.",
            f"Raise {format_option_name('no_repeat_ngram_size')}, or lower {format_option_name('max_new_tokens')}.",
        )

    def _compute_scores(self, sequences: list[Ids], parents: list[int] | None, drafts: list[Ids]) -> tuple[Tensor, ...]:
        """Return float32 logits and log-probabilities, without the columns of vocabulary padding."""
        logits = self.decoder.compute_logits(sequences, parents, drafts)
        # The book builds a classifier by replacing the LM head, so only the output size identifies one.
        if 2 * logits.shape[1] <= (self.vocab_size or 0):
            raise UnsupportedModelError(
                f"This model is a classifier: its head outputs {logits.shape[1]} classes, not tokens.",
                "Call the model on the ids and read the logits at the last position.",
            )
        logits = logits[:, : self.n_tokens].float()
        logprobs = logits.log_softmax(dim=-1)
        # A NaN, a +inf or all -inf makes the whole row NaN, so checking one column is enough.
        if logprobs[:, 0].isnan().any():
            raise NonFiniteValueError(
                "The model's logits are NaN or infinite, so no token can be selected.",
                "Run it in float32. If that does not help, its weights are corrupt or its training diverged.",
            )
        return logits, logprobs
