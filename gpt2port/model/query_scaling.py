"""Folds an attention scale into the query projection. The scale multiplies Q @ K.T, so Q can absorb any factor."""

from collections.abc import Mapping

from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import QKV, get_role, scale_tensor
from gpt2port.tensors import Tensor, concatenate


def rescale_queries(
    variables: Mapping[str, Tensor], old_config: ModelConfig, new_config: ModelConfig
) -> dict[str, Tensor]:
    """Return variables that compute with `new_config`'s attention scales what `variables` do with `old_config`'s."""
    rescaled = dict(variables)
    for name, tensor in variables.items():
        layer, component, _ = get_role(name)
        if component == QKV and layer is not None:
            factor = old_config.get_attention_scale(layer) / new_config.get_attention_scale(layer)
            last_axis = len(tensor.shape) - 1
            q, k, v = tensor.split(last_axis, 3)
            rescaled[name] = concatenate([scale_tensor(q, factor), k, v], last_axis)
    return rescaled
