"""The bundled model against the book's class and transformers."""

import copy
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

import gpt2port
import models
from assertions import expect_error
from gpt2port import GPTModel
from gpt2port.model.gptmodel_config import GPTModelConfig


def compute_loss(model, ids):
    return F.cross_entropy(model(ids)[0, :-1], ids[0, 1:])


@pytest.mark.parametrize("qkv_bias", [True, False])
def test_logits_and_gradients_match_the_books_class(tiny, qkv_bias):
    book, model = tiny.build_book_model(qkv_bias=qkv_bias), GPTModel(tiny.cfg | {"qkv_bias": qkv_bias})
    model.load_state_dict(book.state_dict(), strict=True)
    torch.testing.assert_close(model(tiny.ids), book(tiny.ids), atol=1e-4, rtol=0)
    for module in (model, book):
        compute_loss(module, tiny.ids).backward()
    gradients = [{name: p.grad for name, p in module.named_parameters()} for module in (model, book)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


def test_books_class_loads_the_state_dict_including_masks(tiny):
    book, model = tiny.build_book_model(), models.randomize_parameters(GPTModel(tiny.cfg), seed=5)
    assert list(model.state_dict()) == list(book.state_dict())
    book.load_state_dict(model.state_dict(), strict=True)
    torch.testing.assert_close(book(tiny.ids), model(tiny.ids), atol=1e-4, rtol=0)
    assert not list(model.buffers())


def test_safetensors_saves_the_state_dict(tiny):
    model = GPTModel(tiny.cfg)
    safetensors.torch.save_file(model.state_dict(), "model.safetensors")
    torch.testing.assert_close(safetensors.torch.load_file("model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize(
    "changes", [{"activation_function": "gelu"}, {"layer_norm_epsilon": 0.1}, {"n_inner": 48}], ids=str
)
def test_optional_cfg_keys_match_transformers(tiny, changes):
    model = gpt2port.load(tiny.save_hf("source", **changes))
    torch.testing.assert_close(model(tiny.ids), tiny.build_hf_model(**changes)(tiny.ids).logits, atol=1e-4, rtol=0)


def test_classifier_matches_the_books_class_with_a_replaced_head(tiny):
    book, model = tiny.build_book_model(), GPTModel(tiny.cfg | {"num_classes": 3})
    book.out_head = torch.nn.Linear(tiny.n_embd, 3)
    model.load_state_dict(book.state_dict(), strict=True)
    torch.testing.assert_close(model(tiny.ids), book(tiny.ids), atol=1e-4, rtol=0)
    assert GPTModel(tiny.cfg | {"num_classes": 3, "head_bias": False}).out_head.bias is None


@pytest.mark.parametrize("omitted_suffixes", [(), (".mask",), (".mask", "out_head.weight")])
def test_assigning_to_a_meta_model_keeps_tied_weights_without_copying(tiny, omitted_suffixes):
    cfg = tiny.cfg | {"tie_head": True}
    source = models.randomize_parameters(GPTModel(cfg))
    state = {name: t.clone() for name, t in source.state_dict().items() if not name.endswith(omitted_suffixes)}
    names = list(state)
    with torch.device("meta"):
        model = GPTModel(cfg)
    model.load_state_dict(state, assign=True)
    assert model.out_head.weight is model.tok_emb.weight
    assert all(p.requires_grad and p.data_ptr() == state[name].data_ptr() for name, p in model.named_parameters())
    assert torch.equal(model(tiny.ids), source(tiny.ids))
    assert list(state) == names
    clone = copy.deepcopy(model).to(torch.bfloat16)
    assert clone.out_head.weight is clone.tok_emb.weight


def test_tied_model_rejects_a_different_lm_head(tiny):
    with expect_error("layout_mismatch", "out_head.weight", "tie_head"):
        GPTModel(tiny.cfg | {"tie_head": True}).load_state_dict(tiny.build_book_model().state_dict())


def test_building_and_generating_do_not_import_the_compiler(tiny):
    code = f"""
import sys, torch, gpt2port
with torch.device("meta"):
    model = gpt2port.GPTModel({tiny.cfg})
    model.state_dict()
model.load_state_dict(gpt2port.GPTModel({tiny.cfg}).state_dict(), assign=True)
for options in [{{}}, {{"top_p": 0.9}}, {{"num_beams": 3}}]:
    gpt2port.generate(model, [[1], [2, 3]], 50, **options)
print(sorted({{"torch._dynamo", "sympy"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


@pytest.mark.parametrize("key", ["drop_rate", "drop_emb", "drop_att", "drop_ff"])
def test_dropout_applies_only_in_training(tiny, key):
    model = models.randomize_parameters(GPTModel(tiny.cfg | {key: 0.5}))
    assert torch.equal(model(tiny.ids), model(tiny.ids))
    model.train()
    assert not torch.equal(model(tiny.ids), model(tiny.ids))


def test_specific_dropout_rates_override_drop_rate(tiny):
    rates = {"drop_emb": 0, "drop_att": 0, "drop_ff": 0}
    for drop_rate in (0.9, None):
        model = GPTModel(tiny.cfg | rates | {"drop_rate": drop_rate}).train()
        assert torch.equal(model(tiny.ids), model(tiny.ids))


@pytest.mark.parametrize("mode", ["plain", "autocast", "compiled"])
def test_training_from_scratch_memorizes_a_sequence(tiny, mode):
    torch.manual_seed(0)
    model = GPTModel(tiny.cfg | {"tie_head": True, "drop_rate": 0.05})
    assert compute_loss(model, tiny.ids).item() == pytest.approx(torch.tensor(tiny.n_vocab).log().item(), abs=0.2)
    runnable = torch.compile(model, backend="aot_eager", fullgraph=True) if mode == "compiled" else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(60):
        with torch.autocast("cpu", enabled=mode == "autocast"):
            loss = compute_loss(runnable, tiny.ids)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert torch.equal(gpt2port.generate(runnable, tiny.ids[:, :2], tiny.n_ctx - 2), tiny.ids)


@pytest.mark.parametrize(
    ("changes", "code", "values"),
    [
        ({"n_heads": 5}, "invalid_config", ["n_heads", "emb_dim", 5, 32]),
        ({"n_heads": None, "qkv_bias": None}, "invalid_config", ["n_heads, qkv_bias"]),
        ({"n_layers": 0}, "invalid_option", ["n_layers", 0]),
        ({"emb_dim": "32"}, "invalid_option", ["emb_dim", "'32'"]),
        ({"drop_att": 1.5}, "invalid_option", ["drop_att", 1.5]),
        ({"qkv_bias": "False"}, "invalid_config", ["qkv_bias", "'False'"]),
        ({"activation": "elu"}, "invalid_config", ["'elu'", "exact"]),
        ({"norm_eps": 0}, "invalid_option", ["norm_eps", 0]),
        ({"tie_head": True, "num_classes": 2}, "invalid_config", ["tie_head", "num_classes"]),
        ({"n_tokens": 102}, "invalid_config", ["n_tokens", 102, 101]),
        ({"tied_head": True}, "invalid_config", ["tied_head", "tie_head"]),
    ],
)
def test_invalid_cfg_is_rejected(tiny, changes, code, values):
    with expect_error(code, *values):
        GPTModel(tiny.cfg | changes)


@pytest.mark.quick
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"inner_dim": 48, "activation": "exact", "norm_eps": 0.1, "qkv_bias": False},
        {"tie_head": True, "head_bias": True, "n_tokens": 99, "drop_emb": 0.2, "drop_att": 0.3},
        {"num_classes": 3},
        {"num_classes": 3, "head_bias": False},
    ],
    ids=str,
)
def test_cfg_round_trips_through_the_config_class(tiny, changes):
    assert GPTModelConfig.from_cfg(tiny.cfg | changes).to_cfg() == tiny.cfg | changes


@pytest.mark.quick
def test_pickled_model_refers_only_to_stable_class_paths(tiny):
    model = models.randomize_parameters(GPTModel(tiny.cfg | {"tie_head": True}))
    torch.save(model, "whole.pt")
    class_paths = {
        name for name in torch.serialization.get_unsafe_globals_in_checkpoint("whole.pt") if "gpt2port" in name
    }
    classes = ["GPTModel", "Block", "Attention", "FeedForward", "LayerNorm"]
    assert class_paths == {f"gpt2port.runtime.model.{name}" for name in classes}
    clone = torch.load("whole.pt", weights_only=False)
    clone.load_state_dict(model.state_dict(), assign=True)
    assert clone.out_head.weight is clone.tok_emb.weight


def test_cfg_preserves_unknown_user_keys(tiny):
    cfg = tiny.cfg | {"learning_rate": 5e-4, "batch_size": 2}
    assert GPTModel(cfg).cfg == cfg


@pytest.mark.parametrize("shape", [(1, 17), (1, 0), (4,)])
def test_invalid_idx_shape_is_rejected(tiny, shape):
    with expect_error("invalid_option", list(shape), 16):
        GPTModel(tiny.cfg)(torch.zeros(shape, dtype=torch.long))
