"""Reads the other files in a PEFT adapter's directory: a value head, a tokenizer and configs."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gpt2port.adapters.base_history import list_contradictions
from gpt2port.errors import AdapterError
from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container
from gpt2port.loading import find_tokenizer, locate, resolve_settings
from gpt2port.mapping.config_keys import SCALE_KEYS, read_config, resolve_attention_scales
from gpt2port.mapping.names import matches_any_glob
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig, list_head_counts
from gpt2port.model.schema import get_transformers_table
from gpt2port.model.settings import GENERATION_FILE, Settings
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import file_exists, read_json


def add_value_head(adapter: Container) -> Container:
    """Add the value head that TRL saves in the adapter's directory, under the file name of a full model."""
    path = adapter.path.with_name(hf_directory.WEIGHT_FILES["pth"])
    head = locate.read_local_header(path) if file_exists(path) else None
    if head is None or not all(matches_any_glob(name, get_transformers_table().extra_heads) for name in head.tensors):
        return adapter
    tensors = adapter.tensors | head.require_tensor_data().tensors
    return replace(adapter, tensors=tensors, files=[*adapter.files, *head.files])


def apply_sidecar_files(model: Checkpoint, base_path: Path, adapter_config_path: Path) -> Checkpoint:
    """Return the merged `model` with the tokenizer, the settings and the head count in the adapter's directory."""
    directory, settings, container = adapter_config_path.parent, model.settings, model.container
    config_path, files = directory / hf_directory.CONFIG_FILE, [adapter_config_path]
    if file_exists(config_path) and config_path not in model.files:
        model = replace(model, model_config=_reconcile_config(config_path, model.config, base_path))
    if directory.resolve() != base_path.parent.resolve():
        search = find_tokenizer.TokenizerSearchResult(find_tokenizer.find_directory_tokenizer(directory))
        if not search.tokenizer:
            search = find_tokenizer.find_trainer_run_tokenizer(directory.absolute(), model.vocab_size)
        if search.tokenizer:
            container = replace(container, tokenizer=search.tokenizer, is_tokenizer_inferred=search.is_unconfirmed)
            model = model.add_notes(*filter(None, [search.note]))
            settings = find_tokenizer.update_settings_for_new_tokenizer(settings, model.own_tokenizer, search.tokenizer)
        if file_exists(config_path):
            settings |= resolve_settings.read_document_settings(read_json(config_path))
            files.append(config_path)
        if file_exists(path := directory / GENERATION_FILE):
            settings |= Settings(generation=read_json(path))
            files.append(path)
    settings = settings.drop_stale_labels(model.config)
    return replace(model, container=container, settings=settings, files=[*model.files, *files])


def _reconcile_config(path: Path, config: ModelConfig, base_path: Path) -> ModelConfig:
    """Return the base's `config`. The one at `path` may add the head count, but may not contradict a hyperparameter."""
    values: dict[str, Any] = {**read_config(get_transformers_table().config, read_json(path), path)}
    if config.n_head is None and values.get("n_head") in list_head_counts(config.n_embd):
        config = replace(config, n_head=int(values["n_head"]))
    expected: dict[str, object] = {key: values[key] for key in ("n_head", "activation", "epsilon") if key in values}
    if values.keys() & SCALE_KEYS and not list_contradictions(expected, config):
        scales = resolve_attention_scales(values, config.sizes, path)
        expected["attention_scales"] = replace(config, attention_scales=scales).attention_scales
    if contradictions := list_contradictions(expected, config):
        raise AdapterError(
            f"{path} contradicts the base, {base_path}: it has {'; '.join(contradictions)}.",
            "If the adapter was trained with these values, "
            f"pass {format_option('base')} with a copy of the base that has them in its config.",
            "If not, remove that file.",
        )
    return config
