"""Prepares the model and the optimizer of a transformers Trainer to load an optimizer.pt that names its parameters."""

from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from gpt2port.errors import OptimizerStateError
from gpt2port.formats import pth
from gpt2port.mapping.matching import strip_wrapper_names
from gpt2port.mapping.names import summarize_names
from gpt2port.model.adam import ParamState, is_frozen, list_lagging_names
from gpt2port.optimizer.torch_adam import read_torch_entries
from gpt2port.optimizer.trainer_files import SCHEDULER_FILE, build_step_scheduler_state
from gpt2port.utils.files import file_exists

# The step count and the groups' learning rates are the entire state of these classes of torch's.
_STEP_SCHEDULERS = (
    "LambdaLR",
    "MultiplicativeLR",
    "StepLR",
    "MultiStepLR",
    "ConstantLR",
    "LinearLR",
    "ExponentialLR",
    "PolynomialLR",
    "CosineAnnealingLR",
)
_METRIC_SCHEDULER_TYPES = ("reduce_lr_on_plateau", "greedy")  # every other lr_scheduler_type is a LambdaLR


def prepare_trainer_optimizer(trainer: Any, optimizer_path: Path, allow_lagging: bool) -> None:
    """Freeze the parameters that the run did not train, and make the optimizer load the state by parameter name."""
    state_dict = pth.load(optimizer_path)
    groups = state_dict.get("param_groups") if isinstance(state_dict, dict) else None
    # The Trainer keeps the names of a file that it resumed from. A file without any is from a Trainer's own run.
    if groups is None or not all("param_names" in group for group in groups):
        return
    scheduler_path = optimizer_path.with_name(SCHEDULER_FILE)
    has_scheduler_state = _has_scheduler_state(scheduler_path)
    if not has_scheduler_state:
        _require_step_scheduler(trainer, scheduler_path)
    names = [strip_wrapper_names(name) for group in groups for name in group["param_names"]]
    entries = dict(zip(names, read_torch_entries(state_dict, optimizer_path)[0].values(), strict=True))
    parameters = {strip_wrapper_names(name): parameter for name, parameter in trainer.model.named_parameters()}
    if missing_names := [name for name in names if name not in parameters]:
        raise OptimizerStateError(
            f"{optimizer_path} has state for {summarize_names(missing_names)}, which the Trainer's model lacks.",
            f"Load the model with from_pretrained({str(optimizer_path.parent)!r}).",
        )
    step_count = max(entry.step for entry in entries.values())
    unused_names = {name for name in names if step_count and not entries[name].step}
    frozen_names = unused_names | {name for name in names if not parameters[name].requires_grad}
    # Only biases are added. The test of dim() avoids reading the moments of the matrices.
    frozen_names |= {name for name in names if parameters[name].dim() == 1 and is_frozen(entries[name])}
    lagging_names = [name for name in list_lagging_names(entries) if name not in frozen_names]
    if lagging_names and not allow_lagging:
        raise OptimizerStateError(
            f"In {optimizer_path}, {summarize_names(lagging_names)} took fewer steps than the run: "
            f"{entries[lagging_names[0]].step} of {step_count}.",
            "If the run froze those, set requires_grad=False on them. If it trains them, pass allow_lagging=True.",
        )
    if member_ids := _get_custom_optimizer_ids(trainer):
        other_names = [name for name, p in parameters.items() if id(p) not in member_ids and name not in entries]
        clipped_names = [name for name in other_names if parameters[name].requires_grad]
        parameters = {name: parameter for name, parameter in parameters.items() if name not in clipped_names}
        if clipped_names and trainer.args.max_grad_norm and not allow_lagging:
            raise OptimizerStateError(
                f"The Trainer's optimizer omits {summarize_names(clipped_names)}, whose gradients would count in "
                f"max_grad_norm={trainer.args.max_grad_norm}. {optimizer_path} does not show whether they did.",
                "If the run froze those, set requires_grad=False on them. If not, pass allow_lagging=True.",
            )
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in entries)
    if not frozen_names and (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        return  # those create the optimizer after they shard the model
    has_default_rates = trainer.optimizer is None
    if not has_scheduler_state:  # the file omits the run's frozen parameters, and a callback may unfreeze one later
        frozen_names |= parameters.keys() - entries.keys()
        for parameter in parameters.values():
            parameter.requires_grad_(True)
    trainer.create_optimizer()
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)  # accelerate wraps it in the first train()
    for name in frozen_names:  # they stay in the optimizer, with no gradient to apply or to count in a clipped norm
        parameters[name].requires_grad_(False)

    names_by_id = {id(parameter): name for name, parameter in parameters.items()}
    group_names = [[names_by_id.get(id(p), str(id(p))) for p in group["params"]] for group in optimizer.param_groups]
    has_several_rates = len({entry.group.initial_lr for entry in entries.values()}) > 1
    for group, member_names in zip(optimizer.param_groups, group_names, strict=True):
        run_groups = {entries[name].group: name for name in member_names if name in entries}
        if len(run_groups) > 1:
            values = "; ".join(f"{name} has {run_group}" for run_group, name in run_groups.items())
            cause = f"The Trainer's optimizer has one group for parameters that differ in {optimizer_path}: {values}."
            raise OptimizerStateError(cause, "Give the Trainer an optimizer with the run's parameter groups.")
        if run_groups and has_default_rates and has_several_rates:  # the scheduler takes its base rates from the groups
            group["lr"] = next(iter(run_groups)).initial_lr
    if has_scheduler_state:
        _require_same_groups(group_names, entries, len(groups), scheduler_path)
    else:  # a subclass may override create_scheduler, which only train() calls
        optimizer.register_load_state_dict_pre_hook(lambda *_: _require_step_scheduler(trainer, scheduler_path))
    optimizer.register_load_state_dict_pre_hook(partial(_regroup_state, group_names))


def _get_custom_optimizer_ids(trainer: Any) -> set[int]:
    """Return the ids of the parameters in the optimizer that the user passed, or that a subclass creates."""
    optimizer = trainer.optimizer
    is_overridden = not trainer.create_optimizer.__module__.startswith("transformers.")
    if optimizer is None and is_overridden and not (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled):
        trainer.create_optimizer()
        optimizer, trainer.optimizer = trainer.optimizer, None  # it is created again after the freezing
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]} if optimizer else set()


def _has_scheduler_state(path: Path) -> bool:
    """Return whether a scheduler wrote `path`. The file that gpt2port writes for other programs has only the step."""
    state = pth.load(path) if file_exists(path) else None
    return isinstance(state, dict) and state.keys() != build_step_scheduler_state(0, []).keys()


def _require_step_scheduler(trainer: Any, path: Path) -> None:
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)  # accelerate may wrap it
    if scheduler is None:
        name = trainer.args.lr_scheduler_type.value
        is_supported = name not in _METRIC_SCHEDULER_TYPES
    else:
        name = type(scheduler).__name__
        # A subclass that computes the rates itself may keep more state.
        base = next(cls for cls in type(scheduler).__mro__ if cls is object or vars(cls).keys() & {"step", "get_lr"})
        is_supported = base.__name__ in _STEP_SCHEDULERS
    if not is_supported:
        raise OptimizerStateError(
            f"The Trainer's scheduler is {name}, whose state {path} lacks: it has only the run's step count.",
            f"Use an lr_scheduler_type that reads no metric, or one of {', '.join(_STEP_SCHEDULERS)}.",
        )


def _require_same_groups(
    group_names: list[list[str]], entries: dict[str, ParamState], run_group_count: int, path: Path
) -> None:
    """A scheduler's state has lists with one item for each group, which only its class can identify."""
    run_groups = {entry.group.number: entry.group for entry in entries.values()}
    moved_names = [
        name
        for index, names in enumerate(group_names)
        for name in names
        if name in entries and entries[name].group != run_groups.get(index)
    ]
    if moved_names or len(group_names) != run_group_count:
        difference = f"{summarize_names(moved_names)} in another group" if moved_names else len(group_names)
        raise OptimizerStateError(
            f"{path} has state for {run_group_count} parameter groups, and the Trainer's optimizer has {difference}.",
            "Give the Trainer an optimizer with the run's parameter groups, in the same order.",
        )


def _regroup_state(group_names: list[list[str]], optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Return `state_dict` with the parameters in the groups and the order of `group_names`."""
    saved_groups, saved_states = {}, {}
    for group in state_dict["param_groups"]:
        for key, name in zip(group["params"], map(strip_wrapper_names, group.get("param_names", [])), strict=False):
            saved_groups[name], saved_states[name] = group, state_dict["state"].get(key)
    indexes = {name: index for index, name in enumerate(chain(*group_names))}
    groups = [
        next(filter(None, map(saved_groups.get, names)), own_group)
        | {"params": [indexes[name] for name in names], "param_names": names}
        for own_group, names in zip(optimizer.param_groups, group_names, strict=True)
    ]
    state = {index: saved_states[name] for name, index in indexes.items() if saved_states.get(name)}
    return {"state": state, "param_groups": groups} if saved_groups else state_dict
