"""A config key that may change the logits is applied or rejected by name. Any other key is ignored."""

import argparse
import contextlib
import dataclasses
import enum
import json
import pprint
import random
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import yaml

import gpt2port
import peers
from assertions import assert_has_note, expect_error
from models import TinyGPT2, extract_logits

pytestmark = pytest.mark.quick

SIZES = {"n_layer": 2, "n_head": 4, "n_embd": 32, "block_size": 16}
TRAINING = {"learning_rate": 6e-4, "batch_size": 12, "out_dir": "runs/rope-vs-alibi", "wandb_run_name": "mup"}
OTHER_ARCHITECTURES = [
    {"mup_output_alpha": 4.0},
    {"mup_enabled": True, "mup_disable_attention_scaling": False},
    {"useRoPE": True},
    {"rope_theta": 10000, "rope_interleaved": False},
    {"alibi_bias": True, "bias": False},
    {"pos_emb_type": "sinusoidal"},
    {"use_pos_emb": False},
    {"window_size": 4},
    {"window_sizes": [16, 4]},
    {"causal": False},
    {"attn_logit_softcap": 30.0},
    {"qk_norm": 1},
    {"attn_scale": 1.0},
    {"scale_embeddings": True},
    {"logit_scale": 0.5},
    {"norm_type": "rms"},
    {"norm_first": False},
    {"parallel_block": True},
    {"use_residual": False},
    {"variant": "post-norm"},
    {"rope_freq": 10000, "use_scaled_rope": False},
    {"recurrent_steps": 3},
    {"attn_scale_init": 1.0},
    {"attn_impl": "local"},
    {"use_shortcut": False},
    {"mlp_type": "relu2"},
    {"model_type": "gpt_bigcode"},
    {"pos_type": 1},
    {"pos_emb": 2},
    {"layer_types": ["sliding_attention", "full_attention"]},
    {"quick_gelu": True},
    {"drop_pos_emb": True},
    {"ablation": "no_residual"},
    {"average_embeddings": True},
    {"pooling": "mean"},
    {"trainable_token_pos": "first"},
]
PLAIN_ARGUMENTS = [
    {"mup_enabled": False, "mup_width_multiplier": 4.0, "mup_disable_attention_scaling": True},
    {"use_rotary_embeddings": False, "rope_theta": 10000},
    {"rope": {"enabled": False, "theta": 10000}},
    {"pos_encoding": "learned", "rope_base": 10000},
    {"use_sliding_window": False, "window_size": 4},
    {"window_size": 16, "sliding_window": None, "logit_softcap": 0.0, "attn_window": -1},
    {"causal": True, "norm_type": "LayerNorm", "pre_norm": True, "residual_scale": 1.0, "attn_scale": 8**-0.5},
    {"mask_type": "causal", "pos_emb": 1, "ffn": 128, "max_pos_embeddings": 16, "drop_pos_emb": 0.1},
    {"use_adapter": False, "adapter_rank": 8},
    {"flash": True, "tie_weights": True, "mlp_ratio": 4, "d_ff": 128, "init_std": 0.02, "device": "cuda"},
    {"use_swa": False, "attention": "flash_attention_2", "vocab": "bert-base-chinese", "_target_": "src.GPT"},
    {"model_type": "gpt-mini", "pad_token_id": 3, "gradient_checkpointing": True, "qkv_bias": True},
    {"embedding": {"vocab_size": 101}, "ffn_config": {"act": "gelu", "bias": True}, "optimizer": {"lr": 1e-3}},
    {"attn_implementation": "flex_attention", "_attn_implementation_autoset": False, "experiment": "gelu-vs-relu"},
    {"attn_implementation": "kernels-community/flash-attn2", "temperature": 0.8, "top_k": 40, "max_new_tokens": 100},
    {"is_decoder": True, "decoder": "greedy", "pooling": "last", "accelerator": "gpu", "train_ratio": 0.9},
]
UNKNOWN_ARGUMENTS = [
    {"local_steps": 3},
    {"eval_loops": 2},
    {"test_time_iters": 4},
    {"momentum_residual": 0.9},
    {"mix_every": 2},
    {"data_dependent_decay": True},
    {"prompt_length": 4},
    {"attn_version": 2},
    {"drop_layers": [1]},
    {"init_state_mix": 0.5},
    {"seq_shift": 1},
    {"local_ctx": 4},
    {"log_n": True},
    {"pool_kernel": 3},
    {"n_skipped_layers": 1},
    {"block_causal": True},
    {"random_features": {"count": 8}},
    {"mixer_config": {"order": 2}},
    {"mixer": {"dim": 8, "order": 2}},
]
DISABLED_FEATURES = [
    *({key: None} for key in ("pos_emb", "positional_encoding", "norm_type", "final_norm", "causal", "act")),
    *({key: False} for key in ("residual", "final_norm", "ln_f", "use_ln1", "use_mlp", "has_attention", "is_causal")),
    *({key: False} for key in ("use_positions", "mlp_residual", "add_skip_connection", "layernorm_enabled")),
    *({key: True} for key in ("no_residual", "disable_layernorm", "no_pos_emb", "skip_mlp", "non_causal", "attn_only")),
    {"is_decoder": False},
    {"use_wpe": 0},
    {"pos_emb": ""},
    {"pos_emb": {"enabled": False}},
    {"pos_emb_config": {"enabled": False}},
    {"ablation": {"residual": False}},
    {"causal": [True, False]},
]
ENABLED_FEATURES = {"use_pos_emb": True, "no_residual": False, "final_norm": True, "use_mlp": 1, "disable_ln": None}
ABSENT_FEATURES = {"rope": None, "qk_norm": False, "post_norm": False, "emb_norm": None, "value_residual": False}
DEFAULTS = {"attn_scale": None, "attn_impl": None, "n_inner": None, "freeze_pos_emb": False, "no_bias": False}
ModelArguments = namedtuple("ModelArguments", [*SIZES, "use_relu"])
Attention = enum.Enum("Attention", ["LINEAR", "SOFTMAX"])


def save_in_checkpoint(key, wrap=dict):
    def save(state_dict, config):
        torch.save({"model": state_dict, key: wrap(config)}, "ckpt.pt")
        return "ckpt.pt"

    return save


def save_in_adjacent_file(name, serialize):
    def save(state_dict, config):
        torch.save(state_dict, "weights.pt")
        Path(name).write_text(serialize(config))
        return "weights.pt"

    return save


def save_in_header(serialize):
    def save(state_dict, config):
        tensors = {name: tensor.clone() for name, tensor in state_dict.items()}
        safetensors.torch.save_file(tensors, "weights.safetensors", serialize(config))
        return "weights.safetensors"

    return save


LOCATIONS = {
    "model_args": save_in_checkpoint("model_args"),
    "flat": save_in_checkpoint("args", lambda config: argparse.Namespace(**config | TRAINING)),
    "nested": save_in_checkpoint("hyper_parameters", lambda config: {"cfg": {"model": config, "train": TRAINING}}),
    "JSON text": save_in_checkpoint("config", json.dumps),
    "config.json": save_in_adjacent_file("config.json", json.dumps),
    "hparams.yaml": save_in_adjacent_file("hparams.yaml", lambda config: yaml.safe_dump({"model": config} | TRAINING)),
    "header JSON": save_in_header(lambda config: {"config": json.dumps(config)}),
    "header repr": save_in_header(lambda config: {"config": repr(config)}),
}


def select_cases(cases, location):
    """The two kinds of config get every case. The other locations only store them, so they share the cases."""
    others = [name for name in LOCATIONS if name not in ("model_args", "flat")]
    return cases[others.index(location) % 3 :: 3] if location in others else cases


@pytest.fixture(scope="module")
def state_dict():
    return TinyGPT2().build_nanogpt_state_dict()


@pytest.mark.parametrize("location", LOCATIONS)
def test_key_of_another_architecture_is_named_in_the_error(state_dict, location):
    for entries in select_cases(OTHER_ARCHITECTURES, location):
        source = LOCATIONS[location](state_dict, SIZES | entries)
        with expect_error("unsupported_model", f"{next(iter(entries))}=", "model_class=", "from_layout="):
            gpt2port.convert(source, "output", to="hf", verify=False)
    assert not Path("output").exists()


@pytest.mark.parametrize("location", LOCATIONS)
def test_plain_gpt2_opens_with_no_option(state_dict, location):
    for entries in select_cases(PLAIN_ARGUMENTS, location):
        report = gpt2port.inspect(LOCATIONS[location](state_dict, SIZES | entries))
        assert (report.problems, report.config["n_head"]) == ([], 4), entries


@pytest.mark.parametrize("seed", range(20))
def test_no_combination_of_harmless_keys_hides_another(state_dict, seed):
    rng = random.Random(seed)
    harmless = rng.choice(PLAIN_ARGUMENTS[6:]) | rng.choice(PLAIN_ARGUMENTS[6:])
    entries = rng.choice(OTHER_ARCHITECTURES)
    source = rng.choice(list(LOCATIONS.values()))(state_dict, SIZES | harmless | entries)
    assert f"{next(iter(entries))}=" in gpt2port.inspect(source).problems[0]


@pytest.mark.parametrize("value", [True, 3, "cubic", [1, 2], {"order": 2}])
def test_unknown_key_counts_only_in_the_models_own_arguments(state_dict, value):
    config = SIZES | {"frobnicate": value}
    assert "frobnicate" in gpt2port.inspect(LOCATIONS["model_args"](state_dict, config)).problems[0]
    assert gpt2port.inspect(LOCATIONS["flat"](state_dict, config)).problems == []


@pytest.mark.parametrize("key", ["model_args", "config"])
def test_harmless_word_does_not_make_an_unknown_argument_harmless(state_dict, key):
    for entries in UNKNOWN_ARGUMENTS:
        problems = gpt2port.inspect(save_in_checkpoint(key)(state_dict, SIZES | entries)).problems
        assert next(iter(entries)) in "".join(problems)
        assert gpt2port.inspect(LOCATIONS["flat"](state_dict, SIZES | entries)).problems == [], entries


def test_model_arguments_may_hold_known_training_options(state_dict):
    config = SIZES | TRAINING | {"max_iters": 5000, "eval_iters": 200, "warmup_steps": 10, "weight_decay": 0.1}
    assert gpt2port.inspect(LOCATIONS["model_args"](state_dict, config)).problems == []
    assert (
        "local_steps=3"
        in gpt2port.inspect(LOCATIONS["model_args"](state_dict, config | {"local_steps": 3})).problems[0]
    )


def test_model_arguments_without_sizes_are_checked(state_dict):
    source = LOCATIONS["model_args"](state_dict, {"local_steps": 3})
    with expect_error("unsupported_model", "local_steps=3"):
        gpt2port.convert(source, "output", to="hf", n_head=4)


@pytest.mark.parametrize("location", LOCATIONS)
def test_key_that_disables_a_gpt2_feature_is_named_in_the_error(state_dict, location):
    for entries in select_cases(DISABLED_FEATURES, location):
        problems = gpt2port.inspect(LOCATIONS[location](state_dict, SIZES | entries)).problems
        assert f"  {next(iter(entries))}" in "".join(problems)
    config = SIZES | ENABLED_FEATURES | ABSENT_FEATURES | DEFAULTS
    assert gpt2port.inspect(LOCATIONS[location](state_dict, config)).problems == []


@pytest.mark.parametrize("location", ["model_args", "flat"])
def test_enum_number_is_not_a_switch(state_dict, location):
    with expect_error("unsupported_model", "attn=", "Attention(1)"):
        gpt2port.convert(LOCATIONS[location](state_dict, SIZES | {"attn": Attention.LINEAR}), "output", to="hf")


def test_list_of_layer_configs_is_checked(state_dict):
    gpt2port.convert(LOCATIONS["flat"](state_dict, SIZES | {"layers": [{"window_size": 16}] * 2}), "output", to="hf")
    with expect_error("unsupported_model", "window_size=4"):
        gpt2port.convert(LOCATIONS["flat"](state_dict, SIZES | {"layers": [{}, {"window_size": 4}]}), "other", to="hf")


def test_epsilon_in_a_list_of_layer_configs_is_applied(state_dict):
    source = LOCATIONS["flat"](state_dict, SIZES | {"layers": [{"layer_norm_eps": 1e-2}] * 2})
    gpt2port.convert(source, "output", to="hf")
    assert json.loads(Path("output/config.json").read_text())["layer_norm_epsilon"] == 1e-2


@pytest.mark.parametrize("entries", [{"masking": False}, {"mask_type": "none"}])
def test_masking_counts_only_in_the_models_own_arguments(state_dict, entries):
    gpt2port.convert(LOCATIONS["flat"](state_dict, SIZES | entries), "output", to="hf")
    with expect_error("unsupported_model", "mask"):
        gpt2port.convert(LOCATIONS["model_args"](state_dict, SIZES | entries), "other", to="hf")


def test_named_tuple_gives_no_values(state_dict):
    torch.save({"model": state_dict, "model_args": ModelArguments(**SIZES, use_relu=True)}, "ckpt.pt")
    with expect_error("missing_option", "n_head=", "from_layout="):
        gpt2port.convert("ckpt.pt", "output", to="hf")


def test_training_config_does_not_imply_the_activation_of_a_named_tuple(state_dict):
    model_args = ModelArguments(**SIZES, use_relu=True)
    torch.save({"model": state_dict, "model_args": model_args, "config": SIZES | TRAINING}, "ckpt.pt")
    with expect_error("missing_option", "activation", "from_layout="):
        gpt2port.convert("ckpt.pt", "output", to="hf")
    assert gpt2port.convert("ckpt.pt", "output", to="hf", from_layout="nanogpt").verified


def test_from_layout_confirms_the_layouts_own_values(state_dict):
    source = LOCATIONS["model_args"](state_dict, SIZES | {"window_size": 4})
    report = gpt2port.convert(source, "output", to="hf", from_layout="nanogpt")
    assert report.verified
    assert_has_note(report.assumed, "config_keys_ignored", "window_size=4")


def test_training_config_may_name_other_models(state_dict):
    config = SIZES | {"distill_from": "llama-7b", "judge_model": "mistral-7b"}
    assert gpt2port.inspect(LOCATIONS["flat"](state_dict, config)).problems == []


def test_run_options_that_resemble_architecture_keys_are_ignored(state_dict):
    config = SIZES | {"group": "relu-ablation", "log_window": 4, "skip": 0, "temperature": 0.8}
    config |= {"pos": 0, "norm": torch.tensor(0.4), "early_stopping_window": 3}
    assert gpt2port.inspect(LOCATIONS["flat"](state_dict, config)).problems == []
    for location, key, value in [("flat", "skip", False), ("model_args", "skip", 0), ("model_args", "temperature", 2)]:
        with expect_error("unsupported_model", f"{key}={value}"):
            gpt2port.load(LOCATIONS[location](state_dict, SIZES | {key: value}))


def test_vocabulary_is_not_a_config(state_dict):
    tokens = {token: index for index, token in enumerate([*"abcdefghijklmnopq", "rope", "window"])}
    torch.save({"model": state_dict, "model_args": SIZES, "w2i": tokens}, "ckpt.pt")
    assert gpt2port.inspect("ckpt.pt").problems == []


@pytest.mark.parametrize(
    ("entries", "hf_entries"),
    [
        ({"act": "ReLU", "ln_eps": 1e-2}, {"activation_function": "relu", "layer_norm_epsilon": 1e-2}),
        ({"hidden_act": "nn.SiLU()"}, {"activation_function": "silu"}),
        ({"activation": "gelu", "gelu_approx": "tanh"}, {"activation_function": "gelu_new"}),
    ],
)
def test_hyperparameters_are_applied_under_any_name(tiny, state_dict, entries, hf_entries):
    expected_logits = extract_logits(tiny.build_hf_model(**hf_entries)(tiny.ids))
    configs = []
    for index, save in enumerate(LOCATIONS.values()):
        Path(str(index)).mkdir()
        with contextlib.chdir(str(index)):
            source = save(state_dict, {"num_heads": 4, "d_model": 32} | entries)
            configs.append(gpt2port.convert(source, "output", to="hf", verify=False, dry_run=index > 0).config)
    assert configs == configs[:1] * len(LOCATIONS)
    output = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("0/output")
    np.testing.assert_allclose(extract_logits(output(tiny.ids)), expected_logits, atol=1e-5)


def test_only_a_stock_transformers_class_ignores_unknown_keys(tiny):
    config_path = tiny.save_hf("source", use_rope=True) / "config.json"
    gpt2port.convert("source", "output", to="hf", verify=False)
    assert json.loads(Path("output/config.json").read_text())["use_rope"] is True

    config = json.loads(config_path.read_text()) | {"architectures": ["MyGPT2"]}
    config_path.write_text(json.dumps(config))
    assert "use_rope=True" in gpt2port.inspect("source").problems[0]
    config_path.write_text(json.dumps(config | {"use_rope": False}))
    assert gpt2port.inspect("source").problems == []


def test_model_args_without_dropout_are_nanogpts(state_dict):
    model_args = SIZES | {"vocab_size": 101, "bias": True}
    torch.save({"model": state_dict, "model_args": model_args, "config": model_args}, "ckpt.pt")
    report = gpt2port.inspect("ckpt.pt")
    assert (report.layout, report.config["activation"]) == ("nanogpt", "exact")


@pytest.mark.parametrize("activation", ["tanh", torch.nn.Tanh, "mish"])
def test_another_activation_is_an_error_even_with_from_layout(state_dict, activation):
    source = LOCATIONS["model_args"](state_dict, SIZES | {"activation": activation})
    with expect_error("unsupported_model", "activation="):
        gpt2port.convert(source, "output", to="hf", from_layout="nanogpt")


def test_yaml_scalars_have_their_types(state_dict):
    text = "n_embd: 32\nn_head: 4\nscale_attn_by_inverse_layer_idx: no\ncausal: yes\nnorm_eps: 1.e-3\n"
    report = gpt2port.inspect(save_in_adjacent_file("config.yaml", lambda _: text)(state_dict, {}))
    assert (report.problems, report.config["epsilon"], report.config.get("attention_scales")) == ([], 1e-3, None)


def test_stale_training_config_sets_the_activation_if_it_is_the_only_config(state_dict):
    config = TRAINING | {"n_embd": 768, "n_head": 12, "activation": "relu"}
    torch.save({"model": state_dict, "args": config}, "ckpt.pt")
    assert gpt2port.convert("ckpt.pt", to="hf", n_head=4, verify=False).config.activation == "relu"


@pytest.mark.parametrize("activation", ["relu", "mish"])
def test_stale_config_that_disagrees_makes_the_activation_a_missing_fact(state_dict, activation):
    probe_args = {"lr": 1e-3, "hidden_dim": 256, "num_layers": 1, "activation": activation}
    torch.save({"model": state_dict, "model_args": SIZES, "probe_args": probe_args}, "ckpt.pt")
    with expect_error("missing_option") as caught:
        gpt2port.load("ckpt.pt")
    assert [fact.options for fact in caught.value.facts] == [{"from_layout": "nanogpt"}]
    assert gpt2port.convert("ckpt.pt", to="hf", from_layout="nanogpt", verify=False).config.activation == "exact"


@pytest.mark.parametrize(
    ("model_entries", "stale_entries", "expected"),
    [({}, {"activation": "gelu", "ln_eps": 1e-5}, "exact"), ({"act": "silu"}, {"activation": "relu"}, "silu")],
)
def test_stale_config_is_ignored_if_it_agrees_or_is_overridden(state_dict, model_entries, stale_entries, expected):
    probe_args = {"lr": 1e-3, "hidden_dim": 256} | stale_entries
    torch.save({"model": state_dict, "model_args": SIZES | model_entries, "probe_args": probe_args}, "ckpt.pt")
    assert gpt2port.convert("ckpt.pt", to="hf", verify=False).config.activation == expected


def test_stale_config_with_another_epsilon_requires_from_layout(state_dict):
    probe_args = {"lr": 1e-3, "hidden_dim": 256, "ln_eps": 0.1}
    torch.save({"model": state_dict, "model_args": SIZES, "probe_args": probe_args}, "ckpt.pt")
    with expect_error("unsupported_model", "epsilon=0.1", "probe_args", "from_layout="):
        gpt2port.load("ckpt.pt")
    assert gpt2port.convert("ckpt.pt", to="hf", from_layout="nanogpt", verify=False).config.epsilon == 1e-5


@pytest.mark.parametrize(
    ("entries", "cause"),
    [({"use_rope": True}, "use_rope"), ({"act": "mish"}, "mish"), ({"ln_eps": 0.1}, "epsilon")],
)
def test_class_that_was_not_built_with_the_saved_config_is_an_error(tiny, entries, cause):
    torch.save({"model": tiny.build_book_model().state_dict(), "model_args": SIZES | entries}, "ckpt.pt")
    Path("factory.py").write_text("import models\ndef build(): return models.TinyGPT2().build_book_model()\n")
    with expect_error("invalid_config", "ckpt.pt", cause):
        gpt2port.convert("ckpt.pt", "output", to="hf", model_class="factory.py:build")
    with expect_error("unsupported_model", cause):
        gpt2port.load_into(tiny.build_book_model(), "ckpt.pt")


def test_class_that_implements_the_saved_config_loads_its_own_checkpoint(tiny):
    def build_model(multiplier):
        model = tiny.build_book_model()
        model.mup_output_alpha = multiplier
        model.register_forward_hook(lambda module, _, logits: logits * module.mup_output_alpha)
        return model

    trained, model = build_model(0.25), build_model(0.25)
    torch.nn.init.zeros_(model.out_head.weight)
    torch.save({"model": trained.state_dict(), "model_args": SIZES | {"mup_output_alpha": 0.25}}, "ckpt.pt")
    gpt2port.load_into(model, "ckpt.pt")
    assert torch.equal(model(tiny.ids), trained(tiny.ids))
    with expect_error("unsupported_model", "mup_output_alpha=0.25", 0.5):
        gpt2port.load_into(build_model(0.5), "ckpt.pt")

    torch.save({"model": trained.state_dict(), "model_args": SIZES | {"use_rope": True, "emb_scale": 3}}, "other.pt")
    with expect_error("unsupported_model", "use_rope=True", "emb_scale=3"):
        gpt2port.load_into(model, "other.pt")


def test_stock_config_passes_unknown_keys_in_nested_configs(tiny):
    path = tiny.save_hf("source") / "config.json"
    nested_configs = {"tracker_config": {"flush_after": 3}, "export_args": {"opset": 17}}
    path.write_text(json.dumps(json.loads(path.read_text()) | nested_configs))
    gpt2port.convert("source", "output", to="hf", verify=False)
    assert json.loads(Path("output/config.json").read_text()).items() >= nested_configs.items()


@pytest.mark.parametrize(
    "save",
    [
        LOCATIONS["JSON text"],
        LOCATIONS["header JSON"],
        save_in_adjacent_file("config.yaml", yaml.safe_dump),
        save_in_checkpoint("config", lambda config: f"GPT2Config {json.dumps(config, indent=2)}"),
    ],
    ids=["JSON text", "header JSON", "YAML", "repr"],
)
def test_transformers_config_as_text_is_applied(tiny, save):
    model = tiny.build_hf_model(scale_attn_by_inverse_layer_idx=True, layer_norm_epsilon=1e-3)
    source = save(model.state_dict(), json.loads(model.config.to_json_string()) | {"is_decoder": False})
    np.testing.assert_allclose(
        extract_logits(gpt2port.load(source)(tiny.ids)), extract_logits(model(tiny.ids)), atol=2e-4
    )


def test_transformers_config_object_is_plain_in_any_layout(tiny, state_dict):
    config = tiny.build_hf_model(is_decoder=False).config
    torch.save({"model": state_dict, "config": config}, "ckpt.pt")
    assert gpt2port.inspect("ckpt.pt").problems == []


@pytest.mark.parametrize(
    "keys",
    [("drop_rate_emb", "drop_rate_attn", "drop_rate_shortcut"), ("dropout_emb", "dropout_attn", "dropout_resid")],
)
def test_dropout_rates_are_read_under_any_name(state_dict, keys):
    source = LOCATIONS["model_args"](state_dict, SIZES | dict(zip(keys, (0.2, 0.3, 0.25), strict=True)))
    gpt2port.convert(source, "output", to="hf", verify=False)
    config = json.loads(Path("output/config.json").read_text())
    assert (config["embd_pdrop"], config["attn_pdrop"], config["resid_pdrop"]) == (0.2, 0.3, 0.25)


@pytest.mark.parametrize(
    "format_config",
    [
        yaml.safe_dump,
        lambda config: json.dumps(config, indent="\t"),
        lambda config: repr(config | {"note": "a <b> c", "optimizer": enum.Enum("Optimizer", "ADAM").ADAM}),
        lambda config: str(argparse.Namespace(**config, device=torch.device("cuda", 0))),
        lambda config: str(argparse.Namespace(**config)).replace("Namespace", "Hyperparameters"),
        lambda config: " ".join(f"{key}={value!r}" for key, value in config.items()),
        lambda config: pprint.pformat(dataclasses.make_dataclass("GPTConfig", config)(**config), width=20),
    ],
    ids=["YAML", "JSON with tabs", "repr with an enum", "Namespace", "dataclass", "pydantic", "pprint"],
)
def test_config_text_is_parsed(state_dict, format_config):
    config = SIZES | TRAINING | {"activation": "relu", "use_rope": False}
    torch.save({"model": state_dict, "args": format_config(config), "sample": "window: open\nmask: off"}, "ckpt.pt")
    report = gpt2port.inspect("ckpt.pt")
    assert (report.problems, report.config["n_head"], report.config["activation"]) == ([], 4, "relu")
    torch.save({"model": state_dict, "args": format_config(config | {"use_rope": True})}, "ckpt.pt")
    assert "use_rope=True" in gpt2port.inspect("ckpt.pt").problems[0]


def test_a_tensor_under_the_key_of_a_feature_is_refused(state_dict):
    config = SIZES | TRAINING | {"mup_output_alpha": torch.tensor(4.0)}
    torch.save({"model": state_dict, "config": config}, "ckpt.pt")
    assert "mup_output_alpha" in gpt2port.inspect("ckpt.pt").problems[0]


@pytest.mark.parametrize("key", ["base_width", "dim_model_base", "readout_mult", "out_mult", "unembed_scale"])
def test_a_mup_key_in_a_flat_config_is_refused(state_dict, key):
    torch.save({"model": state_dict, "config": SIZES | TRAINING | {key: 4}}, "ckpt.pt")
    assert key in gpt2port.inspect("ckpt.pt").problems[0]


def test_the_class_name_of_a_config_may_name_another_architecture(state_dict):
    fields = ", ".join(f"{key}={value!r}" for key, value in (SIZES | TRAINING).items())
    torch.save({"model": state_dict, "config": f"MupGPTConfig({fields})"}, "ckpt.pt")
    assert "MupGPTConfig" in gpt2port.inspect("ckpt.pt").problems[0]


@pytest.mark.parametrize("base_width", [SIZES["n_embd"], 0, -1])
def test_a_base_width_without_effect_is_accepted(state_dict, base_width):
    torch.save({"model": state_dict, "config": SIZES | TRAINING | {"base_width": base_width}}, "ckpt.pt")
    assert not gpt2port.inspect("ckpt.pt").problems


@pytest.mark.parametrize(
    ("field", "expected_text"),
    [
        ("pos=RoPE(dim=8, base=10000, max_len=16)", "RoPE"),
        ("attention=RotaryAttention(n_head=4, bias=True, dropout=0.0)", "Rotary"),
        ("pos_emb=RotaryConfig(dim=8, base=10000)", "Rotary"),
        ("attention=MuPAttention(n_head=4, bias=True, dropout=0.0)", "MuP"),
        ("pos_emb={'dim': 8, 'theta': 10000}", "theta"),
        ("rope={'dim': 8, 'base': 10000}", "rope"),
    ],
)
def test_a_section_with_a_size_key_may_still_name_another_architecture(state_dict, field, expected_text):
    fields = ", ".join(f"{key}={value!r}" for key, value in (SIZES | TRAINING).items())
    torch.save({"model": state_dict, "config": f"GPTConfig({fields}, {field})"}, "ckpt.pt")
    assert expected_text in gpt2port.inspect("ckpt.pt").problems[0]
