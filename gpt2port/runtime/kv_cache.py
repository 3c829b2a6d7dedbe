"""The KV cache, and the attention implementations that use it. `KVCache.allocate_kv_cache` allocates its memory.

The cache has one slot per sequence. A slot starts at position 0 and has no padding, so batching does not change how a
sequence is computed. An attention object serves one forward pass, in which each layer calls it once, in order.
"""

import abc

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from gpt2port.errors import ResourceError
from gpt2port.utils.arguments import format_option_name

QUERY_BLOCK_SIZE = 64


def count_common_prefix(a: list[int], b: list[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    return next(i for i in range(length) if a[i] != b[i])


class KVCache:
    def __init__(self, layer_count: int, slot_count: int, max_length: int) -> None:
        self.layer_count = layer_count
        self.max_length = max_length
        self.slot_ids: list[list[int]] = [[] for _ in range(slot_count)]  # the token ids cached in each slot
        # Keys and values, each [layer_count, slot_count, kv_head_count, max_length, head_dim].
        self.buffers: list[Tensor] = []

    def allocate_kv_cache(self, k: Tensor, v: Tensor) -> None:
        """Allocate the buffers with the head count, head_dim and dtype (which autocast may set) of `k` and `v`."""
        try:
            self.buffers = [self._allocate_buffer(k), self._allocate_buffer(v)]
        except MemoryError, RuntimeError, ValueError:  # ValueError: the size overflows in NumPy
            raise ResourceError(
                f"Out of memory for a KV cache of {len(self.slot_ids):,} sequences of {self.max_length:,} tokens.",
                "Lower {}, {} or {}.".format(*map(format_option_name, ("batch_size", "num_beams", "max_new_tokens"))),
            ) from None

    def _allocate_buffer(self, like: Tensor) -> Tensor:
        """Return zeros, because a NaN in uninitialized memory would propagate through the attention mask."""
        _, kv_head_count, _, head_dim = like.shape
        shape = (self.layer_count, len(self.slot_ids), kv_head_count, self.max_length, head_dim)
        if like.is_cpu and like.dtype == torch.float32:
            return torch.from_numpy(np.zeros(shape, np.float32))  # committed on first write, in huge pages
        return like.new_zeros(shape)

    def assign_slots(self, parent_slots: list[int]) -> list[int]:
        """Assign the first n slots to n sequences, where sequence i continues `parent_slots[i]`. Return their slots.

        A sequence keeps its parent's slot if possible. Otherwise it takes a slot that no sequence continues, and only
        the positions that differ are copied: beams share all but their last few tokens.
        """
        free_slots = set(range(len(parent_slots))) - set(parent_slots)
        slots: list[int] = []
        for parent_slot in parent_slots:
            if parent_slot < len(parent_slots) and parent_slot not in slots:
                slots.append(parent_slot)
                continue
            slot, ids = free_slots.pop(), self.slot_ids[parent_slot]
            differing = slice(count_common_prefix(ids, self.slot_ids[slot]), len(ids))
            for buffer in self.buffers:
                buffer[:, slot, :, differing] = buffer[:, parent_slot, :, differing]
            self.slot_ids[slot] = ids
            slots.append(slot)
        return slots


def _build_causal_mask(positions: Tensor, kv_len: int, dtype: torch.dtype) -> Tensor:
    """Return the additive mask [batch_size, 1, q_len, kv_len] for queries at `positions` [batch_size, q_len]."""
    is_future = torch.arange(kv_len, device=positions.device) > positions[:, None, :, None]
    return torch.zeros_like(is_future, dtype=dtype).masked_fill_(is_future, -torch.inf)


def _compute_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, is_causal: bool = False) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1])


def _concatenate_outputs(outputs: list[Tensor]) -> Tensor:
    """Concatenate along the sequence, with each token's heads contiguous, as the output projection reads them."""
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1).transpose(1, 2)


class CausalAttention:
    """Attention without a cache, for queries that are the last tokens of their sequence."""

    def __init__(self) -> None:
        self.masks: dict[tuple[int, int], Tensor] = {}

    def __call__(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if q.shape[2] <= QUERY_BLOCK_SIZE or not q.is_cpu:
            return self._compute_block(q, keys, values)
        # torch's CPU kernel also computes the masked half, so pass each block of queries only its visible keys.
        kv_len, outputs = keys.shape[2] - q.shape[2], []
        for queries in q.split(QUERY_BLOCK_SIZE, dim=2):
            kv_len += queries.shape[2]
            outputs.append(self._compute_block(queries, keys[:, :, :kv_len], values[:, :, :kv_len]))
        return _concatenate_outputs(outputs)

    def _compute_block(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        q_len, kv_len = q.shape[2], keys.shape[2]
        if q_len in (1, kv_len):
            return _compute_attention(q, keys, values, None, is_causal=q_len > 1)
        if (q_len, kv_len) not in self.masks:
            positions = torch.arange(kv_len - q_len, kv_len, device=q.device)[None]
            self.masks[q_len, kv_len] = _build_causal_mask(positions, kv_len, q.dtype)
        return _compute_attention(q, keys, values, self.masks[q_len, kv_len])


class CachedAttention(abc.ABC):
    """Writes each token's key and value to the cache at `slots` and `positions`, both [batch_size, seq_len]."""

    def __init__(self, kv_cache: KVCache, slots: Tensor, positions: Tensor) -> None:
        self.kv_cache, self.slots, self.positions = kv_cache, slots, positions
        self.remaining_layers: list[tuple[Tensor, ...]] = []

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _, kv_head_count, _, head_dim = k.shape
        if not self.remaining_layers:
            if not self.kv_cache.buffers:
                self.kv_cache.allocate_kv_cache(k, v)
            self.remaining_layers = list(zip(*self.kv_cache.buffers, strict=True))
            # Viewed as [-1, head_dim], a layer's buffer has one row per slot, head and position.
            head_indices = torch.arange(kv_head_count, device=k.device)[:, None]
            self.row_offsets = (self.slots[:, None] * kv_head_count + head_indices) * self.kv_cache.max_length
            self.write_rows = self.row_offsets + self.positions[:, None]
        keys, values = self.remaining_layers.pop(0)
        keys.view(-1, head_dim).index_put_((self.write_rows,), k)
        values.view(-1, v.shape[3]).index_put_((self.write_rows,), v)
        return self.attend_to_cache(q, keys, values)

    @abc.abstractmethod
    def attend_to_cache(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Compute attention, where `keys` and `values` are one layer's entire buffers."""


class PrefillAttention(CachedAttention):
    """Attention for several new tokens per slot: a prompt, or a token and its draft.

    `chunks[slot]` has their positions. The chunks are concatenated into a batch of size 1, without padding.
    """

    def __init__(self, kv_cache: KVCache, chunks: list[range], device: torch.device) -> None:
        indices = [(slot, position) for slot, chunk in enumerate(chunks) for position in chunk]
        slots, positions = torch.tensor(indices, device=device).t()[:, None]
        super().__init__(kv_cache, slots, positions)
        self.chunks = chunks
        self.causal = CausalAttention()

    def attend_to_cache(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        queries = q.split([len(chunk) for chunk in self.chunks], dim=2)
        outputs = [
            self.causal(queries[slot], keys[slot : slot + 1, :, : chunk.stop], values[slot : slot + 1, :, : chunk.stop])
            for slot, chunk in enumerate(self.chunks)
        ]
        return _concatenate_outputs(outputs)


class StepAttention(CachedAttention):
    """Attention for one new token per slot, at `positions` [batch_size, 1], all below `kv_len`.

    It reads no tensor value on the host, so a CUDA graph can capture it.
    """

    def __init__(self, kv_cache: KVCache, positions: Tensor, kv_len: int) -> None:
        super().__init__(kv_cache, torch.arange(len(positions), device=positions.device)[:, None], positions)
        self.kv_len = kv_len
        self.mask: Tensor | None = None
        self.read_rows: Tensor | None = None

    def attend_to_cache(self, q: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        batch_size, head_count, _, head_dim = q.shape
        if self.mask is None:
            self.mask = _build_causal_mask(self.positions, self.kv_len, q.dtype)
        keys = keys[:batch_size, :, : self.kv_len]
        if not q.is_cpu or q.dtype != torch.float32:
            return _compute_attention(q, keys, values[:batch_size, :, : self.kv_len], self.mask)

        group_size = head_count // keys.shape[1]  # query heads per KV head
        if self.read_rows is None:
            row_offsets = self.row_offsets.repeat_interleave(group_size)
            self.read_rows = row_offsets[:, None] + torch.arange(self.kv_len, device=q.device)
        scores = torch.bmm(keys.flatten(0, 1), q.reshape(-1, group_size, head_dim).mT).mT
        scores = torch.add(self.mask, scores.reshape(batch_size, head_count, 1, -1), alpha=head_dim**-0.5)
        weights = scores.softmax(dim=-1).view(-1, self.kv_len)
        # embedding_bag computes a weighted sum of rows. For one query, it is twice as fast as BLAS.
        output = F.embedding_bag(self.read_rows, values.flatten(0, 2), mode="sum", per_sample_weights=weights)
        return output.view(batch_size, head_count, 1, -1)
