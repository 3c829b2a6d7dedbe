"""TensorFlow's bundle format, against TensorFlow."""

import struct
from pathlib import Path

import numpy as np
import pytest

import gpt2port
import peers
from assertions import assert_error, assert_has_note
from commands import flip_bit, run_cli, run_cli_expecting_error
from gpt2port.formats import bundle
from gpt2port.formats.bundle import index_file
from gpt2port.formats.container import Contents
from gpt2port.formats.protobuf import encode_varint, read_varint
from gpt2port.tensors import InMemoryTensor
from gpt2port.tensors.stored import CRC32C
from gpt2port.utils.notes import Note, filter_notes
from models import save_bundle


@pytest.mark.parametrize(("seed", "count"), [(0, 1), (1, 16), (2, 17), (3, 300), (4, 9000)])
def test_bundle_is_byte_identical_to_tensorflows_and_reads_back(seed, count):
    random = np.random.default_rng(seed)
    names = [f"scope{random.integers(5)}/{random.bytes(random.integers(1, 20)).hex()}/é{n}" for n in range(count)]
    arrays = {
        name: np.asarray(
            random.standard_normal(random.integers(0, 4, random.integers(4))), random.choice(["f2", "f4", "f8"])
        )
        for name in sorted(names)
    }
    save_bundle("expected", arrays)
    bundle.write(
        Path("actual"), Contents({name: InMemoryTensor(array) for name, array in arrays.items()}), lambda count: None
    )

    assert (Path("expected.index").stat().st_size > 256 << 10) == (count == 9000)  # then it has several blocks
    for suffix in (".index", ".data-00000-of-00001"):
        assert Path(f"actual{suffix}").read_bytes() == Path(f"expected{suffix}").read_bytes()
    tensors = bundle.read(Path("expected")).tensors
    assert tensors.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(tensors[name].to_numpy(), array, strict=True)


def test_flipped_bit_anywhere_in_the_index_is_rejected_or_harmless(tf_directory, tiny):
    index_path = tf_directory / "model.ckpt.index"
    original, harmless_count = index_path.read_bytes(), 0
    for offset in range(len(original)):
        flip_bit(index_path, offset, offset % 8)
        try:
            tensors = bundle.read(tf_directory / "model.ckpt").tensors
        except gpt2port.Gpt2PortError:
            pass
        else:
            harmless_count += 1
            assert all(np.array_equal(tensors[name].to_numpy(), array) for name, array in tiny.variables.items())
        index_path.write_bytes(original)
    assert harmless_count < 60  # the footer's padding, and the empty block that nothing reads


def test_tensorflow_reader_gives_the_same_output(tf_directory):
    run_cli("convert", tf_directory, "-o", "actual.safetensors")
    report = gpt2port.convert(tf_directory, "expected.safetensors", reader="tensorflow")
    assert_has_note(filter_notes(report.notes, Note), "read_by_tensorflow")
    assert Path("actual.safetensors").read_bytes() == Path("expected.safetensors").read_bytes()


def test_partitioned_variables_require_the_tensorflow_reader(tf_directory, tiny):
    tf = peers.require_module("tensorflow")
    unpartitioned = {name: array for name, array in tiny.variables.items() if name != "model/wte"}
    wte = tiny.variables["model/wte"]
    tf.raw_ops.SaveV2(
        prefix=str(tf_directory / "model.ckpt"),
        tensor_names=[*unpartitioned, "model/wte", "model/wte"],
        shape_and_slices=[""] * len(unpartitioned) + ["101 32 0,50:-", "101 32 50,51:-"],
        tensors=[*unpartitioned.values(), wte[:50], wte[50:]],
    )
    assert_error(
        run_cli_expecting_error("convert", tf_directory), "unsupported_format", "partitioned", "--reader tensorflow"
    )
    tiny.assert_same_logits(gpt2port.load(tf_directory, reader="tensorflow"))


def test_compressed_index_requires_the_tensorflow_reader(tf_directory, tiny):
    index_path = tf_directory / "model.ckpt.index"
    data = index_path.read_bytes()
    uncompressed = data[: read_varint(data, len(data) - 48)[0] - 5]  # the data block ends where the meta block starts
    snappy = (
        encode_varint(len(uncompressed)) + b"\xf4" + struct.pack("<H", len(uncompressed) - 1) + uncompressed
    )  # one literal

    def encode_block(contents, compression):
        return contents + compression + struct.pack("<I", index_file.mask_crc(CRC32C(contents + compression, 0)))

    handle, restarts = b"\0" + encode_varint(len(snappy)), struct.pack("<II", 0, 1)
    index_block = bytes([0, 1, len(handle)]) + b"n" + handle + restarts
    footer = (
        encode_varint(len(snappy) + 5) + b"\x08" + encode_varint(len(snappy) + 18) + encode_varint(len(index_block))
    )
    index_path.write_bytes(
        encode_block(snappy, b"\1")
        + encode_block(restarts, b"\0")
        + encode_block(index_block, b"\0")
        + footer.ljust(40, b"\0")
        + index_file.MAGIC
    )
    assert_error(
        run_cli_expecting_error("convert", tf_directory), "unsupported_format", "compressed", "--reader tensorflow"
    )
    tiny.assert_same_logits(gpt2port.load(tf_directory, reader="tensorflow"))


def test_big_endian_bundle_is_rejected(tf_directory):
    index_path = tf_directory / "model.ckpt.index"
    (_, header), *entries = index_file.parse_table(index_path.read_bytes())
    index_path.write_bytes(index_file.encode_table([(b"", header + b"\x10\x01"), *entries]))
    assert_error(run_cli_expecting_error("convert", tf_directory), "unsupported_format", "big-endian")
