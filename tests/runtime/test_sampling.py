"""Token sampling: top-k and top-p sets, frequencies, presets and edge values."""

import math
import random
from collections import Counter

import pytest
import torch

from assertions import expect_error
from gpt2port import generate
from gpt2port.runtime.sampling import sample_tokens
from gpt2port.runtime.strategy import PRESETS, DecodingStrategy

pytestmark = pytest.mark.quick

PROBABILITIES = [0.5, 0.3, 0.15, 0.05]


class ConstantModel(torch.nn.Module):
    """Returns the same logits for any input."""

    def __init__(self, logits):
        super().__init__()
        self.logits = torch.as_tensor(logits)

    def forward(self, idx):
        return self.logits.expand(*idx.shape, -1)


def measure_distribution(logits, steps=2000, **options):
    """Return the fraction of [0, 1) that maps to each token, on a uniform grid that includes both endpoints."""
    uniforms = [0.0, *((i + 0.5) / steps for i in range(steps)), math.nextafter(1, 0)]
    tokens = sample_tokens(
        torch.as_tensor(logits).expand(len(uniforms), -1), DecodingStrategy.from_options(**options), uniforms
    )
    return {token: count / len(uniforms) for token, count in Counter(tokens[:, 0].tolist()).items()}


def compute_expected_distribution(logits, temperature, top_k, top_p):
    ranked = sorted(range(len(logits)), key=lambda token: -logits[token])[:top_k]
    weights = {token: math.exp(logits[token] / temperature) for token in ranked}
    kept = {}
    for token in ranked:
        kept[token] = weights[token]
        if top_p is not None and sum(kept.values()) >= top_p * sum(weights.values()):
            break
    return {token: weight / sum(kept.values()) for token, weight in kept.items()}


@pytest.mark.parametrize(("top_p", "kept"), [(0, 1), (0.5, 1), (0.51, 2), (0.6, 2), (0.8, 2), (0.95, 3), (1, 4)])
def test_top_p_keeps_the_smallest_set_that_reaches_p(top_p, kept):
    assert set(measure_distribution(torch.tensor(PROBABILITIES).log(), top_p=top_p)) == set(range(kept))


@pytest.mark.parametrize(("top_k", "kept"), [(1, 1), (3, 3), (4, 4), (10**6, 4), (0, 4)])
def test_top_k_keeps_k_tokens(top_k, kept):
    assert set(measure_distribution(torch.tensor(PROBABILITIES).log(), top_k=top_k)) == set(range(kept))


@pytest.mark.parametrize("seed", range(40))
def test_combined_options_follow_the_definition_with_ties(seed):
    rng = random.Random(seed)
    logits = [rng.randint(-4, 4) / 4 for _ in range(rng.randint(1, 20))]
    options = {
        "temperature": rng.uniform(0.6, 2),
        "top_k": rng.choice([None, rng.randint(1, 25)]),
        "top_p": rng.choice([None, rng.random()]),
    }
    assert measure_distribution(logits, **options) == pytest.approx(
        compute_expected_distribution(logits, **options), abs=0.002
    )


def test_sampled_frequencies_fit_the_distribution():
    logits = [0.3, -1.0, 1.2, 0.0, 0.9, -3.0, 0.5]
    options = {"temperature": 0.8, "top_k": 6, "top_p": 0.93}
    counts = Counter(generate(ConstantModel(logits), [[0]] * 100, 100, seed=0, **options)[:, 1:].flatten().tolist())
    expected = {
        token: 10_000 * probability for token, probability in compute_expected_distribution(logits, **options).items()
    }
    assert counts.keys() == expected.keys() == {0, 2, 3, 4, 6}
    chi_squared = sum((counts[token] - count) ** 2 / count for token, count in expected.items())
    assert chi_squared < 18.47  # p = 0.001 at four degrees of freedom


@pytest.mark.parametrize("temperature", [0, 1e-8, 1e-300])
def test_near_zero_temperature_is_greedy(temperature):
    assert measure_distribution([-100.001, -100.0, -3e38, -math.inf], temperature=temperature) == {1: 1}


def test_huge_temperature_is_uniform_over_finite_logits():
    assert measure_distribution([5.0, -math.inf, -50.0], temperature=1e300) == pytest.approx(
        {0: 0.5, 2: 0.5}, abs=0.002
    )


@pytest.mark.parametrize("options", [{}, {"top_k": 1}, {"top_p": 0}, {"temperature": 0, "top_k": 3}])
def test_tie_selects_the_lower_id(options):
    assert measure_distribution([0.0, 2.0, 2.0, 2.0], **options) == {1: 1}


@pytest.mark.parametrize("logits", [[0.0, math.nan], [0.0, math.inf], [-math.inf, -math.inf]])
@pytest.mark.parametrize("options", [{}, {"top_p": 0.9}, {"num_beams": 2}])
def test_non_finite_logits_are_rejected(logits, options):
    with expect_error("non_finite_value", "NaN"):
        generate(ConstantModel(logits), [[0]], 1, **options)


@pytest.mark.parametrize("options", [{}, {"temperature": 2.0}, {"top_k": 50304}, {"num_beams": 2}])
def test_only_n_tokens_excludes_high_ids(options):
    logits = torch.zeros(50304)
    logits[50256:] = torch.tensor([50.0] + [100.0] * 47)
    assert generate(ConstantModel(logits), [[0]], 3, seed=0, **options)[0, 1:].min() > 50256
    assert generate(ConstantModel(logits), [[0]], 1, seed=0, n_tokens=50258, **options).tolist() == [[0, 50257]]


def test_raising_num_samples_preserves_the_first_sample():
    model = ConstantModel(torch.zeros(1000))
    single_samples = generate(model, [[1], [2]], 5, temperature=1, seed=0).tolist()
    triple_samples = generate(model, [[1], [2]], 5, num_samples=3, seed=0).tolist()
    assert triple_samples[::3] == single_samples
    assert [row[0] for row in triple_samples] == [1, 1, 1, 2, 2, 2]
    assert len({tuple(row[1:]) for row in triple_samples}) == 6
    assert generate(model, [[1], [2]], 5, num_samples=3, seed=0, batch_size=2).tolist() == triple_samples


def test_seed_is_reproducible_and_preserves_global_rng_state():
    model = ConstantModel(torch.zeros(1000))
    states = torch.get_rng_state(), random.getstate()
    first, again, other = (generate(model, [[0], [0]], 10, temperature=1, seed=seed) for seed in (7, 7, 8))
    generate(model, [[0]], 1)
    assert torch.equal(first, again)
    assert len({tuple(row) for row in [*first.tolist(), *other.tolist()]}) == 4
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_sampling_without_a_seed_follows_torch_manual_seed():
    def generate_sample():
        return generate(ConstantModel(torch.zeros(1000)), [[0]], 10, temperature=1).tolist()

    torch.manual_seed(123)
    first, second = generate_sample(), generate_sample()
    torch.manual_seed(123)
    assert generate_sample() == first != second


def test_temperature_defaults_to_one_only_with_top_k_or_top_p():
    assert [DecodingStrategy.from_options(**o).temperature for o in [{}, {"top_k": 5}, {"top_p": 0.5}]] == [0, 1, 1]


def test_explicit_option_overrides_one_preset_field():
    story = PRESETS["story"]
    assert DecodingStrategy.from_options(preset="story") == story
    assert DecodingStrategy.from_options(preset="story", top_k=7) == DecodingStrategy(story.temperature, 7, story.top_p)
    assert DecodingStrategy.from_options(preset="story", temperature=0).temperature == 0
    assert DecodingStrategy.from_options(preset="story", top_k=0, top_p=1) == DecodingStrategy(story.temperature)


@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_samples_with_its_values(preset):
    logits = torch.linspace(0, -3, 200).tolist()
    values = PRESETS[preset]
    expected = compute_expected_distribution(logits, values.temperature, values.top_k, values.top_p)
    assert measure_distribution(logits, preset=preset) == pytest.approx(expected, abs=0.002)


@pytest.mark.parametrize(
    ("options", "code", "values"),
    [
        ({"temperature": -1}, "invalid_option", ["temperature", "-1"]),
        ({"temperature": math.nan}, "invalid_option", ["temperature", "nan"]),
        ({"temperature": math.inf}, "invalid_option", ["temperature", "inf"]),
        ({"top_k": -1}, "invalid_option", ["top_k", "-1"]),
        ({"top_k": 0.9}, "invalid_option", ["top_k", 0.9]),
        ({"top_p": 1.5}, "invalid_option", ["top_p", 1.5]),
        ({"top_p": -0.1}, "invalid_option", ["top_p", -0.1]),
        ({"num_beams": 0}, "invalid_option", ["num_beams", 0]),
        ({"num_beams": 2, "top_k": 5}, "invalid_option", ["num_beams", "top_k"]),
        ({"preset": "novel"}, "invalid_option", ["novel", "qa", "code"]),
        ({"repetition_penalty": 0}, "invalid_option", ["repetition_penalty", 0]),
        ({"no_repeat_ngram_size": -1}, "invalid_option", ["no_repeat_ngram_size", "-1"]),
        ({"no_repeat_ngram_size": 1.5}, "invalid_option", ["no_repeat_ngram_size", 1.5]),
        ({"num_samples": 0}, "invalid_option", ["num_samples", 0]),
        ({"num_samples": 10_001}, "limit_exceeded", ["num_samples", 10_001, 10_000]),
        ({"num_samples": 2, "temperature": 0}, "invalid_option", ["temperature=0.8", "num_beams=2"]),
        ({"num_samples": 3, "num_beams": 2}, "invalid_option", [2, "num_beams=3"]),
        ({"num_samples": 3, "num_beams": 3}, "invalid_option", [3, "num_samples"]),
        ({"stop": "."}, "missing_option", ["stop", "tokenizer="]),
        ({"stop": [""]}, "invalid_option", ["stop", "''"]),
        ({"stop": 13}, "invalid_option", ["stop", 13, "eos_id"]),
        ({"stop": ".", "tokenizer": "124M"}, "invalid_option", ["'124M'", "tokenizer="]),
        ({"seed": "1"}, "invalid_option", ["seed", "'1'"]),
    ],
    ids=str,
)
def test_invalid_option_is_rejected(options, code, values):
    with expect_error(code, *values):
        generate(ConstantModel([0.0, 1.0]), [[0]], 1, **options)
