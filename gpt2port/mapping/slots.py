"""Instantiates a table at given sizes: for each variable, the names of the tensors that store it."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from gpt2port.errors import InvalidTableError
from gpt2port.mapping import names, shapes
from gpt2port.mapping.shapes import Dim
from gpt2port.mapping.table import HEAD_COUNT, Buffer, Rule, Table
from gpt2port.tensors import ComputedTensor, InMemoryTensor, Tensor, dtypes
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.lazy import Region, get_region_shape


@dataclass(frozen=True)
class Slot:
    """A rule bound to the tensor names of one variable in one layer."""

    rule: Rule
    names: list[str]
    n_head: int | None = None  # for a rule with `heads`

    def to_required(self) -> Slot:
        """Return a copy that is written even if the model lacks the variable."""
        return replace(self, rule=replace(self.rule, optional=None))

    def to_stored_tensors(self, variable: Tensor) -> dict[str, Tensor]:
        parts = self.rule.to_stored_tensors(variable, len(self.names), self.n_head)
        return dict(zip(self.names, parts, strict=True))

    def from_stored_tensors(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return self.rule.from_stored_tensors([tensors[name] for name in self.names])


def build_slots(table: Table, sizes: Mapping[str, int]) -> dict[str, Slot]:
    """Return the slots by variable, in file order."""
    _validate_sizes(table, sizes)
    slots, used_targets = {}, set()
    for pattern, variable, index in table.iter_variables(sizes):
        if rule := table.rules.get(pattern):
            targets = rule.list_targets(index, sizes)
            if parts := _find_uneven_split(rule, table.variables[pattern], len(targets), sizes):
                raise InvalidTableError(f'{table.name}: the rule for "{pattern}" cannot split it into {parts}.')
            for target in targets:
                if target in used_targets:
                    raise InvalidTableError(f'{table.name}: the rule for "{pattern}" writes {target} a second time.')
                used_targets.add(target)
            slots[variable] = Slot(rule, targets, n_head=sizes.get(HEAD_COUNT))
    return slots


def list_parameter_names(table: Table, slots: Mapping[str, Slot]) -> list[str]:
    """Return the tensor names of `slots` in the order of `parameters()` in the layout's class."""
    substrings = table.optimizer.order if table.optimizer else []

    def get_sort_key(name: str) -> int:
        return next((index for index, substring in enumerate(substrings) if substring in name), len(substrings))

    ordered_names = []
    for layer, variables in itertools.groupby(slots, lambda variable: names.split_at_first_number(variable)[1]):
        layer_names = [name for variable in variables for name in slots[variable].names]
        ordered_names += sorted(layer_names, key=get_sort_key) if layer else layer_names
    return ordered_names


def build_buffers(table: Table, sizes: Mapping[str, int], dtype: str) -> dict[str, Tensor]:
    """Build the causal masks and other buffers that the layout's program has in its state dict."""
    _validate_sizes(table, sizes)
    return {
        name: _build_buffer(buffer, sizes, dtype)
        for pattern, buffer in table.buffers.items()
        for name, _ in names.expand_pattern(pattern, sizes)
    }


def _find_uneven_split(rule: Rule, dims: Sequence[Dim], part_count: int, sizes: Mapping[str, int]) -> str | None:
    """Describe the first split of `rule` that leaves a remainder."""

    def is_uneven(rule: Rule, part_count: int) -> bool:
        target_dims = rule.get_target_dims(dims, part_count)
        return any(-1 in shapes.evaluate_shape(part_dims, sizes) for part_dims in target_dims)

    if rule.order and is_uneven(replace(rule, shares=(), heads=None), len(rule.order)):
        return f"{len(rule.order)} parts"
    if is_uneven(replace(rule, heads=None), part_count):
        return f"shares of {list(rule.shares)}" if rule.shares else f"{part_count} parts"
    return f"{sizes[HEAD_COUNT]} heads" if is_uneven(rule, part_count) else None


def _validate_sizes(table: Table, sizes: Mapping[str, int]) -> None:
    if missing := sorted(table.get_required_sizes() - sizes.keys()):
        raise InvalidTableError(f"{table.name} needs the size {missing[0]}, which this model does not define.")


def _build_buffer(buffer: Buffer, sizes: Mapping[str, int], dtype: str) -> Tensor:
    if buffer.value is not None:
        return InMemoryTensor(np.array(buffer.value, np.float32)).cast(dtype)

    def compute_region(region: Region) -> Array:
        # A causal mask is a Toeplitz matrix, so its rows are sliding windows over one value per diagonal.
        rows, columns = region[-2:]
        is_lower = np.arange(columns.start - rows.stop + 1, columns.stop - rows.start) <= 0
        diagonals = dtypes.cast((is_lower == buffer.is_lower_triangular).astype(np.float32), "float32", dtype)
        windows = np.lib.stride_tricks.sliding_window_view(diagonals, columns.stop - columns.start)
        return np.broadcast_to(windows[::-1], get_region_shape(region))

    return ComputedTensor(shapes.evaluate_shape(buffer.shape, sizes), dtype, compute_region)
