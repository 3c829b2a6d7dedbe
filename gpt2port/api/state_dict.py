"""state_dict: a source's weights as torch tensors, under any layout's names."""

from dataclasses import replace
from typing import Unpack

import torch

from gpt2port.export.changes import change_activation
from gpt2port.export.compatibility import adapt_to_layout, describe_omitted_config, has_fixed_scales
from gpt2port.export.planner import parse_float_dtype, plan_layout, select_table
from gpt2port.loading.read_values import complete_checkpoint_from_values
from gpt2port.mapping import Layout, load_table
from gpt2port.options import Source, SourceOptions, public
from gpt2port.source_loader import load_checkpoint_metadata
from gpt2port.tensors.torch_bridge import Device, materialize_tensors
from gpt2port.utils.notes import emit_warnings


@public
def state_dict(
    source: Source = "124M",
    layout: Layout = "gptmodel",
    *,
    dtype: str | torch.dtype | None = None,
    activation: str | None = None,
    device: Device = "cpu",
    **options: Unpack[SourceOptions],
) -> dict[str, torch.Tensor]:
    """Read a source's tensors under a layout's names. They are contiguous, and share no memory."""
    table = load_table(layout)
    checkpoint = replace(load_checkpoint_metadata(source, options), is_activation_known=True)  # no tensor depends on it
    has_other_scales = checkpoint.config.attention_scales is not None or has_fixed_scales(table)
    needs_n_head = has_other_scales or "n_head" in table.fixed or "n_head" in table.get_required_sizes()
    checkpoint = change_activation(
        complete_checkpoint_from_values(checkpoint, measure_hyperparameters=needs_n_head), activation
    )
    table = select_table(checkpoint, table)
    checkpoint = adapt_to_layout(checkpoint, table, parse_float_dtype(dtype))
    plan = plan_layout(checkpoint, table, parse_float_dtype(dtype), stores_tied_copies=True)
    emit_warnings(checkpoint.notes + describe_omitted_config(checkpoint.config, table), checkpoint.path)
    return materialize_tensors(plan.tensors, device)
