"""A model is a classifier because its file says so, whatever its number of labels is."""

import numpy as np
import pytest

import gpt2port
import peers
from assertions import expect_error
from models import extract_logits

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("class_name", ["GPT2ForSequenceClassification", "GPT2ForTokenClassification"])
@pytest.mark.parametrize("label_count", [60, 101, 150])
def test_a_classifier_keeps_its_class_through_another_layout(tiny, class_name, label_count):
    model = tiny.build_hf_model(class_name, num_labels=label_count)
    model.save_pretrained("source")
    gpt2port.convert("source", "book.pth")
    gpt2port.convert("book.pth", "output", to="hf")
    output = getattr(peers.require_module("transformers"), class_name).from_pretrained("output")
    assert output.config.architectures == [class_name]
    np.testing.assert_allclose(extract_logits(output(tiny.ids)), extract_logits(model(tiny.ids)), atol=1e-5)
    assert gpt2port.load("book.pth").cfg["num_classes"] == label_count
    with expect_error("incompatible_target", "classifier"):
        gpt2port.convert("source", "unsupported", to="nanogpt", activation="exact")
