"""The lazy tensor, and its slicing, transposing and casting operations. No data is read until `view` is called."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from gpt2port.errors import NonFiniteValueError, UnsupportedFormatError
from gpt2port.tensors import dtypes
from gpt2port.tensors.dtypes import FLOAT_DTYPES, READABLE_DTYPES, Array

type Shape = tuple[int, ...]
type Region = tuple[slice, ...]  # one slice for each axis, with an explicit start and stop

WINDOW_BYTES = 40 << 20  # the most bytes of float32 that are read at once; the largest layer matrix of 1558M fits
_BLOCK_BYTES = 2 << 20  # the largest copy that is still in the CPU cache when it is written
_MAX_REUSED_BUFFER_BYTES = 10_000_000  # the largest buffer that malloc may keep for reuse; 124M's layer matrices fit
_CACHE_LINE_FLOATS = 16


class Tensor(ABC):
    """A lazy tensor. `dtype` is a key of FLOAT_DTYPES for a weight, and of READABLE_DTYPES for any readable tensor."""

    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        self.shape: Shape = tuple(shape)
        self.dtype = dtype

    @abstractmethod
    def view(self, region: Region) -> Array:
        """Return the values in `region` as a read-only array, in the cheapest memory order."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * READABLE_DTYPES[self.dtype].itemsize

    def iter_regions(self, limit: int = WINDOW_BYTES) -> Iterator[Region]:
        """Partition the tensor into regions. Above `limit` bytes, they are small enough that two fit in memory."""
        max_elements = limit // 4  # for any dtype, since a cast also holds its source
        return _partition(self.shape, max_elements if self.size <= max_elements else max_elements // 3)

    def view_all(self) -> Array:
        return self.view(_get_full_region(self.shape))

    def iter_blocks(self) -> Iterator[Array]:
        """Yield the values in row-major order, as small contiguous arrays."""
        for region in self.iter_regions():
            window = self.view(region)
            for part in _partition(window.shape, _BLOCK_BYTES // window.itemsize):
                block = slice_region(window, part)
                yield block if block.flags.c_contiguous else _copy_array(block, np.empty(block.shape, block.dtype))

    def iter_payload(self) -> Iterator[Array]:
        """Yield the `nbytes` bytes that represent this tensor in a file."""
        return self.iter_blocks()

    def to_numpy(self, out: Array | None = None) -> Array:
        """Copy the values into `out`, or into a new contiguous array."""
        out = np.empty(self.shape, READABLE_DTYPES[self.dtype]) if out is None else out
        for region in self._partition_in_storage_order():
            _copy_array(self.view(region), slice_region(out, region))
        return out

    def _partition_in_storage_order(self) -> Iterator[Region]:
        """Yield regions that are contiguous in the source, and small enough to verify and transpose in cache."""
        max_elements = _BLOCK_BYTES // 4
        corner = tuple(slice(0, min(2, length)) for length in self.shape)
        if self.size > max_elements and _is_transposed(self.view(corner)):
            return (region[::-1] for region in _partition(self.shape[::-1], max_elements, multiple=_CACHE_LINE_FLOATS))
        return _partition(self.shape, max_elements)

    def equals(self, other: Tensor) -> bool:
        """Return whether the values are bit-identical, in a dtype that represents both."""
        if self.shape != other.shape:
            return False
        dtype = dtypes.promote_dtypes([self.dtype, other.dtype])
        bits = f"u{FLOAT_DTYPES[dtype].itemsize}"
        pairs = zip(self.cast(dtype).iter_blocks(), other.cast(dtype).iter_blocks(), strict=True)
        return all(np.array_equal(left.view(bits), right.view(bits)) for left, right in pairs)

    def is_zero(self) -> bool:
        return not any(block.any() for block in self.iter_blocks())

    def transpose(self) -> Tensor:
        """Swap the last two axes."""
        return self.move_axis(-1, -2)

    def move_axis(self, axis: int, destination: int) -> Tensor:
        """Move `axis` to `destination`, like `np.moveaxis`."""

        def view(region: Region) -> Array:
            return np.moveaxis(self.view(move_item(region, destination, axis)), axis, destination)

        return ComputedTensor(move_item(self.shape, axis, destination), self.dtype, view)

    def unflatten(self, axis: int, count: int) -> Tensor:
        """Split `axis` into two axes, the first of length `count`."""
        inner = self.shape[axis] // count

        def view(region: Region) -> Array:
            before, outer, after = region[:axis], region[axis], region[axis + 2 :]
            values = self.view((*before, slice(outer.start * inner, outer.stop * inner), *after))
            values = values.reshape(get_region_shape(replace_span(region, axis + 1, 0, inner)))
            return values[(slice(None),) * (axis + 1) + (region[axis + 1],)]

        return ComputedTensor((*self.shape[:axis], count, inner, *self.shape[axis + 1 :]), self.dtype, view)

    def flatten(self, axis: int) -> Tensor:
        """Merge `axis` with the next axis."""
        count, inner = self.shape[axis : axis + 2]

        def view(region: Region) -> Array:
            before, span, after = region[:axis], region[axis], region[axis + 1 :]
            first, last = span.start // inner, math.ceil(span.stop / inner)
            values = self.view((*before, slice(first, last), slice(0, inner), *after))
            values = values.reshape(get_region_shape(replace_span(region, axis, first * inner, last * inner)))
            return values[(slice(None),) * axis + (slice(span.start - first * inner, span.stop - first * inner),)]

        return ComputedTensor((*self.shape[:axis], count * inner, *self.shape[axis + 2 :]), self.dtype, view)

    def squeeze(self, axis: int) -> Tensor:
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        return ComputedTensor(
            shape, self.dtype, lambda region: self.view((*region[:axis], slice(0, 1), *region[axis:])).squeeze(axis)
        )

    def unsqueeze(self, axis: int) -> Tensor:
        shape = (*self.shape[:axis], 1, *self.shape[axis:])
        return ComputedTensor(
            shape, self.dtype, lambda region: np.expand_dims(self.view(region[:axis] + region[axis + 1 :]), axis)
        )

    def slice_axis(self, axis: int, start: int, stop: int) -> Tensor:
        def view(region: Region) -> Array:
            return self.view(replace_span(region, axis, start + region[axis].start, start + region[axis].stop))

        return ComputedTensor((*self.shape[:axis], stop - start, *self.shape[axis + 1 :]), self.dtype, view)

    def split(self, axis: int, parts: int | Sequence[int]) -> list[Tensor]:
        """Split `axis` into `parts` equal parts, or by ratios: `[1, 2]` gives the first third and the rest."""
        ratios = [1] * parts if isinstance(parts, int) else parts
        ends = [self.shape[axis] * total // sum(ratios) for total in itertools.accumulate(ratios)]
        return [self.slice_axis(axis, start, stop) for start, stop in itertools.pairwise([0, *ends])]

    def cast(self, dtype: str) -> Tensor:
        if dtype == self.dtype:
            return self
        return ComputedTensor(self.shape, dtype, lambda region: dtypes.cast(self.view(region), self.dtype, dtype))

    def require_finite(self, *message: str) -> Tensor:
        """Return a view that raises NonFiniteValueError with the lines `message` on reading a NaN or an infinity."""

        def view(region: Region) -> Array:
            values = self.view(region)
            if not dtypes.is_finite(values, self.dtype):
                raise NonFiniteValueError(*message)
            return values

        return ComputedTensor(self.shape, self.dtype, view)


class ComputedTensor(Tensor):
    """A tensor whose values `compute` returns for any region."""

    def __init__(self, shape: Sequence[int], dtype: str, compute: Callable[[Region], Array]) -> None:
        super().__init__(shape, dtype)
        self._compute = compute

    def view(self, region: Region) -> Array:
        return self._compute(region)


class InMemoryTensor(Tensor):
    def __init__(self, values: Array, dtype: str | None = None) -> None:
        super().__init__(values.shape, dtype or values.dtype.name)
        self._values = values

    def view(self, region: Region) -> Array:
        return slice_region(self._values, region)


class MetaTensor(Tensor):
    """A tensor that has only a shape and a dtype. Reading it raises an error with `message`."""

    def __init__(self, shape: Sequence[int], dtype: str, message: str = "") -> None:
        super().__init__(shape, dtype)
        self._message = message or f"A tensor of dtype {dtype} cannot be read as a weight."

    def view(self, region: Region) -> Array:
        raise UnsupportedFormatError(*self._message.splitlines())


def zeros(shape: Sequence[int], dtype: str) -> Tensor:
    return ComputedTensor(shape, dtype, lambda region: np.zeros(get_region_shape(region), FLOAT_DTYPES[dtype]))


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    dtype = dtypes.promote_dtypes(part.dtype for part in parts)

    def view(region: Region) -> Array:
        pieces, start, stop = [], region[axis].start, region[axis].stop
        for part in parts:
            length = part.shape[axis]
            if start < length and stop > 0:
                pieces.append(part.cast(dtype).view(replace_span(region, axis, max(start, 0), min(stop, length))))
            start, stop = start - length, stop - length
        if len(pieces) == 1:
            return pieces[0]
        return np.concatenate(pieces, axis, out=_allocate_like(get_region_shape(region), like=pieces[0]))

    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return ComputedTensor(shape, dtype, view)


def slice_region(values: Array, region: Region) -> Array:
    return values[region] if region else values  # indexing a scalar would copy it


def get_region_shape(region: Region) -> Shape:
    return tuple(span.stop - span.start for span in region)


def replace_span(region: Region, axis: int, start: int, stop: int) -> Region:
    return (*region[:axis], slice(start, stop), *region[axis + 1 :])


def move_item[T](items: Sequence[T], axis: int, destination: int) -> tuple[T, ...]:
    """Return the shape or region `items` with `axis` moved to `destination`."""
    moved = list(items)
    moved.insert(destination % len(items), moved.pop(axis))
    return tuple(moved)


def _get_full_region(shape: Shape) -> Region:
    return tuple(slice(0, length) for length in shape)


def _partition(shape: Shape, limit: int, multiple: int = 1) -> Iterator[Region]:
    """Yield consecutive row-major regions of about `limit` elements, split at a `multiple` of rows."""
    size, full_region = math.prod(shape), _get_full_region(shape)
    if size <= limit:
        yield full_region
        return
    axis = next(axis for axis, length in enumerate(shape) if length > 1)
    step = multiple * max(1, limit * shape[axis] // size // multiple)
    for start in range(0, shape[axis], step):
        yield replace_span(full_region, axis, start, min(start + step, shape[axis]))


def allocate_buffer(size: int) -> Array:
    """Allocate at least `size` uninitialized bytes."""
    # malloc caches freed blocks of up to 32 MiB per thread; larger ones are unmapped. Untouched pages cost nothing.
    return np.empty(max(size, WINDOW_BYTES) if size > _MAX_REUSED_BUFFER_BYTES else size, np.uint8)


def _allocate_like(shape: Shape, like: Array) -> Array:
    """Allocate an array in the memory order of `like`, so that filling it needs no transpose."""
    buffer = allocate_buffer(math.prod(shape) * like.itemsize)
    return np.ndarray(shape, like.dtype, buffer, order="F" if _is_transposed(like) else "C")


def _is_transposed(values: Array) -> bool:
    return values.ndim > 1 and values.strides[-1] > abs(values.strides[-2])


def _copy_array(source: Array, out: Array) -> Array:
    """Copy `source` into `out`. A transpose goes one cache line at a time; NumPy's would stride over every row."""
    if not _is_transposed(source):
        out[...] = source
    else:
        for start in range(0, source.shape[-1], _CACHE_LINE_FLOATS):
            out[..., start : start + _CACHE_LINE_FLOATS] = source[..., start : start + _CACHE_LINE_FLOATS]
    return out
