"""repetition_penalty and no_repeat_ngram_size, compared with transformers."""

import random

import pytest
import torch

import gpt2port
import models
import peers
from assertions import expect_error
from gpt2port.runtime.generation import complete
from gpt2port.runtime.sampling import apply_repetition_penalty
from gpt2port.runtime.strategy import DecodingStrategy


@pytest.mark.parametrize("seed", range(14))
def test_greedy_and_beam_search_match_transformers(seed):
    rng = random.Random(seed)
    tiny = models.TinyGPT2(seed, n_vocab=40, n_ctx=32)
    hf, model = tiny.build_hf_model(), gpt2port.load(tiny.save_hf("source"))
    prompts = [[rng.randrange(1, 5) for _ in range(rng.randint(1, 8))] for _ in range(3)]
    num_beams, max_new_tokens = rng.choice([1, 1, 2, 4]), rng.randint(2, 20)
    num_samples, eos_id = rng.randint(1, num_beams), rng.randrange(5, 40)
    options = {
        "repetition_penalty": rng.choice([0.7, 1.0, 1.2, 2.0]),
        "no_repeat_ngram_size": rng.randint(0, 3),
        "num_beams": num_beams,
    }
    expected = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        stop_options = {"max_new_tokens": max_new_tokens, "eos_token_id": eos_id, "pad_token_id": eos_id}
        rows = hf.generate(
            ids, attention_mask=torch.ones_like(ids), num_return_sequences=num_samples, **stop_options, **options
        )
        expected += [row[: [*row, eos_id].index(eos_id)] for row in rows[:, len(prompt) :].tolist()]
    actual = complete(model, prompts, max_new_tokens, eos_id=eos_id, num_samples=num_samples, **options)
    assert [row.ids for row in actual] == expected

    row, start = actual[0], len(prompts[0])
    logprobs = hf(torch.tensor([prompts[0] + row.ids])).logits[0, start - 1 : -1].log_softmax(-1)
    assert row.logprobs == pytest.approx(logprobs[range(len(row.ids)), row.ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("ngram_size", [1, 2, 3, 12, 13, 14])
def test_penalized_scores_match_transformers(ngram_size):
    transformers = peers.require_module("transformers")
    generator = torch.Generator().manual_seed(ngram_size)
    ids, scores = torch.randint(3, (50, 12), generator=generator), torch.randn(50, 6, generator=generator)
    ids[0] = 1
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.3)(ids, scores)
    expected = transformers.NoRepeatNGramLogitsProcessor(ngram_size)(ids, expected)
    strategy = DecodingStrategy(repetition_penalty=1.3, no_repeat_ngram_size=ngram_size)
    assert torch.equal(apply_repetition_penalty(scores, ids.tolist(), strategy), expected)


@pytest.mark.quick
@pytest.mark.parametrize("num_beams", [1, 2])
def test_banning_every_token_raises_an_error(tiny, num_beams):
    model = models.randomize_parameters(gpt2port.GPTModel(tiny.cfg | {"n_tokens": 4}))
    options = {"no_repeat_ngram_size": 1, "repetition_penalty": 1.1, "num_beams": num_beams}
    assert sorted(gpt2port.generate(model, [[9]], 4, **options)[0].tolist()) == [0, 1, 2, 3, 9]
    with expect_error("invalid_option", "no_repeat_ngram_size", "max_new_tokens"):
        gpt2port.generate(model, [[9]], 5, **options)
