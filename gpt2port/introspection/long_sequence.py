"""Detects a difference from GPT-2 that the probe's 7 tokens do not show, such as a sliding window."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.embedding import measure_crop_length
from gpt2port.introspection.equivalent import EquivalentModel
from gpt2port.introspection.execution import run_model
from gpt2port.introspection.findings import Finding
from gpt2port.introspection.logit_comparison import LogitComparator
from gpt2port.introspection.measurement import ProbeResult
from gpt2port.introspection.probe_weights import build_probe_weights
from gpt2port.introspection.stage_variants import ActivationVariant
from gpt2port.introspection.trace import Trace
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import MLP_OUT, POSITION_EMBEDDING, WEIGHT, build_layer_path, get_role, split_layer_index
from gpt2port.tensors import ComputedTensor, Tensor
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.torch_bridge import from_torch, get_dtype_name

_MAX_TOKEN_PARAMETER_PRODUCT = 1e10  # bounds the cost of one forward pass
_MIN_SPARSE_SIZE = 1 << 14  # elements; a smaller matrix is faster to multiply than to trim
_MIN_LENGTH = 80  # tokens, in a large model
# A config has one GELU form. An MLP with the other form is scaled by this, which puts that difference below the
# tolerance, and leaves a real fault above it. Mixed default epsilons are below the tolerance already.
_MIXED_GELU_SCALE = 0.01


def get_cheap_length(checkpoint: Checkpoint) -> int:
    """Return the most tokens that are cheap to run repeatedly, or on dense weights."""
    parameter_count = sum(tensor.size for tensor in checkpoint.variables.values())
    return min(checkpoint.config.n_ctx, max(_MIN_LENGTH, int(_MAX_TOKEN_PARAMETER_PRODUCT / parameter_count)))


def _trim_zeros[M: (Array, torch.Tensor)](matrix: M) -> M:
    """Return `matrix` without its trailing rows and columns of zeros, which are most of a probe matrix."""
    for _ in range(2):
        matrix = matrix[: np.flatnonzero(matrix.any(1).tolist()).max(initial=0) + 1].T
    return matrix


class _SparseTrace(Trace):
    """Skips the zeros in the model's matrix products, and records nothing. It also disables torch's fused layers."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        match getattr(func, "__name__", "").strip("_"), args, kwargs or None:
            case "linear", (x, weight, *bias), None if weight.dim() == 2:
                matrix, bias = weight.T, next(iter(bias), None)
            case "addmm", (bias, x, matrix), None if func is torch.addmm:
                pass
            case "matmul", (x, matrix), None if matrix.dim() == 2:
                bias = None
            case _:
                return func(*args, **kwargs or {})
        if matrix.numel() < _MIN_SPARSE_SIZE:
            return func(*args)
        if (block := _trim_zeros(matrix)).shape[1] == matrix.shape[1]:
            return functional.linear(x[..., : len(block)], block.T, bias)
        shape = (*x.shape[:-1], matrix.shape[1])  # NumPy's zeros take no time or memory until they are written
        product = torch.from_numpy(np.zeros(shape, get_dtype_name(x.dtype))).to(x.device)
        product[..., : block.shape[1]] = x[..., : len(block)] @ block
        return product if bias is None else product.add_(bias)


class _SparseMatrix(np.ndarray):
    """Skips the zeros in the reference's `x @ matrix`."""

    def __rmatmul__(self, x: Any) -> Any:
        block = _trim_zeros(np.asarray(self))
        product = np.zeros((len(x), self.shape[1]), x.dtype)
        np.matmul(x[:, : len(block)], block, out=product[:, : block.shape[1]])
        return product


def _wrap_sparse_matrix(matrix: Tensor) -> Tensor:
    return ComputedTensor(matrix.shape, matrix.dtype, lambda region: matrix.view(region).view(_SparseMatrix))


def find_long_sequence_faults(model: BaseModelView, probe_result: ProbeResult, checkpoint: Checkpoint) -> list[Finding]:
    """Compare a model that passed the probe with the reference, over the context that it shares with `checkpoint`.

    It runs on probe weights, since a float32 copy of the checkpoint's would double the memory that loading needs.
    """
    equivalent, binding = EquivalentModel(probe_result), probe_result.binding
    plain = equivalent.probe_result
    n_ctx = min(checkpoint.config.n_ctx, plain.config.n_ctx or checkpoint.config.n_ctx)
    weights, tensors = build_probe_weights(model, binding, plain.config, long_length=n_ctx)
    for stage, form in plain.steps:
        if isinstance(form, ActivationVariant) and form.name != plain.config.activation:
            for name in binding.slots[build_layer_path(split_layer_index(stage)[0] or 0, MLP_OUT, WEIGHT)].names:
                weights[name] = weights[name] * _MIXED_GELU_SCALE
                tensors[name] = from_torch(weights[name])
    variables = {POSITION_EMBEDDING: checkpoint.variables[POSITION_EMBEDDING]}
    for name, tensor in equivalent.to_standard_variables(binding.read_variables(tensors)).items():
        is_sparse = get_role(name).is_layer_matrix and tensor.size >= _MIN_SPARSE_SIZE
        variables[name] = _wrap_sparse_matrix(tensor) if is_sparse else tensor
    expected = replace(checkpoint, variables=variables, model_config=replace(plain.config, n_ctx=n_ctx))

    run_sparse = partial(run_model, model, weights, trace=_SparseTrace())
    crop_length = measure_crop_length(model, binding, weights, n_ctx)
    comparator = LogitComparator(model, plain, expected, run_sparse, crop_length, tensors, plain.find_output_fault())

    def find_mismatch(length: int) -> list[int] | None:
        errors = comparator.compare_logits(length, partial(comparator.build_sequences, min_token_count=length))[-1]
        return None if errors.logit_diff.is_within_tolerance else errors.ids

    if not (ids := find_mismatch(n_ctx)):
        return []
    # Locating a difference takes many forward passes, so a shorter sequence is preferred if it shows one too.
    if (short_length := get_cheap_length(checkpoint)) < n_ctx:
        ids = find_mismatch(short_length) or ids
    finding, details = comparator.locate_difference(ids)
    advice = "; ".join([f"Its logits match on a short text, but not on one of {len(ids)} tokens", *details])
    return [replace(finding, advice=f"{advice}.")]
