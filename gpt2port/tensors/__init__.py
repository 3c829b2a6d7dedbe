"""Lazy tensors. The shape and dtype are known immediately; values are read on demand, one region at a time."""

from gpt2port.tensors.lazy import ComputedTensor, InMemoryTensor, MetaTensor, Tensor, concatenate, zeros
from gpt2port.tensors.parallel import map_in_parallel
from gpt2port.tensors.stored import Checksum, File, StoredTensor

__all__ = [
    "Checksum",
    "ComputedTensor",
    "File",
    "InMemoryTensor",
    "MetaTensor",
    "StoredTensor",
    "Tensor",
    "concatenate",
    "map_in_parallel",
    "zeros",
]
