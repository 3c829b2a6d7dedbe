"""Reads a pickle as plain data. Nothing that it references is imported or executed.

Every class and function in the pickle becomes a stub, which only stores its arguments and state. The stubs are then
resolved into dicts, lists, numbers and tensor descriptors.
"""

import io
import pickle
import pickletools
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from gpt2port.errors import CorruptFileError, Gpt2PortError, LimitExceededError, UnsupportedFormatError
from gpt2port.formats.documents import MAX_DEPTH
from gpt2port.formats.header_validation import are_valid_sizes
from gpt2port.utils import limits

# The callables that rebuild tensors, and the other values that training scripts save.
_SAFE_CONSTRUCTORS = re.compile(
    r"(numpy|pathlib|datetime|collections|torch\.torch_version)\..*|_codecs\.encode"
    r"|builtins\.(set|frozenset|bytes|bytearray|complex|range|slice)"
    r"|decimal\.Decimal|fractions\.Fraction|re\._compile|torch\._C\.Generator"
    r"|torch\.(\w*Tensor|Size|device|_(utils|tensor)\._rebuild\w+|nn\.parameter\.Parameter|serialization\._get_layout)"
    r"|torch\.distributed\.checkpoint\.metadata\._MEM_FORMAT_ENCODING"
)
STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


@dataclass(frozen=True)
class Storage:
    """A flat array in the file, which several tensors may share."""

    key: str
    dtype: str
    size: int  # in elements
    view_offset: int = 0  # before torch 0.4, a storage could be a view of another


@dataclass(frozen=True)
class TensorDescriptor:
    """`offset` and `strides` count elements. A sparse, quantized or other non-dense tensor has no storage."""

    dtype: str
    shape: tuple[int, ...] = ()
    storage: Storage | None = None
    offset: int = 0
    strides: tuple[int, ...] = ()


def load(stream: IO[bytes], path: Path) -> tuple[Any, dict[str, Storage]]:
    """Return the next pickle in `stream` as plain data, and the storages that it references, by key."""
    start = stream.tell()
    end = _validate_opcodes(stream, path)
    stream.seek(start)
    unpickler = _StubUnpickler(stream.read(end - start), path)
    try:
        return _StubResolver(path).resolve_node(unpickler.load()), unpickler.storages
    except Gpt2PortError:
        raise
    except RecursionError:
        raise LimitExceededError(
            f"{path} has more levels of nesting than the limit of {MAX_DEPTH}.", "Save only the model's state_dict()."
        ) from None
    except Exception as error:  # a corrupt pickle can raise any exception type
        raise UnsupportedFormatError(
            f"{path} cannot be read as tensors and plain data: {error!s:.200}",
            "If torch.load reads it, save only the model's state_dict(). Otherwise, copy the file again.",
        ) from None


def _validate_opcodes(stream: IO[bytes], path: Path) -> int:
    """Raise if unpickling would allocate too much memory. Return the position after the pickle."""
    tensor_count = 0
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            position = stream.tell()
            limits.enforce_limit(path, "bytes of pickle", position, limits.MAX_HEADER_BYTES)
            if opcode.name == "BINPERSID":
                tensor_count += 1
                limits.enforce_limit(path, "tensors", tensor_count, limits.MAX_TENSORS)
            elif opcode.name in ("PUT", "LONG_BINPUT") and int(argument or 0) > position:
                raise ValueError("its memo index implies more objects than it holds")
            elif opcode.name.startswith("EXT"):  # pickle would look the object up without calling `find_class`
                raise ValueError("it uses an EXT opcode")
    except (ValueError, MemoryError, OverflowError) as error:
        raise CorruptFileError.from_cause(path, f"it is truncated, or not a valid torch file ({error})") from None
    return stream.tell()


class _Stub:
    """Replaces any pickled object, and stores its arguments, state and items."""

    name: str  # of the class or function
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]  # of a dict subclass
    elements: list[Any]  # of a list subclass

    def __new__(cls, *arguments: object, **keywords: object) -> _Stub:
        self = super().__new__(cls)
        self.arguments, self.state, self.entries, self.elements = arguments, None, {}, []
        return self

    def __setitem__(self, key: object, value: object) -> None:
        self.entries[key] = value

    def extend(self, elements: Iterable[object]) -> None:
        self.elements += elements

    def append(self, element: object) -> None:
        self.elements.append(element)


class _StubUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, path: Path) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8", errors="replace")
        self.path = path
        self.storages: dict[str, Storage] = {}

    def find_class(self, module: str, attribute: str) -> type[_Stub]:
        name = f"{'builtins' if module == '__builtin__' else module}.{attribute}"

        def validate_call(stub: _Stub, *arguments: object) -> None:
            if not _is_safe_call(name, arguments):
                raise UnsupportedFormatError(
                    f"{self.path} is a pickle that would run code: it calls {name}. Nothing was run.",
                    "If you trust it, load it yourself and save only the model's state_dict().",
                )

        def set_state(stub: _Stub, state: object) -> None:
            if _has_parameters(state):
                raise UnsupportedFormatError(
                    f"{self.path} is a whole pickled model, and opening it would run its code: it contains a {name}.",
                    "Load it where its class is defined, and call torch.save(model.state_dict(), ...).",
                )
            stub.state = state

        return type("Stub", (_Stub,), {"name": name, "__init__": validate_call, "__setstate__": set_state})

    def persistent_load(self, reference: Any) -> Storage | type[_Stub]:
        match reference:
            case ("module", type() as stub_class, *_) if issubclass(stub_class, _Stub):
                return stub_class  # a class, in the format before 1.6
            case ("storage", type() as stub_class, str(key), _, int(size), *view) if (
                issubclass(stub_class, _Stub) and size >= 0
            ):
                prefix = stub_class.name.rpartition(".")[2].removesuffix("Storage")
                storage = self.storages.setdefault(key, Storage(key, STORAGE_DTYPES.get(prefix, prefix.lower()), size))
                return replace(storage, view_offset=int(view[0][1])) if view and view[0] else storage
        raise ValueError("it refers to something that is not a storage")


def _has_parameters(state: object) -> bool:
    """Return whether `state` is the `__dict__` of a torch module that has parameters of its own."""
    parameters = state.get("_parameters") if isinstance(state, dict) else None
    if isinstance(parameters, _Stub):  # an OrderedDict, whose items Python 2 passes as an argument
        return bool(parameters.entries or any(parameters.arguments))
    return bool(parameters)


def _is_safe_call(name: str, arguments: tuple[object, ...]) -> bool:
    """Return whether calling `name` rebuilds a known value, an enum member or an empty container."""
    is_class = name.rpartition(".")[2][:1].isupper()
    is_user_class = is_class and name.partition(".")[0] not in sys.stdlib_module_names
    if is_user_class and [type(argument) for argument in arguments] in ([], [int], [str]):
        return True
    return name == "types.SimpleNamespace" or bool(_SAFE_CONSTRUCTORS.fullmatch(name))


class _StubResolver:
    """Converts stubs to plain data. An object, such as a config, becomes a dict of its attributes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._memo: dict[int, tuple[Any, Any]] = {}  # by id; the reference to the original prevents reuse of its id

    def resolve_node(self, value: Any) -> Any:
        if isinstance(value, type) and issubclass(value, _Stub):
            return value.name
        if not isinstance(value, dict | list | tuple | _Stub):
            return value
        if id(value) not in self._memo:
            self._memo[id(value)] = (value, None)  # a circular reference resolves to None
            self._memo[id(value)] = (value, self._resolve_uncached(value))
        return self._memo[id(value)][1]

    def _resolve_key(self, key: Any) -> Any:
        """Convert a distributed checkpoint's MetadataIndex to (name, offset). Return any other `key` unchanged."""
        if isinstance(key, _Stub) and key.name.endswith(".MetadataIndex"):
            return key.state["fqn"], self.resolve_node(key.state.get("offset"))
        return key

    def _resolve_uncached(self, value: dict[Any, Any] | list[Any] | tuple[Any, ...] | _Stub) -> Any:
        if isinstance(value, dict):
            return {self._resolve_key(key): self.resolve_node(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(self.resolve_node, value))
        name, arguments = value.name, self.resolve_node(value.arguments)
        if name.startswith(("torch._utils._rebuild", "torch._tensor._rebuild", "torch.nn.parameter.")):
            return _build_tensor_descriptor(name.rpartition(".")[2], arguments, self._path)
        if re.fullmatch(r"torch\.(cuda\.)?\w*Tensor", name):  # as torch 0.3 saved one
            return _build_tensor_descriptor("_rebuild_tensor", self.resolve_node(value.state), self._path)
        if name.endswith(".TensorProperties") and isinstance(value.state, tuple):  # of a distributed checkpoint
            return {"dtype": self.resolve_node(value.state[0])}
        if name.startswith("torch.nn.modules.activation."):  # its attributes alone would not identify the function
            state = self.resolve_node(value.state)
            options = [f"{key}={item!r}" for key, item in state.items() if not key.startswith("_")]
            return f"{name}({', '.join(text for text in options if not text.startswith('training='))})"
        if name.startswith("numpy."):
            return _rebuild_numpy_value(name.rpartition(".")[2], arguments, self.resolve_node(value.state))
        if name.startswith("omegaconf.") and isinstance(value.state, dict):
            return self.resolve_node(value.state.get("_content", value.state.get("_val")))
        if name == "_codecs.encode":  # how protocol 2 writes bytes
            return arguments[0].encode("latin-1")
        if name.startswith("pathlib."):
            return str(PurePosixPath(*arguments))
        if name == "collections.OrderedDict":  # its attributes are torch's version metadata
            return dict(*arguments) | self.resolve_node(value.entries)
        return self._resolve_object(value, arguments)

    def _resolve_object(self, value: _Stub, arguments: tuple[Any, ...]) -> Any:
        """Return the elements, attributes or `arguments` of an instance of any other class."""
        if value.elements:
            return self.resolve_node(value.elements)
        if isinstance(value.state, list):  # a frozen dataclass with slots stores only its values
            return tuple(self.resolve_node(value.state))

        attributes: dict[Any, Any] = {}
        for part in value.state if isinstance(value.state, tuple) else [value.state]:  # a tuple where there are slots
            if isinstance(part, dict):
                attributes |= self.resolve_node(part)
        if attributes or value.entries or not arguments or value.name == "collections.defaultdict":
            return attributes | self.resolve_node(value.entries)
        if [type(argument) for argument in arguments] == [int]:  # an enum member's number is not a size or a switch
            return f"{value.name.rpartition('.')[2]}({arguments[0]})"
        return arguments[0] if len(arguments) == 1 else arguments  # an enum's value, or a named tuple's


def _build_tensor_descriptor(function: str, arguments: tuple[Any, ...], path: Path) -> TensorDescriptor:
    """Describe the tensor that torch's `function` would rebuild from `arguments`."""
    if function == "_rebuild_from_type_v2":  # a tensor with attributes
        return _build_tensor_descriptor(arguments[0].rpartition(".")[2], arguments[2], path)
    is_wrapper = function.startswith(("Parameter", "_rebuild_parameter", "_rebuild_device_tensor_from_cpu_tensor"))
    if is_wrapper and isinstance(arguments[0], TensorDescriptor):
        return arguments[0]
    if function not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return TensorDescriptor(function.removeprefix("_rebuild_"))

    storage, offset, shape, strides, *rest = arguments
    if not isinstance(storage, Storage) or len(shape) != len(strides):
        raise ValueError("a tensor has an invalid storage, shape or strides")
    limits.enforce_limit(path, "axes in a tensor", len(shape), limits.MAX_RANK)
    if not are_valid_sizes([storage.view_offset, offset, *shape, *strides]):
        raise ValueError("a tensor has a negative or impossible size")
    if rest and isinstance(rest[-1], dict) and rest[-1].get("neg"):
        return TensorDescriptor("negated view", tuple(shape))
    dtype = rest[2].removeprefix("torch.") if function == "_rebuild_tensor_v3" else storage.dtype
    return TensorDescriptor(dtype, tuple(shape), storage, storage.view_offset + offset, tuple(strides))


def _rebuild_numpy_value(function: str, arguments: tuple[Any, ...], state: Any) -> Any:
    """Return a numeric NumPy dtype, scalar or array, or None for any other NumPy object."""
    match function, arguments, state:
        case "dtype", (str(code), *_), (_, str(byte_order), *_) if re.fullmatch(r"b1|[iu][1248]|f[248]", code):
            return np.dtype(code).newbyteorder(">" if byte_order == ">" else "<")
        case "scalar", (np.dtype() as dtype, bytes(data)), _:
            return np.frombuffer(data, dtype).item()
        case "_reconstruct", _, (_, shape, np.dtype() as dtype, is_fortran, bytes(data)):
            return np.frombuffer(data, dtype).reshape(shape, order="F" if is_fortran else "C")
        case "_frombuffer", (bytes() | bytearray() as data, np.dtype() as dtype, shape, "K", axes), _:  # protocol 5
            return np.frombuffer(bytes(data), dtype).reshape(shape).transpose(axes)
        case "_frombuffer", (bytes() | bytearray() as data, np.dtype() as dtype, shape, order, *_), _:
            return np.frombuffer(bytes(data), dtype).reshape(shape, order=order)
    return None
