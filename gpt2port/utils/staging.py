"""Atomic output. Files are written into a hidden staging directory, and renamed only when they are complete:

lock        held by the run that writes the output
RUN/new/    the complete new output
RUN/in/     a hard link to each file that has yet to be moved, if there are several
RUN/out/    the old files, kept until all new ones have been moved
RUN/swap    the journal of moves, so that the next run can finish them if this one is killed
"""

import filecmp
import hashlib
import json
import os
import shutil
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gpt2port.errors import DestinationError, ResourceError, get_advice
from gpt2port.utils.files import lock_file, sync_files, sync_through_drive_cache


def get_staging_root(output: Path) -> Path:
    """Return the staging directory of `output`: on the same file system, and stable, so that leftovers are found."""
    output = output.resolve() if output.is_dir() else output
    sibling = output.parent.joinpath(f".gpt2port-{hashlib.sha256(os.fsencode(output.name)).hexdigest()[:12]}.partial")
    return output / ".gpt2port.partial" if output.is_dir() and not sibling.exists() else sibling


@contextmanager
def stage_output(output: Path) -> Iterator[StagingDirectory]:
    """Yield a directory in which to write `output`. A killed run's leftovers are first committed or deleted."""
    root = get_staging_root(output)
    created_parents = [parent for parent in root.parents if not parent.exists()]
    try:
        root.mkdir(parents=True, exist_ok=True)
        with _lock_output(root / "lock", output):
            if swap := _FileSwap.find_unfinished(output):
                swap.finish()
            for stale_run in root.glob("*/"):
                _remove_run(stale_run)
            run_directory = root / os.urandom(4).hex()  # keeps two runs apart even without locks
            try:
                (run_directory / "new").mkdir(parents=True)
                yield StagingDirectory(run_directory / "new")
            finally:
                if not _FileSwap.find_unfinished(output):  # otherwise this is the only complete copy
                    _remove_run(run_directory)
    except OSError as error:
        raise ResourceError(f"Could not write {output}: {error.strerror or error}.", get_advice(error)) from error
    finally:
        with suppress(OSError):  # rmdir fails unless the directory is empty: another run may be using it
            for directory in [root, *created_parents]:
                directory.rmdir()


@dataclass
class StagingDirectory:
    directory: Path  # write the files here, under their final names

    def list_files(self) -> list[str]:
        """Return the relative paths of the files that were written."""
        return sorted(
            path.relative_to(self.directory).as_posix() for path in self.directory.rglob("*") if path.is_file()
        )

    def commit_directory(self, output: Path) -> None:
        """Rename the whole directory to `output`, which does not exist."""
        sync_files(self.directory / name for name in self.list_files())
        self.directory.rename(output)
        _sync_directory(output.parent)

    def commit_files(self, directory: Path, weights: list[str], entries: list[str], removed: list[str]) -> None:
        """Move the files into `directory`, and delete the files `removed` there.

        `weights` are the new files that contain or index tensors. `entries` are all the file names that a loader may
        open first, the least preferred first.
        """
        new = self.list_files()
        changed = [
            name for name in new if name in weights or not _has_same_content(self.directory / name, directory / name)
        ]
        sync_files(self.directory / name for name in changed)
        for name in changed:
            (directory / name).parent.mkdir(exist_ok=True)
            with suppress(OSError):  # there is no old file, or the mount has no modes
                shutil.copymode(directory / name, self.directory / name)  # a private file stays private
        if len(changed) == 1 and not removed:
            (self.directory / changed[0]).replace(directory / changed[0])
            _sync_directory(directory)
            return
        old_entries = [name for name in entries if name in changed + removed]
        swap = _FileSwap(
            self.directory.parent,
            directory,
            entries,
            outgoing=old_entries + [name for name in changed + removed if name not in entries],
            incoming=sorted(changed, key=lambda name: name in entries),
        )
        swap.prepare()
        swap.finish()


def list_partially_replaced_files(output: Path) -> list[str]:
    """Return the files that a killed run was replacing, if `output` now has no weights."""
    swap = _FileSwap.find_unfinished(output)
    return swap.outgoing if swap else []


def find_staged_copy(path: Path) -> Path | None:
    """Return the staged copy of a partially replaced output. `path` is the output, or a file or prefix in it."""
    if swap := _FileSwap.find_unfinished(path):
        return swap.run_directory / "new" if path.is_dir() else swap.run_directory / "new" / path.name
    if swap := _FileSwap.find_unfinished(path.parent):
        names = {*swap.incoming, *swap.outgoing, *swap.entries}
        if path.name in names or f"{path.name}.index" in names:
            return swap.run_directory / "new" / path.name
    return None


@dataclass
class _FileSwap:
    """Replaces several files, which cannot be done atomically.

    The `entries`, which a loader opens first, are removed first and restored last. In between, other programs find no
    model in `directory`, never a mixture, and gpt2port reads the complete staged copy.
    """

    run_directory: Path
    directory: Path
    entries: list[str]
    outgoing: list[str]
    incoming: list[str]

    @classmethod
    def find_unfinished(cls, output: Path) -> _FileSwap | None:
        """Return an interrupted swap. If an entry exists, the swap never began, finished, or was superseded."""
        directory = output if output.is_dir() else output.parent
        for journal in get_staging_root(output).glob("*/swap"):
            try:
                lists = [list(filter(_is_contained_path, names)) for names in json.loads(journal.read_bytes())]
                swap = cls(journal.parent, directory, *lists)
            except ValueError, TypeError:  # the run was killed while it wrote this, before any file moved
                continue
            has_model = any((directory / name).exists() for name in swap.entries)
            if swap.list_pending() and not has_model:
                return swap
        return None

    def list_pending(self) -> list[str]:
        return [name for name in self.incoming if (self.run_directory / "in" / name).exists()]

    def prepare(self) -> None:
        """Do everything that needs disk space, before any file is moved."""
        (self.run_directory / "in").mkdir()
        for name in self.outgoing:
            (self.run_directory / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        for name in self.incoming:
            original, link = self.run_directory / "new" / name, self.run_directory / "in" / name
            link.parent.mkdir(exist_ok=True)
            try:
                link.hardlink_to(original)
            except OSError:  # FAT and most FUSE mounts have no hard links
                shutil.copyfile(original, link)
                sync_files([link])
                with suppress(OSError):
                    shutil.copymode(original, link)
        (self.run_directory / "swap").write_text(json.dumps([self.entries, self.outgoing, self.incoming]))
        sync_files([self.run_directory / "swap"])

    def finish(self) -> None:
        """Perform the remaining moves. If one fails, undo those before it."""
        pending = self.list_pending()
        moved = set(self.incoming) - set(pending)
        displaced = [name for name in self.outgoing if name not in moved and os.path.lexists(self.directory / name)]
        moves = [(self.directory / name, self.run_directory / "out" / name) for name in displaced]
        moves += [(self.run_directory / "in" / name, self.directory / name) for name in pending]
        with _defer_signals(), ExitStack() as undo:
            for source, target in moves:
                source.replace(target)
                undo.callback(target.replace, source)
            undo.pop_all()
            _sync_directory(self.directory)


@contextmanager
def _lock_output(path: Path, output: Path) -> Iterator[None]:
    def raise_conflict() -> None:
        raise DestinationError(
            f"Another process is writing {output}.", "Wait for it, or choose another path."
        ) from None

    with lock_file(path, on_contention=raise_conflict):
        try:
            yield
        finally:
            with suppress(OSError):  # on Windows, releasing removes it
                path.unlink()  # while it is still held: afterwards it may be another run's lock


@contextmanager
def _defer_signals() -> Iterator[None]:
    """Defer SIGINT and SIGTERM until the block ends."""
    if threading.current_thread() is not threading.main_thread():  # signals interrupt only the main thread
        yield
        return
    with ExitStack() as deliver, ExitStack() as restore:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            if (handler := signal.getsignal(signal_number)) is not None:  # None means a handler set outside Python
                restore.callback(signal.signal, signal_number, handler)
                signal.signal(signal_number, lambda received, frame: deliver.callback(signal.raise_signal, received))
        yield


def _is_contained_path(name: str) -> bool:
    return not Path(name).anchor and ".." not in Path(name).parts


def _remove_run(run_directory: Path) -> None:
    with suppress(OSError):
        (run_directory / "swap").unlink()  # first, so that it never describes files that are gone
    shutil.rmtree(run_directory, ignore_errors=True)


def _has_same_content(new: Path, old: Path) -> bool:
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _sync_directory(directory: Path) -> None:
    with suppress(OSError):  # Windows cannot open a directory, and some network mounts cannot sync one
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            sync_through_drive_cache(descriptor)
        finally:
            os.close(descriptor)
