"""Assigns each entry of a torch optimizer's state to its parameter. By default, torch saves only their indexes.

Many parameters share a shape, so shapes only narrow the search. Scripts build their groups in few ways: they freeze
kinds of parameters or a range of layers, and put each remaining kind, such as the biases, into one group, in the
model's order or sorted by name. Each such order that matches the shapes is tested against the values of the moments.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from gpt2port.errors import OptimizerStateError
from gpt2port.mapping.matching import strip_wrapper_names
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import list_parameter_names
from gpt2port.model.adam import EXP_AVG, ParamState, join_parameter_states
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import EMBEDDING, LM_HEAD_WEIGHT, TOKEN_EMBEDDING, drop_tied_lm_head, get_role
from gpt2port.optimizer.gradient_identities import MomentEvidence
from gpt2port.optimizer.torch_adam import ParameterKey
from gpt2port.tensors.lazy import Shape
from gpt2port.utils.arguments import format_option

_MAX_GROUP_COUNT = 4
SAVE_WITH_NAMES_ADVICE = (
    "Load the state in the script that saved it, and call gpt2port.save(model, path, optimizer=optimizer); a Trainer's "
    "optimizer is trainer.create_optimizer(). An optimizer that is built from named_parameters() saves the names."
)


def assign_entries(
    entries: Mapping[ParameterKey, ParamState], groups: list[dict[str, Any]], checkpoint: Checkpoint, origin: str
) -> tuple[dict[str, ParamState], bool]:
    """Return `entries` by parameter name, and whether the names or the moments in the file confirm that assignment."""
    container, spec = checkpoint.container, checkpoint.table.optimizer
    variable_by_name = {name: variable for variable, slot in checkpoint.slots.items() for name in slot.names}
    shapes = {name: container.tensors[name].shape for name in variable_by_name}
    keys = [key for group in groups for key in group.get("param_names") or group["params"]]
    if len(set(map(str, keys))) == len(entries) == len(keys) and all(isinstance(key, str) for key in keys):
        return _assign_by_name(dict(zip(keys, entries.values(), strict=True)), shapes, origin), True

    prefix = f"{origin} identifies its parameters only by index, and"
    # A state dict has the order of the model's parameters, but only a .pth that torch wrote preserves it.
    if container.format.preserves_tensor_order and not container.conversion_metadata and len(container.files) == 1:
        names = [name for name in container.tensors if name in variable_by_name]
    elif spec and (spec.trainer_files or container.conversion_metadata):  # transformers' class, or gpt2port's output
        names = list_parameter_names(checkpoint.table, checkpoint.slots)
    else:
        raise OptimizerStateError(f"{prefix} {container.path} does not preserve their order.", SAVE_WITH_NAMES_ADVICE)
    tied_names = [name for name in names if variable_by_name[name] in (TOKEN_EMBEDDING, LM_HEAD_WEIGHT)]
    may_be_tied = len(entries) < len(names) and len(tied_names) == 2
    if may_be_tied and LM_HEAD_WEIGHT not in drop_tied_lm_head(checkpoint.variables):
        names.remove(tied_names[1])  # torch lists a tied parameter under its first name

    candidates = _list_assignments(list(entries.values()), {name: variable_by_name[name] for name in names}, shapes)
    joined_states = [join_parameter_states(candidate, checkpoint.slots, origin) for candidate in candidates]
    evidence = [MomentEvidence(checkpoint.variables, states, checkpoint.config.n_layer) for states in joined_states]
    confirmed_indexes = [index for index, item in enumerate(evidence) if item.is_confirmed()]
    indexes = confirmed_indexes or range(len(candidates))
    cause: str | None
    if len(indexes) != 1:
        cause = f"its {len(entries)} entries match the model's {len(names)} parameters in {len(indexes)} known orders"
        if len(entries) < len(names):
            cause += ": the run trained a subset of them, which shapes and moments do not identify"
    elif not (cause := evidence[indexes[0]].find_contradiction()):
        return candidates[indexes[0]], bool(confirmed_indexes) or not any(entry.moments for entry in entries.values())
    raise OptimizerStateError(f"{prefix} {cause}.", SAVE_WITH_NAMES_ADVICE)


def _list_assignments(
    entries: list[ParamState], variable_by_name: Mapping[str, str], shapes: Mapping[str, Shape]
) -> list[dict[str, ParamState]]:
    """Return each distinct assignment that matches the entries' shapes. `variable_by_name` has the model's order."""
    group_sizes = list(Counter(entry.group.number for entry in entries).values())
    if len(group_sizes) > _MAX_GROUP_COUNT:
        return []
    moment_shapes = {index: entry.moments[EXP_AVG].shape for index, entry in enumerate(entries) if entry.moments}
    # Entries without moments differ only by their group.
    identities = [(entry.group.number, index if entry.moments else None) for index, entry in enumerate(entries)]
    assignments = {}
    for trained_names in _iter_trained_subsets(variable_by_name, len(entries)):
        if Counter(moment_shapes.values()) <= Counter(shapes[name] for name in trained_names):
            for names in _iter_orders({name: _get_kind(variable_by_name[name]) for name in trained_names}, group_sizes):
                if all(shapes[names[index]] == shape for index, shape in moment_shapes.items()):
                    assignments[frozenset(zip(names, identities, strict=True))] = dict(zip(names, entries, strict=True))
    return list(assignments.values())


def _iter_trained_subsets(variable_by_name: Mapping[str, str], parameter_count: int) -> Iterator[list[str]]:
    """Yield each set of `parameter_count` names that has only some kinds, in one contiguous range of layers."""
    layers = {name: get_role(variable).layer for name, variable in variable_by_name.items()}
    kinds = {name: (layers[name] is None, _get_kind(variable)) for name, variable in variable_by_name.items()}
    layer_count = len(set(layers.values()) - {None})
    outer_counts = Counter(kind for name, kind in kinds.items() if layers[name] is None)
    layer_counts = Counter(kind for name, kind in kinds.items() if layers[name] == 0)
    all_kinds = [*outer_counts, *layer_counts]
    for flags in itertools.product([True, False], repeat=len(all_kinds)):
        trained_kinds = set(itertools.compress(all_kinds, flags))
        outer_count = sum(outer_counts[kind] for kind in trained_kinds)
        count_per_layer = sum(layer_counts[kind] for kind in trained_kinds)
        for length in range(1, layer_count + 1) if count_per_layer else [layer_count]:
            if outer_count + length * count_per_layer == parameter_count:
                for start in range(layer_count - length + 1):
                    trained_layers = {None, *range(start, start + length)}
                    yield [name for name in kinds if kinds[name] in trained_kinds and layers[name] in trained_layers]


def _iter_orders(kind_by_name: Mapping[str, str], group_sizes: list[int]) -> Iterator[list[str]]:
    """Yield each order of the names that gives the groups `group_sizes`."""
    counts, group_indexes = Counter(kind_by_name.values()), range(len(group_sizes))
    for choice in itertools.product(group_indexes, repeat=len(counts)):
        group_by_kind = dict(zip(counts, choice, strict=True))
        sizes = [sum(counts[kind] for kind in counts if group_by_kind[kind] == index) for index in group_indexes]
        if sizes == group_sizes:
            for names in (list(kind_by_name), sorted(kind_by_name)):
                yield sorted(names, key=lambda name: group_by_kind[kind_by_name[name]])


def _get_kind(variable: str) -> str:
    """The two embeddings and the LM head are each a kind of their own."""
    kind = get_role(variable).kind
    return variable if kind == EMBEDDING or variable == LM_HEAD_WEIGHT else kind


def _assign_by_name(entries: dict[str, ParamState], shapes: dict[str, Shape], origin: str) -> dict[str, ParamState]:
    """Return `entries` under the names in `shapes`. Either name may have a wrapper's prefix that the other lacks."""
    names_by_suffix: dict[str, list[str]] = {}
    for name in shapes:
        for suffix in _list_suffixes(name):
            names_by_suffix.setdefault(suffix, []).append(name)

    assigned, unknown_names = {}, []
    for name, entry in entries.items():
        matches = next(filter(None, map(names_by_suffix.get, _list_suffixes(name))), [])
        is_match = len(matches) == 1 and (not entry.moments or entry.moments[EXP_AVG].shape == shapes[matches[0]])
        if is_match and matches[0] not in assigned:
            assigned[matches[0]] = entry
        else:
            unknown_names.append(name)
    if unknown_names:
        raise OptimizerStateError(
            f"{origin} has state for {summarize_names(unknown_names)}, which matches no parameter's name and shape.",
            f"Pass the weights that were saved with it, or omit {format_option('optimizer')}.",
        )
    return assigned


def _list_suffixes(name: str) -> list[str]:
    """Return `a.b.c`, `b.c` and `c` for `a.b.c`."""
    parts = strip_wrapper_names(name).split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
