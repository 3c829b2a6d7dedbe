"""Finds the tokenizer that was saved with a model, or loads the one that the `tokenizer` option names."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpt2port.errors import Gpt2PortError, InvalidOptionError, TokenizerError, UnsupportedFormatError
from gpt2port.formats import hf_directory, read_container
from gpt2port.formats.container import Container
from gpt2port.hub.addresses import parse_hub_source
from gpt2port.hub.release_cache import load_gpt2_tokenizer
from gpt2port.loading.saved_configs import is_in_model_directory, is_standalone_file, read_optional_json
from gpt2port.mapping import Table
from gpt2port.model import releases
from gpt2port.model.checkpoint import GPT2_VOCAB_SIZES, get_tokenizer_special_ids
from gpt2port.model.settings import Settings
from gpt2port.options import Characters
from gpt2port.tokenizer import GPT2_VOCAB_SIZE, SpecialIds, Tokenizer, keras_preset
from gpt2port.tokenizer.file_names import CHARACTERS, CHAT_TEMPLATE, list_named_templates, read_tokenizer_file
from gpt2port.tokenizer.objects import serialize_tokenizer
from gpt2port.tokenizer.pipeline import build_template_entry, read_chat_templates
from gpt2port.tokenizer.tokenizer import build_template_error
from gpt2port.utils.files import file_exists, validate_file_signature
from gpt2port.utils.notes import AssumptionNote, Note

_GPT2_EOS_ID = GPT2_VOCAB_SIZE - 1
_MAX_PADDING_ROWS = 1024  # the most that rounding up a vocabulary size adds


class TokenizerSearchResult(NamedTuple):
    tokenizer: Tokenizer | None = None
    is_unconfirmed: bool = False  # only its path and size link it to the model
    note: Note | None = None


def find_model_tokenizer(container: Container, table: Table, n_vocab: int) -> TokenizerSearchResult:
    """Search the weights file, its sidecar files, its directory, and then the directory of its training run."""
    if container.tokenizer or not container.files:
        return TokenizerSearchResult(container.tokenizer, container.is_tokenizer_inferred)
    directory = table.get_model_directory(container.path)
    if tokenizer := Tokenizer.find(directory, prefix=f"{container.path.name}."):
        return TokenizerSearchResult(tokenizer)
    if is_standalone_file(container, table):
        return TokenizerSearchResult()

    style = table.directory.tokenizer or "hf"
    metadata = container.conversion_metadata
    tokenizer = Tokenizer.find(directory, style, any_style=not metadata)
    if tokenizer is None and metadata and metadata.tokenizer_identity:
        # A tokenizer that cannot be run is written in its original format, which may belong to another style.
        untranslated = Tokenizer.find(directory, style)
        tokenizer = untranslated if untranslated and untranslated.identity == metadata.tokenizer_identity else None
    if tokenizer is None:
        return find_trainer_run_tokenizer(directory.absolute(), n_vocab)
    if is_in_model_directory(container, table):
        return TokenizerSearchResult(tokenizer)

    # Outside a model directory, an adjacent file may be unrelated, such as a word list called vocab.txt.
    summary = f"the adjacent {', '.join(path.name for path in tokenizer.paths)} as its tokenizer"
    tokenizer = apply_configured_tokenizer_class(directory, tokenizer)
    if tokenizer.is_declared or (not tokenizer.error_message and 0 <= n_vocab - tokenizer.size <= _MAX_PADDING_ROWS):
        note = Note("adjacent_tokenizer_used", f"used {summary}")
        return TokenizerSearchResult(tokenizer, not tokenizer.is_declared, note)
    return TokenizerSearchResult(note=Note("adjacent_tokenizer_ignored", f"did not use {summary}"))


def find_trainer_run_tokenizer(directory: Path, n_vocab: int) -> TokenizerSearchResult:
    """Search the parent of a Trainer's `checkpoint-N` directory, which may have the only copy of the tokenizer."""
    tokenizer = find_directory_tokenizer(directory.parent) if re.fullmatch(r"checkpoint-\d+", directory.name) else None
    if tokenizer is None or not has_matching_vocab_size(tokenizer, n_vocab):
        return TokenizerSearchResult()
    text = f"that its tokenizer is the one in {tokenizer.origin}, the directory of its run"
    return TokenizerSearchResult(tokenizer, is_unconfirmed=True, note=AssumptionNote("tokenizer_assumed", text))


def find_directory_tokenizer(directory: Path) -> Tokenizer | None:
    if keras_preset.has_tokenizer(directory):
        return keras_preset.read_tokenizer(directory)[0]
    tokenizer = Tokenizer.find(directory)
    return tokenizer and apply_configured_tokenizer_class(directory, tokenizer)


def apply_configured_tokenizer_class(directory: Path, tokenizer: Tokenizer) -> Tokenizer:
    """Apply the `tokenizer_class` in the directory's config.json, which affects token ids and may be only there."""
    config = read_optional_json(directory / hf_directory.CONFIG_FILE)
    return tokenizer.with_class(Settings(config).tokenizer_class)


def add_adjacent_chat_templates(tokenizer: Tokenizer, container: Container, table: Table) -> Tokenizer:
    """Return `tokenizer` with the chat templates in the model's directory, if it has none of its own.

    Templates next to a vocabulary belong to that tokenizer, and are not applied to another.
    """
    if is_standalone_file(container, table):
        return tokenizer
    directory = table.get_model_directory(container.path)
    names = [name for name in (CHAT_TEMPLATE, *list_named_templates(directory)) if file_exists(directory / name)]
    if not names or tokenizer.error_message or tokenizer.chat_templates:
        return tokenizer
    if (adjacent := Tokenizer.find(directory)) and any(directory / name in adjacent.paths for name in names):
        return tokenizer
    try:
        templates = read_chat_templates({name: read_tokenizer_file(directory / name) for name in names})
    except ValueError as error:
        raise build_template_error(directory, error) from None
    paths = (*tokenizer.paths, *(directory / name for name in names))
    return replace(tokenizer.with_config_entries(build_template_entry(templates)), paths=paths)


def load_tokenizer_option(source: object, progress: bool) -> Tokenizer:
    """Load the `tokenizer` option's `source`: a path, a Hub address, a size, a character vocabulary or an object."""
    if isinstance(source, list | tuple | Mapping):
        return _build_character_tokenizer(source)
    if not isinstance(source, str | os.PathLike):
        return serialize_tokenizer(source)
    path = Path(os.path.expanduser(source))  # noqa: PTH111
    if address := parse_hub_source(source):
        from gpt2port.hub.repos import fetch_model

        path = fetch_model(address, weights=False, progress=progress).path
    tokenizer = None
    if path.is_dir():
        tokenizer = find_directory_tokenizer(path)
    elif file_exists(path):
        tokenizer = Tokenizer.from_file(path) or _read_embedded_tokenizer(path)
        if tokenizer and tokenizer.origin == str(path.parent):  # the file stands for its directory's tokenizer
            tokenizer = apply_configured_tokenizer_class(path.parent, tokenizer)
    if not tokenizer and isinstance(source, str) and releases.find_release(source):
        return load_gpt2_tokenizer(progress)
    if tokenizer:
        return tokenizer
    advice = (
        "Give a size such as 124M, hf://OWNER/NAME, a tokenizer directory, or a file such as "
        "tokenizer.json, vocab.txt or meta.pkl."
    )
    if path.exists():
        raise TokenizerError(f"{source} contains no tokenizer.", advice)
    raise TokenizerError(
        f"The tokenizer path {source!s:.300} does not exist.",
        f"{advice} In Python, pass a string of vocabulary characters as list(...).",
    )


def _read_embedded_tokenizer(path: Path) -> Tokenizer | None:
    """Return the tokenizer inside the weights file at `path`, or None if it has none or is not a weights file."""
    validate_file_signature(path)  # an archive or a failed download has a more specific error
    try:
        return read_container(path).tokenizer
    except UnsupportedFormatError:
        return None


def _build_character_tokenizer(characters: Characters) -> Tokenizer:
    """Build a tokenizer from a list of characters, an `itos` dict or a `stoi` dict."""
    tokens_by_id: dict[Any, Any] = dict(
        characters.items() if isinstance(characters, Mapping) else enumerate(characters)
    )
    if all(isinstance(key, str) for key in tokens_by_id):
        tokens_by_id = {token_id: text for text, token_id in tokens_by_id.items()}
    tokens = [tokens_by_id.get(token_id) for token_id in range(len(characters))]
    if not tokens or not all(isinstance(text, str) for text in tokens):
        raise InvalidOptionError(
            f"tokenizer is {characters!r:.60}, which does not have a character for each id from 0.",
            "Give their list in the order of their ids, or a dict such as stoi or itos.",
        )
    tokenizer = Tokenizer({CHARACTERS: json.dumps(tokens).encode()}, "the given characters")
    if tokenizer.error_message:
        raise TokenizerError(*tokenizer.error_message.splitlines())
    return tokenizer


def has_matching_vocab_size(tokenizer: Tokenizer, n_vocab: int) -> bool:
    """Return whether `n_vocab` equals the tokenizer's size, or is that size rounded up with padding rows."""
    if tokenizer.error_message:
        return False
    padding_row_count = n_vocab - tokenizer.size
    return padding_row_count == 0 or (n_vocab % 8 == 0 and 0 < padding_row_count <= _MAX_PADDING_ROWS)


def update_settings_for_new_tokenizer(settings: Settings, old: Tokenizer | None, new: Tokenizer) -> Settings:
    """Return `settings` for a change of tokenizer. A special id that equals the `old` one's becomes the `new` one's."""
    settings = settings.drop_keys("tokenizer_class")
    if old is None or old.error_message or new.error_message:
        return settings
    configured_ids = settings.get_special_ids(old.size)
    old_ids, new_ids = get_tokenizer_special_ids(old), get_tokenizer_special_ids(new)
    stop = new_ids.stop if configured_ids.stop == old_ids.stop else ()
    bos = new_ids.bos if configured_ids.bos == old_ids.bos else None
    pad = new_ids.pad if configured_ids.pad == old_ids.pad else None
    return settings.replace_special_ids(SpecialIds(stop, bos, pad))


def find_evidence_against_gpt2_tokenizer(
    container: Container, table: Table, settings: Settings, n_vocab: int
) -> str | None:
    """Return evidence from the files, if any, that the model's tokenizer is not GPT-2's."""
    if n_vocab not in GPT2_VOCAB_SIZES:
        return None
    ids = settings.get_special_ids(n_vocab)
    boundary_ids = [token_id for token_id in (*ids.stop, ids.bos) if token_id is not None]
    if boundary_ids and max(boundary_ids) < _GPT2_EOS_ID:
        return f"its config starts or ends a text with the id {boundary_ids[0]}, not {_GPT2_EOS_ID}"
    if settings.tokenizer_class and not settings.tokenizer_class.startswith("GPT2"):
        return f"its config names the tokenizer class {settings.tokenizer_class}"
    if not is_standalone_file(container, table):
        directory = container.path.absolute().parent
        for candidate_directory in (directory / "tokenizer", directory.parent, directory.parent / "tokenizer"):
            try:
                tokenizer = Tokenizer.find(candidate_directory)
            except Gpt2PortError, PermissionError:
                return f"{candidate_directory} may contain another, and cannot be read"
            if tokenizer and tokenizer.identity != "gpt2" and has_matching_vocab_size(tokenizer, n_vocab):
                return f"{candidate_directory} contains another of that size"
    return None
