"""Runs the bundled GPTModel one block at a time, so that calibration holds only one block's weights."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import POSITION_EMBEDDING, TOKEN_EMBEDDING, WEIGHT, build_layer_path
from gpt2port.quantization.layer_weights import LINEAR_ROLES, Variables
from gpt2port.runtime.model import Operations
from gpt2port.runtime.model_builder import build_meta_model, build_model_cfg, get_parameter_slots
from gpt2port.tensors.torch_bridge import materialize_tensors

type LinearCallback = Callable[[str, Tensor], Tensor]  # (role, input) -> output


class BlockwiseModel:
    """A GPTModel on the meta device. Each method loads `variables` into it for the duration of the call."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._model = build_meta_model(build_model_cfg(checkpoint))
        self._slots = get_parameter_slots(checkpoint)

    def embed_tokens(self, variables: Variables, ids: Tensor) -> Tensor:
        with self._load_variables({name: variables[name] for name in (TOKEN_EMBEDDING, POSITION_EMBEDDING)}):
            return self._model.embed_tokens(ids, torch.arange(ids.shape[1]))

    def run_block(self, layer_index: int, variables: Variables, x: Tensor, apply_linear: LinearCallback) -> Tensor:
        """Run `Block.forward`. `apply_linear` replaces its linear layers, so `variables` need not include them."""
        roles = {
            self._model.get_submodule(name.removesuffix(".weight")): role
            for role in LINEAR_ROLES
            for name in self._slots[build_layer_path(layer_index, role, WEIGHT)].names
        }
        with self._load_variables(variables):
            return self._model.trf_blocks[layer_index](x, _CallbackOperations(roles, apply_linear))

    def apply_final_norm(self, variables: Variables, x: Tensor) -> Tensor:
        with self._load_variables(variables):
            return self._model.final_norm(x)

    @contextmanager
    def _load_variables(self, variables: Variables) -> Iterator[None]:
        state_dict: Variables = {}
        for name, variable in variables.items():
            state_dict |= self._slots[name].to_stored_tensors(variable.cast("float32"))
        self._model.load_state_dict(materialize_tensors(state_dict, "cpu"), strict=False, assign=True)
        yield
        self._model.to("meta")


class _CallbackOperations(Operations):
    def __init__(self, roles: dict[nn.Module, str], callback: LinearCallback) -> None:
        self.roles = roles
        self.callback = callback

    def apply_linear(self, layer: nn.Module, x: Tensor, activation: nn.Module | None = None) -> Tensor:
        output = self.callback(self.roles[layer], x)
        if activation is not None:
            for sequence in output:  # in place, since this is the largest tensor of the forward pass
                sequence.copy_(activation(sequence))
        return output

    def apply_linear_group(self, layers: tuple[nn.Module, ...], x: Tensor) -> Sequence[Tensor]:
        """Call back once, since the layers of a group are one fused matrix in the schema."""
        return self.apply_linear(layers[0], x).split([layer.out_features for layer in layers], dim=-1)
