"""Writes an output's files into the staging directory, and commits them under their final names."""

import json
import os
import shutil
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gpt2port.export.destination import Destination
from gpt2port.formats import pth, shards
from gpt2port.formats.container import Contents
from gpt2port.formats.documents import iter_tensors
from gpt2port.loading.locate import SIDECAR_FILE_NAMES
from gpt2port.model.adam import ParamState
from gpt2port.utils.display import show_progress_bar
from gpt2port.utils.files import serialize_json
from gpt2port.utils.notes import Note
from gpt2port.utils.staging import StagingDirectory


@dataclass
class OutputFiles:
    destination: Destination
    contents: Contents  # of the weights file
    sidecar_files: dict[str, bytes] = field(default_factory=dict)  # such as the config, by name
    torch_files: dict[str, Any] = field(default_factory=dict)  # an optimizer's files, as objects for torch.save
    optimizer_entries: dict[str, ParamState] = field(default_factory=dict)  # the optimizer state in any of the files
    renames: dict[str, str] = field(default_factory=dict)  # existing files that must not be loaded with the output
    notes: list[Note] = field(default_factory=list)
    next_command: str | None = None  # that must be run before the output's program can use it

    @property
    def sidecar_names(self) -> list[str]:
        """The names of all files except the weights."""
        return [*self.sidecar_files, *self.torch_files]

    @property
    def nbytes(self) -> int:
        documents = [self.contents.tensors, self.contents.metadata, self.torch_files]
        return sum(tensor.nbytes for _, tensor in iter_tensors(documents))

    def extend_settings_sidecar(self, entries: dict[str, Any], note_code: str, subject: str) -> None:
        """Store the settings and `entries` next to a weights file that cannot embed conversion metadata."""
        assert self.contents.conversion_metadata
        name = self.destination.weights_name + shards.SETTINGS_SUFFIX
        if name not in self.sidecar_files:
            self.notes.append(Note(note_code, f"the format cannot store {subject}, so {name} does"))
            self.sidecar_files[name] = serialize_json(self.contents.conversion_metadata.settings)
        self.sidecar_files[name] = serialize_json(json.loads(self.sidecar_files[name]) | entries)

    def plan_renames(self, names: Collection[str]) -> str:
        """Make the commit append an unused suffix to the existing files `names`, and return that suffix."""
        suffix = ".old"
        while any(os.path.lexists(self.destination.directory / (name + suffix)) for name in names):
            suffix += ".old"
        self.renames |= {name: name + suffix for name in names}
        return suffix


def write_files(output: OutputFiles, stage: StagingDirectory, max_shard_bytes: int | None, progress: bool) -> Path:
    """Write all files into `stage`. Return the path of the weights file, or of its shard index."""
    destination = output.destination
    for name, data in output.sidecar_files.items():
        (stage.directory / name).parent.mkdir(exist_ok=True)
        (stage.directory / name).write_bytes(data)
    with show_progress_bar(f"Writing {destination.format_path(destination.path)}", output.nbytes, progress) as advance:
        for name, document in output.torch_files.items():
            pth.dump(stage.directory / name, document, advance)
        weights_path = stage.directory / destination.weights_name
        weights_path.parent.mkdir(exist_ok=True)
        if max_shard_bytes:
            return shards.write_shards(destination.format, weights_path, output.contents, advance, max_shard_bytes)
        destination.format.write(weights_path, output.contents, advance)
        return weights_path


def commit_output(output: OutputFiles, stage: StagingDirectory) -> list[Note]:
    """Replace the old files by the staged ones. Return a note on old files that are removed with no replacement."""
    destination, directory = output.destination, output.destination.directory
    if destination.is_directory and not directory.exists():
        stage.commit_directory(directory)
        return []

    written = set(stage.list_files())
    old_names = map(destination.get_relative_name, destination.list_files_to_replace())
    removed = [name for name in old_names if name not in written and name not in output.renames]
    if destination.is_directory:  # after a kill, the stage must contain a complete model, including any retained config
        for name in SIDECAR_FILE_NAMES - written - set(removed):
            if (directory / name).is_file():
                shutil.copyfile(directory / name, stage.directory / name)
    weights_names = sorted(written - output.sidecar_files.keys() - SIDECAR_FILE_NAMES)
    renamed_paths = []
    try:  # the renames come first, so that a kill never leaves those files next to the new weights
        for old_name, new_name in output.renames.items():
            renamed_paths.append(((directory / old_name).rename(directory / new_name), directory / old_name))
        stage.commit_files(directory, weights_names, destination.entry_names, removed)
    except OSError:
        for new_path, old_path in renamed_paths:
            new_path.rename(old_path)
        raise
    return [Note("old_files_removed", f"removed the old model's {', '.join(removed)}")] if removed else []
