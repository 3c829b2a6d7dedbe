"""An output's metadata lists the operations on its weights, and quantized blocks are copied, not requantized."""

import dataclasses
import json
import subprocess
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from gpt2port.formats.conversion_metadata import CONFIG_KEYS
from gpt2port.model.config import ModelConfig
from models import TinyGPT2

K_QUANT_MODEL = TinyGPT2(n_embd=256, n_vocab=95, n_layer=1)  # llama.cpp's K types take rows of 256


def read_gguf(path):
    """Return the metadata, and each tensor's type and bytes, as the gguf package reads them."""
    reader = peers.require_module("gguf").GGUFReader(path)
    metadata = {key: reader.fields[key].contents() for key in ("gpt2port.record", "general.file_type")}
    return metadata, {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in reader.tensors}


def read_history(path):
    return json.loads(read_gguf(path)[0]["gpt2port.record"])["history"]


@pytest.mark.quick
def test_metadata_stores_every_config_field():
    assert set(CONFIG_KEYS) == {field.name for field in dataclasses.fields(ModelConfig)}


@pytest.mark.quick
def test_history_lists_rewrites_and_quantization_with_source_digest():
    tiny = TinyGPT2(n_vocab=95)
    source = tiny.save_character_tokenizer(tiny.save_hf("source", scale_attn_weights=False))
    gpt2port.convert(source, "small.gguf", dtype="q8_0", verify=False)
    rewrite, quantize = read_history("small.gguf")
    assert rewrite == {"operation": "rescale_queries", "source_layout": "hf", "attention_scales": [1.0, 1.0]}
    assert quantize.items() >= {"operation": "quantize", "dtype": "q8_0", "calibrated": True}.items()
    for name in ("model/wte", "model/h1/mlp/c_fc/w"):
        assert quantize["source_digest"][name] == f"{zlib.crc32(tiny.variables[name].tobytes()):08x}"

    gpt2port.convert(tiny.save_character_tokenizer(tiny.save_hf("plain")), "plain.gguf", verify=False)
    assert read_history("plain.gguf") == []


@pytest.mark.parametrize("quantization", ["q4", "q8_0", "Q4_K_M"])
def test_gguf_to_gguf_copies_quantized_blocks(quantization):
    tiny = K_QUANT_MODEL if quantization == "Q4_K_M" else TinyGPT2(n_vocab=95, n_layer=1)
    source = tiny.save_character_tokenizer(tiny.save_hf("source"))
    if quantization == "Q4_K_M":
        gpt2port.convert(source, "float.gguf", verify=False)
        command = [peers.require_program("llama-quantize"), "float.gguf", "small.gguf", quantization]
        subprocess.run(command, check=True, capture_output=True)
    else:
        gpt2port.convert(source, "small.gguf", dtype=quantization, verify=False)
    expected_metadata, expected_tensors = read_gguf("small.gguf")

    gpt2port.convert("small.gguf", "ollama", to="ollama", verify=False)
    same_dtype = None if quantization == "Q4_K_M" else quantization
    gpt2port.convert("small.gguf", "copy.gguf", dtype=same_dtype, prove=quantization == "Q4_K_M")
    for output in ("ollama/model.gguf", "copy.gguf"):
        metadata, tensors = read_gguf(output)
        assert tensors == expected_tensors
        assert metadata["general.file_type"] == expected_metadata["general.file_type"]
        assert [step["calibrated"] for step in read_history(output)] == [quantization != "Q4_K_M"]
    assert gpt2port.verify("copy.gguf", against="small.gguf").ok
    assert gpt2port.verify("copy.gguf", against=source).ok
    assert gpt2port.convert("small.gguf", "float32.gguf", dtype="float32", verify=False).dtype == "float32"
    assert gpt2port.verify("float32.gguf", against=source).ok


def test_vocabulary_padding_changes_neither_the_digest_nor_the_copied_blocks():
    tiny = TinyGPT2(n_vocab=104)
    model = tiny.build_hf_model()
    with torch.no_grad():
        model.transformer.wte.weight[95:] = 0
    model.save_pretrained("source")
    gpt2port.convert(
        tiny.save_character_tokenizer("source"), "padded.gguf", dtype="q8_0", keep_padding=True, verify=False
    )
    gpt2port.convert("padded.gguf", "trimmed.gguf")
    padded, trimmed = (read_gguf(path)[1]["token_embd.weight"][1] for path in ("padded.gguf", "trimmed.gguf"))
    assert np.array_equal(np.frombuffer(trimmed, "u1"), np.frombuffer(padded, "u1")[: 95 * 34])
    gpt2port.convert("source", "trimmed.pth", verify=False)
    assert gpt2port.verify("trimmed.gguf", against="trimmed.pth").ok


def test_history_survives_save_pretrained():
    tiny = TinyGPT2(n_vocab=95)
    source = tiny.save_character_tokenizer(tiny.save_hf("source"))
    gpt2port.convert(source, "small.gguf", dtype="q8_0", calibrate="none", verify=False)
    gpt2port.convert("small.gguf", "dequantized", to="hf", verify=False)
    peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("dequantized").save_pretrained("saved")
    steps = json.loads(Path("saved/config.json").read_text())["gpt2port.history"]
    assert steps[0].items() >= {"operation": "quantize", "dtype": "q8_0", "calibrated": False}.items()
