"""Converts each vocabulary format into a document: the contents of a tokenizer.json, which `tokenizers` can run.

An unusable vocabulary raises ValueError with the cause.
"""

import base64
import io
import pickle
import pickletools
import re
from typing import Any

from gpt2port.utils.files import decode_text

type Document = dict[str, Any]

METASPACE = "▁"  # SentencePiece's symbol for a space
END_OF_TEXT = "<|endoftext|>"
SPECIAL_TOKEN_PATTERN = r"<.+>|\[.+\]"  # in a character table
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}

# A byte-level vocabulary maps each byte to a printable character. Unprintable bytes get U+0100, U+0101 and so on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_TO_CHARACTER = {byte: 0x100 + i for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_CHARACTER_TO_BYTE = {character: byte for byte, character in _BYTE_TO_CHARACTER.items()}
ALL_BYTES = "".join(chr(_BYTE_TO_CHARACTER.get(byte, byte)) for byte in range(256))


def bytes_to_token(data: bytes) -> str:
    """Encode `data` as a byte-level token: b" the" becomes "Ġthe"."""
    return data.decode("latin-1").translate(_BYTE_TO_CHARACTER)


def token_to_bytes(token: str) -> bytes:
    return token.translate(_CHARACTER_TO_BYTE).encode("latin-1", errors="backslashreplace")


def format_placeholder(token_id: int) -> str:
    """Return the text of an id that has no token, such as `<|50300|>`."""
    return f"<|{token_id}|>"


def build_added_token(text: str, special: bool = True, **options: Any) -> dict[str, Any]:
    """Return an entry of `added_tokens`, without its id. Such a token is matched before pre-tokenization."""
    defaults = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": not special}
    flags = {flag: options.get(flag, default) for flag, default in defaults.items()}
    return {"content": text, **flags, "special": special}


def get_vocab(model: dict[str, Any]) -> dict[str, int]:
    vocab = model["vocab"]
    return vocab if isinstance(vocab, dict) else {piece: token_id for token_id, (piece, _) in enumerate(vocab)}


def get_merges(model: dict[str, Any]) -> list[str]:
    """Return each merge as "left right", in priority order."""
    return [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]


def list_steps(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the flattened steps of a normalizer, pre-tokenizer, post-processor or decoder."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    inner = next(value for value in component.values() if isinstance(value, list))
    return [step for item in inner for step in list_steps(item)]


def build_post_processor(prefix_tokens: dict[str, int], suffix_tokens: dict[str, int]) -> dict[str, Any]:
    """Return the post-processor that adds `prefix_tokens` and `suffix_tokens` to a text."""

    def build_template(sequence: str) -> list[dict[str, Any]]:
        before = [{"SpecialToken": {"id": text, "type_id": 0}} for text in prefix_tokens]
        after = [{"SpecialToken": {"id": text, "type_id": 0}} for text in suffix_tokens]
        return [*before, {"Sequence": {"id": sequence, "type_id": 0}}, *after]

    ids = prefix_tokens | suffix_tokens
    tokens = {text: {"id": text, "ids": [token_id], "tokens": [text]} for text, token_id in ids.items()}
    pair = build_template("A") + build_template("B")
    return {"type": "TemplateProcessing", "single": build_template("A"), "pair": pair, "special_tokens": tokens}


def build_document(model: dict[str, Any], **components: Any) -> Document:
    empty = dict.fromkeys(["normalizer", "pre_tokenizer", "post_processor", "decoder"])
    return {"version": "1.0", "added_tokens": [], **empty, **components, "model": model}


# ---- Byte-level BPE


def build_byte_level_bpe(ids: dict[str, int], merges: list[str], **pre_tokenizer_options: bool) -> Document:
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return build_document(model, pre_tokenizer=BYTE_LEVEL | pre_tokenizer_options, decoder=BYTE_LEVEL)


def parse_merges(data: bytes) -> list[str]:
    """Return the lines of a merges.txt. The reader in `tokenizers` takes only a path, and is ten times slower."""
    lines = decode_text(data, "strict").split("\n")  # splitlines() would also split some tokens
    if lines[0].startswith("#version"):
        del lines[0]
    return [line.strip(" \t") for line in lines if line.strip()]


# ---- WordPiece


def build_wordpiece(ids: dict[str, int], unknown_token: str, **normalizer_options: bool | None) -> Document:
    model: dict[str, Any] = {"type": "WordPiece", "vocab": ids, "unk_token": unknown_token}
    model |= {"continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    options = {"handle_chinese_chars": True, "strip_accents": None, "lowercase": True} | normalizer_options
    return build_document(
        model,
        normalizer={"type": "BertNormalizer", "clean_text": True, **options},
        pre_tokenizer={"type": "BertPreTokenizer"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )


def parse_wordpiece_vocab(data: bytes) -> dict[str, int]:
    lines = decode_text(data, "strict").removesuffix("\n").split("\n")
    return {line.rstrip(): token_id for token_id, line in enumerate(lines)}


# ---- Characters


def build_character_level(ids: dict[str, int]) -> Document:
    """Return a tokenizer with one token per character. It has no unknown token, so unknown characters raise."""
    model = {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"}
    return build_document(model, pre_tokenizer=_build_split_step(r"[\s\S]"), decoder={"type": "Fuse"})


def parse_character_table(table: list[str] | dict[Any, Any]) -> dict[str, int]:
    """Return the id of each token in a list, an `itos` dict or a `stoi` dict."""
    entries: dict[Any, Any] = table if isinstance(table, dict) else dict(enumerate(table))
    if not all(isinstance(value, str) for value in entries.values()):
        return entries
    if len(set(entries.values())) < len(entries):
        raise ValueError("it lists a character twice")
    return {text: int(token_id) for token_id, text in entries.items()}  # a JSON key is a string


def build_character_table(table: list[str] | dict[Any, Any]) -> Document:
    """Return the tokenizer of a character table. Entries such as `<eos>` become special tokens."""
    ids = parse_character_table(table)
    multi_character = [text for text in ids if len(text) != 1]
    if words := [text for text in multi_character if not re.fullmatch(SPECIAL_TOKEN_PATTERN, text)]:
        raise ValueError(f"it is not a table of characters, since it has {words[0]!r}")
    added_tokens = [{"id": ids[text], **build_added_token(text)} for text in multi_character]
    return build_character_level(ids) | {"added_tokens": added_tokens}


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise ValueError(f"it is a pickle that would run code ({module}.{name}), and nothing was run")


def parse_nanogpt_meta(data: bytes) -> list[str] | dict[Any, Any]:
    """Return the character table in nanoGPT's meta.pkl."""
    for opcode, argument, _ in pickletools.genops(data):
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):  # pickle would allocate a list that long
            raise ValueError("it is a corrupt pickle")
    try:
        meta = _DataOnlyUnpickler(io.BytesIO(data)).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise ValueError(f"it is a corrupt pickle ({error})") from None
    return meta["stoi"] if "stoi" in meta else meta["itos"]


def serialize_nanogpt_meta(ids: dict[str, int]) -> bytes:
    itos = {token_id: text for text, token_id in ids.items()}
    return pickle.dumps({"vocab_size": 1 + max(itos), "itos": itos, "stoi": ids}, protocol=4)


# ---- SentencePiece


def build_unigram_model(pieces: list[Any], unknown_id: int, byte_fallback: bool = False) -> dict[str, Any]:
    return {"type": "Unigram", "vocab": pieces, "unk_id": unknown_id, "byte_fallback": byte_fallback}


def build_scored_bpe_model(ids: dict[str, int], scores: dict[str, float], unknown_token: str | None) -> dict[str, Any]:
    """Return a BPE model. SentencePiece stores no merges: it joins any two pieces that form one, best score first."""
    merges = [
        [piece[:index], piece[index:]]
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for index in range(1, len(piece))
        if piece[:index] in scores and piece[index:] in scores
    ]
    model = {"type": "BPE", "vocab": ids, "merges": merges}
    return model | {"unk_token": unknown_token, "fuse_unk": True, "byte_fallback": "<0x00>" in ids}


def build_sentencepiece(model: dict[str, Any], charsmap: bytes, prefix_space: bool, squeeze_spaces: bool) -> Document:
    precompiled = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(charsmap).decode()}
    normalizers = [precompiled] if charsmap else []
    decoders: list[dict[str, Any]] = [_build_replace_step(METASPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    if squeeze_spaces:
        normalizers += [_build_replace_step(r"\A +| +\z", ""), _build_replace_step(" +", " ")]
    if prefix_space:
        normalizers.append({"type": "Prepend", "prepend": METASPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return build_document(
        model,
        normalizer={"type": "Sequence", "normalizers": [*normalizers, _build_replace_step(" ", METASPACE)]},
        decoder={"type": "Sequence", "decoders": decoders},
    )


def read_sentencepiece(data: bytes) -> tuple[Document, dict[str, str]]:
    """Return the document, and the tokens that the model gives a role."""
    try:
        from google.protobuf.message import DecodeError
        from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
    except ImportError:
        raise ValueError("a SentencePiece model needs `pip install sentencepiece protobuf`") from None
    try:
        proto = ModelProto.FromString(data)
    except DecodeError:
        raise ValueError("it is not a SentencePiece model") from None
    trainer, normalizer, piece_types = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
    if trainer.model_type == trainer.WORD or trainer.treat_whitespace_as_suffix or not normalizer.escape_whitespaces:
        raise ValueError("a SentencePiece model of type WORD, or without a whitespace prefix, is not supported")

    ids = {piece.piece: token_id for token_id, piece in enumerate(proto.pieces)}
    user_defined = [piece.piece for piece in proto.pieces if piece.type == piece_types.USER_DEFINED]
    if trainer.model_type == trainer.UNIGRAM:
        pieces = [[piece.piece, piece.score] for piece in proto.pieces]
        model = build_unigram_model(pieces, trainer.unk_id, trainer.byte_fallback)
    else:
        scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece_types.NORMAL}
        model = build_scored_bpe_model(ids, scores, trainer.unk_piece) | {"ignore_merges": bool(user_defined)}
    result = build_sentencepiece(
        model, normalizer.precompiled_charsmap, normalizer.add_dummy_prefix, normalizer.remove_extra_whitespaces
    )
    if user_defined and model["type"] == "BPE":
        pattern = "|".join(map(re.escape, sorted(user_defined, key=len, reverse=True)))
        result["pre_tokenizer"] = _build_split_step(pattern)
    controls = [piece.piece for piece in proto.pieces if piece.type in (piece_types.CONTROL, piece_types.UNKNOWN)]
    result["added_tokens"] = [{"id": ids[text], **build_added_token(text)} for text in controls]
    roles = {"bos": trainer.bos_piece, "eos": trainer.eos_piece, "unk": trainer.unk_piece, "pad": trainer.pad_piece}
    return result, {role: text for role, text in roles.items() if text in ids}


def _build_replace_step(pattern: str, content: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def _build_split_step(pattern: str) -> dict[str, Any]:
    """Return the pre-tokenizer that makes each match of `pattern` a separate word."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
