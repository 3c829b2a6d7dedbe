"""load_into: plan and validate the load (introspection/load_plan.py), and only then write to the model."""

import warnings
from dataclasses import dataclass, field
from functools import partial
from typing import Unpack

import torch
from torch import nn

from gpt2port.introspection.distributed import run_in_all_processes
from gpt2port.introspection.effective_weights import select_writable_view
from gpt2port.introspection.findings import Finding, format_findings
from gpt2port.introspection.load_plan import LoadPlan
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping import Layout
from gpt2port.model.config import ModelConfig
from gpt2port.optimizer.state_plan import RUN_STATE_OMITTED_NOTE
from gpt2port.options import Source, SourceOptions, public
from gpt2port.tensors.torch_bridge import Device
from gpt2port.utils.display import Report, join_lines
from gpt2port.utils.notes import Note, emit_warnings, format_notes


@dataclass(repr=False)
class LoadReport(Report):
    source: str
    module: str
    layout: str  # or "inferred"
    config: ModelConfig  # of the module
    parameters: int
    notes: list[Note] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # how the module's code differs from what the weights need

    def __str__(self) -> str:
        title = f"Loaded {self.source} into {self.module} ({self.layout} layout, {self.parameters:,} parameters)"
        return join_lines(title, *format_notes(self.notes), *(f"  differs  {finding}" for finding in self.findings))


@public
def load_into(
    model: nn.Module,
    source: Source = "124M",
    *,
    layout: Layout | None = None,
    device: Device | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    strict: bool = True,
    **options: Unpack[SourceOptions],
) -> LoadReport:
    """Load `source` into any GPT-2 module in place. After an error, `model` is unchanged.

    `layout` is that of `model`, if it should be neither detected nor inferred. Parameters on the meta device move to
    `device`: by default that of the other parameters, or the CPU. Under DDP or FSDP2, call this in every process.
    `optimizer` is the module's Adam or AdamW. It gets the source's state, and keeps its own parameter groups.
    A module that computes something else than the source, or cannot be run, is rejected unless `strict` is False.
    A module that is not a GPT-2 still takes its own state dict.
    """
    base = select_writable_view(UserModel(model))

    # Every error is raised here, before the first write, and in all processes.
    build_plan = partial(LoadPlan, base, source, options, layout, device, optimizer, strict)
    plan = run_in_all_processes(build_plan, base.ddp_group) if base.is_distributed else build_plan()
    checkpoint, probe_result = plan.checkpoint, plan.probe_result

    # Warnings precede the first write too, since a filter may turn one into an error.
    notes = list(plan.notes)
    if plan.findings:
        title = f"{base.name} does not compute what these weights were trained for"
        warnings.warn(join_lines(title, *format_findings(plan.findings)), stacklevel=3)
    if probe_result.run_error:
        notes.append(Note("code_not_checked", f"its code was not checked, since {probe_result.run_error.reason}"))
        warnings.warn(f"{base.name} was loaded by parameter names only: {notes[-1]}", stacklevel=3)
    notes += plan.optimizer_state.notes
    if optimizer is not None:
        run_notes = checkpoint.notes + plan.optimizer_state.notes
        emit_warnings([note for note in run_notes if note is not RUN_STATE_OMITTED_NOTE], checkpoint.path)

    plan.write_model()
    parameter_count = sum(values.size for tensor, values in plan.writes.values() if isinstance(tensor, nn.Parameter))
    return LoadReport(
        checkpoint.title, base.name, probe_result.layout, probe_result.config, parameter_count, notes, plan.findings
    )
