"""The calling conventions of a model's `forward`: its extra arguments, and the shape of its ids."""

import annotationlib
import inspect
import itertools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from gpt2port.utils.notes import Note

_MAX_CALLS = 12


def _build_future_mask(ids: torch.Tensor) -> torch.Tensor:
    return torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).triu(1)


# By its label in reports, a function from ids [batch, time] to an argument's value.
type _ArgumentFactories = dict[str, Callable[[torch.Tensor], Any]]
_CAUSAL_MASKS: _ArgumentFactories = {
    "a mask that is True on and below the diagonal": lambda ids: ~_build_future_mask(ids),
    "a mask that is True above the diagonal": _build_future_mask,
    "a mask that is -inf above the diagonal": lambda ids: torch.where(_build_future_mask(ids), -math.inf, 0.0),
}
_MASKS: _ArgumentFactories = {
    "all ones": torch.ones_like,
    **_CAUSAL_MASKS,
    "all False": lambda ids: torch.zeros_like(ids, dtype=torch.bool),
}
_POSITIONS: _ArgumentFactories = {
    "0, 1, 2, ...": lambda ids: torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
}
_NEUTRAL_VALUES: _ArgumentFactories = {"None": lambda ids: None, "all zeros": torch.zeros_like, "0": lambda ids: 0}
_ARGUMENT_FACTORIES = _MASKS | _POSITIONS | _NEUTRAL_VALUES


@dataclass(frozen=True)
class CallingConvention:
    arguments: dict[str, str] = field(default_factory=dict)  # by parameter name, a key of _ARGUMENT_FACTORIES
    is_time_first: bool = False
    is_unbatched: bool = False
    fixed_length: int | None = None  # if the model accepts only one sequence length
    masks: dict[str, torch.Tensor] = field(default_factory=dict, compare=False)  # for its buffers on the meta device

    def pad_ids(self, ids: Sequence[int]) -> list[int]:
        """Return `ids`, repeated up to `fixed_length`."""
        return list(itertools.islice(itertools.cycle(ids), max(len(ids), self.fixed_length or 0)))

    def build_inputs(self, ids: torch.Tensor) -> tuple[torch.Tensor, dict[str, Any]]:
        """Return the first argument and the keyword arguments for `ids` [batch, time]."""
        keywords = {name: _ARGUMENT_FACTORIES[label](ids) for name, label in self.arguments.items()}
        if self.is_unbatched:
            (sequence,) = ids
            return sequence, keywords
        return ids.T.contiguous() if self.is_time_first else ids, keywords

    def extract_first_sequence(self, logits: torch.Tensor, batch_size: int, length: int) -> torch.Tensor:
        """Return the first sequence's logits, without the rows that `pad_ids` added after `length`."""
        if self.is_time_first:
            return logits.reshape(-1, batch_size, logits.shape[-1])[:length, 0]
        if logits.dim() == 3 and logits.shape[1] > logits.shape[2] == max(length, self.fixed_length or 0):
            logits = logits.mT  # it was [batch, vocabulary, time], as cross_entropy takes it
        return logits.reshape(batch_size, -1, logits.shape[-1])[0, :length]

    def build_notes(self) -> list[Note]:
        conditions = {
            f"{self.fixed_length} ids at a time": self.fixed_length,
            "the ids with no batch axis": self.is_unbatched,
            "the ids as [time, batch]": self.is_time_first,
        }
        parts = [text for text, applies in conditions.items() if applies]
        parts += [f"`{name}` as {label}" for name, label in self.arguments.items()]
        return [Note("forward_arguments", f"its forward was given {' and '.join(parts)}")] if parts else []


def get_language_model(module: nn.Module) -> Callable[..., Any]:
    """Return `module`, or for GPT2ForQuestionAnswering, which has no LM head, its body with a tied one."""
    for submodule in module.modules():
        if type(submodule).__name__ == "GPT2ForQuestionAnswering":
            body: Any = submodule.transformer
            return lambda ids, **keywords: body(ids, **keywords)[0] @ body.wte.weight.T
    return module


def list_possible_calls(module: nn.Module, masks: dict[str, torch.Tensor]) -> list[CallingConvention]:
    """Return batch-first calls that supply the required arguments, the likeliest first."""
    names = [parameter.name for parameter in _list_extra_parameters(module) if parameter.default is parameter.empty]
    combinations = itertools.islice(itertools.product(*map(_list_argument_labels, names)), _MAX_CALLS)
    return [CallingConvention(dict(zip(names, labels, strict=True)), masks=masks) for labels in combinations]


def list_masked_calls(module: nn.Module, call: CallingConvention) -> list[CallingConvention]:
    """Return `call` with each kind of causal mask, for each optional mask parameter of `forward`."""
    optional = [parameter.name for parameter in _list_extra_parameters(module) if parameter.default is None]
    names = [name for name in optional if "mask" in name]
    return [replace(call, arguments=call.arguments | {name: mask}) for name in names for mask in _CAUSAL_MASKS]


def get_forward_signature(module: nn.Module) -> inspect.Signature:
    """Return the signature with unevaluated annotations, whose types only a type checker may import."""
    return inspect.signature(module.forward, annotation_format=annotationlib.Format.STRING)


def _list_extra_parameters(module: nn.Module) -> list[inspect.Parameter]:
    try:
        parameters = list(get_forward_signature(module).parameters.values())
    except TypeError, ValueError:  # running the module will report the cause
        return []
    keyword_kinds = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [parameter for parameter in parameters[1:] if parameter.kind in keyword_kinds]


def _list_argument_labels(name: str) -> list[str]:
    if "mask" in name:
        return [*_MASKS, "None"]
    return [*_POSITIONS, *_NEUTRAL_VALUES] if re.search("(^|_)pos", name) else list(_NEUTRAL_VALUES)
