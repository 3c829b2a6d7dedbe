"""The reports of verification and conversion, and their text form."""

import textwrap
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from gpt2port.export.destination import Destination
from gpt2port.export.planner import Plan
from gpt2port.export.writer import OutputFiles
from gpt2port.mapping import Table, names, shapes
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig
from gpt2port.utils.arguments import format_option, has_option
from gpt2port.utils.display import Report, escape_control_characters, escape_line, format_columns
from gpt2port.utils.notes import AssumptionNote, Note, RewriteNote, filter_notes, format_notes

_CORRUPTION_CODES = {"read_back_mismatch", "checksum_mismatch", "modified_after_write", "release_digest_mismatch"}


@dataclass
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    code: str  # the cause of the status, such as "checksum_mismatch"

    @classmethod
    def from_condition(cls, name: str, is_passed: bool, detail: str, pass_code: str, fail_code: str) -> Check:
        return cls(name, "passed", detail, pass_code) if is_passed else cls(name, "failed", detail, fail_code)


@dataclass
class QuantizationMetrics:
    """The agreement between a model's next-token distributions and its source's."""

    kl: float  # the mean of KL(source || model), in nats
    top1: float  # the fraction of positions with the same argmax
    tokens: int
    text: str  # a description of the evaluation text

    def __str__(self) -> str:
        return (
            f"KL {self.kl:.2g}, the same top token {self.top1:.1%} of the time, on {self.tokens} tokens of {self.text}"
        )


@dataclass(repr=False)
class Verification(Report):
    checks: list[Check] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)  # the prompt, and what was generated
    text: str | None = None
    loss: float | None = None  # on a built-in passage, in nats per token
    drift: float | None = None  # the largest change in a logit, after a cast or another activation
    closeness: QuantizationMetrics | None = None  # likewise, and for a quantized file against its source
    source: str = ""
    notes: list[Note] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.status != "failed" for check in self.checks)

    @property
    def assumed(self) -> list[AssumptionNote]:
        return filter_notes(self.notes, AssumptionNote)

    @property
    def kl(self) -> float | None:
        return self.closeness.kl if self.closeness else None

    @property
    def top1(self) -> float | None:
        return self.closeness.top1 if self.closeness else None

    def format_checks(self) -> list[str]:
        return [f"  {check.status:<7}  {check.name:<10}  {escape_line(check.detail)}" for check in self.checks]

    def get_advice(self) -> str:
        """Return the next step for the codes of the failed checks."""
        failed_codes = {check.code for check in self.checks if check.status == "failed"}
        if "lower_loss_hypothesis" in failed_codes:
            class_option = format_option("model_class")
            class_hint = f", or with {class_option} and its own class" if has_option("model_class") else ""
            return (
                "The source seems to be misread. Say how it was trained: in its config, "
                f"with {format_option('n_head')}, with {format_option('from_layout')} and a layout{class_hint}."
            )
        if "calibration_increased_kl" in failed_codes:
            return f"Calibrating did harm. Give {format_option('calibrate')} a varied text like the model's, or none."
        if "rewrite_mismatch" in failed_codes:
            return "The rewrite is not exact for these weights. Choose a layout that needs none: see docs/rewrites.md."
        if failed_codes & _CORRUPTION_CODES:
            return "The bytes read differ from those written. Check the disk, and try again."
        if failed_codes and failed_codes <= {"program_error", "program_mismatch"}:
            return "The file passes gpt2port's own checks. Upgrade that program; if it still differs, please report it."
        return "Check the table if it is your own. Otherwise, please report this fault."

    def _format_heading(self) -> list[str]:
        verdict = "passed" if self.ok else "failed"
        return [f"{self.source or 'The output'} {verdict} verification", *format_notes(self.notes)]

    def __str__(self) -> str:
        lines = self.format_checks()
        if self.ids and self.text is not None:
            lines += ["", escape_control_characters(self.text)]
        elif self.ids:
            lines += ["", textwrap.fill(f"Token ids: {self.ids}", 100)]
        return "\n".join(lines)


@dataclass
class PlanStep:
    """One tensor of the output."""

    tensor: str
    shape: list[int]
    variable: str | None  # None for a buffer
    operations: str


@dataclass(repr=False)
class Conversion(Report):
    source: str
    path: Path
    format: str
    layout: str
    dtype: str
    tensors: int
    bytes: int
    config: ModelConfig | None = None  # None for a model that is not a GPT-2
    notes: list[Note] = field(default_factory=list)  # whatever was skipped, tied, zero-filled, trimmed or cast
    verification: Verification | None = None
    plan: list[PlanStep] | None = None  # only from a dry run
    next_command: str | None = None  # to run before the output can be used, such as `ollama create`

    @property
    def verified(self) -> bool:
        return self.verification is not None and self.verification.ok

    @property
    def assumed(self) -> list[AssumptionNote]:
        return filter_notes(self.notes, AssumptionNote)

    @property
    def rewritten(self) -> list[RewriteNote]:
        return filter_notes(self.notes, RewriteNote)

    @property
    def drift(self) -> float | None:
        """The largest change in a logit, after a cast or another activation."""
        return self.verification.drift if self.verification else None

    @property
    def kl(self) -> float | None:
        """The mean KL divergence from the source, after a cast or another activation."""
        return self.verification.kl if self.verification else None

    @property
    def top1(self) -> float | None:
        """The fraction of positions at which the top token is then the source's."""
        return self.verification.top1 if self.verification else None

    @property
    def text(self) -> str | None:
        return self.verification.text if self.verification else None

    def __str__(self) -> str:
        verb = "Wrote" if self.plan is None else "Would write"
        output_type = f"{self.format} format, {self.layout} layout, {self.dtype}"
        lines = [escape_line(f"{verb} {self.path} ({output_type}, {self.tensors} tensors, {self.bytes / 1e6:,.1f} MB)")]
        lines += format_notes(self.notes)
        if self.drift is not None:
            lines.append(f"  drift    the logits moved by at most {self.drift:.2g}")
        if self.verification and self.verification.closeness:
            lines.append(f"  quality  {self.verification.closeness}")
        if self.plan is not None:
            return "\n".join([*lines, "", *map(escape_line, _format_plan(self.plan))])
        lines.append(str(self.verification or "  not verified"))
        if self.next_command:
            lines += ["", "Next, run:", escape_line(self.next_command)]
        return "\n".join(lines)


def build_conversion_report(model: Checkpoint, plan: Plan, table: Table, output: OutputFiles) -> Conversion:
    notes = model.notes + plan.notes + output.notes
    if model.has_builtin_schema and not table.is_builtin and model.container.files:
        text = "these checks cannot see a mistake in your own table; `gpt2port doctor` tests it on your class"
        notes.append(Note("custom_table_unverified", text))
    return Conversion(
        source=model.title,
        path=output.destination.path,
        format=output.destination.format.name,
        layout=table.name,
        dtype=plan.dtype,
        tensors=len(plan.tensors),
        bytes=output.nbytes,
        config=model.model_config,
        notes=notes,
        next_command=output.next_command,
    )


def build_dry_run_report(report: Conversion, plan: Plan, destination: Destination, force: bool) -> Conversion:
    """Return `report` with the operations that produce each tensor."""
    variables_by_tensor, steps = plan.map_tensors_to_variables(), []
    for name, tensor in plan.tensors.items():
        variable = variables_by_tensor.get(name)
        operations = plan.slots[variable].rule.format_steps() if variable else "not a weight of GPT-2's"
        steps.append(PlanStep(name, list(tensor.shape), variable, operations))
    notes = list(report.notes)
    if existing := destination.list_files_to_replace():
        outcome = "will be replaced" if force else f"needs {format_option('force', True)}"
        notes.append(Note("destination_exists", f"{existing[0]} exists, and {outcome}"))
    return replace(report, plan=steps, notes=notes)


def _format_plan(plan: list[PlanStep]) -> list[str]:
    """Return one line for each rule's target, with its layer indices collapsed."""
    groups: dict[object, list[PlanStep]] = {}
    for step in plan:
        key = (names.split_at_first_number(step.tensor)[::2], names.split_at_first_number(step.variable or "")[::2])
        groups.setdefault(key, []).append(step)
    rows = [
        [
            ", ".join(names.collapse_names(step.variable or "" for step in group)),
            "-> " + ", ".join(names.collapse_names(step.tensor for step in group)),
            shapes.format_shape(group[0].shape),
            group[0].operations,
        ]
        for group in groups.values()
    ]
    return format_columns(rows)
