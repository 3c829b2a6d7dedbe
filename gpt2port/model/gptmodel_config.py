"""The config of the bundled GPTModel, and the validation of the `cfg` dict from which users build it."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import Field, dataclass, fields
from typing import Any, Self

from gpt2port.errors import InvalidConfigError
from gpt2port.model.config import (
    ACTIVATIONS,
    CFG_KEYS,
    DROPOUT_KEYS,
    REQUIRED_SIZES,
    ModelConfig,
    get_default_values,
    is_size_field,
)
from gpt2port.utils.arguments import validate_float, validate_integer

_REQUIRED_KEYS = (*(CFG_KEYS[name] for name in REQUIRED_SIZES), "drop_rate", "qkv_bias")
_REQUIRED_KEYS_ADVICE = f"Give a dict with {', '.join(_REQUIRED_KEYS)}."


@dataclass(frozen=True, kw_only=True, eq=False)
class GPTModelConfig(ModelConfig):
    """Adds the options that only GPTModel has. Each added field has the name of its `cfg` key."""

    n_head: int
    qkv_bias: bool
    head_bias: bool
    tie_head: bool
    drop_emb: float
    drop_att: float
    drop_ff: float
    n_tokens: int  # higher ids are vocabulary padding, and are never generated

    @classmethod
    def from_cfg(cls, cfg: Mapping[str, Any]) -> Self:
        keys = {field: CFG_KEYS.get(field.name, field.name) for field in fields(cls) if field.name != "is_classifier"}
        return cls(**validate_cfg(cfg, keys))

    def to_cfg(self) -> dict[str, Any]:
        """Invert `from_cfg`, omitting the optional keys that have their default."""
        cfg = self.to_gptmodel_cfg(qkv_bias=self.qkv_bias) | {"drop_rate": self.drop_ff}
        defaults = _get_option_defaults(self.n_vocab, self.is_classifier) | dict.fromkeys(DROPOUT_KEYS, self.drop_ff)
        return cfg | {key: getattr(self, key) for key, default in defaults.items() if getattr(self, key) != default}


def validate_cfg(cfg: Mapping[str, Any], keys_by_field: Mapping[Field[Any], str]) -> dict[str, Any]:
    """Return the value of each config field from a user's `cfg`, in which a key whose value is None is unset."""
    if not isinstance(cfg, Mapping):
        raise InvalidConfigError(f"cfg is a {type(cfg).__name__}.", _REQUIRED_KEYS_ADVICE)
    cfg = {key: value for key, value in cfg.items() if value is not None}
    _validate_keys(set(cfg), known_keys={*keys_by_field.values(), "drop_rate"})

    values = {}
    for field, key in keys_by_field.items():
        if field.name in DROPOUT_KEYS and key not in cfg:
            key = "drop_rate"
        if key in cfg:
            values[field.name] = _validate_value(field, f'cfg["{key}"]', cfg[key])
    is_classifier = "n_out" in values
    defaults = get_default_values(values["n_vocab"], values["n_embd"]) | {"is_classifier": is_classifier}
    values = defaults | _get_option_defaults(values["n_vocab"], is_classifier) | values
    _validate_consistency(values)
    return values


def _get_option_defaults(vocab_size: int, is_classifier: bool) -> dict[str, Any]:
    return {"tie_head": False, "head_bias": is_classifier, "n_tokens": vocab_size}


def _validate_keys(keys: set[str], known_keys: set[str]) -> None:
    """Users keep their own entries in `cfg`, so an unknown key is an error only if it looks like a typo."""
    for key in sorted(map(str, keys - known_keys)):
        if close_matches := difflib.get_close_matches(key, known_keys - keys, n=1, cutoff=0.85):
            raise InvalidConfigError(f'cfg has the unknown key "{key}".', f'Did you mean "{close_matches[0]}"?')
    missing_keys = set(_REQUIRED_KEYS) - keys
    if keys.issuperset(DROPOUT_KEYS):
        missing_keys.discard("drop_rate")
    if missing_keys:
        raise InvalidConfigError(f"cfg lacks {', '.join(sorted(missing_keys))}.", _REQUIRED_KEYS_ADVICE)


def _validate_value(field: Field[Any], label: str, value: object) -> Any:
    if is_size_field(field):
        return validate_integer(label, value, minimum=1)
    if field.name in DROPOUT_KEYS:
        return validate_float(label, value, lambda rate: 0 <= rate <= 1, "from 0 to 1")
    if field.type is float:
        return _validate_positive(label, value)
    if field.name == "activation":
        if value in ACTIVATIONS:
            return value
        advice = 'Give "tanh" (GPT-2\'s GELU), "exact", "relu" or "silu".'
    elif field.name == "attention_scales":
        if isinstance(value, list | tuple):
            return tuple(_validate_positive(label, scale) for scale in value)
        advice = "Give a list with a number for each layer."
    else:
        assert field.type is bool, f"{field.name} has no validator"
        if value in (True, False):
            return bool(value)
        advice = "Give True or False."
    raise InvalidConfigError(f"{label} is {value!r}.", advice)


def _validate_positive(label: str, value: object) -> float:
    return validate_float(label, value, lambda number: 0 < number < math.inf, "above 0")


def _validate_consistency(values: Mapping[str, Any]) -> None:
    if values["is_classifier"] and values["tie_head"]:
        raise InvalidConfigError(
            "A classifier's head cannot be tied to the token embedding.", 'Omit cfg["tie_head"] or cfg["num_classes"].'
        )
    if values["n_embd"] % values["n_head"]:
        raise InvalidConfigError(
            f"emb_dim={values['n_embd']} must be divisible by n_heads={values['n_head']}.",
            'Make cfg["n_heads"] a divisor of cfg["emb_dim"].',
        )
    if (scales := values["attention_scales"]) is not None and len(scales) != values["n_layer"]:
        raise InvalidConfigError(
            f'cfg["attention_scales"] has {len(scales)} numbers for {values["n_layer"]} layers.',
            "Give one for each layer.",
        )
    if values["n_tokens"] > values["n_vocab"]:
        raise InvalidConfigError(
            f'cfg["n_tokens"] is {values["n_tokens"]}, but the embedding has {values["n_vocab"]} rows.',
            'Give at most cfg["vocab_size"].',
        )
