"""`inspect` and `--dry-run` read headers with HTTP range requests. Their reports must match a local copy's."""

import dataclasses
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
import servers
from assertions import assert_error, get_note_codes
from commands import run_cli, run_cli_expecting_error, snapshot_directory
from gpt2port.loading.locate import locate_source
from models import TinyGPT2, train_tokenizer

MODEL = TinyGPT2(n_vocab=300, n_embd=256, n_layer=2)  # 7 MB, so that a header is a small part of it
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pth", ".gguf", "-of-00001")


def enable_offline_mode(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def count_sent_bytes(server):
    return sum(size for name, size in server.sent_bytes.items() if name.endswith(WEIGHT_SUFFIXES))


def count_cached_bytes(server):
    return sum(path.stat().st_size for path in server.hub_cache.parent.rglob("*") if path.is_file())


def has_headers_only_note(report):
    return "headers_only" in get_note_codes(report.notes)


def inspect_without_fetch_notes(source):
    report = gpt2port.inspect(source, tensors=True)
    return dataclasses.replace(
        report, source=Path(report.source).name, notes=[note for note in report.notes if note.code != "headers_only"]
    )


def save_repo(kind):
    """Save MODEL into the directory `repo`."""
    Path("repo").mkdir()
    if kind in ("gguf", "gptmodel.pth"):
        train_tokenizer(MODEL.save_hf("original"))
        gpt2port.convert("original", "repo/my model.gguf" if kind == "gguf" else "repo/gptmodel.pth", verify=False)
    elif kind == "tf":
        train_tokenizer(MODEL.save_tf("repo"))
    elif kind in ("zip", "legacy"):
        MODEL.build_hf_model().config.save_pretrained("repo")
        torch.save(
            MODEL.build_hf_model().state_dict(), "repo/pytorch_model.bin", _use_new_zipfile_serialization=kind == "zip"
        )
    elif kind == "nanogpt":
        torch.save(MODEL.build_nanogpt_checkpoint(), "repo/ckpt.pt")
    else:
        MODEL.build_hf_model().save_pretrained("repo", max_shard_size="4MB" if kind == "shards" else "1GB")
        train_tokenizer(Path("repo"))
    return Path("repo")


@pytest.fixture
def hub_server(server):
    server.host_repo("org/model", save_repo("safetensors"))
    return server


@pytest.mark.filterwarnings("ignore:.*optimizer")
@pytest.mark.parametrize("kind", ["safetensors", "shards", "gguf", "tf", "zip", "legacy", "nanogpt", "gptmodel.pth"])
def test_remote_headers_give_the_same_report_as_a_local_copy(server, monkeypatch, kind):
    """The tolerance is for nanoGPT, which uses the exact GELU."""
    server.host_repo("org/model", save_repo(kind))
    expected = inspect_without_fetch_notes("repo")
    assert inspect_without_fetch_notes("hf://org/model") == expected and not expected.problems
    assert 0 < max(server.sent_bytes.values()) < 600_000 and len(server.list_get_requests()) < 12

    plans = [gpt2port.convert(source, "out", to="hf", dry_run=True) for source in ("hf://org/model", "repo")]
    assert plans[0].plan == plans[1].plan and has_headers_only_note(plans[0])
    assert count_sent_bytes(server) < 1_200_000 and count_cached_bytes(server) < 100_000

    with monkeypatch.context() as patch:
        enable_offline_mode(patch)
        assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", "HF_HUB_OFFLINE")
    MODEL.assert_same_logits(gpt2port.load("hf://org/model"), atol=5e-3)
    assert not has_headers_only_note(gpt2port.inspect("hf://org/model"))
    enable_offline_mode(monkeypatch)
    MODEL.assert_same_logits(gpt2port.load("hf://org/model"), atol=5e-3)
    assert gpt2port.inspect("hf://org/model").config == expected.config


def test_weight_tying_is_undetermined_from_headers(server):
    server.host_repo("org/model", save_repo("zip"))
    assert "undetermined" in run_cli("inspect", "hf://org/model").stdout


def test_an_adapter_and_its_base_are_both_read_by_their_headers(hub_server):
    peft = peers.require_module("peft")
    adapted = peft.get_peft_model(
        MODEL.build_hf_model(), peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
    )
    adapted.save_pretrained("adapter")
    config = peft.LoraConfig.from_pretrained("adapter")
    config.base_model_name_or_path = "org/model"
    config.save_pretrained("adapter")
    hub_server.host_repo("org/adapter", Path("adapter"))
    report = gpt2port.inspect("hf://org/adapter")
    assert not report.problems and report.parameters == MODEL.build_hf_model().num_parameters()
    assert count_sent_bytes(hub_server) < 200_000


def test_truncated_upload_is_reported(hub_server):
    files = hub_server.repos["org/model"]["files"]
    files["model.safetensors"] = files["model.safetensors"][:-100]
    assert_error(
        run_cli_expecting_error("inspect", "hf://org/model"),
        "corrupt_file",
        "model.safetensors",
        len(files["model.safetensors"]),
    )


def test_inspecting_a_new_commit_keeps_the_cached_one_for_offline_use(hub_server, monkeypatch):
    gpt2port.load("hf://org/model")
    monkeypatch.setattr("servers.COMMIT", "d" * 40)
    hub_server.host_repo("org/model", TinyGPT2(seed=5).save_hf("new"))
    hub_server.log.clear()
    assert gpt2port.inspect("hf://org/model").config["n_embd"] == TinyGPT2().n_embd
    assert sum("/main/" in path for _, path, _ in hub_server.log) == 1  # every other request names the commit
    enable_offline_mode(monkeypatch)
    MODEL.assert_same_logits(gpt2port.load("hf://org/model"))


@pytest.mark.parametrize(("kind", "is_downloaded"), [("safetensors", False), ("gguf", False), ("zip", True)])
def test_server_that_ignores_range_gives_the_same_report(server, kind, is_downloaded):
    """A zip's central directory is at its end."""
    server.serves_ranges = False
    server.host_repo("org/model", save_repo(kind))
    assert inspect_without_fetch_notes("hf://org/model") == inspect_without_fetch_notes("repo")
    assert (count_cached_bytes(server) > 1_000_000) == is_downloaded
    assert has_headers_only_note(gpt2port.inspect("hf://org/model")) != is_downloaded


@pytest.mark.parametrize("fault", ["truncate", 503, "rate limit", "html"])
def test_failed_range_request_is_retried(hub_server, fault):
    hub_server.faults["model.safetensors"] = [fault]
    hub_server.serves_ranges = fault != "html"
    assert inspect_without_fetch_notes("hf://org/model") == inspect_without_fetch_notes("repo")


def test_persistent_server_error_is_a_network_error(hub_server):
    hub_server.faults["model.safetensors"] = [503] * 10
    assert_error(run_cli_expecting_error("inspect", "hf://org/model"), "network_error", "hf://org/model", 503)


def test_reading_values_downloads_and_verifies_the_whole_file(hub_server, monkeypatch):
    monkeypatch.setattr("gpt2port.hub.remote._MAX_RANGE_BYTES", 1 << 18)
    embedding = locate_source("hf://org/model", {}, headers_only=True).tensors["transformer.wte.weight"]
    assert torch.equal(torch.from_numpy(embedding.to_numpy()), MODEL.build_hf_model().transformer.wte.weight)
    assert Path("repo/model.safetensors").read_bytes() in snapshot_directory(hub_server.hub_cache).values()


@pytest.mark.parametrize("send_token", [False, True])
def test_range_requests_follow_the_token_policy_of_downloads(hub_server, monkeypatch, send_token):
    monkeypatch.setenv("GPT2PORT_SEND_TOKEN", "1" if send_token else "")
    with servers.Server() as storage:
        storage.url = storage.url.replace("127.0.0.1", "localhost")  # another host, and not only another port
        hub_server.redirect = storage
        assert inspect_without_fetch_notes("hf://org/model") == inspect_without_fetch_notes("repo")
        assert [headers["Range"] for headers in storage.list_get_requests()] == ["bytes=0-65535"]
        assert "hf_secret" not in str(storage.log)
    assert {"hf_secret" in str(headers) for _, _, headers in hub_server.log} == {send_token}


def test_tokenizer_loads_without_the_weights(hub_server):
    assert gpt2port.load_tokenizer("hf://org/model").encode("a b") == gpt2port.load_tokenizer("repo").encode("a b")
    assert count_sent_bytes(hub_server) < 100_000
