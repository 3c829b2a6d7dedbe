"""Mutable float32 copies of a checkpoint's weights, by role."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2port import tensors
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import (
    ATTENTION_NORM,
    ATTENTION_OUT,
    BIAS,
    MLP_IN,
    MLP_NORM,
    MLP_OUT,
    NORM_WEIGHT,
    QKV,
    WEIGHT,
    build_layer_path,
)
from gpt2port.runtime.linear import matmul
from gpt2port.tensors.torch_bridge import from_torch

LINEAR_ROLES = (QKV, ATTENTION_OUT, MLP_IN, MLP_OUT)
NORM_ROLES = (ATTENTION_NORM, MLP_NORM)

type Variables = dict[str, tensors.Tensor]
type BlockWeights = dict[str, LayerWeights]  # by role


@dataclass
class LayerWeights:
    weight: Tensor  # [hidden_size] for a norm, [in_features, out_features] for a linear layer
    bias: Tensor

    def apply_linear(self, x: Tensor) -> Tensor:
        return matmul(x, self.weight).add_(self.bias)

    def permute_outputs(self, permutation: Tensor) -> LayerWeights:
        return LayerWeights(self.weight[..., permutation], self.bias[permutation])

    def to_norm_variables(self, prefix: str) -> Variables:
        return {f"{prefix}/{NORM_WEIGHT}": from_torch(self.weight), f"{prefix}/{BIAS}": from_torch(self.bias)}


def load_variable(checkpoint: Checkpoint, name: str) -> Tensor:
    return torch.from_numpy(checkpoint.variables[name].cast("float32").to_numpy())


def load_norm(checkpoint: Checkpoint, prefix: str) -> LayerWeights:
    return _load_bias(checkpoint, prefix, load_variable(checkpoint, f"{prefix}/{NORM_WEIGHT}"))


def load_block(checkpoint: Checkpoint, layer_index: int) -> BlockWeights:
    block = {role: load_norm(checkpoint, build_layer_path(layer_index, role)) for role in NORM_ROLES}
    for role in LINEAR_ROLES:
        weight = load_variable(checkpoint, build_layer_path(layer_index, role, WEIGHT))[0]
        block[role] = _load_bias(checkpoint, build_layer_path(layer_index, role), weight)
    return block


def get_norm_variables(block: BlockWeights, layer_index: int) -> Variables:
    norms = [block[role].to_norm_variables(build_layer_path(layer_index, role)) for role in NORM_ROLES]
    return {name: variable for norm in norms for name, variable in norm.items()}


def _load_bias(checkpoint: Checkpoint, prefix: str, weight: Tensor) -> LayerWeights:
    """Return `weight` with the bias of the layer `prefix`, which is zero if the checkpoint has none."""
    name = f"{prefix}/{BIAS}"
    bias = load_variable(checkpoint, name) if name in checkpoint.variables else torch.zeros(weight.shape[-1])
    return LayerWeights(weight, bias)
