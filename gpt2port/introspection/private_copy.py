"""Copies everything that a module's forward pass could modify, except the values of its tensors.

`copy.deepcopy` is unsuitable: it copies the weights, refuses sharded modules, locks and open files, and leaves
lambdas and hooks pointing at the original.

Copied: modules, containers, plain objects such as configs, and the functions and methods that these hold, with their
closures. A function that the user wrote also gets private globals, with copies of the variables that it references.
Shared: classes, Python modules, and resources such as files, locks, loggers and process groups.
"""

import copy
import dis
import functools
import inspect
import operator
import random
import re
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import nn

from gpt2port.introspection import copy_policy
from gpt2port.introspection.copy_policy import CACHED_FUNCTION_TYPE, get_instance_dict, is_user_module
from gpt2port.utils import torch_private

_IMMUTABLE_TYPES = {type(None), bool, int, float, str, bytes}
_MAX_COPIED_ARRAY_BYTES = 64 << 20  # a larger NumPy array is a data set, and is shared read-only
_RANDOM_STATE_NAME = re.compile(r"(^|_)(random|seed|rng)(_|$)")  # as in np.random, manual_seed and set_rng_state


@contextmanager
def create_private_copy(
    module: nn.Module, get_substitute: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[nn.Module]:
    """Yield a copy that runs eagerly and in this process only, with `get_substitute(tensor)` for each tensor."""
    copier = _Copier(get_substitute)
    try:
        result = copier.copy_value(module)
        copier.fill_copies()
        for submodule in copier.modules:
            _disable_distribution(submodule)
        # Restoring the generators also rewinds what other threads draw, so it is done only if the code uses them.
        uses_random_state = any(map(_RANDOM_STATE_NAME.search, copier.names))
        with preserve_random_state() if uses_random_state else nullcontext():
            yield result
    finally:
        copier.release_copies()


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the global generators of Python, NumPy and torch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _Copier:
    """`copy_value` returns an empty object and `fill_copies` fills it, so neither cycles nor long chains recurse."""

    def __init__(self, get_substitute: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.modules: list[nn.Module] = []  # the copies
        self.names = {"forward", "train", "eval", "__call__"}  # and then every name in the code that is copied
        self._get_substitute = get_substitute
        self._user_objects: list[tuple[Any, type]] = []  # the other copies of the user's classes, with those classes
        self._subclasses: dict[type, type] = {}
        self._pending_fills: list[Callable[[], None]] = []
        # Both by id: the original and its copy. The original is kept alive so that its id is not reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._globals: dict[int, tuple[dict[str, Any], dict[str, Any]]] = {}

    def copy_value(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE_TYPES:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = (value, self._create_copy(value))
        return self._copies[id(value)][1]

    def fill_copies(self) -> None:
        """Iterate to a fixed point, since each copied method may reference further methods."""
        while self._pending_fills:
            while self._pending_fills:
                self._pending_fills.pop()()
            self._copy_class_attributes()

    def release_copies(self) -> None:
        """Break the copy's cycles, which would keep its weights in memory until the next garbage collection."""
        for module in self.modules:
            vars(module).clear()
        for original, private in self._globals.values():
            private.pop("super", None)
            private.update(original)
        self._copies.clear()
        self._user_objects.clear()

    def _create_copy(self, value: Any) -> Any:
        cls = type(value)  # `isinstance` would accept a proxy's `__class__`
        if cls in (OrderedDict, dict, set) and not value:  # each module has a dozen, for its hooks
            return cls()
        if issubclass(cls, torch.Tensor):
            return self._copy_tensor(value)
        if issubclass(cls, tuple):
            return self._copy_tuple(value)
        if cls is np.ndarray:
            return value.copy() if value.nbytes <= _MAX_COPIED_ARRAY_BYTES else np.broadcast_to(value, value.shape)
        if cls is torch.Generator:
            return value.clone_state()
        if cls in (bytearray, random.Random, np.random.Generator, np.random.RandomState):
            return copy.deepcopy(value)
        if cls is CellType:
            return self._copy_cell(value)
        if cls is FunctionType:
            return self._copy_function(value)
        wrapper = self._copy_wrapper(value)
        return self._copy_object(value) if wrapper is None else wrapper

    def _copy_wrapper(self, value: Any) -> Any:
        """Rebuild a weak reference or a function wrapper around the copy of its target. Return None for other types."""
        cls, copy_value = type(value), self.copy_value
        if cls is weakref.ref:
            return value if value() is None else weakref.ref(copy_value(value()))
        if cls in weakref.ProxyTypes:
            with suppress(ReferenceError):
                return copy_value(value.__repr__.__self__)  # a bound method exposes the proxy's target
        if cls is torch.jit.ScriptFunction:  # it is opaque to the guard and to a trace
            return copy_value(torch_private.unwrap_scripted_function(value)) or value
        if cls is CACHED_FUNCTION_TYPE:
            return functools.cache(copy_value(value.__wrapped__))
        if cls in (staticmethod, classmethod):
            return cls(copy_value(value.__func__))
        if cls is property:
            return property(copy_value(value.fget), copy_value(value.fset), copy_value(value.fdel))
        if cls is MethodType:
            return MethodType(copy_value(value.__func__), copy_value(value.__self__))
        if cls is BuiltinMethodType and copy_value(value.__self__) is not value.__self__:  # such as `log.append`
            return getattr(copy_value(value.__self__), value.__name__)
        if cls is functools.partial:
            return functools.partial(
                copy_value(value.func), *copy_value(value.args), **self._copy_values(value.keywords)
            )
        return None

    # ---- Data

    def _copy_tensor(self, old: torch.Tensor) -> torch.Tensor:
        """Return the substitute, with the Python attributes of `old`, such as muP's `infshape`."""
        new = self._get_substitute(old)
        self._pending_fills.append(lambda: vars(new).update(self._copy_values(vars(old)) | vars(new)))
        return new

    def _copy_values(self, items: dict[str, Any]) -> dict[str, Any]:
        return {key: self.copy_value(value) for key, value in list(items.items())}

    def _copy_tuple(self, old: tuple[Any, ...]) -> tuple[Any, ...]:
        items = [self.copy_value(item) for item in old]
        if all(map(operator.is_, items, old, strict=True)) and not get_instance_dict(old):
            return old
        try:
            new = tuple.__new__(type(old), items)  # a subclass's own `__new__` may take any arguments
        except TypeError:  # the subclass is written in C, as the result of torch.max is
            return type(old)(items)
        self._pending_fills.append(lambda: self._fill_object(new, old, object))
        return new

    def _copy_object(self, value: Any) -> Any:
        """Copy `value` without calling `__init__` or `__setattr__`, which may have side effects."""
        cls: Any = type(value)
        is_module = issubclass(cls, nn.Module)
        if copy_policy.is_resource(cls) and not is_module:
            return value
        base = next((container for container in copy_policy.CONTAINER_TYPES if issubclass(cls, container)), object)
        try:
            new = base.__new__(_get_copy_class(value) if is_module else cls)
        except TypeError:  # its state is in C, and inaccessible
            return value
        if base is object and copy_policy.is_sentinel(value):
            return value
        if is_module:
            self.modules.append(new)
        elif copy_policy.is_safe_to_subclass(cls):
            self._user_objects.append((new, cls))
        self._pending_fills.append(lambda: self._fill_object(new, value, base))
        return new

    def _fill_object(self, new: Any, old: Any, base: Any) -> None:
        """Fill `new` from an atomic snapshot of `old`, which another thread may be modifying."""
        if issubclass(base, dict):
            for key, item in list(base.items(old)):
                base.__setitem__(new, self._copy_key(key), self.copy_value(item))
        elif base is set:
            set.update(new, map(self._copy_key, set.copy(old)))
        elif base is list:
            list.extend(new, map(self.copy_value, list.copy(old)))
        elif base is deque:
            deque.__init__(new, map(self.copy_value, list(old)), old.maxlen)

        attributes = get_instance_dict(old)
        if attributes is old:  # a dict whose keys are its attributes
            object.__setattr__(new, "__dict__", new)
        else:
            get_instance_dict(new).update(self._copy_values(attributes))
        for slot in copy_policy.list_slots(type(old)):
            with suppress(AttributeError):  # it is unset, or read-only
                slot.__set__(new, self.copy_value(slot.__get__(old)))

    def _copy_key(self, key: Any) -> Any:
        """Copy `key` only if it hashes by identity. Any other hash may read contents that are not yet filled."""
        cls: Any = type(key)
        hashes_by_identity = cls.__hash__ in (object.__hash__, torch.Tensor.__hash__)
        return self.copy_value(key) if hashes_by_identity else key

    # ---- Code

    def _copy_cell(self, old: CellType) -> CellType:
        new = CellType()

        def fill_copy() -> None:
            with suppress(ValueError):  # the variable is unset
                new.cell_contents = self.copy_value(old.cell_contents)

        self._pending_fills.append(fill_copy)
        return new

    def _copy_function(self, old: FunctionType) -> Any:
        if (uncompiled := torch_private.unwrap_compiled_function(old)) is not None:
            return self.copy_value(uncompiled)
        is_user_code = is_user_module(old.__globals__.get("__name__", ""))
        if not (is_user_code or old.__closure__):
            return old
        namespace = old.__globals__
        if is_user_code:  # it gets a shallow copy, in which `_fill_function` replaces the values that it references
            if id(namespace) not in self._globals:
                self._globals[id(namespace)] = (namespace, {"super": self._create_super} | namespace)
            _, namespace = self._globals[id(namespace)]
            self._pending_fills.append(lambda: self._fill_function(new, old))
        new = FunctionType(old.__code__, namespace, old.__name__, old.__defaults__, self.copy_value(old.__closure__))
        new.__kwdefaults__ = old.__kwdefaults__
        vars(new).update(vars(old))
        return new

    def _fill_function(self, new: FunctionType, old: FunctionType) -> None:
        new.__defaults__ = self.copy_value(old.__defaults__)
        new.__kwdefaults__ = self.copy_value(old.__kwdefaults__)
        self._fill_object(new, old, object)
        global_names, all_names = _collect_names(old.__code__)
        self.names |= all_names
        for name in global_names & old.__globals__.keys():
            new.__globals__[name] = self.copy_value(old.__globals__[name])

    # ---- Classes. They are shared, so each copy must be given the copies of its class's methods and data.

    def _copy_class_attributes(self) -> None:
        classes = {*map(type, self.modules), *(cls for _, cls in self._user_objects)}
        copied = {cls: self._copy_referenced_attributes(cls) for cls in classes}

        # A module gets them as attributes of its own, so that `type(layer) is Block` still holds.
        for module in self.modules:
            for name, value in copied.get(type(module), {}).items():
                if name not in vars(module) and name != "__call__" and not inspect.isdatadescriptor(value):
                    is_method = isinstance(value, copy_policy.METHOD_TYPES)
                    vars(module)[name] = value.__get__(module, type(module)) if is_method else value

        # Any other object gets a private subclass, so that `vars(config)` is unchanged and `hook()` is covered too.
        for instance, cls in self._user_objects:
            if copied.get(cls):
                if cls not in self._subclasses:
                    # Its `__class__` still returns the user's class, which a dataclass's `==` compares.
                    self._subclasses[cls] = type(cls.__name__, (cls,), {"__slots__": (), "__class__": cls})
                for name, value in copied[cls].items():
                    setattr(self._subclasses[cls], name, value)
                if type(instance) is cls:
                    object.__setattr__(instance, "__class__", self._subclasses[cls])

    def _copy_referenced_attributes(self, cls: type) -> dict[str, Any]:
        """Return copies of the user-defined attributes of `cls` that the copied code references."""
        attributes: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            for name in self.names & vars(base).keys():
                value = vars(base)[name]
                attributes.pop(name, None)  # it is overridden, but its copy has been made, for `super()`
                is_copyable = is_user_module(base.__module__) and copy_policy.is_copyable_attribute(name, value)
                if is_copyable and self.copy_value(value) is not value:
                    attributes[name] = self.copy_value(value)
        return attributes

    def _create_super(self, *arguments: Any) -> _Super:
        """Replace `super` in private globals."""
        if not arguments:  # then Python takes the class and the first argument from the calling method
            caller = inspect.currentframe().f_back  # type: ignore[union-attr]
            assert caller
            arguments = (caller.f_locals["__class__"], caller.f_locals[caller.f_code.co_varnames[0]])
        return _Super(super(*arguments), self._copies)


class _Super:
    """Like `super()`, but returns the copy of a base class's method if there is one."""

    def __init__(self, real: super, copies: dict[int, tuple[Any, Any]]) -> None:
        self._state = (real, copies)

    def __getattribute__(self, name: str) -> Any:
        real, copies = object.__getattribute__(self, "_state")
        member = getattr(real, name)
        if type(member) is MethodType and id(member.__func__) in copies:
            _, function = copies[id(member.__func__)]
            return MethodType(function, member.__self__)
        return member


def _disable_distribution(module: nn.Module) -> None:
    """Bypass DDP and FSDP, which would wait for the other processes and gather the original weights."""

    def is_distributed(hook: Any) -> bool:
        function = inspect.unwrap(getattr(hook, "func", hook))
        return str(getattr(function, "__module__", "")).startswith("torch.distributed")

    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        vars(module)["forward"] = module.module.__call__
    torch_private.remove_hooks(module, is_distributed)


def _get_copy_class(module: nn.Module) -> type:
    """Return the module's class, or a subclass without the parts that would reach the original."""
    cls = type(module)
    overrides: dict[str, Any] = {}
    if hasattr(cls, "__del__"):  # it may close a file that the original still uses
        overrides["__del__"] = lambda self: None
    parametrizations = torch_private.get_own_children(module).get("parametrizations")
    if isinstance(parametrizations, nn.ModuleDict):
        for name in parametrizations:  # torch's own property caches the weight under the original's id
            overrides[name] = property(lambda self, name=name: self.parametrizations[name]())  # type: ignore[misc]
    return type(cls.__name__, (cls,), overrides) if overrides else cls


@functools.lru_cache(maxsize=1024)
def _collect_names(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that `code` reads, and all its global, attribute and import names, including nested code."""
    global_names = frozenset(op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    all_names = frozenset(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner_globals, inner_names = _collect_names(constant)
            global_names |= inner_globals
            all_names |= inner_names
    return global_names, all_names
