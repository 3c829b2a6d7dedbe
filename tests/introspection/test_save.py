"""save writes a live module so that another program computes the module's own logits."""

from pathlib import Path
from unittest import mock

import pytest
import torch

import classes
import gpt2port
import peers
from assertions import assert_has_note, expect_error
from classes import assert_logits_close, compute_logits, take_snapshot
from commands import snapshot_directory
from gpt2port.introspection.logit_comparison import LogitComparator
from models import TinyGPT2, randomize_parameters, train_tokenizer


def load_with_transformers(directory, auto_class="AutoModelForCausalLM"):
    return getattr(peers.require_module("transformers"), auto_class).from_pretrained(directory)


def assert_save_fails(model, code, *values, path="out", **options):
    """Assert that save raises an error with `code` and `values`, and changes no file."""
    before = snapshot_directory()
    with expect_error(code, *values):
        gpt2port.save(model, path, **{"to": "hf"} | options)
    assert snapshot_directory() == before


@pytest.mark.parametrize(
    "build_model", [*classes.CLASSES_WITH_TABLES, TinyGPT2.build_book_model, TinyGPT2.build_hf_model]
)
def test_transformers_computes_the_modules_logits(tiny, build_model):
    model = randomize_parameters(build_model(tiny), seed=2).train()
    before = take_snapshot(model)
    report = gpt2port.save(model, "out", to="hf")
    assert take_snapshot(model) == before
    assert ("module", "passed") in [(check.name, check.status) for check in report.verification.checks]
    assert_logits_close(model, tiny.ids, compute_logits(load_with_transformers("out"), tiny.ids))


@pytest.mark.parametrize("layout", ["openai", "gptmodel", "gptmodel-fast", "mingpt", "build-nanogpt", "gguf", "llmc"])
def test_any_layout(tiny, layout):
    report = gpt2port.save(
        torch.compile(tiny.build_hf_model()), "out", to=layout, tokenizer=tiny.save_character_tokenizer(".")
    )
    tiny.assert_same_logits(gpt2port.load(report.path))


@pytest.mark.quick
def test_heads_gelu_and_epsilon_are_measured(tiny):
    model = randomize_parameters(classes.Textbook(tiny, "half the heads", "exact gelu", "custom epsilon"))
    gpt2port.save(model, "out", to="hf")
    config = load_with_transformers("out").config
    assert (config.n_head, config.activation_function, config.layer_norm_epsilon) == (2, "gelu", 3.7e-4)
    assert_save_fails(model, "invalid_option", "n_head", 4, 2, path="other", n_head=4)
    assert_save_fails(model, "incompatible_target", "epsilon", path="other.pth", to="gptmodel", activation="tanh")


def test_a_cast_and_a_bfloat16_module(tiny):
    assert 0 < gpt2port.save(tiny.build_hf_model(), "half.safetensors", dtype="float16").drift < 0.1
    report = gpt2port.save(model := tiny.build_hf_model().bfloat16(), "bfloat16", to="hf")
    assert report.dtype == "bfloat16" and report.verified
    assert torch.equal(load_with_transformers("bfloat16").transformer.wte.weight, model.transformer.wte.weight)


def test_a_classifier_keeps_its_labels(tiny):
    model = tiny.build_hf_model(
        "GPT2ForSequenceClassification", id2label={0: "no", 1: "yes", 2: "maybe"}, pad_token_id=0
    )
    gpt2port.save(model, "out", to="hf")
    output = load_with_transformers("out", "AutoModelForSequenceClassification")
    assert output.config.id2label[2] == "maybe"
    assert_logits_close(output, tiny.ids, compute_logits(model, tiny.ids))


@pytest.mark.parametrize("loader", ["load", "load_into"])
def test_the_source_tokenizer_is_saved_even_when_overwriting_the_source(loader):
    original = train_tokenizer("source")
    size = TinyGPT2(n_vocab=original.get_vocab_size())
    size.save_hf("source")
    model = gpt2port.load("source") if loader == "load" else classes.Fused(size)
    if loader == "load_into":
        gpt2port.load_into(model, "source")
    gpt2port.save(model, "out.pth")
    gpt2port.save(model, "source", to="hf", force=True)
    for path in ("out.pth", "source"):
        assert gpt2port.load_tokenizer(path).encode("the lazy fox") == original.encode("the lazy fox").ids


def test_a_module_that_is_not_gpt2_is_rejected(tiny):
    assert_save_fails(tiny.build_hf_model(activation_function="mish"), "unsupported_model", "Mish")
    assert_save_fails(classes.Textbook(tiny, "no mask"), "unsupported_model", "causal mask", verify=False)
    assert_save_fails(tiny.build_book_model().to("meta"), "module_execution_failed", "meta")
    report = gpt2port.save(tiny.build_hf_model(activation_function="mish"), "out", to="hf", verify=False)
    assert_has_note(report.notes, "module_differs", "Mish")


def test_the_modules_own_logits_verify_the_output(tiny):
    model = tiny.build_book_model()
    model.trf_blocks[1].att.mask[12:, :3] = 1  # beyond the probe's sequence length
    assert_save_fails(model, "unsupported_model", "trf_blocks.1.att", 12)


def test_a_module_that_cannot_be_run_is_saved_only_on_request(tiny):
    model = tiny.build_book_model()
    expected, model.forward = compute_logits(model, tiny.ids), None
    assert_save_fails(model, "module_execution_failed", "verify=False")
    assert_has_note(gpt2port.save(model, "out", to="hf", verify=False).notes, "activation_assumed")
    assert_logits_close(load_with_transformers("out"), tiny.ids, expected)


def test_an_existing_output_is_kept_after_nan_or_keyboard_interrupt(tiny, monkeypatch):
    gpt2port.save(model := tiny.build_book_model(), "out", to="hf")
    assert_save_fails(model, "destination_conflict", "out")
    before = snapshot_directory()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LogitComparator, "compare_logits", mock.Mock(side_effect=KeyboardInterrupt))
        gpt2port.save(tiny.build_hf_model(), "out", to="hf", force=True)
    assert snapshot_directory() == before and Path("out/model.safetensors").exists()
    model.final_norm.shift.data[0] = float("inf")
    assert_save_fails(model, "non_finite_value", "final_norm.shift", force=True)


def test_a_classifier_without_a_bias_converts_to_transformers(tiny):
    model = gpt2port.load(tiny.save_hf("source"), num_classes=3, head_bias=False)
    gpt2port.save(model, "out", to="hf")
    output = peers.require_module("transformers").AutoModelForSequenceClassification.from_pretrained("out")
    torch.testing.assert_close(output(tiny.ids).logits, model(tiny.ids)[:, -1], atol=1e-4, rtol=0)


class Scaled(classes.Textbook):
    """As muP does, it keeps a multiplier on the weight itself."""

    def forward(self, ids):
        return super().forward(ids) * getattr(self.out.weight, "mult", 1)


@pytest.mark.parametrize("is_tied", [False, True])
def test_python_attributes_of_a_parameter_are_applied(tiny, is_tied):
    model = randomize_parameters(Scaled(tiny))
    if is_tied:
        model.out.weight = model.token_embedding.weight
    assert gpt2port.save(model, "plain.pth").verified
    model.out.weight.mult = 3
    gpt2port.save(model, "out", to="hf")
    assert_logits_close(load_with_transformers("out"), tiny.ids, compute_logits(model, tiny.ids))


@pytest.mark.parametrize(("eos_token_id", "expected"), [(None, [50257, 50256]), (198, 198)])
def test_only_ids_that_the_user_set_override_those_of_the_source(eos_token_id, expected):
    size = TinyGPT2(n_vocab=50258)
    original = size.build_hf_model(eos_token_id=50257, pad_token_id=50257)
    original.generation_config.update(eos_token_id=[50257, 50256], repetition_penalty=1.3)
    original.save_pretrained("source")
    model = size.build_hf_model(bos_token_id=50256, eos_token_id=eos_token_id or 50256)
    gpt2port.load_into(model, "source")
    gpt2port.save(model, "out", to="hf")
    generation = load_with_transformers("out").generation_config
    assert (generation.eos_token_id, generation.pad_token_id, generation.repetition_penalty) == (expected, 50257, 1.3)


def test_the_tokenizer_in_name_or_path_is_only_assumed(monkeypatch):
    checkpoints = []
    monkeypatch.setattr("gpt2port.api.save.convert", lambda checkpoint, *_, **__: checkpoints.append(checkpoint))
    n_vocab = train_tokenizer("source").get_vocab_size()
    for size, options in [(n_vocab, {}), (n_vocab, {"tokenizer": "source"}), (n_vocab - 1, {})]:
        TinyGPT2(n_vocab=size).save_hf("source")
        gpt2port.save(load_with_transformers("source"), "out", **options)
    actual = [(bool(checkpoint.own_tokenizer), checkpoint.is_tokenizer_inferred) for checkpoint in checkpoints]
    assert actual == [(True, True), (True, False), (False, False)]


def test_a_replaced_tokenizer_updates_the_stop_id():
    backend = train_tokenizer("trained")
    n_vocab = backend.get_vocab_size()
    tokenizer = peers.require_module("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|old|>"
    )
    tokenizer.save_pretrained("source")
    TinyGPT2(n_vocab=n_vocab + 2).build_hf_model(eos_token_id=n_vocab).save_pretrained("source")
    tokenizer.add_special_tokens({"eos_token": "<|new|>"})
    tokenizer.save_pretrained("other")
    gpt2port.save(gpt2port.load("source"), "out", to="hf", tokenizer="other")
    assert load_with_transformers("out").generation_config.eos_token_id == tokenizer.eos_token_id == n_vocab + 1
