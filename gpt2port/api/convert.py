"""convert: open, plan, write, verify, commit."""

from typing import Unpack

from gpt2port.errors import IncompatibleTargetError, InvalidOptionError, VerificationError
from gpt2port.export.changes import apply_padding_and_activation
from gpt2port.export.compatibility import adapt_to_layout, describe_omitted_config
from gpt2port.export.conflicts import validate_destination
from gpt2port.export.destination import Destination
from gpt2port.export.existing_tokenizer import reconcile_tokenizers
from gpt2port.export.metadata_builder import add_history, build_history
from gpt2port.export.output_format import resolve_dtype, resolve_format_and_layout
from gpt2port.export.planner import Plan, plan_layout, select_table
from gpt2port.export.quantized_copy import FILE_TYPE_KEY, can_copy_blocks, plan_block_copy
from gpt2port.export.sidecar_files import assemble_files
from gpt2port.export.writer import OutputFiles, commit_output, write_files
from gpt2port.loading.read_values import complete_checkpoint_from_values, complete_checkpoint_without_values
from gpt2port.mapping import Table
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import has_builtin_schema
from gpt2port.optimizer.run_settings import (
    build_training_checkpoint_table,
    relax_training_checkpoint_table,
    resolve_dropout,
)
from gpt2port.optimizer.state_writer import add_optimizer_state
from gpt2port.options import ConvertOptions, Source, parse_dtype, public
from gpt2port.quantization import Calibration
from gpt2port.source_loader import load_checkpoint_metadata
from gpt2port.utils.arguments import format_option, format_option_name
from gpt2port.utils.notes import Note
from gpt2port.utils.staging import stage_output
from gpt2port.verification.file_checks import check_output, has_logit_drift
from gpt2port.verification.programs import select_program
from gpt2port.verification.report import Conversion, build_conversion_report, build_dry_run_report

_GPT2_ONLY_OPTIONS = ("activation", "dropout", "model_class", "optimizer", "trim_padding", "prove")


@public
def convert(
    source: Source | Checkpoint | None = None, output: Source | None = None, **options: Unpack[ConvertOptions]
) -> Conversion:
    """Convert a model to the layout `to`. The output gets its final name only when it is complete and verified.

    `source` defaults to the size that was last downloaded, or 124M. The format defaults to the one that the suffix
    of `output` names, or else to the layout's own.
    """
    dry_run, force = options["dry_run"], options["force"]
    if options["prove"] and not options["verify"]:
        raise InvalidOptionError(
            f"{format_option('prove', True)} is part of verification.",
            f"Omit {format_option('prove', True)} or {format_option('verify', False)}.",
        )
    dtype = None if options["dtype"] is None else parse_dtype(options["dtype"])

    # Open.
    original, destination = _open_source(source, output, options)

    # Plan. Invalid names, shapes and options are refused here, before a byte is written.
    # `transformed` has the changes that the options request, and `rewritten` also the exact rewrites for `table`.
    transformed, rewritten, table = _adapt_model(original, destination.table, dtype, options)
    plan, files = _plan_files(rewritten, table, destination, dtype, options)
    if rewritten.has_builtin_schema:
        _add_history_and_optimizer(transformed, rewritten, plan, table, files, options=options)
    destination = files.destination  # which now records whether the tokenizer is replaced
    max_shard_bytes = destination.parse_shard_size(options["max_shard_size"])
    calibration = Calibration.from_options(rewritten, plan, options["calibrate"])
    report = build_conversion_report(rewritten, plan, table, files)
    program = select_program(table, destination.format, report.config, options["prove"]) if options["verify"] else None
    validate_destination(destination, rewritten.files, force=force or dry_run, sidecar_names=files.sidecar_names)
    if dry_run:
        if calibration:
            report.notes.append(calibration.dry_run_note)
        return build_dry_run_report(report, plan, destination, force)

    with stage_output(destination.path) as stage:
        # Write. Calibration changes the planned values, but no name or size. The weights are then streamed into the
        # staging directory; a NaN, an overflow or a checksum mismatch raises here.
        if calibration:
            report.notes += calibration.quantize_plan(plan, options["progress"])
        staged_path = write_files(files, stage, max_shard_bytes, options["progress"])

        # Verify.
        if options["verify"]:
            report.verification = verification = check_output(
                staged_path,
                original=original,
                transformed=transformed,
                rewritten=rewritten,
                plan=plan,
                table=table,
                program=program,
                optimizer_state=files.optimizer_entries,
            )
            if not verification.ok:
                summary = f"{destination.format_path(destination.path)} failed verification, and was not written"
                raise VerificationError(summary, *verification.format_checks(), verification.get_advice())
            report.notes += verification.notes
        elif has_logit_drift(original, rewritten, plan):
            text = "the drift in the logits was not measured, because that is part of verification"
            report.notes.append(Note("drift_not_measured", text))

        # Commit. The destination is validated again, since another process may have written to it.
        validate_destination(destination, rewritten.files, force=force, sidecar_names=files.sidecar_names)
        report.notes += commit_output(files, stage)
    return report


def _open_source(
    source: Source | Checkpoint | None, output: Source | None, options: ConvertOptions
) -> tuple[Checkpoint, Destination]:
    """Open the source and resolve the destination. `save` and `push` pass a Checkpoint as `source`."""
    dry_run = options["dry_run"]
    format, table = resolve_format_and_layout(output, options["format"], options["to"])
    if not has_builtin_schema(table):
        _validate_custom_target(source, table, options)
    if not isinstance(source, Checkpoint):
        source = load_checkpoint_metadata(source, options, headers_only=dry_run, with_optimizer=options["optimizer"])
    elif source.optimizer and options["to"] is None:  # from `save`: keep the optimizer's own parameter groups
        table = build_training_checkpoint_table(table, format)
    _validate_same_schema(source, table)
    checkpoint = resolve_dropout(source, table, options["dropout"], is_layout_given=options["from_layout"] is not None)
    destination = Destination.from_output(output, format, table, checkpoint)
    validate_destination(destination, checkpoint.files, force=options["force"] or dry_run)  # opening may take seconds
    checkpoint, destination = reconcile_tokenizers(checkpoint, destination, dry_run=dry_run)
    if dry_run:
        return complete_checkpoint_without_values(checkpoint), destination
    need_tokenizer = options["verify"] or destination.needs_tokenizer
    return complete_checkpoint_from_values(checkpoint, need_tokenizer=need_tokenizer), destination


def _validate_custom_target(source: Source | Checkpoint | None, table: Table, options: ConvertOptions) -> None:
    """Raise before any weights are downloaded, if `table` has [variables] that `source` or an option cannot have."""
    for name in _GPT2_ONLY_OPTIONS:
        if options.get(name) is not None and options.get(name) is not False:
            raise InvalidOptionError(f"{table.name} is not a table of GPT-2.", f"Omit {format_option_name(name)}.")
    if not isinstance(source, Checkpoint):
        _validate_same_schema(load_checkpoint_metadata(source, options, headers_only=True), table)


def _validate_same_schema(source: Checkpoint, table: Table) -> None:
    if source.table.variables != table.variables:
        raise IncompatibleTargetError(
            f"{source.table.name} and {table.name} have different [variables].",
            f"Pass {format_option('from_layout')} and {format_option('to')} tables with the same variables.",
        )


def _adapt_model(
    original: Checkpoint, table: Table, dtype: str | None, options: ConvertOptions
) -> tuple[Checkpoint, Checkpoint, Table]:
    """Return the model with the requested changes, that model with the layout's exact rewrites, and its table."""
    if not original.has_builtin_schema:
        return original, original, table
    transformed = apply_padding_and_activation(original, options)
    table = relax_training_checkpoint_table(select_table(transformed, table), transformed.config)
    return transformed, adapt_to_layout(transformed, table, dtype, reads_values=not options["dry_run"]), table


def _plan_files(
    model: Checkpoint, table: Table, destination: Destination, dtype: str | None, options: ConvertOptions
) -> tuple[Plan, OutputFiles]:
    """Plan the tensors and the sidecar files. Raise if the format's program could not run them."""
    format, reads_values = destination.format, not options["dry_run"]
    if copies_blocks := can_copy_blocks(model, format, dtype, options):
        plan = plan_block_copy(model, table, reads_values=reads_values)
    else:
        dtype, will_calibrate = resolve_dtype(model, format, dtype), options["calibrate"] != "none"
        plan = plan_layout(
            model,
            table,
            dtype,
            stores_tied_copies=format.stores_tied_lm_head,
            reads_values=reads_values,
            will_calibrate=will_calibrate,
        )
    files = assemble_files(model, plan, table, destination)
    if copies_blocks and FILE_TYPE_KEY in model.container.metadata:
        files.contents.metadata[FILE_TYPE_KEY] = model.container.metadata[FILE_TYPE_KEY]
    if format.requires_tokenizer:
        if options["dry_run"] and model.may_use_gpt2_tokenizer:  # a dry run does not fetch GPT-2's tokenizer
            return plan, files
        model.require_tokenizer(f"A {format.name} file cannot be run without its tokenizer.")
    files.notes += format.check_contents(files.contents)
    return plan, files


def _add_history_and_optimizer(
    transformed: Checkpoint, model: Checkpoint, plan: Plan, table: Table, files: OutputFiles, *, options: ConvertOptions
) -> None:
    will_calibrate, reads_values = options["calibrate"] != "none", not options["dry_run"]
    history = build_history(transformed, model, plan, table, will_calibrate=will_calibrate, reads_values=reads_values)
    add_history(files, history)
    add_optimizer_state(model, plan, table, files)
    stores_config = files.contents.metadata or table.config.file in files.sidecar_files
    if not (files.destination.format.stores_graph or stores_config):
        files.notes += describe_omitted_config(model.config, table)
