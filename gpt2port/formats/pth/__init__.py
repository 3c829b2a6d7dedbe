"""torch's .pth: a zip with one pickle and an entry for each storage. It is read and written without torch."""

import re
from pathlib import Path
from typing import Any

from gpt2port.errors import IncompatibleTargetError
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.documents import has_tensors
from gpt2port.formats.pth.archive_reader import ArchiveReader
from gpt2port.formats.pth.archive_writer import ArchiveWriter
from gpt2port.formats.pth.state_dict_search import extract_state_dict
from gpt2port.formats.tensor_data import write_tensors
from gpt2port.tensors import File
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils.display import ProgressCallback

_SIGNATURE = re.compile(rb"PK\x03\x04|\x80([\x02-\x05]|\Z)")  # a zip, or before torch 1.6 a bare pickle


def read(path: Path) -> Container:
    archive = ArchiveReader(File(path))
    container = Container({}, path=path, format=FORMAT, files=[path])
    descriptors = extract_state_dict(archive.document, container, path)
    container.parse_embedded_entries(archive.embedded_entries)
    crcs = container.conversion_metadata.checksums if container.conversion_metadata else {}
    container.tensors = {name: archive.open_tensor(name, descriptors[name], crcs.get(name)) for name in descriptors}
    container.checksums = archive.checksums
    container.optimizers = archive.open_tensors_lazily(container.optimizers)
    return container


def load(path: Path) -> Any:
    """Return the object that `torch.save` wrote to `path`, as plain data and lazy tensors."""
    archive = ArchiveReader(File(path))
    return archive.open_tensors_lazily(archive.document)


def write(path: Path, contents: Contents, advance: ProgressCallback) -> None:
    key = contents.state_dict_key
    if not key and has_tensors(contents.metadata):
        raise IncompatibleTargetError(
            f"{path.name} would be a bare state dict, which cannot store other tensors.",
            "Choose a layout that nests its state dict under a key.",
        )
    dump(path, {key: contents.tensors, **contents.metadata} if key else contents.tensors, advance, contents)


def dump(path: Path, document: Any, advance: ProgressCallback, contents: Contents | None = None) -> None:
    """Write `document` as `torch.save` does. The tensors of `contents`, if given, must be the first in it."""
    writer = ArchiveWriter(document)
    crcs = write_tensors(path, 0, dict(enumerate(writer.extents)), dict(enumerate(writer.tensors)), advance)
    embedded_entries = contents.serialize_embedded_entries(writer.extents, crcs) if contents else {}
    with path.open("r+b") as file:
        writer.write_structure(file, iter(crcs), embedded_entries)


FORMAT = Format(
    name="pth",
    suffixes=(".pth", ".pt", ".bin"),
    dtypes=tuple(FLOAT_DTYPES),
    read=read,
    write=write,
    matches_signature=lambda signature: bool(_SIGNATURE.match(signature)),
    supports_nested_state_dict=True,
    preserves_tensor_order=True,
)
