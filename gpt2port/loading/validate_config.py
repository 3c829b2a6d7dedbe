"""Validates a merged config against the tensors, and rejects saved keys that GPT-2 does not implement."""

import math

from gpt2port.errors import InvalidConfigError, InvalidOptionError, UnsupportedModelError
from gpt2port.loading.saved_configs import SavedValues
from gpt2port.mapping import Table, TableMatch
from gpt2port.mapping.config_keys import DEFAULT_SCALE_FLAGS
from gpt2port.model.config import ACTIVATIONS, ModelConfig
from gpt2port.model.releases import Release
from gpt2port.utils.arguments import format_option, format_option_name
from gpt2port.utils.display import format_truncated_list
from gpt2port.utils.notes import AssumptionNote, Note

_UNKNOWN_ARGUMENT = "an unknown argument of the model"
_MAX_LISTED_KEYS = 8


class UnsupportedConfigError(UnsupportedModelError):
    """A saved config has a key that GPT-2 does not implement."""


def validate_config(
    config: ModelConfig, saved: SavedValues, table_match: TableMatch, release: Release | None, n_head_option: int | None
) -> None:
    """Raise if `config`, which was merged from `saved`, contradicts the tensors or has an invalid value."""
    _validate_against_tensors(saved, table_match)
    _validate_activation_names(saved, table_match.table)
    n_head, epsilon = config.n_head, config.epsilon
    if n_head_option not in (None, n_head):
        raise InvalidOptionError(
            f"{format_option_name('n_head')} is {n_head_option}, but the tensor shapes give {n_head} heads.", "Omit it."
        )
    if n_head is not None and not (type(n_head) is int and n_head > 0 and config.n_embd % n_head == 0):
        cause = f"{n_head!r} heads, which is not a positive integer that divides n_embd={config.n_embd}"
    elif release and n_head != release.config.n_head:
        cause = f"{n_head} heads, but the weights are OpenAI's {release.name}, which has {release.config.n_head}"
    elif not (type(epsilon) in (int, float) and 0 < epsilon < math.inf):
        cause = f"the epsilon {epsilon!r}, which is not a finite positive number"
    elif config.activation not in ACTIVATIONS:
        cause = f"the activation {config.activation!r}, which is not one of {', '.join(ACTIVATIONS)}"
    else:
        return
    origin = saved.layout_config.origin if n_head_option is None else format_option_name("n_head")
    raise InvalidConfigError(f"{origin} gives {cause}.", "Correct it.")


def check_unsupported_keys(
    config: ModelConfig, saved: SavedValues, table: Table, *, is_layout_given: bool
) -> list[Note]:
    """Raise if a key that is not read may change the logits. If `is_layout_given`, return a note instead."""
    causes: dict[str, str] = {}  # by entry, since a script often saves the same one in two dicts
    defaults = {"epsilon": config.epsilon} | DEFAULT_SCALE_FLAGS
    for stale_config in saved.unapplied_configs:
        for key, value in stale_config.read_hyperparameters(table):
            if key not in {"n_head", "activation", *saved.configured_values} and repr(value) != repr(defaults.get(key)):
                causes[f"{key}={value!r:.60}"] = f"in {stale_config.origin}: a training config with other sizes"
    for script_config in saved.script_configs:
        for entry, feature in script_config.find_unsupported_entries(table, config):
            causes.setdefault(str(entry), f"in {script_config.origin}: {feature or _UNKNOWN_ARGUMENT}")
    entries = sorted(causes, key=lambda entry: causes[entry].endswith(_UNKNOWN_ARGUMENT))
    if not entries:
        return []
    if is_layout_given:
        text = f"that these keys do not change the logits: {format_truncated_list(entries)}"
        return [AssumptionNote("config_keys_ignored", text)]
    raise UnsupportedConfigError(
        "The model's config has keys that may make it compute something other than GPT-2:",
        *(f"  {entry} {causes[entry]}" for entry in entries[:_MAX_LISTED_KEYS]),
        *([f"  and {format_truncated_list(entries[_MAX_LISTED_KEYS:])}"] if entries[_MAX_LISTED_KEYS:] else []),
        f"Give {format_option('model_class', 'FILE.py:FACTORY')} to measure what the model's class computes, "
        f"or {format_option('from_layout', table.name)} if these keys do not change the logits.",
    )


def _validate_against_tensors(saved: SavedValues, table_match: TableMatch) -> None:
    values, origin, table = saved.layout_values, saved.layout_config.origin, table_match.table
    if mismatches := [
        f"  {table.config.keys[key][0]} is {values[key]!r}, but the tensors have {size}"
        for key, size in saved.sizes.items()
        if values.get(key, size) != size
    ]:
        advice = "Correct it, or restore the config that belongs to these weights."
        raise InvalidConfigError(f"{origin} contradicts the tensors", *mismatches, advice)
    if values.get("tied") is False and not table.tied.keys() <= table_match.variables.keys():
        raise InvalidConfigError(
            f"{origin} specifies an untied LM head, but the weights file has no LM head.",
            f"Restore the weights that have it, or set {table.config.keys['tied'][0]} to true.",
        )


def _validate_activation_names(saved: SavedValues, table: Table) -> None:
    parsed_keys = table.config.keys.get("activation", []) if "activation" in saved.layout_values else []
    for config in saved.applied_configs:
        for entry in config.script.find_unknown_activations():
            if entry.key not in parsed_keys and not config.is_read_by(table):
                raise UnsupportedConfigError(
                    f"{config.origin} sets {entry}, which is not GELU, ReLU or SiLU.",
                    "No exact rewrite turns it into one of those, so gpt2port cannot convert this model.",
                )
