"""A state dict that contains a pruned or parametrized weight."""

import numpy as np
import pytest
import torch
from torch.nn.utils import parametrizations, prune

import gpt2port
from assertions import expect_error
from models import extract_logits

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("ignore::FutureWarning")]


def save_reparametrized_model(tiny, reparametrize):
    model = tiny.build_book_model()
    reparametrize(model.trf_blocks[0].att.out_proj)
    torch.save(model.state_dict(), "model.pth")
    return model


@pytest.mark.parametrize(
    "reparametrize", [lambda layer: prune.l1_unstructured(layer, "weight", 0.5), torch.nn.utils.weight_norm]
)
def test_effective_weight_is_computed_if_the_names_determine_it(tiny, reparametrize):
    expected = extract_logits(save_reparametrized_model(tiny, reparametrize)(tiny.ids))
    actual = extract_logits(gpt2port.load("model.pth", n_head=4, from_layout="gptmodel")(tiny.ids))
    np.testing.assert_allclose(actual, expected, atol=2e-4)


@pytest.mark.parametrize("reparametrize", [parametrizations.weight_norm, torch.nn.utils.spectral_norm])
def test_any_other_parametrization_is_unsupported(tiny, reparametrize):
    save_reparametrized_model(tiny, reparametrize)
    with expect_error("unsupported_model", "trf_blocks.0.att.out_proj", "gpt2port.save"):
        gpt2port.load("model.pth")
