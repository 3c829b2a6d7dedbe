"""transformers' Trainer resumes from an output with its own arguments and callbacks, and never with stale state."""

import json
from pathlib import Path

import pytest
import torch
from torch.optim import lr_scheduler

import gpt2port
import peers
from assertions import expect_error
from models import TinyGPT2, randomize_parameters
from training import (
    ADAM_OPTIONS,
    NO_DROPOUT,
    STEPS,
    NanoGPT,
    assert_same_losses,
    build_trainer,
    create_single_group_optimizer,
    create_two_group_optimizer,
    run_trainer,
    train_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def save_run(model, create_optimizer=create_two_group_optimizer):
    """Write STEPS steps to `moved`, and return the optimizer."""
    optimizer = create_optimizer(model)
    train_steps(model, optimizer)
    gpt2port.save(model, "moved", to="hf", optimizer=optimizer, verify=False)
    return optimizer


def load_moved_model():
    return peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("moved")


def list_checkpoint_steps():
    return sorted(int(path.name.partition("-")[2]) for path in Path("later").glob("checkpoint-*"))


@pytest.mark.parametrize("options", [{"save_steps": 2}, {"save_steps": 0.25, "max_steps": -1, "num_train_epochs": 1}])
def test_the_trainer_keeps_its_intervals_batch_size_and_callbacks(tiny, options):
    transformers = peers.require_module("transformers")

    class StatefulCallback(transformers.TrainerCallback, transformers.trainer_callback.ExportableState):
        def state(self):
            return {"args": {}, "attributes": {"marker": 7}}

    save_run(tiny.build_hf_model())
    trainer = build_trainer(load_moved_model(), "later", 7, [StatefulCallback()], auto_find_batch_size=True, **options)
    batch_sizes = set()
    trainer.model.transformer.wte.register_forward_pre_hook(lambda module, inputs: batch_sizes.add(len(inputs[0])))
    trainer.train(resume_from_checkpoint=gpt2port.prepare_resume(trainer, "moved"))

    assert list_checkpoint_steps() == [4, 6, 7]
    assert [line["step"] for line in trainer.state.log_history if "loss" in line] == [4, 5, 6, 7]
    assert batch_sizes == {6}
    saved_state = json.loads(Path("later/checkpoint-7/trainer_state.json").read_text())
    assert saved_state["stateful_callbacks"]["StatefulCallback"]["attributes"] == {"marker": 7}


@pytest.mark.parametrize("is_prepared", [False, True])
def test_restoring_callbacks_keeps_their_arguments(tiny, is_prepared):
    callback_class = peers.require_module("transformers").EarlyStoppingCallback
    save_run(tiny.build_hf_model())
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = build_trainer(
        load_moved_model(), "later", 4, [callback_class(5)], restore_callback_states_from_checkpoint=True, **options
    )
    trainer.train(resume_from_checkpoint=gpt2port.prepare_resume(trainer, "moved") if is_prepared else "moved")
    assert trainer.pop_callback(callback_class).early_stopping_patience == 5
    assert list_checkpoint_steps() == [4]


def test_added_biases_stay_zero_under_clipping_and_are_removed_by_the_reverse_conversion(tiny):
    model = randomize_parameters(NanoGPT(tiny, bias=False))
    optimizer = save_run(model)
    actual_losses = run_trainer(load_moved_model(), "later", 2 * STEPS, resume="moved", max_grad_norm=0.1)
    assert_same_losses(actual_losses, train_steps(model, optimizer, STEPS, max_grad_norm=0.1))

    gpt2port.convert(f"later/checkpoint-{2 * STEPS}", "back", to="nanogpt", optimizer=True)
    saved, resumed_model = torch.load("back/ckpt.pt"), NanoGPT(tiny, bias=False)
    assert saved["model_args"]["bias"] is False
    resumed_model.load_state_dict(saved["model"])
    resumed_optimizer = create_two_group_optimizer(resumed_model)
    resumed_optimizer.load_state_dict(saved["optimizer"])
    assert_same_losses(
        train_steps(resumed_model, resumed_optimizer, 2 * STEPS), train_steps(model, optimizer, 2 * STEPS)
    )


def test_frozen_parameters_stay_frozen_or_the_trainer_raises(tiny):
    model = tiny.build_hf_model(**NO_DROPOUT)
    model.transformer.wte.requires_grad_(False)
    optimizer = save_run(model)
    with pytest.raises(ValueError, match="parameter group"):
        build_trainer(load_moved_model(), "later", 2 * STEPS).train(resume_from_checkpoint="moved")
    actual_losses = run_trainer(load_moved_model(), "later", 2 * STEPS, resume="moved")
    assert_same_losses(actual_losses, train_steps(model, optimizer, STEPS))


def test_prepare_resume_rejects_a_directory_without_a_run(tiny):
    trainer = build_trainer(tiny.build_hf_model(), "later", STEPS)
    with expect_error("optimizer_state_error", "trainer_state.json"):
        gpt2port.prepare_resume(trainer, tiny.save_hf("weights"))


@pytest.mark.parametrize("has_optimizer", [False, True])
def test_files_of_an_earlier_run_are_renamed_and_none_is_lost(tiny, has_optimizer):
    run_trainer(tiny.build_hf_model(), "run", STEPS)
    directory = Path(f"run/checkpoint-{STEPS}")
    (directory / "rng_state.pth.old").write_bytes(b"an earlier backup")
    stale_names = ["rng_state.pth"] if has_optimizer else ["rng_state.pth", "optimizer.pt", "scheduler.pt"]
    stale_names += [] if has_optimizer else ["trainer_state.json"]
    expected_contents = {name: (directory / name).read_bytes() for name in stale_names}

    model = TinyGPT2(seed=1).build_hf_model()
    options = {"to": "hf", "force": True, "optimizer": create_two_group_optimizer(model) if has_optimizer else None}
    gpt2port.save(model, directory, dry_run=True, **options)
    assert all((directory / name).exists() for name in stale_names)
    gpt2port.save(model, directory, **options)
    assert not any((directory / name).exists() for name in stale_names)
    assert {name: (directory / f"{name}.old.old").read_bytes() for name in stale_names} == expected_contents
    assert (directory / "rng_state.pth.old").read_bytes() == b"an earlier backup"


def test_a_second_resume_freezes_the_same_parameters(tiny):
    model = randomize_parameters(NanoGPT(tiny, bias=False))
    model.transformer.wpe.requires_grad_(False)
    optimizer = save_run(model)
    for start, directory in [(STEPS, "moved"), (2 * STEPS, f"later/checkpoint-{2 * STEPS}")]:
        actual_losses = run_trainer(load_moved_model(), "later", start + STEPS, resume=directory, max_grad_norm=0.1)
        assert_same_losses(actual_losses[-STEPS:], train_steps(model, optimizer, start, max_grad_norm=0.1))


@pytest.mark.parametrize("is_frozen", [True, False])
def test_the_user_states_whether_a_parameter_with_fewer_steps_trains(tiny, is_frozen):
    model = tiny.build_hf_model(**NO_DROPOUT)
    optimizer = create_two_group_optimizer(model)
    for start, requires_grad in [(0, is_frozen), (STEPS, not is_frozen)]:
        model.transformer.wte.requires_grad_(requires_grad)
        train_steps(model, optimizer, start)
    gpt2port.save(model, "moved", to="hf", optimizer=optimizer, verify=False)
    trainer = build_trainer(load_moved_model(), "later", 3 * STEPS)
    with expect_error("optimizer_state_error", "wte.weight", 3, 6, "allow_lagging"):
        gpt2port.prepare_resume(trainer, "moved")
    trainer.model.transformer.wte.requires_grad_(not is_frozen)
    trainer.train(resume_from_checkpoint=gpt2port.prepare_resume(trainer, "moved", allow_lagging=not is_frozen))
    actual_losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    assert_same_losses(actual_losses, train_steps(model, optimizer, 2 * STEPS))


def test_prepare_resume_rejects_model_init(tiny):
    arguments = build_trainer(tiny.build_hf_model(), "later", STEPS).args
    trainer = peers.require_module("transformers").Trainer(args=arguments, model_init=lambda: tiny.build_hf_model())
    with expect_error("invalid_option", "model_init"):
        gpt2port.prepare_resume(trainer, "moved")


def create_reversed_optimizer(model):
    return torch.optim.AdamW(list(model.parameters())[::-1], **ADAM_OPTIONS)


def create_two_rate_optimizer(model):
    optimizer = create_two_group_optimizer(model)
    optimizer.param_groups[1]["lr"] /= 30
    return optimizer


@pytest.mark.parametrize("create_optimizer", [create_reversed_optimizer, create_two_rate_optimizer])
def test_the_trainers_own_optimizer_resumes_twice_with_any_groups(tiny, create_optimizer):
    model = tiny.build_hf_model(**NO_DROPOUT)
    model.transformer.wpe.requires_grad_(False)
    optimizer = save_run(model, create_optimizer)
    for start, directory in [(STEPS, "moved"), (2 * STEPS, f"later/checkpoint-{2 * STEPS}")]:
        resumed_model = load_moved_model()
        options = {"resume": directory, "optimizer": create_optimizer(resumed_model)}
        actual_losses = run_trainer(resumed_model, "later", start + STEPS, **options)
        assert_same_losses(actual_losses[-STEPS:], train_steps(model, optimizer, start))


def test_groups_keep_their_rates_and_are_not_merged(tiny):
    model = tiny.build_hf_model(**NO_DROPOUT)
    optimizer = save_run(model, create_two_rate_optimizer)
    actual_losses = run_trainer(load_moved_model(), "later", 2 * STEPS, resume="moved")
    assert_same_losses(actual_losses, train_steps(model, optimizer, STEPS))
    trainer = build_trainer(model, "later", STEPS, optimizer=create_single_group_optimizer(model))
    with expect_error("optimizer_state_error", "optimizer.pt", 0.01, 0.3):
        gpt2port.prepare_resume(trainer, "moved")


@pytest.mark.parametrize("scheduler_type", ["reduce_lr_on_plateau", "greedy"])
def test_a_trainers_run_keeps_its_rng_and_metric_scheduler_state(tiny, scheduler_type):
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    scheduler_options = {"patience": 1, "threshold": 0.9}
    if scheduler_type == "greedy":  # every step counts as an improvement
        scheduler_options = {"patience": 4, "factor": 0.5, "threshold": -100.0, "threshold_mode": "abs"}
    options |= {"lr_scheduler_type": scheduler_type, "lr_scheduler_kwargs": scheduler_options}
    expected_losses = run_trainer(tiny.build_hf_model(), "run", 3 * STEPS, **options)
    gpt2port.convert(f"run/checkpoint-{STEPS}", "moved", to="hf", optimizer=True, verify=False)
    assert_same_losses(run_trainer(load_moved_model(), "later", 3 * STEPS, resume="moved", **options), expected_losses)


SCHEDULERS = {
    "CosineAnnealingWarmRestarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 4),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=10),
    "SequentialLR": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.CosineAnnealingLR(optimizer, 8)], [2]
    ),
}


def build_scheduled_trainer(model, create_optimizer, create_scheduler, output_directory="later"):
    trainer = build_trainer(model, output_directory, 2 * STEPS, optimizer=create_optimizer(model))
    trainer.lr_scheduler = create_scheduler(trainer.optimizer)
    return trainer


def train_and_get_losses(trainer, checkpoint_directory=None):
    trainer.train(resume_from_checkpoint=checkpoint_directory)
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


def create_optimizer_with_empty_group(model):
    groups = create_two_rate_optimizer(model).param_groups
    return torch.optim.AdamW([{"params": []}, *reversed(groups)], **ADAM_OPTIONS)


@pytest.mark.parametrize(
    ("name", "create_optimizer"),
    [
        ("CosineAnnealingWarmRestarts", create_single_group_optimizer),
        ("OneCycleLR", create_two_group_optimizer),
        ("SequentialLR", create_optimizer_with_empty_group),
    ],
)
def test_a_trainers_run_keeps_its_scheduler_and_groups(tiny, name, create_optimizer):
    build_scheduled_trainer(tiny.build_hf_model(), create_optimizer, SCHEDULERS[name], "run").train()
    source = f"run/checkpoint-{STEPS}"
    gpt2port.convert(source, "moved", to="hf", optimizer=True)
    reference, trainer = (
        build_scheduled_trainer(load_moved_model(), create_optimizer, SCHEDULERS[name]) for _ in range(2)
    )
    actual_losses = train_and_get_losses(trainer, gpt2port.prepare_resume(trainer, "moved"))
    assert_same_losses(actual_losses, train_and_get_losses(reference, source))


def test_a_copied_scheduler_requires_the_runs_groups(tiny):
    model = tiny.build_hf_model()
    run_trainer(model, "run", STEPS, optimizer=create_single_group_optimizer(model))
    gpt2port.convert(f"run/checkpoint-{STEPS}", "moved", to="hf", optimizer=True, verify=False)
    with expect_error("optimizer_state_error", "scheduler.pt", "parameter groups"):
        gpt2port.prepare_resume(build_trainer(load_moved_model(), "later", 2 * STEPS), "moved")


def test_another_programs_run_rejects_a_stateful_scheduler(tiny):
    save_run(model := tiny.build_hf_model())
    for name, create_scheduler in SCHEDULERS.items():
        with expect_error("optimizer_state_error", name, "scheduler.pt"):
            gpt2port.prepare_resume(
                build_scheduled_trainer(model, create_two_group_optimizer, create_scheduler), "moved"
            )
    with expect_error("optimizer_state_error", "greedy"):
        run_trainer(model, "later", 2 * STEPS, resume="moved", lr_scheduler_type="greedy", eval_strategy="epoch")


@pytest.mark.parametrize(
    ("name", "argument"),
    [
        ("MultiplicativeLR", lambda step: 0.5),
        ("StepLR", 2),
        ("MultiStepLR", [2, 4]),
        ("ConstantLR", 0.5),
        ("LinearLR", 0.1),
        ("ExponentialLR", 0.5),
        ("PolynomialLR", 8),
        ("CosineAnnealingLR", 8),
    ],
)
def test_another_programs_run_resumes_a_step_scheduler(tiny, name, argument):
    def create_scheduler(optimizer):
        return type("Subclass", (getattr(lr_scheduler, name),), {})(optimizer, argument)

    model = tiny.build_hf_model(**NO_DROPOUT)
    optimizer = create_single_group_optimizer(model)
    scheduler = create_scheduler(optimizer)
    optimizer.register_step_post_hook(lambda *_: scheduler.step())
    train_steps(model, optimizer)
    gpt2port.save(model, "moved", to="hf", optimizer=optimizer, verify=False)
    trainer = build_scheduled_trainer(load_moved_model(), create_single_group_optimizer, create_scheduler)
    actual_losses = train_and_get_losses(trainer, gpt2port.prepare_resume(trainer, "moved"))
    assert_same_losses(actual_losses, train_steps(model, optimizer, STEPS))


def test_optimizer_members_without_state_can_be_unfrozen_later(tiny):
    transformers = peers.require_module("transformers")

    class UnfreezeCallback(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.transformer.h[0].requires_grad_(state.global_step >= STEPS)

    source, callbacks = f"run/checkpoint-{STEPS}", [UnfreezeCallback()]
    run_trainer(tiny.build_hf_model(activation_function="gelu", **NO_DROPOUT), "run", STEPS, callbacks=callbacks)
    reference = build_trainer(transformers.GPT2LMHeadModel.from_pretrained(source), "reference", 2 * STEPS, callbacks)
    expected_losses = train_and_get_losses(reference, source)
    gpt2port.convert(source, "ckpt.pt", to="nanogpt", optimizer=True)
    for checkpoint in (source, "ckpt.pt"):  # nanoGPT's optimizer lacks the frozen parameters
        gpt2port.convert(checkpoint, "moved", to="hf", optimizer=True, force=True)
        actual_losses = run_trainer(load_moved_model(), "later", 2 * STEPS, resume="moved", callbacks=callbacks)
        assert_same_losses(actual_losses[-STEPS:], expected_losses[-STEPS:])


def test_a_parameter_outside_a_trainers_optimizer_never_trains(tiny):
    class UnfreezeCallback(peers.require_module("transformers").TrainerCallback):
        def on_step_begin(self, args, state, control, model, **kwargs):
            model.requires_grad_(True)

    model, callbacks = tiny.build_hf_model(**NO_DROPOUT), [UnfreezeCallback()]
    model.transformer.h[0].requires_grad_(False)
    expected_losses = run_trainer(model, "run", 2 * STEPS, callbacks=callbacks)
    gpt2port.convert(f"run/checkpoint-{STEPS}", "moved", to="hf", optimizer=True, verify=False)
    actual_losses = run_trainer(load_moved_model(), "later", 2 * STEPS, resume="moved", callbacks=callbacks)
    assert_same_losses(actual_losses, expected_losses)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_user_states_whether_parameters_outside_the_optimizer_count_in_the_clipped_norm(tiny, is_frozen):
    def build(model, output_directory, is_frozen):
        model.requires_grad_(not is_frozen).transformer.h[1].requires_grad_(True)
        optimizer = torch.optim.AdamW(model.transformer.h[1].named_parameters("transformer.h.1"), **ADAM_OPTIONS)
        return build_trainer(model, output_directory, 2 * STEPS, optimizer=optimizer, max_grad_norm=0.1)

    expected_losses = train_and_get_losses(build(tiny.build_hf_model(**NO_DROPOUT), "run", is_frozen), None)
    gpt2port.convert(f"run/checkpoint-{STEPS}", "moved", to="hf", optimizer=True, verify=False)
    with expect_error("optimizer_state_error", "max_grad_norm=0.1", "allow_lagging"):
        gpt2port.prepare_resume(build(load_moved_model(), "later", is_frozen=False), "moved")
    trainer = build(load_moved_model(), "later", is_frozen)
    directory = gpt2port.prepare_resume(trainer, "moved", allow_lagging=not is_frozen)
    assert_same_losses(train_and_get_losses(trainer, directory), expected_losses)


def test_an_overridden_create_optimizer_counts_as_the_users_optimizer(tiny):
    def build(model, output_directory):
        class PartialTrainer(peers.require_module("transformers").Trainer):
            def create_optimizer(self, model=None):
                parameters = self.model.transformer.h[1].named_parameters("transformer.h.1")
                self.optimizer = self.optimizer or torch.optim.AdamW(parameters, **ADAM_OPTIONS)
                return self.optimizer

        trainer = build_trainer(model, output_directory, 2 * STEPS, max_grad_norm=0.1)
        trainer.__class__ = PartialTrainer
        return trainer

    expected_losses = train_and_get_losses(build(tiny.build_hf_model(**NO_DROPOUT), "run"), None)
    gpt2port.convert(f"run/checkpoint-{STEPS}", "moved", to="hf", optimizer=True, verify=False)
    trainer = build(load_moved_model(), "later")
    with expect_error("optimizer_state_error", "max_grad_norm=0.1"):
        gpt2port.prepare_resume(trainer, "moved")
    directory = gpt2port.prepare_resume(trainer, "moved", allow_lagging=True)
    assert_same_losses(train_and_get_losses(trainer, directory), expected_losses)


def test_a_scheduler_subclass_that_computes_its_own_rates_is_rejected(tiny):
    class Warmup(lr_scheduler.ConstantLR):
        def get_lr(self):
            self.count = getattr(self, "count", 0) + 1
            return [rate * min(1, self.count / 4) for rate in self.base_lrs]

    save_run(model := tiny.build_hf_model())
    with expect_error("optimizer_state_error", "Warmup"):
        gpt2port.prepare_resume(build_scheduled_trainer(model, create_two_group_optimizer, Warmup), "moved")


def test_a_trainers_run_keeps_its_gradient_scaler(tiny):
    source = f"run/checkpoint-{STEPS}"
    run_trainer(tiny.build_hf_model(), "run", STEPS)
    torch.save(torch.amp.GradScaler("cpu", init_scale=128.0).state_dict(), f"{source}/scaler.pt")
    gpt2port.convert(source, "moved", to="hf", optimizer=True, verify=False)
    for directory in (source, "moved"):
        trainer = build_trainer(load_moved_model(), "later", STEPS + 1)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # accelerate creates one only for a GPU
        trainer.train(resume_from_checkpoint=directory)
        assert trainer.accelerator.scaler.get_scale() == 128.0
