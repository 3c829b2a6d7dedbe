"""save and load_into with an optimizer: the run continues in another class as it would have in its own."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import classes
import gpt2port
import peers
from assertions import assert_has_note, expect_error
from models import TinyGPT2, randomize_parameters
from training import (
    NO_DROPOUT,
    STEPS,
    assert_same_losses,
    create_single_group_optimizer,
    create_two_group_optimizer,
    train_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*assumed")


def start_training(model, build_optimizer=create_single_group_optimizer):
    optimizer = build_optimizer(randomize_parameters(model))
    train_steps(model, optimizer)
    return model, optimizer


@pytest.fixture(scope="module")
def saved_run(tmp_path_factory):
    """Return the directory of a transformers run, and the losses of its next steps."""
    model, optimizer = start_training(TinyGPT2().build_hf_model(**NO_DROPOUT))
    directory = tmp_path_factory.mktemp("run")
    gpt2port.save(model, directory, to="hf", optimizer=optimizer)
    return directory, train_steps(model, optimizer, STEPS)


HF, DCP = {"to": "hf"}, {"to": "build-nanogpt", "format": "dcp"}


@pytest.mark.parametrize(
    ("model_class", "target"),
    [
        (classes.KeysWithValues, HF),
        (classes.Interleaved, DCP),
        (classes.PerHead, HF),
        (classes.HeadAxis, DCP),
        (classes.Builtin, HF),
    ],
)
def test_a_run_moves_from_any_class_through_transformers_and_back(tiny, saved_run, model_class, target):
    directory, expected_losses = saved_run
    target_model = model_class(tiny).eval()
    target_optimizer = create_single_group_optimizer(target_model)
    gpt2port.load_into(target_model, directory, optimizer=target_optimizer)
    path = gpt2port.save(target_model, "second/", optimizer=target_optimizer, **target).path
    assert_same_losses(train_steps(target_model, target_optimizer, STEPS), expected_losses)

    final_model = tiny.build_hf_model(**NO_DROPOUT)
    final_optimizer = create_single_group_optimizer(final_model, fused=True)
    gpt2port.load_into(final_model, path, optimizer=final_optimizer)
    assert_same_losses(train_steps(final_model, final_optimizer, STEPS), expected_losses)


def test_the_optimizer_keeps_its_groups_and_differences_cause_warnings(tiny):
    model, optimizer = start_training(tiny.build_hf_model(), create_two_group_optimizer)
    gpt2port.save(model, "run", to="hf", optimizer=optimizer, verify=False)
    target_model = tiny.build_hf_model()
    target_optimizer = create_single_group_optimizer(target_model, lr=0.5)
    before = copy.deepcopy(target_optimizer.state_dict()["param_groups"])
    with pytest.warns(UserWarning, match="weight_decay"):
        report = gpt2port.load_into(target_model, "run", optimizer=target_optimizer)
    assert target_optimizer.state_dict()["param_groups"] == before
    assert_has_note(report.notes, "optimizer_settings_kept", "weight_decay", 0.3, 0.0)
    assert_has_note(report.notes, "learning_rate_kept", 0.01)
    for expected, actual in zip(model.parameters(), target_model.parameters(), strict=True):
        torch.testing.assert_close(target_optimizer.state[actual], optimizer.state[expected], atol=0, rtol=0)


def test_a_scheduled_rate_causes_a_warning_whose_advice_resumes_the_schedule(tiny):
    model, resumed_model = (tiny.build_hf_model(**NO_DROPOUT) for _ in range(2))
    optimizer, resumed_optimizer = map(create_single_group_optimizer, (model, resumed_model))
    scheduler, resumed_scheduler = (
        torch.optim.lr_scheduler.StepLR(item, 1, 0.5) for item in (optimizer, resumed_optimizer)
    )
    train_steps(model, optimizer)
    scheduler.step()
    gpt2port.save(model, "run.pth", optimizer=optimizer, verify=False)
    with pytest.warns(UserWarning, match=r"0\.005.*get_last_lr"):
        gpt2port.load_into(resumed_model, "run.pth", optimizer=resumed_optimizer)
    resumed_scheduler.load_state_dict(scheduler.state_dict())
    (resumed_optimizer.param_groups[0]["lr"],) = resumed_scheduler.get_last_lr()
    assert_same_losses(train_steps(resumed_model, resumed_optimizer, STEPS), train_steps(model, optimizer, STEPS))


def test_frozen_parameters_have_no_state_and_old_state_is_removed(tiny):
    model = tiny.build_hf_model(**NO_DROPOUT)
    model.transformer.h[0].requires_grad_(False)
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    train_steps(model, optimizer)
    gpt2port.save(model, "run", to="hf", optimizer=optimizer, verify=False)

    target_model, target_optimizer = start_training(
        tiny.build_hf_model(**NO_DROPOUT), lambda model: torch.optim.AdamW(model.parameters())
    )
    with pytest.warns(UserWarning, match="transformer.h.0"):
        gpt2port.load_into(target_model, "run", optimizer=target_optimizer)
    assert not any(parameter in target_optimizer.state for parameter in target_model.transformer.h[0].parameters())
    target_model.transformer.h[0].requires_grad_(False)
    assert_same_losses(train_steps(target_model, target_optimizer, STEPS), train_steps(model, optimizer, STEPS))


@pytest.mark.parametrize(
    ("is_tied", "build_optimizer", "value"),
    [
        (False, create_single_group_optimizer, "untied"),
        (True, lambda model: create_single_group_optimizer(model, amsgrad=True), "amsgrad"),
        (True, lambda model: create_single_group_optimizer(model.half()), "float16"),
        (True, lambda model: torch.optim.SGD(model.parameters()), "SGD"),
        (True, lambda model: create_single_group_optimizer(copy.deepcopy(model)), "GPT2LMHeadModel"),
    ],
)
def test_an_error_leaves_the_model_and_the_optimizer_unchanged(tiny, saved_run, is_tied, build_optimizer, value):
    target_model = tiny.build_hf_model(tie_word_embeddings=is_tied)
    target_optimizer, before = build_optimizer(target_model), copy.deepcopy(target_model.state_dict())
    with expect_error("optimizer_state_error", value):
        gpt2port.load_into(target_model, saved_run[0], optimizer=target_optimizer)
    torch.testing.assert_close(target_model.state_dict(), before, atol=0, rtol=0)
    assert not target_optimizer.state


def test_a_rewritten_class_and_an_adapter_are_rejected(tiny):
    model, optimizer = start_training(tiny.build_book_model())
    for block in model.trf_blocks:
        block.att.W_query.register_forward_hook(lambda module, inputs, output: 2 * output)
    with expect_error("optimizer_state_error", "rewrite"):
        gpt2port.save(model, "run.pth", to="gptmodel", optimizer=optimizer)
    peft = peers.require_module("peft")
    adapted = peft.get_peft_model(
        tiny.build_hf_model(), peft.LoraConfig(fan_in_fan_out=True, target_modules=["c_attn"])
    )
    with expect_error("optimizer_state_error", "LoRA"):
        gpt2port.save(adapted, "run", to="hf", optimizer=create_single_group_optimizer(adapted))


def test_a_state_dict_of_an_unknown_class_loads_with_its_optimizer_state_through_model_class(tiny):
    model, optimizer = start_training(classes.PerHead(tiny))
    torch.save({"net": model.state_dict(), "opt": optimizer.state_dict()}, "run.pth")
    Path("model.py").write_text("import classes, models\nmodel = classes.PerHead(models.TinyGPT2())")
    target_model = classes.HeadAxis(tiny)
    target_optimizer = create_single_group_optimizer(target_model)
    gpt2port.load_into(target_model, "run.pth", model_class="model.py:model", optimizer=target_optimizer)
    assert_same_losses(train_steps(target_model, target_optimizer, STEPS), train_steps(model, optimizer, STEPS))


def test_a_run_moves_from_two_processes_to_three(tiny):
    """Through torch's own save and load of a distributed checkpoint, and through save and load_into."""
    model = tiny.build_hf_model(activation_function="gelu", **NO_DROPOUT)
    optimizer = create_two_group_optimizer(model)
    train_steps(model, optimizer)
    expected_losses = train_steps(model, optimizer, STEPS)

    subprocess.run([sys.executable, Path(__file__).parents[1] / "resume_job.py"], check=True, timeout=300)
    losses = torch.load("losses.pth")
    assert losses.keys() == {"torch's load", "FSDP2", "DDP"}
    for actual_losses in losses.values():
        assert_same_losses(actual_losses, expected_losses)


def test_stale_state_is_detected_though_the_norms_are_frozen(tiny):
    model = tiny.build_hf_model()
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.transformer.h[1].mlp.parameters() if parameter.dim() > 1]
    )
    train_steps(model, optimizer)
    gpt2port.save(model, "run", to="hf", optimizer=optimizer, verify=False)
    train_steps(model, optimizer)
    gpt2port.save(model, "run", to="hf", force=True)
    Path("run/optimizer.pt.old").rename("run/optimizer.pt")
    with expect_error("optimizer_state_error", "optimizer.pt"):
        gpt2port.load_into(model, "run", optimizer=optimizer)
