"""File helpers: reading text and JSON, validating signatures and digests, syncing and locking."""

import errno
import hashlib
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

from gpt2port.errors import CorruptFileError, InvalidOptionError, UnsupportedFormatError
from gpt2port.utils import limits

_PACKAGE = Path(__file__).parents[1]
# An installed package contains mappings/. In a checkout, that directory is next to the package.
BUILTIN_TABLES = _PACKAGE / "mappings" if (_PACKAGE / "mappings").is_dir() else _PACKAGE.parent / "mappings"

TEXT_CHUNK_CHARACTERS = 8192

# The errors of network and FUSE mounts that do not support locks or fsync.
_UNSUPPORTED_ERRNOS = {errno.ENOLCK, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
_FAILED_DOWNLOADS = {  # signature pattern -> (description, advice)
    rb"\Z": ("empty", "Copy or download it again."),
    rb"version https://git-lfs": ("a Git LFS pointer, not the file itself", "Run `git lfs pull` in its repository."),
    rb"(?i)(\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|head|body|error)": (
        "an HTML or XML page, most likely a server's error message",
        "Download the raw file again.",
    ),
}
_ARCHIVES = {
    rb"(?s)\x93NUMPY|PK\x03\x04.{26}[ -~]+?\.npy": (
        "a file of NumPy arrays, as MLX and JAX programs save them",
        "Save them as a safetensors file or a state dict.",
    ),
    rb"(?s)PK\x03\x04|\x1f\x8b\x08|BZh[1-9]1AY|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar": (
        "an archive",
        "Unpack it, and give the extracted directory or file.",
    ),
}


def file_exists(path: Path) -> bool:
    """Like `is_file`, but raise for a broken symlink or a permission error, so that no file is silently skipped."""
    if path.is_file():
        return True
    try:
        path.stat()
    except PermissionError:  # pathlib reports a file in an unreadable directory as missing
        raise
    except OSError, ValueError:
        if path.is_symlink():
            raise CorruptFileError(
                f"{path} is a link to a file that is missing.", "Copy or download it again, or delete the link."
            ) from None
        if path.name and not path.parent.exists():  # a parent directory may be a broken symlink
            file_exists(path.parent)
    return False


def read_file_prefix(path: Path) -> bytes:
    """Read enough of `path` to identify its format."""
    if not file_exists(path):
        state = "not a regular file" if path.exists() else "missing"
        raise CorruptFileError(f"{path} is {state}.", "Copy or download it again.")
    with path.open("rb") as file:
        return file.read(512)


def validate_file_signature(path: Path) -> None:
    """Raise if `path` is missing, is the result of a failed download, or is an archive."""
    prefix = read_file_prefix(path)
    for pattern, (description, advice) in (_FAILED_DOWNLOADS | _ARCHIVES).items():
        if re.match(pattern, prefix):
            error_class = UnsupportedFormatError if pattern in _ARCHIVES else CorruptFileError
            raise error_class(f"{path} is {description}.", advice)


def read_small_file(path: Path, limit: int = limits.MAX_HEADER_BYTES) -> bytes:
    validate_file_signature(path)
    limits.enforce_limit(path, "bytes", path.stat().st_size, limit)
    return path.read_bytes()


class RangeStream(io.BufferedIOBase):
    """A read-only file object of `size` bytes. `read_range(start, count)` is called only for bytes within it."""

    def __init__(self, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._size, self._read_range, self._position = size, read_range, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "a seek before the start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        count = min(self._size - self._position, self._size if size is None or size < 0 else size)
        data = self._read_range(self._position, count) if count > 0 else b""
        self._position += len(data)
        return data


def open_text(stream: IO[bytes], errors: str = "strict") -> io.TextIOWrapper:
    """Wrap a user's binary `stream` as text: UTF-16 if it starts with that byte order mark, and otherwise UTF-8.

    The byte order mark is dropped, and every line ending becomes "\\n".
    """
    buffered: Any = stream if hasattr(stream, "peek") else io.BufferedReader(cast(io.RawIOBase, stream))
    # Given 4 bytes, the library would also guess UTF-16 from null bytes, and so decode a binary file.
    return io.TextIOWrapper(buffered, json.detect_encoding(buffered.peek(3)[:3]), errors)


def decode_text(data: bytes, errors: str = "replace") -> str:
    """Decode `data` as `open_text` does."""
    return open_text(io.BytesIO(data), errors).read()


def read_text(path: Path, limit: int = limits.MAX_HEADER_BYTES) -> str:
    """Return the text of a user's file of at most `limit` bytes, decoded by `open_text`."""
    return "".join(iter_text_chunks(open_text(io.BytesIO(read_small_file(path, limit))), path))


def iter_text_chunks(file: IO[str], name: object) -> Iterator[str]:
    """Yield a user's text in chunks. `file` was opened by `open_text` or by the user; errors call it `name`."""
    advice = "Save it as plain text in UTF-8."
    try:
        while chunk := file.read(TEXT_CHUNK_CHARACTERS):
            if not isinstance(chunk, str):
                raise InvalidOptionError(f"{name} is open in binary mode.", "Open it as text, or give its Path.")
            if "\0" in chunk:  # as in a binary file, or in UTF-16 without a byte order mark
                raise UnsupportedFormatError(f"{name} is not UTF-8 text: it contains null bytes.", advice)
            yield chunk
    except UnicodeDecodeError as error:
        raise UnsupportedFormatError(f"{name} is not {error.encoding.upper()} text: {error.reason}.", advice) from None


def parse_json(data: bytes | str, origin: object) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(f"{origin} is not valid JSON: {error}.", "Correct it, or copy it again.") from None
    if not isinstance(value, dict):
        raise CorruptFileError(f"{origin} does not contain a JSON object.", "Correct it, or copy it again.")
    return value


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(read_small_file(path), path)


def serialize_json(value: object) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


@dataclass(frozen=True)
class FileDigest:
    """The expected size and digest of a file. A 40-digit digest is git's SHA-1, which the Hub uses for small files."""

    size: int
    sha256: str | None = None

    def matches_file(self, path: Path) -> bool:
        if not path.is_file() or path.stat().st_size != self.size:
            return False
        if self.sha256 is None:
            return True
        digest = hashlib.sha1(b"blob %d\0" % self.size) if len(self.sha256) == 40 else hashlib.sha256()
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == self.sha256


def get_cache_directory() -> Path:
    if directory := os.environ.get("GPT2PORT_HOME"):
        return Path(directory).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("gpt2port", appauthor=False)


@contextmanager
def _suppress_errnos(errnos: set[int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in errnos:
            raise


def sync_file(descriptor: int) -> None:
    with _suppress_errnos(_UNSUPPORTED_ERRNOS):
        os.fsync(descriptor)


def sync_through_drive_cache(descriptor: int) -> None:
    """Like `sync_file`, and also flush the drive's write cache, which fsync does on every system except macOS."""
    sync_file(descriptor)
    if sys.platform == "darwin":
        import fcntl

        with _suppress_errnos(_UNSUPPORTED_ERRNOS | {errno.ENOTTY, errno.ENODEV}):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_and_rename(path: Path, destination: Path) -> None:
    sync_files([path])
    path.replace(destination)


def sync_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with path.open("r+b") as file:
            sync_through_drive_cache(file.fileno())


@contextmanager
def lock_file(path: Path, on_contention: Callable[[], None]) -> Iterator[None]:
    """Hold a lock on `path`. If another process has it, call `on_contention`, which may raise, and then wait.

    Some network mounts have no locks. There nothing is locked, so the caller must be safe without a lock.
    """
    from filelock import FileLock, Timeout

    lock = FileLock(path)
    with _suppress_errnos(_UNSUPPORTED_ERRNOS):
        try:
            lock.acquire(blocking=False)
        except Timeout:
            on_contention()
            lock.acquire()
    try:
        yield
    finally:
        lock.release()
