"""The order of unnamed optimizer state is read from the program's conventions, measured, or required as an option."""

import pytest
import torch

import gpt2port
import peers
from assertions import expect_error
from gpt2port.utils.missing_facts import MissingFactsError
from models import TinyGPT2
from training import (
    ADAM_OPTIONS,
    NO_DROPOUT,
    STEPS,
    assert_same_losses,
    build_trainer,
    create_single_group_optimizer,
    run_trainer,
    train_steps,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SIZE = TinyGPT2(n_layer=3)
BOOK_KEYS, SCRIPT_KEYS = ("model_state_dict", "optimizer_state_dict"), ("model", "optim")


def save_checkpoint(model, optimizer_state, keys=SCRIPT_KEYS):
    config = {"n_heads": SIZE.n_head, "drop_rate": 0.0, "activation": "tanh"}
    torch.save({keys[0]: model.state_dict(), keys[1]: optimizer_state, "config": config}, "run.pth")


def assert_loads_moments(source, model, optimizer, resumed_model, **options):
    resumed_optimizer = create_single_group_optimizer(resumed_model)
    gpt2port.load_into(resumed_model, source, optimizer=resumed_optimizer, **options)
    actual_state = [resumed_optimizer.state.get(parameter) for parameter in resumed_model.parameters()]
    expected_state = [optimizer.state.get(parameter) for parameter in model.parameters()]
    torch.testing.assert_close(actual_state, expected_state, atol=0, rtol=0)


@pytest.mark.parametrize("trained_layers", [slice(0, 3), slice(1, 3), slice(1, 2)])
def test_the_moments_show_which_layers_any_script_trained(trained_layers):
    model = SIZE.build_book_model(qkv_bias=False)
    modules = [model.pos_emb, *list(model.trf_blocks)[trained_layers], model.final_norm]
    optimizer = torch.optim.AdamW(
        [parameter for module in modules for parameter in module.parameters()], **ADAM_OPTIONS
    )
    train_steps(model, optimizer)
    save_checkpoint(model, optimizer.state_dict())
    assert_loads_moments("run.pth", model, optimizer, SIZE.build_book_model(qkv_bias=False))


def test_a_trainer_run_with_a_frozen_embedding_and_layer_is_converted():
    model = SIZE.build_hf_model(**NO_DROPOUT)
    for module in (model.transformer.wte, model.transformer.h[0]):
        module.requires_grad_(False)
    run_trainer(model, "run", STEPS)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW([{"params": [item for item in trained if item.dim() == rank]} for rank in (2, 1)])
    optimizer.load_state_dict(torch.load(f"run/checkpoint-{STEPS}/optimizer.pt"))
    assert_loads_moments(f"run/checkpoint-{STEPS}", model, optimizer, SIZE.build_hf_model())


@pytest.mark.parametrize(("substring", "entry_count"), [("bias", 19), ("ln_", 14), ("attn", 12)])
def test_an_unidentified_subset_is_rejected_and_the_suggested_save_resumes_it(substring, entry_count):
    def build_partial_trainer(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(substring in name)
        return build_trainer(model, "run", 2 * STEPS)

    trainer, source = build_partial_trainer(SIZE.build_hf_model(**NO_DROPOUT)), f"run/checkpoint-{STEPS}"
    trainer.train()
    expected_losses = [line["loss"] for line in trainer.state.log_history if "loss" in line][STEPS:]
    with expect_error("optimizer_state_error", "optimizer.pt", entry_count, 40, "gpt2port.save", "create_optimizer()"):
        gpt2port.convert(source, "moved", to="hf", optimizer=True)

    load_model = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained
    trainer = build_partial_trainer(load_model(source))
    optimizer = trainer.create_optimizer()
    optimizer.load_state_dict(torch.load(f"{source}/optimizer.pt"))
    gpt2port.save(trainer.model, "moved", to="hf", optimizer=optimizer, verify=False)
    assert_same_losses(run_trainer(load_model("moved"), "later", 2 * STEPS, resume="moved"), expected_losses)


@pytest.mark.parametrize(("keys", "layout"), [(SCRIPT_KEYS, None), (BOOK_KEYS, None), (SCRIPT_KEYS, "gptmodel")])
def test_permuted_layers_are_rejected_whatever_identifies_the_program(keys, layout):
    model = SIZE.build_book_model()
    blocks = [model.trf_blocks[layer] for layer in (0, 2, 1)]
    modules = [model.tok_emb, model.pos_emb, *blocks, model.final_norm, model.out_head]
    optimizer = torch.optim.AdamW(
        [parameter for module in modules for parameter in module.parameters()], **ADAM_OPTIONS
    )
    train_steps(model, optimizer)
    save_checkpoint(model, optimizer.state_dict(), keys)
    with expect_error("optimizer_state_error", "run.pth", "layer 1", "layer 2"):
        gpt2port.convert("run.pth", "moved", to="hf", from_layout=layout, optimizer=True)


def randomize_moments(optimizer_state):
    for state in optimizer_state["state"].values():
        state["exp_avg"].normal_()


def remove_decay_mode(optimizer_state):
    del optimizer_state["param_groups"][0]["decoupled_weight_decay"]


@pytest.mark.parametrize(("edit_state", "fact"), [(randomize_moments, "order"), (remove_decay_mode, "AdamW")])
def test_what_only_the_program_determines_is_a_missing_fact(edit_state, fact):
    torch.manual_seed(0)
    model = SIZE.build_book_model()
    optimizer = create_single_group_optimizer(model)
    train_steps(model, optimizer)
    edit_state(optimizer_state := optimizer.state_dict())
    save_checkpoint(model, optimizer_state)
    with pytest.raises(MissingFactsError) as raised:
        gpt2port.convert("run.pth", "moved", to="hf", optimizer=True)
    assert [(fact in item.name, item.options) for item in raised.value.facts] == [(True, {"from_layout": "gptmodel"})]

    assert_loads_moments("run.pth", model, optimizer, SIZE.build_book_model(), from_layout="gptmodel")
    save_checkpoint(model, optimizer_state, BOOK_KEYS)
    assert_loads_moments("run.pth", model, optimizer, SIZE.build_book_model())


def test_swapped_moments_of_the_embedding_and_the_lm_head_are_rejected():
    model = SIZE.build_book_model()
    first, *middle, last = model.parameters()
    optimizer = torch.optim.AdamW([last, *middle, first], **ADAM_OPTIONS)
    train_steps(model, optimizer)
    save_checkpoint(model, optimizer.state_dict(), BOOK_KEYS)
    with expect_error("optimizer_state_error", "token embedding", "LM head"):
        gpt2port.convert("run.pth", "moved", to="hf", optimizer=True)
