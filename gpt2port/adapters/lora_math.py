"""The arithmetic of LoRA and DoRA, as lazy tensors: `merge_lora` computes W + scale * B @ A."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpt2port.tensors import ComputedTensor, Tensor, concatenate, dtypes, zeros
from gpt2port.tensors.dtypes import FLOAT_DTYPES, Array
from gpt2port.tensors.lazy import Region, allocate_buffer, get_region_shape

_TILE_ROWS, _TILE_COLUMNS = 64, 1024  # a float64 tile fits in the CPU cache
_MAX_SINGLE_THREAD_MULTIPLICATIONS = 1 << 17  # per matmul; OpenBLAS starts its threads at twice that


@dataclass(frozen=True)
class LoraWeights:
    """The LoRA weights of one layer, which adds `scale * x @ A.T @ B.T` to its output."""

    lora_a: Tensor  # A: [rank, in_features]
    lora_b: Tensor  # B: [out_features, rank]
    magnitude: Tensor | None = None  # DoRA's norm of each output's merged weights: [out_features]

    def matches_weight(self, weight: Tensor, is_input_first: bool) -> bool:
        if len(weight.shape) != 2:
            return False
        in_features, out_features = weight.shape if is_input_first else weight.shape[::-1]
        rank = self.lora_a.shape[0]
        has_shapes = self.lora_a.shape == (rank, in_features) and self.lora_b.shape == (out_features, rank)
        return has_shapes and (self.magnitude is None or self.magnitude.shape == (out_features,))

    def expand_stacked_parts(self, enable_lora: Sequence[bool]) -> LoraWeights:
        """Rewrite the stacked B matrices of loralib's MergedLinear as one block-diagonal B for the whole weight."""
        blocks = self.lora_b.split(0, sum(enable_lora))
        zero_block = zeros(blocks[0].shape, self.lora_b.dtype)
        rows = [[zero_block] * len(blocks) for _ in enable_lora]
        for column, row in enumerate(itertools.compress(rows, enable_lora)):
            row[column] = blocks[column]
        return replace(self, lora_b=concatenate([concatenate(row, 1) for row in rows], 0))


def merge_lora(weight: Tensor, lora: LoraWeights, scale: float, is_input_first: bool) -> Tensor:
    """Return W + scale * B @ A in the shape and dtype of `weight`, rescaled to DoRA's magnitude if `lora` has one.

    `is_input_first` is true for a `weight` of shape [in, out], as in Conv1D and Embedding, and false for Linear's.
    """
    left, right = (lora.lora_a.transpose(), lora.lora_b.transpose()) if is_input_first else (lora.lora_b, lora.lora_a)
    input_axis = 0 if is_input_first else 1

    @functools.cache
    def compute_dora_factors(magnitude: Tensor) -> Array:
        squared_norms = np.zeros(magnitude.shape)
        for region in weight.iter_regions():
            for tile, values in _iter_merged_tiles(weight, left, right, scale, region):
                squared_norms[tile[1 - input_axis]] += np.square(values).sum(input_axis)
        with np.errstate(divide="ignore", invalid="ignore"):  # a NaN is rejected where it is read
            factors = magnitude.cast("float64").view_all() / np.sqrt(squared_norms)
        return np.broadcast_to(np.expand_dims(factors, input_axis), weight.shape)

    def compute_region(region: Region) -> Array:
        factors = compute_dora_factors(lora.magnitude) if lora.magnitude else None
        dtype = dtypes.promote_dtypes([weight.dtype, "float32"])
        shape, numpy_dtype = get_region_shape(region), FLOAT_DTYPES[dtype]
        merged = np.ndarray(shape, numpy_dtype, allocate_buffer(shape[0] * shape[1] * numpy_dtype.itemsize))
        for tile, values in _iter_merged_tiles(weight, left, right, scale, region):
            if factors is not None:
                values *= factors[tile]
            merged[_get_relative_region(region, tile)] = values
        return dtypes.cast(merged, dtype, weight.dtype)

    return ComputedTensor(weight.shape, weight.dtype, compute_region)


def merge_lora_bias(bias: Tensor, lora_bias: Tensor, scale: float) -> Tensor:
    """Return `bias + scale * lora_bias`, where `lora_bias` is the bias of LoRA B."""

    def compute_region(region: Region) -> Array:
        values = bias.cast("float64").view(region) + scale * lora_bias.cast("float64").view(region)
        return dtypes.cast(values, "float64", bias.dtype)

    return ComputedTensor(bias.shape, bias.dtype, compute_region)


def _iter_merged_tiles(
    weight: Tensor, left: Tensor, right: Tensor, scale: float, region: Region
) -> Iterator[tuple[Region, Array]]:
    """Yield each tile's intersection with `region`, and its values of `weight + scale * left @ right` in float64.

    BLAS rounds differently for different shapes, so a fixed grid of tiles makes the result independent of `region`.
    """
    rows, columns = region
    values = weight.cast(dtypes.promote_dtypes([weight.dtype, "float32"])).view(region)
    left_values = left.cast(dtypes.promote_dtypes([left.dtype, "float32"])).view_all()
    column_spans = _list_tile_spans(columns, _TILE_COLUMNS, weight.shape[1])
    right_tiles = [
        _split_columns(scale * right.slice_axis(1, span.start, span.stop).cast("float64").view_all())
        for span in column_spans
    ]
    for row_span in _list_tile_spans(rows, _TILE_ROWS, weight.shape[0]):
        left_tile = left_values[row_span].astype(np.float64, order="C")
        for column_span, right_tile in zip(column_spans, right_tiles, strict=True):
            chunk_count, _, chunk_size = right_tile.shape
            product = np.empty((len(left_tile), chunk_count, chunk_size))
            np.matmul(left_tile, right_tile, out=product.swapaxes(0, 1))
            tile = (_intersect_spans(row_span, rows), _intersect_spans(column_span, columns))
            merged = product.reshape(len(left_tile), -1)[_get_relative_region((row_span, column_span), tile)]
            merged += values[_get_relative_region(region, tile)]
            yield tile, merged


def _split_columns(matrix: Array) -> Array:
    """Return `matrix` [rank, columns] as [chunk_count, rank, chunk_size], padded with zeros.

    BLAS multiplies by such a small chunk on the calling thread. Its own threads would compete with the conversion's
    threads for the cores, which on a busy machine takes far longer than the product.
    """
    rank, column_count = matrix.shape
    chunk_size = min(column_count, max(1, _MAX_SINGLE_THREAD_MULTIPLICATIONS // (_TILE_ROWS * rank)))
    padded = np.pad(matrix, [(0, 0), (0, -column_count % chunk_size)])
    return np.ascontiguousarray(padded.reshape(rank, -1, chunk_size).swapaxes(0, 1))


def _list_tile_spans(span: slice, tile_size: int, axis_length: int) -> list[slice]:
    """Return the spans of the fixed grid that intersect `span`."""
    starts = range(span.start - span.start % tile_size, span.stop, tile_size)
    return [slice(start, min(start + tile_size, axis_length)) for start in starts]


def _intersect_spans(first: slice, second: slice) -> slice:
    return slice(max(first.start, second.start), min(first.stop, second.stop))


def _get_relative_region(outer: Region, inner: Region) -> Region:
    """Return `inner` as indexes into an array that contains only `outer`."""
    spans = zip(outer, inner, strict=True)
    return tuple(slice(span.start - origin.start, span.stop - origin.start) for origin, span in spans)
