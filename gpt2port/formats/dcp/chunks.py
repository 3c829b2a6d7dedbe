"""A tensor that is stored in chunks, in any number of shards. A chunk is opened on its first read."""

import math

import numpy as np

from gpt2port.errors import CorruptFileError
from gpt2port.formats.dcp.metadata_file import Chunk, Item
from gpt2port.formats.pth.archive_reader import ArchiveReader
from gpt2port.formats.pth.unpickling import TensorDescriptor
from gpt2port.tensors import Checksum, File, Tensor
from gpt2port.tensors.dtypes import READABLE_DTYPES, Array
from gpt2port.tensors.lazy import Region, allocate_buffer, get_region_shape


class ChunkedTensor(Tensor):
    def __init__(self, item: Item, shards: dict[str, File]) -> None:
        assert item.dtype
        super().__init__(item.shape, item.dtype)
        self._item, self._shards = item, shards
        self._opened_chunks: dict[Chunk, Tensor] = {}

    def view(self, region: Region) -> Array:
        overlaps = [(chunk, _intersect_chunk(chunk, region)) for chunk in self._item.chunks]
        overlaps = [pair for pair in overlaps if all(span.start < span.stop for span in pair[1])]
        if len(overlaps) == 1:
            return self._read_region(*overlaps[0])
        shape, storage_dtype = get_region_shape(region), READABLE_DTYPES[self.dtype]
        output = np.ndarray(shape, storage_dtype, allocate_buffer(math.prod(shape) * storage_dtype.itemsize))
        for chunk, overlap in overlaps:
            output[_translate_region(overlap, [span.start for span in region])] = self._read_region(chunk, overlap)
        return output

    def collect_checksums(self, crc: str | None) -> list[Checksum]:
        """Open every chunk. `crc`, from the conversion metadata, overrides the CRC in the shard."""
        return [checksum for chunk in self._item.chunks for checksum in self._open_chunk(chunk, crc).checksums]

    def _read_region(self, chunk: Chunk, region: Region) -> Array:
        if chunk not in self._opened_chunks:
            self._open_chunk(chunk)
        return self._opened_chunks[chunk].view(_translate_region(region, list(chunk.offsets)))

    def _open_chunk(self, chunk: Chunk, crc: str | None = None) -> ArchiveReader:
        file, name = self._shards[chunk.shard], self._item.name
        archive = ArchiveReader(file, (chunk.start, chunk.length))
        descriptor = archive.document
        expected = (chunk.sizes, self.dtype)
        if not (isinstance(descriptor, TensorDescriptor) and (descriptor.shape, descriptor.dtype) == expected):
            raise CorruptFileError.from_cause(file.path, f"its chunk of {name} does not match the metadata file")
        self._opened_chunks[chunk] = archive.open_tensor(name, descriptor, crc)
        return archive


def _intersect_chunk(chunk: Chunk, region: Region) -> Region:
    spans = zip(region, chunk.offsets, chunk.sizes, strict=True)
    return tuple(slice(max(span.start, offset), min(span.stop, offset + size)) for span, offset, size in spans)


def _translate_region(region: Region, origin: list[int]) -> Region:
    return tuple(slice(span.start - start, span.stop - start) for span, start in zip(region, origin, strict=True))
