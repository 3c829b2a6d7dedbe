"""The bundled model with its tokenizer. This module imports torch, so --help does not import it."""

import re
from collections.abc import Sequence
from itertools import batched
from typing import Any

from gpt2port.errors import InvalidOptionError
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.runtime.generation import complete, resolve_context_size
from gpt2port.runtime.model_builder import build_model
from gpt2port.utils.notes import Note


class TextModel:
    def __init__(self, checkpoint: Checkpoint, device: str, dtype: str = "float32") -> None:
        self.title, self.device, self.dtype = checkpoint.title, device, dtype
        self.tokenizer, self.special_ids = checkpoint.require_tokenizer(), checkpoint.special_ids
        self.model = build_model(checkpoint, device, dtype)

    def encode(self, prompt: str) -> list[int]:
        """Encode `prompt` as the tokenizer's own program does. An empty prompt becomes the BOS token."""
        if re.search("[\0\ud800-\udfff]", prompt):  # Python reads a byte that is not UTF-8 as such a surrogate
            raise InvalidOptionError("The prompt is not UTF-8 text.", "Set the terminal, or what writes it, to UTF-8.")
        if ids := self.tokenizer.encode_prompt(prompt):
            return ids
        if start_ids := [token for token in (self.special_ids.bos, *self.special_ids.stop) if token is not None]:
            return start_ids[:1]
        raise InvalidOptionError("The prompt is empty, and this model has no token to start from.", "Give text.")

    def build_prompt_notes(self, prompts: Sequence[str], context_size: int | None) -> list[Note]:
        notes = []
        window = resolve_context_size(self.model, context_size)
        for number, prompt in enumerate(prompts, start=1):
            ends_in_one_space = prompt.endswith(" ") and prompt[-2:-1].strip()
            if ends_in_one_space and self.tokenizer.identity == "gpt2":
                text = f"prompt {number} ends in a space; GPT-2 puts a space before a word, and continues this poorly"
                notes.append(Note("prompt_trailing_space", text))
            length = len(self.encode(prompt))
            if window and length > window:
                text = f"prompt {number} has {length:,} tokens, and the model sees only the last {window:,}"
                notes.append(Note("prompt_truncated", text))
        return notes

    def complete(self, prompts: Sequence[str], **options: Any) -> list[dict[str, Any]]:
        """Return the `completions` of --json. `options` are those of `generation.complete`."""
        prompt_ids = [self.encode(prompt) for prompt in prompts]
        rows = complete(self.model, prompt_ids, tokenizer=self.tokenizer, **options)
        sample_groups = batched(rows, len(rows) // len(prompts), strict=True)
        return [
            {"prompt": prompt, "continuation": row.text or "", "prompt_ids": ids, "new_ids": row.ids}
            | {"logprobs": row.logprobs, "reached_eos": row.reached_eos, "stop": row.stop}
            for prompt, ids, samples in zip(prompts, prompt_ids, sample_groups, strict=True)
            for row in samples
        ]
