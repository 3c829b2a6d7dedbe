"""The proof in Ollama, for a model that can choose a vocabulary padding id."""

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo
from gpt2port.model.releases import PROMPT
from models import TinyGPT2


@pytest.mark.parametrize("token_count", [0, 3])
def test_the_tokens_before_a_padding_id_are_compared(token_count):
    peers.require_program("ollama")
    tokenizer = tokenizer_zoo.save_tokenizer("bpe_pair", "source")
    model = TinyGPT2(n_vocab=tokenizer.size + 4, n_ctx=64).build_hf_model(tie_word_embeddings=False, **tokenizer.config)
    (word_id,) = tokenizer.encode("a")
    first_position = len(tokenizer.encode_prompt(PROMPT)) - 1
    with torch.no_grad():  # the position alone selects the token: "a", and after `token_count` of them a padding id
        model.transformer.ln_f.weight[:2] = 1
        model.transformer.wpe.weight[: first_position + token_count, 0] = 1000
        model.transformer.wpe.weight[first_position + token_count :, 1] = 1000
        model.lm_head.weight[word_id, :2] = torch.tensor([10, 5])
        model.lm_head.weight[tokenizer.size + 1, 1] = 10
    model.save_pretrained("source")
    proof = gpt2port.convert("source", "out", to="ollama", prove=True).verification.checks[-1]
    assert proof.status == "passed"
    assert (f"the same {token_count} greedy tokens" if token_count else "it runs") in proof.detail
