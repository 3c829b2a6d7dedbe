"""The download sources of a release: the caches, OpenAI's host, a mirror and the Hub."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from huggingface_hub import hf_hub_url, is_offline_mode

from gpt2port.errors import InvalidOptionError
from gpt2port.formats import bundle, safetensors
from gpt2port.formats.bundle import checkpoint_state
from gpt2port.formats.container import Contents
from gpt2port.hub import snapshots
from gpt2port.hub.client import FetchError, download_file, get_endpoint
from gpt2port.mapping import load_table, match_tensors
from gpt2port.mapping.config_keys import write_config
from gpt2port.model import releases
from gpt2port.model.releases import CHECKPOINT_PREFIX, DATA_FILE, GRAPH_FILE, HUB_WEIGHTS_FILE, INDEX_FILE, Release
from gpt2port.model.schema import get_transformers_table
from gpt2port.utils.display import show_progress_bar
from gpt2port.utils.files import get_cache_directory, serialize_json

OPENAI_BASE_URL = "https://openaipublic.blob.core.windows.net/gpt-2/models"


@dataclass
class DownloadRequest:
    """The files `names` of a release, to be written into `work_directory`."""

    release: Release
    names: list[str]
    work_directory: Path
    progress: bool
    is_valid: Callable[[Path, str], bool]  # takes a directory and a file name

    def fetch(self, url: str, name: str) -> None:
        if not self.is_valid(self.work_directory, name):  # an earlier run may have finished it
            label = f"Downloading {self.release.name}/{name}"
            download_file(url, self.work_directory / name, self.release.pins[name], progress=self.progress, label=label)


def select_download_sources(choice: str | None) -> dict[str, Callable[[DownloadRequest], None]]:
    """Return the sources that `choice` allows by name, in the order in which they are tried: local ones first."""
    choice = (choice or os.environ.get("GPT2PORT_SOURCE") or "").strip()
    if choice.lower().startswith(("http://", "https://")):
        return {"the cache": _copy_from_cache, "the mirror": lambda request: _download_from_server(choice, request)}
    if choice.lower() not in ("", "openai", "hub"):
        raise InvalidOptionError(f"{choice} is not a download source.", "Give openai, hub, or a mirror's http(s) URL.")
    sources: list[tuple[str, str, Callable[[DownloadRequest], None]]] = [
        (choice.lower(), "the cache", _copy_from_cache),
        ("hub", "the Hub's cache", lambda request: _download_from_hub(request, online=False)),
        ("openai", "OpenAI", lambda request: _download_from_server(OPENAI_BASE_URL, request)),
        ("hub", "the Hub", lambda request: _download_from_hub(request, online=True)),
    ]
    return {name: fetch_files for kind, name, fetch_files in sources if choice.lower() in ("", kind)}


def _copy_from_cache(request: DownloadRequest) -> None:
    directory = get_cache_directory() / request.release.name
    if not all(request.is_valid(directory, name) for name in request.names):
        raise FetchError(f"{directory} does not have the files")
    for name in request.names:
        shutil.copyfile(directory / name, request.work_directory / name)


def _download_from_server(base_url: str, request: DownloadRequest) -> None:
    release_url = f"{base_url.rstrip('/')}/{request.release.name}"
    for name in request.names:
        request.fetch(f"{release_url}/{name}", name)
    if DATA_FILE in request.names:
        with suppress(FetchError):  # a mirror that was filled from the Hub has no graph
            request.fetch(f"{release_url}/{GRAPH_FILE}", GRAPH_FILE)


def _download_from_hub(request: DownloadRequest, online: bool) -> None:
    release, work_directory = request.release, request.work_directory

    def fetch_hub_file(hub_name: str, name: str) -> Path:
        if cached_path := snapshots.find_cached_file(release.repo, hub_name, release.pins[name]):
            return cached_path
        if not online:
            raise FetchError(f"{release.repo}/{hub_name} is not cached")
        if is_offline_mode():
            raise FetchError("HF_HUB_OFFLINE is set")
        request.fetch(hf_hub_url(release.repo, hub_name, endpoint=get_endpoint()), name)
        return work_directory / name

    for name, hub_name in releases.TOKENIZER_FILES.items():
        if name in request.names and (path := fetch_hub_file(hub_name, name)) != work_directory / name:
            shutil.copyfile(path, work_directory / name)
    if INDEX_FILE in request.names or DATA_FILE in request.names:
        # The Hub's tensors, under OpenAI's names and in TensorFlow's order, reproduce OpenAI's files.
        tensors = safetensors.read(fetch_hub_file(HUB_WEIGHTS_FILE, HUB_WEIGHTS_FILE)).tensors
        contents = Contents(match_tensors(get_transformers_table(), tensors).variables)
        label = f"Rebuilding OpenAI's {release.name} checkpoint"
        with show_progress_bar(label, release.pins[DATA_FILE].size, request.progress) as advance:
            bundle.write(work_directory / CHECKPOINT_PREFIX, contents, advance)
    hparams = write_config(load_table("openai").config, asdict(release.config), {})
    (work_directory / releases.HPARAMS_FILE).write_bytes(serialize_json(hparams))
    (work_directory / checkpoint_state.FILE_NAME).write_bytes(checkpoint_state.encode_state_file(CHECKPOINT_PREFIX))
