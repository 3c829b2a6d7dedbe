"""prepare_resume: make a checkpoint's trainer_state.json agree with the Trainer that resumes from it."""

import math
import os
from pathlib import Path
from typing import Any

from gpt2port.errors import InvalidOptionError, OptimizerStateError
from gpt2port.loading.optimizer_detection import OPTIMIZER_FILES
from gpt2port.optimizer.state_reader import TRAINER_STATE_FILE
from gpt2port.optimizer.trainer_files import DEFAULT_TRAINER_STATE
from gpt2port.optimizer.trainer_optimizer import prepare_trainer_optimizer
from gpt2port.options import Source, public
from gpt2port.utils.files import file_exists, read_json, serialize_json


@public
def prepare_resume(trainer: Any, checkpoint_directory: Source, *, allow_lagging: bool = False) -> str:
    """Prepare transformers' `trainer` and a checkpoint for each other, and return `resume_from_checkpoint`.

    A Trainer prefers trainer_state.json to its own arguments, so this writes the step intervals, the batch size and
    the stateful callbacks of `trainer` into that file. It also freezes the parameters that the run did not train,
    and maps the state to the optimizer's groups. A parameter with fewer steps must be frozen, unless `allow_lagging`.
    If gradients are clipped, so must one outside the optimizer that the user gave `trainer`.
    """
    directory = Path(checkpoint_directory).expanduser()
    state_path, optimizer_path = directory / TRAINER_STATE_FILE, directory / OPTIMIZER_FILES[0]
    if not hasattr(trainer, "callback_handler"):
        raise InvalidOptionError(f"trainer is {trainer!r:.60}.", "Pass the transformers Trainer that resumes the run.")
    if trainer.model_init is not None:
        raise InvalidOptionError(
            "trainer has a model_init, so train() replaces the model whose parameters prepare_resume freezes.",
            "Build the Trainer with model=model_init() instead.",
        )
    if not (file_exists(state_path) and file_exists(optimizer_path)):
        raise OptimizerStateError(
            f"{directory} has no {state_path.name} or no {optimizer_path.name}.",
            'Write it with gpt2port.convert(source, output, to="hf", optimizer=True).',
        )
    stored_state = read_json(state_path)
    state = stored_state | _build_state_overrides(trainer, stored_state.get("stateful_callbacks") or {})
    prepare_trainer_optimizer(trainer, optimizer_path, allow_lagging)
    if state != stored_state:  # every process of a distributed job may write it, so each write is atomic
        partial_path = state_path.with_name(f".{state_path.name}.{os.urandom(4).hex()}.partial")
        partial_path.write_bytes(serialize_json(state))
        partial_path.replace(state_path)
    return str(directory)


def _build_state_overrides(trainer: Any, stored_callbacks: dict[str, Any]) -> dict[str, Any]:
    """Return the entries that a run of `trainer` starts with. A callback that has stored attributes keeps them."""
    from transformers.trainer_callback import ExportableState, TrainerState

    arguments = trainer.args
    callbacks: list[Any] = [*trainer.callback_handler.callbacks, trainer.control]
    callbacks = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    state: Any = TrainerState(stateful_callbacks=callbacks)
    max_steps = arguments.max_steps  # an interval below 1 is a fraction of it
    if max_steps <= 0:
        steps_per_epoch = math.ceil(len(trainer.get_train_dataloader()) / arguments.gradient_accumulation_steps)
        max_steps = math.ceil(arguments.num_train_epochs * steps_per_epoch)
    state.compute_steps(arguments, max_steps)
    for name, current in state.stateful_callbacks.items():  # several callbacks of one class have a list of states
        stored = stored_callbacks.get(name)
        if isinstance(current, dict) and isinstance(stored, dict) and stored.get("attributes"):
            state.stateful_callbacks[name] = current | {"attributes": stored["attributes"]}
    state.train_batch_size = arguments.train_batch_size
    return {key: getattr(state, key) for key in DEFAULT_TRAINER_STATE}
