"""The .pth and safetensors readers give what torch and the safetensors library give, and lose no weight."""

import argparse
import collections
import dataclasses
import enum
import json
import struct
import subprocess
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gpt2port
from assertions import assert_error, assert_has_note
from commands import flip_bit, run_cli_expecting_error
from gpt2port.formats import get_output_format, pth
from gpt2port.formats.container import Contents
from gpt2port.formats.conversion_metadata import ConversionMetadata
from gpt2port.loading.locate import read_local_header
from gpt2port.tensors import InMemoryTensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.tensors.torch_bridge import to_numpy
from gpt2port.utils.notes import OmissionNote
from models import TinyGPT2

IDS = torch.tensor([[5, 17, 3, 44]])
SAVERS = {
    "zip": torch.save,
    "before torch 1.6": lambda document, path: torch.save(document, path, _use_new_zipfile_serialization=False),
    "protocol 4": lambda document, path: torch.save(document, path, pickle_protocol=4),
    "protocol 5": lambda document, path: torch.save(document, path, pickle_protocol=5),
    "safetensors": safetensors.torch.save_file,
}


def build_tensors_by_dtype():
    values = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)).abs().mul(40).tril()
    names = [*FLOAT_DTYPES, "bool", "uint8", "int8", "int16", "int32", "int64"]
    return {name: values.to(getattr(torch, name)) for name in names} | {"one": torch.tensor(7.0)}


def assert_file_contains(path, expected):
    tensors = read_local_header(Path(path)).tensors
    assert tensors.keys() == expected.keys()
    for name, tensor in expected.items():
        assert f"torch.{tensors[name].dtype}" == str(tensor.dtype)
        np.testing.assert_array_equal(tensors[name].view_all(), to_numpy(tensor), strict=True)


@pytest.mark.parametrize("saver", SAVERS)
def test_weights_masks_and_counters_are_read_in_their_own_dtypes(saver):
    document = build_tensors_by_dtype() | {"empty": torch.ones(0, 3)}
    SAVERS[saver](document, "saved")
    assert_file_contains("saved", document)


def test_big_endian_pth_is_read_as_torch_reads_it():
    document = build_tensors_by_dtype()
    torch.save(document, "little.pth")
    item_sizes = {f"little/data/{key}": tensor.element_size() for key, tensor in enumerate(document.values())}
    with zipfile.ZipFile("little.pth") as little, zipfile.ZipFile("big.pth", "w") as big:
        for name in little.namelist():
            data = np.frombuffer(little.read(name), f"u{item_sizes.get(name, 1)}").byteswap().tobytes()
            big.writestr(name, b"big" if name.endswith("byteorder") else data)
    assert all(tensor.equal(document[name]) for name, tensor in torch.load("big.pth").items())
    assert_file_contains("big.pth", document)


def test_parameters_and_tensors_with_attributes_are_read():
    document = {"parameter": torch.nn.Parameter(torch.arange(4.0)), "tagged": torch.arange(6.0)[2:]}
    document["parameter"].note = document["tagged"].note = "mine"
    torch.save(document, "saved.pth")
    assert_file_contains("saved.pth", document)


def test_sparse_weight_is_rejected():
    torch.save({"wte.weight": torch.eye(3).to_sparse()}, "saved.pth")
    assert_error(run_cli_expecting_error("convert", "saved.pth"), "unsupported_format", "wte.weight", "sparse_tensor")


def test_reading_a_pth_does_not_import_torch():
    torch.save(build_tensors_by_dtype(), "saved.pth")
    code = "import sys, gpt2port; gpt2port.inspect('saved.pth'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def add_data_parallel_prefix(module):
    return {f"module.{name}": tensor for name, tensor in module.state_dict().items()}


CHECKPOINT_BUILDERS = {
    "two state dicts": lambda body, head: {"transformer": body.state_dict(), "lm_head": head.state_dict()},
    "head first": lambda body, head: {"lm_head": head.state_dict(), "gpt2": body.state_dict(), "epoch": 2},
    "a bare tensor": lambda body, head: {"model": body.state_dict(), "lm_head": head.weight},
    "its full name": lambda body, head: {"state_dict": body.state_dict(), "lm_head.weight": head.weight},
    "an underscore": lambda body, head: {"model": body.state_dict(), "lm_head_weight": head.weight},
    "a NumPy array": lambda body, head: {"model": body.state_dict(), "lm_head": to_numpy(head.weight)},
    "suffixes": lambda body, head: {"model_state_dict": body.state_dict(), "lm_head_state_dict": head.state_dict()},
    "nested": lambda body, head: {"model": {"transformer": body.state_dict(), "lm_head": head.state_dict()}},
    "among the tensors": lambda body, head: {**body.state_dict(), "lm_head": head.state_dict()},
    "DataParallel": lambda body, head: {
        "model": add_data_parallel_prefix(body),
        "lm_head": add_data_parallel_prefix(head),
    },
    "every part alone": lambda body, head: {
        name: part.state_dict() for name, part in [*body.named_children(), ("lm_head", head)]
    },
    "saved twice": lambda body, head: {
        "model": body.state_dict(prefix="transformer.") | head.state_dict(prefix="lm_head."),
        "lm_head": head.state_dict(),
    },
}


@pytest.mark.parametrize("variant", CHECKPOINT_BUILDERS)
def test_lm_head_outside_the_state_dict_is_used(tiny, variant):
    model = tiny.build_hf_model()
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().flip(0))
    torch.save(CHECKPOINT_BUILDERS[variant](model.transformer, model.lm_head), "saved.pth")
    assert gpt2port.inspect("saved.pth").layout == "hf"
    loaded = gpt2port.load("saved.pth", n_head=4, from_layout="hf")
    torch.testing.assert_close(loaded(IDS), model(IDS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("other_entries", "name"),
    [
        ({"value_head": {"weight": torch.ones(1, 32)}}, "value_head.weight"),
        ({"logit_offsets": torch.ones(101)}, "logit_offsets"),
        ({"score_bias": torch.ones(3)}, "score.bias"),
        ({"norm_scale": np.ones(32)}, "norm_scale"),
        ({"optimizer": {"weight": torch.ones(2, 32)}}, "optimizer.weight"),
        ({"prefixes": [torch.ones(4, 32)] * 6}, "prefixes.{0-5}"),
        ({"layer": torch.nn.TransformerEncoderLayer(32, 4, 128).state_dict()}, "layer."),
        ({"prefixes": [torch.ones(4, 32)]}, "prefixes.0"),
        ({"extra": {"step": 3, "deep": {"gate": torch.ones(32)}}}, "extra.deep.gate"),
        ({"lm_head": torch.ones(50, 32)}, "lm_head.weight"),
    ],
)
def test_no_possible_weight_outside_the_state_dict_is_dropped(tiny, other_entries, name):
    code = "unsupported_format" if name == "lm_head.weight" else "layout_mismatch"  # a duplicate, or unexpected
    torch.save({"model": tiny.build_hf_model().state_dict(), **other_entries}, "saved.pth")
    assert_error(run_cli_expecting_error("convert", "saved.pth"), code, name)


def test_head_bias_of_one_element_is_not_treated_as_a_metric(tiny):
    model = tiny.build_book_model()
    model.out_head = torch.nn.Linear(32, 1)
    body = {name: tensor for name, tensor in model.state_dict().items() if "out_head" not in name}
    torch.save({"model": body, "out_head": model.out_head.state_dict()}, "saved.pth")
    assert torch.equal(gpt2port.state_dict("saved.pth", n_head=4)["out_head.bias"], model.out_head.bias)


@pytest.fixture(scope="module")
def state_dicts():
    """The intended state dict, another of its shape, and a larger one."""
    return (
        TinyGPT2().build_nanogpt_state_dict(),
        TinyGPT2(seed=1).build_nanogpt_state_dict(),
        TinyGPT2(n_embd=48, n_layer=3).build_nanogpt_state_dict(),
    )


def save_and_get_omissions(document, expected):
    """Assert that `document` reads back as the state dict `expected`, and return the omission notes."""
    torch.save(document, "saved.pth")
    assert_file_contains("saved.pth", expected)
    return [note for note in read_local_header(Path("saved.pth")).notes if isinstance(note, OmissionNote)]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("save", "skipped"),
    [
        (lambda expected, other, large: {"model": expected, "ema": other}, "ema"),
        (lambda expected, other, large: {"ema": other | {"decay": torch.ones(2)}, "model": expected}, "ema"),
        (lambda expected, other, large: {"teacher": large, "state_dict": expected}, "teacher"),
        (lambda expected, other, large: {"model": expected, "ema": {"decay": 0.9, "shadow": other}}, "ema"),
        (
            lambda expected, other, large: {"model": expected, "ema": {f"module.{n}": t for n, t in other.items()}},
            "ema",
        ),
        (lambda expected, other, large: {"run": {"ema": other, "model_state_dict": expected}}, "run.ema"),
    ],
)
def test_conventional_key_selects_the_state_dict(state_dicts, save, skipped):
    (note,) = save_and_get_omissions(save(*state_dicts), state_dicts[0])
    assert_has_note([note], "state_dict_skipped", skipped)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("save", "key_paths"),
    [
        (lambda first, other, large: {"student": first, "ema": other}, "student, ema"),
        (lambda first, other, large: {"student": first, "teacher": large}, "teacher, student"),
        (lambda first, other, large: {"model": first, "state_dict": other}, "model, state_dict"),
        (lambda first, other, large: {"model": {"reference": first, "policy": other}}, "model.reference, model.policy"),
        (lambda first, other, large: {"model": {"ema": first, "module": other}}, "model.ema, model.module"),
        (lambda first, other, large: {"a": {"model": first}, "b": {"net": other}}, "a.model, b"),
        (lambda first, other, large: {**first, "ema": other}, ", ema"),
    ],
)
def test_ambiguous_state_dicts_are_rejected(state_dicts, save, key_paths):
    torch.save(save(*state_dicts), "saved.pth")
    assert_error(run_cli_expecting_error("convert", "saved.pth"), "unsupported_format", key_paths)


@pytest.mark.quick
@pytest.mark.parametrize("key", ["model", "best_loss", "model_opt", "model_best_acc"])
def test_unrelated_tensors_are_skipped_with_a_note(state_dicts, key):
    other_entries = {
        "lossi": torch.ones(9),
        "class_weights": torch.ones(2),
        "grad_norms": {f"layer{number}": torch.ones(9) for number in range(50)},
        "sample_logits": torch.ones(1, 4, 101),
        "confusion_matrix": np.eye(2),
        "criterion": torch.nn.CrossEntropyLoss(torch.ones(3)).state_dict(),
        "ema": {"decay": 0.9, "shadow_params": list(state_dicts[1].values())},
        "adjacency": torch.eye(2).to_sparse(),
    }
    (note,) = save_and_get_omissions({key: state_dicts[0], **other_entries}, state_dicts[0])
    assert_has_note([note], "tensors_skipped", ", ".join(other_entries))


@pytest.mark.parametrize("key", [None, "optimizer"])
def test_file_with_only_optimizer_state_is_identified(key):
    state = {index: {"exp_avg": torch.ones(2, 2), "exp_avg_sq": torch.ones(2, 2)} for index in range(2)}
    optimizer = {"state": state, "param_groups": [{"params": [0, 1]}]}
    torch.save({key: optimizer} if key else optimizer, "saved.pth")
    assert_error(run_cli_expecting_error("convert", "saved.pth"), "unsupported_format", "saved.pth", "optimizer")


def test_config_that_contains_a_tensor_is_read(tiny):
    torch.save(
        {"model": tiny.build_hf_model().state_dict(), "args": {"n_head": 4, "class_weights": torch.ones(2)}},
        "saved.pth",
    )
    assert_has_note(read_local_header(Path("saved.pth")).notes, "tensors_skipped", "args")
    with pytest.warns(UserWarning, match="args"):
        tiny.assert_same_logits(gpt2port.load("saved.pth"))


def test_training_state_is_not_treated_as_weights(tiny):
    model = tiny.build_hf_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.0)
    model(IDS, labels=IDS).loss.backward()
    optimizer.step()
    other_entries = {
        "model": {"name": "gpt2"},
        "adam": optimizer.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "generator": torch.get_rng_state(),
        "numpy": np.random.RandomState(0).get_state(),
        "best": torch.tensor(2.5),
        "train_losses": torch.ones(9),
        "loss_history": [torch.tensor(1.0), torch.tensor(0.5)],
        "criterion": torch.nn.CrossEntropyLoss(),
    }
    torch.save({**other_entries, "state_dict": model.state_dict()}, "saved.pth")
    container = read_local_header(Path("saved.pth"))
    assert_has_note(container.notes, "tensors_skipped", "train_losses")
    assert [key for key in other_entries if key != "model" and key in container.notes[0]] == ["train_losses"]
    assert {"adam", "optimizer_states.0"} <= container.optimizers.keys()
    assert container.metadata.keys() == other_entries.keys() - {"adam", "optimizer_states", "train_losses"}
    assert gpt2port.inspect("saved.pth").layout == "hf"
    tiny.assert_same_logits(gpt2port.load("saved.pth", n_head=4, from_layout="hf"))


@dataclasses.dataclass
class Config:
    n_head: int
    inner: object = None


@dataclasses.dataclass(slots=True)
class SlotsConfig:
    n_head: int


class AttributeDict(dict):
    """As Lightning's."""


class OrderedDictSubclass(collections.OrderedDict):
    pass


class Activation(enum.Enum):
    GELU = "gelu"


@pytest.mark.parametrize("saver", ["zip", "before torch 1.6", "protocol 4", "protocol 5"])
def test_config_objects_become_plain_dicts_at_any_depth(tiny, saver):
    config_classes = [SlotsConfig, argparse.Namespace, types.SimpleNamespace, AttributeDict, OrderedDictSubclass]
    cyclic = Config(4)
    cyclic.inner = cyclic
    document = AttributeDict(
        nested=Config(np.int64(4), [config_class(n_head=4) for config_class in config_classes]),
        activation=Activation.GELU,
        directory=Path("ignored", "/runs", "./a"),
        cyclic=cyclic,
        hf=tiny.build_hf_model(activation_function="gelu").config,
    )
    SAVERS[saver]({"state_dict": tiny.build_nanogpt_state_dict(), "hyper_parameters": document}, "saved.ckpt")
    actual = json.loads(json.dumps(read_local_header(Path("saved.ckpt")).metadata["hyper_parameters"]))
    assert actual.pop("hf").items() >= {"n_head": 4, "activation_function": "gelu"}.items()
    assert actual == {
        "nested": {"n_head": 4, "inner": [{"n_head": 4}] * len(config_classes)},
        "activation": "gelu",
        "directory": "/runs/a",
        "cyclic": {"n_head": 4, "inner": None},
    }


@pytest.mark.parametrize("saver", ["zip", "protocol 4", "protocol 5"])
def test_numpy_arrays_are_read_in_any_order_of_axes(saver):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    arrays = {"c": values, "fortran": values.T, "mixed": values.transpose(1, 0, 2), "strided": values[:, :, ::2]}
    arrays["read-only"] = np.frombuffer(values.tobytes(), np.float32)
    SAVERS[saver](arrays, "saved.pth")
    actual = pth.load(Path("saved.pth"))
    assert {name: actual[name].to_numpy().tolist() for name in actual} == {
        name: arrays[name].tolist() for name in arrays
    }


def build_entry(start, end, shape=(2,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    "header",
    [
        {"a": build_entry(0, 8), "b": build_entry(8, 16)},
        {"b": build_entry(8, 16), "a": build_entry(0, 8, [8], "F8_E4M3"), "c": build_entry(8, 8, [0, 4])},
        {"a": build_entry(0, 8), "b": build_entry(4, 12), "c": build_entry(12, 16, [])},
        {"a": build_entry(0, 4, [1]), "b": build_entry(8, 16)},
        {"a": build_entry(0, 8)},
        {"a": build_entry(0, 24, [6])},
        {"a": build_entry(0, 16, [3])},
        {"a": build_entry(0, 16, [-2, -2])},
        {"a": build_entry(0, 16, [4.0])},
        {"a": build_entry(0, 16, [4], "F33")},
        {"a": build_entry(0, 16, [4]), "b": None},
        {"a": build_entry(0, 16, [4]), "__metadata__": {"step": 1}},
    ],
)
def test_safetensors_header_is_rejected_exactly_where_the_library_rejects_it(header):
    text = json.dumps(header).encode()
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(16))
    try:
        names = safetensors.safe_open("a.safetensors", "numpy").keys()
    except safetensors.SafetensorError:
        assert_error(run_cli_expecting_error("inspect", "a.safetensors"), "corrupt_file", "a.safetensors")
    else:
        assert sorted(read_local_header(Path("a.safetensors")).tensors) == sorted(names)


def sort_header_keys(path, reverse):
    """Rewrite a safetensors header with the same entries and length, in another order."""
    data = Path(path).read_bytes()
    length = int.from_bytes(data[:8], "little")
    header = dict(sorted(json.loads(data[8 : 8 + length]).items(), reverse=reverse))
    text = json.dumps(header, separators=(",", ":")).encode().ljust(length)
    Path("sorted.safetensors").write_bytes(data[:8] + text + data[8 + length :])
    return Path("sorted.safetensors")


@pytest.mark.quick
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("directory", ["record-1", "settings-1"])
def test_order_of_safetensors_header_keys_is_irrelevant(directory, reverse):
    stored = Path(__file__).parents[1] / "data" / directory / "model.safetensors"
    path = sort_header_keys(stored, reverse)
    assert list(read_local_header(path).tensors) == list(read_local_header(stored).tensors)
    flip_bit(path, path.stat().st_size - 4)
    assert_error(run_cli_expecting_error("convert", path, "--no-verify"), "corrupt_file", "checksum")


@pytest.mark.quick
def test_file_resaved_by_the_library_is_not_reported_as_corrupt():
    for length in range(1, 65):  # of the name, so that the header ends at every offset within its padding
        name, path = "w" * length, Path("original.safetensors")
        contents = Contents({name: InMemoryTensor(np.ones(3, "f4"))}, conversion_metadata=ConversionMetadata("any", {}))
        get_output_format("safetensors").write(path, contents, lambda count: None)
        assert read_local_header(path).checksums
        with safetensors.safe_open(path, "pt") as file:
            safetensors.torch.save_file({name: torch.zeros(3)}, "resaved.safetensors", file.metadata())
        resaved = read_local_header(Path("resaved.safetensors"))
        assert resaved.stale_checksums and resaved.tensors[name].is_zero()
