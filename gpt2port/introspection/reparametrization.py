"""Finds and removes torch's reparametrizations: a weight that a hook or a property computes from other tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from gpt2port.utils import torch_private

_PARAMETRIZATIONS = "parametrizations"  # the submodule that `parametrize` adds
# For each class of hook: the method's name, and the suffixes of the tensors that the weight is computed from.
_HOOK_METHODS: dict[type, tuple[str, tuple[str, ...]]] = {
    BasePruningMethod: ("pruning", ("orig", "mask")),
    WeightNorm: ("weight_norm", ("g", "v")),
    SpectralNorm: ("spectral_norm", ("orig", "u", "v")),
}


@dataclass(frozen=True)
class Reparametrization:
    attribute: str  # of the module, such as "weight"
    method: str
    inputs: tuple[str, ...]  # the module's tensors or submodules that the attribute is computed from
    hook: Any = None  # sets the attribute before each forward pass; None for a property


def find_reparametrizations(module: nn.Module) -> Iterator[Reparametrization]:
    """Yield the reparametrizations of `module` itself, and not those of its submodules."""
    for hook in torch_private.get_forward_pre_hooks(module):
        for hook_class, (method, suffixes) in _HOOK_METHODS.items():
            if issubclass(type(hook), hook_class):
                attribute = torch_private.get_pruned_name(hook) if hook_class is BasePruningMethod else hook.name
                yield Reparametrization(attribute, method, tuple(f"{attribute}_{suffix}" for suffix in suffixes), hook)
    children = torch_private.get_own_children(module)
    if _PARAMETRIZATIONS in children and parametrize.is_parametrized(module):
        for attribute in children[_PARAMETRIZATIONS]:
            yield Reparametrization(attribute, "a parametrization", (_PARAMETRIZATIONS,))


def remove_reparametrizations(module: nn.Module) -> None:
    """In a private copy, turn the computed weights of `module` into parameters, whose values the caller sets.

    torch's `remove` functions would write to the shared weights and modify the shared class.
    """
    reparametrizations = list(find_reparametrizations(module))
    hook_ids = {id(reparametrization.hook) for reparametrization in reparametrizations}
    torch_private.remove_hooks(module, lambda hook: id(hook) in hook_ids)
    properties = {}
    for reparametrization in reparametrizations:
        attribute = reparametrization.attribute
        vars(module).pop(attribute, None)
        torch_private.get_own_parameters(module)[attribute] = None
        if reparametrization.hook is None:
            properties[attribute] = property(
                lambda self, name=attribute: torch_private.get_own_parameters(self)[name]  # type: ignore[misc]
            )
    if properties:
        del torch_private.get_own_children(module)[_PARAMETRIZATIONS]
        module.__class__ = type(type(module).__name__, (type(module),), properties)
