"""Tokenizer objects as the `tokenizer` option, and tokenizers without a model as a source."""

import pickle
from pathlib import Path

import pytest
import tiktoken
from tiktoken_ext.openai_public import r50k_pat_str

import gpt2port
import peers
import tokenizer_zoo as zoo
from assertions import expect_error
from gpt2port.tokenizer.objects import serialize_tokenizer
from models import TinyGPT2, train_tokenizer

TEXTS = ["the quick brown fox", "  abc bcd abcd\n\naaaaa café 模型 it's ", "I am<|endoftext|> a FAN"]
BYTE_RANKS = {bytes([byte]): byte for byte in range(256)}


def save_and_reload(tokenizer):
    """Return what AutoTokenizer loads from a model that was saved with `tokenizer`."""
    gpt2port.save(TinyGPT2(n_vocab=512).build_hf_model(), "output", to="hf", tokenizer=tokenizer, verify=False)
    return peers.require_module("transformers").AutoTokenizer.from_pretrained("output")


def build_encoding(tokens, pat_str=r50k_pat_str):
    ranks = BYTE_RANKS | {token: 256 + index for index, token in enumerate(tokens)}
    return tiktoken.Encoding("test", pat_str=pat_str, mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 300})


@pytest.mark.quick
@pytest.mark.parametrize("is_wrapper", [False, True])
def test_tokenizers_object_is_saved(is_wrapper):
    wrapper = train_tokenizer("vocabulary")
    reloaded = save_and_reload(
        wrapper if is_wrapper else peers.require_module("tokenizers").Tokenizer.from_str(wrapper.to_str())
    )
    assert reloaded(TEXTS).input_ids == [wrapper.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize("has_custom_normalizer", [False, True])
def test_transformers_object_is_saved_with_its_runtime_changes(has_custom_normalizer):
    tokenizer = peers.require_module("transformers").GPT2Tokenizer.from_pretrained(
        zoo.save_tokenizer("bpe_pair", "vocabulary").directory
    )
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.padding_side, tokenizer.chat_template = "left", zoo.CHAT_TEMPLATE
    if has_custom_normalizer:
        tokenizer.backend_tokenizer.normalizer = peers.require_module("tokenizers").normalizers.Lowercase()
    expected_ids = tokenizer(TEXTS, padding=True).input_ids
    backend_before = tokenizer.backend_tokenizer.to_str()
    reloaded = save_and_reload(tokenizer)
    assert reloaded(TEXTS, padding=True).input_ids == expected_ids
    assert reloaded.chat_template == zoo.CHAT_TEMPLATE
    assert tokenizer.backend_tokenizer.to_str() == backend_before


def test_sentencepiece_object_is_saved():
    model_path = next(zoo.save_tokenizer("sentencepiece_unigram", "vocabulary").directory.glob("*.model"))
    processor = peers.require_module("sentencepiece").SentencePieceProcessor(str(model_path))
    assert save_and_reload(processor)(TEXTS[0]).input_ids == processor.encode(TEXTS[0])


@pytest.mark.quick
def test_tiktoken_object_is_saved_with_equivalent_merges():
    # `abc` has two possible splits, and `aaaa` has a lower rank than its parts.
    encoding = build_encoding([b"bc", b"ab", b"abc", b"aaaa", b"aa", b"cd", b"abcd", b" a", b"he", b"the"])
    assert save_and_reload(encoding)(TEXTS).input_ids == encoding.encode_batch(TEXTS, allowed_special="all")


def test_tiktoken_encoding_of_gpt2_gives_openais_files(real_124m):
    encoding = pickle.loads(pickle.dumps(gpt2port.load_tokenizer("124M")))  # only tiktoken's own fields remain
    files = serialize_tokenizer(encoding).files
    assert files["merges.txt"] == (real_124m / "vocab.bpe").read_bytes()
    assert files["vocab.json"] == (real_124m / "encoder.json").read_bytes()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("tokenizer", "code", "value"),
    [
        (build_encoding([], r"\S+|\s+"), "tokenizer_error", "pat_str"),
        (build_encoding([b"xyz"]), "tokenizer_error", "b'xyz'"),
        (3.5, "invalid_option", "float"),
    ],
)
def test_object_without_an_exact_serialization_is_rejected(tokenizer, code, value):
    with expect_error(code, value):
        save_and_reload(tokenizer)


@pytest.mark.parametrize("kind", ["bpe_pair", "bpe_bos", "wordpiece"])
def test_tokenizer_directory_is_loaded_and_the_result_is_accepted(kind):
    expected = zoo.save_tokenizer(kind, "vocabulary")
    loaded = gpt2port.load_tokenizer("vocabulary")
    assert loaded.encode(TEXTS[0]) == expected.encode_prompt(TEXTS[0])
    assert save_and_reload(loaded)(TEXTS[0]).input_ids == expected.encode(TEXTS[0])
    evaluation = gpt2port.evaluate(TinyGPT2(n_vocab=512).build_hf_model(), TEXTS[0], tokenizer=loaded)
    assert evaluation.tokens == len(expected.encode_prompt(TEXTS[0])) - 1


@pytest.mark.quick
def test_tokenizer_file_is_loaded_under_any_name():
    trained = train_tokenizer("vocabulary")
    trained.save("custom.json")
    assert gpt2port.load_tokenizer("custom.json").encode(TEXTS[0]) == trained.encode(TEXTS[0]).ids
    Path("empty").mkdir()
    with expect_error("source_not_found", "empty"):
        gpt2port.load_tokenizer("empty")


@pytest.mark.quick
def test_tokenizer_repository_without_weights_is_loaded(server):
    trained = train_tokenizer("vocabulary")
    server.host_repo("owner/tokenizer", Path("vocabulary"))
    assert gpt2port.load_tokenizer("hf://owner/tokenizer").encode(TEXTS[0]) == trained.encode(TEXTS[0]).ids


@pytest.mark.quick
def test_encoding_pickled_by_an_earlier_release_loads():
    encoding = pickle.loads(
        b"\x80\x04\x95\xac\x00\x00\x00\x00\x00\x00\x00\x8c\x1bgpt2port.tokenizer.encoding\x94\x8c\x08Encoding\x94\x93"
        b"\x94\x8c\x1cgpt2port.tokenizer.tokenizer\x94\x8c\tTokenizer\x94\x93\x94)\x81\x94}\x94(\x8c\x05files\x94}\x94"
        b'\x8c\x0fcharacters.json\x94C\n["a", "b"]\x94s\x8c\x06origin\x94\x8c\x06source\x94\x8c\x05paths\x94)ubK\x03'
        b"\x86\x94R\x94."
    )
    assert (encoding.encode("ba"), encoding.n_vocab) == ([1, 0], 3)
