"""Variants of the norm, the activation and the scale factors. Each computes its stage and reports its faults."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from gpt2port.introspection.faults import Fault
from gpt2port.model import reference
from gpt2port.model.config import ACTIVATION_LABELS, ACTIVATIONS, DEFAULT_EPSILON, ModelConfig
from gpt2port.options import GELU_FORMS
from gpt2port.tensors.dtypes import Array

SIGMOID_GELU_FACTOR = 1.702  # sigmoid GELU is x * sigmoid(SIGMOID_GELU_FACTOR * x)
WRONG_EPSILON = "wrong_epsilon"
RMS_NORM = Fault("rms_norm", "mean not subtracted", "That is RMSNorm. GPT-2 uses LayerNorm.")
_UNBIASED_VARIANCE = Fault("unbiased_variance", "unbiased variance", "Divide by n, not n - 1: var(unbiased=False).")
_EPSILON_OUTSIDE = Fault("epsilon_outside_sqrt", "epsilon outside the root", "Use sqrt(var + eps), not std + eps.")
_WEIGHT_PLUS_ONE = Fault("norm_weight_plus_one", "1 added to the norm weight", "Multiply by weight, not 1 + weight.")
_MAX_TOLERATED_EPSILON = 1.001 * DEFAULT_EPSILON  # frameworks default to 1e-5, 1e-6 or 1e-12


def count_differing_fields(first: Any, second: Any) -> int:
    return sum(value != vars(second)[name] for name, value in vars(first).items())


@dataclass(frozen=True)
class NormVariant:
    epsilon: float
    is_unbiased: bool = False  # the variance is divided by n - 1
    has_epsilon_outside: bool = False  # epsilon is added to the standard deviation, not to the variance
    subtracts_mean: bool = True
    adds_one_to_weight: bool = False

    def __call__(self, x: Array) -> Array:
        """Normalize `x` [T, C], without the weight and the bias."""
        if self.subtracts_mean:
            x = x - x.mean(-1, keepdims=True)
        variance = np.square(x).sum(-1, keepdims=True) / (x.shape[-1] - self.is_unbiased)
        return x / (np.sqrt(variance) + self.epsilon if self.has_epsilon_outside else np.sqrt(variance + self.epsilon))

    def list_alternatives(self, likely_epsilons: Sequence[float]) -> list[Self]:
        """Return every variant, sorted by similarity to this one."""
        epsilons = [self.epsilon, *likely_epsilons, *(10.0**-exponent for exponent in range(1, 13))]
        switches = list(itertools.product((False, True), repeat=4))
        variants = [type(self)(epsilon, *flags) for epsilon in epsilons for flags in switches]
        return sorted(variants, key=partial(count_differing_fields, self))

    def list_factories(self) -> list[Callable[[float], Self]]:
        """Return functions from an epsilon to a variant like this one."""
        return [
            lambda epsilon: replace(self, epsilon=epsilon, is_unbiased=False),
            lambda epsilon: replace(self, epsilon=epsilon, is_unbiased=True),
        ]

    def find_faults(self, config: ModelConfig, layer: int) -> list[Fault]:
        advice = f"It is {self.epsilon:g}, and these weights need {config.epsilon:g}."
        is_tolerated = max(self.epsilon, config.epsilon) <= _MAX_TOLERATED_EPSILON
        wrong_epsilon = Fault(WRONG_EPSILON, "wrong epsilon", advice, is_tolerated)
        conditions = {
            _UNBIASED_VARIANCE: self.is_unbiased,
            _EPSILON_OUTSIDE: self.has_epsilon_outside,
            wrong_epsilon: not math.isclose(self.epsilon, config.epsilon, rel_tol=1e-3),
            RMS_NORM: not self.subtracts_mean,
            _WEIGHT_PLUS_ONE: self.adds_one_to_weight,
        }
        return [fault for fault, applies in conditions.items() if applies]


def _apply_tanh_gelu(x: Array, factor: float = math.sqrt(2 / math.pi), cubic: float = 0.044715) -> Array:
    return np.multiply(0.5 * x, 1 + np.tanh(factor * (x + cubic * x * x * x)))


def _apply_elu(x: Array, alpha: float = 1.0) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _apply_swish(x: Array, factor: float) -> Array:
    return reference.apply_activation(factor * x, "silu") / factor


# By name, the label in reports and the function.
_ACTIVATIONS: dict[str, tuple[str, Callable[[Array], Array]]] = {
    **{
        name: (label, partial(reference.apply_activation, activation=name)) for name, label in ACTIVATION_LABELS.items()
    },
    "sigmoid_gelu": ("sigmoid GELU", partial(_apply_swish, factor=SIGMOID_GELU_FACTOR)),
    "identity": ("no activation", lambda x: x),
    "squared_relu": ("squared ReLU", lambda x: np.square(np.maximum(x, 0))),
    "elu": ("ELU", _apply_elu),
    "selu": ("SELU", lambda x: 1.050701 * _apply_elu(x, 1.6732632)),
    "plain_tanh": ("tanh as the activation", np.tanh),
    "sigmoid": ("sigmoid as the activation", lambda x: (1 + np.tanh(x / 2)) / 2),
    "softplus": ("softplus", lambda x: np.logaddexp(x, 0)),
    "mish": ("Mish", lambda x: x * np.tanh(np.logaddexp(x, 0))),
    "hard_swish": ("hard swish", lambda x: x * np.clip(x + 3, 0, 6) / 6),
}
# The same for activations with a constant, which is measured.
_PARAMETRIC_ACTIVATIONS: dict[str, tuple[str, Callable[[Array, float], Array]]] = {
    "leaky_relu": ("leaky ReLU with the slope", lambda x, slope: np.where(x > 0, x, slope * x)),
    "gelu_cubic_coefficient": ("GELU with the cubic coefficient", lambda x, cubic: _apply_tanh_gelu(x, cubic=cubic)),
    "gelu_tanh_factor": ("GELU whose sqrt(2 / pi) is the constant", _apply_tanh_gelu),
    "swish": ("swish with the factor", _apply_swish),
}
_TORCH_MODULES = {"tanh": 'nn.GELU(approximate="tanh")', "exact": "nn.GELU()", "relu": "nn.ReLU()", "silu": "nn.SiLU()"}


@dataclass(frozen=True)
class ActivationVariant:
    name: str
    constant: float | None = None

    def __call__(self, x: Array) -> Array:
        if self.constant is None:
            return _ACTIVATIONS[self.name][1](x)
        return _PARAMETRIC_ACTIVATIONS[self.name][1](x, self.constant)

    @property
    def code(self) -> str:
        return f"activation_{self.name}_gelu" if self.name in GELU_FORMS else f"activation_{self.name}"

    def list_factories(self) -> list[Callable[[float], ActivationVariant]]:
        return _ACTIVATION_FACTORIES

    def find_faults(self, config: ModelConfig, layer: int) -> list[Fault]:
        if self.name == config.activation:
            return []
        label, _ = (_ACTIVATIONS | _PARAMETRIC_ACTIVATIONS)[self.name]
        label += "" if self.constant is None else f" {self.constant:g}"
        advice = f"These weights need {ACTIVATION_LABELS[config.activation]}: {_TORCH_MODULES[config.activation]}."
        return [Fault(self.code, label, advice, self.name in GELU_FORMS and config.activation in GELU_FORMS)]


_ACTIVATION_FACTORIES: list[Any] = [partial(ActivationVariant, name) for name in _PARAMETRIC_ACTIVATIONS]
ALL_ACTIVATIONS = [ActivationVariant(name) for name in _ACTIVATIONS]
CONFIG_ACTIVATIONS = [ActivationVariant(name) for name in ACTIVATIONS]


@dataclass(frozen=True)
class OutputScale:
    """A factor on the logits, or on a sublayer's output before the residual is added."""

    factor: float
    is_logits: bool = False

    def find_faults(self, config: ModelConfig, layer: int) -> list[Fault]:
        if self.is_logits:
            return [Fault("scaled_logits", "scaled logits", f"Do not multiply them by {self.factor:.4g}.")]
        advice = f"Do not multiply the sublayer's output by {self.factor:.4g}."
        return [Fault("scaled_residual_branch", "scaled residual branch", advice)]
