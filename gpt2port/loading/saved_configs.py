"""Finds the configs that were saved with a model's weights: inside the weights file, and in adjacent files."""

import functools
import math
import os
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from gpt2port.errors import Gpt2PortError
from gpt2port.formats.container import Container
from gpt2port.formats.shards import SETTINGS_SUFFIX
from gpt2port.loading.config_text import parse_config_text, parse_yaml
from gpt2port.loading.script_config import GELU, Entry, ScriptConfig, parse_configs, parse_scalar
from gpt2port.mapping import Table, load_table
from gpt2port.mapping.config_keys import SCALE_KEYS, list_config_file_names, read_config
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import get_transformers_table
from gpt2port.utils import limits
from gpt2port.utils.files import file_exists, read_json, read_text

SIDECAR_CONFIG_KEY = "gpt2port.config"
_HYPERPARAMETERS = ("n_head", "activation", "epsilon", *SCALE_KEYS)


@dataclass(frozen=True, eq=False)
class SavedConfig:
    """A dict that was saved with the weights."""

    script: ScriptConfig
    origin: str  # for messages
    path: Path | None = None  # None if it is inside the weights file

    @classmethod
    def from_document(cls, document: Mapping[str, Any], origin: str, path: Path | None = None) -> Self:
        return cls(parse_configs(document, "config")[0], origin, path)

    @property
    def document(self) -> Mapping[str, Any]:
        return self.script.document

    @property
    def is_from_transformers(self) -> bool:
        """Only then are unknown keys copied to the output, since a script's dict may contain paths and passwords."""
        return "transformers_version" in self.document or "summary_type" in self.document

    def is_read_by(self, table: Table) -> bool:
        """Return whether it is for a stock class of the table's program, which ignores unknown keys."""
        keys, classes = table.config, self.document.get("architectures")
        names = [str(name).removeprefix("TF").removeprefix("Flax") for name in classes] if type(classes) is list else []
        return (
            any(key in self.document for key in keys.marker_keys)
            and all(self.document.get(key) in (None, value) for key, value in keys.requires.items())
            and set(names) <= set(keys.classes)
        )

    def has_size_mismatch(self, key: str, sizes: Mapping[str, int]) -> bool:
        values = self.script.get_sizes(key)
        # `hidden_dim` is the hidden size in some scripts, and the intermediate size in others.
        return bool(values) and sizes[key] not in values and not (key == "n_embd" and values == [sizes["n_inner"]])

    def is_stale(self, sizes: Mapping[str, int]) -> bool:
        """Return whether its n_embd or n_layer differs from `sizes`, as in a teacher's config or script defaults."""
        return self.has_size_mismatch("n_embd", sizes) or self.has_size_mismatch("n_layer", sizes)

    def read_hyperparameters(self, table: Table) -> list[tuple[str, Any]]:
        if not self.is_read_by(table):
            return list(self.script.read_hyperparameters())
        values = read_config(
            table.config, {key: parse_scalar(item) for key, item in self.document.items()}, self.origin
        )
        return [(key, value) for key, value in values.items() if key in _HYPERPARAMETERS]

    def find_unsupported_entries(self, table: Table, config: ModelConfig) -> Iterator[tuple[Entry, str]]:
        """Yield each entry that may change the logits and that is not read, with the name of its feature, if any."""
        classes = self.document.get("auto_map")
        if isinstance(classes, dict) and any(str(name).startswith("AutoModel") for name in classes):
            yield Entry("auto_map", "", classes), "custom model code"
        if self.is_read_by(table):
            return
        keys = table.config
        known_keys = {*keys.aliases, *(key for names in keys.keys.values() for key in names)}
        known_keys |= {key for key, value in keys.assumes.items() if self.document.get(key) == value}
        sizes = config.sizes | {"attention_scale": config.get_attention_scale(0) if config.n_head else math.nan}
        include_unknown = self._is_in_model_arguments(table, config.sizes)
        yield from self.script.find_unsupported_entries(sizes, known_keys, include_unknown=include_unknown)

    def _is_in_model_arguments(self, table: Table, sizes: Mapping[str, int]) -> bool:
        """Return whether it is, or is nested in, the arguments of a class that may use any key."""
        if (script := self.script.find_model_arguments()) is None:
            return False
        arguments = SavedConfig(script, self.origin)
        # The weights may be in another layout than that of the stock class that saved the config.
        is_stock_class = script.document.get("architectures") and arguments.is_read_by(get_transformers_table())
        return not (is_stock_class or arguments.is_read_by(table) or arguments.is_stale(sizes))


@dataclass(frozen=True, kw_only=True)
class SavedValues:
    """The values that each source in a model's files gives, by their names in mapping tables."""

    sizes: dict[str, int]  # from the tensor shapes
    layout_config: SavedConfig
    layout_values: dict[str, Any]
    script_configs: list[SavedConfig]
    applied_configs: list[SavedConfig]  # those of `script_configs` that gave `script_values`
    unapplied_configs: list[SavedConfig]  # stale training configs that a current config supersedes
    script_values: dict[str, Any]  # has no key of `layout_values`
    recorded_values: dict[str, Any]  # from gpt2port's metadata

    @property
    def current_configs(self) -> list[SavedConfig]:
        return [config for config in self.applied_configs if not config.is_stale(self.sizes)]

    @functools.cached_property
    def configured_values(self) -> dict[str, Any]:
        """The values of all configs, except a plain "gelu", whose form the layout determines."""
        values = {key: value for key, value in self.script_values.items() if key != "activation" or value != GELU}
        return values | self.layout_values


def is_in_model_directory(container: Container, table: Table) -> bool:
    """Return whether the weights have the path that the layout's program expects in a model directory."""
    is_in_subdirectory = table.get_model_directory(container.path) != container.path.parent
    return container.format.is_directory or is_in_subdirectory or table.directory.is_weights_file(container.path.name)


def is_standalone_file(container: Container, table: Table) -> bool:
    """Return whether adjacent files are unrelated to the weights, as for a single file that gpt2port wrote."""
    is_gpt2port_output = container.conversion_metadata is not None and not container.stale_checksums
    is_self_contained = container.format.is_self_contained or is_gpt2port_output
    return not container.files or (is_self_contained and not is_in_model_directory(container, table))


def get_config_table(container: Container) -> Table:
    """Return the table that locates the config of a file in no known layout. gptmodel's accepts any dict."""
    hf_table = get_transformers_table()
    return hf_table if is_in_model_directory(container, hf_table) else load_table("gptmodel")


def read_layout_config(container: Container, table: Table) -> SavedConfig:
    """Return the config that the layout's program saves, inside the weights file or adjacent to it. It may be empty."""
    file_name, within, origin = table.config.file, table.config.container_key, str(container.path)
    for key in [within or "", *table.config.alternate_container_keys]:
        if isinstance(document := container.metadata.get(key), dict):
            return SavedConfig.from_document(document, origin)
    path = table.get_model_directory(container.path) / (file_name or "")
    if file_name and not is_standalone_file(container, table) and os.path.lexists(path):
        return SavedConfig.from_document(read_json(path), str(path), path)
    return SavedConfig.from_document({} if file_name or within else container.metadata, origin)


def find_script_configs(
    container: Container, table: Table, layout_config: SavedConfig, sizes: Mapping[str, int]
) -> list[SavedConfig]:
    """Return each dict that a script saved, including `layout_config`, since it may have a script's keys too."""
    if container.conversion_metadata and not container.stale_checksums:
        return []
    configs = _split_document(layout_config.document, container, layout_config.path) if layout_config.path else []
    if container.format.layout:
        return configs
    metadata = {key: parse_config_text(key, value) for key, value in container.metadata.items()}
    configs += _split_document(metadata, container, None)

    if is_standalone_file(container, table) or (layout_config.path and layout_config.is_read_by(table)):
        return configs
    for path in map(container.path.with_name, list_config_file_names(container.path.stem)):
        if path != layout_config.path and file_exists(path):
            # An adjacent file may be unrelated, so it is used only if its n_embd and n_layer match the tensors.
            file_configs = _split_document(_read_document(path), container, path)
            if any(config.script.get_sizes("n_embd") and not config.is_stale(sizes) for config in file_configs):
                configs += file_configs
    return configs


def find_settings_sidecar(container: Container) -> Path | None:
    """Return the file with the settings, the history and the config of an output that cannot embed them."""
    path = container.path.with_name(container.path.name + SETTINGS_SUFFIX)
    return path if container.files and not container.conversion_metadata and file_exists(path) else None


def read_optional_json(path: Path) -> dict[str, Any]:
    """Return the JSON object at `path`, or an empty dict if the file is missing or invalid."""
    try:
        return read_json(path) if file_exists(path) else {}
    except Gpt2PortError:
        return {}


def _split_document(document: Any, container: Container, path: Path | None) -> list[SavedConfig]:
    if not isinstance(document, dict):
        return []
    origin = path or container.path
    return [
        SavedConfig(config, f"{origin} ({config.key_path})" if config.key_path else str(origin), path)
        for config in parse_configs(document, path.stem if path else "")
    ]


def _read_document(path: Path) -> Any:
    """Return None for a file that does not parse, since nothing shows that it belongs to this model."""
    if path.suffix == ".json":
        return read_optional_json(path)
    try:
        text = read_text(path, limits.MAX_TABLE_BYTES)
        return tomllib.loads(text) if path.suffix == ".toml" else parse_yaml(text)
    except Gpt2PortError, ValueError, RecursionError:
        return None
