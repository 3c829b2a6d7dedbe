"""Collects a model's settings: special ids, labels, dropout rates, the generation config and pass-through keys."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gpt2port.formats.container import Container
from gpt2port.formats.history import SIDECAR_KEY
from gpt2port.loading.saved_configs import (
    SIDECAR_CONFIG_KEY,
    SavedConfig,
    find_script_configs,
    find_settings_sidecar,
    get_config_table,
    read_layout_config,
)
from gpt2port.loading.script_config import parse_configs
from gpt2port.mapping import Table
from gpt2port.mapping.config_keys import get_unknown_entries
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import get_transformers_table
from gpt2port.model.settings import GENERATION_FILE, Settings
from gpt2port.utils.files import file_exists, read_json


def resolve_settings(
    container: Container,
    table: Table,
    layout_config: SavedConfig,
    script_configs: list[SavedConfig],
    *,
    use_metadata: bool,
) -> tuple[Settings, list[Path]]:
    """Return the merged settings and the files that were read. `use_metadata` adds the conversion metadata's."""
    settings, paths = Settings(), []
    stores_all_keys = layout_config.path is not None and table.config.keeps_unknown
    for config in [*script_configs, layout_config]:
        document_settings = read_document_settings(config.document)  # sets the key order, and takes precedence
        settings |= document_settings | read_table_settings(config.document, table) | document_settings
        if config.path:
            paths.append(config.path)
        if config.is_from_transformers or (config is layout_config and stores_all_keys):
            unknown = get_unknown_entries(get_transformers_table().config, config.document)
            settings |= Settings({key: value for key, value in unknown.items() if config.path or str(key)[:1] != "_"})
            if config.path and file_exists(generation_path := config.path.with_name(GENERATION_FILE)):
                settings |= Settings(generation=read_json(generation_path))
                paths.append(generation_path)
    settings = settings.drop_keys(SIDECAR_KEY)
    rates = settings.get_dropout_rates()
    if any(not config.is_from_transformers and config.script.contradicts_dropout(rates) for config in script_configs):
        settings = settings.drop_keys(*Settings.from_canonical(rates).entries)  # so a resumed run must be given a rate
    if stores_all_keys:  # so a key that only the metadata has was deleted on purpose
        return settings, paths

    settings = settings.replace_special_ids(container.special_ids)
    if container.conversion_metadata and use_metadata:
        recorded = Settings.from_json(container.conversion_metadata.settings)
        if container.stale_checksums:  # another program saved the file last, so its values take precedence
            return (recorded | settings).replace_special_ids(container.special_ids), paths
        return settings | recorded, paths
    if path := find_settings_sidecar(container):
        return settings | Settings.from_json(read_json(path)).drop_keys(SIDECAR_CONFIG_KEY), [*paths, path]
    return settings, paths


def read_saved_settings(container: Container, config: ModelConfig) -> tuple[Settings, list[Path]]:
    """Return the settings of a file in no known layout, and the files that were read."""
    table = get_config_table(container)
    layout_config = read_layout_config(container, table)
    script_configs = find_script_configs(container, table, layout_config, config.sizes)
    current_configs = [script_config for script_config in script_configs if not script_config.is_stale(config.sizes)]
    return resolve_settings(container, table, layout_config, current_configs, use_metadata=True)


def get_constant_settings(table: Table) -> Settings:
    """Return the settings that the layout itself implies, such as a token classifier's class."""
    return Settings({key: value for key, value in table.config.constants.items() if key in table.config.kept_keys})


def read_table_settings(document: Mapping[str, Any], table: Table) -> Settings:
    """Return the settings that `document` has under the config keys of `table`."""
    values = {name: document[keys[0]] for name, keys in table.config.keys.items() if keys[0] in document}
    kept_entries = {key: document[key] for key in table.config.kept_keys if key in document}
    return Settings(kept_entries) | Settings.from_canonical(values)


def read_document_settings(document: Mapping[str, Any]) -> Settings:
    """Return the settings in `document` under transformers' keys, and its dropout rates under any name."""
    dropout_rates = parse_configs(document)[0].read_dropouts()
    return Settings.from_canonical(dropout_rates) | read_table_settings(document, get_transformers_table())
