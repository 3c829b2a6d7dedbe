"""Finds a state dict's LoRA layers by the tables in mappings/lora/, and merges each one into its weight."""

import functools
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from gpt2port.adapters.lora_math import LoraWeights, merge_lora, merge_lora_bias
from gpt2port.errors import AdapterError
from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container
from gpt2port.mapping.slots import Slot
from gpt2port.model.schema import get_role
from gpt2port.tensors import Tensor, zeros
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils.arguments import format_option, has_option
from gpt2port.utils.display import format_truncated_list
from gpt2port.utils.files import BUILTIN_TABLES
from gpt2port.utils.notes import Note

LORA_A, LORA_B, LORA_BIAS = "down", "up", "up_bias"  # as the tables name these roles
_LORA_ROLES = (LORA_A, LORA_B, LORA_BIAS, "magnitude", "training_state")
_BASE_ROLES = ("weight", "bias")
# PEFT stores each of modules_to_save twice: the original, and a trained copy per adapter.
ORIGINAL_MODULE, MODULES_TO_SAVE = ".original_module.", ".modules_to_save."
PEFT_PREFIX = "base_model.model."


@dataclass(frozen=True)
class LoraTable:
    """One library's tensor names. docs/tables.md describes each key."""

    suffixes: dict[str, list[str]]  # by role; each may follow the layer's name
    transpose: bool
    weight_axes: str = "out, in"
    stacks_parts: bool = False
    merges_in_eval: bool = False

    def find_tensor_names(self, layer: str, role: str, adapter_name: str | None, names: Collection[str]) -> list[str]:
        candidates = (f"{layer}.{suffix.format(adapter=adapter_name)}" for suffix in self.suffixes[role])
        return [name for name in candidates if name in names]


@dataclass(frozen=True)
class LoraLayer:
    """A layer that has LoRA A and B. In a file with only the adapter, it has no "weight"."""

    table: LoraTable
    tensors: dict[str, Tensor]  # by role
    adapter_name: str | None  # PEFT's, if the tensor names include it
    scale: float = 0


def has_adapter(container: Container) -> bool:
    """Return whether `container` is an adapter, or a state dict that includes one."""
    return hf_directory.is_adapter_file(container.path) or any(_find_layer_names(container.tensors))


def split_lora_layers(tensors: Mapping[str, Tensor], origin: object) -> tuple[dict[str, Tensor], dict[str, LoraLayer]]:
    """Return the tensors that are not LoRA's, under a plain model's names, and the LoRA layers by module name."""
    layer_names = list(_find_layer_names(tensors))
    if len(adapter_names := {adapter_name for _, adapter_name, _ in layer_names if adapter_name}) > 1:
        raise AdapterError(
            f"{origin} contains several adapters: {format_truncated_list(sorted(adapter_names))}.",
            "Save them with the PeftModel's save_pretrained(), and pass the directory of one.",
        )
    plain_tensors, layers = dict(tensors), {}
    for name, adapter_name, table in layer_names:
        layers[name] = layer = LoraLayer(table, {}, adapter_name)
        for role in table.suffixes:
            for tensor_name in table.find_tensor_names(name, role, adapter_name, tensors):
                layer.tensors.setdefault(role, tensors[tensor_name])  # PEFT may save one tensor under two names
                plain_tensors.pop(tensor_name, None)
        plain_tensors |= {f"{name}.{role}": layer.tensors[role] for role in _BASE_ROLES if role in layer.tensors}
    return plain_tensors, layers


def apply_lora_layers(
    tensors: Mapping[str, Tensor], layers: Mapping[str, LoraLayer], input_first_layers: Collection[str], origin: object
) -> dict[str, Tensor]:
    """Return a plain model's `tensors` with the update of each of `layers` added to its weight and its bias.

    `input_first_layers` have a weight of shape [in, out], where their table allows either orientation.
    A layer that stacks LoRA weights must have them for each of its parts.
    """
    merged = dict(tensors)
    for name, layer in layers.items():
        table, weight = layer.table, tensors[f"{name}.weight"]
        lora_a, lora_b = layer.tensors[LORA_A], layer.tensors[LORA_B]
        shape_error = AdapterError(
            f"{origin}: LoRA A {list(lora_a.shape)} and B {list(lora_b.shape)} of {name} do not match its "
            f"weight {list(weight.shape)}.",
            f"Pass the model that it was trained on with {format_option('base')}, or save it again from its class.",
        )
        are_matrices = all(len(matrix.shape) == 2 and matrix.size for matrix in (weight, lora_a, lora_b))
        if not are_matrices or any(part.dtype not in FLOAT_DTYPES for part in (weight, *layer.tensors.values())):
            raise shape_error
        if not table.transpose:
            lora_a, lora_b = lora_a.transpose(), lora_b.transpose()
        lora = LoraWeights(lora_a, lora_b, layer.tensors.get("magnitude"))
        if table.stacks_parts:
            lora = lora.expand_stacked_parts([True] * max(1, lora_a.shape[0] // lora_b.shape[1]))

        is_input_first = name in input_first_layers if table.weight_axes == "either" else table.weight_axes == "in, out"
        if not lora.matches_weight(weight, is_input_first):
            raise shape_error
        if layer.scale or lora.magnitude:
            merged[f"{name}.weight"] = merge_lora(weight, lora, layer.scale, is_input_first)
        if lora_bias := layer.tensors.get(LORA_BIAS):
            bias = tensors.get(f"{name}.bias") or zeros(lora.lora_b.shape[:1], weight.dtype)
            if not bias.shape == lora_bias.shape == lora.lora_b.shape[:1]:
                raise shape_error
            merged[f"{name}.bias"] = merge_lora_bias(bias, lora_bias, layer.scale)
    return merged


def merge_lora_layers(
    tensors: Mapping[str, Tensor], scales: Mapping[str, float], origin: object, is_input_first: Callable[[str], bool]
) -> dict[str, Tensor]:
    """Return the plain model's part of a live module's `tensors`, with each LoRA layer merged at its scale."""
    plain_tensors, layers = split_lora_layers(tensors, origin)
    layers = {name: replace(layer, scale=scales[name]) for name, layer in layers.items()}
    return apply_lora_layers(plain_tensors, layers, set(filter(is_input_first, layers)), origin)


def list_input_first_layers(slots: Mapping[str, Slot]) -> set[str]:
    """Return the names of the modules whose weight `slots` stores as [in, out]. An extra head is a Linear."""
    return {
        name.removesuffix(".weight")
        for variable, slot in slots.items()
        if get_role(variable).is_input_first != slot.rule.transpose
        for name in slot.names
    }


def upcast_to_float32(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[Note]]:
    """Return `tensors` without 16-bit floats, which would round a merged update, and a note if there were any.

    Tensors that are the same object remain so.
    """
    upcast = {tensor: tensor.cast("float32") for tensor in tensors.values() if tensor.dtype in ("float16", "bfloat16")}
    advice = f"; {format_option('dtype')} casts the result" if has_option("dtype") else ""
    note = Note("lora_upcast", f"merged in float32, since 16 bits would round the update{advice}")
    return {name: upcast.get(tensor, tensor) for name, tensor in tensors.items()}, [note] if upcast else []


@functools.cache
def _load_tables() -> list[LoraTable]:
    tables = []
    for path in sorted((BUILTIN_TABLES / "lora").glob("*.toml")):
        document = tomllib.loads(path.read_text(encoding="utf-8"))
        values = {role: document.pop(role, []) for role in _BASE_ROLES + _LORA_ROLES}
        suffixes = {role: [value] if isinstance(value, str) else value for role, value in values.items()}
        tables.append(LoraTable(suffixes, **document))
    return tables


def _find_layer_names(tensors: Collection[str]) -> Iterator[tuple[str, str | None, LoraTable]]:
    """Yield the module name, the adapter name and the table of each pair of LoRA A and B."""
    for table in _load_tables():
        for suffix in table.suffixes[LORA_A]:
            pattern = re.escape(f".{suffix}").replace(r"\{adapter\}", "(?P<adapter>[^.]+)")
            for match in filter(None, map(re.compile(pattern + r"\Z").search, tensors)):
                name, adapter_name = match.string[: match.start()], match.groupdict().get("adapter")
                if table.find_tensor_names(name, LORA_B, adapter_name, tensors):
                    yield name, adapter_name, table
