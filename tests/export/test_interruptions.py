"""A run that is killed, interrupted or out of space loses nothing, and the next run cleans up after it."""

import contextlib
import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

import gpt2port
import peers
from assertions import assert_contains_values, assert_error, assert_has_note, expect_error
from commands import build_file_size_limit, build_signal_hook, run_cli, run_cli_expecting_error, snapshot_directory
from gpt2port.utils.staging import stage_output
from models import TinyGPT2, train_tokenizer

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="signals and resource limits")

SMALL = {"n_vocab": 300, "n_embd": 8, "n_layer": 1}  # 14 KB, in two shards
REPLACE_OUT = ["--to", "hf", "-o", "out", "--force", "--no-verify"]


@pytest.fixture(scope="module")
def run_forked(tmp_path_factory):
    """A function that runs a command in its own process after `setup_code`, and returns its exit code and output."""
    command = [
        sys.executable,
        Path(__file__).with_name("fork_server.py"),
        TinyGPT2().save_tf(tmp_path_factory.mktemp("tf")),
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, encoding="utf-8", **pipes) as server:

        def run_command(*arguments, setup_code=""):
            print(json.dumps([str(Path.cwd()), setup_code, list(map(str, arguments))]), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield run_command


def read_visible_files(directory):
    return {name: data for name, data in snapshot_directory(directory).items() if ".gpt2port" not in name}


def build_kill_code(rename_count, signal_number=9):
    """Return code that kills its own process after `rename_count` renames."""
    return f"""
import itertools, os, sys
count = itertools.count()
sys.dont_write_bytecode = True
def kill_at_rename(event, arguments):
    if event == "os.rename" and next(count) == {rename_count}:
        os.kill(os.getpid(), {signal_number:d})
sys.addaudithook(kill_at_rename)
"""


@pytest.mark.parametrize("signal_number", [9, 2], ids=["kill", "Ctrl-C"])
@pytest.mark.parametrize("output", ["out/model.bin", "out/hf", "out/tf", "out/new"])
def test_interruption_at_any_step_leaves_one_complete_model(run_forked, output, signal_number):
    old, new = TinyGPT2(seed=1, n_head=2, **SMALL).save_tf("old"), TinyGPT2(**SMALL).save_tf("new")
    train_tokenizer(old)
    train_tokenizer(new, special_tokens=["<s>", "<|endoftext|>"])
    to = {"out/model.bin": "llmc", "out/tf": "openai"}.get(output, "hf")  # llm.c's tokenizer is a sidecar file
    Path("out").mkdir()
    if output != "out/new":
        gpt2port.convert(old, output, to=to, verify=False)
    shutil.copytree("out", "before")
    command = ["convert", new, "-o", output, "--to", to, "--force", "--no-verify"]
    if to == "hf":
        command += ["--max-shard-size", "12KB"]
    run_cli(*command)
    before, after = snapshot_directory("before"), snapshot_directory("out")

    partial_commit_count, previous_state = 0, None
    for step in itertools.count(step=1 if signal_number == 9 else 2):
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        exit_code, errors = run_forked(*command, setup_code=build_signal_hook(step, signal_number))
        if exit_code == 0:
            break
        assert "Traceback" not in errors
        if (state := snapshot_directory("out")) in (before, after, previous_state):  # nothing new to recover from
            continue
        previous_state = state
        if read_visible_files("out") not in (before, after):
            partial_commit_count += 1
            assert gpt2port.verify(output, against=new).ok
            assert_has_note(gpt2port.inspect(output).notes, "interrupted_replacement")
            assert_no_other_program_loads(output, to)
        run_cli(*command)
        assert snapshot_directory("out") == after
    assert step > 5
    assert bool(partial_commit_count) == (signal_number == 9 and output != "out/new")


def assert_no_other_program_loads(output, layout):
    if layout == "hf":
        with pytest.raises(OSError, match="no file named"):
            peers.require_module("transformers").GPT2LMHeadModel.from_pretrained(output, local_files_only=True)
    elif layout == "openai":
        tensorflow = peers.require_module("tensorflow")
        with pytest.raises((ValueError, tensorflow.errors.OpError)):
            tensorflow.train.load_checkpoint(f"{output}/model.ckpt")
    else:
        assert not Path(output).exists()


def test_replacing_only_weights_is_atomic(run_forked, tf_directory, tiny):
    gpt2port.convert(TinyGPT2(seed=1).save_tf("old"), "out", to="hf", verify=False)
    exit_code, _ = run_forked("convert", tf_directory, *REPLACE_OUT, setup_code=build_kill_code(1))
    assert exit_code == 0  # there is no second rename
    tiny.assert_same_logits(peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out"))


@pytest.fixture
def partial_commit(run_forked, tf_directory):
    """The directory `out`, after its old weights were removed and before the new ones were moved in."""
    TinyGPT2(seed=1, n_head=2).save_hf("out")
    run_forked("convert", tf_directory, *REPLACE_OUT, setup_code=build_kill_code(1))
    assert not Path("out/model.safetensors").exists()


@pytest.mark.parametrize("source", ["moved", "moved/model.safetensors", "moved/config.json"])
def test_partially_replaced_directory_opens_by_any_path(partial_commit, tiny, source):
    Path("out").rename("moved")
    tiny.assert_same_logits(gpt2port.load(source))


def test_refused_run_completes_interrupted_commit(partial_commit, tiny):
    assert (
        "--force" in run_cli("convert", TinyGPT2(seed=2).save_tf("third"), "--to", "hf", "-o", "out", status=1).stderr
    )
    assert read_visible_files("out") == snapshot_directory("out")
    tiny.assert_same_logits(peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out"))


def test_interrupted_commit_never_replaces_later_model(partial_commit, tf_directory):
    later = TinyGPT2(seed=2)
    later.save_hf("out")
    later.assert_same_logits(gpt2port.load("out"))
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "--to", "hf", "-o", "out"), "destination_conflict", "--force"
    )


@pytest.mark.parametrize("failing_index", range(4))
def test_failed_rename_restores_old_files(tf_directory, monkeypatch, failing_index):
    TinyGPT2(seed=1, n_head=2).save_hf("out")
    count, replace = itertools.count(), Path.replace

    def replace_or_fail(source, target):
        if next(count) == failing_index:
            raise PermissionError(errno.EACCES, "in use")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    assert_error(run_cli_expecting_error("convert", tf_directory, *REPLACE_OUT), "resource_error", "in use")


def test_sigterm_is_deferred_until_commit_ends(run_forked, tf_directory, tiny):
    TinyGPT2(seed=1, n_head=2).save_hf("out")
    exit_code, _ = run_forked("convert", tf_directory, *REPLACE_OUT, setup_code=build_kill_code(1, signal.SIGTERM))
    assert exit_code == -signal.SIGTERM
    tiny.assert_same_logits(peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out"))


@pytest.mark.parametrize("limit", [10, 5000, 100_000])
@pytest.mark.parametrize("layout", ["gptmodel", "hf", "openai", "gguf", "llmc"])
@pytest.mark.usefixtures("with_tokenizer")
def test_full_disk_preserves_old_output(run_forked, tf_directory, tiny, layout, limit):
    output = gpt2port.convert(
        tiny.save_character_tokenizer(TinyGPT2(seed=1).save_tf("old")), "out/", to=layout, verify=False
    ).path
    before = snapshot_directory()
    command = ["convert", tf_directory, "-o", output, "--to", layout, "--force"]
    exit_code, errors = run_forked(*command, setup_code=build_file_size_limit(limit))
    assert exit_code == 1 and "Traceback" not in errors
    assert_contains_values(errors, output, os.strerror(errno.EFBIG))
    assert snapshot_directory() == before


@pytest.mark.usefixtures("with_tokenizer")
def test_force_replaces_layout_files_and_keeps_others(tf_directory, tiny):
    directory = TinyGPT2(seed=1).save_hf("out")
    stale = [
        "pytorch_model.bin",
        "model-00007-of-00009.safetensors",
        "merges.txt",
        "vocab.json",
        "added_tokens.json",
    ]
    others = ["README.md", "training_args.bin", "encoder.json", "runs/model.safetensors"]
    Path("out/runs").mkdir()
    for name in [*stale, *others, "optimizer.pt"]:
        (directory / name).write_text(name)
    run_cli("convert", tf_directory, "--to", "hf", "-o", directory, "--force", "--max-shard-size", "60KB")
    assert not any((directory / name).exists() for name in [*stale, "model.safetensors"])
    assert all((directory / name).read_text() == name for name in others)
    assert (directory / "optimizer.pt.old").read_text() == "optimizer.pt"  # it belongs to the replaced weights
    assert not (directory / "optimizer.pt").exists()
    tiny.assert_same_logits(peers.require_module("transformers").AutoModelForCausalLM.from_pretrained(directory))


def test_concurrent_run_on_same_output_is_refused(run_forked, tf_directory):
    with stage_output(Path("out.pth")):
        exit_code, errors = run_forked("convert", tf_directory, "-o", "out.pth")
    assert exit_code == 1
    assert_contains_values(errors, "process", "out.pth")
    assert os.listdir() == ["source"]  # noqa: PTH208


def test_lock_is_exclusive_if_acquired_during_release(monkeypatch):
    output, release = Path("out.pth"), filelock.FileLock.release
    with contextlib.ExitStack() as second:

        def release_and_reacquire(lock, *arguments, **options):
            release(lock, *arguments, **options)
            monkeypatch.setattr(filelock.FileLock, "release", release)
            second.enter_context(stage_output(output))

        with stage_output(output):
            monkeypatch.setattr(filelock.FileLock, "release", release_and_reacquire)
        with expect_error("destination_conflict", "out.pth"), stage_output(output):
            pass


def test_lock_on_unlinked_file_is_not_accepted(monkeypatch):
    fcntl, output = pytest.importorskip("fcntl"), Path("out.pth")
    flock = fcntl.flock
    with contextlib.ExitStack() as first, contextlib.ExitStack() as third:
        first.enter_context(stage_output(output))

        def flock_after_third_run(*arguments):  # between the second run's opening the file and locking it
            monkeypatch.setattr(fcntl, "flock", flock)
            first.close()
            third.enter_context(stage_output(output))
            flock(*arguments)

        monkeypatch.setattr(fcntl, "flock", flock_after_third_run)
        with expect_error("destination_conflict", "out.pth"), stage_output(output):
            pass


def test_replaced_file_keeps_its_mode(tf_directory):
    Path("out.pth").touch(0o600)
    assert gpt2port.convert(tf_directory, "out.pth", force=True).path.stat().st_mode & 0o777 == 0o600
