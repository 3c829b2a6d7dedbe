"""Builds an output's conversion metadata: its layout, its config, and the operations that changed its weights."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpt2port.export.planner import Plan
from gpt2port.export.writer import OutputFiles
from gpt2port.formats.conversion_metadata import CONFIG_KEYS, ConversionMetadata
from gpt2port.formats.history import SIDECAR_KEY, History, HistoryStep, Operation, mark_reused
from gpt2port.loading.weight_history import is_transformers_layout, read_history
from gpt2port.mapping import Table
from gpt2port.model import relu
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import LM_HEAD_BIAS
from gpt2port.tensors.digest import compute_digest
from gpt2port.utils.files import serialize_json
from gpt2port.utils.notes import RewriteNote, filter_notes


def get_config_values(config: ModelConfig) -> dict[str, Any]:
    """Return the fields of `config` that the metadata stores and that tables may name."""
    return {key: getattr(config, key) for key in CONFIG_KEYS}


def build_conversion_metadata(checkpoint: Checkpoint, plan: Plan, table: Table) -> ConversionMetadata:
    """Return the metadata without its history, which `add_history` sets, and its checksums, which the format sets."""
    release = checkpoint.release
    is_unchanged = release and checkpoint.config == release.config and plan.dtype == checkpoint.dtype
    return ConversionMetadata(
        layout=Path(table.name).name,
        config=get_config_values(checkpoint.model_config) if checkpoint.model_config else {},
        release=release.name if release and is_unchanged else None,
        tokenizer_identity=checkpoint.tokenizer_identity,
        table=None if table.is_builtin else table.document,
        settings=checkpoint.settings.to_json(),
    )


def build_history(
    source: Checkpoint, rewritten: Checkpoint, plan: Plan, table: Table, *, will_calibrate: bool, reads_values: bool
) -> History:
    """Return the history of `source` plus the steps of this conversion. `rewritten` is `source` after its rewrites.

    Only quantization reads the weights for a digest. Any other output can be compared with its source bit for bit.
    """
    layout = Path(source.table.name).name
    steps = list(read_history(source.container, verify_checksums=reads_values))
    if steps and steps[-1].operation is Operation.RESCALE_QUERIES and is_transformers_layout(layout):
        steps.append(HistoryStep(Operation.REUSE, layout))
    if filter_notes(source.notes, RewriteNote):
        steps.append(HistoryStep(Operation.FOLD_CLASS_FEATURES))
    steps += list_rewrite_steps(source, rewritten)
    if relu.is_stored_as_gelu(rewritten.config, table):
        steps.append(HistoryStep(Operation.RELU_AS_GELU, layout))
    if plan.block_types:
        digest = compute_digest(rewritten.variables) if reads_values else None
        step = HistoryStep(Operation.QUANTIZE, layout, dtype=plan.dtype, is_calibrated=will_calibrate)
        steps.append(replace(step, source_digest=digest))
    return tuple(steps)


def list_rewrite_steps(source: Checkpoint, rewritten: Checkpoint) -> History:
    """Return the steps by which `apply_exact_rewrites` made `rewritten` from `source`."""
    layout, steps = Path(source.table.name).name, []
    if "attention_scales" in source.config.find_differences(rewritten.config):
        steps.append(HistoryStep(Operation.RESCALE_QUERIES, layout, attention_scales=source.config.attention_scales))
    if LM_HEAD_BIAS in source.variables.keys() - rewritten.variables.keys():
        steps.append(HistoryStep(Operation.FOLD_HEAD_BIAS, layout))
    return tuple(steps)


def add_history(output: OutputFiles, history: History) -> None:
    """Store `history` in the conversion metadata, or in the settings sidecar of a format that cannot store that."""
    assert output.contents.conversion_metadata
    output.contents.conversion_metadata = metadata = replace(output.contents.conversion_metadata, history=history)
    if history and not output.destination.format.stores_conversion_metadata:
        entries = {SIDECAR_KEY: [step.to_json() for step in history]}
        output.extend_settings_sidecar(entries, "history_sidecar", "how the weights were changed")
    # When transformers saves a model again, it drops the weights' metadata, but keeps an unknown config key.
    is_changed = any(step.operation not in (Operation.MERGE_ADAPTER, Operation.REUSE) for step in history)
    if is_changed and is_transformers_layout(metadata.layout) and (config := output.sidecar_files.get("config.json")):
        steps = [step.to_json() for step in mark_reused(history)]
        output.sidecar_files["config.json"] = serialize_json(json.loads(config) | {SIDECAR_KEY: steps})
