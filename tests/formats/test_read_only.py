"""tf_model.h5, flax_model.msgpack and KerasHub presets. Their own libraries write them and compute their logits."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import fuzz_targets
import gpt2port
import peers
from assertions import assert_contains_values, assert_error, expect_error
from commands import run_cli, run_cli_expecting_error, spawn_cli
from models import train_tokenizer
from other_frameworks import IDS, TEXT


@pytest.fixture(scope="module")
def copy_model(tmp_path_factory):
    """A function that copies a framework's model into the working directory, and its logits to NAME.npy."""
    directories = {}

    def copy_to_working_directory(framework, name):
        if framework not in directories:
            directory = tmp_path_factory.mktemp(framework)
            train_tokenizer(directory)
            directories[framework] = peers.run_framework_script(framework, directory)
        for path in directories[framework].iterdir():
            if name in (path.name, path.stem):
                (shutil.copytree if path.is_dir() else shutil.copy)(path, path.name)
        return Path(name)

    return copy_to_working_directory


def assert_converts(source, name, class_name="AutoModelForCausalLM", **options):
    """Assert that the output's logits in transformers 5 equal those of `source` in its own framework."""
    output = gpt2port.convert(source, "out", to="hf", force=True, **options).path
    model = getattr(peers.require_module("transformers"), class_name).from_pretrained(output, dtype=torch.float32)
    np.testing.assert_allclose(model(torch.tensor(IDS).long()).logits.detach(), np.load(f"{name}.npy"), atol=1e-5)
    return model


def convert_expecting_error(source, code, *values):
    with expect_error(code, *values):
        gpt2port.convert(source, "output.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rename_datasets(path, rename):
    h5py, names = peers.require_module("h5py"), []
    with h5py.File(path, "r+") as file:
        file.visititems(lambda name, member: names.append(name) if isinstance(member, h5py.Dataset) else None)
        assert any(rename(name) != name for name in names)
        for name in names:
            file.move(name, rename(name))


@pytest.mark.parametrize(
    ("framework", "name"),
    [
        *[("tensorflow", name) for name in ("lm", "sharded", "base", "unusual")],
        *[("flax", name) for name in ("lm", "sharded", "base", "untied", "chunked", "bfloat16")],
        *[("keras_hub", name) for name in ("backbone", "sharded", "task", "bfloat16", "lora", "training")],
    ],
)
def test_directory_converts_with_the_logits_of_its_framework(copy_model, framework, name):
    assert_converts(copy_model(framework, name), name)


@pytest.mark.parametrize("framework", ["tensorflow", "flax", "keras_hub"])
def test_repository_on_the_hub_is_fetched_with_its_shards(copy_model, server, framework):
    server.host_repo("org/model", copy_model(framework, "sharded"))
    assert_converts("hf://org/model", "sharded")


@pytest.mark.parametrize("name", ["classifier", "sharded-classifier"])
def test_tensorflow_classifier_converts(copy_model, name):
    assert_converts(copy_model("tensorflow", name), name, "AutoModelForSequenceClassification")


@pytest.mark.parametrize("framework", ["tensorflow", "flax", "keras_hub"])
def test_one_shard_opens_the_model_and_a_missing_shard_is_reported(copy_model, framework):
    shards = sorted(copy_model(framework, "sharded").glob("*0000*"))
    assert len(shards) > 2
    assert_converts(shards[1], "sharded")
    shards[-1].unlink()
    convert_expecting_error("sharded", "corrupt_file", shards[-1])


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: name.replace("tfgpt2lm_head", "tfgp_t2lm_head").replace("wte/embeddings", "wte/weight"),
        lambda name: name.replace("tfgpt2lm_head_model/", ""),
        lambda name: f"model_weights/{name}",
    ],
    ids=["earlier versions", "no model's name", "model.save"],
)
def test_alternative_tensorflow_variable_names_convert(copy_model, rename):
    rename_datasets(copy_model("tensorflow", "lm") / "tf_model.h5", rename)
    assert_converts("lm", "lm")


def test_keras_private_attribute_names_convert(copy_model):
    weights = copy_model("keras_hub", "backbone") / "model.weights.h5"
    rename_datasets(weights, lambda name: name.replace("attention_layer/", "attention_layer/_"))
    assert_converts("backbone", "backbone")


def test_settings_and_tokenizer_are_preserved(copy_model):
    model = assert_converts(copy_model("tensorflow", "lm"), "lm")
    assert (model.generation_config.top_k, model.config.eos_token_id) == (11, 7)
    assert json.loads(Path("out/vocab.json").read_bytes()) == json.loads(Path("lm/vocab.json").read_bytes())


@pytest.mark.parametrize("framework", ["flax", "keras_hub"])
def test_bfloat16_stays_bfloat16(copy_model, framework):
    tensors = gpt2port.state_dict(copy_model(framework, "bfloat16"), "hf")
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}


def test_other_formats_in_the_directory_take_precedence(copy_model, tiny):
    directory = copy_model("tensorflow", "lm")
    shutil.copy(copy_model("flax", "base") / "flax_model.msgpack", directory)
    assert_converts(directory, "lm")
    tiny.save_hf(directory)
    tiny.assert_same_logits(gpt2port.load(directory))


def test_no_framework_is_imported_and_only_hdf5_needs_h5py(copy_model):
    setup_code = "import sys; sys.modules.update(dict.fromkeys('tensorflow keras jax msgpack {}'.split()))"

    def run_convert(source, module, *options):
        process = spawn_cli(
            "convert", source, "-o", "out.safetensors", "--force", *options, setup_code=setup_code.format(module)
        )
        return process.communicate()[1], process.returncode

    assert run_convert(copy_model("flax", "base"), "h5py", "--no-verify")[1] == 0
    assert run_convert(copy_model("keras_hub", "task"), "")[1] == 0
    assert_contains_values(run_convert("task", "h5py")[0], "h5py", ".[h5]")


@pytest.mark.parametrize("name", ["backbone", "task"])
def test_presets_tokenizer_gives_keras_hubs_ids_in_transformers(copy_model, name):
    model = assert_converts(copy_model("keras_hub", name), name)
    tokenizer = peers.require_module("transformers").AutoTokenizer.from_pretrained("out")
    assert tokenizer.encode(TEXT) == json.loads(Path(f"{name}.json").read_text())
    assert model.generation_config.eos_token_id == tokenizer.convert_tokens_to_ids("<|endoftext|>")
    assert (model.config.resid_pdrop, model.config.attn_pdrop, model.config.embd_pdrop) == (0.25, 0.25, 0.25)


def test_preset_can_be_named_as_the_tokenizer(copy_model):
    assert_converts(copy_model("keras_hub", "lora"), "lora", tokenizer=copy_model("keras_hub", "backbone"))
    tokenizer = peers.require_module("transformers").AutoTokenizer.from_pretrained("out")
    assert tokenizer.encode(TEXT) == json.loads(Path("backbone.json").read_text())


def test_task_weights_are_not_dropped(copy_model):
    with peers.require_module("h5py").File(copy_model("keras_hub", "task") / "task.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.ones((24, 2), np.float32)
    convert_expecting_error("task", "layout_mismatch", "task/layers/dense/vars/0")


def test_preset_index_cannot_point_outside_its_directory(copy_model):
    edit_json(copy_model("keras_hub", "sharded") / "model.weights.json", weight_map={"/layers": ["../x.weights.h5"]})
    convert_expecting_error("sharded", "corrupt_file", "model.weights.json", "../x.weights.h5")


@pytest.mark.parametrize(
    ("framework", "name", "code", "value"),
    [
        ("tensorflow", "other.h5", "unsupported_model", "other.h5"),
        ("keras_hub", "bert", "unsupported_model", "BertBackbone"),
        ("keras_hub", "int8", "unsupported_model", "quantize()"),
        ("keras_hub", "adapter.lora.h5", "adapter_error", "load_lora_weights()"),
    ],
)
def test_intact_file_of_another_model_is_identified(copy_model, framework, name, code, value):
    convert_expecting_error(copy_model(framework, name), code, value)


@pytest.mark.parametrize("framework", ["tensorflow", "flax"])
def test_scale_that_the_framework_ignores_is_rejected(copy_model, framework):
    edit_json(copy_model(framework, "lm") / "config.json", scale_attn_by_inverse_layer_idx=True)
    convert_expecting_error("lm", "invalid_config", "scale_attn_by_inverse_layer_idx", "PyTorch")


@pytest.mark.parametrize(("framework", "file"), [("tensorflow", "tf_model.h5"), ("flax", "flax_model.msgpack")])
@pytest.mark.parametrize("length", [100, -1])
def test_truncated_file_is_reported(copy_model, framework, file, length):
    path = copy_model(framework, "lm") / file
    path.write_bytes(path.read_bytes()[:length])
    convert_expecting_error("lm", "corrupt_file", path, "truncated")


@pytest.mark.quick
@pytest.mark.parametrize(
    "options",
    [
        ["-o", "x.h5"],
        ["-o", "x.msgpack"],
        ["--to", "hf-tf"],
        ["--to", "keras-hub"],
        ["--to", "hf-flax", "--format", "pth"],
    ],
)
def test_read_only_format_is_rejected_as_an_output(tiny, options):
    assert_error(run_cli_expecting_error("convert", tiny.save_hf("source"), *options), "invalid_option", "--to hf")


@pytest.mark.quick
def test_help_offers_only_formats_that_are_written():
    assert "pth, safetensors, gguf, tf, llmc, dcp, onnx." in " ".join(run_cli("convert", "--help").output.split())


def store_external_link(h5py, file, name, values):
    file[name] = h5py.ExternalLink("other.h5", "values")


def store_soft_link(h5py, file, name, values):
    file[name] = h5py.SoftLink("/transformer/ln_f/beta")


def store_externally(h5py, file, name, values):
    file.create_dataset(name, data=values, external="other.raw")


def store_virtual_dataset(h5py, file, name, values):
    layout = h5py.VirtualLayout(values.shape, values.dtype)
    layout[:] = h5py.VirtualSource("other.h5", "values", values.shape)
    file.create_virtual_dataset(name, layout)


def store_with_plugin_filter(h5py, file, name, values):
    file.create_dataset(name, values.shape, values.dtype, compression=32015, allow_unknown_filter=True)


def store_without_data(h5py, file, name, values):
    file.create_dataset(name, values.shape, values.dtype)


def store_cycle(h5py, file, name, values):
    file[name] = file["transformer"]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("store", "code", "value"),
    [
        *[
            (store, "unsupported_format", "link")
            for store in (store_external_link, store_soft_link, store_externally, store_virtual_dataset)
        ],
        (store_with_plugin_filter, "unsupported_format", "h5repack"),
        (store_without_data, "unsupported_format", "transformer/ln_f/gamma"),
        (store_cycle, "limit_exceeded", 32),
    ],
)
def test_only_contiguous_datasets_within_the_file_are_read(tiny, store, code, value):
    h5py, name = peers.require_module("h5py"), "transformer/ln_f/gamma"
    path = fuzz_targets.save_h5(tiny.save_hf("source"), Path("source/tf_model.h5"))
    with h5py.File(path, "r+") as file, h5py.File("other.h5", "w") as other:
        other["values"] = values = file[name][()]
        del file[name]
        store(h5py, file, name, values)
    convert_expecting_error(path, code, value)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("data", "code", "value"),
    [
        (b"\x91" * 5000, "limit_exceeded", 32),
        (b"\xdb" + struct.pack(">I", 2**32 - 1), "limit_exceeded", 1024),
        (b"\xdd" + struct.pack(">I", 2**32 - 1), "corrupt_file", "truncated"),
        (b"\xc0\xc0", "corrupt_file", 10),
    ],
)
def test_msgpack_exceeding_a_limit_is_rejected(data, code, value):
    Path("model.msgpack").write_bytes(b"\x81\xa6params" + data)
    convert_expecting_error("model.msgpack", code, value)
