"""verify: the checks of a conversion, on a model that already exists."""

from dataclasses import replace
from typing import Unpack

from gpt2port.errors import InvalidOptionError, MissingOptionError
from gpt2port.export.rewrites import rewrite_relu_as_gelu
from gpt2port.formats.history import Operation
from gpt2port.loading.read_values import complete_checkpoint_from_values, identify_release_by_values
from gpt2port.loading.weight_history import read_history
from gpt2port.model import relu
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.options import Source, SourceOptions, public
from gpt2port.source_loader import load_checkpoint_metadata, load_checkpoint_metadata_pair
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import RewriteNote, filter_notes
from gpt2port.verification.comparison import apply_output_rewrites, list_comparison_omissions
from gpt2port.verification.file_checks import check_checksums, check_in_program, check_tokenizer, check_weights
from gpt2port.verification.model_checks import (
    NEW_TOKEN_COUNT,
    build_module_check,
    build_probe_ids,
    check_rewrite,
    run_model_checks,
)
from gpt2port.verification.origin import compare_source_digest
from gpt2port.verification.programs import select_program
from gpt2port.verification.report import Check, QuantizationMetrics, Verification


@public
def verify(
    source: Source,
    *,
    against: Source | None = None,
    full: bool = False,
    prove: bool = False,
    **options: Unpack[SourceOptions],
) -> Verification:
    """Check a model's integrity, run it, and compare it with the NumPy reference. The report has `.ok`.

    `against` is what it was converted from. A quantized file is judged by its KL divergence from that, `.kl`.
    `full` also compares the logits over the whole context. `prove` also runs it in the program that reads its layout.
    """
    if against is None:
        lazy_checkpoint, lazy_source = load_checkpoint_metadata(source, options), None
    else:
        lazy_checkpoint, lazy_source = load_checkpoint_metadata_pair(source, against, options)
    container = lazy_checkpoint.container
    if prove and container.is_adapter:
        cause = f"{container.path} is an adapter, and {format_option('prove', True)} runs a whole model's file."
        raise InvalidOptionError(cause, f"Convert it with {format_option('prove', True)} instead.")
    program = select_program(lazy_checkpoint.table, container.format, lazy_checkpoint.model_config, prove)

    integrity = check_checksums(container)
    if integrity and integrity.status == "failed":
        if not (lazy_source and container.quantization and container.stale_checksums):
            return Verification([integrity], source=lazy_checkpoint.title, notes=lazy_checkpoint.notes)
        integrity = None  # another quantizer copied gpt2port's metadata; the source check judges the weights
    if not lazy_checkpoint.has_builtin_schema:
        return _verify_custom_model(lazy_checkpoint, lazy_source, integrity)
    checkpoint = complete_checkpoint_from_values(lazy_checkpoint, need_tokenizer=True)
    checks, notes = [integrity] if integrity else [], list(checkpoint.notes)
    metrics = None
    if lazy_source:
        original = complete_checkpoint_from_values(lazy_source, measure_hyperparameters=False, need_tokenizer=True)
        rewritten = apply_output_rewrites(original, checkpoint)
        source_check, metrics = _compare_with_source(rewritten, checkpoint)
        checks += [source_check, check_tokenizer(original, checkpoint)]
        if relu.is_stored_as_gelu(rewritten.config, checkpoint.table):
            rewritten = rewrite_relu_as_gelu(rewritten)
        if rewritten is not original:
            ids = build_probe_ids(original.config, NEW_TOKEN_COUNT)
            checks.append(check_rewrite(original, rewritten, checkpoint.table, ids))
        notes += filter_notes(rewritten.notes, RewriteNote) + list_comparison_omissions(original, checkpoint)

    release = identify_release_by_values(checkpoint)
    if checkpoint.release and release is not checkpoint.release:
        detail = f"it was saved as {checkpoint.release.name}, but has other weights"
        checks.append(Check("integrity", "failed", detail, "release_digest_mismatch"))
    elif not checks and release:
        detail = f"the weights have the digest of OpenAI's {release.name}"
        checks.append(Check("integrity", "passed", detail, "release_digest_match"))
    elif not checks:
        detail = f"not checked: the file has no checksums, and {format_option('against')} was not given"
        checks.append(Check("integrity", "skipped", detail, "checksums_absent"))

    run = run_model_checks(checkpoint, checkpoint.variables, checkpoint, release, full)
    checks += run.report.checks
    if checkpoint.module_check_detail:
        checks.append(build_module_check(checkpoint))
    if program:
        checks.append(check_in_program(program, checkpoint.path, checkpoint, checkpoint, run))
    notes += run.report.notes
    return replace(run.report, checks=checks, closeness=metrics, source=checkpoint.title, notes=notes)


def _verify_custom_model(checkpoint: Checkpoint, source: Checkpoint | None, integrity: Check | None) -> Verification:
    """Verify a model with its own [variables], which cannot be run, by its checksums and against `source`."""
    checks = [integrity] if integrity else []
    if source:
        checks += [check_weights(source, checkpoint), check_tokenizer(source, checkpoint)]
    if not checks:
        raise MissingOptionError(
            f"{checkpoint.path} has no checksums, and a model with the [variables] of {checkpoint.table.name} cannot "
            "be run.",
            f"Give the model that it was converted from with {format_option('against')}.",
        )
    return Verification(checks, source=checkpoint.title, notes=checkpoint.notes)


def _compare_with_source(source: Checkpoint, output: Checkpoint) -> tuple[Check, QuantizationMetrics | None]:
    """Compare the weights exactly. Quantized weights also get a KL divergence, which decides unless they match."""
    history = read_history(output.container)
    has_digest = any(step.source_digest for step in history)
    # check_weights rounds the source as a quantized output's dtype says, which a copy of its blocks has not been.
    unquantized = replace(output, container=replace(output.container, quantization=None))
    exact = check_weights(source, unquantized)
    is_dequantized = bool(history) and history[-1].operation is Operation.QUANTIZE
    if exact.status == "passed" or not (output.container.quantization or has_digest or is_dequantized):
        return exact, None
    from gpt2port.verification.quantization_error import Baseline, check_quantization_error  # imports torch

    source = source.replace_config(n_head=source.config.n_head or output.config.n_head)
    by_digest = compare_source_digest(source, history)
    # With a digest, weights that only round to the same blocks are not the source's.
    if output.container.quantization and not (by_digest and by_digest.differing):
        exact = check_weights(source, output)
    if exact.status == "failed":
        return check_quantization_error(source, output, history, by_digest)
    metrics = Baseline(source).compute_metrics(output)
    return replace(exact, detail=f"{exact.detail}: {metrics}"), metrics
