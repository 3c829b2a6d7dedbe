"""Helpers that run the CLI, inject faults and corrupt files."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

from click import ClickException
from click.testing import CliRunner

from gpt2port import Gpt2PortError
from gpt2port.cli import cli


def run_cli(*arguments, status=0, **options):
    """Run the CLI in this process, and assert its exit `status`. An uncaught exception fails the test."""
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result


def spawn_cli(*arguments, setup_code="", env=None):
    """Start the CLI in a subprocess, which first runs the given setup code."""
    command = [sys.executable, "-c", f"{setup_code}\nfrom gpt2port.cli import main; main()", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=os.environ | (env or {}), encoding="utf-8", **pipes)


def build_signal_hook(step, signal):
    """Return setup code that sends `signal` to its process before file system operation number `step`."""
    return f"""
import os, signal, sys, itertools, gpt2port.api.convert, filelock
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
count = itertools.count()
def send_signal(event, arguments):
    is_write = event == "open" and isinstance(arguments[2], int) and arguments[2] & os.O_CREAT
    if (is_write or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link")) and next(count) == {step}:
        os.kill(os.getpid(), {signal})
sys.dont_write_bytecode = True
sys.addaudithook(send_signal)
"""


def build_file_size_limit(size):
    """Return setup code that limits every file to `size` bytes."""
    limit = f"resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    return f"import resource, sys; sys.dont_write_bytecode = True; {limit}"


def snapshot_directory(directory="."):
    """Map each relative path under `directory`, hidden ones too, to its bytes, or to None for a subdirectory."""
    paths = sorted(Path(directory).rglob("*"), key=lambda path: path.parts)  # case-sensitive on Windows too
    return {path.relative_to(directory).as_posix(): path.read_bytes() if path.is_file() else None for path in paths}


def run_cli_expecting_error(*arguments, **options):
    """Return the Gpt2PortError that the command printed. The working directory must be unchanged."""
    files_before = snapshot_directory()
    with mock.patch.object(ClickException, "show", autospec=True, side_effect=ClickException.show) as show:
        result = run_cli(*arguments, status=1, **options)
    assert snapshot_directory() == files_before
    assert show.call_count == 1, result.output
    error = show.call_args.args[0].__cause__
    assert isinstance(error, Gpt2PortError), result.output
    assert str(error) in result.stderr
    return error


def flip_bit(path, offset, bit=0):
    with Path(path).open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))


def flip_bit_in_tensor(path, values):
    """Flip the lowest bit of the first occurrence of the array `values` in the file at `path`."""
    flip_bit(path, Path(path).read_bytes().index(values.tobytes()))


def launch_torchrun(script, process_count, *arguments, cwd=None, env=None):
    """Run `script` under torchrun on loopback, with the test helpers on its PYTHONPATH."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    paths = filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    environment = {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    process = subprocess.run(
        [*command, f"--nproc-per-node={process_count}", script, *arguments],
        env=os.environ | environment | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
