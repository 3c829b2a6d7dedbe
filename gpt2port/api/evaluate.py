"""evaluate: how well a model predicts a text, and how close its predictions are to another model's."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from torch import nn

from gpt2port.errors import InvalidOptionError, MissingOptionError, NonFiniteValueError, TokenizerError
from gpt2port.loading.read_values import complete_checkpoint_from_values
from gpt2port.model.evaluation_text import EVALUATION_TEXT
from gpt2port.model.loss import try_encode_text
from gpt2port.options import Source, SourceOptions, public
from gpt2port.runtime.scored_model import ScoredModel
from gpt2port.runtime.scored_text import ScoredText, Text
from gpt2port.runtime.scoring import Score, iter_windows
from gpt2port.source_loader import load_checkpoint, load_checkpoint_metadata_pair
from gpt2port.tensors.torch_bridge import Device
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.arguments import format_option, format_option_name, validate_integer
from gpt2port.utils.display import Report, show_status_line
from gpt2port.utils.notes import AssumptionNote, Note, format_notes

_MAX_LOSS = 709  # exp() of more overflows a float


@dataclass(repr=False)
class Evaluation(Report):
    perplexity: float
    tokens: int  # that were scored: all but the first
    kl: float | None  # the mean of KL(against || model), in nats
    top1: float | None  # the fraction of positions with the same argmax
    window: int
    sources: list[str]
    notes: list[Note] = field(default_factory=list)

    def _format_heading(self) -> list[str]:
        return ["Evaluated " + " against ".join(self.sources), *format_notes(self.notes)]

    def __str__(self) -> str:
        windowed = f", in windows of {self.window:,}" if self.tokens > self.window else ""
        lines = [f"perplexity  {self.perplexity:,.3f} on {self.tokens:,} tokens{windowed}"]
        if self.kl is not None:
            lines += [f"KL          {self.kl:.3g} nats a token", f"top token   the same {self.top1:.1%} of the time"]
        return "\n".join(lines)


@public
def evaluate(
    source_or_module: Source | nn.Module,
    text: Text | None = None,
    against: Source | nn.Module | None = None,
    *,
    context_size: int | None = None,
    device: Device = "cpu",
    **options: Unpack[SourceOptions],
) -> Evaluation:
    """Measure the perplexity of a source or a live module. With `against`, the report also has `kl` and `top1`.

    `text` is the text itself, a Path, an open text file, or token ids. The default is a built-in English passage.
    Every token after the first is scored once, in windows of `context_size` that do not overlap.
    A source runs on `device`. A module runs where it is, and is left as it was.
    """
    if isinstance(text, str) and len(text) < 256 and Path(text).is_file():
        raise InvalidOptionError(
            f"text is {text!r}, which is also the name of a file.",
            "Give a Path for the file, or io.StringIO(text) for this literal text.",
        )
    models = _open_models(source_or_module, against, device, options)
    window_size = _resolve_window_size(models, context_size)
    notes = list(dict.fromkeys(note for model in models for note in model.notes))

    scored = ScoredText(EVALUATION_TEXT if text is None else text)
    _validate_vocabularies(models)
    tokenizers = [] if scored.is_tokenized else _resolve_tokenizers(models, notes)
    ids = _encode_text(scored, tokenizers, is_built_in=text is None) if tokenizers else scored.iter_input_ids()

    score = Score()
    with show_status_line(options["progress"]) as show:
        for window in iter_windows(ids, window_size):
            _validate_token_ids(window, models)
            logits = [model.predict_logits(window[:-1]) for model in models]
            score.add_predictions(logits[0], window[1:], None if against is None else logits[1])
            del logits  # before the next window's are allocated
            if not score.is_valid:
                names = " or ".join(model.name for model in models)
                raise NonFiniteValueError(f"{names} has NaN or infinite logits.", "Check the weights and the dtype.")
            fraction = scored.estimate_progress(score.token_count)
            show(f"Scored {score.token_count:,} tokens" + (f" ({fraction:.0%})" if fraction else ""))
    if not score.token_count:
        raise InvalidOptionError(f"{scored.name} has fewer than 2 tokens, so none is scored.", "Give a longer text.")
    return Evaluation(
        perplexity=math.exp(score.loss) if score.loss < _MAX_LOSS else math.inf,
        tokens=score.token_count,
        kl=None if against is None else score.kl,
        top1=None if against is None else score.top1,
        window=window_size,
        sources=[model.title for model in models],
        notes=notes,
    )


def _open_models(
    main: Source | nn.Module, against: Source | nn.Module | None, device: Device, options: SourceOptions
) -> list[ScoredModel]:
    """Open both models. `options` describe `main`, or are divided between two sources as in `diff`."""
    if isinstance(main, str | os.PathLike) and isinstance(against, str | os.PathLike):
        lazy_pair = load_checkpoint_metadata_pair(main, against, options)
        pair = [complete_checkpoint_from_values(checkpoint, need_tokenizer=True) for checkpoint in lazy_pair]
        return [ScoredModel.from_checkpoint(checkpoint, device) for checkpoint in pair]

    def open_model(model: Source | nn.Module, model_options: SourceOptions) -> ScoredModel:
        if isinstance(model, str | os.PathLike):
            return ScoredModel.from_checkpoint(load_checkpoint(model, model_options, need_tokenizer=True), device)
        from gpt2port.introspection.module_scoring import build_scored_model  # a source needs none of that package

        return build_scored_model(model, model_options)

    models = [open_model(main, options)]
    return models if against is None else [*models, open_model(against, {"progress": options["progress"]})]


def _resolve_window_size(models: list[ScoredModel], context_size: int | None) -> int:
    """Return the window size, which is at most the shortest context length of `models`."""
    name = format_option_name("context_size")
    if context_size is not None:
        context_size = validate_integer("context_size", context_size, minimum=1)
    for model in models:
        if context_size is None and not model.context_length:
            raise MissingOptionError(f"{model.name}'s context length is unknown.", f"Give {name}.")
        if context_size and model.context_length and context_size > model.context_length:
            raise InvalidOptionError(
                f"{name} is {context_size}, but {model.name} has {model.context_length} positions.",
                f"Give at most {model.context_length}, or omit it.",
            )
    return context_size or min(model.context_length for model in models if model.context_length)


def _validate_vocabularies(models: list[ScoredModel]) -> None:
    """Raise if an id has different tokens in the two vocabularies. One may have extra ids, such as a pad token."""
    first, second = models[0].tokenizer, models[-1].tokenizer
    if not (first and second) or first.identity == second.identity:
        return
    for token_id, token in first.pipeline.tokens.items():
        if (other := second.pipeline.tokens.get(token_id, token)) != token:
            raise _build_tokenizer_mismatch_error(first, second, f"id {token_id} is {token!r} and {other!r}")


def _resolve_tokenizers(models: list[ScoredModel], notes: list[Note]) -> list[Tokenizer]:
    """Return the distinct tokenizers. A model without one uses the other's if the vocabulary sizes are equal."""
    for model, other in zip(models, reversed(models), strict=True):
        if model.tokenizer:
            continue
        if not other.tokenizer or other.tokenizer.identity == "gpt2" or other.vocab_size != model.vocab_size:
            raise TokenizerError(*str(model.tokenizer_error).splitlines())
        text = f"that {model.name}, which has no tokenizer, uses that of {other.name}"
        notes.append(AssumptionNote("tokenizer_assumed", text))
    return list({model.tokenizer.identity: model.tokenizer for model in models if model.tokenizer}.values())


def _encode_text(text: ScoredText, tokenizers: list[Tokenizer], is_built_in: bool) -> Iterator[int]:
    first, *others = tokenizers
    if is_built_in and not try_encode_text(EVALUATION_TEXT, first):
        raise TokenizerError(
            f"The tokenizer in {first.origin} cannot encode the built-in English passage.",
            f"Give a text of your own with {format_option('text')}.",
        )

    def encode(chunk: str) -> list[int]:
        ids = first.encode_without_post_processor(chunk)
        for second in others:
            if second.encode_prompt(chunk) != first.encode_prompt("") + ids:
                raise _build_tokenizer_mismatch_error(first, second, "they encode this text differently")
        return ids

    return text.iter_encoded_ids(encode, prefix_ids=first.encode_prompt(""))


def _build_tokenizer_mismatch_error(first: Tokenizer, second: Tokenizer, cause: str) -> TokenizerError:
    return TokenizerError(
        f"The tokenizers in {first.origin} and {second.origin} differ: {cause}.",
        "Predictions can be compared only over the same tokens. Evaluate each model on its own.",
    )


def _validate_token_ids(window: list[int], models: list[ScoredModel]) -> None:
    for model in models:
        if invalid_ids := [token_id for token_id in window if not 0 <= token_id < model.vocab_size]:
            raise InvalidOptionError(
                f"The text contains the id {invalid_ids[0]}, but {model.name} has {model.vocab_size:,} tokens.",
                "Encode it with the model's own tokenizer, and without padding.",
            )
