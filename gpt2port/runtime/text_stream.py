"""Incremental detokenization. A token may contain only some bytes of a character, so output is buffered."""

from collections.abc import Callable

type Decode = Callable[[list[int]], str]

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"  # SentencePiece replaces a whole run of bytes if one character is incomplete
CONTEXT_LENGTH = 8  # preceding ids that can affect a token's text, as when it completes a character or starts a word


class TextStream:
    """Decodes the ids that follow `prompt_ids` into chunks of complete characters."""

    def __init__(self, decode: Decode, prompt_ids: list[int]) -> None:
        self._decode = decode
        self._context_ids = _trim_context(prompt_ids, decode)  # the last ids whose text was returned
        self.pending_ids: list[int] = []

    def add_token(self, token: int) -> str:
        self.pending_ids.append(token)
        if self._decode(self._context_ids + self.pending_ids).endswith(REPLACEMENT):
            return ""  # further bytes of the character may follow
        return self.flush_text()

    def flush_text(self) -> str:
        """Return the text of the pending ids, even if it ends in an incomplete character."""
        text = self.preview_text([])
        self._context_ids, self.pending_ids = _trim_context(self._context_ids + self.pending_ids, self._decode), []
        return text

    def preview_text(self, ids: list[int]) -> str:
        """Return the text that adding `ids` and flushing would produce, without changing any state."""
        return _decode_suffix(self._decode, self._context_ids, self.pending_ids + ids)


def _trim_context(ids: list[int], decode: Decode) -> list[int]:
    """Return a short suffix of `ids` that starts at a character boundary."""
    suffixes = (ids[-length:] for length in range(CONTEXT_LENGTH, CONTEXT_LENGTH + 4))  # a character has up to 4 bytes
    return next((suffix for suffix in suffixes if not decode(suffix).startswith(REPLACEMENT)), ids)


def _decode_suffix(decode: Decode, context_ids: list[int], new_ids: list[int]) -> str:
    """Return the text that `new_ids` append to that of `context_ids`."""
    before, after = decode(context_ids), decode(context_ids + new_ids)
    if after.startswith(before) or REPLACEMENT not in before + after:
        return after[len(before) :]
    if before.endswith(REPLACEMENT):  # `new_ids` complete a character, so it belongs to their text
        from_last_token = _decode_suffix(decode, context_ids[:-1], context_ids[-1:] + new_ids)
        from_character = after[len(before.rstrip(REPLACEMENT)) :]
        return min(from_last_token, from_character, key=len)  # a token may start with complete characters
    return decode(new_ids)  # they contain an incomplete character, which must not corrupt the preceding text
