"""A field that is added to the config reaches tables and validation, whatever its name is."""

import json
from dataclasses import dataclass, fields

import pytest

from assertions import expect_error
from commands import run_cli
from gpt2port.mapping import parse_table
from gpt2port.mapping.config_keys import read_config
from gpt2port.model.config import CFG_KEYS, ModelConfig
from gpt2port.model.gptmodel_config import GPTModelConfig
from gpt2port.model.schema import get_schema_table

pytestmark = pytest.mark.quick


@dataclass(frozen=True, kw_only=True, eq=False)
class ConfigWithHeadDim(GPTModelConfig):
    head_dim: int | None = None


def test_a_new_integer_field_is_a_validated_size(tiny):
    assert ConfigWithHeadDim.from_cfg(tiny.cfg | {"head_dim": 16}).sizes["head_dim"] == 16
    with expect_error("invalid_option", "head_dim", 0):
        ConfigWithHeadDim.from_cfg(tiny.cfg | {"head_dim": 0})


def test_any_size_of_a_schema_is_parsed_as_a_size():
    text = """
        variables = { q_norm = ["head_dim"] }
        fixed = { head_dim = "2 * n_head" }
        config = { keys = { head_dim = "d_head" } }
    """
    table = parse_table(text, "custom")
    assert read_config(table.config, {"d_head": "16.0"}, "config.json") == {"head_dim": 16}
    assert table.evaluate_fixed({"n_head": 4}) == {"head_dim": 8}


def test_every_field_is_known_to_tables_and_to_the_cfg_dict(tiny):
    config = ModelConfig(**tiny.hparams, n_inner=48, n_out=3)
    assert config.sizes == tiny.hparams | {"n_inner": 48, "n_out": 3}
    assert config.sizes.keys() <= get_schema_table().config.size_names
    assert {field.name for field in fields(ModelConfig)} == {*CFG_KEYS, "is_classifier"}
    assert config.get_head_dim() == 8


def test_the_keys_of_the_json_report_are_stable(tiny):
    report = json.loads(run_cli("convert", tiny.save_hf("hf"), "--dry-run", "--json").stdout)
    sizes = ["n_vocab", "n_ctx", "n_embd", "n_head", "n_layer", "n_inner", "n_out"]
    assert list(report["config"]) == ["sizes", *sizes, "activation", "epsilon", "attention_scales", "is_classifier"]
