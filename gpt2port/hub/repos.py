"""Fetches a model from the Hugging Face Hub by its `hf://` address. huggingface_hub makes the requests."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import unquote

from huggingface_hub import HfApi, HfFileMetadata, constants, errors, hf_hub_url
from huggingface_hub.utils import build_hf_headers, validate_repo_id

from gpt2port.errors import InvalidOptionError, NetworkError, SourceNotFoundError
from gpt2port.formats.dcp import metadata_file
from gpt2port.formats.shards import ADAPTER_CONFIG_FILE
from gpt2port.hub import client, model_files, snapshots
from gpt2port.hub.addresses import ADDRESS_ADVICE, REPO_NAME_PATTERN, Address, redact_credentials
from gpt2port.hub.client import FetchError, RetryableError, ServerUnavailableError
from gpt2port.hub.model_files import NotFoundError
from gpt2port.hub.remote import RemoteFile, attach_remote_files
from gpt2port.hub.snapshots import DIGEST_PATTERN, FetchedModel
from gpt2port.tokenizer import FILE_NAMES
from gpt2port.utils.display import escape_line

_PATH_COMPONENT = r"(?!\.)[^/\\:\x00-\x1f\ud800-\udfff]+"  # cannot escape its directory on any platform
_PATH = rf"{_PATH_COMPONENT}(?:/{_PATH_COMPONENT})*"
_FILE_PATH = rf"{_PATH}|(?:{_PATH}/)?{re.escape(metadata_file.METADATA_FILE_NAME)}"  # no other hidden file is fetched
_ADDRESS = re.compile(
    rf"(?i:hf://)(?:models/)?({REPO_NAME_PATTERN}(?:/{REPO_NAME_PATTERN})?)(?:@({_PATH})|/({_PATH}))?/?", re.ASCII
)
_COMMIT = re.compile("[0-9a-f]{40}")
_MISSING_REPO_ERRORS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError)


class _RevisionNotFoundError(NotFoundError):
    """For `@a/b`, the revision may be a/b instead of a."""


def fetch_model(text: str, *, weights: bool = True, headers_only: bool = False, progress: bool = False) -> FetchedModel:
    """Fetch the config, tokenizer and one set of weights of `hf://OWNER/NAME[@REVISION][/SUBFOLDER][/FILE]`.

    With `headers_only`, weights files are read with range requests where their format allows.
    """
    candidates = parse_address(text)
    with _wrap_hub_errors(text, progress):
        try:
            download = _resolve_first(candidates, weights, progress)
        except ServerUnavailableError:
            for candidate in candidates:
                if fetched := snapshots.load_cached_snapshot(candidate, weights):
                    return fetched
            raise
        return download.fetch_model(headers_only)


def fetch_optional_files(text: str, names: Iterable[str]) -> list[Path]:
    """Fetch those of `names` that exist in the directory of the model at the address `text`."""
    with _wrap_hub_errors(text, progress=False), suppress(NotFoundError):
        download = _resolve_first(parse_address(text), weights=True, progress=False)
        return list(filter(download.download_verified, [download.directory / name for name in names]))
    return []


@contextmanager
def _wrap_hub_errors(address: object, progress: bool) -> Iterator[None]:
    """Convert a missing repository, revision or file into SourceNotFoundError, and other failures into NetworkError."""
    try:
        with client.set_progress_bars(progress):
            yield
    except (FetchError, NotFoundError) as error:
        error_class = SourceNotFoundError if isinstance(error, NotFoundError) else NetworkError
        raise error_class(f"Could not fetch {address}: {error}.", error.advice) from None
    except errors.HfHubHTTPError as error:
        cause, advice = _describe_http_error(error)
        is_missing = isinstance(error, _MISSING_REPO_ERRORS) and not isinstance(error, errors.GatedRepoError)
        error_class = SourceNotFoundError if is_missing else NetworkError
        raise error_class(f"Could not fetch {address}: {cause}.", advice) from None


def is_repo_name(name: str) -> bool:
    try:
        validate_repo_id(name)
    except errors.HFValidationError:
        return False
    return not name.startswith(("datasets/", "spaces/"))


def parse_address(text: str) -> list[Address]:
    """Return each interpretation of the address: `@a/b` is the subfolder b at revision a, or the revision a/b."""
    match = _ADDRESS.fullmatch(unquote(text))
    if not (match and is_repo_name(match[1])):
        raise InvalidOptionError(f"{text} is not the address of a model.", ADDRESS_ADVICE)
    repo, revision_and_path, path = match.groups(default="")
    if not revision_and_path:
        return _list_candidates(repo, "main", path)
    parts = revision_and_path.split("/")
    splits = [("/".join(parts[:index]), "/".join(parts[index:])) for index in range(1, len(parts) + 1)]
    return [address for revision, path in splits for address in _list_candidates(repo, revision, path)]


def _list_candidates(repo: str, revision: str, path: str) -> list[Address]:
    """Return `path` as a directory, a file and a checkpoint prefix, the most likely first."""
    subfolder, _, name = path.rpartition("/")
    directory, file = Address(repo, revision, path), Address(repo, revision, subfolder, name)
    if not name:
        return [directory]
    prefix = Address(repo, revision, subfolder, f"{name}.index")  # of a TensorFlow checkpoint
    return [file, directory, prefix] if "." in name else [directory, file, prefix]


def _resolve_first(candidates: list[Address], weights: bool, progress: bool) -> _SnapshotDownload:
    """Return the download of the first of `candidates` that exists."""
    not_found_errors = []
    for address in candidates:
        try:
            return _SnapshotDownload(address, weights, progress)
        except NotFoundError as error:
            not_found_errors.append(error)
    file_errors = (error for error in not_found_errors if not isinstance(error, _RevisionNotFoundError))
    raise next(file_errors, not_found_errors[0])


def _describe_http_error(error: errors.HfHubHTTPError) -> tuple[str, str]:
    """Return the cause and the next step."""
    log_in = "log in with `hf auth login`"
    if not client.should_send_token():
        log_in += f", and set {client.SEND_TOKEN_VARIABLE}=1 to send your token to HF_ENDPOINT"
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated", f"Ask for access on its page, then {log_in}."
    if isinstance(error, errors.DisabledRepoError):
        return "the repository has been disabled", "Choose another."
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private", f"Check the name. If it is private, {log_in}."
    cause, status_code = client.format_status(error.response), error.response.status_code
    if status_code in (401, 403):
        return cause, f"If the repository is private, {log_in}."
    if status_code == 402:
        return cause, "The account has reached a limit: see its billing settings on the Hub, or try again later."
    return cause, FetchError.advice


class _SnapshotDownload:
    """Downloads the files of one commit with huggingface_hub, and verifies their digests."""

    def __init__(self, address: Address, weights: bool, progress: bool) -> None:
        self.address, self.weights, self.progress = address, weights, progress
        token = None if client.should_send_token() else False
        self.api = HfApi(client.get_endpoint(), token=token, library_name="gpt2port")
        self.commit = self._resolve_commit()  # all files come from it, even if the branch moves
        self.snapshot = snapshots.get_repo_cache(address.repo) / "snapshots" / self.commit
        self.directory = self.snapshot / address.subfolder
        self.digests: dict[Path, str] = {}
        self.remote_files: dict[Path, RemoteFile] = {}

    def _resolve_commit(self) -> str:
        address = self.address
        for name in [address.file] if address.file else self._iter_probe_names():
            try:
                metadata = self._fetch_metadata(Path(address.subfolder, name).as_posix(), address.revision)
            except errors.RevisionNotFoundError:
                raise _RevisionNotFoundError(f"the repository has no revision {address.revision}") from None
            if metadata:
                if not _COMMIT.fullmatch(metadata.commit_hash or ""):
                    raise FetchError(f"the server sent no commit hash for {name}")
                return str(metadata.commit_hash)
        if address.file:
            raise NotFoundError(f"the repository has no file or directory {address.file}")
        raise NotFoundError(f"the repository has no {'config, tokenizer or weights' if self.weights else 'tokenizer'}")

    def _iter_probe_names(self) -> Iterator[str]:
        yield from [*model_files.list_config_names(), *FILE_NAMES]
        if self.weights:
            yield from [*model_files.list_all_weight_names(), ADAPTER_CONFIG_FILE, *model_files.DCP_NAMES]
            repo_files = self._call_with_retries("", lambda: self._list_repo_files(self.address.revision))
            names = snapshots.list_relative_names(Path(self.address.subfolder), map(Path, repo_files))
            yield from model_files.filter_model_files(names)

    def fetch_model(self, headers_only: bool) -> FetchedModel:
        model_path = self.directory / self.address.file
        manifest = snapshots.read_manifest(model_path, self.weights)

        def fetch_file(path: Path) -> bool:
            is_remote = headers_only and model_files.is_range_readable(path.name) and self._register_remote_file(path)
            return is_remote or self.download_verified(path)

        def list_files(directory: Path) -> list[str]:
            paths = manifest or map(self.snapshot.joinpath, self._call_with_retries("", lambda: self._repo_files))
            return snapshots.list_relative_names(directory, paths)

        path = model_files.ModelFetcher(fetch_file, list_files).fetch_model(self.directory, self.address, self.weights)
        if not self.digests:
            raise NotFoundError("the repository has no tokenizer")
        if self.remote_files:  # record nothing: offline, the revision must still resolve to a complete commit
            return FetchedModel(self.directory, attach_remote_files(path, self.remote_files), digests=self.digests)
        with suppress(OSError, FetchError):  # these two only help later runs, and a cache may be read-only
            self._record_revision()
            if self.digests != manifest:
                snapshots.write_manifest(model_path, self.weights, self.digests)
        return FetchedModel(self.directory, path, digests=self.digests)

    def _register_remote_file(self, path: Path) -> bool:
        """Return False if the server sends no size or digest. A full download then reports the cause."""
        name = path.relative_to(self.snapshot).as_posix()
        is_absent = snapshots.is_known_absent(self.address.repo, self.commit, name)
        metadata = None if is_absent else self._fetch_metadata(name, self.commit)
        if not (metadata and metadata.size and DIGEST_PATTERN.fullmatch(metadata.etag or "")):
            return False
        size, url = metadata.size, self._build_url(name, self.commit)
        headers = build_hf_headers(token=self.api.token, library_name="gpt2port")

        def fetch_range(start: int, stop: int) -> bytes | None:
            with _wrap_hub_errors(self.address, self.progress):
                return self._call_with_retries(name, lambda: client.fetch_range(url, headers, start, stop, size))

        def download() -> Path:
            with _wrap_hub_errors(self.address, self.progress):
                if not self.download_verified(path):
                    raise NotFoundError(f"the repository has no file {name}")
            return path

        self.remote_files[path] = RemoteFile(size, fetch_range, download)
        self.digests[path] = str(metadata.etag)
        return True

    def download_verified(self, path: Path) -> bool:
        """Return False if the repository has no such file. A corrupt file is downloaded once more."""
        name = path.relative_to(self.snapshot).as_posix()
        if snapshots.is_known_absent(self.address.repo, self.commit, name):
            return False
        for force in (False, True):
            if not self._call_with_retries(name, partial(self._download_file, name, self.commit, force)):
                return False
            digest = snapshots.read_blob_digest(path) or self._fetch_digest(name)
            if snapshots.has_digest(path, digest):
                self.digests[path] = digest
                return True
            snapshots.delete_cached_file(path)  # transformers would load it unverified
        raise FetchError(f"{name} does not match the digest (ETag) that the server sent")

    def _fetch_digest(self, name: str) -> str:
        """A cache without symlinks, as on Windows, does not record the digest."""
        metadata = self._fetch_metadata(name, self.commit)
        if not (metadata and DIGEST_PATTERN.fullmatch(metadata.etag or "")):
            raise FetchError(f"the server sent no digest (ETag) for {name}")
        return str(metadata.etag)

    def _download_file(self, name: str, revision: str, force: bool = False) -> bool:
        """Return False if the repository has no such file."""
        try:
            self.api.hf_hub_download(self.address.repo, name, revision=revision, force_download=force)
            return True
        except errors.RemoteEntryNotFoundError:
            return False
        except errors.HfHubHTTPError as error:
            cause: BaseException = error
        except (errors.LocalEntryNotFoundError, ValueError) as error:  # both wrap the real cause
            cause = error.__cause__ or error
        except (OSError, RuntimeError) as error:
            if getattr(error, "errno", None):  # a local file system error
                raise
            raise RetryableError("the transfer failed or has the wrong size", cost=client.MAX_ATTEMPTS / 2) from error
        if isinstance(cause, ValueError | errors.FileMetadataError):
            raise FetchError(f"{name}: {redact_credentials(escape_line(cause)).rstrip('.')}")
        if not (isinstance(cause, errors.HfHubHTTPError) and _is_file_not_found(cause)):
            raise cause
        if name in self._repo_files:  # this 404 lacks the Hub's error code, so it may come from a proxy
            raise RetryableError("HTTP 404 for a file that the repository lists")
        return False

    @cached_property
    def _repo_files(self) -> set[str]:
        return self._list_repo_files(self.commit)

    def _list_repo_files(self, revision: str) -> set[str]:
        """Return the repository's file names, or none from a mirror that has no API."""
        try:
            info = client.fetch_model_info(self.api, self.address.repo, revision)
        except errors.HfHubHTTPError as error:
            if error.response.status_code in (400, 401, 403, 404, 405, 501):
                return set()
            raise
        return {name for name in client.list_repo_files(info) if re.fullmatch(_FILE_PATH, name)} if info else set()

    def _record_revision(self) -> None:
        """Request a file by branch or tag, so that huggingface_hub records that revision's commit for offline use."""
        if snapshots.read_cached_commit(self.address) != self.commit:
            name = next(iter(self.digests)).relative_to(self.snapshot).as_posix()
            self._call_with_retries(name, lambda: self._download_file(name, self.address.revision))

    def _fetch_metadata(self, name: str, revision: str) -> HfFileMetadata | None:
        """Return None if the repository has no such file."""
        url, timeout = self._build_url(name, revision), constants.HF_HUB_ETAG_TIMEOUT
        try:
            return self._call_with_retries(name, lambda: self.api.get_hf_file_metadata(url=url, timeout=timeout))
        except errors.HfHubHTTPError as error:
            if not _is_file_not_found(error):
                raise
            return None

    def _build_url(self, name: str, revision: str) -> str:
        return hf_hub_url(self.address.repo, name, revision=revision, endpoint=client.get_endpoint())

    def _call_with_retries[T](self, name: str, action: Callable[[], T]) -> T:
        return client.call_with_retries(f"{client.get_endpoint()}/{self.address.repo}/{name}", action, self.progress)


def _is_file_not_found(error: errors.HfHubHTTPError) -> bool:
    return error.response.status_code == 404 and not isinstance(error, _MISSING_REPO_ERRORS)
