"""The state of one sequence during generation. It applies the stopping criteria, and streams only final output."""

import bisect
import dataclasses
from collections.abc import Callable

from gpt2port.runtime.text_stream import Decode, TextStream


@dataclasses.dataclass
class Continuation:
    """The tokens that follow one prompt."""

    ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    """The model's log-probability of each id, before any penalty, temperature, top-k and top-p."""
    reached_eos: bool = False
    text: str | None = None
    """The new text, up to any stop string. It is None unless `tokenizer`, `stop` or `on_text` was given."""
    stop: str | None = None
    """The stop string that ended generation, if any."""


@dataclasses.dataclass(frozen=True)
class StoppingCriteria:
    max_new_tokens: int
    eos_ids: tuple[int, ...]
    stop_strings: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Callbacks:
    decode: Decode | None
    on_token: Callable[[int, int], None] | None
    on_text: Callable[[int, str], None] | None


class SequenceState:
    def __init__(
        self, index: int, prompt: list[int], seed: str, criteria: StoppingCriteria, callbacks: Callbacks
    ) -> None:
        self.index, self.prompt, self.seed = index, prompt, seed
        self.criteria, self.callbacks = criteria, callbacks
        self.result = Continuation()
        self.is_finished = False

        self._stream = TextStream(callbacks.decode, prompt) if callbacks.decode else None
        self._text = ""
        self._token_end_offsets: list[int] = []  # into the text, for each id whose characters are complete
        self._emitted_characters = self._emitted_tokens = 0

    def append_token(self, token: int, logprob: float) -> None:
        if token in self.criteria.eos_ids:
            self.result.reached_eos = True
            self.mark_finished()
            return
        self.result.ids.append(token)
        self.result.logprobs.append(logprob)
        if self._stream:
            self._text += self._stream.add_token(token)
        if len(self.result.ids) == self.criteria.max_new_tokens:
            self.mark_finished()
        else:
            self._emit_output()

    def mark_finished(self) -> None:
        if self.is_finished:
            return
        self.is_finished = True
        if self._stream:
            self._text += self._stream.flush_text()
        self._emit_output()

    def would_finish(self, new_ids: list[int]) -> bool:
        """Return whether a beam with `new_ids` meets a stopping criterion. No token may have been appended yet."""
        if new_ids[-1] in self.criteria.eos_ids or len(new_ids) == self.criteria.max_new_tokens:
            return True
        text = self._stream.preview_text(new_ids) if self._stream and self.criteria.stop_strings else ""
        return any(stop in text for stop in self.criteria.stop_strings)

    def _emit_output(self) -> None:
        final_token_count = self._emit_text(self._stream) if self._stream else len(self.result.ids)
        if self.callbacks.on_token:
            for token in self.result.ids[self._emitted_tokens : final_token_count]:
                self.callbacks.on_token(self.index, token)
        self._emitted_tokens = final_token_count

    def _emit_text(self, stream: TextStream) -> int:
        """Emit the text that has become final. Return the number of ids whose text is entirely emitted."""
        result = self.result
        if not stream.pending_ids:
            self._token_end_offsets += [len(self._text)] * (len(result.ids) - len(self._token_end_offsets))
        final_length, result.stop = self._find_stop_string()
        final_token_count = bisect.bisect_right(self._token_end_offsets, final_length)
        if result.stop is not None:
            self.is_finished, result.reached_eos = True, False
            del result.ids[final_token_count:], result.logprobs[final_token_count:]

        result.text = self._text[:final_length]
        chunk, self._emitted_characters = result.text[self._emitted_characters :], final_length
        if chunk and self.callbacks.on_text:
            self.callbacks.on_text(self.index, chunk)
        return final_token_count

    def _find_stop_string(self) -> tuple[int, str | None]:
        """Return the length of the final text, and the stop string that follows it, if any.

        A suffix that further tokens could extend into a stop string is not final.
        """
        for start in range(self._emitted_characters, len(self._text)):
            suffix = self._text[start:]
            for stop in self.criteria.stop_strings:
                if suffix.startswith(stop):
                    return start, stop
            if not self.is_finished and any(stop.startswith(suffix) for stop in self.criteria.stop_strings):
                return start, None
        return len(self._text), None
