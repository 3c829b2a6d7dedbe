"""A distributed checkpoint stores only the leaves of the saved object, each with its key path."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt2port.errors import CorruptFileError
from gpt2port.formats.documents import KeyPath, format_key_path
from gpt2port.tensors import Tensor


def flatten_document(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Flatten as torch does: every dict, a list only if it contains dicts or tensors, and no tuple."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten_document(item, (*key_path, str(key)))
    elif isinstance(value, list) and _has_dicts_or_tensors(value):
        for index, item in enumerate(value):
            yield from flatten_document(item, (*key_path, index))
    else:
        yield key_path, value


def _has_dicts_or_tensors(value: object) -> bool:
    return any(map(_has_dicts_or_tensors, value)) if isinstance(value, list) else isinstance(value, dict | Tensor)


class _Branch(dict[Any, Any]):
    """A dict or a list that was flattened, as distinct from a leaf that is a dict."""


def unflatten_document(leaves: list[tuple[KeyPath, Any]], path: Path) -> dict[str, Any]:
    """Invert `flatten_document`, and restore each optimizer to the form of its state dict."""
    root = _Branch()
    for key_path, value in leaves:
        branch = root
        for key in key_path[:-1]:
            branch = branch.setdefault(key, _Branch())
            if not isinstance(branch, _Branch):
                raise CorruptFileError.from_cause(path, f"{format_key_path(key_path)} is nested in a leaf")
        if branch.setdefault(key_path[-1], value) is not value:
            raise CorruptFileError.from_cause(path, f"the leaf {format_key_path(key_path)} has nested values")
    return {key: _restore_node(value) for key, value in root.items()}


def _restore_node(value: Any) -> Any:
    if not isinstance(value, _Branch):
        return value
    entries = {key: _restore_node(item) for key, item in value.items()}
    if all(isinstance(key, int) for key in entries):
        return [entries[index] for index in sorted(entries)]
    if "param_groups" in entries:
        return _restore_optimizer_state(entries)
    if any(str(key).startswith("param_groups.") for key in entries):
        return _unflatten_optimizer(entries)
    return entries


def _restore_optimizer_state(optimizer: dict[str, Any]) -> dict[str, Any]:
    """Restore an empty `state`, which is not saved, and integer parameter ids, which are saved as strings."""
    state = optimizer.get("state", {})
    match optimizer["param_groups"]:
        case [{"params": [int(), *_]}, *_] if isinstance(state, dict):
            state = {int(key) if str(key).isdecimal() and len(str(key)) < 10 else key: state[key] for key in state}
    return optimizer | {"state": state}


def _unflatten_optimizer(flat_state: dict[str, Any]) -> dict[str, Any]:
    """Invert `flatten_optimizer_state_dict`, whose keys are like `state.NAME.exp_avg` and `param_groups.NAME.lr`.

    The groups themselves are not saved, so parameters with equal hyperparameters form one.
    """
    parts: dict[str, dict[str, dict[str, Any]]] = {"state": defaultdict(dict), "param_groups": defaultdict(dict)}
    other_entries = {}
    for key, value in flat_state.items():
        part, _, rest = str(key).partition(".")
        name, _, field = rest.rpartition(".")
        if part in parts:
            parts[part][name][field] = value
        else:
            other_entries[key] = value

    groups: list[tuple[dict[str, Any], list[str]]] = []
    for name, hyperparameters in parts["param_groups"].items():
        names = next((names for group, names in groups if group == hyperparameters), None)
        if names is None:
            groups.append((hyperparameters, [name]))
        else:
            names.append(name)
    param_groups = [hyperparameters | {"params": names} for hyperparameters, names in groups]
    return other_entries | {"state": dict(parts["state"]), "param_groups": param_groups}
