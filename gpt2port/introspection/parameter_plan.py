"""Plans which values of a checkpoint each bound parameter receives, and validates the model's sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from gpt2port.errors import LayoutMismatchError
from gpt2port.export.changes import trim_zero_padding, truncate_context
from gpt2port.export.planner import Plan, find_unmapped_nonzero_variables, plan_slots
from gpt2port.introspection.binding import Binding
from gpt2port.introspection.faults import GATED_MLP, GROUPED_QUERIES, WRONG_HEAD_DIM
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import Slot
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import CFG_KEYS, ModelConfig
from gpt2port.model.schema import BIAS, LM_HEAD, LM_HEAD_WEIGHT, QKV, TOKEN_EMBEDDING, get_module_path, get_role
from gpt2port.utils.notes import Note

_SIZE_LABELS = {
    "n_vocab": "vocabulary size",
    "n_ctx": "context length",
    "n_embd": "hidden size",
    "n_head": "head count",
    "n_layer": "layer count",
    "n_inner": "intermediate size",
}


def plan_parameters(
    checkpoint: Checkpoint, model: UserModel, binding: Binding, config: ModelConfig
) -> tuple[Checkpoint, Plan]:
    """Return `checkpoint` truncated to the model's vocabulary and context, and the values of each parameter.

    `config` is the model's. If its `n_head` is None, any head count is accepted.
    """
    if any(step.implementation in (GROUPED_QUERIES, WRONG_HEAD_DIM, GATED_MLP) for step in binding.structural_faults):
        raise LayoutMismatchError(f"{checkpoint.path} does not fit {model.name}, whose blocks have other shapes.")
    if config.n_vocab == checkpoint.n_tokens:
        checkpoint = trim_zero_padding(checkpoint)
    if 0 < config.n_ctx < checkpoint.config.n_ctx:
        note = Note("context_truncated", f"took the first {config.n_ctx} of {checkpoint.config.n_ctx} positions")
        checkpoint = truncate_context(checkpoint, config.n_ctx).add_notes(note)

    slots = drop_tied_lm_head_slot(model, get_target_slots(model, binding))
    mismatches = [*_find_size_mismatches(config, checkpoint.config, binding), *_find_missing_slots(checkpoint, slots)]
    if mismatches:
        raise LayoutMismatchError(
            f"{checkpoint.path} does not fit {model.name}",
            *(f"  {mismatch}" for mismatch in mismatches),
            "Make these changes, and build the model again.",
        )

    plan = plan_slots(checkpoint, slots)
    if plan.zero_filled:
        names = summarize_names(binding.list_parameter_names(*plan.zero_filled))
        plan.notes.append(Note("zero_filled", f"filled with zeros, since the source has none: {names}"))
    if plan.tied_copies and not binding.is_tied(model):
        plan.notes.append(Note("lm_head_copied", "the module's LM head is not tied, so it got a copy of the embedding"))
    return checkpoint, plan


def get_target_slots(model: UserModel, binding: Binding) -> dict[str, Slot]:
    slots = {name: slot.to_required() for name, slot in binding.slots.items()}
    if LM_HEAD_WEIGHT in slots:  # the model's storage decides whether its LM head is tied, not the table
        head = slots[LM_HEAD_WEIGHT]
        slots[LM_HEAD_WEIGHT] = replace(head, rule=replace(head.rule, tied=binding.is_tied(model)))
    return slots


def drop_tied_lm_head_slot(model: UserModel, slots: Mapping[str, Slot]) -> dict[str, Slot]:
    """Return `slots` without an LM head that is the embedding's parameter, so that it is written only once."""
    result, head = dict(slots), slots.get(LM_HEAD_WEIGHT)
    if head is not None and model.parameters[head.names[0]] is model.parameters[slots[TOKEN_EMBEDDING].names[0]]:
        del result[LM_HEAD_WEIGHT]
    return result


def _find_size_mismatches(config: ModelConfig, source_config: ModelConfig, binding: Binding) -> Iterator[str]:
    layout_keys = next((table.config.keys for table in binding.tables if table.config.keys), {})
    for name, label in _SIZE_LABELS.items():
        actual, expected = getattr(config, name), getattr(source_config, name)
        follows_hidden_size = name == "n_inner" and actual * source_config.n_embd == expected * config.n_embd
        if actual and actual != expected and not follows_hidden_size:
            key = layout_keys.get(name, [CFG_KEYS[name]])[0]
            alternative = " or less" if name == "n_ctx" else ""
            if name == "n_vocab" and actual < expected:
                alternative = ", or remove the source's vocabulary padding with `gpt2port convert --trim-padding`"
            yield f"its {label} is {actual}, and the source's {expected}: set {key}={expected}{alternative}"
    if config.n_out != source_config.n_out and source_config.is_classifier:
        yield f"the source is a classifier: give it a head of {source_config.n_out} classes"
    elif config.n_out != source_config.n_out and config.is_classifier:
        yield f"its head has {config.n_out} outputs, and the source has an LM head: replace the head after loading"


def _find_missing_slots(checkpoint: Checkpoint, slots: dict[str, Slot]) -> Iterator[str]:
    names = find_unmapped_nonzero_variables(checkpoint, slots)
    if LM_HEAD_WEIGHT in names:
        yield "it ties the LM head to the embedding, and the source's LM head differs from its embedding: untie it"
    stages = {LM_HEAD, *map(get_module_path, slots)}  # a missing layer is reported as a wrong layer count
    if biases := [name for name in names if get_role(name).kind == BIAS and get_module_path(name) in stages]:
        key = "qkv_bias" if all(get_role(name).component == QKV for name in biases) else "bias"
        yield f"it lacks the bias {summarize_names(biases)}: set {key}=True"
