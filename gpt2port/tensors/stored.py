"""Tensors that are stored in a file. Each view reads only its own bytes.

Nothing is memory-mapped: a mapped file that shrinks kills the process, and some mounts do not support mmap.
"""

import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from fastcrc import crc32

from gpt2port.errors import CorruptFileError, ResourceError
from gpt2port.tensors.dtypes import READABLE_DTYPES, Array
from gpt2port.tensors.lazy import WINDOW_BYTES, Region, Tensor, allocate_buffer, get_region_shape, replace_span

type CrcFunction = Callable[[Any, int], int]  # (buffer, the CRC so far) -> CRC
CRC32: CrcFunction = crc32.iso_hdlc  # as in zip
CRC32C: CrcFunction = crc32.iscsi  # as in TensorFlow
_CHUNK_BYTES = 512 << 10  # still in the CPU cache after it is read


def compute_crc(buffers: Iterable[Array | memoryview], function: CrcFunction = CRC32) -> int:
    """Return the CRC of the bytes of `buffers`, in row-major order."""
    return functools.reduce(lambda crc, buffer: function(np.ravel(buffer).view("u1").data, crc), buffers, 0)


class File:
    """A file at the version whose header was read. It keeps no handle open, so Windows can rename it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        stat_result = path.stat()
        self.size = stat_result.st_size
        self._version = (stat_result.st_size, stat_result.st_mtime_ns)

    def require_size(self, end: int) -> None:
        if end > self.size:
            cause = f"it is truncated, with {self.size:,} bytes of at least {end:,}"
            raise CorruptFileError.from_cause(self.path, cause)

    def read_range(self, start: int, size: int) -> memoryview:
        """Read `size` bytes from `start` into a new buffer."""
        self.require_size(start + size)
        buffer = allocate_buffer(size).data[:size]
        for _ in self.read_into(start, [buffer]):
            pass
        return buffer

    def read_into(self, start: int, buffers: Iterable[memoryview]) -> Iterator[memoryview]:
        """Fill each of `buffers` in turn from `start` on, and yield it."""
        modified_message = f"{self.path} changed while it was being read.", "Wait until it is written, and try again."
        try:
            with self.path.open("rb") as file:
                file.seek(start)
                for buffer in buffers:
                    if file.readinto(buffer) < len(buffer):
                        raise ResourceError(*modified_message)
                    yield buffer
            stat_result = self.path.stat()  # afterwards, so that it covers every byte that was read
        except OSError as error:  # wrapped here, or a caller that is writing would report its own file
            advice = "Check that it still exists and is readable, and try again."
            raise ResourceError(f"Could not read {self.path}: {error.strerror or error}.", advice) from error
        if (stat_result.st_size, stat_result.st_mtime_ns) != self._version:
            raise ResourceError(*modified_message)


class OffsetFile(File):
    """A file from an offset on. `find_start` reads that offset lazily, since each read on the Hub is a request."""

    def __init__(self, file: File, find_start: Callable[[], int]) -> None:
        self.path, self._file, self._start = file.path, file, functools.cache(find_start)

    def require_size(self, end: int) -> None:
        self._file.require_size(self._start() + end)

    def read_into(self, start: int, buffers: Iterable[memoryview]) -> Iterator[memoryview]:
        return self._file.read_into(self._start() + start, buffers)


@dataclass(eq=False)
class Checksum:
    """The expected CRC of a byte range. The actual CRC is computed once, before any value is returned."""

    file: File
    start: int
    size: int
    expected: int
    name: str
    function: CrcFunction = CRC32
    _actual: int | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def is_valid(self) -> bool:
        with self._lock:
            if self._actual is None:
                buffer = np.empty(min(self.size, _CHUNK_BYTES), np.uint8).data
                offsets = range(0, self.size, _CHUNK_BYTES)
                self._actual = self._compute_crc(buffer[: self.size - offset] for offset in offsets)
        return self._actual == self.expected

    def verify(self) -> None:
        if not self.is_valid():
            raise CorruptFileError.from_cause(self.file.path, f"{self.name} fails its checksum (CRC)")

    def read_range(self, start: int, size: int) -> memoryview:
        """Read verified bytes. If they are the whole checksummed range, one pass both reads and verifies them."""
        if self._actual is not None or (start, size) != (self.start, self.size):
            self.verify()
            return self.file.read_range(start, size)
        buffer = allocate_buffer(size).data[:size]
        offsets = range(0, size, _CHUNK_BYTES)
        self._actual = self._compute_crc(buffer[offset : offset + _CHUNK_BYTES] for offset in offsets)
        self.verify()
        return buffer

    def _compute_crc(self, buffers: Iterable[memoryview]) -> int:
        self.file.require_size(self.start + self.size)
        return compute_crc(self.file.read_into(self.start, buffers), self.function)


class StoredTensor(Tensor):
    """A tensor in a file. `strides` are in elements, and default to row-major order."""

    def __init__(
        self,
        file: File,
        offset: int,
        shape: Sequence[int],
        dtype: str,
        checksum: Checksum | None = None,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(shape, dtype)
        self.file, self.offset, self.checksum = file, offset, checksum
        strides = strides or [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        self._strides = [stride * READABLE_DTYPES[dtype].itemsize for stride in strides]

    def view(self, region: Region) -> Array:
        shape, storage_dtype = get_region_shape(region), READABLE_DTYPES[self.dtype]
        if 0 in shape:
            return np.empty(shape, storage_dtype)
        axis_extents = [(length - 1) * stride for length, stride in zip(shape, self._strides, strict=True)]
        extent = sum(axis_extents) + storage_dtype.itemsize
        if extent > max(WINDOW_BYTES, math.prod(shape) * storage_dtype.itemsize):
            return self._gather(region, axis=axis_extents.index(max(axis_extents)))
        start = sum(span.start * stride for span, stride in zip(region, self._strides, strict=True))
        data = (self.checksum or self.file).read_range(self.offset + start, extent)
        return np.ndarray(shape, storage_dtype, data, strides=self._strides)

    def _gather(self, region: Region, axis: int) -> Array:
        """Copy `region` in chunks, since a few columns of a large matrix span nearly all of its bytes."""
        out = np.empty(get_region_shape(region), READABLE_DTYPES[self.dtype])
        first, last, step = region[axis].start, region[axis].stop, max(1, _CHUNK_BYTES // self._strides[axis])
        for start in range(first, last, step):
            part = self.view(replace_span(region, axis, start, min(start + step, last)))
            out[(slice(None),) * axis + (slice(start - first, start - first + step),)] = part
        return out
