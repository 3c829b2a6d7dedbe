"""download: one of OpenAI's releases, as OpenAI's own files."""

from pathlib import Path

from gpt2port.hub.release_cache import ensure_release_files, record_last_download
from gpt2port.model.releases import REQUIRED_FILES, require_release
from gpt2port.options import Source, public
from gpt2port.utils.files import get_cache_directory


@public
def download(
    size: str, dir: Source | None = None, *, source: str | None = None, force: bool = False, progress: bool = False
) -> Path:
    """Fetch one of OpenAI's releases into the cache, or into `dir/SIZE`, and return that directory.

    `source` is "openai", "hub" or a mirror's URL. A corrupt file in the cache is replaced. Under `dir`, a file that
    differs may be a fine-tuned checkpoint, and is replaced only with `force`.
    """
    release = require_release(str(size))
    directory = (get_cache_directory() if dir is None else Path(dir).expanduser().absolute()) / release.name
    replace = force or directory.resolve() == (get_cache_directory() / release.name).resolve()
    ensure_release_files(release, directory, REQUIRED_FILES, source=source, replace=replace, progress=progress)
    record_last_download(release, directory)
    return directory
