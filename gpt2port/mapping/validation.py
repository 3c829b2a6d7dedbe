"""Validates a merged TOML document and builds its `Table`. Helpers raise ValueError, to which a location is added."""

import difflib
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from gpt2port.errors import InvalidTableError
from gpt2port.formats import FORMAT_NAMES
from gpt2port.mapping import names
from gpt2port.mapping.shapes import Dim
from gpt2port.mapping.table import (
    HEAD_COUNT,
    IS_LOWER_BY_MASK_NAME,
    Buffer,
    ConfigSection,
    DirectorySection,
    OptimizerSection,
    Rule,
    Table,
    ValueType,
    WrapperSection,
    get_fields_by_key,
)
from gpt2port.tokenizer import STYLES
from gpt2port.utils import limits

_PROGRAMS = (
    *("transformers", "transformer-lens", "llama.cpp", "ollama", "onnxruntime", "tensorflow"),
    *("book:GPTModel", "book:GPTModelFast", "book:kv_cache"),
)
_TYPE_NAMES: dict[Any, str] = {
    **{str: "a string", int: "an integer", bool: "true or false", list: "a list", dict: "a table"},
    bool | str: "true or a string",
    str | list: "a string or a list",
}
_SIZES_OUTSIDE_SHAPES = (HEAD_COUNT, "n_class")

type Schema = dict[str, tuple[Dim, ...]]


def validate_table(document: dict[str, Any], name: str, depth: int, is_builtin: bool) -> Table:
    """Return the table that `document` describes, or raise an error that names the invalid section or rule."""
    with _locate_errors(name, "its top-level keys"):
        raw = _parse_section(Table, document, name=name, depth=depth, is_builtin=is_builtin, document=document)
        _validate_top_level(raw)
    variables, rules, buffers = {}, {}, {}
    for variable, shape in raw.variables.items():
        with _locate_errors(name, f'the variable "{variable}"'):
            variables[_validate_pattern(variable)] = _parse_shape(shape)
    with _locate_errors(name, "[tied]"):
        _validate_ties(raw.tied, variables)
    for variable, rule in raw.rules.items():
        with _locate_errors(name, f'the rule for "{variable}"'):
            _validate_choice(variable, variables, "variable")
            rules[variable] = _parse_rule(variable, rule, variables[variable])
    for pattern, buffer in raw.buffers.items():
        with _locate_errors(name, f'the buffer "{pattern}"'):
            buffers[_validate_pattern(pattern)] = _parse_buffer(buffer)

    tensor_patterns = [*buffers, *(target for rule in rules.values() for target in rule.to)]
    size_names = _collect_size_names(variables, tensor_patterns)

    def parse_section[T](key: str, parse: Callable[[Any], T]) -> T:
        with _locate_errors(name, f"[{key}]"):
            _validate_json(document.get(key, {}))
            return parse(document.get(key, {}))

    table = replace(
        raw,
        variables=variables,
        rules=rules,
        buffers=buffers,
        # The table's own names override an inherited alias.
        suffix_aliases={a: b for a, b in raw.suffix_aliases.items() if not any(p.endswith(a) for p in tensor_patterns)},
        formats=raw.formats or ["pth", "safetensors", "tf", "dcp"],
        classifiers=[],
        config=parse_section("config", lambda entries: _parse_config_section(entries, size_names)),
        directory=parse_section("folder", _parse_directory_section),
        wrapper=parse_section("wrapper", lambda entries: _parse_section(WrapperSection, entries)),
        optimizer=parse_section("optimizer", _parse_optimizer_section) if "optimizer" in document else None,
        fixed=parse_section("fixed", lambda f: {k: Dim.parse(v) if k in size_names else v for k, v in f.items()}),
        extra_heads=parse_section("extra_heads", dict),
    )
    _validate_rule_set(table)
    return table


@contextmanager
def _locate_errors(table_name: str, location: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise InvalidTableError(
            f"{table_name} has an error in {location}: {error}.",
            "`gpt2port mappings show gptmodel` prints a valid table.",
        ) from None


def _validate_top_level(table: Table) -> None:
    _validate_types({"classifier": wrap_in_list(table.classifiers)}, {"classifier": (list, str)})
    for format_name in table.formats:
        _validate_choice(format_name, FORMAT_NAMES, "format")
    if table.program is not None:
        _validate_choice(table.program, _PROGRAMS, "program")


def _validate_ties(ties: dict[str, str], variables: Schema) -> None:
    for variable, fallback in ties.items():
        _validate_choice(variable, variables, "variable")
        _validate_choice(fallback, variables.keys() - ties.keys(), "variable")
        if names.list_placeholders(variable + fallback):
            raise ValueError("tied variables cannot have a placeholder")


def _validate_rule_set(table: Table) -> None:
    used_targets = set(table.buffers)
    for variable, rule in table.rules.items():
        with _locate_errors(table.name, f'the rule for "{variable}"'):
            if rule.optional and not table.has_default(variable):
                raise ValueError("`optional` requires a variable that is in [tied] or `zeros`")
            if rule.tied and variable not in table.tied:
                raise ValueError("`tied` requires a variable that is in [tied]")
            for target in rule.to:
                if target in used_targets:
                    raise ValueError(f'duplicate target "{target}"')
                used_targets.add(target)
    with _locate_errors(table.name, "[rules]"):
        if unmapped := [name for name in table.variables if name not in table.rules and not table.has_default(name)]:
            raise ValueError("there is no rule for " + ", ".join(f'"{variable}"' for variable in unmapped))
        if not table.rules:
            raise ValueError("there is no rule")


def _collect_size_names(variables: Schema, tensor_patterns: list[str]) -> frozenset[str]:
    counts = [names.get_count_name(p) for name in [*variables, *tensor_patterns] for p in names.list_placeholders(name)]
    return frozenset([*_SIZES_OUTSIDE_SHAPES, *counts, *(dim.size for dims in variables.values() for dim in dims)])


def _parse_rule(variable: str, entries: Any, dims: tuple[Dim, ...]) -> Rule:
    if not isinstance(entries, dict) or not entries.get("to"):
        raise ValueError('`to` is required, as in { to = "name" }')
    rule = _parse_section(Rule, entries | {"to": wrap_in_list(entries["to"])}, variable=variable)
    squeeze = _normalize_axis("squeeze", rule.squeeze, len(dims))
    squeezed_dims = [dim for axis, dim in enumerate(dims) if axis != squeeze]
    rank = len(squeezed_dims)
    rule = replace(
        rule,
        to=tuple(map(_validate_pattern, rule.to)),
        squeeze=squeeze,
        split=_normalize_axis("split", rule.split, rank),
        order=tuple(rule.order),
        shares=tuple(rule.shares),
        heads=_normalize_axis("heads", rule.heads, rank),
        optional=variable if entries.get("optional") is True else rule.optional or None,
    )
    if squeeze is not None and dims[squeeze] != Dim(1):
        raise ValueError(f"`squeeze` names an axis of length {dims[squeeze]}, not 1")
    if rule.transpose and (rank < 2 or (rank > 2 and Dim(1) in squeezed_dims[-2:])):
        raise ValueError("`transpose` requires a matrix")
    _validate_split(rule, has_shares="shares" in entries)
    if rule.heads_first and rule.heads is None:
        raise ValueError("`heads_first` requires `heads`, the axis to split into heads")
    if rule.heads is not None and any("head" in names.list_placeholders(target) for target in rule.to):
        raise ValueError("`heads` and the placeholder {head} are mutually exclusive")
    max_unit_axes = limits.MAX_RANK - rank - (rule.heads is not None)
    if not 0 <= rule.unit_axes <= max_unit_axes:
        raise ValueError(f"`unit_axes` must be from 0 to {max_unit_axes}")
    return rule


def _validate_split(rule: Rule, has_shares: bool) -> None:
    placeholders = names.list_placeholders(rule.variable)
    for target in rule.to:
        if missing := set(placeholders) - set(names.list_placeholders(target)):
            raise ValueError(f'"{target}" lacks {{{missing.pop()}}}')
    has_extra_placeholder = any(len(names.list_placeholders(target)) > len(placeholders) for target in rule.to)
    if rule.split is None and (len(rule.to) > 1 or rule.order or has_extra_placeholder):
        raise ValueError("several targets, an extra placeholder or `order` require `split`, the axis to split")
    if sorted(rule.order) != list(range(len(rule.order))):
        raise ValueError("`order` must be a permutation of 0, 1, ...")
    if has_shares and (len(rule.to) < 2 or len(rule.shares) != len(rule.to) or min(rule.shares) < 1):
        raise ValueError("`shares` must have one positive integer for each of several targets")
    if has_shares and has_extra_placeholder:
        raise ValueError("`shares` cannot be combined with an extra placeholder, which splits into equal parts")


def _parse_buffer(entries: Any) -> Buffer:
    if isinstance(entries, dict) and "value" in entries:
        _validate_types(entries, {"value": str})  # a string, since JSON has no -inf
        return Buffer((), value=float(entries["value"]))
    _validate_types(entries, {"shape": list, "ones": str})
    _validate_choice(entries.get("ones", ""), IS_LOWER_BY_MASK_NAME, "value of `ones`")
    shape = _parse_shape(entries.get("shape"))
    if len(shape) < 2:
        raise ValueError("a mask must have at least two axes")
    return Buffer(shape, IS_LOWER_BY_MASK_NAME[entries["ones"]])


def _parse_config_section(entries: Any, size_names: frozenset[str]) -> ConfigSection:
    section = _parse_section(ConfigSection, entries)
    keys = {name: wrap_in_list(layout_keys) for name, layout_keys in section.keys.items()}
    if not all(layout_keys and all(isinstance(key, str) for key in layout_keys) for layout_keys in keys.values()):
        raise ValueError("each of `keys` must be a string or a list of strings")
    if section.file is not None:
        _validate_file_name(section.file)
    return replace(section, keys=keys, size_names=size_names)


def _parse_directory_section(entries: Any) -> DirectorySection:
    section = _parse_section(DirectorySection, entries)
    _validate_choice(section.tokenizer or "hf", STYLES, "tokenizer style")
    for name in [*(part for path in section.weights.values() for part in path.split("/", 1)), *section.extra_files]:
        _validate_file_name(name)
    return section


def _parse_optimizer_section(entries: Any) -> OptimizerSection:
    section = _parse_section(OptimizerSection, entries)
    if set(section.default_hyperparameters) not in (set(), {"lr", "beta1", "beta2", "weight_decay"}):
        raise ValueError("`fresh` must have lr, beta1, beta2 and weight_decay")
    return section


def _parse_section[T](section_class: type[T], entries: Any, /, **other_fields: object) -> T:
    fields = get_fields_by_key(section_class)
    _validate_types(entries, {key: field.metadata["type"] for key, field in fields.items()})
    return section_class(**other_fields, **{fields[key].name: value for key, value in entries.items()})


def _validate_types(entries: Any, types: Mapping[str, ValueType]) -> None:
    if not isinstance(entries, dict):
        raise ValueError("it must be a table")
    for key, value in entries.items():
        _validate_choice(key, types, "key")
        value_type, item_type = expected if isinstance(expected := types[key], tuple) else (expected, None)
        if not isinstance(value, value_type) or (value_type is int and isinstance(value, bool)):
            raise ValueError(f"`{key}` must be {_TYPE_NAMES[value_type]}, not {value!r}")
        items: Any = value.values() if isinstance(value, dict) else value
        if item_type and (invalid_items := [item for item in items if not isinstance(item, item_type)]):
            raise ValueError(f"`{key}` cannot contain {invalid_items[0]!r}")


def _validate_choice(value: str, choices: Collection[str], noun: str) -> None:
    if value not in choices:
        matches = difflib.get_close_matches(value[:200], choices, 1)
        hint = f'did you mean "{matches[0]}"' if matches else f"expected one of {', '.join(sorted(choices)[:20])}"
        raise ValueError(f'unknown {noun} "{value}" ({hint})')


def _normalize_axis(key: str, axis: int | None, rank: int) -> int | None:
    if axis is None:
        return None
    if not -rank <= axis < rank:
        raise ValueError(f"`{key} = {axis}` is out of range for a tensor of rank {rank}")
    return axis % rank


def _parse_shape(value: object) -> tuple[Dim, ...]:
    if not isinstance(value, list) or len(value) > limits.MAX_RANK:
        raise ValueError(f"a shape must be a list of up to {limits.MAX_RANK} lengths")
    return tuple(map(Dim.parse, value))


def _validate_pattern(text: str) -> str:
    placeholders = names.list_placeholders(text)
    if not text or not text.isprintable() or not text.count("{") == text.count("}") == len(placeholders):
        raise ValueError(f'"{text}" is not a name with placeholders such as {{layer}}')
    if len(set(placeholders)) != len(placeholders) or len(placeholders) > 3:
        raise ValueError(f'"{text}" repeats a placeholder, or has more than three')
    return text


def _validate_file_name(text: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", text):
        raise ValueError(f'"{text}" is not a plain file name')


def _validate_json(entries: dict[str, Any]) -> None:
    try:
        json.dumps(entries)
    except TypeError:
        raise ValueError("a date or a time cannot be stored in a config") from None


def wrap_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value
