"""The CLI tolerates closed or full standard streams, and escapes terminal control sequences."""

import subprocess
import sys
from pathlib import Path

import pytest

import gpt2port
from commands import run_cli

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="/dev/full")
CONTROL_SEQUENCE = "\x1b]0;title\x07\nforged"


def run_cli_in_shell(line):
    return subprocess.run(["sh", "-c", f'exec "$0" -m gpt2port {line}', sys.executable], capture_output=True, text=True)


@linux_only
@pytest.mark.parametrize("redirection", ["2>&-", ">&-", "<&- >&- 2>&-", "2>/dev/full"])
def test_a_conversion_needs_no_streams(tf_directory, tiny, redirection):
    assert run_cli_in_shell(f"convert source -o out.pth --no-verify {redirection}").returncode == 0
    tiny.assert_same_logits(gpt2port.load("out.pth"))


@linux_only
@pytest.mark.parametrize("command", ["inspect source", "inspect source --json", "mappings list", "--help"])
def test_a_result_that_cannot_be_printed_is_an_error(tf_directory, command):
    result = run_cli_in_shell(f"{command} >/dev/full")
    assert result.returncode == 1 and "No space left" in result.stderr
    assert "Traceback" not in result.stderr and "Exception" not in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "source", "--file", CONTROL_SEQUENCE],
        ["generate", "source", f"--file={CONTROL_SEQUENCE}"],
        ["inspect", "source", CONTROL_SEQUENCE],
        ["inspect", f"--{CONTROL_SEQUENCE}=1"],
        ["convert", "--dtype", CONTROL_SEQUENCE],
        [f"--{CONTROL_SEQUENCE}"],
        [CONTROL_SEQUENCE],
    ],
)
def test_a_usage_error_escapes_control_characters(arguments):
    message = run_cli(*arguments, status=2, color=True).stderr
    assert "\\nforged" in message and "\nforged" not in message and "\x1b" not in message


@pytest.mark.skipif(sys.platform == "win32", reason="no such names")
def test_progress_escapes_control_characters(tf_directory):
    source = tf_directory.rename(Path(f"in{CONTROL_SEQUENCE}"))
    log = run_cli("convert", source, "-o", f"out{CONTROL_SEQUENCE}.pth", "--no-verify", color=True).stderr
    assert log.count("\\x1b]0;title\\x07\\nforged") == 2 and len(log.splitlines()) == 2
