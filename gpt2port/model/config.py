"""A model's hyperparameters: everything apart from the weights that determines its logits."""

import math
from dataclasses import Field, dataclass, field, fields
from typing import Any

from gpt2port.mapping.config_keys import are_scales_equal

DEFAULT_EPSILON = 1e-5
ACTIVATION_LABELS = {"tanh": "tanh GELU", "exact": "exact GELU", "relu": "ReLU", "silu": "SiLU"}  # for messages
ACTIVATIONS = tuple(ACTIVATION_LABELS)
DROPOUT_KEYS = ("drop_emb", "drop_att", "drop_ff")
DEFAULT_DROPOUT = 0.1

# Field name -> its key in GPTModel's `cfg` dict.
CFG_KEYS = {
    "n_vocab": "vocab_size",
    "n_ctx": "context_length",
    "n_embd": "emb_dim",
    "n_head": "n_heads",
    "n_layer": "n_layers",
    "n_inner": "inner_dim",
    "n_out": "num_classes",
    "activation": "activation",
    "epsilon": "norm_eps",
    "attention_scales": "attention_scales",
}
REQUIRED_SIZES = ("n_vocab", "n_ctx", "n_embd", "n_head", "n_layer")


@dataclass(frozen=True)
class ModelConfig:
    """The names follow OpenAI's hparams.json. Every field and public property is a key of the JSON reports."""

    n_vocab: int  # vocab_size
    n_ctx: int  # context_length, max_position_embeddings
    n_embd: int  # hidden_size
    n_head: int | None  # num_attention_heads; no tensor shape implies it, so it is None until it is read or measured
    n_layer: int  # num_hidden_layers
    n_inner: int  # intermediate_size of the MLP
    n_out: int  # the LM head's row count: vocab_size, or a classifier's num_labels
    activation: str = "tanh"
    epsilon: float = DEFAULT_EPSILON  # layer_norm_eps
    # Each layer's factor of Q @ K.T. None denotes the default, 1 / sqrt(head_dim).
    attention_scales: tuple[float, ...] | None = field(default=None, hash=False)
    # Implied by n_out != n_vocab. A model with one label per token id is a classifier only if its file says so.
    is_classifier: bool = False

    def __post_init__(self) -> None:
        """Normalize default scales to None, so that two configs of the same model are equal."""
        object.__setattr__(self, "is_classifier", bool(self.is_classifier) or self.n_out != self.n_vocab)
        if self.attention_scales is not None:
            scales = tuple(map(float, self.attention_scales))
            is_default = self.n_head and are_scales_equal(scales, [self._compute_default_scale()] * self.n_layer)
            object.__setattr__(self, "attention_scales", None if is_default else scales)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ModelConfig) and type(other) is type(self) and not self.find_differences(other)

    def find_differences(self, other: ModelConfig) -> dict[str, tuple[Any, Any]]:
        """Return both values of each field that differs. Scales are compared at float32 precision."""
        pairs = {field.name: (getattr(self, field.name), getattr(other, field.name)) for field in fields(self)}
        if are_scales_equal(self.attention_scales or (), other.attention_scales or ()):
            del pairs["attention_scales"]
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def get_head_dim(self) -> int:
        assert self.n_head, "head_dim requires n_head"
        return self.n_embd // self.n_head

    def _compute_default_scale(self) -> float:
        return 1 / math.sqrt(self.get_head_dim())

    def get_attention_scale(self, layer: int) -> float:
        return self.attention_scales[layer] if self.attention_scales else self._compute_default_scale()

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that are known, for the shapes and placeholders of tables."""
        return {f.name: value for f in fields(self) if is_size_field(f) and (value := getattr(self, f.name))}

    def to_gptmodel_cfg(self, *, qkv_bias: bool = True) -> dict[str, Any]:
        """Return GPTModel's `cfg` dict, without the optional keys that have their default."""
        cfg = {CFG_KEYS[name]: getattr(self, name) for name in REQUIRED_SIZES}
        cfg |= {"drop_rate": DEFAULT_DROPOUT, "qkv_bias": qkv_bias}
        for name, default in get_default_values(self.n_vocab, self.n_embd).items():
            if name in CFG_KEYS and (getattr(self, name) != default or (name == "n_out" and self.is_classifier)):
                cfg[CFG_KEYS[name]] = getattr(self, name)
        return cfg


def is_size_field(config_field: Field[Any]) -> bool:
    """Return whether a config's field is a size, which every integer field is."""
    return config_field.type in (int, int | None)


def get_default_values(vocab_size: int, hidden_size: int) -> dict[str, Any]:
    """Return GPT-2's values of the fields that a `cfg` dict or a report may omit."""
    sizes = {"n_inner": 4 * hidden_size, "n_out": vocab_size}
    return sizes | {"activation": "tanh", "epsilon": DEFAULT_EPSILON, "attention_scales": None, "is_classifier": False}


def list_head_counts(hidden_size: int) -> list[int]:
    return [count for count in range(1, hidden_size + 1) if hidden_size % count == 0]
