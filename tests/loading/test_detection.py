"""Layout detection opens common kinds of PyTorch checkpoint with no options."""

import argparse
import collections
import enum
import json
import pathlib
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gpt2port
from assertions import assert_error, assert_has_note
from commands import run_cli_expecting_error


def assert_same_weights(expected, source):
    difference = gpt2port.diff(expected, source)
    assert difference.changes and not any(difference.changes.values()) and not difference.shapes


@pytest.fixture
def state(tf_directory):
    return gpt2port.state_dict(tf_directory)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("wrapper", ["model", "state_dict", "model_state_dict", "net", "state_dict/model"])
def test_nested_state_dict_is_unwrapped_and_skipped_entries_are_listed(tf_directory, state, wrapper, zipped):
    saved = collections.OrderedDict(state)
    for key in wrapper.split("/"):
        saved = {key: saved, "optimizer_state_dict": {"state": {0: {"exp_avg": torch.ones(2)}}}, "epoch": 3}
    saved |= {
        "args": argparse.Namespace(out=pathlib.Path("runs")),
        "loss": np.float32(2.5),
        "rng": np.arange(3),
        "v": torch.__version__,
    }
    torch.save(saved, "saved.pth", _use_new_zipfile_serialization=zipped)
    assert_same_weights(tf_directory, "saved.pth")
    assert gpt2port.inspect("saved.pth").layout == "gptmodel"
    report = gpt2port.convert("saved.pth", n_head=4, from_layout="gptmodel", dry_run=True)
    assert_has_note(report.notes, "entries_skipped", "optimizer_state_dict")


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.gpt.", "model.backbone."]
)
@pytest.mark.parametrize("layout", ["gptmodel", "hf", "mingpt"])
def test_name_prefixes_are_detected(tf_directory, prefix, layout):
    torch.save({prefix + name: t for name, t in gpt2port.state_dict(tf_directory, layout).items()}, "saved.pth")
    assert gpt2port.inspect("saved.pth").layout == layout
    assert_same_weights(tf_directory, "saved.pth")


def test_individually_compiled_blocks_are_detected(tf_directory, state):
    torch.save({name.replace(".att.", "._orig_mod.att."): t for name, t in state.items()}, "saved.pth")
    assert_same_weights(tf_directory, "saved.pth")


def test_wrapper_module_weights_are_not_dropped(state):
    torch.save({f"gpt.{name}": t for name, t in state.items()} | {"value_head.weight": torch.ones(1, 32)}, "saved.pth")
    assert_error(run_cli_expecting_error("convert", "saved.pth"), "layout_mismatch", "unexpected", "value_head.weight")


def test_legacy_hub_file_without_prefix_and_with_masks(tf_directory, tiny):
    state = tiny.build_hf_model().transformer.state_dict()
    state |= {f"h.{n}.attn.bias": torch.ones(1, 1, 16, 16, dtype=torch.uint8).tril() for n in range(2)}
    torch.save(
        state | {"h.0.attn.masked_bias": torch.tensor(-1e4)}, "pytorch_model.bin", _use_new_zipfile_serialization=False
    )
    assert_same_weights(tf_directory, "pytorch_model.bin")


def test_sharded_bin_opens_from_the_directory_the_index_or_any_shard(tf_directory, tiny):
    items = list(tiny.build_hf_model().state_dict().items())
    shards = {f"pytorch_model-0000{n + 1}-of-00002.bin": dict(items[n::2]) for n in range(2)}
    Path("hf").mkdir()
    for name, shard in shards.items():
        torch.save(shard, f"hf/{name}")
    weight_map = {tensor: name for name, shard in shards.items() for tensor in shard}
    Path("hf/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for source in ["hf", *Path("hf").iterdir()]:
        assert_same_weights(tf_directory, source)


def test_views_of_a_shared_storage_are_read_with_their_strides(tf_directory, state):
    flat = torch.cat([t.T.flatten() if t.dim() == 2 else t for t in state.values()])
    chunks = flat.split([t.numel() for t in state.values()])
    views = {
        n: p.view(t.shape[::-1]).T if t.dim() == 2 else torch.nn.Parameter(p)
        for (n, t), p in zip(state.items(), chunks, strict=True)
    }
    torch.save(views, "views.pth")
    assert_same_weights(tf_directory, "views.pth")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_repacked_pth_archive(tf_directory, state, compression):
    torch.save(state, "saved.pth")
    with zipfile.ZipFile("saved.pth") as old, zipfile.ZipFile("again.pth", "w", compression) as new:
        for name in sorted(old.namelist(), reverse=True):
            new.writestr(name, old.read(name))
    assert_same_weights(tf_directory, "again.pth")


def test_tied_weights_stored_once_in_safetensors(tf_directory, tiny):
    safetensors.torch.save_model(tiny.build_hf_model(), "once.safetensors")
    assert_same_weights(tf_directory, "once.safetensors")


@pytest.mark.parametrize(
    ("original_name", "new_name"), [("a.pth", "b.safetensors"), ("a.safetensors", "b.bin"), ("a.gguf", "b")]
)
@pytest.mark.usefixtures("with_tokenizer")
def test_format_is_detected_despite_a_wrong_suffix(tf_directory, tiny, original_name, new_name):
    gpt2port.convert(tf_directory, original_name).path.rename(new_name)
    tiny.assert_same_logits(gpt2port.load(new_name))


def test_ambiguous_state_dict_reports_the_assumed_layout(tiny):
    torch.save(tiny.build_nanogpt_state_dict(), "bare.pt")
    assert_has_note(gpt2port.inspect("bare.pt").notes, "gelu_assumed", "exact GELU", "1e-05", "nanogpt")
    tiny.assert_same_logits(gpt2port.load("bare.pt", n_head=4, from_layout="build-nanogpt"), atol=2e-5)


def test_config_file_overrides_metadata_only_for_the_directorys_own_weights(tf_directory):
    gpt2port.convert(tf_directory, "hf", to="hf")
    gpt2port.convert(tf_directory, "hf/single.safetensors", to="hf")
    config = json.loads(Path("hf/config.json").read_text())
    Path("hf/config.json").write_text(json.dumps(config | {"n_head": 2}))
    assert gpt2port.inspect("hf").config["n_head"] == 2
    assert gpt2port.inspect("hf/single.safetensors").config["n_head"] == 4
    assert_has_note(gpt2port.inspect("hf").notes, "metadata_overridden", "n_head", 2, 4)
    error = run_cli_expecting_error("convert", tf_directory, "--to", "hf", "-o", "hf/model.safetensors", "--force")
    assert_error(error, "destination_conflict", "config")


def test_embedded_config_is_read(tiny, state):
    model = tiny.build_hf_model(activation_function="gelu")
    torch.save({"model": model.state_dict(), "config": model.config}, "hf.pth")
    assert gpt2port.inspect("hf.pth").config == tiny.hparams | {"activation": "exact"}
    torch.save({"model": model.state_dict(), "config": {"activation_function": "relu"}}, "relu.pth")
    assert gpt2port.inspect("relu.pth").config["activation"] == "relu"
    torch.save({"model_state_dict": state, "config": tiny.cfg}, "book.pth")
    tiny.assert_same_logits(gpt2port.load("book.pth"))


def test_transformers_size_aliases_are_applied(tiny):
    config = tiny.save_hf("hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_attention_heads": 8}))
    assert (
        gpt2port.inspect("hf").config["n_head"] == type(tiny.build_hf_model().config).from_pretrained("hf").n_head == 8
    )


class Mode(enum.Enum):
    TRAIN = "train"


def test_containers_and_enums_in_a_checkpoint_are_skipped(tf_directory, state):
    history = collections.defaultdict(list, loss=[1.0, 2.0]), collections.defaultdict(int), collections.deque([1, 2], 5)
    torch.save({"model": state, "history": history, "mode": Mode.TRAIN}, "saved.pth")
    assert_same_weights(tf_directory, "saved.pth")
