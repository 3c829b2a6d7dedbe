"""A model whose table defines its own [variables] takes the same route through `convert` and `verify` as GPT-2."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import gpt2port
from assertions import expect_error
from commands import flip_bit_in_tensor

pytestmark = pytest.mark.quick

KERNEL = np.random.default_rng(0).normal(size=(4, 4)).astype("float32")
CHARACTERS = list("abcd")
TABLES = {"from_layout": "mlp.toml", "to": "mlp-torch.toml"}


@pytest.fixture(autouse=True)
def _source_files(tmp_path):
    (tmp_path / "mlp.toml").write_text('[variables]\n"net/dense{depth}/kernel" = ["n_wide", "n_wide"]\n')
    rule = '"net/dense{depth}/kernel" = { to = "layers.{depth}.weight", transpose = true }'
    (tmp_path / "mlp-torch.toml").write_text(f'extends = "mlp.toml"\n[rules]\n{rule}\n')
    save_file({"net/dense0/kernel": KERNEL}, tmp_path / "source.safetensors")


@pytest.mark.parametrize("output", ["output.safetensors", "output.pth"])
def test_output_keeps_tokenizer_and_reopens_without_options(output):
    report = gpt2port.convert("source.safetensors", output, tokenizer=CHARACTERS, **TABLES)
    assert [check.status for check in report.verification.checks] == ["passed", "passed"]
    assert gpt2port.load_tokenizer(output).encode("cab") == [2, 0, 1]
    assert gpt2port.inspect(output).config == {"n_wide": 4, "n_depth": 1}

    gpt2port.convert(output, "restored.safetensors", to="mlp.toml")
    np.testing.assert_array_equal(load_file("restored.safetensors")["net/dense0/kernel"], KERNEL)
    assert gpt2port.load_tokenizer("restored.safetensors").encode("cab") == [2, 0, 1]


def test_verify_detects_flipped_bit():
    gpt2port.convert("source.safetensors", "output.safetensors", **TABLES)
    assert gpt2port.verify("output.safetensors").ok
    flip_bit_in_tensor("output.safetensors", np.ascontiguousarray(KERNEL.T))
    assert not gpt2port.verify("output.safetensors").ok


def test_verify_against_compares_weights():
    gpt2port.convert("source.safetensors", "output.safetensors", **TABLES)
    save_file({"net/dense0/kernel": KERNEL.T.copy()}, "other.safetensors")
    assert gpt2port.verify("output.safetensors", against="source.safetensors", from_layout="mlp.toml").ok
    assert not gpt2port.verify("output.safetensors", against="other.safetensors", from_layout="mlp.toml").ok


def test_verify_without_checksums_requires_source():
    with expect_error("missing_option", "against="):
        gpt2port.verify("source.safetensors", from_layout="mlp.toml")


def test_missing_tokenizer_is_refused():
    with expect_error("tokenizer_error", "nonexistent"):
        gpt2port.convert("source.safetensors", "output.safetensors", tokenizer="nonexistent", **TABLES)
    assert not Path("output.safetensors").exists()


def test_model_is_not_run_or_converted_to_another_schema():
    gpt2port.convert("source.safetensors", "output.safetensors", **TABLES)
    with expect_error("unsupported_model", "mlp-torch.toml"):
        gpt2port.load("output.safetensors")
    with expect_error("incompatible_target", "mlp-torch.toml", "hf"):
        gpt2port.convert("output.safetensors", "directory", to="hf")


@pytest.mark.parametrize("options", [{}, {"from_layout": "hf"}, {"from_layout": "mlp.toml"}])
def test_gpt2_source_is_refused_before_download(server, options):
    with pytest.raises(gpt2port.Gpt2PortError) as caught:
        gpt2port.convert("124M", "output.safetensors", to="mlp-torch.toml", **options)
    assert caught.value.code == ("layout_mismatch" if options else "incompatible_target")
    assert server.log == []
