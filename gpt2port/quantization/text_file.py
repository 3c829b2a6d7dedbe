"""Reads the calibration text file. This does not import torch, so a dry run validates the file too."""

import codecs
import io
import itertools
from pathlib import Path

from gpt2port.errors import Gpt2PortError, InvalidOptionError
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import TEXT_CHUNK_CHARACTERS, iter_text_chunks, open_text

_CHUNK_COUNT, _CHUNK_BYTES = 64, 4096  # sampled from a large file


def read_calibration_ids(path: Path, tokenizer: Tokenizer | None) -> list[int]:
    """Return the token ids of a sample of the file, or none if `tokenizer` is None, as it may be in a dry run."""
    text = _read_sample(path)
    if not text.strip():
        raise InvalidOptionError(
            f"{path} is empty or contains only whitespace.",
            f"Give representative text, or omit {format_option('calibrate')}.",
        )
    try:
        return tokenizer.encode_without_post_processor(text) if tokenizer else []
    except Gpt2PortError as error:
        raise InvalidOptionError(f"Cannot tokenize the calibration text {path}.", *error.args) from None


def get_chunk_offsets(chunk_count: int, chunk_size: int, total_size: int) -> list[int]:
    """Return evenly spaced offsets, such that the first chunk starts at 0 and the last ends at `total_size`."""
    return [(total_size - chunk_size) * index // (chunk_count - 1) for index in range(chunk_count)]


def _read_sample(path: Path) -> str:
    """Return all the text of a small file, or evenly spaced chunks of a large one."""
    limit = _CHUNK_COUNT * _CHUNK_BYTES
    try:
        with path.open("rb") as stream, open_text(stream) as file:
            text_chunks = iter_text_chunks(file, path)  # validates the encoding
            prefix = "".join(itertools.islice(text_chunks, limit // TEXT_CHUNK_CHARACTERS))
            if (size := path.stat().st_size) <= limit:
                return prefix
            # A chunk may start or end inside a character. The decoder keeps the byte order from the first chunk.
            decoder = codecs.getincrementaldecoder(file.encoding)(errors="ignore")
            chunks = []
            for offset in get_chunk_offsets(_CHUNK_COUNT, _CHUNK_BYTES, size):
                stream.seek(offset + offset % 2)  # aligned to a UTF-16 code unit
                chunks.append(decoder.decode(stream.read(_CHUNK_BYTES), final=True))
    except OSError as error:
        raise InvalidOptionError(
            f"Cannot read {path}: {error.strerror}.",
            f"Give {format_option('calibrate')} a text file, or the value none.",
        ) from None
    return "".join(iter_text_chunks(io.StringIO("".join(chunks), newline=None), path))
