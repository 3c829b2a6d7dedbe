"""convert on a small model: formats, defaults, and the files that it never replaces."""

import json
import os
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli, run_cli_expecting_error, snapshot_directory, spawn_cli

LOADERS = {"pth": torch.load, "safetensors": safetensors.torch.load_file}


@pytest.mark.parametrize("format", LOADERS)
def test_output_loads_strictly_into_book_class(tf_directory, tiny, format):
    report = gpt2port.convert(tf_directory, f"out.{format}")
    model, state = tiny.build_book_model(), LOADERS[format](report.path)
    assert torch.equal(state["trf_blocks.1.att.mask"], model.trf_blocks[1].att.mask)
    assert state["out_head.weight"].data_ptr() != state["tok_emb.weight"].data_ptr()
    model.load_state_dict(state, strict=True)
    tiny.assert_same_logits(model)
    assert report.verified and report.format == format


def test_pth_is_valid_zip_that_torch_can_mmap(tf_directory, tiny):
    gpt2port.convert(tf_directory, "out.pth")
    assert zipfile.ZipFile("out.pth").testzip() is None
    state = torch.load("out.pth", mmap=True, weights_only=True)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in state.values())
    model = tiny.build_book_model()
    model.load_state_dict(state, assign=True)
    tiny.assert_same_logits(model)


def test_zip64_pth_loads(tf_directory, tiny, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 5000)
    gpt2port.convert(tf_directory, "out.pth")
    assert b"PK\x06\x06" in Path("out.pth").read_bytes()
    model = tiny.build_book_model()
    model.load_state_dict(torch.load("out.pth", mmap=True))
    tiny.assert_same_logits(model)


@pytest.mark.parametrize("name", ["out.pth", "out.safetensors", "out.gguf"])
@pytest.mark.usefixtures("with_tokenizer")
def test_output_is_deterministic_and_reopens_without_options(tf_directory, tiny, name):
    gpt2port.convert(tf_directory, name)
    assert spawn_cli("convert", tf_directory, "-o", f"again-{name}", "--no-verify").wait() == 0
    assert Path(name).read_bytes() == Path(f"again-{name}").read_bytes()
    tiny.assert_same_logits(gpt2port.load(name))


@pytest.mark.skipif(os.name != "posix", reason="modes")
def test_output_has_default_mode(tf_directory):
    Path("plain").touch()
    assert gpt2port.convert(tf_directory, "out.safetensors").path.stat().st_mode == Path("plain").stat().st_mode


@pytest.mark.parametrize(
    ("options", "path", "format", "layout"),
    [
        ({}, "gpt2_custom_converted.pth", "pth", "gptmodel"),
        ({"format": "safetensors"}, "gpt2_custom_converted.safetensors", "safetensors", "gptmodel"),
        ({"output": "a/b/x.SafeTensors"}, "a/b/x.SafeTensors", "safetensors", "gptmodel"),
        ({"output": "new/"}, "new/gpt2_custom_converted.pth", "pth", "gptmodel"),
        ({"output": "x.gguf"}, "x.gguf", "gguf", "gguf"),
        ({"output": "x.bin"}, "x.bin", "pth", "gptmodel"),
        ({"output": "x.bin", "to": "llmc"}, "x.bin", "llmc", "llmc"),
        ({"format": "llmc"}, "gpt2_custom_converted.bin", "llmc", "llmc"),
        ({"format": "tf"}, "gpt2_custom_converted_openai", "tf", "openai"),
        ({"to": "HF"}, "gpt2_custom_converted_hf", "safetensors", "hf"),
        ({"to": "hf", "output": "x.safetensors"}, "x.safetensors", "safetensors", "hf"),
    ],
)
@pytest.mark.usefixtures("with_tokenizer")
def test_format_layout_and_name_are_inferred(tf_directory, options, path, format, layout):
    report = gpt2port.convert(tf_directory, **options)
    assert (report.path, report.format, report.layout) == (Path(path), format, layout)
    assert gpt2port.diff(tf_directory, path).identical


@pytest.mark.parametrize("options", [["--to", "hf", "--format", "gguf"], ["--to", "gguf", "-o", "x.pth"]])
def test_unsupported_format_for_layout_is_refused(tf_directory, options):
    assert_error(run_cli_expecting_error("convert", tf_directory, *options), "invalid_option", options[1], "--to")


def test_existing_output_requires_force(tf_directory):
    Path("out.pth").write_text("mine")
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "-o", "out.pth"), "destination_conflict", "out.pth", "--force"
    )
    run_cli("convert", tf_directory, "-o", "out.pth", "--force")
    assert gpt2port.verify("out.pth").ok


def test_source_is_never_replaced(tf_directory):
    run_cli("convert", tf_directory, "-o", "out.pth")
    Path("link.pth").symlink_to("out.pth")
    assert_error(
        run_cli_expecting_error("convert", "link.pth", "-o", "out.pth", "--force"),
        "destination_conflict",
        "part of the source",
    )
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "--format", "tf", "-o", tf_directory, "--force"),
        "destination_conflict",
        "part of the source",
    )
    assert_error(
        run_cli_expecting_error("convert", tf_directory, "-o", tf_directory / "model.ckpt.index", "--force"),
        "destination_conflict",
        "part of the source",
    )


def test_dry_run_prints_plan_and_reads_no_values(tf_directory):
    data = tf_directory / "model.ckpt.data-00000-of-00001"
    data.write_bytes(bytes(data.stat().st_size))
    before = snapshot_directory()
    lines = [" ".join(line.split()) for line in run_cli("convert", tf_directory, "--dry-run").stdout.splitlines()]
    assert (
        "model/h{0-1}/attn/c_attn/w -> trf_blocks.{0-1}.att.W_key.weight [32, 32] squeeze 0, split 1, transpose"
        in lines
    )
    assert snapshot_directory() == before


def test_report_goes_to_stdout_and_progress_to_stderr(tf_directory):
    result = run_cli("convert", tf_directory, "-o", "out.pth", "--json")
    report = json.loads(result.stdout)
    assert report["verified"] and report["path"] == "out.pth" and report["config"]["n_head"] == 4
    assert str(tf_directory) in result.stderr
    assert "not verified" in run_cli("convert", tf_directory, "-o", "quick.pth", "--no-verify").stdout
    run_cli("convert", "--format", "tflite", status=2)


def test_library_prints_nothing(tf_directory, capfd):
    gpt2port.convert(tf_directory, "out.pth")
    assert capfd.readouterr() == ("", "")


def test_unknown_keyword_raises_type_error(tf_directory):
    with pytest.raises(TypeError, match="n_heads"):
        gpt2port.convert(tf_directory, n_heads=4)


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (["--help"], {"numpy"}),
        (["convert", "source", "--no-verify"], set()),
        (["convert", "source", "--no-verify", "--dtype", "bfloat16", "--format", "gguf"], set()),
        (["inspect", "source"], {"filelock"}),
    ],
)
@pytest.mark.usefixtures("with_tokenizer")
def test_slow_libraries_are_imported_lazily(tf_directory, arguments, unused):
    process = spawn_cli(*arguments, setup_code="import atexit, sys; atexit.register(lambda: print(*sys.modules))")
    imported = set(process.communicate()[0].splitlines()[-1].split())
    assert process.returncode == 0 and "click" in imported
    assert not imported & (unused | {"torch", "tensorflow", "huggingface_hub", "gguf", "requests", "tiktoken"})


def test_state_dict_round_trips_through_book_class(tf_directory, tiny):
    book_model = peers.require_book_module().GPTModel(tiny.cfg)
    book_model.load_state_dict(gpt2port.load(tf_directory).state_dict(), strict=True)
    bundled_model = gpt2port.GPTModel(tiny.cfg)
    bundled_model.load_state_dict(book_model.state_dict(), strict=True)
    tiny.assert_same_logits(bundled_model)
