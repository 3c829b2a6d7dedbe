"""Above its memory budget, the model that verification runs reads its matrices from the checkpoint."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gpt2port
from gpt2port.runtime import model_builder
from gpt2port.source_loader import load_checkpoint
from models import TinyGPT2, extract_logits

pytestmark = pytest.mark.quick


@pytest.fixture(params=[0, 30_000], ids=["all streamed", "partly resident"])
def budget(request, monkeypatch):
    monkeypatch.setattr(model_builder, "MAX_RESIDENT_BYTES", request.param)
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("is_tied", [True, False])
def test_streamed_model_has_transformers_logits_within_the_budget(tiny, budget, dtype, is_tied):
    expected = tiny.build_hf_model(tie_word_embeddings=is_tied)
    expected.save_pretrained("source")
    model = model_builder.build_inference_model(load_checkpoint("source", {}), dtype)
    assert sum(parameter.nbytes for parameter in model.parameters() if parameter.dim() > 1) <= budget
    assert model(tiny.ids).dtype == dtype
    np.testing.assert_allclose(extract_logits(model(tiny.ids)), extract_logits(expected(tiny.ids)), atol=2e-4)


def test_verification_generates_transformers_greedy_ids(tiny, budget):
    ids = gpt2port.convert(tiny.save_hf("source"), "output.pth").verification.ids
    expected = tiny.build_hf_model().generate(torch.tensor([ids[:2]]), max_length=tiny.n_ctx, do_sample=False)
    assert ids == expected[0].tolist()


def test_evaluate_has_transformers_perplexity_over_several_vocabulary_blocks(budget):
    tiny = TinyGPT2(n_vocab=2500)
    loss = F.cross_entropy(torch.from_numpy(tiny.logits[:-1]), tiny.ids[0, 1:])
    assert gpt2port.evaluate(tiny.save_hf("source"), tiny.ids).perplexity == pytest.approx(math.exp(loss), rel=1e-4)


def test_calibration_and_its_check_run_on_a_streamed_model(tiny, budget):
    report = gpt2port.convert(tiny.save_character_tokenizer(tiny.save_hf("source")), "output.gguf", dtype="q8_0")
    assert "calibration_within_limit" in [check.code for check in report.verification.checks]
