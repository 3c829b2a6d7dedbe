"""The file `.metadata`: a pickle that locates each chunk of each tensor. No code in it is executed."""

import io
import itertools
import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeGuard

from gpt2port.errors import CorruptFileError, UnsupportedFormatError
from gpt2port.formats.conversion_metadata import METADATA_KEY, TOKENIZER_KEY
from gpt2port.formats.documents import MAX_DEPTH, KeyPath, format_key_path
from gpt2port.formats.header_validation import are_valid_sizes, validate_shard_names
from gpt2port.formats.pth import pickling, unpickling
from gpt2port.formats.pth.pickling import dump_value
from gpt2port.tensors import File
from gpt2port.tensors.dtypes import READABLE_DTYPES
from gpt2port.tensors.lazy import Shape
from gpt2port.utils import limits
from gpt2port.utils.display import format_truncated_list
from gpt2port.utils.files import read_small_file

METADATA_FILE_NAME = ".metadata"
_MODULE = "torch.distributed.checkpoint.metadata"


@dataclass(frozen=True)
class Chunk:
    """A block of a tensor, or a non-tensor value, stored as one `torch.save` archive."""

    shard: str
    start: int
    length: int
    offsets: Shape = ()
    sizes: Shape = ()


@dataclass(frozen=True)
class Item:
    """One leaf of the saved object. Only a tensor has a dtype, and only a tensor can have several chunks."""

    key_path: KeyPath
    chunks: list[Chunk]
    dtype: str | None = None
    shape: Shape = ()

    @property
    def name(self) -> str:
        return format_key_path(self.key_path)


def read(path: Path) -> tuple[list[Item], dict[str, str]]:
    """Return the items, and the attributes that gpt2port adds. Each tensor's chunks must cover it exactly once."""
    document, _ = unpickling.load(io.BytesIO(read_small_file(path)), path)
    match document:
        case {"state_dict_metadata": dict(entries), "storage_data": dict(storage_data)}:
            limits.enforce_limit(path, "tensors", len(entries), limits.MAX_TENSORS)
        case _:
            raise CorruptFileError.from_cause(path, "it does not describe a distributed checkpoint")
    key_paths = document["planner_data"] if isinstance(document.get("planner_data"), dict) else {}
    items = [_parse_item(name, entries[name], key_paths.get(name, (name,)), storage_data, path) for name in entries]
    return items, {key: document[key] for key in (METADATA_KEY, TOKENIZER_KEY) if isinstance(document.get(key), str)}


def build_save_option_error(path: Path, option: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{path.parent} was saved with {option}, which gpt2port does not read.",
        "Load it in its training job, and save it without that option.",
    )


def _parse_item(name: Any, entry: Any, key_path: Any, storage_data: dict[Any, Any], path: Path) -> Item:
    is_key_path = isinstance(key_path, tuple) and 0 < len(key_path) <= MAX_DEPTH and isinstance(key_path[0], str)
    if not (is_key_path and all(type(key) in (str, int) for key in key_path) and format_key_path(key_path) == name):
        raise CorruptFileError.from_cause(path, f"the key path of {name!s:.200} is invalid")
    match entry:
        case {"properties": {"dtype": str(dtype)}, "size": shape, "chunks": list(entries)} if _is_shape(shape):
            chunks = _parse_chunks(name, shape, entries, storage_data, path)
            item = Item(key_path, chunks, dtype.removeprefix("torch."), shape)
            _validate_chunk_sizes(item, path)
            return item
        case dict() if not entry:
            return Item(key_path, [Chunk(*_parse_storage_info(name, storage_data.get((name, None)), path))])
    raise CorruptFileError.from_cause(path, f"its entry for {name} is invalid")


def _is_shape(value: object) -> TypeGuard[Shape]:
    return isinstance(value, tuple) and len(value) <= limits.MAX_RANK and are_valid_sizes(value)


def _parse_chunks(name: str, shape: Shape, entries: list[Any], storage_data: dict[Any, Any], path: Path) -> list[Chunk]:
    boxes: dict[tuple[Shape, Shape], None] = {}  # replicas are listed once or several times
    for entry in entries:
        offsets, sizes = (entry.get("offsets"), entry.get("sizes")) if isinstance(entry, dict) else (None, None)
        if not (_is_shape(offsets) and _is_shape(sizes) and len(offsets) == len(sizes) == len(shape)):
            raise CorruptFileError.from_cause(path, f"a chunk of {name} has invalid offsets or sizes for its shape")
        if 0 not in sizes:
            boxes[offsets, sizes] = None
    if not _is_tiled(shape, list(boxes)):
        raise CorruptFileError(
            f"{path}: the chunks of {name} overlap, or do not cover its shape {list(shape)}.",
            "Save the checkpoint again, with every process taking part.",
        )
    return [Chunk(*_parse_storage_info(name, storage_data.get((name, box[0])), path), *box) for box in boxes]


def _is_tiled(shape: Shape, boxes: list[tuple[Shape, Shape]]) -> bool:
    """Return whether the (offsets, sizes) `boxes` cover `shape` exactly once.

    With signs that alternate along every edge, that is the case if and only if their corners sum to those of `shape`.
    """
    signs = [math.prod(factors) for factors in itertools.product((1, -1), repeat=len(shape))]
    corners: Counter[Shape] = Counter()
    for offsets, sizes, weight in [((0,) * len(shape), shape, -1), *((*box, 1) for box in boxes)]:
        ends = [(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True)]
        for corner, sign in zip(itertools.product(*ends), signs, strict=True):
            corners[corner] += weight * sign
    return not any(corners.values())


def _parse_storage_info(name: str, storage_info: Any, path: Path) -> tuple[str, int, int]:
    match storage_info:
        case {"transform_descriptors": [transform, *_]}:
            raise build_save_option_error(path, f"the extension {transform!s:.60}")
        case {"relative_path": str(shard), "offset": int(start), "length": int(length)} if min(start, length) >= 0:
            return shard, start, length
    raise CorruptFileError.from_cause(path, f"it has no storage entry for {name}")


def _validate_chunk_sizes(item: Item, path: Path) -> None:
    if item.dtype not in READABLE_DTYPES:
        return
    for chunk in item.chunks:
        data_size = math.prod(chunk.sizes) * READABLE_DTYPES[item.dtype].itemsize
        if chunk.length == data_size:  # raw data, with no zip structure
            raise build_save_option_error(path, "SerializationFormat.SAFETENSORS")
        if chunk.length < data_size:
            raise CorruptFileError.from_cause(path, f"a chunk of {item.name} is larger than the data stored for it")


def group_chunks_by_shard(items: list[Item], path: Path) -> dict[str, list[Chunk]]:
    chunks_by_shard: dict[str, list[Chunk]] = defaultdict(list)
    for chunk in itertools.chain.from_iterable(item.chunks for item in items):
        chunks_by_shard[chunk.shard].append(chunk)
    validate_shard_names(path, chunks_by_shard)
    return chunks_by_shard


def open_shards(items: list[Item], path: Path) -> dict[str, File]:
    """Raise if a shard is missing or truncated."""
    chunks_by_shard = group_chunks_by_shard(items, path)
    file_names = {sibling.name for sibling in path.parent.iterdir() if sibling.is_file()}
    if missing := sorted(chunks_by_shard.keys() - file_names):
        raise CorruptFileError(
            f"{path.parent} lacks {len(missing)} of its {len(chunks_by_shard)} shards: "
            f"{format_truncated_list(missing)}.",
            "Each rank saves its own shards: copy those of every machine into this directory.",
        )
    shards = {name: File(path.with_name(name)) for name in sorted(chunks_by_shard)}
    for name, chunks in chunks_by_shard.items():
        shards[name].require_size(max(chunk.start + chunk.length for chunk in chunks))
        if sum(chunk.length for chunk in chunks) > shards[name].size:
            raise CorruptFileError.from_cause(path, f"the chunks in {name} exceed its size")
    return shards


def dumps(items: list[Item], embedded_entries: dict[str, str]) -> bytes:
    """Return the metadata file for `items`, which must have one chunk each."""
    entries = [(dump_value(item.name), _dump_entry(item)) for item in items]
    attributes = {
        "state_dict_metadata": pickling.dump_dict(entries),
        "planner_data": dump_value({item.name: item.key_path for item in items}),
        "storage_data": pickling.dump_dict([_dump_storage_entry(item) for item in items]),
        "storage_meta": dump_value(None),
        "version": dump_value("1.0.0"),
        **{key: dump_value(text) for key, text in embedded_entries.items()},
    }
    return pickling.finish_pickle(_dump_object("Metadata", **attributes))


def _dump_entry(item: Item) -> bytes:
    if item.dtype is None:
        return _dump_object("BytesStorageMetadata")
    layout = pickling.dump_call("torch.serialization", "_get_layout", dump_value("torch.strided"))
    contiguous = pickling.dump_call(_MODULE, "_MEM_FORMAT_ENCODING", dump_value(0))
    requires_grad = is_pinned = dump_value(False)
    state = pickling.dump_tuple(pickling.dump_global("torch", item.dtype), layout, requires_grad, contiguous, is_pinned)
    properties, size = pickling.dump_instance(_MODULE, "TensorProperties", state), _dump_size(item.shape)
    chunk = _dump_object("ChunkStorageMetadata", offsets=_dump_size(item.chunks[0].offsets), sizes=size)
    return _dump_object("TensorStorageMetadata", properties=properties, size=size, chunks=pickling.dump_list(chunk))


def _dump_storage_entry(item: Item) -> tuple[bytes, bytes]:
    (chunk,) = item.chunks
    offset = _dump_size(chunk.offsets) if item.dtype else dump_value(None)
    index = _dump_object("MetadataIndex", fqn=dump_value(item.name), offset=offset, index=dump_value(None))
    state = {"relative_path": chunk.shard, "offset": chunk.start, "length": chunk.length}
    return index, pickling.dump_instance("torch.distributed.checkpoint.filesystem", "_StorageInfo", dump_value(state))


def _dump_object(class_name: str, **attributes: bytes) -> bytes:
    state = pickling.dump_dict([(dump_value(key), value) for key, value in attributes.items()])
    return pickling.dump_instance(_MODULE, class_name, state)


def _dump_size(shape: Shape) -> bytes:
    return pickling.dump_call("torch", "Size", dump_value(shape))
