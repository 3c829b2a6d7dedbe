"""Validates a class against the config or the metadata that its state dict was saved with.

No shape shows that a class was built with its defaults instead of the run's arguments. The saved config does.
"""

import itertools
import math
import re
from dataclasses import replace
from typing import Any

from torch import nn

from gpt2port.errors import InvalidConfigError
from gpt2port.formats.container import Container
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.findings import Finding
from gpt2port.introspection.user_model import UserModel
from gpt2port.loading.saved_configs import SavedConfig, find_script_configs, get_config_table, read_layout_config
from gpt2port.loading.script_config import GELU, Entry, is_rewritable_switch, parse_scalar
from gpt2port.mapping import Table
from gpt2port.mapping.config_keys import SCALE_KEYS, iter_nested_dicts, resolve_attention_scales
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import DEFAULT_EPSILON, ModelConfig
from gpt2port.options import GELU_FORMS
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import RewriteNote, filter_notes

_HYPERPARAMETERS = ("n_head", "activation", "epsilon")  # that no shape shows, apart from the attention scales
_RSLORA_KEY = re.compile(r"(lora_)?(use_)?(rs_?lora|rank_stabili[sz]ed(_lora)?)", re.IGNORECASE)


def validate_against_file(container: Container, model: BaseModelView, measured: Checkpoint, n_head: int | None) -> None:
    """Raise if `measured` contradicts `n_head`, or the metadata or a config that was saved with `container`."""
    config, rewrites = measured.config, filter_notes(measured.notes, RewriteNote)
    metadata = container.conversion_metadata.config if container.conversion_metadata else {}
    if metadata.get("n_embd") == config.n_embd:  # gpt2port wrote these weights, so they are a plain GPT-2's
        values = {key: metadata[key] for key in _HYPERPARAMETERS if metadata.get(key)}
        expected = replace(config, **values, attention_scales=metadata.get("attention_scales"))
        problems = _format_differences(expected.find_differences(config), "the file")
        if problems := problems + [f"only for the class would gpt2port rewrite {note}" for note in rewrites]:
            raise InvalidConfigError(
                f"{model.name} does not compute what gpt2port recorded in {container.path}",
                *(f"  {problem}" for problem in problems),
                f"Omit {format_option('model_class')}, or give the class that the file was written for.",
            )

    expected = replace(config, **read_configured_values(container, config, n_head))
    differences = expected.find_differences(config)
    if rewrites or {expected.activation, config.activation} <= set(GELU_FORMS):  # a rewrite may change it
        differences.pop("activation", None)
    are_epsilons_small = max(expected.epsilon, config.epsilon) <= DEFAULT_EPSILON
    if are_epsilons_small or math.isclose(expected.epsilon, config.epsilon, rel_tol=0.01):
        differences.pop("epsilon", None)
    problems = _format_differences(differences, "the config")
    problems += find_unimplemented_keys(container, model.full_model, config, bool(rewrites or config.attention_scales))
    problems += find_lora_mismatches(container, model, config)
    if problems:
        raise InvalidConfigError(
            f"{model.name} contradicts the config saved with {container.path}",
            *(f"  {problem}" for problem in problems),
            "Have the factory build the model as it was trained, or save the weights without that config.",
        )


def read_configured_values(container: Container, measured: ModelConfig, n_head: int | None) -> dict[str, Any]:
    """Return the fields of `ModelConfig` that `n_head` and the configs saved with `container` specify.

    Where the configs disagree, the class's `measured` value takes precedence if any of them has it.
    """
    table, configs = _read_saved_configs(container, measured)
    gelu_form = measured.activation if measured.activation in GELU_FORMS else "tanh"
    values: dict[str, list[Any]] = {}
    for config in configs:
        for key, value in [] if config.is_stale(measured.sizes) else config.read_hyperparameters(table):
            values.setdefault(key, []).append(gelu_form if value == GELU else value)
    if n_head:
        values["n_head"] = [n_head]
    own_values = {key: getattr(measured, key) for key in _HYPERPARAMETERS if key in values}
    fields = {key: value if value in values[key] else values[key][0] for key, value in own_values.items()}
    if scaling := {key: values[key][0] for key in SCALE_KEYS if key in values}:
        sizes = replace(measured, **fields).sizes
        fields["attention_scales"] = resolve_attention_scales(scaling, sizes, container.path)
    return fields


def find_unimplemented_keys(
    container: Container, model: UserModel, measured: ModelConfig, is_rewritten: bool, include_unknown: bool = False
) -> list[str]:
    """Return a line for each config key of a feature that GPT-2 lacks, and that `model` was evidently not built with.

    A model that has the key's value as an attribute was built with it. Otherwise a rewrite accounts only for a switch.
    """
    table, configs = _read_saved_configs(container, measured)
    modules = [module for module in model.modules.values() if type(module) is not nn.Embedding]  # it has a `norm_type`
    namespaces = [*model.get_configs(), *map(vars, modules)]

    def list_class_values(entry: Entry) -> list[Any]:
        values = [namespace[entry.key] for namespace in namespaces if entry.key in namespace]
        values = [value for value in values if isinstance(value, int | float | str) or value is entry.value is None]
        return values if isinstance(entry.value, int | float | str | None) else []

    lines = []
    for config in configs:
        entries = [(entry, "another activation") for entry in config.script.find_unknown_activations()]
        entries += config.find_unsupported_entries(table, measured)
        for entry in [] if config.is_stale(measured.sizes) else config.script.entries:  # it may be on only in the class
            for value in list_class_values(entry)[:1]:
                as_built = SavedConfig.from_document({entry.key: value}, "")
                entries += [(entry, name) for _, name in as_built.find_unsupported_entries(table, measured) if name]
        for entry, feature in entries:
            if values := list_class_values(entry):
                if entry.value not in values:
                    lines.append(f"{entry} in the config, and {values[0]!r:.40} in the class")
            elif (feature or include_unknown) and not (is_rewritten and is_rewritable_switch(entry)):
                advice = f"if it does, or if the key has no effect, set that attribute on {model.name}"
                lines.append(f"{entry} in the config, and nothing shows that the class implements it; {advice}")
    return list(dict.fromkeys(lines))


def find_excluding_entries(container: Container, measured: ModelConfig, fault_code: str) -> list[Entry]:
    """Return the config entries that give GPT-2's value to the feature that the fault `fault_code` changes."""
    configs = [config for config in _read_saved_configs(container, measured)[1] if not config.is_stale(measured.sizes)]
    return [entry for config in configs for entry in config.script.find_excluding_entries(fault_code, measured.sizes)]


def find_contradicted_faults(container: Container, measured: ModelConfig, faults: list[Finding]) -> list[str]:
    """Return a line for each of the class's measured `faults` that a saved config excludes."""
    return [
        f"{entry} in the config, but the class differs in {fault.as_feature}"
        for fault in faults
        for entry in find_excluding_entries(container, measured, fault.code)[:1]
    ]


def find_lora_mismatches(container: Container, model: BaseModelView, measured: ModelConfig) -> list[str]:
    """Return a line for each saved setting of the LoRA scale that no adapter of `model` has."""
    if not model.adapter_names:
        return []
    documents, lines = [config.document for config in _read_saved_configs(container, measured)[1]], []
    for name, entries in itertools.chain.from_iterable(map(iter_nested_dicts, documents)):
        section = {"use_rslora" if _RSLORA_KEY.fullmatch(str(key)) else key: value for key, value in entries.items()}
        settings = model.list_lora_settings(use_rslora=parse_scalar(section.get("use_rslora")) == 1)
        subjects = {key: re.sub(r"^lora_?(attn_)?", "", str(key).lower()) for key in section}
        lora_subjects = {subject for key, subject in subjects.items() if subject != str(key).lower()}
        # A bare `alpha` may weight a loss, and a `rank` of 0 is that of a process.
        has_rank = bool(lora_subjects & {"r", "rank", "dim"}) or any(
            type(section.get(key)) is int and section[key] for key in ("r", "rank")
        )
        is_lora_section = "alpha" not in lora_subjects and (has_rank or "lora" in str(name).lower())
        for key, value in section.items():
            subject = subjects[key]
            if subject == str(key).lower() and key not in ("use_rslora", "alpha_pattern") and not is_lora_section:
                continue
            values = settings.get({"alpha": "lora_alpha", "scaling": "scale"}.get(subject, subject))
            value = parse_scalar(value)
            if values and isinstance(value, int | float | dict) and not any(_is_close(value, own) for own in values):
                lines.append(f"{key}={value!r:.40} in the config, and {values[0]!r:.40} in the model's LoRA layers")
    return list(dict.fromkeys(lines))


def _is_close(value: Any, other: Any) -> bool:
    are_numbers = isinstance(value, int | float) and isinstance(other, int | float)
    return math.isclose(value, other, rel_tol=1e-3) if are_numbers else bool(value == other)


def _format_differences(differences: dict[str, tuple[Any, Any]], origin: str) -> list[str]:
    return [
        f"{key}: {expected or 'the default'} in {origin}, and {actual or 'the default'} in the class"
        for key, (expected, actual) in differences.items()
    ]


def _read_saved_configs(container: Container, measured: ModelConfig) -> tuple[Table, list[SavedConfig]]:
    table = get_config_table(container)
    return table, find_script_configs(container, table, read_layout_config(container, table), measured.sizes)
