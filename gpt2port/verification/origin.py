"""Checks that a quantized model came from a given source. A light fine-tune can change less than rounding does."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gpt2port.export.changes import truncate_vocabulary
from gpt2port.formats.history import HistoryStep
from gpt2port.mapping.slots import build_slots
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.reference import read_float32
from gpt2port.model.schema import POSITION_EMBEDDING
from gpt2port.tensors import Tensor
from gpt2port.tensors.digest import ZERO_TENSOR_CRC, compute_payload_crc, compute_value_crc, iter_half_precision_casts
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.parallel import filter_in_parallel
from gpt2port.verification.comparison import TensorPair, align_weights, compute_relative_change

MAX_RELATIVE_CHANGE = 0.7  # of a quantized matrix. A transposed or misplaced one has 1.4.


@dataclass(frozen=True)
class OriginComparison:
    differing: list[str]  # variables
    is_conclusive: bool  # whether an empty `differing` rules out a fine-tune
    evidence: str = ""  # a clause that says what `differing` is based on


def compare_origin(
    source: Checkpoint, output: Checkpoint, steps: Sequence[HistoryStep], quantized: Collection[str]
) -> OriginComparison:
    """Compare an `output` that has no source digest. `steps` are those that quantized its variables."""
    may_be_calibrated = any(step.is_calibrated is not False for step in steps)
    pairs = align_weights(source, output)
    differing = [name for name in pairs if not _is_plausible(name, pairs[name], name in quantized, may_be_calibrated)]
    metadata = output.container.conversion_metadata
    if differing or not (metadata and output.container.stale_checksums and len(steps) == 1) or may_be_calibrated:
        return OriginComparison(differing, False)
    # llama-quantize copied the metadata of an unquantized GGUF, whose checksums are therefore those of its input.
    differing = _find_checksum_mismatches(source, output, metadata.checksums)
    return OriginComparison(differing, True, ", by the checksums of the file that it was quantized from")


def compare_source_digest(source: Checkpoint, steps: Sequence[HistoryStep]) -> OriginComparison | None:
    """Compare `source` with the nearest of the digests in `steps`. Return None if they have none."""

    def find_mismatches(digest: Mapping[str, str]) -> list[str]:
        def is_match(name: str) -> bool:
            expected = digest.get(name, ZERO_TENSOR_CRC)
            if name not in source.variables:
                return expected == ZERO_TENSOR_CRC
            return expected in map(compute_value_crc, iter_half_precision_casts(source.variables[name]))

        return filter_in_parallel(lambda name: not is_match(name), dict.fromkeys([*source.variables, *digest]))

    digests = [step.source_digest for step in steps if step.source_digest]
    differing = min(map(find_mismatches, digests), key=len, default=None)
    return None if differing is None else OriginComparison(differing, True, ", by the recorded digest of its source")


def _find_checksum_mismatches(source: Checkpoint, output: Checkpoint, checksums: Mapping[str, str]) -> list[str]:
    """Return the variables that do not match `checksums`, which are of a file in `output`'s layout in any dtype."""
    if source.config.n_vocab > output.config.n_vocab:
        source = truncate_vocabulary(source, output.config.n_vocab)
    slots = build_slots(output.table, output.sizes)

    def is_match(name: str) -> bool:
        [(stored_name, tensor)] = slots[name].to_stored_tensors(source.variables[name]).items()
        candidates = (cast for rounded in iter_half_precision_casts(tensor) for cast in _list_stored_casts(rounded))
        return stored_name not in checksums or checksums[stored_name] in map(compute_payload_crc, candidates)

    shapes = {name: tensor.shape for name, tensor in output.variables.items()}
    names = [name for name, tensor in source.variables.items() if tensor.shape == shapes.get(name)]
    return filter_in_parallel(lambda name: not is_match(name), names)


def _list_stored_casts(tensor: Tensor) -> list[Tensor]:
    return [tensor.cast(dtype) for dtype in dict.fromkeys([tensor.dtype, "float32", "float16", "bfloat16"])]


def _is_plausible(name: str, pair: TensorPair, is_quantized: bool, may_be_calibrated: bool) -> bool:
    """Return whether quantizing could have made the second tensor of `pair` from the first."""
    expected, actual = pair
    if expected is None or actual is None or expected.shape != actual.shape:
        return False
    if may_be_calibrated:
        return name != POSITION_EMBEDDING or np.allclose(_sort_channels(actual), _sort_channels(expected), atol=1e-5)
    if is_quantized:
        return (compute_relative_change(pair) or 0) < MAX_RELATIVE_CHANGE
    return np.allclose(read_float32(actual), read_float32(expected), rtol=2**-8, atol=1e-7)  # allows a 16-bit cast


def _sort_channels(positions: Tensor) -> Array:
    """Return what calibration leaves unchanged of the position table, whose channels it shifts and reorders."""
    table = read_float32(positions)
    return np.sort(table - table[0], axis=-1)
