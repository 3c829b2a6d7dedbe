"""Reads Adam's state from a TensorFlow checkpoint, which stores the moments as variables, and no hyperparameter."""

import math
import re

from gpt2port.formats.container import Container
from gpt2port.loading.optimizer_detection import TF_MOMENT_SUFFIXES, has_tf_moments
from gpt2port.model.adam import ParamGroup, ParamState
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.optimizer.errors import build_state_error
from gpt2port.utils.notes import AssumptionNote, Note

_LEARNING_RATE = 1e-4  # gpt-2-simple's default
_BETA1, _BETA2 = 0.9, 0.999
_MIN_PRECISE_POWER = 1e-36  # a smaller float32 has too few significant digits


def read_tf_entries(checkpoint: Checkpoint) -> tuple[dict[str, ParamState], list[Note]]:
    """Return the entries by tensor name, and notes."""
    tensors, path = checkpoint.container.tensors, checkpoint.path
    if not has_tf_moments(checkpoint.container):
        for marker, optimizer in (("adafactor", "Adafactor"), ("adam_m", "Adam without bias correction")):
            if any(marker in name.lower() for name in tensors):
                raise build_state_error(f"Unsupported optimizer in {path}: {optimizer}.")
        raise build_state_error(f"{path} contains no Adam state.")

    step, beta2 = _infer_step_and_beta2(checkpoint.container)
    group = ParamGroup(lr=_LEARNING_RATE, initial_lr=_LEARNING_RATE, betas=(_BETA1, beta2))
    entries = {}
    for name in (name for slot in checkpoint.slots.values() for name in slot.names):
        moment_names = {moment: name + suffix for moment, suffix in TF_MOMENT_SUFFIXES.items()}
        moments = {moment: tensors[key] for moment, key in moment_names.items() if key in tensors}
        if moments and [moment.shape for moment in moments.values()] != [tensors[name].shape] * 2:
            raise build_state_error(f"{path} does not contain two moments with the shape of {name}.")
        if moments and step:
            entries[name] = ParamState(group, step, moments)
    if not entries:
        raise build_state_error(f"The optimizer in {path} has taken no step, so it has no state.")
    assumption = f"{group}, since TensorFlow saves only the powers of the betas, from which the step follows"
    remark = "TensorFlow's Adam adds its epsilon before the bias correction, and torch's after it"
    return entries, [AssumptionNote("optimizer_settings_assumed", assumption), Note("adam_epsilon_differs", remark)]


def _infer_step_and_beta2(container: Container) -> tuple[int, float]:
    """After t steps, TensorFlow stores each beta to the power t + 1."""
    powers = [[t for name, t in container.tensors.items() if f"beta{index}_power" in name] for index in (1, 2)]
    if [[tensor.size for tensor in tensors] for tensors in powers] == [[1], [1]]:
        beta1_power, beta2_power = (tensor.cast("float64").view_all().item() for [tensor] in powers)
        if 0 <= beta1_power <= _MIN_PRECISE_POWER < beta2_power < 1:  # after about 780 steps
            return round(math.log(beta2_power, _BETA2)) - 1, _BETA2
        step_suffix = re.search(r"-(\d+)$", container.path.name)
        if 0 <= max(beta1_power, beta2_power) <= _MIN_PRECISE_POWER and step_suffix:  # after about 83,000
            return int(step_suffix[1]), _BETA2
        if 0 < beta1_power < 1 and 0 < beta2_power < 1:
            exponent = math.log(beta1_power, _BETA1)
            if abs(exponent - round(exponent)) < 0.01 and round(exponent):
                return round(exponent) - 1, round(beta2_power ** (1 / round(exponent)), 5)
    raise build_state_error(
        f"Cannot infer Adam's step from {container.path}. That needs a beta1_power of 0.9 and a beta2_power, and after "
        "83,000 steps a name such as model-100000."
    )
