"""Builds the model that an adapter's LoRA layers wrap: its base, with the adapter's names and its other tensors."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.base_model import format_base_advice
from gpt2port.adapters.lora_layers import LORA_A, MODULES_TO_SAVE, ORIGINAL_MODULE, PEFT_PREFIX
from gpt2port.adapters.peft_config import PeftConfig
from gpt2port.errors import AdapterError
from gpt2port.formats.container import Container
from gpt2port.loading.build_checkpoint import get_skip_patterns, report_skipped_tensors
from gpt2port.loading.detect_layout import detect_layout_match
from gpt2port.loading.resolve_settings import get_constant_settings
from gpt2port.mapping import Table, list_builtin_layouts, load_table, shapes
from gpt2port.mapping.names import matches_any_glob, summarize_names
from gpt2port.mapping.slots import Slot, build_slots
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import (
    LM_HEAD_BIAS,
    LM_HEAD_WEIGHT,
    TOKEN_EMBEDDING,
    drop_tied_lm_head,
    get_transformers_table,
    has_builtin_schema,
)
from gpt2port.model.settings import CLASS_KEY, LABEL_KEYS
from gpt2port.options import SourceOptions
from gpt2port.tensors import ComputedTensor, Tensor, dtypes, zeros
from gpt2port.tensors.dtypes import FLOAT_DTYPES, Array
from gpt2port.tensors.lazy import Region
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import OmissionNote

_WRAPPER_PREFIX = re.compile(r"^((base_model\.model|module|_orig_mod)\.)+")
_WRAPPER_INFIX = re.compile(r"\.(base_layer|token_adapter)(?=\.)")  # PEFT's layers around a module
_NAMED_COPY_INFIX = re.compile(re.escape(MODULES_TO_SAVE) + r"[^.]+\.")
_TRAINABLE_TOKENS_SUFFIX = re.compile(r"(\.base_layer)?\.token_adapter\.trainable_tokens_delta$")


def strip_wrapper_prefix(container: Container) -> dict[str, Tensor]:
    tensors = {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in container.tensors.items()}
    if len(tensors) < len(container.tensors):
        raise AdapterError(f"{container.path} contains a tensor twice, under two prefixes.", "Save it again.")
    return tensors


def build_adapted_model(base: Checkpoint, adapter: Adapter, options: SourceOptions) -> tuple[Checkpoint, list[str]]:
    """Return the model, with the adapter's names in its slots and tensors, and the variables that it changes."""
    if options.get("model_class") is None:
        model = _convert_to_trained_layout(base, adapter)
    else:
        slots = _strip_slot_names(base.slots, _WRAPPER_PREFIX)
        model = replace_tensors(replace(base, slots=slots), strip_wrapper_prefix(base.container))
    tensors, replaced_names = _apply_saved_tensors(model, adapter)
    if missing_names := [name for name in adapter.layers if f"{name}.weight" not in tensors]:
        raise AdapterError(
            f"{adapter.path} adapts {summarize_names(missing_names)}, which its base lacks.", format_base_advice()
        )
    variable_by_name = {name: variable for variable, slot in model.slots.items() for name in slot.names}
    adapted_names = [*(f"{name}.weight" for name in adapter.layers), *replaced_names]
    # An extra head reads the last hidden state, so it counts as the LM head.
    adapted_variables = list(dict.fromkeys(variable_by_name.get(name, LM_HEAD_WEIGHT) for name in adapted_names))
    model = replace_tensors(model, tensors)
    return (model if options.get("model_class") else _update_sizes(model, adapter, options)), adapted_variables


def replace_tensors(model: Checkpoint, tensors: dict[str, Tensor]) -> Checkpoint:
    return replace(model, container=replace(model.container, tensors=tensors))


def _strip_slot_names(slots: Mapping[str, Slot], prefix: re.Pattern[str]) -> dict[str, Slot]:
    return {key: replace(slot, names=[prefix.sub("", name) for name in slot.names]) for key, slot in slots.items()}


def _convert_to_trained_layout(base: Checkpoint, adapter: Adapter) -> Checkpoint:
    """Return `base` as the state dict of the class that was trained, with zeros for the biases that it lacks."""
    table, sizes = _select_trained_layout(base, adapter), base.config.sizes
    slots = build_slots(table, sizes)
    if not any(name.startswith(table.optional_prefix) for name in [*adapter.layers, *adapter.saved_tensors]):
        slots = _strip_slot_names(slots, re.compile(f"^{re.escape(table.optional_prefix)}"))  # it is a GPT2Model
    model = _drop_foreign_heads(base, table, adapter)
    if unmapped_names := [name for name in model.variables if name not in slots]:
        raise AdapterError(
            f"{base.path} has {summarize_names(unmapped_names)}, which the adapted {table.name} layout lacks.",
            format_base_advice(),
        )
    tensors: dict[str, Tensor] = {}
    for pattern, name, _ in table.iter_variables(sizes):
        if name in model.variables:
            tensors |= slots[name].to_stored_tensors(model.variables[name])
        elif name in slots and name not in (LM_HEAD_WEIGHT, LM_HEAD_BIAS):
            shape = shapes.evaluate_shape(table.variables[pattern], sizes)
            tensors |= slots[name].to_stored_tensors(zeros(shape, model.variables[TOKEN_EMBEDDING].dtype))
    return replace_tensors(replace(model, table=table, slots=slots), tensors | model.extra_heads)


def _select_trained_layout(base: Checkpoint, adapter: Adapter) -> Table:
    """Return the layout that has the most of the adapter's layer names."""
    config, sizes, hf_table = adapter.config, base.config.sizes, get_transformers_table()
    tables = [base.table, *map(load_table, list_builtin_layouts())]
    if config and config.has_linear_layers:
        tables = [table for table in tables if table.name != hf_table.name and not _is_classifier_layout(table)]
    else:
        saved_names = [name.replace(MODULES_TO_SAVE, ".") for name in adapter.saved_tensors]
        tables.insert(0, _select_transformers_layout(base, config, saved_names))

    def count_adapted_layers(table: Table) -> int:
        names = {name for slot in build_slots(table, sizes).values() for name in slot.names}
        names |= {name.removeprefix(table.optional_prefix) for name in names}
        return sum(f"{layer_name}.weight" in names for layer_name in adapter.layers)

    tables = [table for table in tables if has_builtin_schema(table) and adapter.container.format.name in table.formats]
    tables = [table for table in tables if LM_HEAD_WEIGHT in table.rules and table.get_required_sizes() <= sizes.keys()]
    return max(tables, key=count_adapted_layers)


def _select_transformers_layout(base: Checkpoint, config: PeftConfig | None, tensor_names: Collection[str]) -> Table:
    """Select by the head in the adapter's `tensor_names`, or else by the task or the class that `config` names."""
    hf_table, task_type = get_transformers_table(), config.task_type if config else ""
    class_name = config and config.auto_mapping.get("base_model_class")
    sequence_table, token_table = hf_table.classifiers
    for table, table_task_type in ((sequence_table, "SEQ_CLS"), (token_table, "TOKEN_CLS")):
        is_configured = task_type == table_task_type or class_name in table.config.constants[CLASS_KEY]
        if is_configured or table.rules[LM_HEAD_WEIGHT].to[0] in tensor_names:
            return table
    if (
        base.config.is_classifier
        and task_type != "CAUSAL_LM"
        and class_name not in hf_table.config.constants[CLASS_KEY]
    ):
        return token_table if base.table.name == token_table.name else sequence_table
    return hf_table


def _is_classifier_layout(table: Table) -> bool:
    return bool(table.fixed.get("is_classifier"))


def _drop_foreign_heads(base: Checkpoint, table: Table, adapter: Adapter) -> Checkpoint:
    """Return `base` without a tied LM head, and without each head that the class of `table` does not have.

    With `headers_only`, an LM head that may be tied is treated as tied.
    """
    headless = {name: tensor for name, tensor in base.variables.items() if name not in (LM_HEAD_WEIGHT, LM_HEAD_BIAS)}
    if base.is_classifier:
        variables, keeps_head = base.variables, not table.classifiers
    else:
        variables = headless if adapter.headers_only else drop_tied_lm_head(base.variables)
        keeps_head = not _is_classifier_layout(table)
        if LM_HEAD_BIAS in variables and LM_HEAD_BIAS not in table.rules and variables[LM_HEAD_BIAS].is_zero():
            del variables[LM_HEAD_BIAS]  # some layouts always store one
    if not keeps_head and LM_HEAD_WEIGHT in variables:
        variables = headless
        base = replace(base, settings=base.settings.drop_keys(CLASS_KEY, *LABEL_KEYS))
        base = base.add_notes(
            OmissionNote("base_head_omitted", "omitted the base's head, which the adapted model lacks")
        )

    # One class's own extra head excludes another's.
    class_heads = {pattern for pattern, config_entries in table.extra_heads.items() if config_entries}
    names = [*(f"{name}.weight" for name in adapter.layers), *adapter.saved_tensors]
    adapted_heads = {pattern for pattern in class_heads if any(matches_any_glob(name, [pattern]) for name in names)}
    patterns = (
        []
        if _is_classifier_layout(table)
        else [*table.extra_heads.keys() - class_heads, *(adapted_heads or class_heads)]
    )
    extra_heads = {name: tensor for name, tensor in base.extra_heads.items() if matches_any_glob(name, patterns)}
    if omitted_names := [name for name in base.extra_heads if name not in extra_heads]:
        text = f"omitted the base's extra head {summarize_names(omitted_names)}"
        base = base.add_notes(OmissionNote("extra_head_omitted", text))
    config = replace(base.config, is_classifier=base.is_classifier and keeps_head, n_out=base.config.n_vocab)
    return replace(base, variables=variables, extra_heads=extra_heads, model_config=config)


def _apply_saved_tensors(model: Checkpoint, adapter: Adapter) -> tuple[dict[str, Tensor], list[str]]:
    """Return the tensors of `model` with those that `adapter` saved, and the names of the latter."""
    config, tensors = adapter.config, dict(model.container.tensors)
    tied_names = [model.slots[name].names[0] for name in (TOKEN_EMBEDDING, LM_HEAD_WEIGHT) if name in model.slots]
    embedding_name, head_name = tied_names[0], tied_names[-1]
    known_names = {*tensors, *adapter.saved_tensors, head_name}
    overrides, copies, token_rows = {}, {}, {}
    for name, tensor in adapter.saved_tensors.items():
        if _TRAINABLE_TOKENS_SUFFIX.search(name):
            token_rows[_TRAINABLE_TOKENS_SUFFIX.sub(".weight", name)] = tensor
            continue
        name = _WRAPPER_INFIX.sub("", name)
        if (short_name := _NAMED_COPY_INFIX.sub(MODULES_TO_SAVE, name)).replace(MODULES_TO_SAVE, ".") in known_names:
            name = short_name
        if MODULES_TO_SAVE in name or (name in tied_names and _is_trained_copy(name, tied_names, model, adapter)):
            copies[name.replace(MODULES_TO_SAVE, ".")] = tensor
        elif ORIGINAL_MODULE not in name:
            overrides[name] = tensor
        else:
            overrides.setdefault(name.replace(ORIGINAL_MODULE, "."), tensor)
    replaced_names = [*overrides, *copies, *token_rows]

    tensors |= overrides
    if model.is_tied and not _is_classifier_layout(model.table):
        # A tied LM head shares an override, such as a resized embedding, and trainable tokens, but no trained copy.
        tensors[embedding_name] = overrides.get(embedding_name) or overrides.get(head_name) or tensors[embedding_name]
        tensors[head_name] = overrides.get(head_name) or tensors[embedding_name]
        has_named_copy = any(MODULES_TO_SAVE in name for name in adapter.saved_tensors)
        if has_named_copy and not config and embedding_name in copies and head_name not in replaced_names:
            raise AdapterError(  # named_parameters() lists a shared copy only once
                f"{adapter.path} has a trained copy of {embedding_name}, but does not state whether {head_name} "
                "shares it, as under ensure_weight_tying.",
                "Save it with save_pretrained(), or save the whole state dict with torch.save().",
            )
        if embedding_name in token_rows:
            token_rows.setdefault(head_name, token_rows[embedding_name])
    tensors |= copies
    for name, rows in token_rows.items():
        ids = (config.get_trainable_token_ids(name) or config.get_trainable_token_ids(embedding_name)) if config else []
        tensors[name] = _replace_rows(tensors.get(name), ids, rows, f"{adapter.path}: {name}")
    if head_name not in tensors:
        raise AdapterError(
            f"{adapter.path} is a classifier's adapter, but neither it nor its base contains the head, {head_name}.",
            "Save it again with the head in modules_to_save.",
        )
    return tensors, replaced_names


def _is_trained_copy(name: str, tied_names: list[str], model: Checkpoint, adapter: Adapter) -> bool:
    """Return whether the saved embedding or LM head `name` is in modules_to_save, whose infix PEFT omits on saving."""
    if adapter.config:
        return adapter.config.is_in_modules_to_save(name)
    layer = next(iter(adapter.layers.values()))
    has_saved_key_format = not layer.adapter_name and "{adapter}" in layer.table.suffixes[LORA_A][0]
    is_tied = model.is_tied and not _is_classifier_layout(model.table)
    is_backbone = not tied_names[0].startswith(model.table.optional_prefix)
    # PEFT saves a shared matrix under both names, or as the base weight of a LoRA layer.
    is_shared = adapter.saved_tensors.keys() >= {*tied_names} or name.removesuffix(".weight") in adapter.layers
    if not (has_saved_key_format and is_tied) or is_backbone or is_shared:
        return False
    if not any(PEFT_PREFIX in key for key in adapter.container.tensors):  # a user's own LoRA layer has these keys too
        raise AdapterError(
            f"{adapter.path} contains {name}, which is tied in {model.path}, but does not state whether it is "
            "the tied matrix or a copy in modules_to_save.",
            "Save it with save_pretrained(), or save the whole state dict with torch.save().",
        )
    return True


def _update_sizes(model: Checkpoint, adapter: Adapter, options: SourceOptions) -> Checkpoint:
    """Check the tensors of `model` against its layout. The adapter may have resized an embedding or replaced a head."""
    container = replace(model.container, path=adapter.path)
    match = detect_layout_match(container, model.table, get_skip_patterns(options))
    sizes: dict[str, Any] = {key: match.sizes[key] for key in ("n_vocab", "n_ctx", "n_inner", "n_out")}
    config = replace(model.config, **sizes, is_classifier=model.is_classifier or _is_classifier_layout(match.table))
    if any(match.sizes[key] != config.sizes[key] for key in ("n_embd", "n_layer")):
        raise AdapterError(f"{adapter.path} has another n_embd or n_layer than {model.path}.", format_base_advice())
    return replace(
        model,
        table=match.table,
        slots=match.build_slots(),
        variables=match.variables,
        extra_heads={head: container.tensors[name] for head, name in match.extra_heads.items()},
        model_config=config,
        settings=(model.settings | get_constant_settings(match.table)).drop_stale_labels(config),
    ).add_notes(*report_skipped_tensors(match.skipped_on_request, []))


def _replace_rows(matrix: Tensor | None, token_ids: list[int], rows: Tensor, origin: str) -> Tensor:
    """Return `matrix` with the `rows` of PEFT's trainable tokens at `token_ids`."""
    if not (
        matrix is not None
        and len(matrix.shape) == 2
        and rows.dtype in FLOAT_DTYPES
        and rows.shape == (len(token_ids), matrix.shape[1])
        and all(0 <= token_id < matrix.shape[0] for token_id in token_ids)
    ):
        raise AdapterError(
            f"{origin} has trainable tokens that do not match the base or trainable_token_indices.",
            f"Pass the adapter's whole directory, and with {format_option('base')} the model that it was trained on.",
        )
    dtype = dtypes.promote_dtypes([matrix.dtype, rows.dtype])

    def compute_region(region: Region) -> Array:
        row_span, column_span = region
        values, trained_rows = np.array(matrix.cast(dtype).view(region)), rows.cast(dtype).view_all()
        for token_id, row in zip(token_ids, trained_rows, strict=True):
            if row_span.start <= token_id < row_span.stop:
                values[token_id - row_span.start] = row[column_span]
        return values

    return ComputedTensor(matrix.shape, dtype, compute_region)
