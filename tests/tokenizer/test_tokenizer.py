"""A model's own tokenizer is carried into every output, and is never replaced by GPT-2's."""

import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo
from assertions import assert_contains_values, assert_error, assert_has_note, expect_error
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, train_tokenizer

WORDS = "the| the| quick|  |\n|\r\n|fox's|模型|权|🙂| café|123|I| am|\t|\x85|'ll".split("|")  # noqa: SIM905
TEXTS = ["".join(random.Random(seed).choices(WORDS, k=12)) for seed in range(100)]


def test_gpt2_tokenizer_matches_the_tokenizers_library(real_124m):
    tokenizers = peers.require_module("tokenizers")
    expected = tokenizers.ByteLevelBPETokenizer(str(real_124m / "encoder.json"), str(real_124m / "vocab.bpe"))
    actual = gpt2port.load_tokenizer(real_124m)
    assert [actual.encode(text) for text in TEXTS] == [expected.encode(text).ids for text in TEXTS]
    assert (actual.eot_token, actual.n_vocab, type(actual)) == (50256, 50257, peers.require_module("tiktoken").Encoding)


@pytest.mark.parametrize("layout", ["openai", "gptmodel", "hf", "build-nanogpt", "gguf", "llmc"])
def test_a_retrained_tokenizer_with_added_tokens_round_trips_through_any_layout(layout):
    transformers = peers.require_module("transformers")
    train_tokenizer("pair", special_tokens=["<s>", "<|endoftext|>"])
    expected = transformers.GPT2Tokenizer.from_pretrained("pair")
    expected.add_special_tokens({"pad_token": "<pad>"})
    expected.add_tokens(["gpt2port"])
    expected.save_pretrained(TinyGPT2(n_vocab=302).save_hf("hf"))

    output = gpt2port.convert("hf", "there/", to=layout).path
    actual = pickle.loads(pickle.dumps(gpt2port.load_tokenizer(output)))
    reloaded = transformers.AutoTokenizer.from_pretrained(gpt2port.convert(output, "back", to="hf").path)
    for text in [*TEXTS[:30], "a gpt2port<pad> fox<|endoftext|>"]:
        assert actual.encode(text, allowed_special="all") == reloaded.encode(text) == expected.encode(text)
        assert actual.decode(expected.encode(text)) == text
    assert actual.eot_token == reloaded.eos_token_id == 1


def test_crlf_and_bom_are_normalized(real_124m):
    directory = TinyGPT2(n_vocab=50257).save_tf("windows")
    for name in ("encoder.json", "vocab.bpe"):
        (directory / name).write_bytes(b"\xef\xbb\xbf" + (real_124m / name).read_bytes().replace(b"\n", b"\r\n"))
    run_cli("convert", directory, "--format", "tf", "-o", "clean")
    assert all(
        Path("clean", name).read_bytes() == (real_124m / name).read_bytes() for name in ("encoder.json", "vocab.bpe")
    )


def test_source_without_a_tokenizer_gets_gpt2s_without_downloading_weights(real_124m, server):
    files = {"vocab.json": "encoder.json", "merges.txt": "vocab.bpe"}
    server.repos["openai-community/gpt2"] = {
        "files": {hub: (real_124m / name).read_bytes() for hub, name in files.items()}
    }
    report = gpt2port.convert(TinyGPT2(n_vocab=50257).save_tf("bare"), "hf", to="hf")
    assert_has_note(report.notes, "tokenizer_assumed")
    assert peers.require_module("transformers").AutoTokenizer.from_pretrained("hf").encode("I am") == [40, 716]
    assert len(server.log) == 2


@pytest.mark.parametrize("layout", ["gptmodel", "hf"])
def test_local_source_converts_without_a_server(server, layout):
    report = gpt2port.convert(TinyGPT2(n_vocab=50257).save_tf("bare"), to=layout)
    assert report.verified and report.text is None and gpt2port.inspect(report.path).tokenizer.startswith("none")


def test_a_deleted_tokenizer_is_not_replaced_by_gpt2s(real_124m):
    directory = TinyGPT2(n_vocab=50257).save_hf("hf")
    ids = json.loads((real_124m / "encoder.json").read_bytes())
    (directory / "vocab.json").write_text(json.dumps({token: 50256 - token_id for token, token_id in ids.items()}))
    shutil.copy(real_124m / "vocab.bpe", directory / "merges.txt")
    run_cli("convert", directory, "--to", "hf", "-o", "out", "--no-verify")
    assert gpt2port.load_tokenizer("out").encode("I am") == [50256 - 40, 50256 - 716]
    for name in ("vocab.json", "merges.txt"):
        Path("out", name).unlink()
    run_cli("convert", "out", "-o", "later.pth")
    with expect_error("tokenizer_error", "later.pth"):
        gpt2port.load_tokenizer("later.pth")
    assert gpt2port.load_tokenizer("later.pth", tokenizer=directory).encode("I") == [50256 - 40]


@pytest.mark.parametrize(
    ("name", "data", "value"),
    [
        ("vocab.json", None, 101),
        ("vocab.json", b"{", "JSON"),
        ("vocab.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("merges.txt", b"#version: 0.2\nq z\n", "'q z'"),
        ("tokenizer.json", b'{"model": {"type": "WordPiece"}}', "'vocab'"),
    ],
)
def test_unusable_tokenizer_blocks_text_but_not_conversion(name, data, value):
    train_tokenizer(TinyGPT2(n_vocab=300 if data else 101).save_hf("hf"))
    if data:
        Path("hf", name).write_bytes(data)
    assert_contains_values(str(run_cli_expecting_error("generate", "hf", "I am")), value)
    assert_contains_values(str(run_cli_expecting_error("convert", "hf", "-o", "out.gguf")), value)
    for layout in ("hf", "gptmodel", "llmc"):
        if layout == "hf" and name == "vocab.json" and data:  # transformers would fail to parse the output's file
            assert_contains_values(str(run_cli_expecting_error("convert", "hf", "-o", "out/", "--to", layout)), value)
            continue
        report = gpt2port.convert("hf", f"out-{layout}/", to=layout)
        assert report.verified and report.text is None
        assert gpt2port.inspect(report.path).tokenizer != "none"


def test_extended_vocabulary_gets_gpt2s_tokenizer_only_on_request(real_124m):
    directory = TinyGPT2(n_vocab=50259).save_tf("extended")
    assert_error(run_cli_expecting_error("generate", directory, "I am"), "tokenizer_error", "--tokenizer 124M")
    assert gpt2port.load_tokenizer(directory, tokenizer="124M").decode([40, 50258]) == "I<|50258|>"


@pytest.mark.parametrize("layout", ["openai", "gguf"])
def test_the_roles_of_tokens_and_the_chat_template_round_trip(layout):
    transformers = peers.require_module("transformers")
    train_tokenizer("pair", special_tokens=["<s>", "<pad>", "<|endoftext|>"])
    expected = transformers.GPT2Tokenizer.from_pretrained(
        "pair", bos_token="<s>", pad_token="<pad>", add_bos_token=True
    )
    expected.chat_template = "{{ messages[0].content }}"
    expected.save_pretrained(TinyGPT2(n_vocab=300).save_hf("hf"))
    output = gpt2port.convert("hf", to=layout).path
    reloaded = transformers.AutoTokenizer.from_pretrained(gpt2port.convert(output, "back", to="hf").path)
    assert reloaded.encode("the fox") == expected.encode("the fox") and reloaded.encode("the fox")[0] == 0
    assert (reloaded.pad_token_id, reloaded.chat_template) == (1, expected.chat_template)


def test_standalone_file_uses_an_adjacent_vocabulary_only_if_it_matches():
    torch.save(TinyGPT2(n_vocab=300).build_book_model().state_dict(), "model.pth")
    Path("vocab.txt").write_text("a private word list")
    options = {"from_layout": "gptmodel", "n_head": 4, "to": "hf"}
    assert_has_note(gpt2port.convert("model.pth", "a", **options).notes, "adjacent_tokenizer_ignored", "vocab.txt")
    assert gpt2port.inspect("a").tokenizer == "none"
    expected = train_tokenizer(".")
    gpt2port.convert("model.pth", "b", **options)
    assert gpt2port.load_tokenizer("b").encode("the fox") == expected.encode("the fox").ids
    assert not list(Path().glob("*/vocab.txt"))


def test_an_unusable_tokenizer_replaces_no_file_without_force(tf_directory):
    (tf_directory / "vocab.txt").write_text("[UNK]")
    Path("out").mkdir()
    Path("out/vocab.txt").write_text("mine")
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "--format", "tf", "-o", "out"),
        "destination_conflict",
        "vocab.txt",
    )


def test_stop_ids_follow_a_tokenizer_that_replaces_the_sources():
    train_tokenizer(TinyGPT2(n_vocab=300).save_hf("old", eos_token_id=0, bos_token_id=0))
    train_tokenizer("new", special_tokens=["<pad>", "<s>", "<|endoftext|>"])
    gpt2port.convert("old", "out", to="hf", tokenizer="new")
    assert peers.require_module("transformers").GenerationConfig.from_pretrained("out").eos_token_id == 2


def test_word_list_next_to_a_sentencepiece_model_is_ignored():
    expected = tokenizer_zoo.save_tokenizer("sentencepiece_unigram", "source")
    TinyGPT2(n_vocab=expected.size).save_hf("source")
    Path("source/vocab.txt").write_text("apple\npear\n")
    gpt2port.convert("source", "out", to="hf")
    assert tokenizer_zoo.load_with_transformers("out").encode("the fox") == expected.encode("the fox")


@pytest.mark.parametrize("vocab_size", [200, 301, 50304])
def test_a_resized_embedding_gets_neither_the_old_tokenizer_nor_gpt2s(vocab_size):
    tiny = TinyGPT2(n_vocab=300)
    train_tokenizer(tiny.save_hf("source"))
    model = tiny.build_hf_model()
    gpt2port.load_into(model, "source")
    model.resize_token_embeddings(vocab_size, mean_resizing=False)
    assert_has_note(gpt2port.save(model, "out", to="hf").notes, "tokenizer_missing")
    assert not Path("out/vocab.json").exists()
