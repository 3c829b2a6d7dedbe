"""Random weights and ids on which every fault is measurable.

Trained weights are unsuitable: on 124M, a wrong epsilon changes the logits less than rounding does.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch

from gpt2port.introspection.binding import Binding
from gpt2port.introspection.user_model import UserModel
from gpt2port.model import schema
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import build_layer_path, get_role
from gpt2port.tensors import InMemoryTensor, Tensor
from gpt2port.tensors.dtypes import Array

_EMBEDDING_ROWS = 64  # the other rows remain zero pages, which take no memory
_PAD_ATTRIBUTES = ("pad_idx", "pad_id", "pad_index", "pad_token_id", "padding_idx")
_IDS = (5, 41, 17, 58, 3, 29, 12)  # each is below _EMBEDDING_ROWS
_LONG_CHANNEL_COUNT = 64
_UPPER_CHANNEL_SCALE = 0.3  # of the embeddings in the other channels, which only the norms and the LM head read
_POOL_STRIDE = 16  # between the offsets of two matrices in a pool


def list_pad_ids(model: UserModel) -> list[float]:
    """Return the token ids from which `model` may derive a padding mask. Other programs leave that to the caller."""
    has_transformers_config = hasattr(getattr(model.module, "config", None), "to_diff_dict")  # which masks no id
    return model.get_numeric_attributes(*_PAD_ATTRIBUTES, include_configs=not has_transformers_config)


def get_probe_ids(model: UserModel, config: ModelConfig) -> list[int]:
    """Return the ids of the probe sequence. A padding id, which the model may mask, is replaced by the previous id."""
    pad_ids = list_pad_ids(model)
    ids = [token % config.n_vocab for token in model.call.pad_ids(_IDS[: config.n_ctx or None])]
    return [(token - 1) % config.n_vocab if token in pad_ids else token for token in ids]


def build_probe_weights(
    model: UserModel, binding: Binding, config: ModelConfig, scale: float = 1.0, long_length: int | None = None
) -> tuple[dict[str, torch.Tensor], dict[str, Tensor]]:
    """Return values for each bound parameter, as torch tensors and as lazy tensors that share their memory.

    `scale` multiplies all that is added to the residual stream. The matrices are overlapping views of two pools, so
    together they take the memory of about one.

    For a sequence of `long_length` tokens, the layers' matrices are zero outside the first channels of the
    residual stream. Every head and every MLP unit still gets random inputs, and most of each product can be skipped.
    """
    generator = np.random.default_rng(0)

    def sample_noise(shape: Sequence[int], std: float) -> Array:
        values = generator.random(shape, np.float32)
        values -= 0.5
        values *= std * math.sqrt(12)
        return values

    hidden_size = config.n_embd
    max_offset = _POOL_STRIDE * len(model.parameters)
    max_size = max(model.parameters[name].numel() for name in binding.list_parameter_names(build_layer_path(0)))
    pool = sample_noise([max(max_size, hidden_size**2) + max_offset], hidden_size**-0.5)
    scaled_pool, nonzero_count = np.zeros(pool.shape, np.float32), hidden_size**2 + max_offset
    np.multiply(pool[:nonzero_count], scale, out=scaled_pool[:nonzero_count])

    channel_count = min(hidden_size, _LONG_CHANNEL_COUNT) if long_length else hidden_size
    channel_gain = math.sqrt(hidden_size / channel_count)  # preserves the norm of the residual stream

    @functools.cache  # the layers share these copies
    def build_sparse_matrix(shape: tuple[int, ...], axis: int, is_output: bool, index: int) -> Array:
        matrix = np.zeros(shape, np.float32)
        channels = matrix.swapaxes(axis, -1)[..., :channel_count]
        channels[...] = sample_noise(channels.shape, hidden_size**-0.5) * (channel_gain * scale if is_output else 1)
        return matrix

    weights: dict[str, Array] = {}
    for variable, slot in (binding.slots | binding.extra_norms).items():
        role = get_role(variable)
        is_scaled = role.component in (schema.ATTENTION_OUT, schema.MLP_OUT, schema.LM_HEAD)
        for index, name in enumerate(slot.names):
            shape = tuple(model.parameters[name].shape)
            if variable in (schema.TOKEN_EMBEDDING, schema.POSITION_EMBEDDING, schema.LM_HEAD_WEIGHT):
                values = np.zeros(shape, np.float32)
                row_count = long_length if long_length and variable == schema.POSITION_EMBEDDING else _EMBEDDING_ROWS
                rows = (values.swapaxes(-1, -2) if slot.rule.transpose else values)[..., :row_count, :]
                # Rows of different norms distinguish a wrong epsilon from a wrong variance.
                rows[...] = sample_noise(rows.shape, scale * channel_gain) * (
                    1 + sample_noise([rows.shape[-2], 1], 0.4)
                )
                rows[..., channel_count:] *= _UPPER_CHANNEL_SCALE / channel_gain
            elif role.kind == schema.WEIGHT and channel_count < hidden_size and slot.rule.heads is None:
                values = build_sparse_matrix(shape, -2 if slot.rule.transpose == is_scaled else -1, is_scaled, index)
            elif role.kind == schema.WEIGHT:
                offset = _POOL_STRIDE * len(weights)
                values = (scaled_pool if is_scaled else pool)[offset : offset + math.prod(shape)].reshape(shape)
            elif role.kind == schema.NORM_WEIGHT:
                values = 1 + sample_noise(shape, 0.3)
            else:
                values = sample_noise(shape, 0.3 * scale if is_scaled else 0.3)
            weights[name] = values
    for name in binding.extra_linears:  # each becomes the identity, so that the replay can ignore it
        shape = tuple(model.parameters[name].shape)
        is_matrix = math.prod(shape) == hidden_size**2
        weights[name] = (np.eye(hidden_size) if is_matrix else np.zeros(shape)).astype(np.float32).reshape(shape)
    tensors: dict[str, Tensor] = {name: InMemoryTensor(array) for name, array in weights.items()}
    return {name: torch.from_numpy(array) for name, array in weights.items()}, tensors
