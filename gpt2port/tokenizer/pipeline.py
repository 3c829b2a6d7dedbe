"""Combines a tokenizer's files into one pipeline for the `tokenizers` library, by the rules of transformers 5.

The library reads only a tokenizer.json. This module applies what the other files add: the tokenizer class, the added
tokens, their roles (BOS, EOS and so on), and the tokens around a text. Unusable files raise ValueError with the cause.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from gpt2port.tokenizer import file_names as names
from gpt2port.tokenizer import vocabularies
from gpt2port.tokenizer.tokenizer_classes import CLASSES, GPT2_CLASS, TokenizerClass, TokenizerConfig
from gpt2port.tokenizer.vocabularies import END_OF_TEXT, Document, build_added_token, get_vocab, list_steps
from gpt2port.utils.files import decode_text, serialize_json

if TYPE_CHECKING:
    import tokenizers

type AddedToken = dict[str, Any]  # an entry of a document's `added_tokens`

ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # in the order in which transformers adds missing ones
GENERIC_CLASS = "PreTrainedTokenizerFast"  # runs a tokenizer.json unchanged
_KEYS_WITH_DEFAULTS = ("bos_token", "eos_token", "unk_token", "pad_token", "mask_token")
_EXTRA_KEYS = ("extra_special_tokens", "additional_special_tokens")
_MAX_VOCAB_SIZE = 1 << 21
_MAX_ID_GAP = 1024  # unused ids before an added token


@dataclass
class Pipeline:
    document: Document
    roles: dict[str, str]  # such as {"eos": "<|endoftext|>"}
    config: TokenizerConfig  # merged with special_tokens_map.json and chat_template.jinja
    class_name: str
    is_explicit: bool  # whether transformers derives this class and these roles from the unmodified files

    def __post_init__(self) -> None:
        self.model: dict[str, Any] = self.document["model"]
        self.normalizers = list_steps(self.document["normalizer"])
        self.pre_tokenizers = list_steps(self.document["pre_tokenizer"])
        self.is_byte_level = "merges" in self.model and any(step["type"] == "ByteLevel" for step in self.pre_tokenizers)
        self.is_wordpiece = "merges" not in self.model and "continuing_subword_prefix" in self.model
        self.added: dict[str, AddedToken] = {token["content"]: token for token in self.document["added_tokens"]}
        self.ids: dict[str, int] = get_vocab(self.model) | {text: token["id"] for text, token in self.added.items()}
        self.tokens = {token_id: text for text, token_id in self.ids.items()}

    @cached_property
    def prefix_and_suffix_ids(self) -> tuple[list[int], list[int]]:
        """The ids before each text, and the ids after it."""
        if not self.document["post_processor"]:
            return [], []
        # Run the post-processor on a one-token text, in a tokenizer that is faster to build than the real one.
        one_token = vocabularies.build_character_level({"a": 0}) | {"post_processor": self.document["post_processor"]}
        encoding = _build_backend(one_token).encode("a")
        index = encoding.special_tokens_mask.index(0)
        return encoding.ids[:index], encoding.ids[index + 1 :]

    @property
    def chat_templates(self) -> dict[str, str]:
        """The templates by name. A single one is named "default"."""
        template = self.config.get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        if isinstance(template, dict):
            return template
        return {"default": template} if template else {}

    @property
    def named_tokens(self) -> dict[str, str]:
        """transformers' `special_tokens_map`, such as {"eos_token": "</s>", "user_token": "<|user|>"}."""
        custom_tokens = {name: _get_token_text(token) for name, token in get_custom_named_tokens(self.config).items()}
        return {f"{role}_token": text for role, text in self.roles.items()} | custom_tokens

    @property
    def has_gpt2_pre_tokenizer(self) -> bool:
        """Whether it can differ from GPT-2's only in its vocabulary, merges and added tokens."""
        return self.is_plain_bpe and len(self.pre_tokenizers) == 1

    @property
    def is_plain_bpe(self) -> bool:
        """Whether it is byte-level BPE with no normalizer, no prefix space and no model options."""
        if not self.is_byte_level or self.normalizers:
            return False
        last = self.pre_tokenizers[-1]
        has_options = any(map(self.model.get, ["continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"]))
        return last.get("add_prefix_space") is False and last.get("use_regex", True) and not has_options

    @cached_property
    def is_character_table(self) -> bool:
        """Whether each character is exactly one token, without normalization."""
        table = {text: token_id for text, token_id in self.ids.items() if text not in self.added}
        if self.is_byte_level or self.normalizers or any(len(text) != 1 for text in table):
            return False
        is_split_only = all(step["type"] == "Split" for step in self.pre_tokenizers)
        return is_split_only and try_encode(self.backend, "".join(table)) == list(table.values())

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        prefix = self.model.get("continuing_subword_prefix") or ""
        for merge in self.model.get("merges", []):  # on an invalid one, `tokenizers` would panic or abort the process
            parts = merge.split(" ") if isinstance(merge, str) else merge
            joined = parts[0] + parts[-1].removeprefix(prefix)
            if len(parts) != 2 or not parts[-1].startswith(prefix) or joined not in self.model["vocab"]:
                raise ValueError(f"the merge {' '.join(parts)!r} produces no token of the vocabulary")
        backend = _build_backend(self.document)
        for text, token in self.added.items():
            if (actual_id := backend.token_to_id(text)) != token["id"]:
                raise ValueError(f"its files give {text!r} the id {token['id']}, but transformers gives it {actual_id}")
        backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        return backend

    def build_explicit_config(self) -> TokenizerConfig:
        """Return a tokenizer_config.json that depends on no default and no other file."""
        added = {str(token["id"]): build_added_token(text, **token) for text, token in self.added.items()}
        roles = {f"{role}_token": self.roles.get(role) for role in ROLES}
        # A null keeps the class from giving that role its default token.
        roles = {key: text for key, text in roles.items() if text or key in self.config or key in _KEYS_WITH_DEFAULTS}
        config = self.config | {"tokenizer_class": self.class_name, "added_tokens_decoder": added} | roles
        if self.class_name in (GENERIC_CLASS, "TokenizersBackend"):
            # transformers 4 would also return token_type_ids, which GPT-2 adds to its input as token embeddings.
            config.setdefault("model_input_names", ["input_ids", "attention_mask"])
        return config


def read_pipeline(files: dict[str, bytes]) -> Pipeline:
    own_config = parse_json_object(files, names.TOKENIZER_CONFIG)
    config = _merge_config_files(own_config, files)
    has_json = names.TOKENIZER_JSON in files
    document, implied_roles, default_class = _read_vocabulary(files)
    for step in ("padding", "truncation") if has_json else ():  # transformers takes only their side, as a default
        if (document.get(step) or {}).get("direction") == "Left":
            config.setdefault(f"{step}_side", "left")
        document[step] = None

    class_name = config.get("tokenizer_class") or default_class
    # AutoTokenizer ignores a Llama class, whose pipeline is Metaspace, if tokenizer.json is byte-level.
    is_mislabeled = class_name.startswith("LlamaTokenizer") and b'"ByteLevel"' in files.get(names.TOKENIZER_JSON, b"")
    if is_mislabeled:
        class_name = GENERIC_CLASS
    known_class = CLASSES.get(class_name.removesuffix("Fast"))
    if not known_class and not has_json and (class_name != default_class or "auto_map" in config):
        raise ValueError(f"tokenizer_class {class_name} is not supported without a tokenizer.json")

    is_legacy = "added_tokens_decoder" not in own_config
    saved_tokens = document["added_tokens"] if not known_class or (has_json and is_legacy) else []
    numbered = _list_numbered_tokens(own_config, config, files, saved_tokens)
    defaults = known_class.roles if known_class else implied_roles
    role_tokens = {role: token for role in ROLES if (token := config.get(f"{role}_token", defaults.get(role)))}
    roles = {role: _get_token_text(token) for role, token in role_tokens.items()}
    extra = _list_extra_tokens(config)
    if known_class:
        document = known_class.build(document, config, roles, has_json)
        if not has_json and own_config.keys().isdisjoint(_EXTRA_KEYS):
            extra += [token["content"] for token in document["added_tokens"]]  # SentencePiece's control tokens

    # transformers adds a token for each default role that the vocabulary lacks, though the model has no row for it.
    # Those are omitted, unless the files require another new token, whose id would depend on them.
    existing = get_vocab(document["model"]).keys() | {token["content"] for token in numbered}
    template_roles = {*known_class.prefix_roles, *known_class.suffix_roles} if known_class else set()
    required_tokens = [text for role, text in roles.items() if role in template_roles or f"{role}_token" in config]
    can_omit = existing.issuperset([*required_tokens, *map(_get_token_text, extra)])
    omitted_roles = {role for role, text in roles.items() if can_omit and text not in existing}
    roles = {role: text for role, text in roles.items() if role not in omitted_roles}

    placeholders = [] if has_json else _build_gap_placeholders(document, numbered)
    special = [*(role_tokens[role] for role in roles), *extra]
    document["added_tokens"] = _assign_added_token_ids(document, numbered + placeholders, special)

    is_adjusted = omitted_roles or placeholders or (implied_roles and not known_class) or is_mislabeled
    pipeline = Pipeline(
        document, roles, config, class_name, is_explicit="tokenizer_class" in config and not is_adjusted
    )
    _validate_pipeline(pipeline)
    if template_roles or not document["post_processor"]:
        document["post_processor"] = _build_post_processor(pipeline, known_class, has_json)
    return pipeline


def move_templates_into_config(files: dict[str, bytes]) -> dict[str, bytes]:
    """Move named chat templates from their subdirectory into the list in tokenizer_config.json.

    transformers reads both forms alike. chat_template.jinja moves too, since it would override the list.
    """
    named = [name for name in files if names.is_named_template(name)]
    if not named:
        return files
    config = parse_json_object(files, names.TOKENIZER_CONFIG) | build_template_entry(read_chat_templates(files))
    others = {name: data for name, data in files.items() if name not in (*named, names.CHAT_TEMPLATE)}
    return others | {names.TOKENIZER_CONFIG: serialize_json(config)}


def read_chat_templates(files: dict[str, bytes]) -> dict[str, str]:
    """Return the templates in the .jinja files among `files`, by name."""
    paths = {"default": names.CHAT_TEMPLATE} if names.CHAT_TEMPLATE in files else {}
    paths |= {PurePosixPath(path).stem: path for path in files if names.is_named_template(path)}
    return {name: decode_text(files[path], "strict") for name, path in paths.items()}


def build_template_entry(templates: dict[str, str]) -> TokenizerConfig:
    """Return the tokenizer_config.json entry for `templates`."""
    if list(templates) == ["default"]:
        return {"chat_template": templates["default"]}
    entries = [{"name": name, "template": text} for name, text in templates.items()]
    return {"chat_template": entries} if entries else {}


def parse_json_object(files: dict[str, bytes], name: str) -> dict[str, Any]:
    try:
        value = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} does not contain a JSON object")
    return value


def try_encode(backend: tokenizers.Tokenizer, text: str) -> list[int] | None:
    try:
        return backend.encode(text, add_special_tokens=False).ids
    except Exception:  # `tokenizers` raises no narrower class for text that has no token
        return None


def _build_backend(document: Document) -> tokenizers.Tokenizer:
    import tokenizers

    try:
        return tokenizers.Tokenizer.from_str(json.dumps(document))
    except KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # a Rust panic is not an Exception
        raise ValueError(f"the tokenizers library rejects it ({error})") from None


def _read_vocabulary(files: dict[str, bytes]) -> tuple[Document, dict[str, str], str]:
    """Return the document, the roles that the vocabulary implies, and the default tokenizer class."""
    if names.TOKENIZER_JSON in files:
        saved = parse_json_object(files, names.TOKENIZER_JSON)
        document = vocabularies.build_document(saved["model"]) | saved
        if document["model"].get("dropout"):  # for training only
            document["model"]["dropout"] = None
        added_texts = [token["content"] for token in document["added_tokens"]]
        has_end_of_text = END_OF_TEXT in [*get_vocab(document["model"]), *added_texts]
        is_implied = has_end_of_text and not parse_json_object(files, names.TOKENIZER_CONFIG).get("tokenizer_class")
        return document, GPT2_CLASS.roles if is_implied else {}, GENERIC_CLASS
    is_bert = names.WORDPIECE_VOCAB in files and b"BertTokenizer" in files.get(names.TOKENIZER_CONFIG, b"")
    for vocab, merges in (names.OPENAI_PAIR, names.HF_PAIR):
        if (vocab in files or merges in files) and not is_bert:
            if vocab not in files or merges not in files:
                raise ValueError(f"it lacks {merges if vocab in files else vocab}")
            ids = parse_json_object(files, vocab)
            return vocabularies.build_byte_level_bpe(ids, vocabularies.parse_merges(files[merges])), {}, "GPT2Tokenizer"
    for name in names.SENTENCEPIECE:
        if name in files:
            return *vocabularies.read_sentencepiece(files[name]), GENERIC_CLASS
    if names.WORDPIECE_VOCAB in files:
        ids = vocabularies.parse_wordpiece_vocab(files[names.WORDPIECE_VOCAB])
        return vocabularies.build_wordpiece(ids, "[UNK]"), {}, "BertTokenizer"
    for name in names.CHARACTER_TABLES:
        if name in files:
            parse = vocabularies.parse_nanogpt_meta if name == names.NANOGPT_META else json.loads
            return vocabularies.build_character_table(parse(files[name])), {}, GENERIC_CLASS
    return vocabularies.build_character_level({}), {}, GENERIC_CLASS  # its class computes the ids


def _merge_config_files(own_config: TokenizerConfig, files: dict[str, bytes]) -> TokenizerConfig:
    config = {key: value for key, value in own_config.items() if value is not None or key != "tokenizer_class"}
    if "added_tokens_decoder" not in own_config:  # the legacy layout, in which special_tokens_map.json takes precedence
        special = parse_json_object(files, names.SPECIAL_TOKENS)
        config |= {key: value for key, value in special.items() if not (key in _EXTRA_KEYS and own_config.get(key))}
    if names.CHAT_TEMPLATE in files:
        config["chat_template"] = decode_text(files[names.CHAT_TEMPLATE], "strict")
    return config


def _get_token_text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]


def get_custom_named_tokens(config: TokenizerConfig) -> dict[str, Any]:
    """Return the special tokens that `config` gives a name other than those of ROLES, such as `user_token`."""
    tokens = {key: value for key, value in config.items() if key.endswith("_token") and isinstance(value, str | dict)}
    tokens = {key: value for key, value in tokens.items() if key.removesuffix("_token") not in ROLES}
    for key in (*_EXTRA_KEYS, "model_specific_special_tokens"):
        if isinstance(config.get(key), dict):
            tokens |= config[key]
    return tokens


def _list_extra_tokens(config: TokenizerConfig) -> list[Any]:
    """Return the special tokens that have none of ROLES."""
    lists = [config.get(key) or [] for key in _EXTRA_KEYS if not isinstance(config.get(key), dict)]
    return [*get_custom_named_tokens(config).values(), *(token for tokens in lists for token in tokens)]


def _list_numbered_tokens(
    own_config: TokenizerConfig, config: TokenizerConfig, files: dict[str, bytes], saved_tokens: list[AddedToken]
) -> list[AddedToken]:
    """Return the added tokens that have an id in the files, sorted by id."""
    by_id = {}
    if "added_tokens_decoder" not in own_config:
        named = [config.get(f"{role}_token") for role in ROLES] + _list_extra_tokens(own_config)
        special = {_get_token_text(token) for token in named if token}
        for text, token_id in parse_json_object(files, names.ADDED_TOKENS).items():
            by_id[token_id] = build_added_token(text, special=text in special)
    by_id |= {token["id"]: build_added_token(token["content"], **token) for token in saved_tokens}
    for token_id, token in own_config.get("added_tokens_decoder", {}).items():
        by_id[int(token_id)] = build_added_token(token["content"], **{"special": False} | token)
    return [{"id": token_id, **by_id[token_id]} for token_id in sorted(by_id)]


def _build_gap_placeholders(document: Document, numbered: list[AddedToken]) -> list[AddedToken]:
    """Return tokens for the unused ids before an added token, to which `tokenizers` would otherwise give a lower id."""
    used_ids = {token["id"] for token in numbered}
    first = 1 + max(get_vocab(document["model"]).values())
    gap_ids = set(range(first, min(max(used_ids, default=0), first + len(used_ids) + _MAX_ID_GAP))) - used_ids
    return [{"id": token_id, **build_added_token(vocabularies.format_placeholder(token_id))} for token_id in gap_ids]


def _assign_added_token_ids(document: Document, numbered: list[AddedToken], special: list[Any]) -> list[AddedToken]:
    """Merge the `numbered` and `special` tokens. A special token without an id gets the next free one."""
    ids = get_vocab(document["model"])
    added = {token["content"]: token for token in numbered}
    free_id = 1 + max([*ids.values(), *(token["id"] for token in numbered)])
    for token in special:
        text = _get_token_text(token)
        if text not in added:
            options = token if isinstance(token, dict) else {}
            added[text] = {"id": ids.get(text, free_id), **build_added_token(text, **options)}
            free_id += text not in ids
        added[text]["special"] = True
    return sorted(added.values(), key=lambda token: token["id"])


def _validate_pipeline(pipeline: Pipeline) -> None:
    if not all(type(token_id) is int and 0 <= token_id < _MAX_VOCAB_SIZE for token_id in pipeline.ids.values()):
        raise ValueError(f"its ids are not all integers below {_MAX_VOCAB_SIZE:,}")
    if not all(isinstance(text, str) and text for text in pipeline.added):
        raise ValueError("one of its added tokens is not a string")
    if len(pipeline.tokens) != len(pipeline.ids):
        raise ValueError("two of its tokens have the same id")
    if not all(isinstance(text, str) for item in pipeline.chat_templates.items() for text in item):
        raise ValueError("one of its chat templates is not a string")


def _build_post_processor(pipeline: Pipeline, known_class: TokenizerClass | None, has_json: bool) -> Document | None:
    sides: list[tuple[str, ...]] = [known_class.prefix_roles, known_class.suffix_roles] if known_class else [(), ()]
    if not (sides[1] or has_json):  # with a tokenizer.json, transformers ignores these two flags
        sides = [(role,) if pipeline.config.get(f"add_{role}_token") else () for role in ("bos", "eos")]
    ids = [{text: pipeline.ids[text] for role in roles if (text := pipeline.roles.get(role))} for roles in sides]
    return vocabularies.build_post_processor(*ids) if any(sides) else None
