"""The last loading step: adds an adapter's LoRA updates to the checkpoint of its base, lazily and in float32."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from gpt2port.adapters import full_state_dict
from gpt2port.adapters.adapted_model import build_adapted_model, replace_tensors
from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.base_history import build_merge_step, restore_trained_model
from gpt2port.adapters.base_model import is_in_configured_directory, load_configured_base
from gpt2port.adapters.lora_layers import (
    LORA_A,
    LORA_B,
    LoraLayer,
    apply_lora_layers,
    list_input_first_layers,
    upcast_to_float32,
)
from gpt2port.adapters.lora_options import apply_lora_options, build_merge_state_fact
from gpt2port.adapters.merge_detection import find_merged_layers
from gpt2port.adapters.peft_sidecars import apply_sidecar_files
from gpt2port.errors import AdapterError, MissingOptionError
from gpt2port.formats.container import Container
from gpt2port.formats.history import mark_reused
from gpt2port.loading.build_checkpoint import add_finite_checks, attach_tokenizer, format_title
from gpt2port.loading.read_values import complete_checkpoint_from_values
from gpt2port.loading.weight_history import read_history
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import LM_HEAD_BIAS, LM_HEAD_WEIGHT, TOKEN_EMBEDDING, get_matrix_dtype
from gpt2port.options import SourceOptions
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note

_MEASURED_FIELDS = ("variables", "dtype", "model_config", "extra_heads", "module_check_detail")


def merge_adapter(
    base: Checkpoint, adapter: Adapter, options: SourceOptions, build: Callable[[Container, SourceOptions], Checkpoint]
) -> Checkpoint:
    """Return the plain model that computes what `adapter` computes on `base`, which is a result of `build`."""
    merge = _merge_full_state_dict if adapter.has_base_weights else _merge_into_base
    model = replace(merge(base, adapter, options), release=None, slots={})
    if options.get("model_class") is None:
        return replace(model, title=format_title(model.container, model.table, model.dtype, model.config, None))
    # The variables of a class may be a rewrite of its weights, so the merged weights are measured again.
    measured = build(model.container, options)
    return replace(model, **{field: getattr(measured, field) for field in _MEASURED_FIELDS})


def _merge_into_base(base: Checkpoint, adapter: Adapter, options: SourceOptions) -> Checkpoint:
    """Merge an adapter that is stored without base weights: a PEFT directory, or loralib's `lora_state_dict`."""
    history = read_history(base.container, verify_checksums=False)
    is_adjacent = options.get("base") is None and not adapter.is_from_hub and adapter.is_adjacent_to(base.path)
    may_be_merged = is_adjacent and not is_in_configured_directory(base.path, adapter)
    matrices = [layer.tensors[role] for layer in adapter.layers.values() for role in (LORA_A, LORA_B)]
    merge_steps = () if adapter.headers_only else (build_merge_step(matrices),)
    if not may_be_merged and any(step in history for step in merge_steps):
        raise AdapterError(
            f"{adapter.path} is merged into {base.path} already, according to that file's history.",
            f"Pass {base.path} alone as the source, or the original model with {format_option('base')}.",
        )
    model, history = restore_trained_model(base, history, adapter, options)
    if may_be_merged:
        model = _unmerge_adjacent_weights(model, adapter, options)
    if not (base.is_activation_known or adapter.headers_only or base.table.name == model.table.name):
        # Measured on the base, since `from_layout` confirms the base's layout and not the adapter's.
        measured = complete_checkpoint_from_values(base).config
        config = replace(model.config, n_head=measured.n_head, activation=measured.activation)
        model = replace(model, model_config=config, is_activation_known=True)

    layers, missing_facts = apply_lora_options(adapter, model.container.tensors, options)
    model = _merge_layers(model, {} if missing_facts else layers, adapter.path, options)
    container = Container(
        model.container.tensors,
        path=adapter.path,
        format=adapter.container.format,
        files=[],  # so that no later step looks for the files of a full model beside it
        tokenizer=base.own_tokenizer,
        is_tokenizer_inferred=base.is_tokenizer_inferred,
        is_adapter=True,
        history=mark_reused(history) + merge_steps,
    )
    note = Note("lora_merged", f"merged {len(layers)} LoRA layers into {base.title}")
    model = replace(
        model,
        container=container,
        files=[*adapter.container.files, *model.files],
        notes=[*adapter.container.notes, note, *model.notes],
        missing_facts=[*missing_facts, *base.all_missing_facts],
    )
    if adapter.config:
        model = apply_sidecar_files(model, base.path, adapter.config.path)
    model = attach_tokenizer(replace(model, release=None), options)
    if model.own_tokenizer:
        return model
    return replace(
        model,
        missing_tokenizer_identity="gpt2" if base.release else base.missing_tokenizer_identity,
        non_gpt2_tokenizer_evidence=model.non_gpt2_tokenizer_evidence or base.non_gpt2_tokenizer_evidence,
    )


def _unmerge_adjacent_weights(model: Checkpoint, adapter: Adapter, options: SourceOptions) -> Checkpoint:
    """Restore from the configured base each weight that `merge_and_unload()` saved in the adapter's directory."""
    advice = [
        f"If the weights are merged already, pass {model.path} alone as the source.",
        f"To apply the adapter to them, add {format_option('base', model.path)}.",
    ]
    if (configured := load_configured_base(adapter, model, options)) is None:
        raise MissingOptionError(
            f"Cannot check whether {model.path} already includes the adapter in its directory: "
            f"its base {adapter.local_base_name!r:.200} is not a local model without an adapter.",
            *advice,
        )
    model = replace(model, files=[*model.files, *configured.files])
    if adapter.headers_only:
        return model
    original = build_adapted_model(configured, adapter, {"skip": options.get("skip")})[0].container.tensors
    if not (layers := find_merged_layers(model, original, adapter.layers, advice)):
        return model
    names = {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
    tied_names = {model.slots[name].names[0] for name in (TOKEN_EMBEDDING, LM_HEAD_WEIGHT) if name in model.slots}
    if names & tied_names:  # if they are tied, PEFT merges into both
        names |= tied_names
    tensors = model.container.tensors | {name: original[name] for name in names & original.keys()}
    text = f"{len(layers)} LoRA layers are merged already in {model.path}, and are applied only once"
    return replace_tensors(model, tensors).add_notes(Note("lora_already_merged", text))


def _merge_full_state_dict(model: Checkpoint, adapter: Adapter, options: SourceOptions) -> Checkpoint:
    """Merge the layers that are not merged yet. If a fact is missing, none is merged, and the result lists the fact."""
    scale = options.get("lora_scale")
    layers, missing_facts = apply_lora_options(adapter, model.container.tensors, options)
    full_state_dict.validate_tied_embedding(model, adapter)

    original = None
    if options.get("base") is not None:
        if original := full_state_dict.load_original(adapter, options):
            model = full_state_dict.inherit_from_original(model, original)
    elif scale != 0:
        if original := full_state_dict.find_original_release(model):
            model = model.add_notes(Note("compared_with_release", f"compared it with {original.title}"))
        elif any(layer.table.merges_in_eval for layer in layers.values()):
            missing_facts.append(build_merge_state_fact(adapter.path))
    if missing_facts:
        return replace(model, missing_facts=[*missing_facts, *model.missing_facts])

    merged_names = list(layers) if scale == 0 else []
    if original and not adapter.headers_only:
        merged_names = full_state_dict.compare_with_original(model, original, layers)
    if merged_names:
        model = model.add_notes(Note("lora_already_merged", f"{len(merged_names)} LoRA layers are merged already"))
    if layers := {name: layer for name, layer in layers.items() if name not in merged_names}:
        model = model.add_notes(Note("lora_merged", f"merged {len(layers)} LoRA layers at scale {scale:g}"))
        model = _merge_layers(model, layers, adapter.path, options)
    return model


def _merge_layers(model: Checkpoint, layers: Mapping[str, LoraLayer], path: Path, options: SourceOptions) -> Checkpoint:
    """Add each layer's update to the variable whose slot has the layer's weight."""
    unmerged, notes = upcast_to_float32(model.container.tensors)
    tensors = apply_lora_layers(unmerged, layers, list_input_first_layers(model.slots), path)
    names = {tensor: name for name, tensor in model.container.tensors.items()}
    model = replace_tensors(model, tensors).add_notes(*notes)
    if options.get("model_class") is not None:  # its variables are measured from the container
        return model

    variables = {variable: slot.from_stored_tensors(tensors) for variable, slot in model.slots.items()}
    sources = {variable: slot.names for variable, slot in model.slots.items()}
    if head_names := sources.get(LM_HEAD_WEIGHT):
        bias_name = head_names[0].removesuffix("weight") + "bias"
        if bias_name in tensors.keys() - unmerged.keys():  # lora_bias created it
            variables[LM_HEAD_BIAS], sources[LM_HEAD_BIAS] = tensors[bias_name], [bias_name]
        elif tensors[head_names[0]] is tensors[sources[TOKEN_EMBEDDING][0]] and not model.is_classifier:
            del variables[LM_HEAD_WEIGHT]
    return replace(
        model,
        variables=add_finite_checks(variables, sources, path),
        dtype=get_matrix_dtype(variables),
        extra_heads={head: tensors[names[tensor]] for head, tensor in model.extra_heads.items()},
    )
