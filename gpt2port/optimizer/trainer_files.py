"""Writes the files from which transformers' Trainer resumes, and renames those that belong to other weights."""

import glob
import os
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from gpt2port.export.writer import OutputFiles
from gpt2port.loading.optimizer_detection import OPTIMIZER_FILES
from gpt2port.model.adam import AdamState
from gpt2port.optimizer.state_plan import RUN_STATE_OMITTED_NOTE
from gpt2port.optimizer.state_reader import TRAINER_STATE_FILE
from gpt2port.utils.files import serialize_json
from gpt2port.utils.notes import Note

SCHEDULER_FILE = "scheduler.pt"
# These are copied unread, since the Trainer loads each with weights_only=True.
_LAYOUT_INDEPENDENT_PATTERNS = (SCHEDULER_FILE, "rng_state*.pth", "scaler.pt")
_OPTIMIZER_PATTERNS = (*OPTIMIZER_FILES, "optimizer_[0-9]")  # the last is a distributed checkpoint of accelerate's
_RUN_PATTERNS = (*_OPTIMIZER_PATTERNS, TRAINER_STATE_FILE, *_LAYOUT_INDEPENDENT_PATTERNS)
# The Trainer requires these keys, and prefers them to its arguments. No value defers to the arguments, so these are
# its defaults, which `prepare_resume` replaces. From an empty list, it restores nothing into a callback.
DEFAULT_TRAINER_STATE: dict[str, Any] = {
    **dict.fromkeys(["logging_steps", "eval_steps", "save_steps"], 500),
    "train_batch_size": 8,
    "stateful_callbacks": {"TrainerControl": {"args": {}, "attributes": {}}, "EarlyStoppingCallback": []},
}


def has_trainer_scheduler(source: AdamState, directory: Path) -> bool:
    """Return whether the source has a scheduler to copy, whose lists are indexed by the source's parameter groups."""
    return bool(source.trainer_state) and is_zipfile(directory / SCHEDULER_FILE)


def build_step_scheduler_state(step: int, rates: list[float]) -> dict[str, Any]:
    """Return a state that only advances the Trainer's own scheduler to `step`. It loads no optimizer without one."""
    return {"last_epoch": step, "_step_count": step + 1, "_last_lr": rates, "lr_lambdas": [None] * len(rates)}


def add_trainer_files(state_dict: dict[str, Any], source: AdamState, directory: Path, output: OutputFiles) -> None:
    """Add the files of a Trainer's checkpoint to `output`. `directory` is that of the source."""
    output.torch_files[OPTIMIZER_FILES[0]] = state_dict
    if has_trainer_scheduler(source, directory):
        output.notes.remove(RUN_STATE_OMITTED_NOTE)
        # The output has the source's groups in order, except for the empty ones.
        numbers = sorted({entry.group.number for entry in output.optimizer_entries.values()})
        groups = dict(zip(numbers, state_dict["param_groups"], strict=True))
        state_dict["param_groups"] = [
            group | groups.get(number, {"params": [], "param_names": []})
            for number, group in enumerate(source.trainer_groups)
        ]
    else:
        rates = [group["lr"] for group in state_dict["param_groups"]]
        output.torch_files[SCHEDULER_FILE] = build_step_scheduler_state(source.iteration, rates)

    trainer_state = DEFAULT_TRAINER_STATE | source.trainer_state | {"global_step": source.iteration}
    output.sidecar_files[TRAINER_STATE_FILE] = serialize_json(trainer_state)
    if source.trainer_state:
        paths = [directory / name for name in _find_names(directory, _LAYOUT_INDEPENDENT_PATTERNS)]
        output.sidecar_files |= {path.name: path.read_bytes() for path in paths if is_zipfile(path)}
    else:
        text = (
            "resume with trainer.train(resume_from_checkpoint=gpt2port.prepare_resume(trainer, DIRECTORY)), or the "
            "Trainer takes its step intervals (500), automatic batch size (8) and callback states from the checkpoint"
        )
        output.notes.append(Note("prepare_resume_needed", text))


def rename_stale_run_files(output: OutputFiles) -> None:
    """Plan new names for an earlier run's files in the output directory, which would resume with the new weights."""
    directory = output.destination.directory
    if not (output.torch_files or _find_names(directory, _OPTIMIZER_PATTERNS)):
        return
    stale_names = [name for name in _find_names(directory, _RUN_PATTERNS) if name not in output.sidecar_names]
    suffix = ".old"
    while any(os.path.lexists(directory / (name + suffix)) for name in stale_names):
        suffix += ".old"
    output.renames |= {name: name + suffix for name in stale_names}
    if stale_names:
        text = f"renamed files that belong to other weights to NAME{suffix}: {', '.join(stale_names)}"
        output.notes.append(Note("stale_run_files_renamed", text))


def _find_names(directory: Path, patterns: tuple[str, ...]) -> list[str]:
    # Path.glob would skip a broken link.
    return sorted(name for pattern in patterns for name in glob.glob(pattern, root_dir=directory))  # noqa: PTH207
