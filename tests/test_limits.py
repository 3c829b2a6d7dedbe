"""Inputs that declare excessive sizes are rejected within memory and CPU limits."""

import itertools
import json
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import gpt2port
import tokenizer_zoo
from assertions import assert_contains_values, assert_error, expect_error
from commands import run_cli_expecting_error, spawn_cli
from gpt2port.formats.bundle import index_file
from gpt2port.formats.bundle.index_file import BundleEntry
from gpt2port.utils import limits
from models import TinyGPT2

RESOURCE_LIMIT_CODE = """
import os, resource
os.environ["OPENBLAS_NUM_THREADS"] = "1"
resource.setrlimit(resource.RLIMIT_DATA, ({megabytes} << 20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
"""


def encode_index(entries):
    return index_file.encode_table(
        [(b"", index_file.HEADER), *((name.encode(), entry.encode()) for name, entry in entries.items())]
    )


def generate_oversized_headers():
    scalar, out_of_range_name = BundleEntry(1, (1,), 0, 0, 4, 0), "model/h99999999/ln_1/g"
    yield "a.safetensors", struct.pack("<Q", 1 << 40) + b'{"a"', "67,108,864"
    yield "a.safetensors", struct.pack("<Q", 1 << 20) + b'{"a"', "truncated"
    yield "a.gguf", b"GGUF" + struct.pack("<IQQ", 3, 1 << 50, 0), "100,000"
    yield "a.gguf", b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 1 << 40), f"{1 << 40:,}"
    yield "a.bin", struct.pack("<8i992x", 20240326, 3, 8, 8, 1 << 30, 1, 8, 8), "2,048"
    yield "a.bin", struct.pack("<8i992x", 20240326, 3, 8, 1 << 30, 2, 1, 1 << 30, 1 << 30), "truncated"
    yield "a.index", encode_index({"model/wte": BundleEntry(1, (1 << 30, 1 << 20), 0, 0, 1 << 52, 0)}), "truncated"
    yield "a.index", encode_index({out_of_range_name: scalar, "model/wte": scalar}), "2,048"
    yield "a.index", encode_index({f"v{n:06}": scalar for n in range(100_002)}), "100,000"


@pytest.mark.skipif(sys.platform != "linux", reason="resource limits")
@pytest.mark.parametrize(
    ("name", "data", "expected_value"),
    list(generate_oversized_headers()),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_oversized_header_is_rejected_within_resource_limits(name, data, expected_value):
    Path(name).write_bytes(data)
    Path("a.data-00000-of-00001").write_bytes(bytes(4))
    process = spawn_cli("convert", name, setup_code=RESOURCE_LIMIT_CODE.format(megabytes=300))
    stderr = process.communicate()[1]
    assert process.returncode == 1 and "Traceback" not in stderr
    assert_contains_values(stderr, expected_value)


@pytest.mark.quick
def test_pth_with_expanded_tensor_or_zip_bomb_is_rejected():
    torch.save({"tok_emb.weight": torch.ones(1).expand(1 << 20, 1 << 20)}, "expanded.pth")
    with expect_error("limit_exceeded", "tok_emb.weight", 1 << 40):
        gpt2port.inspect("expanded.pth")
    with zipfile.ZipFile("bomb.pth", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(65 << 20))
    with expect_error("limit_exceeded", "bomb.pth", 64 << 20):
        gpt2port.inspect("bomb.pth")


@pytest.mark.skipif(sys.platform != "linux", reason="resource limits")
def test_a_file_larger_than_the_address_space_is_inspected():
    size = 8 << 30
    header = json.dumps({"w": {"dtype": "F32", "shape": [size // 4], "data_offsets": [0, size]}}).encode()
    with Path("huge.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + size)
    process = spawn_cli(
        "inspect",
        "--tensors",
        "huge.safetensors",
        setup_code=RESOURCE_LIMIT_CODE.format(megabytes=3000).replace("DATA", "AS"),
    )
    assert f"[{size // 4}]" in process.communicate()[0]


def test_pickle_bomb_is_rejected():
    nested = [0.5] * 1000
    for _ in range(30):
        nested = [nested, nested]
    torch.save({"model": {"w": torch.ones(2)}, "nest": nested}, "nested.pth")
    with expect_error("limit_exceeded", "nested.pth"):
        gpt2port.inspect("nested.pth")
    Path("memo.pth").write_bytes(pickle.PROTO + b"\x02" + pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x0f.")
    with expect_error("corrupt_file", "memo.pth"):
        gpt2port.inspect("memo.pth")


def test_excessive_extra_ids_is_rejected(tiny):
    tokenizer_zoo.save_tokenizer("t5", tiny.save_hf("model"))
    Path("model/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 2**31}))
    with expect_error("tokenizer_error", "extra_ids", 10_000):
        gpt2port.load_tokenizer("model")


def test_excessive_num_beams_is_rejected(tiny):
    model = gpt2port.GPTModel(tiny.cfg)
    assert gpt2port.generate(model, [[1]], 2, num_beams=256).shape == (1, 3)
    with expect_error("limit_exceeded", 256, 257):
        gpt2port.generate(model, [[1]], 2, num_beams=257)


@pytest.mark.quick
def test_oversized_prompts_are_rejected():
    limits.validate_prompt_length("x" * 500_000)
    with expect_error("limit_exceeded", 500_000, 500_001):
        limits.validate_prompt_length("x" * 500_001)
    assert limits.join_prompt_chunks(["a\n", "b"], "prompts.txt") == "a\nb"
    with expect_error("limit_exceeded", "prompts.txt", 16_000_000):
        limits.join_prompt_chunks(itertools.repeat("x\n" * 1000), "prompts.txt")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_out_of_memory_raises_resource_error(tf_directory, monkeypatch, allocate):
    monkeypatch.setattr("gpt2port.tensors.File.read_range", lambda *arguments: allocate(1 << 58))
    monkeypatch.setattr("gpt2port.tensors.Checksum.read_range", lambda *arguments: allocate(1 << 58))
    assert_error(run_cli_expecting_error("convert", tf_directory), "resource_error", "memory")


def test_a_deep_model_is_within_the_limits():
    report = gpt2port.convert(TinyGPT2(n_layer=120, n_embd=8, n_head=2).save_tf("deep"), "out.safetensors")
    assert report.verified and report.tensors == 120 * 17 + 5
