"""Locates the base model of an adapter.

An adapter is untrusted input that names its own base. That name can resolve to a release or a Hub repository.
Only a local adapter's can resolve to a local directory, and then only to one that transformers would open.
"""

from contextlib import suppress
from pathlib import Path

from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.lora_layers import has_adapter
from gpt2port.adapters.peft_config import PeftConfig
from gpt2port.errors import AdapterError, Gpt2PortError, MissingOptionError
from gpt2port.formats import find_read_only_models, hf_directory
from gpt2port.formats.container import Container
from gpt2port.hub.release_cache import is_valid_release_file
from gpt2port.loading import locate
from gpt2port.loading.build_checkpoint import build_checkpoint
from gpt2port.loading.weight_history import find_local_directory
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.releases import CHECKPOINT_PREFIX, RELEASES, REQUIRED_FILES, Release
from gpt2port.options import SourceOptions
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import file_exists, get_cache_directory
from gpt2port.utils.notes import OmissionNote


def locate_base(adapter: Adapter, options: SourceOptions) -> Container:
    """Return the model that the `base` option names, or else the one that transformers would load."""
    config, directory = adapter.config, adapter.path.parent
    has_adjacent_weights = config is not None and _has_adjacent_weights(adapter.container)
    if options.get("base") is not None or config is None:
        base = locate.locate_source(options.get("base"), options, headers_only=adapter.headers_only)
    elif has_adjacent_weights and not adapter.is_from_hub:
        base = locate.read_local_header(directory)
    else:
        base = _locate_configured_base(adapter, config, options)

    if has_adjacent_weights and base.path.resolve() == adapter.path.resolve():
        base = locate.read_local_header(directory)
    elif has_adjacent_weights and not adapter.is_adjacent_to(base.path):
        text = "ignored the full weights in the adapter's directory, which are not its base"
        base.notes.append(OmissionNote("full_weights_omitted", text))
    return require_plain_base(base, adapter)


def require_plain_base(base: Container, adapter: Adapter) -> Container:
    if has_adapter(base):  # this also ends any cycle of base names
        raise AdapterError(
            f"The base of {adapter.path} is {base.path}, which contains an adapter itself.",
            f"Convert that one first, and pass the result with {format_option('base')}.",
        )
    return base.require_tensor_data()


def load_configured_base(adapter: Adapter, base: Checkpoint, options: SourceOptions) -> Checkpoint | None:
    """Return the model that the config names, to compare `base` with: another local model, or a cached release."""
    directory, container = find_local_directory(adapter.local_base_name), None
    with suppress(Gpt2PortError):  # `base` may be the replacement of a model that cannot be opened
        if directory and _has_model(directory):
            container = None if hf_directory.is_adapter_directory(directory) else locate.read_local_header(directory)
        elif release := adapter.config and _find_configured_release(adapter.config):
            container = read_cached_release(release)
        if container and container.path.resolve() != base.path.resolve():
            return build_checkpoint(require_plain_base(container, adapter), {"skip": options.get("skip")})
    return None


def is_in_configured_directory(path: Path, adapter: Adapter) -> bool:
    directory = find_local_directory(adapter.local_base_name)
    return bool(directory and hf_directory.is_weights_file(path.name) and directory.resolve() == path.parent.resolve())


def read_cached_release(release: Release) -> Container | None:
    """Return `release` if it is in the cache. Download nothing."""
    directory = get_cache_directory() / release.name
    is_cached = all(is_valid_release_file(release, directory, name) for name in REQUIRED_FILES)
    return locate.read_local_header(directory / CHECKPOINT_PREFIX) if is_cached else None


def format_base_advice() -> str:
    return f"Pass the model that it was trained on with {format_option('base')}."


def _has_adjacent_weights(adapter: Container) -> bool:
    paths = {adapter.path.with_name(name) for name in hf_directory.ENTRY_FILES} - {*adapter.files}  # TRL's value head
    return file_exists(adapter.path.with_name(hf_directory.CONFIG_FILE)) and any(map(file_exists, paths))


def _has_model(directory: Path) -> bool:
    """Return whether transformers opens `directory`, or did while it supported TensorFlow and Flax."""
    if hf_directory.is_model_directory(directory) or hf_directory.is_adapter_directory(directory):
        return True
    has_config = (directory / hf_directory.CONFIG_FILE).is_file()
    return has_config and bool(find_read_only_models([path.name for path in directory.iterdir()]))


def _find_configured_release(config: PeftConfig) -> Release | None:
    if config.revision not in ("", "main"):
        return None
    name = config.base_model_name_or_path
    return next((item for item in RELEASES.values() if name in (item.repo, item.repo.partition("/")[2])), None)


def _locate_configured_base(adapter: Adapter, config: PeftConfig, options: SourceOptions) -> Container:
    name, headers_only = config.base_model_name_or_path, adapter.headers_only
    if not name:
        raise MissingOptionError(f"{config.path} has no base_model_name_or_path.", format_base_advice())
    directory = find_local_directory(adapter.local_base_name)
    if directory and _has_model(directory):
        return locate.locate_source(directory, options, headers_only=headers_only)
    if release := _find_configured_release(config):
        return locate.locate_release(release, options, headers_only=headers_only)

    from gpt2port.hub.repos import is_repo_name  # huggingface_hub is slow to import

    if adapter.is_from_hub:
        cause = "an adapter from the Hub may not open local files"
    else:
        cause = "that directory contains no transformers model" if directory else "no such directory exists"
    message = f"{config.path} names the base {name!r:.200}, but {cause}"
    if not is_repo_name(name) or name.startswith("models/"):  # in an address, that prefix is the repository type
        raise MissingOptionError(f"{message}.", format_base_advice())
    try:
        return locate.locate_source(f"hf://{name}@{config.revision or 'main'}", options, headers_only=headers_only)
    except Gpt2PortError as error:
        raise MissingOptionError(
            f"{message}, and it cannot be opened on the Hub.", *error.args, format_base_advice()
        ) from error
