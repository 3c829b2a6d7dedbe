"""A type checker finds a misspelt name or keyword in a program that uses the library."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import gpt2port
import peers

FUNCTIONS = [name for name in gpt2port.__all__ if name.islower()]


def format_call(name, *keywords):
    """Return source code that calls `name` with an untyped value for `keywords` and each required parameter."""
    parameters = inspect.signature(getattr(gpt2port, name)).parameters.values()
    required = [parameter.name for parameter in parameters if parameter.default is parameter.empty]
    arguments = ", ".join(f"{keyword}=value" for keyword in dict.fromkeys([*required, *keywords]))
    return f"gpt2port.{name}({arguments})"


def collect_mypy_errors(lines):
    """Map each rejected line to mypy's error code. Other packages are skipped, since torch alone takes a minute."""
    peers.require_module("mypy")
    program = ["from typing import Any", "import gpt2port", "value: Any", *lines]
    Path("program.py").write_text("\n".join(program))
    flags = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--config-file="]
    env = os.environ | {"MYPYPATH": str(Path(gpt2port.__file__).parents[1])}
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *flags, "program.py"], env=env, capture_output=True, text=True
    )
    errors = re.findall(r"^program\.py:(\d+): error: .*\[([\w-]+)\]$", process.stdout, re.MULTILINE)
    assert errors, process.stdout + process.stderr
    return {program[int(line_number) - 1]: code for line_number, code in errors}


def test_mypy_accepts_every_keyword_and_rejects_typos():
    valid_lines = [format_call(name, *inspect.signature(getattr(gpt2port, name)).parameters) for name in FUNCTIONS]
    valid_lines += ["gpt2port.__version__.split()", "gpt2port.GPTModel", "gpt2port.Gpt2PortError"]
    expected_errors = {format_call(name, "topp"): "call-arg" for name in FUNCTIONS}
    expected_errors |= {
        "gpt2port.lod": "attr-defined",
        "from gpt2port import lod": "attr-defined",
        "gpt2port.generate(value, value, 5, top_p='high')": "arg-type",
        "gpt2port.convert().verifed": "attr-defined",
        "gpt2port.load_tokenizer().encod": "union-attr",
    }
    assert collect_mypy_errors([*valid_lines, *expected_errors]) == expected_errors
