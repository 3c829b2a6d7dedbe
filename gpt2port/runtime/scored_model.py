"""The interface through which `evaluate` runs a checkpoint or a live module."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from gpt2port.errors import UnsupportedModelError
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.runtime.model import GPTModel
from gpt2port.runtime.model_builder import build_inference_model, build_model
from gpt2port.runtime.scoring import Predictions, predict_logits
from gpt2port.tensors.torch_bridge import CPU, Device, resolve_device
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.notes import Note


@dataclass(frozen=True)
class ScoredModel:
    name: str  # for messages
    title: str  # for the report
    vocab_size: int  # without vocabulary padding
    context_length: int | None
    tokenizer: Tokenizer | None
    tokenizer_error: str | None  # the error message if `tokenizer` is None
    notes: list[Note]
    predict_logits: Callable[[list[int]], Predictions]

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, device: Device) -> ScoredModel:
        """Load the weights lazily, so that invalid text is rejected before they are read."""
        if checkpoint.config.is_classifier:
            raise build_not_language_model_error(str(checkpoint.path))

        @functools.cache
        def get_model() -> GPTModel:
            is_cpu = resolve_device(device) == CPU
            return build_inference_model(checkpoint) if is_cpu else build_model(checkpoint, device)

        return cls(
            name=str(checkpoint.path),
            title=checkpoint.title,
            vocab_size=checkpoint.n_tokens,
            context_length=checkpoint.config.n_ctx,
            tokenizer=checkpoint.valid_tokenizer,
            tokenizer_error=checkpoint.tokenizer_error,
            notes=checkpoint.notes,
            predict_logits=lambda ids: predict_logits(get_model(), [ids], checkpoint.n_tokens),
        )


def build_not_language_model_error(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{name} is a classifier, or has no LM head: it does not predict the next token.",
        "Give a language model. Evaluate a classifier by its accuracy on labeled examples.",
    )
