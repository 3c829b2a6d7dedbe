"""Maps a checkpoint's optimizer state to the parameters of a target: an output file or a live model."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from gpt2port.errors import OptimizerStateError
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import Slot
from gpt2port.model.adam import ParamState, list_lagging_names, split_variable_states
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import LM_HEAD_WEIGHT, TOKEN_EMBEDDING
from gpt2port.optimizer.errors import build_state_error
from gpt2port.utils.notes import Note, OmissionNote, RewriteNote, filter_notes

RUN_STATE_OMITTED_NOTE = OmissionNote(
    "run_state_omitted", "omitted the data loader's position, the scheduler, the RNG state and any gradient scaler"
)


@dataclass
class OptimizerStatePlan:
    """The optimizer state for a target, under its parameter names."""

    entries: dict[str, ParamState] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    added_biases: list[str] = field(default_factory=list)  # the target's parameters that the source lacks
    untrained_names: list[str] = field(default_factory=list)  # those that the source has, and does not train


def plan_optimizer_state(checkpoint: Checkpoint, slots: Mapping[str, Slot], target: str) -> OptimizerStatePlan:
    """Return the state for the parameters in `slots`, which include an LM head only if `target` has an untied one."""
    assert checkpoint.optimizer
    if rewrites := filter_notes(checkpoint.notes, RewriteNote):
        raise build_state_error(f"Adam's state cannot be converted exactly through a rewrite: {rewrites[0]}.")
    entries = _resolve_tied_entries(checkpoint, LM_HEAD_WEIGHT in slots, target)
    if unmapped_names := [name for name in entries if name not in slots and entries[name].step]:
        raise build_state_error(f"{target} lacks {summarize_names(unmapped_names)}, which the source trains.")

    entries = {name: _trim_moments(checkpoint, name, entry) for name, entry in entries.items() if name in slots}
    plan = OptimizerStatePlan(split_variable_states(entries, slots))
    trained_count = sum(bool(entry.step) for entry in plan.entries.values())
    for variable, slot in slots.items():
        if variable != LM_HEAD_WEIGHT and variable not in checkpoint.variables:
            plan.added_biases += slot.names
        elif variable not in entries or (trained_count and not entries[variable].step):
            plan.untrained_names += slot.names

    text = f"converted Adam's state of {trained_count} parameters, at step {checkpoint.optimizer.iteration}"
    plan.notes.append(Note("optimizer_state_converted", text))
    if plan.added_biases:
        text = f"the source lacks {summarize_names(plan.added_biases)}, so an infinite exp_avg_sq keeps those at zero"
        plan.notes.append(Note("added_biases_frozen", text))
    if plan.untrained_names:
        text = f"the source did not train {summarize_names(plan.untrained_names)}; freeze those too"
        plan.notes.append(OmissionNote("frozen_parameters", text))
    if lagging_names := list_lagging_names(plan.entries):
        text = f"{summarize_names(lagging_names)} took fewer steps than the run; if it froze those, freeze them too"
        plan.notes.append(OmissionNote("frozen_parameters", text))
    plan.notes.append(RUN_STATE_OMITTED_NOTE)
    return plan


def has_untied_lm_head(checkpoint: Checkpoint) -> bool:
    """An LM head that equals the embedding is still a separate parameter if the optimizer has both."""
    entries = checkpoint.optimizer.entries if checkpoint.optimizer else {}
    return not checkpoint.is_tied or {TOKEN_EMBEDDING, LM_HEAD_WEIGHT} <= entries.keys()


def _resolve_tied_entries(checkpoint: Checkpoint, is_target_untied: bool, target: str) -> dict[str, ParamState]:
    """Return the entries, and reject a change of weight tying: a tied parameter's moments mix two gradients."""
    assert checkpoint.optimizer
    entries, is_source_untied = dict(checkpoint.optimizer.entries), has_untied_lm_head(checkpoint)
    if not is_source_untied and LM_HEAD_WEIGHT in entries:  # the tied parameter was saved under the LM head's name
        entries[TOKEN_EMBEDDING] = entries.pop(LM_HEAD_WEIGHT)
    has_started = any(entry.step for entry in entries.values())  # before that, no step count shows what is frozen
    tiable_names = entries.keys() & {TOKEN_EMBEDDING, LM_HEAD_WEIGHT}
    is_trained = any(entries[name].step or not has_started for name in tiable_names)
    if is_source_untied == is_target_untied or not is_trained:
        return entries
    change = "tied to" if is_source_untied else "untied from"
    raise OptimizerStateError(
        f"In {target} the LM head would become {change} the embedding, so Adam's state cannot be converted exactly.",
        "Choose a target that preserves the weight tying, such as the hf layout, or convert only the weights.",
    )


def _trim_moments(checkpoint: Checkpoint, variable: str, entry: ParamState) -> ParamState:
    """Drop the rows of any tokens or positions that were trimmed from the weights."""
    row_count = checkpoint.variables.get(variable, checkpoint.variables[TOKEN_EMBEDDING]).shape[0]
    return replace(entry, moments={name: tensor.slice_axis(0, 0, row_count) for name, tensor in entry.moments.items()})
