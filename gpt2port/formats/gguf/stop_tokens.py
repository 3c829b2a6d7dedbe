"""The ids at which llama.cpp stops generating: those under six metadata keys, and those of `STOP_TOKENS`."""

from gpt2port.errors import IncompatibleTargetError
from gpt2port.formats.gguf.vocabulary_keys import STOP_TOKENS, Entries
from gpt2port.tokenizer import SpecialIds, Tokenizer
from gpt2port.tokenizer.vocabularies import END_OF_TEXT, bytes_to_token

# Each key -> the tokens that llama.cpp falls back to if the key is absent.
_STOP_KEYS = {
    "eos_token_id": (),
    "eot_token_id": (),
    "eom_token_id": (),
    "fim_pad_token_id": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep_token_id": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep_token_id": ("<|file_sep|>", "<|plamo:file_separator|>"),
}
_DEFAULT_EOS_IDS = {"gpt2": 11, "llama": 2, "t5": 1}  # by tokenizer model; a file can override but not disable them


def build_stop_entries(entries: Entries, stop_ids: tuple[int, ...]) -> Entries:
    """Return the entries that make llama.cpp stop at `stop_ids`, and at as few other ids as possible."""
    tokens = entries["tokens"]
    valid_ids = [token_id for token_id in dict.fromkeys(stop_ids) if 0 <= token_id < len(tokens)]
    if not valid_ids and entries["model"] in _DEFAULT_EOS_IDS:
        if not (valid_ids := _find_safe_stop_ids(entries)[:1]):  # one of them must override llama.cpp's default
            raise IncompatibleTargetError(
                f"The model has no stop id, so llama.cpp would stop at id {_DEFAULT_EOS_IDS[entries['model']]}.",
                "Set eos_token_id in its config, or convert to another format.",
            )
    # The first is the EOS token. Of the others, those in STOP_TOKENS need no key.
    keyed_ids = valid_ids[:1] + [token_id for token_id in valid_ids[1:] if tokens[token_id] not in STOP_TOKENS]
    if len(keyed_ids) > len(_STOP_KEYS):
        raise IncompatibleTargetError(
            f"The model has {len(valid_ids)} stop ids, and a GGUF can store {len(_STOP_KEYS)}.",
            "Shorten eos_token_id in its config, or convert to another format.",
        )
    stop_entries = dict(zip(_STOP_KEYS, keyed_ids, strict=False))
    for key, fallback_tokens in _STOP_KEYS.items():  # setting a key disables its fallback
        if valid_ids and any(token in tokens for token in fallback_tokens):
            stop_entries.setdefault(key, valid_ids[0])
    return stop_entries


def get_configured_stop_ids(entries: Entries) -> tuple[int, ...]:
    token_ids = [entries.get(key) for key in ("eos_token_id", "eot_token_id", "eom_token_id")]
    return tuple(dict.fromkeys(token_id for token_id in token_ids if type(token_id) is int))


def get_effective_stop_ids(entries: Entries) -> set[int]:
    """Return every id at which llama.cpp stops, including its defaults and fallbacks."""
    tokens = entries["tokens"]
    with_default: Entries = {"eos_token_id": _DEFAULT_EOS_IDS.get(entries["model"])} | entries
    stop_tokens = STOP_TOKENS.union(*(fallbacks for key, fallbacks in _STOP_KEYS.items() if key not in entries))
    keyed_ids = {with_default[key] for key in _STOP_KEYS if with_default.get(key) in range(len(tokens))}
    return keyed_ids | {token_id for token_id, token in enumerate(tokens) if token in stop_tokens}


def find_unexpected_stop_ids(entries: Entries, tokenizer: Tokenizer, special_ids: SpecialIds) -> list[int]:
    """Return the ids at which only llama.cpp stops, except for tokens that cannot occur within a text."""
    allowed_ids = {tokenizer.get_role_id("eos"), tokenizer.get_role_id("pad"), *special_ids.stop}
    return sorted(get_effective_stop_ids(entries) - allowed_ids - set(_find_safe_stop_ids(entries)))


def get_invalid_byte_token(entries: Entries) -> str:
    """Return the token for the byte FF, which never occurs in UTF-8."""
    return bytes_to_token(b"\xff") if entries["model"] == "gpt2" else "<0xFF>"


def _find_safe_stop_ids(entries: Entries) -> list[int]:
    """Return the ids at which stopping truncates no text, the most suitable one first."""
    tokens = entries["tokens"]
    return [tokens.index(token) for token in (END_OF_TEXT, get_invalid_byte_token(entries)) if token in tokens]
