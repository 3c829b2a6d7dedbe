"""Invalid input raises an error with the file, the cause and a next step, and writes no file."""

import contextlib
import errno
import functools
import json
import os
import pickle
import shutil
import subprocess
from pathlib import Path
from stat import S_ISLNK

import numpy as np
import pytest
import safetensors.torch
import torch

import gpt2port
import models
import peers
from assertions import assert_error, expect_error
from commands import flip_bit, flip_bit_in_tensor, run_cli, run_cli_expecting_error
from gpt2port.formats import conversion_metadata
from models import TinyGPT2

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 497759232\n"
CORRUPTIONS = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) * 2 // 3],
    "Git LFS": lambda data: LFS_POINTER,
    "XML": lambda data: b'\xef\xbb\xbf<?xml version="1.0"?><Error><Code>BlobNotFound</Code></Error>',
    "HTML": lambda data: b"\n<!DOCTYPE html><title>Too many requests</title>",
}
FILES = {
    "tf index": ("openai", "model.ckpt.index"),
    "tf data": ("openai", "model.ckpt.data-00000-of-00001"),
    "pth": ("gptmodel", "gpt2_custom_converted.pth"),
    "safetensors": ("hf", "model.safetensors"),
    "gguf": ("gguf", "gpt2_custom_converted.gguf"),
    "llmc": ("llmc", "gpt2_custom_converted.bin"),
}
LOAD_FUNCTIONS = [
    lambda source: gpt2port.convert(source, "out.pth", verify=False),
    lambda source: gpt2port.load(source),
    lambda source: gpt2port.state_dict(source),
    lambda source: gpt2port.diff(source, source),
]


def assert_all_entry_points_fail(source, code, *values):
    error = run_cli_expecting_error("convert", source)
    assert_error(error, code, *values)
    assert len(str(error).splitlines()) >= 2
    for load in LOAD_FUNCTIONS:
        with expect_error(code):
            load(source)
    run_cli("verify", source, status=1)


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize("cause", CORRUPTIONS)
@pytest.mark.usefixtures("with_tokenizer")
def test_failed_download_is_a_corrupt_file(tf_directory, kind, cause):
    layout, name = FILES[kind]
    gpt2port.convert(tf_directory, "model/", to=layout, verify=False)
    Path("model", name).write_bytes(CORRUPTIONS[cause](Path("model", name).read_bytes()))
    assert_all_entry_points_fail("model", "corrupt_file", name, cause)


@pytest.mark.parametrize("name", ["model.ckpt.index", "model.ckpt.data-00000-of-00001"])
def test_missing_tensorflow_file(tf_directory, name):
    (tf_directory / name).unlink()
    assert_all_entry_points_fail(tf_directory, "corrupt_file", name, "missing")


@pytest.mark.parametrize("cause", ["empty", "Git LFS", "HTML"])
def test_corrupt_config_file(tf_directory, cause):
    (tf_directory / "hparams.json").write_bytes(CORRUPTIONS[cause](b""))
    assert_all_entry_points_fail(tf_directory, "corrupt_file", "hparams.json", cause)


@pytest.mark.parametrize("kind", ["tf data", "pth", "safetensors", "gguf"])
@pytest.mark.usefixtures("with_tokenizer")
def test_flipped_bit_fails_the_checksum(tf_directory, tiny, kind):
    layout, name = FILES[kind]
    gpt2port.convert(tf_directory, "model/", to=layout, verify=False)
    flip_bit_in_tensor(Path("model", name), tiny.variables["model/wpe"][7])
    assert_all_entry_points_fail("model", "corrupt_file", name, "checksum")


def test_flipped_bit_in_a_torch_save_file_fails_the_checksum(tiny):
    torch.save(tiny.build_hf_model().state_dict(), tiny.save_hf("hf") / "pytorch_model.bin")
    flip_bit_in_tensor("hf/pytorch_model.bin", tiny.variables["model/h1/ln_1/g"])
    assert_all_entry_points_fail("hf/pytorch_model.bin", "corrupt_file", "transformer.h.1.ln_1.weight", "checksum")


@pytest.mark.parametrize("format", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archive_is_unsupported(tf_directory, format):
    Path("downloads").mkdir()
    archive = shutil.make_archive("downloads/run1", format, tf_directory)
    assert_all_entry_points_fail(archive, "unsupported_format", "run1", "archive")


@pytest.mark.usefixtures("with_tokenizer")
def test_directory_with_no_model_or_several(tf_directory):
    assert_error(run_cli_expecting_error("convert", "."), "source_not_found", "source")
    for name in ("a.pth", "b.gguf"):
        gpt2port.convert(tf_directory, name)
    assert_error(run_cli_expecting_error("convert", "."), "missing_option", "a.pth", "b.gguf")
    assert_error(run_cli_expecting_error("convert", "absent/model.pth"), "source_not_found", Path("absent/model.pth"))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("saved_as", ["tf", "hf"])
def test_nan_or_infinity_in_a_weight(tiny, value, saved_as):
    tiny.variables["model/wpe"][-1, -1] = value
    model = tiny.build_hf_model()
    model.transformer.wpe.weight.data[-1, -1] = value
    tiny.save_tf("model") if saved_as == "tf" else model.save_pretrained("model")
    assert_all_entry_points_fail("model", "non_finite_value", "wpe")


@pytest.mark.parametrize(
    ("change", "code", "values"),
    [
        ({"n_layer": 3}, "invalid_config", ["n_layer", 3, 2]),
        ({"n_positions": 1024, "vocab_size": 50257}, "invalid_config", ["n_positions", 1024, 16, 50257, 101]),
        ({"n_inner": 64}, "invalid_config", ["n_inner", 64, 128]),
        ({"n_head": 5}, "invalid_config", [5, "n_embd=32"]),
        ({"n_head": 4.5}, "invalid_config", [4.5, "n_embd=32"]),
        ({"layer_norm_epsilon": -1}, "invalid_config", ["epsilon", -1]),
        ({"tie_word_embeddings": False}, "invalid_config", ["tie_word_embeddings"]),
        ({"activation_function": "quick_gelu"}, "unsupported_model", ["quick_gelu"]),
        ({"model_type": "gpt_bigcode"}, "unsupported_model", ["model_type", "gpt_bigcode"]),
    ],
)
def test_config_that_contradicts_the_tensors_or_gpt2(tiny, change, code, values):
    config = tiny.save_hf("hf") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    assert_all_entry_points_fail("hf", code, "config.json", *values)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"out_head.weight": None}, "missing"),
        ({"out_head.weight": torch.ones(100, 32)}, "wrong shape"),
        ({"tok_emb.weight": torch.ones(32, 101)}, "wrong shape"),
        ({"trf_blocks.0.att.W_key.weight": torch.ones(32, 32, dtype=torch.int8)}, "int8"),
        ({"trf_blocks.0.gate.weight": torch.ones(2)}, "unexpected"),
    ],
)
def test_missing_unexpected_or_mismatched_tensor(tf_directory, change, cause):
    state = gpt2port.state_dict(tf_directory) | change
    safetensors.torch.save_file({name: t for name, t in state.items() if t is not None}, "bad.safetensors")
    assert_all_entry_points_fail("bad.safetensors", "layout_mismatch", "bad.safetensors", *change, cause)


def test_other_architectures(tiny):
    tf, transformers = peers.require_module("tensorflow"), peers.require_module("transformers")
    tiny.save_tf("grover", variables={"newslm/embeddings/word_embed": np.ones((9, 4), "f4")})
    assert_all_entry_points_fail("grover", "unsupported_model", "Grover")
    tf.train.Checkpoint(weight=tf.Variable([1.0])).save("tf2/ckpt")
    assert_all_entry_points_fail("tf2", "unsupported_model", "TensorFlow 2")
    config = transformers.GPTNeoConfig(
        vocab_size=9, hidden_size=8, num_layers=2, num_heads=2, attention_types=[[["global"], 2]]
    )
    transformers.GPTNeoForCausalLM(config).save_pretrained("neo")
    assert_all_entry_points_fail("neo", "unsupported_model", "gpt_neo")
    Path("neo/config.json").unlink()
    assert_all_entry_points_fail("neo", "unsupported_model", "GPT-Neo")


class CallOnUnpickle:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    "call", [(os.mkdir, ("ran",)), (eval, ("open('ran', 'w')",)), (subprocess.run, (["touch", "ran"],))]
)
@pytest.mark.parametrize("serialization", ["zip", "old", "pickle"])
def test_pickle_code_is_not_executed(tiny, call, serialization):
    saved = {"model": tiny.build_nanogpt_state_dict(), "extra": CallOnUnpickle(*call)}
    if serialization == "pickle":
        Path("bad.pth").write_bytes(pickle.dumps(saved["extra"]))
    else:
        torch.save(saved, "bad.pth", _use_new_zipfile_serialization=serialization == "zip")
    assert_all_entry_points_fail("bad.pth", "unsupported_format", "bad.pth", "code")
    assert not Path("ran").exists()


def test_pickled_module_is_unsupported(tiny):
    torch.save(tiny.build_book_model(), "module.pth")
    assert_all_entry_points_fail("module.pth", "unsupported_format", "state_dict()")


@pytest.mark.parametrize(
    "target", ["../outside.safetensors", "/tmp/outside.safetensors", r"..\outside.safetensors", "C:outside"]
)
def test_shard_index_with_a_path_outside_its_directory(tiny, target):
    tiny.save_hf("hf").joinpath("model.safetensors").rename("outside.safetensors")
    weight_map = dict.fromkeys(safetensors.torch.load_file("outside.safetensors"), target)
    Path("hf/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    assert_all_entry_points_fail("hf", "corrupt_file", "index.json", "outside")


def test_missing_shard(tiny):
    tiny.build_hf_model().save_pretrained("hf", max_shard_size="60KB")
    shard = next(Path("hf").glob("model-00002-*"))
    shard.unlink()
    assert_all_entry_points_fail("hf", "corrupt_file", shard.name, "missing")


def test_metadata_from_a_newer_version(tf_directory, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("gpt2port.formats.conversion_metadata.METADATA_VERSION", conversion_metadata.METADATA_VERSION + 1)
        gpt2port.convert(tf_directory, "new.pth")
    assert_error(run_cli_expecting_error("convert", "new.pth"), "unsupported_format", "new.pth", "Upgrade")


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors", "model.pth"])
def test_flipped_header_bit_never_yields_another_model(name):
    tiny = TinyGPT2(n_embd=8, n_layer=1, n_vocab=8, n_ctx=4)
    original_bytes = gpt2port.convert(tiny.save_character_tokenizer(tiny.save_tf("tf")), name).path.read_bytes()
    # The tensor data follows the header, except in a zip archive. Strides are odd, so that every bit index occurs.
    data_size = 0 if name == "model.pth" else sum(array.nbytes for array in tiny.variables.values())
    for offset in range(
        0, len(original_bytes) - data_size, {"model.gguf": 5, "model.safetensors": 37, "model.pth": 139}[name]
    ):
        flip_bit(name, offset, offset % 8)
        with contextlib.suppress(gpt2port.Gpt2PortError):
            assert gpt2port.diff("tf", name).identical, offset
        Path(name).write_bytes(original_bytes)


@pytest.fixture
def deny_access(monkeypatch):
    """A function that denies access to the directory `locked`. It mocks `stat`, since root ignores permissions."""
    stat = os.stat

    def stat_with_denial(path, *, follow_symlinks=True, **options):
        is_link = S_ISLNK(stat(path, follow_symlinks=False, **options).st_mode)
        if "locked/" in str(Path(path).readlink() if is_link and follow_symlinks else path):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return stat(path, follow_symlinks=follow_symlinks, **options)

    def patch_stat():
        monkeypatch.setattr(os, "stat", stat_with_denial)
        monkeypatch.setattr(os, "lstat", functools.partial(stat_with_denial, follow_symlinks=False))

    return patch_stat


@pytest.mark.parametrize("source", ["locked/model", "locked/model/model.safetensors", "link.safetensors"])
def test_unreadable_source_is_a_permission_error(tiny, source, deny_access):
    tiny.save_hf("locked/model")
    Path("link.safetensors").symlink_to("locked/model/model.safetensors")
    deny_access()
    assert_error(
        run_cli_expecting_error("convert", source, "-o", "out.pth"), "resource_error", source, "Permission denied"
    )


@pytest.mark.parametrize("target", ["locked/file", "missing"])
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json", "vocab.json"])
def test_unreadable_sidecar_file_is_not_skipped(name, target, deny_access):
    models.TinyGPT2(n_vocab=300).save_hf("model")
    models.train_tokenizer("model")
    Path("model/tokenizer_config.json").write_text("{}")
    Path("locked").mkdir()
    Path("model", name).rename("locked/file")
    Path("model", name).symlink_to(f"../{target}")
    deny_access()
    code, cause = ("corrupt_file", "link") if target == "missing" else ("resource_error", "Permission denied")
    assert_error(run_cli_expecting_error("convert", "model", "out", "--to", "hf"), code, name, cause)


@pytest.mark.parametrize(
    ("source", "link"),
    [
        ("model/run.pth", "config.json"),
        ("model", "additional_chat_templates"),
        ("model/adapter", "adapter/model.safetensors"),
    ],
)
def test_broken_link_that_could_change_the_result(source, link):
    tiny, peft = models.TinyGPT2(n_vocab=300), peers.require_module("peft")
    models.train_tokenizer(tiny.save_hf("model"))
    torch.save(tiny.build_nanogpt_state_dict(), "model/run.pth")
    base = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("model")
    base.config.save_pretrained("model/adapter")
    peft.get_peft_model(base, peft.LoraConfig(fan_in_fan_out=True)).save_pretrained("model/adapter")
    assert gpt2port.convert(source, "intact", to="hf", n_head=4).verified
    Path("model", link).unlink(missing_ok=True)
    Path("model", link).symlink_to("missing")
    error = run_cli_expecting_error("convert", source, "out", "--to", "hf", "--n-head", 4)
    assert_error(error, "corrupt_file", link, "link")


def test_broken_link_to_the_optimizer_is_an_error_only_with_optimizer(tiny):
    (tiny.save_hf("model") / "optimizer.pt").symlink_to("missing")
    assert gpt2port.convert("model", "weights.pth").verified
    error = run_cli_expecting_error("convert", "model", "out", "--to", "hf", "--optimizer")
    assert_error(error, "resource_error", "optimizer.pt", "No such file")


@pytest.mark.parametrize("directory", ["runs", "runs/model/tokenizer"])
def test_unreadable_nearby_tokenizer_only_disables_the_gpt2_fallback(directory):
    models.TinyGPT2(n_vocab=50257).save_hf("runs/model")
    Path(directory).mkdir(exist_ok=True)
    Path(directory, "vocab.json").symlink_to("missing")
    report = gpt2port.convert("runs/model", "out", to="hf")
    assert report.verified and str(Path(directory).absolute()) in str(report) and not Path("out/vocab.json").exists()


@pytest.mark.parametrize("source", ["run/checkpoint", "run"])
def test_a_pth_with_the_name_of_tensorflows_state_file_opens(tiny, source):
    Path("run").mkdir()
    torch.save(tiny.build_nanogpt_checkpoint(), "run/checkpoint")
    assert gpt2port.inspect(source).layout == "nanogpt"
