"""Classifies Python objects for a private copy: user code and plain data are copied, and resources are shared."""

import functools
import sys
from abc import ABCMeta
from collections import OrderedDict, defaultdict, deque
from types import FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any, Generic

CONTAINER_TYPES: tuple[Any, ...] = (OrderedDict, defaultdict, dict, list, set, deque, SimpleNamespace)
CACHED_FUNCTION_TYPE = type(functools.cache(len))
METHOD_TYPES = (FunctionType, CACHED_FUNCTION_TYPE, staticmethod, classmethod)
# The modules of Python and torch whose classes hold plain data. Their other classes represent resources.
_DATA_MODULES = ("builtins", "abc", "typing", "types", "collections", "argparse", "torch.nn", "torch.utils.hooks")


def is_safe_to_subclass(cls: type) -> bool:
    """Return whether the user wrote `cls`, and defining a subclass runs no code, such as a registration."""
    has_hook = any("__init_subclass__" in vars(base) for base in cls.__mro__ if base not in (object, Generic))
    return type(cls) in (type, ABCMeta) and is_user_module(cls.__module__) and not has_hook


def is_copyable_attribute(name: str, value: Any) -> bool:
    """Return whether a class attribute is plain data, an ordinary method, a property or `__call__`."""
    if name.startswith("__") and name != "__call__":
        return False
    return isinstance(value, (*METHOD_TYPES, property)) or not hasattr(type(value), "__get__")


def is_resource(cls: type) -> bool:
    """Return whether `cls` is a lock, a logger, a data loader or the like, or has a finalizer."""
    if cls in CONTAINER_TYPES:
        return False
    if hasattr(cls, "__del__") or issubclass(cls, type | ModuleType):
        return True
    module_names = [str(base.__module__) for base in cls.__mro__]
    return any(_is_stdlib_or_torch(name) and not name.startswith(_DATA_MODULES) for name in module_names)


def is_sentinel(value: object) -> bool:
    """Return whether `value` is an empty object such as `MISSING`, which code compares by identity."""
    members = vars(type(value)).items()
    has_methods = any(isinstance(member, FunctionType) and not name.startswith("__") for name, member in members)
    if get_instance_dict(value) or list_slots(type(value)) or callable(value) or has_methods:
        return False
    module_globals = get_instance_dict(sys.modules.get(type(value).__module__))
    return type(value) is object or any(value is other for other in list(module_globals.values()))


def is_user_module(module_name: str) -> bool:
    """Return whether a Python module is a script or a project file. A library's globals cannot refer to the model."""
    is_installed = "-packages" in str(get_instance_dict(sys.modules.get(module_name)).get("__file__"))
    return not (is_installed or _is_stdlib_or_torch(module_name) or module_name.startswith("gpt2port."))


def _is_stdlib_or_torch(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return package == "torch" or package in sys.stdlib_module_names


def get_instance_dict(value: object) -> dict[str, Any]:
    """Return `value.__dict__` without running the class's attribute hooks."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def list_slots(cls: type) -> list[MemberDescriptorType]:
    """Return the `__slots__` descriptors of `cls` and its bases. A defaultdict's factory is such a descriptor too."""
    bases = [base for base in cls.__mro__ if base is defaultdict or "__slots__" in vars(base)]
    return [slot for base in bases for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]
