"""Calibrated quantization, on small models with outlier channels like GPT-2's."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note, expect_error, get_note_codes
from commands import run_cli, run_cli_expecting_error
from gpt2port.runtime.model import Block
from models import TinyGPT2, train_tokenizer

pytestmark = pytest.mark.quick

TINY = TinyGPT2(n_vocab=95, n_ctx=32, n_embd=64)
TEXT = "the quick brown fox\njumps over the lazy dog, café 模型\n"
CALIBRATE_COMMAND = ("convert", "hf", "-o", "out.gguf", "--dtype", "q4", "--calibrate", "text.txt")


@pytest.fixture(autouse=True)
def _small_calibration_batch(monkeypatch):
    monkeypatch.setattr("gpt2port.quantization.calibration_data.TOKEN_COUNT", 1024)


def save_model(tiny=TINY, **changes):
    model = tiny.build_hf_model(**changes)
    with torch.no_grad():
        for block in model.transformer.h:
            block.ln_2.weight[7] = 5
        model.transformer.ln_f.bias[5] = 60
        model.lm_head.weight[:, 5] = model.lm_head.weight[:, 5] / 100 - 0.3
    model.save_pretrained("hf")
    tiny.save_character_tokenizer("hf")
    return model


@pytest.fixture
def model_with_bpe():
    """A save_model model whose tokenizer can encode any text."""
    TinyGPT2(n_vocab=300, n_layer=1).save_hf("hf")
    train_tokenizer("hf")


def measure_kl(model, path):
    """Return KL(`model` || the file at `path`) on text that transformers samples from `model`."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(5)
        ids = torch.randint(model.config.vocab_size, (16, 1))
        ids = model.generate(ids, do_sample=True, top_k=0, max_length=model.config.n_positions)
        expected, actual = model(ids).logits.log_softmax(-1), gpt2port.load(path)(ids).log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def calibrate_on(data):
    Path("text.txt").write_bytes(data)
    report = gpt2port.convert("hf", "out.gguf", dtype="q4", calibrate="text.txt", verify=False, force=True)
    return Path("out.gguf").read_bytes(), report.notes


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("dtype", ["q8_0", "q4"])
def test_calibration_halves_the_kl_of_round_to_nearest_at_the_same_size(dtype, is_tied):
    model = save_model(tie_word_embeddings=is_tied)
    plain = gpt2port.convert("hf", "plain.gguf", dtype=dtype, calibrate="none")
    calibrated = gpt2port.convert("hf", "calibrated.gguf", dtype=dtype)
    assert plain.verified and calibrated.verified and plain.bytes == pytest.approx(calibrated.bytes, rel=0.01)
    assert measure_kl(model, "calibrated.gguf") < measure_kl(model, "plain.gguf") / 2
    calibration_codes = {"calibrated", "channels_equalized"}
    assert calibration_codes <= set(get_note_codes(calibrated.notes))
    assert not calibration_codes & set(get_note_codes(plain.notes))


def test_calibration_runs_the_bundled_blocks_one_at_a_time(monkeypatch):
    def record_forward(block, *args):
        blocks.add(block)
        loaded_counts.append(sum(not other.norm1.scale.is_meta for other in blocks))
        return forward(block, *args)

    blocks, loaded_counts, forward = set(), [], Block.forward
    monkeypatch.setattr(Block, "forward", record_forward)
    save_model()
    calibrate_on(b"the quick brown fox " * 60)
    assert loaded_counts == [1] * (2 * TINY.n_layer)


def test_uncalibrated_q8_0_matches_the_gguf_package():
    gguf = peers.require_module("gguf")
    model = save_model()
    gpt2port.convert("hf", "out.gguf", dtype="q8_0", calibrate="none", verify=False)
    stored = {tensor.name: tensor.data for tensor in gguf.GGUFReader("out.gguf").tensors}
    expected = gguf.quantize(model.lm_head.weight.detach().numpy(), gguf.GGMLQuantizationType.Q8_0)
    np.testing.assert_array_equal(stored["token_embd.weight"], expected)


def test_calibration_is_deterministic_and_preserves_weights_and_rng_state():
    model = save_model()
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = torch.get_rng_state(), random.getstate()
        with torch.autocast("cpu", enabled=seed == 2):
            gpt2port.save(model, f"{seed}.gguf", dtype="q4", tokenizer="hf")
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()
    assert Path("1.gguf").read_bytes() == Path("2.gguf").read_bytes()
    assert all(torch.equal(tensor, weights[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    "tiny", [TinyGPT2(n_vocab=8, n_ctx=2, n_layer=1), TinyGPT2(n_vocab=40, n_ctx=1500, n_embd=96, n_layer=1)], ids=str
)
def test_unusual_sizes_calibrate(tiny):
    model = save_model(tiny, n_inner=288)
    gpt2port.convert("hf", "out.gguf", dtype="q8_0")
    ids = tiny.ids
    expected, actual = model(ids).logits.softmax(-1), gpt2port.load("out.gguf")(ids).softmax(-1)
    assert (expected - actual).abs().mean() < 0.005


def test_inactive_channels_and_a_zero_block_calibrate():
    model = save_model()
    with torch.no_grad():
        for parameter in model.transformer.h[0].parameters():
            parameter.zero_()
        model.transformer.h[1].ln_1.weight[:40] = 0
        model.transformer.wte.weight[:, :3] = 0
    model.save_pretrained("hf")
    gpt2port.convert("hf", "out.gguf", dtype="q8_0")
    assert measure_kl(model, "out.gguf") < 2e-3


def test_vocabulary_padding_remains_zero():
    model = save_model(TinyGPT2(n_vocab=128))
    with torch.no_grad():
        model.transformer.wte.weight[95:] = 0
    model.save_pretrained("hf")
    gpt2port.convert("hf", "out.gguf", dtype="q4", keep_padding=True)
    embedding = gpt2port.load("out.gguf").tok_emb.weight
    assert len(embedding) == 128 and not embedding[95:].any()


@pytest.mark.parametrize(
    ("weight", "value"), [(float("nan"), "NaN"), (1e12, "--dtype bfloat16"), (1e30, "--calibrate none")]
)
def test_unrepresentable_weight_is_rejected(weight, value):
    model = save_model()
    with torch.no_grad():
        model.transformer.h[1].mlp.c_proj.weight[0, 0] = weight
    model.save_pretrained("hf")
    Path("text.txt").write_text("the quick brown fox " * 60)
    assert_error(run_cli_expecting_error(*CALIBRATE_COMMAND), "non_finite_value", value)


@pytest.mark.usefixtures("model_with_bpe")
def test_output_depends_on_the_text_but_not_its_encoding():
    text = TEXT * 100
    expected, notes = calibrate_on(text.encode())
    assert_has_note(notes, "calibrated", 1024, "text.txt")
    assert calibrate_on(text.replace("\n", "\r\n").encode("utf-8-sig"))[0] == expected
    assert calibrate_on(text.upper().encode())[0] != expected


@pytest.mark.usefixtures("model_with_bpe")
def test_short_text_is_extended_with_samples():
    assert_has_note(calibrate_on(b"a")[1], "calibrated", "text.txt", 1023)


@pytest.mark.usefixtures("model_with_bpe")
def test_large_file_is_sampled_to_its_end_at_character_boundaries():
    prefix = "模型权重".encode() * 100_000
    assert calibrate_on(prefix + b"a" * 3001)[0] != calibrate_on(prefix + b"b" * 3001)[0]


@pytest.mark.parametrize(
    ("data", "code", "value"),
    [
        (b"", "invalid_option", "whitespace"),
        (b"\xef\xbb\xbf \r\n", "invalid_option", "whitespace"),
        ("fox".encode("utf-16")[:-1], "unsupported_format", "UTF-16"),
        ("fox".encode("utf-16-le"), "unsupported_format", "UTF-8"),
        ("café au lait".encode("latin-1"), "unsupported_format", "UTF-8"),
        ("fox 模".encode(), "invalid_option", "'模'"),
        (None, "invalid_option", "No such file"),
    ],
)
def test_invalid_text_file_is_rejected(data, code, value):
    save_model()
    if data is not None:
        Path("text.txt").write_bytes(data)
    for dry_run in ([], ["--dry-run"]):
        assert_error(run_cli_expecting_error(*CALIBRATE_COMMAND, *dry_run), code, "text.txt", value)


def test_conflicting_options_are_rejected():
    save_model()
    error = run_cli_expecting_error("convert", "hf", "-o", "out.gguf", "--calibrate", "text.txt")
    assert_error(error, "invalid_option", "--dtype q4")
    error = run_cli_expecting_error("convert", "hf", "-o", "out.pth", "--dtype", "q4")
    assert_error(error, "invalid_option", "--format gguf")
    with expect_error("invalid_option", "q4", "GGUF"):
        gpt2port.load("hf", dtype="q4")


def test_dry_run_reports_the_size_without_calibrating():
    save_model()
    arguments = ["convert", "hf", "-o", "out.gguf", "--dtype", "q4", "--no-verify"]
    dry, real = run_cli(*arguments, "--dry-run"), run_cli(*arguments)
    assert "Calibrating" in real.stderr and "Sampling" in real.stderr and "Calibrating" not in dry.stderr
    assert_has_note(gpt2port.convert("hf", "dry.gguf", dtype="q4", dry_run=True).notes, "calibration_planned")
    assert dry.stdout.splitlines()[0].removeprefix("Would write") == real.stdout.splitlines()[0].removeprefix("Wrote")
    assert gpt2port.inspect("out.gguf").dtype == "q4"
