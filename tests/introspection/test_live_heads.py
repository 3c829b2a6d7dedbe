"""Live models with a head other than the LM head, or in addition to it."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import gpt2port
import peers
from assertions import assert_has_note, expect_error
from models import TinyGPT2, randomize_parameters

OUTPUTS = {
    "GPT2DoubleHeadsModel": ["logits", "mc_logits"],
    "GPT2ForQuestionAnswering": ["start_logits", "end_logits"],
    "GPT2ForTokenClassification": ["logits"],
}


class WithValueHead(nn.Module):
    """It has the names and the outputs of TRL's wrapper."""

    def __init__(self, tiny, output_size=1):
        super().__init__()
        self.pretrained_model = tiny.build_hf_model(resid_pdrop=0.25)
        self.v_head = randomize_parameters(nn.ModuleDict({"summary": nn.Linear(tiny.n_embd, output_size)}), tiny.seed)

    def forward(self, ids):
        output = self.pretrained_model(ids, output_hidden_states=True)
        return output.logits, None, self.v_head.summary(output.hidden_states[-1]).squeeze(-1)


@pytest.mark.parametrize("architecture", OUTPUTS)
def test_a_model_keeps_its_class_and_its_outputs_through_save_and_load_into(tiny, architecture):
    transformers, original = peers.require_module("transformers"), tiny.build_hf_model(architecture)
    assert gpt2port.save(original, "out", to="hf").verification.ok
    assert transformers.AutoConfig.from_pretrained("out").architectures == [architecture]
    loaded = TinyGPT2(seed=5).build_hf_model(architecture)
    gpt2port.load_into(loaded, "out")
    for model in (getattr(transformers, architecture).from_pretrained("out"), loaded):
        for output in OUTPUTS[architecture]:
            torch.testing.assert_close(model(tiny.ids)[output], original(tiny.ids)[output])


def test_a_value_head_is_saved_and_loaded(tiny):
    original, loaded = WithValueHead(tiny), WithValueHead(TinyGPT2(seed=5))
    gpt2port.save(original, "out", to="hf")
    assert torch.equal(load_file("out/model.safetensors")["v_head.summary.weight"], original.v_head.summary.weight)
    assert peers.require_module("transformers").AutoConfig.from_pretrained("out").resid_pdrop == 0.25
    gpt2port.load_into(loaded, "out")
    torch.testing.assert_close(loaded(tiny.ids)[2], original(tiny.ids)[2])
    with expect_error("layout_mismatch", "v_head.summary", "skip="):
        gpt2port.load_into(WithValueHead(tiny, output_size=2), "out")
    assert_has_note(gpt2port.load_into(tiny.build_hf_model(), "out").notes, "extra_head_omitted", "v_head")


def test_a_target_that_cannot_hold_the_head_lists_it(tiny):
    notes = gpt2port.save(WithValueHead(tiny), "out.pth").notes
    assert_has_note(notes, "extra_head_omitted", "v_head")
    tiny.assert_same_logits(gpt2port.load("out.pth"))
