"""Parses and encodes a GGUF header. The gguf package takes seconds to parse a vocabulary; this takes milliseconds."""

import struct
from typing import Any, NamedTuple

import numpy as np

from gpt2port.errors import CorruptFileError, UnsupportedFormatError
from gpt2port.tensors import File
from gpt2port.utils import limits

ALIGNMENT = 32
_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_UINT8, _UINT32, _INT32, _FLOAT32, _BOOL, _STRING, _ARRAY = 0, 4, 5, 6, 7, 8, 9
_INITIAL_READ_BYTES = 1 << 19  # with GPT-2's vocabulary, a header has nearly 2 MiB
_MAX_ARRAY_LENGTH = 1 << 21  # the largest vocabularies have an eighth of that


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]  # row-major; the file lists the axes in reverse
    ggml_type: int
    offset: int


def parse_header(file: File) -> tuple[dict[str, Any], dict[str, TensorInfo], int]:
    """Return the metadata, the tensor infos, and the offset of the tensor data."""
    reader = _HeaderReader(file)
    try:
        _, version, tensor_count, entry_count = reader.read_struct("IIQQ")
        if version not in (2, 3):
            raise UnsupportedFormatError(
                f"{file.path} is GGUF version {version}, or big-endian; gpt2port reads versions 2 and 3.",
                "Export it again with a current llama.cpp.",
            )
        limits.enforce_limit(file.path, "tensors", tensor_count, limits.MAX_TENSORS)
        limits.enforce_limit(file.path, "metadata entries", entry_count, limits.MAX_TENSORS)
        metadata = {reader.read_string(): reader.read_value(*reader.read_struct("I")) for _ in range(entry_count)}
        infos = {reader.read_string(): reader.read_tensor_info() for _ in range(tensor_count)}
        alignment = metadata.get("general.alignment", ALIGNMENT)
        if len(infos) != tensor_count or type(alignment) is not int or alignment < 1:
            raise ValueError("a duplicate tensor name or an invalid general.alignment")
    except (struct.error, ValueError, KeyError, OverflowError) as error:
        raise CorruptFileError.from_cause(file.path, f"its header is truncated or invalid ({error})") from None
    return metadata, infos, reader.position + -reader.position % alignment


class _HeaderReader:
    """A header does not store its length, so the buffer grows whenever the position reaches its end."""

    def __init__(self, file: File) -> None:
        self.file, self.path, self.data, self.position = file, file.path, b"", 0

    def read_bytes(self, size: int) -> bytes:
        self.position += size
        if self.position > len(self.data):
            if self.position > self.file.size:
                raise ValueError("a value extends past the end of the file")
            limits.enforce_limit(self.path, "bytes of header", self.position, limits.MAX_HEADER_BYTES)
            buffer_size = max(self.position, 2 * len(self.data), _INITIAL_READ_BYTES)
            stop = min(buffer_size, self.file.size, limits.MAX_HEADER_BYTES)
            self.data += self.file.read_range(len(self.data), stop - len(self.data))
        return self.data[self.position - size : self.position]

    def read_struct(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self.read_bytes(struct.calcsize("<" + codes)))

    def read_string(self) -> str:
        return self.read_bytes(int.from_bytes(self.read_bytes(8), "little")).decode(errors="replace")

    def read_value(self, value_type: int) -> Any:
        if value_type == _STRING:
            return self.read_string()
        if value_type == _ARRAY:
            value_type, count = self.read_struct("IQ")
            limits.enforce_limit(self.path, "items in an array", count, _MAX_ARRAY_LENGTH)
            if value_type == _ARRAY:
                raise UnsupportedFormatError(
                    f"{self.path} has a nested array in its metadata, which neither gpt2port nor llama.cpp reads.",
                    "Remove that key with gguf-new-metadata, or export the model again.",
                )
            if value_type == _STRING:
                return [self.read_string() for _ in range(count)]
            return list(self.read_struct(f"{count}{_STRUCT_CODES[value_type]}"))
        (value,) = self.read_struct(_STRUCT_CODES[value_type])
        return float(str(np.float32(value))) if value_type == _FLOAT32 else value  # 1e-05, not 9.9999997e-06

    def read_tensor_info(self) -> TensorInfo:
        (rank,) = self.read_struct("I")
        limits.enforce_limit(self.path, "axes in a tensor", rank, limits.MAX_RANK)
        return TensorInfo(self.read_struct(f"{rank}Q")[::-1], *self.read_struct("IQ"))


def encode_header(entries: list[bytes], infos: dict[str, TensorInfo]) -> bytes:
    parts = [b"GGUF", struct.pack("<IQQ", 3, len(infos), len(entries)), *entries]
    for name, (shape, ggml_type, offset) in infos.items():
        parts += [_encode_string(name), struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape[::-1], ggml_type, offset)]
    data = b"".join(parts)
    return data + bytes(-len(data) % ALIGNMENT)


def encode_metadata(metadata: dict[str, Any]) -> list[bytes]:
    return [_encode_string(key) + _encode_value(value) for key, value in metadata.items()]


def _encode_value(value: Any) -> bytes:
    """Return a type code and `value`. llama.cpp expects a scalar integer as uint32, and an array as int32."""
    if isinstance(value, str):
        return struct.pack("<I", _STRING) + _encode_string(value)
    if isinstance(value, bytes):
        return struct.pack("<IIQ", _ARRAY, _UINT8, len(value)) + value
    if isinstance(value, list):
        if value and not isinstance(value[0], str):
            value_type = _INT32 if isinstance(value[0], int) else _FLOAT32
            return struct.pack(f"<IIQ{len(value)}{_STRUCT_CODES[value_type]}", _ARRAY, value_type, len(value), *value)
        return struct.pack("<IIQ", _ARRAY, _STRING, len(value)) + b"".join(map(_encode_string, value))
    value_type = {bool: _BOOL, int: _UINT32, float: _FLOAT32}[type(value)]
    return struct.pack(f"<I{_STRUCT_CODES[value_type]}", value_type, value)


def _encode_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return len(data).to_bytes(8, "little") + data
