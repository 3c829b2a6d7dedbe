"""Reads a config that a training script saved, under any key names, and finds the keys that GPT-2 does not have.

script_keys.toml holds the vocabulary. In a flat training config, only a key that names a feature of an architecture
counts. In the arguments of a model's class, so does every key that is switched on and not known to be harmless.
"""

import functools
import itertools
import math
import re
import reprlib
import tomllib
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

GELU = "gelu"  # the activation of a config that does not specify the form
_MAX_DEPTH = 8
_MAX_SECTIONS = 1000  # a small pickle can refer to one dict many times
_MAX_KEYS = 1000  # a larger dict is data
_MAX_TEXT_LENGTH = 80  # a longer key or value is not a name
_NEGATIVE_VALUES = ("", "none", "disabled")
_SCALARS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "null": None, "~": None}
_ENUM_NUMBER = re.compile(r"\w+\(-?\d+\)")  # how the unpickler gives a member whose name is not stored
_GENERIC_WORDS = re.compile(r"\b(emb|pos|enc|att)\w*")  # `use_rotary_embeddings` is about RoPE as a whole
_SWITCH_WORDS = re.compile(r"\b(use|enable|is|has|with|apply|add|do|include) | (enabled?|on|flag)$")
_NEGATION_WORDS = re.compile(
    r"\b(no|non|not|disable|without|remove|omit|ablate|drop(?= pos)|skip(?! conn)) | (disabled?|off)$"
)
_SCOPE_WORDS = re.compile(r"^((model|gpt2?|transformer|decoder|ablations?|features|flags) )+")
_SECTION_SUFFIX = re.compile(r"[_-]?(config|cfg|args|kwargs)(?=\.)", re.IGNORECASE)  # `ffn_config.act` is `ffn.act`


class Entry(NamedTuple):
    key: str  # as saved, with the keys of the enclosing dicts
    words: str  # the same as lowercase words
    value: Any

    def __str__(self) -> str:
        return f"{self.key}={reprlib.repr(self.value)}"


@dataclass(frozen=True)
class _Feature:
    name: str
    keys: list[str]
    required: bool = False
    in_model_arguments: bool = False
    is_rewritable: bool = False
    values: list[Any] = field(default_factory=list)
    at_least: str = ""
    equals: str = ""
    excludes: list[str] = field(default_factory=list)
    ignored_with: list[str] = field(default_factory=list)

    def matches_key(self, words: str) -> bool:
        pattern = _compile_patterns(*self.keys)
        return bool(pattern.search(words) or (self.required and pattern.search(_extract_subject(words))))

    def is_named_by(self, words: str) -> bool:
        """Return whether the key has no further word: `block_causal` is not a switch for the causal mask."""
        return any(_compile_patterns(*self.keys).fullmatch(text) for text in (words, _extract_subject(words)))

    def is_run_option(self, entries: list[Entry], *, in_model_arguments: bool) -> bool:
        """Return whether the feature's key is a sampling or training option in a config with these `entries`."""
        if self.in_model_arguments and not in_model_arguments:
            return True
        return any(re.fullmatch(pattern, entry.words) for pattern in self.ignored_with for entry in entries)

    def accepts_entry(self, entry: Entry, sizes: Mapping[str, float]) -> bool:
        if self.required and _NEGATION_WORDS.search(entry.words):
            return isinstance(entry.value, float) or not _is_enabled(entry.value)  # a float is a dropout rate
        if self.required and not entry.value and not isinstance(entry.value, int | float):
            return _contains_pattern("null_is_default", entry.words)
        if self.required and type(entry.value) is int and _contains_pattern("selector_words", entry.words):
            return False
        is_switch = type(entry.value) is int and entry.value in (0, 1) and _SWITCH_WORDS.search(entry.words)
        return self._has_gpt2_value(bool(entry.value) if is_switch else entry.value, sizes)

    def _has_gpt2_value(self, value: Any, sizes: Mapping[str, float]) -> bool:
        if isinstance(value, list | tuple):
            items = map(parse_scalar, value)
            return all(not isinstance(item, list | tuple) and self._has_gpt2_value(item, sizes) for item in items)
        if isinstance(value, str):
            if _ENUM_NUMBER.fullmatch(value):
                return False
            name = _normalize_name(value)
            if any(re.fullmatch(str(pattern), name) for pattern in self.values):
                return True
            return not (_is_enabled(value) or (self.required and name in _NEGATIVE_VALUES))
        if isinstance(value, bool):
            return value == self.required
        if not isinstance(value, int | float):
            return value is None and not self.required
        if self.equals:
            return math.isclose(value, sizes.get(self.equals, math.nan), rel_tol=1e-6) or value in self.values
        if self.required:
            return value == 1 or value >= sizes.get(self.at_least, math.inf) or (value > 0 and value % 1 > 0)
        return not _is_enabled(value) or value in self.values or value >= sizes.get(self.at_least, math.inf)


@dataclass
class ScriptConfig:
    """One dict of a saved config, with the entries of its subsections, such as `attention.type`."""

    name: str  # its own key, or the stem of its file; empty for the top level of a checkpoint
    document: Mapping[str, Any]
    key_path: str = ""  # from the top level of the document
    parent: ScriptConfig | None = None
    entries: list[Entry] = field(default_factory=list)
    skipped_sections: list[Entry] = field(default_factory=list)  # whose entries were not parsed

    def get_values(self, fact: str) -> list[Entry]:
        """Return the entries that give `fact`, which is a name from [facts]."""
        return [entry for entry in self.entries if self._get_fact(entry) == fact and entry.value is not None]

    def get_sizes(self, fact: str) -> list[int]:
        """Some JSON writers store 12 as 12.0. A size of 0 is ignored."""
        values = [entry.value for entry in self.get_values(fact) if type(entry.value) in (int, float)]
        return [int(value) for value in values if 0 < value < math.inf and value == int(value)]

    @functools.cached_property
    def has_sizes(self) -> bool:
        return any(map(self.get_sizes, ("n_embd", "n_layer", "n_head")))

    @functools.cached_property
    def has_training_keys(self) -> bool:
        return any(_is_training_key(entry) for entry in self.entries)

    @property
    def has_unnamed_fields(self) -> bool:
        """Whether it holds a config that was saved without its keys, as a named tuple is."""
        return any(
            isinstance(entry.value, list | tuple)
            and _matches_pattern("config_sections", words := _split_words(entry.key.rpartition(".")[2]))
            and not (words.startswith("train") or _contains_pattern("unrelated_sections", words))
            for entry in self.entries
        )

    def find_model_arguments(self) -> ScriptConfig | None:
        """Return the outermost config that holds the arguments of the model's class, and that contains this one.

        The top level of a checkpoint is never one: it holds whatever else the script saved.
        """
        is_model_section = _matches_pattern("model_sections", _split_words(self.name))
        if not self.name or (self.has_training_keys and not is_model_section):
            return None
        outer = self.parent.find_model_arguments() if self.parent else None
        return outer or (self if is_model_section or self.has_sizes else None)

    def read_dropouts(self) -> dict[str, Any]:
        names = ("dropout", "drop_emb", "drop_att", "drop_ff")
        return {name: entry.value for name in names for entry in self.get_values(name)}

    def contradicts_dropout(self, rates: Mapping[str, float]) -> bool:
        """Return whether an entry may make the run's dropout differ from `rates`, which the known keys gave."""

        def is_conflict(entry: Entry) -> bool:
            if _matches_pattern("layer_drop_keys", entry.words):
                return _is_enabled(entry.value)
            fact = self._get_fact(entry)
            if isinstance(entry.value, bool):
                is_disabled = entry.value == bool(_NEGATION_WORDS.search(entry.words))
                return is_disabled and _extract_subject(entry.words).endswith("dropout") and any(rates.values())
            if fact == "dropout" or not _matches_pattern("dropout_keys", entry.words):
                return False
            rate = rates.get(fact or "drop_ff")  # an unknown key names a projection or the MLP
            values = entry.value if isinstance(entry.value, list | tuple) else [entry.value]
            return any(isinstance(value, int | float) and 0 <= value < 1 and value != rate for value in values)

        return any(map(is_conflict, self.entries))

    def read_hyperparameters(self) -> Iterator[tuple[str, Any]]:
        """Yield each fact that changes the logits, under the names that mapping tables use. A fact may repeat."""
        yield from (("n_head", count) for count in self.get_sizes("n_head"))
        for fact in ("epsilon", "scale_by_width", "scale_by_layer", "attention_scales"):
            yield from ((fact, entry.value) for entry in self.get_values(fact))
        activations = list(filter(None, map(self._parse_activation, self.get_values("activation"))))
        forms = ["tanh" if _is_enabled(entry.value) else "exact" for entry in self.get_values("gelu_is_tanh")]
        if set(activations) <= {GELU}:  # a flag for the form has no effect on another activation
            activations = forms or activations
        yield from (("activation", activation) for activation in activations)

    def find_unknown_activations(self) -> list[Entry]:
        return [entry for entry in self.get_values("activation") if not self._parse_activation(entry)]

    def find_unsupported_entries(
        self, sizes: Mapping[str, float], known_keys: Collection[str], *, include_unknown: bool
    ) -> list[tuple[Entry, str]]:
        """Return each entry that may make the model compute something else, with the name of its feature, or ""."""
        entries = [entry for entry in self.entries if not self._is_read(entry, known_keys)]
        entries = [entry for entry in entries if include_unknown or not _is_run_option(entry)]
        switches = [entry for entry in entries if not _is_harmless(entry)]
        disabled_features, disabled_words = _find_disabled_features(switches, sizes)

        unsupported = []
        for entry in [*entries, *(self.skipped_sections if include_unknown else [])]:
            is_harmless = _is_harmless(entry)
            feature = None if is_harmless else _find_feature(entry.words)
            if feature and feature.accepts_entry(entry, sizes):
                if not (feature.required and entry.value is True) or feature.is_named_by(entry.words):
                    continue
                feature = None
            if feature and feature.is_run_option(self.entries, in_model_arguments=include_unknown):
                continue
            if feature and feature.name in disabled_features and not isinstance(entry.value, bool):
                continue
            if not (feature and feature.required) and any(words < set(entry.words.split()) for words in disabled_words):
                continue
            if feature or (_has_foreign_value(entry) and not (is_harmless and _has_run_word(entry.words))):
                unsupported.append((entry, feature.name if feature else "another architecture"))
            elif include_unknown and not is_harmless and _is_enabled(entry.value):
                unsupported.append((entry, ""))
        return unsupported

    def find_excluding_entries(self, fault_code: str, sizes: Mapping[str, float]) -> list[Entry]:
        """Return the entries that exclude the probe's fault `fault_code`, or none if another entry enables it."""
        patterns = [keys for codes, keys in _load_vocabulary()["faults"].items() if re.fullmatch(codes, fault_code)]
        entries = []
        for entry, pattern in itertools.product(self.entries, patterns):
            names = [
                _extract_subject(entry.words),
                _normalize_name(entry.value) if isinstance(entry.value, str) else "",
            ]
            feature = None if _matches_pattern("context_keys", entry.words) else _find_feature(entry.words)
            if feature and any(re.fullmatch(pattern, name) for name in names):
                if not feature.accepts_entry(entry, sizes):
                    return []
                entries.append(entry)
        return entries

    def _is_read(self, entry: Entry, known_keys: Collection[str]) -> bool:
        """A null gives no fact, but `activation=None` may turn a feature off."""
        fact = self._get_fact(entry)
        if entry.value is None and fact in ("activation", "scale_by_width"):
            return False
        return entry.key in known_keys or fact is not None

    def _parse_activation(self, entry: Entry) -> str | None:
        if not isinstance(entry.value, str):
            return None
        name = _normalize_name(entry.value)
        if name == GELU and entry.key == "activation_function":  # transformers' key, in which that is the exact form
            return "exact"
        if entry.value == "tanh" and "emb_dim" in self.document:  # in GPTModel's cfg, that is tanh GELU
            return "tanh"
        return next((key for key, names in _load_vocabulary()["activations"].items() if name in names), None)

    def _get_fact(self, entry: Entry) -> str | None:
        fact = _find_fact("facts", entry.words)
        if fact is None and (fact := _find_fact("model_facts", entry.words)):
            return fact if self.name and not self.has_training_keys else None
        return fact


def parse_configs(document: Mapping[str, Any], name: str = "") -> list[ScriptConfig]:
    """Return the config that `document` is and those inside it, the outer ones first. `name` is its own key."""
    configs = [ScriptConfig(name, document)]
    pending: list[tuple[ScriptConfig, tuple[str, ...], Mapping[Any, Any], int]] = [(configs[0], (), document, 0)]
    for config, parents, section, depth in itertools.islice(pending, _MAX_SECTIONS):  # it grows during the loop
        for key, value in section.items():
            if not isinstance(key, str) or len(key) > _MAX_TEXT_LENGTH:
                continue
            path, words = ".".join([*parents, key]), _split_words(key)
            if not isinstance(value, dict):
                config.entries.append(Entry(path, _split_words(_SECTION_SUFFIX.sub("", path)), parse_scalar(value)))
                layers = _get_layer_values(config.entries[-1])[:_MAX_SECTIONS]
                pending += [(config, (), layer, depth + 1) for layer in layers if isinstance(layer, dict)]
            elif (
                depth >= _MAX_DEPTH
                or _is_data(value)
                or _contains_pattern("other_model_sections", words)
                or (_contains_pattern("unrelated_sections", words) and not _has_size_key(value))
            ):
                config.skipped_sections.append(Entry(path, _split_words(path), value))
            elif (_has_size_key(value) and not is_foreign_name(key)) or (
                _matches_pattern("config_sections", words) and not _find_feature(words.rpartition(" ")[0] or words)
            ):
                configs.append(ScriptConfig(key, value, f"{config.key_path}.{path}".lstrip("."), config))
                pending.append((configs[-1], (), value, depth + 1))
            else:
                pending.append((config, (*parents, key), value, depth + 1))
    return configs


def is_rewritable_switch(entry: Entry) -> bool:
    """Return whether `entry` selects a feature that an exact rewrite removes, with no numeric parameter."""
    feature = _find_feature(entry.words)
    return feature is not None and feature.is_rewritable and isinstance(entry.value, bool | str | None)


def is_foreign_name(name: str) -> bool:
    """Return whether the name of a class or a section, such as `RotaryAttention`, is from another architecture."""
    return _contains_pattern("foreign_values", _split_words(name))


def _is_training_key(entry: Entry) -> bool:
    """The key may be in a subsection, as `train.lr` is."""
    keys = (entry.words, _split_words(entry.key.rpartition(".")[2]))
    return any(_matches_pattern("training_keys", _SWITCH_WORDS.sub("", words)) for words in keys)


def _is_harmless(entry: Entry) -> bool:
    """Only the whole key counts: `local_steps` is not a training option, although `warmup_steps` is."""
    keys = [entry.words, _SWITCH_WORDS.sub("", entry.words), _extract_subject(entry.words)]
    section, _, key = _SECTION_SUFFIX.sub("", entry.key).rpartition(".")
    if _matches_pattern("component_sections", _split_words(section)) and not _find_feature(entry.words):
        keys.append(_extract_subject(_split_words(key)))
    return _is_training_key(entry) or any(_matches_pattern("harmless_keys", words) for words in keys)


def _is_run_option(entry: Entry) -> bool:
    """A tensor is the state of a run, unless its key names a feature."""
    is_count = type(entry.value) is int and _matches_pattern("count_keys", entry.words)
    is_state_key = _matches_pattern("state_keys", entry.words) or not _find_feature(entry.words)
    return is_count or (is_state_key and hasattr(entry.value, "shape")) or _has_run_word(entry.words)


def _has_run_word(words: str) -> bool:
    """A word that parameters of a feature have too, as in `rope_freq`, does not make that key a training option."""
    if not _contains_pattern("run_words", words):
        return False
    remainder = _compile_patterns(*_load_vocabulary()["parameter_words"]).sub("", words)
    is_parameter = _find_feature(words) or _find_feature(" ".join(remainder.split()))
    return not is_parameter or _contains_pattern("run_words", remainder)


def _is_data(section: Mapping[Any, Any]) -> bool:
    """A vocabulary maps each of many tokens to an id of its own, and may hold tokens such as "window"."""
    ids = {value for value in section.values() if type(value) is int}
    return len(section) > _MAX_KEYS or len(ids) == len(section) > 16


def _has_size_key(section: Mapping[Any, Any]) -> bool:
    keys = (key for key in section if isinstance(key, str) and len(key) <= _MAX_TEXT_LENGTH)
    return any(_find_fact("facts", _split_words(key)) in ("n_embd", "n_layer", "n_head") for key in keys)


def _find_disabled_features(entries: list[Entry], sizes: Mapping[str, float]) -> tuple[set[str], list[set[str]]]:
    """Return the parts that a switch turns off, and each switch's words: `use_rope=False` disables `rope_theta`."""
    disabled_features, disabled_words = set(), []
    for entry in entries:
        feature, subject = _find_feature(entry.words), _SWITCH_WORDS.sub("", entry.words)
        if feature and feature.required:
            if isinstance(entry.value, str) and feature.accepts_entry(entry, sizes):
                disabled_features.update(feature.excludes)
        elif entry.value is False:
            disabled_words.append(set(subject.split()))
            if feature and not _GENERIC_WORDS.sub("", _compile_patterns(*feature.keys).sub("", subject)).strip():
                disabled_features.add(feature.name)
    return disabled_features, disabled_words


def parse_scalar(value: Any) -> Any:
    """A safetensors header and a YAML file give numbers and booleans as text."""
    if not isinstance(value, str) or len(value) > _MAX_TEXT_LENGTH:
        return value
    if value == "None":  # from a dict's repr
        return None
    if value.lower() in _SCALARS:
        return _SCALARS[value.lower()]
    for parse in (int, float):
        with suppress(ValueError):
            return parse(value)
    return value


def _is_enabled(value: Any) -> bool:
    if isinstance(value, str):
        return value.lower() not in _load_vocabulary()["off_values"]
    if isinstance(value, list | tuple):
        return any(isinstance(item, list | tuple) or _is_enabled(item) for item in value)
    if isinstance(value, dict):
        return bool(value) and parse_scalar(value.get("enabled")) is not False
    return value not in (0, -1) if isinstance(value, int | float) else value is not None


def _get_layer_values(entry: Entry) -> Sequence[Any]:
    """Return the items of a list that configures each layer. Any other list, such as a run's tags, gives none."""
    is_per_layer = isinstance(entry.value, list | tuple) and _contains_pattern("layer_words", entry.words)
    return entry.value if is_per_layer else ()


def _has_foreign_value(entry: Entry) -> bool:
    """A tuple may be a config whose field names the pickle does not store, as a named tuple's."""
    items = entry.value if isinstance(entry.value, tuple) else _get_layer_values(entry) or [entry.value]
    texts = [_split_words(item) for item in items if isinstance(item, str) and len(item) <= _MAX_TEXT_LENGTH]
    categories = ["foreign_values", *(["foreign_models"] if _matches_pattern("model_type_keys", entry.words) else [])]
    return any(_contains_pattern(category, text) for category in categories for text in texts)


def _normalize_name(text: str) -> str:
    """`torch.nn.GELU(approximate='tanh')` becomes "geluapproximatetanh"."""
    return re.sub(r"[^a-z0-9]", "", re.sub(r"^(\w+\.)+|inplace=\w+", "", text).lower())


@functools.lru_cache(maxsize=4096)
def _split_words(key: str) -> str:
    spaced = re.sub(r"(?<=[a-z0-9]{2})(?=[A-Z])|(?=[A-Z][a-z]{3})", " ", key)  # not inside RoPE or muP
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


@functools.lru_cache(maxsize=4096)
def _extract_subject(words: str) -> str:
    """Return what a switch turns on or off: "residual" for `use_residual`, `no_residual` and `block.residual`."""
    return _SCOPE_WORDS.sub("", _NEGATION_WORDS.sub("", _SWITCH_WORDS.sub("", words)))


@functools.lru_cache(maxsize=4096)
def _find_fact(section: str, words: str) -> str | None:
    return next((fact for fact, pattern in _load_vocabulary()[section].items() if re.fullmatch(pattern, words)), None)


@functools.lru_cache(maxsize=4096)
def _find_feature(words: str) -> _Feature | None:
    return next((feature for feature in _load_features() if feature.matches_key(words)), None)


def _contains_pattern(category: str, words: str) -> bool:
    return bool(_compile_patterns(*_load_vocabulary()[category]).search(words))


def _matches_pattern(category: str, words: str) -> bool:
    return bool(_compile_patterns(*_load_vocabulary()[category]).fullmatch(words))


@functools.cache
def _compile_patterns(*alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"\b({'|'.join(alternatives)})\b")


@functools.cache
def _load_features() -> list[_Feature]:
    return [_Feature(**fields) for fields in _load_vocabulary()["features"]]


@functools.cache
def _load_vocabulary() -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name("script_keys.toml").read_text(encoding="utf-8"))
