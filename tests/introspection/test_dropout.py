"""`save` and `--class` write the dropout rates that the class applies in training mode."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import classes
import gpt2port
import peers
from assertions import assert_has_note
from classes import take_snapshot
from models import TinyGPT2, randomize_parameters


def save_and_read_rates(model):
    """Return the embedding, attention and residual rates that transformers reads, and the report's notes."""
    report = gpt2port.save(model, "out", to="hf", verify=False)
    return read_rates("out"), report.notes


def read_rates(directory):
    config = peers.require_module("transformers").AutoConfig.from_pretrained(directory)
    return config.embd_pdrop, config.attn_pdrop, config.resid_pdrop


class FunctionalDropout(classes.Fused):
    """Has no nn.Dropout, and passes a rate of 0 to attention in eval mode."""

    def forward(self, ids):
        x = F.dropout(self.positions(ids.shape[1]) + self.token(ids), 0.05, self.training)
        for layer in self.layers:
            q, k, v = (part.unflatten(-1, (4, -1)).transpose(1, 2) for part in layer.fused(layer.a(x)).chunk(3, -1))
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.2 * self.training, is_causal=True)
            x = x + F.dropout(layer.out(mixed.transpose(1, 2).flatten(2)), p=0.3, training=self.training)
            update = layer.mlp(layer.b(x))
            x = x + (torch.dropout(update, 0.3, True) if self.training else update)
        return self.norm(x) @ self.token.weight.T


class RequiresTargets(classes.Textbook):
    def forward(self, ids, targets=None):
        logits = super().forward(ids)
        return F.cross_entropy(logits.mT, targets) if self.training else logits


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("model_class", "expected"),
    [
        (classes.Fused, (0, 0, 0)),
        (FunctionalDropout, (0.05, 0.2, 0.3)),
        (classes.Textbook, (0, 0.1, 0)),
        (classes.Builtin, (0, 0.1, 0)),
        (RequiresTargets, (0, 0.1, 0)),
    ],
)
def test_rates_are_measured_in_either_mode(tiny, model_class, expected, training):
    model = randomize_parameters(model_class(tiny)).train(training)
    before, random_state = take_snapshot(model), torch.get_rng_state()
    rates, notes = save_and_read_rates(model)
    assert rates == expected and not any("dropout" in note.code for note in notes)
    assert take_snapshot(model) == before and torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_a_rate_that_was_changed_overrides_the_config(tiny, implementation):
    model = tiny.build_hf_model(embd_pdrop=0.25, attn_pdrop=0.15, resid_pdrop=0.35, attn_implementation=implementation)
    model.transformer.drop.p = 0.0
    model.activation_checkpointing_enable()
    assert save_and_read_rates(model)[0] == (0, 0.15, 0.35)


def test_a_dropout_module_that_is_never_called_is_not_written(tiny):
    model = randomize_parameters(classes.Fused(tiny))
    model.unused, model.config = nn.Dropout(0.5), {"dropout": 0.5}
    assert save_and_read_rates(model)[0] == (0, 0, 0)


def test_the_rates_of_the_source_do_not_pass_through_a_class_without_dropout(tiny):
    gpt2port.load_into(model := classes.Fused(tiny), tiny.save_hf("source", resid_pdrop=0.4))
    assert save_and_read_rates(model)[0] == (0, 0, 0)


def test_dropout_after_only_one_sublayer_is_not_added_to_the_other(tiny):
    rates, notes = save_and_read_rates(randomize_parameters(classes.CharacterModel(tiny)))
    assert rates == (0, 0, 0)
    assert_has_note(notes, "dropout_rates_merged", "residual", 0.1)


def test_dropout_inside_the_mlp_is_reported(tiny):
    rates, notes = save_and_read_rates(randomize_parameters(classes.Encoder(tiny, dropout=0.2)))
    assert rates == (0, 0.2, 0.2)
    assert_has_note(notes, "dropout_omitted", "body.layers.{0-1}.dropout")


def test_the_class_option_measures_the_rates():
    Path("model.py").write_text("import classes, models\nbuild = lambda: classes.Builtin(models.TinyGPT2())\n")
    torch.save(randomize_parameters(classes.Builtin(TinyGPT2())).state_dict(), "model.pth")
    gpt2port.convert("model.pth", "out", to="hf", model_class="model.py:build", verify=False)
    assert read_rates("out") == (0, 0.1, 0)
