"""state_dict returns tensors that the layout's own class loads strictly."""

import pytest
import torch

import gpt2port
from models import TinyGPT2

OTHER_MODEL = TinyGPT2(seed=9)


@pytest.mark.parametrize(
    ("layout", "build_model"),
    [
        ("gptmodel", OTHER_MODEL.build_book_model),
        ("gptmodel-fast", lambda: OTHER_MODEL.build_book_model("GPTModelFast")),
        ("gptmodel-kv", lambda: OTHER_MODEL.build_book_model(chapter="kv_cache.gpt2")),
        ("hf", OTHER_MODEL.build_hf_model),
    ],
)
def test_reference_class_loads_state_dict(tiny, layout, build_model):
    state, model = gpt2port.state_dict(tiny.save_hf("source"), layout), build_model()
    model.load_state_dict(state)
    tiny.assert_same_logits(model)
    assert all(tensor.is_contiguous() for tensor in state.values())
    assert len({tensor.data_ptr() for tensor in state.values()}) == len(state)


def test_cast_matches_torch(tiny):
    state = gpt2port.state_dict(tiny.save_hf("source"), "hf", dtype=torch.bfloat16)
    torch.testing.assert_close(state, dict(tiny.build_hf_model().bfloat16().state_dict()), atol=0, rtol=0)
