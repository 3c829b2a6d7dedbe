"""The checks of `doctor` on trained weights, and its report."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from gpt2port.errors import Gpt2PortError, UnsupportedModelError
from gpt2port.export.changes import trim_zero_padding
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.embedding import get_declared_context_length, measure_crop_length
from gpt2port.introspection.equivalent import adapt_checkpoint
from gpt2port.introspection.execution import CannotRunError, run_model
from gpt2port.introspection.faults import OPTIONAL_MASK, UNKNOWN
from gpt2port.introspection.findings import Finding, collect_findings, format_findings, list_faults
from gpt2port.introspection.load_source import ModelSource
from gpt2port.introspection.logit_comparison import LogitComparator
from gpt2port.introspection.long_sequence import find_long_sequence_faults, get_cheap_length
from gpt2port.introspection.parameter_plan import plan_parameters
from gpt2port.introspection.probe_weights import list_pad_ids
from gpt2port.introspection.replay import Replay
from gpt2port.introspection.stage_variants import WRONG_EPSILON
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.trace_matching import TracedValues
from gpt2port.mapping.names import summarize_names
from gpt2port.model import reference
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.loss import PASSAGE_IDS
from gpt2port.model.reference import LogitDiff
from gpt2port.tensors.dtypes import Array
from gpt2port.tensors.torch_bridge import CPU, materialize_tensors
from gpt2port.utils.display import Report, join_lines
from gpt2port.utils.notes import Note, RewriteNote
from gpt2port.verification.model_checks import build_probe_ids

_SHORT_LENGTH, _MAX_LONG_LENGTH = 16, 1024  # tokens
_TRAINED_TOLERANCE = 1e-3  # trained weights amplify rounding far more than probe weights do
_MAX_DTYPE_DRIFT = 0.2  # relative to the largest logit; a larger change in 16 bits indicates an overflow


@dataclass(repr=False)
class Diagnosis(Report):
    source: str
    module: str
    layout: str  # or "inferred"
    gap: float  # the largest difference between the module's logits and the reference's
    limit: float  # the tolerance for rounding
    findings: list[Finding] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def place(self) -> str | None:
        """The name of the first module whose output differs."""
        return self.findings[0].module if self.findings else None

    @property
    def code(self) -> str | None:
        return self.findings[0].code if self.findings else None

    @property
    def cause(self) -> str | None:
        return self.findings[0].cause if self.findings else None

    def __str__(self) -> str:
        if self.ok or self.gap <= self.limit:
            measurement = f"logits within {self.gap:.1e} of the reference's (limit {self.limit:.1e})"
        else:
            measurement = f"logits off by up to {self.gap:.2g}"
        verdict = "is correct" if self.ok else "differs from GPT-2"
        notes = [f"  note: {note}" for note in self.notes]
        return join_lines(f"{self.module} {verdict}: {measurement}", *format_findings(self.findings), *notes)


class Diagnoser:
    """Starts from the probe's findings. Call `select_weights`, `compare_logits`, and then any other checks."""

    def __init__(self, model: BaseModelView, source: ModelSource) -> None:
        self._model, self._probe_result = model, source.probe_result
        self._is_state_dict = source.state_dict is not None
        stored = model.select_base_items(source.state_dict or {})
        self._buffers = materialize_tensors({name: stored[name] for name in stored.keys() & model.buffers.keys()}, CPU)
        self._source = source.to_plain_checkpoint(model).drop_extra_heads()
        if self._probe_result.config.n_vocab == self._source.n_tokens:  # the model lacks the vocabulary padding
            self._source = trim_zero_padding(self._source)
        self._loaded = self._source  # the source as the model holds it, after any truncation and rewrites
        self._notes = [*self._source.notes, *model.call.build_notes()]
        self._findings = self._probe_result.find_differences(self._source.config)

        config = self._source.config
        model_n_ctx = self._probe_result.config.n_ctx or get_declared_context_length(model, config.n_embd)
        n_ctx = min(config.n_ctx, model_n_ctx or config.n_ctx)
        self._short_ids, self._long_ids = (
            [token % config.n_vocab for token in model.call.pad_ids(ids[:n_ctx])]
            for ids in (PASSAGE_IDS[:_SHORT_LENGTH], build_probe_ids(config, min(_MAX_LONG_LENGTH, n_ctx)))
        )
        self._expected = self._compute_reference(self._short_ids)

    def select_weights(self) -> None:
        """Use the model's own weights if they give the source's logits, and otherwise a copy of the source's."""
        self._weights = self._get_own_weights(self._probe_result.binding.list_parameter_names())
        matches_short = bool(self._weights) and self._has_matching_logits(self._short_ids, self._expected)
        self._uses_own_weights = matches_short and (not self._findings or self._has_matching_long_logits())
        if self._uses_own_weights:
            return

        # A rewrite compensates for some findings. Those are not faults if the model holds or saved rewritten weights.
        adapted, remaining = self._adapted
        self._load_weights(adapted)
        rewrites = [note for note in self._loaded.notes if isinstance(note, RewriteNote) and note not in self._notes]
        if remaining == self._findings or not rewrites or self._is_state_dict or self._holds_loaded_weights():
            self._notes += [Note(note.code, f"rewrote {note}") for note in rewrites]
            self._findings = remaining
        else:
            text = "gpt2port.load_into can rewrite the weights to compensate for some of this"
            self._add_note("rewrite_available", text)
            self._load_weights(self._source)

    def compare_logits(self) -> None:
        """Measure the error on a short sequence. Locate a fault that the probe missed, or demote harmless findings."""
        self._logits = self._run_model(self._short_ids)
        self._logit_diff = LogitDiff.from_logits(self._logits, self._expected)
        if not self._logit_diff.is_within_tolerance:
            with suppress(CannotRunError):
                logits = self._run_model(self._short_ids, dtype=torch.float64)
                self._logit_diff = LogitDiff.from_logits(logits, self._compute_reference(self._short_ids, "float64"))
        if not self._logit_diff.is_within_tolerance:
            self._findings = self._findings or self._replay_trained_weights()
        elif self._findings and (self._uses_own_weights or self._has_matching_long_logits()):
            self._demote_findings()

    def check_long_sequences(self) -> None:
        """Run the whole-context check of `load_into`, and then a long sequence on the trained weights."""
        # The adapted source must match too: that is its precondition, which demotion does not meet.
        if not list_faults(self._findings) and not list_faults(self._adapted[1]):
            faults = find_long_sequence_faults(self._model, self._probe_result, self._adapted[0])
            self._findings = self._findings + faults
        if self._findings:
            return

        # Only trained weights may trigger a late difference, such as a clamp.
        model, padding_ids = self._model, list_pad_ids(self._model)
        ids = [token for token in self._long_ids if token not in padding_ids]
        length = min(len(ids), get_cheap_length(self._source))
        crop_length = measure_crop_length(model, self._probe_result.binding, self._weights, length)
        run_trained = partial(run_model, model, self._weights | self._buffers)
        comparator = LogitComparator(model, self._probe_result, self._source, run_trained, crop_length)
        (errors,) = comparator.compare_logits(length, lambda length: [ids[:length]])
        if not errors.logit_diff.is_within_tolerance:
            advice = f"Its logits match on a short text. On one of {len(errors.ids)} tokens, they differ at position"
            self._logit_diff = errors.logit_diff
            self._findings = [Finding.from_fault(replace(UNKNOWN, advice=f"{advice} {errors.first_position}."), "")]

    def check_device(self, device: torch.device) -> None:
        if device == CPU:
            return
        ids = self._short_ids
        try:
            diff = LogitDiff.from_logits(self._run_model(ids, device=device), self._run_model(ids, device=CPU))
        except CannotRunError as error:
            advice = f"{error.reason} Create its tensors with device=ids.device."
            self._findings.append(Finding("device_error", f"it runs on only one of {device} and the CPU", advice, ""))
            return
        if diff.is_within_tolerance:
            self._add_note("device_matches", f"on {device}, its logits are within {diff.max_diff:.1e} of the CPU's")
            return

        # Report the submodule that computes the first value which is not in the CPU's trace.
        cpu_trace, device_trace = Trace(self._source.config.n_embd), Trace(self._source.config.n_embd)
        self._run_model(ids, cpu_trace)
        self._run_model(ids, device_trace, device=device)
        expected = TracedValues(cpu_trace.values, _TRAINED_TOLERANCE)
        values = zip(device_trace.value_modules, device_trace.values, strict=True)
        module = next((module for module, value in values if value not in expected), "")
        advice = f"On {device} its logits differ by up to {diff.max_diff:.2g}. Update torch, or use the CPU."
        self._findings.append(Finding("device_mismatch", "the device disagrees with the CPU", advice, module))

    def check_dtype(self, device: torch.device) -> None:
        dtype = min((self._model.parameters[name].dtype for name in self._weights), key=lambda dtype: dtype.itemsize)
        if self._findings or dtype.itemsize >= 4:
            return
        with suppress(CannotRunError):  # mixed dtypes may need the caller's autocast
            logits = self._run_model(self._short_ids, device=device, dtype=None)
            drift = LogitDiff.from_logits(logits, self._logits).max_diff
            if drift > _MAX_DTYPE_DRIFT * abs(self._logits).max():
                advice = f"It is correct in float32, but its logits change by {drift:.2g}. Compute norms in float32."
                self._findings.append(Finding("dtype_overflow", f"{dtype} is too narrow", advice, ""))
            else:
                self._add_note("dtype_drift", f"in its own {dtype}, its logits change by up to {drift:.2g}")

    def check_own_weights(self) -> None:
        """Note parameters that differ from the source's, with which correct code still generates nonsense."""
        own_weights = {} if self._uses_own_weights else self._get_own_weights(self._weights)

        def equals_source(name: str, tensor: torch.Tensor) -> bool:
            return torch.equal(tensor, self._weights[name].to(tensor))

        differing = {name: tensor for name, tensor in own_weights.items() if not equals_source(name, tensor)}
        transposed = [name for name, tensor in differing.items() if tensor.dim() == 2 and equals_source(name, tensor.T)]
        if transposed:
            text = f"it holds {summarize_names(transposed)} transposed: load its weights with gpt2port.load_into"
            self._add_note("weights_transposed", text)
        elif differing:
            names = summarize_names(list(differing)) if len(differing) < len(own_weights) else "its weights"
            self._add_note("weights_differ", f"only its code was checked, on a copy; {names} differ from the source's")

    def build_report(self) -> Diagnosis:
        """Return the report, with notes on what was not checked."""
        model, diff = self._model, self._logit_diff
        if unbound := self._probe_result.binding.list_unbound_parameters(model):
            self._add_note("parameters_unbound", f"not part of what it computes as GPT-2: {summarize_names(unbound)}")
        if names := model.adapter_names:
            self._add_note("adapters_not_checked", f"only its base was checked, without {summarize_names(names)}")
        if model.module.training:
            text = "it is in training mode, and was checked in eval mode: call .eval() before generating"
            self._add_note("training_mode", text)
        return Diagnosis(self._source.title, model.name, self._probe_result.layout, *diff, self._findings, self._notes)

    def _add_note(self, code: str, text: str) -> None:
        self._notes.append(Note(code, text))

    # ---- Weights

    @cached_property
    def _adapted(self) -> tuple[Checkpoint, list[Finding]]:
        return adapt_checkpoint(self._source, self._model, self._probe_result)

    def _get_own_weights(self, names: Iterable[str]) -> dict[str, torch.Tensor]:
        """Return the model's parameters `names`, or nothing if this process does not have their values."""
        weights = {name: self._model.parameters[name] for name in names}
        return {} if self._model.is_sharded or any(tensor.is_meta for tensor in weights.values()) else weights

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        """Accept any head count, since a wrong one is a finding. An error lists the findings too."""
        self._weights = {}  # frees the previous copy
        config = replace(self._probe_result.config, n_head=None)
        try:
            self._loaded, plan = plan_parameters(checkpoint, self._model, self._probe_result.binding, config)
        except Gpt2PortError as error:
            if not self._findings:
                raise
            finding_list = ["Its code differs from GPT-2's too:", *format_findings(self._findings)]
            raise UnsupportedModelError(*error.args, *finding_list) from None
        tensors = {name: tensor.cast("float32") for name, tensor in plan.tensors.items()}
        self._weights = materialize_tensors(tensors, CPU)

    def _holds_loaded_weights(self) -> bool:
        """Compare within the rounding error of a rewrite and its inverse."""
        own = self._get_own_weights(self._weights)
        are_close = (torch.allclose(own[name], self._weights[name].to(own[name]), atol=1e-6) for name in own)
        return bool(own) and all(are_close)

    # ---- Logits

    def _compute_reference(self, ids: list[int], dtype: str = "float32") -> Array:
        return reference.compute_logits(self._source.variables, self._source.config, ids, dtype)

    def _run_model(self, ids: list[int], trace: Trace | None = None, **options: Any) -> Array:
        return run_model(self._model, self._weights | self._buffers, [ids], trace, **options)

    def _has_matching_logits(self, ids: list[int], expected: Array) -> bool:
        try:
            return LogitDiff.from_logits(self._run_model(ids), expected).is_within_tolerance
        except CannotRunError:
            return False

    def _has_matching_long_logits(self) -> bool:
        return self._has_matching_logits(self._long_ids, self._compute_reference(self._long_ids))

    def _replay_trained_weights(self) -> list[Finding]:
        config, binding = self._loaded.config, self._probe_result.binding
        trace = Trace(config.n_embd)
        logits = self._run_model(self._short_ids, trace)
        traced = TracedValues(trace.values, _TRAINED_TOLERANCE)
        replay = Replay(self._loaded.variables, config, traced, binding.find_first_uses(trace.uses))
        findings = collect_findings(replay.explain_logits(self._short_ids, logits), binding, config)
        return findings or [Finding.from_fault(UNKNOWN, "")]

    def _demote_findings(self) -> None:
        """Turn findings into notes, except those that runs with no dropout, batch size 1 and a mask cannot show."""
        findings, self._findings = self._findings, []
        for finding in findings:
            if finding in self._probe_result.general_findings or finding.code == OPTIONAL_MASK.code:
                self._findings.append(finding)
            elif finding.is_explained:
                description = finding if finding.code == WRONG_EPSILON else finding.as_feature  # with epsilon's value
                self._add_note(finding.code, f"with these weights, its logits match despite this, in {description}")
            else:
                self._add_note(finding.code, f"{finding.place} differs on random weights, but not on these")
