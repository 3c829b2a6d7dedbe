"""A view of a model in which each pruned, parametrized or quantized weight is the plain tensor that `forward` uses."""

import copy
from collections.abc import Iterable, Mapping
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import nn

from gpt2port.errors import Gpt2PortError, IncompatibleTargetError, ModuleExecutionError, UnsupportedModelError
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.equivalent import EquivalentModel
from gpt2port.introspection.execution import StateDict, create_guarded_copy, run_model
from gpt2port.introspection.probe import probe_model
from gpt2port.introspection.reparametrization import find_reparametrizations
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.user_model import UserModel, is_sharded, join_name, set_tensor
from gpt2port.mapping.names import summarize_names
from gpt2port.tensors.torch_bridge import use_full_precision
from gpt2port.utils import torch_private

_MAX_PRODUCT_ERROR = 1e-4  # relative, for float32; a 16-bit dtype gets a multiple of its machine epsilon


def create_effective_view(model: UserModel) -> UserModel:
    """Return a view whose `parameters` include the computed weights, and not the tensors they are computed from."""
    methods, input_names = {}, []
    for path, module in model.modules.items():
        if type(module).__module__.startswith("torch.ao.nn.quantized"):
            raise UnsupportedModelError(
                f"{model.name}'s {path} is quantized by torch.ao, which packs weights and quantizes activations.",
                "Use the model from before it was quantized.",
            )
        for reparametrization in find_reparametrizations(module):
            methods[join_name(path, reparametrization.attribute)] = reparametrization.method
            input_names += [join_name(path, name) for name in reparametrization.inputs]
    encoded = {name: parameter for name, parameter in model.parameters.items() if _is_encoded(parameter)}
    if not (methods or encoded):
        return model

    def drop_inputs[T](by_name: Mapping[str, T]) -> dict[str, T]:
        prefixes = tuple(f"{name}." for name in input_names)
        return {name: value for name, value in by_name.items() if not f"{name}.".startswith(prefixes)}

    methods = drop_inputs(methods)
    weights = drop_inputs(encoded) | compute_weights(model, methods, {})
    with use_full_precision(model.device), torch.no_grad():
        by_id = {id(weight): (name, weight) for name, weight in weights.items()}  # a tied weight is converted once
        parameters = {key: _convert_to_parameter(model, name, weight) for key, (name, weight) in by_id.items()}

    view = copy.copy(model)
    view.modules = drop_inputs(model.modules)
    view.parameters = drop_inputs(model.parameters) | {name: parameters[id(weight)] for name, weight in weights.items()}
    view.buffers = {name: buffer for name, buffer in drop_inputs(model.buffers).items() if name not in weights}
    for name, weight in drop_inputs(encoded).items():
        is_subclass = _is_wrapper_subclass(weight)
        methods.setdefault(name, f"the tensor subclass {type(weight).__name__}" if is_subclass else str(weight.layout))
    view.computed_weights = methods
    return view


def select_writable_view(model: UserModel) -> BaseModelView:
    """Return the view for a caller that needs real parameters, and then calls `reject_computed_weights`.

    A parametrization may leave its weight unchanged, as an untrained LoRA update does. Then the stored tensor is used.
    """
    effective = create_effective_view(model)
    if effective.computed_weights and not any(map(_is_encoded, model.parameters.values())):
        with suppress(Gpt2PortError):
            probe_result = probe_model(stored := BaseModelView(model))
            if not (probe_result.run_error or EquivalentModel(probe_result).probe_result.find_faults()):
                return stored
    return BaseModelView(effective)


def find_stale_weights(model: UserModel, weights: StateDict, ids: list[int]) -> dict[str, torch.Tensor]:
    """Return the weights whose hook never runs, with the last value that it set.

    nn.MultiheadAttention, for one, reads `out_proj.weight` without calling `out_proj`.
    """
    cached = {}
    for name in model.computed_weights:
        path, _, attribute = name.rpartition(".")
        if isinstance(value := vars(model.modules[path]).get(attribute), torch.Tensor):
            cached[name] = (model.modules[path], value.detach())
    if not cached:
        return {}
    run_model(model, weights, [ids], trace := Trace())
    called = {id(model.modules.get(path)) for path in trace.called_modules}
    return {name: value for name, (module, value) in cached.items() if id(module) not in called}


def describe_computed_weights(model: UserModel) -> str:
    methods = " and ".join(dict.fromkeys(model.computed_weights.values()))
    return f"{summarize_names(model.computed_weights)}, computed by {methods}"


def reject_computed_weights(model: UserModel, parameters: Iterable[torch.Tensor], purpose: str, advice: str) -> None:
    """Raise if any of `parameters` is a computed weight of `model`, and so is no parameter of the user's module."""
    computed_ids = {id(model.parameters[name]) for name in model.computed_weights}
    if any(id(parameter) in computed_ids for parameter in parameters):
        raise IncompatibleTargetError(f"Cannot {purpose} {model.name}'s {describe_computed_weights(model)}.", advice)


def _is_encoded(tensor: torch.Tensor) -> bool:
    return tensor.layout != torch.strided or _is_wrapper_subclass(tensor)


def _is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    return torch_private.has_torch_dispatch(tensor) and not is_sharded(tensor)


def compute_weights(model: UserModel, methods: Mapping[str, str], inputs: StateDict) -> dict[str, torch.Tensor]:
    """Evaluate the reparametrizations in eval mode, in which spectral_norm runs no power iteration.

    `inputs` replace the model's tensors. The attribute that a hook sets is stale, so the hook is called again.
    """
    weights = {}
    with use_full_precision(model.device), torch.no_grad(), create_guarded_copy(model) as private_module:
        modules = dict(private_module.named_modules(remove_duplicate=False))
        for name, tensor in inputs.items():
            set_tensor(modules, name, tensor)
        private_module.eval()
        for name, method in methods.items():
            path, _, attribute = name.rpartition(".")
            try:
                for reparametrization in find_reparametrizations(modules[path]):
                    if reparametrization.hook is not None:
                        reparametrization.hook(modules[path], ())
                weights[name] = getattr(modules[path], attribute)
            except Exception as error:
                raise ModuleExecutionError(
                    f"Computing {model.name}'s {name} by {method} raised {type(error).__name__}: {error!s:.200}",
                    "Replace it with a plain parameter first.",
                ) from error
    return weights


def _convert_to_parameter(model: UserModel, name: str, weight: torch.Tensor) -> nn.Parameter:
    if not _is_wrapper_subclass(weight):
        return nn.Parameter(weight.to_dense(), requires_grad=False)
    subject = f"{model.name}'s {name} is a {type(weight).__name__}"
    advice = "Replace it with a plain parameter, or use the model from before it was quantized."

    def multiply_identity() -> torch.Tensor:
        return F.linear(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device), weight).T

    for read_values in (weight.dequantize, multiply_identity):
        with suppress(Exception):  # a subclass raises any type of exception for an operator that it lacks
            values = read_values()
            if type(values) is torch.Tensor and values.shape == weight.shape and values.is_floating_point():
                break
    else:
        raise UnsupportedModelError(f"{subject}, and neither dequantize() nor F.linear returns its values.", advice)
    values, error = values.to(weight.dtype) if weight.is_floating_point() else values, 0.0
    inputs = torch.randn(4, values.shape[-1], generator=torch.Generator().manual_seed(0), device="cpu").to(values)
    with suppress(Exception):  # the weight of an embedding, or a vector
        actual, expected = F.linear(inputs, weight).float(), F.linear(inputs, values).float()
        error = float((actual - expected).norm() / expected.norm())
    if error > max(_MAX_PRODUCT_ERROR, 4 * torch.finfo(values.dtype).eps):
        raise UnsupportedModelError(
            f"{subject}, and F.linear with it differs from F.linear with its values by {error:.2g} (relative), "
            "as when activations are quantized too.",
            advice,
        )
    return nn.Parameter(values, requires_grad=False)
