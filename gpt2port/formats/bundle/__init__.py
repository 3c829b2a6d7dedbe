"""TensorFlow's checkpoint bundle: an index and data files that share a prefix, such as `model.ckpt`."""

import functools
import glob
import hashlib
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from gpt2port.errors import CorruptFileError, Gpt2PortError, MissingDependencyError, UnsupportedFormatError
from gpt2port.formats.bundle import checkpoint_state, index_file
from gpt2port.formats.bundle.index_file import BundleEntry, UnsupportedFeatureError
from gpt2port.formats.bundle.tensorflow_import import import_tensorflow
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.tensor_data import compute_extents, write_tensors
from gpt2port.formats.unsupported_files import validate_not_split
from gpt2port.tensors import Checksum, ComputedTensor, File, MetaTensor, StoredTensor, Tensor, map_in_parallel
from gpt2port.tensors.dtypes import FLOAT_DTYPES, Array
from gpt2port.tensors.lazy import Region, slice_region
from gpt2port.tensors.stored import CRC32C, compute_crc
from gpt2port.utils import limits
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import ProgressCallback
from gpt2port.utils.files import read_small_file, validate_file_signature
from gpt2port.utils.notes import Note

_CODE_BY_DTYPE = {"float32": 1, "float64": 2, "bfloat16": 14, "float16": 19}
_DTYPE_BY_CODE = {code: dtype for dtype, code in _CODE_BY_DTYPE.items()}
_DTYPE_BY_CODE |= {3: "int32", 7: "string", 9: "int64", 10: "bool"}


def get_index_path(prefix: Path) -> Path:
    return prefix.with_name(f"{prefix.name}.index")


def get_data_path(prefix: Path, shard: int = 0, shard_count: int = 1) -> Path:
    return prefix.with_name(f"{prefix.name}.data-{shard:05}-of-{shard_count:05}")


def read(prefix: Path) -> Container:
    index_path = get_index_path(prefix)
    index_data = read_small_file(index_path)
    try:
        shard_count, entries = _parse_index(index_data, index_path)
    except UnsupportedFeatureError as error:
        raise UnsupportedFormatError(
            f"{index_path} {error}, which gpt2port's built-in reader does not support.",
            f"Install gpt2port with its `tensorflow` extra, and add {format_option('reader', 'tensorflow')}.",
        ) from None
    except ValueError as error:
        raise CorruptFileError.from_cause(index_path, str(error)) from None
    container = Container({}, path=prefix, format=FORMAT, files=[index_path])
    container.index_digest = hashlib.sha256(index_data).hexdigest()
    sizes: dict[int, int] = {}
    for entry in entries.values():
        sizes[entry.shard] = max(sizes.get(entry.shard, 0), entry.offset + entry.size)
    try:
        files = {shard: _open_data_file(get_data_path(prefix, shard, shard_count), sizes[shard]) for shard in sizes}
    except Gpt2PortError as error:  # the index alone suffices for `inspect`
        files, container.read_error = {}, error
    container.files += [file.path for file in files.values()]

    for name, entry in entries.items():
        dtype = _DTYPE_BY_CODE.get(entry.dtype, f"TensorFlow type {entry.dtype}")
        if files and dtype in FLOAT_DTYPES:
            checksum = Checksum(files[entry.shard], entry.offset, entry.size, entry.crc, name, CRC32C)
            container.tensors[name] = StoredTensor(files[entry.shard], entry.offset, entry.shape, dtype, checksum)
            container.checksums.append(checksum)
        else:
            container.tensors[name] = MetaTensor(entry.shape, dtype, str(container.read_error or ""))
    return container


def _parse_index(data: bytes, path: Path) -> tuple[int, dict[str, BundleEntry]]:
    """Return the number of data files, and the entries by tensor name."""
    items = index_file.parse_table(data)
    key, value = next(items, (None, b""))
    if key != b"":
        raise ValueError("it has no header")
    shard_count, entries = index_file.parse_shard_count(value), {}
    for count, (key, value) in enumerate(items, 1):
        limits.enforce_limit(path, "tensors", count, limits.MAX_TENSORS)
        if key.startswith(b"\0"):  # a slice of a variable, which sorts before every name
            raise UnsupportedFeatureError("contains partitioned variables")
        name = key.decode()
        entry = entries[name] = BundleEntry.parse(value)
        limits.enforce_limit(path, f"axes in {name}", len(entry.shape), limits.MAX_RANK)
        dtype = FLOAT_DTYPES.get(_DTYPE_BY_CODE.get(entry.dtype, ""))
        if entry.shard >= shard_count or (dtype and entry.size != math.prod(entry.shape) * dtype.itemsize):
            raise ValueError(f"the entry of {name} has an invalid shard or size")
    return shard_count, entries


def _open_data_file(path: Path, expected_size: int) -> File:
    if not (path.exists() or path.is_symlink()):
        validate_not_split(path)
        for sibling in path.parent.iterdir():
            # A file with a prefix belongs to another step, which has the same size and different weights.
            is_candidate = sibling.is_file() and not checkpoint_state.get_prefix(sibling)
            if is_candidate and sibling.stat().st_size == expected_size:
                raise CorruptFileError(
                    f"{path} is missing, but {sibling.name} in the same directory has exactly its size.",
                    f"If that is the data file, rename it to {path.name}.",
                )
    if not path.is_file() or path.stat().st_size < expected_size:
        validate_file_signature(path)
    file = File(path)
    file.require_size(expected_size)
    return file


def read_with_tensorflow(prefix: Path) -> Container:
    """Implement `--reader tensorflow`, an independent reader that also opens the bundles that `read` rejects."""
    validate_file_signature(get_index_path(prefix))
    try:
        tf = import_tensorflow()
    except ImportError:
        raise MissingDependencyError(
            f"{format_option('reader', 'tensorflow')} requires TensorFlow.",
            "Install gpt2port with its `tensorflow` extra.",
        ) from None

    @contextmanager
    def wrap_errors() -> Iterator[None]:
        try:
            yield
        except (tf.errors.OpError, RuntimeError, ValueError, IndexError) as error:
            raise CorruptFileError.from_cause(prefix, f"TensorFlow cannot read it ({error})") from None

    with wrap_errors():
        reader = tf.train.load_checkpoint(str(prefix))
        shapes, dtypes = reader.get_variable_to_shape_map(), reader.get_variable_to_dtype_map()
    lock = threading.Lock()  # the reader has one position in the index

    @functools.lru_cache(maxsize=2)  # TensorFlow reads only whole tensors, and a large one is viewed many times
    def read_tensor(name: str) -> Array:
        with wrap_errors():
            return np.asarray(reader.get_tensor(name)).view(FLOAT_DTYPES[dtypes[name].name])

    def read_region(name: str, region: Region) -> Array:
        with lock:
            return slice_region(read_tensor(name), region)

    files = [get_index_path(prefix), *prefix.parent.glob(f"{glob.escape(prefix.name)}.data-*")]
    container = Container({}, path=prefix, format=FORMAT, files=files)
    container.notes.append(Note("read_by_tensorflow", "read by TensorFlow"))
    for name in sorted(shapes):
        dtype = dtypes[name].name
        tensor = ComputedTensor(shapes[name], dtype, functools.partial(read_region, name))
        container.tensors[name] = tensor if dtype in FLOAT_DTYPES else MetaTensor(shapes[name], dtype)
    return container


def write(prefix: Path, contents: Contents, advance: ProgressCallback) -> None:
    """Write in name order with no gaps, as SaveV2 does, so that OpenAI's weights reproduce OpenAI's files."""
    tensors = dict(sorted(contents.tensors.items()))  # code point order equals UTF-8 byte order
    crcs = write_tensors(get_data_path(prefix), 0, compute_extents(tensors), tensors, advance, crc=CRC32C)
    get_index_path(prefix).write_bytes(_encode_index(tensors, crcs))
    prefix.with_name(checkpoint_state.FILE_NAME).write_bytes(checkpoint_state.encode_state_file(prefix.name))


def compute_index_digest(tensors: dict[str, Tensor]) -> str:
    """Return the SHA-256 of the index that `write` would produce. It covers every name, shape and value."""
    tensors = dict(sorted(tensors.items()))
    crcs = map_in_parallel(lambda tensor: compute_crc(tensor.iter_blocks(), CRC32C), tensors.values())
    return hashlib.sha256(_encode_index(tensors, crcs)).hexdigest()


def _encode_index(tensors: dict[str, Tensor], crcs: list[int]) -> bytes:
    items = [(b"", index_file.HEADER)]
    for (name, (offset, size)), crc in zip(compute_extents(tensors).items(), crcs, strict=True):
        entry = BundleEntry(_CODE_BY_DTYPE[tensors[name].dtype], tensors[name].shape, 0, offset, size, crc)
        items.append((name.encode(), entry.encode()))
    return index_file.encode_table(items)


def _check_contents(contents: Contents) -> list[Note]:
    if dtypes := {tensor.dtype for tensor in contents.tensors.values()} - {"float32"}:
        return [Note("dtype_not_restorable", f"the variables are {min(dtypes)}; OpenAI's graph restores only float32")]
    return []


FORMAT = Format(
    name="tf",
    suffixes=(),
    dtypes=tuple(_CODE_BY_DTYPE),
    read=read,
    write=write,
    layout="openai",
    is_directory=True,
    get_file_patterns=lambda prefix: [f"{prefix}.index", f"{prefix}.data-?????-of-?????", checkpoint_state.FILE_NAME],
    stores_conversion_metadata=False,
    stores_tokenizer=False,
    check_contents=_check_contents,
)
