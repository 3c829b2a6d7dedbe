"""Every step of a rule, against NumPy."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.mapping import match_tensors, parse_table
from gpt2port.mapping.slots import build_slots
from gpt2port.mapping.toml_writer import format_toml
from gpt2port.tensors import InMemoryTensor

HEAD_AXIS_TABLE = """
extends = "gptmodel-fast"
[rules]
"model/wpe" = { to = "positions", unit_axes = 1 }
"model/h{layer}/attn/c_attn/w" = { to = ["{layer}.q", "{layer}.k", "{layer}.v"], squeeze = 0, split = -1, heads = -1 }
"model/h{layer}/attn/c_attn/b" = { to = ["{layer}.vk", "{layer}.bq"], split = 0, order = [2, 1, 0], shares = [2, 1] }
"model/h{layer}/attn/c_proj/w" = { to = "{layer}.o", squeeze = 0, transpose = true, heads = 1, heads_first = true }
"""


def generate_random_rule(random):
    """Return a variable, the head count, a rule's entry, and the arrays that the rule must produce."""
    n_head, rank = int(random.integers(1, 4)), int(random.integers(1, 4))
    shares = random.integers(1, 4, random.integers(1, 4)).tolist()
    shape = (random.integers(1, 3, rank) * n_head * 2).tolist()
    entry = {"to": [f"part{number}" for number in range(len(shares))], "split": int(random.integers(-rank, rank))}
    shape[entry["split"]] *= sum(shares)
    variable = values = random.standard_normal(shape, np.float32)
    if random.random() < 0.5:
        entry["squeeze"] = int(random.integers(rank + 1))
        variable = np.expand_dims(values, entry["squeeze"])
    if random.random() < 0.5:
        entry["order"] = random.permutation(2 * sum(shares)).tolist()
        blocks = np.arange(shape[entry["split"]]).reshape(len(entry["order"]), -1)
        values = values.take(blocks[entry["order"]].ravel(), entry["split"])
    if len(set(shares)) > 1:
        entry["shares"] = shares
    parts = np.split(values, np.cumsum(shares)[:-1] * shape[entry["split"]] // sum(shares), entry["split"])
    if rank > 1 and random.random() < 0.5:
        entry["transpose"] = True
        parts = [part.swapaxes(-1, -2) for part in parts]
    if random.random() < 0.7:
        entry |= {"heads": int(random.integers(-rank, rank)), "heads_first": bool(random.integers(2))}
        axis = entry["heads"] % rank
        parts = [np.stack(np.split(part, n_head, axis), 0 if entry["heads_first"] else axis) for part in parts]
    entry["unit_axes"] = int(random.integers(3))
    return variable, n_head, entry, [part[(None,) * entry["unit_axes"]] for part in parts]


def build_table(variable, entry):
    return parse_table(format_toml({"variables": {"x": list(variable.shape)}, "rules": {"x": entry}}), "random")


def assert_tensor_equals(tensor, expected, random):
    """Compare the whole tensor and random regions, since a large tensor is read a region at a time."""
    np.testing.assert_array_equal(tensor.to_numpy(), expected, strict=True)
    for _ in range(5):
        region = tuple(slice(*sorted(random.choice(length + 1, 2, replace=False))) for length in expected.shape)
        np.testing.assert_array_equal(tensor.view(region), expected[region], strict=True)


@pytest.mark.quick
def test_random_rules_equal_numpy_in_both_directions():
    random = np.random.default_rng(0)
    for _ in range(300):
        variable, n_head, entry, parts = generate_random_rule(random)
        table = build_table(variable, entry)
        written = build_slots(table, {"n_head": n_head})["x"].to_stored_tensors(InMemoryTensor(variable))
        for tensor, part in zip(written.values(), parts, strict=True):
            assert_tensor_equals(tensor, part, random)

        result = match_tensors(
            table, {name: InMemoryTensor(part) for name, part in zip(entry["to"], parts, strict=True)}
        )
        assert not result.mismatch_count
        assert result.sizes == ({"n_head": n_head} if "heads" in entry else {})
        assert_tensor_equals(result.variables["x"], variable, random)
        assert build_table(variable, table.rules["x"].to_entry()).rules == table.rules


def test_a_file_with_a_head_axis_implies_the_head_count(tf_directory, tiny):
    Path("own.toml").write_text(HEAD_AXIS_TABLE)
    run_cli("convert", tf_directory, "--to", "own.toml", "-o", "own.pth")
    state = torch.load("own.pth")
    np.testing.assert_array_equal(state["positions"][0], tiny.variables["model/wpe"])
    np.testing.assert_array_equal(state["1.k"][:, 2], tiny.variables["model/h1/attn/c_attn/w"][0, :, 48:56])
    np.testing.assert_array_equal(state["1.vk"][:32], tiny.variables["model/h1/attn/c_attn/b"][64:])
    np.testing.assert_array_equal(state["1.o"][3].T, tiny.variables["model/h1/attn/c_proj/w"][0, 24:])

    torch.save(state, "bare.pth")
    tiny.assert_same_logits(gpt2port.load("bare.pth", from_layout="own.toml"))
    assert json.loads(run_cli("inspect", "bare.pth", "--from", "own.toml", "--json").stdout)["config"]["n_head"] == 4
    error = run_cli_expecting_error("convert", "bare.pth", "--from", "own.toml", "--n-head", "2")
    assert_error(error, "invalid_option", "--n-head", 2, 4)

    torch.save(state | {"1.k": state["1.k"].reshape(32, 2, 16)}, "uneven.pth")
    error = run_cli_expecting_error("convert", "uneven.pth", "--from", "own.toml")
    assert_error(error, "layout_mismatch", "1.k", "[32, 2, 16]", "[n_embd, n_head, n_embd / n_head] = [32, 4, 8]")


@pytest.mark.parametrize(
    ("entry", "values"),
    [
        ('to = ["x", "y"], split = 1, shares = [1]', ["`shares`"]),
        ('to = ["x", "y"], split = 1, shares = [0, 1]', ["`shares`"]),
        ('to = ["x", "y"], shares = [1, 3]', ["`split`"]),
        ('to = ["x{head}", "y"], split = 1, shares = [1, 3]', ["`shares`", "placeholder"]),
        ('to = ["x", "y"], split = 1, shares = [1, 2]', ["[1, 2]"]),
        ('to = "x", heads = 2', ["`heads = 2`"]),
        ('to = "x", heads = true', ["`heads`", "True"]),
        ('to = "x", heads = 0', ["4 heads"]),
        ('to = "x", heads_first = true', ["`heads_first`", "`heads`"]),
        ('to = "x{head}", split = 1, heads = 1', ["`heads`", "{head}"]),
        ('to = "x", unit_axes = -1', ["`unit_axes`"]),
        ('to = "x", unit_axes = 1000000', ["`unit_axes`"]),
    ],
)
def test_an_invalid_step_is_reported_with_its_rule(tf_directory, entry, values):
    Path("own.toml").write_text(f'extends = "gptmodel"\n[rules]\n"model/wte" = {{ {entry} }}\n')
    error = run_cli_expecting_error("convert", tf_directory, "--to", "own.toml")
    assert_error(error, "invalid_table", "own.toml", '"model/wte"', *values)
