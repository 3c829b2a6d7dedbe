"""generate: continues token ids with the bundled model, or with any module that maps ids to logits."""

from collections.abc import Sequence
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from gpt2port.options import public
from gpt2port.runtime.generation import DecodingOptions, Prompts, complete, parse_eos_ids, parse_prompts
from gpt2port.runtime.model_utils import get_model_device
from gpt2port.utils.arguments import validate_integer

_IGNORE_INDEX = -100  # cross_entropy's default, and so the lowest useful pad_id


@public
def generate(
    model: nn.Module,
    idx: Prompts,
    max_new_tokens: int,
    context_size: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    eos_id: int | Sequence[int] | None = None,
    *,
    pad_id: int | None = None,
    **options: Unpack[DecodingOptions],
) -> Tensor:
    """Return each prompt followed by its new ids, as [batch, length]. The default is greedy search.

    `idx` is a tensor [batch, time] or a list of prompts of any lengths. A row stops at `eos_id`, which may
    be a list, without emitting it. Shorter rows end in `pad_id`, which defaults to the first `eos_id`, or else to -1.
    With `stop`, a row ends before the token in which that text begins. With `num_samples`, a prompt has several rows.
    """
    prompts = parse_prompts(idx)
    if pad_id is not None:
        pad_id = validate_integer("pad_id", pad_id, minimum=_IGNORE_INDEX)
    arguments: dict[str, Any] = {"context_size": context_size, "temperature": temperature, "top_k": top_k}
    continuations = complete(model, prompts, max_new_tokens, eos_id=eos_id, **arguments, **options)
    sample_count = len(continuations) // len(prompts)  # the rows of one prompt are consecutive
    rows = [prompts[index // sample_count] + continuation.ids for index, continuation in enumerate(continuations)]
    length = max(map(len, rows))
    padding = next(token for token in (pad_id, *parse_eos_ids(eos_id), -1) if token is not None)
    device = idx.device if isinstance(idx, Tensor) else get_model_device(model)
    return torch.tensor([row + [padding] * (length - len(row)) for row in rows], device=device)
