"""The error for optimizer state that cannot be converted, although the weights can."""

from gpt2port.errors import OptimizerStateError
from gpt2port.model.adam import get_omit_optimizer_advice


def build_state_error(cause: str) -> OptimizerStateError:
    return OptimizerStateError(cause, get_omit_optimizer_advice())
