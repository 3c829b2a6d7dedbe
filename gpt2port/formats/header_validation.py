"""The header checks that several readers share."""

from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from gpt2port.errors import CorruptFileError
from gpt2port.tensors import File


def are_valid_sizes(values: Iterable[object], bit_count: int = 56) -> bool:
    return all(type(value) is int and 0 <= value < 1 << bit_count for value in values)


def validate_file_size(file: File, expected_size: int) -> None:
    file.require_size(expected_size)
    if file.size != expected_size:
        cause = f"it has {file.size:,} bytes, but its contents end after {expected_size:,}"
        raise CorruptFileError.from_cause(file.path, cause)


def validate_contiguous(path: Path, extents: Iterable[tuple[int, int]], alignment: int = 1) -> int:
    """Raise unless only `alignment` padding separates the (offset, size) pairs. Return the end of the last."""
    end = 0
    for offset, size in sorted(extents):
        if offset != end + -end % alignment:
            raise CorruptFileError.from_cause(path, f"its tensors overlap, or leave a gap, at data offset {end:,}")
        end = offset + size
    return end


def validate_shard_names(index_path: Path, file_names: Iterable[str]) -> None:
    """Raise unless each of `file_names` is a base name, with neither POSIX nor Windows separators."""
    for name in set(file_names):
        if PureWindowsPath(name).name != name or name in ("", "..") or "\0" in name:
            raise CorruptFileError(
                f"{index_path} points outside its directory, to {name!r}.",
                "Keep the shards in the same directory, and list them by base name.",
            )
