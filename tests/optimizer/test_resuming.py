"""convert --optimizer. The target's own code must then give the losses of the uninterrupted run."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note
from commands import flip_bit_in_tensor, run_cli, run_cli_expecting_error
from gpt2port.optimizer import state_writer
from models import TinyGPT2, randomize_parameters, save_bundle
from training import (
    ADAM_OPTIONS,
    NO_DROPOUT,
    STEPS,
    NanoGPT,
    assert_same_losses,
    compute_loss,
    create_single_group_optimizer,
    create_two_group_optimizer,
    get_batch,
    run_trainer,
    save_as_nanogpt,
    train_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def expected_losses(tiny):
    """Save a nanoGPT run in ckpt.pt, and return the losses of the next steps."""
    model = randomize_parameters(NanoGPT(tiny))
    optimizer = create_two_group_optimizer(model)
    train_steps(model, optimizer)
    save_as_nanogpt(model, optimizer, tiny)
    return train_steps(model, optimizer, STEPS)


def resume_nanogpt(path, size, bias=True):
    """Resume as train.py does. The optimizer starts with other hyperparameters, so the file must supply them."""
    saved, model = torch.load(path), NanoGPT(size, bias)
    model.load_state_dict(saved["model"])
    optimizer = create_two_group_optimizer(model, lr=1.0, betas=(0.1, 0.1))
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer, saved["iter_num"]


def save_run(model, optimizer, size, path="run.pth"):
    state = {"model_state_dict": model.state_dict(), "optimizer_state_dict": optimizer.state_dict()}
    torch.save(state | {"config": {"n_head": size.n_head, "drop_rate": 0.0, "activation": "tanh"}}, path)


# ---- Resuming.


def test_a_nanogpt_run_resumes_in_the_trainer_and_converts_back(tiny, expected_losses):
    report = json.loads(run_cli("convert", "ckpt.pt", "--optimizer", "--to", "hf", "-o", "moved", "--json").stdout)
    assert "optimizer_state_match" in [check["code"] for check in report["verification"]["checks"]]
    model = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("moved")
    assert_same_losses(run_trainer(model, "later", 2 * STEPS, resume="moved"), expected_losses)

    gpt2port.convert(f"later/checkpoint-{2 * STEPS}", "back", to="nanogpt", optimizer=True)
    assert torch.load("back/ckpt.pt")["iter_num"] == 2 * STEPS


def test_the_weights_alone_give_other_losses(tiny, expected_losses):
    assert "--optimizer" in run_cli("convert", "ckpt.pt", "--to", "nanogpt", "-o", "moved").stdout
    model, _, _ = resume_nanogpt("moved/ckpt.pt", tiny)
    assert abs(train_steps(model, create_two_group_optimizer(model), STEPS)[-1] - expected_losses[-1]) > 1e-3


@pytest.mark.parametrize(
    "size", [TinyGPT2(), TinyGPT2(n_layer=11, n_ctx=32)], ids=["small", "deep, with square positions"]
)
def test_a_trainer_run_resumes_in_nanogpt(size):
    model = size.build_hf_model(activation_function="gelu", **NO_DROPOUT)
    losses = run_trainer(model, "run", 2 * STEPS, weight_decay=0.3, adam_beta1=0.8, adam_epsilon=1e-6)
    assert "--optimizer" in run_cli("convert", f"run/checkpoint-{STEPS}", "--to", "nanogpt", "--dry-run").stdout
    gpt2port.convert(f"run/checkpoint-{STEPS}", "moved", to="nanogpt", optimizer=True)
    assert_same_losses(train_steps(*resume_nanogpt("moved/ckpt.pt", size)), losses[STEPS:])


@pytest.mark.parametrize(
    ("layout", "class_name", "amsgrad"), [("gptmodel", "GPTModel", True), ("gptmodel-fast", "GPTModelFast", False)]
)
def test_a_run_of_the_books_class_round_trips_through_the_trainers_files(tiny, layout, class_name, amsgrad):
    model = tiny.build_book_model()
    optimizer = create_single_group_optimizer(model, amsgrad=amsgrad)
    train_steps(model, optimizer)
    save_run(model, optimizer, tiny)
    expected_losses = train_steps(model, optimizer, STEPS)
    gpt2port.convert("run.pth", "moved", to="hf", optimizer=True)
    hf_model = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("moved", **NO_DROPOUT)
    assert_same_losses(run_trainer(hf_model, "later", 2 * STEPS, resume="moved"), expected_losses)

    gpt2port.convert("moved", "back.pth", to=layout, optimizer=True)
    saved, model = torch.load("back.pth"), tiny.build_book_model(class_name)
    if class_name == "GPTModelFast":
        for block in model.trf_blocks:
            block.att.dropout = 0.0
    model.load_state_dict(saved["model_state_dict"])
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.load_state_dict(saved["optimizer_state_dict"])
    assert_same_losses(train_steps(model, optimizer, STEPS), expected_losses)


def test_a_lightning_run_resumes_in_nanogpt(tiny):
    lightning, losses = peers.require_module("lightning"), []

    class Wrapper(lightning.LightningModule):
        def __init__(self, n_head):
            super().__init__()
            self.save_hyperparameters()
            self.gpt = randomize_parameters(NanoGPT(tiny)).train()

        def training_step(self, ids):
            losses.append(compute_loss(self.gpt, ids))
            return losses[-1]

        def configure_optimizers(self):
            return create_two_group_optimizer(self)

    checkpoint_callback = lightning.pytorch.callbacks.ModelCheckpoint(
        ".", "{step}", every_n_train_steps=STEPS, save_top_k=-1
    )
    trainer = lightning.Trainer(accelerator="cpu", max_steps=2 * STEPS, logger=False, callbacks=[checkpoint_callback])
    trainer.fit(Wrapper(tiny.n_head), iter(map(get_batch, range(2 * STEPS))))
    gpt2port.convert(f"step={STEPS}.ckpt", "moved", to="nanogpt", from_layout="nanogpt", optimizer=True, dropout=0)
    assert_same_losses(train_steps(*resume_nanogpt("moved/ckpt.pt", tiny)), [loss.item() for loss in losses[STEPS:]])


@pytest.mark.parametrize("steps", [4, 1000])
def test_tensorflows_adam_takes_the_same_next_step_in_torch(tiny, steps):
    """Each gradient is a fixed multiple of its weight. At 1,000 steps the power of the first beta has underflowed."""
    tf = peers.require_module("tensorflow").compat.v1
    with tf.Graph().as_default(), tf.Session() as session:
        variables = {name: tf.Variable(value, name=name) for name, value in tiny.variables.items()}
        step = tf.train.AdamOptimizer(1e-4).minimize(sum(tf.reduce_sum(50 * v * v) for v in variables.values()))
        session.run(tf.global_variables_initializer())
        for _ in range(steps):
            session.run(step)
        Path("run").mkdir()
        tf.train.Saver().save(session, "run/model", write_meta_graph=False)
        session.run(step)
        next_values = session.run(variables)
    Path("run/hparams.json").write_text(json.dumps(tiny.hparams))
    tiny.save_tf("expected", variables=next_values)

    report = gpt2port.convert("run", "moved", to="hf", optimizer=True, dropout=0)
    assert_has_note(report.assumed, "optimizer_settings_assumed", "0.0001")
    assert json.loads(Path("moved/trainer_state.json").read_text())["global_step"] == steps
    model = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("moved")
    optimizer = create_two_group_optimizer(model)
    optimizer.load_state_dict(torch.load("moved/optimizer.pt"))
    sum((50 * parameter * parameter).sum() for parameter in model.parameters()).backward()
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), gpt2port.state_dict("expected", "hf"), atol=1e-6, rtol=0)


@pytest.mark.parametrize("bias", [True, False])
def test_nanogpt_resumes_a_file_that_had_no_state_with_its_own_defaults(tiny, bias):
    torch.save(tiny.build_nanogpt_state_dict(bias), "weights.pth")
    report = gpt2port.convert("weights.pth", "out", to="nanogpt", from_layout="nanogpt", n_head=4)
    model, optimizer, iteration = resume_nanogpt("out/ckpt.pt", tiny, bias)
    expected_model = NanoGPT(tiny, bias)
    expected_model.load_state_dict(tiny.build_nanogpt_state_dict(bias))
    defaults = create_two_group_optimizer(expected_model, lr=6e-4, betas=(0.9, 0.95), eps=1e-8)
    defaults.param_groups[0]["weight_decay"] = 0.1
    assert_same_losses(train_steps(model, optimizer, iteration), train_steps(expected_model, defaults))
    assert "optimizer=" not in str(gpt2port.convert(report.path, dry_run=True, to="hf"))
    gpt2port.convert(report.path, "moved", to="hf", optimizer=True)
    assert len(torch.load("moved/optimizer.pt")["state"]) == (0 if bias else 6 * tiny.n_layer + 1)  # the added biases


def test_a_gradient_scaler_works_on_a_fused_optimizer_that_resumes(tiny, expected_losses):
    gpt2port.convert("ckpt.pt", "moved", to="nanogpt", optimizer=True)
    saved, model, scaler = torch.load("moved/ckpt.pt"), NanoGPT(tiny), torch.amp.GradScaler("cpu")
    model.load_state_dict(saved["model"])
    optimizer = create_two_group_optimizer(model, fused=True)
    optimizer.load_state_dict(saved["optimizer"])
    scaler.scale(compute_loss(model, get_batch(STEPS))).backward()
    scaler.step(optimizer)
    assert compute_loss(model, get_batch(STEPS + 1)).item() == pytest.approx(expected_losses[1], abs=2e-5)


# ---- The order of the parameters.

KINDS = {
    "tokens": lambda name: "tok_emb" in name,
    "positions": lambda name: "pos_emb" in name,
    "head": lambda name: "out_head" in name,
    "norm weights": lambda name: name.endswith("scale"),
    "biases": lambda name: name.endswith(("bias", "shift")),
    "matrices": lambda name: True,
}


def create_marked_optimizer(model, groups):
    """Return an optimizer in which each exp_avg equals its parameter, so that any permutation is detectable."""
    named = dict(model.named_parameters())
    optimizer = torch.optim.AdamW([{"params": [named[name] for name in group]} for group in groups if group])
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        moments = {"exp_avg": parameter.detach().clone(), "exp_avg_sq": parameter.detach().square()}
        optimizer.state[parameter] = {"step": torch.tensor(5.0), **moments}
    return optimizer


def has_matching_moments_after_conversion():
    gpt2port.convert("run.pth", "moved", to="hf", from_layout="gptmodel", optimizer=True, verify=False)
    model = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("moved")
    optimizer = create_two_group_optimizer(model)
    optimizer.load_state_dict(torch.load("moved/optimizer.pt"))
    return all(torch.equal(optimizer.state[parameter]["exp_avg"], parameter) for parameter in model.parameters())


@pytest.mark.parametrize("seed", range(15))
def test_any_grouping_by_kind_is_assigned_correctly_or_rejected(seed):
    rng, size = random.Random(seed), TinyGPT2(n_layer=11 if seed % 5 == 0 else 2, n_ctx=32 if seed % 2 else 16)
    model = size.build_book_model()
    names = [name for name, _ in model.named_parameters()]
    group_by_kind, groups = {kind: rng.randrange(1 + seed % 3) for kind in KINDS}, [[], [], []]
    for name in sorted(names) if rng.random() < 0.5 else names:
        groups[group_by_kind[next(kind for kind, is_kind in KINDS.items() if is_kind(name))]].append(name)
    save_run(model, create_marked_optimizer(model, groups), size)
    try:
        assert has_matching_moments_after_conversion()
    except gpt2port.Gpt2PortError as error:
        assert_error(error, "optimizer_state_error", len(names), "named_parameters()")
        assert sum(map(bool, groups)) > 1


@pytest.mark.parametrize("ordering", ["shuffled", "reversed", "a group for each layer", "some frozen"])
def test_an_order_that_cannot_be_established_is_rejected_unless_the_names_are_saved(tiny, ordering):
    model = tiny.build_book_model()
    names = [name for name, _ in model.named_parameters()]
    layers = [[name for name in names if f"blocks.{layer}" in name] for layer in (1, 0)]
    groups = {
        "shuffled": [random.Random(0).sample(names, len(names))],
        "reversed": [names[::-1]],
        "a group for each layer": [*layers, [name for name in names if "blocks" not in name]],
        "some frozen": [layers[0]],
    }[ordering]
    optimizer = create_marked_optimizer(model, groups)
    save_run(model, optimizer, tiny)
    assert_error(
        run_cli_expecting_error("convert", "run.pth", "--optimizer", "--to", "hf"),
        "optimizer_state_error",
        "named_parameters()",
    )
    if ordering != "some frozen":
        for group, group_names in zip(optimizer.param_groups, groups, strict=True):
            group["param_names"] = [f"module.{name}" for name in group_names]
        save_run(model, optimizer, tiny)
        assert has_matching_moments_after_conversion()


# ---- State that cannot be converted exactly.


def create_8bit_optimizer(model):
    """Return an optimizer with the keys and dtypes that bitsandbytes saves."""
    optimizer = create_single_group_optimizer(model)
    for parameter in model.parameters():
        optimizer.state[parameter] = {"step": 3, "state1": torch.zeros_like(parameter, dtype=torch.uint8)}
    return optimizer


@pytest.mark.parametrize(
    ("create_optimizer", "name"),
    [
        (lambda model: torch.optim.Adafactor(model.parameters()), "Adafactor"),
        (lambda model: peers.require_module("transformers").Adafactor(model.parameters()), "Adafactor"),
        (lambda model: torch.optim.SGD(model.parameters(), momentum=0.9), "SGD"),
        (lambda model: torch.optim.RAdam(model.parameters()), "decoupled_weight_decay"),
        (lambda model: torch.optim.NAdam(model.parameters()), "NAdam"),
        (lambda model: torch.optim.Adam(model.parameters(), weight_decay=0.1), "AdamW"),
        (create_two_group_optimizer, "weight_decay"),
        (create_8bit_optimizer, "8-bit Adam"),
    ],
)
def test_state_that_the_target_would_misinterpret_is_rejected_by_name(tiny, create_optimizer, name):
    model = tiny.build_book_model()
    optimizer = create_optimizer(model)
    if create_optimizer is not create_8bit_optimizer:
        train_steps(model, optimizer)
    save_run(model, optimizer, tiny)
    assert_error(run_cli_expecting_error("convert", "run.pth", "--optimizer"), "optimizer_state_error", name)
    run_cli("convert", "run.pth", "--no-verify")


def test_a_head_that_would_become_tied_is_rejected(tiny):
    model = tiny.build_book_model()
    model.out_head.weight.data.copy_(model.tok_emb.weight)
    save_run(model, create_marked_optimizer(model, [[name for name, _ in model.named_parameters()]]), tiny)
    assert_error(
        run_cli_expecting_error("convert", "run.pth", "--optimizer", "--to", "hf"), "optimizer_state_error", "tied to"
    )


def test_a_rewrite_a_cast_and_a_format_without_optimizer_state_are_rejected(tiny, expected_losses):
    run_trainer(tiny.build_hf_model(scale_attn_weights=False, activation_function="gelu"), "run", STEPS)
    assert_error(
        run_cli_expecting_error("convert", f"run/checkpoint-{STEPS}", "--optimizer", "--to", "nanogpt"),
        "optimizer_state_error",
        "rewrite",
    )
    assert_error(
        run_cli_expecting_error("convert", "ckpt.pt", "--optimizer", "--to", "hf", "--dtype", "bfloat16"),
        "optimizer_state_error",
        "--dtype",
    )
    assert_error(
        run_cli_expecting_error("convert", "ckpt.pt", "--optimizer", "--to", "hf", "-o", "model.safetensors"),
        "optimizer_state_error",
        "model.safetensors",
        "--format dcp",
    )
    assert_error(
        run_cli_expecting_error("convert", tiny.save_hf("plain"), "--optimizer", "--to", "hf"),
        "optimizer_state_error",
        "plain",
    )


def test_tensorflows_adafactor_is_named(tiny):
    save_bundle("run/model", tiny.variables | {"model/wte/Adafactor": np.ones(32, np.float32)})
    assert_error(
        run_cli_expecting_error("convert", "run", "--n-head", 4, "--optimizer", "--to", "hf"),
        "optimizer_state_error",
        "Adafactor",
    )


def test_a_corrupt_or_non_finite_moment_is_rejected(expected_losses):
    saved = torch.load("ckpt.pt")
    flip_bit_in_tensor("ckpt.pt", saved["optimizer"]["state"][2]["exp_avg"].numpy())
    assert_error(
        run_cli_expecting_error("convert", "ckpt.pt", "--optimizer", "--to", "hf"),
        "corrupt_file",
        "optimizer.state.2.exp_avg",
    )
    saved["optimizer"]["state"][2]["exp_avg_sq"][0, 0] = torch.inf
    torch.save(saved, "ckpt.pt")
    assert_error(
        run_cli_expecting_error("convert", "ckpt.pt", "--optimizer", "--to", "hf"), "non_finite_value", "exp_avg_sq"
    )


def test_verification_fails_if_the_written_state_is_not_the_planned(expected_losses, monkeypatch):
    dump_group = state_writer._dump_group
    monkeypatch.setattr(state_writer, "_dump_group", lambda group: dump_group(group) | {"eps": 2 * ADAM_OPTIONS["eps"]})
    assert_error(
        run_cli_expecting_error("convert", "ckpt.pt", "--optimizer", "--to", "hf"), "verification_failed", "optimizer"
    )


def test_a_frozen_embedding_is_not_detected_as_weight_tying(tiny):
    model = tiny.build_book_model()
    names = [name for name, _ in model.named_parameters()]
    save_run(model, create_marked_optimizer(model, [names[1:-1], names[-1:]]), tiny)
    assert_error(
        run_cli_expecting_error("convert", "run.pth", "--optimizer", "--to", "hf"),
        "optimizer_state_error",
        len(names) - 1,
        len(names),
    )


def test_indexed_state_with_unordered_weights_is_rejected(tiny):
    model, dcp = tiny.build_book_model(), peers.require_module("torch.distributed.checkpoint")
    optimizer = create_single_group_optimizer(model)
    train_steps(model, optimizer)
    dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id="run", no_dist=True)
    assert_error(
        run_cli_expecting_error("convert", "run", "--n-head", 4, "--optimizer"),
        "optimizer_state_error",
        "gpt2port.save",
        ".metadata",
    )


@pytest.mark.parametrize("has_fingerprint", [True, False])
def test_state_that_was_copied_into_another_models_directory_is_rejected(tiny, expected_losses, has_fingerprint):
    if has_fingerprint:
        gpt2port.convert("ckpt.pt", "run/checkpoint-3", to="hf", optimizer=True)
    else:
        run_trainer(tiny.build_hf_model(), "run", STEPS)
    gpt2port.convert(TinyGPT2(seed=1).save_hf("other"), "output", to="hf")
    Path("run/checkpoint-3/optimizer.pt").rename("output/optimizer.pt")
    value = "fingerprint" if has_fingerprint else "gpt2port.save"
    assert_error(
        run_cli_expecting_error("convert", "output", "--optimizer", "--to", "hf"),
        "optimizer_state_error",
        "optimizer.pt",
        value,
    )


def group_named_parameters(model):
    named = list(model.named_parameters())
    return torch.optim.AdamW([{"params": [item for item in named if item[1].dim() == rank]} for rank in (2, 1)])


@pytest.mark.parametrize("create_optimizer", [create_two_group_optimizer, group_named_parameters])
def test_torch_loads_a_distributed_checkpoint_with_added_biases_and_the_step_is_preserved(tiny, create_optimizer):
    model = randomize_parameters(NanoGPT(tiny, bias=False))
    optimizer = create_two_group_optimizer(model)
    train_steps(model, optimizer)
    save_as_nanogpt(model, optimizer, tiny)
    torch.save(torch.load("ckpt.pt") | {"iter_num": 5000}, "ckpt.pt")
    gpt2port.convert("ckpt.pt", "sharded", to="hf", format="dcp", optimizer=True)

    dcp, hf_model = peers.require_module("torch.distributed.checkpoint"), tiny.build_hf_model()
    weights, state = peers.require_module(f"{dcp.__name__}.state_dict").get_state_dict(
        hf_model, create_optimizer(hf_model)
    )
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id="sharded", no_dist=True)
    assert state["state"]["transformer.ln_f.weight"]["step"] == STEPS
    assert state["state"]["transformer.ln_f.bias"]["exp_avg_sq"].isposinf().all()
    gpt2port.convert("sharded", "back", to="nanogpt", optimizer=True)
    assert torch.load("back/ckpt.pt")["iter_num"] == 5000


def test_tensorflows_step_comes_from_the_name_once_both_powers_have_underflowed(tiny):
    slots = {name + suffix: value for name, value in tiny.variables.items() for suffix in ("/Adam", "/Adam_1")}
    powers = {"beta1_power": np.float32(0), "beta2_power": np.float32(1e-42)}
    tiny.save_tf("run", "model-200000", tiny.variables | slots | powers)
    gpt2port.convert("run", "moved", to="hf", optimizer=True, dropout=0)
    assert json.loads(Path("moved/trainer_state.json").read_text())["global_step"] == 200000
