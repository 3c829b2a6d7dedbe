"""An inferred table is one that `--to` and `--from` take."""

import itertools
from pathlib import Path

import pytest
import torch

import classes
import gpt2port
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, randomize_parameters


def write_infer_command(expression):
    Path("model.py").write_text(f"import classes, models\nsize = models.TinyGPT2()\ndef build(): return {expression}\n")
    return ["mappings", "infer", "model.py:build"]


@pytest.mark.parametrize("model_class", classes.CLASSES_WITH_TABLES)
def test_the_printed_table_converts_both_ways(tiny, model_class):
    Path("custom.toml").write_text(run_cli(*write_infer_command(f"classes.{model_class.__name__}(size)")).stdout)
    run_cli("convert", tiny.save_hf("source"), "--to", "custom.toml", "-o", "custom.pth")
    model = model_class(tiny)
    model.load_state_dict(torch.load("custom.pth"))
    classes.assert_logits_close(model, tiny.ids, tiny.logits)

    torch.save(randomize_parameters(model, seed=3).state_dict(), "trained.pth")
    loaded = gpt2port.load("trained.pth", from_layout="custom.toml", n_head=4)
    classes.assert_logits_close(loaded, tiny.ids, classes.compute_logits(model, tiny.ids))


@pytest.mark.quick
@pytest.mark.parametrize("order", list(itertools.permutations("qkv")))
def test_q_k_and_v_in_any_order(tiny, order):
    model = classes.Fused(tiny)
    model.order = order
    rule = gpt2port.infer(model).rules["model/h{layer}/attn/c_attn/w"]
    assert list(rule.order or range(3)) == ["qkv".index(part) for part in order]


def test_a_table_fits_other_sizes_of_its_class(tiny):
    larger = TinyGPT2(n_layer=3, n_embd=48, n_head=6)
    model = classes.PerHead(larger)
    model.load_state_dict(gpt2port.state_dict(larger.save_hf("source"), gpt2port.infer(classes.PerHead(tiny))))
    classes.assert_logits_close(model, larger.ids, larger.logits)


def test_inferred_table_equals_the_built_in_tables(tiny):
    from gpt2port.mapping import load_table

    for model, name in [
        (tiny.build_book_model(), "gptmodel"),
        (tiny.build_book_model("GPTModelFast"), "gptmodel-fast"),
        (tiny.build_hf_model(), "hf"),
    ]:
        inferred, expected = gpt2port.infer(model), load_table(name)
        assert inferred.buffers == expected.buffers
        for variable, rule in inferred.rules.items():
            assert (rule.to, rule.transpose) == (expected.rules[variable].to, expected.rules[variable].transpose)


def test_inferred_table_specifies_the_gelu_and_epsilon_of_the_class(tiny):
    table = gpt2port.infer(classes.Textbook(tiny, "exact gelu", "small epsilon"))
    assert table.fixed == {"activation": "exact", "epsilon": 1e-6}


def test_no_unverified_table_is_printed():
    for expression, code, value in [
        ("classes.Textbook(size, 'no mask')", "unsupported_model", "causal mask"),
        ("classes.Textbook(size, 'scaled embedding')", "unsupported_model", "gpt2port.save"),
        ("classes.Textbook(size, 'exact gelu', only_layer=1)", "unsupported_model", "exact GELU"),
        ("classes.Chain(size)", "incompatible_target", "block{1-2}"),
    ]:
        assert_error(run_cli_expecting_error(*write_infer_command(expression)), code, value)
