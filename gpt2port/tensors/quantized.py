"""ggml's block quantization, through the gguf package. The values of such a tensor are float32."""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from gpt2port.errors import NonFiniteValueError, UnsupportedFormatError
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.lazy import Region, Shape, Tensor, get_region_shape
from gpt2port.tensors.stored import Checksum, File
from gpt2port.utils.arguments import format_option

BLOCK_SIZE = 32  # weights per scale, in every block type that gpt2port writes
BLOCK_BYTES = {"q8_0": 34, "q5_0": 22, "iq4_nl": 18}
# A weight is one of these levels times its block's scale.
LEVELS: dict[str, Sequence[int]] = {
    "q8_0": range(-127, 128),
    "q5_0": range(-16, 16),
    "iq4_nl": (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113),
}
_CHUNK_ELEMENTS = 1 << 17  # bounds the gguf package's temporaries
_READ_BYTES = 2 << 20


def compute_packed_size(shape: Shape, ggml_type: int) -> int | None:
    """Return the byte size of a matrix in `ggml_type`, or None if the type is unknown or a row has a partial block."""
    import gguf

    block_size, block_bytes = gguf.GGML_QUANT_SIZES.get(ggml_type, (0, 0))  # type: ignore[call-overload]
    has_whole_blocks = block_size and len(shape) == 2 and not shape[1] % block_size
    return math.prod(shape) // block_size * block_bytes if has_whole_blocks else None


class QuantizedTensor(Tensor):
    """A matrix in one of ggml's block types. Its values are the dequantized ones."""

    def __init__(self, shape: Shape, block_type: str) -> None:
        super().__init__(shape, "float32")
        self.block_type = block_type

    @abstractmethod
    def iter_packed_rows(self, rows: slice) -> Iterator[Array]:
        """Yield the packed bytes of `rows`, several rows at a time."""

    @property
    def ggml_type(self) -> int:
        import gguf

        return gguf.GGMLQuantizationType[self.block_type.upper()].value

    @property
    def nbytes(self) -> int:
        return compute_packed_size(self.shape, self.ggml_type) or 0

    def iter_payload(self) -> Iterator[Array]:
        return self.iter_packed_rows(slice(0, self.shape[0]))

    def view(self, region: Region) -> Array:
        import gguf

        packed = np.concatenate(list(self.iter_packed_rows(region[0])))
        ggml_type = gguf.GGMLQuantizationType(self.ggml_type)
        out, step = np.empty((len(packed), self.shape[1]), np.float32), max(1, _CHUNK_ELEMENTS // self.shape[1])
        for start in range(0, len(packed), step):
            out[start : start + step] = gguf.dequantize(packed[start : start + step], ggml_type)
        return out[:, region[1]]


class RoundToNearestTensor(QuantizedTensor):
    """A float32 matrix that is quantized by round-to-nearest when it is read."""

    def __init__(self, matrix: Tensor, block_type: str) -> None:
        super().__init__(matrix.shape, block_type)
        self._matrix = matrix

    def iter_packed_rows(self, rows: slice) -> Iterator[Array]:
        for block in self._matrix.slice_axis(0, rows.start, rows.stop).iter_blocks():
            require_in_range(block, self.block_type)
            chunks = np.array_split(block.reshape(-1, BLOCK_SIZE), 1 + block.size // _CHUNK_ELEMENTS)
            yield np.concatenate([_quantize_blocks(chunk, self.block_type) for chunk in chunks]).reshape(len(block), -1)


class PackedTensor(QuantizedTensor):
    """A matrix whose packed bytes are in memory."""

    def __init__(self, data: Array, block_type: str) -> None:
        super().__init__((len(data), data.shape[1] // BLOCK_BYTES[block_type] * BLOCK_SIZE), block_type)
        self._data = data

    def iter_packed_rows(self, rows: slice) -> Iterator[Array]:
        yield self._data[rows]


class StoredQuantizedTensor(QuantizedTensor):
    """A matrix that is stored in a file, in any of ggml's quantized types."""

    def __init__(self, file: File, offset: int, shape: Shape, ggml_type: int, checksum: Checksum | None) -> None:
        import gguf

        super().__init__(shape, gguf.GGMLQuantizationType(ggml_type).name.lower())
        self._file, self._offset, self._checksum = file, offset, checksum

    def take_rows(self, row_count: int) -> StoredQuantizedTensor:
        shape = (row_count, self.shape[1])
        return StoredQuantizedTensor(self._file, self._offset, shape, self.ggml_type, self._checksum)

    def iter_packed_rows(self, rows: slice) -> Iterator[Array]:
        if self._checksum:
            self._checksum.verify()
        row_bytes = compute_packed_size((1, self.shape[1]), self.ggml_type) or 1
        step = max(1, _READ_BYTES // row_bytes)
        for start in range(rows.start, rows.stop, step):
            data = self._file.read_range(self._offset + start * row_bytes, min(step, rows.stop - start) * row_bytes)
            yield np.frombuffer(data, np.uint8).reshape(-1, row_bytes)

    def view(self, region: Region) -> Array:
        if 0 in get_region_shape(region):
            return np.empty(get_region_shape(region), np.float32)
        try:
            return super().view(region)
        except NotImplementedError:
            raise UnsupportedFormatError(
                f"{self._file.path} is stored as {self.block_type}, which the gguf package cannot dequantize.",
                "Convert the F16 or F32 file that it was made from.",
            ) from None


def round_to_nearest_level(values: Array, block_type: str) -> Array:
    """Round `values`, which are already divided by their scale, to the nearest level. Overwrites `values`."""
    levels = LEVELS[block_type]
    values.clip(levels[0], levels[-1], out=values)
    if isinstance(levels, range):
        return np.rint(values, out=values)
    values -= levels[0]
    values *= 2
    return _build_nearest_level_table(block_type).take(values.astype(np.intp))


def pack_blocks(levels: Array, scales: Array, block_type: str) -> Array:
    """Pack `levels` [rows, columns] and `scales` [rows, columns / 32]. The gguf package takes no given scales."""
    blocks = levels.astype(np.int8, order="C").reshape(-1, BLOCK_SIZE)
    fields: list[Array] = [scales.astype("<f2", order="C").reshape(-1, 1).view(np.uint8)]
    if block_type == "q8_0":
        fields.append(blocks.view(np.uint8))
    else:
        code_by_level = np.zeros(256, np.uint8)
        code_by_level[list(LEVELS[block_type])] = range(len(LEVELS[block_type]))
        codes = code_by_level[blocks]
        if block_type == "q5_0":
            fields.append(np.packbits(codes >> 4, axis=1, bitorder="little"))
        fields.append(codes[:, : BLOCK_SIZE // 2] & 15 | codes[:, BLOCK_SIZE // 2 :] << 4)
    return np.concatenate(fields, axis=1).reshape(len(levels), -1)


def invert_scales(scales: Array) -> Array:
    """Return 1 / `scales`, or 0 for an all-zero block."""
    return np.divide(1, scales, out=np.zeros_like(scales), where=scales != 0)


def compute_signed_absmax(values: Array, axis: int) -> Array:
    """Return the values with the largest magnitude along `axis`, with their signs."""
    maximum, minimum = values.max(axis), values.min(axis)
    return np.where(maximum > -minimum, maximum, minimum)


def require_in_range(values: Array, block_type: str) -> None:
    if max(values.max(), -values.min()) > -LEVELS[block_type][0] * 65504:  # a block's scale is a float16
        raise NonFiniteValueError(
            f"A weight exceeds the range of {block_type}.", f"Use {format_option('dtype', 'bfloat16')}."
        )


@functools.cache
def _build_nearest_level_table(block_type: str) -> Array:
    """Return the nearest level for each step of 0.5. Levels are integers, so it is constant within a step."""
    levels = np.array(LEVELS[block_type], np.float32)
    midpoints = np.arange(levels[0], levels[-1] + 0.5, 0.5) + 0.25
    return levels[np.abs(midpoints[:, None] - levels).argmin(axis=1)]


def _quantize_blocks(blocks: Array, block_type: str) -> Array:
    import gguf

    if block_type != "iq4_nl":  # the package can only dequantize iq4_nl
        return getattr(gguf.quants, block_type.upper()).quantize_blocks(blocks)
    scales = (compute_signed_absmax(blocks, 1)[:, None] / LEVELS[block_type][0]).astype(np.float16).astype(np.float32)
    return pack_blocks(round_to_nearest_level(blocks * invert_scales(scales), block_type), scales, block_type)
