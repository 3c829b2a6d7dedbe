"""Exact rewrites of GPT-2 variants, checked in the programs that load the outputs."""

import json
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import gpt2port
import peers
from assertions import assert_contains_values, assert_error, assert_has_note, get_note_codes
from commands import run_cli, run_cli_expecting_error
from gpt2port.export import rewrites
from models import TinyGPT2, extract_logits, randomize_parameters

BY_LAYER, UNSCALED = {"scale_attn_by_inverse_layer_idx": True}, {"scale_attn_weights": False}
HF_ACTIVATIONS = {"tanh": "gelu_new", "exact": "gelu", "relu": "relu", "silu": "silu"}


def assert_same_logits(model, expected, tiny):
    np.testing.assert_allclose(extract_logits(model.eval()(tiny.ids)), extract_logits(expected(tiny.ids)), atol=3e-4)


def load_pretrained(directory):
    return peers.require_module("transformers").AutoModelForCausalLM.from_pretrained(directory)


def load_book_model(tiny, state):
    model = tiny.build_book_model()
    model.load_state_dict(state)
    return model


def save_bundled_model(tiny, path="source.pth", **changes):
    """Save a GPTModel with `changes` in its cfg as a training script would, with a character table."""
    model = randomize_parameters(gpt2port.GPTModel(tiny.cfg | changes), tiny.seed)
    torch.save({"model": model.state_dict(), "config": model.cfg}, path)
    tiny.save_character_tokenizer(".")
    return model


def build_reference_model(tiny, model):
    """Return transformers' class with the weights, hyperparameters and head bias of `model`, without using gpt2port."""
    cfg, state = model.cfg, model.state_dict()
    reference = tiny.build_hf_model(activation_function=HF_ACTIVATIONS[cfg["activation"]], tie_word_embeddings=False)
    reference.lm_head, reference.transformer.wte, reference.transformer.wpe = (
        model.out_head,
        model.tok_emb,
        model.pos_emb,
    )
    reference.transformer.ln_f = model.final_norm
    for layer, (hf_module, block) in enumerate(zip(reference.transformer.h, model.trf_blocks, strict=True)):
        parts = [f"trf_blocks.{layer}.att.W_{part}" for part in ("query", "key", "value")]
        hf_module.attn.c_attn.weight.data = torch.cat([state[f"{part}.weight"] for part in parts]).T
        hf_module.attn.c_attn.bias.data = torch.cat([state[f"{part}.bias"] for part in parts])
        hf_module.ln_1, hf_module.ln_2, hf_module.attn.c_proj = block.norm1, block.norm2, block.att.out_proj
        hf_module.mlp.c_fc, _, hf_module.mlp.c_proj = block.ff.layers
        if cfg["attention_scales"]:
            hf_module.attn.scaling = cfg["attention_scales"][layer]
    return reference


def get_check_status(verification, name):
    return next(check.status for check in verification.checks if check.name == name)


@pytest.mark.parametrize(
    "flags",
    [BY_LAYER, UNSCALED, BY_LAYER | UNSCALED, *({"activation_function": name} for name in ("relu", "silu", "swish"))],
)
def test_transformers_flags_round_trip_with_equal_weights(flags):
    tiny = TinyGPT2(n_layer=3)
    source, expected = tiny.save_hf("source", **flags), tiny.build_hf_model(**flags)
    assert_same_logits(gpt2port.load(source), expected, tiny)
    file_report = gpt2port.convert(source, "alone.safetensors", to="hf", prove=True)
    assert_has_note(file_report.notes, "config_omitted", *(f"{key}=" for key in flags))
    assert not gpt2port.convert(file_report.path, "back", to="hf").rewritten
    assert_same_logits(load_pretrained("back"), expected, tiny)
    before, after = load_file("source/model.safetensors"), load_file("back/model.safetensors")
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"cuda_graph": True}])
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_generation_matches_transformers(activation, options):
    tiny, flags = TinyGPT2(n_layer=3, n_ctx=64), BY_LAYER | {"activation_function": activation}
    prompts = tiny.ids[0, :16].view(4, 4)
    mask, beams = torch.ones_like(prompts), options.get("num_beams", 1)
    expected = tiny.build_hf_model(**flags).generate(prompts, attention_mask=mask, max_new_tokens=50, num_beams=beams)
    actual = gpt2port.generate(gpt2port.load(tiny.save_hf("source", **flags)), prompts, 50, **options)
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize("seed", range(12))
def test_random_features_convert_with_equal_logits_or_are_refused(seed):
    rng = random.Random(seed)
    tiny = TinyGPT2(seed, n_vocab=rng.choice([20, 32, 95]), n_layer=3)
    features = {
        "activation": list(HF_ACTIVATIONS)[seed % 4],
        "attention_scales": rng.choice([None, [32**-0.5] * 3, [1, 1 / 2, 1 / 3], [rng.random() for _ in range(3)]]),
        "head_bias": rng.random() < 0.7,
        "tie_head": rng.random() < 0.5,
    }
    model = save_bundled_model(tiny, **features)
    expected = build_reference_model(tiny, model)
    assert_same_logits(model, expected, tiny)
    gpt2port.convert("source.pth", "hf", to="hf", tokenizer="characters.json")
    assert_same_logits(load_pretrained("hf"), expected, tiny)

    is_supported = {
        "gguf": features["activation"] in ("tanh", "relu"),
        "gptmodel-fast": features["activation"] == "tanh",
        "nanogpt": features["activation"] == "exact" and features["tie_head"],
    }
    for layout in is_supported:
        try:
            report = gpt2port.convert("source.pth", f"out-{layout}", to=layout, tokenizer="characters.json")
        except gpt2port.Gpt2PortError as error:
            needs_own_head = layout == "nanogpt" and features["head_bias"] and tiny.n_vocab >= tiny.n_embd
            assert needs_own_head or not is_supported[layout]
            assert_error(error, "incompatible_target", 'to="hf"')
        else:
            assert is_supported[layout]
            assert_same_logits(gpt2port.load(report.path), expected, tiny)
            assert gpt2port.verify(report.path, against="source.pth").ok
            assert gpt2port.diff(report.path, "source.pth").identical


def test_attention_scales_fold_into_q_for_book_class():
    tiny = TinyGPT2(n_layer=3)
    source = tiny.save_hf("source", **BY_LAYER)
    report = json.loads(run_cli("convert", source, "-o", "out.pth", "--prove", "--json").stdout)
    assert len(report["rewritten"]) == 1
    assert_same_logits(load_book_model(tiny, torch.load("out.pth")), tiny.build_hf_model(**BY_LAYER), tiny)
    with pytest.warns(UserWarning, match="rewrote"):
        assert_same_logits(load_book_model(tiny, gpt2port.state_dict(source)), tiny.build_hf_model(**BY_LAYER), tiny)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_source_is_upcast_before_rewrite(dtype):
    tiny = TinyGPT2(n_layer=3)
    model = tiny.build_hf_model(**BY_LAYER).to(dtype)
    model.save_pretrained("source")
    report = gpt2port.convert("source", "out.pth")
    assert report.dtype == "float32" and report.drift is None and report.rewritten[0].code == "upcast_to_float32"
    assert_same_logits(load_book_model(tiny, torch.load("out.pth")), model.float(), tiny)
    assert gpt2port.convert("source", "half.pth", dtype=dtype).drift > 0
    assert gpt2port.verify("half.pth", against="source").ok


def test_default_attention_scale_is_not_stored(tiny):
    save_bundled_model(tiny, attention_scales=[8**-0.5] * 2)
    assert gpt2port.convert("source.pth", "out.pth").config.attention_scales is None


def test_book_classifier_converts_to_transformers(tiny):
    model = tiny.build_book_model()
    model.out_head = randomize_parameters(torch.nn.Linear(tiny.n_embd, 3))
    torch.save(model.state_dict(), "source.pth")
    report = gpt2port.convert("source.pth", "out", to="hf", n_head=4, from_layout="gptmodel")
    assert get_note_codes(report.rewritten) == ["head_bias_folded_into_norm"]
    hf_module = peers.require_module("transformers").AutoModelForSequenceClassification.from_pretrained("out")
    np.testing.assert_allclose(extract_logits(hf_module(tiny.ids)), extract_logits(model(tiny.ids))[-1], atol=1e-4)


def test_tied_head_stays_tied_if_bias_folds_into_norm():
    tiny = TinyGPT2(n_vocab=20)
    model = save_bundled_model(tiny, head_bias=True, tie_head=True)
    gpt2port.convert("source.pth", "out", to="hf")
    assert "lm_head.weight" not in load_file("out/model.safetensors")
    assert_same_logits(load_pretrained("out"), model, tiny)


@pytest.mark.parametrize("row_difference", [0, 1e-5])
def test_bias_folds_into_ill_conditioned_head_with_zero_norm_weight(row_difference):
    tiny = TinyGPT2(n_vocab=20)
    model = save_bundled_model(tiny, head_bias=True)
    model.out_head.weight.data[1] = model.out_head.weight[0] + row_difference * model.out_head.weight[1]
    model.final_norm.scale.data[3] = 0
    torch.save({"model": model.state_dict(), "config": model.cfg}, "source.pth")
    assert get_note_codes(gpt2port.convert("source.pth", "out", to="hf").rewritten) == ["head_bias_folded_into_head"]
    assert_same_logits(load_pretrained("out"), model, tiny)


def test_head_bias_folds_into_final_norm_without_bias():
    tiny = TinyGPT2(n_vocab=20)
    Path("own.toml").write_text('extends = "nanogpt"\n[rules]\n"model/head/b" = { to = "lm_head.bias" }\n')
    bias = torch.linspace(-1, 1, 20)
    torch.save(tiny.build_nanogpt_state_dict(bias=False) | {"lm_head.bias": bias}, "source.pth")
    gpt2port.convert("source.pth", "out", to="hf", from_layout="own.toml", n_head=4)
    expected = tiny.build_hf_model(activation_function="gelu")
    for name, parameter in expected.named_parameters():
        if name.endswith(".bias"):
            parameter.data.zero_()
    assert_same_logits(load_pretrained("out"), lambda ids: expected(ids).logits + bias, tiny)


def test_relu_model_runs_in_llama_cpp_and_round_trips():
    tiny = TinyGPT2(n_vocab=95, n_ctx=64)
    model = save_bundled_model(tiny, activation="relu", attention_scales=[32**-0.5] * 2, head_bias=True)
    report = gpt2port.convert("source.pth", "out.gguf", tokenizer="characters.json", prove=True)
    assert get_note_codes(report.rewritten) == ["attention_scale_folded", "head_bias_folded_into_head", "relu_as_gelu"]
    reference, ids = build_reference_model(tiny, model), [ord(letter) - 32 for letter in "Once"]
    for _ in range(30):
        ids.append(int(extract_logits(reference(torch.tensor([ids])))[-1].argmax()))
    command = [peers.require_program("llama-simple"), "-m", "out.gguf", "-n", "30", "Once"]
    text = subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout
    assert text.strip() == "".join(chr(token_id + 32) for token_id in ids).strip()

    reloaded = gpt2port.load("out.gguf")
    assert reloaded.cfg["activation"] == "relu"
    for name, tensor in model.trf_blocks[0].ff.state_dict().items():
        assert torch.equal(reloaded.trf_blocks[0].ff.state_dict()[name], tensor)


@pytest.mark.parametrize(
    ("activation", "flags", "code", "values"),
    [
        ("relu", ["--to", "gguf", "--dtype", "float16"], "incompatible_target", ["ReLU", "float16"]),
        ("relu", ["--to", "gguf", "--dtype", "q8_0"], "incompatible_target", ["--dtype float32"]),
        ("relu", ["--to", "gptmodel"], "incompatible_target", ["--to hf", "gguf"]),
        ("relu", ["--to", "gptmodel", "--activation", "tanh"], "invalid_option", ["ReLU", "--activation"]),
        ("silu", ["--to", "gguf"], "incompatible_target", ["SiLU", "tanh GELU"]),
    ],
)
def test_error_names_activation_and_next_step(tiny, activation, flags, code, values):
    source = tiny.save_character_tokenizer(tiny.save_hf("source", activation_function=activation))
    assert_error(run_cli_expecting_error("convert", source, "-o", "out", *flags), code, *values)


def test_custom_table_has_only_declared_hyperparameters(tiny):
    flags = BY_LAYER | {"activation_function": "relu"}
    source = tiny.save_hf("source", **flags)
    Path("silent.toml").write_text('extends = "mingpt"\nfixed = false\n')
    assert_error(
        run_cli_expecting_error("convert", source, "--to", "silent.toml", "-o", "out.pth"),
        "incompatible_target",
        'activation = "relu"',
    )

    Path("own.toml").write_text('extends = "mingpt"\n[fixed]\nactivation = "relu"\nattention_scale = 0.125\n')
    with pytest.warns(UserWarning, match="rewrote"):
        torch.save(gpt2port.state_dict(source, "own.toml"), "bare.pth")
    model = gpt2port.load("bare.pth", from_layout="own.toml", n_head=4)
    assert model.cfg["attention_scales"] == (0.125, 0.125)
    assert_same_logits(model, tiny.build_hf_model(**flags), tiny)


def test_incorrect_rewrite_fails_verification(tiny, monkeypatch):
    monkeypatch.setattr(rewrites, "rescale_queries", lambda variables, old_config, new_config: variables)
    assert_error(
        run_cli_expecting_error("convert", tiny.save_hf("source", **BY_LAYER), "-o", "out.pth"),
        "verification_failed",
        "failed   rewrite",
    )
    assert not Path("out.pth").exists()


def test_relu_is_verified_as_gelu(tiny):
    """Inputs this small are still near zero after the factor, where GELU is no ReLU."""
    model = tiny.build_hf_model(activation_function="relu")
    mlp = model.transformer.h[0].mlp
    for parameter, factor in [(mlp.c_fc.weight, 1e-5), (mlp.c_fc.bias, 1e-5), (mlp.c_proj.weight, 1e5)]:
        parameter.data *= factor
    model.save_pretrained("source")
    assert_error(
        run_cli_expecting_error("convert", tiny.save_character_tokenizer("source"), "-o", "out.gguf"),
        "verification_failed",
        "failed   rewrite",
    )


def test_equal_weights_with_other_scales_differ(tiny):
    plain, scaled = tiny.save_hf("plain"), tiny.save_hf("scaled", **BY_LAYER)
    difference = gpt2port.diff(plain, scaled)
    assert list(difference.settings) == ["attention_scales"] and not any(difference.changes.values())
    assert get_check_status(gpt2port.verify(plain, against=scaled), "source") == "failed"


def test_dry_run_lists_rewrites(tiny):
    save_bundled_model(tiny, activation="relu", attention_scales=[1, 1], head_bias=True)
    report = gpt2port.convert("source.pth", "out.gguf", tokenizer="characters.json", dry_run=True)
    assert len(report.rewritten) == 3 and not Path("out.gguf").exists()


@pytest.mark.parametrize("scales", [0.5, [1], [1, 0], [1, "2"], [1, float("nan")]])
def test_invalid_attention_scales_are_refused(tiny, scales):
    with pytest.raises(gpt2port.Gpt2PortError) as caught:
        gpt2port.GPTModel(tiny.cfg | {"attention_scales": scales})
    assert caught.value.code in ("invalid_config", "invalid_option")
    assert_contains_values(str(caught.value), "attention_scales")
    torch.save(
        {"model": tiny.build_book_model().state_dict(), "config": tiny.cfg | {"attention_scales": scales}}, "source.pth"
    )
    assert_error(
        run_cli_expecting_error("convert", "source.pth", "-o", "out.pth"), "invalid_config", "attention", "scales"
    )
