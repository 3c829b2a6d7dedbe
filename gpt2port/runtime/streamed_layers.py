"""Layers that read their weight from the checkpoint on every call, so that a model can be larger than memory."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from gpt2port import tensors


class StreamedEmbedding(nn.Module):
    def __init__(self, weight: tensors.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self.dtype, self.num_embeddings = weight, dtype, weight.shape[0]

    def forward(self, idx: Tensor) -> Tensor:
        ids, indices = idx.unique(return_inverse=True)
        rows = [self.weight.slice_axis(0, i, i + 1).to_numpy() for i in ids.tolist()]
        return torch.from_numpy(np.concatenate(rows)).to(self.dtype)[indices]


class StreamedLinear(nn.Module):
    def __init__(self, weight: tensors.Tensor, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, x: Tensor, outputs: slice = slice(None)) -> Tensor:
        """Return the features in `outputs`, and read only their rows of the weight."""
        weight = self.weight.slice_axis(0, *outputs.indices(self.weight.shape[0])[:2])
        blocks = (np.require(weight.view(region), requirements="W") for region in weight.iter_regions())
        y = torch.cat([F.linear(x, torch.from_numpy(block).to(x.dtype)) for block in blocks], dim=-1)
        return y if self.bias is None else y + self.bias[outputs]
