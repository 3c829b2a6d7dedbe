"""llm.c's model file: 256 int32, then every tensor in a fixed order. The names are those of its C struct."""

import struct
from pathlib import Path

from gpt2port.errors import CorruptFileError, UnsupportedFormatError
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.header_validation import validate_file_size
from gpt2port.formats.tensor_data import compute_extents, write_header, write_tensors
from gpt2port.tensors import File, StoredTensor, concatenate, zeros
from gpt2port.tokenizer import SpecialIds, Tokenizer
from gpt2port.utils import limits
from gpt2port.utils.display import ProgressCallback
from gpt2port.utils.notes import Note

_MAGIC = 20240326
_VOCAB_MULTIPLE = 128
_VERSION_BY_DTYPE = {"float32": 3, "bfloat16": 5}
_HEADER_FIELDS = ("max_seq_len", "vocab_size", "num_layers", "num_heads", "channels", "padded_vocab_size")
_HEADER = struct.Struct("<8i992x")

TOKENIZER_NAME = "gpt2_tokenizer.bin"  # llm.c reads it from its working directory
_TOKENIZER_MAGIC = 20240328
_TOKENIZER_HEADER = struct.Struct("<4I1008x")
_MAX_TOKEN_BYTES = 255


def _compute_shapes(header: dict[str, int]) -> dict[str, tuple[int, ...]]:
    """Return the shapes in file order, in which all layers of one parameter are adjacent."""
    c = header["channels"]
    modules = {"ln1": (c,), "qkv": (3 * c, c), "attproj": (c, c), "ln2": (c,), "fc": (4 * c, c), "fcproj": (c, 4 * c)}
    shapes: dict[str, tuple[int, ...]] = {"wte": (header["padded_vocab_size"], c), "wpe": (header["max_seq_len"], c)}
    for module, weight_shape in modules.items():
        for suffix, shape in [("w", weight_shape), ("b", weight_shape[:1])]:
            shapes |= {f"{module}{suffix}.{layer}": shape for layer in range(header["num_layers"])}
    return shapes | {"lnfw": (c,), "lnfb": (c,)}


def read(path: Path) -> Container:
    file = File(path)
    _, version, *sizes = _HEADER.unpack(file.read_range(0, _HEADER.size))
    header = dict(zip(_HEADER_FIELDS, sizes, strict=True))
    dtype = next((dtype for dtype in _VERSION_BY_DTYPE if _VERSION_BY_DTYPE[dtype] == version), None)
    if dtype is None:
        raise UnsupportedFormatError(
            f"{path} is an llm.c file of version {version}; gpt2port reads 3 (float32) and 5 (bfloat16).",
            "Export it again with llm.c's train_gpt2.py.",
        )
    if min(sizes) < 1 or header["vocab_size"] > header["padded_vocab_size"]:
        raise CorruptFileError.from_cause(path, f"its header has invalid sizes, {header}")
    limits.enforce_limit(path, "layers", header["num_layers"], limits.MAX_LAYERS)

    container = Container({}, header, path=path, format=FORMAT, files=[path])
    offset = _HEADER.size
    for name, shape in _compute_shapes(header).items():
        container.tensors[name] = StoredTensor(file, offset, shape, dtype)
        offset += container.tensors[name].nbytes
    validate_file_size(file, offset)
    if padding := header["padded_vocab_size"] - header["vocab_size"]:
        container.tensors["wte"] = container.tensors["wte"].slice_axis(0, 0, header["vocab_size"])
        text = f"removed {padding} rows that the header marks as padding"
        container.notes.append(Note("vocabulary_padding_removed", text))
    return container


def write(path: Path, contents: Contents, advance: ProgressCallback) -> None:
    wte = contents.tensors["wte"]
    padding = zeros((-wte.shape[0] % _VOCAB_MULTIPLE, wte.shape[1]), wte.dtype)
    padded_wte = concatenate([wte, padding], 0) if padding.size else wte
    header = {**contents.metadata, "padded_vocab_size": padded_wte.shape[0]}
    tensors = {name: padded_wte if name == "wte" else contents.tensors[name] for name in _compute_shapes(header)}
    write_tensors(path, _HEADER.size, compute_extents(tensors), tensors, advance)
    write_header(path, _HEADER.pack(_MAGIC, _VERSION_BY_DTYPE[wte.dtype], *(header[key] for key in _HEADER_FIELDS)))


def _build_tokenizer_file(tokenizer: Tokenizer, vocab_size: int, special_ids: SpecialIds) -> dict[str, bytes]:
    """Return the file that llm.c decodes samples with: each token's bytes, and the id that starts a sample."""
    tokens = [token or b"\0" for token in tokenizer.list_token_bytes(vocab_size)]  # llm.c prints nothing for b"\0"
    if max(map(len, tokens)) > _MAX_TOKEN_BYTES:
        return {}
    newline_id = tokens.index(b"\n") if b"\n" in tokens else 0
    start_id = next(token_id for token_id in (*special_ids.stop, special_ids.bos, newline_id) if token_id is not None)
    header = _TOKENIZER_HEADER.pack(_TOKENIZER_MAGIC, 2, vocab_size, start_id)
    return {TOKENIZER_NAME: header + b"".join(bytes([len(token)]) + token for token in tokens)}


def _check_contents(contents: Contents) -> list[Note]:
    padding = -contents.tensors["wte"].shape[0] % _VOCAB_MULTIPLE
    text = f"padded the embedding with {padding} rows of zeros, which the header marks as padding"
    return [Note("vocabulary_padded", text)] if padding else []


FORMAT = Format(
    name="llmc",
    suffixes=(".bin",),
    dtypes=tuple(_VERSION_BY_DTYPE),
    read=read,
    write=write,
    matches_signature=lambda signature: signature.startswith(_MAGIC.to_bytes(4, "little")),
    layout="llmc",
    is_self_contained=True,
    supports_mixed_dtypes=False,
    stores_conversion_metadata=False,
    stores_tokenizer=False,
    build_tokenizer_files=_build_tokenizer_file,
    check_contents=_check_contents,
)
