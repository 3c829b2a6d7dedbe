"""Verification fails when something is wrong, and claims only what it checked."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gpt2port
from assertions import assert_error
from commands import flip_bit, flip_bit_in_tensor, run_cli, run_cli_expecting_error
from gpt2port.mapping import load_table
from gpt2port.mapping.table import Rule
from gpt2port.runtime import generation
from gpt2port.verification import file_checks, model_checks
from models import TinyGPT2


def get_statuses(report):
    return {check.name: check.status for check in report.checks}


def inject_rule_fault(monkeypatch, variable, **changes):
    """Inject a fault into the gptmodel table, which the bundled model is loaded through too."""
    for table in map(load_table, ["gptmodel", "gptmodel-kv"]):
        monkeypatch.setitem(table.rules, variable, replace(table.rules[variable], **changes))


def test_a_missed_square_transpose_fails(tf_directory, monkeypatch):
    inject_rule_fault(monkeypatch, "model/h{layer}/attn/c_proj/w", transpose=False)
    assert_error(run_cli_expecting_error("convert", tf_directory), "verification_failed", "failed   reference")


def test_swapped_q_and_k_fail(tf_directory, monkeypatch):
    q, k, v = load_table("gptmodel").rules["model/h{layer}/attn/c_attn/w"].to
    inject_rule_fault(monkeypatch, "model/h{layer}/attn/c_attn/w", to=(k, q, v))
    assert_error(run_cli_expecting_error("convert", tf_directory), "verification_failed", "failed   reference")


def test_swapped_layers_fail(tf_directory, monkeypatch):
    targets = Rule.list_targets

    def get_swapped_targets(rule, index, sizes):
        is_swapped = "trf_blocks" in rule.to[0]
        return targets(rule, {"layer": 1 - index["layer"]} if is_swapped else index, sizes)

    monkeypatch.setattr(Rule, "list_targets", get_swapped_targets)
    assert_error(run_cli_expecting_error("convert", tf_directory), "verification_failed", "failed   reference")


@pytest.mark.parametrize("output", ["out.pth", "out.safetensors", "out.gguf", "out.bin"])
@pytest.mark.usefixtures("with_tokenizer")
def test_a_bit_flip_during_writing_fails(tf_directory, tiny, monkeypatch, output):
    read = file_checks.read_local_header

    def read_corrupted(path):
        flip_bit_in_tensor(path, tiny.variables["model/wpe"][-1])
        return read(path)

    monkeypatch.setattr(file_checks, "read_local_header", read_corrupted)
    error = run_cli_expecting_error("convert", tf_directory, "-o", output, *(["--to", "llmc"] * (output == "out.bin")))
    if output == "out.bin":  # which has no checksums
        assert_error(error, "verification_failed", "failed   read back")
    else:
        assert_error(error, "corrupt_file", "checksum")


def test_a_sampler_that_is_not_greedy_fails(tf_directory, monkeypatch):
    complete = generation.complete
    monkeypatch.setattr(generation, "complete", lambda *given: complete(*given, temperature=5, seed=0))
    assert_error(run_cli_expecting_error("convert", tf_directory), "verification_failed", "failed   generation")


def test_full_compares_the_whole_context(monkeypatch):
    directory = TinyGPT2(n_ctx=64).save_tf("long")
    logits = model_checks.reference.compute_logits

    def perturb_late_logits(variables, config, ids, dtype="float32"):
        values = logits(variables, config, ids, dtype)
        values[40:] += 0.01
        return values

    assert "on 64 tokens" in run_cli("verify", directory, "--full").stdout
    monkeypatch.setattr(model_checks.reference, "compute_logits", perturb_late_logits)
    run_cli("verify", directory)
    run_cli("verify", directory, "--full", status=1)


@pytest.mark.parametrize("name", ["out.pth", "out.safetensors", "out.gguf"])
@pytest.mark.usefixtures("with_tokenizer")
def test_verify_finds_a_bit_flipped_later(tf_directory, tiny, name):
    gpt2port.convert(tf_directory, name)
    assert get_statuses(gpt2port.verify(name)) == {
        "integrity": "passed",
        "generation": "passed",
        "reference": "passed",
        "release": "skipped",
        "loss": "passed",
    }
    flip_bit_in_tensor(name, tiny.variables["model/h1/ln_2/b"])
    report = json.loads(run_cli("verify", name, "--json", status=1).stdout)
    assert report["checks"][0]["code"] == "checksum_mismatch"
    assert not report["ok"] and "1." in report["checks"][0]["detail"]


def test_a_flipped_bit_in_the_metadata_is_corruption(tf_directory):
    gpt2port.convert(tf_directory, "out.safetensors")
    flip_bit("out.safetensors", Path("out.safetensors").read_bytes().index(b'n_head\\":4') + 9, 1)
    assert_error(run_cli_expecting_error("verify", "out.safetensors"), "corrupt_file", "out.safetensors", "checksum")


def test_without_checksums_integrity_is_not_claimed_and_against_gives_it(tf_directory, tiny):
    state = gpt2port.state_dict(tf_directory)
    safetensors.torch.save_file(state, "plain.safetensors")
    assert "not checked" in run_cli("verify", "plain.safetensors", "--n-head", 4, "--from", "gptmodel").stdout
    options = {"from_layout": "gptmodel", "against": tf_directory}
    assert get_statuses(gpt2port.verify("plain.safetensors", n_head=4, **options))["source"] == "passed"
    assert "n_head (4 and 2)" in str(gpt2port.verify("plain.safetensors", n_head=2, **options))

    q, k = (f"trf_blocks.1.att.W_{name}.weight" for name in ("query", "key"))
    safetensors.torch.save_file(state | {q: state[k], k: state[q]}, "swapped.safetensors")
    assert (
        "model/h1/attn/c_attn/w"
        in run_cli(
            "verify", "swapped.safetensors", "--n-head", 4, "--from", "gptmodel", "--against", tf_directory, status=1
        ).stdout
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "q8_0", "q4"])
@pytest.mark.usefixtures("with_tokenizer")
def test_against_compares_after_the_cast(tf_directory, dtype):
    gpt2port.convert(tf_directory, "out.gguf", dtype=dtype, calibrate="none")
    assert gpt2port.verify("out.gguf", against=tf_directory).ok
    assert not gpt2port.verify("out.gguf", against=TinyGPT2(seed=1).save_tf("other")).ok


def test_a_fine_tune_that_copied_the_metadata_converts_but_does_not_verify_as_unchanged(tf_directory):
    gpt2port.convert(tf_directory, "out.safetensors")
    state = safetensors.torch.load_file("out.safetensors")
    with safetensors.safe_open("out.safetensors", "pt") as file:
        safetensors.torch.save_file(state | {"final_norm.shift": torch.ones(32)}, "tuned.safetensors", file.metadata())
    assert gpt2port.convert("tuned.safetensors", "tuned.pth").verified
    assert "saved again: final_norm.shift" in run_cli("verify", "tuned.safetensors", status=1).stdout


def test_a_shard_of_one_tensor_that_was_saved_again_is_not_corrupt(tf_directory):
    gpt2port.convert(tf_directory, "hf", to="hf", max_shard_size=13_000)
    shard = next(Path("hf").glob("model-00001-*"))
    with safetensors.safe_open(shard, "pt") as file:
        state, metadata = {"transformer.wte.weight": file.get_tensor("transformer.wte.weight") * 2}, file.metadata()
    safetensors.torch.save_file(state, shard, metadata)
    assert gpt2port.diff(tf_directory, "hf").changes["model/wte"] == pytest.approx(1)


def test_a_model_with_no_tokenizer_is_verified_on_ids(tf_directory, tiny):
    report = gpt2port.verify(tf_directory)
    expected = tiny.build_hf_model().generate(torch.tensor([report.ids[:2]]), max_length=16, do_sample=False)
    assert report.ok and report.text is None and report.ids == expected[0].tolist()


@pytest.mark.parametrize(
    "sizes", [{"n_ctx": 1}, {"n_ctx": 2}, {"n_embd": 15, "n_head": 5}, {"n_vocab": 2, "n_layer": 1}]
)
def test_odd_sizes_verify(sizes):
    assert gpt2port.convert(TinyGPT2(**sizes).save_tf("odd"), "out.pth").verified
