"""Writes tensor data in parallel at precomputed offsets, and then the header that contains its CRCs."""

import os
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from gpt2port.tensors import Tensor, map_in_parallel
from gpt2port.tensors.stored import CRC32, CrcFunction
from gpt2port.utils.display import ProgressCallback
from gpt2port.utils.files import sync_file

type Extents = dict[str, tuple[int, int]]  # tensor name -> (offset from the start of the data, size in bytes)

_MIN_INCREMENTAL_SYNC_BYTES = 100 << 20  # a smaller file is synced only once, at the end


def compute_extents(tensors: dict[str, Tensor], alignment: int = 1) -> Extents:
    """Return consecutive extents for `tensors`, each starting at a multiple of `alignment`."""
    extents, offset = {}, 0
    for name, tensor in tensors.items():
        offset += -offset % alignment
        extents[name] = (offset, tensor.nbytes)
        offset += tensor.nbytes
    return extents


def write_tensors[K](
    path: Path,
    data_offset: int,
    extents: dict[K, tuple[int, int]],
    tensors: dict[K, Tensor],
    advance: ProgressCallback,
    *,
    crc: CrcFunction = CRC32,
) -> list[int]:
    """Create `path`, write each tensor at `data_offset` plus its offset, and return the CRCs in order."""

    def write_tensor(name: K) -> int:
        checksum, position = 0, data_offset + extents[name][0]
        for block in tensors[name].iter_payload():
            data = block.reshape(-1).view("u1").data
            checksum = crc(data, checksum)
            with lock:
                file.seek(position)
                file.write(data)
            position += len(data)
            advance(len(data))
        if name in sync_points:
            sync_futures.append(sync_executor.submit(sync_file, file.fileno()))
        return checksum

    sync_points = _select_sync_points(extents)
    sync_futures: list[Future[None]] = []
    lock = threading.Lock()  # the threads share one handle: a FUSE mount may upload the file whenever one is closed
    with path.open("wb") as file, ThreadPoolExecutor(1) as sync_executor:
        if sys.platform == "linux":  # a preallocated file is a sixth faster to write
            with suppress(OSError):  # if the file system is full, the write reports it
                os.posix_fallocate(file.fileno(), 0, data_offset + max(map(sum, extents.values()), default=0))
        crcs = map_in_parallel(write_tensor, extents)
    for future in sync_futures:
        future.result()  # the kernel reports a failed write to only one sync
    return crcs


def write_header(path: Path, header: bytes) -> None:
    with path.open("r+b") as file:
        file.write(header)


def _select_sync_points[K](extents: dict[K, tuple[int, int]]) -> set[K]:
    """Return the names of the tensors that end the first three quarters of a large file.

    A sync after each overlaps disk writes with computation, which shortens the final sync. More would be slower: a
    network mount may upload the whole file at every sync.
    """
    ends = {name: offset + size for name, (offset, size) in extents.items()}
    total_bytes = max(ends.values(), default=0)
    if total_bytes < _MIN_INCREMENTAL_SYNC_BYTES:
        return set()
    return {next(name for name, end in ends.items() if 4 * end >= quarter * total_bytes) for quarter in (1, 2, 3)}
