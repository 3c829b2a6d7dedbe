"""Writes the same pickle as `torch.save`.

It is built from opcodes, because the pickle module can reference torch's functions only by importing them.
"""

import math
import pickle
import pickletools
from typing import Any

from gpt2port.errors import IncompatibleTargetError
from gpt2port.formats.documents import has_tensors
from gpt2port.formats.pth.unpickling import STORAGE_DTYPES
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import READABLE_DTYPES

_STORAGE_PREFIX_BY_DTYPE = {dtype: prefix for prefix, dtype in STORAGE_DTYPES.items() if prefix != "Untyped"}


def dumps(document: Any) -> tuple[bytes, list[Tensor]]:
    """Return the pickle of `document`, and its tensors in the order of their storage keys.

    A tensor that occurs twice gets two storages: an optimizer increments each parameter's `step` in place.
    """
    tensors: list[Tensor] = []

    def dump_node(value: Any) -> bytes:
        if isinstance(value, Tensor):
            tensors.append(value)
            return _dump_tensor(len(tensors) - 1, value)
        if not has_tensors(value):
            return dump_value(value)
        if isinstance(value, dict):
            return dump_dict([(dump_value(key), dump_node(item)) for key, item in value.items()])
        items = map(dump_node, value)
        return dump_list(*items) if isinstance(value, list) else dump_tuple(*items)

    return finish_pickle(dump_node(document)), tensors


def _dump_tensor(key: int, tensor: Tensor) -> bytes:
    if tensor.dtype not in READABLE_DTYPES:
        raise IncompatibleTargetError(f"A {tensor.dtype} tensor cannot be written.", "Cast it to a supported dtype.")
    if tensor.dtype in _STORAGE_PREFIX_BY_DTYPE:
        function, size, dtype = "_rebuild_tensor_v2", tensor.size, b""
        storage_class = dump_global("torch", f"{_STORAGE_PREFIX_BY_DTYPE[tensor.dtype]}Storage")
    else:  # the newer types have no storage class of their own
        function, size, dtype = "_rebuild_tensor_v3", tensor.nbytes, dump_global("torch", tensor.dtype)
        storage_class = dump_global("torch.storage", "UntypedStorage")
    storage_id = dump_tuple(dump_value("storage"), storage_class, *map(dump_value, [str(key), "cpu", size]))
    strides = tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    no_hooks = dump_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = map(dump_value, [0, tensor.shape, strides, False])
    return dump_call("torch._utils", function, storage_id + pickle.BINPERSID, *arguments, no_hooks, dtype)


def finish_pickle(value: bytes) -> bytes:
    return pickle.PROTO + b"\x02" + value + pickle.STOP


def dump_value(value: object) -> bytes:
    return pickletools.optimize(pickle.dumps(value, protocol=2))[2:-1]  # without PROTO and STOP


def dump_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def dump_call(module: str, name: str, *arguments: bytes) -> bytes:
    return dump_global(module, name) + dump_tuple(*arguments) + pickle.REDUCE


def dump_instance(module: str, name: str, state: bytes) -> bytes:
    return dump_global(module, name) + pickle.EMPTY_TUPLE + pickle.NEWOBJ + state + pickle.BUILD


def dump_tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def dump_list(*items: bytes) -> bytes:
    return pickle.EMPTY_LIST + pickle.MARK + b"".join(items) + pickle.APPENDS


def dump_dict(pairs: list[tuple[bytes, bytes]]) -> bytes:
    return pickle.EMPTY_DICT + pickle.MARK + b"".join(key + value for key, value in pairs) + pickle.SETITEMS
