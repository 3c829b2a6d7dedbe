"""gpt2_tokenizer.bin, read as llm.c reads it: 256 numbers, then a length and the bytes of each token."""

import io
import struct
from pathlib import Path

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, train_tokenizer


def read_tokenizer_file(path="gpt2_tokenizer.bin"):
    file = io.BytesIO(Path(path).read_bytes())
    magic, version, token_count, start_id, *padding = struct.unpack("<256I", file.read(1024))
    assert (magic, version) == (20240328, 2) and not any(padding)
    tokens = [file.read(file.read(1)[0]) for _ in range(token_count)]
    assert all(tokens) and not file.read()
    return tokens, start_id


def test_gpt2s_tokens_are_those_of_transformers(real_124m):
    gpt2port.convert(real_124m, "gpt2_124M.bin", to="llmc", verify=False)
    tokens, start_id = read_tokenizer_file()
    tokenizer = peers.require_module("transformers").AutoTokenizer.from_pretrained("openai-community/gpt2")
    assert (len(tokens), start_id) == (50257, 50256)
    assert [token.decode(errors="replace") for token in tokens] == [
        tokenizer.decode([token_id]) for token_id in range(50257)
    ]


def test_retrained_tokenizer_decodes_text_and_starts_from_its_eos_token():
    tokenizer = train_tokenizer(TinyGPT2(n_vocab=304).save_hf("source"))
    gpt2port.convert("source", "out/model.bin", to="llmc")
    tokens, start_id = read_tokenizer_file("out/gpt2_tokenizer.bin")
    text = "the naïve fox 模型"
    assert b"".join(tokens[token_id] for token_id in tokenizer.encode(text).ids).decode() == text
    assert (len(tokens), start_id) == (304, tokenizer.token_to_id("<|endoftext|>"))
    assert gpt2port.inspect("out").layout == "llmc"  # the tokenizer is not detected as a second model


def test_wordpiece_tokens_include_their_leading_spaces():
    source = TinyGPT2(n_vocab=8).save_hf("source")
    (source / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nthe\nfox\n##es\n")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    gpt2port.convert(source, "model.bin", to="llmc")
    assert b"".join(read_tokenizer_file()[0][5:]) == b" the foxes"


def test_models_in_one_directory_share_the_file_only_if_it_is_identical(tiny):
    tiny.save_character_tokenizer(tiny.save_hf("letters"))
    run_cli("convert", "letters", "-o", "first.bin", "--to", "llmc")
    run_cli("convert", "letters", "-o", "second.bin", "--to", "llmc")
    assert read_tokenizer_file()[0][:3] == [b" ", b"!", b'"']
    train_tokenizer(TinyGPT2(n_vocab=300).save_hf("other"))
    assert_error(
        run_cli_expecting_error("convert", "other", "-o", "third.bin", "--to", "llmc"),
        "destination_conflict",
        "gpt2_tokenizer.bin",
    )
