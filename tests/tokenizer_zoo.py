"""Small tokenizers of each kind, trained and saved by their original libraries, independently of gpt2port.

`KINDS` lists them, and `UNSUPPORTED_BY_GGUF` those that llama.cpp cannot run with the same ids.
"""

import io
import json
import pickle
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import peers

CHINESE = "你好世界模型权重天气很今我们的是"
_SENTENCE = "the quick brown fox jumps over lazy dog and I am a fan of idea Hello world don't it's"
WORDS = [*_SENTENCE.split(), "123", "2024", "café", "naïve", "你好", "世界", "模型权重", *",.!()\\"]
_rng = random.Random(0)
CORPUS = [" ".join(_rng.choices(WORDS, k=12)) for _ in range(200)] + [CHINESE]
CHARACTERS = sorted(set("".join(CORPUS) + "\n"))
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }}\n{% endfor %}"


@dataclass
class ReferenceTokenizer:
    directory: Path
    size: int
    encode: Callable[[str], list[int]]  # with the special tokens that its post-processor adds
    decode: Callable[[list[int]], str]
    suffix_length: int = 0  # how many of those follow the text
    added: list[str] = field(default_factory=list)
    roles: dict[str, int] = field(default_factory=dict)
    chat_template: str | dict | None = None
    config: dict = field(default_factory=dict)  # the entries that it needs in the model's config.json
    can_encode_any_text: bool = True

    @property
    def chat_templates(self):
        return {"default": self.chat_template} if isinstance(self.chat_template, str) else self.chat_template or {}

    def encode_prompt(self, text):
        ids = self.encode(text)
        return ids[: len(ids) - self.suffix_length]

    def generate_texts(self, count, seed=0):
        """Return random texts that it can encode, with its added tokens and irregular whitespace."""
        rng = random.Random(seed)
        parts = WORDS + self.added[:8] + [" "] * 20 + ["  ", "\n"]
        parts += ["\t", "\r\n", "🙂", "Zq", "Привет"] if self.can_encode_any_text else []
        return ["".join(rng.choices(parts, k=rng.randint(1, 16))) for _ in range(count)]


def load_with_transformers(directory, **config) -> ReferenceTokenizer:
    """Return AutoTokenizer's tokenizer for `directory`, as if its config.json described a GPT-2."""
    transformers = peers.require_module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, config=transformers.GPT2Config(**config))
    roles = {role: getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk", "sep", "cls")}
    mask = tokenizer("a", return_special_tokens_mask=True).special_tokens_mask
    return ReferenceTokenizer(
        Path(directory),
        len(tokenizer),
        lambda text: tokenizer(text).input_ids,
        tokenizer.decode,
        suffix_length=mask[::-1].index(0),
        added=list(tokenizer.added_tokens_encoder),
        roles={role: token_id for role, token_id in roles.items() if token_id is not None},
        chat_template=tokenizer.chat_template,
        config=config,
    )


def save_tokenizer(kind, directory) -> ReferenceTokenizer:
    Path(directory).mkdir(parents=True, exist_ok=True)
    return _BUILDERS[kind](Path(directory))


_BUILDERS = {}


def _register_kind(function):
    _BUILDERS[function.__name__] = function
    return function


def _write_json(path, value):
    path.write_text(json.dumps(value), encoding="utf-8")


# ---- Byte-level BPE


def _train_bpe(special=("<|endoftext|>",), **options):
    trainer = peers.require_module("tokenizers").ByteLevelBPETokenizer(**options)
    trainer.train_from_iterator(CORPUS, 330, special_tokens=list(special), show_progress=False)
    return trainer


def _resave_with_transformers(directory, modify=lambda tokenizer: None, kind="GPT2Tokenizer", **options):
    """Load the vocabulary in `directory` with the transformers class `kind`, and save the result over it."""
    tokenizer = getattr(peers.require_module("transformers"), kind).from_pretrained(directory, **options)
    modify(tokenizer)
    for path in directory.iterdir():
        path.unlink()
    tokenizer.save_pretrained(directory)
    return load_with_transformers(directory)


@_register_kind
def bpe_pair(directory):
    _train_bpe().save_model(str(directory))
    return load_with_transformers(directory)


@_register_kind
def bpe_without_end_token(directory):
    """As tutorials train one: <s> and </s> are in the vocabulary, but have no roles."""
    _train_bpe(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]).save_model(str(directory))
    tokenizer = peers.require_module("tokenizers").ByteLevelBPETokenizer(
        str(directory / "vocab.json"), str(directory / "merges.txt")
    )
    return ReferenceTokenizer(
        directory, tokenizer.get_vocab_size(), lambda text: tokenizer.encode(text).ids, tokenizer.decode, added=["</s>"]
    )


@_register_kind
def bpe_added_tokens(directory):
    def modify(tokenizer):
        tokenizer.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<END>"]})
        tokenizer.add_tokens(["gpt2port", "   ", "      "])
        tokenizer.chat_template = CHAT_TEMPLATE

    _train_bpe().save_model(str(directory))
    return _resave_with_transformers(directory, modify)


@_register_kind
def bpe_bos(directory):
    _train_bpe(["<s>", "<|endoftext|>"]).save_model(str(directory))
    return _resave_with_transformers(directory, bos_token="<s>", add_bos_token=True)


@_register_kind
def bpe_named_templates(directory):
    """transformers saves the non-default templates in a subdirectory."""
    _train_bpe().save_model(str(directory))
    return _resave_with_transformers(directory, chat_template={"default": CHAT_TEMPLATE, "tool_use": "{{ tools }}"})


@_register_kind
def bpe_prefix_space(directory):
    _train_bpe().save_model(str(directory))
    return _resave_with_transformers(directory, add_prefix_space=True)


@_register_kind
def bpe_stripping_tokens(directory):
    added = peers.require_module("tokenizers").AddedToken
    tokens = [added("<sep>", lstrip=True, rstrip=True), added("fan", single_word=True)]
    _train_bpe().save_model(str(directory))
    return _resave_with_transformers(directory, lambda tokenizer: tokenizer.add_tokens(tokens))


@_register_kind
def bpe_old_files(directory):
    """As transformers 4.2 saved one. Its two config files disagree about the EOS token."""
    _train_bpe().save_model(str(directory))
    size = len(json.loads((directory / "vocab.json").read_bytes()))
    _write_json(directory / "added_tokens.json", {"<END>": size, "<title>": size + 1, "gpt2port": size + 2})
    _write_json(directory / "special_tokens_map.json", {"eos_token": "<END>", "additional_special_tokens": ["<title>"]})
    _write_json(directory / "tokenizer_config.json", {"eos_token": "<|endoftext|>", "add_bos_token": True})
    return load_with_transformers(directory)


@_register_kind
def bpe_appended_merges(directory):
    """With tokens that its merges never build from their own bytes."""
    _train_bpe().save_model(str(directory))
    ids = json.loads((directory / "vocab.json").read_bytes())
    merges = [("Z", "q"), ("q", "Z"), ("Z", "qZ"), ("Zq", "Zq")]
    _write_json(directory / "vocab.json", ids | {left + right: len(ids) + i for i, (left, right) in enumerate(merges)})
    with (directory / "merges.txt").open("a", encoding="utf-8") as file:
        file.writelines(f"{left} {right}\n" for left, right in merges)
    saved = load_with_transformers(directory)
    saved.added.append("ZqZ")
    return saved


@_register_kind
def bpe_lowercase(directory):
    """A tokenizer.json alone, with a normalizer."""
    tokenizer = _train_bpe(lowercase=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    return ReferenceTokenizer(
        directory,
        tokenizer.get_vocab_size(),
        lambda text: tokenizer.encode(text).ids,
        lambda ids: tokenizer.decode(ids, skip_special_tokens=False),
        added=["<|endoftext|>"],
        roles={"bos": 0, "eos": 0, "unk": 0},
    )


@_register_kind
def bpe_single_digits(directory):
    pre_tokenizers = peers.require_module("tokenizers").pre_tokenizers
    backend = peers.require_module("tokenizers").Tokenizer.from_str(_train_bpe().to_str())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    wrapped = peers.require_module("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|endoftext|>"
    )
    wrapped.save_pretrained(directory)
    return load_with_transformers(directory)


@_register_kind
def roberta(directory):
    _train_bpe(["<s>", "<pad>", "</s>", "<unk>", "<mask>"]).save_model(str(directory))
    return _resave_with_transformers(directory, kind="RobertaTokenizer")


# ---- WordPiece


def _write_word_pieces(directory, lowercase=True):
    letters = "abcdefghijklmnopqrstuvwxyz0123456789" + ("" if lowercase else "HIé")
    pieces = ["[PAD]", "[unused1]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CHINESE, *",.!'()", *letters]
    pieces += ["the", "qui", "##ck", "fox", "jump", "hello", "world", "##ing", *(f"##{letter}" for letter in letters)]
    (directory / "vocab.txt").write_text("\n".join(pieces) + "\n", encoding="utf-8")


@_register_kind
def wordpiece(directory):
    """As Chinese GPT-2s ship it: a vocab.txt, with the class in the model's config.json."""
    _write_word_pieces(directory)
    return load_with_transformers(directory, tokenizer_class="BertTokenizer")


@_register_kind
def wordpiece_added_tokens(directory):
    _write_word_pieces(directory)
    special = {"eos_token": "[EOS]", "extra_special_tokens": ["[speaker1]"]}
    return _resave_with_transformers(
        directory, lambda tokenizer: tokenizer.add_special_tokens(special), "BertTokenizer"
    )


@_register_kind
def wordpiece_cased(directory):
    _write_word_pieces(directory, lowercase=False)
    _write_json(directory / "tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": False})
    return load_with_transformers(directory)


# ---- Characters


def _build_character_reference(directory):
    stoi = {character: token_id for token_id, character in enumerate(CHARACTERS)}
    return ReferenceTokenizer(
        directory,
        len(stoi),
        lambda text: [stoi[character] for character in text],
        lambda ids: "".join(CHARACTERS[token_id] for token_id in ids),
        can_encode_any_text=False,
    )


@_register_kind
def characters_meta(directory):
    itos = dict(enumerate(CHARACTERS))
    meta = {"vocab_size": len(itos), "itos": itos, "stoi": {character: i for i, character in itos.items()}}
    (directory / "meta.pkl").write_bytes(pickle.dumps(meta))
    return _build_character_reference(directory)


@_register_kind
def characters_list(directory):
    _write_json(directory / "characters.json", CHARACTERS)
    return _build_character_reference(directory)


# ---- SentencePiece


def _train_sentencepiece(path, size=90, **options):
    sentencepiece, model = peers.require_module("sentencepiece"), io.BytesIO()
    options |= {"vocab_size": size, "hard_vocab_limit": False, "character_coverage": 1.0}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, num_threads=1, minloglevel=2, **options
    )
    path.write_bytes(model.getvalue())
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    roles = {
        role: token_id for role in ("bos", "eos", "unk", "pad") if (token_id := getattr(tokenizer, f"{role}_id")()) >= 0
    }
    return ReferenceTokenizer(path.parent, len(tokenizer), tokenizer.encode, tokenizer.decode, roles=roles)


_LLAMA = {"model_type": "bpe", "byte_fallback": True, "size": 380}
_LLAMA |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@_register_kind
def sentencepiece_unigram(directory):
    return _train_sentencepiece(directory / "spiece.model")


@_register_kind
def sentencepiece_bpe(directory):
    return _train_sentencepiece(directory / "tokenizer.model", **_LLAMA)


@_register_kind
def sentencepiece_bpe_nfkc(directory):
    saved = _train_sentencepiece(directory / "spiece.model", 120, model_type="bpe", user_defined_symbols=["<sep>"])
    saved.added.append("<sep>")
    return saved


@_register_kind
def t5(directory):
    """As Japanese GPT-2s ship it."""
    _train_sentencepiece(directory / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    _write_json(directory / "tokenizer_config.json", {"tokenizer_class": "T5Tokenizer", "extra_ids": 3})
    return load_with_transformers(directory)


@_register_kind
def xlm_roberta(directory):
    _train_sentencepiece(directory / "sentencepiece.bpe.model")
    return load_with_transformers(directory, tokenizer_class="XLMRobertaTokenizer")


@_register_kind
def llama(directory):
    _train_sentencepiece(directory / "tokenizer.model", **_LLAMA)
    _write_json(directory / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True})
    return load_with_transformers(directory)


KINDS = list(_BUILDERS)
UNSUPPORTED_BY_GGUF = {  # with a value that the error names
    "bpe_prefix_space": "add_prefix_space",
    "bpe_stripping_tokens": "gets the ids",
    "bpe_lowercase": "Lowercase",
    "wordpiece_cased": "capitals",
    "sentencepiece_bpe_nfkc": "step",
    "llama": "gets the ids",
}
