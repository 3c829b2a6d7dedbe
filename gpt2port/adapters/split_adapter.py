"""Separates a source into its LoRA adapter and its base model."""

import math
from dataclasses import replace

from gpt2port.adapters.adapted_model import strip_wrapper_prefix
from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.base_model import format_base_advice, locate_base
from gpt2port.adapters.lora_layers import (
    LORA_BIAS,
    MODULES_TO_SAVE,
    ORIGINAL_MODULE,
    PEFT_PREFIX,
    LoraLayer,
    has_adapter,
    split_lora_layers,
)
from gpt2port.adapters.lora_options import apply_lora_options, build_class_merge_state_fact
from gpt2port.adapters.peft_config import read_peft_config
from gpt2port.adapters.peft_sidecars import add_value_head
from gpt2port.errors import AdapterError, InvalidOptionError
from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container
from gpt2port.formats.shards import ADAPTER_CONFIG_FILE
from gpt2port.hub.addresses import parse_hub_source
from gpt2port.loading import locate
from gpt2port.mapping.config_keys import iter_nested_dicts
from gpt2port.model.schema import LM_HEAD_WEIGHT, get_transformers_table
from gpt2port.options import Source, SourceOptions
from gpt2port.tensors import Tensor, zeros
from gpt2port.utils.arguments import format_option, format_option_name
from gpt2port.utils.missing_facts import MissingFact, require_no_missing_facts
from gpt2port.utils.notes import OmissionNote


def split_adapter(
    source: Source | None, container: Container, options: SourceOptions, *, headers_only: bool
) -> tuple[Container, Adapter | None]:
    """Return the base model and the adapter in `container`, or `container` and None if there is nothing to merge."""
    scale, base, path = options.get("lora_scale"), options.get("base"), container.path
    if scale is not None and not math.isfinite(scale):
        raise InvalidOptionError(
            f"{format_option('lora_scale', scale)} is not a finite number.", "Correct it, or omit it."
        )
    if not has_adapter(container):
        return _validate_plain_model(container, options), None
    config = read_peft_config(path.with_name(ADAPTER_CONFIG_FILE)) if hf_directory.is_adapter_file(path) else None
    tensors, layers = split_lora_layers(container.tensors, path)
    if options.get("model_class") is not None and scale is None and not config:  # the class has the LoRA layers
        if base is None:
            is_peft_model = any(layer.adapter_name for layer in layers.values())
            return replace(container, missing_facts=[build_class_merge_state_fact(path)] if is_peft_model else []), None
        if locate.locate_source(base, options, headers_only=headers_only).path.resolve() == path.resolve():
            return container, None  # the file as its own base means "not merged"

    has_base_weights = not config and all("weight" in layer.tensors for layer in layers.values())
    if not has_base_weights:
        container = add_value_head(container) if config else container
        tensors, layers = split_lora_layers(strip_wrapper_prefix(_strip_outer_prefix(container)), path)
    for adapter_name in {layer.adapter_name for layer in layers.values() if layer.adapter_name}:
        infix = f"{MODULES_TO_SAVE}{adapter_name}."
        tensors = {name.replace(infix, MODULES_TO_SAVE): tensor for name, tensor in tensors.items()}
    scales = {name: config.get_scale(name, layer) if config else scale or 0 for name, layer in layers.items()}
    adapter = Adapter(
        container=container,
        layers={name: replace(layer, scale=scales[name]) for name, layer in layers.items()},
        saved_tensors=tensors,
        config=config,
        has_base_weights=has_base_weights,
        is_from_hub=parse_hub_source(source) is not None,
        headers_only=headers_only,
    )
    _validate_adapter(adapter, options)
    if has_base_weights:
        return replace(container, tensors=_build_plain_state_dict(tensors, layers)), adapter
    return locate_base(adapter, options), adapter


def _strip_outer_prefix(container: Container) -> Container:
    """Remove the name of a PeftModel in another module, such as a LightningModule, if every tensor has that prefix."""
    prefix = next(iter(container.tensors), "").partition(PEFT_PREFIX)[0]
    if not all(name.startswith(prefix + PEFT_PREFIX) for name in container.tensors):
        return container
    return replace(container, tensors={name.removeprefix(prefix): tensor for name, tensor in container.tensors.items()})


def _validate_plain_model(container: Container, options: SourceOptions) -> Container:
    """Reject the LoRA options for a `container` without LoRA weights, and note an adapter in its directory."""
    path = container.path
    for keyword in ("lora_scale", "lora_targets", "base"):
        if options.get(keyword) is not None:
            raise InvalidOptionError(
                f"{format_option_name(keyword)} cannot be applied to {path}, which has no LoRA weights.", "Omit it."
            )
    if hf_directory.is_adapter_directory(path.parent) and hf_directory.is_weights_file(path.name):
        note = OmissionNote("adapter_omitted", "these are the base weights, without the adapter in their directory")
        container.notes.append(note)
    return container


def _validate_adapter(adapter: Adapter, options: SourceOptions) -> None:
    """Reject `options` that contradict `adapter`, and a state dict that only PEFT's directory could describe."""
    path, layers, scale = adapter.path, adapter.layers, options.get("lora_scale")
    advice = "Save it with the PeftModel's save_pretrained(), and pass that directory."
    if not layers:
        raise AdapterError(f"{path} contains no LoRA weights.", advice)
    if adapter.config:
        if scale is not None:
            cause = f"{adapter.config.path} specifies the adapter's scale."
            raise InvalidOptionError(cause, f"Omit {format_option('lora_scale')}.")
    elif any(".trainable_tokens_" in name for name in adapter.saved_tensors):
        raise AdapterError(f"{path} has PEFT's trainable tokens, but does not store their token ids.", advice)
    elif scale != 0 and any(item.get("alpha_pattern") for _, item in iter_nested_dicts(adapter.container.metadata)):
        raise AdapterError(f"{path} has a config with alpha_pattern, so its layers have several scales.", advice)
    elif scale == 0 and not adapter.has_base_weights:
        raise InvalidOptionError(
            f"{path} contains only LoRA weights, so {format_option('lora_scale', 0)} would give the unchanged base.",
            "Pass the scale that it was trained with. If the base is merged already, pass that as the source.",
        )
    elif options.get("base") is None and not adapter.has_base_weights:
        base_fact = MissingFact("the base weights of the adapter", format_base_advice(), {"base": "ORIGINAL"})
        require_no_missing_facts(path, [*apply_lora_options(adapter, {}, options)[1], base_fact])


def _build_plain_state_dict(tensors: dict[str, Tensor], layers: dict[str, LoraLayer]) -> dict[str, Tensor]:
    """Return `tensors` with the trained copy of each of modules_to_save, and a bias to merge each lora_bias into."""
    for name in [name for name in tensors if MODULES_TO_SAVE in name]:
        tensors[name.replace(MODULES_TO_SAVE, ".")] = tensors.pop(name)
        tensors.pop(name.replace(MODULES_TO_SAVE, ORIGINAL_MODULE), None)
    lm_head_names = get_transformers_table().rules[LM_HEAD_WEIGHT].to  # that layout has no tensor for its bias
    for name, layer in layers.items():
        if LORA_BIAS in layer.tensors and not f"{name}.weight".endswith(lm_head_names):
            tensors.setdefault(f"{name}.bias", zeros(layer.tensors[LORA_BIAS].shape, layer.tensors["weight"].dtype))
    return tensors
