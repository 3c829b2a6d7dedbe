"""Probes a model: selects the calling convention and the binding with which it is closest to GPT-2, and measures it.

The model is not modified, and may be on the meta device.
"""

import re
from contextlib import suppress
from dataclasses import replace

import torch

from gpt2port.errors import Gpt2PortError, ModuleExecutionError, UnsupportedModelError
from gpt2port.introspection.binding import Binding, bind_by_names
from gpt2port.introspection.calling_convention import CallingConvention, list_masked_calls, list_possible_calls
from gpt2port.introspection.config_estimation import get_declared_head_count, guess_config
from gpt2port.introspection.embedding import get_declared_context_length
from gpt2port.introspection.execution import CannotRunError
from gpt2port.introspection.faults import CONSTANT_POSITIONS, NO_POSITIONS
from gpt2port.introspection.layout_inference import LayoutInferrer
from gpt2port.introspection.measurement import ProbeResult, measure_model
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping import Layout
from gpt2port.mapping.names import summarize_names
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import LM_HEAD_WEIGHT, TOKEN_EMBEDDING
from gpt2port.tensors import Tensor
from gpt2port.tensors.torch_bridge import CPU, materialize_tensors


def probe_model(
    model: UserModel, layout: Layout | None = None, likely: ModelConfig | None = None, *, uses_names: bool = True
) -> ProbeResult:
    """Bind `model` by its names, or else by inference. The values in `likely` are tried first, to save time.

    This sets `model.call` to the calling convention that gives the fewest differences.
    """
    named = bind_by_names(model, layout) if uses_names else None
    calls = list_possible_calls(model.module, _materialize_meta_buffers(model, named.masks if named else {}))
    attempts: list[tuple[ProbeResult, CallingConvention]] = []
    errors = []

    def try_calls(calls: list[CallingConvention]) -> None:
        for call in calls:
            model.call = call
            try:
                result = _measure_call(model, named, likely, may_infer=layout is None)
            except CannotRunError as error:
                errors.append(error)
                continue
            attempts.append((result, call))
            if result.attention_masks == {"causal"}:
                return

    try_calls(calls)
    if all(_may_be_time_first(result) for result, _ in attempts):
        try_calls([replace(call, is_time_first=True) for call in calls])
    if all(result.run_error for result, _ in attempts):
        try_calls([replace(call, is_unbatched=True) for call in calls])
    if all(result.run_error for result, _ in attempts):
        try_calls([replace(call, fixed_length=length) for length in _list_fixed_lengths(model) for call in calls])
    if not attempts:
        raise errors[0]
    result, unmasked_call = min(attempts, key=_rank_attempt)
    if result.attention_masks == {"none"}:
        try_calls(list_masked_calls(model.module, unmasked_call))
    result, model.call = min(attempts, key=_rank_attempt)
    return replace(result, needs_optional_mask=model.call != unmasked_call)


def _list_fixed_lengths(model: UserModel) -> list[int]:
    """Return the likely lengths for a model that applies its whole mask or position embedding, without slicing."""
    tables = [tensor for name, tensor in model.parameters.items() if re.search("pos|wpe", name) and tensor.dim() > 1]
    lengths = [get_declared_context_length(model, hidden_size=0), *(table.shape[-2] for table in tables[:1])]
    return [length for length in dict.fromkeys(lengths) if length]


def _may_be_time_first(result: ProbeResult) -> bool:
    """Detect a sequence that was read as a batch of single tokens: they share a position and attend to themselves."""
    if result.run_error or result.embedding is None:
        return True
    return result.embedding.position_fault in (CONSTANT_POSITIONS, NO_POSITIONS) and result.attention_masks == {"self"}


def _rank_attempt(attempt: tuple[ProbeResult, CallingConvention]) -> tuple[bool, int, int]:
    result, _ = attempt
    return bool(result.run_error), result.unknown_stage_count, len(result.find_faults())


def _measure_call(model: UserModel, named: Binding | None, likely: ModelConfig | None, may_infer: bool) -> ProbeResult:
    """Measure `model` under `model.call`, with the binding `named` or with an inferred one."""

    def measure_binding(binding: Binding) -> ProbeResult:
        _validate_no_shared_parameters(model, binding)
        return measure_model(model, binding, guess_config(model, binding.infer_config(model), likely))

    if named is None:
        return measure_binding(LayoutInferrer(model).bind_parameters())
    try:
        result = measure_binding(named)
    except CannotRunError as error:
        config = named.infer_config(model)
        return ProbeResult(named, replace(config, n_head=get_declared_head_count(model, config)), run_error=error)
    if may_infer and result.unknown_stage_count:  # known names can mislead, as when K precedes Q
        with suppress(Gpt2PortError):
            inferred = measure_binding(LayoutInferrer(model).bind_parameters())
            return min(result, inferred, key=lambda candidate: candidate.unknown_stage_count)
    return result


def _materialize_meta_buffers(model: UserModel, masks: dict[str, Tensor]) -> dict[str, torch.Tensor]:
    """Return the values of the model's buffers on the meta device, each of which must be in `masks`."""
    names = [name for name, buffer in model.buffers.items() if buffer.is_meta]
    if unknown := [name for name in names if name not in masks]:
        raise ModuleExecutionError(
            f"{model.name}'s buffer {summarize_names(unknown)} is on the meta device, "
            "and no checkpoint holds its values.",
            'Create it with device="cpu", compute it in forward, or build the model on a real device.',
        )
    tensors = materialize_tensors({name: masks[name] for name in names}, CPU)
    return {name: tensor.to(model.buffers[name].dtype) for name, tensor in tensors.items()}


def _validate_no_shared_parameters(model: UserModel, binding: Binding) -> None:
    """Allow only the LM head and the token embedding to share storage."""
    bound, tiable = binding.list_parameter_names(), binding.list_parameter_names(TOKEN_EMBEDDING, LM_HEAD_WEIGHT)
    first_names = {model.get_memory_key(name): name for name in reversed(bound) if name not in tiable}
    for name in model.parameters:
        first_name = first_names.get(model.get_memory_key(name), name)
        # Inference binds a repeated block under only one of its names. The others differ from it in an index.
        is_repeat = re.sub(r"\d", "", name) == re.sub(r"\d", "", first_name)
        if first_name != name and (is_repeat or name in bound):
            raise UnsupportedModelError(
                f"{model.name}'s {name} is the same parameter as {first_name}, and GPT-2 has two different ones.",
                "Build a new module for each: `[Block()] * n` repeats a single one.",
            )
