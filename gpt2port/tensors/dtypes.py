"""The floating-point dtypes of weights. NumPy has no bfloat16, so its bits are stored as uint16."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]

FLOAT_DTYPES: dict[str, np.dtype[Any]] = {
    "float64": np.dtype("<f8"),
    "float32": np.dtype("<f4"),
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),
}
# Masks, counters and complex RoPE tables are not weights, but their values can be read.
INTEGER_DTYPES = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
READABLE_DTYPES: dict[str, np.dtype[Any]] = FLOAT_DTYPES | {
    name: np.dtype(name).newbyteorder("<") for name in (*INTEGER_DTYPES, "complex64", "complex128")
}
_INFINITY_BITS = {"float64": 0x7FF << 52, "float32": 0xFF << 23, "float16": 0x1F << 10, "bfloat16": 0xFF << 7}


def promote_dtypes(dtypes: Iterable[str]) -> str:
    """Return the narrowest dtype that represents all of `dtypes` exactly."""
    distinct = set(dtypes)
    if len(distinct) == 1:
        return distinct.pop()
    return "float64" if "float64" in distinct else "float32"


def is_finite(values: Array, dtype: str) -> bool:
    """Return whether all `values` are finite. As integers, NaN and infinity are the largest, so no mask is needed."""
    size = values.itemsize
    return bool(
        values.view(f"i{size}").max(initial=0) < _INFINITY_BITS[dtype]
        and values.view(f"u{size}").max(initial=0) < _INFINITY_BITS[dtype] | 1 << 8 * size - 1
    )


def cast(values: Array, source: str, target: str) -> Array:
    """Cast `values`, rounding to nearest even as torch does. The result keeps their memory order."""
    if source == target:
        return values
    chunks = np.nditer(
        [values, None],
        ["external_loop", "buffered", "zerosize_ok"],
        [["readonly"], ["writeonly", "allocate"]],
        [values.dtype, FLOAT_DTYPES[target]],
        buffersize=1 << 17,  # the temporaries below stay in the CPU cache
    )
    with chunks, np.errstate(over="ignore", under="ignore"):
        for chunk, out in chunks:
            if source == "bfloat16":
                chunk = np.left_shift(chunk, 16, dtype=np.uint32).view(np.float32)
            out[...] = _round_to_bfloat16(chunk) if target == "bfloat16" else chunk
        return chunks.operands[1]


def _round_to_bfloat16(values: Array) -> Array:
    bits = values.astype(np.float32, copy=False).view(np.uint32)
    rounded = bits >> 16
    rounded &= 1  # ties round to even
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    return rounded
