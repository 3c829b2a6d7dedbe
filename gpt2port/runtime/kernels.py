"""Matmul kernels for decoding on x86 CPUs, where torch's default can take two or three times as long.

A decoding step multiplies a few rows by every weight, so it is bound by memory bandwidth. Kernels live for one call of
`generate`, since a packed copy of the weights would become stale during training.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt2port.runtime.linear import can_use_onednn, has_original_forward
from gpt2port.runtime.model import Operations
from gpt2port.runtime.streamed_layers import StreamedLinear
from gpt2port.utils.torch_private import (
    apply_onednn_linear,
    apply_onednn_linear_add,
    has_bfloat16_instructions,
    pack_onednn_weight,
)

type Kernel = Callable[[Tensor], Tensor]

# The largest input row counts at which these methods were the fastest on unpacked weights.
MAX_SLICED_ROWS = 4
MAX_SWAPPED_ROWS = 64

# Packing costs about ten steps. It saves up to a quarter of a float32 step with several rows, and half in bfloat16.
MIN_PACKING_ROWS = 3
MIN_PACKING_STEPS = 48
MIN_HALF_PRECISION_PACKING_STEPS = 24
MAX_PACKED_BYTES = 2 * 2**30


def should_pack_weights(row_count: int, step_count: int, is_float32: bool) -> bool:
    if not is_float32:
        return step_count >= MIN_HALF_PRECISION_PACKING_STEPS
    return row_count >= MIN_PACKING_ROWS and step_count >= MIN_PACKING_STEPS


class Kernels(Operations):
    """Selects and caches the fastest kernel for each linear layer. A wrapped or quantized layer is called normally."""

    def __init__(self, pack: bool = False, n_tokens: int | None = None) -> None:
        self.n_tokens = n_tokens  # ids from here on are vocabulary padding
        self.layer_kernels: dict[nn.Module, Kernel | None] = {}
        self.group_kernels: dict[tuple[nn.Module, ...], Callable[[Tensor], Sequence[Tensor]] | None] = {}
        self.lm_head_kernel: Kernel | None = None
        self.packing_budget = MAX_PACKED_BYTES if pack else 0

    def apply_linear(self, layer: nn.Module, x: Tensor, activation: nn.Module | None = None) -> Tensor:
        if activation is not None and not isinstance(activation, nn.GELU):  # only GELU is fused with the matmul
            return activation(self.apply_linear(layer, x))
        if layer not in self.layer_kernels:
            self.layer_kernels[layer] = self._build_layer_kernel(layer, activation)
        kernel = self.layer_kernels[layer]
        return kernel(x) if kernel else super().apply_linear(layer, x, activation)

    def apply_linear_group(self, layers: tuple[nn.Module, ...], x: Tensor) -> Sequence[Tensor]:
        if layers not in self.group_kernels:
            self.group_kernels[layers] = self._build_group_kernel(layers)
        kernel = self.group_kernels[layers]
        return kernel(x) if kernel else super().apply_linear_group(layers, x)

    def compute_logits(self, lm_head: nn.Module, x: Tensor) -> Tensor:
        """Return float32 logits even in half precision: GPT-2's are near -100, where bfloat16 has a spacing of 0.5."""
        if self.lm_head_kernel is None:
            self.lm_head_kernel = self._build_lm_head_kernel(lm_head)
        return self.lm_head_kernel(x)

    def _build_layer_kernel(self, layer: nn.Module, activation: nn.Module | None) -> Kernel | None:
        if not _is_onednn_linear(layer) or not (activation is None or has_original_forward(activation, nn.GELU)):
            return None
        gelu = None if activation is None else str(activation.approximate)
        return self._build_packed_kernel([layer], gelu) or UnpackedLinear(*_get_weight_and_bias(layer), gelu)

    def _build_group_kernel(self, layers: Sequence[nn.Module]) -> Callable[[Tensor], Sequence[Tensor]] | None:
        if not all(map(_is_onednn_linear, layers)) or not (fused_kernel := self._build_packed_kernel(layers)):
            return None
        output_sizes = [len(_get_weight_and_bias(layer)[0]) for layer in layers]
        return lambda x: fused_kernel(x).split_with_sizes(output_sizes, dim=-1)

    def _build_lm_head_kernel(self, lm_head: nn.Module) -> Kernel:
        if not (_is_plain_linear(lm_head) and lm_head.weight.dtype in (torch.bfloat16, torch.float16)):
            return functools.partial(self.apply_linear, lm_head)
        weight, bias = _get_weight_and_bias(lm_head)
        if _is_onednn_linear(lm_head):
            # The zero rows of vocabulary padding would be the top tokens, since real logits are far below 0.
            unpadded = weight[: self.n_tokens]
            kernel = Bfloat16LMHead(unpadded, bias[: len(unpadded)], self._pack_weights([unpadded]))
            padding = len(weight) - len(unpadded)
            return (lambda x: F.pad(kernel(x), (0, padding), value=-math.inf)) if padding else kernel
        weight, bias = weight.float(), bias.float()
        return lambda x: F.linear(x.float(), weight, bias)

    def _build_packed_kernel(self, layers: Sequence[nn.Module], gelu: str | None = None) -> Kernel | None:
        weights, biases = zip(*map(_get_weight_and_bias, layers), strict=True)
        if (packed := self._pack_weights(weights)) is None:
            return None
        return functools.partial(apply_onednn_linear, weight=packed, bias=torch.cat(biases), gelu=gelu)

    def _pack_weights(self, weights: Sequence[Tensor]) -> Tensor | None:
        """Return the concatenated `weights` in oneDNN's memory format, or None if they exceed the packing budget."""
        byte_count = sum(weight.nbytes for weight in weights)
        if byte_count > self.packing_budget:
            return None
        self.packing_budget -= byte_count
        return pack_onednn_weight(torch.cat(list(weights)) if len(weights) > 1 else weights[0], MIN_PACKING_ROWS)


def apply_linear_slice(layer: nn.Module, x: Tensor, outputs: slice) -> Tensor:
    """Return `layer(x)[..., outputs]` without computing the other outputs."""
    if isinstance(layer, StreamedLinear):
        return layer(x, outputs)
    weight, bias = (tensor[outputs] for tensor in _get_weight_and_bias(layer))
    return UnpackedLinear(weight, bias, None)(x) if _is_onednn_linear(layer) else F.linear(x, weight, bias)


def _get_weight_and_bias(layer: nn.Module) -> tuple[Tensor, Tensor]:
    assert isinstance(layer, nn.Linear)
    weight = layer.weight.detach()
    return weight, weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.detach()


def _is_plain_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    is_linear = isinstance(layer, nn.Linear) and has_original_forward(layer, nn.Linear)
    return is_linear and type(layer.weight) in (nn.Parameter, Tensor)


def _is_onednn_linear(layer: nn.Module) -> bool:
    return (
        _is_plain_linear(layer)
        and (weight := layer.weight).is_cpu
        and weight.is_contiguous()
        and not torch.is_autocast_enabled("cpu")
        and can_use_onednn()
        and (weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bfloat16_instructions()))
    )


class UnpackedLinear:
    """A linear layer and an optional GELU, computed without copying the weight."""

    def __init__(self, weight: Tensor, bias: Tensor, gelu: str | None) -> None:
        self.weight, self.bias, self.gelu = weight, bias, gelu
        self.out_features, self.in_features = weight.shape
        self.slice_count = _choose_slice_count(self.out_features, torch.get_num_threads())
        if self.slice_count:
            self.sliced_weight = weight.view(self.slice_count, -1, self.in_features)
            self.sliced_bias = bias.view(self.slice_count, -1, 1)

    def __call__(self, x: Tensor) -> Tensor:
        if self.weight.dtype != torch.float32:  # slicing and swapping are faster only in float32
            return apply_onednn_linear(x, self.weight, self.bias, self.gelu)
        batch_size, seq_len, _ = x.shape
        row_count = batch_size * seq_len
        x = x.contiguous()
        if row_count <= MAX_SLICED_ROWS and has_mkl_on_intel():
            # On a two-core Xeon, MKL took half the time of the sliced method for one row.
            y = F.linear(x, self.weight, self.bias)
        elif row_count <= MAX_SLICED_ROWS and self.slice_count:
            # BLAS may run a matmul with so few rows on one core, but it parallelizes a batched matmul.
            columns = x.as_strided((self.slice_count, self.in_features, row_count), (0, 1, self.in_features))
            y = torch.baddbmm(self.sliced_bias, self.sliced_weight, columns)
            y = y.as_strided((batch_size, seq_len, self.out_features), (seq_len, 1, row_count)).contiguous()
        elif 2 < row_count <= MAX_SWAPPED_ROWS:
            # oneDNN repacks its second operand on every call, so swap the operands to make that the small one.
            y = apply_onednn_linear(self.weight, x.view(row_count, -1), None)
            y = y.t().contiguous().add_(self.bias).view(batch_size, seq_len, -1)
        else:
            return apply_onednn_linear(x, self.weight, self.bias, self.gelu)
        return F.gelu(y, approximate=self.gelu) if self.gelu else y


class Bfloat16LMHead:
    """Computes float32 logits from bfloat16 weights, without reading a float32 copy of them for every token.

    oneDNN accumulates in float32 and rounds only the result, with a relative error of up to 1/256. So an offset near
    the maximum logit is subtracted before rounding and added back afterwards. The top logits are then recomputed.
    """

    SAMPLED_ROW_COUNT = 128  # the offset is the maximum logit of this many rows
    EXACT_LOGIT_COUNT = 32

    def __init__(self, weight: Tensor, bias: Tensor, packed_weight: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self.onednn_weight = weight if packed_weight is None else packed_weight
        stride = max(1, len(weight) // self.SAMPLED_ROW_COUNT)
        self.sampled_rows = weight[::stride].float(), bias[::stride].float()

    def __call__(self, x: Tensor) -> Tensor:
        float_x = x.float()
        offset = F.linear(float_x, *self.sampled_rows).amax(dim=-1, keepdim=True).bfloat16()
        addend = (-offset).expand(-1, -1, len(self.weight)).contiguous()
        logits = apply_onednn_linear_add(x, self.onednn_weight, self.bias, addend).float().add_(offset.float())

        top_ids = logits.topk(min(self.EXACT_LOGIT_COUNT, len(self.weight)), sorted=False).indices
        exact_logits = (self.weight[top_ids].float() @ float_x[..., None])[..., 0] + self.bias[top_ids]
        return logits.scatter_(-1, top_ids, exact_logits)


@functools.cache
def has_mkl_on_intel() -> bool:
    return torch.backends.mkl.is_available() and "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))


def _choose_slice_count(out_features: int, thread_count: int) -> int | None:
    """Return a divisor of `out_features` that balances the threads to within 10%, or None."""
    for count in range(thread_count, 32 * thread_count):
        if out_features % count == 0 and math.ceil(count / thread_count) * thread_count <= 1.1 * count:
            return count
    return None
