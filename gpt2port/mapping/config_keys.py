"""Translates a config between a layout's keys and the canonical names, such as `n_positions` and `n_ctx`."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpt2port.errors import InvalidConfigError, UnsupportedModelError
from gpt2port.mapping.table import ConfigSection
from gpt2port.utils.arguments import format_option

_MAX_NESTING_DEPTH = 3  # as in checkpoint["hyper_parameters"]["config"]["model"]
_MAX_DICTS_PER_LEVEL = 1000
_CONFIG_STEMS = ("config", "model_config", "model_args", "train_config", "args", "hparams", "params")
_CONFIG_SUFFIXES = (".json", ".yaml", ".yml", ".toml")

# The flags divide the attention scale by sqrt(head_dim), and by the layer index + 1.
DEFAULT_SCALE_FLAGS = {"scale_by_width": True, "scale_by_layer": False}
SCALE_KEYS = ("attention_scales", "attention_scale", "scale_divisor", *DEFAULT_SCALE_FLAGS)


def list_config_file_names(weights_stem: str) -> list[str]:
    """Return the names under which a training script may have saved its config as a sidecar file."""
    stems = dict.fromkeys([*_CONFIG_STEMS, weights_stem, f"{weights_stem}_config"])
    return [stem + suffix for stem in stems for suffix in _CONFIG_SUFFIXES]


def read_config(section: ConfigSection, document: Mapping[str, Any], origin: object) -> dict[str, Any]:
    """Return the values of `document` by canonical name. Null is unset, as is a size of 0, which some tools write."""
    for key, expected in (section.requires | section.assumes).items():
        if document.get(key) is not None and repr(document[key]) != repr(expected):
            raise UnsupportedModelError(
                f"{origin} sets {key} to {document[key]!r:.60}, where GPT-2 has {expected!r}.",
                "That is another architecture, which gpt2port cannot convert.",
            )
    document = {**document, **{key: document[alias] for alias, key in section.aliases.items() if alias in document}}
    values = {}
    for name, layout_keys in section.keys.items():
        value = document.get(layout_keys[0])
        if name in section.size_names and (match := re.fullmatch(r"([0-9]{1,18})(\.0)?", str(value))):
            value = int(match[1]) or None  # some JSON writers turn 12 into 12.0 or "12"
        if name == "activation" and value is not None and section.activations:
            value = _parse_activation(str(value), section, origin)
        if value is not None:
            values[name] = value
    return values


def write_config(
    section: ConfigSection, values: Mapping[str, Any], source_entries: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a config with `values` under the layout's keys, and the `source_entries` that the layout keeps."""
    values = dict(values)
    if values.get("attention_scales"):
        values |= find_scale_flags(section, values) or {}
    activation = values.get("activation")
    if layout_names := [name for name, canonical in section.activations.items() if canonical == activation]:
        values["activation"] = layout_names[0]
    translated = {key: values[name] for name, keys in section.keys.items() if name in values for key in keys}
    kept = {key: source_entries[key] for key in section.kept_keys if key in source_entries}
    unknown = get_unknown_entries(section, source_entries) if section.keeps_unknown else {}
    return section.requires | section.constants | translated | kept | unknown


def resolve_attention_scales(
    values: Mapping[str, Any], sizes: Mapping[str, int], origin: object
) -> tuple[float, ...] | None:
    """Return each layer's attention scale from the SCALE_KEYS in `values`, or None for 1 / sqrt(head_dim)."""
    layer_count = sizes["n_layer"]
    for flag in DEFAULT_SCALE_FLAGS:
        if values.get(flag, False) not in (True, False):
            raise InvalidConfigError(f"{origin} sets {flag} to {values[flag]!r:.60}.", "Give true or false.")
    flags = {flag: bool(values.get(flag, default)) for flag, default in DEFAULT_SCALE_FLAGS.items()}
    if values.get("attention_scales") is not None:
        scales, flags = values["attention_scales"], DEFAULT_SCALE_FLAGS  # explicit scales override the flags
    elif "attention_scale" in values:
        scales = [values["attention_scale"]] * layer_count
    elif flags["scale_by_width"] and (divisor := _get_custom_divisor(values, sizes)):
        scales = [1 / divisor if type(divisor) in (int, float) else divisor] * layer_count
    elif flags == DEFAULT_SCALE_FLAGS:
        return None
    elif not flags["scale_by_width"]:
        scales = [1.0] * layer_count
    elif "n_head" in sizes:
        scales = [1 / math.sqrt(sizes["n_embd"] / sizes["n_head"])] * layer_count
    else:
        raise InvalidConfigError(
            f"{origin} scales attention by layer, but states no head count.", f"Give {format_option('n_head')}."
        )

    has_one_per_layer = isinstance(scales, list | tuple) and len(scales) == layer_count
    if not (has_one_per_layer and all(type(scale) in (int, float) and 0 < scale < math.inf for scale in scales)):
        raise InvalidConfigError(
            f"{origin} gives the attention scales {scales!r:.60}.",
            f"Give a number above 0 for each of the {layer_count} layers.",
        )
    return tuple(scale / (layer + 1 if flags["scale_by_layer"] else 1) for layer, scale in enumerate(scales))


def _get_custom_divisor(values: Mapping[str, Any], sizes: Mapping[str, int]) -> Any:
    """Return `scale_divisor` unless it is sqrt(head_dim), which -1 also denotes."""
    divisor = values.get("scale_divisor", -1)
    return None if divisor in (-1, math.sqrt(sizes["n_embd"] / sizes.get("n_head", 1))) else divisor


def find_scale_flags(section: ConfigSection, config: Mapping[str, Any]) -> dict[str, bool] | None:
    """Return the layout's flag values that produce `config`'s attention scales; None if none do or are needed."""
    flag_names = [flag for flag in DEFAULT_SCALE_FLAGS if flag in section.keys]
    for values in itertools.product([False, True], repeat=len(flag_names)):
        flags = dict(zip(flag_names, values, strict=True))
        if config["attention_scales"] and (scales := resolve_attention_scales(flags, config, "The model")):
            if are_scales_equal(scales, config["attention_scales"]):
                return flags
    return None


def are_scales_equal(first: Sequence[float], second: Sequence[float]) -> bool:
    """Compare at float32 precision."""
    return len(first) == len(second) and all(
        math.isclose(a, b, rel_tol=2**-23) for a, b in zip(first, second, strict=True)
    )


def get_unknown_entries(section: ConfigSection, document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries of `document` that the table does not write, and that remain valid after a conversion."""
    known_keys = {*section.requires, *section.constants, *section.aliases, *section.stale_keys}
    known_keys.update(*section.keys.values())
    return {key: value for key, value in document.items() if key not in known_keys}


def iter_nested_dicts(document: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield `document` and its nested dicts, breadth first, each with its key path."""
    level: list[tuple[str, Any]] = [("", document)]
    for _ in range(_MAX_NESTING_DEPTH + 1):
        yield from level
        level = [
            (f"{key_path}.{key}".lstrip("."), value)
            for key_path, parent in level
            for key, value in parent.items()
            if isinstance(key, str) and isinstance(value, dict)
        ][:_MAX_DICTS_PER_LEVEL]


def _parse_activation(name: str, section: ConfigSection, origin: object) -> str | None:
    """Return the canonical name, or None if the table maps `name` to "", which denotes either form of GELU."""
    activation = section.activations.get(name, section.activations.get(name.lower()))
    if activation is None:
        raise UnsupportedModelError(
            f"{origin} names the activation {name!r}, which is none of {', '.join(section.activations)}.",
            "No exact rewrite turns it into one of those, so gpt2port cannot convert this model.",
        )
    return activation or None
