"""GPT-2, with the module paths and the state dict of the class in *Build a Large Language Model*.

Pickled models refer to this module's path, its nn.Module classes and their attributes, so none of them can be renamed.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt2port.errors import InvalidOptionError, LayoutMismatchError
from gpt2port.model.gptmodel_config import GPTModelConfig
from gpt2port.runtime.linear import call_module
from gpt2port.utils.torch_private import StateDictEditor

INIT_STD = 0.02
_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": functools.partial(nn.GELU, approximate="tanh"),
    "exact": nn.GELU,
    "relu": nn.ReLU,
    "silu": nn.SiLU,
}


class Operations:
    """The linear layers and attention of a forward pass. Decoding and calibration pass subclasses to the same model."""

    def apply_linear(self, layer: nn.Module, x: Tensor, activation: nn.Module | None = None) -> Tensor:
        y = call_module(layer, x)
        return y if activation is None else activation(y)

    def apply_linear_group(self, layers: tuple[nn.Module, ...], x: Tensor) -> Sequence[Tensor]:
        """Apply each of `layers` to `x`. A subclass may fuse them into one matmul."""
        return [self.apply_linear(layer, x) for layer in layers]

    def compute_attention(self, q: Tensor, k: Tensor, v: Tensor, dropout: float) -> Tensor:
        """Compute causal attention on [batch_size, head_count, seq_len, head_dim]. `k` and `v` may have fewer heads."""
        is_grouped = bool(q.shape[1] != k.shape[1])  # a size is a Tensor under torch.jit.trace
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=is_grouped)


DEFAULT_OPS = Operations()


def _init_weight(row_count: int, column_count: int, std: float = INIT_STD) -> nn.Parameter:
    weight = torch.empty(row_count, column_count)
    # On the meta device, `normal_` would import the compiler, which takes over a second.
    return nn.Parameter(weight if weight.is_meta else weight.normal_(std=std))


class _UninitializedLinear(nn.Linear):
    def reset_parameters(self) -> None:
        """Skip torch's initialization, whose import of sympy is slow, even on the meta device."""


def _build_linear(weight: nn.Parameter, bias: bool = True) -> nn.Linear:
    """Return a layer whose type is exactly nn.Linear, as LoRA and quantization libraries require."""
    layer: nn.Linear = _UninitializedLinear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.__class__ = nn.Linear
    layer.weight = weight
    if bias:
        layer.bias = nn.Parameter(torch.zeros(weight.shape[0]))
    return layer


def _get_residual_std(config: GPTModelConfig) -> float:
    """Return the std that keeps the residual stream, to which each block adds twice, from growing with depth."""
    return INIT_STD / math.sqrt(2 * config.n_layer)


class LayerNorm(nn.Module):
    def __init__(self, config: GPTModelConfig) -> None:
        super().__init__()
        self.eps = config.epsilon
        self.scale = nn.Parameter(torch.ones(config.n_embd))
        self.shift = nn.Parameter(torch.zeros(config.n_embd))

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.scale, self.shift, self.eps)


class Attention(StateDictEditor):
    query_factor = 1.0  # this layer's attention scale, divided by the 1 / sqrt(head_dim) that every kernel applies

    def __init__(self, config: GPTModelConfig, layer_index: int) -> None:
        super().__init__()
        hidden_size = config.n_embd
        if config.attention_scales:
            self.query_factor = config.attention_scales[layer_index] * math.sqrt(hidden_size / config.n_head)
        self.num_heads = config.n_head
        self.context_length = config.n_ctx
        self.W_query = _build_linear(_init_weight(hidden_size, hidden_size), config.qkv_bias)
        self.W_key = _build_linear(_init_weight(hidden_size, hidden_size), config.qkv_bias)
        self.W_value = _build_linear(_init_weight(hidden_size, hidden_size), config.qkv_bias)
        self.out_proj = _build_linear(_init_weight(hidden_size, hidden_size, _get_residual_std(config)))
        self.dropout = nn.Dropout(config.drop_att)

    def forward(self, x: Tensor, ops: Operations = DEFAULT_OPS) -> Tensor:
        batch_size, seq_len, _ = x.shape
        q, k, v = ops.apply_linear_group((self.W_query, self.W_key, self.W_value), x)
        kv_head_count = self.num_heads * k.shape[-1] // q.shape[-1]
        q = q.view(batch_size, seq_len, self.num_heads, -1).transpose(1, 2)
        k = k.view(batch_size, seq_len, kv_head_count, -1).transpose(1, 2)
        v = v.view(batch_size, seq_len, kv_head_count, -1).transpose(1, 2)
        if self.query_factor != 1:
            q = q * self.query_factor
        heads = ops.compute_attention(q, k, v, self.dropout.p if self.dropout.training else 0.0)
        return ops.apply_linear(self.out_proj, heads.transpose(1, 2).flatten(2))

    @property
    def mask(self) -> Tensor:
        """The book's causal mask buffer, which only state dicts need."""
        mask = torch.empty(self.context_length, self.context_length, device=next(self.parameters()).device)
        return mask if mask.is_meta else mask.fill_(1).triu_(1)

    def edit_before_save(self, state_dict: dict[str, Any], prefix: str) -> None:
        # A new tensor for each layer: safetensors rejects tensors that share memory.
        state_dict[prefix + "mask"] = self.mask

    def edit_before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        state_dict.pop(prefix + "mask", None)


class FeedForward(nn.Module):
    def __init__(self, config: GPTModelConfig) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _build_linear(_init_weight(config.n_inner, config.n_embd)),
            _ACTIVATIONS[config.activation](),
            _build_linear(_init_weight(config.n_embd, config.n_inner, _get_residual_std(config))),
        )

    def forward(self, x: Tensor, ops: Operations = DEFAULT_OPS) -> Tensor:
        if ops is DEFAULT_OPS:
            return call_module(self.layers, x)
        up_proj, activation, down_proj = self.layers
        return ops.apply_linear(down_proj, ops.apply_linear(up_proj, x, activation))


class Block(nn.Module):
    def __init__(self, config: GPTModelConfig, layer_index: int) -> None:
        super().__init__()
        self.att = Attention(config, layer_index)
        self.ff = FeedForward(config)
        self.norm1 = LayerNorm(config)
        self.norm2 = LayerNorm(config)
        self.drop_resid = nn.Dropout(config.drop_ff)

    def forward(self, x: Tensor, ops: Operations = DEFAULT_OPS, output_indices: Tensor | None = None) -> Tensor:
        """Return the hidden states of all tokens, or of those at `output_indices` [batch_size, count]."""
        extra_args = () if ops is DEFAULT_OPS else (ops,)  # a user's replacement for a submodule takes only x
        x = x + self.drop_resid(self.att(self.norm1(x), *extra_args))
        if output_indices is not None:
            x = x.gather(1, output_indices[:, :, None].expand(-1, -1, x.shape[2]))
        return x + self.drop_resid(self.ff(self.norm2(x), *extra_args))


class GPTModel(StateDictEditor):
    """Maps ids [batch_size, seq_len] to logits [batch_size, seq_len, vocab_size or num_classes]."""

    def __init__(self, cfg: Mapping[str, Any]) -> None:
        super().__init__()
        config = GPTModelConfig.from_cfg(cfg)
        self.cfg = dict(cfg)
        self.tok_emb = nn.Embedding.from_pretrained(_init_weight(config.n_vocab, config.n_embd), freeze=False)
        self.pos_emb = nn.Embedding.from_pretrained(_init_weight(config.n_ctx, config.n_embd), freeze=False)
        self.drop_emb = nn.Dropout(config.drop_emb)
        self.trf_blocks = nn.Sequential(*(Block(config, layer_index) for layer_index in range(config.n_layer)))
        self.final_norm = LayerNorm(config)
        lm_head_weight = self.tok_emb.weight if config.tie_head else _init_weight(config.n_out, config.n_embd)
        assert isinstance(lm_head_weight, nn.Parameter)
        self.out_head = _build_linear(lm_head_weight, config.head_bias)

    def forward(self, idx: Tensor) -> Tensor:
        if idx.dim() != 2 or not 0 < idx.shape[1] <= self.pos_emb.num_embeddings:
            raise InvalidOptionError(
                f"idx has shape {list(idx.shape)}.",
                f"Give [batch, time], with time from 1 to context_length={self.pos_emb.num_embeddings}.",
            )
        positions = torch.arange(idx.shape[1], device=idx.device)
        return call_module(self.out_head, self.compute_hidden_states(idx, positions))

    def embed_tokens(self, idx: Tensor, positions: Tensor) -> Tensor:
        return self.drop_emb(self.tok_emb(idx) + self.pos_emb(positions))

    def compute_hidden_states(
        self, idx: Tensor, positions: Tensor, ops: Operations = DEFAULT_OPS, output_indices: Tensor | None = None
    ) -> Tensor:
        """Return the LM head's input for all tokens, or for those at `output_indices` [batch_size, count]."""
        x = self.embed_tokens(idx, positions)
        if ops is DEFAULT_OPS and output_indices is None:
            return self.final_norm(self.trf_blocks(x))
        *blocks, last_block = self.trf_blocks
        for block in blocks:
            x = block(x, ops)
        return self.final_norm(last_block(x, ops, output_indices))  # tokens are independent after the last attention

    def edit_before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Keep a tied LM head tied: `assign=True` would create a separate parameter for each of its two keys."""
        embedding_key, lm_head_key = prefix + "tok_emb.weight", prefix + "out_head.weight"
        if getattr(self.out_head, "weight", None) is self.tok_emb.weight and embedding_key in state_dict:
            embedding = state_dict[embedding_key]
            lm_head = state_dict.get(lm_head_key, embedding)
            if lm_head.data_ptr() != embedding.data_ptr() and not torch.equal(lm_head, embedding):
                raise LayoutMismatchError(
                    "out_head.weight differs from tok_emb.weight, but this model ties them.",
                    'Build it with cfg["tie_head"] = False.',
                )
            state_dict[embedding_key] = state_dict[lm_head_key] = nn.Parameter(embedding.detach())
