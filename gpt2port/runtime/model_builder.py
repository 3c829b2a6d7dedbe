"""Builds the bundled model from a checkpoint."""

from dataclasses import asdict
from typing import Any

import torch
from torch import nn

from gpt2port.export.planner import parse_float_dtype, plan_slots
from gpt2port.mapping import load_table
from gpt2port.mapping.slots import Slot, build_slots
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import DEFAULT_DROPOUT, DROPOUT_KEYS
from gpt2port.model.gptmodel_config import GPTModelConfig
from gpt2port.model.schema import LM_HEAD_BIAS, TOKEN_EMBEDDING, has_qkv_bias
from gpt2port.runtime.model import GPTModel
from gpt2port.runtime.streamed_layers import StreamedEmbedding, StreamedLinear
from gpt2port.source_metadata import SourceMetadata, set_source_metadata
from gpt2port.tensors import Tensor
from gpt2port.tensors.torch_bridge import CPU, Device, materialize_tensors, use_full_precision

# 774M fits in float32. Reading a matrix from its file takes several times as long as multiplying by it.
MAX_RESIDENT_BYTES = 4 << 30


def build_model_cfg(checkpoint: Checkpoint) -> dict[str, Any]:
    dropout_rates: dict[str, Any] = dict.fromkeys(DROPOUT_KEYS, DEFAULT_DROPOUT)
    dropout_rates |= checkpoint.settings.get_dropout_rates()
    return GPTModelConfig(
        **asdict(checkpoint.config),
        **dropout_rates,
        qkv_bias=has_qkv_bias(checkpoint.variables),
        head_bias=checkpoint.config.is_classifier or LM_HEAD_BIAS in checkpoint.variables,
        tie_head=checkpoint.is_tied,
        n_tokens=min(checkpoint.n_tokens, checkpoint.config.n_vocab),
    ).to_cfg()


def build_meta_model(cfg: dict[str, Any]) -> GPTModel:
    with torch.device("meta"):
        return GPTModel(cfg).eval()


def get_parameter_slots(checkpoint: Checkpoint) -> dict[str, Slot]:
    """Return the slot that maps each variable to GPTModel's parameters."""
    return build_slots(load_table("gptmodel-kv"), checkpoint.sizes)


def build_model(
    checkpoint: Checkpoint, device: Device = "cpu", dtype: object = "float32", cfg: dict[str, Any] | None = None
) -> GPTModel:
    """Return the model in eval mode, with a copy of every weight, so the file may change afterwards.

    `dtype=None` keeps the stored dtype. `cfg` may change dropout and the head.
    """
    model = build_meta_model(cfg or build_model_cfg(checkpoint))
    tensors = _plan_parameters(model, checkpoint, parse_float_dtype(dtype))
    model.load_state_dict(materialize_tensors(tensors, device), assign=True)
    set_source_metadata(model, SourceMetadata.from_checkpoint(checkpoint))
    return model


@use_full_precision(CPU)
def build_inference_model(checkpoint: Checkpoint, dtype: torch.dtype = torch.float32) -> GPTModel:
    """Return a CPU model that holds at most MAX_RESIDENT_BYTES of matrices, and streams the rest from `checkpoint`."""
    model = build_meta_model(build_model_cfg(checkpoint))
    tensors = _plan_parameters(model, checkpoint, "float32")
    budget = MAX_RESIDENT_BYTES // dtype.itemsize  # in elements
    if sum(tensor.size for tensor in tensors.values()) > budget:
        tensors.setdefault("out_head.weight", tensors["tok_emb.weight"])
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Embedding):  # a pass reads only a few of its rows
                model.set_submodule(name, StreamedEmbedding(tensors.pop(f"{name}.weight"), dtype))
            elif isinstance(module, nn.Linear) and (budget := budget - module.weight.numel()) < 0:
                model.set_submodule(name, StreamedLinear(tensors.pop(f"{name}.weight"), module.bias))
    model.load_state_dict(materialize_tensors(tensors, "cpu"), assign=True)
    return model.to(dtype)


def _plan_parameters(model: GPTModel, checkpoint: Checkpoint, dtype: str | None) -> dict[str, Tensor]:
    """Return the lazy value of each parameter, except a tied LM head."""
    parameters = dict(model.named_parameters())
    slots = get_parameter_slots(checkpoint)
    slots = {name: slot.to_required() for name, slot in slots.items() if slot.names[0] in parameters}
    return plan_slots(checkpoint, slots, dtype or checkpoint.variables[TOKEN_EMBEDDING].dtype).tensors
