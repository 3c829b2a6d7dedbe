"""The tokenizer and the special ids in a GGUF.

llama.cpp's keys cannot represent every tokenizer setting, so the files of any tokenizer but GPT-2's are embedded too.
For GPT-2's, only the settings are stored, such as padding_side.
"""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from gpt2port.errors import CorruptFileError, IncompatibleTargetError, TokenizerError
from gpt2port.formats.conversion_metadata import TOKENIZER_KEY
from gpt2port.formats.gguf import header, stop_tokens, vocabulary_keys
from gpt2port.formats.gguf.vocabulary_keys import Entries, build_tokenizer
from gpt2port.tensors import File
from gpt2port.tokenizer import GPT2_VOCAB_SIZE, SpecialIds, Tokenizer
from gpt2port.tokenizer.comparison import compare_chat_templates, compare_ids
from gpt2port.tokenizer.vocabularies import ALL_BYTES
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note

_PREFIX = "tokenizer.ggml."
_TEMPLATE_KEY = "tokenizer.chat_template"  # the default one; any other is under this key, a dot and its name
_TEMPLATE_NAMES_KEY = "tokenizer.chat_templates"
_SPECIAL_IDS_KEY = "gpt2port.special_ids"
_SETTINGS_KEY = "gpt2port.tokenizer_settings"
_GPT2_IDS = SpecialIds(stop=(GPT2_VOCAB_SIZE - 1,), bos=GPT2_VOCAB_SIZE - 1)


def check_tokenizer(tokenizer: Tokenizer | None, vocab_size: int, special_ids: SpecialIds) -> list[Note]:
    """Raise unless llama.cpp would use the source's token ids and stop ids. Return notes on its behavior."""
    tokenizer = _require_tokenizer(tokenizer, vocab_size)
    if _is_plain_gpt2(tokenizer, special_ids):
        return []
    entries = _build_entries(tokenizer, vocab_size, special_ids)
    if mismatch := _find_id_mismatch(entries, tokenizer):
        raise _build_tokenizer_error(tokenizer, f"in llama.cpp, {mismatch}")
    if unexpected_ids := stop_tokens.find_unexpected_stop_ids(entries, tokenizer, special_ids):
        raise IncompatibleTargetError(
            f"llama.cpp always stops at {entries['tokens'][unexpected_ids[0]]!r}, and this model does not.",
            f"If it may stop there, add {unexpected_ids[0]} to eos_token_id in its config, or use another format.",
        )
    return _build_notes(entries, tokenizer, special_ids)


def build_metadata(tokenizer: Tokenizer | None, vocab_size: int, special_ids: SpecialIds) -> dict[str, Any]:
    tokenizer = _require_tokenizer(tokenizer, vocab_size)
    entries = _build_entries(tokenizer, vocab_size, special_ids)
    metadata = {_PREFIX + key: value for key, value in entries.items()}
    templates = _bind_template_variables(tokenizer, entries)
    for name, template in templates.items():
        metadata[_TEMPLATE_KEY if name == "default" else f"{_TEMPLATE_KEY}.{name}"] = template
    if template_names := [name for name in tokenizer.chat_templates if name != "default"]:
        metadata[_TEMPLATE_NAMES_KEY] = template_names
    if not _is_plain_gpt2(tokenizer, special_ids):
        metadata[TOKENIZER_KEY] = tokenizer.pack()
        ids = {"stop": special_ids.stop, "bos": special_ids.bos, "pad": special_ids.pad}
        metadata[_SPECIAL_IDS_KEY] = json.dumps(ids | {"crc": _compute_crc(entries, templates)})
    elif tokenizer.nondefault_settings:
        metadata[_SETTINGS_KEY] = json.dumps(tokenizer.nondefault_settings)
    return metadata


def pop_tokenizer(metadata: dict[str, Any], path: Path) -> tuple[Tokenizer | None, SpecialIds]:
    """Remove the tokenizer's keys from `metadata`, and return the tokenizer and the special ids."""
    entries, templates = _pop_prefixed(metadata, _PREFIX), _pop_templates(metadata)
    packed, saved_ids = metadata.pop(TOKENIZER_KEY, None), metadata.pop(_SPECIAL_IDS_KEY, None)
    settings = metadata.pop(_SETTINGS_KEY, "{}")
    if "tokens" not in entries:
        return None, SpecialIds()
    try:
        ids = json.loads(saved_ids) if packed and saved_ids else None
        if ids and ids["crc"] == _compute_crc(entries, templates):  # else another program edited llama.cpp's keys
            return Tokenizer.unpack(packed, path), SpecialIds(tuple(ids["stop"]), ids["bos"], ids["pad"])
        stop_ids = stop_tokens.get_configured_stop_ids(entries)
        special_ids = SpecialIds(stop_ids, entries.get("bos_token_id"), entries.get("padding_token_id"))
        return build_tokenizer(entries, templates, str(path)).with_config_entries(json.loads(settings)), special_ids
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise CorruptFileError.from_cause(path, f"its tokenizer entries are inconsistent ({error})") from None


def find_tokenizer_mismatch(path: Path, tokenizer: Tokenizer, special_ids: SpecialIds) -> str | None:
    """Describe how llama.cpp's token ids, stop ids or chat template for `path` differ, or return None."""
    metadata, _, _ = header.parse_header(File(path))
    entries = _pop_prefixed(metadata, _PREFIX)
    if "tokens" not in entries:
        return "it has no tokenizer"
    templates = _pop_templates(metadata)
    if templates != tokenizer.chat_templates:  # another converter, or an older gpt2port, copies them unchanged
        if mismatch := compare_chat_templates(templates, _bind_template_variables(tokenizer, entries)):
            return mismatch
    valid_ids = [token_id for token_id in special_ids.stop if token_id in range(len(entries["tokens"]))]
    if missing_ids := sorted(set(valid_ids) - stop_tokens.get_effective_stop_ids(entries)):
        return f"llama.cpp does not stop at id {missing_ids[0]}"
    if unexpected_ids := stop_tokens.find_unexpected_stop_ids(entries, tokenizer, special_ids):
        return f"llama.cpp stops at id {unexpected_ids[0]}, and the source does not"
    return _find_id_mismatch(entries, tokenizer)


def _is_plain_gpt2(tokenizer: Tokenizer, special_ids: SpecialIds) -> bool:
    return tokenizer.identity == "gpt2" and special_ids == _GPT2_IDS


def _require_tokenizer(tokenizer: Tokenizer | None, vocab_size: int) -> Tokenizer:
    if tokenizer is None:
        raise TokenizerError(
            "The model has no tokenizer, and llama.cpp cannot run a GGUF without one.",
            f"Specify the model's tokenizer with {format_option('tokenizer')}, or convert to another format.",
        )
    if tokenizer.require_usable("llama.cpp cannot run a GGUF without a tokenizer.").size > vocab_size:
        raise _build_tokenizer_error(tokenizer, f"it has {tokenizer.size:,} ids, and the model only {vocab_size:,}")
    return tokenizer


def _build_tokenizer_error(tokenizer: Tokenizer, cause: object) -> TokenizerError:
    return TokenizerError(
        f"The tokenizer in {tokenizer.origin} cannot be stored in a GGUF: {cause}.",
        f"Convert to another format, such as {format_option('to', 'hf')}, "
        f"or specify another tokenizer with {format_option('tokenizer')}.",
    )


def _build_entries(tokenizer: Tokenizer, vocab_size: int, special_ids: SpecialIds) -> Entries:
    has_stop_id = any(token_id in range(vocab_size) for token_id in special_ids.stop)
    try:
        entries = vocabulary_keys.build_vocabulary_entries(tokenizer, vocab_size, has_stop_id)
    except ValueError as error:
        raise _build_tokenizer_error(tokenizer, error) from None
    for key, token_id in [("bos_token_id", special_ids.bos), ("padding_token_id", special_ids.pad)]:
        if token_id is not None and 0 <= token_id < vocab_size:
            entries.setdefault(key, token_id)  # a token that is prepended to each text takes precedence
    entries |= stop_tokens.build_stop_entries(entries, special_ids.stop)
    if entries["model"] == "gpt2":  # llama.cpp's default is 11: an ordinary token, or beyond a small vocabulary
        entries.setdefault("bos_token_id", entries["eos_token_id"])
    return entries


def _bind_template_variables(tokenizer: Tokenizer, entries: Entries) -> dict[str, str]:
    """Return the chat templates, each preceded by assignments of the variables that differ in llama.cpp.

    transformers passes every named special token, and None for absent tools and documents. llama.cpp passes only the
    tokens under two of its keys. It also has defaults for three variables that transformers leaves undefined; each
    becomes undefined if it has that default, so that any other value in chat_template_kwargs still applies.
    """
    if not tokenizer.chat_templates:
        return {}
    tokens = entries["tokens"]
    provided = {name: tokens[entries[f"{name}_id"]] for name in ("bos_token", "eos_token") if f"{name}_id" in entries}
    expected = dict.fromkeys(provided, "") | tokenizer.pipeline.named_tokens
    assignments = {  # Jinja removes the newline after each block
        name: f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for name, text in expected.items()
        if text != provided.get(name) and name.isidentifier()
    }
    assignments |= {name: f"{{% set {name} = {name} if {name} else none %}}\n" for name in ("tools", "documents")}

    def prepend_assignments(source: str) -> str:
        defaults = {
            "date_string": "strftime_now('%d %b %Y')",
            "datetime": "strftime_now('%b %d %Y')",
            # Otherwise its default depends on llama.cpp's analysis of the template, so any value becomes undefined.
            "enable_thinking": "true" if "reasoning_content" in source else "enable_thinking",
        }
        masks = {name: f"{{% set {name} = {name} if {name} != {value} %}}\n" for name, value in defaults.items()}
        lines = [line for name, line in (assignments | masks).items() if re.search(rf"\b{name}\b", source)]
        return "".join(lines) + source

    return {name: prepend_assignments(source) for name, source in tokenizer.chat_templates.items()}


def _pop_prefixed(metadata: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Remove the keys with `prefix` from `metadata`, and return their entries without the prefix."""
    return {key.removeprefix(prefix): metadata.pop(key) for key in list(metadata) if key.startswith(prefix)}


def _pop_templates(metadata: dict[str, Any]) -> dict[str, str]:
    metadata.pop(_TEMPLATE_NAMES_KEY, None)
    default = {"default": metadata.pop(_TEMPLATE_KEY)} if metadata.get(_TEMPLATE_KEY) else {}
    return default | _pop_prefixed(metadata, f"{_TEMPLATE_KEY}.")


def _compute_crc(entries: Entries, templates: dict[str, str]) -> int:
    """Return a checksum of llama.cpp's keys, except for the two that do not round-trip exactly."""
    stable_entries = {key: value for key, value in entries.items() if key not in ("scores", "precompiled_charsmap")}
    return zlib.crc32(json.dumps([stable_entries, templates], sort_keys=True).encode())


def _find_id_mismatch(entries: Entries, tokenizer: Tokenizer) -> str | None:
    llama_cpp_tokenizer = build_tokenizer(entries, {}, "the GGUF")
    if llama_cpp_tokenizer.identity == tokenizer.identity:
        return None
    # As in `generate`, no token may be appended to a prompt. Only `bert` always appends one, which a note reports.
    expected = tokenizer.encode if entries["model"] == "bert" else tokenizer.encode_prompt
    return compare_ids(tokenizer, expected, llama_cpp_tokenizer.encode)


def _build_notes(entries: Entries, tokenizer: Tokenizer, special_ids: SpecialIds) -> list[Note]:
    model, tokens = entries["model"], entries["tokens"]
    notes = []
    for token_id in sorted(stop_tokens.get_effective_stop_ids(entries) - set(special_ids.stop)):
        is_byte = tokens[token_id] == stop_tokens.get_invalid_byte_token(entries)
        name = "the byte FF, which no text contains" if is_byte else repr(tokens[token_id])
        notes.append(Note("extra_stop_id", f"llama.cpp also stops at id {token_id}, {name}; that cannot be disabled"))
    if entries["add_bos_token"] and tokenizer.chat_templates:
        text = f"llama.cpp starts each chat with one {tokens[entries['bos_token_id']]}, even if the template does not"
        notes.append(Note("chat_bos_added", text))
    if model == "bert":
        text = (
            f"llama.cpp adds {tokens[entries['seperator_token_id']]} to each prompt, and `generate` does not; "
            f'for the same text, give llama-server the prompt [{entries["bos_token_id"]}, "your text"]'
        )
        notes.append(Note("prompt_sep_added", text))
        if tokenizer.encode("A") != tokenizer.encode("a"):
            notes.append(Note("capitals_lowercased", "llama.cpp lowercases capitals, which this vocabulary lacks"))
        if vocabulary_keys.find_unreachable_tokens(tokenizer.pipeline):
            notes.append(Note("unreachable_tokens", "llama.cpp gives other ids for Korean and for combining marks"))
    if model in ("rwkv", "llama") and "<0x00>" not in tokens:
        text = "llama.cpp aborts, or hangs and exhausts memory, if a prompt has a character without a token"
        notes.append(Note("no_byte_fallback", text))
    if model == "gpt2" and tokenizer.pipeline.model.get("unk_token") and set(ALL_BYTES) - set(tokens):
        notes.append(Note("unknown_bytes_dropped", "llama.cpp drops a byte without a token, and emits no unk_token"))
    return notes
