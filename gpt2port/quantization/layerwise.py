"""Quantizes a model layer by layer. Each layer is calibrated on the outputs of the quantized layers before it."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import (
    BIAS,
    FINAL_NORM,
    LM_HEAD_WEIGHT,
    POSITION_EMBEDDING,
    TOKEN_EMBEDDING,
    WEIGHT,
    build_layer_path,
)
from gpt2port.quantization.blockwise_model import BlockwiseModel
from gpt2port.quantization.equalization import ChannelStats, compute_lm_head_scales, equalize_block, sort_channels
from gpt2port.quantization.gptq import factorize_hessian, quantize_matrix
from gpt2port.quantization.layer_weights import (
    BlockWeights,
    LayerWeights,
    Variables,
    get_norm_variables,
    load_block,
    load_norm,
    load_variable,
)
from gpt2port.tensors.torch_bridge import from_torch
from gpt2port.utils.display import ProgressCallback

# Tuned on 124M.
_DAMPING = 0.3
_LM_HEAD_DAMPING = 0.1
_OUTLIER_THRESHOLDS = {"q8_0": 200.0, "q5_0": 100.0}  # a finer block type benefits less from scaling the LM head


def quantize_model(
    checkpoint: Checkpoint, ids: Tensor, block_types: Mapping[str, str], advance: ProgressCallback
) -> Variables:
    """Return all variables of the quantized model, with matrices as [out_features, in_features].

    `ids` is [batch_size, seq_len]. `advance` is called twice per block.
    """
    model = BlockwiseModel(checkpoint)
    input_stats, last_hidden_state = _collect_input_stats(model, checkpoint, ids, advance)
    variables, permutation = _quantize_embeddings_and_lm_head(checkpoint, ids, last_hidden_state, block_types)
    del last_hidden_state

    def quantize_linear(role: str, x: Tensor) -> Tensor:
        # The bias absorbs the error on the mean input, so GPTQ only has to fit the centered input.
        layer, name = block[role], build_layer_path(layer_index, role, WEIGHT)
        mean = x.mean((0, 1))
        x -= mean
        mean_output = layer.bias + mean @ layer.weight
        packed = quantize_matrix(layer.weight, factorize_hessian(x.flatten(0, 1), _DAMPING), block_types[name])
        dequantized = torch.from_numpy(packed.view_all()).T
        variables[name] = packed
        variables[build_layer_path(layer_index, role, BIAS)] = from_torch(mean_output - mean @ dequantized)
        return LayerWeights(dequantized, mean_output).apply_linear(x)

    hidden_states = model.embed_tokens(variables, ids)
    for layer_index, block_stats in enumerate(input_stats):
        block = load_block(checkpoint, layer_index)
        equalize_block(block, block_stats, permutation)
        norms = get_norm_variables(block, layer_index)
        hidden_states = model.run_block(layer_index, norms, hidden_states, quantize_linear)
        variables |= norms
        advance(1)
    return variables


def _collect_input_stats(
    model: BlockwiseModel, checkpoint: Checkpoint, ids: Tensor, advance: ProgressCallback
) -> tuple[list[dict[str, ChannelStats]], Tensor]:
    """Run the unquantized model. Return the input statistics by block and role, and the last hidden state."""
    input_stats: list[dict[str, ChannelStats]] = []

    def record_input(role: str, x: Tensor) -> Tensor:
        input_stats[-1][role] = ChannelStats.from_tensor(x)
        return block[role].apply_linear(x)

    hidden_states = model.embed_tokens(checkpoint.variables, ids)
    for layer_index in range(checkpoint.config.n_layer):
        block: BlockWeights = load_block(checkpoint, layer_index)
        input_stats.append({})
        norms = get_norm_variables(block, layer_index)
        hidden_states = model.run_block(layer_index, norms, hidden_states, record_input)
        advance(1)
    final_norm = load_norm(checkpoint, FINAL_NORM).to_norm_variables(FINAL_NORM)
    return input_stats, model.apply_final_norm(final_norm, hidden_states)


def _quantize_embeddings_and_lm_head(
    checkpoint: Checkpoint, ids: Tensor, last_hidden_state: Tensor, block_types: Mapping[str, str]
) -> tuple[Variables, Tensor]:
    """Return the variables outside the blocks, and the permutation of residual channels that is best for the LM head.

    A tied embedding is quantized as the LM head, where errors cost far more.
    """
    name = TOKEN_EMBEDDING if checkpoint.is_tied else LM_HEAD_WEIGHT
    lm_head, mean = _load_centered(checkpoint, name, ids)  # the mean row adds a constant to all logits
    hidden_stats, lm_head_stats = map(ChannelStats.from_tensor, (last_hidden_state, lm_head[ids]))
    scales = compute_lm_head_scales(hidden_stats, lm_head_stats, _OUTLIER_THRESHOLDS[block_types[name]])
    x = last_hidden_state.flatten(0, 1) / scales
    permutation = sort_channels(ChannelStats.from_tensor(x).mean_square)
    x = x[:, permutation]
    factor = factorize_hessian(x, _LM_HEAD_DAMPING)
    _permute_columns(lm_head.mul_(scales), permutation)
    variables: Variables = {name: quantize_matrix(lm_head.T, factor, block_types[name])}
    del lm_head, x

    if not checkpoint.is_tied:
        embedding, mean = _load_centered(checkpoint, TOKEN_EMBEDDING, ids)
        _permute_columns(embedding, permutation)
        identity = torch.eye(len(permutation))
        variables[TOKEN_EMBEDDING] = quantize_matrix(embedding.T, identity, block_types[TOKEN_EMBEDDING])
    variables[POSITION_EMBEDDING] = from_torch((load_variable(checkpoint, POSITION_EMBEDDING) + mean)[:, permutation])
    norm = load_norm(checkpoint, FINAL_NORM)
    norm = LayerWeights(norm.weight / scales, norm.bias / scales).permute_outputs(permutation)
    return variables | norm.to_norm_variables(FINAL_NORM), permutation


def _load_centered(checkpoint: Checkpoint, name: str, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the matrix `name` minus its mean row over `ids`, and that row.

    A matrix with vocabulary padding is not centered, since its zero rows identify the padding.
    """
    matrix = load_variable(checkpoint, name)
    mean = torch.zeros(matrix.shape[1]) if checkpoint.n_tokens < len(matrix) else matrix[ids].mean((0, 1))
    return matrix.sub_(mean), mean


def _permute_columns(matrix: Tensor, permutation: Tensor) -> None:
    """Permute in place, since `matrix` may be a third of the model."""
    for rows in matrix.split(1024):
        rows.copy_(rows[:, permutation])
