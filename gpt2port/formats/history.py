"""The operations that changed a model's weights, as the conversion metadata stores them. See docs/formats.md."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

SIDECAR_KEY = "gpt2port.history"  # in the settings file of a format that cannot embed conversion metadata


class Operation(StrEnum):
    """The values are stored in files."""

    QUANTIZE = "quantize"
    RESCALE_QUERIES = "rescale_queries"
    FOLD_HEAD_BIAS = "fold_head_bias"
    FOLD_CLASS_FEATURES = "fold_class_features"
    FOLD_NORMS = "fold_norms"
    RELU_AS_GELU = "relu_as_gelu"
    MERGE_ADAPTER = "merge_adapter"
    REUSE = "reuse"  # the weights, or an adapter on them, may have been trained after the preceding step


@dataclass(frozen=True)
class HistoryStep:
    operation: Operation
    source_layout: str | None = None  # before the step; None for a torch module, or if unknown
    attention_scales: tuple[float, ...] | None = None  # before RESCALE_QUERIES; None is GPT-2's
    dtype: str | None = None  # after QUANTIZE
    is_calibrated: bool | None = False  # None if the file does not store it
    source_digest: dict[str, str] | None = None  # of the weights before QUANTIZE, by variable
    adapter_digest: str | None = None  # of the LoRA A and B matrices of MERGE_ADAPTER

    def to_json(self) -> dict[str, Any]:
        document: dict[str, Any] = {"operation": self.operation.value, "source_layout": self.source_layout}
        if self.operation is Operation.RESCALE_QUERIES:
            document["attention_scales"] = self.attention_scales
        if self.operation is Operation.QUANTIZE:
            document |= {"dtype": self.dtype, "calibrated": self.is_calibrated, "source_digest": self.source_digest}
        if self.operation is Operation.MERGE_ADAPTER:
            document["adapter_digest"] = self.adapter_digest
        return document

    @classmethod
    def from_json(cls, document: Any) -> Self:
        """Raise ValueError if `document` is not a result of `to_json`."""
        match document:
            case {"operation": str(operation), "source_layout": str() | None as layout}:
                step = cls(Operation(operation), layout)
            case _:
                raise ValueError("a history step needs operation and source_layout")
        match step.operation, document:
            case Operation.RESCALE_QUERIES, {"attention_scales": None}:
                return step
            case Operation.RESCALE_QUERIES, {"attention_scales": [*scales]}:
                if all(type(scale) is float and 0 < scale < 1e30 for scale in scales):
                    return replace(step, attention_scales=tuple(scales))
            case Operation.QUANTIZE, {
                "dtype": str(dtype),
                "calibrated": bool() | None as is_calibrated,
                "source_digest": dict() | None as digest,
            }:
                if re.search("[1-8]", dtype):  # the bit count
                    return replace(step, dtype=dtype, is_calibrated=is_calibrated, source_digest=digest)
            case Operation.MERGE_ADAPTER, {"adapter_digest": str(adapter_digest)}:
                return replace(step, adapter_digest=adapter_digest)
            case operation, _ if operation not in (Operation.RESCALE_QUERIES, Operation.QUANTIZE):
                return step
        raise ValueError(f"invalid parameters of {step.operation}")


type History = tuple[HistoryStep, ...]  # oldest first


def parse_history(documents: Any) -> History:
    """Raise ValueError if `documents` is not a list of steps."""
    if not isinstance(documents, list):
        raise ValueError("the history is not a list")
    return tuple(map(HistoryStep.from_json, documents))


def mark_reused(history: Iterable[HistoryStep]) -> History:
    """Return `history` for weights that may have been trained since: drop the source digests, and append REUSE."""
    steps = tuple(replace(step, source_digest=None) for step in history)
    return (*steps, HistoryStep(Operation.REUSE)) if steps and steps[-1].operation is not Operation.REUSE else steps
