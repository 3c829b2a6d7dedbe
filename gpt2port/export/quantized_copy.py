"""Copies a quantized source's blocks into an output that can store them, so that nothing is quantized twice."""

from dataclasses import replace

from gpt2port.export.planner import Plan, plan_layout
from gpt2port.formats.container import Format
from gpt2port.mapping import Table
from gpt2port.mapping.slots import build_slots
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.options import OutputOptions
from gpt2port.tensors.quantized import StoredQuantizedTensor
from gpt2port.utils.notes import Note, RewriteNote, filter_notes

FILE_TYPE_KEY = "general.file_type"  # names a mix of block types, such as Q4_K_M, which the tensors do not determine


def can_copy_blocks(model: Checkpoint, format: Format, dtype: str | None, options: OutputOptions) -> bool:
    """Return whether `model` is quantized, stays in its format, and no option requests other values."""
    quantization = model.container.quantization
    return (
        quantization is not None
        and format is model.container.format
        and dtype in (None, quantization)
        and options["calibrate"] in (None, "none")
        and not filter_notes(model.notes, RewriteNote)
    )


def plan_block_copy(model: Checkpoint, table: Table, *, reads_values: bool) -> Plan:
    """Return the plan in which each quantized matrix has the source's bytes. `can_copy_blocks` must hold."""
    unquantized = replace(model, container=replace(model.container, quantization=None))
    plan = plan_layout(unquantized, table, reads_values=reads_values)
    for variable, source_slot in build_slots(model.table, model.sizes).items():
        stored = model.container.tensors.get(source_slot.names[0])
        if isinstance(stored, StoredQuantizedTensor) and variable in plan.slots:
            name = plan.slots[variable].names[0]
            plan.tensors[name] = stored.take_rows(plan.tensors[name].shape[0])  # vocabulary padding may be trimmed
    plan.notes.append(Note("blocks_copied", f"copied the {model.dtype} blocks unchanged"))
    return plan
