"""A model with LoRA adapters: its base model, which is what gets probed and loaded, and its merged weights.

PEFT's layers report which adapters are active. Any other LoRA layer (loralib's, the book's or the user's) is detected
by its shapes and then run, which measures its scale and the orientation of each matrix.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from gpt2port.adapters import lora_layers
from gpt2port.adapters.lora_math import LoraWeights, merge_lora
from gpt2port.errors import AdapterError
from gpt2port.introspection.execution import CannotRunError, run_model
from gpt2port.introspection.trace_matching import (
    TOLERANCE,
    compute_relative_error,
    find_scale_factor,
    round_measurement,
)
from gpt2port.introspection.user_model import UserModel, is_sharded, set_tensor
from gpt2port.mapping.names import summarize_names
from gpt2port.tensors import InMemoryTensor, MetaTensor, Tensor
from gpt2port.utils import torch_private
from gpt2port.utils.notes import Note

_SCALE_ATTRIBUTES = ("scaling", "scale", "alpha")
_PEFT_SCALE_KEYS = ("lora_alpha", "use_rslora", "alpha_pattern")
_UPDATE_TOLERANCE = 1e-3  # a small update is the difference of two larger values, and has their rounding error
_INPUT_ROW_COUNT = 3  # of the input on which a layer is measured
_WEIGHT_FREE_INITIALIZATIONS = ("true", "false", "gaussian", "orthogonal", "eva")
_UNMERGE_ADVICE = "Call unmerge_adapter() first."
_LOAD_FIRST_ADVICE = "Load the weights first, and add the adapter afterwards."


class BaseModelView(UserModel):
    """A view of a model without its adapters, under its original names. A plain model is its own base model.

    For each of `modules_to_save`, PEFT keeps the original and a trained copy. `use_trained_copies` selects the latter.
    """

    def __init__(self, full_model: UserModel, use_trained_copies: bool = False) -> None:
        vars(self).update(vars(full_model))
        self.full_model = full_model
        modules = full_model.modules
        self._peft_layers: dict[str, Any] = {path: module for path, module in modules.items() if _is_peft_layer(module)}
        for feature, advice in _find_unsupported_peft_features(full_model, self._peft_layers):
            raise AdapterError(f"{self.name} has {feature}.", advice)
        self._custom_layers = _find_custom_lora_layers(full_model, self._peft_layers)

        # By path, the submodule that replaces each wrapper.
        wrapped = dict.fromkeys(self._peft_layers, "base_layer")
        for path, module in modules.items():
            if "modules_to_save" in torch_private.get_own_children(module):
                wrapped[path] = _get_active_copy_path(module) if use_trained_copies else "original_module"
        for path, layer in self._custom_layers.items():
            if weight_owner := layer.weight.removeprefix(f"{path}.").rpartition(".")[0]:
                wrapped[path] = weight_owner
        self._wrapped = dict(sorted(wrapped.items(), reverse=True))  # the innermost first
        self.custom_lora_names = {name for lora in self._custom_layers.values() for name in (lora.lora_a, lora.lora_b)}

        self.modules = self.select_base_items(modules)
        self.parameters = self.select_base_items(full_model.parameters)
        self.buffers = self.select_base_items(full_model.buffers)
        self.adapter_names = [name for name in full_model.parameters if self._get_base_name(name) is None]

    def select_base_items[T](self, items: Mapping[str, T]) -> dict[str, T]:
        """Return those of the full model's `items` that belong to the base model, under their names there."""
        return {base: value for name, value in items.items() if (base := self._get_base_name(name)) is not None}

    def _get_base_name(self, name: str) -> str | None:
        if name in self.custom_lora_names:
            return None
        for wrapper, submodule in self._wrapped.items():
            if _is_within(name, f"{wrapper}.{submodule}"):
                name = wrapper + name.removeprefix(f"{wrapper}.{submodule}")
            elif _is_within(name, wrapper):
                return None
        return name

    def adjust_copy(self, copy: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        modules = dict(copy.named_modules(remove_duplicate=False))
        for name in self.custom_lora_names:
            original = self.full_model.parameters[name]
            set_tensor(modules, name, torch.zeros(original.shape, device=device, dtype=dtype or original.dtype))
        for wrapper, submodule in self._wrapped.items():
            parent, _, key = wrapper.rpartition(".")
            torch_private.get_own_children(modules[parent])[key] = modules[wrapper].get_submodule(submodule)

    # ---- Saving

    def merge_adapters(self, tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], list[Note]]:
        """Return the base model's part of the full model's `tensors`, with the active LoRA updates merged in."""
        peft_adapters = {path: self._list_active_adapters(path, layer) for path, layer in self._peft_layers.items()}
        custom_layers = {path: layer for path, layer in self._custom_layers.items() if layer.scale}
        update_count = sum(map(len, peft_adapters.values())) + len(custom_layers)
        notes = [Note("lora_merged", f"merged {update_count} LoRA updates")] if update_count else []
        paths = [*peft_adapters, *self._custom_layers]
        if inactive_paths := [path for path in paths if not peft_adapters.get(path) and path not in custom_layers]:
            text = f"added no LoRA update to {summarize_names(inactive_paths)}, where it is merged already or disabled"
            notes.append(Note("lora_inactive", text))
        if update_count:
            tensors, dtype_notes = lora_layers.upcast_to_float32(tensors)
            notes += dtype_notes

        merged = dict(tensors)
        for layer in custom_layers.values():
            matrices = layer.get_lora_matrices(tensors)
            merged[layer.weight] = merge_lora(tensors[layer.weight], matrices, layer.scale, layer.fan_in_fan_out)
        for path, adapters in peft_adapters.items():
            for adapter in adapters:
                merged |= self._merge_peft_adapter(merged, path, adapter)
        return self.select_base_items(merged), notes

    def list_merged_matrices(self) -> list[list[str]]:
        """Return the names of the LoRA A and B matrices of each adapter in the result of `merge_adapters`."""
        names: dict[str | None, list[str]] = {}
        for path, layer in self._peft_layers.items():
            for adapter in [*layer.merged_adapters, *self._list_active_adapters(path, layer)]:
                names.setdefault(adapter, []).extend(_list_peft_matrices(path, layer, adapter))
        for path, custom in self._custom_layers.items():
            if custom.scale or vars(self.full_model.modules[path]).get("merged"):
                names.setdefault(None, []).extend([custom.lora_a, custom.lora_b])
        return list(names.values())

    def _list_active_adapters(self, path: str, layer: Any) -> list[str]:
        """Return the adapters whose update PEFT's `layer` adds in `forward`."""
        if layer.merged and layer.disable_adapters:
            raise AdapterError(f"{self.name}'s adapter in {path} is disabled, but still merged.", _UNMERGE_ADVICE)
        if layer.merged or layer.disable_adapters:
            return []
        return [name for name in layer.active_adapters if name in layer.lora_A or name in layer.lora_embedding_A]

    def _merge_peft_adapter(self, tensors: Mapping[str, Tensor], path: str, adapter: str) -> dict[str, Tensor]:
        """Return the weight and bias of the base layer at `path`, with `adapter` merged in."""
        layer = self._peft_layers[path]
        layer_tensors = {
            f"{path}.{key}": tensors[f"{path}.{key}"]
            for key, _ in layer.named_parameters(remove_duplicate=False)
            if key.startswith("base_layer.") or key.split(".")[1] == adapter
        }
        merged = lora_layers.merge_lora_layers(
            layer_tensors, {path: layer.scaling[adapter]}, self.name, lambda _: layer.fan_in_fan_out
        )
        if f"{path}.bias" in merged and f"{path}.base_layer.bias" not in tensors:
            raise AdapterError(
                f"{self.name} has lora_bias on {path}, which has no bias to merge that into.",
                "First give its base_layer a bias of zeros, which changes no logit. Q, K and V each need one, or none.",
            )
        return {f"{path}.base_layer{name.removeprefix(path)}": tensor for name, tensor in merged.items()}

    # ---- Loading

    def find_load_obstacles(self) -> Iterator[tuple[str, str]]:
        """Yield a cause and a next step for each adapter that depends on the base weights, or is merged into them."""
        for path, layer in self._peft_layers.items():
            if layer.merged:
                yield f"adapter is merged into {path}, and would be lost with the old weights", _UNMERGE_ADVICE
            for adapter, is_dora in layer.use_dora.items():
                if is_dora and self._is_untrained(_list_peft_matrices(path, layer, adapter)):
                    yield "DoRA took its magnitudes from the weights that would be replaced", _LOAD_FIRST_ADVICE
        for config in _get_peft_configs(self.full_model):
            if str(method := config.init_lora_weights).lower() not in _WEIGHT_FREE_INITIALIZATIONS:
                yield f"adapter was initialized from the base weights, by {method}", _LOAD_FIRST_ADVICE
        for path, custom in self._custom_layers.items():
            if not custom.scale and not self._is_untrained([custom.lora_a, custom.lora_b]):
                cause = f"{path} does not add its trained LoRA update, which may be merged into its weight"
                yield cause, "Unmerge or enable it before loading. In loralib, train() does that."

    def list_mergeable_weights(self) -> list[str]:
        """Return the weights to which PEFT's or loralib's layers can add their LoRA update, by their full names."""
        loralib_paths = [path for path, module in self.full_model.modules.items() if is_merging_loralib_layer(module)]
        paths = [*loralib_paths, *(f"{path}.base_layer" for path in self._peft_layers)]
        return [f"{path}.weight" for path in paths]

    def list_lora_settings(self, use_rslora: bool) -> dict[str, list[Any]]:
        """Return the values that a config of these adapters may have, by PEFT's keys, and the factors as "scale"."""
        configs = _get_peft_configs(self.full_model)
        settings = {key: [getattr(config, key) for config in configs] for key in _PEFT_SCALE_KEYS}
        settings["scale"] = [scale for layer in self._peft_layers.values() for scale in layer.scaling.values()]
        for path, layer in self._custom_layers.items():
            rank = self.full_model.parameters[layer.lora_a].shape[layer.is_a_transposed]
            declared = UserModel(self.full_model.modules[path]).get_numeric_attributes("alpha", "lora_alpha")
            settings["lora_alpha"] += [layer.scale * rank**0.5] if use_rslora else declared or [layer.scale * rank]
            settings["scale"].append(layer.scale)
        return settings

    def has_trained_lora(self) -> bool:
        pairs = [[layer.lora_a, layer.lora_b] for layer in self._custom_layers.values()]
        for path, layer in self._peft_layers.items():
            pairs += [_list_peft_matrices(path, layer, adapter) for adapter in layer.use_dora]
        return not all(map(self._is_untrained, pairs))

    def _is_untrained(self, matrix_names: list[str]) -> bool:
        """Return whether this process's shard of LoRA A or B is all zeros."""
        matrices: list[Any] = [self.full_model.parameters[name] for name in matrix_names]
        shards = [matrix.to_local() if is_sharded(matrix) else matrix for matrix in matrices if not matrix.is_meta]
        return any(shard.numel() and not shard.any() for shard in shards)

    def find_untrained_copies(self) -> dict[str, str]:
        """Map each parameter in PEFT's `modules_to_save` that still equals its original to that one's base name."""
        copies = {}
        for name, copy in self.full_model.parameters.items():
            wrapper, is_copy, suffix = name.partition(lora_layers.MODULES_TO_SAVE)
            if not is_copy:
                continue
            if is_sharded(copy):
                raise AdapterError(
                    f"{self.name} is sharded, and has PEFT's modules_to_save.", "Load the weights before sharding it."
                )
            base_name = f"{wrapper}.{suffix.partition('.')[2]}"
            original = self.parameters.get(base_name)
            if original is not None and not (copy.is_meta or original.is_meta) and torch.equal(copy, original):
                copies[name] = base_name
        return copies


def is_merging_loralib_layer(module: nn.Module) -> bool:
    return bool(vars(module).get("merge_weights")) and hasattr(module, "lora_A")


def _is_within(name: str, path: str) -> bool:
    return name == path or name.startswith(f"{path}.")


# ---- PEFT


def _is_peft_layer(module: nn.Module) -> bool:
    return {"base_layer", "lora_A", "lora_embedding_A"} <= torch_private.get_own_children(module).keys()


def _get_peft_configs(model: UserModel) -> list[Any]:
    attributes = [vars(module).get("peft_config") for module in model.modules.values()]
    return [config for configs in attributes if isinstance(configs, dict) for config in configs.values()]


def _list_peft_matrices(path: str, layer: Any, adapter: str) -> list[str]:
    if adapter in layer.lora_A:
        return [f"{path}.lora_{letter}.{adapter}.weight" for letter in "AB"]
    return [f"{path}.lora_embedding_{letter}.{adapter}" for letter in "AB"]


def _get_active_copy_path(wrapper: Any) -> str:
    adapters = wrapper.active_adapters
    if wrapper.disable_adapters or not adapters or any(name not in wrapper.modules_to_save for name in adapters):
        return "original_module"
    return f"modules_to_save.{adapters[0]}"


def _find_unsupported_peft_features(model: UserModel, peft_layers: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the description of each, and the next step."""
    merge_advice = "If PEFT can merge it, give the model that merge_and_unload() returns."
    for config in _get_peft_configs(model):
        if (method := getattr(config.peft_type, "value", config.peft_type)) != "LORA":
            yield f"a {method} adapter, and gpt2port supports only LoRA", merge_advice
        if getattr(config, "alora_invocation_tokens", None):
            yield "an aLoRA adapter, which applies only after certain tokens", "Run it in PEFT."
        if getattr(config, "trainable_token_indices", None):
            yield "PEFT's trainable tokens", "Save it with its save_pretrained(), and give gpt2port that directory."
    for path, layer in peft_layers.items():
        if isinstance(layer.base_layer, nn.MultiheadAttention):
            yield f"LoRA on {path}, and gpt2port does not merge it into an nn.MultiheadAttention", merge_advice


# ---- Custom LoRA layers


@dataclass(frozen=True)
class _LoraLayer:
    """A linear or embedding layer with the weight `weight + scale * lora_b @ lora_a`, which are parameter names."""

    weight: str
    lora_a: str
    lora_b: str
    fan_in_fan_out: bool  # the weight is stored as [in, out]
    is_a_transposed: bool  # stored as [in, rank]
    is_b_transposed: bool  # stored as [rank, out]
    enable_lora: tuple[bool, ...]  # as in loralib's MergedLinear
    scale: float = 0

    def get_lora_matrices(self, tensors: Mapping[str, Tensor]) -> LoraWeights:
        a, b = tensors[self.lora_a], tensors[self.lora_b]
        a, b = a.transpose() if self.is_a_transposed else a, b.transpose() if self.is_b_transposed else b
        return LoraWeights(a, b).expand_stacked_parts(self.enable_lora)


def _find_custom_lora_layers(model: UserModel, peft_layers: Mapping[str, nn.Module]) -> dict[str, _LoraLayer]:
    """Return the innermost submodules that have three matrices and at most a bias, and that compute a LoRA layer."""
    names_by_path: dict[str, list[str]] = {}
    for name in model.parameters:
        components = name.split(".")
        for depth in range(1, len(components)):
            names_by_path.setdefault(".".join(components[:depth]), []).append(name)

    layers: dict[str, _LoraLayer] = {}
    for path, names in sorted(names_by_path.items(), reverse=True):
        ndims = sorted(model.parameters[name].dim() for name in names)
        if ndims in ([2, 2, 2], [1, 2, 2, 2]) and not any(_is_within(other, path) for other in [*layers, *peft_layers]):
            if layer := _measure_lora_layer(model, path, names):
                layers[path] = layer
    return layers


def _measure_lora_layer(model: UserModel, path: str, names: list[str]) -> _LoraLayer | None:
    """Run the submodule at `path` on random weights, since its LoRA matrices may be zeros or on the meta device."""
    candidates = list(_generate_candidate_layers(model, path, names))
    if not candidates:
        return None
    generator = np.random.default_rng(0)
    arrays = {name: generator.random(tuple(model.parameters[name].shape), np.float32) - 0.5 for name in names}
    tensors = {name: InMemoryTensor(array) for name, array in arrays.items()}
    weights = {name.removeprefix(f"{path}."): torch.from_numpy(array) for name, array in arrays.items()}
    bias = next((array for array in arrays.values() if array.ndim == 1), 0)
    submodule = UserModel(model.modules[path])

    for layer, is_embedding in itertools.product(candidates, (False, True)):
        weight = arrays[layer.weight] if layer.fan_in_fan_out else arrays[layer.weight].T
        ids = [row % len(weight) for row in range(1, _INPUT_ROW_COUNT + 1)]
        if is_embedding:
            x = np.equal.outer(ids, np.arange(len(weight))).astype(np.float64)
        else:
            x = generator.random((_INPUT_ROW_COUNT, len(weight))) - 0.5
        try:
            output = run_model(submodule, weights, [ids if is_embedding else x.tolist()])
        except CannotRunError:
            continue
        if output.shape != (_INPUT_ROW_COUNT, weight.shape[1]) or np.shape(bias) not in ((), weight.shape[1:]):
            continue
        base_output = x.astype(np.float32) @ weight + bias
        if compute_relative_error(output, base_output) <= TOLERANCE:
            return layer
        matrices = layer.get_lora_matrices(tensors)
        update = x @ matrices.lora_a.to_numpy().T @ matrices.lora_b.to_numpy().T
        scale = find_scale_factor(update, output - base_output, _UPDATE_TOLERANCE)
        if scale is not None:
            return replace(layer, scale=round_measurement(scale, *submodule.get_numeric_attributes(*_SCALE_ATTRIBUTES)))
    return None


def _generate_candidate_layers(model: UserModel, path: str, names: list[str]) -> Iterator[_LoraLayer]:
    """Yield each assignment of the three matrices to weight, LoRA A and LoRA B that their shapes allow."""
    shapes = {name: model.parameters[name].shape for name in names}
    matrices = {name: MetaTensor(shape, "float32") for name, shape in shapes.items() if len(shape) == 2}
    enable_lora = tuple(map(bool, vars(model.modules[path]).get("enable_lora") or [True]))
    for weight, a, b in itertools.permutations(matrices):
        for fan_in_fan_out, is_a_transposed, is_b_transposed in itertools.product((False, True), repeat=3):
            layer = _LoraLayer(weight, a, b, fan_in_fan_out, is_a_transposed, is_b_transposed, enable_lora)
            can_split = any(enable_lora) and matrices[b].shape[is_b_transposed] % sum(enable_lora) == 0
            if can_split and layer.get_lora_matrices(matrices).matches_weight(matrices[weight], fan_in_fan_out):
                yield layer
