"""A saved run keeps its architecture, its parameter groups, its absent biases and its dropout."""

import json
from pathlib import Path

import pytest
import torch

import gpt2port
from assertions import expect_error
from gpt2port.utils.missing_facts import MissingFactsError
from training import (
    NO_DROPOUT,
    STEPS,
    assert_same_losses,
    create_single_group_optimizer,
    create_two_group_optimizer,
    train_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def create_l2_adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1)


@pytest.mark.parametrize(
    ("config", "load_options", "create_optimizer"),
    [
        ({}, {}, create_single_group_optimizer),
        ({}, {"tie_head": False}, create_l2_adam),
        ({}, {"num_classes": 95, "head_bias": False}, create_single_group_optimizer),
        ({"activation_function": "gelu", "layer_norm_epsilon": 1e-3}, {"added_tokens": 2}, create_two_group_optimizer),
        (
            {"activation_function": "relu", "scale_attn_by_inverse_layer_idx": True, "n_inner": 48},
            {},
            create_single_group_optimizer,
        ),
    ],
)
def test_any_model_from_load_resumes_with_default_options(tiny, config, load_options, create_optimizer):
    source = tiny.save_hf("source", **NO_DROPOUT, **config)
    model, resumed_model = (gpt2port.load(source, **load_options) for _ in range(2))
    optimizer, resumed_optimizer = create_optimizer(model), create_optimizer(resumed_model)
    train_steps(model, optimizer)
    gpt2port.save(model, "run.pth", optimizer=optimizer)
    gpt2port.load_into(resumed_model, "run.pth", optimizer=resumed_optimizer)
    assert train_steps(resumed_model, resumed_optimizer, STEPS) == train_steps(model, optimizer, STEPS)


def test_torch_resumes_a_tied_run_from_the_default_file(tiny):
    model, resumed_model = (gpt2port.load(tiny.save_hf("source", **NO_DROPOUT)) for _ in range(2))
    optimizer, resumed_optimizer = create_single_group_optimizer(model), create_single_group_optimizer(resumed_model)
    train_steps(model, optimizer)
    gpt2port.save(model, "run.pth", optimizer=optimizer)
    saved = torch.load("run.pth")
    resumed_model.load_state_dict(saved["model_state_dict"])
    resumed_optimizer.load_state_dict(saved["optimizer_state_dict"])
    assert train_steps(resumed_model, resumed_optimizer, STEPS) == train_steps(model, optimizer, STEPS)


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"foreach": True}, {"amsgrad": True, "fused": True}])
def test_an_added_bias_stays_zero_in_each_implementation_of_adam(tiny, options):
    model = tiny.build_book_model(qkv_bias=False)
    optimizer = create_single_group_optimizer(model, **options)
    train_steps(model, optimizer)
    gpt2port.save(model, "moved", to="hf", optimizer=optimizer, verify=False)

    resumed_model = tiny.build_hf_model(tie_word_embeddings=False, **NO_DROPOUT)
    resumed_model.load_state_dict(gpt2port.state_dict("moved", "hf"))
    resumed_optimizer, saved = create_two_group_optimizer(resumed_model), torch.load("moved/optimizer.pt")
    for group in saved["param_groups"]:
        group |= {"fused": None} | options
    resumed_optimizer.load_state_dict(saved)
    assert_same_losses(train_steps(resumed_model, resumed_optimizer, STEPS), train_steps(model, optimizer, STEPS))
    assert not any(block.attn.c_attn.bias.any() for block in resumed_model.transformer.h)


def test_load_into_freezes_an_added_bias_and_the_run_converts_back(tiny):
    model, biased_model = tiny.build_book_model(qkv_bias=False), tiny.build_book_model()
    optimizer, biased_optimizer = create_single_group_optimizer(model), create_single_group_optimizer(biased_model)
    train_steps(model, optimizer)
    gpt2port.save(model, "first.pth", optimizer=optimizer, prove=True)
    gpt2port.load_into(biased_model, "first.pth", optimizer=biased_optimizer)
    actual_losses = train_steps(biased_model, biased_optimizer, STEPS, max_grad_norm=0.1)
    assert_same_losses(actual_losses, train_steps(model, optimizer, STEPS, max_grad_norm=0.1))
    gpt2port.save(biased_model, "second.pth", optimizer=biased_optimizer)
    assert torch.load("second.pth")["model_state_dict"].keys() == model.state_dict().keys()


def test_an_unknown_dropout_is_required_only_where_the_target_would_default_it(tiny):
    model = tiny.build_book_model()
    optimizer = create_single_group_optimizer(model)
    train_steps(model, optimizer)
    torch.save({"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}, "run.pth")
    options = {"from_layout": "gptmodel", "n_head": tiny.n_head, "optimizer": True}
    with pytest.raises(MissingFactsError) as raised:
        gpt2port.convert("run.pth", "moved", to="hf", **options)
    assert [list(fact.options) for fact in raised.value.facts] == [["dropout"]]
    with expect_error("invalid_option", "dropout", "1.5"):
        gpt2port.convert("run.pth", "moved", to="hf", dropout=1.5, **options)

    gpt2port.convert("run.pth", "moved", to="hf", dropout=0.25, **options)
    config = json.loads(Path("moved/config.json").read_text())
    assert {key: config[key] for key in NO_DROPOUT} == dict.fromkeys(NO_DROPOUT, 0.25)
    assert gpt2port.convert("run.pth", "moved.pth", **options).verification.ok


def save_nanogpt_run(tiny, **dropout_keys):
    model = tiny.build_hf_model(activation_function="gelu")
    train_steps(model, optimizer := torch.optim.AdamW(model.parameters(), weight_decay=0.0))
    gpt2port.save(model, "converted.pt", to="nanogpt", optimizer=optimizer, verify=False)
    saved = torch.load("converted.pt")
    del saved["model_args"]["dropout"]
    saved["model_args"] |= dropout_keys
    torch.save({key: saved[key] for key in ("model", "model_args", "optimizer")}, "ckpt.pt")


@pytest.mark.parametrize("key", ["attn_dropout", "attn_drop", "attention_dropout_ratio"])
def test_a_specific_dropout_key_overrides_the_general_one(tiny, key):
    save_nanogpt_run(tiny, dropout=0.2, **{key: 0.0})
    gpt2port.convert("ckpt.pt", "moved", to="hf", optimizer=True, verify=False)
    config = json.loads(Path("moved/config.json").read_text())
    assert [config[name] for name in ("embd_pdrop", "attn_pdrop", "resid_pdrop")] == [0.2, 0.0, 0.2]


def test_other_dropout_keys_that_agree_with_the_rate_require_no_option(tiny):
    save_nanogpt_run(
        tiny, dropout=0.2, attn_dropout=0.0, proj_dropout=0.2, use_dropout=True, layerdrop=0.0, lora_dropout=0.05
    )
    gpt2port.convert("ckpt.pt", "moved", to="hf", optimizer=True, verify=False)
    assert json.loads(Path("moved/config.json").read_text())["resid_pdrop"] == 0.2


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"dropout": 0.0, "proj_drop": 0.3},
        {"dropout": 0.3, "mlp_dropout": 0.0},
        {"dropout": 0.3, "use_dropout": False},
        {"dropout": 0.0, "dropout_mlp": 0.3},
        {"dropout": 0.0, "attn_dropout": [0.3, 0.3]},
        {"dropout": 0.0, "resid_dropout": 0.0, "hidden_dropout": 0.3},
        {"dropout": 0.3, "drop_path_rate": 0.3},
    ],
    ids=str,
)
def test_a_run_whose_config_does_not_settle_the_dropout_requires_the_option(tiny, keys):
    save_nanogpt_run(tiny, **keys)
    with pytest.raises(MissingFactsError) as raised:
        gpt2port.convert("ckpt.pt", "moved", to="hf", optimizer=True, verify=False)
    assert [list(fact.options) for fact in raised.value.facts] == [["dropout"]]


def test_conflicting_dropout_keys_give_no_rate_to_load_or_to_an_intermediate_file(tiny):
    save_nanogpt_run(tiny, dropout=0.0, mlp_dropout=0.3)
    gpt2port.convert("ckpt.pt", "run.pth", optimizer=True, activation="tanh", verify=False)
    with expect_error("missing_option", "dropout"):
        gpt2port.convert("run.pth", "moved", to="hf", optimizer=True)
    model = gpt2port.load("ckpt.pt")
    with expect_error("missing_option", "drop_rate="):
        gpt2port.load_into(model, "ckpt.pt", optimizer=create_two_group_optimizer(model))


def test_three_dropout_rates_are_rejected_by_a_layout_with_one(tiny):
    model = tiny.build_hf_model(activation_function="gelu", attn_pdrop=0.3)
    with expect_error("missing_option", "drop_att=0.3"):
        gpt2port.save(model, "moved", to="nanogpt", optimizer=create_two_group_optimizer(model))


def test_the_default_dropout_of_load_is_not_saved_as_the_runs(tiny):
    model = tiny.build_book_model()
    train_steps(model, optimizer := create_single_group_optimizer(model))
    torch.save({"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}, "run.pth")
    options = {"from_layout": "gptmodel", "n_head": tiny.n_head}
    defaulted_model = gpt2port.load("run.pth", **options)
    with expect_error("missing_option", "drop_rate="):
        gpt2port.load_into(
            defaulted_model, "run.pth", optimizer=create_single_group_optimizer(defaulted_model), **options
        )
    with expect_error("missing_option", "dropout"):
        gpt2port.save(defaulted_model, "moved", to="hf", optimizer=create_single_group_optimizer(defaulted_model))

    resumed_model = gpt2port.load("run.pth", drop_rate=0, **options).train()
    gpt2port.load_into(
        resumed_model,
        "run.pth",
        optimizer=(resumed_optimizer := create_single_group_optimizer(resumed_model)),
        **options,
    )
    assert_same_losses(train_steps(resumed_model, resumed_optimizer, STEPS), train_steps(model, optimizer, STEPS))


def test_a_new_run_states_its_dropout_and_load_into_compares_it(tiny):
    torch.save(tiny.build_book_model().state_dict(), "weights.pth")
    model = gpt2port.load("weights.pth", from_layout="gptmodel", n_head=tiny.n_head)
    train_steps(model, optimizer := create_single_group_optimizer(model))
    gpt2port.save(model, "run.pth", optimizer=optimizer, verify=False)
    assert "dropout" not in str(gpt2port.load_into(model, "run.pth", optimizer=optimizer))
    other_model = gpt2port.load("run.pth", drop_att=0.3)
    with pytest.warns(UserWarning, match=r"drop_att=0\.3.*0\.1"):
        gpt2port.load_into(other_model, "run.pth", optimizer=create_single_group_optimizer(other_model))


def test_an_untied_run_does_not_resume_tied_before_its_first_step(tiny):
    model = gpt2port.load(tiny.save_hf("source"), tie_head=False)
    gpt2port.save(model, "run.pth", optimizer=create_single_group_optimizer(model), verify=False)
    tied_model = gpt2port.load("run.pth")
    with expect_error("optimizer_state_error", "tied to"):
        gpt2port.load_into(tied_model, "run.pth", optimizer=create_single_group_optimizer(tied_model))
