"""safetensors: a length, a JSON header, then the data.

The library memory-maps the whole file even to validate its header, so `read` makes the same checks.
"""

import json
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpt2port.errors import CorruptFileError, Gpt2PortError
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.conversion_metadata import METADATA_KEY, TOKENIZER_KEY
from gpt2port.formats.header_validation import are_valid_sizes, validate_contiguous, validate_file_size
from gpt2port.formats.tensor_data import compute_extents, write_header, write_tensors
from gpt2port.tensors import File, MetaTensor, StoredTensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES, READABLE_DTYPES
from gpt2port.utils import limits
from gpt2port.utils.display import ProgressCallback
from gpt2port.utils.files import parse_json

_CODE_BY_DTYPE = {"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_DTYPE_BY_CODE = {code: dtype for dtype, code in _CODE_BY_DTYPE.items()} | {"BOOL": "bool", "C64": "complex64"}
_DTYPE_BY_CODE |= {f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_UNSUPPORTED_CODE = re.compile(r"F4|F[68]_E\w+")
_ALIGNMENT = 64  # of the first tensor
_MIN_HEADER_PADDING = 8  # the library pads less, so a header that it rewrites has a different length


def read(path: Path) -> Container:
    file = File(path)
    header_size = int.from_bytes(file.read_range(0, 8), "little")
    limits.enforce_limit(path, "bytes of header", header_size, limits.MAX_HEADER_BYTES)
    text = bytes(file.read_range(8, header_size))
    limits.enforce_limit(path, "tensors", text.count(b'"data_offsets"'), limits.MAX_TENSORS)
    try:
        header = parse_json(text, path)
    except Gpt2PortError:
        raise CorruptFileError.from_cause(path, "its header is not a JSON object") from None

    metadata = header.pop("__metadata__", None) or {}
    if not (isinstance(metadata, dict) and all(isinstance(value, str) for value in metadata.values())):
        raise CorruptFileError.from_cause(path, "__metadata__ in its header is not a map of strings")
    extents, data_offset = {name: _parse_extent(name, entry, path) for name, entry in header.items()}, 8 + header_size
    validate_file_size(file, data_offset + validate_contiguous(path, extents.values()))
    container = Container({}, metadata, path=path, format=FORMAT, files=[path])
    container.parse_embedded_entries(metadata)
    checksums = container.attach_checksums(file, data_offset, extents, _is_original_header(container, header_size))
    for name in sorted(extents, key=lambda name: (extents[name], name)):  # in file order
        code, shape = header[name]["dtype"], header[name]["shape"]
        if dtype := _DTYPE_BY_CODE.get(code):
            offset = data_offset + extents[name][0]
            container.tensors[name] = StoredTensor(file, offset, shape, dtype, checksums.get(name))
        else:
            container.tensors[name] = MetaTensor(shape, code)
    _restore_aliases(container)
    return container


def _restore_aliases(container: Container) -> None:
    """The library's `save_model` stores a tied tensor once, and {dropped name: stored name} in the metadata."""
    for alias, stored_name in list(container.metadata.items()):
        is_tensor_name = "." in alias or "." not in stored_name  # and not a label, such as {"embedding": "wte.weight"}
        if is_tensor_name and stored_name in container.tensors and alias not in container.tensors:
            container.tensors[alias] = container.tensors[container.metadata.pop(alias)]


def _is_original_header(container: Container, header_size: int) -> bool:
    """Return whether gpt2port wrote this header. Re-saving changes `header_size`, and a flipped bit does not."""
    if container.conversion_metadata and container.conversion_metadata.header_fingerprint:
        return container.conversion_metadata.header_fingerprint == _format_header_size(header_size)
    return (8 + header_size) % _ALIGNMENT == 0  # the only evidence in files that store no fingerprint


def _format_header_size(header_size: int) -> str:
    return f"{header_size:010}"  # fixed-width, since the digits are part of the header


def _parse_extent(name: str, entry: object, path: Path) -> tuple[int, int]:
    match entry:
        case {"dtype": str(code), "shape": [*shape], "data_offsets": [start, end]}:
            limits.enforce_limit(path, f"axes in {name}", len(shape), limits.MAX_RANK)
            if are_valid_sizes([*shape, start, end], bit_count=63) and start <= end:
                dtype = READABLE_DTYPES.get(_DTYPE_BY_CODE.get(code, ""))
                if _UNSUPPORTED_CODE.fullmatch(code) or (dtype and end - start == math.prod(shape) * dtype.itemsize):
                    return start, end - start
    raise CorruptFileError.from_cause(path, f"its header has an invalid dtype, shape or size for {name}")


def write(path: Path, contents: Contents, advance: ProgressCallback) -> None:
    # Descending item size aligns every tensor with no gaps.
    tensors = dict(sorted(contents.tensors.items(), key=lambda item: -FLOAT_DTYPES[item[1].dtype].itemsize))
    extents = compute_extents(tensors)
    metadata = {"format": "pt"}  # transformers requires it
    if contents.tokenizer:
        metadata[TOKENIZER_KEY] = contents.tokenizer.pack()
    entries: dict[str, Any] = {}
    for name, (offset, size) in extents.items():
        code, shape = _CODE_BY_DTYPE[tensors[name].dtype], tensors[name].shape
        entries[name] = {"dtype": code, "shape": shape, "data_offsets": [offset, offset + size]}
    entries["__metadata__"] = metadata

    def encode_header(header_size: int, crcs: list[int] | None) -> bytes:
        if contents.conversion_metadata:
            fingerprinted = replace(contents.conversion_metadata, header_fingerprint=_format_header_size(header_size))
            metadata[METADATA_KEY] = fingerprinted.add_checksums(extents, crcs).dumps()
        return json.dumps(entries, separators=(",", ":")).encode()

    header_size = len(encode_header(0, None)) + _MIN_HEADER_PADDING
    header_size += -(8 + header_size) % _ALIGNMENT
    crcs = write_tensors(path, 8 + header_size, extents, tensors, advance)
    write_header(path, header_size.to_bytes(8, "little") + encode_header(header_size, crcs).ljust(header_size))


FORMAT = Format(
    name="safetensors",
    suffixes=(".safetensors",),
    dtypes=tuple(_CODE_BY_DTYPE),
    read=read,
    write=write,
    matches_signature=lambda signature: signature[8:10] in (b'{"', b"{ ", b"{\n", b"{}") and b"\0" in signature[:8],
)
