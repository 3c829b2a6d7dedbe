"""The registry of file formats. A format is a module with a `FORMAT` (see container.py) and a line in `_MODULES`."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING

from gpt2port.errors import InvalidOptionError
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import read_file_prefix

if TYPE_CHECKING:  # `--help` lists the format names, and must not import NumPy
    from gpt2port.formats.container import Container, Format

# Format name -> module name. A suffix that two formats share, such as .bin, selects the first.
_MODULES = {
    "pth": "pth",
    "safetensors": "safetensors",
    "gguf": "gguf",
    "tf": "bundle",
    "llmc": "llmc",
    "dcp": "dcp",
    "onnx": "onnx",
}
# In order of precedence, for a directory that contains several.
_READ_ONLY_MODULES = {"h5": "h5", "msgpack": "flax", "keras": "keras_hub"}
OUTPUT_FORMAT_NAMES = tuple(_MODULES)
FORMAT_NAMES = (*_MODULES, *_READ_ONLY_MODULES)
_ALIASES = {"pt": "pth", "torch": "pth", "pytorch": "pth", "safetensor": "safetensors", "tensorflow": "tf"}


def resolve_format_name(alias: str) -> str | None:
    """Return the format name for `alias`, such as `PyTorch` or `.pt`, or None if there is none."""
    name = alias.lower().removeprefix(".")
    return name if name in FORMAT_NAMES else _ALIASES.get(name)


def get_output_format(alias: str) -> Format:
    """Return the writable format for `alias`."""
    name = resolve_format_name(alias)
    if name is None:
        raise InvalidOptionError(f"{alias} is not a format.", f"Specify one of {', '.join(_MODULES)}.")
    if name in _READ_ONLY_MODULES:
        raise InvalidOptionError(
            f"gpt2port reads the {name} format and its layouts, but does not write them.",
            f"Choose another layout or format, such as {format_option('to', 'hf')} for transformers.",
        )
    return _import_format(name)


def list_output_formats() -> list[Format]:
    return [_import_format(name) for name in _MODULES]


def list_read_only_formats() -> list[Format]:
    return [_import_format(name) for name in _READ_ONLY_MODULES]


def find_read_only_models(file_names: list[str]) -> list[str]:
    """Return the `file_names` that may be a model in a read-only format. A default name excludes all others."""
    formats = list_read_only_formats()
    default_names = [name for format in formats for name in format.default_file_names if name in file_names]
    suffixes = tuple(suffix for format in formats for suffix in format.suffixes)
    return default_names[:1] or [name for name in file_names if name.lower().endswith(suffixes)]


def read_container(path: Path) -> Container:
    """Read the header of a single file. Its signature determines the format, and its name does not."""
    from gpt2port.formats.unsupported_files import build_unsupported_file_error

    signature = read_file_prefix(path)
    # Reversed, so that pth is tried last: a safetensors file can start with the same bytes as a pickle.
    for format in map(_import_format, reversed(FORMAT_NAMES)):
        if format.matches_signature(signature):
            return format.read(path)
    raise build_unsupported_file_error(path, FORMAT_NAMES)


def _import_format(name: str) -> Format:
    module_name = (_MODULES | _READ_ONLY_MODULES)[name]
    return importlib.import_module(f"{__name__}.{module_name}").FORMAT
