"""The names of tokenizer files, and which files of a directory make up one tokenizer."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from gpt2port.tokenizer.vocabularies import SPECIAL_TOKEN_PATTERN, parse_character_table
from gpt2port.utils import limits
from gpt2port.utils.files import decode_text, file_exists

OPENAI_PAIR = ("encoder.json", "vocab.bpe")
HF_PAIR = ("vocab.json", "merges.txt")
TOKENIZER_JSON = "tokenizer.json"
WORDPIECE_VOCAB = "vocab.txt"
SENTENCEPIECE = ("spiece.model", "tokenizer.model", "sentencepiece.bpe.model")
NANOGPT_META = "meta.pkl"
CHARACTERS = "characters.json"
CHARACTER_TABLES = (NANOGPT_META, CHARACTERS, "stoi.json", "itos.json")  # the preferred one first

TOKENIZER_CONFIG = "tokenizer_config.json"
ADDED_TOKENS = "added_tokens.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
TEMPLATE_DIRECTORY = "additional_chat_templates"  # contains NAME.jinja for each non-default chat template

_SINGLE_FILES = (TOKENIZER_JSON, WORDPIECE_VOCAB, *SENTENCEPIECE)
_EXTRAS = (TOKENIZER_CONFIG, ADDED_TOKENS, SPECIAL_TOKENS, CHAT_TEMPLATE)
_SUBWORD_VOCABULARIES = (*OPENAI_PAIR, *HF_PAIR, *_SINGLE_FILES)
_VOCABULARIES = (*_SUBWORD_VOCABULARIES, *CHARACTER_TABLES)
FILE_NAMES = (*_VOCABULARIES, *_EXTRAS)
STYLES = {  # the file names that each program's directory may have
    "hf": (*HF_PAIR, *_SINGLE_FILES, *_EXTRAS),
    "openai": (*OPENAI_PAIR, *_SINGLE_FILES, *_EXTRAS),
    "nanogpt": (NANOGPT_META,),
}
# The classes of transformers that number bytes or code points, and so save no vocabulary.
_CLASS_WITHOUT_VOCABULARY = re.compile(rb'"tokenizer_class":\s*"(ByT5|Canine|Dia|Perceiver)Tokenizer"')

type Reader = Callable[[str], bytes]  # returns a file's contents, given its name


def read_tokenizer_files(directory: Path, prefix: str, names: tuple[str, ...]) -> dict[str, bytes]:
    """Read those of `names` that belong to one tokenizer. Return {} if they define no vocabulary."""

    def read(name: str) -> bytes:
        file_exists(path := directory / (prefix + name))  # raises for a broken link
        return read_tokenizer_file(path)

    def is_present(name: str) -> bool:
        """Count a broken link under an ambiguous name as present, so that it raises only if it is read."""
        path = directory / (prefix + name)
        may_be_unrelated = name in (WORDPIECE_VOCAB, *SENTENCEPIECE, *CHARACTER_TABLES)
        return (may_be_unrelated and path.is_symlink() and not path.exists()) or file_exists(path)

    selected = _drop_unrelated(list(filter(is_present, names)), read)
    has_vocabulary = any(name in _VOCABULARIES for name in selected)
    if not (
        has_vocabulary or (TOKENIZER_CONFIG in selected and _CLASS_WITHOUT_VOCABULARY.search(read(TOKENIZER_CONFIG)))
    ):
        return {}
    if CHAT_TEMPLATE in names and not prefix:
        selected += list_named_templates(directory)
    return {name: read(name) for name in selected}


def list_files_to_replace(existing_names: Iterable[str], style: str, read: Reader | None = None) -> list[str]:
    """Return the files of an existing tokenizer that would override or contradict a new one.

    `existing_names` has relative paths, such as "additional_chat_templates/tool_use.jinja". A vocab.txt or a
    tokenizer.model may be anything, so it is included only if `read` identifies it.
    """
    style_names, read = STYLES[style], read or (lambda name: b"")
    has_templates = CHAT_TEMPLATE in style_names
    candidates = [name for name in existing_names if name in style_names or (has_templates and is_named_template(name))]

    def is_unrelated(name: str) -> bool:
        if name == WORDPIECE_VOCAB:
            return detect_file_name(read(name)) != WORDPIECE_VOCAB
        return name in SENTENCEPIECE and not _is_sentencepiece(read(name))

    return _drop_unrelated([name for name in candidates if not is_unrelated(name)], read)


def is_named_template(name: str) -> bool:
    """Return whether `name` is a named chat template's relative path. Hidden files, such as `._NAME.jinja`, are not."""
    return re.fullmatch(rf"{TEMPLATE_DIRECTORY}/[^./\\][^/\\]*\.jinja", name) is not None


def list_named_templates(directory: Path) -> list[str]:
    """Return the relative paths of the named chat templates in `directory`."""
    templates = directory / TEMPLATE_DIRECTORY
    if file_exists(templates) or not templates.is_dir():  # file_exists raises for a broken link
        return []
    names = sorted(f"{TEMPLATE_DIRECTORY}/{path.name}" for path in templates.iterdir())  # `glob` hides read errors
    return [name for name in names if is_named_template(name) and file_exists(directory / name)]


def _drop_unrelated(present: list[str], read: Reader) -> list[str]:
    """Drop each file with an ambiguous name, such as vocab.txt, if `present` has a preferred vocabulary."""

    def read_optional(name: str) -> bytes:
        return read(name) if name in present else b""

    has_pair = any(name in present for name in (*OPENAI_PAIR, *HF_PAIR))
    is_bert = WORDPIECE_VOCAB in present and (
        b"BertTokenizer" in read_optional(TOKENIZER_CONFIG) or b'"WordPiece"' in read_optional(TOKENIZER_JSON)
    )
    models = [name for name in SENTENCEPIECE if name in present]
    has_other_model = models and re.search(rb'"type": ?"(ByteLevel|WordPiece)"', read_optional(TOKENIZER_JSON))
    unrelated = {*CHARACTER_TABLES, *(SENTENCEPIECE if has_pair or is_bert or has_other_model else ())}
    if not is_bert and (has_pair or TOKENIZER_JSON in present or any(_is_sentencepiece(read(name)) for name in models)):
        unrelated.add(WORDPIECE_VOCAB)
    if not any(name in present for name in _SUBWORD_VOCABULARIES):
        tables = (name for name in CHARACTER_TABLES if detect_file_name(read_optional(name)) in CHARACTER_TABLES)
        unrelated.discard(next(tables, ""))
    return [name for name in present if name not in unrelated]


def read_tokenizer_file(path: Path) -> bytes:
    limits.enforce_limit(path, "bytes", path.stat().st_size, limits.MAX_HEADER_BYTES)
    return path.read_bytes()


def has_vocabulary_signature(prefix: bytes) -> bool:
    """Return whether a file that starts with `prefix` may be a vocabulary: text, a pickle or a SentencePiece model."""
    return _is_pickled_dict(prefix) or _is_sentencepiece(prefix) or "\0" not in decode_text(prefix)


def detect_file_name(data: bytes) -> str | None:
    """Return the standard file name of the vocabulary in `data`, or None if it is not a vocabulary."""
    if _is_pickled_dict(data):
        return NANOGPT_META if b"stoi" in data or b"itos" in data else None
    if _is_sentencepiece(data):
        return SENTENCEPIECE[0]
    if re.search(r"(?m)^\[UNK\]$", decode_text(data)):
        return WORDPIECE_VOCAB
    try:
        value = json.loads(data)
    except ValueError, RecursionError:
        return None
    if isinstance(value, dict) and isinstance(value.get("model"), dict) and "vocab" in value["model"]:
        return TOKENIZER_JSON
    is_list = isinstance(value, list) and value and all(isinstance(item, str) for item in value)
    return CHARACTERS if is_list or _parse_character_dict(data) else None


def normalize_character_table(files: dict[str, bytes]) -> dict[str, bytes]:
    """If the only vocabulary in `files` is a JSON character table, name it characters.json, as a list if possible."""
    match [name for name in files if name in _VOCABULARIES]:
        case [name] if name in (HF_PAIR[0], *CHARACTER_TABLES) and (ids := _parse_character_dict(files[name])):
            is_contiguous = sorted(ids.values()) == list(range(len(ids)))
            table = json.dumps(sorted(ids, key=ids.__getitem__) if is_contiguous else ids).encode()
            return {CHARACTERS: table} | {key: data for key, data in files.items() if key != name}
    return files


def _parse_character_dict(data: bytes) -> dict[str, int] | None:
    """Return the id of each token if `data` is a `stoi` or `itos` dict of characters."""
    try:
        ids = parse_character_table(table) if isinstance(table := json.loads(data), dict) else {}
    except ValueError, RecursionError:
        return None
    characters = {text for text in ids if not re.fullmatch(SPECIAL_TOKEN_PATTERN, text)}
    # A subword vocabulary that has lost its merges.txt has a substitute for the space.
    has_space_substitute = " " not in characters and not characters.isdisjoint("Ġ▁")
    is_table = set(map(len, characters)) == {1} and all(type(token_id) is int for token_id in ids.values())
    return ids if is_table and not has_space_substitute else None


def _is_pickled_dict(data: bytes) -> bool:
    return re.match(rb"\x80[\x02-\x05][}\x95]|\(dp0\n", data) is not None


def _is_sentencepiece(data: bytes) -> bool:
    """Match the start of the protobuf: the first piece's text, and then its score."""
    return re.match(rb"(?s)\n.\n.{2,64}?\x15\0\0\0.", data) is not None
