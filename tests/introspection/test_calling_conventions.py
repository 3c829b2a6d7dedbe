"""Correct GPT-2s with an unusual calling convention or opaque operations work in all four functions."""

import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.jit._script import script  # `torch.jit.script`, in the versions of torch that have that name

import classes
import gpt2port
import peers
from assertions import assert_has_note, expect_error
from classes import Fused
from models import TinyGPT2, randomize_parameters

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def tiny():
    """The comparison covers every id, and a wrong call makes the probe try every head count, so both are small."""
    return TinyGPT2(n_vocab=28, n_embd=8, n_head=2)


@script
def scripted_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


library = sys.modules["scripted_library"] = ModuleType("scripted_library")  # code in a Python module is not copied
library.gelu = scripted_gelu


class CustomMlp(Fused):
    def forward(self, ids):
        x = self.token(ids) + self.positions(ids.shape[1])
        for layer in self.layers:
            x = x + self.attention(layer, layer.a(x))
            x = self.add_mlp(x, layer.mlp[0], layer.mlp[2], layer.b(x))
        return self.norm(x) @ self.token.weight.T


class Scripted(CustomMlp):
    def add_mlp(self, x, up, down, normed):
        return x + down(scripted_gelu(normed @ up.weight.T, up.bias))


class ScriptedElsewhere(CustomMlp):
    def add_mlp(self, x, up, down, normed):
        return x + down(library.gelu(up(normed), torch.zeros(1)))


class ResidualInTheProduct(CustomMlp):
    """The MLP's output is never materialized."""

    def add_mlp(self, x, up, down, normed):
        intermediate = classes.apply_gelu(up(normed)).flatten(0, 1)
        return torch.addmm(x.flatten(0, 1), intermediate, down.weight.T).view(x.shape) + down.bias


class Casts(CustomMlp):
    def __init__(self, size):
        super().__init__(size)
        for layer in self.layers:
            layer.mlp[0].bfloat16()
            layer.mlp[2].double()

    def add_mlp(self, x, up, down, normed):
        return x + down(classes.apply_gelu(up(normed.bfloat16()).to(torch.float64))).to(dtype=x.dtype)


class Autocast(Fused):
    def forward(self, ids):
        with torch.autocast("cpu", torch.bfloat16):
            return super().forward(ids)


class AttributeDict(dict):
    def __getattr__(self, key):
        if key not in self:
            raise AttributeError(key)
        return self[key]


class ReadsSettings(Fused):
    def __init__(self, size):
        super().__init__(size)
        self.size = AttributeDict(size.hparams)


def build_lightning_module(size):
    class Lit(peers.require_module("lightning").LightningModule):
        def __init__(self, limit):
            super().__init__()
            self.save_hyperparameters({"limit": limit})
            self.model = Fused(size)

        def forward(self, ids):
            return self.model(ids[:, : self.hparams.limit])

    return Lit(size.n_ctx)


class NeedsPaddingMask(Fused):
    def forward(self, ids, attention_mask, targets):
        assert targets is None
        return super().forward(ids * attention_mask)

    def compute_logits(self, ids):
        return self(ids, torch.ones_like(ids), None)[1]


class NeedsCausalMask(classes.Encoder):
    def forward(self, ids, position_ids, *, mask):
        return self.decode(self.body(self.encode(ids) + self.position_embedding(position_ids), mask))

    def compute_logits(self, ids):
        length = ids.shape[1]
        return self(ids, torch.arange(length), mask=nn.Transformer.generate_square_subsequent_mask(length))


class TimeFirst(classes.Encoder):
    def __init__(self, size):
        super().__init__(size, batch_first=False)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(len(ids))
        return self.decode(self.body(self.encode(ids) + self.position_embedding.weight[: len(ids), None], mask))

    def compute_logits(self, ids):
        return self(ids.T).transpose(0, 1)


class MasksItsPadding(Fused):
    def __init__(self, size):
        super().__init__(size)
        self.pad_id = 13

    def forward(self, ids):
        return super().forward(ids)[1] * (ids != self.pad_id)[..., None]


def get_model_logits(model, ids):
    return (
        model.eval().compute_logits(ids)[0].detach()
        if hasattr(model, "compute_logits")
        else classes.compute_logits(model, ids)
    )


EXACT = [Scripted, ScriptedElsewhere, ResidualInTheProduct, ReadsSettings, build_lightning_module]
EXACT += [NeedsPaddingMask, NeedsCausalMask, TimeFirst]


@pytest.mark.parametrize(
    ("build_model", "atol"), [*((build_model, 2e-4) for build_model in EXACT), (Casts, 0.05), (Autocast, 0.2)]
)
def test_doctor_load_into_save_and_infer_accept_the_class(tiny, build_model, atol):
    model, source = build_model(tiny), tiny.save_hf("source")
    assert gpt2port.doctor(model, source).ok
    gpt2port.load_into(model, source)
    torch.testing.assert_close(get_model_logits(model, tiny.ids), torch.from_numpy(tiny.logits), atol=atol, rtol=0)

    gpt2port.save(randomize_parameters(model, seed=4), "out", to="hf")
    exported = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out").float()
    classes.assert_logits_close(exported, tiny.ids, get_model_logits(model, tiny.ids), atol)

    reloaded = build_model(tiny)
    reloaded.load_state_dict(gpt2port.state_dict(source, gpt2port.infer(model)))
    torch.testing.assert_close(get_model_logits(reloaded, tiny.ids), torch.from_numpy(tiny.logits), atol=atol, rtol=0)


def test_the_report_lists_the_forward_arguments(tiny):
    report = gpt2port.doctor(NeedsPaddingMask(tiny), tiny.save_hf("source"))
    assert_has_note(report.notes, "forward_arguments", "attention_mask", "ones", "targets", None)


def test_forward_may_be_annotated_with_types_that_only_a_type_checker_imports(tiny):
    class Annotated(Fused):
        def forward(self, ids: LongTensor, targets: LongTensor | None = None) -> Logits:  # noqa: F821
            return super().forward(ids)

    model = Annotated(tiny)
    gpt2port.load_into(model, tiny.save_hf("source"))
    torch.testing.assert_close(get_model_logits(model, tiny.ids), torch.from_numpy(tiny.logits), atol=2e-4, rtol=0)


def test_a_mask_that_is_optional_is_a_finding(tiny):
    class MayTakeAMask(NeedsCausalMask):
        def forward(self, ids, position_ids=None, mask=None):
            return super().forward(ids, torch.arange(ids.shape[1]), mask=mask)

    model, source = MayTakeAMask(tiny), tiny.save_hf("source")
    assert [finding.code for finding in gpt2port.doctor(model, source).findings] == ["optional_causal_mask"]
    with pytest.warns(UserWarning, match="MayTakeAMask"):
        assert [finding.code for finding in gpt2port.load_into(model, source).findings] == ["optional_causal_mask"]
    torch.testing.assert_close(get_model_logits(model, tiny.ids), torch.from_numpy(tiny.logits), atol=2e-4, rtol=0)
    assert_has_note(gpt2port.save(model, "out", to="hf").notes, "causal_mask_assumed")


def test_a_padding_id_that_the_class_masks_is_noted():
    report = gpt2port.save(randomize_parameters(MasksItsPadding(TinyGPT2())), "out", to="hf")
    assert report.verified
    assert_has_note(report.notes, "padding_mask", 13)


class Headless(Fused):
    def forward(self, ids):
        x = self.token(ids) + self.positions(ids.shape[1])
        for layer in self.layers:
            x = x + self.attention(layer, layer.a(x))
            x = x + layer.mlp(layer.b(x))
        return {"last_hidden_state": self.norm(x)}


def test_a_class_that_returns_hidden_states_is_saved_only_if_it_states_a_tied_head(tiny):
    model = Headless(tiny)
    with pytest.warns(UserWarning, match="Headless"):
        assert [finding.code for finding in gpt2port.load_into(model, tiny.save_hf("source")).findings] == [
            "no_lm_head"
        ]
    with expect_error("unsupported_model", "tie_word_embeddings"):
        gpt2port.save(model, "out", to="hf")
    model.tie_word_embeddings = True
    gpt2port.save(model, "out", to="hf")
    tiny.assert_same_logits(peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out"))
    model.own_head = nn.Linear(tiny.n_embd, tiny.n_vocab)
    with expect_error("unsupported_model", "Headless", "head"):
        gpt2port.save(model, "other", to="hf")
