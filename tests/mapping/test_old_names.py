"""The names that GPT-2 had in PyTorch before transformers."""

import json
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, extract_logits, randomize_parameters

TINY = TinyGPT2()
SIZES = {"n_positions": 16, "n_ctx": 16, "n_embd": 32, "n_layer": 2, "n_head": 4}


@pytest.fixture
def legacy_model():
    """pytorch_pretrained_bert's model, and its config.json, which has no model_type."""
    library = peers.require_module("pytorch_pretrained_bert")
    Path("config.json").write_text(json.dumps(SIZES | {"vocab_size": TINY.n_vocab}))
    return randomize_parameters(library.GPT2LMHeadModel(library.GPT2Config(TINY.n_vocab, **SIZES)))


def assert_converts(path, model):
    run_cli("convert", path, "--to", "hf", "--dtype", "float32", "-o", "out")
    converted = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("out")
    torch.testing.assert_close(
        extract_logits(converted(TINY.ids)), extract_logits(model(TINY.ids)[0]), atol=2e-4, rtol=0
    )
    return converted


@pytest.mark.parametrize("is_tied", [True, False])
def test_dialogpts_pkl_converts(legacy_model, is_tied):
    if not is_tied:
        legacy_model.lm_head.decoder.weight = torch.nn.Parameter(legacy_model.lm_head.decoder.weight.flip(0))
    torch.save(legacy_model.half().state_dict(), "small_ft.pkl", _use_new_zipfile_serialization=False)
    assert assert_converts("small_ft.pkl", legacy_model.float()).config.tie_word_embeddings == is_tied


def test_the_first_ports_single_letter_suffixes_convert(legacy_model):
    state = {}
    for name, tensor in legacy_model.transformer.state_dict().items():
        if not name.startswith(("wte", "wpe")):
            name = name.replace(".bias", ".b").replace(".weight", ".g" if "ln_" in name else ".w")
        state[name] = tensor
    assert "h.0.attn.b" in state  # the mask
    torch.save(state, "pytorch_model.bin")
    assert_converts("pytorch_model.bin", legacy_model)


def test_a_tensor_under_both_its_names_is_refused(legacy_model):
    torch.save(legacy_model.state_dict() | {"lm_head.weight": torch.ones(TINY.n_vocab, 32)}, "both.pth")
    assert_error(run_cli_expecting_error("convert", "both.pth", "--from", "hf"), "layout_mismatch", "lm_head.weight")


def test_a_tables_own_names_override_inherited_suffix_aliases():
    Path("own.toml").write_text('extends = "hf"\n[rules]\n"model/ln_f/g" = { to = "final.g" }\n')
    run_cli("convert", TINY.save_hf("hf"), "--to", "own.toml", "-o", "own.pth")
    TINY.assert_same_logits(gpt2port.load("own.pth", from_layout="own.toml"))
