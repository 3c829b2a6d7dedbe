"""Serializes a tokenizer object of tokenizers, transformers, tiktoken or SentencePiece, without modifying it."""

import copy
import functools
import json
import tempfile
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any

from gpt2port.errors import Gpt2PortError, InvalidOptionError, TokenizerError
from gpt2port.tokenizer import file_names as names
from gpt2port.tokenizer.comparison import compare_ids
from gpt2port.tokenizer.export import serialize_pair
from gpt2port.tokenizer.pipeline import GENERIC_CLASS, parse_json_object
from gpt2port.tokenizer.tokenizer import Tokenizer
from gpt2port.tokenizer.vocabularies import bytes_to_token, format_placeholder
from gpt2port.utils.arguments import format_option, format_option_name
from gpt2port.utils.files import serialize_json

# Other patterns are refused: tiktoken and tokenizers have different regular expression dialects.
_GPT2_PATTERNS = (
    r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+""",
    r"""'s|'t|'re|'ve|'m|'ll|'d| ?[\p{L}]+| ?[\p{N}]+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+""",
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+""",
    r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s""",
)


def serialize_tokenizer(instance: Any) -> Tokenizer:
    """Return the files of `instance`. Its library is recognized by a method, so that none has to be imported."""
    origin = f"the given {type(instance).__name__}"
    if isinstance(source := getattr(instance, "source_tokenizer", None), Tokenizer):  # from load_tokenizer
        tokenizer = Tokenizer(source.files, origin)
    elif hasattr(instance, "get_vocab") and hasattr(instance, "save_pretrained"):
        tokenizer = _serialize_transformers(instance, origin)
    elif hasattr(instance, "to_str"):
        tokenizer = Tokenizer({names.TOKENIZER_JSON: instance.to_str().encode()}, origin)
    elif hasattr(instance, "_mergeable_ranks"):
        tokenizer = _serialize_tiktoken(instance, origin)
    elif hasattr(instance, "serialized_model_proto"):
        tokenizer = Tokenizer({names.SENTENCEPIECE[0]: instance.serialized_model_proto()}, origin)
    else:
        raise InvalidOptionError(
            f"{format_option_name('tokenizer')} has the unsupported type {type(instance).__name__}.",
            "Give a path, a list or dict of characters, or a tokenizer of tokenizers, transformers, tiktoken or "
            "SentencePiece.",
        )
    return tokenizer.require_usable()


def _serialize_transformers(instance: Any, origin: str) -> Tokenizer:
    instance = copy.deepcopy(instance)  # encoding resets the backend's padding and truncation
    with tempfile.TemporaryDirectory() as directory:
        instance.save_pretrained(directory)
        saved = Tokenizer.find(Path(directory))
    if saved is None:
        raise _build_error(origin, "save_pretrained wrote no vocabulary file of a supported format")

    # A class rebuilds its pipeline on loading, which discards any change that was made to backend_tokenizer.
    saved_config = parse_json_object(saved.files, names.TOKENIZER_CONFIG)
    plain_config = serialize_json(saved_config | {"tokenizer_class": GENERIC_CLASS})
    encode, differences = functools.partial(instance.encode, verbose=False), []
    for files in (saved.files, saved.files | {names.TOKENIZER_CONFIG: plain_config}):
        tokenizer = Tokenizer(files, origin)
        if not (difference := tokenizer.error_message or compare_ids(tokenizer, encode, tokenizer.encode)):
            return tokenizer
        differences.append(difference.splitlines()[0].removesuffix("."))
    raise _build_error(origin, f"its saved files do not reproduce it: {differences[0]}")


def _serialize_tiktoken(encoding: Any, origin: str) -> Tokenizer:
    if encoding._pat_str not in _GPT2_PATTERNS:
        raise _build_error(origin, f"its pat_str {encoding._pat_str!r:.60} is not GPT-2's")
    sorted_ranks = sorted(encoding._mergeable_ranks.items(), key=lambda item: item[1])
    # An unpickled result of load_tokenizer has placeholders for its vocabulary padding.
    ranks = {token: rank for token, rank in sorted_ranks if token != format_placeholder(rank).encode()}
    merges = []
    for token in ranks:
        parts = _split_before_last_merge(token, ranks)
        if len(parts) > 2:
            raise _build_error(origin, f"no sequence of merges produces its token {token!r}")
        if len(parts) == 2:
            merges.append(" ".join(map(bytes_to_token, parts)))
    special_ids = encoding._special_tokens
    vocabulary = {bytes_to_token(token): rank for token, rank in ranks.items()} | special_ids
    added_tokens = {str(token_id): {"content": text, "special": True} for text, token_id in special_ids.items()}
    config = {"tokenizer_class": "GPT2Tokenizer", "added_tokens_decoder": added_tokens}
    files = serialize_pair({"vocab": vocabulary, "merges": merges})
    return Tokenizer(files | {names.TOKENIZER_CONFIG: json.dumps(config).encode()}, origin)


def _split_before_last_merge(token: bytes, ranks: Mapping[bytes, int]) -> list[bytes]:
    """Run tiktoken's algorithm on the bytes of `token`, until two parts remain or no pair has a rank.

    tiktoken stores no merges. Wherever it builds `token` within a text, it does so from these same two parts.
    """
    parts = [bytes([byte]) for byte in token]
    while len(parts) > 2:
        pairs = enumerate(left + right for left, right in pairwise(parts))
        candidates = [(ranks[merged], index, merged) for index, merged in pairs if merged in ranks]
        if not candidates:
            break
        _, index, merged = min(candidates)
        parts[index : index + 2] = [merged]
    return parts


def _build_error(origin: str, cause: str) -> Gpt2PortError:
    return TokenizerError(
        f"Cannot serialize {origin} exactly: {cause}.",
        f"Export it as a tokenizer.json, and give that file with {format_option('tokenizer')}.",
    )
