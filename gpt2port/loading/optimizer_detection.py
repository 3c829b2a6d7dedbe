"""Detects whether a source has optimizer state, without reading it."""

import os
from pathlib import Path

from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container

OPTIMIZER_FILES = ("optimizer.pt", "optimizer.bin")  # the Trainer's, and accelerate's
TF_MOMENT_SUFFIXES = {"exp_avg": "/Adam", "exp_avg_sq": "/Adam_1"}  # TensorFlow stores moments as further variables


def has_optimizer_state(container: Container) -> bool:
    has_state = any(saved.get("state") for saved in container.optimizers.values()) or find_optimizer_file(container)
    return not container.is_adapter and bool(has_state or has_tf_moments(container))


def has_tf_moments(container: Container) -> bool:
    return any(name.endswith(TF_MOMENT_SUFFIXES["exp_avg_sq"]) for name in container.tensors)


def find_optimizer_file(container: Container) -> Path | None:
    """Return the optimizer's own file, if `container` has the weights of a Trainer's checkpoint directory."""
    if not (container.files and (container.format.is_directory or hf_directory.is_weights_file(container.path.name))):
        return None
    return next(filter(os.path.lexists, map(container.path.with_name, OPTIMIZER_FILES)), None)
