"""Selects one of a directory's TensorFlow checkpoints: by the `checkpoint` state file, or else by the highest step."""

import re
from pathlib import Path

from gpt2port.errors import CorruptFileError, Gpt2PortError, MissingOptionError
from gpt2port.utils.files import decode_text, file_exists, read_small_file
from gpt2port.utils.notes import Note

FILE_NAME = "checkpoint"
_BUNDLE_FILE_NAME = re.compile(r"(.+)\.(index|meta|data-\d{5}-of-\d{5})", re.DOTALL)
_PATH_LINE = re.compile(rb"""^\s*model_checkpoint_path\s*:\s*(["'])(.*)\1""", re.MULTILINE)


def encode_state_file(prefix: str) -> bytes:
    """Return a `checkpoint` file that points to `prefix`."""
    return f'model_checkpoint_path: "{prefix}"\nall_model_checkpoint_paths: "{prefix}"\n'.encode()


def get_prefix(path: Path) -> Path | None:
    """Return the prefix of a checkpoint's index, graph or data file, or None for any other `path`."""
    match = _BUNDLE_FILE_NAME.fullmatch(path.name)
    return path.with_name(match[1]) if match else None


def list_prefixes(directory: Path) -> list[str]:
    """Include a data file without an index, so that an incomplete last step raises instead of being skipped."""
    paths = [path for path in directory.iterdir() if path.suffix != ".meta" and not path.name.startswith(".")]
    return sorted({prefix.name for path in paths if (prefix := get_prefix(path))})


def select_prefix(directory: Path, prefixes: list[str]) -> tuple[Path, list[Note]]:
    """Return the prefix to open, and notes on the selection."""
    state_path, first_prefix = directory / FILE_NAME, directory / prefixes[0]
    advice = f"Specify one of these as the source: {', '.join(prefixes)}."
    if state_path.is_file() or (len(prefixes) > 1 and file_exists(state_path)):  # irrelevant with one prefix
        try:
            names = _read_prefix_candidates(state_path)
        except Gpt2PortError:
            if len(prefixes) > 1:
                raise
            return first_prefix, [Note("checkpoint_state_invalid", f"ignored {state_path}, which names no checkpoint")]
        if existing_names := [name for name in names if name in prefixes]:
            return directory / existing_names[0], []
        cause = f"{state_path} names {names[0]}, which is not in the directory"
        if len(prefixes) > 1:
            raise CorruptFileError(f"{cause}.", advice)
        return first_prefix, [Note("checkpoint_state_stale", f"{cause}; selected {prefixes[0]}")]
    if len(prefixes) == 1:
        return first_prefix, []
    steps = [match for name in prefixes if (match := re.fullmatch(r"(.*\D|)(\d+)", name))]
    if len(steps) < len(prefixes) or len({match[1] for match in steps}) > 1:
        raise MissingOptionError(f"{directory} contains unrelated checkpoints.", advice)
    latest = max(steps, key=lambda match: int(match[2]))[0]
    return directory / latest, [Note("latest_step_selected", f"selected {latest}, the highest of {len(steps)} steps")]


def _read_prefix_candidates(state_path: Path) -> list[str]:
    """Return the base name with C escapes decoded, as TensorFlow writes it, and verbatim, as users type it."""
    line = _PATH_LINE.search(decode_text(read_small_file(state_path)).encode())
    if not line:
        raise CorruptFileError(f"{state_path} names no checkpoint.", "Specify a checkpoint's .index as the source.")
    unescaped = re.sub(
        rb"""\\(?:([0-3][0-7]{2})|([\\'"]))""", lambda match: match[2] or bytes([int(match[1], 8)]), line[2]
    )
    return [re.split(r"[\\/]", path.decode(errors="replace"))[-1] for path in (unescaped, line[2])]
