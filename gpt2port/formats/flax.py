"""transformers 4's flax_model.msgpack: nested MessagePack maps, whose leaves are arrays.

The msgpack library loads a whole array into memory even to skip it, so this module has its own parser.
"""

import math
import re
from pathlib import Path
from typing import IO, Any

from gpt2port.errors import CorruptFileError
from gpt2port.formats.attention_scaling import validate_attention_scaling
from gpt2port.formats.container import Container, Format
from gpt2port.formats.documents import iter_tensors
from gpt2port.formats.header_validation import are_valid_sizes, validate_file_size
from gpt2port.tensors import File, MetaTensor, StoredTensor, Tensor, concatenate
from gpt2port.tensors.dtypes import FLOAT_DTYPES, READABLE_DTYPES
from gpt2port.utils import limits

_CHUNKED_ARRAY_KEY = "__msgpack_chunked_array__"  # marks a map with the chunks of an array of more than 1 GiB
_ARRAY_EXTENSION_CODES = (1, 3)  # an array and a NumPy scalar
_MAX_DEPTH = 32
_MAX_VALUE_COUNT = 10 * limits.MAX_TENSORS
_MAX_STRING_BYTES = 1024

# Marker byte -> (type, argument). The argument is the length, or an integer's value.
_FIXED_MARKERS = {
    **{byte: ("integer", byte) for byte in range(0x80)},
    **{0x80 + count: ("map", count) for count in range(16)},
    **{0x90 + count: ("list", count) for count in range(16)},
    **{0xA0 + length: ("string", length) for length in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
    # No weight depends on these: nil, false, true, floats and signed integers.
    **dict.fromkeys([0xC0, 0xC2, 0xC3, *range(0xE0, 0x100)], ("ignored", 0)),
    **{0xCA: ("ignored", 4), 0xCB: ("ignored", 8)},
    **{0xD0 + power: ("ignored", 1 << power) for power in range(4)},
}
# Marker byte -> (type, size in bytes of the argument that follows it).
_VARIABLE_MARKERS = {
    **{0xC4 + power: ("bytes", 1 << power) for power in range(3)},
    **{0xC7 + power: ("extension", 1 << power) for power in range(3)},
    **{0xCC + power: ("integer", 1 << power) for power in range(4)},
    **{0xD9 + power: ("string", 1 << power) for power in range(3)},
    **{0xDC: ("list", 2), 0xDD: ("list", 4), 0xDE: ("map", 2), 0xDF: ("map", 4)},
}


def read(path: Path) -> Container:
    file = File(path)
    with path.open("rb") as stream:
        tree = _MessagePackParser(file, stream).parse_value(depth=0)
        validate_file_size(file, stream.tell())
    tensors: dict[str, Tensor] = {}
    for key_path, tensor in iter_tensors(tree):
        name = "/".join(map(str, key_path))
        if tensors.setdefault(name, tensor) is not tensor:
            raise CorruptFileError.from_cause(path, f"it contains {name} twice")
    limits.enforce_limit(path, "tensors", len(tensors), limits.MAX_TENSORS)
    validate_attention_scaling(path, "Flax")
    return Container(tensors, path=path, format=FORMAT, files=[path])


class _MessagePackParser:
    """Parses the structure, and seeks past the array data."""

    def __init__(self, file: File, stream: IO[bytes]) -> None:
        self.file, self.stream, self.value_count = file, stream, 0

    def parse_value(self, depth: int) -> Any:
        """Return a dict, list, str, int, tensor or range of file offsets, or None for any other type."""
        self.value_count += 1
        limits.enforce_limit(self.file.path, "values", self.value_count, _MAX_VALUE_COUNT)
        limits.enforce_limit(self.file.path, "levels of nesting", depth, _MAX_DEPTH)
        value_type, argument = self._parse_marker()
        if value_type == "integer":
            return argument
        if value_type == "string":
            limits.enforce_limit(self.file.path, "bytes in a name", argument, _MAX_STRING_BYTES)
            return self._read_bytes(argument).decode(errors="replace")
        if value_type == "list":
            return [self.parse_value(depth + 1) for _ in range(argument)]
        if value_type == "map":
            return self._parse_map(argument, depth + 1)
        if value_type == "extension":
            return self._parse_extension(argument, depth + 1)
        offsets = self._skip_bytes(argument)
        return offsets if value_type == "bytes" else None

    def _parse_marker(self) -> tuple[str, int]:
        (marker,) = self._read_bytes(1)
        if marker in _FIXED_MARKERS:
            return _FIXED_MARKERS[marker]
        if marker not in _VARIABLE_MARKERS:
            raise self._build_error(f"the invalid MessagePack marker {marker:#x}")
        value_type, size = _VARIABLE_MARKERS[marker]
        return value_type, int.from_bytes(self._read_bytes(size), "big")

    def _parse_map(self, entry_count: int, depth: int) -> dict[str, Any] | Tensor:
        entries = {}
        for _ in range(entry_count):
            key = self.parse_value(depth)
            if not isinstance(key, str | int) or str(key) in entries:
                raise self._build_error("a duplicate or invalid key")
            entries[str(key)] = self.parse_value(depth)
        return self._concatenate_chunks(entries) if _CHUNKED_ARRAY_KEY in entries else entries

    def _parse_extension(self, size: int, depth: int) -> Tensor | None:
        (code,) = self._read_bytes(1)
        if code not in _ARRAY_EXTENSION_CODES:
            self._skip_bytes(size)
            return None
        end = self.stream.tell() + size
        match self.parse_value(depth):
            case [list(shape), str(dtype), range() as offsets] if are_valid_sizes(shape) and offsets.stop == end:
                limits.enforce_limit(self.file.path, "axes in a tensor", len(shape), limits.MAX_RANK)
                if dtype not in READABLE_DTYPES:
                    return MetaTensor(shape, dtype)
                if len(offsets) == math.prod(shape) * READABLE_DTYPES[dtype].itemsize:
                    return StoredTensor(self.file, offsets.start, shape, dtype)
        raise self._build_error("an array whose dtype, shape and size are inconsistent")

    def _concatenate_chunks(self, entries: dict[str, Any]) -> Tensor:
        """Rebuild an array that Flax flattened and split. The shape and the chunks are maps keyed by index."""
        match entries:
            case {"shape": dict(shape_map), "chunks": dict(chunk_map)} if shape_map and chunk_map:
                shape: list[Any] = [shape_map.get(str(axis)) for axis in range(len(shape_map))]
                limits.enforce_limit(self.file.path, "axes in a tensor", len(shape), limits.MAX_RANK)
                chunks: list[Any] = [chunk_map.get(str(index)) for index in range(len(chunk_map))]
                are_flat = all(isinstance(chunk, StoredTensor) and len(chunk.shape) == 1 for chunk in chunks)
                if are_flat and are_valid_sizes(shape) and 0 < math.prod(shape) == sum(chunk.size for chunk in chunks):
                    if chunks[0].dtype in FLOAT_DTYPES and all(chunk.dtype == chunks[0].dtype for chunk in chunks):
                        tensor = concatenate(chunks, 0)
                        for axis, length in enumerate(shape[:-1]):
                            tensor = tensor.unflatten(axis, length)
                        return tensor
        raise self._build_error("an array whose chunks do not match its shape")

    def _read_bytes(self, size: int) -> bytes:
        self.file.require_size(self.stream.tell() + size)
        return self.stream.read(size)

    def _skip_bytes(self, size: int) -> range:
        start = self.stream.tell()
        self.file.require_size(start + size)
        return range(start, self.stream.seek(start + size))

    def _build_error(self, defect: str) -> CorruptFileError:
        return CorruptFileError.from_cause(self.file.path, f"it has {defect} before byte {self.stream.tell():,}")


FORMAT = Format(
    name="msgpack",
    suffixes=(".msgpack",),
    read=read,
    # A map whose first key is a string. A safetensors header length may start the same way, but ends in zeros.
    matches_signature=lambda signature: (
        re.match(rb"(?s)([\x81-\x8f]|\xde..)[\xa1-\xbf]\w", signature) is not None and signature[4:8] != bytes(4)
    ),
    default_file_names=("flax_model.msgpack", "flax_model.msgpack.index.json"),
)
