"""Tables drive the converter: built-in ones, users' own, and those of other architectures."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.mapping import load_table
from gpt2port.mapping.names import collapse_names

CUSTOM_TABLE = """
extends = "gptmodel-fast"
[rules]
"model/wte" = { to = "embedding" }
"model/h{layer}/attn/c_attn/w" = { to = "b{layer}.kqv", squeeze = 0, split = -1, order = [1, 2, 0] }
"model/h{layer}/attn/c_attn/b" = { split = 0, to = ["b{layer}.h{head}.q", "b{layer}.h{head}.k", "b{layer}.h{head}.v"] }
"""


def test_a_users_table_runs_both_ways(tf_directory, tiny):
    Path("own.toml").write_text(CUSTOM_TABLE)
    assert "doctor" in run_cli("convert", tf_directory, "--to", "own.toml", "-o", "own.pth").stdout
    state = torch.load("own.pth")
    q, k, v = np.split(tiny.variables["model/h1/attn/c_attn/w"][0], 3, axis=1)
    np.testing.assert_array_equal(state["b1.kqv"], np.hstack([k, v, q]))
    np.testing.assert_array_equal(state["b1.h2.k"], tiny.variables["model/h1/attn/c_attn/b"][48:56])

    torch.save(state, "bare.pth")  # with no metadata, the names give the head count
    tiny.assert_same_logits(gpt2port.load("bare.pth", from_layout="own.toml"))
    assert_error(run_cli_expecting_error("convert", "bare.pth"), "layout_mismatch", "--class")
    Path("own.toml").unlink()
    tiny.assert_same_logits(gpt2port.load("own.pth"))  # its metadata contains the table


@pytest.mark.parametrize(
    "encoded", [CUSTOM_TABLE.replace("\n", "\r\n").encode(), CUSTOM_TABLE.encode("utf-8-sig")], ids=["CRLF", "BOM"]
)
def test_a_table_with_crlf_or_a_bom_is_the_same_table(encoded):
    Path("clean.toml").write_text(CUSTOM_TABLE)
    Path("windows.toml").write_bytes(encoded)
    assert load_table("windows.toml").rules == load_table("clean.toml").rules


def test_list_names_every_layout():
    listed = {table["name"] for table in json.loads(run_cli("mappings", "list", "--json").stdout)}
    assert listed >= {"openai", "gptmodel", "gptmodel-kv", "gptmodel-fast", "hf", "nanogpt", "mingpt", "gguf", "llmc"}
    assert all(name in run_cli("mappings", "list").stdout for name in listed)


def test_tables_alone_convert_a_model_that_is_not_a_gpt():
    tf = peers.require_module("tensorflow").compat.v1
    Path("mlp.toml").write_text("""
        [variables]
        "net/input/kernel" = ["n_in", "n_wide"]
        "net/hidden{depth}/kernel" = ["n_wide", "n_wide"]
        "net/hidden{depth}/bias" = ["n_wide"]
    """)
    Path("torch.toml").write_text("""
        extends = "mlp.toml"
        [rules]
        "net/input/kernel" = { to = "first.weight", transpose = true }
        "net/hidden{depth}/kernel" = { to = "rest.{depth}.weight", transpose = true }
        "net/hidden{depth}/bias" = { to = "rest.{depth}.bias" }
    """)
    random = np.random.default_rng(0)
    x = random.standard_normal((2, 5), np.float32)
    with tf.Graph().as_default(), tf.Session() as session:

        def create_variable(name, *shape):
            return tf.Variable(random.standard_normal(shape, np.float32), name=f"net/{name}")

        y = tf.constant(x) @ create_variable("input/kernel", 5, 7)
        for depth in range(3):
            y = tf.tanh(y) @ create_variable(f"hidden{depth}/kernel", 7, 7) + create_variable(f"hidden{depth}/bias", 7)
        session.run(tf.global_variables_initializer())
        expected = session.run(y)
        tf.train.Saver().save(session, "tf/model.ckpt")

    run_cli("convert", "tf", "--from", "mlp.toml", "--to", "torch.toml", "-o", "mlp.safetensors")
    rest = torch.nn.ModuleList(torch.nn.Linear(7, 7) for _ in range(3))
    net = torch.nn.ModuleDict({"first": torch.nn.Linear(5, 7, bias=False), "rest": rest})
    net.load_state_dict(safetensors.torch.load_file("mlp.safetensors"))
    y = net.first(torch.from_numpy(x))
    for layer in rest:
        y = layer(y.tanh())
    np.testing.assert_allclose(y.detach(), expected, atol=1e-4)

    run_cli("convert", "mlp.safetensors", "--from", "torch.toml", "--to", "mlp.toml", "--format", "tf", "-o", "back")
    assert Path("back/model.ckpt.index").read_bytes() == Path("tf/model.ckpt.index").read_bytes()


def test_one_error_lists_every_missing_unexpected_and_misshapen_tensor(tiny):
    variables = {name: array for name, array in tiny.variables.items() if not name.endswith("mlp/c_fc/b")}
    variables |= {"model/wpe": np.zeros((16, 16), "f4"), "model/adapter/w": np.zeros(3, "f4")}
    error = run_cli_expecting_error("convert", tiny.save_tf("bad", variables=variables))
    assert_error(error, "layout_mismatch", "model.ckpt", "openai", "gpt2port inspect")
    assert str(error).splitlines()[1:4] == [  # docs/converting.md shows this format
        "  missing      model/h{0-1}/mlp/c_fc/b",
        "  unexpected   model/adapter/w",
        "  wrong shape  model/wpe   found [16, 16], expected [n_ctx, n_embd] = [16, 32]",
    ]


def test_layer_indices_collapse_into_ranges():
    assert collapse_names([f"h{n}/ln_1" for n in (0, 1, 2, 5, 10, 11)] + ["h3/w", "wte"]) == [
        "h{0-2,5,10-11}/ln_1",
        "h3/w",
        "wte",
    ]


@pytest.mark.parametrize(
    ("rule", "values"),
    [
        ('"model/wtee" = { to = "x" }', ['"model/wte"']),
        ('"model/wte" = { to = "x", transposed = true }', ['"transposed"', '"transpose"']),
        ('"model/wte" = { to = "x", transpose = "yes" }', ["`transpose`", "'yes'"]),
        ('"model/wte" = "x"', ["`to`"]),
        ('"model/wte" = { to = "x", squeeze = 0 }', ["`squeeze`", "n_vocab"]),
        ('"model/wte" = { to = "x", split = 2 }', ["`split = 2`"]),
        ('"model/wte" = { to = ["x", "y"] }', ["`split`"]),
        ('"model/wte" = { to = ["x", "y"], split = 0 }', ["2 parts"]),
        ('"model/wte" = { to = "x", split = 1, order = [0, 2] }', ["`order`"]),
        ('"model/wte" = { to = "x", optional = true }', ["`optional`"]),
        ('"model/wte" = { to = "{0.__class__}" }', ["{0.__class__}"]),
        ('"model/wte" = false', ["[rules]"]),
        ('"model/wpe" = { to = "tok_emb.weight" }', ['"tok_emb.weight"']),
        ('"model/ln_f/g" = { to = "x", transpose = true }', ["`transpose`"]),
        ('"model/h{layer}/ln_1/g" = { to = "x" }', ['"x"', " {layer}"]),
    ],
)
def test_an_invalid_rule_is_reported_with_its_variable(tf_directory, rule, values):
    Path("own.toml").write_text(f'extends = "gptmodel"\n[rules]\n{rule}\n')
    error = run_cli_expecting_error("convert", tf_directory, "--to", "own.toml")
    assert_error(error, "invalid_table", "own.toml", rule.split(" = ")[0], *values)


@pytest.mark.parametrize(
    ("text", "code", "value"),
    [
        ("[rules\n", "invalid_table", "line 1"),
        ('extends = "own.toml"', "invalid_table", "`extends`"),
        ('extends = "gptmodl"', "invalid_option", "gptmodel?"),
        ("[variables]\nx = [\"__import__('os')\"]", "invalid_table", "__import__('os')"),
        ('extends = "hf"\n[config]\nfile = "../config.json"', "invalid_table", "../config.json"),
        ('extends = "hf"\n[extra_heads]\nx = { date = 2020-01-01 }', "invalid_table", "[extra_heads]"),
    ],
)
def test_a_malformed_table_is_rejected(tf_directory, text, code, value):
    Path("own.toml").write_text(text)
    assert_error(run_cli_expecting_error("convert", tf_directory, "--to", "own.toml"), code, value)


def test_a_format_of_one_program_takes_only_that_programs_table(tf_directory):
    Path("own.toml").write_text('extends = "llmc"\n[config.keys]\nn_embd = "width"\n')
    error = run_cli_expecting_error("convert", tf_directory, "--to", "own.toml")
    assert_error(error, "invalid_option", "own.toml", "llmc")


def test_a_second_lora_naming_convention_is_one_more_table(tiny):
    for directory in ("gpt2port", "mappings"):
        shutil.copytree(Path(__file__).parents[2] / directory, directory)
    Path("mappings/lora/second.toml").write_text("""
        weight = "frozen.weight"
        bias = "frozen.bias"
        down = "narrow.weight"
        up = "widen.weight"
        transpose = true
    """)
    expected, generator = tiny.build_book_model().state_dict(), torch.Generator().manual_seed(0)
    saved = dict(expected)
    for layer in ("trf_blocks.0.att.W_query", "trf_blocks.1.ff.layers.0"):
        weight, bias = saved.pop(f"{layer}.weight"), saved.pop(f"{layer}.bias")
        down, up = torch.randn(3, 32, generator=generator), torch.randn(len(weight), 3, generator=generator)
        saved |= {f"{layer}.frozen.weight": weight, f"{layer}.frozen.bias": bias}
        saved |= {f"{layer}.narrow.weight": down, f"{layer}.widen.weight": up}
        expected[f"{layer}.weight"] = weight + 0.5 * up @ down
    torch.save(saved, "lora.pth")

    # Python imports the copy of the package in the working directory.
    options = ["--n-head", "4", "--from", "gptmodel", "--lora-scale", "0.5", "--no-verify", "-o", "out.pth"]
    subprocess.run([sys.executable, "-m", "gpt2port", "convert", "lora.pth", *options], check=True)
    torch.testing.assert_close(torch.load("out.pth"), dict(expected))
