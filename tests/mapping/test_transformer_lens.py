"""The transformer-lens layout, against the library's HookedTransformer."""

import json
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, extract_logits, randomize_parameters

pytestmark = pytest.mark.filterwarnings("ignore:HookedTransformer is deprecated")
TINY = TinyGPT2()
CONFIG = {"n_layers": 2, "d_model": 32, "n_ctx": 16, "d_head": 8, "d_vocab": TINY.n_vocab, "act_fn": "gelu_new"}
VARIANTS = [
    {},
    {"act_fn": "gelu", "eps": 1e-3, "d_mlp": 48},
    {"act_fn": "relu", "use_attn_scale": False},
    {"act_fn": "silu", "scale_attn_by_inverse_layer_idx": True},
    {"attn_scale": 1.5, "scale_attn_by_inverse_layer_idx": True},
    {"d_vocab_out": 3},
]


def build_model(config):
    return peers.require_module("transformer_lens").HookedTransformer(config | {"device": "cpu"}).eval()


def build_random_model(**changes):
    return randomize_parameters(build_model(CONFIG | changes))


def save_checkpoint(model):
    torch.save({"model": model.state_dict(), "config": model.cfg.to_dict()}, "lens.pth")
    return "lens.pth"


def assert_same_logits(actual_model, expected_model):
    torch.testing.assert_close(
        extract_logits(actual_model(TINY.ids)), extract_logits(expected_model(TINY.ids)), atol=2e-4, rtol=0
    )


@pytest.mark.parametrize("changes", VARIANTS, ids=str)
def test_a_hooked_transformer_is_read_and_written_with_its_logits(changes):
    model = build_random_model(**changes)
    assert_same_logits(gpt2port.load(save_checkpoint(model)), model)

    run_cli("convert", "lens.pth", "--to", "transformer-lens", "-o", "out.pth", "--prove")
    saved = torch.load("out.pth")
    reloaded = build_model(saved["config"])
    reloaded.load_state_dict(saved["model"], strict=True)
    assert_same_logits(reloaded, model)


def test_a_round_trip_adds_no_lm_head_or_lm_head_bias():
    run_cli("convert", TINY.save_hf("hf"), "--to", "transformer-lens", "-o", "lens.pth")
    run_cli("convert", "lens.pth", "--to", "gptmodel", "-o", "book.pth")
    book = TINY.build_book_model()
    book.load_state_dict(torch.load("book.pth"), strict=True)
    TINY.assert_same_logits(book)
    run_cli("convert", "lens.pth", "--to", "openai", "-o", "tied")


def test_the_config_is_found_under_cfg_or_in_a_sidecar_file_and_else_assumed():
    model = build_random_model(act_fn="relu")
    torch.save({"state_dict": model.state_dict(), "cfg": model.cfg}, "pickled.pth")
    assert_same_logits(gpt2port.load("pickled.pth"), model)

    torch.save(model.state_dict(), "bare.pth")
    report = gpt2port.inspect("bare.pth")
    assert report.config["n_head"] == 4
    assert_has_note(report.notes, "gelu_assumed")
    Path("config.json").write_text(json.dumps(CONFIG | {"act_fn": "relu"}))
    assert_same_logits(gpt2port.load("bare.pth"), model)


def test_folded_and_centered_weights_convert_only_with_their_config():
    model = build_random_model()
    model.process_weights_()
    assert "ln_final.w" not in model.state_dict()
    assert "LNPre" in run_cli("convert", save_checkpoint(model), "-o", "out.pth").stdout
    assert_same_logits(gpt2port.load("out.pth"), model)
    run_cli("convert", "lens.pth", "--to", "hf", "-o", "hf")  # which cannot store the b_U that folding leaves
    assert_same_logits(peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("hf"), model)

    torch.save(model.state_dict(), "bare.pth")
    assert_error(run_cli_expecting_error("convert", "bare.pth"), "missing_option", "fold_ln")


@pytest.mark.parametrize(
    "changes",
    [
        {"normalization_type": None},
        {"normalization_type": "RMS"},
        {"normalization_type": "RMSPre"},
        {"normalization_type": "LNPre", "final_rms": True},
        {"attn_only": True},
        {"gated_mlp": True},
        {"parallel_attn_mlp": True},
        {"attention_dir": "bidirectional"},
        {"positional_embedding_type": "shortformer"},
        {"positional_embedding_type": "rotary"},
        {"attn_scores_soft_cap": 5.0},
        {"output_logits_soft_cap": 5.0},
        {"window_size": 4, "attn_types": ["global", "local"], "use_local_attn": True},
    ],
    ids=str,
)
def test_another_architecture_is_refused_by_its_configs_key(changes):
    error = run_cli_expecting_error("convert", save_checkpoint(build_random_model(**changes)))
    assert_error(error, "unsupported_model", list(changes)[-1])


def test_solu_is_refused_by_name():
    error = run_cli_expecting_error("convert", save_checkpoint(build_random_model(act_fn="solu")))
    assert_error(error, "unsupported_model", "'solu'")


def test_a_live_hooked_transformer_is_filled_by_its_names():
    model = build_model(CONFIG)
    gpt2port.load_into(model, TINY.save_hf("hf"))
    TINY.assert_same_logits(model)
