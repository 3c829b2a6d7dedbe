"""Resolves a model's config: collects the values of each source, merges them by precedence, and validates them."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, NamedTuple

from gpt2port.errors import InvalidConfigError
from gpt2port.formats.container import Container
from gpt2port.loading.saved_configs import (
    SIDECAR_CONFIG_KEY,
    SavedConfig,
    SavedValues,
    find_script_configs,
    find_settings_sidecar,
    is_in_model_directory,
    read_layout_config,
)
from gpt2port.loading.script_config import GELU
from gpt2port.loading.validate_config import check_unsupported_keys, validate_config
from gpt2port.mapping import Table, TableMatch
from gpt2port.mapping.config_keys import SCALE_KEYS, read_config, resolve_attention_scales
from gpt2port.model.config import ACTIVATION_LABELS, DEFAULT_EPSILON, ModelConfig
from gpt2port.model.releases import Release
from gpt2port.options import GELU_FORMS
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import read_json
from gpt2port.utils.notes import AssumptionNote, Note

_SIZE_KEYS = ("n_vocab", "n_ctx", "n_embd", "n_layer", "n_inner", "n_out", "n_head")


class ResolvedConfig(NamedTuple):
    config: ModelConfig  # n_head is None if no source gives it
    saved: SavedValues
    notes: list[Note]
    is_activation_known: bool  # up to the form of GELU


def resolve_config(
    container: Container, table_match: TableMatch, release: Release | None, *, n_head: int | None, is_layout_given: bool
) -> ResolvedConfig:
    """Return the model's config. Tensor shapes give the sizes. For any other field, the first of these sources wins:

    1. the `n_head` option
    2. the layout's config
    3. any other config that a training script saved
    4. gpt2port's metadata in the file
    5. the head count of `release`
    6. the table's [fixed] section
    """
    table = table_match.table
    saved, notes = _collect_values(container, table_match, has_n_head=bool(n_head))
    release_values = {"n_head": release.config.n_head} if release else {}
    values: dict[str, Any] = {"n_head": None} | table.evaluate_fixed(saved.sizes) | release_values
    values |= saved.recorded_values | saved.configured_values
    notes += _report_overrides(saved, values["n_head"], n_head)
    values |= ({} if n_head is None else {"n_head": n_head}) | saved.sizes | {"attention_scales": None}
    config = ModelConfig(**{field.name: values[field.name] for field in fields(ModelConfig) if field.name in values})
    validate_config(config, saved, table_match, release, n_head)

    # These steps compute with the head count, so they need a valid one.
    config, scale_notes = _resolve_attention_scales(config, saved, table)
    notes += scale_notes + check_unsupported_keys(config, saved, table, is_layout_given=is_layout_given)

    # A program has defaults for the keys that its own file omits. A dict that a script saved implies none.
    is_program_file = bool(container.format.layout or (saved.layout_config.path and saved.layout_config.document))
    is_configured = "activation" in saved.recorded_values | saved.configured_values
    if is_layout_given or release or is_program_file or is_configured:
        return ResolvedConfig(config, saved, notes, is_activation_known=True)
    notes.append(_report_assumed_values(config, saved, table))
    return ResolvedConfig(config, saved, notes, _implies_default_activation(saved, config))


def _collect_values(
    container: Container, table_match: TableMatch, *, has_n_head: bool
) -> tuple[SavedValues, list[Note]]:
    """Read each source once, and return the values with notes on where they came from."""
    table = table_match.table
    sizes = {key: table_match.sizes[key] for key in _SIZE_KEYS if key in table_match.sizes}
    layout_config, notes = read_layout_config(container, table), []
    script_configs = find_script_configs(container, table, layout_config, sizes)

    # An embedded config may be another model's, or predate layer pruning. The n_head option permits both.
    may_be_stale = has_n_head and layout_config.path is None
    if may_be_stale and layout_config.has_size_mismatch("n_embd", sizes):
        text = f"ignored the config in {layout_config.origin}, since the tensors have n_embd={sizes['n_embd']}"
        notes.append(Note("stale_config_ignored", text))
        layout_config = SavedConfig.from_document({}, layout_config.origin)
    layout_values = read_config(table.config, layout_config.document, layout_config.origin)
    if may_be_stale and layout_config.has_size_mismatch("n_layer", sizes):
        text = f"ignored the layer count in {layout_config.origin}, since the tensors have n_layer={sizes['n_layer']}"
        notes.append(Note("stale_layer_count_ignored", text))
        layout_values.pop("n_layer", None)

    paths = {config.path for config in [layout_config, *script_configs] if config.path}
    paths -= {layout_config.path} if is_in_model_directory(container, table) else set()
    notes += [Note("adjacent_config_used", f"read the config from the adjacent file {path}") for path in sorted(paths)]

    resolved_keys = {*layout_values, "n_head"} if has_n_head else set(layout_values)
    current_configs = [config for config in script_configs if not config.is_stale(sizes)]
    script_values = _merge_script_values(current_configs, table, resolved_keys, container)
    # A training config's sizes may be script defaults that a resumed run overrode, or those of another model.
    stale_configs = [config for config in script_configs if config.is_stale(sizes) and config.script.has_training_keys]
    has_current_config = bool(layout_values or script_values) or _has_sizes(current_configs)
    if not has_current_config:
        script_values = _merge_script_values(stale_configs, table, {"n_head"}, container)

    saved = SavedValues(
        sizes=sizes,
        layout_config=layout_config,
        layout_values=layout_values,
        script_configs=script_configs,
        script_values=script_values,
        applied_configs=current_configs if has_current_config else current_configs + stale_configs,
        unapplied_configs=stale_configs if has_current_config else [],
        recorded_values=_read_recorded_values(container, sizes["n_embd"]),
    )
    if script_keys := sorted(saved.configured_values.keys() - layout_values.keys()):
        text = f"read {', '.join(script_keys)} from the config saved with the weights"
        notes.append(Note("script_config_used", text))
    return saved, notes


def _read_recorded_values(container: Container, hidden_size: int) -> dict[str, Any]:
    """Return the config that gpt2port stored. With another hidden size, it was copied from another model."""
    values: Any = container.conversion_metadata and container.conversion_metadata.config
    if sidecar_path := find_settings_sidecar(container):
        values = read_json(sidecar_path).get(SIDECAR_CONFIG_KEY)
    return values if isinstance(values, dict) and values.get("n_embd") == hidden_size else {}


def _merge_script_values(
    configs: list[SavedConfig], table: Table, resolved_keys: set[str], container: Container
) -> dict[str, Any]:
    """Return the hyperparameters in `configs`, which must agree.

    `resolved_keys` are skipped, since a script's options may be outdated, as nanoGPT's are after --init_from.
    """
    values: dict[str, Any] = {}
    for config in configs:
        for key, value in config.read_hyperparameters(table):
            if key in resolved_keys:
                continue
            previous = values.setdefault(key, value)
            if previous == GELU and value in GELU_FORMS:
                values[key] = value
            elif previous != value and not (value == GELU and previous in GELU_FORMS):
                cause = f"The configs saved with {container.path} give {key} as both {previous!r} and {value!r}."
                advice = f"Give {format_option('n_head')}." if key == "n_head" else "Save only the correct one."
                raise InvalidConfigError(cause, advice)
    return values


def _resolve_attention_scales(config: ModelConfig, saved: SavedValues, table: Table) -> tuple[ModelConfig, list[Note]]:
    """Take all scale keys from the first source that has any, since they are alternative spellings of one value."""
    configured, recorded = saved.configured_values, saved.recorded_values
    sources: list[Mapping[str, Any]] = [configured, recorded, table.fixed]
    values = next((source for source in sources if source.keys() & SCALE_KEYS), {})
    origin = table.name if values is table.fixed else saved.layout_config.origin
    config = replace(config, attention_scales=resolve_attention_scales(values, config.sizes, origin))
    if recorded and values is configured:
        if config != replace(config, attention_scales=recorded.get("attention_scales")):
            return config, [Note("metadata_overridden", f"{origin} overrides the recorded attention scales")]
    return config, []


def _implies_default_activation(saved: SavedValues, config: ModelConfig) -> bool:
    """Return whether a saved config would have named another activation than `config`'s, if the model had one."""
    if any(script_config.script.has_unnamed_fields for script_config in saved.script_configs):
        return False
    equivalent_names = (GELU, *GELU_FORMS) if config.activation in GELU_FORMS else (config.activation,)
    for stale_config in [] if "activation" in saved.script_values else saved.unapplied_configs:
        names = [value for key, value in stale_config.script.read_hyperparameters() if key == "activation"]
        if stale_config.script.find_unknown_activations() or any(name not in equivalent_names for name in names):
            return False
    return bool(saved.layout_values or saved.script_values) or _has_sizes(saved.current_configs)


def _has_sizes(configs: list[SavedConfig]) -> bool:
    return any(config.script.has_sizes for config in configs)


def _report_overrides(saved: SavedValues, saved_n_head: object, n_head: int | None) -> list[Note]:
    origin, configured = saved.layout_config.origin, saved.configured_values
    notes = [
        Note("metadata_overridden", f"{origin} gives {key} {configured[key]}, not the recorded {value}")
        for key, value in saved.recorded_values.items()
        if key in configured and key not in SCALE_KEYS and configured[key] != value
    ]
    if n_head is not None and saved_n_head not in (None, n_head):
        text = f"{format_option('n_head', n_head)} overrides the {saved_n_head} in {origin}"
        notes.append(Note("n_head_overridden", text))
    return notes


def _report_assumed_values(config: ModelConfig, saved: SavedValues, table: Table) -> AssumptionNote:
    is_epsilon_assumed = "epsilon" not in saved.configured_values and config.epsilon == DEFAULT_EPSILON
    epsilon = f" and an epsilon of {DEFAULT_EPSILON:g}" if is_epsilon_assumed else ""
    return AssumptionNote(
        "gelu_assumed",
        f"{ACTIVATION_LABELS[config.activation]}{epsilon}, as in the {table.name} layout, since the file does not say; "
        f"{format_option('from_layout')} names the layout of the program that trained it, "
        f"and {format_option('model_class')} its class",
    )
