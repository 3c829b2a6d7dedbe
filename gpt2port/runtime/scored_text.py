"""The input of `evaluate`: token ids, or a string, file or stream that is tokenized in chunks."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from gpt2port.errors import InvalidOptionError
from gpt2port.tokenizer.chunked_encoding import encode_in_chunks
from gpt2port.utils.files import TEXT_CHUNK_CHARACTERS, iter_text_chunks, open_text

Text = str | os.PathLike[str] | IO[str] | Iterable[int]


class ScoredText:
    def __init__(self, text: Text) -> None:
        self._text: Any = text
        self.name = "The text"
        self.is_tokenized = not (isinstance(text, str | os.PathLike) or hasattr(text, "read"))
        self._total_size = 0  # in bytes or ids; 0 if unknown
        self._read_size = 0
        self._read_id_count = 0

    def iter_encoded_ids(self, encode: Callable[[str], list[int]], prefix_ids: list[int]) -> Iterator[int]:
        yield from prefix_ids
        for ids in encode_in_chunks(self._read_chunks(), encode):
            self._read_id_count += len(ids)
            yield from ids

    def iter_input_ids(self) -> Iterator[int]:
        ids = self._text
        if getattr(ids, "ndim", 1) == 2 and len(ids) == 1:  # a batch of one, as tokenizers return
            ids = ids[0]
        try:
            if isinstance(ids, bytes | bytearray):
                raise TypeError
            self._total_size = self._read_size = self._read_id_count = len(ids) if isinstance(ids, Sized) else 0
            yield from map(operator.index, ids)
        except TypeError:
            raise InvalidOptionError(
                f"text is {self._text!r:.60}.", "Give a string, a Path, an open text file, or one sequence of ids."
            ) from None

    def estimate_progress(self, token_count: int) -> float | None:
        """Estimate the fraction of the input that `token_count` tokens cover, or return None if its size is unknown."""
        if not (self._total_size and self._read_id_count):
            return None
        return min(1.0, token_count / self._read_id_count * self._read_size / self._total_size)

    def _read_chunks(self) -> Iterator[str]:
        if isinstance(self._text, str):
            self._total_size = len(self._text)
            for start in range(0, self._total_size, TEXT_CHUNK_CHARACTERS):
                self._read_size = min(start + TEXT_CHUNK_CHARACTERS, self._total_size)
                yield self._text[start : start + TEXT_CHUNK_CHARACTERS]
        elif isinstance(self._text, os.PathLike):
            with open_text(Path(self._text).expanduser().open("rb")) as file:
                yield from self._read_file_chunks(file)
        else:
            yield from self._read_file_chunks(self._text)

    def _read_file_chunks(self, file: IO[str]) -> Iterator[str]:
        self.name = str(getattr(file, "name", "<stream>"))
        with suppress(OSError):
            self._total_size = os.fstat(file.fileno()).st_size
        encoding = getattr(file, "encoding", None) or "utf-8"
        for chunk in iter_text_chunks(file, self.name):
            self._read_size += len(chunk.encode(encoding, errors="replace"))
            yield chunk
