"""The error for an unsupported source identifies it, and gives a next step that works."""

import argparse
import json
import re
import shlex
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import gpt2port
import peers
from assertions import assert_error, assert_has_note
from commands import run_cli, run_cli_expecting_error


def assert_identified(source, code, description, next_step):
    error = run_cli_expecting_error("convert", source)
    assert_error(error, code, description)
    _, advice = str(error).splitlines()
    assert next_step in advice


@pytest.mark.parametrize(("family", "description"), [("Llama", "llama"), ("Qwen2", "qwen2"), ("Qwen3", "qwen3")])
def test_other_architecture_is_identified_by_config_or_tensor_names(family, description):
    transformers = peers.require_module("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    model.save_pretrained("model")
    torch.save(model.state_dict(), "bare.pth")
    assert_identified("model", "unsupported_model", description, "convert_hf_to_gguf.py")
    assert_identified("bare.pth", "unsupported_model", family[:4], "convert_hf_to_gguf.py")


@pytest.mark.parametrize(
    ("chapter", "class_prefix", "description"), [("llama3", "Llama3", "Llama"), ("qwen3", "Qwen3", "Qwen 3")]
)
def test_llama_and_qwen_classes_of_the_book_are_identified(chapter, class_prefix, description):
    cfg = {"vocab_size": 50, "context_length": 8, "emb_dim": 16, "n_heads": 2, "n_layers": 1, "hidden_dim": 24}
    cfg |= {"n_kv_groups": 1, "rope_base": 1e4, "rope_freq": None, "dtype": torch.float32}
    model = getattr(peers.require_book_module(chapter), f"{class_prefix}Model")(cfg | {"head_dim": 8, "qk_norm": True})
    torch.save(model.state_dict(), "model.pth")
    assert_identified("model.pth", "unsupported_model", description, "convert_hf_to_gguf.py")


def test_megatron_directory_and_file_are_identified():
    layer = {"input_layernorm": (8,), "attention.query_key_value": (24, 8), "attention.dense": (8, 8)}
    layers = {f"layers.{n}.{name}.weight": torch.ones(shape) for n in (0, 1) for name, shape in layer.items()}
    model = {"embedding": {"word_embeddings": {"weight": torch.ones(40, 8)}}, "transformer": layers}
    file = Path("run/release/mp_rank_00/model_optim_rng.pt")
    file.parent.mkdir(parents=True)
    torch.save({"args": argparse.Namespace(num_layers=2), "model": {"language_model": model}}, file)
    Path("run/latest_checkpointed_iteration.txt").write_text("release")
    codes = dict.fromkeys(["run", "run/release"], "unsupported_format")
    for source, code in (codes | dict.fromkeys([file.parent, file], "unsupported_model")).items():
        assert_identified(source, code, "Megatron-LM", "convert_megatron_gpt2_checkpoint.py")


def test_mlx_weights_are_identified(tiny):
    weights = {
        name.replace("transformer.", "model."): t
        for name, t in tiny.build_nanogpt_state_dict().items()
        if "lm_head" not in name
    }
    Path("mlx").mkdir()
    save_file(weights, "mlx/model.safetensors", {"format": "mlx"})
    Path("mlx/config.json").write_text(json.dumps({"model_type": "gpt2"}))
    assert_identified("mlx", "layout_mismatch", "MLX", "--from")
    np.savez("weights.npz", **{name: tensor.numpy() for name, tensor in weights.items()})
    assert_identified("weights.npz", "unsupported_format", "NumPy", "safetensors")


@pytest.mark.quick
@pytest.mark.parametrize(
    ("signature", "description"),
    [
        (struct.pack("<2i", 20240527, 1), "training state"),
        (struct.pack("<2i", 20240327, 2), "debug state"),
        (struct.pack("<2i", 20240328, 2), "tokenizer"),
        (b"lmgg" + struct.pack("<i", 50257), "ggml"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
    ],
)
def test_other_formats_are_identified_by_signature(signature, description):
    Path("model.bin").write_bytes(signature + bytes(2000))
    assert_identified("model.bin", "unsupported_format", description, "model")


def test_renamed_tensorflow_files_are_identified(tf_directory):
    data = tf_directory / "model.ckpt.data-00000-of-00001"
    renamed = data.rename(tf_directory / "ckpt.pt")
    assert_identified(renamed, "unsupported_format", "TensorFlow", ".index")
    assert_identified(tf_directory / "model.ckpt", "corrupt_file", "ckpt.pt", data.name)
    renamed_index = (tf_directory / "model.ckpt.index").rename("weights.bin")
    assert_identified(renamed_index, "unsupported_format", "TensorFlow", "model.ckpt.index")


@pytest.mark.parametrize("suffixes", [(".00", ".01"), (".partaa", ".partab"), (".9", ".10"), ("_aa", "_ab")])
@pytest.mark.parametrize("layout", ["openai", "hf"])
def test_split_file_error_gives_a_command_that_joins_it(tiny, layout, suffixes):
    directory = (tiny.save_tf if layout == "openai" else tiny.save_hf)("my model")
    weights_path = max(directory.iterdir(), key=lambda path: path.stat().st_size)
    data = weights_path.read_bytes()
    weights_path.unlink()
    part_paths = [Path(f"{weights_path}{suffix}") for suffix in suffixes]
    for part_path, part in zip(part_paths, (data[:9999], data[9999:]), strict=True):
        part_path.write_bytes(part)
    for source in (directory, weights_path, *part_paths):
        assert_identified(source, "unsupported_format", 2, "cat ")
    command = re.search(r"\bcat .*", str(run_cli_expecting_error("convert", directory)))[0]
    subprocess.run(command, shell=True, check=True)
    tiny.assert_same_logits(gpt2port.load(directory))


def test_suggested_skip_patterns_convert_a_model_with_unexpected_tensors(tiny):
    extra_tensors = {"probe.weight": torch.ones(3, 32), "probe.bias": torch.ones(3)}
    extra_tensors |= {f"transformer.h.{n}.usage": torch.ones(4) for n in range(2)}
    torch.save(
        {"model": tiny.build_hf_model().state_dict() | extra_tensors, "config": {"activation_function": "gelu_new"}},
        "model.pth",
    )
    error = run_cli_expecting_error("convert", "model.pth", "--n-head", 4)
    skip_arguments = shlex.split(re.search(r"--skip .*'", str(error))[0])
    assert "probe.weight" in run_cli("convert", "model.pth", "-o", "out.pth", "--n-head", 4, *skip_arguments).stdout
    tiny.assert_same_logits(gpt2port.load("out.pth"))
    run_cli("verify", "out.pth", "--against", "model.pth", *skip_arguments)
    error = run_cli_expecting_error("convert", "model.pth", "--n-head", 4, "--skip", "probe.*")
    assert_error(error, "layout_mismatch", "usage")


def test_no_pattern_skips_a_weight(tiny):
    tiny.save_hf("model", tie_word_embeddings=False)
    expected = gpt2port.state_dict("model")
    actual = gpt2port.state_dict("model", skip="*")
    assert actual.keys() == expected.keys() and all(torch.equal(actual[name], expected[name]) for name in actual)


@pytest.mark.parametrize("options", [[], ["--from", "hf"], ["--from", "gptmodel"]])
def test_unknown_layout_error_is_short_and_suggests_class(tiny, options):
    state = tiny.build_hf_model().state_dict()
    torch.save({name.replace(".h.", ".blocks."): tensor for name, tensor in state.items()}, "model.pth")
    error = run_cli_expecting_error("convert", "model.pth", *options)
    assert_error(error, "layout_mismatch", "--class")
    assert ("--from" in str(error)) == (not options)
    assert len(str(error).splitlines()) <= 4


@pytest.mark.parametrize("names", [("gpt2.epoch_1", "gpt2.epoch_2"), ("model.pt.1000", "model.pt.2000")])
def test_numbered_checkpoints_are_not_treated_as_a_split_file(tiny, names):
    for name in names:
        torch.save(tiny.build_hf_model().state_dict(), name)
    for name in names:
        tiny.assert_same_logits(gpt2port.load(name, n_head=4, from_layout="hf"))


def test_trainer_auxiliary_files_are_not_models(tiny):
    Path("run/checkpoint-900").mkdir(parents=True)
    Path("run/checkpoint-1000").mkdir()
    assert_identified("run", "source_not_found", "Trainer", "checkpoint-1000")
    for name in ("weights.pth", "training_args.bin", "rng_state_0.pth"):
        torch.save(tiny.build_hf_model().state_dict() if name == "weights.pth" else {}, f"run/{name}")
    assert gpt2port.inspect("run").source == "run/weights.pth"


def test_skipping_a_classification_head_keeps_the_language_model_and_reports_unused_patterns(tiny):
    state = tiny.build_hf_model().transformer.state_dict() | {"score.weight": torch.ones(3, 32)}
    torch.save({"model": state, "config": {"activation_function": "gelu_new"}}, "model.pth")
    report = gpt2port.convert("model.pth", "out.pth", n_head=4, skip=["score.*", "nope"])
    tiny.assert_same_logits(gpt2port.load("out.pth"))
    assert_has_note(report.notes, "tensors_skipped", "score.weight")
    assert_has_note(report.notes, "skip_pattern_unused", 'skip="nope"')


def test_quantized_relu_gguf_is_unsupported(tiny):
    gpt2port.convert(tiny.save_character_tokenizer(tiny.save_hf("relu", activation_function="relu")), "model.gguf")
    subprocess.run([peers.require_program("llama-quantize"), "model.gguf", "small.gguf", "Q8_0"], check=True)
    assert_identified("small.gguf", "unsupported_model", "ReLU", "float32")
