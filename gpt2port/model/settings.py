"""A model's settings that change no logit: special ids, dropout, labels, generation defaults and unknown keys."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gpt2port.formats.history import SIDECAR_KEY
from gpt2port.model.config import DEFAULT_DROPOUT, DROPOUT_KEYS, ModelConfig
from gpt2port.model.setting_types import cast_values
from gpt2port.tokenizer import SpecialIds

GENERATION_FILE = "generation_config.json"

# Each setting's canonical name in tables -> its key in transformers.
_HF_KEYS = {
    "bos_id": "bos_token_id",
    "eos_id": "eos_token_id",
    "pad_id": "pad_token_id",
    "drop_emb": "embd_pdrop",
    "drop_att": "attn_pdrop",
    "drop_ff": "resid_pdrop",
}
CLASS_KEY = "architectures"  # stored only if nothing else implies the class, as for a token classifier
LABEL_KEYS = ("id2label", "label2id", "problem_type")
_DEFAULT_KEY_PATTERN = re.compile(
    r"summary_\w+|scale_attn_\w+|output_\w+|initializer_range|use_cache|add_cross_attention|reorder_and_upcast_attn"
    r"|task_specific_params|tokenizer_class|transformers_version|_from_model_config"
)
_GENERATION_KEY = "generation_config"
# Starts the tokenizer_class of an output that has no usable tokenizer. With a real class or none, AutoTokenizer would
# return a tokenizer with an empty vocabulary; with an unknown class, it raises.
_MISSING_PREFIX = "Missing"
_UNNAMED_CLASS = "Tokenizer"


@dataclass(frozen=True)
class Settings:
    """Stored under transformers' keys, since no other program has a key for each. An absent key is unset."""

    entries: dict[str, Any] = field(default_factory=dict)  # as in config.json
    generation: dict[str, Any] | None = None  # as in generation_config.json

    def __post_init__(self) -> None:
        entries = cast_values(self.entries)
        entries.pop("quantization_config", None)  # the weights are floats; transformers would load them as quantized
        if self.tokenizer_class == _MISSING_PREFIX + _UNNAMED_CLASS:
            del entries["tokenizer_class"]
        elif self.tokenizer_class:
            entries["tokenizer_class"] = self.tokenizer_class.removeprefix(_MISSING_PREFIX)
        object.__setattr__(self, "entries", entries)
        object.__setattr__(self, "generation", self.generation and cast_values(self.generation))

    @classmethod
    def from_canonical(cls, values: Mapping[str, Any]) -> Self:
        """Build from `values` under their canonical names. `dropout` sets all three rates."""
        rates = dict.fromkeys(DROPOUT_KEYS, values["dropout"]) if "dropout" in values else {}
        values = rates | {name: values[name] for name in _HF_KEYS if name in values}
        return cls(
            {_HF_KEYS[name]: value for name, value in values.items() if name not in DROPOUT_KEYS or _is_rate(value)}
        )

    def to_canonical(self) -> dict[str, Any]:
        """Return the settings that have a canonical name, under that name."""
        values = {name: self.entries[key] for name, key in _HF_KEYS.items() if key in self.entries}
        if "drop_ff" in values:
            values["dropout"] = values["drop_ff"]
        return values

    @classmethod
    def from_json(cls, document: Mapping[str, Any]) -> Self:
        """Build from a file's metadata, or from the sidecar file of a format that stores none."""
        entries = {key: value for key, value in document.items() if key != SIDECAR_KEY}
        generation = entries.pop(_GENERATION_KEY, None)
        return cls(entries, generation if isinstance(generation, dict) else None)

    def to_json(self) -> dict[str, Any]:
        document = self.entries if self.generation is None else self.entries | {_GENERATION_KEY: self.generation}
        return json.loads(json.dumps(document, default=str, skipkeys=True))

    def __or__(self, other: Settings) -> Settings:
        """Merge as dicts do: `other` takes precedence."""
        return Settings(self.entries | other.entries, self.generation if other.generation is None else other.generation)

    def get_special_ids(self, vocab_size: int) -> SpecialIds:
        """Return the ids that transformers' `generate` would use. An id >= `vocab_size` is a stale default."""

        def get_ids(key: str) -> list[int]:
            for document in (self.generation or {}, self.entries):
                value = document.get(key)
                candidates = value if isinstance(value, list | tuple) else [value]
                if valid_ids := [i for i in candidates if type(i) is int and 0 <= i < vocab_size]:
                    return list(dict.fromkeys(valid_ids))
            return []

        bos, pad = get_ids("bos_token_id"), get_ids("pad_token_id")
        return SpecialIds(tuple(get_ids("eos_token_id")), bos[0] if bos else None, pad[0] if pad else None)

    @classmethod
    def from_special_ids(cls, ids: SpecialIds) -> Self:
        stop = list(ids.stop) if len(ids.stop) > 1 else next(iter(ids.stop), None)
        values = {"bos_id": ids.bos, "eos_id": stop, "pad_id": ids.pad}
        return cls.from_canonical({name: value for name, value in values.items() if value is not None})

    def replace_special_ids(self, ids: SpecialIds) -> Settings:
        """Return a copy in which both configs have each of `ids` that is set."""
        entries = Settings.from_special_ids(ids).entries
        return Settings(self.entries | entries, None if self.generation is None else self.generation | entries)

    def fill_special_ids(self, ids: SpecialIds, vocab_size: int) -> Settings:
        """Return a copy with the EOS and BOS of `ids` in each config that has none within the vocabulary."""

        def fill_ids(document: dict[str, Any]) -> dict[str, Any]:
            valid_ids = Settings(document).get_special_ids(vocab_size)
            missing_ids = SpecialIds(() if valid_ids.stop else ids.stop, ids.bos if valid_ids.bos is None else None)
            return document | Settings.from_special_ids(missing_ids).entries

        return Settings(fill_ids(self.entries), None if self.generation is None else fill_ids(self.generation))

    def has_custom_values(self) -> bool:
        """Return whether there is a non-default dropout, or a key that transformers does not write by default."""
        keys = [*self.entries, *(self.generation or {})]
        has_custom_key = any(key not in _HF_KEYS.values() and not _DEFAULT_KEY_PATTERN.fullmatch(key) for key in keys)
        return has_custom_key or any(rate != DEFAULT_DROPOUT for rate in self.get_dropout_rates().values())

    def get_dropout_rates(self) -> dict[str, float]:
        """Return the configured dropout rates, under the keys of GPTModel's `cfg`."""
        return {name: rate for name, rate in self.to_canonical().items() if name in DROPOUT_KEYS and _is_rate(rate)}

    @property
    def tokenizer_class(self) -> str | None:
        name = self.entries.get("tokenizer_class")
        return name if isinstance(name, str) else None

    @property
    def missing_tokenizer_class(self) -> str:
        """The tokenizer_class that makes AutoTokenizer raise. A `Settings` that reads it has the original again."""
        return _MISSING_PREFIX + (self.tokenizer_class or _UNNAMED_CLASS)

    def drop_keys(self, *keys: str) -> Self:
        return replace(self, entries={key: value for key, value in self.entries.items() if key not in keys})

    def drop_stale_labels(self, config: ModelConfig) -> Self:
        """Drop labels whose count is not `config.n_out`, since they belong to a replaced head."""
        labels = self.entries.get("id2label")
        is_stale = config.is_classifier and isinstance(labels, dict) and len(labels) != config.n_out
        return self.drop_keys(*LABEL_KEYS) if is_stale else self


def _is_rate(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= 1
