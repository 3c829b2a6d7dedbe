"""Models with a task head in place of the LM head, or in addition to it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import gpt2port
import peers
from assertions import assert_has_note
from commands import run_cli
from models import extract_logits

VALUE_HEAD = {"v_head.summary.weight": torch.arange(32.0)[None], "v_head.summary.bias": torch.ones(1)}


@pytest.fixture
def value_head_directory(tiny):
    weights = tiny.save_character_tokenizer(tiny.save_hf("ppo")) / "model.safetensors"
    save_file(load_file(weights) | VALUE_HEAD, weights, {"format": "pt"})
    return weights.parent


@pytest.mark.parametrize(
    ("class_name", "outputs"),
    [
        ("GPT2DoubleHeadsModel", ["logits", "mc_logits"]),
        ("GPT2ForQuestionAnswering", ["start_logits", "end_logits"]),
        ("GPT2ForTokenClassification", ["logits"]),
    ],
)
def test_hf_to_hf_preserves_the_class_and_all_outputs(tiny, class_name, outputs):
    transformers, original = peers.require_module("transformers"), tiny.build_hf_model(class_name)
    original.save_pretrained("source")
    gpt2port.convert("source", "out", to="hf", format="pth", prove=True)
    assert transformers.AutoConfig.from_pretrained("out").architectures == [class_name]
    expected, actual = original(tiny.ids), getattr(transformers, class_name).from_pretrained("out")(tiny.ids)
    for output in outputs:
        torch.testing.assert_close(actual[output], expected[output])


def test_token_classifier_round_trips_through_gptmodel(tiny):
    original = tiny.build_hf_model("GPT2ForTokenClassification", id2label=dict(enumerate("OBI")))
    original.save_pretrained("source")
    gpt2port.convert("source", "book.pth")
    np.testing.assert_allclose(
        extract_logits(gpt2port.load("book.pth")(tiny.ids)), extract_logits(original(tiny.ids)), atol=2e-4
    )
    gpt2port.save(gpt2port.load("book.pth"), "out", to="hf")
    reloaded = peers.require_module("transformers").AutoModelForTokenClassification.from_pretrained("out")
    assert reloaded.config.id2label == dict(enumerate("OBI"))
    torch.testing.assert_close(reloaded(tiny.ids).logits, original(tiny.ids).logits)


@pytest.mark.parametrize("layout", ["gptmodel", "gguf", "openai"])
def test_extra_head_that_the_target_cannot_store_is_reported(tiny, value_head_directory, layout):
    report = gpt2port.convert(value_head_directory, to=layout)
    assert_has_note(report.notes, "extra_head_omitted", "v_head.summary.weight")
    tiny.assert_same_logits(gpt2port.load(report.path))
    assert "v_head.summary.weight" in run_cli("verify", report.path, "--against", value_head_directory).output


def test_hf_to_hf_preserves_a_value_head_unless_skipped(tiny, value_head_directory):
    assert gpt2port.inspect(value_head_directory).extra_heads == sorted(VALUE_HEAD)
    gpt2port.convert(value_head_directory, "kept", to="hf")
    written = load_file("kept/model.safetensors")
    assert all(torch.equal(written[name], tensor) for name, tensor in VALUE_HEAD.items())
    gpt2port.convert(value_head_directory, "skipped", to="hf", skip="v_head.*")
    assert load_file("skipped/model.safetensors").keys().isdisjoint(VALUE_HEAD)

    save_file(written | {"v_head.summary.bias": torch.zeros(1)}, "kept/model.safetensors")
    assert not gpt2port.diff(value_head_directory, "kept").identical
    assert "v_head" in run_cli("diff", value_head_directory, "kept", status=1).stdout
    with pytest.warns(UserWarning, match="v_head"):
        tiny.assert_same_logits(gpt2port.load(value_head_directory))


@pytest.mark.parametrize("wrapper", ["", "module."])
def test_value_head_outside_a_wrapped_model_is_detected(tiny, wrapper):
    state = {
        f"pretrained_model.{name}": tensor for name, tensor in tiny.build_hf_model().state_dict().items()
    } | VALUE_HEAD
    torch.save({wrapper + name: tensor for name, tensor in state.items()}, "ppo.pth")
    assert gpt2port.inspect("ppo.pth").layout == "hf"
    gpt2port.convert("ppo.pth", "out", to="hf", n_head=4, from_layout="hf")
    assert load_file(Path("out/model.safetensors")).keys() >= VALUE_HEAD.keys()
