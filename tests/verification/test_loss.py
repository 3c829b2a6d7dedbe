"""The loss check fails a misread file, and passes a model that was trained on other text."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note, expect_error
from commands import run_cli_expecting_error
from gpt2port.model.loss import PASSAGES
from models import TinyGPT2, train_tokenizer


@pytest.fixture(scope="module")
def distilled():
    return peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")


def save_model(model, directory, change=lambda name, tensor: tensor, **config):
    """Save `model` without a tokenizer."""
    Path(directory).mkdir()
    state = {name: change(name, t).contiguous() for name, t in model.transformer.state_dict().items()}
    peers.require_module("safetensors.torch").save_file(state, f"{directory}/model.safetensors")
    Path(directory, "config.json").write_text(json.dumps(model.config.to_dict() | config))
    return directory


def assert_has_lower_loss_hypothesis(report, value):
    [check] = [check for check in report.checks if check.status == "failed"]
    assert check.code == "lower_loss_hypothesis" and value in check.detail


def test_the_loss_is_transformers(distilled, real_124m):
    ids = torch.tensor([gpt2port.load_tokenizer(real_124m).encode(PASSAGES[0])])
    report = gpt2port.verify(save_model(distilled, "hf"))
    assert report.ok and report.loss == pytest.approx(distilled(ids, labels=ids).loss.item(), abs=1e-3)


@pytest.mark.parametrize("n_head", [6, 24])
def test_a_wrong_head_count_fails_and_the_right_one_is_named(distilled, n_head):
    with expect_error("verification_failed", "12 heads", n_head):
        gpt2port.convert(save_model(distilled, "hf", n_head=n_head), "out.pth")


def test_transposed_square_matrices_fail(distilled):
    save_model(distilled, "hf", lambda name, tensor: tensor.T if name.endswith("attn.c_proj.weight") else tensor)
    assert_has_lower_loss_hypothesis(gpt2port.verify("hf"), "transposed")


def train_character_model(text, steps=150, extra_characters="", **config):
    """Return a character model that has memorized `text`."""
    characters = sorted(set(text + PASSAGES[0] + extra_characters))
    Path("characters.json").write_text(json.dumps(characters))
    ids = torch.tensor([[characters.index(character) for character in text[:128]]])
    transformers = peers.require_module("transformers")
    torch.manual_seed(0)
    sizes = {"vocab_size": len(characters), "n_positions": 128, "n_embd": 32, "n_head": 4, "n_layer": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **config)).eval()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(steps):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize(
    "text",
    ["Der alte Leuchtturm steht seit hundert Jahren an der Nordsee. " * 3, "ACGTTGCAAGCTTAGC" * 8, "e t a " * 22],
)
def test_a_model_of_other_text_passes(text):
    report = gpt2port.verify(save_model(train_character_model(text), "hf"), tokenizer="characters.json")
    assert report.ok and report.loss > 2


def test_a_gelu_model_read_as_relu_fails(distilled):
    report = gpt2port.verify(save_model(distilled, "hf", activation_function="relu"))
    assert_has_lower_loss_hypothesis(report, "GELU")


def test_the_activation_of_a_bare_relu_model_is_measured_or_read():
    model = train_character_model(PASSAGES[0], activation_function="relu", n_inner=1024)
    for block in model.transformer.h:  # the same model, but with inputs near zero, where ReLU and GELU differ most
        block.mlp.c_fc.weight.data /= 64
        block.mlp.c_fc.bias.data /= 64
        block.mlp.c_proj.weight.data *= 64
    torch.save(model.state_dict(), "bare.pth")
    flags = ("--to", "hf", "--n-head", 4, "--tokenizer", "characters.json")
    assert_error(run_cli_expecting_error("convert", "bare.pth", *flags, "--from", "hf"), "verification_failed", "ReLU")
    measured = gpt2port.convert("bare.pth", "measured", to="hf", n_head=4, tokenizer="characters.json")
    assert (measured.config.activation, measured.assumed) == ("relu", [])
    torch.save({"model": model.state_dict(), "config": {"activation": "ReLU", "n_heads": 4}}, "whole.pth")
    assert gpt2port.convert("whole.pth", to="hf", tokenizer="characters.json").verification.loss < 0.1


def test_gpt2s_tokenizer_is_not_given_to_a_model_of_other_ids(distilled):
    order = torch.randperm(50257, generator=torch.Generator().manual_seed(0))
    save_model(distilled, "hf", lambda name, tensor: tensor[order] if name == "wte.weight" else tensor)
    assert_error(run_cli_expecting_error("generate", "hf", "I am"), "tokenizer_error", "GPT-2")
    assert not list(gpt2port.convert("hf", "out", to="hf", verify=False).path.glob("vocab*"))


@pytest.mark.parametrize(
    ("config", "cause"), [({"eos_token_id": 0}, 0), ({"tokenizer_class": "BertTokenizer"}, "BertTokenizer")]
)
def test_gpt2s_tokenizer_is_not_assumed_if_the_config_contradicts_it(config, cause):
    error = run_cli_expecting_error("generate", TinyGPT2(n_vocab=50257).save_hf("hf", **config), "I am")
    assert_error(error, "tokenizer_error", cause)


def test_gpt2s_tokenizer_is_not_assumed_if_the_run_directory_has_another(real_124m):
    TinyGPT2(n_vocab=50257).save_hf("run/best")
    ids = json.loads((real_124m / "encoder.json").read_bytes())
    Path("run/vocab.json").write_text(json.dumps({token: 50256 - token_id for token, token_id in ids.items()}))
    shutil.copy(real_124m / "vocab.bpe", "run/merges.txt")
    assert_error(run_cli_expecting_error("generate", "run/best", "I am"), "tokenizer_error", "run")


def test_a_trainer_checkpoint_takes_the_tokenizer_of_its_run():
    expected = train_tokenizer("run")
    report = gpt2port.convert(TinyGPT2(n_vocab=300).save_hf("run/checkpoint-500"), "out.pth")
    assert_has_note(report.assumed, "tokenizer_assumed", "run")
    assert gpt2port.load_tokenizer("out.pth").encode("the fox") == expected.encode("the fox").ids


@pytest.mark.quick
def test_a_model_that_can_encode_both_passages_is_scored_on_the_one_with_lower_loss():
    report = gpt2port.verify(
        save_model(train_character_model(PASSAGES[0], extra_characters=PASSAGES[1]), "hf"), tokenizer="characters.json"
    )
    assert report.loss < 0.1 and "passage of 128 tokens" in str(report)
