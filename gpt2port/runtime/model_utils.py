"""Helpers for a model of any class: GPTModel, the book's, transformers', nanoGPT's or a user's own."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gpt2port.errors import InvalidOptionError
from gpt2port.utils.torch_private import unwrap_compiled_module


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside any nesting of `torch.compile`, DataParallel and DistributedDataParallel."""
    return _list_wrapper_chain(model)[-1]


def get_ddp_process_group(model: nn.Module) -> Any:
    """Return the process group of the innermost DistributedDataParallel wrapper, or None."""
    ddps = [module for module in _list_wrapper_chain(model) if isinstance(module, nn.parallel.DistributedDataParallel)]
    return ddps[-1].process_group if ddps else None


def _list_wrapper_chain(model: nn.Module) -> list[nn.Module]:
    if not isinstance(model, nn.Module):
        raise InvalidOptionError(
            f"model is a {type(model).__name__}: {model!r:.60} is not a torch.nn.Module.",
            "Give an instance of your model's class, or the result of gpt2port.load('124M').",
        )
    is_parallel = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
    inner = model.get_submodule("module") if is_parallel else unwrap_compiled_module(model)
    return [model] if inner is None else [model, *_list_wrapper_chain(inner)]


def extract_logits(output: Any, batch_size: int | None = None) -> Tensor | None:
    """Return the logits in a model's `output`: a tensor, a tuple, a dict, or an object with `.logits`.

    Unless an entry is named "logits", take the first tensor with at least two dimensions, since a loss may come first.
    With `batch_size`, accept only [batch_size, seq_len, vocab_size], and only the "logits" key of a dict. Decoding
    cannot verify the result, and would otherwise accept a `last_hidden_state`.
    """
    if (logits := getattr(output, "logits", None)) is not None:
        output = logits
    elif isinstance(output, Mapping):
        output = output.get("logits", list(output.values()) if batch_size is None else [])
    items = output if isinstance(output, tuple | list) else [output]
    tensors = [item for item in items if isinstance(item, Tensor) and item.dim() > 1]
    if batch_size is not None:
        tensors = [tensor for tensor in tensors if tensor.dim() == 3 and len(tensor) == batch_size]
    return tensors[0] if tensors else None


def get_context_length(model: nn.Module) -> int | None:
    return _get_embedding_size(model, "pos_emb", "transformer.wpe")


def get_vocab_size(model: nn.Module) -> int | None:
    return _get_embedding_size(model, "tok_emb", "transformer.wte")


def _get_embedding_size(model: nn.Module, *module_paths: str) -> int | None:
    """Return `num_embeddings` of the first of `module_paths` that has it, or None."""
    for path in module_paths:
        with contextlib.suppress(AttributeError):
            return operator.attrgetter(path)(model).num_embeddings
    return None


def get_model_device(model: nn.Module) -> torch.device:
    return next(itertools.chain(model.parameters(), model.buffers()), torch.empty(0)).device


def is_float32_model(model: nn.Module) -> bool:
    is_quantized = any(type(module).__module__.startswith("torch.ao.") for module in model.modules())
    if is_quantized or torch.is_autocast_enabled("cpu"):
        return False
    return all(parameter.dtype == torch.float32 for parameter in model.parameters())


@contextlib.contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Set eval mode, then restore each submodule's own mode, which may differ from the root's."""
    training_modules = [module for module in model.modules() if module.training]
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
