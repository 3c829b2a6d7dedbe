"""Refuses a destination at which the output would destroy a user's file, or would be shadowed by another model."""

import os
from collections.abc import Collection
from pathlib import Path

from gpt2port.errors import DestinationError
from gpt2port.export.destination import Destination
from gpt2port.export.output_format import find_formats_by_suffix
from gpt2port.formats import dcp, hf_directory
from gpt2port.formats.shards import ADAPTER_CONFIG_FILE
from gpt2port.mapping import load_table
from gpt2port.utils.arguments import format_option
from gpt2port.utils.staging import list_partially_replaced_files

_ADVICE = "Choose another output."


def validate_destination(
    destination: Destination, source_paths: list[Path], *, force: bool, sidecar_names: Collection[str] = ()
) -> None:
    """Raise on a conflict. `force` allows replacing an old model and `sidecar_names`, but never `source_paths`."""
    _validate_not_shadowed(destination)
    for name in set(sidecar_names) & set(destination.list_unrelated_names() if destination.tokenizer_style else ()):
        if (path := destination.directory / name) not in destination.kept_tokenizer_paths:
            raise DestinationError(f"{destination.format_path(path)} conflicts with a tokenizer file.", _ADVICE)
    old_paths = destination.list_files_to_replace(sidecar_names)
    for path in filter(Path.exists, old_paths):
        if not path.is_file():
            raise DestinationError(f"{path} is not a regular file.", _ADVICE)
        if any(source.exists() and path.samefile(source) for source in source_paths):
            raise DestinationError(f"{path} is part of the source, which is never replaced.", _ADVICE)

    interrupted_names = list_partially_replaced_files(destination.path)
    old_paths = [path for path in old_paths if destination.get_relative_name(path) not in interrupted_names]
    for path in old_paths:  # a chat template is replaced only as part of a tokenizer in this very directory
        is_linked = path.parent != destination.directory and path.parent.is_symlink()
        if path.suffix == ".jinja" and (is_linked or destination.find_tokenizer() is None):
            raise DestinationError(
                f"{destination.format_path(path)} is a chat template that may belong to something else, "
                "and would become the model's.",
                "Move it, or choose another output.",
            )
    if old_paths and not force:
        advice = f"Replace it with {format_option('force', True)}, or choose another output."
        raise DestinationError(f"{old_paths[0]} already exists.", advice)


def _validate_not_shadowed(destination: Destination) -> None:
    path = destination.path
    if not destination.is_directory:
        if config_path := _find_shadowing_config(destination):
            advice = "Pass the directory as the output."
            raise DestinationError(f"{path} would be read with {config_path}, another model's config.", advice)
    elif path.is_dir():
        if name := _find_shadowing_model(destination):
            raise DestinationError(f"{path} contains another model, {name}, which would be opened instead.", _ADVICE)
    elif os.path.lexists(path):
        raise DestinationError(f"{path} is a file, but this layout is a directory.", _ADVICE)


def _find_shadowing_config(destination: Destination) -> Path | None:
    """Return the config of a model directory whose weights have the path of the single-file output."""
    table = destination.table
    if not table.directory.weights:
        table = load_table(destination.format.layout or table)
    directory = table.get_model_directory(destination.path)
    config_path = directory / (table.config.file or "")
    is_weights_path = directory != destination.directory or destination.path.name in table.directory.weights.values()
    return config_path if is_weights_path and config_path.is_file() else None


def _find_shadowing_model(destination: Destination) -> str | None:
    """In a directory, an adapter is opened first, then transformers' weights, then a distributed checkpoint."""
    directory, format = destination.path, destination.format
    if destination.tokenizer_style != "hf" and hf_directory.is_adapter_directory(directory):
        return ADAPTER_CONFIG_FILE
    if format.is_directory and not format.entry_file_name:  # next to another model, it is opened by its prefix
        return None
    names = sorted(hf_directory.ENTRY_FILES)
    if destination.weights_name not in names:
        names += dcp.find_checkpoints(directory)
    if Path(destination.weights_name).parent.name:  # any model in the directory precedes one in a subdirectory
        names += sorted(path.name for path in directory.iterdir() if path.is_file() and find_formats_by_suffix(path))
    return next((name for name in names if name not in destination.entry_names and (directory / name).exists()), None)
