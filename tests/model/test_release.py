"""The real 124M, against figures from OpenAI's own TensorFlow graph."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gpt2port
import peers
from assertions import assert_error, expect_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.model import loss, reference
from gpt2port.model.releases import RELEASES
from gpt2port.source_loader import load_checkpoint

GOLDEN = json.loads((Path(__file__).parents[1] / "data/golden.json").read_bytes())
TEXT = 'I am not a fan of the idea of a "big-budget" movie. I think it\'s a waste of money. I'
DATA = "model.ckpt.data-00000-of-00001"
DATA_SHA256 = "2060c885360cc0cf41d7a6dbc4d24b5127aae20260c8b5ae521b5a6578407118"

pytestmark = pytest.mark.usefixtures("real_124m")


def compute_sha256(path):
    with Path(path).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def test_download_and_convert_give_a_verified_file_that_the_books_class_runs():
    assert compute_sha256(Path(run_cli("download", "124M").stdout.strip()) / DATA) == DATA_SHA256
    output = run_cli("convert", "--format", "safetensors").stdout
    assert TEXT in output and output.count("passed") == 6
    model = (
        peers.require_book_module().GPTModel(gpt2port.inspect("gpt2_124M_pretrained.safetensors").model_config).eval()
    )
    model.load_state_dict(safetensors.torch.load_file("gpt2_124M_pretrained.safetensors"), strict=True)
    ids = peers.require_book_module().generate_text_simple(model, torch.tensor([[40, 716]]), 8, 1024)
    assert ids[0, 2:].tolist() == GOLDEN["124M"]["greedy"][0]["new_ids"][:8]


def test_a_converted_release_verifies_with_no_cache_and_no_network(real_124m, request):
    assert gpt2port.convert(real_124m, verify=False).path == Path("gpt2_124M_pretrained.pth")
    server = request.getfixturevalue("server")
    report = gpt2port.verify("gpt2_124M_pretrained.pth")
    assert report.text == TEXT and {check.status for check in report.checks} == {"passed"}
    assert not server.log


def test_the_model_and_the_reference_match_the_golden_logits_over_the_whole_context():
    ids = [(7919 * i + 13) % 50257 for i in range(1024)]
    checkpoint = load_checkpoint("124m", {})
    with torch.no_grad():
        bundled = gpt2port.load("gpt2")(torch.tensor([ids]))[0].numpy()
    for logits in (bundled, reference.compute_logits(checkpoint.variables, checkpoint.config, ids)):
        for top in GOLDEN["124M"]["top5"]:
            np.testing.assert_allclose(logits[top["position"], top["ids"]], top["logits"], atol=2e-3, rtol=0)


def test_the_golden_prompts_give_the_golden_text():
    model, tokenizer = gpt2port.load("117M"), gpt2port.load_tokenizer("124M")
    for case in GOLDEN["124M"]["greedy"]:
        assert tokenizer.encode(case["prompt"]) == case["prompt_ids"]
        assert (
            tokenizer.decode(gpt2port.generate(model, torch.tensor([case["prompt_ids"]]), 25)[0].tolist())
            == case["text"]
        )


def test_the_ids_in_the_package_are_the_tokenizers_and_the_golden_ones():
    assert gpt2port.load_tokenizer().encode(loss.PASSAGES[0]) == list(loss.PASSAGE_IDS)
    assert all(RELEASES[size].greedy == golden["greedy"][0]["new_ids"] for size, golden in GOLDEN.items())


def test_ids_that_are_not_the_pinned_ones_fail(monkeypatch):
    monkeypatch.setitem(RELEASES["124M"].__dict__, "greedy", RELEASES["355M"].greedy)
    checks = json.loads(run_cli("verify", "124M", "--json", status=1).stdout)["checks"]
    assert [check["code"] for check in checks if check["status"] == "failed"] == ["release_ids_mismatch"]


def test_a_chain_of_conversions_reproduces_openais_files(real_124m):
    source = real_124m
    for layout in ["hf", "nanogpt", "gguf", "llmc", "gptmodel", "openai"]:
        activation = "exact" if layout == "nanogpt" else "tanh"
        output = gpt2port.convert(source, f"{layout}/", to=layout, activation=activation, verify=False).path
        if source != real_124m:
            shutil.rmtree(source.parts[0])
        source = output
    assert compute_sha256(source / DATA) == DATA_SHA256
    for name in ["checkpoint", "hparams.json", "model.ckpt.index", "encoder.json", "vocab.bpe"]:
        assert (source / name).read_bytes() == (real_124m / name).read_bytes()


def test_the_head_count_of_a_bare_fine_tune_is_measured():
    state = gpt2port.state_dict("124M", "gptmodel-kv")
    state["final_norm.shift"] += 0.01
    torch.save({"model_state_dict": state}, "tuned.pth")
    report = gpt2port.inspect("tuned.pth")
    assert report.config["n_head"] is None and report.release is None  # only digests identify a release
    assert gpt2port.convert("tuned.pth", "out.safetensors", verify=False).config.n_head == 12

    Path("gpt2").mkdir()
    Path("tuned.pth").rename("gpt2/model.pth")
    with expect_error("missing_option", "gpt2", "124M"):
        gpt2port.convert("gpt2")


def test_a_local_copy_of_the_release_may_have_its_name(real_124m):
    Path("124M").symlink_to(real_124m)
    assert gpt2port.inspect("124M").source == str(Path("124M/model.ckpt"))


def test_a_head_count_that_contradicts_the_release_is_rejected():
    assert_error(run_cli_expecting_error("convert", "124M", "--n-head", 8), "invalid_config", "124M", 8, 12)


def test_distilgpt2_converts_from_the_hub():
    source = "hf://distilbert/distilgpt2"
    report = gpt2port.convert(source, to="hf")
    difference = gpt2port.diff(source, report.path)
    assert report.config.n_layer == 6 and not any(difference.changes.values()) and not difference.shapes
