"""gpt2port's cache: one directory for each release, with OpenAI's original files."""

import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from gpt2port.errors import DestinationError, NetworkError
from gpt2port.formats import bundle
from gpt2port.model import releases
from gpt2port.model.releases import CHECKPOINT_PREFIX, DATA_FILE, GRAPH_FILE, INDEX_FILE, TOKENIZER_FILES, Release
from gpt2port.tensors import Checksum, map_in_parallel
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.arguments import format_option, has_option
from gpt2port.utils.display import print_status
from gpt2port.utils.files import get_cache_directory, lock_file, sync_and_rename

_LAST_DOWNLOAD_NAME, _WORK_DIRECTORY_NAME, _LOCK_NAME = "last-download.txt", ".partial", ".lock"


def record_last_download(release: Release, directory: Path) -> None:
    """Record the last download, for commands without a SOURCE. A read-only cache is not an error."""
    with suppress(OSError):
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        temporary_path = get_cache_directory() / f"{_LAST_DOWNLOAD_NAME}.{os.getpid()}"
        temporary_path.write_bytes(release.name.encode() + b"\n" + os.fsencode(directory))
        temporary_path.replace(get_cache_directory() / _LAST_DOWNLOAD_NAME)


def read_last_download() -> tuple[Release, Path]:
    with suppress(OSError):
        name, _, directory = os.fsdecode((get_cache_directory() / _LAST_DOWNLOAD_NAME).read_bytes()).partition("\n")
        if release := releases.find_release(name):
            return release, Path(directory)
    return releases.require_release("124M"), get_cache_directory() / "124M"


def is_valid_release_file(release: Release, directory: Path, name: str) -> bool:
    """Return whether the file `name` in `directory` is the release's.

    If the index is valid, the data file is checked by its CRCs, which cover every byte at ten times SHA-256's speed.
    """
    pin, path = release.pins[name], directory / name
    if name == DATA_FILE and release.pins[INDEX_FILE].matches_file(directory / INDEX_FILE):
        if not path.is_file() or path.stat().st_size != pin.size:
            return False
        return all(map_in_parallel(Checksum.is_valid, bundle.read(directory / CHECKPOINT_PREFIX).checksums))
    return pin.sha256 is not None and pin.matches_file(path)


def load_gpt2_tokenizer(progress: bool = False) -> Tokenizer:
    """Return GPT-2's tokenizer from any cached release, or else download it without the weights."""
    for release in releases.RELEASES.values():
        directory = get_cache_directory() / release.name
        if all(is_valid_release_file(release, directory, name) for name in TOKENIZER_FILES):
            break
    else:
        directory = get_cache_directory() / "tokenizer"
        ensure_release_files(releases.require_release("124M"), directory, list(TOKENIZER_FILES), progress=progress)
    return Tokenizer({name: (directory / name).read_bytes() for name in TOKENIZER_FILES}, str(directory))


def ensure_release_files(
    release: Release,
    directory: Path,
    names: Sequence[str],
    *,
    source: str | None = None,
    replace: bool = True,
    progress: bool = False,
) -> None:
    def list_invalid_files() -> list[str]:
        return [name for name in names if not is_valid_release_file(release, directory, name)]

    def print_waiting_message() -> None:
        if progress:
            print_status("Waiting for another process that is downloading the same files\n")

    # A mount without locks is safe too, since a file is renamed only after its digest is verified.
    lock = lock_file(directory / _LOCK_NAME, on_contention=print_waiting_message)
    if not list_invalid_files():
        if (directory / _WORK_DIRECTORY_NAME).exists():  # left by a run that was killed just before its end
            with suppress(OSError), lock:  # the cache may be read-only
                shutil.rmtree(directory / _WORK_DIRECTORY_NAME)
        return
    directory.mkdir(parents=True, exist_ok=True)
    with lock:
        if missing_names := list_invalid_files():
            if not replace and (modified_names := [name for name in missing_names if (directory / name).exists()]):
                raise DestinationError(
                    f"{directory} has files that differ from OpenAI's {release.name}: {', '.join(modified_names)}.",
                    "They may be a fine-tune. "
                    f"Choose another {format_option('dir')}, or replace them with {format_option('force', True)}.",
                )
            if DATA_FILE in missing_names and INDEX_FILE not in missing_names:
                missing_names.insert(0, INDEX_FILE)  # the data file is verified by its CRCs
            _fetch_release_files(release, directory, missing_names, source, progress)
        shutil.rmtree(directory / _WORK_DIRECTORY_NAME, ignore_errors=True)


def _fetch_release_files(
    release: Release, directory: Path, missing_names: list[str], source: str | None, progress: bool
) -> None:
    from gpt2port.hub.client import FetchError  # huggingface_hub is slow to import
    from gpt2port.hub.download_sources import OPENAI_BASE_URL, DownloadRequest, select_download_sources

    work_directory, causes = directory / _WORK_DIRECTORY_NAME, []
    is_valid = partial(is_valid_release_file, release)
    request = DownloadRequest(release, missing_names, work_directory, progress, is_valid)
    for source_name, fetch_files in select_download_sources(source).items():
        work_directory.mkdir(exist_ok=True)
        try:
            fetch_files(request)
            if corrupt_names := [name for name in missing_names if not is_valid(work_directory, name)]:
                for name in corrupt_names:
                    (work_directory / name).unlink(missing_ok=True)
                raise FetchError(f"{corrupt_names[0]} does not match the pinned digest")
        except FetchError as error:
            causes.append(f"  {source_name}: {error}")
            continue
        # The index is moved last, since it marks the directory as a checkpoint.
        for name in sorted(missing_names, key=lambda name: name == INDEX_FILE):
            sync_and_rename(work_directory / name, directory / name)
        if (work_directory / GRAPH_FILE).exists() and not (directory / GRAPH_FILE).exists():
            sync_and_rename(work_directory / GRAPH_FILE, directory / GRAPH_FILE)
        return
    if not any(work_directory.iterdir()):
        work_directory.rmdir()
    subject = f"GPT-2 {release.name}" if DATA_FILE in missing_names else f"GPT-2's {', '.join(missing_names)}"
    urls = [f"  {OPENAI_BASE_URL}/{release.name}/{name}" for name in missing_names]
    setting = format_option("source") if has_option("dir") else "GPT2PORT_SOURCE"  # only download has that option
    advice = f"Try {setting} with a mirror, set HF_ENDPOINT, or download these manually into {directory}:"
    raise NetworkError(f"Could not download {subject}.", *causes, advice, *urls)
