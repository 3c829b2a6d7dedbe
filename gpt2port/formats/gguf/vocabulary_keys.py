"""Converts between a tokenizer and llama.cpp's `tokenizer.ggml.*` metadata entries.

llama.cpp has five relevant tokenizer models: `gpt2` (byte-level BPE), `bert` (WordPiece), `t5` (SentencePiece's
unigram), `llama` (SentencePiece's BPE) and `rwkv` (greedy longest match, used here for character vocabularies).
A tokenizer that none of them can reproduce raises ValueError with the cause.
"""

import base64
import json
import re
import unicodedata
from collections import Counter
from typing import Any

from gpt2port.tokenizer import Tokenizer, file_names, vocabularies
from gpt2port.tokenizer.export import serialize_pair
from gpt2port.tokenizer.pipeline import GENERIC_CLASS, Pipeline, build_template_entry
from gpt2port.tokenizer.vocabularies import END_OF_TEXT, METASPACE, Document, build_added_token, format_placeholder
from gpt2port.utils.files import serialize_json

type Entries = dict[str, Any]  # the keys under `tokenizer.ggml.`, without that prefix

# llama.cpp matches these tokens in a prompt and stops at them, regardless of the metadata.
STOP_TOKENS = {
    *("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|eot|>", "[e~["),
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|ifm|im_end|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>", "<|tool_response>"),
    "<｜end▁of▁sentence｜>",  # noqa: RUF001
}
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = 1, 2, 3, 4, 5, 6  # the values of `token_type`
# A role -> its key without `_token_id`, as llama.cpp spells it.
_ROLE_NAMES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_DIGITS_PRE_TOKENIZER = {"type": "Digits", "individual_digits": True}
_ZERO_WIDTH_SPACE = "\N{ZERO WIDTH SPACE}"


def build_vocabulary_entries(tokenizer: Tokenizer, vocab_size: int, has_stop_id: bool) -> Entries:
    """Return all entries except the stop ids. llama.cpp requires a token for each of `vocab_size` embedding rows."""
    pipeline = tokenizer.pipeline
    prefix_ids, suffix_ids = pipeline.prefix_and_suffix_ids
    if len(prefix_ids) > 1:
        raise ValueError("it prepends more than one token to a text")

    # Each converter returns its own entries, and the tokens by id in llama.cpp's spelling.
    if pipeline.is_byte_level:
        entries, tokens_by_id = _convert_byte_level_bpe(pipeline)
    elif pipeline.is_character_table:
        entries, tokens_by_id = _convert_characters(pipeline, has_stop_id)
    elif pipeline.is_wordpiece:
        entries, tokens_by_id = _convert_wordpiece(pipeline)
    else:
        entries, tokens_by_id = _convert_sentencepiece(tokenizer)

    if "scores" in entries:
        entries["scores"] = [float(entries["scores"].get(token_id, 0)) for token_id in range(vocab_size)]
    entries |= _build_token_entries(pipeline, tokens_by_id, vocab_size, entries["model"])
    entries["add_bos_token"] = bool(prefix_ids)
    if prefix_ids:
        entries["bos_token_id"] = prefix_ids[0]
    if entries["model"] == "t5" or (suffix_ids and entries["model"] != "bert"):
        entries["add_eos_token"] = False  # as in `generate`; `t5` would append EOS to a prompt by default
    if "unk" in pipeline.roles:
        entries.setdefault("unknown_token_id", tokenizer.get_role_id("unk"))
    return entries


def _build_token_entries(pipeline: Pipeline, tokens_by_id: dict[int, str], vocab_size: int, model: str) -> Entries:
    """Return the token and the token type of each id below `vocab_size`."""
    tokens, token_types = [format_placeholder(token_id) for token_id in range(vocab_size)], [UNUSED] * vocab_size
    for token_id, text in tokens_by_id.items():
        tokens[token_id], token_types[token_id] = text, NORMAL
    marker = vocabularies.bytes_to_token(_ZERO_WIDTH_SPACE.encode()) if pipeline.is_byte_level else _ZERO_WIDTH_SPACE
    for text in STOP_TOKENS & pipeline.ids.keys() - pipeline.added.keys():
        if tokens[pipeline.ids[text]] == text:  # an ordinary token, so a suffix keeps llama.cpp from stopping at it
            tokens[pipeline.ids[text]] += marker
    for text, token in pipeline.added.items():
        tokens[token["id"]], token_types[token["id"]] = text, CONTROL if token["special"] else USER_DEFINED
    if model == "llama":
        token_types = [BYTE if re.fullmatch("<0x..>", tokens[i]) else token_types[i] for i in range(vocab_size)]
    if len(set(tokens)) < vocab_size:
        raise ValueError(f"two of its tokens would both be {Counter(tokens).most_common(1)[0][0]!r} in llama.cpp")
    return {"tokens": tokens, "token_type": token_types}


def _convert_byte_level_bpe(pipeline: Pipeline) -> tuple[Entries, dict[int, str]]:
    *leading_steps, last_step = pipeline.pre_tokenizers
    if last_step.get("add_prefix_space"):
        raise ValueError("it prepends a space (add_prefix_space), which llama.cpp cannot do")
    _reject_steps(pipeline.normalizers)
    if not pipeline.is_plain_bpe or leading_steps not in ([], [_DIGITS_PRE_TOKENIZER]):
        raise ValueError("it does not split text as GPT-2 does")
    merges = vocabularies.get_merges(pipeline.model)
    merges = list(dict.fromkeys(merges[::-1]))[::-1]  # of duplicates, `tokenizers` uses the last, llama.cpp the first
    return {"model": "gpt2", "pre": "starcoder" if leading_steps else "gpt-2", "merges": merges}, pipeline.tokens


def _convert_characters(pipeline: Pipeline, has_stop: bool) -> tuple[Entries, dict[int, str]]:
    """Use `llama` or `rwkv`. Only `llama` can add a BOS token, and only `rwkv` needs no stop id."""
    if pipeline.prefix_and_suffix_ids[0] or (has_stop and METASPACE not in pipeline.ids):
        tokens_by_id = {token_id: text.replace(" ", METASPACE) for token_id, text in pipeline.tokens.items()}
        return {"model": "llama", "scores": {}, "add_space_prefix": False}, tokens_by_id
    escapes = {"\\": "\\\\", "\0": "\\x00"}
    return {"model": "rwkv"}, {token_id: escapes.get(text, text) for token_id, text in pipeline.tokens.items()}


def _convert_wordpiece(pipeline: Pipeline) -> tuple[Entries, dict[int, str]]:
    model, (prefix_ids, suffix_ids) = pipeline.model, pipeline.prefix_and_suffix_ids
    steps = pipeline.normalizers + pipeline.pre_tokenizers
    _reject_steps([step for step in steps if not step["type"].startswith("Bert")])
    if len(steps) != 2 or not steps[0].get("handle_chinese_chars"):
        raise ValueError("it does not split text as BERT does")
    if len(prefix_ids) != 1 or len(suffix_ids) != 1:
        raise ValueError("it does not put [CLS] and [SEP] around a text, as llama.cpp's WordPiece always does")
    if (unk_token := model["unk_token"]) not in pipeline.ids:
        raise ValueError(f"its unk_token, {unk_token!r:.60}, is not in its vocabulary")
    if len(find_unreachable_tokens(pipeline)) > len(pipeline.ids) // 20:
        raise ValueError("many of its tokens have Korean letters or combining marks, which llama.cpp misreads")

    from tokenizers.normalizers import BertNormalizer

    prefix, uncased = model["continuing_subword_prefix"], BertNormalizer(handle_chinese_chars=False)
    tokens_by_id = {}
    for text, token_id in model["vocab"].items():
        piece = text.removeprefix(prefix) or text
        is_reachable = piece.isalnum() and pipeline.backend.normalizer.normalize_str(piece).strip() == piece
        if is_reachable and text not in pipeline.added and uncased.normalize_str(piece) != piece:
            raise ValueError(f"it has the token {text!r}, and llama.cpp's WordPiece drops capitals and accents")
        if text:
            tokens_by_id[token_id] = METASPACE + text if piece == text else piece
    entries = {"model": "bert", "seperator_token_id": suffix_ids[0], "unknown_token_id": pipeline.ids[unk_token]}
    # llama.cpp's default is 103, and it fails to load a smaller vocabulary. The id is otherwise unused.
    entries["mask_token_id"] = pipeline.ids[pipeline.roles.get("mask", unk_token)]
    return entries, tokens_by_id


def find_unreachable_tokens(pipeline: Pipeline) -> list[str]:
    """Return the tokens that llama.cpp never emits, since it keeps only the first code point of an NFD character."""
    characters = set("".join(pipeline.ids))
    marks = {char for char in characters if unicodedata.category(char).startswith("M") or "\u1100" <= char <= "\u11ff"}
    return [text for text in pipeline.ids if not marks.isdisjoint(text)]


def _convert_sentencepiece(tokenizer: Tokenizer) -> tuple[Entries, dict[int, str]]:
    pipeline, model = tokenizer.pipeline, tokenizer.pipeline.model
    if METASPACE not in pipeline.ids or ("merges" not in model and "unk_id" not in model):
        raise ValueError("it matches none of llama.cpp's tokenizer models")
    steps = pipeline.normalizers + pipeline.pre_tokenizers
    _reject_steps([step for step in steps if not _is_whitespace_step(step) and step["type"] != "Precompiled"])
    charsmaps = [step for step in steps if step["type"] == "Precompiled"]

    letter = next((text for text in pipeline.ids if len(text) == 1 and text.isalpha()), "a")
    encode = tokenizer.encode_without_post_processor
    prefix_space = pipeline.tokens[encode(letter)[0]].startswith(METASPACE)
    collapses_spaces = encode(f"{letter}  {letter}") == encode(f"{letter} {letter}")
    if "merges" in model:
        _reject_steps(charsmaps)
        if collapses_spaces:
            raise ValueError("it collapses whitespace (remove_extra_whitespaces), which llama.cpp's BPE cannot do")
        merged = [merge.replace(" ", "") for merge in vocabularies.get_merges(model)]
        scores = {pipeline.ids[text]: -rank for rank, text in enumerate(dict.fromkeys(merged))}
        return {"model": "llama", "scores": scores, "add_space_prefix": prefix_space}, pipeline.tokens
    if model.get("byte_fallback") or model["unk_id"] is None:
        raise ValueError("it is a unigram model that has no unknown token or falls back on bytes, unlike llama.cpp's")
    scores = {token_id: score for token_id, (_, score) in enumerate(model["vocab"])}
    entries: Entries = {"model": "t5", "scores": scores}
    entries |= {"add_space_prefix": prefix_space, "remove_extra_whitespaces": collapses_spaces}
    for step in charsmaps:
        entries["precompiled_charsmap"] = base64.b64decode(step["precompiled_charsmap"])
    return entries | {"unknown_token_id": model["unk_id"]}, pipeline.tokens


def _is_whitespace_step(step: dict[str, Any]) -> bool:
    if step["type"] == "Replace":
        (pattern,) = step["pattern"].values()
        return re.fullmatch(rf"([ {METASPACE}+|]|\{{2,\}}|\\[Az])+", pattern) is not None
    return step["type"] in ("Prepend", "Strip", "Metaspace", "WhitespaceSplit")


def _reject_steps(steps: list[dict[str, Any]]) -> None:
    if steps:
        raise ValueError(f"it has the preprocessing step {steps[0]['type']}, which llama.cpp lacks for this model")


def build_tokenizer(entries: Entries, chat_templates: dict[str, str], origin: str) -> Tokenizer:
    """Return the tokenizer that llama.cpp builds from `entries`, without the UNUSED tokens."""
    model, tokens = entries.get("model"), entries["tokens"]
    token_types = entries.get("token_type") or [NORMAL] * len(tokens)
    used_tokens: dict[int, str] = {}
    added_ids: dict[int, bool] = {}  # the id of each added token -> whether it is special
    for token_id, (text, token_type) in enumerate(zip(tokens, token_types, strict=True)):
        if text == END_OF_TEXT or token_type != UNUSED:
            used_tokens[token_id] = text
        if text == END_OF_TEXT or token_type in (UNKNOWN, CONTROL, USER_DEFINED):
            added_ids[token_id] = text == END_OF_TEXT or token_type != USER_DEFINED
    role_ids = {role: entries.get(f"{name}_token_id") for role, name in _ROLE_NAMES.items()}
    roles = {role: used_tokens[token_id] for role, token_id in role_ids.items() if token_id in used_tokens}
    if model == "bert" and "bos" in roles:
        roles["cls"] = roles.pop("bos")
    if model == "gpt2" and END_OF_TEXT in tokens:
        roles = dict.fromkeys(["bos", "eos", "unk"], END_OF_TEXT) | roles
    boundary_roles = _get_boundary_roles(entries)

    # transformers matches each token that has a role in a text, so only added tokens can have one.
    added_tokens = {used_tokens[token_id] for token_id in added_ids}
    config: dict[str, Any] = {
        "added_tokens_decoder": {str(i): {"content": used_tokens[i], "special": added_ids[i]} for i in added_ids},
        **dict.fromkeys(["bos_token", "eos_token", "unk_token", "pad_token"]),
        **{f"{role}_token": text for role, text in roles.items() if text in added_tokens},
        **build_template_entry(chat_templates),
    }
    if model == "gpt2" and entries.get("pre", "default") in ("gpt-2", "default"):
        vocabulary = {text: token_id for token_id, text in used_tokens.items()}
        files = serialize_pair({"vocab": vocabulary, "merges": entries.get("merges", [])})
        config["tokenizer_class"] = "GPT2Tokenizer"
        config |= {f"add_{role}_token": True for role in boundary_roles if role}
    elif document := _build_tokenizer_json(entries, used_tokens, set(added_ids), roles):
        boundary_tokens = [{roles[role]: tokens.index(roles[role])} if role in roles else {} for role in boundary_roles]
        document["post_processor"] = vocabularies.build_post_processor(*boundary_tokens)
        document["added_tokens"] = [
            {"id": i, **build_added_token(used_tokens[i], added_ids[i], normalized=False)} for i in added_ids
        ]
        files = {file_names.TOKENIZER_JSON: json.dumps(document).encode()}
        del config["added_tokens_decoder"]
        config["tokenizer_class"] = GENERIC_CLASS
    else:  # An unknown model becomes an unusable tokenizer, so that GPT-2's is never substituted for it.
        return Tokenizer({file_names.TOKENIZER_JSON: serialize_json({"model": {"gguf": entries}})}, origin)
    return Tokenizer(files | {file_names.TOKENIZER_CONFIG: serialize_json(config)}, origin)


def _get_boundary_roles(entries: Entries) -> tuple[str | None, str | None]:
    """Return the roles of the tokens that llama.cpp prepends and appends to each prompt."""
    model = entries.get("model")
    if model == "bert":
        return "cls", "sep"  # no key disables these
    if model == "rwkv":
        return None, None
    adds_bos = entries.get("add_bos_token", model == "llama") is True
    adds_eos = entries.get("add_eos_token", model == "t5") is True
    return "bos" if adds_bos else None, "eos" if adds_eos else None


def _build_tokenizer_json(
    entries: Entries, used_tokens: dict[int, str], added_ids: set[int], roles: dict[str, str]
) -> Document | None:
    model, ids = entries.get("model"), {text: token_id for token_id, text in used_tokens.items()}
    if model == "gpt2" and entries["pre"] == "starcoder":
        pre_tokenizer = {"type": "Sequence", "pretokenizers": [_DIGITS_PRE_TOKENIZER, vocabularies.BYTE_LEVEL]}
        return vocabularies.build_byte_level_bpe(ids, entries["merges"]) | {"pre_tokenizer": pre_tokenizer}
    if model == "bert":
        pieces = {text if i in added_ids else _to_wordpiece_token(text): i for i, text in used_tokens.items()}
        lowercase, accents = entries.get("normalizer.lowercase", True), entries.get("normalizer.strip_accents")
        return vocabularies.build_wordpiece(
            pieces, roles.get("unk", "[UNK]"), lowercase=lowercase, strip_accents=accents
        )
    prefix_space = entries.get("add_space_prefix", model == "llama")
    if model in ("rwkv", "llama") and not prefix_space:
        unescapes = {METASPACE: " "} if model == "llama" else {"\\\\": "\\", "\\x00": "\0"}
        table = {unescapes.get(text, text): token_id for text, token_id in ids.items()}
        if all(len(text) == 1 or token_id in added_ids for text, token_id in table.items()):
            return vocabularies.build_character_level(table)
    scores = entries.get("scores") or [0.0] * len(entries["tokens"])
    if model == "llama":
        scored = {text: scores[token_id] for text, token_id in ids.items() if token_id not in added_ids}
        bpe = vocabularies.build_scored_bpe_model(ids, scored, roles.get("unk"))
        return vocabularies.build_sentencepiece(bpe, charsmap=b"", prefix_space=prefix_space, squeeze_spaces=False)
    if model == "t5":
        scored_tokens = list(zip(entries["tokens"], scores, strict=True))[: 1 + max(used_tokens)]
        unigram = vocabularies.build_unigram_model(scored_tokens, entries.get("unknown_token_id", 2))
        collapses_spaces = entries.get("remove_extra_whitespaces", False)
        charsmap = bytes(byte & 0xFF for byte in entries.get("precompiled_charsmap", b""))
        return vocabularies.build_sentencepiece(unigram, charsmap, prefix_space or collapses_spaces, collapses_spaces)
    return None


def _to_wordpiece_token(text: str) -> str:
    """llama.cpp marks the pieces that start a word, and BERT those that do not."""
    return text[1:] if text.startswith(METASPACE) and len(text) > 1 else f"##{text}"
