"""Traverses documents: nested dicts, lists and tuples whose leaves are plain values and lazy tensors."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import UnionType
from typing import Any

from gpt2port.tensors import Tensor
from gpt2port.utils import limits

MAX_DEPTH = 64
type KeyPath = tuple[Any, ...]  # a key for each dict, and an index for each list


def _iter_children(node: Any) -> Iterable[tuple[Any, Any]]:
    return node.items() if isinstance(node, dict) else enumerate(node)


def iter_tensors(document: Any, key_path: KeyPath = ()) -> Iterator[tuple[KeyPath, Tensor]]:
    if isinstance(document, Tensor):
        yield key_path, document
    elif isinstance(document, dict | list | tuple):
        for key, child in _iter_children(document):
            yield from iter_tensors(child, (*key_path, key))


def has_tensors(document: Any) -> bool:
    return any(iter_tensors(document))


def map_leaves(document: Any, leaf_type: type | UnionType, function: Callable[[KeyPath, Any], Any], path: Path) -> Any:
    """Return a copy of `document` with `function(key_path, leaf)` in place of each instance of `leaf_type`."""
    memo: dict[int, Any] = {}  # by id, since a small pickle can reference one dict many times at each level

    def map_node(node: Any, key_path: KeyPath) -> Any:
        if isinstance(node, leaf_type):
            return function(key_path, node)
        if not isinstance(node, dict | list | tuple):
            return node
        limits.enforce_limit(path, "levels of nesting", len(key_path), MAX_DEPTH)
        if id(node) not in memo:
            children = {key: map_node(child, (*key_path, key)) for key, child in _iter_children(node)}
            memo[id(node)] = children if isinstance(node, dict) else type(node)(children.values())
        return memo[id(node)]

    return map_node(document, ())


def format_key_path(key_path: KeyPath) -> str:
    return ".".join(map(str, key_path))
