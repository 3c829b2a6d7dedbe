"""A short seeded run of the fuzzer."""

import math
from dataclasses import replace

import pytest

import fuzzing
import gpt2port
from assertions import expect_error
from gpt2port.formats.conversion_metadata import ConversionMetadata


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("target_name", fuzzing.TARGETS)
def test_parser_raises_only_gpt2port_error(target_name):
    outcomes = fuzzing.fuzz_target(target_name)
    assert not outcomes.crashes, "\n".join(outcomes.crashes.values())
    assert outcomes.rejected_count > 0  # or the mutated file was never read


@pytest.mark.quick
def test_metadata_with_nan_n_head_is_rejected(tiny, monkeypatch):
    source, dumps = tiny.save_hf("source"), ConversionMetadata.dumps
    with monkeypatch.context() as patch:
        patch.setattr(
            ConversionMetadata,
            "dumps",
            lambda record: dumps(replace(record, config=record.config | {"n_head": math.nan})),
        )
        gpt2port.convert(source, "model.safetensors", verify=False)
    with expect_error("invalid_config", "nan"):
        gpt2port.load("model.safetensors")
