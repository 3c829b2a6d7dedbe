"""Adds the tokenizer to an output: as files in its directory, embedded in the weights file, or as sidecar files."""

import json
import os
from dataclasses import replace

from gpt2port.export.destination import Destination
from gpt2port.export.writer import OutputFiles
from gpt2port.loading.weight_history import is_transformers_layout
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.tokenizer import Tokenizer, gpt2
from gpt2port.tokenizer.export import build_tokenizer_json
from gpt2port.tokenizer.file_names import TOKENIZER_CONFIG
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import serialize_json
from gpt2port.utils.notes import Note

# GPT2Tokenizer defaults to an empty vocabulary, but raises if `merges` is a string. tokenizer.json overrides it.
_MISSING_TOKENIZER_CONFIG = {"merges": "This model has no tokenizer. Delete this file if you add one."}


def add_tokenizer(checkpoint: Checkpoint, output: OutputFiles) -> None:
    destination, n_ctx = output.destination, checkpoint.sizes.get("n_ctx")
    # The fallback to GPT-2's tokenizer is written only if the output's program requires a tokenizer.
    is_required = destination.has_tokenizer_files or destination.format.requires_tokenizer
    tokenizer = checkpoint.tokenizer if is_required else checkpoint.own_tokenizer
    if tokenizer is None:
        if is_required:
            reason = checkpoint.missing_tokenizer_reason
            text = f"the source {reason}; {format_option('tokenizer')} gives the output one"
            output.notes.append(Note("tokenizer_missing", text))
        is_for_transformers = destination.is_directory and destination.table.directory.tokenizer == "hf"
        if is_for_transformers and not os.path.lexists(destination.directory / TOKENIZER_CONFIG):
            output.sidecar_files[TOKENIZER_CONFIG] = serialize_json(_MISSING_TOKENIZER_CONFIG)
        return
    if tokenizer.error_message:
        text = f"gpt2port cannot run the tokenizer, and only copies its files: {', '.join(tokenizer.files)}"
        output.notes.append(Note("tokenizer_unusable", text))

    files = _build_directory_files(tokenizer, checkpoint, destination) if destination.tokenizer_style else {}
    if kept_paths := destination.kept_tokenizer_paths:  # staged unchanged, since verification loads them
        output.sidecar_files |= {destination.get_relative_name(path): path.read_bytes() for path in kept_paths}
        files = {name: data for name, data in files.items() if not (destination.directory / name).exists()}
    elif files or not destination.tokenizer_style:
        output.destination = replace(destination, replaces_tokenizer=True)
    output.sidecar_files |= files

    if destination.has_tokenizer_files:
        return
    if destination.format.stores_tokenizer:
        output.contents.tokenizer = tokenizer
    elif not (_is_default_gpt2_tokenizer(tokenizer, n_ctx) and tokenizer.size == checkpoint.vocab_size):
        sidecars = {f"{destination.weights_name}.{name}": data for name, data in tokenizer.files.items()}
        output.sidecar_files |= sidecars
        output.notes.append(Note("tokenizer_sidecar", f"the tokenizer is in sidecar files: {', '.join(sidecars)}"))


def add_program_tokenizer_file(checkpoint: Checkpoint, output: OutputFiles) -> None:
    """Add a file such as llm.c's. Its name is fixed, so models in one directory share it, and an equal one stays."""
    build_files, tokenizer = output.destination.format.build_tokenizer_files, checkpoint.valid_tokenizer
    if build_files is None or tokenizer is None:
        return
    files = build_files(tokenizer, checkpoint.vocab_size, checkpoint.special_ids)
    if not files:
        text = "the program's own tokenizer file cannot store these tokens, so it will print ids"
        output.notes.append(Note("program_tokenizer_unsupported", text))
    for name, data in files.items():
        path = output.destination.directory / name
        if not (path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data):
            output.sidecar_files[name] = data
        output.notes.append(Note("program_tokenizer_file", f"the sidecar file {name} lets the program print text"))


def _build_directory_files(tokenizer: Tokenizer, checkpoint: Checkpoint, destination: Destination) -> dict[str, bytes]:
    """Return the tokenizer files that the directory's program reads."""
    assert destination.tokenizer_style
    if destination.has_tokenizer_files:
        tokenizer.validate_files()
    files = tokenizer.build_files(destination.tokenizer_style, other_names=destination.list_unrelated_names())
    if destination.table.directory.tokenizer_json and not tokenizer.error_message:
        files |= build_tokenizer_json(tokenizer.pipeline)
    if TOKENIZER_CONFIG not in files:
        return files
    original, n_ctx = json.loads(files[TOKENIZER_CONFIG]), checkpoint.sizes.get("n_ctx")
    if destination.tokenizer_style != "hf" and _is_default_gpt2_tokenizer(tokenizer, n_ctx):
        return {name: data for name, data in files.items() if name != TOKENIZER_CONFIG}
    if not isinstance(original, dict):  # the tokenizer is unusable
        return files
    config = {key: value for key, value in original.items() if {key: value} != _MISSING_TOKENIZER_CONFIG}
    if destination.tokenizer_style == "hf" and not tokenizer.error_message:
        max_length = config.get("model_max_length")
        if n_ctx and not (isinstance(max_length, int | float) and max_length <= n_ctx):
            config["model_max_length"] = n_ctx  # or truncation=True would overrun the context
        # Classes such as BERT's return token_type_ids. transformers adds them as token embeddings; optimum raises.
        may_use_token_types = is_transformers_layout(checkpoint.table.name) and not destination.format.stores_graph
        has_default_inputs = config["tokenizer_class"].startswith("GPT2") and "model_input_names" not in config
        if not (may_use_token_types or has_default_inputs):
            config["model_input_names"] = gpt2.DEFAULT_SETTINGS["model_input_names"]
    return files if config == original else files | {TOKENIZER_CONFIG: serialize_json(config)}


def _is_default_gpt2_tokenizer(tokenizer: Tokenizer, n_ctx: int | None) -> bool:
    """model_max_length=`n_ctx` counts as a default, since an output for transformers gets it anyway."""
    return tokenizer.identity == "gpt2" and tokenizer.nondefault_settings in ({}, {"model_max_length": n_ctx})
