"""Adapts a model to what a layout's program computes, or reports the incompatibility and the compatible layouts."""

from dataclasses import replace
from typing import Any, NamedTuple

from gpt2port.errors import IncompatibleTargetError
from gpt2port.export.metadata_builder import get_config_values
from gpt2port.export.planner import find_unmapped_nonzero_variables, select_table
from gpt2port.export.rewrites import apply_exact_rewrites, rewrite_relu_as_gelu
from gpt2port.formats import OUTPUT_FORMAT_NAMES
from gpt2port.mapping import Table, list_builtin_layouts, load_table
from gpt2port.mapping.config_keys import find_scale_flags, resolve_attention_scales, write_config
from gpt2port.mapping.names import matches_any_glob, summarize_names
from gpt2port.mapping.slots import build_slots
from gpt2port.model import relu
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ACTIVATION_LABELS, ModelConfig
from gpt2port.model.schema import LM_HEAD_BIAS, LM_HEAD_WEIGHT
from gpt2port.options import GELU_FORMS
from gpt2port.utils.arguments import format_option, has_option
from gpt2port.utils.notes import Note, OmissionNote, RewriteNote


class _Incompatibility(NamedTuple):
    cause: str
    advice: str = ""  # other than choosing another layout


def adapt_to_layout(
    checkpoint: Checkpoint, table: Table, dtype: str | None, *, reads_values: bool = True
) -> Checkpoint:
    """Apply the exact rewrites that `table` requires. Raise if it still cannot represent the model."""
    adapted = _apply_rewrites(checkpoint, table, reads_values)
    if incompatibility := _find_incompatibility(adapted, table, dtype, reads_values):
        raise IncompatibleTargetError(
            f"The {table.name} layout cannot represent {checkpoint.path}: {incompatibility.cause}.",
            f"{incompatibility.advice} {_suggest_layouts(checkpoint, table, dtype, reads_values)}".strip(),
        )
    keeps_extra_heads = all(matches_any_glob(name, table.extra_heads) for name in adapted.extra_heads)
    return adapted if keeps_extra_heads else adapted.drop_extra_heads()


def has_fixed_scales(table: Table) -> bool:
    """Return whether the layout's program uses another attention scale than GPT-2."""
    return "attention_scale" in table.fixed or "scale_by_layer" in table.fixed


def describe_omitted_config(config: ModelConfig, table: Table) -> list[Note]:
    """For weights that are written without a config, return a note on the values that their program must be given."""
    values: dict[str, Any] = {}
    if config.activation not in GELU_FORMS and "activation" not in table.fixed:
        values["activation"] = config.activation
    if not has_fixed_scales(table):
        values |= find_scale_flags(table.config, get_config_values(config)) or {}
    entries = write_config(replace(table.config, requires={}, constants={}), values, {})
    listed = ", ".join(f"{key}={value!r}" for key, value in entries.items())
    note = OmissionNote("config_omitted", f"these weights have no config, so build the model with {listed}")
    return [note] if entries else []


def _apply_rewrites(checkpoint: Checkpoint, table: Table, reads_values: bool) -> Checkpoint:
    config = checkpoint.config
    scales = config.attention_scales
    if config.n_head is None and (scales or has_fixed_scales(table)):  # only in a dry run
        text = "each layer's attention scale will go into Q's weights and bias, if the target's differs"
        checkpoint = checkpoint.add_notes(RewriteNote("attention_scale_folded", text))
    elif has_fixed_scales(table):
        scales = resolve_attention_scales(table.fixed, config.sizes, table.name)
    elif not ("attention_scales" in table.config.keys and table.wrapper.key):
        scales = scales if find_scale_flags(table.config, get_config_values(config)) else None
    checkpoint = apply_exact_rewrites(checkpoint, scales, build_slots(table, config.sizes), reads_values=reads_values)
    return rewrite_relu_as_gelu(checkpoint) if relu.is_stored_as_gelu(config, table) else checkpoint


def _find_incompatibility(
    checkpoint: Checkpoint, table: Table, dtype: str | None, reads_values: bool
) -> _Incompatibility | None:
    config = checkpoint.config
    values = get_config_values(config)
    for key, expected in table.evaluate_fixed(config.sizes).items():
        if key == "n_out" and config.is_classifier:
            return _Incompatibility(f"the model is a classifier of {config.n_out} classes")
        if key not in ("activation", "is_classifier") and values.get(key, expected) != expected:
            return _Incompatibility(f"the model has {key}={values[key]}, not {expected}")
    if incompatibility := _find_activation_mismatch(config, table, dtype):
        return incompatibility

    dropped = find_unmapped_nonzero_variables(checkpoint, build_slots(table, config.sizes)) if reads_values else []
    if LM_HEAD_WEIGHT in dropped:
        return _Incompatibility("it ties the LM head to the embedding, but this model's LM head is untied")
    if dropped == [LM_HEAD_BIAS]:
        return _Incompatibility("it has no LM head bias, and no exact rewrite folds that into other weights")
    return _Incompatibility(f"it has no tensor for the nonzero bias {summarize_names(dropped)}") if dropped else None


def _find_activation_mismatch(config: ModelConfig, table: Table, dtype: str | None) -> _Incompatibility | None:
    actual, expected = config.activation, table.fixed.get("activation")
    prefix = f"the model uses {ACTIVATION_LABELS[actual]}"
    if relu.is_stored_as_gelu(config, table):
        if dtype in (None, "float32"):
            return None
        cause = f"{prefix}, which llama.cpp can run only in float32, not {dtype}"
        return _Incompatibility(cause, f"Pass {format_option('dtype', 'float32')}.")
    if expected is None:
        configurable = table.config.activations.values() or [actual]
        if actual in GELU_FORMS or ("activation" in table.config.keys and actual in configurable):
            return None
        advice = f'If its program does, add `activation = "{actual}"` to its [fixed].'
        return _Incompatibility(f"{prefix}, and the table does not declare that its program does", advice)
    if actual == expected:
        return None
    if actual in GELU_FORMS and expected in GELU_FORMS:
        advice = f"Add {format_option('activation', expected)} to accept a small drift in the logits."
        return _Incompatibility(f"{prefix}, not {expected}", advice)
    return _Incompatibility(f"{prefix}, which no exact rewrite turns into {ACTIVATION_LABELS.get(expected, expected)}")


def _suggest_layouts(checkpoint: Checkpoint, rejected: Table, dtype: str | None, reads_values: bool) -> str:
    """Return a sentence that names the built-in layouts that can represent the model."""
    layouts = [table for table in map(load_table, list_builtin_layouts()) if table.formats[0] in OUTPUT_FORMAT_NAMES]
    classifier_names = {classifier.name for table in layouts for classifier in table.classifiers}
    names = []
    for layout in layouts:
        table = select_table(checkpoint, layout)
        lacks_sizes = not table.get_required_sizes() <= checkpoint.sizes.keys()
        if layout.name in classifier_names or table is rejected or lacks_sizes:
            continue
        if not _find_incompatibility(_apply_rewrites(checkpoint, table, reads_values), table, dtype, reads_values):
            names.append(layout.name)
    if not names:
        return "No other built-in layout can represent this model, but `gpt2port.load` and `gpt2port generate` run it."
    first, *others = sorted(names, key=lambda name: name != "hf")
    alternatives = f" (or {', '.join(others)})" if others else ""
    keyword = "layout" if has_option("layout") else "to"  # state_dict's name for the option
    return f"With {format_option(keyword, first)}{alternatives}, the logits are unchanged."
