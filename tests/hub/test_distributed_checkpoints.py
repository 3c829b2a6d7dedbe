"""Distributed checkpoints on a loopback mock of the Hub."""

import pickle
from pathlib import Path

import pytest
import torch.distributed.checkpoint as torch_dcp

import gpt2port
from assertions import assert_error
from commands import run_cli_expecting_error

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def host_checkpoint(server, tiny, directory="", config_directory=""):
    writer = torch_dcp.FileSystemWriter(Path("repo", directory), thread_count=2)  # one shard for each thread
    torch_dcp.save({"model": tiny.build_hf_model().state_dict()}, storage_writer=writer)
    tiny.build_hf_model().config.save_pretrained(Path("repo", config_directory))
    server.host_repo("org/model", Path("repo"))
    return server.repos["org/model"]["files"]


@pytest.mark.parametrize(
    ("directory", "config_directory", "path", "lists_files"),
    [
        ("", "", "", True),
        ("", "", "/__0_1.distcp", False),
        ("step-5", "step-5", "/step-5", False),
        ("pytorch_model_fsdp_0", "", "", False),
        ("run/pytorch_model_fsdp_0", "run", "/run/pytorch_model_fsdp_0", True),
    ],
)
def test_checkpoint_loads_online_and_offline(server, tiny, monkeypatch, directory, config_directory, path, lists_files):
    host_checkpoint(server, tiny, directory, config_directory)
    server.lists_files = lists_files
    tiny.assert_same_logits(gpt2port.load(f"hf://org/model{path}"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tiny.assert_same_logits(gpt2port.load(f"hf://org/model{path}"))


def test_inspect_needs_no_config_and_downloads_no_shard(server, tiny):
    del host_checkpoint(server, tiny)["config.json"]
    assert "dcp" in str(gpt2port.inspect("hf://org/model"))
    assert not list(server.hub_cache.rglob("*.distcp"))


def test_missing_shard_is_reported(server, tiny):
    del host_checkpoint(server, tiny)["__0_1.distcp"]
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "source_not_found", "__0_1.distcp")


def test_a_shard_outside_the_directory_is_not_requested(server, tiny):
    files = host_checkpoint(server, tiny)
    metadata = pickle.loads(files[".metadata"])
    next(iter(metadata.storage_data.values())).relative_path = "../outside.distcp"
    files[".metadata"] = pickle.dumps(metadata)
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "corrupt_file", "../outside.distcp")
    assert "outside" not in str(server.log)
