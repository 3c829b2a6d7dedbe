"""Adam's state, and its mapping between the schema's variables and a program's parameters.

The moments are elementwise, so the rule that splits and transposes a weight applies to them too.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpt2port.errors import OptimizerStateError
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import Slot
from gpt2port.tensors import InMemoryTensor, Tensor, zeros
from gpt2port.tensors.lazy import Shape
from gpt2port.utils.arguments import format_option

EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"  # only AMSGrad has the last


@dataclass(frozen=True, kw_only=True)
class ParamGroup:
    """The hyperparameters of a parameter group, under torch's names."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = True  # true for AdamW
    amsgrad: bool = False
    maximize: bool = False
    initial_lr: float  # the scheduler's base learning rate
    number: int = field(default=0, compare=False)  # its index in `param_groups`

    @property
    def moment_names(self) -> tuple[str, ...]:
        return (EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ) if self.amsgrad else (EXP_AVG, EXP_AVG_SQ)

    def __str__(self) -> str:
        return f"lr {self.lr:g}, betas {self.betas}, eps {self.eps:g} and weight decay {self.weight_decay:g}"


@dataclass(frozen=True)
class ParamState:
    """The state of one parameter or variable. One that never had a gradient has no moments."""

    group: ParamGroup
    step: int = 0
    moments: dict[str, Tensor] = field(default_factory=dict)

    def equals(self, other: ParamState) -> bool:
        if (self.group, self.step) != (other.group, other.step):
            return False
        return not self.step or all(tensor.equals(other.moments[name]) for name, tensor in self.moments.items())


@dataclass(frozen=True)
class AdamState:
    entries: dict[str, ParamState]  # by variable; frozen ones are absent
    iteration: int  # the training script's count, which exceeds Adam's step if a gradient scaler skipped steps
    trainer_state: dict[str, Any] = field(default_factory=dict)  # the log and the intervals of a Trainer's run
    trainer_groups: list[dict[str, Any]] = field(default_factory=list)  # its `param_groups`, with a scheduler's keys


def create_frozen_state(group: ParamGroup, shape: Shape, dtype: str) -> ParamState:
    """Return the state that keeps a bias at zero, since a checkpoint cannot store `requires_grad`.

    Adam divides each update by the root of `exp_avg_sq`, and infinity never decays. Weight decay leaves zero unchanged.
    """
    if not group.betas[1]:
        raise OptimizerStateError(
            "With beta2=0, Adam cannot keep a bias that the source lacks at zero.",
            "Choose a target that has the same biases as the source.",
        )
    infinity = InMemoryTensor(np.full(shape, np.inf, np.float32)).cast(dtype)
    return ParamState(group, 1, dict.fromkeys(group.moment_names, infinity) | {EXP_AVG: zeros(shape, dtype)})


def is_frozen(entry: ParamState) -> bool:
    """Return whether `entry` came from `create_frozen_state`, however many steps ago."""
    return bool(entry.moments) and bool(np.isposinf(entry.moments[EXP_AVG_SQ].cast("float32").view_all()).all())


def list_lagging_names(entries: Mapping[str, ParamState]) -> list[str]:
    """Return the names with fewer steps than the run, which were either frozen or unfrozen during it."""
    max_step = max((entry.step for entry in entries.values()), default=0)
    return [name for name, entry in entries.items() if 0 < entry.step < max_step]


def join_parameter_states(
    entries: Mapping[str, ParamState], slots: Mapping[str, Slot], origin: object
) -> dict[str, ParamState]:
    """Join `entries`, which are keyed by parameter name, into one for each variable."""
    if unknown_names := entries.keys() - {name for slot in slots.values() for name in slot.names}:
        raise OptimizerStateError(
            f"{origin} also trains {summarize_names(sorted(unknown_names))}, which is no part of GPT-2.",
            get_omit_optimizer_advice(),
        )
    joined = {}
    for variable, slot in slots.items():
        parts = {name: entries[name] for name in slot.names if name in entries}
        if not parts:
            continue
        if len(parts) < len(slot.names) or len({(part.group, part.step) for part in parts.values()}) > 1:
            raise OptimizerStateError(
                f"{origin} does not train {summarize_names(slot.names)} alike: their parameter groups or steps differ, "
                "and GPT-2 has them in one tensor.",
                get_omit_optimizer_advice(),
            )
        first_part = parts[slot.names[0]]
        moments = {
            moment: slot.from_stored_tensors({name: part.moments[moment] for name, part in parts.items()})
            for moment in first_part.moments
        }
        joined[variable] = replace(first_part, moments=moments)
    return joined


def split_variable_states(entries: Mapping[str, ParamState], slots: Mapping[str, Slot]) -> dict[str, ParamState]:
    """Split each variable's entry into one for each parameter."""
    parts = {}
    for variable, entry in entries.items():
        moments = {moment: slots[variable].to_stored_tensors(tensor) for moment, tensor in entry.moments.items()}
        for name in slots[variable].names:
            parts[name] = replace(entry, moments={moment: tensors[name] for moment, tensors in moments.items()})
    return parts


def get_omit_optimizer_advice() -> str:
    """Return the next step for any OptimizerStateError."""
    return f"Omit {format_option('optimizer')} to convert only the weights."
