"""infer: probe a model regardless of its names, and express its binding as a mapping table."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from gpt2port.errors import IncompatibleTargetError, UnsupportedModelError
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.effective_weights import reject_computed_weights, select_writable_view
from gpt2port.introspection.equivalent import EquivalentModel
from gpt2port.introspection.execution import get_state_dict
from gpt2port.introspection.findings import format_features
from gpt2port.introspection.measurement import ProbeResult
from gpt2port.introspection.probe import probe_model
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping import Table, match_tensors, names, parse_table
from gpt2port.mapping.config_keys import are_scales_equal
from gpt2port.mapping.slots import Slot
from gpt2port.mapping.table import IS_LOWER_BY_MASK_NAME
from gpt2port.mapping.toml_writer import format_toml
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import LM_HEAD_WEIGHT, get_schema_table
from gpt2port.options import public
from gpt2port.utils.display import Report


class InferredTable(Report, Table):
    """A table whose `str` is its TOML."""

    def __str__(self) -> str:
        return format_toml(self.document)


@public
def infer(model: nn.Module) -> Table:
    """Return the mapping table of the state dict of `model`, verified against the reference's logits."""
    user_model = select_writable_view(UserModel(model))
    probe_result = probe_model(user_model, uses_names=False)
    bound_parameters = [user_model.parameters[name] for name in probe_result.binding.list_parameter_names()]
    advice = "gpt2port.save needs no table."
    reject_computed_weights(user_model.full_model, bound_parameters, "write a table for", advice)
    if findings := EquivalentModel(probe_result).probe_result.find_faults():
        title = f"{user_model.name} does not compute GPT-2, so no table can be verified for it"
        raise UnsupportedModelError(title, *format_features(findings), "`gpt2port doctor` says how GPT-2 does each.")
    if findings := probe_result.find_faults():
        title = f"{user_model.name} needs its weights rewritten, so no table can describe it"
        raise UnsupportedModelError(title, *format_features(findings), "gpt2port.save rewrites them, with no table.")

    config, rules = probe_result.config, _build_rules(user_model, probe_result)
    fixed: dict[str, Any] = {"activation": config.activation, "epsilon": config.epsilon}
    fixed |= _build_scale_entries(user_model, config)
    if any(len(rule.get("order", ())) > 3 for rule in rules.values()):
        fixed["n_head"] = config.n_head  # such an order lists each head, and so fits only this many
    description = f"{user_model.name}, inferred with {config.n_head} heads"
    document = {"description": description, "rules": rules, "fixed": fixed}
    table = parse_table(format_toml(document | _build_unbound_entries(user_model, probe_result)), user_model.name)

    # The table must select the same parameters as the probe did.
    bound = {variable: slot.names for variable, slot in probe_result.binding.slots.items()}
    if match_tensors(table, user_model.get_tensor_headers()).sources != bound:
        raise _build_no_table_error(user_model, "its names change when it is saved, or differ between its layers")
    return InferredTable(**vars(table))


def _build_scale_entries(model: UserModel, config: ModelConfig) -> dict[str, Any]:
    """Return the entries of [fixed] that give `config.attention_scales`."""
    if not (scales := config.attention_scales):
        return {}
    fixed: dict[str, Any] = {}
    if not are_scales_equal(scales, [scales[0]] * config.n_layer):
        if not are_scales_equal(scales, [scales[0] / (layer + 1) for layer in range(config.n_layer)]):
            cause = "its layers' attention scales follow no formula that a table can express"
            raise _build_no_table_error(model, cause)
        fixed["scale_by_layer"] = True
    if not are_scales_equal(scales[:1], [replace(config, attention_scales=None).get_attention_scale(0)]):
        fixed["attention_scale"] = scales[0]
        if scales[0] != 1:  # the class may derive it from its sizes, so it is valid only for these
            fixed |= {"n_embd": config.n_embd, "n_head": config.n_head}
    return fixed


def _build_rules(model: UserModel, probe_result: ProbeResult) -> dict[str, dict[str, Any]]:
    """Return one rule for each variable pattern, which covers all layers."""
    slots_by_pattern: dict[str, list[Slot]] = {}
    for pattern, variable, _ in get_schema_table().iter_variables(probe_result.config.sizes):
        if variable in probe_result.binding.slots:
            slots_by_pattern.setdefault(pattern, []).append(probe_result.binding.slots[variable])

    rules = {}
    for pattern, slots in slots_by_pattern.items():
        first = slots[0]
        if first.n_head not in (None, probe_result.config.n_head):
            raise _build_no_table_error(model, f"{first.names[0]} has an extra axis whose size is not n_head")
        targets = list(first.names)
        if names.list_placeholders(pattern):
            for index, layer_names in enumerate(zip(*(slot.names for slot in slots), strict=False)):
                if (target := _extract_pattern(layer_names, "layer")) is None:
                    cause = f"the names {names.summarize_names(layer_names)} do not index the layers from 0"
                    raise _build_no_table_error(model, cause)
                targets[index] = target
        targets = _extract_head_patterns(targets, probe_result.config.n_head or 1)

        is_split = len(first.names) > 1 or first.rule.order
        is_tied = pattern == LM_HEAD_WEIGHT and probe_result.binding.is_tied(model)
        rules[pattern] = replace(first.rule, to=tuple(targets), split=-1 if is_split else None, tied=is_tied).to_entry()
    return rules


def _extract_head_patterns(targets: list[str], n_head: int) -> list[str]:
    """Return one pattern with `{head}` for each batch of `n_head` names, if every batch has one, or else `targets`."""
    if n_head == 1 or len(targets) % n_head:
        return targets
    patterns = [_extract_pattern(batch, "head") for batch in itertools.batched(targets, n_head, strict=True)]
    return list(filter(None, patterns)) if all(patterns) else targets


def _extract_pattern(instances: Sequence[str], placeholder: str) -> str | None:
    """Return "h.{layer}.w" for ["h.0.w", "h.1.w"] and "layer", or None if the names contain no index from 0."""
    for zero in re.finditer(r"(?<!\d)0(?!\d)", instances[0]):
        before, after = instances[0][: zero.start()], instances[0][zero.end() :]
        if all(name == f"{before}{index}{after}" for index, name in enumerate(instances)):
            return f"{before}{{{placeholder}}}{after}"
    return None


def _build_unbound_entries(model: BaseModelView, probe_result: ProbeResult) -> dict[str, Any]:
    """Return [buffers] for the causal masks among the unbound tensors, and `ignore` for the others."""
    bound = {*probe_result.binding.list_parameter_names(), *model.custom_lora_names}
    unbound = {name: tensor for name, tensor in get_state_dict(model).items() if name not in bound}
    buffers = {}
    for name in list(unbound):
        if name in unbound and (mask := _build_mask_entry(unbound[name], probe_result.config.n_ctx)):
            # The first index in the name is the layer's, and the second the head's.
            pattern = re.sub(r"\b0\b", "{layer}", name, count=1)
            pattern = re.sub(r"\b0\b", "{head}", pattern, count=1)
            instances = [instance for instance, _ in names.expand_pattern(pattern, probe_result.config.sizes)]
            if all(instance in unbound and torch.equal(unbound[instance], unbound[name]) for instance in instances):
                buffers[pattern] = mask
                unbound = {key: tensor for key, tensor in unbound.items() if key not in instances}
    ignored = sorted({re.sub(r"\b\d+\b", "*", name) if name in model.buffers else name for name in unbound})
    return {"buffers": buffers, "ignore": ignored} if ignored else {"buffers": buffers}


def _build_mask_entry(tensor: object, n_ctx: int) -> dict[str, Any] | None:
    """Return the [buffers] entry that generates `tensor`, if it is a causal mask."""
    if not isinstance(tensor, torch.Tensor) or tensor.shape[-2:] != (n_ctx, n_ctx) or tensor.numel() != n_ctx**2:
        return None
    lower_triangle = torch.ones(n_ctx, n_ctx, dtype=torch.bool, device=tensor.device).tril()
    for ones, is_lower in IS_LOWER_BY_MASK_NAME.items():
        if bool((tensor == (lower_triangle == is_lower)).all()):
            return {"shape": [*tensor.shape[:-2], "n_ctx", "n_ctx"], "ones": ones}
    return None


def _build_no_table_error(model: UserModel, cause: str) -> IncompatibleTargetError:
    return IncompatibleTargetError(
        f"{model.name} is a correct GPT-2, but no table can describe it: {cause}.",
        "gpt2port.load_into and gpt2port.save take it without one.",
    )
