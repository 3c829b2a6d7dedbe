"""A conversion preserves the model, or is refused with the next step."""

from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note, get_note_codes
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, extract_logits, randomize_parameters, train_tokenizer


def assert_same_logits(actual, expected, ids):
    np.testing.assert_allclose(extract_logits(actual.eval()(ids)), extract_logits(expected.eval()(ids)), atol=5e-5)


def load_pretrained(directory, class_name="AutoModelForCausalLM"):
    return getattr(peers.require_module("transformers"), class_name).from_pretrained(directory)


@pytest.mark.quick
def test_activation_epsilon_and_intermediate_size_round_trip(tiny):
    changes = {"activation_function": "gelu", "layer_norm_epsilon": 0.1, "n_inner": 48, "attn_pdrop": 0.25}
    tiny.save_hf("hf", **changes)
    run_cli("convert", "hf", "--to", "hf", "-o", "alone.safetensors")
    run_cli("convert", "alone.safetensors", "--to", "hf", "-o", "back")
    assert_same_logits(load_pretrained("back"), tiny.build_hf_model(**changes), tiny.ids)
    assert_same_logits(gpt2port.load("alone.safetensors"), tiny.build_hf_model(**changes), tiny.ids)
    assert load_pretrained(gpt2port.convert("hf", to="hf").path).config.attn_pdrop == 0.25


@pytest.mark.parametrize(
    ("changes", "layout", "expected_value"),
    [
        ({"activation_function": "gelu"}, "gptmodel", "--activation tanh"),
        ({"activation_function": "gelu"}, "gguf", "--activation tanh"),
        ({}, "nanogpt", "--activation exact"),
        ({"layer_norm_epsilon": 1e-6}, "gptmodel", "--to hf"),
        ({"n_inner": 48}, "llmc", "--to hf"),
        ({"n_inner": 48}, "openai", "--to hf"),
        ({"tie_word_embeddings": False}, "openai", "untied"),
        ({"tie_word_embeddings": False}, "llmc", "untied"),
        ({"tie_word_embeddings": False}, "build-nanogpt", "untied"),
    ],
)
def test_incompatible_target_is_refused(tiny, changes, layout, expected_value):
    assert_error(
        run_cli_expecting_error("convert", tiny.save_hf("hf", **changes), "--to", layout),
        "incompatible_target",
        layout,
        expected_value,
    )


def test_changed_activation_reports_drift(tiny, tf_directory):
    report = gpt2port.convert(tf_directory, to="nanogpt", activation="exact")
    ids = torch.tensor([report.verification.ids])
    expected = np.abs(
        extract_logits(tiny.build_hf_model()(ids))
        - extract_logits(tiny.build_hf_model(activation_function="gelu")(ids))
    ).max()
    assert report.drift == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_cast_matches_torch_and_reports_drift(tiny, tf_directory, dtype):
    report = gpt2port.convert(tf_directory, "out", to="hf", dtype=dtype)
    actual_model, expected_model, ids = (
        load_pretrained("out"),
        tiny.build_hf_model().to(dtype),
        torch.tensor([report.verification.ids]),
    )
    assert all(
        torch.equal(t, expected_model.state_dict()[name]) and t.dtype == dtype
        for name, t in actual_model.state_dict().items()
    )
    assert report.drift == pytest.approx(
        np.abs(extract_logits(expected_model.float()(ids)) - extract_logits(tiny.build_hf_model()(ids))).max(), rel=0.05
    )


def test_float16_overflow_is_refused(tiny):
    tiny.variables["model/h1/mlp/c_fc/w"][0, 3, 4] = 70_000
    error = run_cli_expecting_error("convert", tiny.save_tf("large"), "--dtype", "float16", "--no-verify")
    assert_error(error, "non_finite_value", "model/h1/mlp/c_fc/w", "bfloat16")


def test_unsupported_dtype_is_refused_or_upcast(tf_directory):
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "--dtype", "q8_0"), "invalid_option", "q8_0", "--format gguf"
    )
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "--to", "llmc", "--dtype", "float16"),
        "invalid_option",
        "--dtype float32",
        "--dtype bfloat16",
    )
    assert_error(
        run_cli_expecting_error("convert", TinyGPT2(n_embd=20).save_tf("odd"), "--to", "gguf", "--dtype", "q8_0"),
        "incompatible_target",
        32,
        20,
    )
    run_cli("convert", tf_directory, "-o", "half.pth", "--dtype", "float16")
    assert gpt2port.diff("half.pth", gpt2port.convert("half.pth", to="llmc").path).identical


def test_tying_is_decided_by_values(tf_directory, tiny):
    state = gpt2port.state_dict(tf_directory)
    torch.save(state, "equal.pth")
    assert load_pretrained(
        gpt2port.convert("equal.pth", "tied", to="hf", n_head=4, from_layout="gptmodel").path
    ).config.tie_word_embeddings
    assert "undetermined" in run_cli("convert", "equal.pth", "--to", "llmc", "--dry-run").stdout

    state["out_head.weight"][-1, -1] = torch.nextafter(state["out_head.weight"][-1, -1], torch.tensor(9.0))
    torch.save(state, "drifted.pth")
    model = load_pretrained(gpt2port.convert("drifted.pth", "untied", to="hf", n_head=4, from_layout="gptmodel").path)
    assert torch.equal(model.lm_head.weight, state["out_head.weight"])
    assert torch.equal(model.transformer.wte.weight, state["tok_emb.weight"])


@pytest.mark.quick
def test_missing_biases_are_zero_filled_only_if_required(tiny):
    expected_model = tiny.build_book_model(qkv_bias=False)
    torch.save(expected_model.state_dict(), "book.pth")
    report = gpt2port.convert("book.pth", "same.pth", n_head=4, from_layout="gptmodel")
    assert "zero_filled" not in get_note_codes(report.notes)
    assert torch.load("same.pth").keys() == expected_model.state_dict().keys()
    assert_has_note(gpt2port.convert("same.pth", "hf", to="hf").notes, "zero_filled", "model/h{0-1}/attn/c_attn/b")
    assert_same_logits(load_pretrained("hf"), expected_model, tiny.ids)


def test_bias_missing_in_some_layers_is_refused(tf_directory):
    torch.save(
        {n: t for n, t in gpt2port.state_dict(tf_directory).items() if not (".1.att.W_" in n and "bias" in n)}, "a.pth"
    )
    assert_error(run_cli_expecting_error("convert", "a.pth"), "layout_mismatch", "trf_blocks.1.att.W_key.bias")


def test_book_classifier_converts_to_compatible_layouts(tiny):
    expected_model = tiny.build_book_model()
    expected_model.out_head = randomize_parameters(torch.nn.Linear(32, 3))
    torch.save(expected_model.state_dict(), "spam.pth")
    report = gpt2port.convert("spam.pth", "spam.safetensors", to="gptmodel-fast", n_head=4, from_layout="gptmodel")
    assert report.verified and report.text is None
    assert_same_logits(gpt2port.load("spam.safetensors"), expected_model, tiny.ids)
    assert_error(
        run_cli_expecting_error("convert", "spam.safetensors", "--to", "gguf"), "incompatible_target", "classifier", 3
    )
    assert_has_note(gpt2port.convert("spam.safetensors", to="hf", dry_run=True).rewritten, "head_bias_undetermined")
    run_cli("convert", "spam.safetensors", "--to", "hf", "-o", "hf", "--prove")
    assert gpt2port.diff("spam.pth", gpt2port.convert("hf", "back.pth").path).identical


def test_transformers_classifier_round_trips_through_book_layout(tiny):
    expected_model = tiny.build_hf_model("GPT2ForSequenceClassification", id2label=dict(enumerate("abc")))
    expected_model.save_pretrained("hf")
    book = tiny.build_book_model()
    book.out_head = torch.nn.Linear(32, 3)
    book.load_state_dict(torch.load(gpt2port.convert("hf", "book.pth").path), strict=True)
    np.testing.assert_allclose(extract_logits(book(tiny.ids))[-1], extract_logits(expected_model(tiny.ids)), atol=5e-5)
    run_cli("convert", "book.pth", "--to", "hf", "-o", "back")
    assert load_pretrained("back", "AutoConfig").id2label == dict(enumerate("abc"))
    assert_same_logits(load_pretrained("back", "AutoModelForSequenceClassification"), expected_model, tiny.ids)


@pytest.mark.quick
def test_lora_weights_are_merged_with_scale(tiny):
    expected_model = tiny.build_book_model()
    peers.require_book_module("appendix_e").replace_linear_with_lora(expected_model, rank=3, alpha=0.7)
    torch.save(randomize_parameters(expected_model).state_dict(), "lora.pth")
    assert_error(
        run_cli_expecting_error("convert", "lora.pth", "--n-head", 4, "--from", "gptmodel"),
        "missing_option",
        "--lora-scale",
    )
    report = gpt2port.convert("lora.pth", "out.pth", n_head=4, from_layout="gptmodel", lora_scale=0.7)
    assert_has_note(report.notes, "lora_merged", 13)
    assert_same_logits(gpt2port.load("out.pth"), expected_model, tiny.ids)
    run_cli("verify", "out.pth", "--against", "lora.pth", "--lora-scale", 0.7)
    assert_error(run_cli_expecting_error("convert", "out.pth", "--lora-scale", 2), "invalid_option", "LoRA")


def test_n_head_is_never_assumed(tiny, tf_directory):
    (tf_directory / "hparams.json").unlink()
    assert_error(run_cli_expecting_error("convert", tf_directory), "missing_option", "--n-head")
    assert_error(run_cli_expecting_error("convert", tf_directory, "--n-head", 5), "invalid_config", 32, 5)
    untrained = TinyGPT2(n_vocab=50257, n_ctx=64, n_embd=64).save_tf("untrained")
    (untrained / "hparams.json").unlink()
    assert_error(run_cli_expecting_error("convert", untrained), "missing_option", "--n-head N", "loss")


@pytest.fixture
def padded(real_124m):
    """nanoGPT's default vocabulary, with padding rows that often have the largest logit."""
    saved = TinyGPT2(n_vocab=50304).build_nanogpt_checkpoint(bias=False)
    saved["model"]["_orig_mod.lm_head.weight"][50257:] *= 20
    torch.save(saved, "ckpt.pt")
    return saved


def test_vocabulary_padding_is_kept_and_can_be_generated(padded):
    model, ids = load_pretrained(gpt2port.convert("ckpt.pt", to="hf").path), torch.tensor([[40, 716]])
    assert torch.equal(model.lm_head.weight, padded["model"]["_orig_mod.lm_head.weight"])
    expected = model.generate(ids, max_new_tokens=5, do_sample=False)
    assert torch.equal(gpt2port.generate(gpt2port.load("ckpt.pt"), ids, 5), expected) and expected.max() > 50256


def test_vocabulary_padding_is_trimmed_on_request(padded):
    assert_has_note(gpt2port.convert("ckpt.pt", "hf", to="hf", trim_padding=True).notes, "padding_trimmed", 47)
    assert torch.equal(load_pretrained("hf").lm_head.weight, padded["model"]["_orig_mod.lm_head.weight"][:50257])
    assert gpt2port.diff("ckpt.pt", "hf").settings == {"n_vocab": (50304, 50257)}
    assert_error(
        run_cli_expecting_error("convert", TinyGPT2().save_hf("bare"), "--trim-padding"),
        "tokenizer_error",
        "--trim-padding",
    )


@pytest.mark.parametrize(
    ("zero_from", "config", "options", "expected_row_count"),
    [
        (300, {}, {}, 300),
        (300, {}, {"keep_padding": True}, 320),
        (301, {}, {}, 320),
        (300, {"pad_token_id": 310}, {}, 311),
        (320, {"pad_token_id": 310}, {"trim_padding": True}, 311),
    ],
)
@pytest.mark.quick
def test_only_unused_zero_rows_are_trimmed_by_default(zero_from, config, options, expected_row_count):
    model = TinyGPT2(n_vocab=320).build_hf_model(**config)
    model.lm_head.weight.data[zero_from:] = 0
    model.save_pretrained("hf")
    train_tokenizer("hf")
    gpt2port.convert("hf", "out.pth", **options)
    assert len(torch.load(Path("out.pth"))["out_head.weight"]) == expected_row_count


def test_generation_config_is_copied_or_removed_with_its_model(tiny, tf_directory):
    model = tiny.build_hf_model()
    model.generation_config.eos_token_id = [7, 8]
    model.save_pretrained("hf")
    assert load_pretrained(gpt2port.convert("hf", "out", to="hf").path).generation_config.eos_token_id == [7, 8]
    report = gpt2port.convert(tf_directory, "out", to="hf", force=True)
    assert_has_note(report.notes, "old_files_removed", "generation_config.json")
    assert load_pretrained("out").generation_config.eos_token_id is None
