"""A decoder computes each sequence's next-token logits: with a KV cache for GPTModel, and without for other modules."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from gpt2port.errors import ModuleExecutionError
from gpt2port.runtime.kernels import Kernels
from gpt2port.runtime.kv_cache import CausalAttention, KVCache, PrefillAttention, StepAttention, count_common_prefix
from gpt2port.runtime.linear import has_original_forward
from gpt2port.runtime.model import Attention, Block, FeedForward, GPTModel, Operations
from gpt2port.runtime.model_utils import extract_logits, get_model_device
from gpt2port.runtime.streamed_layers import StreamedEmbedding
from gpt2port.utils.arguments import format_option_name
from gpt2port.utils.torch_private import has_forward_hooks, has_global_forward_hooks

type Ids = list[int]
type AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

STEP_COST_IN_PROMPT_TOKENS = 32


class Decoder(Protocol):
    def compute_logits(self, sequences: list[Ids], parents: list[int] | None, drafts: list[Ids]) -> Tensor:
        """Return [count, vocab_size]: the logits after each sequence's last token and after each token of its draft.

        Sequence i continues sequence `parents[i]` of the previous call. On the first call, `parents` is None.
        """

    def close(self) -> None:
        """Release resources that cannot wait for garbage collection."""
        return None


class UncachedDecoder(Decoder):
    """Runs any module on the entire context window for every token."""

    def __init__(self, model: nn.Module, context_size: int | None) -> None:
        self.model, self.context_size = model, context_size
        self.device = get_model_device(model)

    def compute_logits(self, sequences: list[Ids], parents: list[int] | None, drafts: list[Ids]) -> Tensor:
        assert not any(drafts), "lookahead requires a KV cache"
        windows = [ids[-self.context_size :] if self.context_size else ids for ids in sequences]
        logits: dict[int, Tensor] = {}
        # An unknown module takes no attention mask, so only sequences of equal length are batched.
        for length in {len(window) for window in windows}:
            indices = [i for i, window in enumerate(windows) if len(window) == length]
            idx = torch.tensor([windows[i] for i in indices], device=self.device)
            logits.update(zip(indices, self.run_model(idx)[:, -1], strict=True))
        return torch.stack([logits[i] for i in range(len(sequences))])

    def run_model(self, idx: Tensor) -> Tensor:
        class_name = type(self.model).__name__
        try:
            output = self.model(idx)
        except IndexError as error:
            raise ModuleExecutionError(
                f"{class_name} failed on {idx.shape[1]} ids up to {int(idx.max())}: {error}.",
                f"Give its context length as {format_option_name('context_size')}, and ids from its own tokenizer.",
            ) from error
        if (logits := extract_logits(output, batch_size=len(idx))) is None:
            raise ModuleExecutionError(
                f"{class_name} returned no logits of shape [batch, time, vocabulary].",
                "Return them as a tensor, in a tuple or as `.logits`.",
            )
        return logits


def supports_kv_cache(model: GPTModel) -> bool:
    """Return whether `model` has no forward hooks, and no replaced module that could mix tokens.

    With a KV cache, a block receives only the new tokens, which a hook or a custom block would not expect.
    A linear layer or a norm may be wrapped, as by LoRA, since it processes each token independently.
    """
    if has_global_forward_hooks() or any(map(has_forward_hooks, model.modules())):
        return False
    is_unmodified = has_original_forward(model, GPTModel) and has_original_forward(model.trf_blocks, nn.Sequential)
    embeddings = [module for module in (model.tok_emb, model.pos_emb) if not isinstance(module, StreamedEmbedding)]
    if not (is_unmodified and all(has_original_forward(module, nn.Embedding) for module in embeddings)):
        return False
    blocks: list[Any] = list(model.trf_blocks)
    return bool(blocks) and all(
        has_original_forward(block, Block)
        and has_original_forward(block.att, Attention)
        and has_original_forward(block.ff, FeedForward)
        and len(block.ff.layers) == 3
        for block in blocks
    )


class CachedDecoder(Decoder):
    """Runs GPTModel on only the tokens that are not in its KV cache.

    Positions are absolute, so a sequence longer than `context_size` is recomputed for every token.
    """

    def __init__(self, model: GPTModel, kernels: Kernels, context_size: int, slot_count: int, max_length: int) -> None:
        self.model, self.kernels, self.context_size = model, kernels, context_size
        self.device = get_model_device(model)
        self.kv_cache = KVCache(len(model.trf_blocks), slot_count, min(max_length, context_size))
        self.slot_by_sequence: dict[int, int] = {}

    def compute_logits(self, sequences: list[Ids], parents: list[int] | None, drafts: list[Ids]) -> Tensor:
        if parents is None:
            parents = self._prefill_shared_prompts(sequences)
        cached = [i for i, ids in enumerate(sequences) if len(ids) <= self.context_size]
        overlong = [i for i, ids in enumerate(sequences) if len(ids) > self.context_size]
        if parents is None:
            slots = list(range(len(cached)))
        else:
            slots = self.kv_cache.assign_slots([self.slot_by_sequence[parents[i]] for i in cached])
        self.slot_by_sequence = dict(zip(cached, slots, strict=True))
        cached.sort(key=self.slot_by_sequence.__getitem__)

        hidden_states = []
        if cached:
            hidden_states.append(self._run_new_tokens([sequences[i] for i in cached], [drafts[i] for i in cached]))
        if overlong:
            hidden_states.append(self._recompute_windows([sequences[i] for i in overlong]))
        # The hidden states are in slot order, and the logits must be in sequence order.
        sequence_indices = [i for i in cached + overlong for _ in range(1 + len(drafts[i]))]
        order = sorted(range(len(sequence_indices)), key=sequence_indices.__getitem__)
        return self.kernels.compute_logits(self.model.out_head, torch.cat(hidden_states)[None, order])[0]

    def _prefill_shared_prompts(self, prompts: list[Ids]) -> list[int] | None:
        """Run each distinct prompt once and return the parent indices, or None if that saves less than one step."""
        index_by_prompt = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        saved_tokens = sum(map(len, prompts)) - sum(map(len, index_by_prompt))
        if saved_tokens < STEP_COST_IN_PROMPT_TOKENS + len(prompts) or max(map(len, prompts)) > self.context_size:
            return None
        self.compute_logits(list(map(list, index_by_prompt)), None, [[] for _ in index_by_prompt])
        return [index_by_prompt[tuple(prompt)] for prompt in prompts]

    def _run_new_tokens(self, sequences: list[Ids], drafts: list[Ids]) -> Tensor:
        """Run the uncached tokens. Return the hidden states of each sequence's last token and of its draft."""
        new_ids: Ids = []
        output_indices: list[int] = []
        chunks = []
        for slot, (ids, draft) in enumerate(zip(sequences, drafts, strict=True)):
            start = count_common_prefix(ids[:-1], self.kv_cache.slot_ids[slot])
            self.kv_cache.slot_ids[slot] = ids + draft
            new_ids += ids[start:] + draft
            output_indices += range(len(new_ids) - len(draft) - 1, len(new_ids))
            chunks.append(range(start, len(ids) + len(draft)))
        if len(new_ids) == len(sequences):
            return self._run_step(new_ids, [chunk.start for chunk in chunks])
        attention = PrefillAttention(self.kv_cache, chunks, self.device)
        idx = self._to_tensor([new_ids])
        return self.run_model(idx, attention.positions, attention, self._to_tensor([output_indices]))

    def _run_step(self, ids: Ids, positions: list[int]) -> Tensor:
        idx, position_ids = self._to_tensor([ids, positions])[:, :, None]
        return self.run_model(idx, position_ids, StepAttention(self.kv_cache, position_ids, max(positions) + 1))

    def _recompute_windows(self, sequences: list[Ids]) -> Tensor:
        idx = self._to_tensor([ids[-self.context_size :] for ids in sequences])
        positions = torch.arange(self.context_size, device=self.device)
        return self.run_model(idx, positions, CausalAttention(), positions[-1:].expand(len(sequences), 1))

    def run_model(
        self, idx: Tensor, positions: Tensor, attention: AttentionFunction, output_indices: Tensor | None = None
    ) -> Tensor:
        ops = _DecodingOperations(self.kernels, attention)
        return self.model.compute_hidden_states(idx, positions, ops, output_indices).flatten(0, 1)

    def _to_tensor(self, values: list[list[int]]) -> Tensor:
        return torch.tensor(values, device=self.device)


class _DecodingOperations(Operations):
    """Combines the kernels, which live for a whole generation, with the attention object of one forward pass."""

    def __init__(self, kernels: Kernels, attention: AttentionFunction) -> None:
        self.kernels, self.attention = kernels, attention

    def apply_linear(self, layer: nn.Module, x: Tensor, activation: nn.Module | None = None) -> Tensor:
        return self.kernels.apply_linear(layer, x, activation)

    def apply_linear_group(self, layers: tuple[nn.Module, ...], x: Tensor) -> Sequence[Tensor]:
        return self.kernels.apply_linear_group(layers, x)

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        return self.attention(q, k, v)
