"""Encodes a text that arrives in chunks, with the ids that the whole text would get."""

from collections.abc import Callable, Iterable, Iterator

from gpt2port.tokenizer.comparison import find_first_difference

_OVERLAP_CHARACTERS = 2048
_MIN_MATCHING_IDS = 128


def encode_in_chunks(chunks: Iterable[str], encode: Callable[[str], list[int]]) -> Iterator[list[int]]:
    """Yield the ids of the concatenated `chunks`.

    A split changes the ids on both sides of it, so each window of text overlaps the previous one. The output switches
    windows in the middle of a long run of matching ids, far from both splits. Without such a run, the window grows.
    """
    text, yielded_count = "", 0
    for chunk in chunks:
        text += chunk
        if len(text) < 2 * _OVERLAP_CHARACTERS:
            continue
        ids, next_ids = encode(text), encode(text[-_OVERLAP_CHARACTERS:])
        match_count = find_first_difference(ids[yielded_count:][::-1], next_ids[::-1])
        if match_count >= _MIN_MATCHING_IDS:
            deferred_count = match_count // 2
            yield ids[yielded_count:-deferred_count]
            text, yielded_count = text[-_OVERLAP_CHARACTERS:], len(next_ids) - deferred_count
    yield encode(text)[yielded_count:]
