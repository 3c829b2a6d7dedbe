"""The conformance suite, which every table in mappings/ passes.

A round trip through one table cancels that table's errors. So each direction is compared with tensors that were built
without a table, and each output is read by the format's own library.
"""

import functools
import json
import math
from dataclasses import asdict, replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import gpt2port
import peers
from assertions import assert_error
from commands import run_cli
from expected_tensors import CLASSIFIER_WEIGHT, TINY, build_expected_tensors
from gpt2port.formats import OUTPUT_FORMAT_NAMES, hf_directory
from gpt2port.mapping import TableMatch, load_table, match_tensors, parse_table
from gpt2port.mapping.config_keys import read_config, write_config
from gpt2port.mapping.slots import build_slots
from gpt2port.mapping.toml_writer import format_toml
from gpt2port.model import reference
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import get_transformers_table
from gpt2port.tensors import InMemoryTensor
from models import TinyGPT2, extract_logits

LAYOUTS = sorted(path.stem for path in (Path(__file__).parents[1] / "mappings").glob("*.toml"))
OUTPUTS = [(layout, name) for layout in LAYOUTS for name in load_table(layout).formats if name in OUTPUT_FORMAT_NAMES]
WRITABLE_LAYOUTS = sorted({layout for layout, _ in OUTPUTS})  # tests/formats/test_read_only.py opens the others' files
CLASSIFIER_LAYOUTS = [layout for layout in LAYOUTS if load_table(layout).fixed.get("is_classifier")]
LM_LAYOUTS = [layout for layout in WRITABLE_LAYOUTS if layout not in CLASSIFIER_LAYOUTS]


def get_activation(layout):
    return load_table(layout).fixed.get("activation", "tanh")


def build_config(layout):
    n_out = len(CLASSIFIER_WEIGHT) if layout in CLASSIFIER_LAYOUTS else TINY.n_vocab
    return ModelConfig(**TINY.hparams, n_inner=4 * TINY.n_embd, n_out=n_out, activation=get_activation(layout))


@functools.cache
def compute_expected_logits(layout):
    model = TINY.build_hf_model(activation_function={"tanh": "gelu_new", "exact": "gelu"}[get_activation(layout)])
    if layout in CLASSIFIER_LAYOUTS:
        return extract_logits(model.transformer(TINY.ids).last_hidden_state @ CLASSIFIER_WEIGHT.T)
    return extract_logits(model(TINY.ids))


def match_state_dict(layout, tensors) -> TableMatch:
    return match_tensors(load_table(layout), {name: InMemoryTensor(tensor.numpy()) for name, tensor in tensors.items()})


def write_output(layout, format_name=None, **options):
    """Convert from a layout that shares no rule with `layout`, so that a wrong rule is applied only once."""
    source_layout = "gptmodel" if layout.startswith(("hf", "onnx")) else "hf"
    state = build_expected_tensors(source_layout)
    torch.save(state | {"out_head.weight": CLASSIFIER_WEIGHT} if layout in CLASSIFIER_LAYOUTS else state, "source.pth")
    Path("tokenizer").mkdir()
    options = {
        "verify": False,
        "n_head": TINY.n_head,
        "tokenizer": TINY.save_character_tokenizer("tokenizer"),
    } | options
    options |= {"from_layout": source_layout, "activation": get_activation(layout)}
    return gpt2port.convert("source.pth", "out/", to=layout, format=format_name, **options)


def read_output(layout, format_name):
    """Return the tensors in out/, read by the format's own library."""

    def find_file(*patterns):
        paths = [path for pattern in patterns for path in Path("out").rglob(pattern)]
        return max(paths, key=lambda path: path.stat().st_size)  # llm.c's tokenizer is a .bin file too

    match format_name:
        case "safetensors":
            return safetensors.torch.load_file(find_file("*.safetensors"))
        case "gguf":
            return {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(find_file("*.gguf")).tensors}
        case "onnx":
            onnx = peers.require_module("onnx")
            initializers = onnx.load(find_file("*.onnx")).graph.initializer
            return {tensor.name: torch.tensor(onnx.numpy_helper.to_array(tensor)) for tensor in initializers}
        case "tf":
            reader = peers.require_module("tensorflow").train.load_checkpoint(str(find_file("*.index").with_suffix("")))
            return {name: torch.tensor(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map()}
        case "llmc":  # the file has no names, and pads the vocabulary to a multiple of 128
            shapes = {name: tensor.shape for name, tensor in build_expected_tensors(layout).items()}
            shapes["wte"] = (128, TINY.n_embd)
            values = torch.from_numpy(np.fromfile(find_file("*.bin"), "<f4", offset=1024))
            chunks = values.split([math.prod(shape) for shape in shapes.values()])
            state = {name: chunk.view(shape) for (name, shape), chunk in zip(shapes.items(), chunks, strict=True)}
            return state | {"wte": state["wte"][: TINY.n_vocab]}
        case "dcp":
            dcp_to_torch_save(find_file(".metadata").parent, "out/gathered.pth")
    state = torch.load(find_file("*.pth", "*.pt", "*.bin"))
    return state.get("model", state)


def list_wrong_tensors(layout, format_name):
    actual, expected = read_output(layout, format_name), build_expected_tensors(layout)
    if (layout, format_name) == ("hf", "dcp"):  # dcp.load requires every key of the state dict, even a tied one
        expected = expected | {"lm_head.weight": expected["transformer.wte.weight"]}
    assert actual.keys() == expected.keys()
    return [name for name in expected if not torch.equal(actual[name], expected[name])]


# ---- The table.


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_rules_cover_the_schema(layout):
    assert build_slots(load_table(layout), build_config(layout).sizes).keys() >= TINY.variables.keys()


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_serialized_table_parses_to_the_same_table(layout):
    table, printed = load_table(layout), parse_table(run_cli("mappings", "show", layout).stdout, "printed")
    assert replace(printed, name=layout, depth=table.depth, is_builtin=True, document={}, classifiers=[]) == replace(
        table, document={}, classifiers=[]
    )
    entries = {variable: rule.to_entry() for variable, rule in table.rules.items()}
    assert parse_table(format_toml({"extends": layout, "rules": entries}), "rebuilt").rules == table.rules


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_config_keys_are_written_and_read_back(layout):
    section = load_table(layout).config
    values = {name: 1000 + index for index, name in enumerate(section.keys)}
    values |= {"activation": "relu"} if "activation" in values else {}
    values.pop("attention_scales", None)
    document = json.loads(json.dumps(write_config(section, values, {})))
    assert read_config(section, document, "config.json") == values


@pytest.mark.quick
def test_the_transformers_table_has_the_file_names_of_a_transformers_directory():
    table = get_transformers_table()
    assert table.config.file == hf_directory.CONFIG_FILE
    assert list(table.directory.weights.items()) == list(hf_directory.WEIGHT_FILES.items())


# ---- Reading.


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_programs_tensors_are_read_as_the_same_model(layout):
    result, config = match_state_dict(layout, build_expected_tensors(layout)), build_config(layout)
    assert not result.mismatch_count
    assert {"n_head": config.n_head} | result.sizes == config.sizes
    for name, expected in TINY.variables.items():
        np.testing.assert_array_equal(result.variables[name].to_numpy(), expected, strict=True)
    logits = reference.compute_logits(result.variables, config, TINY.ids[0].tolist())
    np.testing.assert_allclose(logits, compute_expected_logits(layout), atol=2e-5)


@pytest.mark.quick
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_tensor_with_a_wrong_shape_is_rejected(layout):
    tensors = build_expected_tensors(layout)
    for variable, names in match_state_dict(layout, tensors).sources.items():
        name = names[-1]
        # Outside the layers, one tensor may be the only evidence of a size, so only a wrong rank is always detectable.
        is_in_layer = variable.startswith(("model/h0", "model/h1"))
        result = match_state_dict(
            layout, tensors | {name: tensors[name][..., 1:] if is_in_layer else tensors[name][None]}
        )
        assert name in result.shape_errors
        assert_error(result.build_mismatch_error("model.pth"), "layout_mismatch", "model.pth", layout, name)


# ---- Writing.


@pytest.mark.parametrize(
    ("layout", "format_name"),
    [pytest.param(layout, name, marks=[] if name in ("tf", "dcp") else pytest.mark.quick) for layout, name in OUTPUTS],
)
def test_an_output_has_the_programs_tensors_and_opens_as_the_same_model(layout, format_name):
    path = write_output(layout, format_name).path
    # A TensorFlow checkpoint has no metadata, so its layout is detected only if that has a config file.
    has_config = format_name != "tf" or load_table(layout).config.file
    options = {} if has_config else {"from_layout": layout}
    report = gpt2port.inspect(path, **options)
    assert report.layout == layout
    assert TINY.hparams.items() <= report.config.items() <= asdict(build_config(layout)).items()
    assert gpt2port.load_tokenizer(path).encode("Hi there!") == [ord(char) - ord(" ") for char in "Hi there!"]
    logits = extract_logits(gpt2port.load(path, **options)(TINY.ids))
    np.testing.assert_allclose(logits, compute_expected_logits(layout), atol=2e-4)
    assert list_wrong_tensors(layout, format_name) == []


@pytest.mark.parametrize("layout", WRITABLE_LAYOUTS)
@pytest.mark.parametrize("fault", ["square matrix transposed", "Q and K swapped"])
def test_the_comparison_detects_an_injected_rule_fault(layout, fault, monkeypatch):
    table = load_table(layout)
    if fault == "square matrix transposed":
        rule = table.rules["model/h{layer}/attn/c_proj/w"]
        rule = replace(rule, transpose=not rule.transpose)
    else:
        rule = table.rules["model/h{layer}/attn/c_attn/w"]
        rule = replace(rule, split=2 if rule.squeeze is None else 1, order=(1, 0, 2))
    monkeypatch.setitem(table.rules, rule.variable, rule)
    write_output(layout)
    assert len(list_wrong_tensors(layout, table.formats[0])) == min(len(rule.to), 2) * TINY.n_layer


@pytest.mark.parametrize("layout", [layout for layout in LM_LAYOUTS if load_table(layout).formats != ["onnx"]])
def test_a_cast_output_verifies_and_stays_bfloat16(layout):
    report = write_output(layout, dtype="bfloat16", verify=True)
    assert report.verified and 0 < report.drift < 0.5
    output = gpt2port.convert(report.path, "again.pth", activation="tanh", verify=False)
    assert gpt2port.inspect(output.path).dtype == "bfloat16"


@pytest.mark.parametrize("layout", LM_LAYOUTS)
def test_random_sizes_round_trip_bit_for_bit(layout):
    index = LM_LAYOUTS.index(layout)
    random = np.random.default_rng(index)
    n_head, head_dim, n_vocab, n_ctx, n_layer = map(int, random.integers([1, 2, 2, 2, 1], [5, 9, 300, 20, 13]))
    tiny = TinyGPT2(index, n_vocab, n_ctx, n_head * head_dim, n_head, n_layer)
    path = tiny.save_character_tokenizer(tiny.save_hf("source"))
    for step, target in enumerate([layout, LM_LAYOUTS[index - 3], layout, "openai"]):
        path = gpt2port.convert(path, f"{step}/", to=target, activation=get_activation(target), verify=False).path
        assert gpt2port.inspect(path).layout == target
    reader = peers.require_module("tensorflow").train.load_checkpoint(str(path))
    actual = {name: reader.get_tensor(name).tobytes() for name in reader.get_variable_to_shape_map()}
    assert actual == {name: array.tobytes() for name, array in tiny.variables.items()}
    assert json.loads((path / "hparams.json").read_text()) == tiny.hparams
