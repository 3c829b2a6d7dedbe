"""What LoRA weights without a config do not store: the scale, the merge state, and which of Q, K and V they adapt."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.lora_layers import LORA_A, LORA_B, LoraLayer
from gpt2port.adapters.lora_math import LoraWeights
from gpt2port.errors import AdapterError, InvalidOptionError
from gpt2port.mapping.names import summarize_names
from gpt2port.options import SourceOptions
from gpt2port.tensors import Tensor
from gpt2port.utils.arguments import format_option, format_option_name
from gpt2port.utils.missing_facts import MissingFact

_QKV_PARTS = ("q", "k", "v")
_MERGE_STATE = "whether the LoRA weights are merged"


def apply_lora_options(
    adapter: Adapter, tensors: Mapping[str, Tensor], options: SourceOptions
) -> tuple[dict[str, LoraLayer], list[MissingFact]]:
    """Return the layers of `adapter`, and the facts that `options` lack. `tensors` has their base weights, if known.

    Each LoRA B that covers only some of Q, K and V is expanded to all three.
    """
    layers, path, targets = dict(adapter.layers), adapter.path, options.get("lora_targets")
    facts = [] if adapter.config else _find_missing_scale(layers, options, path)
    weights = {name: tensors.get(f"{name}.weight") for name in layers}
    part_counts = {name: count for name, layer in layers.items() if (count := _count_qkv_parts(layer, weights[name]))}
    if targets is None:
        if part_counts and options.get("lora_scale") != 0:
            advice = (
                f"loralib does not save enable_lora. Pass {format_option('lora_targets')} with "
                f"{max(part_counts.values())} of q, k and v. The LoRA paper's GPT-2 adapters have q,v."
            )
            name = f"which of Q, K and V are adapted in {summarize_names(part_counts)}"
            facts.append(MissingFact(name, advice, {"lora_targets": "LIST"}))
        return layers, facts

    enable_lora = _parse_targets(targets)
    if not part_counts and all(weights.values()):
        raise InvalidOptionError(
            f"No layer of {path} adapts only some of Q, K and V.", f"Omit {format_option_name('lora_targets')}."
        )
    for name, count in part_counts.items():
        if sum(enable_lora) != count:
            raise InvalidOptionError(
                f"{format_option('lora_targets', targets)} names {sum(enable_lora)} of Q, K and V, "
                f"but {path} adapts {count} in {name}.",
                "Name those for which enable_lora was true.",
            )
        parts = layers[name].tensors
        lora = LoraWeights(parts[LORA_A], parts[LORA_B]).expand_stacked_parts(enable_lora)
        layers[name] = replace(layers[name], tensors=parts | {LORA_B: lora.lora_b})
    return layers, facts


def _find_missing_scale(layers: Mapping[str, LoraLayer], options: SourceOptions, path: Path) -> list[MissingFact]:
    """Return the missing fact if `options` has no `lora_scale`. Reject several ranks, which need several scales."""
    scale, layer_by_rank = options.get("lora_scale"), {}
    for name, layer in layers.items():
        lora_b_shape = layer.tensors[LORA_B].shape or (0,)
        layer_by_rank[lora_b_shape[-1 if layer.table.transpose else 0]] = name
    if len(layer_by_rank) > 1 and scale != 0:
        ranks = ", ".join(f"{rank} in {name}" for rank, name in layer_by_rank.items())
        raise AdapterError(
            f"{path} has LoRA layers of several ranks ({ranks}). It does not store their scales, "
            f"which depend on the rank, and {format_option_name('lora_scale')} is one scale for all.",
            f"Pass its class with {format_option('model_class')} instead, or call save_pretrained() or gpt2port.save() "
            "on the adapted model.",
            f"If it is merged already, pass {format_option('lora_scale', 0)}.",
        )
    if scale is not None:
        return []
    advice = (
        f"Pass {format_option('lora_scale')} with the factor that multiplies B @ A: alpha / rank in PEFT and loralib, "
        f"and alpha or alpha / rank in the book. The rank is {next(iter(layer_by_rank))}."
    )
    return [MissingFact(f"the LoRA scale of {summarize_names(layers)}", advice, {"lora_scale": "X"})]


def build_merge_state_fact(path: Path) -> MissingFact:
    advice = (
        "PEFT's merge_adapter() and loralib's eval() update each weight but keep LoRA A and B, so the file may be "
        f"merged already. Pass the model that it was trained on with {format_option('base')}, to compare the two. "
        f"Or pass {format_option('base', path)} if it is not merged, "
        f"or {format_option('lora_scale', 0)} if it is."
    )
    return MissingFact(_MERGE_STATE, advice, {"base": "ORIGINAL"})


def build_class_merge_state_fact(path: Path) -> MissingFact:
    """A class with PEFT's layers determines the scales, but not the merge state."""
    advice = (
        f"PEFT's merge_adapter() updates each weight but keeps LoRA A and B. If the file is not merged, pass "
        f"{format_option('base', path)}. If it is, pass {format_option('lora_scale', 0)}, "
        "and the class without adapters."
    )
    return MissingFact(_MERGE_STATE, advice, {"base": path})


def _parse_targets(targets: object) -> list[bool]:
    """Return loralib's `enable_lora` for a value of `lora_targets`."""
    names = str(targets).lower().replace(" ", "").split(",")
    if not set(names) <= set(_QKV_PARTS):
        raise InvalidOptionError(
            f"{format_option_name('lora_targets')} is {targets!r:.60}.",
            "Pass one or two of q, k and v, separated by a comma.",
        )
    return [part in names for part in _QKV_PARTS]


def _count_qkv_parts(layer: LoraLayer, weight: Tensor | None) -> int:
    """Return 1 or 2 for a MergedLinear that adapts that many of Q, K and V, and 0 for any other layer."""
    a_shape, b_shape = layer.tensors[LORA_A].shape, layer.tensors[LORA_B].shape
    if not (layer.table.stacks_parts and len(a_shape) == len(b_shape) == 2 and b_shape[1]):
        return 0
    (a_row_count, hidden_size), (b_row_count, rank) = a_shape, b_shape
    count = next((count for count in (1, 2) if (a_row_count, b_row_count) == (count * rank, count * hidden_size)), 0)
    if weight is None:  # a single part then has the shapes of a square Linear
        return count if count == 2 else 0
    return count if sorted(weight.shape) == [hidden_size, 3 * hidden_size] else 0
