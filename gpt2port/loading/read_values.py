"""Completes a `Checkpoint` with what only its tensor values show. This may run the model, or download a tokenizer."""

from dataclasses import replace

from gpt2port.errors import Gpt2PortError
from gpt2port.formats import bundle
from gpt2port.hub.release_cache import load_gpt2_tokenizer
from gpt2port.loading import detect_layout
from gpt2port.loading.find_tokenizer import add_adjacent_chat_templates
from gpt2port.mapping.names import summarize_names
from gpt2port.model import loss, releases
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ACTIVATION_LABELS
from gpt2port.model.releases import Release
from gpt2port.model.schema import (
    LM_HEAD_BIAS,
    LM_HEAD_WEIGHT,
    TOKEN_EMBEDDING,
    drop_tied_lm_head,
    list_vocabulary_variables,
)
from gpt2port.options import GELU_FORMS
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils.arguments import format_option
from gpt2port.utils.missing_facts import MissingFact, require_no_missing_facts
from gpt2port.utils.notes import AssumptionNote, Note, OmissionNote


def complete_checkpoint_from_values(
    checkpoint: Checkpoint, *, measure_hyperparameters: bool = True, need_tokenizer: bool = False
) -> Checkpoint:
    """Validate the stored attention masks, and detect a tied LM head and vocabulary padding.

    `measure_hyperparameters` measures the head count and the activation if no config gives them. `need_tokenizer`
    attaches GPT-2's tokenizer to a model that has none, unless evidence excludes it. Either may run the model.
    """
    if not checkpoint.has_builtin_schema:
        return complete_checkpoint_without_values(checkpoint)
    detect_layout.validate_causal_masks(checkpoint.skipped_tensors, checkpoint.path)
    variables = drop_tied_lm_head(checkpoint.variables)
    # In a layout that requires an LM head bias, zeros mean that the model has none.
    rule = checkpoint.table.rules.get(LM_HEAD_BIAS)
    is_bias_required = LM_HEAD_BIAS in variables and rule and not rule.optional
    if is_bias_required and not checkpoint.is_classifier and variables[LM_HEAD_BIAS].is_zero():
        del variables[LM_HEAD_BIAS]
    checkpoint = _replace_variables(checkpoint, variables)
    if measure_hyperparameters:
        checkpoint = _measure_hyperparameters(checkpoint)
    require_no_missing_facts(checkpoint.path, checkpoint.all_missing_facts)

    # For most models the last row rules out padding, so that no tokenizer has to be parsed or downloaded.
    is_last_row_zero = _has_zero_rows(checkpoint, start_row=checkpoint.vocab_size - 1)
    if checkpoint.may_use_gpt2_tokenizer and (need_tokenizer or is_last_row_zero):
        checkpoint = attach_gpt2_tokenizer(checkpoint, checkpoint.show_progress)
    if is_last_row_zero and _has_zero_rows(checkpoint, start_row=checkpoint.used_row_count):
        checkpoint = replace(checkpoint, padding_row_count=checkpoint.vocab_size - checkpoint.used_row_count)
    return checkpoint


def complete_checkpoint_without_values(checkpoint: Checkpoint) -> Checkpoint:
    """Return the most likely complete checkpoint without reading the file's values, with notes on what is unknown."""
    require_no_missing_facts(checkpoint.path, checkpoint.all_missing_facts)
    if not checkpoint.has_builtin_schema:
        return checkpoint
    variables, notes = dict(checkpoint.variables), []
    has_trained_head = (
        checkpoint.optimizer is not None and {TOKEN_EMBEDDING, LM_HEAD_WEIGHT} <= checkpoint.optimizer.entries.keys()
    )
    if checkpoint.is_in_memory:
        variables = drop_tied_lm_head(variables)
    elif LM_HEAD_WEIGHT in variables and not (checkpoint.is_classifier or has_trained_head):
        del variables[LM_HEAD_WEIGHT]
        text = "whether the LM head equals the embedding is undetermined; this plan is for a tied head"
        notes.append(Note("tied_head_undetermined", text))
    if checkpoint.config.n_head is None:
        text = f"the head count is undetermined; it will be measured, unless {format_option('n_head')} gives it"
        notes.append(Note("n_head_undetermined", text))
    if not checkpoint.is_activation_known:
        text = f"the activation is undetermined; it will be measured, unless {format_option('from_layout')} confirms it"
        notes.append(Note("activation_undetermined", text))
    return _replace_variables(checkpoint, variables).add_notes(*notes)


def attach_gpt2_tokenizer(checkpoint: Checkpoint, progress: bool) -> Checkpoint:
    """Attach GPT-2's tokenizer, unless the model's loss shows other token ids or the download fails."""
    is_confirmed = bool(checkpoint.release or checkpoint.missing_tokenizer_identity)
    if not is_confirmed and (
        text_loss := loss.detect_tokenizer_mismatch(loss.ModelHypothesis(checkpoint.variables, checkpoint.config))
    ):
        evidence = f"the model does not predict English text in those ids (loss {text_loss:.1f})"
        return replace(checkpoint, fallback_failure=f"has no tokenizer, and GPT-2's is not taken, since {evidence}")
    try:
        default_tokenizer = load_gpt2_tokenizer(progress)
    except Gpt2PortError, OSError:
        failure = "has no tokenizer, and GPT-2's could not be fetched"
        note = Note("tokenizer_unavailable", f"the source {failure}")
        return replace(checkpoint, fallback_failure=failure).add_notes(note)
    if not is_confirmed:
        text = f"GPT-2's tokenizer, since the source has none; {format_option('tokenizer')} names another"
        checkpoint = checkpoint.add_notes(AssumptionNote("tokenizer_assumed", text))
    tokenizer = add_adjacent_chat_templates(default_tokenizer, checkpoint.container, checkpoint.table)
    if tokenizer is default_tokenizer:
        return replace(checkpoint, fallback_tokenizer=tokenizer)
    return replace(checkpoint, own_tokenizer=tokenizer)  # it has the model's chat templates, so outputs must include it


def identify_release_by_values(checkpoint: Checkpoint) -> Release | None:
    """Return the OpenAI release whose digest the weights have, if any. This may read every tensor."""
    release, config = releases.find_release_by_shape(checkpoint.config), checkpoint.config
    if not release or replace(config, n_head=config.n_head or release.config.n_head) != release.config:
        return None
    digest = checkpoint.container.index_digest
    if digest != release.pins[releases.INDEX_FILE].sha256 and checkpoint.dtype == "float32":
        digest = bundle.compute_index_digest(checkpoint.variables)
    return releases.find_release_by_digest(digest)


def _replace_variables(checkpoint: Checkpoint, variables: dict[str, Tensor]) -> Checkpoint:
    checkpoint = replace(checkpoint, variables=variables, has_stored_lm_head=LM_HEAD_WEIGHT in checkpoint.variables)
    if not (skipped := checkpoint.skipped_tensors):
        return checkpoint
    # Skipping a mask or a counter loses nothing. Skipping optimizer slots does.
    has_trained_values = any(
        tensor.size > 1 and tensor.dtype in FLOAT_DTYPES and not detect_layout.is_attention_mask(name, tensor)
        for name, tensor in skipped.items()
    )
    text = f"skipped {len(skipped)} tensors that are not weights: {summarize_names(skipped)}"
    return checkpoint.add_notes((OmissionNote if has_trained_values else Note)("tensors_skipped", text))


def _measure_hyperparameters(checkpoint: Checkpoint) -> Checkpoint:
    """Measure the head count and the activation where they are unknown. A failure becomes a missing fact."""
    config, variables = checkpoint.config, checkpoint.variables
    if config.n_head and checkpoint.is_activation_known:
        return checkpoint
    notes, missing_facts = list(checkpoint.notes), list(checkpoint.missing_facts)
    passages = loss.encode_passages(checkpoint.valid_tokenizer, config)
    if config.n_head is None:
        n_head = loss.measure_head_count(loss.ModelHypothesis(variables, config), passages)
        config = replace(config, n_head=n_head.value)
        if n_head.value:
            text = f"nothing states the head count, so it was measured: {n_head.evidence}"
            notes.append(Note("n_head_measured", text))
        else:
            advice = f"It cannot be measured: {n_head.evidence}. OpenAI's sizes have n_embd / 64 heads."
            missing_facts.append(MissingFact("the number of attention heads", advice, {"n_head": "N"}))
    if not checkpoint.is_activation_known:
        activation = loss.measure_activation(loss.ModelHypothesis(variables, config), passages if config.n_head else [])
        if activation.value:
            config = replace(config, activation=activation.value)
            text = f"nothing states the activation, so it was measured: {activation.evidence}"
            notes.append(Note("activation_measured", text))
        elif release := releases.find_ancestor(variables, config):
            text = f"the weights descend from OpenAI's {release.name}, which uses GELU"
            notes.append(Note("activation_from_release", text))
        else:
            layout = checkpoint.table.name
            advice = (
                (f"It cannot be measured: {activation.evidence}. " if config.n_head else "")
                + f"{format_option('from_layout', layout)} confirms {ACTIVATION_LABELS[config.activation]}. "
                "For another, "
                f"give {format_option('model_class', 'FILE.py:FACTORY')}, or save the model's config with the weights."
            )
            missing_facts.append(MissingFact("the activation", advice, {"from_layout": layout}))
    if config.activation not in GELU_FORMS:
        notes = [note for note in notes if not (isinstance(note, AssumptionNote) and note.code == "gelu_assumed")]
    return replace(checkpoint, model_config=config, notes=notes, missing_facts=missing_facts)


def _has_zero_rows(checkpoint: Checkpoint, start_row: int) -> bool:
    """Return whether every variable that is indexed by token id is zero from `start_row` on."""
    names = list_vocabulary_variables(checkpoint.variables, checkpoint.is_classifier)
    return all(checkpoint.variables[name].slice_axis(0, start_row, checkpoint.vocab_size).is_zero() for name in names)
