"""The diagnosis of a tokenizer that has more ids than the embedding has rows."""

import pytest

import gpt2port
import peers
from assertions import expect_error
from models import TinyGPT2, train_tokenizer

pytestmark = pytest.mark.quick


def test_tokens_added_without_resizing_the_embedding_are_named():
    train_tokenizer("source")
    tokenizer = peers.require_module("transformers").GPT2Tokenizer.from_pretrained("source")
    TinyGPT2(n_vocab=len(tokenizer)).save_hf("source")
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.add_tokens(["<user>"])
    tokenizer.save_pretrained("source")

    with expect_error("tokenizer_error", "[PAD]", "<user>", 300, "resize_token_embeddings(302)") as caught:
        gpt2port.convert("source", "model.gguf")
    assert "tokenizer=" not in str(caught.value)


def test_a_tokenizer_with_a_larger_base_vocabulary_is_named_as_the_cause(tiny):
    train_tokenizer(tiny.save_hf("source"))
    with expect_error("tokenizer_error", 300, tiny.n_vocab, "tokenizer=") as caught:
        gpt2port.convert("source", "model.gguf")
    assert "resize_token_embeddings" not in str(caught.value)
