"""Writes the zip structure of a `torch.save` archive. The storage offsets are known before the data is written."""

import io
import struct
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from gpt2port.formats.pth import pickling

_ALIGNMENT = 64  # torch memory-maps storages from the file


class ArchiveWriter:
    """One archive at the offset `start` of a file. The offsets in its zip entries are relative to that."""

    def __init__(self, document: Any, start: int = 0) -> None:
        self._start = start
        self._pickle_data, self.tensors = pickling.dumps(document)
        self._pickle_entry = _build_zip_entry("data.pkl", len(self._pickle_data), 0)  # first: it identifies a .pth
        self._entries: list[zipfile.ZipInfo] = []
        self.extents: list[tuple[int, int]] = []  # each tensor's offset in the file, and its size
        self._end = len(self._pickle_entry.FileHeader()) + len(self._pickle_data)
        for key, tensor in enumerate(self.tensors):
            self._entries.append(_build_zip_entry(f"data/{key}", tensor.nbytes, self._end))
            self._end += len(self._entries[-1].FileHeader()) + tensor.nbytes
            self.extents.append((start + self._end - tensor.nbytes, tensor.nbytes))

    def compute_size(self) -> int:
        """Return the size in bytes of the archive without extra entries."""
        return max(offset + len(data) for offset, data in self._build_segments({}))

    def write_structure(self, file: IO[bytes], crcs: Iterator[int], extra_entries: dict[str, str]) -> None:
        """Write everything except the tensor data. Each tensor takes the next of `crcs`."""
        for entry in self._entries:
            entry.CRC = next(crcs)
        for offset, data in self._build_segments(extra_entries):
            file.seek(self._start + offset)
            file.write(data)

    def _build_segments(self, extra_entries: dict[str, str]) -> list[tuple[int, bytes]]:
        recorder = _WriteRecorder()
        with zipfile.ZipFile(recorder, "w") as archive:
            archive.writestr(self._pickle_entry, self._pickle_data)
            archive.filelist += self._entries
            archive.start_dir = self._end
            for name, text in ({"byteorder": "little", "version": "3\n"} | extra_entries).items():
                archive.writestr(_build_zip_entry(name, len(text), archive.start_dir), text)
        return [(entry.header_offset, entry.FileHeader()) for entry in self._entries] + recorder.segments


class _WriteRecorder(io.BytesIO):
    """Records the offset and the data of each write, without filling the gaps."""

    def __init__(self) -> None:
        super().__init__()
        self.segments: list[tuple[int, bytes]] = []

    def write(self, data: Any) -> int:
        self.segments.append((self.tell(), bytes(data)))
        self.seek(len(data), io.SEEK_CUR)
        return len(data)


def _build_zip_entry(name: str, size: int, offset: int) -> zipfile.ZipInfo:
    """Return an entry whose data is aligned, and whose header is independent of the time and the platform."""
    entry = zipfile.ZipInfo(f"archive/{name}")
    entry.file_size = entry.compress_size = size
    entry.header_offset, entry.CRC, entry.create_system = offset, 0, 3
    padding = -(offset + len(entry.FileHeader()) + 4) % _ALIGNMENT
    entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
    return entry
