"""CRC-32 checksums of tensor values, independent of the file format."""

from collections.abc import Iterator, Mapping

from gpt2port.tensors.lazy import Tensor
from gpt2port.tensors.parallel import map_in_parallel
from gpt2port.tensors.stored import CRC32, compute_crc

ZERO_TENSOR_CRC = "00000000"


def compute_digest(variables: Mapping[str, Tensor]) -> dict[str, str]:
    """Return `compute_value_crc` of each variable."""
    return dict(zip(variables, map_in_parallel(compute_value_crc, variables.values()), strict=True))


def compute_value_crc(tensor: Tensor) -> str:
    """Return the CRC-32 of the row-major float32 bytes, without trailing zero bytes.

    Vocabulary padding therefore changes nothing, and a zero bias has the same CRC as no bytes.
    """
    crc = pending_zero_count = 0
    for block in tensor.cast("float32").iter_blocks():
        if data := block.tobytes().rstrip(b"\0"):
            crc = CRC32(data, CRC32(bytes(pending_zero_count), crc))
            pending_zero_count = 0
        pending_zero_count += block.nbytes - len(data)
    return f"{crc:08x}"


def compute_payload_crc(tensor: Tensor) -> str:
    """Return the CRC-32 that a file's metadata stores for `tensor`."""
    return f"{compute_crc(tensor.iter_payload()):08x}"


def iter_half_precision_casts(tensor: Tensor) -> Iterator[Tensor]:
    """Yield `tensor`, and then its cast to each 16-bit dtype that an intermediate file may have had."""
    return (tensor.cast(dtype) for dtype in dict.fromkeys([tensor.dtype, "float16", "bfloat16"]))
