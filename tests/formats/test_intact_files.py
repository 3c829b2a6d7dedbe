"""A file that its own library reads either opens, or is rejected with the real cause, never as corrupt."""

import re
import zipfile
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch.utils.serialization import config as serialization_config

import gpt2port
import peers
from assertions import assert_error
from commands import flip_bit_in_tensor, run_cli_expecting_error
from gpt2port.formats import hdf5, pth
from models import TinyGPT2

pytestmark = pytest.mark.quick


def test_pth_saved_without_crcs_opens(tiny):
    with serialization_config.patch({"save.compute_crc32": False}):
        torch.save(tiny.build_nanogpt_checkpoint(), "model.pth")
    assert zipfile.ZipFile("model.pth").getinfo("model/data.pkl").CRC == 0
    assert gpt2port.convert("model.pth", "out", to="hf").verified


def test_pth_with_crcs_is_still_checked(tiny):
    torch.save(tiny.build_nanogpt_checkpoint(), "model.pth")
    flip_bit_in_tensor("model.pth", tiny.variables["model/wpe"])
    assert_error(run_cli_expecting_error("convert", "model.pth", "out", "--to", "hf"), "corrupt_file", "checksum")


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.nn.LayerNorm, "torch.nn.modules.normalization.LayerNorm"),
        (torch.nn.GELU("tanh"), "torch.nn.modules.activation.GELU(approximate='tanh')"),
    ],
    ids=["class", "instance"],
)
def test_layer_without_parameters_in_a_config_is_read_as_its_name(tiny, tmp_path, value, expected, is_zip):
    checkpoint = {"state_dict": tiny.build_nanogpt_state_dict(), "hyper_parameters": {"layer": value}}
    torch.save(checkpoint, "model.pth", _use_new_zipfile_serialization=is_zip)
    assert pth.read(tmp_path / "model.pth").metadata == {"hyper_parameters": {"layer": expected}}


def test_values_that_pickle_rebuilds_by_a_call_are_accepted(tiny, tmp_path):
    values = [Decimal("0.1"), Fraction(1, 2), re.compile("bias"), torch.Generator()]
    torch.save({"model": tiny.build_nanogpt_state_dict(), "values": values}, "model.pth")
    assert pth.read(tmp_path / "model.pth").tensors.keys() == tiny.build_nanogpt_state_dict().keys()


@pytest.mark.parametrize(
    ("tensor", "values"),
    [(torch.ones([1] * 9), [9, 8]), (torch.ones(1).expand(10_000, 10_000), [100_000_000, 1 << 26])],
    ids=["axes", "expanded"],
)
def test_tensor_exceeding_a_limit_is_rejected_with_that_limit(tiny, tensor, values):
    torch.save(tiny.build_nanogpt_state_dict() | {"extra": tensor}, "model.pth")
    assert_error(run_cli_expecting_error("inspect", "model.pth"), "limit_exceeded", *values)


def test_flax_array_exceeding_the_axis_limit_is_rejected_with_that_limit(tmp_path):
    msgpack = peers.require_module("msgpack")
    array = msgpack.ExtType(1, msgpack.packb([[1] * 9, "float32", bytes(4)]))
    (tmp_path / "flax_model.msgpack").write_bytes(msgpack.packb({"transformer": {"kernel": array}}))
    assert_error(run_cli_expecting_error("inspect", "flax_model.msgpack"), "limit_exceeded", 9, 8)


def test_hdf5_dataset_may_have_two_names(tmp_path):
    with peers.require_module("h5py").File("tied.h5", "w") as file:
        file["embedding"] = np.arange(6, dtype=np.float32)
        file["head"] = file["embedding"]
    assert hdf5.read_datasets(tmp_path / "tied.h5")["head"].to_numpy().tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("architecture", ["book", "transformers"])
def test_tied_weight_that_save_model_stored_once_opens(tiny, architecture):
    model = tiny.build_hf_model() if architecture == "transformers" else tiny.build_book_model()
    if architecture == "book":
        model.out_head.weight = model.tok_emb.weight
    peers.require_module("safetensors.torch").save_model(model, "model.safetensors", {"embedding": "pos_emb.weight"})
    layout = "hf" if architecture == "transformers" else "gptmodel"
    actual = gpt2port.load("model.safetensors", n_head=tiny.n_head, from_layout=layout)(tiny.ids)
    expected = model(tiny.ids)
    torch.testing.assert_close(actual, getattr(expected, "logits", expected), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("suffixes", "cause"),
    [
        (["weight", "SCB"], "bitsandbytes"),
        (["weight", "weight.absmax", "weight.quant_state.bitsandbytes__nf4"], "bitsandbytes"),
        (["qweight", "qzeros", "scales"], "GPTQ"),
        (["weight", "weight_scale"], "quantized"),
    ],
)
def test_checkpoint_quantized_by_another_library_is_identified(suffixes, cause):
    state = TinyGPT2().build_hf_model().state_dict()
    matrix = state.pop("transformer.h.0.mlp.c_fc.weight").to(torch.int8)
    torch.save(state | {f"transformer.h.0.mlp.c_fc.{suffix}": matrix for suffix in suffixes}, "model.pth")
    error = run_cli_expecting_error("convert", "model.pth")
    assert_error(error, "unsupported_model", cause)
    assert "--class" not in str(error) and "--skip" not in str(error)


@pytest.mark.parametrize(
    ("extra", "is_nanochat"),
    [({}, True), ({"resid_lambdas": (2,)}, True), ({"transformer.wpe.weight": (16, 32)}, False)],
)
def test_nanochat_is_distinguished_from_a_gpt2_with_similar_names(extra, is_nanochat):
    shapes = {f"transformer.h.0.attn.c_{name}.weight": (32, 32) for name in ("q", "k", "v", "proj")}
    shapes |= {"transformer.wte.weight": (64, 32), "lm_head.weight": (64, 32)} | extra
    torch.save({name: torch.ones(shape) for name, shape in shapes.items()}, "model.pt")
    message = str(run_cli_expecting_error("convert", "model.pt"))
    assert ("nanochat" in message, "--class" in message) == (is_nanochat, not is_nanochat)
