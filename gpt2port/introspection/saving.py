"""Builds a Checkpoint from a user's module, so that `convert` can write it as it would a file."""

from dataclasses import replace
from functools import partial

import torch

from gpt2port.adapters.base_history import build_merge_step
from gpt2port.errors import InvalidOptionError, ModuleExecutionError, UnsupportedModelError
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.binding import build_container
from gpt2port.introspection.dropout import measure_dropout
from gpt2port.introspection.effective_weights import describe_computed_weights, find_stale_weights
from gpt2port.introspection.embedding import (
    DEFAULT_CONTEXT_LENGTH,
    get_declared_context_length,
    measure_crop_length,
    read_positions,
)
from gpt2port.introspection.equivalent import EquivalentModel, are_tensors_close
from gpt2port.introspection.execution import CannotRunError, StateDict, run_model
from gpt2port.introspection.faults import NO_LM_HEAD, RUN_OWN_CODE_ADVICE, SOFTMAX_OUTPUT, Fault
from gpt2port.introspection.findings import format_features
from gpt2port.introspection.logit_comparison import LogitComparator, find_max_length
from gpt2port.introspection.measurement import ProbeResult
from gpt2port.introspection.model_settings import attach_settings_and_tokenizer
from gpt2port.introspection.probe import probe_model
from gpt2port.introspection.probe_weights import get_probe_ids, list_pad_ids
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping.names import summarize_names
from gpt2port.model import schema
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ACTIVATION_LABELS, ModelConfig, list_head_counts
from gpt2port.model.reference import LogitDiff
from gpt2port.model.schema import get_matrix_dtype, get_schema_table
from gpt2port.model.settings import Settings
from gpt2port.options import SaveOptions
from gpt2port.tensors import InMemoryTensor, Tensor
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.torch_bridge import from_torch, to_torch
from gpt2port.utils.arguments import format_option, format_option_name
from gpt2port.utils.notes import AssumptionNote, Note, RewriteNote
from gpt2port.verification.model_checks import NEW_TOKEN_COUNT, build_probe_ids

DIVERGED_ADVICE = "The training run diverged: use an earlier checkpoint."


def build_checkpoint_from_module(
    full_model: UserModel, weights: StateDict, options: SaveOptions, must_verify: bool = False
) -> tuple[Checkpoint, LogitComparator]:
    """Return an unverified checkpoint of `weights`, the parameters of `full_model`, and the comparator to verify it.

    `must_verify` means that the user cannot disable `verify`, so no error suggests that.
    """
    # Probe the base model, and reject what no GPT-2 computes.
    model = BaseModelView(full_model, use_trained_copies=True)
    equivalent = EquivalentModel(probe_model(model, options["from_layout"]))
    probe_result, output_fault = _split_output_fault(model, equivalent.probe_result)
    binding = probe_result.binding
    config = _resolve_config(model, probe_result, options["n_head"], options["verify"], must_verify)
    _reject_dropped_parameters(model, model.select_base_items(weights), probe_result)
    namespaces = [vars(model.module), *model.get_configs()]
    if output_fault == NO_LM_HEAD and not any(values.get("tie_word_embeddings") is True for values in namespaces):
        raise UnsupportedModelError(  # it may have been trained with an external head
            f"{model.name} returns hidden states, and has no LM head.",
            "Give the module that includes the LM head. If that is the token embedding, "
            "set model.tie_word_embeddings = True.",
        )
    full_model.call = model.call
    if not probe_result.run_error:
        weights = {**weights, **find_stale_weights(full_model, weights, get_probe_ids(model, config))}

    # Merge the adapters.
    unmerged = {
        name: from_torch(tensor).require_finite(f"{model.name}'s {name} holds NaN or infinity.", DIVERGED_ADVICE)
        for name, tensor in weights.items()
    }
    tensors, notes = model.merge_adapters(unmerged)
    history = tuple(build_merge_step(unmerged[name] for name in names) for names in model.list_merged_matrices())

    dropout_rates, dropout_notes = measure_dropout(model, probe_result)
    notes += _describe_probe_result(model, probe_result, config, output_fault) + dropout_notes
    extra_heads = {} if equivalent.changes_last_hidden_state else binding.extra_heads
    if skipped_names := [name for name in binding.list_unbound_parameters(model) if name not in extra_heads.values()]:
        notes.append(Note("parameters_skipped", f"skipped, being no part of GPT-2: {summarize_names(skipped_names)}"))

    # Fold what the model computes, and GPT-2 does not, into the weights.
    variables = equivalent.to_standard_variables(binding.read_variables(tensors))
    notes += [RewriteNote("feature_folded", f"the {feature} into the weights") for feature in equivalent.features]
    if schema.TOKEN_EMBEDDING in equivalent.factors and binding.is_tied(model):
        notes.append(RewriteNote("head_untied", "the tied head as a separate matrix, without that factor"))

    # Tabulate what the model adds at each position.
    position_names = binding.list_parameter_names(schema.POSITION_EMBEDDING)
    merged_positions = {name: to_torch(tensors[name].to_numpy()) for name in position_names}
    base_weights = model.select_base_items(weights) | merged_positions
    if not (context_length := config.n_ctx or get_declared_context_length(model, config.n_embd)):
        context_length = DEFAULT_CONTEXT_LENGTH
        text = f"a context of {DEFAULT_CONTEXT_LENGTH}, since it has no attribute such as `context_length`"
        notes.append(AssumptionNote("context_length_assumed", text))
    if crop_length := measure_crop_length(model, binding, base_weights, context_length):
        notes.append(Note("input_cropped", f"its code crops a text to {crop_length} tokens, and other programs do not"))
    wpe = variables.get(schema.POSITION_EMBEDDING)
    table = _tabulate_positions(model, base_weights, probe_result, wpe, crop_length or context_length)
    if table is not None:
        variables[schema.POSITION_EMBEDDING], config = InMemoryTensor(table), replace(config, n_ctx=len(table))
        encoding = probe_result.embedding and probe_result.embedding.position_fault
        text = f"what it adds to the tokens ({encoding.cause if encoding else 'other positions'})"
        notes.append(RewriteNote("positions_tabulated", f"{text} as a plain table of {len(table)} positions"))

    checkpoint = Checkpoint(
        title=f"{model.name} ({probe_result.layout} layout)",
        container=replace(build_container(model, tensors), history=history),
        table=get_schema_table(),
        variables=variables,
        dtype=get_matrix_dtype(variables),
        model_config=config,
        slots={} if model.adapter_names else binding.slots,
        settings=Settings.from_canonical(dropout_rates),
        extra_heads={head: tensors[name] for head, name in extra_heads.items()},
        notes=notes,
        is_in_memory=True,
        show_progress=options["progress"],
    )
    checkpoint = attach_settings_and_tokenizer(checkpoint, model, binding, options)
    # A trace disables torch's fused encoder layer, which has its own GELU and skips adapters.
    trace = Trace() if probe_result.fused_gelu or model.adapter_names else None
    run_full_model = partial(run_model, full_model, weights, trace=trace)
    comparator = LogitComparator(model, probe_result, checkpoint, run_full_model, crop_length, tensors, output_fault)
    return checkpoint, comparator


def _split_output_fault(model: UserModel, probe_result: ProbeResult) -> tuple[ProbeResult, Fault | None]:
    """Split off a tolerated last step: a softmax, or a missing LM head if only the token embedding can be one."""
    fault, binding = probe_result.find_output_fault(), probe_result.binding
    unbound_sizes = {size for name in binding.list_unbound_parameters(model) for size in model.parameters[name].shape}
    may_have_head = schema.LM_HEAD_WEIGHT in binding.slots or probe_result.config.n_vocab in unbound_sizes
    if fault is None or (fault == NO_LM_HEAD and may_have_head):
        return probe_result, None
    return replace(probe_result, steps=probe_result.steps[:-1]), fault


def _resolve_config(
    model: UserModel, probe_result: ProbeResult, n_head: int | None, verify: bool, must_verify: bool
) -> ModelConfig:
    """Return the measured config. Raise if none describes `model`, unless its layout is known and `verify` is False."""
    config, run_error, is_inferred = probe_result.config, probe_result.run_error, probe_result.binding.is_inferred
    if run_error and (verify or not (n_head or config.n_head)):
        if must_verify:
            raise run_error
        options = f"{format_option('verify', False)} and {format_option('n_head')}"
        raise ModuleExecutionError(*run_error.args, f"To save it by parameter names only, give {options}.")
    if (findings := probe_result.find_faults()) and (verify or is_inferred):
        override = "" if is_inferred or must_verify else f" {format_option('verify', False)} writes its weights anyway."
        raise UnsupportedModelError(
            f"{model.name} does not compute GPT-2, and no exact rewrite of its weights compensates for this:",
            *format_features(findings),
            RUN_OWN_CODE_ADVICE + override,
        )
    is_measured = bool(probe_result.attention_masks)
    valid_counts = [config.n_head] if is_measured else list_head_counts(config.n_embd)
    if n_head not in (None, *valid_counts):
        cause = f"runs {config.n_head} heads" if is_measured else f"has the hidden size {config.n_embd}"
        advice = "Omit the option." if is_measured else "Give an integer that divides it."
        raise InvalidOptionError(f"{format_option_name('n_head')} is {n_head!r}, but {model.name} {cause}.", advice)
    if run_error:
        config = replace(config, activation=probe_result.binding.tables[0].fixed.get("activation", config.activation))
    return replace(config, n_head=n_head or config.n_head)


def _reject_dropped_parameters(model: UserModel, weights: StateDict, probe_result: ProbeResult) -> None:
    """Raise if the logits depend on unbound parameters, such as an unknown adapter's, even with verify=False."""
    binding, head_names = probe_result.binding, probe_result.binding.extra_heads.values()
    unbound_names = [name for name in binding.list_unbound_parameters(model) if name not in head_names]
    if not (unbound_names and probe_result.find_faults()):
        return
    batch = [build_probe_ids(probe_result.config, NEW_TOKEN_COUNT)]
    zeroed = {**weights, **{name: torch.zeros_like(weights[name]) for name in unbound_names}}
    if not LogitDiff.from_logits(run_model(model, zeroed, batch), run_model(model, weights, batch)).is_within_tolerance:
        raise UnsupportedModelError(
            f"{model.name}'s logits depend on {summarize_names(unbound_names)}, which GPT-2 lacks.",
            "Merge them into its weights first, or run it in its own code.",
        )


def _describe_probe_result(
    model: UserModel, probe_result: ProbeResult, config: ModelConfig, output_fault: Fault | None
) -> list[Note]:
    differences = [finding.as_feature for finding in probe_result.find_faults()]
    if probe_result.fused_gelu:
        differences.append(str(probe_result.fused_gelu))
    notes = [Note("module_differs", f"the module differs from what is written: {text}") for text in differences]
    if probe_result.needs_optional_mask:
        text = "that it was trained with a causal mask, though its forward does not require one"
        notes.append(AssumptionNote("causal_mask_assumed", text))
    notes += model.call.build_notes()
    if model.computed_weights:
        notes.append(Note("effective_weights", f"took the effective values of {describe_computed_weights(model)}"))
    for pad_id in list_pad_ids(model):
        text = f"its code may mask the padding id {pad_id}, which other programs do only with an attention mask"
        notes.append(Note("padding_mask", text))
    if probe_result.run_error:
        text = f"{ACTIVATION_LABELS[config.activation]} and an epsilon of {config.epsilon:g}, since it cannot be run"
        notes.append(AssumptionNote("activation_assumed", text))
    if output_fault == NO_LM_HEAD:
        text = "it returns hidden states, and its LM head is its token embedding (tie_word_embeddings)"
        notes.append(Note("returns_hidden_states", text))
    elif output_fault == SOFTMAX_OUTPUT:
        notes.append(Note("returns_probabilities", "it ends in a softmax, and the output gives the logits before that"))
    return notes


def _tabulate_positions(
    model: UserModel, weights: StateDict, probe_result: ProbeResult, wpe: Tensor | None, context_length: int
) -> Array | None:
    """Return what `model` adds at each position up to `context_length`, or None if `wpe` has those values already."""
    embedding = probe_result.embedding
    if embedding is None:
        return None

    def read_table(length: int) -> Array:
        return read_positions(model, probe_result.binding, weights, embedding, length)

    try:
        table = read_table(context_length)
    except CannotRunError:  # its code accepts fewer tokens than its position embedding has rows
        context_length = find_max_length(read_table, context_length)
        table = read_table(context_length)
    prefix = read_table(min(context_length // 2 + 1, NEW_TOKEN_COUNT))
    if not are_tensors_close(InMemoryTensor(prefix), InMemoryTensor(table[: len(prefix)])):
        raise UnsupportedModelError(
            f"{model.name}'s positions depend on the length of the text, and GPT-2 has one table for all lengths.",
            RUN_OWN_CODE_ADVICE,
        )
    if wpe is not None and are_tensors_close(InMemoryTensor(table), wpe.slice_axis(0, 0, context_length)):
        return None
    return table
