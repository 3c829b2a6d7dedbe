"""Decides whether an output keeps or replaces a tokenizer at its destination, which may be the only copy."""

from dataclasses import replace

from gpt2port.errors import DestinationError
from gpt2port.export.destination import Destination
from gpt2port.loading.find_tokenizer import update_settings_for_new_tokenizer
from gpt2port.model import loss
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import AssumptionNote


def reconcile_tokenizers(
    checkpoint: Checkpoint, destination: Destination, *, dry_run: bool
) -> tuple[Checkpoint, Destination]:
    """Only the model's own tokenizer replaces an existing one. A model without one adopts it if they are compatible.

    Unless `dry_run`, that test may run the model.
    """
    own, existing = checkpoint.own_tokenizer, destination.find_tokenizer()
    if existing is None:
        return checkpoint, destination
    keeping_destination = replace(destination, kept_tokenizer_paths=existing.paths)
    if own:
        if {path.resolve() for path in own.paths} == {path.resolve() for path in existing.paths}:
            return checkpoint, keeping_destination
        if not (checkpoint.is_tokenizer_inferred and own.describe_difference(existing)):
            return checkpoint, destination
        checkpoint = replace(checkpoint, own_tokenizer=None)  # it is only a guess, so it replaces nothing
    if checkpoint.release or checkpoint.missing_tokenizer_identity == "gpt2":  # GPT-2's tokenizer is its own
        return checkpoint, destination

    existing = existing.with_class(checkpoint.settings.tokenizer_class)
    if not _is_compatible(existing, checkpoint, dry_run):
        raise DestinationError(
            f"{destination.format_path(destination.directory)} contains a tokenizer that may not be this model's, and "
            f"{checkpoint.path} has none.",
            f"Pass the model's own with {format_option('tokenizer')}, even if it is that one, "
            "or choose another output.",
        )
    detail = f"and not the one in {own.origin}" if own else "which has none of its own"
    text = f"that the tokenizer already in {existing.origin} is this model's, {detail}"
    note = AssumptionNote("tokenizer_assumed", text)
    settings = update_settings_for_new_tokenizer(checkpoint.settings, own, existing)
    return replace(checkpoint, own_tokenizer=existing, settings=settings).add_notes(note), keeping_destination


def _is_compatible(tokenizer: Tokenizer, checkpoint: Checkpoint, dry_run: bool) -> bool:
    if checkpoint.missing_tokenizer_identity:
        return tokenizer.identity == checkpoint.missing_tokenizer_identity
    if not checkpoint.has_builtin_schema:
        return True  # no measurement can show otherwise
    hypothesis = loss.ModelHypothesis(checkpoint.variables, checkpoint.config)
    if tokenizer.identity == "gpt2":
        return checkpoint.may_use_gpt2_tokenizer and (dry_run or not loss.detect_tokenizer_mismatch(hypothesis))
    if tokenizer.error_message or tokenizer.size != checkpoint.vocab_size:
        return False
    return tokenizer.has_gpt2_merges or dry_run or not loss.is_trained_on_gpt2_ids(hypothesis)
