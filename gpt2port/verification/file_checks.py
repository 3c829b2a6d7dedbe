"""The checks on files: a new output holds the planned tensors, and an existing one is intact."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from gpt2port.export.planner import Plan, plan_slots
from gpt2port.formats.container import Container
from gpt2port.loading.build_checkpoint import build_checkpoint
from gpt2port.loading.locate import read_local_header
from gpt2port.loading.read_values import complete_checkpoint_from_values, identify_release_by_values
from gpt2port.mapping import Table
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import build_slots
from gpt2port.model import reference, relu
from gpt2port.model.adam import ParamState, split_variable_states
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.reference import LogitDiff
from gpt2port.optimizer.state_reader import read_optimizer_state
from gpt2port.options import QUANTIZED_DTYPES
from gpt2port.tensors import Tensor
from gpt2port.tensors.parallel import filter_in_parallel
from gpt2port.utils.notes import RewriteNote, filter_notes
from gpt2port.verification.comparison import align_weights, format_config_differences
from gpt2port.verification.model_checks import ModelRun, build_module_check, check_rewrite, run_model_checks
from gpt2port.verification.programs import Program
from gpt2port.verification.report import Check, Verification
from gpt2port.verification.runtimes.expected import ExpectedOutputs


def check_output(
    path: Path,
    *,
    original: Checkpoint,
    transformed: Checkpoint,
    rewritten: Checkpoint,
    plan: Plan,
    table: Table,
    program: Program | None,
    optimizer_state: dict[str, ParamState],
) -> Verification:
    """Open the output at `path` like any other source, and verify it.

    `transformed` is `original` with the requested changes, and `rewritten` is that with the layout's rewrites.
    A model that is not runnable is only read back. `optimizer_state` is the exported state, if any.
    """
    container = read_local_header(path)
    read_back = _check_read_back(container, plan)
    if read_back.status == "failed":
        return Verification([read_back])
    if not rewritten.has_builtin_schema:
        written = build_checkpoint(container, {"from_layout": table})
        return Verification([read_back, check_tokenizer(rewritten, written)])

    # A TensorFlow bundle has no metadata, and a user's table may have no config either.
    stores_n_head = container.conversion_metadata or "n_head" in table.config.keys
    n_head = None if stores_n_head else rewritten.config.n_head
    checkpoint = build_checkpoint(container, {"from_layout": table, "n_head": n_head})
    written = complete_checkpoint_from_values(checkpoint)
    if written.config != rewritten.config:
        detail = f"reads back as {written.config}, not {rewritten.config}"
        return Verification([read_back, Check("config", "failed", detail, "config_mismatch")])

    has_drift = has_logit_drift(original, rewritten, plan)
    release = None if has_drift else identify_release_by_values(original)
    run = run_model_checks(written, plan.variables, rewritten, release)
    checks = [read_back, *run.report.checks, check_tokenizer(rewritten, written)]
    if rewritten.variables is not transformed.variables:
        # A cast is reported as drift, so it is excluded here.
        uncast = rewritten if plan.is_cast else replace(rewritten, variables=plan.variables)
        checks.append(check_rewrite(transformed, uncast, table, run.ids))
    if original.module_check_detail:
        checks.append(build_module_check(original))
    if program:
        checks.append(check_in_program(program, container.path, rewritten, written, run))
    drift = metrics = None
    if has_drift:
        from gpt2port.verification.quantization_error import Baseline, check_calibration  # imports torch

        source_config = replace(rewritten.config, activation=original.config.activation)
        source_logits = reference.compute_logits(rewritten.variables, source_config, run.ids)
        if plan.block_types:  # calibrating shifts all of a position's logits alike, which changes no probability
            source_logits += (run.logits - source_logits).mean(-1, keepdims=True)
        drift = LogitDiff.from_logits(run.logits, source_logits).max_diff
        baseline = Baseline(original)
        metrics = baseline.compute_metrics(written)
        if plan.is_calibrated:
            checks.append(check_calibration(baseline, metrics, rewritten, written))
    if optimizer_state:
        checks.append(_check_optimizer_state(checkpoint, optimizer_state))
    return replace(run.report, checks=checks, drift=drift, closeness=metrics)


def has_logit_drift(original: Checkpoint, model: Checkpoint, plan: Plan) -> bool:
    """Return whether a requested cast or activation makes the output's logits differ from the source's."""
    return model.has_builtin_schema and (plan.is_cast or original.config.activation != model.config.activation)


def check_checksums(container: Container) -> Check | None:
    """Check the tensors against their stored checksums. Return None if the file has none."""
    checksums = container.checksums + container.stale_checksums
    if not checksums:
        return None
    failed = [checksum.name for checksum in filter_in_parallel(lambda checksum: not checksum.is_valid(), checksums)]
    if failed and container.stale_checksums:
        detail = f"changed since gpt2port wrote it, and saved again: {summarize_names(failed)}"
        return Check("integrity", "failed", detail, "modified_after_write")
    if failed:
        detail = f"corrupt, checksum (CRC) mismatch in {summarize_names(failed)}; copy the file again"
        return Check("integrity", "failed", detail, "checksum_mismatch")
    return Check("integrity", "passed", f"{len(checksums)} tensors match their checksums", "checksum_match")


def check_weights(source: Checkpoint, output: Checkpoint) -> Check:
    """Check that each weight of `output` equals that of `source`, cast to the output's dtype."""
    if output.has_builtin_schema and relu.is_stored_as_gelu(output.config, output.table):
        # A weight below 1e-33 loses precision in this round trip.
        stored = relu.scale_mlp_weights(source.variables, source.config)
        source = replace(source, variables=relu.unscale_mlp_weights(stored, output.config, output.table))
    if (dtype := output.container.quantization) in QUANTIZED_DTYPES:
        slots = build_slots(output.table, source.sizes)
        source = replace(source, variables=plan_slots(source, slots, dtype, tuple(output.table.float32)).variables)
    pairs = align_weights(source, output)

    def is_different(name: str) -> bool:
        expected, actual = pairs[name]
        return expected is None or actual is None or not expected.cast(actual.dtype).equals(actual)

    if changed := filter_in_parallel(is_different, pairs) + format_config_differences(source, output):
        return Check("source", "failed", f"differs from {source.path} in {summarize_names(changed)}", "source_mismatch")
    cast_suffix = f", after the cast to {output.dtype}" if output.dtype != source.dtype else ""
    rewrite_suffix = ", once rewritten" if filter_notes(source.notes, RewriteNote) else ""
    detail = f"every weight equals that of {source.path}{rewrite_suffix}, bit for bit{cast_suffix}"
    return Check("source", "passed", detail, "source_match")


def check_tokenizer(source: Checkpoint, output: Checkpoint) -> Check:
    """Check that `output` has the token ids and stop ids of `source`."""
    expected, actual = source.tokenizer, output.own_tokenizer
    if actual is None and (source.own_tokenizer is None or source.tokenizer_identity == "gpt2"):
        # A file that holds no tokenizer gets GPT-2's, or none, when it is opened. Only its settings can differ.
        stop_ids = output.settings.get_special_ids(output.vocab_size).stop or source.tokenizer_special_ids.stop
        if set(stop_ids) != set(source.special_ids.stop):
            return _build_stop_ids_failure(stop_ids, source.special_ids.stop)
        return Check("tokenizer", "skipped", "the output holds none", "output_tokenizer_absent")
    if expected is None:
        return Check("tokenizer", "skipped", "the source has none", "source_tokenizer_absent")
    if actual is None:
        return Check("tokenizer", "failed", "the output lacks the source's", "tokenizer_lost")

    difference = expected.describe_difference(actual)
    if not (difference or source.tokenizer_error):
        difference = output.container.format.find_tokenizer_mismatch(output.path, expected, source.special_ids)
    if difference:
        return Check("tokenizer", "failed", f"differs from the source's: {difference}", "tokenizer_mismatch")
    if source.tokenizer_error:
        detail = "its files are the source's, but it cannot be used with this model"
        return Check("tokenizer", "skipped", detail, "tokenizer_unusable")
    stop_ids = output.special_ids.stop
    if set(stop_ids) != set(source.special_ids.stop):
        return _build_stop_ids_failure(stop_ids, source.special_ids.stop)
    detail = f"the source's ids for text and added tokens; stops at {_format_ids(stop_ids)}"
    return Check("tokenizer", "passed", detail, "tokenizer_match")


def check_in_program(program: Program, path: Path, source: Checkpoint, output: Checkpoint, run: ModelRun) -> Check:
    """Check that `program` reproduces `run` from the file at `path`."""
    tokenizer = source.valid_tokenizer
    stop_ids = source.special_ids.stop
    reads_only_config = output.table.program in ("transformers", "onnxruntime")  # and never the tokenizer's EOS
    if source is output and reads_only_config and "eos_id" in source.settings.to_canonical():
        stop_ids = source.settings.get_special_ids(output.config.n_vocab).stop
    pad_id = source.settings.to_canonical().get("pad_id")
    expected = ExpectedOutputs(
        output.config, run.ids, run.logits, {}, stop_ids, pad_id=pad_id, new_tokens=run.new_tokens
    )
    return program.prove(path, expected.with_tokenizer(tokenizer))


def _check_optimizer_state(written: Checkpoint, planned: dict[str, ParamState]) -> Check:
    """Read the optimizer state back from `written`, and compare it with `planned`."""
    state = read_optimizer_state(written).optimizer
    assert state
    if mismatches := _find_mismatches(planned, split_variable_states(state.entries, written.slots)):
        detail = f"differs from the source's for {summarize_names(mismatches)}"
        return Check("optimizer", "failed", detail, "optimizer_state_mismatch")
    detail = "the moments, steps and hyperparameters read back, bit for bit"
    return Check("optimizer", "passed", detail, "optimizer_state_match")


def _find_mismatches[T: (Tensor, ParamState)](planned: Mapping[str, T], actual: Mapping[str, T]) -> list[str]:
    return filter_in_parallel(lambda name: name not in actual or not planned[name].equals(actual[name]), planned)


def _check_read_back(written: Container, plan: Plan) -> Check:
    planned = plan.tensors
    mismatches = _find_mismatches(planned, written.tensors)
    mismatches += written.tensors.keys() - planned.keys()
    if mismatches:
        detail = f"{len(mismatches)} tensors differ from those that were written: {summarize_names(mismatches)}"
        return Check("read back", "failed", detail, "read_back_mismatch")
    expected_values = "the rounded ones" if plan.is_cast else "the source's"
    detail = f"{len(planned)} tensors equal {expected_values}, bit for bit"
    return Check("read back", "passed", detail, "read_back_match")


def _build_stop_ids_failure(stop_ids: tuple[int, ...], expected_ids: tuple[int, ...]) -> Check:
    detail = f"the output stops at {_format_ids(stop_ids)}, and the source at {_format_ids(expected_ids)}"
    return Check("tokenizer", "failed", detail, "stop_ids_mismatch")


def _format_ids(ids: tuple[int, ...]) -> str:
    return " or ".join(map(str, ids)) or "no id"
