"""Reads a `torch.save` archive: the pickle eagerly, and each storage lazily."""

import errno
import io
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from gpt2port.errors import CorruptFileError, UnsupportedFormatError
from gpt2port.formats.conversion_metadata import METADATA_KEY, TOKENIZER_KEY
from gpt2port.formats.documents import KeyPath, format_key_path, map_leaves
from gpt2port.formats.pth import unpickling
from gpt2port.formats.pth.unpickling import Storage, TensorDescriptor
from gpt2port.tensors import Checksum, ComputedTensor, File, InMemoryTensor, MetaTensor, StoredTensor, Tensor
from gpt2port.tensors.dtypes import READABLE_DTYPES, Array
from gpt2port.tensors.stored import OffsetFile
from gpt2port.utils import limits
from gpt2port.utils.files import RangeStream, read_file_prefix, validate_file_signature

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, struct.error, ValueError, EOFError)
_LOCAL_HEADER_BYTES = 30  # bytes before an entry's name and extra field; the last four give their lengths
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_OTHER_ITEM_SIZES = {"qint32": 4}  # the remaining quantized types take a byte


@dataclass
class _StorageData:
    data: OffsetFile | bytes  # the bytes themselves, if the zip compresses them
    size: int
    checksum: Checksum | None = None


class ArchiveReader:
    """The result of one `torch.save`: all of `file`, or its (start, size) `extent`."""

    def __init__(self, file: File, extent: tuple[int, int] | None = None) -> None:
        self.file = file
        self._start, self._size = extent or (0, file.size)
        self.document: Any = None  # as plain data, with a `TensorDescriptor` for each tensor
        self.embedded_entries: dict[str, bytes] = {}  # the entries that gpt2port adds
        self._entries: dict[str, zipfile.ZipInfo] = {}  # by storage key
        self._storages: dict[str, _StorageData] = {}
        self._has_crcs = self._is_big_endian = False
        if extent or read_file_prefix(file.path).startswith(b"PK"):
            with self._open_zip() as archive:
                self._read_zip(archive)
        else:
            self._read_legacy_format()

    @property
    def checksums(self) -> list[Checksum]:
        """The checksums of the storages that have been opened."""
        return [storage.checksum for storage in self._storages.values() if storage.checksum]

    def open_tensor(self, name: str, descriptor: TensorDescriptor | Array, crc: str | None = None) -> Tensor:
        """Return the tensor for `descriptor`. `crc`, from the conversion metadata, overrides the CRC in the zip."""
        if isinstance(descriptor, np.ndarray):
            return InMemoryTensor(descriptor.astype(READABLE_DTYPES[descriptor.dtype.name]))
        if descriptor.storage is None:
            raise UnsupportedFormatError(
                f"{self.file.path} stores {name} as a {descriptor.dtype}, not as a dense tensor.",
                "Save a state dict of dense tensors.",
            )
        key = descriptor.storage.key
        if key in self._entries and key not in self._storages:
            self._storages[key] = self._open_storage(name, self._entries[key], crc)
        if descriptor.dtype not in READABLE_DTYPES:
            return MetaTensor(descriptor.shape, descriptor.dtype)
        if key not in self._storages:
            raise CorruptFileError.from_cause(self.file.path, f"the storage of {name} is missing")
        tensor = _build_tensor(name, descriptor, self._storages[key], self.file)
        if self._is_big_endian:
            return ComputedTensor(tensor.shape, tensor.dtype, lambda region: tensor.view(region).copy().byteswap(True))
        return tensor

    def open_tensors_lazily(self, document: Any) -> Any:
        """Return `document` with a `Tensor` in place of each descriptor. Each is opened on its first read."""

        def wrap_tensor(key_path: KeyPath, value: TensorDescriptor | Array) -> Tensor:
            open_once = cache(partial(self.open_tensor, format_key_path(key_path), value))
            if isinstance(value, np.ndarray):
                return open_once()
            return ComputedTensor(value.shape, value.dtype, lambda region: open_once().view(region))

        return map_leaves(document, TensorDescriptor | np.ndarray, wrap_tensor, self.file.path)

    @contextmanager
    def _open_zip(self) -> Iterator[zipfile.ZipFile]:
        def read_range(start: int, size: int) -> bytes:
            stream.seek(self._start + start)
            return stream.read(size)

        try:
            with self.file.path.open("rb") as stream, zipfile.ZipFile(RangeStream(self._size, read_range)) as archive:
                yield archive
        except RuntimeError as error:  # zipfile's error for encryption, or an unsupported compression method
            raise UnsupportedFormatError(
                f"{self.file.path} uses a zip feature that gpt2port does not support: {error!s:.200}.",
                "Specify the file as torch.save wrote it, or copy it again.",
            ) from None
        except (*_ZIP_ERRORS, OSError) as error:
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a seek before the start
                raise
            cause = f"it is truncated, or its zip structure is invalid ({error})"
            raise CorruptFileError.from_cause(self.file.path, cause) from None

    def _read_zip(self, archive: zipfile.ZipFile) -> None:
        path = self.file.path
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in entries:
            validate_file_signature(path)
            raise CorruptFileError.from_cause(path, "it has no data.pkl")
        if "constants.pkl" in entries:
            raise UnsupportedFormatError(f"{path} is a TorchScript program.", "Save the model's state_dict() instead.")
        limits.enforce_limit(path, "tensors", len(entries), limits.MAX_TENSORS)

        if not any(entry.CRC for entry in entries.values()):  # saved after set_crc32_options(False)
            for entry in entries.values():
                del entry.CRC  # zipfile then skips its check

        def read_entry(name: str) -> bytes:
            limits.enforce_limit(path, f"bytes of {name}", entries[name].file_size, limits.MAX_HEADER_BYTES)
            return archive.read(entries[name])

        self.document, _ = unpickling.load(io.BytesIO(read_entry("data.pkl")), path)
        self.embedded_entries = {name: read_entry(name) for name in (METADATA_KEY, TOKENIZER_KEY) if name in entries}
        byte_order = read_entry("byteorder") if "byteorder" in entries else b"little"
        if byte_order not in (b"little", b"big"):
            raise CorruptFileError.from_cause(path, "its byte order is neither little nor big")
        self._is_big_endian = byte_order == b"big"

        self._entries = {name.removeprefix("data/"): entries[name] for name in entries if name.startswith("data/")}
        total_size = sum(entry.file_size for entry in self._entries.values())
        limits.enforce_limit(path, "bytes of tensors", total_size, 16 * self._size + (1 << 26))
        self._has_crcs = any(getattr(entry, "CRC", 0) for entry in self._entries.values())

    def _open_storage(self, name: str, entry: zipfile.ZipInfo, crc: str | None) -> _StorageData:
        if entry.compress_type != zipfile.ZIP_STORED:  # recompressed by another tool; zipfile checks the CRC
            with self._open_zip() as archive:
                decompressed = archive.read(entry)
            return _StorageData(decompressed, len(decompressed))
        if entry.header_offset < 0:
            raise CorruptFileError.from_cause(self.file.path, f"the zip entry of {name} has a negative offset")
        header_offset = self._start + entry.header_offset
        self.file.require_size(header_offset + _LOCAL_HEADER_BYTES + entry.file_size)
        data = OffsetFile(self.file, partial(_find_zip_data_offset, self.file, header_offset))
        storage = _StorageData(data, entry.file_size)
        if self._has_crcs or crc:
            storage.checksum = Checksum(data, 0, storage.size, int(crc, 16) if crc else entry.CRC, name)
        return storage

    def _read_legacy_format(self) -> None:
        """Read the format before torch 1.6: five pickles, then the element count and data of each storage."""
        path = self.file.path
        with path.open("rb") as stream:
            magic, _ = unpickling.load(stream, path)
            if not (isinstance(magic, int) and magic == _LEGACY_MAGIC):
                raise UnsupportedFormatError(
                    f"{path} is a pickle that torch.save did not write.", "Save a state_dict() with torch.save."
                )
            unpickling.load(stream, path)  # the format's version
            unpickling.load(stream, path)  # the system that wrote it
            self.document, storages = unpickling.load(stream, path)
            keys, _ = unpickling.load(stream, path)
            position = stream.tell()
        if not (isinstance(keys, list) and all(isinstance(key, str) and key in storages for key in keys)):
            raise CorruptFileError.from_cause(path, "its list of storages is invalid")
        limits.enforce_limit(path, "tensors", len(keys), limits.MAX_TENSORS)

        for key in keys:
            storage = storages[key]
            dtype = READABLE_DTYPES.get(storage.dtype)
            size = storage.size * (dtype.itemsize if dtype else _OTHER_ITEM_SIZES.get(storage.dtype, 1))
            data = OffsetFile(self.file, partial(_find_legacy_data_offset, self.file, position, storage))
            self._storages[key] = _StorageData(data, size)
            position += 8 + size
        self.file.require_size(position)


def _find_zip_data_offset(file: File, header_offset: int) -> int:
    name_length, extra_length = struct.unpack("<HH", file.read_range(header_offset + _LOCAL_HEADER_BYTES - 4, 4))
    return header_offset + _LOCAL_HEADER_BYTES + name_length + extra_length


def _find_legacy_data_offset(file: File, position: int, storage: Storage) -> int:
    if int.from_bytes(file.read_range(position, 8), "little") != storage.size:
        raise CorruptFileError.from_cause(file.path, "the size of a storage differs from that in the pickle")
    return position + 8


def _build_tensor(name: str, descriptor: TensorDescriptor, storage: _StorageData, file: File) -> Tensor:
    shape, strides, dtype = descriptor.shape, descriptor.strides, READABLE_DTYPES[descriptor.dtype]
    start = descriptor.offset * dtype.itemsize
    last_index = sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
    if 0 not in shape and start + (last_index + 1) * dtype.itemsize > storage.size:
        raise CorruptFileError.from_cause(file.path, f"{name} is larger than the data stored for it")
    max_size = max(file.size, storage.size, 1 << 26)
    limits.enforce_limit(file.path, f"values in the expanded tensor {name}", math.prod(shape), max_size)
    if isinstance(storage.data, OffsetFile):
        return StoredTensor(storage.data, start, shape, descriptor.dtype, storage.checksum, strides)
    byte_strides = [stride * dtype.itemsize for stride in strides]
    return InMemoryTensor(np.ndarray(shape, dtype, storage.data, start, byte_strides), descriptor.dtype)
