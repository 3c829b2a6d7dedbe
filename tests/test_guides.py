"""The guides' code runs unmodified, and prints the documented output.

`python` and `console` blocks are run. An `sh` block needs the reader's own account or server, and `js` needs Node.
"""

import doctest
import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

import peers
from gpt2port.cli import cli
from models import TinyGPT2, save_bundle, train_tokenizer, write_checkpoint_pointer

DOCS = Path(__file__).resolve().parents[1] / "docs"


def run_command(line):
    """Return the exit status, stdout and stderr of a command line. gpt2port runs in this process."""
    command, _, redirect_path = line.partition(" > ")
    program, *arguments = shlex.split(command)
    if program == "gpt2port":
        result = CliRunner().invoke(cli, arguments, prog_name=program, catch_exceptions=False)
        status = result.exit_code
    else:
        command = [peers.require_program(program), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        status = result.returncode
    if redirect_path:
        Path(redirect_path).write_text(result.stdout, "utf-8")
    return status, result.stdout, result.stderr


def check_transcript(transcript):
    """Run each command in `transcript`, and compare its stdout, or its exit status if no output is documented."""
    for line, expected in re.findall(r"^\$ (.+)\n((?:[^$].*\n)*)", transcript, re.MULTILINE):
        status, stdout, stderr = run_command(line)
        if expected:
            actual = stdout.strip() + "\n"
            assert doctest.OutputChecker().check_output(expected, actual, doctest.ELLIPSIS), actual + stderr
        else:
            assert status == 0, stderr


@pytest.fixture
def run_guide(tmp_path, monkeypatch):
    """Return a function that runs a guide's code blocks in order, in the working directory."""
    peers.require_module("transformers")
    monkeypatch.syspath_prepend(tmp_path)

    def run_guide(page):
        blocks = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text("utf-8"), re.MULTILINE | re.DOTALL)
        assert {"console"} <= {language for language, _ in blocks} <= {"python", "console", "sh", "js"}
        namespace = {}
        for language, text in blocks:
            if file := re.match(r"# (\w+\.py)\n", text):
                Path(file[1]).write_text(text)
            elif language == "python":
                exec(compile(text, page, "exec"), namespace)
            elif language == "console":
                check_transcript(text)

    return run_guide


def test_own_class_guide(real_124m, run_guide):
    run_guide("own-class.md")


def test_publishing_guide(real_124m, server, run_guide, monkeypatch):
    monkeypatch.setenv("GPT2PORT_HOME", str(real_124m.parent))  # `server` came with an empty cache
    run_guide("publishing.md")

    repository = server.repos["my-name/my-model"]
    assert repository["private"]
    assert json.loads(repository["files"]["config.json"])["n_positions"] == 256


def test_old_checkpoints_guide(real_124m, run_guide):
    """The checkpoint is 124M with a changed last layer, as TensorFlow saves it on another computer."""
    reader = peers.require_module("tensorflow").train.load_checkpoint(str(real_124m / "model.ckpt"))
    variables = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    variables |= {name: value * 1.01 for name, value in variables.items() if name.startswith("model/h11/")}
    save_bundle("checkpoint/run1/model-1000", variables)
    write_checkpoint_pointer("checkpoint/run1", "/content/checkpoint/run1/model-1000")
    run_guide("old-checkpoints.md")


def test_moving_a_run_guide(run_guide):
    run_guide("moving-a-run.md")


def test_shipping_guide(run_guide):
    """The reader's model is a tiny one here, since calibrating 124M takes minutes."""
    peers.require_program("ollama")
    peers.require_module("onnxruntime")
    train_tokenizer(TinyGPT2(n_vocab=300, n_ctx=64, n_embd=64).save_hf("my-model"))
    Path("held-out.txt").write_text("the quick brown fox jumps over the lazy dog")
    run_guide("shipping.md")
