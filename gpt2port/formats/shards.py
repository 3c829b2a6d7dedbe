"""A sharded model: several weights files, and a JSON index that maps each tensor to its file."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from gpt2port.errors import CorruptFileError
from gpt2port.formats import read_container
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.header_validation import validate_shard_names
from gpt2port.tensors import Tensor
from gpt2port.utils import limits
from gpt2port.utils.display import ProgressCallback
from gpt2port.utils.files import read_json, serialize_json

INDEX_SUFFIX = ".index.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"  # transformers applies this adapter to weights in the same directory
ADAPTER_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
SETTINGS_SUFFIX = ".settings.json"  # the sidecar file of a format that cannot embed conversion metadata
# The files of a training run that contain no weights.
TRAINING_STATE_PATTERN = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.(bin|pth?)")
_SHARD_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}(\.\w+)")


def add_index_names(file_names: Iterable[str]) -> list[str]:
    """Return each of `file_names` followed by its index name, which is transformers' order of precedence."""
    return [name + suffix for name in file_names for suffix in ("", INDEX_SUFFIX)]


def get_index_name(file_name: str) -> str | None:
    """Return the name of the index that would list `file_name`, or None if that is not a shard name."""
    match = _SHARD_NAME.fullmatch(file_name)
    return match[1] + match[2] + INDEX_SUFFIX if match else None


def read_shard_index(index_path: Path) -> list[tuple[str, str]]:
    """Return each tensor name with its file name. KerasHub's index has layers instead, some with a list of files."""
    weight_map = read_json(index_path).get("weight_map")
    items = weight_map.items() if isinstance(weight_map, dict) else []
    pairs = [(key, name) for key, value in items for name in (value if isinstance(value, list) else [value])]
    if not (pairs and all(isinstance(file_name, str) for _, file_name in pairs)):
        raise CorruptFileError.from_cause(index_path, "it has no weight_map of tensors to files")
    limits.enforce_limit(index_path, "tensors", len(pairs), limits.MAX_TENSORS)
    validate_shard_names(index_path, [file_name for _, file_name in pairs])
    return pairs


def read_shard_names(index_path: Path) -> list[str]:
    return sorted({file_name for _, file_name in read_shard_index(index_path)})


def read_shards(index_path: Path) -> Container:
    pairs = read_shard_index(index_path)
    paths = sorted({index_path.with_name(file_name) for _, file_name in pairs})
    shards = [read_container(path) for path in paths]
    expected = {shards[0].format.normalize_index_key(key): file_name for key, file_name in pairs}.items()
    actual = {(name, shard.path.name) for shard in shards for name in shard.tensors}
    if mismatches := sorted(actual - expected) or sorted(expected - actual):
        name, file_name = mismatches[0]
        raise CorruptFileError(
            f"{index_path} and {file_name} disagree on whether that shard contains {name}.",
            "The files are from different saves: copy the whole directory again.",
        )
    merged = replace(shards[0], path=index_path, files=[index_path, *paths])
    for shard in shards[1:]:
        merged.tensors |= shard.tensors
        merged.checksums += shard.checksums
        merged.stale_checksums += shard.stale_checksums
    return merged


def write_shards(
    format: Format, path: Path, contents: Contents, advance: ProgressCallback, max_shard_bytes: int
) -> Path:
    """Write shards of up to `max_shard_bytes`, or only `path` if one suffices. Return the file to open."""
    shards: list[dict[str, Tensor]] = [{}]
    remaining_bytes = max_shard_bytes
    for name, tensor in contents.tensors.items():
        if shards[-1] and tensor.nbytes > remaining_bytes:
            shards.append({})
            remaining_bytes = max_shard_bytes
        shards[-1][name] = tensor
        remaining_bytes -= tensor.nbytes
    if len(shards) == 1:
        format.write(path, contents, advance)
        return path

    weight_map: dict[str, str] = {}
    for shard_number, tensors in enumerate(shards, 1):
        shard_path = path.with_stem(f"{path.stem}-{shard_number:05}-of-{len(shards):05}")
        format.write(shard_path, replace(contents, tensors=tensors), advance)
        weight_map |= dict.fromkeys(tensors, shard_path.name)
    total_size = sum(tensor.nbytes for tensor in contents.tensors.values())
    index_path = path.with_name(path.name + INDEX_SUFFIX)
    index_path.write_bytes(serialize_json({"metadata": {"total_size": total_size}, "weight_map": weight_map}))
    return index_path
