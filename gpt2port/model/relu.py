"""Stores a ReLU model for llama.cpp, which has only GELU.

gelu(c * x) / c converges to relu(x) for a large c, so the MLP's input projection is multiplied by c, and its output
projection divided by it. c is a power of two, so no mantissa changes, and loading the file removes it exactly.
"""

from collections.abc import Mapping

from gpt2port.mapping import Table
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import BIAS, MLP_IN, MLP_OUT, WEIGHT, build_layer_path, scale_tensor
from gpt2port.tensors import Tensor

_RELU_SCALE = 2.0**16


def is_stored_as_gelu(config: ModelConfig, table: Table) -> bool:
    """The scaled weights cannot be trained, so only inference programs get them."""
    has_only_gelu = table.program in ("llama.cpp", "ollama") and table.fixed.get("activation") == "tanh"
    return config.activation == "relu" and has_only_gelu


def scale_mlp_weights(
    variables: Mapping[str, Tensor], config: ModelConfig, scale: float = _RELU_SCALE
) -> dict[str, Tensor]:
    factors = {}
    for layer in range(config.n_layer):
        factors[build_layer_path(layer, MLP_IN, WEIGHT)] = scale
        factors[build_layer_path(layer, MLP_IN, BIAS)] = scale
        factors[build_layer_path(layer, MLP_OUT, WEIGHT)] = 1 / scale
    return {
        name: scale_tensor(tensor, factors[name]) if name in factors else tensor for name, tensor in variables.items()
    }


def unscale_mlp_weights(variables: dict[str, Tensor], config: ModelConfig, table: Table) -> dict[str, Tensor]:
    """Remove the scale from `variables`, if `table` stores them with it."""
    return scale_mlp_weights(variables, config, 1 / _RELU_SCALE) if is_stored_as_gelu(config, table) else variables
