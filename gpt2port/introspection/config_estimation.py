"""Estimates a model's hyperparameters: before the replay from its attributes, and afterwards from the steps."""

from collections.abc import Sequence
from dataclasses import replace

from gpt2port.introspection.attention_variants import AttentionVariant, are_scales_close
from gpt2port.introspection.binding import ATTENTION, MLP
from gpt2port.introspection.faults import Step
from gpt2port.introspection.stage_variants import ActivationVariant, NormVariant
from gpt2port.introspection.user_model import UserModel
from gpt2port.model.config import ACTIVATIONS, ModelConfig, list_head_counts
from gpt2port.model.schema import FINAL_NORM, build_layer_path, split_layer_index

EPSILON_ATTRIBUTES = ("eps", "epsilon", "variance_epsilon")
_HEAD_COUNT_ATTRIBUTES = ("n_head", "n_heads", "num_heads", "nhead", "heads", "num_attention_heads")
_DEFAULT_HEAD_DIM = 64


def guess_config(model: UserModel, sizes: ModelConfig, likely: ModelConfig | None) -> ModelConfig:
    """Return `sizes` with the head count, activation and epsilon that the replay tries first."""
    defaults = likely if likely and likely.n_embd == sizes.n_embd else sizes
    head_counts = list_head_counts(sizes.n_embd)
    default_n_head = min(head_counts, key=lambda n_head: abs(sizes.n_embd / n_head - _DEFAULT_HEAD_DIM))
    n_head = get_declared_head_count(model, sizes) or defaults.n_head or default_n_head
    # With sinusoidal positions, which are large, no traced value may depend on epsilon. This guess is then final.
    epsilons = [epsilon for epsilon in model.get_numeric_attributes(*EPSILON_ATTRIBUTES) if epsilon > 0]
    epsilon = epsilons[0] if len(epsilons) == 1 else defaults.epsilon
    return replace(sizes, n_head=n_head, activation=defaults.activation, epsilon=epsilon)


def get_declared_head_count(model: UserModel, config: ModelConfig) -> int | None:
    valid_counts = list_head_counts(config.n_embd)
    counts = [int(count) for count in model.get_numeric_attributes(*_HEAD_COUNT_ATTRIBUTES) if count in valid_counts]
    return counts[0] if len(counts) == 1 else None


def derive_config(config: ModelConfig, steps: Sequence[Step]) -> ModelConfig:
    """Return `config` with the values of the first step of each kind. Only attention scales may vary by layer."""
    scales: dict[int | None, float | None] = {}
    config = replace(config, attention_scales=None)
    for stage, variant in reversed(steps):
        if isinstance(variant, NormVariant):
            config = replace(config, epsilon=variant.epsilon)
        elif isinstance(variant, AttentionVariant):
            config = replace(config, n_head=variant.n_head)
            scales[split_layer_index(stage)[0]] = variant.scale
        elif isinstance(variant, ActivationVariant) and variant.name in ACTIVATIONS:
            config = replace(config, activation=variant.name)
    layers = range(config.n_layer)
    measured = tuple(scales.get(layer) or config.get_attention_scale(layer) for layer in layers)
    for first in (config.get_attention_scale(0), measured[0]):  # prefer a formula that a config file can express
        for exact in ((first,) * config.n_layer, tuple(first / (layer + 1) for layer in layers)):
            if are_scales_close(measured, exact):
                return replace(config, attention_scales=exact)
    return replace(config, attention_scales=measured)


def build_steps(config: ModelConfig) -> list[Step]:
    """Return steps from which `derive_config` gives `config`."""
    steps = [Step(FINAL_NORM, NormVariant(config.epsilon))]
    for layer in range(config.n_layer):
        attention = AttentionVariant(config.n_head or 1, scale=config.get_attention_scale(layer))
        steps.append(Step(build_layer_path(layer, ATTENTION), attention))
        steps.append(Step(build_layer_path(layer, MLP), ActivationVariant(config.activation)))
    return steps
