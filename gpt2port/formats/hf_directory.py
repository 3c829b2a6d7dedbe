"""The file names that transformers and PEFT expect in a model directory, whatever the architecture."""

import os
from pathlib import Path

from gpt2port.formats import shards

CONFIG_FILE = "config.json"
WEIGHT_FILES = {"safetensors": "model.safetensors", "pth": "pytorch_model.bin"}  # by format
ENTRY_FILES = tuple(shards.add_index_names(WEIGHT_FILES.values()))  # in transformers' order of precedence


def is_weights_file(name: str) -> bool:
    """Return whether transformers would open the file `name`: the weights, or their shard index."""
    return name.startswith(tuple(WEIGHT_FILES.values()))


def is_model_directory(directory: Path) -> bool:
    return any((directory / name).exists() for name in ENTRY_FILES) and (directory / CONFIG_FILE).exists()


def is_adapter_directory(directory: Path) -> bool:
    return os.path.lexists(directory / shards.ADAPTER_CONFIG_FILE)


def is_adapter_file(path: Path) -> bool:
    return path.name in shards.ADAPTER_WEIGHT_FILES and is_adapter_directory(path.parent)
