"""Intercepts torch functions, so that a private copy modifies neither the user's tensors nor the global RNG state."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from gpt2port.introspection.private_copy import preserve_random_state
from gpt2port.introspection.trace import DROPOUT_RATE_INDICES, RANDOM_FUNCTIONS
from gpt2port.tensors.torch_bridge import iter_tensors, map_tensors

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE_OPERATORS = {"__setitem__", *(f"__i{operator}__" for operator in _OPERATORS)}
_MEMORY_EXPORTS = {"numpy", "__array__", "__dlpack__"}  # later writes to that memory bypass the guard
_RANDOM_WITHOUT_GENERATOR = {"gumbel_softmax", "rrelu"}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16, "float": torch.float32, "double": torch.float64}


class TensorGuard(TorchFunctionMode):
    """Applies these rules to each torch function that the current thread calls:

    - Shared storage is copy-on-write: it is cloned just before the first write.
    - An original tensor, which a property may reach through a global, is replaced with its substitute.
    - Dropout is disabled, and other random numbers come from a private generator.
    - A cast to a key of `dtype_overrides` gives its value, the dtype of the copy's weights. Autocast is then disabled.
    """

    def __init__(self, dtype_overrides: Mapping[torch.dtype, torch.dtype] | None = None) -> None:
        super().__init__()
        self._dtype_overrides = dtype_overrides or {}
        self._substitutes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by id: the original and its substitute
        self._shared_storages: set[torch.UntypedStorage] = set()
        self._storage_clones: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self._generators: dict[torch.device, torch.Generator] = {}

    def share_storage(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a new tensor that shares the storage of `tensor` copy-on-write."""
        if (storage := _get_storage(tensor)) is not None:
            self._shared_storages.add(storage)
        return tensor.detach()

    def set_substitute(self, original: torch.Tensor, substitute: torch.Tensor) -> None:
        self._substitutes[id(original)] = (original, substitute)

    def get_substitute(self, original: torch.Tensor) -> torch.Tensor:
        if id(original) not in self._substitutes:
            is_lazy = torch.nn.parameter.is_lazy(original)
            self.set_substitute(original, original if is_lazy else self.share_storage(original))
        return self._substitutes[id(original)][1]

    @contextmanager
    def suspend_mode(self) -> Iterator[None]:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]  # an overload in torch.ops is named like `add_.Tensor`
        args, kwargs = map_tensors(self._substitute_tensor, (list(args), dict(kwargs or {})))
        if "dropout" in name:
            return next(iter_tensors((args, kwargs)))
        if _CASTS.get(name) in self._dtype_overrides:
            func, kwargs = torch.Tensor.to, kwargs | {"dtype": _CASTS[name]}
        if name != "view":  # which reinterprets the bytes as another dtype
            args = [self._override_dtype(value) for value in args]
            kwargs = {key: self._override_dtype(value) for key, value in kwargs.items()}
        self._isolate_randomness(name, args, kwargs)
        self._copy_on_write(name, args, kwargs)
        if name.strip("_") in _RANDOM_WITHOUT_GENERATOR:
            with preserve_random_state():
                return func(*args, **kwargs)
        for device in ("cpu", "cuda", "mps"):
            if self._dtype_overrides and torch.is_autocast_enabled(device):
                with torch.autocast(device, enabled=False):
                    return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _override_dtype(self, value: Any) -> Any:
        return self._dtype_overrides.get(value, value) if type(value) is torch.dtype else value

    def _substitute_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._substitutes[id(tensor)][1] if id(tensor) in self._substitutes else tensor

    def _isolate_randomness(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Edit the arguments in place: set attention's dropout rate to 0, or pass the private generator."""
        if rate_index := DROPOUT_RATE_INDICES.get(name):
            kwargs.pop("dropout_p", None)
            if len(args) > rate_index:
                args[rate_index] = 0.0
        elif name.strip("_") in RANDOM_FUNCTIONS and kwargs.get("generator") is None:
            tensor = next(iter_tensors((args, kwargs)), None)
            default_device = torch.get_default_device() if tensor is None else tensor.device
            device = torch.device(kwargs.get("device") or default_device)
            if device not in self._generators and device.type in ("cpu", "cuda", "mps", "xpu"):
                self._generators[device] = torch.Generator(device)
            kwargs["generator"] = self._generators.get(device)

    def _copy_on_write(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        """Clone each shared storage that the call may write to. Rebind every argument, so that views see the write."""
        written = args if kwargs.get("max_norm") is not None else kwargs.get("out")  # an embedding rescales its rows
        is_in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if is_in_place or name in _IN_PLACE_OPERATORS or name in _MEMORY_EXPORTS or kwargs.get("inplace"):
            written = args[0] if args else next(iter(kwargs.values()), None)
        for tensor in iter_tensors(written):
            if (storage := _get_storage(tensor)) in self._shared_storages and storage not in self._storage_clones:
                self._storage_clones[storage] = storage.clone()
        if not self._storage_clones:
            return
        for tensor in iter_tensors((args, kwargs)):
            if (storage := _get_storage(tensor)) in self._storage_clones:
                with torch.inference_mode(tensor.is_inference()):
                    view = (tensor.storage_offset(), tensor.shape, tensor.stride())
                    tensor.data = tensor.new_empty(0).set_(self._storage_clones[storage], *view)


def _get_storage(tensor: torch.Tensor) -> Any:
    """Return None for a sparse tensor, and on a device that exposes no storage."""
    try:
        return tensor.untyped_storage()
    except RuntimeError, NotImplementedError:
        return None
