"""Reads the optimizer state that was saved with a model, and assigns it to the model's variables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpt2port.errors import OptimizerStateError
from gpt2port.formats import bundle, pth
from gpt2port.loading.optimizer_detection import TF_MOMENT_SUFFIXES, find_optimizer_file, has_optimizer_state
from gpt2port.mapping.names import summarize_names
from gpt2port.model.adam import AdamState, ParamState, get_omit_optimizer_advice, is_frozen, join_parameter_states
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import BIAS, get_role, get_transformers_table
from gpt2port.optimizer.errors import build_state_error
from gpt2port.optimizer.parameter_order import SAVE_WITH_NAMES_ADVICE, assign_entries
from gpt2port.optimizer.tensorflow_adam import read_tf_entries
from gpt2port.optimizer.torch_adam import is_decay_mode_unknown, read_torch_entries
from gpt2port.tensors import Tensor
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import file_exists, read_json
from gpt2port.utils.missing_facts import MissingFact
from gpt2port.utils.notes import OmissionNote

TRAINER_STATE_FILE = "trainer_state.json"
FINGERPRINT_KEY = "gpt2port.weights"  # in an optimizer.pt that gpt2port wrote
_ITERATION_KEYS = ("iter_num", "global_step")  # nanoGPT's; Lightning's and the Trainer's


def resolve_optimizer_state(checkpoint: Checkpoint, *, with_optimizer: bool, is_layout_given: bool) -> Checkpoint:
    """Attach the source's optimizer state, or without `with_optimizer` a note that it is omitted."""
    if with_optimizer:
        return read_optimizer_state(checkpoint, is_layout_given=is_layout_given)
    if not has_optimizer_state(checkpoint.container):
        return checkpoint
    text = f"omitted the optimizer state; if it is Adam's, {format_option('optimizer')} converts it"
    return checkpoint.add_notes(OmissionNote("optimizer_state_omitted", text))


def read_optimizer_state(checkpoint: Checkpoint, *, is_layout_given: bool = False) -> Checkpoint:
    """Return `checkpoint` with its source's optimizer state.

    `is_layout_given` means that the user named the layout, which confirms how its program builds the optimizer.
    """
    require_plain_model(checkpoint)
    container = checkpoint.container
    if container.optimizer_read_error:
        raise OptimizerStateError(*container.optimizer_read_error.args)
    if len(container.optimizers) > 1:
        raise build_state_error(f"{container.path} has several optimizers: {summarize_names(container.optimizers)}.")

    moment_suffixes = tuple(TF_MOMENT_SUFFIXES.values())
    skipped = {name: value for name, value in checkpoint.skipped_tensors.items() if not name.endswith(moment_suffixes)}
    checkpoint, trainer_state = replace(checkpoint, skipped_tensors=skipped), {}
    if container.optimizers:
        [(key, state_dict)] = container.optimizers.items()
        origin = f"{container.path} ({key})"
        script_spec = checkpoint.table.optimizer if _has_layout_keys(checkpoint, key) else None
    elif path := find_optimizer_file(container):
        origin, state_dict = str(path), _read_optimizer_file(checkpoint, path)
        checkpoint = replace(checkpoint, files=[*checkpoint.files, path])
        trainer_state = read_json(state_path) if file_exists(state_path := path.with_name(TRAINER_STATE_FILE)) else {}
        script_spec = get_transformers_table().optimizer if trainer_state else None
    else:
        tf_entries, notes = read_tf_entries(checkpoint)
        return attach_optimizer_state(checkpoint.add_notes(*notes), tf_entries, container.path, {})

    entries, notes = read_torch_entries(state_dict, origin)
    groups = state_dict["param_groups"]
    named_entries, is_order_confirmed = assign_entries(entries, groups, checkpoint, origin)
    is_program_known = script_spec and len(groups) == (2 if script_spec.has_separate_matrix_group else 1)
    if not (is_layout_given or is_program_known):
        facts = _list_missing_facts(groups, checkpoint.table.name, origin, is_order_confirmed)
        checkpoint = replace(checkpoint, missing_facts=checkpoint.missing_facts + facts)
    if trainer_state:  # its extra group keys move with its scheduler, or the note that omits the scheduler covers them
        notes = [note for note in notes if not isinstance(note, OmissionNote)]
    return attach_optimizer_state(checkpoint.add_notes(*notes), named_entries, origin, trainer_state, groups)


def require_plain_model(checkpoint: Checkpoint) -> None:
    prefix = f"The optimizer state of {checkpoint.path} is not supported"
    if checkpoint.container.is_adapter or not checkpoint.slots:
        raise build_state_error(f"{prefix}: the model is merged from LoRA weights or has a custom schema.")
    if checkpoint.extra_heads:
        raise build_state_error(f"{prefix}: the model has the extra head {summarize_names(checkpoint.extra_heads)}.")


def attach_optimizer_state(
    checkpoint: Checkpoint,
    entries: Mapping[str, ParamState],
    origin: object,
    trainer_state: dict[str, Any],
    groups: Sequence[dict[str, Any]] = (),
) -> Checkpoint:
    """Return `checkpoint` with `entries`, which have the source's parameter names.

    A bias that its state keeps at zero was added by an earlier conversion, so it is removed again.
    """
    variables, checked_entries = dict(checkpoint.variables), {}
    for name, entry in join_parameter_states(entries, checkpoint.slots, origin).items():
        if get_role(name).kind == BIAS and is_frozen(entry) and variables[name].is_zero():
            del variables[name]
            continue
        label = f"{origin}: {checkpoint.slots[name].names[0]}"
        moments = {
            moment: tensor.require_finite(f"{label} has NaN or infinity in its {moment}.", get_omit_optimizer_advice())
            for moment, tensor in entry.moments.items()
        }
        checked_entries[name] = replace(entry, moments=moments)
    counters = {**checkpoint.container.metadata, **trainer_state}
    steps = [counters[key] for key in _ITERATION_KEYS if type(counters.get(key)) is int]
    steps += [entry.step for entry in checked_entries.values()]
    state = AdamState(checked_entries, max(steps, default=0), trainer_state, list(groups) if trainer_state else [])
    return replace(checkpoint, variables=variables, optimizer=state)


def compute_fingerprint(variables: Mapping[str, Tensor]) -> str:
    """Return a digest that links an optimizer file to its weights. It is stored in files, so it must not change.

    An optimizer step changes every row of a layer's matrix, so the first 64 are sufficient.
    """
    matrices = {name: tensor for name, tensor in variables.items() if get_role(name).is_layer_matrix}
    samples = {name: tensor.slice_axis(1, 0, min(tensor.shape[1], 64)) for name, tensor in matrices.items()}
    return bundle.compute_index_digest({**variables, **samples})


def _has_layout_keys(checkpoint: Checkpoint, optimizer_key: str) -> bool:
    """Return whether the file has the keys that the layout's training script saves."""
    container, table = checkpoint.container, checkpoint.table
    if (spec := table.optimizer) is None or spec.trainer_files:
        return False
    has_keys = (optimizer_key, container.state_dict_key) == (spec.key, table.wrapper.key or spec.weights_key)
    return has_keys and (spec.step_key is None or spec.step_key in container.metadata)


def _read_optimizer_file(checkpoint: Checkpoint, path: Path) -> dict[str, Any]:
    """Return the state dict at `path`, and reject one that remains from before gpt2port replaced the weights."""
    document = pth.load(path)
    state_dict = document if isinstance(document, dict) else {}
    is_gpt2port_output = checkpoint.container.conversion_metadata and not checkpoint.container.stale_checksums
    if FINGERPRINT_KEY in state_dict:
        if state_dict[FINGERPRINT_KEY] != compute_fingerprint(checkpoint.variables):
            raise build_state_error(f"{path} was saved with other weights: its fingerprint is not {checkpoint.path}'s.")
    elif is_gpt2port_output and path.stat().st_mtime_ns < checkpoint.path.stat().st_mtime_ns:
        raise OptimizerStateError(
            f"gpt2port wrote {checkpoint.path} after {path}, which may belong to older weights.",
            "Write both at once, with gpt2port.save(model, path, optimizer=optimizer).",
        )
    return state_dict


def _list_missing_facts(groups: list[Any], layout: str, origin: str, is_order_confirmed: bool) -> list[MissingFact]:
    """Return what only the training program determines: the order of its parameters, and that it uses AdamW."""
    from_layout, facts = format_option("from_layout", layout), []
    if not is_order_confirmed:
        advice = (
            f"{origin} stores no names, and its moments do not confirm an order. {from_layout} confirms that each "
            f"group has the model's order, or is sorted by name. {SAVE_WITH_NAMES_ADVICE}"
        )
        facts.append(MissingFact("the order of the optimizer's parameters", advice, {"from_layout": layout}))
    if is_decay_mode_unknown(groups):
        advice = (
            f"{origin} has weight decay but no decoupled_weight_decay, which torch saves since 2.7. {from_layout} "
            "confirms AdamW. For Adam, load the state in your script, and call gpt2port.save with the optimizer."
        )
        facts.append(MissingFact("whether the optimizer is Adam or AdamW", advice, {"from_layout": layout}))
    return facts
