"""Downloads from a loopback server, of a small release whose files TensorFlow and transformers wrote."""

import errno
import hashlib
import json
import os
import pickle
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import gpt2port
import servers
from assertions import assert_contains_values, assert_error
from commands import (
    build_file_size_limit,
    build_signal_hook,
    flip_bit,
    run_cli,
    run_cli_expecting_error,
    snapshot_directory,
    spawn_cli,
)
from gpt2port.model import releases
from gpt2port.model.config import ModelConfig
from gpt2port.model.releases import DATA_FILE, INDEX_FILE, Release
from gpt2port.utils.files import FileDigest
from models import TinyGPT2, save_bundle, train_tokenizer


@pytest.fixture(scope="module")
def tiny_release(tmp_path_factory):
    """The release, its files as OpenAI would serve them, and its directory on the Hub."""
    tiny, root = TinyGPT2(n_vocab=300), tmp_path_factory.mktemp("tiny_release")
    hub = tiny.save_hf(root / "hub")
    train_tokenizer(hub)
    save_bundle(root / "tf/model.ckpt", dict(sorted(tiny.variables.items())))
    files = snapshot_directory(root / "tf") | {
        "checkpoint": b'model_checkpoint_path: "model.ckpt"\nall_model_checkpoint_paths: "model.ckpt"\n',
        "hparams.json": json.dumps(tiny.hparams, indent=2).encode() + b"\n",
        "encoder.json": (hub / "vocab.json").read_bytes(),
        "vocab.bpe": (hub / "merges.txt").read_bytes(),
        "model.ckpt.meta": b"a graph",
    }
    pinned = files | {"model.safetensors": (hub / "model.safetensors").read_bytes()}
    pins = {name: FileDigest(len(data), hashlib.sha256(data).hexdigest()) for name, data in pinned.items()}
    config = ModelConfig(**tiny.hparams, n_inner=4 * tiny.n_embd, n_out=tiny.n_vocab)
    return Release("tiny", ["small"], "org/tiny", config, pins), files, hub


@pytest.fixture
def files(tiny_release, server, monkeypatch):
    release, files, hub = tiny_release
    monkeypatch.setitem(releases.RELEASES, "tiny", release)
    monkeypatch.delenv("GPT2PORT_SOURCE")
    server.files = {f"/openai/tiny/{name}": data for name, data in files.items()}
    server.host_repo("org/tiny", hub)
    return files


def read_cached_files(directory):
    return {name: data for name, data in snapshot_directory(directory).items() if name != ".lock"}


def drop_graph_file(files):
    return {name: data for name, data in files.items() if not name.endswith(".meta")}


# Runs each line of its input in a forked child and prints the exit status, so that the imports run only once.
FORK_SERVER = """
import json, os, sys
import gpt2port.api.convert, gpt2port.cli, gpt2port.hub.download_sources
for line in sys.stdin:
    if not (pid := os.fork()):
        os.dup2(2, 1)
        exec(json.loads(line))
        gpt2port.cli.main()
        sys.exit()
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


def build_release_setup(release):
    return f"import pickle, gpt2port.model.releases as r; r.RELEASES['tiny'] = pickle.loads({pickle.dumps(release)!r})"


def spawn_download(tiny_release, server, setup_code="", source=None, env=None):
    arguments = ["download", "tiny", "--source", source or f"{server.url}/openai"]
    return spawn_cli(*arguments, setup_code=f"{build_release_setup(tiny_release[0])}\n{setup_code}", env=env)


def test_openai_is_tried_first_and_a_second_call_makes_no_request(files, server):
    result = run_cli("download", "SMALL")
    assert result.stdout.strip() == str(server.home / "tiny") and f"tiny/{DATA_FILE}" in result.stderr
    assert read_cached_files(server.home / "tiny") == files
    assert all(path.startswith("/openai/") and "Authorization" not in headers for _, path, headers in server.log)
    server.log.clear()
    gpt2port.download("tiny")
    assert not server.log


def test_release_is_rebuilt_from_the_hub_without_a_second_copy(files, server, monkeypatch):
    monkeypatch.setenv("GPT2PORT_SEND_TOKEN", "1")
    server.files.clear()
    assert read_cached_files(gpt2port.download("tiny")) == drop_graph_file(files)
    assert not server.hub_cache.exists()
    assert not any("Authorization" in headers for *_, headers in server.log)


def test_hub_cache_is_reused_offline_and_not_modified(files, server):
    gpt2port.state_dict("hf://org/tiny")
    files_before = snapshot_directory(server.hub_cache)
    server.log.clear()
    assert read_cached_files(gpt2port.download("tiny")) == drop_graph_file(files)
    assert not server.log and snapshot_directory(server.hub_cache) == files_before


def test_download_source_is_selectable(files, server, monkeypatch):
    monkeypatch.setenv("GPT2PORT_SOURCE", "hub")
    gpt2port.download("tiny", "a")
    assert not any(path.startswith("/openai") for _, path, _ in server.log)
    server.files = {f"/mirror/tiny/{name}": data for name, data in drop_graph_file(files).items()}
    server.repos.clear()
    assert read_cached_files(gpt2port.download("tiny", "b", source=f"{server.url}/mirror/")) == drop_graph_file(files)
    assert_error(run_cli_expecting_error("download", "tiny", "--source", "ftp"), "invalid_option", "ftp")


@pytest.mark.parametrize(
    "faults",
    [["truncate"] * 8, ["stall"], ["truncate", "ignore range"], [503, 429, 500], ["corrupt"], ["truncate", "corrupt"]],
    ids=str,
)
def test_transient_server_faults_are_retried(files, server, monkeypatch, faults):
    monkeypatch.setattr("gpt2port.hub.client.TIMEOUT", 0.5)
    server.faults[DATA_FILE] = list(faults)
    assert read_cached_files(gpt2port.download("tiny", source="openai")) == files
    assert not server.faults[DATA_FILE]


@pytest.mark.parametrize("fault", [503, 429, 403, "corrupt", "html"])
def test_failure_lists_the_cause_for_each_source_and_keeps_no_corrupt_file(files, server, fault):
    server.faults = {DATA_FILE: [fault] * 20, "model.safetensors": [fault] * 20}
    error = run_cli_expecting_error("download", "tiny")
    assert_error(error, "network_error", "  OpenAI: ", "  the Hub: ", server.home / "tiny", f"/openai/tiny/{DATA_FILE}")
    cause = {"corrupt": "digest", "html": "Content-Length"}.get(fault, f"HTTP {fault}")
    assert str(error).count(cause) == 2
    assert all(
        data == files[Path(name).name]
        for name, data in read_cached_files(server.home / "tiny").items()
        if data is not None
    )


@pytest.mark.parametrize("redirect", ["absolute", "relative", "to another host"])
def test_truncated_transfer_resumes_through_redirects(files, server, redirect):
    with servers.Server() as storage:
        server.redirect = storage if redirect == "to another host" else redirect
        file_server = storage if redirect == "to another host" else server
        file_server.faults["model.safetensors"] = ["truncate"] * 4
        assert read_cached_files(gpt2port.download("tiny", source="hub")) == drop_graph_file(files)
        assert "Range" in file_server.list_get_requests("model.safetensors")[-1]


def test_rate_limit_is_honored_and_reported(files, server):
    server.faults[DATA_FILE] = ["rate limit"] * 2
    assert_contains_values(run_cli("download", "tiny", "--source", "openai").stderr, 43)
    assert server.waits == [43, 43] and read_cached_files(server.home / "tiny") == files


def test_source_with_an_excessive_retry_after_is_skipped(files, server):
    server.faults[DATA_FILE] = ["long retry-after"]
    assert read_cached_files(gpt2port.download("tiny")) == drop_graph_file(files)
    assert not server.waits


def test_private_certificate_authority_requires_ssl_cert_file(files, tiny_release, server, https_server):
    https_server.files = server.files
    mirror = f"{https_server.url}/openai"
    assert_error(run_cli_expecting_error("download", "tiny", "--source", mirror), "network_error", "SSL_CERT_FILE")
    process = spawn_download(tiny_release, server, source=mirror, env={"SSL_CERT_FILE": https_server.certificate})
    process.communicate()
    assert read_cached_files(server.home / "tiny") == files


def test_hf_hub_offline_disables_only_the_hub(files, server, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_error(run_cli_expecting_error("download", "tiny", "--source", "hub"), "network_error", "HF_HUB_OFFLINE")
    assert not server.log
    assert read_cached_files(gpt2port.download("tiny", source=f"{server.url}/openai")) == files


def test_a_mirrors_password_is_sent_and_never_shown(files, server):
    mirror = server.url.replace("//", "//me:sesame@")
    assert "sesame" not in run_cli("download", "tiny", "--source", f"{mirror}/nothing", status=1).output
    assert server.log[0][2]["Authorization"] == "Basic bWU6c2VzYW1l"


def test_download_works_on_a_mount_without_locks(files, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", raise_no_locks)
    assert read_cached_files(gpt2port.download("tiny")) == files


def test_a_read_only_cache_supplies_a_release(files, tiny_release, server):
    (gpt2port.download("tiny") / ".partial").mkdir()
    process = spawn_download(tiny_release, server, servers.build_read_only_setup(server.home))
    assert process.communicate()[0].strip() == str(server.home / "tiny")


def test_a_data_file_with_no_known_digest_is_checked_by_the_index(files, tiny_release, server, monkeypatch):
    monkeypatch.setitem(tiny_release[0].pins, DATA_FILE, FileDigest(len(files[DATA_FILE])))
    server.faults[DATA_FILE] = ["corrupt"]
    assert read_cached_files(gpt2port.download("tiny")) == files
    assert server.list_get_requests("model.safetensors")


def test_a_killed_download_resumes(files, tiny_release, server):
    server.faults[DATA_FILE] = ["stall"]
    process = spawn_download(tiny_release, server)
    partial = server.home / "tiny/.partial" / f"{DATA_FILE}.partial"
    assert server.stalled.wait(30)
    for _ in range(300):
        if partial.stat().st_size > len(files[DATA_FILE]) // 3:
            break
        time.sleep(0.02)
    process.kill()
    process.communicate()
    partial_size = partial.stat().st_size
    assert not (server.home / "tiny" / DATA_FILE).exists()
    assert read_cached_files(gpt2port.download("tiny")) == files
    assert (
        server.list_get_requests(DATA_FILE)[-1]["Range"] == f"bytes={partial_size}-"
        and len(server.list_get_requests("encoder.json")) == 1
    )


@pytest.mark.skipif(sys.platform == "win32", reason="signals and resource limits")
@pytest.mark.parametrize("interruption", ["kill", "Ctrl-C", "full disk"])
def test_interrupted_download_leaves_only_valid_files_and_resumes(files, tiny_release, server, interruption):
    directory = server.home / "tiny"
    command = [sys.executable, "-c", FORK_SERVER, "download", "tiny", "--source", "hub"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    environment = os.environ | {"no_proxy": "*"}  # macOS's proxy lookup is not safe after a fork
    with subprocess.Popen(command, env=environment, encoding="utf-8", **pipes) as process:
        for step in range(0, 200, 1 if interruption == "kill" else 3):
            shutil.rmtree(server.home, ignore_errors=True)
            fault_code = (
                build_file_size_limit(100 + 20_000 * step)
                if interruption == "full disk"
                else build_signal_hook(step, 9 if interruption == "kill" else 2)
            )
            print(json.dumps(f"{build_release_setup(tiny_release[0])}\n{fault_code}"), file=process.stdin, flush=True)
            exit_status = int(process.stdout.readline())
            assert all(
                data == files[name] for name, data in snapshot_directory(directory).items() if not name.startswith(".")
            )
            assert read_cached_files(gpt2port.download("tiny", source="hub")) == drop_graph_file(files)
            if exit_status == 0:
                break
        assert "Traceback" not in process.communicate()[1]
    assert 5 < step < 100


def test_several_processes_share_one_download(files, tiny_release, server):
    processes = [spawn_download(tiny_release, server) for _ in range(3)]
    assert {process.communicate()[0].strip() for process in processes} == {str(server.home / "tiny")}
    assert read_cached_files(server.home / "tiny") == files and len(server.list_get_requests(DATA_FILE)) == 1


@pytest.mark.parametrize("name", [DATA_FILE, INDEX_FILE, "hparams.json", "vocab.bpe"])
@pytest.mark.parametrize("source", ["openai", "hub"])
def test_corrupt_cached_file_is_repaired(files, monkeypatch, name, source):
    monkeypatch.setenv("GPT2PORT_SOURCE", source)
    directory = gpt2port.download("tiny")
    flip_bit(directory / name, 20)
    assert gpt2port.convert("tiny", "out.pth").verified
    assert drop_graph_file(read_cached_files(directory)) == drop_graph_file(files)


def test_modified_file_in_dir_requires_force(files, server):
    gpt2port.download("tiny")
    server.log.clear()
    directory = gpt2port.download("tiny", "models")
    assert directory == Path("models/tiny").absolute() and not server.log  # copied from the cache
    flip_bit(directory / DATA_FILE, 20)
    fine_tuned_files = read_cached_files(directory)
    assert_error(
        run_cli_expecting_error("download", "tiny", "--dir", "models"), "destination_conflict", DATA_FILE, "--force"
    )
    assert read_cached_files(directory) == fine_tuned_files
    run_cli("download", "tiny", "--dir", "models", "--force")
    assert read_cached_files(directory) == drop_graph_file(files)


@pytest.mark.parametrize("directory", [None, "models"])
def test_convert_defaults_to_the_last_download(files, server, directory):
    gpt2port.download("tiny", directory)
    server.log.clear()
    assert gpt2port.convert().path == Path("gpt2_tiny_pretrained.pth")
    assert not server.log


def test_convert_downloads_on_demand_except_in_a_dry_run(files, server):
    assert "gpt2_124M_pretrained.pth" in run_cli("convert", "--dry-run").stdout
    assert gpt2port.inspect("1.5B").parameters == 1_557_611_200
    assert not server.log
    assert gpt2port.convert("tiny").verified


@pytest.mark.parametrize(
    ("size", "suggestion"), [("744M", "774M"), ("1542M", "1558M"), ("1.6b", "1558M"), ("gpt2-lage", "774M")]
)
@pytest.mark.parametrize(("command", "code"), [("download", "invalid_option"), ("convert", "source_not_found")])
def test_mistyped_size_gets_a_suggestion(command, code, size, suggestion):
    assert_error(run_cli_expecting_error(command, size), code, f"{suggestion}?")
