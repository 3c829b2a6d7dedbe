"""Builds a `Checkpoint` from a file's header and its sidecar files. No tensor value is read."""

import fnmatch
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpt2port.errors import Gpt2PortError, InvalidOptionError, UnsupportedModelError
from gpt2port.formats.container import Container
from gpt2port.loading import detect_layout, find_tokenizer
from gpt2port.loading.effective_tensors import merge_reparametrized_tensors, reject_reparametrized_tie
from gpt2port.loading.folded_norms import restore_folded_norms
from gpt2port.loading.resolve_config import resolve_config
from gpt2port.loading.resolve_settings import get_constant_settings, resolve_settings
from gpt2port.mapping import Table
from gpt2port.mapping.names import summarize_names
from gpt2port.model import relu
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig
from gpt2port.model.releases import Release
from gpt2port.model.schema import LM_HEAD_WEIGHT, TOKEN_EMBEDDING, get_matrix_dtype
from gpt2port.options import SourceOptions
from gpt2port.tensors import Tensor, dtypes
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import build_title
from gpt2port.utils.notes import Note, OmissionNote


def build_checkpoint(container: Container, options: SourceOptions) -> Checkpoint:
    """Detect the layout of `container`, resolve its config and settings, and attach its tokenizer."""
    layout = options.get("from_layout")
    if custom_table := detect_layout.find_custom_table(container, layout):
        return attach_tokenizer(_build_custom_checkpoint(container, custom_table, options), options)
    patterns = get_skip_patterns(options)
    stored_container, container = container, restore_folded_norms(merge_reparametrized_tensors(container), patterns)
    table_match = detect_layout.detect_layout_match(container, layout, patterns)
    embedding_names = table_match.sources[TOKEN_EMBEDDING]
    if table_match.sources.get(LM_HEAD_WEIGHT, embedding_names) == embedding_names:
        reject_reparametrized_tie(stored_container, [name for name in embedding_names if name in container.tensors])
    table, release = table_match.table, detect_layout.detect_release(container, table_match.table)

    config, saved, config_notes, is_activation_known = resolve_config(
        container, table_match, release, n_head=options.get("n_head"), is_layout_given=layout is not None
    )
    release = release if release and config == release.config else None
    settings, config_paths = resolve_settings(
        container, table, saved.layout_config, saved.current_configs, use_metadata=bool(saved.recorded_values)
    )
    settings |= get_constant_settings(table)

    dtype = container.quantization or get_matrix_dtype(table_match.variables)
    if relu.is_stored_as_gelu(config, table) and dtype != "float32":
        raise UnsupportedModelError(
            f"{container.path} is a ReLU model that was rounded to {dtype}; its rescaled weights require float32.",
            "Give the float32 file that it was made from.",
        )
    file_notes = report_ignored_metadata(container, table.config.container_key)
    file_notes += report_skipped_tensors(table_match.skipped_on_request, patterns)
    checkpoint = Checkpoint(
        title=format_title(container, table, dtype, config, release),
        container=container,
        table=table,
        variables=relu.unscale_mlp_weights(
            add_finite_checks(table_match.variables, table_match.sources, container.path), config, table
        ),
        dtype=dtype,
        model_config=config,
        is_activation_known=is_activation_known,
        settings=settings.drop_stale_labels(config),
        release=release,
        slots=table_match.build_slots(),
        extra_heads={head: container.tensors[name] for head, name in table_match.extra_heads.items()},
        skipped_tensors={name: container.tensors[name] for name in table_match.skipped if name in container.tensors},
        files=[*container.files, *config_paths],
        notes=[*container.notes, *file_notes, *config_notes],
        show_progress=options.get("progress", False),
    )
    return attach_tokenizer(checkpoint, options)


def format_title(container: Container, table: Table, dtype: str, config: ModelConfig, release: Release | None) -> str:
    summary = f"{container.format.name} format, {table.name} layout, {dtype}, "
    summary += f"n_layer {config.n_layer}, n_embd {config.n_embd}"
    return build_title(container.path, f"OpenAI's {release.name}, {summary}" if release else summary)


def _build_custom_checkpoint(container: Container, table: Table, options: SourceOptions) -> Checkpoint:
    """Build the checkpoint of a model whose `table` defines its own [variables]."""
    patterns = get_skip_patterns(options)
    table_match = detect_layout.match_custom_table(container, table, patterns)
    notes = [Note("tensors_skipped", f"skipped: {summarize_names(table_match.skipped)}")] if table_match.skipped else []
    return Checkpoint(
        title=str(container.path),
        container=container,
        table=table,
        variables=add_finite_checks(table_match.variables, table_match.sources, container.path),
        dtype=container.quantization
        or dtypes.promote_dtypes(tensor.dtype for tensor in table_match.variables.values()),
        model_config=None,
        custom_sizes=table_match.sizes,
        files=container.files,
        notes=[*notes, *report_skipped_tensors(table_match.skipped_on_request, patterns)],
        show_progress=options.get("progress", False),
    )


def attach_tokenizer(checkpoint: Checkpoint, options: SourceOptions) -> Checkpoint:
    """Return `checkpoint` with the tokenizer that `options` names, or else the one that was saved with it."""
    container, table, settings = checkpoint.container, checkpoint.table, checkpoint.settings
    if (tokenizer_source := options.get("tokenizer")) is None:
        tokenizer, is_inferred, note = _find_saved_tokenizer(checkpoint)
    else:
        tokenizer = find_tokenizer.load_tokenizer_option(tokenizer_source, checkpoint.show_progress)
        is_inferred, note, replaced = False, None, None
        with suppress(Gpt2PortError):  # a corrupt tokenizer is a valid reason to pass another
            replaced = _find_saved_tokenizer(checkpoint).tokenizer
        settings = find_tokenizer.update_settings_for_new_tokenizer(settings, replaced, tokenizer)
    tokenizer = tokenizer and find_tokenizer.add_adjacent_chat_templates(tokenizer, container, table)
    evidence, metadata = None, container.conversion_metadata
    if not (tokenizer or checkpoint.release):
        evidence = find_tokenizer.find_evidence_against_gpt2_tokenizer(
            container, table, settings, checkpoint.vocab_size
        )
    return replace(
        checkpoint,
        settings=settings,
        own_tokenizer=tokenizer,
        is_tokenizer_inferred=is_inferred,
        missing_tokenizer_identity=metadata.tokenizer_identity if metadata and not tokenizer else None,
        non_gpt2_tokenizer_evidence=evidence,
        files=[*checkpoint.files, *(tokenizer.paths if tokenizer else ())],
        notes=[*checkpoint.notes, *([note] if note else [])],
    )


def _find_saved_tokenizer(checkpoint: Checkpoint) -> find_tokenizer.TokenizerSearchResult:
    result = find_tokenizer.find_model_tokenizer(checkpoint.container, checkpoint.table, checkpoint.vocab_size)
    tokenizer = result.tokenizer and result.tokenizer.with_class(checkpoint.settings.tokenizer_class)
    return result._replace(tokenizer=tokenizer)


def add_finite_checks(variables: dict[str, Tensor], sources: dict[str, list[str]], path: Path) -> dict[str, Tensor]:
    """Return `variables`, each of which raises when read if it contains NaN or infinity. `sources` are their names."""
    advice = "The training run diverged or the file is corrupt: use an earlier checkpoint."
    return {
        name: tensor.require_finite(f"{path}: {summarize_names(sources[name])} contains NaN or infinity.", advice)
        for name, tensor in variables.items()
    }


def get_skip_patterns(options: SourceOptions) -> list[str]:
    skip = options.get("skip") or []
    patterns = list(skip) if isinstance(skip, list | tuple) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidOptionError(f"skip is {skip!r:.60}.", "Give a pattern such as 'probe.*', or a list of them.")
    return list(map(str, patterns))


def report_skipped_tensors(skipped_names: list[str], patterns: list[str]) -> list[Note]:
    notes: list[Note] = []
    if skipped_names:
        notes.append(OmissionNote("tensors_skipped", f"skipped, as asked: {summarize_names(skipped_names)}"))
    return notes + [
        Note("skip_pattern_unused", f"{format_option('skip', pattern)} matches no tensor that can be skipped")
        for pattern in patterns
        if not fnmatch.filter(skipped_names, pattern)
    ]


def report_ignored_metadata(container: Container, config_key: str | None) -> list[Note]:
    notes = []
    if container.state_dict_key and (keys := [key for key in container.metadata if key != config_key]):
        text = f"skipped the checkpoint's other entries: {summarize_names(keys, max_count=8)}"
        notes.append(Note("entries_skipped", text))
    if container.stale_checksums:
        text = "another program saved this file again, so the checksums in its metadata were not applied"
        notes.append(Note("checksums_not_applied", text))
    return notes
