"""Runs a private server on a free loopback port, and sends it requests."""

import http.client
import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
_TIMEOUT_SECONDS = 600  # for startup and for each request


def send_json(port: int, route: str, body: dict[str, Any], **headers: str) -> Any:
    """Send a POST if there is a `body`, or else a GET, and return the JSON response."""
    # Unlike urllib and requests, http.client never goes through a proxy.
    with closing(http.client.HTTPConnection(HOST, port, timeout=_TIMEOUT_SECONDS)) as connection:
        connection.request("POST" if body else "GET", route, json.dumps(body) if body else None, headers)
        response = json.load(connection.getresponse())
    if "error" in response:
        raise RuntimeError(f"{route}: {response['error']}")
    return response


def run_command(command: list[str], environment: dict[str, str]) -> str:
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, env=environment)
    if result.returncode:
        raise _build_crash_error(command[0], result.returncode, result.stderr)
    return (result.stdout + result.stderr).decode(errors="replace")


@contextmanager
def run_server(command: list[str], environment: dict[str, str], log: Path, *, has_children: bool) -> Iterator[int]:
    """Yield the port that the server logs. Unless it `has_children` to stop, it is killed on exit."""
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment)
    with stop_on_exit(process):
        try:
            while not (match := re.search(rb"[Ll]istening on (?:http://)?127\.0\.0\.1:(\d+)\s", log.read_bytes())):
                if process.poll() is not None:
                    raise ConnectionError
                if time.monotonic() > deadline:
                    raise TimeoutError(f"{command[0]} did not start in {_TIMEOUT_SECONDS} seconds")
                time.sleep(0.02)
            yield int(match[1])
        except ConnectionError:
            raise _build_crash_error(command[0], process.wait(_TIMEOUT_SECONDS), log.read_bytes()) from None
        finally:
            if not has_children:
                process.kill()


@contextmanager
def stop_on_exit(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """On exit, stop `process` and the child processes that it starts within the block."""
    with ExitStack() as cleanup:
        cleanup.callback(process.wait)
        cleanup.callback(process.terminate)  # Ollama's SIGTERM handler stops the child that runs the model
        if sys.platform == "win32":  # there `terminate` runs no handler, so a job object holds the process tree
            import ctypes
            from ctypes.wintypes import HANDLE

            kernel32 = ctypes.WinDLL("kernel32")
            kernel32.CreateJobObjectW.restype = HANDLE
            job = HANDLE(kernel32.CreateJobObjectW(None, None))
            cleanup.callback(kernel32.CloseHandle, job)
            cleanup.callback(kernel32.TerminateJobObject, job, 1)
            kernel32.AssignProcessToJobObject(job, HANDLE(int(vars(process)["_handle"])))
        yield


def _build_crash_error(program: str, status: int, log: bytes) -> RuntimeError:
    """Build an error from the first error in `log`, since later ones follow from it."""
    text = log.decode(errors="replace")
    cause = re.search(r"(error loading model:|GGML_ASSERT|what\(\):|[Ee]rror:).*", text)
    last_line = text.strip().rpartition("\n")[2]
    return RuntimeError(f"{program} ended with status {status}: {cause[0] if cause else last_line}")
