"""The tokenizer classes of transformers. Each takes only the vocabulary from the files, and builds its own pipeline."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpt2port.tokenizer import vocabularies
from gpt2port.tokenizer.vocabularies import END_OF_TEXT, METASPACE, Document, build_added_token, list_steps

type TokenizerConfig = dict[str, Any]  # the contents of a tokenizer_config.json

_MAX_EXTRA_IDS = 10_000  # T5 has 100


@dataclass
class TokenizerClass:
    build: Callable[[Document, TokenizerConfig, dict[str, str], bool], Document]  # takes the arguments of _build_gpt2
    roles: dict[str, str]
    prefix_roles: tuple[str, ...] = ()  # the roles of the tokens that it always adds around a text
    suffix_roles: tuple[str, ...] = ()


def _build_gpt2(saved: Document, config: TokenizerConfig, roles: dict[str, str], has_json: bool) -> Document:
    merges, prefix_space = vocabularies.get_merges(saved["model"]), bool(config.get("add_prefix_space"))
    built = vocabularies.build_byte_level_bpe(saved["model"]["vocab"], merges, add_prefix_space=prefix_space)
    return built | {"post_processor": saved["post_processor"]}


def _build_bert(saved: Document, config: TokenizerConfig, roles: dict[str, str], has_json: bool) -> Document:
    ids = vocabularies.get_vocab(saved["model"])
    if roles["unk"] not in ids:
        raise ValueError(f"the WordPiece vocabulary lacks {roles['unk']}")
    lowercase, accents = config.get("do_lower_case", True), config.get("strip_accents")
    options = {"handle_chinese_chars": config.get("tokenize_chinese_chars", True), "strip_accents": accents}
    return vocabularies.build_wordpiece(ids, roles["unk"], lowercase=lowercase, **options)


def _build_t5(saved: Document, config: TokenizerConfig, roles: dict[str, str], has_json: bool) -> Document:
    sentinels = _list_sentinels(0 if has_json else config.get("extra_ids", 100))[::-1]
    pieces = _get_scored_pieces(saved) + [[text, 0.0] for text in sentinels]
    built = _build_metaspace_document(vocabularies.build_unigram_model(pieces, unknown_id=2), saved, "always")
    return built | {"added_tokens": saved["added_tokens"] + list(map(build_added_token, sentinels))}


def _build_byt5(saved: Document, config: TokenizerConfig, roles: dict[str, str], has_json: bool) -> Document:
    tokens = [roles["pad"], roles["eos"], roles["unk"], *vocabularies.ALL_BYTES]
    built = vocabularies.build_byte_level_bpe({text: i for i, text in enumerate(tokens)}, [], use_regex=False)
    return built | {"added_tokens": list(map(build_added_token, _list_sentinels(config.get("extra_ids", 125))))}


def _list_sentinels(count: int) -> list[str]:
    if count > _MAX_EXTRA_IDS:
        raise ValueError(f"extra_ids is {count:,}; the limit is {_MAX_EXTRA_IDS:,}")
    return [f"<extra_id_{index}>" for index in range(count)]


def _build_xlm_roberta(saved: Document, config: TokenizerConfig, roles: dict[str, str], has_json: bool) -> Document:
    pieces = _get_scored_pieces(saved)
    if not has_json:  # its ids are fairseq's, not those of the SentencePiece model
        first = [[roles[role], 0.0] for role in ("bos", "pad", "eos", "unk")]
        pieces = [*first, *pieces[3:], [roles["mask"], 0.0]]
    scheme = "always" if config.get("add_prefix_space", True) else "never"
    return _build_metaspace_document(vocabularies.build_unigram_model(pieces, unknown_id=3), saved, scheme)


def _build_llama(saved: Document, config: TokenizerConfig, roles: dict[str, str], has_json: bool) -> Document:
    model = {"type": "BPE", "vocab": saved["model"]["vocab"], "merges": saved["model"]["merges"]}
    prefix_space = config.get("add_prefix_space") is not False
    model |= {"fuse_unk": True, "byte_fallback": True}
    built = vocabularies.build_sentencepiece(model, charsmap=b"", prefix_space=prefix_space, squeeze_spaces=False)
    scheme = "always" if config.get("legacy") else "first"
    pre_tokenizer = _build_metaspace(scheme if prefix_space else "never") | {"split": False}
    kept = {key: saved[key] for key in ("post_processor", "added_tokens")}
    return built | kept | {"normalizer": None, "pre_tokenizer": pre_tokenizer}


def _get_scored_pieces(saved: Document) -> list[Any]:
    if not isinstance(saved["model"]["vocab"], list):
        raise ValueError("its tokenizer_class requires a Unigram model")
    return saved["model"]["vocab"]


def _build_metaspace_document(model: dict[str, Any], saved: Document, scheme: str) -> Document:
    charsmap = next((step for step in list_steps(saved["normalizer"]) if step["type"] == "Precompiled"), None)
    pre_tokenizer = {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, _build_metaspace(scheme)]}
    return vocabularies.build_document(
        model, normalizer=charsmap, pre_tokenizer=pre_tokenizer, decoder=_build_metaspace(scheme)
    )


def _build_metaspace(scheme: str) -> dict[str, Any]:
    return {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": scheme, "split": True}


_SENTENCE_ROLES = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
_ROBERTA_ROLES = _SENTENCE_ROLES | {"sep": "</s>", "cls": "<s>", "pad": "<pad>", "mask": "<mask>"}
_T5_ROLES = {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"}
_BERT_ROLES = {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"}
GPT2_CLASS = TokenizerClass(_build_gpt2, dict.fromkeys(["bos", "eos", "unk"], END_OF_TEXT))
_BERT = TokenizerClass(_build_bert, _BERT_ROLES, ("cls",), ("sep",))
_ROBERTA = TokenizerClass(_build_gpt2, _ROBERTA_ROLES, ("cls",), ("sep",))
CLASSES = {
    "GPT2Tokenizer": GPT2_CLASS,
    "RobertaTokenizer": _ROBERTA,
    "BartTokenizer": _ROBERTA,
    "BertTokenizer": _BERT,
    "DistilBertTokenizer": _BERT,
    "T5Tokenizer": TokenizerClass(_build_t5, _T5_ROLES, (), ("eos",)),
    "ByT5Tokenizer": TokenizerClass(_build_byt5, _T5_ROLES, (), ("eos",)),
    "XLMRobertaTokenizer": TokenizerClass(_build_xlm_roberta, _ROBERTA_ROLES, ("bos",), ("eos",)),
    "LlamaTokenizer": TokenizerClass(_build_llama, _SENTENCE_ROLES),
}
