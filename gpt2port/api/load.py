"""load: a source as the bundled model, with optional changes for fine-tuning."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack

import torch

from gpt2port.errors import IncompatibleTargetError, InvalidOptionError
from gpt2port.export import changes
from gpt2port.model.config import DROPOUT_KEYS
from gpt2port.options import Source, SourceOptions, public
from gpt2port.runtime.model import INIT_STD, GPTModel
from gpt2port.runtime.model_builder import build_model, build_model_cfg
from gpt2port.source_loader import load_checkpoint
from gpt2port.source_metadata import get_source_metadata, set_source_metadata
from gpt2port.tensors.torch_bridge import Device, from_torch
from gpt2port.utils.arguments import validate_integer
from gpt2port.utils.notes import emit_warnings


@public
def load(
    source: Source = "124M",
    device: Device = "cpu",
    *,
    dtype: str | torch.dtype | None = "float32",
    drop_rate: float | None = None,
    drop_emb: float | None = None,
    drop_att: float | None = None,
    drop_ff: float | None = None,
    context_length: int | None = None,
    added_tokens: int | Sequence[str] = 0,
    num_classes: int | None = None,
    head_bias: bool | None = None,
    tie_head: bool | None = None,
    **options: Unpack[SourceOptions],
) -> GPTModel:
    """Load a source as a trainable GPTModel, in eval mode. `dtype=None` keeps the file's dtype.

    A shorter `context_length` keeps the first positions. `added_tokens`, a count or the tokens themselves, take the
    ids after the source's last. `num_classes` adds a new classifier head. The LM head is tied if the source's
    is, unless `tie_head=False`.
    """
    tokens = _resolve_added_tokens(added_tokens)
    if head_bias is not None and num_classes is None:
        raise InvalidOptionError("head_bias applies to a new classifier head.", "Pass num_classes too, or omit it.")
    checkpoint = load_checkpoint(source, options, need_tokenizer=bool(tokens))
    if tie_head and not checkpoint.is_tied and num_classes is None:
        raise IncompatibleTargetError(
            f"The LM head of {checkpoint.path} differs from its embedding, so tying them would discard it.",
            "Omit tie_head.",
        )

    if context_length is not None:
        if validate_integer("context_length", context_length, minimum=1) > checkpoint.config.n_ctx:
            raise InvalidOptionError(
                f"context_length is {context_length}, but {checkpoint.path} has {checkpoint.config.n_ctx} positions.",
                "Pass that many or fewer.",
            )
        checkpoint = changes.truncate_context(checkpoint, int(context_length))
    if tokens:
        checkpoint = changes.add_tokens(checkpoint, tokens, needs_tokenizer=not isinstance(added_tokens, int))
    if num_classes is not None:
        shape = (validate_integer("num_classes", num_classes, minimum=1), checkpoint.config.n_embd)
        weight = torch.empty(shape, dtype=torch.float32, device="cpu").normal_(std=INIT_STD)
        checkpoint = changes.replace_head(checkpoint, from_torch(weight))

    cfg = build_model_cfg(checkpoint)
    if drop_rate is not None:  # it replaces all three of the source's rates
        cfg = {key: value for key, value in cfg.items() if key not in DROPOUT_KEYS}
    overrides = {"drop_rate": drop_rate, "drop_emb": drop_emb, "drop_att": drop_att, "drop_ff": drop_ff}
    overrides |= {"num_classes": num_classes, "head_bias": head_bias, "tie_head": tie_head}
    cfg |= {key: value for key, value in overrides.items() if value is not None}
    emit_warnings(checkpoint.notes, checkpoint.path)
    model = build_model(checkpoint, device, dtype, cfg)
    if drop_rate is None:
        source_rates = checkpoint.settings.get_dropout_rates()
        defaulted = {key for key in DROPOUT_KEYS if overrides[key] is None and key not in source_rates}
        set_source_metadata(model, replace(get_source_metadata(model), defaulted_dropouts=frozenset(defaulted)))
    return model


def _resolve_added_tokens(added_tokens: int | Sequence[str]) -> list[str]:
    if isinstance(added_tokens, str):
        raise InvalidOptionError("added_tokens is one string.", f"Pass a list, as in [{added_tokens!r}].")
    if not isinstance(added_tokens, list | tuple):
        return [f"<|extra_{n}|>" for n in range(validate_integer("added_tokens", added_tokens, minimum=0))]
    are_strings = all(isinstance(token, str) and token for token in added_tokens)
    if not are_strings or len(set(added_tokens)) < len(added_tokens):
        raise InvalidOptionError(
            f"added_tokens is {added_tokens!r:.80}.", "Pass a count, or a list of distinct strings."
        )
    return list(added_tokens)
