"""A cast reports its KL divergence, and a quantized file passes only against its source."""

import json
import subprocess
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, expect_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.source_loader import load_checkpoint
from models import TinyGPT2

WIDE = TinyGPT2(n_embd=256, n_vocab=96, n_ctx=32)  # llama.cpp's K types take rows of 256


def save_model(name, change=lambda model: None):
    model = WIDE.build_hf_model()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(0.15 if parameter.dim() > 1 else 1)  # or a small change would flip every prediction
        change(model.transformer)
    model.save_pretrained(name)
    return WIDE.save_character_tokenizer(name)


def run_llama_quantize(source, ggml_type):
    gpt2port.convert(source, "float.gguf", verify=False, force=True)
    subprocess.run(
        [peers.require_program("llama-quantize"), "float.gguf", "small.gguf", ggml_type],
        check=True,
        capture_output=True,
    )
    return "small.gguf"


def get_source_check(report):
    return next(check for check in report.checks if check.name == "source")


@pytest.mark.quick
def test_a_cast_reports_kl_and_agreement_and_a_plain_copy_does_not():
    coarse = json.loads(
        run_cli("convert", save_model("source"), "-o", "coarse.pth", "--dtype", "bfloat16", "--json").stdout
    )
    fine = gpt2port.convert("source", "fine.pth", dtype="float16")
    assert 0 < 10 * fine.kl < coarse["kl"] < 0.01 and 0.9 < coarse["top1"] <= 1  # three more bits
    assert f"KL {fine.kl:.2g}" in str(fine) and "512 tokens of the source's own samples" in str(fine)
    assert gpt2port.convert("source", "copy.pth").kl is None


@pytest.mark.quick
def test_a_cast_classifier_is_compared_over_its_classes(tiny):
    tiny.build_hf_model("GPT2ForSequenceClassification").save_pretrained("classifier")
    assert 0 < gpt2port.convert("classifier", "half", to="hf", dtype="bfloat16").kl < 0.01


@pytest.mark.parametrize("ggml_type", ["Q4_K_M", "Q4_0", "Q6_K", "IQ4_XS"])
def test_llama_quantizes_file_passes_with_a_kl(ggml_type):
    report = gpt2port.verify(run_llama_quantize(save_model("source"), ggml_type), against="source")
    assert report.ok and report.kl > 0 and get_source_check(report).code == "kl_within_limit"


def test_a_bit_identical_quantized_file_is_reported_as_a_match():
    report = gpt2port.verify(run_llama_quantize(save_model("source"), "Q8_0"), against="source")
    assert report.ok and report.kl > 0 and get_source_check(report).code == "source_match"


def transpose_a_matrix(transformer):
    transformer.h[0].attn.c_proj.weight.copy_(transformer.h[0].attn.c_proj.weight.T.clone())


def fine_tune_slightly(transformer):
    transformer.h[1].mlp.c_fc.bias.add_(0.01)
    transformer.wpe.weight.mul_(1.01)


def add_less_than_rounding(transformer):
    transformer.h[1].mlp.c_fc.weight.add_(3e-4)


def scale_the_matrices(transformer):
    for parameter in transformer.h.parameters():
        parameter.mul_(1.5 if parameter.dim() > 1 else 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(add_less_than_rounding, "c_fc/w"), (transpose_a_matrix, "c_proj/w"), (fine_tune_slightly, "c_fc/b")],
)
def test_a_quantized_file_of_other_weights_fails(change, cause):
    report = gpt2port.verify(run_llama_quantize(save_model("other", change), "Q4_K_M"), against=save_model("source"))
    assert not report.ok and cause in get_source_check(report).detail


@pytest.mark.parametrize(("change", "status"), [(lambda transformer: None, "skipped"), (scale_the_matrices, "failed")])
def test_a_quantized_file_without_metadata_is_verified_by_its_kl_alone(change, status):
    path = Path(run_llama_quantize(save_model("other", change), "Q4_K_M"))
    path.write_bytes(path.read_bytes().replace(b"gpt2port.record", b"another.program"))
    report = gpt2port.verify(path, against=save_model("source"))
    assert get_source_check(report).status == status and report.kl > 0


@pytest.mark.quick
@pytest.mark.parametrize("calibrate", [None, "none"])
def test_a_quantized_file_and_its_copies_pass_only_against_its_source(calibrate):
    gpt2port.convert(save_model("source"), "small.gguf", dtype="q8_0", calibrate=calibrate, verify=False)
    gpt2port.convert("small.gguf", "copy.pth", verify=False)
    gpt2port.convert("source", "source.pth", verify=False)
    save_model("other", add_less_than_rounding)
    for output in ("small.gguf", "copy.pth"):
        assert get_source_check(gpt2port.verify(output, against="source.pth")).status == "passed"
        check = get_source_check(gpt2port.verify(output, against="other"))
        assert check.status == "failed" and "in model/h1/mlp/c_fc/w," in check.detail


def test_the_digest_allows_for_a_16_bit_intermediate_file():
    gpt2port.convert(save_model("source"), "half.gguf", dtype="float16", verify=False)
    gpt2port.convert("half.gguf", "small.gguf", dtype="q4", verify=False)
    subprocess.run(
        [peers.require_program("llama-quantize"), "half.gguf", "k.gguf", "Q4_K_M"], check=True, capture_output=True
    )
    for output in ("small.gguf", "k.gguf"):
        assert get_source_check(gpt2port.verify(output, against="source")).status == "passed"


def test_a_calibration_that_increases_kl_fails_verification(monkeypatch):
    assert "passed   calibrated" in str(gpt2port.convert(save_model("source"), "good.gguf", dtype="q8_0"))
    from gpt2port.quantization import layerwise

    quantize = layerwise.quantize_model
    other = load_checkpoint(save_model("other", lambda model: model.ln_f.weight.mul_(-1)), {})
    monkeypatch.setattr(layerwise, "quantize_model", lambda model, *rest: quantize(other, *rest))
    error = run_cli_expecting_error("convert", "source", "-o", "bad.gguf", "--dtype", "q8_0")
    assert_error(error, "verification_failed", "failed   calibrated", "--calibrate")


def test_a_file_with_llama_cpps_gelu_is_verified_by_its_kl():
    gpt2port.convert(save_model("source"), "exact", to="hf", activation="exact")
    gpt2port.convert("exact", "small.gguf", dtype="q4", activation="tanh", calibrate="none")
    assert gpt2port.verify("small.gguf", against="exact").ok


def test_a_files_name_is_not_scored_as_text():
    Path("text.txt").write_text("Some text")
    with expect_error("invalid_option", "text.txt", "Path"):
        gpt2port.evaluate(save_model("source"), "text.txt")
