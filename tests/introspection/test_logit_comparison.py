"""Differences that only some sequences show: `save` and `--class` reject and locate them, and `doctor` finds them."""

from pathlib import Path

import pytest
import torch

import gpt2port
import peers
from assertions import assert_contains_values, assert_has_note, expect_error
from classes import CharacterModel, Textbook, assert_logits_close, compute_logits
from gpt2port.introspection.user_model import build_model_from_factory
from gpt2port.model.config import ModelConfig
from models import TinyGPT2, randomize_parameters

MODEL_SOURCE = """
import torch
import torch.nn.functional as F
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.norm2, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)

    def forward(self, x, mask, activation):
        q, k, v = (part.unflatten(-1, (2, 8)).transpose(1, 2) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, mask[:, None]).transpose(1, 2).flatten(2))
        return x + self.down(activation(self.up(self.norm2(x))))

class CustomGPT(nn.Module):
    def __init__(self, rule=None, n_vocab=300, activation=F.relu, is_last_only=False, persistent=None, offset=0):
        super().__init__()
        self.rule, self.activation, self.is_last_only, self.offset = rule, activation, is_last_only, [offset]
        self.tokens = nn.Embedding(n_vocab, 16)
        if persistent is None:
            self.positions = nn.Parameter(torch.randn(80, 16))
        else:
            self.register_buffer("positions", torch.randn(80, 16), persistent=persistent)
        self.register_buffer("tril", torch.ones(80, 80).tril())
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm, self.head = nn.LayerNorm(16), nn.Linear(16, n_vocab, bias=False)

    def forward(self, ids):
        length = ids.shape[1]
        distances = torch.arange(length)[:, None] - torch.arange(length)
        causal = self.tril[None, :length, :length] > 0
        x = self.blocks[0](self.tokens(ids) + (self.positions[:length] + self.offset[0]), causal, self.activation)
        mask = causal & (self.rule(ids, distances) | (distances == 0)) if self.rule else causal
        x = self.blocks[1](x, mask, self.activation)
        return self.head(self.norm(x))[:, -1 if self.is_last_only else 0 :]

def mask_token(token_id, n_vocab=300):
    return CustomGPT(lambda ids, distances: (ids != token_id)[:, None], n_vocab)

def mask_documents(end_id, n_vocab):
    def is_same_document(ids, distances):
        document_ids = (ids == end_id).cumsum(1)
        return document_ids[:, :, None] == document_ids[:, None]

    return CustomGPT(is_same_document, n_vocab)

def declared_eos_id():
    model = mask_documents(1234, 3000)
    model.eos_id = 1234
    return model

window = lambda: CustomGPT(lambda ids, distances: distances < 64)
last_of_window = lambda: CustomGPT(lambda ids, distances: distances < 64, is_last_only=True)
any_id = lambda: mask_token(177)
probe_id = lambda: mask_token(17)
first_id = lambda: mask_token(0, 3000)
last_id = lambda: mask_documents(2999, 3000)
relu6 = lambda: CustomGPT(activation=F.relu6)
gelu = lambda: CustomGPT(activation=F.gelu)
persistent_buffer = lambda: CustomGPT(persistent=True)
transient_buffer = lambda: CustomGPT(persistent=False)
in_a_list = lambda: CustomGPT(offset=torch.randn(16))
"""
IDS = torch.arange(80)[None]
OPTIONS = {"model_class": "model.py:CustomGPT"}


@pytest.fixture
def _no_filler_sequences():
    """Use the default number of sequences."""


def build_and_save_model(factory):
    torch.manual_seed(0)
    Path("model.py").write_text(MODEL_SOURCE)
    model = randomize_parameters(build_model_from_factory(f"model.py:{factory}"))
    torch.save(model.state_dict(), "model.pth")
    return model


@pytest.mark.parametrize(
    ("factory", "value"),
    [
        ("window", 64),
        ("last_of_window", 64),
        ("any_id", 177),
        ("first_id", "id 0"),
        ("last_id", 2999),
        ("declared_eos_id", 1234),
    ],
)
def test_a_mask_that_only_some_sequences_trigger_is_rejected_with_its_position(factory, value):
    with expect_error("unsupported_model", "blocks.1", "attention", value) as caught:
        gpt2port.save(build_and_save_model(factory), "out", to="hf")
    assert ("sliding window" in str(caught.value)) == ("window" in factory)
    assert not Path("out").exists()


def test_a_clamp_that_only_one_id_reaches_is_rejected():
    model = build_and_save_model("relu6")
    with torch.no_grad():
        model.tokens.weight[201] = 20 * (spike := torch.eye(16)[0])
        for block in model.blocks:
            block.norm2.reset_parameters()
            block.up.bias.zero_()
            block.up.weight.mul_(0.1)
        model.blocks[0].up.weight[0] = 1.7 * spike  # a norm gives at most sqrt(15), so only a spike reaches 6
    with expect_error("unsupported_model", "blocks.0", 201):
        gpt2port.save(model, "out", to="hf")


def get_module_check(report):
    return next(check.detail for check in report.verification.checks if check.name == "module")


def test_a_declared_padding_mask_is_only_noted():
    model = build_and_save_model("any_id")
    model.pad_id = 177
    report = gpt2port.save(model, "out", to="hf")
    assert_has_note(report.notes, "padding_mask", 177)
    assert_contains_values(get_module_check(report), 80)


def test_a_padding_id_that_is_also_a_probe_id_is_accepted():
    model = build_and_save_model("probe_id")
    model.pad_id = 17
    assert gpt2port.save(model, "out", to="hf").verified


def test_a_sequence_is_truncated_to_what_memory_and_the_models_masks_allow(monkeypatch):
    model = build_and_save_model("CustomGPT")
    model.tril = model.tril[:50, :50]
    assert_contains_values(get_module_check(gpt2port.save(model, "out", to="hf")), 50, 80)
    monkeypatch.setattr("gpt2port.introspection.logit_comparison._MAX_ELEMENT_COUNT", 40 * 300)
    assert_contains_values(get_module_check(gpt2port.save(model, "other", to="hf")), 40, 80)


@pytest.mark.parametrize(
    "open_source",
    [
        lambda **options: gpt2port.load("model.pth", **options),
        lambda **options: gpt2port.state_dict("model.pth", "hf", **options),
        lambda **options: gpt2port.convert("model.pth", "out", to="hf", verify=False, **options),
        lambda **options: gpt2port.diff("model.pth", "plain", **options),
        lambda **options: gpt2port.verify("plain", against="model.pth", **options),
    ],
)
def test_every_use_of_a_class_compares_its_logits(open_source):
    gpt2port.save(build_and_save_model("CustomGPT"), "plain", to="hf")
    with expect_error("unsupported_model", "blocks.1", 64):
        open_source(model_class="model.py:window")


@pytest.mark.parametrize(
    ("factory", "value"),
    [("persistent_buffer", "positions"), ("transient_buffer", "positions"), ("in_a_list", "logits")],
)
def test_a_tensor_that_the_file_lacks_is_not_taken_from_the_factory(factory, value):
    state = build_and_save_model(factory).state_dict()
    if factory == "persistent_buffer":
        del state["positions"]
    torch.save(state, "model.pth")
    with expect_error("layout_mismatch", value):
        gpt2port.load("model.pth", model_class=f"model.py:{factory}")


def test_a_mask_may_be_missing_and_the_random_state_stays():
    model = build_and_save_model("CustomGPT")
    torch.save(dict(model.named_parameters()), "model.pth")
    before = torch.get_rng_state()
    loaded = gpt2port.load("model.pth", **OPTIONS)
    assert torch.equal(torch.get_rng_state(), before)
    assert_logits_close(loaded, IDS, compute_logits(model, IDS))


def test_a_class_does_not_override_the_files_metadata():
    model = build_and_save_model("CustomGPT")
    gpt2port.save(model, "out.safetensors", to=gpt2port.infer(model))
    assert_logits_close(gpt2port.load("out.safetensors", **OPTIONS), IDS, compute_logits(model, IDS))
    with expect_error("invalid_config", "activation", "relu", "exact"):
        gpt2port.load("out.safetensors", model_class="model.py:gelu")


def test_a_live_object_gets_the_advice_to_call_save():
    model = build_and_save_model("CustomGPT")
    for model_class in (model, type(model), lambda: model):
        with expect_error("invalid_option", "gpt2port.save"):
            gpt2port.load("model.pth", model_class=model_class)


def test_inspect_and_a_dry_run_report_the_class_head():
    model = build_and_save_model("CustomGPT")
    report = gpt2port.inspect("model.pth", **OPTIONS)
    assert "model.py:CustomGPT" in report.layout and report.tied is False
    assert report.parameters == sum(parameter.numel() for parameter in model.parameters())
    plan = gpt2port.convert("model.pth", "out", to="hf", dry_run=True, **OPTIONS).plan
    assert "lm_head.weight" in [step.tensor for step in plan]


@pytest.mark.parametrize(
    "features", [None, ("sinusoids", "scaled embedding", "relu"), ("sigmoid gelu", "scaled logits")]
)
def test_doctor_accepts_a_model_against_its_own_output(tiny, features):
    model = randomize_parameters(Textbook(tiny, *features) if features else CharacterModel(tiny))
    gpt2port.save(model, "out", to="hf")
    assert gpt2port.doctor(model, "out").ok


def test_doctor_compares_the_whole_context_before_it_demotes_a_finding():
    model = build_and_save_model("persistent_buffer")
    gpt2port.save(model, "out", to="hf")
    assert gpt2port.doctor(model, "model.pth", model_class="model.py:persistent_buffer").ok
    model.positions[70] = 0
    assert not gpt2port.doctor(model, "out").ok


def test_an_epsilon_that_changes_no_logit_is_a_note(tiny):
    diagnosis = gpt2port.doctor(Textbook(tiny, "small epsilon", only_layer=1), tiny.save_hf("source"))
    assert diagnosis.ok
    assert_has_note(diagnosis.notes, "wrong_epsilon", "blocks.1.attention_norm", "1e-06")


@pytest.mark.parametrize("characters", [list("\nab"), {"b": 2, "\n": 0, "a": 1}, {2: "b", 1: "a", 0: "\n"}])
def test_a_character_list_stoi_or_itos_is_accepted(characters):
    gpt2port.save(randomize_parameters(CharacterModel(TinyGPT2(n_vocab=3))), "out", to="hf", tokenizer=characters)
    assert peers.require_module("transformers").AutoTokenizer.from_pretrained("out")("ba\n")["input_ids"] == [2, 1, 0]


@pytest.mark.parametrize(
    ("characters", "code"),
    [
        ([], "invalid_option"),
        ({"a": 0, "b": 2}, "invalid_option"),
        ({"a": 0, "b": 0}, "invalid_option"),
        ([1, 2], "invalid_option"),
        (["a", "a"], "tokenizer_error"),
        (["a", "word"], "tokenizer_error"),
    ],
)
def test_an_invalid_character_table_is_rejected(tiny, characters, code):
    with expect_error(code, "character"):
        gpt2port.save(tiny.build_book_model(), "out", to="hf", tokenizer=characters)


def test_configs_are_equal_if_their_scales_are_equal_in_float32():
    config, close_config, other = (
        ModelConfig(9, 8, 4, 2, 1, 16, 9, attention_scales=(s,)) for s in (0.3, 0.3 + 1e-12, 0.3001)
    )
    assert config == close_config != other and hash(config) == hash(close_config)
