"""Beam search against transformers, and against exhaustive search."""

import itertools
import random

import pytest
import torch

import gpt2port
import models
from gpt2port.runtime.generation import complete


@pytest.mark.parametrize("seed", range(12))
def test_beam_search_matches_transformers_with_and_without_eos(seed):
    rng = random.Random(seed)
    tiny = models.TinyGPT2(seed, n_vocab=rng.choice([12, 40]), n_ctx=32)
    hf, model = tiny.build_hf_model(), gpt2port.load(tiny.save_hf("source"))
    prompts = [[rng.randrange(12) for _ in range(rng.randint(1, 8))] for _ in range(3)]
    num_beams, max_new_tokens = rng.randint(2, 5), rng.randint(1, 16)
    likely_id = gpt2port.generate(model, prompts[:1], 3)[0, -1].item()
    eos_id = rng.choice([None, likely_id, likely_id, rng.randrange(12)])
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        mask = torch.ones_like(ids)
        ids = hf.generate(
            ids, attention_mask=mask, max_new_tokens=max_new_tokens, num_beams=num_beams, eos_token_id=eos_id
        )
        expected.append(ids[0, len(prompt) :].tolist())
    for module, options in [(model, {}), (model, {"cuda_graph": True}), (hf, {})]:
        actual = complete(module, prompts, max_new_tokens, num_beams=num_beams, eos_id=eos_id, **options)
        assert [row.ids + [eos_id] * row.reached_eos for row in actual] == expected


def test_num_beams_above_vocab_size_finds_the_most_likely_sequence():
    tiny = models.TinyGPT2(n_vocab=4)
    all_sequences = torch.tensor([[1, *ids] for ids in itertools.product(range(4), repeat=4)])
    logprobs = (
        tiny.build_hf_model()(all_sequences)
        .logits[:, :-1]
        .log_softmax(-1)
        .gather(2, all_sequences[:, 1:, None])[..., 0]
    )
    best = logprobs.sum(1).argmax()
    [actual] = complete(gpt2port.load(tiny.save_hf("source")), [[1]], 4, num_beams=64)
    assert actual.ids == all_sequences[best, 1:].tolist()
    assert actual.logprobs == pytest.approx(logprobs[best].tolist(), abs=1e-4)


def test_beam_search_past_the_context_matches_uncached_decoding(tiny):
    model, prompts = gpt2port.load(tiny.save_hf("source")), [[1], [2] * 12, [3] * 20]
    actual, expected = (
        gpt2port.generate(module, prompts, 20, num_beams=3) for module in (model, tiny.build_hf_model())
    )
    assert torch.equal(actual, expected)
