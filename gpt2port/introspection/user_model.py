"""The user's module: its tensors by name behind torch.compile, DDP and FSDP2, and how FILE.py:FACTORY builds one."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gpt2port.errors import InvalidOptionError, ModuleExecutionError
from gpt2port.introspection.calling_convention import CallingConvention
from gpt2port.runtime.model_utils import get_ddp_process_group, unwrap_model
from gpt2port.tensors import MetaTensor, Tensor
from gpt2port.tensors.torch_bridge import CPU, get_dtype_name
from gpt2port.utils import torch_private
from gpt2port.utils.files import file_exists

_FACTORY_ADVICE = (
    "FACTORY is a function or a class that takes no arguments, such as `def build(): return MyGPT(config)`."
)


class UserModel:
    """A read-only view of a module. The constructor rejects one that hides any of its parameters."""

    def __init__(self, wrapped: nn.Module) -> None:
        self.module = unwrap_model(wrapped)
        self.ddp_group = get_ddp_process_group(wrapped)
        self.name = type(self.module).__name__
        self.modules = dict(self.module.named_modules(remove_duplicate=False))
        self.call = CallingConvention()  # the probe sets the one that `forward` needs
        self.computed_weights: dict[str, str] = {}  # by name, the method; set by `create_effective_view`
        self._reject_hidden_parameters()

        # A tied parameter is listed under each of its names. An unsharded FSDP2 copy is replaced by its shard.
        pairs = (pair for module in self.fsdp_modules for pair in torch_private.iter_unsharded_parameters(module))
        shards = {id(copy): shard for copy, shard in pairs}
        registered = self._collect_tensors(torch_private.get_own_parameters).items()
        self.parameters = {name: shards.get(id(parameter), parameter) for name, parameter in registered}
        # Plain tensor attributes count as buffers.
        self.buffers = self._collect_tensors(torch_private.get_own_buffers) | self._collect_tensors(vars)
        if lazy_names := [name for name, parameter in self.parameters.items() if nn.parameter.is_lazy(parameter)]:
            raise ModuleExecutionError(f"{self.name}'s {lazy_names[0]} has no shape yet.", "Run the model once first.")

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self.parameters | self.buffers

    @property
    def device(self) -> torch.device:
        """The device of the first parameter that is not on the meta device, or else the CPU."""
        return next((parameter.device for parameter in self.parameters.values() if not parameter.is_meta), CPU)

    @property
    def fsdp_modules(self) -> list[Any]:
        """The submodules that FSDP2's `fully_shard` was called on."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        return [module for module in self.modules.values() if fsdp and isinstance(module, fsdp.FSDPModule)]

    @property
    def is_sharded(self) -> bool:
        return any(map(is_sharded, self.parameters.values()))

    @property
    def is_distributed(self) -> bool:
        return bool(self.ddp_group) or self.is_sharded

    def get_tensor_headers(self) -> dict[str, Tensor]:
        """Return the shape and dtype of each parameter and buffer."""
        return {name: MetaTensor(tensor.shape, get_dtype_name(tensor.dtype)) for name, tensor in self.tensors.items()}

    def get_memory_key(self, name: str) -> tuple[str, int]:
        """Return a key that is equal for two parameters if they alias the same memory."""
        parameter = self.parameters[name]
        has_address = type(parameter) is nn.Parameter and parameter.device.type in ("cpu", "cuda", "mps")
        return ("address", parameter.data_ptr()) if has_address and parameter.numel() else ("object", id(parameter))

    def get_numeric_attributes(self, *attributes: str, include_configs: bool = False) -> list[float]:
        """Return the distinct numeric values of `attributes` in all submodules, and optionally in the configs."""
        configs = self.get_configs() if include_configs else []
        namespaces = [vars(module) for module in self.modules.values()] + configs
        values = (namespace.get(name) for namespace in namespaces for name in attributes)
        numbers = (value for value in values if isinstance(value, int | float) and not isinstance(value, bool))
        return list(dict.fromkeys(numbers))

    def get_configs(self) -> list[Any]:
        """Return the module's `hparams`, `config` and `cfg`, each as a mapping."""
        configs = [getattr(self.module, attribute, None) for attribute in ("hparams", "config", "cfg")]
        return [config if isinstance(config, Mapping) else getattr(config, "__dict__", {}) for config in configs]

    def adjust_copy(self, copy: nn.Module, device: torch.device, dtype: torch.dtype | None) -> None:
        """Remove from the private `copy` whatever this view excludes. A subclass overrides this."""

    def _reject_hidden_parameters(self) -> None:
        registered = set(self.modules.values())
        for path, module in self.modules.items():
            if isinstance(module, torch.jit.ScriptModule) or torch_private.is_flattened_by_fsdp1(module):
                raise ModuleExecutionError(
                    f"{self.name} is scripted, or flattened by FSDP1, which hides its parameters.",
                    "Give the module before it is wrapped, or use torch.compile and fully_shard.",
                )
            for key, items in list(vars(module).items()):
                layers = [item for item in items if issubclass(type(item), nn.Module)] if type(items) is list else []
                if any(layer not in registered and list(layer.parameters()) for layer in layers):
                    raise ModuleExecutionError(
                        f"{self.name} keeps layers in the plain list {join_name(path, key)}, where "
                        "torch cannot find their parameters.",
                        "Wrap the list in nn.ModuleList.",
                    )

    def _collect_tensors(self, get_attributes: Callable[[nn.Module], Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        return {
            join_name(path, key): value
            for path, module in self.modules.items()
            for key, value in list(get_attributes(module).items())  # a list, since another thread may add one
            if isinstance(value, torch.Tensor)
        }


def join_name(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


def set_tensor(modules: Mapping[str, nn.Module], name: str, tensor: torch.Tensor) -> None:
    """Replace the parameter, buffer or plain attribute `name`, without calling the module's `__setattr__`."""
    path, _, key = name.rpartition(".")
    module = modules[path]
    registries = (torch_private.get_own_parameters(module), torch_private.get_own_buffers(module))
    next((registry for registry in registries if key in registry), vars(module))[key] = tensor


def is_square(tensor: torch.Tensor) -> bool:
    return tensor.dim() > 1 and tensor.shape[-1] == tensor.shape[-2] > 1


def is_sharded(tensor: torch.Tensor) -> bool:
    dtensor_module = sys.modules.get("torch.distributed.tensor")  # importing it takes longer than loading 124M
    return dtensor_module is not None and isinstance(tensor, dtensor_module.DTensor)


def build_model_from_factory(factory: object) -> nn.Module:
    """Return the module that `factory`, of the form FILE.py:FACTORY, builds.

    The file's directory is put on `sys.path`, as for a script, and its standard output goes to standard error.
    """
    file, _, name = str(factory).rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InvalidOptionError(f"{factory!s:.200} is not of the form FILE.py:FACTORY.", _FACTORY_ADVICE)
    if not file_exists(path := Path(file).expanduser().resolve()):
        raise InvalidOptionError(f"{file} does not exist.", "Give the file that defines your model.")
    spec = importlib.util.spec_from_file_location(f"gpt2port_factory_{path.stem}", path)
    assert spec and spec.loader
    script = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up
    sys.path.insert(0, str(path.parent))
    try:
        with redirect_stdout(sys.stderr):
            spec.loader.exec_module(script)
            definition = getattr(script, name, None)
            model = definition if definition is None or isinstance(definition, nn.Module) else definition()
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        location, advice = (f" at line {lines[-1]}", "Correct it there.") if lines else ("", _FACTORY_ADVICE)
        raise ModuleExecutionError(f"{factory} raised {type(error).__name__}{location}: {error}", advice) from error
    if definition is None:
        raise InvalidOptionError(f"{file} defines no {name}.", _FACTORY_ADVICE)
    if not isinstance(model, nn.Module):
        raise InvalidOptionError(f"{factory} returned {model!r:.60}, which is not a torch.nn.Module.", _FACTORY_ADVICE)
    return model
