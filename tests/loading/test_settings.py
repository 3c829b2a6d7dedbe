"""Stop ids, labels, dropout and unknown keys are preserved on every route. transformers checks the outputs."""

import argparse
import json
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note, expect_error
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, extract_logits, train_tokenizer

TINY = TinyGPT2(n_vocab=300)
SETTINGS = {"eos_token_id": [7, 8], "bos_token_id": 3, "pad_token_id": 4, "attn_pdrop": 0.0, "resid_pdrop": 0.3}


def load_pretrained(directory, class_name="AutoModelForCausalLM"):
    return getattr(peers.require_module("transformers"), class_name).from_pretrained(directory)


def update_json(path, **entries):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | entries))


@pytest.fixture
def source():
    model = TINY.build_hf_model(**SETTINGS, my_dataset="poems")
    model.generation_config.update(eos_token_id=[8, 9], max_new_tokens=77)
    model.save_pretrained("source")
    train_tokenizer("source")
    return "source"


def assert_has_settings(directory):
    model = load_pretrained(directory)
    assert {key: getattr(model.config, key) for key in SETTINGS} == SETTINGS
    assert (model.config.embd_pdrop, model.config.my_dataset) == (0.1, "poems")
    assert (model.generation_config.eos_token_id, model.generation_config.max_new_tokens) == ([8, 9], 77)


@pytest.mark.parametrize("layout", ["hf", "gptmodel", "build-nanogpt", "mingpt", "gguf", "openai", "llmc"])
def test_settings_round_trip_through_any_layout(source, layout):
    intermediate = gpt2port.convert(source, "intermediate/", to=layout, verify=False).path
    assert_has_settings(gpt2port.convert(intermediate, "round-trip", to="hf", verify=False).path)


@pytest.mark.parametrize("loader", ["load", "load_into", "transformers"])
def test_settings_round_trip_through_a_live_module(source, loader):
    model = load_pretrained(source) if loader == "transformers" else gpt2port.load(source)
    if loader == "load_into":
        model = gpt2port.GPTModel(model.cfg)
        gpt2port.load_into(model, source)
    gpt2port.save(model, "round-trip", to="hf", verify=False)
    assert_has_settings("round-trip")
    assert gpt2port.load_tokenizer("round-trip").encode("the fox") == gpt2port.load_tokenizer(source).encode("the fox")


def test_module_dropout_rates_are_saved(source):
    model = gpt2port.load(source)
    assert (model.drop_emb.p, model.trf_blocks[0].att.dropout.p, model.trf_blocks[0].drop_resid.p) == (0.1, 0, 0.3)
    gpt2port.save(gpt2port.load(source, drop_rate=0.2), "out", to="hf", verify=False)
    config = load_pretrained("out").config
    assert (config.embd_pdrop, config.attn_pdrop, config.resid_pdrop) == (0.2, 0.2, 0.2)


def test_nanogpt_zero_dropout_is_preserved(tiny):
    torch.save(tiny.build_nanogpt_checkpoint(), "ckpt.pt")
    assert load_pretrained(gpt2port.convert("ckpt.pt", to="hf", verify=False).path).config.resid_pdrop == 0


def test_key_deleted_from_the_config_is_not_restored_from_metadata(source):
    gpt2port.convert(source, "out", to="hf", verify=False)
    Path("out/generation_config.json").unlink()
    update_json("out/config.json", eos_token_id=5)
    assert (
        load_pretrained(gpt2port.convert("out", "again", to="hf", verify=False).path).generation_config.eos_token_id
        == 5
    )


def test_labels_are_dropped_with_a_new_head(tiny):
    tiny.build_hf_model(
        "GPT2ForSequenceClassification", id2label=dict(enumerate("abc")), pad_token_id=0
    ).save_pretrained("hf")
    gpt2port.save(gpt2port.load("hf"), "same", to="hf", verify=False)
    gpt2port.save(gpt2port.load("hf", num_classes=3, head_bias=False), "fresh", to="hf", verify=False)
    same, fresh = (load_pretrained(directory, "AutoConfig") for directory in ("same", "fresh"))
    assert (same.id2label[0], same.pad_token_id, fresh.id2label[0]) == ("a", 0, "LABEL_0")


def test_generate_stops_at_any_configured_eos_id(source):
    def generate_completion():
        return json.loads(run_cli("generate", source, "the", "--max-new-tokens", 9, "--json").stdout)["completions"][0]

    unrestricted = generate_completion()
    update_json("source/generation_config.json", eos_token_id=[299, unrestricted["new_ids"][-1]])
    expected_ids = load_pretrained(source).generate(
        torch.tensor([unrestricted["prompt_ids"]]), max_new_tokens=9, do_sample=False
    )
    assert (
        generate_completion()["new_ids"]
        == expected_ids[0, len(unrestricted["prompt_ids"]) : -1].tolist()
        != unrestricted["new_ids"]
    )


def test_script_config_entries_are_not_written_to_the_output(tiny):
    torch.save({"model": tiny.build_hf_model().state_dict(), "config": {"n_head": 4, "wandb_key": "secret"}}, "ckpt.pt")
    gpt2port.convert("ckpt.pt", "out", to="hf", verify=False)
    assert not any(b"secret" in path.read_bytes() for path in Path("out").iterdir())


GPTMODEL_CONFIG = {"n_heads": 2, "activation": "exact", "norm_eps": 0.1}
HF_CONFIG = {"n_head": 2, "activation_function": "gelu", "layer_norm_epsilon": 0.1}


@pytest.mark.parametrize(
    "entries",
    [
        {"config": GPTMODEL_CONFIG},
        {"cfg": HF_CONFIG},
        {"args": argparse.Namespace(**HF_CONFIG)},
        {"hyper_parameters": {"lr": 0.1, "config": HF_CONFIG}},
        {"teacher": {"n_embd": 64, "n_head": 8}, "student": GPTMODEL_CONFIG},
        HF_CONFIG,
    ],
)
@pytest.mark.parametrize("layout", ["gptmodel", "hf"])
@pytest.mark.quick
def test_embedded_config_is_read_under_any_key(tiny, entries, layout):
    torch.save({"state_dict": gpt2port.state_dict(tiny.save_hf("hf"), layout), **entries}, "ckpt.pt")
    report = gpt2port.convert("ckpt.pt", "out", to="hf", verify=False)
    assert not report.assumed
    assert extract_logits(load_pretrained("out")(tiny.ids)) == pytest.approx(
        extract_logits(tiny.build_hf_model(**HF_CONFIG)(tiny.ids)), abs=1e-4
    )


def test_adjacent_config_file_is_read(tiny):
    torch.save(tiny.build_book_model().state_dict(), "model.pth")
    Path("config.json").write_text(json.dumps(tiny.cfg | GPTMODEL_CONFIG))
    config = gpt2port.convert("model.pth", "out", to="hf", verify=False).config
    assert (config.n_head, config.activation, config.epsilon) == (2, "exact", 0.1)


@pytest.mark.quick
def test_conflicting_configs_are_an_error(tiny):
    torch.save({"model": tiny.build_book_model().state_dict(), "a": {"n_heads": 2}, "b": {"n_head": 4}}, "ckpt.pt")
    assert_error(run_cli_expecting_error("convert", "ckpt.pt"), "invalid_config", "n_head", 2, 4)


def test_nanogpt_model_args_override_its_training_options(tiny):
    torch.save(tiny.build_nanogpt_checkpoint() | {"config": {"n_head": 8}}, "ckpt.pt")
    assert gpt2port.convert("ckpt.pt", to="hf", verify=False).config.n_head == 4


def test_nanogpt_config_under_another_key_implies_exact_gelu(tiny):
    torch.save(
        {"model": tiny.build_nanogpt_state_dict(), "config": tiny.build_nanogpt_checkpoint()["model_args"]}, "ckpt.pt"
    )
    report = gpt2port.convert("ckpt.pt", to="hf", verify=False)
    assert report.config.activation == "exact"
    assert_has_note(report.assumed, "gelu_assumed", "exact GELU")


@pytest.mark.parametrize(
    "entry",
    [
        {"is_causal": False},
        {"sliding_window": 4},
        {"auto_map": {"AutoModelForCausalLM": "mine.Model"}},
    ],
)
@pytest.mark.quick
def test_unsupported_transformers_key_is_an_error(tiny, entry):
    update_json(tiny.save_hf("hf") / "config.json", **entry)
    assert_error(run_cli_expecting_error("convert", "hf", "--to", "hf"), "unsupported_model", *entry)


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bool, torch.uint8])
@pytest.mark.quick
def test_stored_mask_must_be_causal(tiny, dtype, suffix):
    save = torch.save if suffix == ".pth" else peers.require_module("safetensors.torch").save_file
    state = {name: t.to(dtype) if "mask" in name else t for name, t in tiny.build_book_model().state_dict().items()}
    save(state, f"causal{suffix}")
    assert gpt2port.convert(f"causal{suffix}", n_head=4, from_layout="gptmodel").verified
    state["trf_blocks.1.att.mask"][12, 0] = 1
    save(state, f"window{suffix}")
    with expect_error("unsupported_model", "trf_blocks.1.att.mask"):
        gpt2port.convert(f"window{suffix}", "out.pth", n_head=4, from_layout="gptmodel")


@pytest.mark.parametrize("function", [gpt2port.load, gpt2port.state_dict])
@pytest.mark.quick
def test_loading_warns_only_of_assumptions_and_omissions(tiny, function):
    torch.save({"model": tiny.build_book_model().state_dict(), "config": {"n_heads": 4}}, "sizes.pth")
    with pytest.warns(UserWarning, match="tanh GELU") as caught:
        function("sizes.pth")
    assert caught[0].filename == __file__
    optimizer = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []}
    torch.save({"model": tiny.build_book_model().state_dict(), "optimizer": optimizer}, "run.pth")
    with pytest.warns(UserWarning, match="optimizer"):
        function("run.pth", n_head=4, from_layout="gptmodel")
    directory = tiny.save_hf("hf")
    with warnings.catch_warnings(action="error"):
        function(directory)


def test_a_table_that_extends_hf_keeps_its_names_for_a_classifier(tiny):
    tiny.build_hf_model("GPT2ForSequenceClassification").save_pretrained("hf")
    Path("mine.toml").write_text('extends = "hf"\npads_vocabulary = true\n[rules]\n"model/wte" = { to = "words" }\n')
    gpt2port.convert("hf", "out.pth", to="mine.toml")
    assert {"words", "score.weight"} <= torch.load("out.pth").keys()
    assert gpt2port.diff("hf", "out.pth").identical


def test_script_configs_supply_keys_that_the_layout_config_lacks(tiny):
    saved = {"model": tiny.build_book_model().state_dict(), "config": {"n_heads": 4}}
    torch.save(saved | {"model_config": {"n_heads": 8, "activation": "exact"}}, "exact.pt")
    config = gpt2port.convert("exact.pt", to="hf", verify=False).config
    assert (config.n_head, config.activation) == (4, "exact")
    torch.save(saved | {"args": {"activation_function": "relu"}}, "relu.pt")
    assert gpt2port.load("relu.pt").cfg["activation"] == "relu"


@pytest.mark.parametrize(
    "text",
    ['{"n_heads": 8, "d_model": 512}', '{"emb_dim": 512, "n_heads": 8, "activation": "relu"}', "[1]", "// notes"],
)
def test_unrelated_config_file_is_ignored(tiny, text):
    torch.save(tiny.build_book_model().state_dict(), "model.pth")
    Path("config.json").write_text(text)
    assert_error(run_cli_expecting_error("convert", "model.pth"), "missing_option", "--n-head")
    assert gpt2port.convert("model.pth", n_head=4, from_layout="gptmodel").verified


@pytest.mark.parametrize(
    "entries", [{"a": {"n_heads": 2}, "b": {"n_head": 8}}, {"config": {"emb_dim": 768, "n_layers": 12, "n_heads": 12}}]
)
def test_n_head_overrides_stale_configs(tiny, entries):
    torch.save({"model": tiny.build_book_model().state_dict(), **entries}, "ckpt.pt")
    assert gpt2port.convert("ckpt.pt", n_head=4, from_layout="gptmodel").config.n_head == 4


def test_state_dict_in_a_transformers_directory_uses_both_config_files(source):
    torch.save(gpt2port.state_dict(source), "source/book.pth")
    assert_has_settings(gpt2port.convert("source/book.pth", "out", to="hf", verify=False).path)


def test_embedded_transformers_config_keeps_its_unknown_keys():
    model = TINY.build_hf_model(my_dataset="poems")
    torch.save({"state_dict": model.state_dict(), "hyper_parameters": {"config": model.config}}, "last.ckpt")
    assert (
        load_pretrained(gpt2port.convert("last.ckpt", "out", to="hf", verify=False).path).config.my_dataset == "poems"
    )


@pytest.mark.parametrize("layout", ["openai", "llmc"])
def test_settings_sidecar_is_written_only_for_non_default_settings(tiny, layout):
    gpt2port.convert(tiny.save_hf("plain"), "a/", to=layout, verify=False)
    assert not list(Path("a").glob("*.settings.json"))
    update_json("plain/generation_config.json", repetition_penalty=1.3)
    intermediate = gpt2port.convert("plain", "b/", to=layout, verify=False).path
    assert (
        load_pretrained(
            gpt2port.convert(intermediate, "round-trip", to="hf", verify=False).path
        ).generation_config.repetition_penalty
        == 1.3
    )


def test_config_from_before_layer_pruning_still_gives_hyperparameters(tiny):
    config = {"n_embd": 32, "n_layer": 12, "activation_function": "gelu"}
    torch.save({"model": tiny.build_hf_model().state_dict(), "config": config}, "m.pt")
    assert gpt2port.convert("m.pt", "out", to="hf", n_head=4).config.activation == "exact"
    torch.save({"model": tiny.build_hf_model().state_dict(), "config": config | {"scale_attn_weights": False}}, "m.pt")
    assert gpt2port.load("m.pt", n_head=4).cfg["attention_scales"] == (1, 1)


def test_array_under_a_size_key_is_ignored(tiny):
    torch.save({"model": tiny.build_hf_model().state_dict(), "sweep": {"n_embd": np.array([32, 64])}}, "m.pt")
    assert gpt2port.convert("m.pt", "out.pth", n_head=4, from_layout="hf").config.n_embd == 32


def test_config_in_a_settings_sidecar_is_read_and_not_passed_through(tiny):
    prefix = gpt2port.convert(tiny.save_hf("hf"), "tf/", to="openai", verify=False).path
    Path("tf/hparams.json").unlink()
    config = {"n_embd": 32, "n_head": 2, "activation": "relu"}
    Path("tf/model.ckpt.settings.json").write_text(json.dumps({"gpt2port.config": config}))
    gpt2port.convert(prefix, "out", to="hf", verify=False)
    written = json.loads(Path("out/config.json").read_text())
    assert (written["n_head"], written["activation_function"], "gpt2port.config" in written) == (2, "relu", False)
