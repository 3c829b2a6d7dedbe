"""Wraps a user's module for `evaluate`. The module's own code runs, so it need not compute GPT-2."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from gpt2port.errors import Gpt2PortError, ModuleExecutionError, TokenizerError, UnsupportedModelError
from gpt2port.hub.release_cache import load_gpt2_tokenizer
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.calling_convention import get_forward_signature
from gpt2port.introspection.embedding import get_declared_context_length
from gpt2port.introspection.execution import run_model
from gpt2port.introspection.model_settings import find_pretrained_tokenizer
from gpt2port.introspection.probe import probe_model
from gpt2port.introspection.user_model import UserModel
from gpt2port.loading import find_tokenizer
from gpt2port.model.checkpoint import GPT2_VOCAB_SIZES
from gpt2port.model.config import ModelConfig
from gpt2port.options import ModelOptions
from gpt2port.runtime import scoring
from gpt2port.runtime.model import GPTModel
from gpt2port.runtime.model_utils import get_context_length, get_vocab_size
from gpt2port.runtime.scored_model import ScoredModel, build_not_language_model_error
from gpt2port.source_metadata import find_source_metadata
from gpt2port.tensors.dtypes import Array
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import AssumptionNote, Note

_SAMPLE_IDS = [0, 1]


def build_scored_model(module: nn.Module, options: ModelOptions) -> ScoredModel:
    model = UserModel(module)
    if model.is_sharded or any(parameter.is_meta for parameter in model.parameters.values()):
        raise ModuleExecutionError(
            f"{model.name} is sharded or on the meta device, so this process does not hold its weights.",
            "Load its weights, or write it with gpt2port.save and evaluate that file.",
        )
    inner = model.module
    bundled = inner if isinstance(inner, GPTModel) and scoring.supports_blockwise_logits(inner) else None
    config = None if bundled else _probe_config(model, options)

    sample_logits = _compute_sample_logits(model)
    vocab_size = sample_logits.shape[1]
    if (config.n_vocab if config else get_vocab_size(model.module)) not in (None, vocab_size):
        raise build_not_language_model_error(model.name)
    tokenizer, notes = _resolve_tokenizer(model, vocab_size, options)
    if tokenizer and not sample_logits[:, tokenizer.size :].any():  # vocabulary padding of zeros
        vocab_size = tokenizer.size

    def predict_tokens(ids: list[int]) -> scoring.Predictions:
        if bundled:
            return scoring.predict_logits(bundled, [ids], vocab_size)
        logits = _compute_logits(model, ids)
        return scoring.Predictions(vocab_size, lambda start, stop: torch.from_numpy(logits[:, start:stop].copy()))

    if config:
        context_length = config.n_ctx or get_declared_context_length(model, config.n_embd)
    else:
        context_length = get_context_length(model.module)
    advice = f"Specify one with {format_option('tokenizer')}, or give token ids."
    return ScoredModel(
        name=model.name,
        title=model.name,
        vocab_size=vocab_size,
        context_length=context_length,
        tokenizer=tokenizer,
        tokenizer_error=None if tokenizer else f"{model.name} has no tokenizer that gpt2port knows of.\n{advice}",
        notes=notes + model.call.build_notes(),
        predict_logits=predict_tokens,
    )


def _probe_config(model: UserModel, options: ModelOptions) -> ModelConfig | None:
    """Set `model.call`, and return the measured config. A model that cannot be probed is called with only the ids."""
    try:
        base = BaseModelView(model, use_trained_copies=True)
        probe_result = probe_model(base, options.get("from_layout"))
    except Gpt2PortError:
        return None
    if "none" in probe_result.attention_masks:
        raise UnsupportedModelError(
            f"{model.name} has no causal mask, so it attends to the tokens that it should predict.",
            "gpt2port.doctor shows where.",
        )
    model.call = base.call
    return probe_result.config


def _compute_sample_logits(model: UserModel) -> Array:
    """Add `targets` to `model.call` if necessary: nanoGPT returns the logits of every position only with those."""
    logits = _compute_logits(model, _SAMPLE_IDS)
    if len(logits) < len(_SAMPLE_IDS) and "targets" in get_forward_signature(model.module).parameters:
        model.call = replace(model.call, arguments=model.call.arguments | {"targets": "all zeros"})
        logits = _compute_logits(model, _SAMPLE_IDS)
    if len(logits) != len(_SAMPLE_IDS):
        raise UnsupportedModelError(
            f"{model.name} is a classifier, or returns only the last position's logits.",
            "Give a language model whose forward returns [batch, time, vocabulary].",
        )
    return logits


def _compute_logits(model: UserModel, ids: list[int]) -> Array:
    output = run_model(model, model.parameters, [ids], device=model.device, dtype=None)
    is_probability = output[0].min() >= 0 and abs(output[0].sum() - 1) < 0.01
    with np.errstate(divide="ignore"):
        return np.log(output) if is_probability else output


def _resolve_tokenizer(model: UserModel, vocab_size: int, options: ModelOptions) -> tuple[Tokenizer | None, list[Note]]:
    """Return the tokenizer in `options`, or else the source's, or else GPT-2's if that fits `vocab_size`."""
    progress = options.get("progress", False)
    if (name := options.get("tokenizer")) is not None:
        tokenizer = find_tokenizer.load_tokenizer_option(name, progress)
        if tokenizer.size > vocab_size:
            sizes = f"it has {tokenizer.size:,} ids and the model {vocab_size:,}"
            raise TokenizerError(
                f"The tokenizer in {tokenizer.origin} does not fit {model.name}: {sizes}.",
                "Give the model's own tokenizer.",
            )
        return tokenizer, []

    metadata = find_source_metadata(model.modules.values())
    if loaded := metadata.tokenizer:  # after a resize, its ids may mean other tokens
        is_compatible = metadata.n_vocab == vocab_size and find_tokenizer.has_matching_vocab_size(loaded, vocab_size)
        return loaded if is_compatible else None, []
    for name_or_path in {vars(module).get("name_or_path") for module in model.modules.values()} - {None}:
        pretrained_tokenizer, notes = find_pretrained_tokenizer(str(name_or_path), vocab_size)
        if pretrained_tokenizer:
            return pretrained_tokenizer, notes
    if metadata.missing_tokenizer_identity in (None, "gpt2") and vocab_size in GPT2_VOCAB_SIZES:
        text = f"GPT-2's tokenizer for {model.name}; {format_option('tokenizer')} specifies another"
        return load_gpt2_tokenizer(progress), [AssumptionNote("tokenizer_assumed", text)]
    return None, []
