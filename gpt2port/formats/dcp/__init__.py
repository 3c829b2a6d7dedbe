"""torch.distributed.checkpoint: a directory of shards, and a `.metadata` file that locates each chunk.

A shard is a concatenation of `torch.save` archives: one for each tensor chunk, and one for each other value.
"""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from gpt2port.errors import CorruptFileError, Gpt2PortError, IncompatibleTargetError
from gpt2port.formats.container import Container, Contents, Format
from gpt2port.formats.dcp import metadata_file
from gpt2port.formats.dcp.chunks import ChunkedTensor
from gpt2port.formats.dcp.flattening import flatten_document, unflatten_document
from gpt2port.formats.dcp.metadata_file import METADATA_FILE_NAME, Chunk, Item
from gpt2port.formats.documents import format_key_path
from gpt2port.formats.pth.archive_reader import ArchiveReader
from gpt2port.formats.pth.archive_writer import ArchiveWriter
from gpt2port.formats.pth.state_dict_search import extract_state_dict
from gpt2port.formats.tensor_data import write_tensors
from gpt2port.tensors import MetaTensor, Tensor
from gpt2port.tensors.dtypes import FLOAT_DTYPES, READABLE_DTYPES
from gpt2port.utils.display import ProgressCallback, escape_line
from gpt2port.utils.notes import OmissionNote

_SHARD_SUFFIX = ".distcp"
_OUTPUT_SHARD_NAME = f"__0_0{_SHARD_SUFFIX}"  # the only shard that is written; torch reshards on load
_STATE_DICT_KEY = "model"
_ACCELERATE_MODEL_DIRECTORY = re.compile(r"pytorch_model_fsdp_(\d+)")


def is_checkpoint_file(path: Path) -> bool:
    return path.name == METADATA_FILE_NAME or path.suffix == _SHARD_SUFFIX


def find_checkpoints(directory: Path) -> list[str]:
    """Return the relative metadata path of the checkpoint in `directory`, or else those of accelerate's save_state."""
    names = sorted(path.name for path in directory.iterdir())
    if any(name.endswith(_SHARD_SUFFIX) for name in names) or (directory / METADATA_FILE_NAME).is_file():
        return [METADATA_FILE_NAME]
    model_names = filter(_ACCELERATE_MODEL_DIRECTORY.fullmatch, names)
    return [f"{name}/{METADATA_FILE_NAME}" for name in model_names if (directory / name).is_dir()]


def read(path: Path) -> Container:
    """Read the checkpoint that `path`, a shard or the metadata file, belongs to."""
    path = path.with_name(METADATA_FILE_NAME)
    document, files, embedded_entries = _read_document(path)
    container = Container({}, path=path, format=FORMAT, files=files)
    container.tensors = extract_state_dict(document, container, path.parent)
    container.parse_embedded_entries(embedded_entries)
    if container.conversion_metadata:
        for name, tensor in container.tensors.items():
            if isinstance(tensor, ChunkedTensor):
                container.checksums += tensor.collect_checksums(container.conversion_metadata.checksums.get(name))
    _attach_accelerate_state(container)
    return container


def _read_document(path: Path) -> tuple[dict[str, Any], list[Path], dict[str, str]]:
    """Return the saved object as plain data and lazy tensors, its files, and the entries that gpt2port embeds."""
    if not path.is_file():
        if any(path.parent.glob(f"__*{METADATA_FILE_NAME}")):  # one for each rank; none describes the whole checkpoint
            raise metadata_file.build_save_option_error(path, "use_collectives=False")
        raise CorruptFileError(
            f"{path.parent} is a distributed checkpoint without its {METADATA_FILE_NAME}.",
            "A copy may have skipped that hidden file. It is written last, so the save may also be incomplete.",
        )
    items, embedded_entries = metadata_file.read(path)
    shards = metadata_file.open_shards(items, path)

    def load_item(item: Item) -> Any:
        if item.dtype in READABLE_DTYPES:
            return ChunkedTensor(item, shards)
        if item.dtype:
            return MetaTensor(item.shape, item.dtype)
        (chunk,) = item.chunks
        archive = ArchiveReader(shards[chunk.shard], (chunk.start, chunk.length))
        return archive.open_tensors_lazily(archive.document)

    document = unflatten_document([(item.key_path, load_item(item)) for item in items], path)
    return document, [path, *(shard.path for shard in shards.values())], embedded_entries


def _attach_accelerate_state(container: Container) -> None:
    """accelerate saves the optimizer checkpoint, the config and the tokenizer in the parent directory."""
    directory = container.path.parent
    directory = directory.resolve() if directory.name in ("", "..") else directory
    match = _ACCELERATE_MODEL_DIRECTORY.fullmatch(directory.name)
    if match is None:
        return
    if not (container.conversion_metadata or (directory / "config.json").exists()):
        container.path = directory
    path = directory.with_name(f"optimizer_{match[1]}") / METADATA_FILE_NAME
    if not path.parent.is_dir():
        return
    try:
        document, files, _ = _read_document(path)
    except Gpt2PortError as error:  # the weights are usable without it
        container.optimizer_read_error = error
        text = f"the optimizer cannot be read: {escape_line(error.args[0]).rstrip('.')}"
        container.notes.append(OmissionNote("optimizer_state_omitted", text))
        return
    if isinstance(optimizer := document.get("optimizer"), dict) and "param_groups" in optimizer:
        container.optimizers[path.parent.name] = optimizer
        container.files += files


def write(path: Path, contents: Contents, advance: ProgressCallback) -> None:
    """Write the tensor data in parallel, then the zip structure of each item, then the metadata file `path`."""
    leaves = [*flatten_document({_STATE_DICT_KEY: contents.tensors}), *flatten_document(contents.metadata)]
    name_counts = Counter(format_key_path(key_path) for key_path, _ in leaves)
    name_counts[_STATE_DICT_KEY] += 1 + (_STATE_DICT_KEY in contents.metadata)
    if duplicate := next((name for name, count in name_counts.items() if count > 1), None):
        raise IncompatibleTargetError(f"Two checkpoint entries would be named {duplicate}.", "Rename one of them.")

    items, writers, start = [], [], 0
    for key_path, value in leaves:
        writers.append(ArchiveWriter(value, start))
        dtype, shape = (value.dtype, value.shape) if isinstance(value, Tensor) else (None, ())
        chunk = Chunk(_OUTPUT_SHARD_NAME, start, writers[-1].compute_size(), (0,) * len(shape), shape)
        items.append(Item(key_path, [chunk], dtype, shape))
        start += chunk.length
    tensors = [tensor for writer in writers for tensor in writer.tensors]
    extents = [extent for writer in writers for extent in writer.extents]
    shard_path = path.with_name(_OUTPUT_SHARD_NAME)
    crcs = write_tensors(shard_path, 0, dict(enumerate(extents)), dict(enumerate(tensors)), advance)
    with shard_path.open("r+b") as file:
        remaining_crcs = iter(crcs)
        for writer in writers:
            writer.write_structure(file, remaining_crcs, {})
    path.write_bytes(metadata_file.dumps(items, contents.serialize_embedded_entries(extents, crcs)))


FORMAT = Format(
    name="dcp",
    suffixes=(),
    dtypes=tuple(FLOAT_DTYPES),
    read=read,
    write=write,
    is_directory=True,
    entry_file_name=METADATA_FILE_NAME,
    tokenizer_style="hf",
    get_file_patterns=lambda name: [METADATA_FILE_NAME, f"*{_SHARD_SUFFIX}", f"__*{METADATA_FILE_NAME}"],
    supports_nested_state_dict=True,
    stores_tied_lm_head=True,
    has_named_optimizer_state=True,
)
