"""Files that are read from the Hub with range requests.

The formats open them through a `Path` subclass, like any local file. The ranges are cached only in memory, so no
partial file is ever on disk.
"""

import os
import stat
import threading
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gpt2port.utils.files import RangeStream

_BLOCK_BYTES = 64 << 10  # the smallest request
# A reader that exceeds these is reading tensor data, so the whole file is downloaded, verified and cached.
_MAX_RANGE_BYTES = 16 << 20
_MAX_REQUESTS = 24


@dataclass
class RemoteFile:
    size: int
    fetch_range: Callable[[int, int], bytes | None]  # takes a start and a stop; None if the server cannot serve them
    download: Callable[[], Path]  # returns the path of a full local copy
    _blocks: dict[int, bytes] = field(default_factory=dict)  # by offset
    _request_count: int = 0
    _local_path: Path | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def read(self, start: int, size: int) -> bytes:
        block_offsets = range(start - start % _BLOCK_BYTES, start + size, _BLOCK_BYTES)
        with self._lock:
            if self._local_path is None and not self._fetch_blocks(block_offsets):
                self._local_path = self.download()
        if self._local_path is None:
            data = b"".join(self._blocks[offset] for offset in block_offsets)
            return data[start % _BLOCK_BYTES : start % _BLOCK_BYTES + size]
        with self._local_path.open("rb") as file:
            file.seek(start)
            return file.read(size)

    def _fetch_blocks(self, block_offsets: range) -> bool:
        """Fetch the uncached blocks in one request. Return False if the whole file must be downloaded instead."""
        missing = [start for start in block_offsets if start not in self._blocks]
        if not missing:
            return True
        first, stop = missing[0], min(missing[-1] + _BLOCK_BYTES, self.size)
        self._request_count += 1
        if self._request_count > _MAX_REQUESTS or (len(self._blocks) + len(missing)) * _BLOCK_BYTES > _MAX_RANGE_BYTES:
            return False
        data = self.fetch_range(first, stop)
        if data is None:
            return False
        for start in missing:
            self._blocks[start] = data[start - first : start - first + _BLOCK_BYTES]
        return True


def attach_remote_files(path: Path, files: Mapping[Path, RemoteFile]) -> Path:
    """Return a copy of `path` for which `files` exist. Paths that are derived from it see them too."""

    class RemotePath(Path):  # pathlib passes the subclass on to derived paths
        def exists(self, **kwargs: Any) -> bool:
            return self in files or super().exists(**kwargs)

        def is_file(self, **kwargs: Any) -> bool:
            return self in files or super().is_file(**kwargs)

        def iterdir(self) -> Generator[Self]:
            names = {remote_path.name for remote_path in files if remote_path.parent == self}
            return (self / name for name in sorted(names.union(child.name for child in super().iterdir())))

        def stat(self, **kwargs: Any) -> os.stat_result:
            if file := files.get(self):
                return os.stat_result((stat.S_IFREG | 0o444, 0, 0, 1, 0, 0, file.size, 0, 0, 0))
            return super().stat(**kwargs)

        def open(self, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if mode == "rb" and (file := files.get(self)):
                return RangeStream(file.size, file.read)
            return super().open(mode, *args, **kwargs)

    return RemotePath(path)
