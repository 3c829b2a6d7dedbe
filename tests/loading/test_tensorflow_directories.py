"""Irregular TensorFlow directories convert to the same bytes as a regular one."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2, write_checkpoint_pointer


@pytest.fixture
def assert_same_output(tf_directory):
    expected = gpt2port.convert(tf_directory, "expected.safetensors", verify=False).path.read_bytes()

    def assert_same_output(source, **options):
        report = gpt2port.convert(source, "out.safetensors", force=True, verify=False, **options)
        assert report.path.read_bytes() == expected
        return report.notes

    return assert_same_output


@pytest.fixture
def run_directory(tiny):
    """A directory whose step 900 is `tiny`. As strings, the steps sort in another order."""
    for step, model in [(95, TinyGPT2(seed=1)), (900, tiny), (11, TinyGPT2(seed=2))]:
        model.save_tf("run", f"model-{step}")
    return Path("run")


def test_directory_prefix_or_any_file_is_a_valid_source(tf_directory, assert_same_output):
    (tf_directory / "model.ckpt.meta").write_bytes(b"a graph")
    for source in [f"{tf_directory}{os.sep}", tf_directory / "model.ckpt", *tf_directory.iterdir()]:
        assert_same_output(source)


def test_highest_step_is_selected_without_a_checkpoint_state(run_directory, assert_same_output):
    (run_directory / "checkpoint").unlink()
    assert_has_note(assert_same_output(run_directory), "latest_step_selected", "model-900", 3)
    (run_directory / "model-900.index").unlink()
    assert_error(run_cli_expecting_error("convert", run_directory), "corrupt_file", "model-900.index")


@pytest.mark.parametrize(
    "path",
    [
        "model-900",
        "../other/model-900",
        "/content/run1/model-900",
        r"C:\\Users\\me\\run\\model-900",
        r"C:\Users\new\model-900",
    ],
)
def test_checkpoint_state_selects_by_base_name(run_directory, assert_same_output, path):
    TinyGPT2(seed=3).save_tf(run_directory, "model-1000")
    TinyGPT2(seed=4).save_tf("other", "model-900")
    write_checkpoint_pointer(run_directory, path)
    assert_same_output(run_directory)


def test_checkpoint_state_with_escapes(run_directory, tiny, assert_same_output):
    tiny.save_tf(run_directory, "模型 'a'-5")
    peers.require_module("tensorflow").compat.v1.train.update_checkpoint_state(
        str(run_directory), str(run_directory.absolute() / "模型 'a'-5")
    )
    (run_directory / "model-900.index").unlink()
    assert_same_output(run_directory)
    write_checkpoint_pointer(run_directory, r"\346\250\241\345\236\213 \'a\'-5")
    assert_same_output(run_directory)


def test_stale_checkpoint_state_is_ignored_only_with_one_checkpoint(run_directory, tf_directory, assert_same_output):
    for directory in (run_directory, tf_directory):
        write_checkpoint_pointer(directory, "/Users/someone/checkpoint-00000001")
    assert_has_note(assert_same_output(tf_directory), "checkpoint_state_stale", "checkpoint-00000001")
    assert_error(run_cli_expecting_error("convert", run_directory), "corrupt_file", "model-11", "model-900", "model-95")


def test_unrelated_checkpoints_require_an_explicit_source(run_directory, tiny):
    tiny.save_tf(run_directory, "best-3")
    (run_directory / "checkpoint").unlink()
    assert_error(run_cli_expecting_error("convert", run_directory), "missing_option", "best-3", "model-900")


def test_missing_hparams_or_zero_n_vocab(tf_directory, tiny, assert_same_output):
    (tf_directory / "hparams.json").write_text(json.dumps(tiny.hparams | {"n_vocab": 0}))
    assert_same_output(tf_directory)
    (tf_directory / "hparams.json").unlink()
    assert_same_output(tf_directory, n_head=4)


@pytest.mark.parametrize("size_type", [float, str])
def test_sizes_saved_as_floats_or_strings(tf_directory, tiny, assert_same_output, size_type):
    (tf_directory / "hparams.json").write_text(json.dumps({key: size_type(size) for key, size in tiny.hparams.items()}))
    assert_same_output(tf_directory)


def test_bom_and_crlf(run_directory, tiny, assert_same_output):
    TinyGPT2(seed=3).save_tf(run_directory, "model-1000")
    texts = {"hparams.json": json.dumps(tiny.hparams, indent=2), "checkpoint": 'model_checkpoint_path: "model-900"\n'}
    for name, text in texts.items():
        (run_directory / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert_same_output(run_directory)


def test_optimizer_slots_counters_and_strings_are_skipped_and_listed(tiny, assert_same_output):
    tf = peers.require_module("tensorflow").compat.v1
    with tf.Graph().as_default(), tf.Session() as session:
        variables = [tf.Variable(array, name=name) for name, array in tiny.variables.items()]
        tf.train.AdamOptimizer().minimize(sum(map(tf.reduce_sum, variables)), tf.train.get_or_create_global_step())
        tf.Variable("a note", name="comment")
        for slot in ("Adafactor", "Adafactor_1", "adafactor_vr"):
            tf.Variable(np.ones(3, "f4"), name=f"model/wte/{slot}")
        session.run(tf.global_variables_initializer())
        tf.train.Saver().save(session, "trained/model", global_step=7)
    assert_has_note(assert_same_output("trained", n_head=4), "tensors_skipped", 2 * len(variables) + 7)
    assert {"comment", "global_step", "beta1_power", "model/wpe/Adam_1"} < set(gpt2port.inspect("trained").skipped)


def test_several_shards(tiny, assert_same_output):
    items = list(tiny.variables.items())
    for part in range(3):
        tiny.save_tf("sharded", f"part{part}", dict(items[part::3]))
    prefixes = [f"sharded/part{part}" for part in range(3)]
    peers.require_module("tensorflow").raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=prefixes, destination_prefix="sharded/model"
    )
    assert_same_output("sharded/model.data-00001-of-00003")
    Path("sharded/model.data-00002-of-00003").unlink()
    assert_error(run_cli_expecting_error("convert", "sharded"), "corrupt_file", "model.data-00002-of-00003")


def test_index_with_several_blocks(tiny, assert_same_output):
    counters = {f"counter/{number * 2654435761:x}/of_some_length": np.int64(number) for number in range(8000)}
    directory = tiny.save_tf("long", variables=tiny.variables | counters)
    assert (directory / "model.ckpt.index").stat().st_size > 256 << 10
    assert_same_output(directory)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("reader", ["native", "tensorflow"])
def test_half_precision_is_preserved(tiny, tf_directory, dtype, reader):
    tf = peers.require_module("tensorflow")
    directory = tiny.save_tf("half", variables={name: tf.cast(array, dtype) for name, array in tiny.variables.items()})
    actual, expected = torch.load(gpt2port.convert(directory, reader=reader).path), gpt2port.state_dict(tf_directory)
    assert all(
        t.dtype == getattr(torch, dtype) and torch.equal(t, expected[name].to(t.dtype)) for name, t in actual.items()
    )


@pytest.mark.parametrize("name", ["my run (2)", "模型 检查点", "run[1]", "~run", "-run", "100%"])
def test_paths_with_special_characters(tf_directory, assert_same_output, name):
    tf_directory.rename(name)
    run_cli("convert", f".{os.sep}{name}", "-o", "cli.safetensors", "--no-verify")
    assert Path("cli.safetensors").read_bytes() == Path("expected.safetensors").read_bytes()
    assert_same_output(name)
    for layout in ("hf", "openai", "llmc"):
        output = gpt2port.convert(name, f"{name} {layout}/", to=layout).path
        assert gpt2port.diff("expected.safetensors", output.absolute()).identical


def test_symlinks(tf_directory, assert_same_output):
    Path("links").mkdir()
    for number, path in enumerate(list(tf_directory.iterdir())):
        Path("links", path.name).symlink_to(path.rename(f"blob{number}").absolute())
    Path("link").symlink_to("links")
    assert_same_output("link")
    assert_same_output("link/model.ckpt.index")


def test_source_is_unmodified_and_needs_no_network(tf_directory, assert_same_output, server):
    for path in [*tf_directory.iterdir(), tf_directory]:
        path.chmod(0o555)
    before = [path.stat().st_mtime_ns for path in [tf_directory, *tf_directory.iterdir()]]
    assert_same_output(tf_directory)
    assert [path.stat().st_mtime_ns for path in [tf_directory, *tf_directory.iterdir()]] == before
    assert not server.log
    tf_directory.chmod(0o755)
