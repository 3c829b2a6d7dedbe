"""An output's path, and the existing files that it would replace."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from gpt2port.errors import InvalidOptionError
from gpt2port.export.output_format import find_formats_by_suffix
from gpt2port.formats import shards
from gpt2port.formats.container import Format
from gpt2port.loading.find_tokenizer import apply_configured_tokenizer_class
from gpt2port.mapping import Table
from gpt2port.model import releases
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.options import Source
from gpt2port.tokenizer import FILE_NAMES, STYLES, Tokenizer, list_files_to_replace
from gpt2port.tokenizer.file_names import WORDPIECE_VOCAB, list_named_templates
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import read_small_file

_SIZE_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 1 << 10, "mi": 1 << 20, "gi": 1 << 30}


@dataclass(frozen=True)
class LabeledPath(os.PathLike[str]):
    """An output directory that messages call `label`, such as a temporary copy of a Hub repository."""

    path: Path
    label: str

    def __fspath__(self) -> str:
        return str(self.path)


@dataclass(frozen=True)
class Destination:
    path: Path  # a file or a directory
    format: Format
    table: Table
    is_directory: bool
    label: str | None = None  # replaces `path` in messages
    replaces_tokenizer: bool = False  # whether the output's tokenizer replaces an existing one
    kept_tokenizer_paths: tuple[Path, ...] = ()  # of an existing tokenizer that the output keeps

    @classmethod
    def from_output(cls, output: Source | None, format: Format, table: Table, source: Checkpoint) -> Self:
        """A directory layout gets a directory, unless `output` has a file suffix. `source` sets the default name."""
        path = Path(os.path.expanduser(output or "."))  # noqa: PTH111 - `~name` may be a file name
        default_name = _build_default_name(source)
        is_directory_path = path.is_dir() or os.fspath(output or "").endswith(("/", os.sep))
        is_file_path = not is_directory_path and bool(find_formats_by_suffix(path))
        if is_file_path and table.directory.modelfile:
            raise InvalidOptionError(
                f"{path} has a file suffix, but the {table.name} layout is a directory.",
                f"Pass a directory as the output, or omit {format_option('to')} to write only the file.",
            )
        if format.is_directory or (format.name in table.directory.weights and not is_file_path):
            path = path if output else Path(f"{default_name}_{Path(table.name).stem}")
            return cls(path, format, table, True, output.label if isinstance(output, LabeledPath) else None)
        return cls(path / (default_name + format.suffixes[0]) if is_directory_path else path, format, table, False)

    @property
    def directory(self) -> Path:
        return self.path if self.is_directory else self.path.parent

    @property
    def weights_name(self) -> str:
        if not self.is_directory:
            return self.path.name
        weights_names = self.table.directory.weights
        return self.format.entry_file_name or weights_names.get(self.format.name, releases.CHECKPOINT_PREFIX)

    @property
    def entry_names(self) -> list[str]:
        """The files from which a loader may start, the least preferred first."""
        if self.format.is_directory:
            return self.format.get_file_patterns(self.weights_name)[:1]
        if self.is_directory:
            return shards.add_index_names(self.table.directory.weights.values())[::-1]
        return [self.path.name]

    @property
    def tokenizer_style(self) -> str | None:
        """The style of the directory's tokenizer files, if its program reads any."""
        if not self.is_directory:
            return None
        return self.table.directory.tokenizer or (self.format.tokenizer_style if self.format.is_directory else None)

    @property
    def has_tokenizer_files(self) -> bool:
        """False for nanoGPT's directory, whose meta.pkl can store only a character table."""
        return self.tokenizer_style not in (None, "nanogpt")

    @property
    def needs_tokenizer(self) -> bool:
        """Whether the written files depend on GPT-2's tokenizer if the source has none."""
        return self.has_tokenizer_files or self.format.requires_tokenizer or not self.format.stores_conversion_metadata

    def format_path(self, path: Path) -> str:
        """Return the name that messages use for `path`, which is in the output directory."""
        return str(path) if self.label is None else (self.label / path.relative_to(self.directory)).as_posix()

    def get_relative_name(self, path: Path) -> str:
        return path.relative_to(self.directory).as_posix()  # named chat templates and ONNX graphs are in subdirectories

    def parse_shard_size(self, size: int | str | None) -> int | None:
        """Return `size` in bytes. It is a byte count, or a string such as `500MB` or `2GiB`."""
        if size is None:
            return None
        if self.format.is_directory or not (self.is_directory and self.table.directory.shards):
            raise InvalidOptionError(
                f"Only a directory for transformers can be sharded, not this {self.format.name} output.",
                f"Write one with {format_option('to', 'hf')}, or omit {format_option('max_shard_size')}.",
            )
        match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *([kmg]i?|)b?", str(size).strip().lower())
        if not (byte_count := match and int(float(match[1]) * _SIZE_UNITS[match[2]])):
            raise InvalidOptionError(f"{size} is not a size.", "Write it as 500MB, 2GiB or a number of bytes.")
        return byte_count

    def find_tokenizer(self) -> Tokenizer | None:
        """Return the existing tokenizer with which the output would be loaded."""
        if not self.tokenizer_style:
            return Tokenizer.find(self.directory, prefix=f"{self.weights_name}.")
        any_style = not self.format.stores_conversion_metadata
        tokenizer = Tokenizer.find(self.directory, self.tokenizer_style, any_style=any_style)
        if tokenizer is None or (list(tokenizer.files) == [WORDPIECE_VOCAB] and tokenizer.error_message):
            return None
        tokenizer = replace(tokenizer, origin=self.label or tokenizer.origin)
        return apply_configured_tokenizer_class(self.directory, tokenizer)

    def has_adapter(self) -> bool:
        """Return whether the directory has an adapter that transformers would apply to the output."""
        return self.tokenizer_style == "hf" and (self.directory / shards.ADAPTER_CONFIG_FILE).exists()

    def list_files_to_replace(self, sidecar_names: Iterable[str] = ()) -> list[Path]:
        """Return the old model's files, and any other existing file that has one of `sidecar_names`."""
        patterns = self.format.get_file_patterns(self.weights_name)
        if self.is_directory and not self.format.is_directory:
            weights = map(Path, self.table.directory.weights.values())
            patterns += self.entry_names + [f"{name.stem}-?????-of-?????{name.suffix}" for name in weights]
        if self.is_directory:
            patterns += filter(None, [self.table.config.file, *self.table.directory.extra_files])
        if self.has_adapter():
            patterns.append(shards.ADAPTER_CONFIG_FILE)
        names = [self.weights_name + shards.SETTINGS_SUFFIX]
        names += self._list_old_tokenizer_names() if self.replaces_tokenizer else []
        names += [name for name in sidecar_names if self.directory / name not in self.kept_tokenizer_paths]
        patterns += map(glob.escape, names)
        # Path.glob would skip a broken link.
        names = [name for pattern in patterns for name in sorted(glob.glob(pattern, root_dir=self.directory))]  # noqa: PTH207
        return [self.directory / name for name in dict.fromkeys(names)]

    def list_unrelated_names(self) -> list[str]:
        """Return the files that have a tokenizer file's name but are not part of the existing tokenizer."""
        old_names = self._list_old_tokenizer_names()
        return [name for name in FILE_NAMES if name not in old_names and (self.directory / name).is_file()]

    def _list_old_tokenizer_names(self) -> list[str]:
        """Return the files that would override or contradict a new tokenizer."""
        if not self.tokenizer_style:
            return [f"{self.weights_name}.{name}" for name in FILE_NAMES]
        present = [name for name in STYLES[self.tokenizer_style] if (self.directory / name).is_file()]
        present += list_named_templates(self.directory)
        return list_files_to_replace(present, self.tokenizer_style, lambda name: read_small_file(self.directory / name))


def _build_default_name(source: Checkpoint) -> str:
    if not source.has_builtin_schema:
        return "converted"
    release = releases.find_release_by_shape(source.config)
    return f"gpt2_{release.name if release else 'custom'}_{'pretrained' if source.release else 'converted'}"
