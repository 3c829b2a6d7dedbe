"""A parsed mapping table and its rules. docs/tables.md describes each TOML key."""

# ruff: noqa: RUF009 - `_map_key` returns a dataclasses.Field

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any

from gpt2port.mapping import names
from gpt2port.mapping.shapes import Dim
from gpt2port.tensors import Tensor, concatenate
from gpt2port.tensors.lazy import move_item
from gpt2port.utils.files import file_exists

IS_LOWER_BY_MASK_NAME = {"above the diagonal": False, "on and below the diagonal": True}  # where a mask has its ones
HEAD_COUNT = names.get_count_name("head")

type ValueType = type | UnionType | tuple[type, type | UnionType]  # a pair is a container type and its item type


def _map_key(key: str, value_type: ValueType, default: Any = None) -> Any:
    """Declare a field that tables store as `key`. A `default` of `list` or `dict` is a factory."""
    metadata = {"key": key, "type": value_type}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def get_fields_by_key(section_class: Any) -> dict[str, Field[Any]]:
    return {field.metadata["key"]: field for field in fields(section_class) if field.metadata}


@dataclass(frozen=True)
class Rule:
    """The reversible transform from one variable of the schema to its tensors in a layout.

    `forward` applies squeeze, order, split, transpose, heads, heads_first and unit_axes, in that order.
    """

    variable: str
    to: tuple[str, ...] = _map_key("to", (list, str))  # the name patterns of the target tensors
    squeeze: int | None = _map_key("squeeze", int)  # all axes are non-negative
    split: int | None = _map_key("split", int)
    order: tuple[int, ...] = _map_key("order", (list, int), ())  # a permutation of equal parts along `split`
    shares: tuple[int, ...] = _map_key("shares", (list, int), ())  # each target's relative length along `split`
    transpose: bool = _map_key("transpose", bool, False)
    heads: int | None = _map_key("heads", int)  # the axis to unflatten into [n_head, head_dim]
    heads_first: bool = _map_key("heads_first", bool, False)  # whether the n_head axis then moves to the front
    unit_axes: int = _map_key("unit_axes", int, 0)  # the number of leading axes of length 1
    optional: str | None = _map_key("optional", bool | str)  # a group of rules that is all present or all absent
    tied: bool = _map_key("tied", bool, False)  # stored, but the layout's program ties it to another variable

    def list_targets(self, index: names.Index, sizes: Mapping[str, int]) -> list[str]:
        """Return the tensor names at `index`, expanding each placeholder that only `to` has, such as `{head}`."""
        targets = []
        for pattern in self.to:
            unbound = [name for name in names.list_placeholders(pattern) if name not in index]
            targets += [names.format_pattern(pattern, index | extra) for extra in names.iter_indices(unbound, sizes)]
        return targets

    def get_target_dims(self, variable_dims: Sequence[Dim], part_count: int) -> list[list[Dim]]:
        """Return the symbolic shape of each of the `part_count` targets."""
        shares, shapes = self.shares or (1,) * part_count, []
        for share in shares:
            dims = [dim for axis, dim in enumerate(variable_dims) if axis != self.squeeze]
            if self.split is not None:
                dims[self.split] = dims[self.split].scale_by(share, sum(shares))
            if self.transpose:
                dims[-2:] = dims[-1], dims[-2]
            if self.heads is not None:
                head_dim = dims[self.heads]._replace(divisor_size=HEAD_COUNT)
                dims[self.heads : self.heads + 1] = Dim(1, HEAD_COUNT), head_dim
                if self.heads_first:
                    dims = list(move_item(dims, self.heads, 0))
            shapes.append([Dim(1)] * self.unit_axes + dims)
        return shapes

    def to_stored_tensors(self, tensor: Tensor, part_count: int, n_head: int | None = None) -> list[Tensor]:
        """Transform a variable into its targets. Only a rule with `heads` needs `n_head`."""
        if self.squeeze is not None:
            tensor = tensor.squeeze(self.squeeze)
        tensor = self._permute_parts(tensor, self.order)
        parts = [tensor] if self.split is None else tensor.split(self.split, self.shares or part_count)
        return [self._transform_part(part, n_head) for part in parts]

    def from_stored_tensors(self, targets: Sequence[Tensor]) -> Tensor:
        parts = [self._restore_part(target) for target in targets]
        tensor = parts[0] if self.split is None else concatenate(parts, self.split)
        tensor = self._permute_parts(tensor, [self.order.index(index) for index in range(len(self.order))])
        return tensor if self.squeeze is None else tensor.unsqueeze(self.squeeze)

    def to_entry(self) -> dict[str, Any]:
        """Return the rule's entry in [rules], without the keys that have their default."""
        entry: dict[str, Any] = {}
        for key, rule_field in get_fields_by_key(self).items():
            if (value := getattr(self, rule_field.name)) != rule_field.default:
                entry[key] = list(value) if isinstance(value, tuple) else value
        if len(self.to) == 1:
            entry["to"] = self.to[0]
        if self.optional == self.variable:  # a group of one
            entry["optional"] = True
        return entry

    def format_steps(self) -> str:
        """Return a summary such as `squeeze 0, transpose`."""
        steps = {key: value for key, value in self.to_entry().items() if key != "to"}
        return ", ".join(key if isinstance(value, bool | str) else f"{key} {value}" for key, value in steps.items())

    def _permute_parts(self, tensor: Tensor, order: Sequence[int]) -> Tensor:
        if self.split is None or not order:
            return tensor
        parts = tensor.split(self.split, len(order))
        return concatenate([parts[index] for index in order], self.split)

    def _transform_part(self, tensor: Tensor, n_head: int | None) -> Tensor:
        """Apply the steps that follow the split."""
        if self.transpose:
            tensor = tensor.transpose()
        if self.heads is not None:
            assert n_head, f"the rule for {self.variable} needs the head count"
            tensor = tensor.unflatten(self.heads, n_head)
            if self.heads_first:
                tensor = tensor.move_axis(self.heads, 0)
        for _ in range(self.unit_axes):
            tensor = tensor.unsqueeze(0)
        return tensor

    def _restore_part(self, tensor: Tensor) -> Tensor:
        """Invert `_transform_part`."""
        for _ in range(self.unit_axes):
            tensor = tensor.squeeze(0)
        if self.heads is not None:
            if self.heads_first:
                tensor = tensor.move_axis(0, self.heads)
            tensor = tensor.flatten(self.heads)
        return tensor.transpose() if self.transpose else tensor


@dataclass(frozen=True)
class Buffer:
    """A causal mask or a scalar in a program's state dict. It is generated on writing and skipped on reading."""

    shape: tuple[Dim, ...]
    is_lower_triangular: bool = False
    value: float | None = None  # of a scalar


@dataclass(frozen=True)
class ConfigSection:
    """The [config] section: where a layout stores its config, and under which keys."""

    file: str | None = _map_key("file", str)  # a JSON sidecar file
    container_key: str | None = _map_key("within", str)  # an entry of the weights file; with neither, its top level
    alternate_container_keys: list[str] = _map_key("also_within", (list, str), list)  # other entries that are only read
    keys: dict[str, list[str]] = _map_key("keys", (dict, str | list), dict)  # canonical name -> the layout's keys
    aliases: dict[str, str] = _map_key("aliases", (dict, str), dict)  # alias -> the key that it overrides
    activations: dict[str, str] = _map_key("activations", (dict, str), dict)  # the layout's name -> canonical name
    requires: dict[str, Any] = _map_key("requires", dict, dict)  # written, and any other value is rejected
    assumes: dict[str, Any] = _map_key("assumes", dict, dict)  # the same, but not written
    constants: dict[str, Any] = _map_key("constants", dict, dict)
    kept_keys: list[str] = _map_key("keep", (list, str), list)  # keys that are copied from the source's config
    keeps_unknown: bool = _map_key("keeps_unknown", bool, False)  # whether all other keys are copied too,
    stale_keys: list[str] = _map_key("stale", (list, str), list)  # except these, which describe the source file
    marker_keys: list[str] = _map_key("identified_by", (list, str), list)  # keys that mark the program's own config
    classes: list[str] = _map_key("classes", (list, str), list)  # the valid values of `architectures`
    size_names: frozenset[str] = frozenset()  # the canonical names whose values are positive integers


@dataclass(frozen=True)
class DirectorySection:
    """The [folder] section: the files of a layout whose program opens a directory."""

    weights: dict[str, str] = _map_key("weights", (dict, str), dict)  # format -> path, at most one subdirectory deep
    tokenizer: str | None = _map_key("tokenizer", str)  # the style of the tokenizer's files
    tokenizer_json: bool = _map_key("tokenizer_json", bool, False)  # whether the program requires tokenizer.json
    modelfile: bool = _map_key("modelfile", bool, False)  # Ollama's
    shards: bool = _map_key("shards", bool, False)
    extra_files: list[str] = _map_key("extras", (list, str), list)  # other files to copy from the source

    def is_weights_file(self, name: str) -> bool:
        """Return whether the layout's program would open the file `name`: the weights, or their shard index."""
        return name.startswith(tuple(self.weights.values()))


@dataclass(frozen=True)
class WrapperSection:
    """The [wrapper] section: the dict in which a training script saves the state dict."""

    key: str | None = _map_key("key", str)
    extra_entries: dict[str, Any] = _map_key("beside", dict, dict)


@dataclass(frozen=True)
class OptimizerSection:
    """The [optimizer] section: where a training script stores Adam's state, and how it groups the parameters."""

    key: str = _map_key("key", str, "optimizer")  # in the wrapper dict
    weights_key: str = _map_key("weights_key", str, "model")  # for a layout with no [wrapper]
    step_key: str | None = _map_key("counter", str)  # the key of the step count
    trainer_files: bool = _map_key("trainer_files", bool, False)  # whether the state is in transformers' Trainer files
    has_separate_matrix_group: bool = _map_key("matrices_apart", bool, False)
    order: list[str] = _map_key("order", (list, str), list)  # substrings of names, in a layer's parameter order
    settings: dict[str, Any] = _map_key("settings", dict, dict)  # extra entries of each parameter group
    default_hyperparameters: dict[str, float] = _map_key("fresh", (dict, int | float), dict)  # if a state is required


@dataclass(frozen=True, kw_only=True)
class Table:
    """One layout of one architecture."""

    name: str
    description: str = _map_key("description", str, "")
    depth: int  # the number of tables that it extends
    is_builtin: bool
    document: dict[str, Any]  # its TOML merged with its ancestors', which parses to the same table
    # The schema.
    variables: dict[str, tuple[Dim, ...]] = _map_key("variables", dict, dict)
    tied: dict[str, str] = _map_key("tied", (dict, str), dict)  # variable -> its fallback when it is absent
    zeros: list[str] = _map_key("zeros", (list, str), list)  # globs of the variables that are zero when absent
    # The layout.
    rules: dict[str, Rule] = _map_key("rules", dict, dict)  # by variable
    buffers: dict[str, Buffer] = _map_key("buffers", dict, dict)
    ignore: list[str] = _map_key("ignore", (list, str), list)
    optional_prefix: str = _map_key("optional_prefix", str, "")
    suffix_aliases: dict[str, str] = _map_key("endings", (dict, str), dict)  # a suffix in a file -> the targets' suffix
    # What its program requires of a file.
    program: str | None = _map_key("program", str)  # in which --prove runs the file
    formats: list[str] = _map_key("formats", (list, str), list)
    float32: list[str] = _map_key("float32", (list, str), list)
    fixed: dict[str, Any] = _map_key("fixed", (dict, str | int | float), dict)
    classifiers: list[Table] = _map_key("classifier", str | list, list)  # its variants, the default first
    extra_heads: dict[str, dict[str, Any]] = _map_key("extra_heads", (dict, dict), dict)  # a glob -> config entries
    config: ConfigSection = _map_key("config", dict)
    directory: DirectorySection = _map_key("folder", dict)
    wrapper: WrapperSection = _map_key("wrapper", dict)
    optimizer: OptimizerSection | None = _map_key("optimizer", dict)

    def iter_variables(self, sizes: Mapping[str, int]) -> Iterator[tuple[str, str, names.Index]]:
        """Yield each variable's pattern, name and index, layer by layer, which is their order in a file."""
        for placeholders, group in itertools.groupby(self.variables, names.list_placeholders):
            patterns = list(group)
            for index in names.iter_indices(placeholders, sizes):
                for pattern in patterns:
                    yield pattern, names.format_pattern(pattern, index), index

    def get_required_sizes(self) -> set[str]:
        """Return the sizes that are required to name and shape the tensors and buffers."""
        patterns = [*self.buffers, *(target for rule in self.rules.values() for target in rule.to)]
        sizes = {names.get_count_name(name) for pattern in patterns for name in names.list_placeholders(pattern)}
        sizes |= {HEAD_COUNT for rule in self.rules.values() if rule.heads is not None}
        return sizes | {dim.size for buffer in self.buffers.values() for dim in buffer.shape if dim.size}

    def get_model_directory(self, weights_path: Path) -> Path:
        """Return the directory of the config and tokenizer, which is above any subdirectory for the weights."""
        subdirectory = weights_path.absolute().parent
        is_nested = f"{subdirectory.name}/{weights_path.name}" in self.directory.weights.values()
        if is_nested and file_exists(subdirectory.parent / (self.config.file or "")):
            return subdirectory.parent
        return weights_path.parent

    def resolve_suffix_alias(self, name: str) -> str:
        """Return the tensor name `name` with any suffix alias replaced."""
        for alias, suffix in self.suffix_aliases.items():
            if name.endswith(alias):
                return name.removesuffix(alias) + suffix
        return name

    def has_default(self, variable: str) -> bool:
        """Return whether a model may lack `variable`, which is then zero or tied."""
        return variable in self.tied or names.matches_any_glob(variable, self.zeros)

    def evaluate_fixed(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        """Return `fixed` with its size expressions evaluated at `sizes`."""
        return {key: value.evaluate(sizes) if isinstance(value, Dim) else value for key, value in self.fixed.items()}
