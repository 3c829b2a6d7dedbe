"""ONNX: one protobuf message, with a graph and its weights. Only files that gpt2port wrote are read.

The library keeps a whole message in memory, so it serializes only the small parts. They are concatenated in this order:

    the model's fields, including the conversion metadata and the tokenizer
    the graph's nodes, inputs and outputs
    for each weight, a tensor header with its name, dtype and shape, and then its data

Above protobuf's size limit, the tensor headers point into an external data file instead.
"""

import glob
import importlib.util
import math
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gpt2port.errors import CorruptFileError, MissingDependencyError
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.conversion_metadata import METADATA_KEY, TOKENIZER_KEY
from gpt2port.formats.header_validation import validate_file_size
from gpt2port.formats.protobuf import LENGTH_DELIMITED, encode_field_prefix, encode_message_field, read_varint
from gpt2port.formats.tensor_data import compute_extents, write_header, write_tensors
from gpt2port.tensors import File, StoredTensor, Tensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils import limits
from gpt2port.utils.display import ProgressCallback
from gpt2port.utils.notes import Note

MAX_INLINE_BYTES = (2 << 30) - 2 * limits.MAX_HEADER_BYTES  # protobuf's 2 GiB, minus the tokenizer and the graph
INSTALL_ADVICE = 'Run `pip install ".[onnx]"` in a clone of gpt2port'
DATA_SUFFIX = "_data"  # as in model.onnx_data, the only name that transformers.js fetches
_PAGE_BYTES = 4096  # a runtime memory-maps external weights that are page-aligned
_CODE_BY_DTYPE = {"float32": 1, "float16": 10}
_DTYPE_BY_CODE = {code: dtype for dtype, code in _CODE_BY_DTYPE.items()}
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
# The IR version, the producer, then the opset. Any program that re-saves the file puts the graph before the opset.
_SIGNATURE = b"\x08\x09\x12\x08gpt2port\x42"


def write(path: Path, contents: Contents, advance: ProgressCallback) -> None:
    from onnx import ModelProto, helper

    from gpt2port.formats.onnx.graph import IR_VERSION, OPSET, build_graph

    assert contents.conversion_metadata
    tensors, pad_id = contents.tensors, contents.conversion_metadata.settings.get("pad_token_id")
    graph = build_graph(tensors, contents.conversion_metadata.config, pad_id if type(pad_id) is int else None)
    nodes = graph.SerializeToString()
    data_path = path.with_name(path.name + DATA_SUFFIX) if _needs_external_data(contents) else None
    if data_path:
        extents = compute_extents(tensors, _PAGE_BYTES)
        headers = [_encode_external_header(name, tensors[name], data_path.name, extents[name]) for name in tensors]
        initializers_size = sum(map(len, headers))
    else:
        headers = [_encode_inline_header(name, tensor) for name, tensor in tensors.items()]
        extents, initializers_size = {}, 0
        for (name, tensor), header in zip(tensors.items(), headers, strict=True):
            extents[name] = (initializers_size + len(header), tensor.nbytes)
            initializers_size += len(header) + tensor.nbytes
    fingerprinted = replace(contents.conversion_metadata, header_fingerprint=_compute_fingerprint([nodes, *headers]))
    tokenizer_entry = {TOKENIZER_KEY: contents.tokenizer.pack()} if contents.tokenizer else {}

    def encode_model(crcs: list[int] | None = None) -> bytes:
        opset = helper.make_opsetid("", OPSET)
        model = ModelProto(ir_version=IR_VERSION, producer_name="gpt2port", opset_import=[opset])
        metadata = fingerprinted.add_checksums(extents, crcs).dumps()
        helper.set_model_props(model, {METADATA_KEY: metadata, **tokenizer_entry})
        return model.SerializeToString() + encode_field_prefix(_GRAPH, len(nodes) + initializers_size) + nodes

    if data_path:
        path.write_bytes(encode_model(write_tensors(data_path, 0, extents, tensors, advance)) + b"".join(headers))
        return
    data_offset = len(encode_model())
    write_header(path, encode_model(write_tensors(path, data_offset, extents, tensors, advance)))
    with path.open("r+b") as file:
        for header, (offset, _) in zip(headers, extents.values(), strict=True):
            file.seek(data_offset + offset - len(header))
            file.write(header)


def _needs_external_data(contents: Contents) -> bool:
    return sum(tensor.nbytes for tensor in contents.tensors.values()) > MAX_INLINE_BYTES


def _encode_inline_header(name: str, tensor: Tensor) -> bytes:
    """Return an initializer field, up to where its raw data starts."""
    fields = _build_tensor_proto(name, tensor).SerializeToString() + encode_field_prefix(_RAW_DATA, tensor.nbytes)
    return encode_field_prefix(_INITIALIZER, len(fields) + tensor.nbytes) + fields


def _encode_external_header(name: str, tensor: Tensor, location: str, extent: tuple[int, int]) -> bytes:
    proto = _build_tensor_proto(name, tensor)
    proto.data_location = proto.EXTERNAL
    for key, value in {"location": location, "offset": extent[0], "length": extent[1]}.items():
        proto.external_data.add(key=key, value=str(value))
    return encode_message_field(_INITIALIZER, proto.SerializeToString())


def _build_tensor_proto(name: str, tensor: Tensor) -> Any:
    from onnx import TensorProto

    return TensorProto(name=name, dims=tensor.shape, data_type=_CODE_BY_DTYPE[tensor.dtype])


def _compute_fingerprint(graph_segments: list[bytes]) -> str:
    """Return the CRC of `graph_segments`: all of the graph except the tensor data."""
    return f"{zlib.crc32(b''.join(graph_segments)):08x}"


def _check_contents(contents: Contents) -> list[Note]:
    _require_onnx("Writing ONNX")
    text = f"the weights are too large for one ONNX file, so they are external data, in *.onnx{DATA_SUFFIX}"
    return [Note("onnx_external_data", text)] if _needs_external_data(contents) else []


def _build_config_entries(contents: Contents) -> dict[str, Any]:
    """Without these, transformers.js in a browser requests a quantized file, and no external data."""
    return {"transformers.js_config": {"dtype": "fp32", "use_external_data_format": _needs_external_data(contents)}}


def _require_onnx(operation: str) -> None:
    if importlib.util.find_spec("onnx") is None:
        raise MissingDependencyError(f"{operation} requires the onnx package, which is missing.", f"{INSTALL_ADVICE}.")


def read(path: Path) -> Container:
    _require_onnx(f"Reading {path}")
    from google.protobuf.message import DecodeError

    try:
        return _parse_model(File(path))
    except DecodeError, ValueError, TypeError, LookupError, StopIteration:
        raise CorruptFileError.from_cause(path, "it is not a valid ONNX message") from None


def _parse_model(file: File) -> Container:
    from onnx import ModelProto, TensorProto

    path = file.path
    graph = next(_iter_fields(file, 0, file.size, _GRAPH))
    validate_file_size(file, graph.end)
    model = ModelProto.FromString(_read_segment(file, 0, graph.start))
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    container = Container({}, metadata, path=path, format=FORMAT, files=[path])
    container.parse_embedded_entries(metadata)

    initializers = list(_iter_fields(file, graph.value_start, graph.end, _INITIALIZER))
    data_offset = initializers[0].start
    segments, weights = [_read_segment(file, graph.value_start, data_offset)], []
    for field in initializers:
        raw_data = next(_iter_fields(file, field.value_start, field.end, _RAW_DATA), None)
        segments.append(_read_segment(file, field.start, raw_data.value_start if raw_data else field.end))
        serialized = _read_segment(file, field.value_start, raw_data.start if raw_data else field.end)
        weights.append((TensorProto.FromString(serialized), raw_data))
    conversion_metadata = container.conversion_metadata
    if conversion_metadata is None or conversion_metadata.header_fingerprint != _compute_fingerprint(segments):
        raise CorruptFileError.from_cause(path, "its graph fails its checksum (CRC)")

    extents = {}
    for weight, raw_data in weights:
        external_data = {entry.key: entry.value for entry in weight.external_data}
        size = math.prod(weight.dims) * FLOAT_DTYPES[_DTYPE_BY_CODE[weight.data_type]].itemsize
        extents[weight.name] = (raw_data.value_start - data_offset if raw_data else int(external_data["offset"]), size)
    if external_data:
        data_path = path.with_name(external_data["location"])  # raises ValueError for a path with a directory
        if not data_path.is_file():
            raise CorruptFileError(f"{path} stores its weights in {data_path}, which is missing.", "Copy both files.")
        file, data_offset = File(data_path), 0
        container.files.append(data_path)
    file.require_size(data_offset + max(map(sum, extents.values())))
    checksums = container.attach_checksums(file, data_offset, extents, is_original_header=True)
    for weight, _ in weights:
        name, dtype = weight.name, _DTYPE_BY_CODE[weight.data_type]
        offset = data_offset + extents[name][0]
        container.tensors[name] = StoredTensor(file, offset, list(weight.dims), dtype, checksums.get(name))
    return container


def _read_segment(file: File, start: int, end: int) -> bytes:
    limits.enforce_limit(file.path, "bytes of header", end - start, limits.MAX_HEADER_BYTES)
    return bytes(file.read_range(start, end - start))


class _FieldSpan(NamedTuple):
    start: int
    value_start: int
    end: int


def _iter_fields(file: File, start: int, end: int, field_number: int) -> Iterator[_FieldSpan]:
    """Yield the fields with `field_number` in a message. gpt2port writes each as a one-byte tag and a varint."""
    with file.path.open("rb") as stream:
        for _ in range(4 * limits.MAX_TENSORS):
            if start >= end:
                return
            stream.seek(start)
            prefix = stream.read(11)
            length, prefix_size = read_varint(prefix, 1)
            field_end = start + prefix_size + (length if prefix[0] & 7 == LENGTH_DELIMITED else 0)
            if prefix[0] >> 3 == field_number:
                yield _FieldSpan(start, start + prefix_size, field_end)
            start = field_end
    raise ValueError("too many fields")


FORMAT = Format(
    name="onnx",
    suffixes=(".onnx",),
    dtypes=tuple(_CODE_BY_DTYPE),
    read=read,
    write=write,
    matches_signature=lambda signature: signature.startswith(_SIGNATURE),
    layout="onnx",
    is_self_contained=True,
    stores_graph=True,
    get_file_patterns=lambda name: [glob.escape(name), glob.escape(name + DATA_SUFFIX)],
    check_contents=_check_contents,
    build_config_entries=_build_config_entries,
)
