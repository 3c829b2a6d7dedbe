"""Finds the state dict in a training checkpoint, and classifies each other entry.

In `{"model": body, "lm_head": head, "ema": copy, "losses": curve, "epoch": 3}`, the state dict is `body`. Then:

- `lm_head` has a dimension of hidden_size, so it may be a submodule. It is merged into the state dict, where a layout
  uses it or rejects it.
- `ema` is a second state dict. It is skipped, but only because `model` is a conventional key.
- `losses` cannot be a submodule, so it is skipped with a note.
- `epoch` contains no weights, so it is metadata.

Optimizer state dicts, at any depth, are collected separately.
"""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from gpt2port.errors import UnsupportedFormatError
from gpt2port.formats.container import Container
from gpt2port.formats.documents import MAX_DEPTH, KeyPath, format_key_path
from gpt2port.formats.pth.unpickling import TensorDescriptor
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import INTEGER_DTYPES
from gpt2port.utils import limits
from gpt2port.utils.display import format_truncated_list
from gpt2port.utils.notes import OmissionNote

type StateDict = dict[str, Any]  # each value is an instance of _TENSOR_TYPES, or a NumPy array

_TENSOR_TYPES = (TensorDescriptor, Tensor)  # of a .pth, and of a distributed checkpoint
_CONVENTIONAL_KEYS = ("model", "state_dict", "model_state_dict")
_MAX_SUBMODULE_TENSORS = 4  # an LM head and a norm have no more, and every complete model does
_MAX_ENTRY_COUNT = 20 * limits.MAX_TENSORS  # a small pickle can reference one dict many times at each level
_PARAMETER_NAME = re.compile(r"(^|[._])(weight|bias)$")
_WRAPPER_PREFIX = re.compile(r"^((module|_orig_mod)\.)+")  # of DataParallel and torch.compile


def extract_state_dict(document: Any, container: Container, path: Path) -> StateDict:
    """Return the state dict. Its key, the metadata, the optimizers and the notes are stored in `container`."""
    all_weights, optimizers = _collect_weights_and_optimizers(document, path)
    root_path = _select_state_dict(all_weights)
    if root_path is None and optimizers:
        raise UnsupportedFormatError(f"{path} contains only optimizer state.", "Give the model's file or directory.")
    if root_path is None:
        raise UnsupportedFormatError(f"{path} contains no state dict.", "Use torch.save(model.state_dict(), ...).")
    state_dict, entries = _split_document(document, root_path)
    model = _ModelShapes(state_dict)

    weights_by_entry: dict[KeyPath, StateDict] = defaultdict(dict)
    for key_path, weight in all_weights.items():
        entry_path = _get_entry_path(key_path, root_path)
        weights_by_entry[entry_path][format_key_path(key_path[len(entry_path) - 1 :])] = weight
    optimizer_entries = {_get_entry_path(key_path, root_path) for key_path in optimizers}

    container.state_dict_key = format_key_path(root_path) or None
    container.optimizers = {format_key_path(key_path): optimizer for key_path, optimizer in optimizers.items()}
    submodules: dict[str, StateDict] = {}
    skipped_keys = []
    for entry_path, value in entries.items():
        key, weights = str(entry_path[-1]), weights_by_entry[entry_path]
        if not weights and entry_path not in optimizer_entries:
            container.metadata[key] = value
        elif model.is_another_model(weights):
            _validate_unambiguous(root_path, entry_path, path)
            text = f"skipped the additional state dict {format_key_path(entry_path)}"
            container.notes.append(OmissionNote("state_dict_skipped", text))
        elif model.is_possible_submodule(weights):
            submodules[format_key_path(entry_path)] = _normalize_parameter_names(key, weights)
        else:
            if weights:
                skipped_keys.append(format_key_path(entry_path))
            if isinstance(value, dict) and not _is_optimizer(value):  # a config may contain a tensor
                container.metadata[key] = value
    if skipped_keys:
        text = f"skipped tensors that are not part of the model: {format_truncated_list(skipped_keys)}"
        container.notes.append(OmissionNote("tensors_skipped", text))
    return _merge_submodules(state_dict, root_path, submodules, path) if submodules else state_dict


def _collect_weights_and_optimizers(document: Any, path: Path) -> tuple[dict[KeyPath, Any], dict[KeyPath, Any]]:
    weights: dict[KeyPath, Any] = {}
    optimizers: dict[KeyPath, Any] = {}
    entry_count = 0

    def visit_node(node: Any, key_path: KeyPath) -> None:
        nonlocal entry_count
        # At the top level, other keys may hold the model.
        if _is_optimizer(node) and (key_path or node.keys() <= {"state", "param_groups"}):
            optimizers[key_path] = node
        elif isinstance(node, dict | list | tuple):
            entry_count += len(node)
            limits.enforce_limit(path, "entries", entry_count, _MAX_ENTRY_COUNT)
            limits.enforce_limit(path, "levels of nesting", len(key_path), MAX_DEPTH)
            items = zip(map(str, node), node.values(), strict=True) if isinstance(node, dict) else enumerate(node)
            for key, item in items:
                if isinstance(item, dict | list | tuple):
                    visit_node(item, (*key_path, key))
                elif _is_weight(item):
                    weights[(*key_path, key)] = item
            limits.enforce_limit(path, "tensors", len(weights), limits.MAX_TENSORS)

    visit_node(document, ())
    return weights, optimizers


def _is_optimizer(value: object) -> bool:
    return isinstance(value, dict) and "param_groups" in value


def _is_weight(value: object) -> bool:
    """Exclude scalars and integers, which are metrics, counters and seeds. Include sparse tensors of any shape."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind == "f" and value.ndim > 0
    if isinstance(value, TensorDescriptor) and value.storage is None:
        return True
    return isinstance(value, _TENSOR_TYPES) and value.dtype not in INTEGER_DTYPES and len(value.shape) > 0


def _select_state_dict(weights: dict[KeyPath, Any]) -> KeyPath | None:
    """Return its key path. At each level, prefer a conventional key, and then the most matrices."""
    tensor_counts: Counter[KeyPath] = Counter()
    matrix_counts: Counter[KeyPath] = Counter()
    for key_path, weight in weights.items():
        if isinstance(weight, _TENSOR_TYPES) and all(isinstance(key, str) for key in key_path):
            tensor_counts[key_path[:-1]] += 1
            matrix_counts[key_path[:-1]] += len(weight.shape) > 1
    complete_models = [key_path for key_path, count in tensor_counts.items() if count > _MAX_SUBMODULE_TENSORS]
    candidates = complete_models or list(tensor_counts)

    depth = 0
    while len(candidates) > 1:
        conventional = [keys for keys in candidates if len(keys) > depth and keys[depth] in _CONVENTIONAL_KEYS]
        best = max(conventional or candidates, key=lambda key_path: (matrix_counts[key_path], tensor_counts[key_path]))
        depth += 1
        candidates = [key_path for key_path in candidates if key_path[:depth] == best[:depth]]
    return candidates[0] if candidates else None


def _split_document(document: dict[Any, Any], root_path: KeyPath) -> tuple[StateDict, dict[KeyPath, Any]]:
    """Return the state dict at `root_path`, and the other entries of each dict on that path."""
    entries: dict[KeyPath, Any] = {}
    for depth, key in enumerate(root_path):
        entries |= {(*root_path[:depth], str(name)): value for name, value in document.items()}
        document = entries.pop((*root_path[:depth], key))
    state_dict = {str(key): value for key, value in document.items() if isinstance(value, _TENSOR_TYPES)}
    entries |= {(*root_path, str(key)): item for key, item in document.items() if not isinstance(item, _TENSOR_TYPES)}
    return state_dict, entries


def _get_entry_path(key_path: KeyPath, root_path: KeyPath) -> KeyPath:
    """Return `key_path` up to and including its first key that differs from `root_path`."""
    depth = 0
    while depth < min(len(key_path), len(root_path)) and key_path[depth] == root_path[depth]:
        depth += 1
    return key_path[: depth + 1]


class _ModelShapes:
    """Estimates a model's dimensions from its state dict, before its layout is detected."""

    def __init__(self, state_dict: StateDict) -> None:
        shapes = {_WRAPPER_PREFIX.sub("", name): t.shape for name, t in state_dict.items() if _is_weight(t)}
        self._names, self._shapes = set(shapes), set(shapes.values())
        lengths = Counter(length for shape in shapes.values() for length in shape if length > 1)
        self._hidden_size = max(lengths, key=lengths.__getitem__, default=None)
        # The token embedding is the matrix with the most rows, among those with no layer index in their names.
        row_counts = {name: shapes[name][0] for name in shapes if len(shapes[name]) == 2 and not _has_layer_index(name)}
        self._embedding_name = max(row_counts, key=row_counts.__getitem__, default="")
        self._vocab_size = row_counts.get(self._embedding_name)

    def is_another_model(self, weights: StateDict) -> bool:
        """Return whether `weights` are a complete state dict too, such as an EMA or a teacher."""
        # Their names with up to six leading keys removed, since `ema.shadow.wte.weight` repeats `wte.weight`.
        names = {name.split(".", count)[-1] for name in weights for count in range(1, 7)}
        repeated = names & self._names
        if len(weights) <= _MAX_SUBMODULE_TENSORS:
            return repeated == self._names
        if self._embedding_name in repeated or 2 * len(repeated) > len(self._names):
            return True
        return any(map(_PARAMETER_NAME.search, weights)) and not self.is_possible_submodule(weights)

    def is_possible_submodule(self, weights: StateDict) -> bool:
        """Return whether `weights` can be a head, a norm or a layer of this model."""
        if len(weights) > _MAX_SUBMODULE_TENSORS and not any(map(_PARAMETER_NAME.search, weights)):
            if all(weight.shape in self._shapes for weight in weights.values()):
                return False  # an unnamed tensor for each weight, as in an EMA or an optimizer
        if len(weights) == 1 and next(iter(weights)).endswith("bias"):
            return True  # a classifier's, which has any length
        return any(self._has_model_dimension(name, weight.shape) for name, weight in weights.items())

    def _has_model_dimension(self, name: str, shape: tuple[int, ...]) -> bool:
        if not shape:  # sparse or quantized, so only its name is known
            return bool(_PARAMETER_NAME.search(name))
        return self._hidden_size in shape[-2:] or shape == (self._vocab_size,)


def _has_layer_index(name: str) -> bool:
    return any(part.isdigit() for part in name.split("."))


def _validate_unambiguous(root_path: KeyPath, other_path: KeyPath, path: Path) -> None:
    """Raise unless only `root_path` has a conventional key where the paths of the two state dicts diverge."""
    depth = len(other_path) - 1
    if depth == len(root_path) or root_path[depth] not in _CONVENTIONAL_KEYS or other_path[depth] in _CONVENTIONAL_KEYS:
        names = f"{format_key_path(root_path) or 'its top level'}, {format_key_path(other_path)}"
        raise UnsupportedFormatError(f"{path} contains several state dicts: {names}.", "Save each in its own file.")


def _normalize_parameter_names(key: str, weights: StateDict) -> StateDict:
    """Rename `lm_head_state_dict.weight`, `lm_head_weight` and a bare matrix `lm_head` to `lm_head.weight`."""
    module = re.sub(r"(?<=.)_(state_dict|state|sd)$", "", key)
    if key not in weights:
        relative_weights = {name.removeprefix(f"{key}."): weight for name, weight in weights.items()}
        return {f"{module}.{_WRAPPER_PREFIX.sub('', name)}": weight for name, weight in relative_weights.items()}
    name = re.sub(r"_(weight|bias)$", r".\1", module)
    if len(weights[key].shape) == 2 and not name.endswith(".weight"):
        name += ".weight"
    return {name: weights[key]}


def _merge_submodules(
    state_dict: StateDict, root_path: KeyPath, submodules: dict[str, StateDict], path: Path
) -> StateDict:
    """Return `state_dict` and `submodules` as if one module had saved them all."""
    merged = {_WRAPPER_PREFIX.sub("", name): tensor for name, tensor in state_dict.items()}
    if len(merged) < len(state_dict):  # it has a name both with a prefix and without
        merged = dict(state_dict)
    if root_path and (root_path[-1] == "transformer" or all(name[:1].isdigit() for name in merged)):
        merged = {f"{root_path[-1]}.{name}": tensor for name, tensor in merged.items()}  # the key is a module's name

    for key, weights in submodules.items():
        for name, weight in weights.items():
            existing = merged.setdefault(name, weight)
            is_same = existing is weight or (type(existing) is type(weight) is TensorDescriptor and existing == weight)
            if not is_same:
                raise UnsupportedFormatError(
                    f"{path} contains {name} twice: in its state dict, and under the key {key}.",
                    "Save a state dict with only the intended tensor.",
                )
    return merged
