"""Channel equalization and permutation, which reduce quantization error. All but the LM head scales are exact.

llama.cpp quantizes weights and activations in blocks of 32 channels that share a scale, so an outlier channel costs
its whole block precision. Outliers are scaled down where possible, and are otherwise grouped into the same blocks.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpt2port.model.schema import ATTENTION_NORM, ATTENTION_OUT, MLP_IN, MLP_NORM, MLP_OUT, QKV
from gpt2port.quantization.layer_weights import BlockWeights, LayerWeights


@dataclass
class ChannelStats:
    mean: Tensor
    variance: Tensor

    @classmethod
    def from_tensor(cls, x: Tensor) -> ChannelStats:
        rows = x.flatten(0, -2)
        mean = rows.mean(0)
        squares = [(chunk - mean).square_().sum(0) for chunk in rows.split(256)]  # a chunk fits the CPU cache
        return cls(mean, torch.stack(squares).sum(0) / len(rows))

    @property
    def mean_square(self) -> Tensor:
        return self.variance + self.mean.square()


def sort_channels(magnitudes: Tensor) -> Tensor:
    """Return the channel indices by descending magnitude, so that in GPTQ small channels compensate for large ones."""
    return magnitudes.argsort(descending=True, stable=True)


def equalize_block(block: BlockWeights, input_stats: dict[str, ChannelStats], permutation: Tensor) -> None:
    """Equalize `block` in place, and apply `permutation` to its residual channels."""
    for norm, linear in ((ATTENTION_NORM, QKV), (MLP_NORM, MLP_IN)):
        _equalize_channels(block[norm], block[linear], input_stats[linear])
        block[norm] = block[norm].permute_outputs(permutation)
        block[linear].weight = block[linear].weight[permutation]

    # Attention is a weighted mean of V, so it commutes with a shift or a scale of V's channels.
    v_size = len(block[ATTENTION_OUT].weight)
    v_projection = LayerWeights(block[QKV].weight[:, -v_size:], block[QKV].bias[-v_size:])
    _equalize_channels(v_projection, block[ATTENTION_OUT], input_stats[ATTENTION_OUT])

    # GELU commutes with a permutation, but not with a scale.
    intermediate_permutation = sort_channels(input_stats[MLP_OUT].variance)
    block[MLP_IN] = block[MLP_IN].permute_outputs(intermediate_permutation)
    block[MLP_OUT].weight = block[MLP_OUT].weight[intermediate_permutation]

    for linear in (ATTENTION_OUT, MLP_OUT):
        block[linear] = block[linear].permute_outputs(permutation)


def compute_lm_head_scales(hidden_stats: ChannelStats, lm_head_stats: ChannelStats, threshold: float) -> Tensor:
    """Return the scales that multiply the LM head's columns and divide the final norm.

    GPT-2's last hidden state has outlier channels hundreds of times the median, with correspondingly small LM head
    columns. A tied embedding changes with the LM head, so a channel is scaled only if that ratio is about `threshold`
    times the median ratio, or more. Those columns remain so small that the first block's input barely changes.
    """
    ratios = hidden_stats.mean_square / lm_head_stats.mean_square.clamp(min=1e-6 * lm_head_stats.mean_square.median())
    excess = torch.nan_to_num(ratios / ratios.median(), nan=0.0, posinf=0.0) / threshold**2
    return (1 + excess) ** 0.25


def _equalize_channels(producer: LayerWeights, consumer: LayerWeights, stats: ChannelStats) -> None:
    """Center the outputs of `producer`, and scale each to the magnitude of the `consumer` weights that read it."""
    producer.bias -= stats.mean
    consumer.bias += stats.mean @ consumer.weight

    scales = (_divide_by_mean(stats.variance.sqrt()) / _divide_by_mean(consumer.weight.norm(dim=1))).sqrt()
    producer.weight /= scales
    producer.bias /= scales
    consumer.weight *= scales[:, None]


def _divide_by_mean(magnitudes: Tensor) -> Tensor:
    # The clamp is for channels that are inactive on the calibration text, but may be active on another.
    return torch.nan_to_num(magnitudes / magnitudes.mean(), nan=1.0).clamp(min=0.05)
