"""Snapshots in huggingface_hub's cache, which transformers shares. A snapshot is the directory of one commit.

huggingface_hub verifies no digests, so each file is verified at every use.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import constants, try_to_load_from_cache

from gpt2port.errors import CorruptFileError
from gpt2port.hub.addresses import Address
from gpt2port.hub.model_files import ModelFetcher, NotFoundError
from gpt2port.tokenizer import Tokenizer, list_named_templates
from gpt2port.utils.display import escape_line
from gpt2port.utils.files import FileDigest, get_cache_directory, serialize_json
from gpt2port.utils.notes import Note

DIGEST_PATTERN = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")  # git's SHA-1 for a small file, SHA-256 for a large one
# A manifest without this suffix may omit a training script's config, so it does not replace the Hub's file listing.
_MANIFEST_VERSION_SUFFIX = "-2"


@dataclass
class FetchedModel:
    """A repository's files in the cache."""

    directory: Path
    path: Path  # the file to open; for a tokenizer, it may be the directory
    notes: list[Note] = field(default_factory=list)
    digests: dict[Path, str] = field(default_factory=dict)

    def get_digest(self, path: Path) -> str | None:
        return self.digests.get(path)


def load_cached_snapshot(address: Address, weights: bool) -> FetchedModel | None:
    """Return the cached commit, or None if it may be incomplete: without its tokenizer, a model would get GPT-2's."""
    commit = read_cached_commit(address)
    snapshot = get_repo_cache(address.repo) / "snapshots" / commit
    directory = snapshot / address.subfolder
    fetched = FetchedModel(directory, directory)
    fetched.notes.append(Note("hub_unavailable", f"the Hub is unavailable, so this is the cached commit {commit[:8]}"))
    model_path = directory / address.file
    manifest = read_manifest(model_path, weights) or read_manifest(model_path, weights, version_suffix="")

    def list_files(directory: Path) -> list[str]:
        return list_relative_names(directory, manifest) if manifest else list_named_templates(directory)

    def verify_file(path: Path) -> bool:
        if not path.is_file():
            return False
        if not (digest := manifest.get(path) or read_blob_digest(path)):
            text = f"the cache has no digest for {escape_line(path.name)}, so it was not checked"
            fetched.notes.append(Note("digest_unavailable", text))
        elif has_digest(path, digest):
            fetched.digests[path] = digest
        else:
            raise CorruptFileError(f"{path} is corrupt: it fails its digest.", "Run again when the Hub is reachable.")
        return True

    try:
        fetched.path = ModelFetcher(verify_file, list_files).fetch_model(directory, address, weights)
    except NotFoundError:
        return None
    if manifest:
        return fetched if all(path.is_file() for path in manifest) else None
    # Another program filled the cache, and may have downloaded only the weights.
    vocabulary_names = [Path(address.subfolder, name).as_posix() for name in ("tokenizer.json", "vocab.json")]
    has_no_tokenizer = all(is_known_absent(address.repo, commit, name) for name in vocabulary_names)
    return fetched if has_no_tokenizer or Tokenizer.find(directory) else None


def list_relative_names(directory: Path, paths: Iterable[Path]) -> list[str]:
    return sorted(path.relative_to(directory).as_posix() for path in paths if path.is_relative_to(directory))


def _get_manifest_path(model_path: Path, weights: bool, version_suffix: str = _MANIFEST_VERSION_SUFFIX) -> Path:
    """Return the path of the manifest for `model_path`, the directory or file that an address names.

    A manifest lists the files of a completed download. The cache itself does not show whether one was interrupted.
    """
    key = hashlib.sha256(os.fsencode(model_path)).hexdigest()[:32]
    return get_cache_directory() / "manifests" / f"{key}-{'model' if weights else 'tokenizer'}{version_suffix}.json"


def write_manifest(model_path: Path, weights: bool, digests: dict[Path, str]) -> None:
    path = _get_manifest_path(model_path, weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(serialize_json({str(file): digest for file, digest in digests.items()}))


def read_manifest(model_path: Path, weights: bool, version_suffix: str = _MANIFEST_VERSION_SUFFIX) -> dict[Path, str]:
    """Return the digests by path, or {} if the manifest is missing or truncated."""
    try:
        digests = json.loads(_get_manifest_path(model_path, weights, version_suffix).read_bytes())
    except OSError, ValueError:
        return {}
    return {Path(file): digest for file, digest in digests.items()}


# ---- huggingface_hub's cache, where snapshots/COMMIT/NAME links to blobs/DIGEST.


def get_repo_cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve() / "--".join(["models", *repo.split("/")])


def read_cached_commit(address: Address) -> str:
    reference = get_repo_cache(address.repo) / "refs" / address.revision
    return reference.read_text().strip() if reference.is_file() else address.revision


def is_known_absent(repo: str, commit: str, name: str) -> bool:
    """Return whether the cache records a 404 from the Hub itself for `name` at `commit`."""
    cached = try_to_load_from_cache(repo, name, revision=commit)
    return cached is not None and not isinstance(cached, str)


def read_blob_digest(path: Path) -> str | None:
    """Return the name of the blob that `path` links to. A Xet blob links on to a name that is another kind of hash."""
    if not path.is_symlink():
        return None
    blob = path.readlink()
    return blob.name if blob.parent.name == "blobs" and DIGEST_PATTERN.fullmatch(blob.name) else None


def has_digest(path: Path, digest: str) -> bool:
    return path.is_file() and FileDigest(path.stat().st_size, digest).matches_file(path)


def delete_cached_file(path: Path) -> None:
    """Delete `path`, and the chain of symlinks and the blob that it leads to within the cache."""
    root = Path(constants.HF_HUB_CACHE).expanduser().resolve()
    while path.parent.resolve().is_relative_to(root) and os.path.lexists(path):
        target = path.parent / path.readlink() if path.is_symlink() else path
        path.unlink()
        path = target


def find_cached_file(repo: str, name: str, pin: FileDigest) -> Path | None:
    """Return a cached copy of `name` that matches `pin`, at any revision."""
    return next((path for path in get_repo_cache(repo).glob(f"snapshots/*/{name}") if pin.matches_file(path)), None)
