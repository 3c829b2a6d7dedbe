"""Resolves a SOURCE to a weights file, downloads it if necessary, and reads its header."""

import os
from dataclasses import replace
from pathlib import Path

from gpt2port.errors import CorruptFileError, Gpt2PortError, InvalidOptionError, MissingOptionError, SourceNotFoundError
from gpt2port.formats import (
    bundle,
    dcp,
    find_read_only_models,
    hf_directory,
    list_output_formats,
    read_container,
    shards,
)
from gpt2port.formats.bundle import checkpoint_state
from gpt2port.formats.container import Container
from gpt2port.formats.file_detection import (
    is_llmc_auxiliary_file,
    is_model_signature,
    is_third_party_onnx,
    reject_split_file,
)
from gpt2port.formats.shards import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES
from gpt2port.hub.addresses import format_hub_hint, parse_hub_source
from gpt2port.hub.release_cache import ensure_release_files, is_valid_release_file, read_last_download
from gpt2port.loading.detect_layout import detect_layout_match
from gpt2port.loading.source_errors import build_no_model_error
from gpt2port.mapping import load_table, shapes
from gpt2port.model import releases
from gpt2port.model.releases import CHECKPOINT_PREFIX, DATA_FILE, INDEX_FILE, REQUIRED_FILES, Release
from gpt2port.model.schema import drop_tied_lm_head, get_schema_table
from gpt2port.options import READERS, Source, SourceOptions
from gpt2port.tensors import Checksum, MetaTensor, map_in_parallel
from gpt2port.tokenizer import FILE_NAMES
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import format_truncated_list
from gpt2port.utils.files import file_exists, get_cache_directory, read_file_prefix
from gpt2port.utils.notes import Note
from gpt2port.utils.staging import find_staged_copy

SIDECAR_FILE_NAMES = {checkpoint_state.FILE_NAME, "hparams.json", "config.json", "generation_config.json", *FILE_NAMES}


def locate_source(source: Source | None, options: SourceOptions, *, headers_only: bool) -> Container:
    """Return the header of `source`; None means the last downloaded release. `headers_only` downloads no weights."""
    reader = options.get("reader")
    if source is None:
        last_release, directory = read_last_download()
        is_cached = directory == get_cache_directory() / last_release.name
        if not is_cached and last_release.pins[INDEX_FILE].matches_file(directory / INDEX_FILE):
            return read_local_header(directory / CHECKPOINT_PREFIX, reader)
        return locate_release(last_release, options, headers_only=headers_only)
    if not isinstance(source, str | os.PathLike) or source == "":
        raise InvalidOptionError(
            f"{source!r:.60} is not a source.", "Give a size such as 124M, a path, or hf://OWNER/NAME."
        )
    if address := parse_hub_source(source):
        return _read_hub_header(address, options, headers_only=headers_only)
    if isinstance(source, str) and (release := releases.find_release(source)):
        local_copy = _find_local_release(source, release, reader)
        return local_copy or locate_release(release, options, headers_only=headers_only)
    return _read_model_or_adapter(Path(os.path.expanduser(source)), reader)  # noqa: PTH111 - `~name` may be a file name


def _read_hub_header(address: str, options: SourceOptions, *, headers_only: bool) -> Container:
    from gpt2port.hub.repos import fetch_model  # huggingface_hub is slow to import

    reader = options.get("reader")
    headers_only = headers_only and reader != "tensorflow"  # TensorFlow opens the files itself
    fetched = fetch_model(address, headers_only=headers_only, progress=options.get("progress", False))
    container = read_local_header(fetched.path, reader)
    notes = container.notes + fetched.notes
    if not all(path.exists() for path in fetched.digests):
        text = "only the headers were fetched; the weights are checked against their digests once downloaded"
        notes.append(Note("headers_only", text))
    return replace(container, index_digest=fetched.get_digest(container.path) or container.index_digest, notes=notes)


def _read_model_or_adapter(path: Path, reader: str | None) -> Container:
    """Read the adapter if the directory has one, whatever else it contains, as transformers does."""
    directory = path.parent if path.name == ADAPTER_CONFIG_FILE or _is_sidecar_file(path) else path
    if not hf_directory.is_adapter_directory(directory) or find_staged_copy(directory):
        return read_local_header(path, reader)
    for name in ADAPTER_WEIGHT_FILES:
        if os.path.lexists(directory / name):
            return read_local_header(directory / name, reader)
    raise CorruptFileError(
        f"{directory} contains an adapter config ({ADAPTER_CONFIG_FILE}), but not {' or '.join(ADAPTER_WEIGHT_FILES)}.",
        "Copy the whole directory again, or give the path of a weights file.",
    )


def _is_sidecar_file(path: Path) -> bool:
    return path.name in SIDECAR_FILE_NAMES and path.is_file() and not _is_model_named_checkpoint(path)


def _is_model_named_checkpoint(path: Path) -> bool:
    """A script may save its weights under the name of TensorFlow's state file."""
    return path.name == checkpoint_state.FILE_NAME and path.is_file() and is_model_signature(read_file_prefix(path))


def read_local_header(path: Path, reader: str | None = None) -> Container:
    """Return the header of the model at `path`: a directory, a TensorFlow prefix, or any of the model's files."""
    if reader not in (None, *READERS):
        raise InvalidOptionError(f"{reader} is not a reader.", "Give native or tensorflow.")
    if _is_sidecar_file(path):
        path = path.parent
    if copy_path := find_staged_copy(path):
        container = read_local_header(copy_path, reader)
        text = (
            f"a run was killed while it replaced {path}, so this is the complete copy that it left; "
            "other programs find no model there until that command is run again"
        )
        container.notes.append(Note("interrupted_replacement", text))
        return container

    weights_path, notes = _find_weights_file(path) if path.is_dir() else (path, [])
    prefix = _find_tensorflow_prefix(weights_path)
    is_dcp_directory = weights_path != path and dcp.is_checkpoint_file(weights_path)  # its reader names a missing file
    if not (prefix or is_dcp_directory or file_exists(weights_path) or weights_path.exists()):
        hint = format_hub_hint(path.as_posix()) + releases.suggest_release(str(path))
        raise SourceNotFoundError(
            f"{path} does not exist.",
            f"{hint}A source is a size ({', '.join(releases.RELEASES)}), a file, a directory, a checkpoint "
            "prefix or hf://OWNER/NAME.",
        )
    if prefix:
        container = bundle.read_with_tensorflow(prefix) if reader == "tensorflow" else bundle.read(prefix)
    elif reader == "tensorflow":
        raise InvalidOptionError(
            f"{weights_path} is not a TensorFlow checkpoint.", f"Omit {format_option('reader', reader)}."
        )
    else:
        container = _read_file_header(weights_path)
    container.notes += notes
    return container


def _find_weights_file(directory: Path) -> tuple[Path, list[Note]]:
    """Return the entry point of the only model in `directory`, with notes on how it was selected."""
    names = sorted(path.name for path in directory.iterdir() if not path.name.startswith("."))
    prefixes = checkpoint_state.list_prefixes(directory)
    hf_names = [name for name in hf_directory.ENTRY_FILES if name in names]
    dcp_names = dcp.find_checkpoints(directory)
    if prefixes and not (hf_names or dcp_names):
        return checkpoint_state.select_prefix(directory, prefixes)
    suffixes = (".ckpt", shards.INDEX_SUFFIX, *(suffix for item in list_output_formats() for suffix in item.suffixes))
    suffix_matches = [name for name in names if name.lower().endswith(suffixes) and not (directory / name).is_dir()]
    model_names = [name for name in suffix_matches if not _is_auxiliary_file(directory / name)]
    pickle_names = [name for name in names if name.lower().endswith(".pkl") and name not in FILE_NAMES]  # DialoGPT's
    onnx_names = [name for name in load_table("onnx").directory.weights.values() if (directory / name).is_file()]
    preferred = hf_names[:1] or dcp_names or model_names or find_read_only_models(names) or pickle_names or onnx_names
    candidates = [f"{prefix}.index" for prefix in prefixes] + (preferred or suffix_matches)
    candidates = candidates or [name for name in names if _is_model_named_checkpoint(directory / name)]
    if len(candidates) == 1:
        return directory / candidates[0], []
    if candidates:
        raise MissingOptionError(
            f"{directory} contains several models.",
            f"Give one of these as the source: {format_truncated_list(candidates)}.",
        )
    raise build_no_model_error(directory, names)


def _is_auxiliary_file(path: Path) -> bool:
    """Return whether `path` is training state or an export, which have the same suffixes as weights files."""
    start = read_file_prefix(path) if path.is_file() else b""
    is_training_state = shards.TRAINING_STATE_PATTERN.fullmatch(path.name)
    return bool(is_training_state or is_llmc_auxiliary_file(start) or is_third_party_onnx(start))


def _find_tensorflow_prefix(path: Path) -> Path | None:
    """Return the prefix of the TensorFlow checkpoint that `path` names or belongs to. Raise for a split file."""
    if bundle.get_index_path(path).exists():
        return path
    reject_split_file(path)
    if prefix := checkpoint_state.get_prefix(path):
        return prefix
    if path.exists() or not path.parent.is_dir():
        return None
    return path if path.name in checkpoint_state.list_prefixes(path.parent) else None  # it lacks its index


def _read_file_header(path: Path) -> Container:
    if dcp.is_checkpoint_file(path):
        return dcp.read(path)
    if (index_name := shards.get_index_name(path.name)) and file_exists(path.with_name(index_name)):
        path = path.with_name(index_name)
    return shards.read_shards(path) if path.name.endswith(shards.INDEX_SUFFIX) else read_container(path)


def locate_release(release: Release, options: SourceOptions, *, headers_only: bool) -> Container:
    """Return the header of `release` from the cache. Unless `headers_only`, download it if it is missing or corrupt."""
    directory, reader = get_cache_directory() / release.name, options.get("reader")
    if all(is_valid_release_file(release, directory, name) for name in REQUIRED_FILES if name != DATA_FILE):
        container = bundle.read(directory / CHECKPOINT_PREFIX)
        # Verify through the tensor objects that will be read, so that no CRC is computed twice.
        if not container.read_error and (headers_only or all(map_in_parallel(Checksum.is_valid, container.checksums))):
            return read_local_header(directory / CHECKPOINT_PREFIX, reader) if reader else container
    if headers_only:
        return _build_release_header(release, directory)
    ensure_release_files(release, directory, REQUIRED_FILES, progress=options.get("progress", False))
    return read_local_header(directory / CHECKPOINT_PREFIX, reader)


def _build_release_header(release: Release, directory: Path) -> Container:
    """Return the header that `release` will have once it is downloaded to `directory`."""
    table, sizes, digest = get_schema_table(), release.config.sizes, release.pins[INDEX_FILE].sha256
    container = Container({}, path=directory / CHECKPOINT_PREFIX, format=bundle.FORMAT, files=[], index_digest=digest)
    container.notes.append(Note("release_not_downloaded", f"{release.name} has not been downloaded yet"))
    for pattern, name, _ in table.iter_variables(sizes):
        if pattern in table.rules:
            container.tensors[name] = MetaTensor(shapes.evaluate_shape(table.variables[pattern], sizes), "float32")
    return container


def _find_local_release(name: str, release: Release, reader: str | None) -> Container | None:
    """Return the local model called `name`, such as `124M`, if it is `release`. Raise if it is another model."""
    try:
        container = _read_model_or_adapter(Path(name), reader)
        if not container.read_error and _has_release_weights(container, release):
            return container
        cause = "is incomplete" if container.read_error else "has other weights"
    except SourceNotFoundError:
        return None
    except Gpt2PortError:
        cause = "cannot be opened"
    alias = next(alias for alias in [release.name, *release.aliases, release.name.lower()] if alias != name)
    raise MissingOptionError(
        f"{name} is both a size and a local checkpoint, which {cause}.",
        f"Write .{os.sep}{name} for the local one, or {alias} for OpenAI's.",
    )


def _has_release_weights(container: Container, release: Release) -> bool:
    digest = release.pins[INDEX_FILE].sha256
    variables = detect_layout_match(container, None).variables
    return container.index_digest == digest or bundle.compute_index_digest(drop_tied_lm_head(variables)) == digest
