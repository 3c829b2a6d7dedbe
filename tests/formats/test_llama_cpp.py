"""GGUF files in llama.cpp and in the gguf package, and the files that those write."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli_expecting_error
from models import TinyGPT2, train_tokenizer

PROMPT = "Every effort moves you"


def run_llama_cpp(program, *arguments):
    command = [peers.require_program(f"llama-{program}"), *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", check=True, stdin=subprocess.DEVNULL
    ).stdout


def generate_with_llama_cpp(path, token_count, prompt=PROMPT):
    return run_llama_cpp("simple", "-m", path, "-n", token_count, prompt).strip()


def generate_with_gpt2port(source, token_count, prompt=PROMPT):
    tokenizer = gpt2port.load_tokenizer(source)
    return tokenizer.decode(
        gpt2port.generate(gpt2port.load(source), torch.tensor([tokenizer.encode(prompt)]), token_count)[0].tolist()
    ).strip()


def assert_proven(report):
    assert report.verified and "llama.cpp" in str(report.verification)


def tokenize_with_llama_cpp(path, text):
    return json.loads(run_llama_cpp("tokenize", "-m", path, "-p", text, "--ids", "--log-disable"))


@pytest.fixture(scope="module")
def real_gguf(real_124m, tmp_path_factory):
    """The real 124M in float32."""
    path = gpt2port.convert(real_124m, tmp_path_factory.mktemp("real") / "model.gguf", verify=False).path
    yield path
    path.unlink()


def test_llama_cpp_runs_the_real_model(real_gguf):
    expected = PROMPT + " forward.\n\nThe first step is to understand the importance of your work.\n\nThe second"
    assert generate_with_llama_cpp(real_gguf, 20) == generate_with_gpt2port(real_gguf, 20) == expected
    expected_ids = [162, 101, 94, 161, 252, 233, 30266, 225, 34932, 235, 32485, 40304]
    assert tokenize_with_llama_cpp(real_gguf, "模型权重 🙂 café") == expected_ids


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "q8_0"])
def test_llama_cpp_runs_each_uncalibrated_dtype(dtype):
    train_tokenizer(TinyGPT2(n_vocab=300, n_ctx=32, n_embd=64).save_hf("hf"))
    assert_proven(gpt2port.convert("hf", "out.gguf", dtype=dtype, calibrate="none", prove=True))


def test_q8_0_matches_that_of_llama_cpp(real_gguf):
    run_llama_cpp("quantize", real_gguf, "expected.gguf", "q8_0")
    report = gpt2port.inspect("expected.gguf")
    assert (report.dtype, report.release, report.tokenizer) == ("q8_0", None, "GPT-2's, 50,257 tokens")
    gpt2port.convert(real_gguf, "actual.gguf", dtype="q8_0", calibrate="none", verify=False)
    assert max(gpt2port.diff("actual.gguf", "expected.gguf").changes.values()) < 1e-3
    assert (
        generate_with_llama_cpp("actual.gguf", 4)
        == generate_with_gpt2port("expected.gguf", 4)
        == generate_with_llama_cpp("expected.gguf", 4)
        != PROMPT
    )


@pytest.mark.parametrize(("dtype", "is_tied"), [("q8_0", True), ("q4", False)])
def test_llama_cpp_runs_a_calibrated_file(dtype, is_tied):
    train_tokenizer(TinyGPT2(n_vocab=300, n_ctx=32, n_embd=96).save_hf("hf", tie_word_embeddings=is_tied))
    assert_proven(gpt2port.convert("hf", "out.gguf", dtype=dtype, prove=True))
    tensor_types = {tensor.tensor_type.name for tensor in peers.require_module("gguf").GGUFReader("out.gguf").tensors}
    assert tensor_types == ({"F32", "Q8_0"} if dtype == "q8_0" else {"F32", "Q5_0", "IQ4_NL"})


@pytest.mark.parametrize(("n_layer", "n_vocab", "is_tied"), [(1, 300, True), (6, 3000, True), (9, 300, False)])
def test_q4_is_about_as_large_as_q4_k_m(n_layer, n_vocab, is_tied):
    train_tokenizer(TinyGPT2(n_vocab=n_vocab, n_embd=256, n_layer=n_layer).save_hf("hf", tie_word_embeddings=is_tied))
    gpt2port.convert("hf", "float32.gguf", verify=False)
    run_llama_cpp("quantize", "float32.gguf", "expected.gguf", "Q4_K_M")
    gpt2port.convert("hf", "actual.gguf", dtype="q4", calibrate="none", verify=False)
    assert 0.9 < Path("actual.gguf").stat().st_size / Path("expected.gguf").stat().st_size <= 1.04


@pytest.mark.parametrize("is_tied", [True, False])
def test_uncalibrated_q4_has_an_8_bit_lm_head_even_if_that_dominates_the_size(is_tied):
    train_tokenizer(TinyGPT2(n_vocab=9000).save_hf("hf", tie_word_embeddings=is_tied))
    gpt2port.convert("hf", "out.gguf", dtype="q4", calibrate="none", verify=False)
    types = {
        tensor.name: tensor.tensor_type.name for tensor in peers.require_module("gguf").GGUFReader("out.gguf").tensors
    }
    assert types["token_embd.weight" if is_tied else "output.weight"] == "Q8_0"


def test_head_dim_of_1_is_rejected_and_2_runs(tiny):
    tiny.save_character_tokenizer(tiny.save_hf("narrow", n_head=32))
    assert_error(run_cli_expecting_error("convert", "narrow", "-o", "out.gguf"), "incompatible_target", "head_dim", 32)
    train_tokenizer(TinyGPT2(n_vocab=300, n_head=16).save_hf("hf"))
    assert_proven(gpt2port.convert("hf", "out.gguf", prove=True))


def test_more_layers_than_llama_cpp_loads_are_rejected():
    model = TinyGPT2(n_embd=4, n_head=2, n_layer=513)
    model.save_character_tokenizer(model.save_hf("hf"))
    assert_error(run_cli_expecting_error("convert", "hf", "-o", "out.gguf"), "incompatible_target", 513, 512)


def test_uncalibrated_q4_kl_divergence_is_close_to_that_of_q4_k_m(real_gguf):
    run_llama_cpp("quantize", real_gguf, "expected.gguf", "Q4_K_M")
    gpt2port.convert(real_gguf, "actual.gguf", dtype="q4", calibrate="none", verify=False)
    actual_kl, expected_kl = (
        gpt2port.evaluate(path, against=real_gguf).kl for path in ("actual.gguf", "expected.gguf")
    )
    assert actual_kl < 1.5 * expected_kl


def test_llama_cpp_runs_a_retrained_tokenizer_an_untied_lm_head_and_another_intermediate_size():
    tiny = TinyGPT2(n_vocab=300, n_ctx=256, n_embd=64, n_head=2, seed=3)
    trained = train_tokenizer(tiny.save_hf("hf", tie_word_embeddings=False, n_inner=96, layer_norm_epsilon=0.3))
    gpt2port.convert("hf", "out.gguf")
    assert tokenize_with_llama_cpp("out.gguf", "the lazy 模型 fox") == trained.encode("the lazy 模型 fox").ids
    assert generate_with_llama_cpp("out.gguf", 6, "the quick") == generate_with_gpt2port("hf", 6, "the quick")


def test_split_file_is_rejected_with_the_merge_command(tiny):
    gpt2port.convert(tiny.save_character_tokenizer(tiny.save_hf("hf")), "float32.gguf")
    run_llama_cpp("gguf-split", "--split-max-tensors", 20, "float32.gguf", "part")
    assert_error(run_cli_expecting_error("convert", "part-00001-of-00002.gguf"), "unsupported_format", "--merge")
    run_llama_cpp("gguf-split", "--merge", "part-00001-of-00002.gguf", "joined.gguf")
    assert gpt2port.diff("float32.gguf", "joined.gguf").identical


def test_files_round_trip_through_the_gguf_package(tiny):
    gguf = peers.require_module("gguf")
    gpt2port.convert(tiny.save_character_tokenizer(tiny.save_hf("hf")), "actual.gguf", dtype="float16")
    reader = gguf.GGUFReader("actual.gguf")
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    np.testing.assert_array_equal(
        tensors["blk.1.ffn_up.weight"], tiny.variables["model/h1/mlp/c_fc/w"][0].T.astype("f2"), strict=True
    )
    np.testing.assert_array_equal(tensors["position_embd.weight"], tiny.variables["model/wpe"], strict=True)
    assert "output.weight" not in tensors and reader.fields["gpt2.attention.head_count"].contents() == 4

    writer = gguf.GGUFWriter("expected.gguf", "gpt2")
    writer.add_head_count(4)
    writer.add_layer_norm_eps(1e-5)
    writer.add_custom_alignment(128)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    assert gpt2port.diff("actual.gguf", "expected.gguf").identical
