"""Resolves an output's format, layout and dtype from the options and the output's suffix."""

import os
from dataclasses import replace
from pathlib import Path

from gpt2port.errors import InvalidOptionError
from gpt2port.formats import get_output_format, list_output_formats, resolve_format_name
from gpt2port.formats.container import Format
from gpt2port.hub.addresses import is_url, redact_credentials
from gpt2port.mapping import Layout, Table, find_builtin_layout, load_table
from gpt2port.mapping.table import DirectorySection
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.options import QUANTIZED_DTYPES, Source
from gpt2port.tensors import dtypes
from gpt2port.utils.arguments import format_option

_UNSUPPORTED_SUFFIXES = {  # of other file formats; a .pth under such a name would mislead
    *(".ort", ".h5", ".hdf5", ".keras", ".npz", ".npy", ".msgpack", ".pb", ".tflite", ".mlmodel", ".mlpackage"),
    *(".ggml", ".engine", ".trt", ".pt2", ".pte", ".ptl", ".torchscript", ".pkl", ".pickle", ".joblib", ".json"),
    *(".zip", ".gz", ".tgz", ".xz", ".7z"),
}


def resolve_format_and_layout(
    output: Source | None, format_name: str | None, to: Layout | None
) -> tuple[Format, Table]:
    """Infer whichever of `format_name` and `to` is None from the other, or from the suffix of `output`."""
    format_name, to = _swap_misplaced_names(format_name and str(format_name), to)
    format = get_output_format(format_name) if format_name else None
    _validate_output_path(output)
    suffix_formats = find_formats_by_suffix(Path(output or ""))
    hint = format or next(iter(suffix_formats), None)
    table = load_table(to or (hint and hint.layout) or "gptmodel")
    default_format = get_output_format(table.formats[0])  # raises for a read-only layout
    if format is None:
        format = suffix_formats[0] if suffix_formats and default_format not in suffix_formats else default_format

    is_foreign = format.is_self_contained and not _has_same_weights_file(table, load_table(format.layout or ""))
    if format.name not in table.formats or is_foreign:
        raise InvalidOptionError(
            f"The {table.name} layout is not stored in the {format.name} format.",
            f"Omit {format_option('to')} or the format, or choose one of its formats: {', '.join(table.formats)}.",
        )
    if format.is_self_contained and to is None:  # only the file was requested
        table = replace(table, directory=DirectorySection())
    return format, table


def find_formats_by_suffix(path: Path) -> list[Format]:
    return [format for format in list_output_formats() if path.suffix.lower() in format.suffixes]


def resolve_dtype(checkpoint: Checkpoint, format: Format, requested: str | None) -> str | None:
    """Return the dtype to write, or None if each tensor keeps its own."""
    present = {tensor.dtype for tensor in checkpoint.variables.values()}
    if requested is None and present <= set(format.dtypes) and (len(present) == 1 or format.supports_mixed_dtypes):
        return None
    dtype = requested or dtypes.promote_dtypes([*present, "float32"])
    if dtype not in format.dtypes:
        advice = f"Pass {' or '.join(format_option('dtype', name) for name in format.dtypes[:2])}."
        if dtype in QUANTIZED_DTYPES:
            advice = f"{dtype} requires {format_option('format', 'gguf')}."
        raise InvalidOptionError(f"The {format.name} format cannot store {dtype}.", advice)
    return dtype


def _swap_misplaced_names(format_name: str | None, to: Layout | None) -> tuple[str | None, Layout | None]:
    """Accept a format as `to` and a layout as `format_name`, if the name is unambiguous."""
    is_layout = not isinstance(to, str) or find_builtin_layout(to) or Path(to).is_file()
    misplaced_format = None if is_layout else resolve_format_name(str(to))
    misplaced_layout = format_name and not resolve_format_name(format_name) and find_builtin_layout(format_name)
    if not misplaced_layout:
        if misplaced_format and format_name and get_output_format(format_name).name != misplaced_format:
            raise InvalidOptionError(f"{to} and {format_name} are both formats.", "Pass only one.")
        return (misplaced_format, None) if misplaced_format else (format_name, to)
    if to and not misplaced_format and load_table(to).name != misplaced_layout:
        raise InvalidOptionError(f"{load_table(to).name} and {format_name} are both layouts.", "Pass only one.")
    return misplaced_format, misplaced_layout


def _validate_output_path(output: Source | None) -> None:
    if not isinstance(output, str | os.PathLike | None) or "\0" in str(output):
        raise InvalidOptionError(f"{output!r:.60} is not a path.", "Pass the output as a str or a Path.")
    path = Path(output or "")
    if isinstance(output, str) and is_url(output) and ("://" in output or not Path(path.parts[0]).is_dir()):
        raise InvalidOptionError(
            f"{redact_credentials(output)} is a URL, not a path.",
            f"To upload a model to the Hub, use push. For a directory of this name, start with .{os.sep}",
        )
    if path.suffix.lower() in _UNSUPPORTED_SUFFIXES and not path.is_dir():
        supported = dict.fromkeys(suffix for format in list_output_formats() for suffix in format.suffixes)
        raise InvalidOptionError(
            f"{path} ends in {path.suffix}, the suffix of a format that gpt2port does not write.",
            f"End the name in one of {', '.join(supported)}, or write a directory with {format_option('to', 'hf')}.",
        )


def _has_same_weights_file(table: Table, other: Table) -> bool:
    """Return whether `table` specifies the same weights file as `other` or one of its classifiers."""
    actual, *candidates = (
        {key: value for key, value in layout.document.items() if key not in ("description", "program", "folder")}
        for layout in (table, other, *other.classifiers)
    )
    return actual in candidates
