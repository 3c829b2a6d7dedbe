"""Adds optimizer state to an output, in the form from which the target layout's training script resumes."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from gpt2port.errors import OptimizerStateError
from gpt2port.export.planner import Plan
from gpt2port.export.writer import OutputFiles
from gpt2port.mapping import Table
from gpt2port.mapping.slots import Slot, list_parameter_names
from gpt2port.mapping.table import OptimizerSection
from gpt2port.model.adam import ParamGroup, ParamState, create_frozen_state
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import LM_HEAD_WEIGHT
from gpt2port.optimizer.run_settings import UnconstrainedOptimizerSection
from gpt2port.optimizer.state_plan import has_untied_lm_head, plan_optimizer_state
from gpt2port.optimizer.state_reader import FINGERPRINT_KEY, compute_fingerprint
from gpt2port.optimizer.trainer_files import add_trainer_files, has_trainer_scheduler, rename_stale_run_files
from gpt2port.tensors import InMemoryTensor, Tensor, zeros
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note

type StateDict = dict[str, Any]
type Entries = Mapping[str, ParamState]  # by parameter name
type ParameterGroups = list[tuple[ParamGroup, list[str]]]  # each with the names of its parameters

_IMPLEMENTATION_FLAGS = {"foreach": None, "capturable": False, "differentiable": False, "fused": None}


def add_optimizer_state(checkpoint: Checkpoint, plan: Plan, table: Table, output: OutputFiles) -> None:
    """Add the source's state to `output`, or else initial state if the layout's program cannot resume without any."""
    spec, has_named_state = _get_optimizer_spec(table, output), output.destination.format.has_named_optimizer_state
    if checkpoint.optimizer:
        if not (spec or has_named_state):
            raise OptimizerStateError(
                f"{output.destination.path} cannot store optimizer state.",
                f"Write a .pth with {format_option('to', 'nanogpt')} or {format_option('to', 'gptmodel')}, "
                f"or a directory with {format_option('to', 'hf')} or {format_option('format', 'dcp')}.",
            )
        if plan.is_cast:
            raise OptimizerStateError("Resuming from cast weights is not exact.", f"Omit {format_option('dtype')}.")
        _add_source_state(checkpoint, plan, table, output)
    elif spec and spec.default_hyperparameters:
        _, weights = _list_parameters(checkpoint, plan, table)
        output.contents.metadata[spec.key] = _build_initial_state_dict(weights, spec)
    if (spec and spec.trainer_files) or has_named_state:
        rename_stale_run_files(output)


def _add_source_state(checkpoint: Checkpoint, plan: Plan, table: Table, output: OutputFiles) -> None:
    assert checkpoint.optimizer
    spec, (slots, weights) = _get_optimizer_spec(table, output), _list_parameters(checkpoint, plan, table)
    state_plan = plan_optimizer_state(checkpoint, slots, f"the {table.name} layout")
    entries = state_plan.entries
    has_scheduler = spec and spec.trainer_files and has_trainer_scheduler(checkpoint.optimizer, checkpoint.path.parent)
    for name in state_plan.untrained_names:
        # A script that passes model.parameters() lists frozen parameters too. One that partitions them does not, so it
        # raises unless they are frozen again. A Trainer's own run keeps its groups.
        if spec and (name not in entries or (spec.has_separate_matrix_group and not has_scheduler)):
            del weights[name]
    output.optimizer_entries = {name: entry for name, entry in entries.items() if name in weights}
    if spec is None or isinstance(spec, UnconstrainedOptimizerSection) or has_scheduler:
        groups = _build_source_groups(entries, weights)
    else:
        groups = [(_get_common_group(names, entries, table), names) for names in _partition_parameters(weights, spec)]
    output.notes += state_plan.notes
    for group, names in groups:
        for name in set(names).intersection(state_plan.added_biases):
            entries[name] = create_frozen_state(group, weights[name].shape, weights[name].dtype)
        output.notes.append(Note("optimizer_group", f"a group of {len(names)} parameters resumes with {group}"))
    is_head_tied = LM_HEAD_WEIGHT in plan.slots and LM_HEAD_WEIGHT not in slots
    if is_head_tied and not (table.rules[LM_HEAD_WEIGHT].optional or table.rules[LM_HEAD_WEIGHT].tied):
        text = "the optimizer has one parameter for the embedding and the LM head, so tie them to resume"
        output.notes.append(Note("resume_requires_tying", text))

    metadata, iteration = output.contents.metadata, checkpoint.optimizer.iteration
    if spec is None:
        metadata |= {"optimizer": _build_named_state_dict(groups, entries, weights), "global_step": iteration}
    elif spec.trainer_files:
        fingerprint = {FINGERPRINT_KEY: compute_fingerprint(plan.variables)}
        state_dict = _build_indexed_state_dict(groups, entries, spec) | fingerprint
        add_trainer_files(state_dict, checkpoint.optimizer, checkpoint.path.parent, output)
    else:
        output.contents.state_dict_key = output.contents.state_dict_key or spec.weights_key
        metadata[spec.key] = _build_indexed_state_dict(groups, entries, spec)
        if spec.step_key:
            metadata[spec.step_key] = iteration


def _get_optimizer_spec(table: Table, output: OutputFiles) -> OptimizerSection | None:
    """Return the table's [optimizer] section, if `output` is what the layout's training script reads."""
    spec, destination = table.optimizer, output.destination
    if spec is None or destination.format.has_named_optimizer_state:
        return None
    can_resume = destination.is_directory if spec.trainer_files else destination.format.supports_nested_state_dict
    return spec if can_resume else None


def _list_parameters(checkpoint: Checkpoint, plan: Plan, table: Table) -> tuple[dict[str, Slot], dict[str, Tensor]]:
    """Return the slots and the ordered weights of the resumed model's parameters, which exclude tied tensors."""
    # A program that may omit the LM head ties any copy.
    copies = [name for name in plan.tied_copies if table.rules[name].optional or not has_untied_lm_head(checkpoint)]
    slots = {variable: slot for variable, slot in plan.slots.items() if not (slot.rule.tied or variable in copies)}
    return slots, {name: plan.tensors[name] for name in list_parameter_names(table, slots)}


def _partition_parameters(weights: Mapping[str, Tensor], spec: OptimizerSection) -> list[list[str]]:
    """Return the parameter names of each group that the training script creates."""
    if not spec.has_separate_matrix_group:
        return [list(weights)]
    # By dimension count and not by role, since that is the script's own rule: nanoGPT's `p.dim() >= 2`.
    return [[name for name in weights if (len(weights[name].shape) >= 2) == is_decayed] for is_decayed in (True, False)]


def _build_source_groups(entries: Entries, weights: Mapping[str, Tensor]) -> ParameterGroups:
    """Return the source's groups. A parameter without an entry joins one as a script's `p.dim()` rule would add it."""
    group_by_ndim = {len(weights[name].shape): entry.group for name, entry in entries.items()}
    default_group = next(iter(group_by_ndim.values()))
    groups: dict[int, tuple[ParamGroup, list[str]]] = {}
    for name, weight in weights.items():
        group = entries[name].group if name in entries else group_by_ndim.get(len(weight.shape), default_group)
        groups.setdefault(group.number, (group, []))[1].append(name)
    return [groups[index] for index in sorted(groups)]


def _get_common_group(names: list[str], entries: Entries, table: Table) -> ParamGroup:
    """Return the hyperparameters that `names` share in the source, or arbitrary ones if it trains none of them."""
    name_by_group = {entries[name].group: name for name in reversed(names) if name in entries}
    if not name_by_group:
        return next(iter(entries.values())).group
    first, *others = name_by_group
    if others:
        key = next(key for key, value in asdict(first).items() if value != getattr(others[0], key))
        values = " and ".join(f"{getattr(group, key)} for {name_by_group[group]}" for group in (first, others[0]))
        cause = f"The run's {key} is {values}, which the {table.name} layout puts in one group."
    elif not first.decoupled_weight_decay:
        cause = f"The run has Adam's L2 weight decay, but the {table.name} layout runs AdamW."
    else:
        return first
    raise OptimizerStateError(cause, "For other groups, call gpt2port.load_into(model, source, optimizer=optimizer).")


def _build_initial_state_dict(weights: Mapping[str, Tensor], spec: OptimizerSection) -> StateDict:
    """Only the first group has weight decay. There are no names, so a class with another order can load it too."""
    lr, beta1, beta2, decay = (spec.default_hyperparameters[key] for key in ("lr", "beta1", "beta2", "weight_decay"))
    group = ParamGroup(lr=lr, initial_lr=lr, betas=(beta1, beta2))
    decayed_names, *other_names = _partition_parameters(weights, spec)
    groups = [(replace(group, weight_decay=decay), decayed_names), *((group, names) for names in other_names)]
    state_dict = _build_indexed_state_dict(groups, {}, spec)
    for saved_group in state_dict["param_groups"]:
        del saved_group["param_names"]
    return state_dict


def _build_indexed_state_dict(groups: ParameterGroups, entries: Entries, spec: OptimizerSection) -> StateDict:
    """Return the format of `optimizer.state_dict()`, with param_names, so that no reader has to infer the order."""
    indexes = {name: index for index, name in enumerate(name for _, names in groups for name in names)}
    state = {indexes[name]: _dump_entry(entries[name]) for name in indexes if name in entries and entries[name].step}
    saved_groups = [
        _dump_group(group) | spec.settings | {"params": [indexes[name] for name in names], "param_names": names}
        for group, names in groups
    ]
    return {"state": state, "param_groups": saved_groups}


def _build_named_state_dict(groups: ParameterGroups, entries: Entries, weights: Mapping[str, Tensor]) -> StateDict:
    """Return the format of torch's `get_state_dict`, which has moments for every parameter, even before a step."""
    state = {}
    for group, names in groups:
        for name in names:
            zero_moments = dict.fromkeys(group.moment_names, zeros(weights[name].shape, weights[name].dtype))
            state[name] = zero_moments | _dump_entry(entries.get(name, ParamState(group)))
    # torch's loader requires param_names for an optimizer built from named_parameters(), and otherwise ignores it.
    saved_groups = [_dump_group(group) | {"params": names, "param_names": names} for group, names in groups]
    return {"state": state, "param_groups": saved_groups}


def _dump_entry(entry: ParamState) -> dict[str, Tensor]:
    return {"step": InMemoryTensor(np.array(entry.step, np.float32)), **entry.moments}


def _dump_group(group: ParamGroup) -> StateDict:
    return {key: value for key, value in asdict(group).items() if key != "number"} | _IMPLEMENTATION_FLAGS
