"""The changes to a model that users request. Each returns a new checkpoint, and reads as few values as it can."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpt2port.errors import InvalidOptionError
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ACTIVATION_LABELS
from gpt2port.model.schema import LM_HEAD_BIAS, LM_HEAD_WEIGHT, POSITION_EMBEDDING, list_vocabulary_variables
from gpt2port.model.settings import CLASS_KEY, LABEL_KEYS
from gpt2port.options import GELU_FORMS, OutputOptions
from gpt2port.tensors import InMemoryTensor, Tensor, concatenate
from gpt2port.tokenizer import GPT2_VOCAB_SIZE
from gpt2port.utils.arguments import format_option, format_option_name
from gpt2port.utils.notes import Note


def apply_padding_and_activation(checkpoint: Checkpoint, options: OutputOptions) -> Checkpoint:
    """Apply the options for vocabulary padding and for the activation."""
    trim_option = format_option("trim_padding", True)
    if options["keep_padding"] and options["trim_padding"]:
        raise InvalidOptionError(f"{format_option('keep_padding', True)} conflicts with {trim_option}.", "Omit one.")
    keeps_zero_rows = options["keep_padding"] or checkpoint.optimizer  # they count in a training run's softmax
    if options["dry_run"]:
        may_have_padding = checkpoint.vocab_size % 8 == 0  # scripts pad to a multiple of 8 or more
        if options["trim_padding"] or (may_have_padding and not keeps_zero_rows):
            text = f"rows past the tokenizer's last id will be trimmed if they are all zeros, or with {trim_option}"
            checkpoint = checkpoint.add_notes(Note("padding_undetermined", text))
    elif options["trim_padding"]:
        checkpoint = _trim_to_tokenizer(checkpoint)
    elif not keeps_zero_rows:
        checkpoint = trim_zero_padding(checkpoint)
    return change_activation(checkpoint, options["activation"])


def trim_zero_padding(checkpoint: Checkpoint) -> Checkpoint:
    """Trim the vocabulary padding only if it is all zeros. Other rows may be trained tokens."""
    if not (row_count := checkpoint.padding_row_count):
        return checkpoint
    note = Note("zero_padding_trimmed", f"trimmed {row_count} rows of zeros past the tokenizer's last id")
    return truncate_vocabulary(checkpoint, checkpoint.n_tokens).add_notes(note)


def truncate_vocabulary(checkpoint: Checkpoint, n_vocab: int) -> Checkpoint:
    """Keep the first `n_vocab` tokens."""
    return _resize_vocabulary(checkpoint, n_vocab, lambda tensor: tensor.slice_axis(0, 0, n_vocab))


def add_tokens(checkpoint: Checkpoint, tokens: Sequence[str], *, needs_tokenizer: bool) -> Checkpoint:
    """Append the mean row for each token, which yields the mean logit. Zeros would exceed GPT-2's negative logits."""
    checkpoint = truncate_vocabulary(checkpoint, checkpoint.n_tokens)
    n_vocab = checkpoint.vocab_size
    if needs_tokenizer or not checkpoint.tokenizer_error:
        tokenizer = checkpoint.require_tokenizer("added_tokens requires a tokenizer to add them to.")
        checkpoint = replace(checkpoint, own_tokenizer=tokenizer.with_added_tokens(tokens, n_vocab))
    return _resize_vocabulary(checkpoint, n_vocab + len(tokens), lambda tensor: _append_mean_rows(tensor, len(tokens)))


def truncate_context(checkpoint: Checkpoint, n_ctx: int) -> Checkpoint:
    """Keep the first `n_ctx` positions, and cap the length limits of the configs at `n_ctx`."""
    if n_ctx == checkpoint.config.n_ctx:
        return checkpoint
    settings = checkpoint.settings
    generation = settings.generation and _cap_generation_length(settings.generation, n_ctx)
    positions = checkpoint.variables[POSITION_EMBEDDING].slice_axis(0, 0, n_ctx)
    return replace(
        checkpoint,
        variables=checkpoint.variables | {POSITION_EMBEDDING: positions},
        model_config=replace(checkpoint.config, n_ctx=n_ctx),
        settings=replace(settings, entries=_cap_generation_length(settings.entries, n_ctx), generation=generation),
    )


def change_activation(checkpoint: Checkpoint, activation: str | None) -> Checkpoint:
    if activation not in (None, *GELU_FORMS):
        raise InvalidOptionError(f"{activation} is not a form of GELU.", f"Pass {' or '.join(GELU_FORMS)}.")
    current = checkpoint.config.activation
    if activation is None or activation == current:
        return checkpoint
    if current not in GELU_FORMS:
        raise InvalidOptionError(
            f"{checkpoint.path} uses {ACTIVATION_LABELS[current]}, "
            f"and {format_option_name('activation')} only changes between the two forms of GELU.",
            "Omit it: with GELU, this would be another model.",
        )
    note = Note("activation_changed", f"changed the activation from {current} GELU to {activation}")
    return replace(checkpoint, model_config=replace(checkpoint.config, activation=activation)).add_notes(note)


def replace_head(checkpoint: Checkpoint, weight: Tensor) -> Checkpoint:
    """Make `weight` [num_classes, hidden_size] the classifier head. The old head's bias and labels are dropped."""
    variables = {name: tensor for name, tensor in checkpoint.variables.items() if name != LM_HEAD_BIAS}
    variables[LM_HEAD_WEIGHT] = weight
    config = replace(checkpoint.config, n_out=weight.shape[0], is_classifier=True)
    settings = checkpoint.settings.drop_keys(*LABEL_KEYS, CLASS_KEY)
    return replace(checkpoint, variables=variables, model_config=config, settings=settings)


def _trim_to_tokenizer(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.tokenizer is None and checkpoint.may_use_gpt2_tokenizer:
        n_vocab = max(GPT2_VOCAB_SIZE, checkpoint.special_id_row_count)  # trimming 50304 rows implies GPT-2's tokens
    else:
        checkpoint.require_tokenizer(f"{format_option('trim_padding', True)} requires a tokenizer to find the last id.")
        n_vocab = checkpoint.used_row_count
    if not (row_count := checkpoint.vocab_size - n_vocab):
        return checkpoint
    note = Note("padding_trimmed", f"trimmed {row_count} rows past the tokenizer's last id, as requested")
    return truncate_vocabulary(checkpoint, n_vocab).add_notes(note)


def _cap_generation_length(config: dict[str, Any], n_ctx: int) -> dict[str, Any]:
    """Return `config` with max_length=`n_ctx` instead of a limit at which `generate` would overrun the context."""

    def is_above(key: str, limit: int) -> bool:
        return isinstance(config.get(key), int) and config[key] > limit

    if is_above("max_new_tokens", n_ctx - 1):  # it overrides max_length, and a prompt has at least one token
        return {key: value for key, value in config.items() if key != "max_new_tokens"} | {"max_length": n_ctx}
    return config | {"max_length": n_ctx} if is_above("max_length", n_ctx) else config


def _resize_vocabulary(checkpoint: Checkpoint, n_vocab: int, resize: Callable[[Tensor], Tensor]) -> Checkpoint:
    names = list_vocabulary_variables(checkpoint.variables, checkpoint.is_classifier)
    resized = {name: resize(checkpoint.variables[name]) for name in names}
    n_out = checkpoint.config.n_out if checkpoint.is_classifier else n_vocab
    config = replace(checkpoint.config, n_vocab=n_vocab, n_out=n_out)
    return replace(checkpoint, variables=checkpoint.variables | resized, model_config=config, padding_row_count=0)


def _append_mean_rows(tensor: Tensor, row_count: int) -> Tensor:
    total = np.sum([block.sum(0, dtype=np.float64) for block in tensor.cast("float32").iter_blocks()], axis=0)
    mean = np.asarray(total / tensor.shape[0], np.float32)
    return concatenate([tensor, InMemoryTensor(np.broadcast_to(mean, (row_count, *mean.shape))).cast(tensor.dtype)], 0)
