"""Matches a file's tensors to a table, which yields the variables and every mismatched name or shape."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpt2port.errors import LayoutMismatchError
from gpt2port.mapping import names, shapes
from gpt2port.mapping.shapes import Dim
from gpt2port.mapping.slots import Slot
from gpt2port.mapping.table import HEAD_COUNT, Rule, Table
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils import limits

# The name components that torch's wrapper modules insert, at any depth.
_WRAPPER_COMPONENT = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_MAX_LINES_PER_CATEGORY = 5


@dataclass
class TableMatch:
    """The result of matching tensors to a table."""

    table: Table
    prefix: str  # of every name, such as `module.`
    sizes: dict[str, int] = field(default_factory=dict)
    variables: dict[str, Tensor] = field(default_factory=dict)
    sources: dict[str, list[str]] = field(default_factory=dict)  # variable -> the names of its tensors
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    shape_errors: dict[str, str] = field(default_factory=dict)  # name -> what is wrong with its shape or dtype
    skipped: list[str] = field(default_factory=list)
    skipped_on_request: list[str] = field(default_factory=list)
    extra_heads: dict[str, str] = field(default_factory=dict)  # name without the prefix -> name in the file
    has_buffers: bool = False

    @property
    def mismatch_count(self) -> int:
        return len(self.missing) + len(self.unexpected) + len(self.shape_errors)

    def build_slots(self) -> dict[str, Slot]:
        """Return the slot of each matched variable, with the tensor names of the file."""
        return {
            variable: Slot(self.table.rules[pattern], self.sources[variable], n_head=self.sizes.get(HEAD_COUNT))
            for pattern, variable, _ in self.table.iter_variables(self.sizes)
            if variable in self.sources and pattern in self.table.rules
        }

    def build_mismatch_error(self, origin: object, *next_steps: str) -> LayoutMismatchError:
        names_by_detail: dict[str, list[str]] = {}
        for name, detail in self.shape_errors.items():
            names_by_detail.setdefault(detail, []).append(name)
        lines = [f"{origin} does not fit the {self.table.name} layout"]
        shape_lines = [
            f"{name}   {detail}" for detail, group in names_by_detail.items() for name in names.collapse_names(group)
        ]
        for label, items in [
            ("missing", names.collapse_names(self.missing)),
            ("unexpected", names.collapse_names(self.unexpected)),
            ("wrong shape", shape_lines),
        ]:
            if len(items) > _MAX_LINES_PER_CATEGORY:
                items[_MAX_LINES_PER_CATEGORY:] = [f"and {len(items) - _MAX_LINES_PER_CATEGORY} more"]
            lines += [f"  {label:<11}  {item}" for item in items]
        return LayoutMismatchError(*lines, *next_steps)


class _Target(NamedTuple):
    """One tensor that a rule expects."""

    name: str
    dims: list[Dim]
    stored_name: str  # its name in the file; empty if it is absent


def strip_wrapper_names(name: str) -> str:
    return _WRAPPER_COMPONENT.sub("", name)


def find_prefix(table: Table, tensor_names: Iterable[str]) -> str | None:
    """Return the prefix of the table's names, such as `module.`, or None if no tensor outside the layers matches."""
    targets = [target for rule in table.rules.values() for target in rule.to if not names.list_placeholders(target)]
    anchors = tuple(target.removeprefix(table.optional_prefix) for target in targets)
    votes: Counter[str] = Counter()
    for name in tensor_names:
        if (name := table.resolve_suffix_alias(strip_wrapper_names(name))).endswith(anchors):
            prefixes = [name.removesuffix(anchor) for anchor in anchors if name.endswith(anchor)]
            votes.update(p.removesuffix(table.optional_prefix) for p in prefixes if p[-1:] in ("", ".", "/"))
    return votes.most_common(1)[0][0] if votes else None


def match_tensors(table: Table, tensors: Mapping[str, Tensor], origin: object = "the checkpoint") -> TableMatch:
    """Match `tensors` to `table` by names, shapes and dtypes. `variables` is complete only if nothing mismatches."""
    result = TableMatch(table, find_prefix(table, tensors) or "")
    stored_names = _index_by_normalized_name(table, result.prefix, tensors)
    counts = _count_placeholders(table, stored_names, origin)
    expected = list(_iter_expected_targets(table, counts, stored_names))
    present = [(rule, target) for _, rule, targets in expected for target in targets if target.stored_name]
    result.sizes = shapes.infer_sizes((t.dims, tensors[t.stored_name].shape) for _, t in present) | counts

    present_groups = {rule.optional for rule, _ in present}
    for variable, rule, targets in expected:
        is_optional = rule.tied or (rule.optional and rule.optional not in present_groups)
        if not is_optional or any(target.stored_name for target in targets):
            _match_variable(result, variable, rule, targets, tensors)
    _resolve_ties(result)

    used_names = {target.stored_name for _, target in present}
    _classify_unused(result, {name: t for name, t in tensors.items() if name not in used_names}, stored_names)
    return result


def _index_by_normalized_name(table: Table, prefix: str, tensor_names: Iterable[str]) -> dict[str, str]:
    """Map each name, stripped of wrappers, suffix aliases and both prefixes, to the name in the file."""
    stored_names: dict[str, str] = {}
    for stored_name in tensor_names:
        if (name := table.resolve_suffix_alias(strip_wrapper_names(stored_name))).startswith(prefix):
            stored_names.setdefault(name.removeprefix(prefix).removeprefix(table.optional_prefix), stored_name)
    return stored_names


def _count_placeholders(table: Table, normalized_names: Iterable[str], origin: object) -> dict[str, int]:
    """Return the range of each placeholder in `normalized_names`, as in `{"n_layer": 12}`."""
    targets = [target.removeprefix(table.optional_prefix) for rule in table.rules.values() for target in rule.to]
    counts = {name: 1 for pattern in [*targets, *table.variables] for name in names.list_placeholders(pattern)}
    for pattern in targets:
        if placeholders := names.list_placeholders(pattern):
            for name_match in filter(None, map(names.compile_pattern(pattern).fullmatch, normalized_names)):
                for name, number in zip(placeholders, name_match.groups(), strict=True):
                    counts[name] = max(counts[name], int(number) + 1)
    for name, count in counts.items():
        limits.enforce_limit(origin, f"{name}s", count, limits.MAX_LAYERS)
    tensor_count = sum(math.prod(counts[name] for name in names.list_placeholders(target)) for target in targets)
    limits.enforce_limit(origin, "tensors", tensor_count, limits.MAX_TENSORS)
    return {names.get_count_name(name): count for name, count in counts.items()}


def _iter_expected_targets(
    table: Table, counts: Mapping[str, int], stored_names: Mapping[str, str]
) -> Iterator[tuple[str, Rule, list[_Target]]]:
    for pattern, variable, index in table.iter_variables(counts):
        if rule := table.rules.get(pattern):
            target_names = rule.list_targets(index, counts)
            stored = [stored_names.get(name.removeprefix(table.optional_prefix), "") for name in target_names]
            all_dims = rule.get_target_dims(table.variables[pattern], len(target_names))
            yield variable, rule, list(map(_Target, target_names, all_dims, stored, strict=True))


def _match_variable(
    result: TableMatch, variable: str, rule: Rule, targets: list[_Target], tensors: Mapping[str, Tensor]
) -> None:
    """Add `variable` to `result`, or else record why its `targets` do not match."""
    valid_names = []
    for name, dims, stored_name in targets:
        if not stored_name:
            result.missing.append(result.prefix + name)
            continue
        tensor, expected_shape = tensors[stored_name], shapes.evaluate_shape(dims, result.sizes)
        if tensor.shape != expected_shape:
            detail = f"found {shapes.format_shape(tensor.shape)}, expected {shapes.format_shape(dims)}"
            result.shape_errors[stored_name] = f"{detail} = {shapes.format_shape(expected_shape)}"
        elif tensor.dtype not in FLOAT_DTYPES:
            result.shape_errors[stored_name] = f"has dtype {tensor.dtype}, not a floating-point dtype"
        else:
            valid_names.append(stored_name)
    if len(valid_names) == len(targets):
        result.variables[variable] = rule.from_stored_tensors([tensors[name] for name in valid_names])
        result.sources[variable] = valid_names


def _resolve_ties(result: TableMatch) -> None:
    """If the file has only one variable of a tied pair, take the values and the sizes of both from it."""
    table = result.table
    for variable, fallback in table.tied.items():
        rule = table.rules.get(variable)
        if rule and (rule.tied or rule.optional) and variable in result.variables:
            # Serializers that reject shared storage keep one name of a tied pair, and it may be either.
            fallback_name = result.prefix + table.rules[fallback].to[0] if fallback in table.rules else None
            if fallback_name in result.missing:
                result.missing.remove(fallback_name)
                result.variables[fallback] = result.variables.pop(variable)
                result.sources[fallback] = result.sources.pop(variable)
        if fallback in result.variables and variable not in result.variables:
            shape = result.variables[fallback].shape
            result.sizes = shapes.infer_sizes((table.variables[v], shape) for v in (variable, fallback)) | result.sizes


def _classify_unused(result: TableMatch, tensors: Mapping[str, Tensor], stored_names: Mapping[str, str]) -> None:
    """Record each tensor that no rule used as skipped, as an extra head or as unexpected."""
    table = result.table
    buffer_regexes = [names.compile_pattern(pattern.removeprefix(table.optional_prefix)) for pattern in table.buffers]
    normalized_names = {stored_name: name for name, stored_name in stored_names.items()}
    for name, tensor in tensors.items():
        normalized_name = normalized_names.get(name, name)
        is_buffer = any(regex.fullmatch(normalized_name) for regex in buffer_regexes)
        result.has_buffers |= is_buffer
        is_ignored = names.matches_any_glob(name, table.ignore) or names.matches_any_glob(normalized_name, table.ignore)
        is_counter_or_string = tensor.dtype not in FLOAT_DTYPES and not tensor.dtype.startswith("complex")
        if is_buffer or is_ignored or is_counter_or_string:
            result.skipped.append(name)
        elif head_name := _find_extra_head_name(name, result):
            result.extra_heads[head_name] = name
        else:
            result.unexpected.append(name)


def _find_extra_head_name(name: str, result: TableMatch) -> str | None:
    """Strip any part of the prefix: a wrapped model at `module.base.` may have its head at `module.v_head.`."""
    for length in range(len(result.prefix) + 1):
        head_name = strip_wrapper_names(name).removeprefix(result.prefix[:length])
        if names.matches_any_glob(head_name, result.table.extra_heads) and head_name not in result.extra_heads:
            return head_name
    return None
