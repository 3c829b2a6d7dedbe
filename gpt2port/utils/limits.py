"""Limits on input sizes. Each is far above real use; docs/limits.md lists them."""

from collections.abc import Iterable

from gpt2port.errors import LimitExceededError

MAX_HEADER_BYTES = 64 << 20  # an index, a header, a pickle, a config or a tokenizer file
MAX_TABLE_BYTES = 1 << 20
MAX_TENSORS = 100_000
MAX_LAYERS = 2048  # or any other number within a tensor's name
MAX_RANK = 8
MAX_BEAMS = 256  # each step ranks the square of this many candidates
MAX_SAMPLES = 10_000  # of one prompt
MAX_PROMPT_CHARACTERS = 500_000  # 100 times the length of 1,024 tokens
MAX_PROMPT_FILE_CHARACTERS = 16_000_000


def enforce_limit(path: object, unit: str, count: int, limit: int) -> None:
    """Raise if `count` exceeds `limit`, before any time or memory is spent on it."""
    if count > limit:
        raise LimitExceededError(
            f"{path} has {count:,} {unit}; the limit is {limit:,}.",
            "Check that this is the right file. If it is, save the model's weights alone, and give that file.",
        )


def validate_prompt_length(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise LimitExceededError(
            f"A prompt has {len(prompt):,} characters; the limit is {MAX_PROMPT_CHARACTERS:,}.",
            "Give only its end, since the rest exceeds the context length.",
        )


def join_prompt_chunks(chunks: Iterable[str], name: str) -> str:
    """Join `chunks` of a file or of a possibly endless stream, up to the limit."""
    text = ""
    for chunk in chunks:
        text += chunk
        if len(text) > MAX_PROMPT_FILE_CHARACTERS:
            raise LimitExceededError(
                f"{name} has more than {MAX_PROMPT_FILE_CHARACTERS:,} characters, which is the limit.",
                "Split the prompts over several runs.",
            )
    return text
