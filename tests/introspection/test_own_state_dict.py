"""`load_into` and `doctor` read a state dict of the model's own class with no option."""

from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import classes
import gpt2port
import peers
from assertions import expect_error, get_note_codes
from classes import assert_logits_close, compute_logits
from gpt2port.model.loss import PASSAGES
from introspection.test_architecture_differences import Variant
from introspection.test_load_into import assert_load_fails
from models import TinyGPT2, randomize_parameters

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def build_unscaled_book_model(size):
    """Return a model with the book's names whose queries are not scaled as GPT-2's are."""
    model = peers.require_book_module().GPTModel(size.cfg)
    for block in model.trf_blocks:
        block.att.W_query.register_forward_hook(lambda module, inputs, output: output * 3)
    return model


class RandomPositions(classes.Fused):
    def __init__(self, size):
        super().__init__(size)
        del self.position
        self.register_buffer("table", torch.randn(size.n_ctx, size.n_embd))

    def positions(self, length):
        return self.table[:length]


class LinearWithLora(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.linear, self.lora = linear, nn.Module()
        self.lora.A, self.lora.B = nn.Parameter(torch.randn(32, 2)), nn.Parameter(torch.zeros(2, 32))

    def forward(self, x):
        return self.linear(x) + 4 * x @ self.lora.A @ self.lora.B


def build_lora_model(size):
    model = peers.require_book_module().GPTModel(size.cfg)
    for block in model.trf_blocks:
        block.att.W_value = LinearWithLora(block.att.W_value)
    return model


def build_with_value_head(size):
    model = classes.Fused(size)
    model.critic = nn.Linear(size.n_embd, 1)
    return model


BUILDERS = {
    "unknown names": classes.Fused,
    "rewritten": lambda size: classes.Textbook(size, "scaled embedding", "sigmoid gelu", "unbiased", "sinusoids"),
    "positions in a buffer": RandomPositions,
    "extra parameters": build_with_value_head,
    "known names, ReLU": lambda size: size.build_hf_model(activation_function="relu", n_head=2),
    "known names, another scale": build_unscaled_book_model,
    "LoRA": build_lora_model,
}


@pytest.mark.parametrize("name", BUILDERS)
def test_every_tensor_is_loaded_bit_for_bit(tiny, name):
    saved, model = (
        randomize_parameters(BUILDERS[name](tiny), seed=1),
        randomize_parameters(BUILDERS[name](tiny), seed=2),
    )
    torch.save(saved.state_dict(), "model.pth")
    assert gpt2port.load_into(model, "model.pth").findings == []
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert gpt2port.doctor(model, "model.pth").ok


def test_doctor_needs_no_loaded_weights(tiny):
    torch.save(randomize_parameters(BUILDERS["rewritten"](tiny)).state_dict(), "model.pth")
    assert gpt2port.doctor(BUILDERS["rewritten"](tiny), "model.pth").ok


def test_a_tied_weight_under_one_name_loads_a_model_on_the_meta_device(tiny):
    safetensors.torch.save_model(saved := randomize_parameters(classes.Encoder(tiny)), "model.safetensors")
    with torch.device("meta"):
        model = classes.Encoder(tiny)
    gpt2port.load_into(model, "model.safetensors")
    assert_logits_close(model, tiny.ids, compute_logits(saved, tiny.ids), atol=0)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("model_class", [classes.Fused, classes.Textbook])
def test_a_training_checkpoint_resumes(tiny, model_class):
    def train_model(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            output = model.eval()(tiny.ids)
            (output[-1] if isinstance(output, tuple) else output).square().mean().backward()
            optimizer.step()

    saved, model = randomize_parameters(model_class(tiny)), model_class(tiny)
    saved_optimizer, optimizer = (torch.optim.AdamW(module.named_parameters()) for module in (saved, model))
    train_model(saved, saved_optimizer)
    torch.save({"model": saved.state_dict(), "optimizer": saved_optimizer.state_dict()}, "run.pth")
    gpt2port.load_into(model, "run.pth", optimizer=optimizer)
    train_model(saved, saved_optimizer)
    train_model(model, optimizer)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)


def test_a_saved_config_overrides_the_class(tiny):
    state_dict = randomize_parameters(classes.Fused(tiny)).state_dict()
    torch.save({"model": state_dict, "config": {"n_embd": 32, "n_layer": 2, "n_head": 8}}, "run.pth")
    assert_load_fails(classes.Fused(tiny), "run.pth", "unsupported_model", 4, 8)
    Path("model.py").write_text("import classes, models\nbuild = lambda: classes.Fused(models.TinyGPT2())\n")
    with expect_error("invalid_config", "n_head", 8, 4):
        gpt2port.load("run.pth", model_class="model.py:build")


def test_other_sizes_and_nan_are_rejected(tiny):
    torch.save((state_dict := randomize_parameters(classes.Fused(tiny)).state_dict()), "model.pth")
    assert_load_fails(classes.Fused(replace(tiny, n_layer=3)), "model.pth", "layout_mismatch", "missing", "layers.2")
    assert_load_fails(classes.Fused(replace(tiny, n_vocab=99)), "model.pth", "layout_mismatch", "token.weight", 99, 101)
    state_dict["norm.bias"][0] = torch.nan
    torch.save(state_dict, "model.pth")
    assert_load_fails(classes.Fused(tiny), "model.pth", "non_finite_value", "norm.bias")


@pytest.mark.parametrize(
    "features", [("rotary",), ("rms", "grouped", "rotary", "gated", "mish"), ("post-norm",)], ids=str
)
def test_a_class_that_is_not_gpt2_takes_its_own_state_dict(tiny, features):
    saved, model = randomize_parameters(Variant(tiny, *features)), Variant(tiny, *features)
    torch.save({"model": saved.state_dict(), "config": tiny.hparams}, "model.pth")
    report = gpt2port.load_into(model, "model.pth")
    assert get_note_codes(report.notes).count("own_feature") == len(features) and not report.findings
    assert_logits_close(model, tiny.ids, compute_logits(saved, tiny.ids), atol=0)


@pytest.mark.parametrize(
    ("entry", "value"), [({"n_head": 8}, 8), ({"activation": "relu"}, "Mish"), ({"use_rope": False}, "use_rope")]
)
def test_a_config_still_overrides_a_class_that_is_not_gpt2(tiny, entry, value):
    model = Variant(tiny, "rotary", "mish")
    model.use_rope = True
    torch.save({"model": model.state_dict(), "config": tiny.hparams | entry}, "run.pth")
    assert_load_fails(model, "run.pth", "unsupported_model", value)
    torch.save({"model": model.state_dict(), "config": tiny.hparams | {"use_rope": True}}, "run.pth")
    assert gpt2port.load_into(model, "run.pth").findings == []


def test_a_file_that_may_be_a_plain_gpt2_needs_strict_false(tiny):
    torch.save(tiny.build_book_model().state_dict(), "book.pth")
    for model in (tiny.build_book_model(), build_unscaled_book_model(tiny)):
        model.trf_blocks[1].att.mask.zero_()
        assert_load_fails(model, "book.pth", "unsupported_model", "trf_blocks.1.att", "strict=False")
    gpt2port.save(plain := classes.Textbook(tiny), "saved.pth", to=gpt2port.infer(plain))
    assert_load_fails(classes.Textbook(tiny, "rotary"), "saved.pth", "unsupported_model", "strict=False")


def test_a_checkpoint_that_either_class_may_have_saved_needs_an_option(tiny):
    saved = tiny.build_book_model()
    torch.save({"model": saved.state_dict(), "config": tiny.cfg | {"activation": "tanh"}}, "run.pth")
    model = build_unscaled_book_model(tiny)
    assert_load_fails(model, "run.pth", "missing_option", 'from_layout="gptmodel"')
    gpt2port.load_into(model, "run.pth", from_layout="gptmodel")
    assert_logits_close(model, tiny.ids, compute_logits(saved, tiny.ids))


def test_the_loss_of_trained_weights_overrides_the_class():
    characters = sorted(set(PASSAGES[0]))
    size = TinyGPT2(n_vocab=len(characters), n_ctx=64)
    ids = torch.tensor([[characters.index(character) for character in PASSAGES[0]]])
    windows = ids[0].unfold(0, size.n_ctx, 11)
    torch.manual_seed(0)
    saved = peers.require_book_module().GPTModel(size.cfg)
    optimizer = torch.optim.Adam(saved.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        nn.functional.cross_entropy(saved(windows[:, :-1]).mT, windows[:, 1:]).backward()
        optimizer.step()
    torch.save(saved.state_dict(), "model.pth")

    with expect_error("layout_mismatch", "n_heads=4"):
        gpt2port.load_into(
            peers.require_book_module().GPTModel(size.cfg | {"n_heads": 8}), "model.pth", tokenizer=characters
        )
    gpt2port.load_into(model := build_unscaled_book_model(size), "model.pth", tokenizer=characters)
    assert_logits_close(model, windows[:1], compute_logits(saved, windows[:1]))
