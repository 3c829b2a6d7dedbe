"""The NumPy forward pass computes what transformers does."""

import tracemalloc

import numpy as np
import pytest

from gpt2port.model import reference
from gpt2port.model.config import ModelConfig
from gpt2port.model.reference import LogitDiff
from gpt2port.tensors import InMemoryTensor
from models import TinyGPT2, extract_logits

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("activation", "hf_activation"), [("tanh", "gelu_new"), ("exact", "gelu"), ("relu", "relu"), ("silu", "silu")]
)
def test_each_activation_gives_transformers_logits(tiny, activation, hf_activation):
    config = ModelConfig(**tiny.hparams, n_inner=4 * tiny.n_embd, n_out=tiny.n_vocab, activation=activation)
    variables = {name: InMemoryTensor(values) for name, values in tiny.variables.items()}
    expected = extract_logits(tiny.build_hf_model(activation_function=hf_activation)(tiny.ids))
    np.testing.assert_allclose(reference.compute_logits(variables, config, tiny.ids[0].tolist()), expected, atol=2e-5)


def test_a_long_context_gives_transformers_logits_without_a_dense_score_matrix():
    tiny = TinyGPT2(n_ctx=6000, n_embd=8, n_head=2, n_layer=1)
    config = ModelConfig(**tiny.hparams, n_inner=4 * tiny.n_embd, n_out=tiny.n_vocab)
    variables = {name: InMemoryTensor(values) for name, values in tiny.variables.items()}
    tracemalloc.start()
    try:
        logits = reference.compute_logits(variables, config, tiny.ids[0].tolist())
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * tiny.n_ctx**2
    np.testing.assert_allclose(logits, tiny.logits, atol=2e-5)


def test_a_nan_or_a_shape_mismatch_is_never_within_tolerance():
    logits = np.ones((3, 5), np.float32)
    assert LogitDiff.from_logits(logits[-1:], logits).is_within_tolerance
    assert not LogitDiff.from_logits(logits * np.nan, logits).is_within_tolerance
    assert not LogitDiff.from_logits(logits[:, :4], logits).is_within_tolerance
