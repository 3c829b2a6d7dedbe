"""What differs on Windows and macOS: code pages, shells, process trees and drive caches."""

import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from commands import run_cli_expecting_error
from gpt2port.utils import files
from gpt2port.utils.display import format_command
from gpt2port.verification.runtimes.local_server import stop_on_exit

pytestmark = pytest.mark.quick


def test_redirected_output_is_utf8_under_a_legacy_code_page(tiny):
    tiny.save_hf("model")
    Path("model/characters.json").write_text(json.dumps(["你", "é"]))
    Path("prompt.txt").write_text("你é", encoding="utf-8")
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONIOENCODING"}
    environment |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}  # Windows uses its ANSI code page
    command = [sys.executable, "-m", "gpt2port", "generate", "model", "--file", "prompt.txt", "--max-new-tokens", "1"]
    result = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    assert result.stdout.startswith("你é".encode()), result.stderr


def test_printed_command_keeps_its_arguments_in_the_system_shell():
    arguments = [r"m\Modelfile", "my model\\", "it's", "a&b", "probe.*", ""]
    Path("echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    command = format_command([sys.executable, "echo.py", *arguments])
    result = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
    assert json.loads(result.stdout) == arguments


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere, Ollama's SIGTERM handler stops its child")
def test_stopping_a_server_stops_its_child():
    psutil = pytest.importorskip("psutil")
    child_command = [sys.executable, "-c", "import time; time.sleep(60)"]
    code = f"import subprocess; input(); print(subprocess.Popen({child_command}).pid, flush=True); input()"
    server = subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    with stop_on_exit(server):
        server.stdin.write(b"start\n")
        child = psutil.Process(int(server.stdout.readline()))
    _, running_processes = psutil.wait_procs([child], timeout=10)
    for process in running_processes:
        process.kill()
    assert not running_processes


@pytest.mark.parametrize("error_code", [None, errno.ENOTSUP, errno.EIO])
def test_macos_flushes_the_drives_cache_before_the_rename(monkeypatch, error_code):
    requests = []

    def record_request(descriptor, request):
        requests.append((request, Path("final").exists()))
        if error_code:
            raise OSError(error_code, os.strerror(error_code))

    monkeypatch.setattr(files, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", SimpleNamespace(fcntl=record_request, F_FULLFSYNC=51))
    Path("partial").write_bytes(b"weights")
    if error_code == errno.EIO:
        with pytest.raises(OSError, match=os.strerror(errno.EIO)):
            files.sync_and_rename(Path("partial"), Path("final"))
    else:
        files.sync_and_rename(Path("partial"), Path("final"))
    assert requests == [(51, False)] and Path("final").exists() == (error_code != errno.EIO)


def test_overlong_path_is_not_reported_as_a_full_disk(tiny):
    error = run_cli_expecting_error("convert", tiny.save_hf("model"), "x" * 300 + ".pth", "--no-verify")
    assert error.code == "resource_error" and "space" not in str(error)
