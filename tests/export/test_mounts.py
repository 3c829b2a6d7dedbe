"""Network and FUSE mounts lack some system calls, and make others slow."""

import errno
import os
import sys
from pathlib import Path

import pytest

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli_expecting_error, snapshot_directory
from gpt2port.utils.staging import stage_output
from models import TinyGPT2

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's calls")

UNSUPPORTED_CALLS = {
    "fcntl.flock": errno.ENOLCK,
    "os.fsync": errno.EINVAL,
    "os.chmod": errno.EPERM,
    "os.fchmod": errno.EPERM,
    "os.link": errno.EPERM,
    "os.posix_fallocate": errno.EOPNOTSUPP,
    "mmap.mmap": errno.ENODEV,
}


def inject_os_error(monkeypatch, call, code):
    def raise_error(*arguments, **options):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(call, raise_error)


@pytest.mark.parametrize("layout", ["gptmodel", "hf", "openai", "llmc"])
def test_convert_and_load_work_without_optional_system_calls(tf_directory, tiny, monkeypatch, layout):
    old = TinyGPT2(seed=1, n_head=2).save_tf("old")
    for call, code in UNSUPPORTED_CALLS.items():
        inject_os_error(monkeypatch, call, code)
    output = gpt2port.convert(old, "out/", to=layout).path
    gpt2port.convert(tf_directory, output, to=layout, force=True)
    tiny.assert_same_logits(gpt2port.load(output))
    assert not [name for name in snapshot_directory() if ".gpt2port" in name]


def test_concurrent_runs_without_locks_use_separate_directories(monkeypatch):
    inject_os_error(monkeypatch, "fcntl.flock", errno.ENOLCK)
    with stage_output(Path("out.pth")) as first, stage_output(Path("out.pth")) as second:
        assert first.directory != second.directory


def test_fsync_error_aborts_conversion(tf_directory, monkeypatch):
    inject_os_error(monkeypatch, "os.fsync", errno.EIO)
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "--no-verify"), "resource_error", os.strerror(errno.EIO)
    )


def test_converting_124m_calls_fsync_five_times(real_124m, monkeypatch):
    synced_paths = []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: synced_paths.append(Path(f"/proc/self/fd/{descriptor}").resolve())
    )
    gpt2port.convert(real_124m, "out.safetensors", verify=False)
    assert [path.name for path in synced_paths] == [*["out.safetensors"] * 4, Path.cwd().name]
    assert peers.require_module("safetensors").safe_open("out.safetensors", "numpy").keys()
