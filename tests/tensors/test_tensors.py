"""Lazy tensors match NumPy and torch, however they are partitioned into regions."""

import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from assertions import expect_error
from gpt2port.tensors import Checksum, File, InMemoryTensor, StoredTensor, concatenate, dtypes, lazy, stored
from gpt2port.tensors.torch_bridge import to_numpy

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("seed", range(40))
def test_any_chain_of_operations_equals_numpys(seed, monkeypatch):
    monkeypatch.setattr(lazy, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(stored, "WINDOW_BYTES", 1000)
    monkeypatch.setattr(stored, "_CHUNK_BYTES", 500)
    rng = np.random.default_rng(seed)
    expected = rng.standard_normal((1, *rng.integers(2, 50, 2)), np.float32)
    Path("data").write_bytes(b"odd" + expected.tobytes())
    tensor = StoredTensor(File(Path("data")), 3, expected.shape, "float32")
    for step in rng.integers(3, size=5):
        axis = int(rng.integers(1, 3))
        if step == 0:
            tensor, expected = tensor.squeeze(0).transpose().unsqueeze(0), expected.swapaxes(1, 2)
        elif step == 1:
            tensor, expected = concatenate([tensor, tensor], axis), np.concatenate([expected, expected], axis)
        else:
            start = int(rng.integers(expected.shape[axis]))
            tensor, expected = (
                tensor.slice_axis(axis, start, expected.shape[axis]),
                np.split(expected, [start], axis)[1],
            )
    assert b"".join(block.tobytes() for block in tensor.iter_blocks()) == expected.tobytes()
    assert b"".join(tensor.view(region).tobytes() for region in tensor.iter_regions(300)) == expected.tobytes()
    np.testing.assert_array_equal(tensor.to_numpy(), expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_casts_round_as_torch_does(dtype):
    bits = np.random.default_rng(0).integers(1 << 32, size=400_000, dtype=np.uint32)
    ties = np.concatenate([bits & 0xFFFF0000 | 0x8000, bits & 0xFFFFE000 | 0x1000])
    values = np.concatenate([bits, ties]).view(np.float32)
    values = values[np.isfinite(values)]
    half_precision = torch.from_numpy(values).to(getattr(torch, dtype))
    assert dtypes.cast(values, "float32", dtype).tobytes() == to_numpy(half_precision).tobytes()
    assert dtypes.cast(to_numpy(half_precision), dtype, "float32").tobytes() == half_precision.float().numpy().tobytes()


@pytest.mark.parametrize("dtype", dtypes.FLOAT_DTYPES)
def test_only_nan_and_infinity_are_not_finite(dtype):
    torch_dtype = getattr(torch, dtype)
    for value in [
        0.0,
        -0.0,
        torch.finfo(torch_dtype).max,
        torch.finfo(torch_dtype).min,
        np.nan,
        -np.nan,
        np.inf,
        -np.inf,
    ]:
        assert dtypes.is_finite(to_numpy(torch.tensor([1, value, -1], dtype=torch_dtype)), dtype) == np.isfinite(value)


def test_equality_is_bitwise():
    assert not InMemoryTensor(np.float32([0.0])).equals(InMemoryTensor(np.float32([-0.0])))
    assert InMemoryTensor(np.float32([0.5])).equals(InMemoryTensor(np.float16([0.5])))


def test_file_modified_after_its_header_was_read_is_rejected():
    Path("data").write_bytes(bytes(16))
    tensor = StoredTensor(File(Path("data")), 0, [4], "float32")
    Path("data").write_bytes(bytes(20))
    with expect_error("resource_error", "data"):
        tensor.to_numpy()


def test_a_view_keeps_its_values_when_the_file_shrinks():
    values = np.arange(100_000, dtype=np.float32)
    values.tofile("data")
    view = StoredTensor(File(Path("data")), 0, values.shape, "float32").view_all()
    os.truncate("data", 0)
    np.testing.assert_array_equal(view, values)


@pytest.mark.parametrize("new_size", [0, 3 << 20], ids=["truncated", "overwritten"])
def test_file_modified_during_a_read_is_rejected(new_size):
    Path("data").write_bytes(bytes(3 << 20))
    os.utime("data", (1, 1))

    def compute_crc_and_overwrite(chunk, crc):
        Path("data").write_bytes(bytes(new_size))
        return zlib.crc32(chunk, crc)

    file = File(Path("data"))
    checksum = Checksum(file, 0, file.size, zlib.crc32(bytes(file.size)), "w", compute_crc_and_overwrite)
    with expect_error("resource_error", "data"):
        StoredTensor(file, 0, [file.size // 4], "float32", checksum).view_all()


@pytest.mark.parametrize("rows", [(0, 1000), (3, 5)], ids=["whole", "a part"])
def test_checksum_is_verified_before_any_value_is_returned(rows):
    values = np.random.default_rng(0).standard_normal((1000, 300), np.float32)
    values.tofile("data")
    file = File(Path("data"))

    def read_rows(expected_crc):
        tensor = StoredTensor(file, 0, values.shape, "float32", Checksum(file, 0, file.size, expected_crc, "wte"))
        return tensor.slice_axis(0, *rows).view_all()

    np.testing.assert_array_equal(read_rows(zlib.crc32(values)), values[slice(*rows)])
    with expect_error("corrupt_file", "data", "wte", "CRC"):
        read_rows(zlib.crc32(values) ^ 1)
