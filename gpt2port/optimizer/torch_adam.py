"""Reads the state dict of torch's Adam or AdamW, and rejects that of any other optimizer by name."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from gpt2port.errors import OptimizerStateError
from gpt2port.model.adam import EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, ParamGroup, ParamState
from gpt2port.optimizer.errors import build_state_error
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils.notes import Note, OmissionNote

type ParameterKey = int | str  # an index or a name

# The keys, in a parameter's state or in a group, that identify each optimizer.
_UNSUPPORTED_OPTIMIZER_KEYS = {
    "Adafactor": ("exp_avg_sq_row", "row_var", "variance", "relative_step", "beta2_decay"),
    "8-bit Adam or another optimizer of bitsandbytes": ("state1", "qmap1", "__bnb_optimizer_quant_state__"),
    "Muon": ("ns_steps",),
    "SGD": ("dampening",),
    "NAdam": ("mu_product",),
    "Adamax": ("exp_inf",),
    "Adagrad": ("lr_decay",),
    "RMSprop": ("centered",),
}
_NON_HYPERPARAMETER_KEYS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable", "correct_bias"}


def read_torch_entries(state_dict: dict[str, Any], origin: object) -> tuple[dict[ParameterKey, ParamState], list[Note]]:
    """Return an entry for each parameter, in the order of the groups, and notes. `state_dict` has lazy tensors."""
    groups, state = state_dict.get("param_groups"), state_dict.get("state", {})
    if not (isinstance(groups, list) and isinstance(state, dict) and all(map(_has_parameter_keys, groups))):
        raise _build_invalid_state_error(origin, "it is not the state_dict() of a torch optimizer")
    _require_adam(groups, state, origin)

    entries: dict[ParameterKey, ParamState] = {}
    for index, saved_group in enumerate(groups):
        group = _parse_group(saved_group, index, origin)
        for key in saved_group["params"]:
            entries[key] = _parse_entry(state.get(key), group, f"{origin}: parameter {key}")
    if not entries or state.keys() - entries.keys() or len(entries) < sum(len(group["params"]) for group in groups):
        raise _build_invalid_state_error(origin, "its groups do not list each parameter once")

    notes, group_keys = [], {str(key) for group in groups for key in group}
    if "correct_bias" in group_keys:
        text = "transformers' old AdamW adds its epsilon before the bias correction, and torch's after it"
        notes.append(Note("adam_epsilon_differs", text))
    if unknown_keys := sorted(group_keys - _NON_HYPERPARAMETER_KEYS - {item.name for item in fields(ParamGroup)}):
        text = f"omitted the keys that a script or a scheduler added to param_groups: {', '.join(unknown_keys)}"
        notes.append(OmissionNote("optimizer_settings_omitted", text))
    return entries, notes


def is_decay_mode_unknown(groups: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether weight decay may be Adam's or AdamW's, for which torch before 2.7 saves the same keys."""
    mode_keys = {"decoupled_weight_decay", "correct_bias"}
    return any(group.get("weight_decay") and mode_keys.isdisjoint(group) for group in groups)


def _has_parameter_keys(group: Any) -> bool:
    keys = group.get("params") if isinstance(group, dict) else None
    return isinstance(keys, list | tuple) and all(isinstance(key, int | str) for key in keys)


def _require_adam(groups: list[dict[str, Any]], state: dict[ParameterKey, Any], origin: object) -> None:
    """RAdam, LAMB and others store the same tensors as Adam, so each group must have a key that only Adam's has."""
    states = list(filter(None, state.values()))
    if not all(isinstance(item, dict) for item in states):
        raise _build_invalid_state_error(origin, "a parameter's state is not a dict")
    keys = {key for item in [*groups, *states] for key in item}
    moments = [item[name] for item in states for name in (EXP_AVG, EXP_AVG_SQ) if name in item]
    has_adam_groups = all("amsgrad" in group or "correct_bias" in group for group in groups)

    if names := [name for name, markers in _UNSUPPORTED_OPTIMIZER_KEYS.items() if keys.intersection(markers)]:
        name = names[0]
    elif not all(isinstance(moment, Tensor) and moment.dtype in FLOAT_DTYPES for moment in moments):
        name = "8-bit Adam, or another with quantized moments"
    elif any(group.get("correct_bias") is False for group in groups):
        name = "Adam without bias correction"
    elif has_adam_groups and all(item.keys() - {MAX_EXP_AVG_SQ} == {"step", EXP_AVG, EXP_AVG_SQ} for item in states):
        return
    else:
        name = f"not torch's Adam, with the keys {', '.join(sorted(map(str, keys - _NON_HYPERPARAMETER_KEYS)))}"
    raise build_state_error(f"Unsupported optimizer in {origin}: {name}.")


def _parse_group(saved: dict[str, Any], index: int, origin: object) -> ParamGroup:
    betas = saved.get("betas")
    if not (isinstance(betas, list | tuple) and len(betas) == 2):
        raise _build_invalid_state_error(origin, "its betas are not two numbers")
    decay = _parse_number(saved.get("weight_decay", 0), "weight_decay", origin)
    return ParamGroup(
        lr=_parse_number(saved.get("lr"), "lr", origin),
        betas=(_parse_number(betas[0], "betas", origin), _parse_number(betas[1], "betas", origin)),
        eps=_parse_number(saved.get("eps"), "eps", origin),
        weight_decay=decay,
        decoupled_weight_decay=bool(saved.get("decoupled_weight_decay", True)) or not decay,  # equivalent at 0
        amsgrad=bool(saved.get("amsgrad")),
        maximize=bool(saved.get("maximize")),
        initial_lr=_parse_number(saved.get("initial_lr", saved.get("lr")), "initial_lr", origin),
        number=index,
    )


def _parse_entry(saved: dict[str, Any] | None, group: ParamGroup, origin: str) -> ParamState:
    step = int(_parse_number(saved["step"], "step", origin)) if saved else 0
    if not (saved and step):
        return ParamState(group)
    for name in group.moment_names:
        if not (isinstance(saved.get(name), Tensor) and saved[name].shape == saved[EXP_AVG].shape):
            raise _build_invalid_state_error(origin, f"its {name} is missing, or has another shape than its {EXP_AVG}")
    return ParamState(group, step, {name: saved[name] for name in group.moment_names})


def _parse_number(value: Any, name: str, origin: object) -> float:
    """torch stores a step count in a tensor, and may store a learning rate in one."""
    if isinstance(value, Tensor) and value.size == 1:
        value = (value.cast("float64") if value.dtype in FLOAT_DTYPES else value).view_all().item()
    if not (isinstance(value, int | float) and 0 <= value < math.inf):
        raise _build_invalid_state_error(origin, f"its {name} is {value!r:.40}")
    return float(value)


def _build_invalid_state_error(origin: object, cause: str) -> OptimizerStateError:
    return build_state_error(f"Invalid optimizer state in {origin}: {cause}.")
