"""Tab completion in a real bash."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

import peers
from commands import spawn_cli
from gpt2port.cli import cli
from gpt2port.mapping import list_builtin_layouts
from gpt2port.model.releases import RELEASES

pytestmark = pytest.mark.quick

# The shell completes with the real command. A function of the same name then records the arguments of the line.
BASHRC = """
eval "$(_GPT2PORT_COMPLETE=bash_source gpt2port)"
gpt2port() { (IFS='|'; echo "$*" >> "$HOME/lines"); }
"""
ARGUMENTS_BY_KEYSTROKES = {
    "convert 12\t": "convert|124M",
    "convert 124M --to nano\t": "convert|124M|--to|nanogpt",
    "convert 124M --to mine\t": "convert|124M|--to|mine.toml",
    "convert my\\ m\t": "convert|my model.pth",
    "convert 'my m\t": "convert|my model.pth",
    "inspect old\tck\t": "inspect|old runs/ckpt.pt",
    "convert 124M old\tnew.gguf --dtype bf\t": "convert|124M|old runs/new.gguf|--dtype|bfloat16",
    "verify 3\t_\t --against 77\t": "verify|355M_tuned.pth|--against|774M",  # a size does not hide a file
    "download 15\t --dir o\t": "download|1558M|--dir|old runs/",
}


def get_completions(line):
    words = line.split(" ")
    environment = {
        "_GPT2PORT_COMPLETE": "bash_complete",
        "COMP_WORDS": f"gpt2port {line}",
        "COMP_CWORD": str(len(words)),
    }
    without_numpy = "import sys; sys.modules['numpy'] = sys.modules['torch'] = None"
    output, errors = spawn_cli(setup_code=without_numpy, env=environment).communicate()
    assert errors == ""
    return [item.removeprefix("plain,") for item in output.splitlines() if item.startswith("plain,")]


def test_bash_completes_sizes_layouts_and_paths(tmp_path):
    pty = pytest.importorskip("pty")
    is_recent = shutil.which("bash") and subprocess.run(["bash", "-c", "((BASH_VERSINFO > 4))"]).returncode == 0
    if not is_recent:
        peers.skip_missing_dependency("bash 5")
    for name in ["my model.pth", "355M_tuned.pth", "mine.toml", "old runs/ckpt.pt", "other.txt", "bin/gpt2port"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    Path("bin/gpt2port").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m gpt2port "$@"\n')
    Path("bin/gpt2port").chmod(0o755)
    Path("bashrc").write_text(BASHRC)

    controller, terminal = pty.openpty()
    environment = {"HOME": str(tmp_path), "PATH": f"{tmp_path}/bin{os.pathsep}{os.environ['PATH']}", "TERM": "dumb"}
    os.write(controller, "".join([*(f"gpt2port {keys}\n" for keys in ARGUMENTS_BY_KEYSTROKES), "exit\n"]).encode())
    streams = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = ["bash", "--rcfile", "bashrc", "-i"]
    process = subprocess.run(command, env=os.environ | environment, start_new_session=True, timeout=120, **streams)
    os.close(controller)
    os.close(terminal)
    assert Path("lines").read_text().splitlines() == list(ARGUMENTS_BY_KEYSTROKES.values()), process.stdout


def test_all_sizes_and_layouts_are_offered_without_numpy_or_torch():
    assert get_completions("convert --format hf ") == list(RELEASES)
    assert get_completions("mappings show ") == list(list_builtin_layouts())


def test_each_parameter_that_may_be_a_path_offers_paths():
    path_metavars = {"SOURCE", "A", "B", "LAYOUT", "PATH", "[OUTPUT]", "DIR", "FILE.py:FACTORY", "FILE|none"}
    commands = [*cli.commands.values(), *cli.commands["mappings"].commands.values()]
    missing = [
        (command.name, param.name)
        for command in commands
        for param in command.params
        if {param.metavar, param.human_readable_name, param.type.name} & path_metavars
        and not any(item.type in ("file", "dir") for item in param.shell_complete(click.Context(command), ""))
    ]
    assert missing == []
