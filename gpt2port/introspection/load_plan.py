"""The steps of `load_into`: open the source, probe the model, plan and validate, and only then write."""

from dataclasses import replace

import torch

from gpt2port.adapters.base_history import format_history_step
from gpt2port.errors import AdapterError, LayoutMismatchError, ModuleExecutionError, UnsupportedModelError
from gpt2port.export.metadata_builder import list_rewrite_steps
from gpt2port.formats.history import Operation
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.dropout import compare_dropout
from gpt2port.introspection.effective_weights import reject_computed_weights
from gpt2port.introspection.equivalent import EquivalentModel, adapt_checkpoint
from gpt2port.introspection.findings import format_findings, list_faults
from gpt2port.introspection.live_optimizer import LiveOptimizer, remove_gradient_hooks
from gpt2port.introspection.load_source import ModelSource, open_model_source
from gpt2port.introspection.long_sequence import find_long_sequence_faults
from gpt2port.introspection.parameter_plan import get_target_slots, plan_parameters
from gpt2port.introspection.parameter_writer import Writes, validate_writes, write_parameters
from gpt2port.introspection.user_model import UserModel
from gpt2port.loading.weight_history import read_history
from gpt2port.mapping import Layout
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import Slot
from gpt2port.model.schema import LM_HEAD_WEIGHT
from gpt2port.optimizer.state_plan import OptimizerStatePlan
from gpt2port.options import Source, SourceOptions
from gpt2port.source_metadata import SourceMetadata, find_source_metadata, set_source_metadata
from gpt2port.tensors import Tensor
from gpt2port.tensors.torch_bridge import Device, get_dtype_name, resolve_device
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note


class LoadPlan:
    """A validated plan for the arguments of `load_into`. Only `write_model` modifies the model and the optimizer."""

    def __init__(
        self,
        model: BaseModelView,
        source: Source,
        options: SourceOptions,
        layout: Layout | None,
        device: Device | None,
        optimizer: torch.optim.Optimizer | None,
        strict: bool,
    ) -> None:
        self._model, self._strict, full_model = model, strict, model.full_model
        self._device = resolve_device(device or model.device)  # for the tensors that are on the meta device
        self._optimizer = create_live_optimizer(optimizer, full_model)
        opened = open_model_source(source, options, model, layout, with_optimizer=optimizer is not None)
        self.checkpoint, self.probe_result, self.notes = opened.checkpoint, opened.probe_result, list[Note]()
        self.writes: Writes = {}
        self._untrained_copies: dict[str, str] = {}
        slots = self._plan_conversion() if opened.state_dict is None else self._plan_state_dict(opened)
        advice = "Load the weights first, and prune, parametrize or quantize the model afterwards."
        reject_computed_weights(full_model, [tensor for tensor, _ in self.writes.values()], "load into", advice)

        checkpoint = self.checkpoint
        self.notes = checkpoint.notes + self.notes + model.call.build_notes()
        buffer_names = UserModel(model.module).buffers.keys()
        parameters = [tensor for name, (tensor, _) in self.writes.items() if name not in buffer_names]
        if dtypes := sorted({get_dtype_name(tensor.dtype) for tensor in parameters} - {checkpoint.dtype}):
            text = f"cast from {checkpoint.dtype} to the module's {' and '.join(dtypes)}"
            self.notes.append(Note("dtype_cast", text))

        self._metadata = SourceMetadata.from_checkpoint(checkpoint, list_rewrite_steps(opened.checkpoint, checkpoint))
        self.optimizer_state, moment_writes = OptimizerStatePlan(), {}
        if self._optimizer:
            state = self.optimizer_state = self._optimizer.plan_state(checkpoint, slots, model)
            state.notes += compare_dropout(checkpoint, model, self.probe_result, has_layout=opened.state_dict is None)
            moment_writes = self._optimizer.get_moment_writes(state.entries)
        else:
            defaulted_dropouts = find_source_metadata(model.modules.values()).defaulted_dropouts
            self._metadata = replace(self._metadata, defaulted_dropouts=defaulted_dropouts)
        validate_writes(self.writes | moment_writes, buffer_names, checkpoint.path)

    def write_model(self) -> None:
        write_parameters(self._model, self.writes, self._untrained_copies, self._device)
        remove_gradient_hooks(self._model)
        if self._optimizer:
            self._optimizer.write_state(self.optimizer_state.entries)
        set_source_metadata(self._model.module, self._metadata)  # so that `save` writes the source's tokenizer

    def _plan_state_dict(self, source: ModelSource) -> dict[str, Slot]:
        """Plan to copy the model's own state dict verbatim, and return the model's slots."""
        findings = EquivalentModel(self.probe_result).probe_result.find_differences(self.checkpoint.config)
        self.findings = [finding for finding in findings if finding not in source.own_features]
        self._reject_faults()
        for finding in source.own_features:
            self.notes.append(Note("own_feature", f"this class is not a GPT-2, in {finding.as_feature}"))
        # Pruning and parametrizations store the tensors that a weight is computed from, and not that weight.
        view, stored, values = self._model.full_model, UserModel(self._model.module), source.state_dict or {}
        tensors = stored.tensors | view.tensors
        names = [name for name in values if name in stored.parameters or name not in view.computed_weights]
        first_names = {id(tensors[name]): name for name in reversed(names)}  # a tied weight is written once
        self.writes = {name: (tensors[name], values[name]) for name in reversed(first_names.values())}
        return get_target_slots(self._model, self.probe_result.binding)

    def _plan_conversion(self) -> dict[str, Slot]:
        """Adapt the checkpoint to the model, plan the values of its parameters, and return the filled slots."""
        model, probe_result, binding = self._model, self.probe_result, self.probe_result.binding
        for cause, advice in model.find_load_obstacles():
            raise AdapterError(f"{model.name}'s {cause}.", advice)
        for step in read_history(self.checkpoint.container, verify_checksums=False):
            # The first two reorder or rescale the channels. After the third, an adapter may be applied twice.
            is_unsafe = step.operation in (Operation.QUANTIZE, Operation.FOLD_NORMS, Operation.MERGE_ADAPTER)
            if is_unsafe and model.has_trained_lora():
                raise AdapterError(
                    f"{model.name} has trained LoRA matrices, "
                    f"and the weights of {self.checkpoint.path} {format_history_step(step)}.",
                    "Give the original base model, or load these weights before the adapter is added or trained.",
                )
        if (run_error := probe_result.run_error) and self._strict:
            raise ModuleExecutionError(*run_error.args, "strict=False loads it by parameter names, unchecked.")
        self.checkpoint, self.findings = adapt_checkpoint(self.checkpoint, model, probe_result)

        # `plan_parameters` rejects a wrong head count with the config key to set. If the replay stopped before the
        # first attention, the count is only a guess. If the model cannot be run, it comes from its attributes.
        checks_head_count = run_error or (self._strict and probe_result.attention_masks)
        config = probe_result.config if checks_head_count else replace(probe_result.config, n_head=None)
        if config.n_head in (None, self.checkpoint.config.n_head) or list_faults(probe_result.find_faults()):
            self._reject_faults()
        self._untrained_copies = model.find_untrained_copies()
        extra_heads, head_copies = self._extract_extra_heads(), self._extract_untied_head()
        unwritten_names = [name for name in binding.list_unbound_parameters(model) if name not in extra_heads]
        meta_names = [name for name in unwritten_names if model.parameters[name].is_meta]
        meta_names += [name for name in model.adapter_names if model.full_model.parameters[name].is_meta]
        if meta_names:
            raise ModuleExecutionError(
                f"{model.name}'s {summarize_names(meta_names)} is on the meta device, and is no part of GPT-2: "
                "it would stay uninitialized.",
                "Create it on a real device.",
            )
        self.checkpoint, plan = plan_parameters(self.checkpoint, model, binding, config)
        if not run_error and not list_faults(self.findings):
            self.findings = self.findings + find_long_sequence_faults(model, probe_result, self.checkpoint)
            self._reject_faults()

        self.writes = {name: (model.parameters[name], values) for name, values in (plan.tensors | extra_heads).items()}
        self.writes, self.notes = self.writes | head_copies, plan.notes
        if names := [name for name in model.adapter_names if name not in self._untrained_copies | head_copies]:
            text = f"loaded the base model, and kept its adapters: {summarize_names(names)}"
            self.notes.append(Note("adapters_unchanged", text))
        if unwritten_names:
            text = f"kept the parameters that GPT-2 lacks: {summarize_names(unwritten_names)}"
            self.notes.append(Note("parameters_unchanged", text))
        return plan.slots

    def _reject_faults(self) -> None:
        if self._strict and (faults := list_faults(self.findings)):
            raise UnsupportedModelError(
                f"{self._model.name} does not compute GPT-2 as {self.checkpoint.path} needs it",
                *format_findings(faults),
                "Change its code to run these weights, or give strict=False to load them anyway.",
            )

    def _extract_untied_head(self) -> Writes:
        """Remove the checkpoint's LM head if PEFT runs an untied copy of the model's tied one. Return its writes."""
        model, binding, variables = self._model, self.probe_result.binding, dict(self.checkpoint.variables)
        slot, head = binding.slots.get(LM_HEAD_WEIGHT), variables.pop(LM_HEAD_WEIGHT, None)
        if not (slot and head and binding.is_tied(model) and head.shape == model.parameters[slot.names[0]].shape):
            return {}
        parameters, values = model.full_model.parameters, slot.to_stored_tensors(head)
        writes = {
            name: (parameters[name], values[original])
            for name, original in self._untrained_copies.items()
            if original in values and sum(other is parameters[name] for other in parameters.values()) == 1
        }
        if writes:
            self.checkpoint = replace(self.checkpoint, variables=variables)
            self._untrained_copies = {name: base for name, base in self._untrained_copies.items() if name not in writes}
        return writes

    def _extract_extra_heads(self) -> dict[str, Tensor]:
        """Remove the checkpoint's extra heads, and return those that the model has, by parameter name."""
        remaining, extracted, path = dict(self.checkpoint.extra_heads), {}, self.checkpoint.path
        for head, name in self.probe_result.binding.extra_heads.items():
            if (values := remaining.pop(head, None)) is None:
                continue
            advice = f"omit it with {format_option('skip', head.partition('.')[0] + '.*')}."
            if values.shape != (shape := tuple(self._model.parameters[name].shape)):
                raise LayoutMismatchError(
                    f"{head} has shape {list(values.shape)} in {path}, and {list(shape)} in {self._model.name}.",
                    f"Build the head as it was trained, or {advice}",
                )
            extracted[name] = values.require_finite(f"{path}: {head} holds NaN or infinity.", f"Repair it, or {advice}")
        self.checkpoint = replace(self.checkpoint, extra_heads=remaining).drop_extra_heads()
        return extracted


def create_live_optimizer(optimizer: torch.optim.Optimizer | None, model: UserModel) -> LiveOptimizer | None:
    if optimizer is None:
        return None
    advice = f"Omit {format_option('optimizer')}, or use torch's own state dicts."
    reject_computed_weights(model, model.parameters.values(), "convert optimizer state for", advice)
    return LiveOptimizer(optimizer, model)
