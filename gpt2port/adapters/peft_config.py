"""Reads PEFT's adapter_config.json. Each key is implemented, known to have no effect, or rejected by name."""

import math
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from gpt2port.adapters.lora_layers import LORA_A, LoraLayer
from gpt2port.errors import AdapterError
from gpt2port.utils.files import read_json

_MERGE_WITH_PEFT_ADVICE = "Merge it with PEFT's merge_and_unload(), if PEFT supports that, and convert the result."
_IGNORED_KEYS = {
    # The adapter's tensor names show which layers are adapted, and what else was trained.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    *("modules_to_tie", "target_modules_to_tie", "bias", "lora_bias"),
    # These affect only training.
    *("lora_dropout", "inference_mode", "eva_config", "velora_config", "runtime_config", "merge_weights"),
    # These take effect only together with a key that is rejected.
    *("megatron_core", "qalora_group_size", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    "peft_version",
}
# The others subtract the initial B @ A from the base or quantize it, so the adapter does not apply to the stored base.
_BASE_PRESERVING_INITS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclass(frozen=True)
class PeftConfig:
    """The fields have the names and the defaults of PEFT's LoraConfig."""

    path: Path
    lora_alpha: float
    base_model_name_or_path: str = ""
    revision: str = ""
    task_type: str = ""
    auto_mapping: dict[str, Any] = field(default_factory=dict)
    r: int = 8
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, float] = field(default_factory=dict)
    use_rslora: bool = False
    use_dora: bool = False
    fan_in_fan_out: bool = False
    modules_to_save: list[str] = field(default_factory=list)
    trainable_token_indices: list[int] | dict[str, list[int]] = field(default_factory=list)

    def get_scale(self, name: str, layer: LoraLayer) -> float:
        """Return the scale of the layer `name`, and reject a `layer` that PEFT could not load with this config."""
        rank, shape = self._match_pattern(name, self.rank_pattern, self.r), layer.tensors[LORA_A].shape
        if shape[:1] != (rank,):
            cause = f"gives {name} the rank {rank}, but its LoRA A has the shape {list(shape)}"
        elif self.use_dora != ("magnitude" in layer.tensors):
            cause = f"has use_dora={self.use_dora}, which contradicts the tensors of {name}"
        else:
            alpha = self._match_pattern(name, self.alpha_pattern, self.lora_alpha)
            return alpha / (math.sqrt(rank) if self.use_rslora else rank)
        raise AdapterError(f"{self.path} {cause}.", "Restore the config that was saved with these weights.")

    def is_in_modules_to_save(self, weight_name: str) -> bool:
        return weight_name.removesuffix(".weight").endswith(tuple(self.modules_to_save))

    def get_trainable_token_ids(self, weight_name: str) -> list[int]:
        layer_name, indices = weight_name.removesuffix(".weight"), self.trainable_token_indices
        if isinstance(indices, list):
            return indices
        return next((token_ids for name, token_ids in indices.items() if layer_name.endswith(name)), [])

    @property
    def has_linear_layers(self) -> bool:
        """Whether the adapted class stores its matrices as [out, in]. PEFT corrects fan_in_fan_out for each layer."""
        library = str(self.auto_mapping.get("parent_library", "transformers"))
        return not library.startswith("transformers") and not self.fan_in_fan_out

    def _match_pattern(self, layer_name: str, patterns: dict[str, Any], default: float) -> float:
        """Return the value of the first pattern that matches `layer_name` or a dotted suffix of it, as PEFT does."""
        for pattern, value in patterns.items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", layer_name):
                    return value
            except re.error, RecursionError, OverflowError:
                cause = f"Invalid regular expression {pattern!r:.60} in {self.path}."
                raise AdapterError(cause, "Correct it.") from None
        return default


def read_peft_config(path: Path) -> PeftConfig:
    values = {key: value for key, value in read_json(path).items() if value is not None}
    if (method := values.pop("peft_type", "unnamed")) != "LORA":
        raise AdapterError(f"Unsupported peft_type {method!s:.60} in {path}; expected LORA.", _MERGE_WITH_PEFT_ADVICE)
    init = values.pop("init_lora_weights", True)
    if (init.lower() if isinstance(init, str) else init) not in _BASE_PRESERVING_INITS:
        raise AdapterError(
            f"{path} sets init_lora_weights to {init!r:.60}, which may have modified the base before training.",
            _MERGE_WITH_PEFT_ADVICE,
        )

    supported_keys = {item.name for item in fields(PeftConfig)} - {"path"}
    for key, value in values.items():
        if key in supported_keys and not _is_valid_value(key, value):
            raise AdapterError(f"Invalid value {value!r:.60} for {key} in {path}.", "Correct it.")
        is_disabled = value is False or value in ([], {})
        if not (key in supported_keys or key in _IGNORED_KEYS or is_disabled):
            raise AdapterError(f"Unsupported value {value!r:.60} for {key} in {path}.", _MERGE_WITH_PEFT_ADVICE)
    if "lora_alpha" not in values:
        raise AdapterError(
            f"{path} has no lora_alpha, which determines the LoRA scale.", "Add the value that it was trained with."
        )
    return PeftConfig(path, **{key: value for key, value in values.items() if key in supported_keys})


def _is_valid_value(key: str, value: Any) -> bool:
    match key:
        case "r":
            return type(value) is int and 0 < value < 1 << 31
        case "lora_alpha":
            return type(value) in (int, float) and abs(value) < 1e30
        case "rank_pattern" | "alpha_pattern":
            item_key = "r" if key == "rank_pattern" else "lora_alpha"
            return isinstance(value, dict) and all(_is_valid_value(item_key, item) for item in value.values())
        case "modules_to_save":
            return isinstance(value, list) and all(isinstance(name, str) for name in value)
        case "trainable_token_indices":
            id_lists = value.values() if isinstance(value, dict) else [value]
            return all(isinstance(ids, list) and all(type(token_id) is int for token_id in ids) for ids in id_lists)
        case "use_rslora" | "use_dora" | "fan_in_fan_out":
            return isinstance(value, bool)
    return isinstance(value, dict if key == "auto_mapping" else str)
