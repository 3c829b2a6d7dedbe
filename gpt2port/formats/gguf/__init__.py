"""llama.cpp's GGUF: typed metadata, a list of tensors, then their data."""

import math
import re
import zlib
from dataclasses import replace
from pathlib import Path

from gpt2port.errors import CorruptFileError, IncompatibleTargetError, UnsupportedFormatError
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.conversion_metadata import METADATA_KEY, ConversionMetadata
from gpt2port.formats.gguf import header, tokenizer_metadata
from gpt2port.formats.header_validation import validate_contiguous
from gpt2port.formats.tensor_data import compute_extents, write_header, write_tensors
from gpt2port.tensors import File, StoredTensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.tensors.quantized import BLOCK_BYTES, QuantizedTensor, StoredQuantizedTensor, compute_packed_size
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import ProgressCallback, quote_argument
from gpt2port.utils.notes import Note

_GGML_TYPE_BY_DTYPE = {"float32": 0, "float16": 1, "bfloat16": 30}
_DTYPE_BY_GGML_TYPE = {ggml_type: dtype for dtype, ggml_type in _GGML_TYPE_BY_DTYPE.items()}
# general.file_type is that of the first of these types that the file contains.
_FILE_TYPES = {"iq4_nl": 25, "q5_0": 8, "q8_0": 7, "bfloat16": 32, "float16": 1, "float32": 0}
_MAX_LAYER_COUNT = 512  # llama.cpp's LLAMA_MAX_LAYERS


def read(path: Path) -> Container:
    file = File(path)
    metadata, infos, data_offset = header.parse_header(file)
    if metadata.get("split.count", 1) not in (0, 1):
        raise UnsupportedFormatError(f"{path} is part of a split GGUF.", "Join it with `llama-gguf-split --merge`.")
    extents = {name: (info.offset, _compute_tensor_bytes(name, info, path)) for name, info in infos.items()}
    file.require_size(max((data_offset + offset + size for offset, size in extents.values()), default=0))
    data_size, alignment = file.size - data_offset, metadata.get("general.alignment", header.ALIGNMENT)
    # llama.cpp requires this. The empty extent at the end also rejects trailing data.
    validate_contiguous(path, [*extents.values(), (data_size + -data_size % alignment, 0)], alignment)

    container = Container({}, metadata, path=path, format=FORMAT, files=[path])
    is_original = False
    if METADATA_KEY in metadata:
        has_appended_keys = next(reversed(metadata)) != METADATA_KEY
        container.conversion_metadata = ConversionMetadata.loads(metadata.pop(METADATA_KEY), path)
        is_original = _matches_fingerprint(container.conversion_metadata, file, data_offset) and not has_appended_keys
    checksums = container.attach_checksums(file, data_offset, extents, is_original)
    if is_original and container.stale_checksums:
        raise _build_changed_header_error(path, "tensor list")
    block_types = []
    for name, (shape, ggml_type, offset) in infos.items():
        if dtype := _DTYPE_BY_GGML_TYPE.get(ggml_type):
            container.tensors[name] = StoredTensor(file, data_offset + offset, shape, dtype, checksums.get(name))
        else:
            tensor = StoredQuantizedTensor(file, data_offset + offset, shape, ggml_type, checksums.get(name))
            container.tensors[name] = tensor
            block_types.append(tensor.block_type)
    if block_types:
        is_q4 = is_original and set(block_types) != {"q8_0"} and set(block_types) <= BLOCK_BYTES.keys()
        container.quantization = "q4" if is_q4 else block_types[-1]
    container.tokenizer, container.special_ids = tokenizer_metadata.pop_tokenizer(metadata, path)
    return container


def _compute_tensor_bytes(name: str, info: header.TensorInfo, path: Path) -> int:
    if dtype := _DTYPE_BY_GGML_TYPE.get(info.ggml_type):
        return math.prod(info.shape) * FLOAT_DTYPES[dtype].itemsize
    if (size := compute_packed_size(info.shape, info.ggml_type)) is None:
        raise UnsupportedFormatError(
            f"{path} stores {name} in ggml type {info.ggml_type}, which the gguf package does not know for its shape.",
            "Upgrade that package, or convert the F16 or F32 file that this one was made from.",
        )
    return size


def _matches_fingerprint(conversion_metadata: ConversionMetadata, file: File, header_size: int) -> bool:
    """Return whether the metadata in the header is still what gpt2port wrote.

    A different length, or a change to only the special token ids, is an edit. Any other change may be corruption.
    """
    data = bytes(file.read_range(0, header_size))
    # The entries start after 24 bytes of version and counts. The last is an 8-byte length, then the key searched for.
    actual = _compute_fingerprint(data[24 : data.rfind(METADATA_KEY.encode()) - 8]).split(":")
    expected = conversion_metadata.header_fingerprint.split(":")
    is_unchanged = actual[:2] == expected[:2]
    if not is_unchanged and actual[0] == expected[0] and actual[2:] != expected[2:]:
        raise _build_changed_header_error(file.path, "metadata")
    return is_unchanged


def _compute_fingerprint(entries: bytes) -> str:
    """Return the length, the CRC, and the CRC without the special token ids, which version 1 lacks."""
    without_ids = re.sub(rb"(?s)(_token_id\x04\0\0\0).{4}", rb"\1", entries)  # the key, its type, and a uint32
    return f"{len(entries)}:{zlib.crc32(entries):08x}:{zlib.crc32(without_ids):08x}"


def _build_changed_header_error(path: Path, section: str) -> CorruptFileError:
    return CorruptFileError(
        f"The {section} of {path} was changed or corrupted after gpt2port wrote it: it fails its checksum (CRC).",
        f"If you edited it, run `gguf-new-metadata {quote_argument(str(path))} edited.gguf "
        f"--remove-metadata {METADATA_KEY}`, and open edited.gguf. If not, copy or download the file again.",
    )


def write(path: Path, contents: Contents, advance: ProgressCallback) -> None:
    tensors, extents = contents.tensors, compute_extents(contents.tensors, header.ALIGNMENT)
    infos, dtypes = {}, set()
    for name, tensor in tensors.items():
        ggml_type = tensor.ggml_type if isinstance(tensor, QuantizedTensor) else _GGML_TYPE_BY_DTYPE[tensor.dtype]
        infos[name] = header.TensorInfo(tensor.shape, ggml_type, extents[name][0])
        dtypes.add(tensor.block_type if isinstance(tensor, QuantizedTensor) else tensor.dtype)
    file_type = next(code for dtype, code in _FILE_TYPES.items() if dtype in dtypes)
    vocab_size = tensors["token_embd.weight"].shape[0]
    metadata = contents.metadata | {"general.file_type": contents.metadata.get("general.file_type", file_type)}
    metadata["general.quantization_version"] = 2
    metadata |= tokenizer_metadata.build_metadata(contents.tokenizer, vocab_size, contents.special_ids)
    entries = header.encode_metadata(metadata)
    fingerprint = _compute_fingerprint(b"".join(entries))
    conversion_metadata = contents.conversion_metadata
    fingerprinted = conversion_metadata and replace(conversion_metadata, header_fingerprint=fingerprint)

    def encode_header(crcs: list[int] | None = None) -> bytes:
        last_entry = {METADATA_KEY: fingerprinted.add_checksums(extents, crcs).dumps()} if fingerprinted else {}
        return header.encode_header(entries + header.encode_metadata(last_entry), infos)

    write_header(path, encode_header(write_tensors(path, len(encode_header()), extents, tensors, advance)))
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % header.ALIGNMENT))  # the last tensor is padded too


def _check_contents(contents: Contents) -> list[Note]:
    """Raise for a model that a GGUF can store and llama.cpp cannot run."""
    architecture = contents.metadata.get("general.architecture")
    vocab_size, hidden_size = contents.tensors["token_embd.weight"].shape
    if contents.metadata.get(f"{architecture}.attention.head_count") == hidden_size:
        cause = f"its head count and hidden size are both {hidden_size}, so head_dim is 1, and the minimum is 2"
    elif (layer_count := contents.metadata.get(f"{architecture}.block_count", 0)) > _MAX_LAYER_COUNT:
        cause = f"it has {layer_count} layers, and the maximum is {_MAX_LAYER_COUNT}"
    else:
        return tokenizer_metadata.check_tokenizer(contents.tokenizer, vocab_size, contents.special_ids)
    raise IncompatibleTargetError(
        f"llama.cpp cannot run this model: {cause}.",
        f"Convert to another format, such as {format_option('to', 'hf')} or {format_option('to', 'onnx')}.",
    )


FORMAT = Format(
    name="gguf",
    suffixes=(".gguf",),
    dtypes=(*_GGML_TYPE_BY_DTYPE, "q8_0", "q4"),
    read=read,
    write=write,
    matches_signature=lambda signature: signature.startswith(b"GGUF"),
    layout="gguf",
    is_self_contained=True,
    requires_tokenizer=True,
    check_contents=_check_contents,
    find_tokenizer_mismatch=tokenizer_metadata.find_tokenizer_mismatch,
)
