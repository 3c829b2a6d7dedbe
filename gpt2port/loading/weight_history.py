"""Reads which operations changed a source's weights before it was opened."""

from pathlib import Path

from gpt2port.errors import CorruptFileError, Gpt2PortError
from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container
from gpt2port.formats.history import SIDECAR_KEY, History, HistoryStep, Operation, mark_reused, parse_history
from gpt2port.loading import locate
from gpt2port.loading.saved_configs import find_settings_sidecar, read_optional_json
from gpt2port.model.schema import get_transformers_table


def read_history(container: Container, *, verify_checksums: bool = True) -> History:
    """Return the steps that were applied to the weights of `container`.

    If another program saved the file again, the digests are kept only if the metadata's checksums still match.
    With `verify_checksums=False`, they are treated as stale.
    """
    metadata = container.conversion_metadata
    stored_history = metadata.history if metadata else _read_sidecar_history(container)
    # Opening a file undoes RELU_AS_GELU.
    history = tuple(step for step in stored_history or () if step.operation is not Operation.RELU_AS_GELU)
    if history or container.quantization:
        is_unchanged = all(verify_checksums and checksum.is_valid() for checksum in container.stale_checksums)
        is_gpt2port_output = metadata is not None and is_unchanged
        if not is_unchanged:
            history = mark_reused(history)
        if container.quantization and not (is_gpt2port_output and stored_history):
            # Metadata version 1 does not state whether gpt2port calibrated. No other quantizer reorders channels.
            is_calibrated = None if is_gpt2port_output else False
            history += (HistoryStep(Operation.QUANTIZE, dtype=container.quantization, is_calibrated=is_calibrated),)
    elif stored_history is None and metadata and not metadata.release:
        history = (HistoryStep(Operation.REUSE),)  # after operations that metadata version 1 does not list
    return history + container.history


def read_pretrained_history(name_or_path: str) -> History:
    """Return the history of what `from_pretrained(name_or_path)` loads, if that is a readable local directory."""
    directory = find_local_directory(name_or_path)
    try:
        if directory and hf_directory.is_model_directory(directory):
            return read_history(locate.read_local_header(directory), verify_checksums=False)
    except Gpt2PortError:
        pass  # the caller does not need the weights in it
    return ()


def find_local_directory(name: str) -> Path | None:
    # On Windows, even a stat of a network path sends the user's credentials to its host.
    is_network_path = name.replace("\\", "/").startswith(("//", "/??/"))
    return Path(name) if not is_network_path and name != "" and Path(name).is_dir() else None


def is_transformers_layout(name: str | None) -> bool:
    hf = get_transformers_table()
    return name in [table.name for table in (hf, *hf.classifiers)]


def _read_sidecar_history(container: Container) -> History:
    """A transformers config has the history too, since save_pretrained keeps that but not the weights' metadata."""
    path = None if container.format.stores_conversion_metadata else find_settings_sidecar(container)
    if path is None and container.files and hf_directory.is_weights_file(container.path.name):
        path = container.path.with_name(hf_directory.CONFIG_FILE)
    try:
        return parse_history(read_optional_json(path).get(SIDECAR_KEY, [])) if path else ()
    except ValueError as error:
        raise CorruptFileError(f"Invalid {SIDECAR_KEY} in {path}: {error}.", "Copy the file again.") from None
