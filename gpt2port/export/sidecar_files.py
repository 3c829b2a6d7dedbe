"""Assembles what accompanies an output's tensors: its config, settings, tokenizer and conversion metadata."""

import fnmatch
import json
from pathlib import Path
from typing import Any

from gpt2port.errors import CorruptFileError, InvalidConfigError
from gpt2port.export import ollama, sampling_parameters
from gpt2port.export.chat_template import validate_for_llama_cpp
from gpt2port.export.destination import Destination
from gpt2port.export.metadata_builder import build_conversion_metadata, get_config_values
from gpt2port.export.planner import Plan
from gpt2port.export.tokenizer_files import add_program_tokenizer_file, add_tokenizer
from gpt2port.export.writer import OutputFiles
from gpt2port.formats.container import Contents
from gpt2port.formats.shards import ADAPTER_CONFIG_FILE
from gpt2port.mapping import Table
from gpt2port.mapping.config_keys import write_config
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.setting_types import find_type_errors
from gpt2port.model.settings import GENERATION_FILE, Settings
from gpt2port.tensors import dtypes
from gpt2port.utils.files import file_exists, read_small_file, serialize_json
from gpt2port.utils.notes import Note

_CONFIG_KEY = "gpt2port.config"  # in the settings sidecar


def assemble_files(checkpoint: Checkpoint, plan: Plan, table: Table, destination: Destination) -> OutputFiles:
    """Return the output's files. Whatever the weights file cannot embed goes into a sidecar file."""
    metadata = build_conversion_metadata(checkpoint, plan, table)
    output = OutputFiles(destination, Contents(plan.tensors, conversion_metadata=metadata))
    add_tokenizer(checkpoint, output)
    if checkpoint.has_builtin_schema:
        settings = _resolve_settings(checkpoint, table, destination)
        values = _get_table_values(checkpoint, plan, table) | settings.to_canonical()
        config = write_config(table.config, values, settings.entries)
        program_entries = _build_program_entries(checkpoint, output)
        add_program_tokenizer_file(checkpoint, output)
        _add_settings(checkpoint, settings.generation, output)
        if destination.table.directory.modelfile:
            ollama.add_modelfile(checkpoint, output)
        elif destination.table.program == "llama.cpp" and checkpoint.valid_tokenizer:
            validate_for_llama_cpp(checkpoint.valid_tokenizer)
    else:
        config, program_entries = write_config(table.config, checkpoint.sizes, {}), {}
    if destination.has_adapter():
        new_name = ADAPTER_CONFIG_FILE + output.plan_renames([ADAPTER_CONFIG_FILE])
        text = f"renamed {ADAPTER_CONFIG_FILE} to {new_name}, or transformers would apply that adapter"
        output.notes.append(Note("adapter_config_renamed", text))
    for pattern, entries in table.extra_heads.items():
        if fnmatch.filter(plan.tensors, pattern):
            config |= entries
    _add_config(config | program_entries | destination.format.build_config_entries(output.contents), table, output)
    return output


def _resolve_settings(checkpoint: Checkpoint, table: Table, destination: Destination) -> Settings:
    """Return the settings to write. Raise for a value on which the output's program would fail."""
    settings = checkpoint.settings
    are_read = destination.tokenizer_style == "hf" or destination.table.program in sampling_parameters.PARAMETER_NAMES
    if are_read and (errors := find_type_errors(settings.entries) + find_type_errors(settings.generation or {})):
        raise InvalidConfigError(
            f"The configs of {checkpoint.path} have {'; '.join(errors)}.",
            f"Correct or delete each of these keys in its config.json or {GENERATION_FILE}.",
        )
    settings = Settings.from_json(settings.to_json())
    kept_tokenizer = checkpoint.valid_tokenizer if destination.kept_tokenizer_paths else None
    if kept_tokenizer and kept_tokenizer.identity != "gpt2":  # only the old config.json may have named its class
        settings |= Settings({"tokenizer_class": kept_tokenizer.pipeline.class_name})
    if "eos_id" in table.config.keys:  # transformers never takes these ids from the tokenizer
        settings = settings.fill_special_ids(checkpoint.special_ids, checkpoint.vocab_size)
    return settings


def _get_table_values(checkpoint: Checkpoint, plan: Plan, table: Table) -> dict[str, Any]:
    """Return the values that a table's [config.keys] may name, except for the settings."""
    config = checkpoint.config
    stored_groups = {slot.rule.optional for slot in plan.slots.values()}
    values = get_config_values(config)
    values |= {rule.optional: rule.optional in stored_groups for rule in table.rules.values() if rule.optional}
    values |= {
        "epsilon": float(config.epsilon),  # llama.cpp and transformers reject an integer
        "tied": checkpoint.is_tied or config.is_classifier,
        "head_width": config.n_embd // config.n_head if config.n_head else None,
        "dtype": dtypes.promote_dtypes(tensor.dtype for tensor in plan.tensors.values()),
    }
    if config.is_classifier:
        values["n_class"] = config.n_out
    if "eos_id" in table.config.keys:  # null if unknown, or transformers would default to GPT-2's
        values |= {"bos_id": None, "eos_id": None}
    return values


def _build_program_entries(checkpoint: Checkpoint, output: OutputFiles) -> dict[str, Any]:
    """Return the config entries that override a default of the output's program."""
    destination, settings, tokenizer = output.destination, checkpoint.settings, checkpoint.tokenizer
    if destination.table.program in sampling_parameters.PARAMETER_NAMES:
        output.notes += sampling_parameters.describe_unsupported(settings, destination.table.program)
        return sampling_parameters.build_parameters(settings, checkpoint.config.n_ctx, "llama.cpp")
    if destination.tokenizer_style != "hf":
        return {}
    lacks_tokenizer = tokenizer.error_message if tokenizer else not destination.find_tokenizer()
    return {"tokenizer_class": settings.missing_tokenizer_class} if lacks_tokenizer else {}


def _add_config(config: dict[str, Any], table: Table, output: OutputFiles) -> None:
    """Store `config` as a file in the directory, in the dict that wraps the weights, or as file metadata."""
    file_name, config_key = table.config.file, table.config.container_key
    if file_name and output.destination.is_directory:
        output.sidecar_files[file_name] = serialize_json(config)
    if table.wrapper.key and output.destination.format.supports_nested_state_dict:
        output.contents.state_dict_key = table.wrapper.key
        output.contents.metadata = ({config_key: config} if config_key else {}) | table.wrapper.extra_entries
    elif not (file_name or config_key):
        output.contents.metadata = config


def _add_settings(checkpoint: Checkpoint, generation_config: dict[str, Any] | None, output: OutputFiles) -> None:
    """Add the settings that are stored outside the config and the conversion metadata."""
    destination, settings = output.destination, checkpoint.settings
    for name in destination.table.directory.extra_files if destination.is_directory else []:
        if name == GENERATION_FILE:
            if generation_config is not None:
                output.sidecar_files[name] = serialize_json(generation_config)
        elif file_exists(path := checkpoint.path.with_name(name)):
            output.sidecar_files[name] = _read_extra_file(path)
    if destination.format.requires_tokenizer:
        output.contents.special_ids = checkpoint.special_ids
    if destination.format.stores_conversion_metadata:
        return
    if settings.has_custom_values() or checkpoint.special_ids != checkpoint.tokenizer_special_ids:
        output.extend_settings_sidecar({}, "settings_sidecar", "the model's settings")
    if destination.format.is_directory and not destination.table.config.file:
        output.extend_settings_sidecar(
            {_CONFIG_KEY: get_config_values(checkpoint.config)}, "config_sidecar", "a config"
        )


def _read_extra_file(path: Path) -> bytes:
    try:
        return serialize_json(json.loads(read_small_file(path))) if path.suffix == ".json" else read_small_file(path)
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(f"{path} is not valid JSON: {error}.", "Correct it, or copy it again.") from None
