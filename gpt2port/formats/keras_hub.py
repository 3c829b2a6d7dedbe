"""A KerasHub preset: weights as Keras 3 saves them in HDF5, a config.json, and an optional tokenizer."""

import json
import re
from pathlib import Path
from typing import Any

from gpt2port.errors import AdapterError, CorruptFileError, UnsupportedModelError
from gpt2port.formats import hdf5
from gpt2port.formats.container import Container, Format
from gpt2port.formats.shards import read_shard_names
from gpt2port.tensors import Tensor
from gpt2port.tokenizer import keras_preset
from gpt2port.utils.files import file_exists, read_json
from gpt2port.utils.notes import AssumptionNote, OmissionNote

_TASK_WEIGHTS_NAME = "task.weights.h5"  # the weights that a task adds to its backbone, such as a classifier head
_CONFIG_NAME = "config.json"
_BLOCK_NAME = "transformer_decoder"


def read_weights(path: Path, datasets: dict[str, Tensor]) -> Container:
    """Read the preset of the HDF5 file `path`, with all other shards if it is a shard."""
    match = re.fullmatch(r"(.+)_\d{5}\.weights\.h5", path.name)
    if match and file_exists(index_path := path.with_name(f"{match[1]}.weights.json")):
        return _read_shards(index_path)
    if "lora/vars/rank" in datasets:
        raise AdapterError(
            f"{path} contains KerasHub LoRA weights without their base model.",
            "In KerasHub, call load_lora_weights() on the backbone and then save_to_preset(), which merges them.",
        )
    return _read_preset(path, datasets, [path])


def _read_shards(index_path: Path) -> Container:
    paths = [index_path.with_name(name) for name in read_shard_names(index_path)]
    datasets: dict[str, Tensor] = {}
    for path in paths:
        shard = hdf5.read_datasets(path)
        if duplicates := sorted(shard.keys() & datasets.keys()):
            raise CorruptFileError(
                f"{path} and another shard both contain {duplicates[0]}.",
                "The files are from different saves: copy the whole directory again.",
            )
        datasets |= shard
    return _read_preset(index_path, datasets, [index_path, *paths])


def _read_preset(path: Path, datasets: dict[str, Tensor], files: list[Path]) -> Container:
    """Combine `datasets` with the config, the task weights and the tokenizer in the directory of `path`."""
    directory, config = path.parent, _read_backbone_config(path)
    _validate_not_quantized(path, config, datasets)
    if not any(_BLOCK_NAME in name for name in datasets):
        raise hdf5.build_unsupported_model_error(path, datasets)
    container = Container(hdf5.rename_datasets(datasets, _normalize_name, path), path=path, format=FORMAT, files=files)

    if config:
        container.metadata["backbone"] = config
        container.files.append(directory / _CONFIG_NAME)
    elif not any("gpt2_backbone/" in name for name in container.tensors):
        text = f"that it is KerasHub's GPT2Backbone, since no {_CONFIG_NAME} in its directory names the class"
        container.notes.append(AssumptionNote("architecture_assumed", text))
    if path.name in FORMAT.default_file_names and file_exists(task_path := directory / _TASK_WEIGHTS_NAME):
        container.tensors |= {f"task/{name}": tensor for name, tensor in hdf5.read_datasets(task_path).items()}
        container.files.append(task_path)
    for adapter_path in sorted(directory.glob("*.lora.h5")):
        text = f"did not apply {adapter_path.name}, which KerasHub's from_preset() also ignores"
        container.notes.append(OmissionNote("adapter_omitted", text))
    if keras_preset.has_tokenizer(directory):
        container.tokenizer, notes = keras_preset.read_tokenizer(directory)
        container.notes += notes
    return container


def _read_backbone_config(weights_path: Path) -> dict[str, Any]:
    """Return the backbone's constructor arguments, or {} if the directory has no Keras config."""
    path = weights_path.with_name(_CONFIG_NAME)
    match read_json(path) if file_exists(path) else None:
        case {"class_name": "GPT2Backbone", "config": dict(config)} | {
            "class_name": "GPT2CausalLM",
            "config": {"backbone": {"class_name": "GPT2Backbone", "config": dict(config)}},
        }:
            return config
        case {"class_name": name}:
            raise UnsupportedModelError(
                f"Unsupported Keras class_name {name!s:.60} in the {path.name} of {weights_path}; "
                "expected GPT2Backbone.",
                "gpt2port converts only GPT-2. If the model contains one, call save_to_preset() on that backbone.",
            )
    return {}


def _validate_not_quantized(path: Path, config: dict[str, Any], datasets: dict[str, Tensor]) -> None:
    """Keras also quantizes a quantized layer's inputs, so dequantized weights would give different logits."""
    modes = re.findall(r'"mode": "(\w+)', json.dumps(config.get("dtype")))
    modes += [tensor.dtype for tensor in datasets.values() if tensor.dtype in ("int8", "uint8")]
    if modes:
        raise UnsupportedModelError(
            f"{path} is a Keras model that was quantized to {modes[0]}, which gpt2port cannot convert exactly.",
            "Specify the preset as it was before quantize().",
        )


def _normalize_name(name: str) -> str:
    """Give the first block the index 0, and strip the leading underscores that some Keras versions use."""
    parts = [part.removeprefix("_") for part in name.split("/")]
    return "/".join(f"{_BLOCK_NAME}_0" if part == _BLOCK_NAME else part for part in parts)


FORMAT = Format(
    name="keras",
    suffixes=(".weights.json",),
    read=_read_shards,  # a single file has the HDF5 signature, so h5.py passes it to `read_weights`
    matches_signature=lambda signature: re.search(rb'"weight_map":\s*\{\s*"/', signature) is not None,
    default_file_names=("model.weights.h5", "model.weights.json"),
    optional_file_names=(*keras_preset.FILES, _TASK_WEIGHTS_NAME),
    layout="keras-hub",
    is_self_contained=True,
)
