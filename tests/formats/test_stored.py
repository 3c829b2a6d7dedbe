"""Files from earlier releases still open. The files under data/ are never regenerated."""

import json
import zlib
from pathlib import Path

import pytest
import torch

import gpt2port
from gpt2port.formats import read_container
from gpt2port.formats.conversion_metadata import ConversionMetadata
from gpt2port.formats.history import HistoryStep, Operation
from gpt2port.loading.weight_history import read_history
from gpt2port.tokenizer import SpecialIds

VERSION_1 = Path(__file__).parents[1] / "data/record-1"
SETTINGS_VERSION_1 = VERSION_1.with_name("settings-1")


@pytest.mark.quick
def test_conversion_metadata_uses_the_documented_keys():
    history = (
        HistoryStep(Operation.RESCALE_QUERIES, "hf", attention_scales=(1.0,)),
        HistoryStep(Operation.MERGE_ADAPTER, adapter_digest="0000000a"),
        HistoryStep(Operation.QUANTIZE, "hf", dtype="q4", is_calibrated=True, source_digest={"w": "0000000b"}),
    )
    values = ["mine", {"n_head": 2}, "124M", "gpt2", {"extends": "hf"}, {"pad_token_id": 3}, history, "0000000064"]
    metadata = ConversionMetadata(*values).add_checksums({"w": (0, 4)}, [12])
    expected = {
        "version": 2,
        "layout": "mine",
        "config": {"n_head": 2},
        "release": "124M",
        "tokenizer": "gpt2",
        "table": {"extends": "hf"},
        "kept": {"pad_token_id": 3},
        "header": "0000000064",
        "checksums": {"w": "0000000c"},
        "seal": format(zlib.crc32(b'[["w", [0, 4]]]'), "08x"),
        "history": [
            {"operation": "rescale_queries", "source_layout": "hf", "attention_scales": [1.0]},
            {"operation": "merge_adapter", "source_layout": None, "adapter_digest": "0000000a"},
            {"operation": "quantize", "source_layout": "hf", "dtype": "q4", "calibrated": True}
            | {"source_digest": {"w": "0000000b"}},
        ],
    }
    expected["crc"] = f"{zlib.crc32(json.dumps(expected, sort_keys=True).encode()):08x}"
    assert metadata.dumps() == json.dumps(expected, separators=(",", ":"))
    assert ConversionMetadata.loads(json.dumps(expected), Path("model.pth")) == metadata


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors", "model.gguf", "own-table.pth"])
def test_file_with_version_1_metadata_loads(name):
    report = gpt2port.verify(VERSION_1 / name)
    assert report.ok and report.checks[0].status == "passed"
    model, tokenizer = gpt2port.load(VERSION_1 / name), gpt2port.load_tokenizer(VERSION_1 / name)
    assert model.cfg["n_heads"] == 2 and tokenizer.encode("the fox") == [258, 261, 79, 88]
    # As transformers computed them from the model that these files were converted from.
    assert model(torch.tensor([[1, 2, 3]]))[0, -1, :3].tolist() == pytest.approx([-0.13562, 0.7047, -0.06012], abs=1e-4)


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf", "model.bin"])
def test_stored_file_restores_stop_ids_settings_and_tokenizer(name):
    """The expected values are those of the transformers directory that these files were converted from."""
    path = SETTINGS_VERSION_1 / name
    assert gpt2port.verify(path).ok
    assert gpt2port.load_tokenizer(path).encode("the fox") == [260, 263, 81, 90]
    logits = gpt2port.load(path)(torch.tensor([[1, 2, 3]]))
    assert logits[0, -1, :3].tolist() == pytest.approx([-0.6875, 0.1483, -0.3232], abs=1e-4)

    gpt2port.convert(path, "output", to="hf")
    ids = {"eos_token_id": [0, 1], "bos_token_id": 0, "pad_token_id": 2}
    assert json.loads(Path("output/config.json").read_text()).items() >= (ids | {"resid_pdrop": 0.25}).items()
    assert json.loads(Path("output/generation_config.json").read_text()).items() >= (ids | {"temperature": 0.5}).items()


def test_stored_gguf_gives_its_own_tokenizer_files_and_special_ids():
    container = read_container(SETTINGS_VERSION_1 / "model.gguf")
    assert container.special_ids == SpecialIds(stop=(0, 1), bos=0, pad=2)
    assert container.tokenizer.files["merges.txt"] == (SETTINGS_VERSION_1 / "model.bin.merges.txt").read_bytes()


VERSION_2 = VERSION_1.with_name("record-2")


@pytest.mark.parametrize(
    ("name", "tolerance"), [("source.safetensors", 1e-4), ("calibrated.gguf", 0.02), ("dequantized.bin", 0.05)]
)
def test_file_with_version_2_history_loads(name, tolerance):
    """A model without attention scaling was converted to the first two files, and the second file to the third."""
    log_probabilities = gpt2port.load(VERSION_2 / name)(torch.tensor([[1, 2, 3]]))[0, -1].log_softmax(-1)
    assert log_probabilities[:3].tolist() == pytest.approx([-4.7384, -3.2919, -4.8798], abs=tolerance)  # transformers'
    steps = [(step.operation, step.is_calibrated) for step in read_history(read_container(VERSION_2 / name))]
    assert steps == [("rescale_queries", False), *([] if name == "source.safetensors" else [("quantize", True)])]


@pytest.mark.parametrize(("directory", "status"), [("record-2", "passed"), ("record-1-quantized", "skipped")])
def test_only_version_2_metadata_verifies_the_source_of_a_calibrated_file(directory, status):
    report = gpt2port.verify(
        VERSION_1.with_name(directory) / "calibrated.gguf", against=VERSION_2 / "source.safetensors"
    )
    assert report.ok and {check.name: check.status for check in report.checks}["source"] == status


def test_calibration_of_a_version_1_file_stays_unknown_after_conversion():
    gpt2port.convert(VERSION_1.with_name("record-1-quantized") / "calibrated.gguf", "copy.pth", verify=False)
    [step] = read_history(read_container(Path("copy.pth")))
    assert (step.operation, step.dtype, step.is_calibrated) == ("quantize", "q8_0", None)
