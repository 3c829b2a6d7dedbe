"""A user's torch optimizer: `save` reads its state, and `load_into` writes it."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.hooks import RemovableHandle

from gpt2port.errors import InvalidOptionError, OptimizerStateError
from gpt2port.introspection.distributed import get_local_shard
from gpt2port.introspection.dropout import remove_defaulted_dropout
from gpt2port.introspection.parameter_plan import drop_tied_lm_head_slot
from gpt2port.introspection.parameter_writer import Writes, copy_values
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import Slot
from gpt2port.model.adam import EXP_AVG, ParamState, create_frozen_state
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.optimizer.state_plan import OptimizerStatePlan, plan_optimizer_state
from gpt2port.optimizer.state_reader import attach_optimizer_state, require_plain_model
from gpt2port.optimizer.torch_adam import is_decay_mode_unknown, read_torch_entries
from gpt2port.tensors import dtypes
from gpt2port.tensors.torch_bridge import from_torch, get_dtype_name
from gpt2port.utils.notes import Note, OmissionNote

type OptimizerTensors = dict[tuple[str, str], Any]  # by parameter name and state key

_UNCOMPARED_GROUP_FIELDS = ("lr", "initial_lr", "number")  # a scheduler sets the first two
_GRADIENT_HOOKS = WeakKeyDictionary[torch.nn.Module, list[RemovableHandle]]()


class LiveOptimizer:
    """A view of an Adam or AdamW optimizer, by parameter name. The constructor rejects any other optimizer."""

    def __init__(self, optimizer: Any, model: UserModel) -> None:
        self._optimizer, self._model, self._name = optimizer, model, type(optimizer).__name__
        if not hasattr(optimizer, "param_groups"):
            raise InvalidOptionError(f"optimizer is {optimizer!r:.60}.", "Pass the model's torch optimizer.")
        if hasattr(optimizer, "consolidate_state_dict"):
            raise OptimizerStateError(f"{self._name} shards its state.", "Use Adam or AdamW, under DDP or fully_shard.")
        # A tied parameter gets its first name.
        names = self._names_by_id = {id(parameter): name for name, parameter in reversed(model.parameters.items())}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if any(id(parameter) not in names for parameter in parameters):
            advice = "Create the optimizer from this model's parameters, after any fully_shard."
            raise OptimizerStateError(f"{self._name} has parameters that are not {model.name}'s.", advice)
        self._added_biases: list[str] = []
        self._parameters = {names[id(parameter)]: parameter for parameter in parameters}
        self._param_groups = [
            {key: _wrap_tensors(value) for key, value in group.items()}
            | {"params": [names[id(parameter)] for parameter in group["params"]]}
            for group in optimizer.param_groups
        ]
        self._groups_by_name = {name: entry.group for name, entry in self._read_entries({})[0].items()}

    def get_tensors(self) -> OptimizerTensors:
        """Return the optimizer's state, in the same order in every process."""
        return {
            (name, key): value
            for name, parameter in self._parameters.items()
            for key, value in sorted(self._optimizer.state.get(parameter, {}).items())
        }

    def add_state_to_checkpoint(self, checkpoint: Checkpoint, tensors: OptimizerTensors) -> Checkpoint:
        """Return `checkpoint` with `tensors`: the result of `get_tensors`, gathered if it is sharded."""
        require_plain_model(checkpoint)
        entries, notes = self._read_entries(tensors)
        if is_decay_mode_unknown(self._param_groups) and "adamw" not in self._name.lower():
            raise OptimizerStateError(
                f"{self._name} has weight decay, and does not specify whether that is Adam's L2 penalty or AdamW's.",
                'Set group["decoupled_weight_decay"] in each of its param_groups: True for AdamW, False for Adam.',
            )
        checkpoint = remove_defaulted_dropout(checkpoint, self._model)
        return replace(attach_optimizer_state(checkpoint, entries, self._name, {}), notes=checkpoint.notes + notes)

    def _read_entries(self, tensors: OptimizerTensors) -> tuple[dict[str, ParamState], list[Note]]:
        state: dict[str, dict[str, Any]] = {}
        for (name, key), value in tensors.items():
            state.setdefault(name, {})[key] = _wrap_tensors(value)
        entries, notes = read_torch_entries({"state": state, "param_groups": self._param_groups}, self._name)
        return {str(name): entry for name, entry in entries.items()}, notes

    def plan_state(self, checkpoint: Checkpoint, slots: Mapping[str, Slot], base: UserModel) -> OptimizerStatePlan:
        """Return the state of `checkpoint` for the `slots` of `base`, with notes on how the run will differ."""
        state = plan_optimizer_state(checkpoint, drop_tied_lm_head_slot(base, slots), base.name)
        full_names = {name: self._names_by_id.get(id(parameter), name) for name, parameter in base.parameters.items()}
        entries = {full_names[name]: entry for name, entry in state.entries.items()}
        notes = state.notes + self._compare_settings(entries)
        self._added_biases = [full_names[name] for name in state.added_biases if full_names[name] in self._parameters]
        for name in self._added_biases:
            bias, group = self._parameters[name], self._groups_by_name[name]
            entries[name] = create_frozen_state(group, tuple(bias.shape), get_dtype_name(bias.dtype))
        if self._added_biases:
            action = "added hooks that zero the gradients of" if base.is_distributed else "set requires_grad=False on"
            notes.append(Note("added_biases_frozen", f"{action} {summarize_names(self._added_biases)}"))
        return OptimizerStatePlan(entries, notes)

    def _compare_settings(self, entries: dict[str, ParamState]) -> list[Note]:
        """Return notes on where the parameter groups differ from those in `entries`. Raise if the state cannot fit."""
        trained_names = [name for name, entry in entries.items() if entry.step]
        notes: list[Note] = []
        if absent_names := [name for name in trained_names if name not in self._parameters]:
            text = f"omitted the state of {summarize_names(absent_names)}, which the optimizer does not train"
            notes.append(OmissionNote("optimizer_state_omitted", text))

        names_by_difference: dict[str, list[str]] = {}
        has_stale_rate = False
        for name in [name for name in trained_names if name in self._parameters]:
            actual, expected = asdict(self._groups_by_name[name]), asdict(entries[name].group)
            if actual["amsgrad"] != expected["amsgrad"]:
                raise OptimizerStateError(f"The run has amsgrad={expected['amsgrad']}.", f"Set that in {self._name}.")
            dtype, run_dtype = get_dtype_name(self._parameters[name].dtype), entries[name].moments[EXP_AVG].dtype
            if dtypes.promote_dtypes([dtype, run_dtype]) != dtype:
                raise OptimizerStateError(
                    f"{self._name} would round the run's moments from {run_dtype} to {dtype}.",
                    f"Keep the model in {run_dtype}, and train under torch.autocast.",
                )
            has_stale_rate |= actual["initial_lr"] == expected["initial_lr"] and actual["lr"] != expected["lr"]
            for key in actual:
                if actual[key] != expected[key] and key not in _UNCOMPARED_GROUP_FIELDS:
                    difference = f"its {key} of {actual[key]}, and the run had {expected[key]}"
                    names_by_difference.setdefault(difference, []).append(name)
        for difference, names in names_by_difference.items():
            text = f"the optimizer keeps {difference}: {summarize_names(names, 2)}"
            notes.append(OmissionNote("optimizer_settings_kept", text))
        rates = " and ".join(f"{rate:g}" for rate in sorted({entry.group.lr for entry in entries.values()}))
        text = f"the optimizer keeps its learning rate; the run's was {rates}"
        if has_stale_rate:  # restoring it would decay it twice in a script that replays the scheduler's steps
            text += ", so after scheduler.load_state_dict, set each group's lr from scheduler.get_last_lr()"
        return [*notes, (OmissionNote if has_stale_rate else Note)("learning_rate_kept", text)]

    def get_moment_writes(self, entries: dict[str, ParamState]) -> Writes:
        """Return the moments in `entries` for validation, each with the parameter whose dtype and sharding it gets."""
        return {
            f"{name}'s {moment}": (parameter, values)
            for name, parameter in self._parameters.items()
            for moment, values in (entries[name].moments.items() if name in entries else [])
        }

    def write_state(self, entries: dict[str, ParamState]) -> None:
        """Replace the optimizer's state with `entries`. A parameter that the source did not train gets no state."""
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                self._optimizer.state.pop(parameter, None)
                entry = entries.get(self._names_by_id[id(parameter)])
                if entry is None or not entry.step:
                    continue
                step_device = parameter.device if group.get("fused") or group.get("capturable") else "cpu"
                state = {"step": torch.tensor(entry.step, dtype=torch.float32, device=step_device)}
                for moment, values in entry.moments.items():
                    state[moment] = torch.empty_like(parameter)
                    copy_values(*get_local_shard(state[moment], values))
                self._optimizer.state[parameter] = state

        # An added bias must not count in a clipped gradient norm. DDP and FSDP2 expect a gradient for each parameter.
        for bias in (self._parameters[name] for name in self._added_biases):
            bias.grad = None
            if not self._model.is_distributed:
                bias.requires_grad_(False)
            elif bias.requires_grad:
                hook = bias.register_post_accumulate_grad_hook(_zero_gradient)
                _GRADIENT_HOOKS.setdefault(self._model.module, []).append(hook)


def remove_gradient_hooks(model: UserModel) -> None:
    """Remove the hooks that an earlier `load_into` registered on the added biases of `model`."""
    for hook in _GRADIENT_HOOKS.pop(model.module, []):
        hook.remove()


def _zero_gradient(parameter: Any) -> None:
    parameter.grad.zero_()


def _wrap_tensors(value: Any) -> Any:
    """Return `value` with each torch tensor as a lazy Tensor."""
    if isinstance(value, tuple):
        return tuple(map(_wrap_tensors, value))
    return from_torch(value.detach()) if isinstance(value, torch.Tensor) else value
