"""Reads the datasets of an HDF5 file. h5py supplies only their offsets, and the data is read directly.

So the HDF5 library never follows a link, opens another file or loads a filter plugin.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from gpt2port.errors import CorruptFileError, MissingDependencyError, UnsupportedFormatError, UnsupportedModelError
from gpt2port.tensors import File, MetaTensor, StoredTensor, Tensor
from gpt2port.tensors.dtypes import READABLE_DTYPES
from gpt2port.utils import limits
from gpt2port.utils.files import read_file_prefix, validate_file_signature

MAGIC = b"\x89HDF\r\n\x1a\n"
_MAX_DEPTH = 32


def read_datasets(path: Path) -> dict[str, Tensor]:
    """Return the datasets by HDF5 path, such as `dense/kernel:0`."""
    if not read_file_prefix(path).startswith(MAGIC):
        validate_file_signature(path)
    try:
        import h5py
    except ImportError:
        raise MissingDependencyError(
            f"Reading the HDF5 file {path} requires h5py.",
            'Run `pip install h5py`, or `pip install ".[h5]"` in your clone of gpt2port.',
        ) from None

    file = File(path)
    with path.open("rb") as stream:  # given a path, h5py would lock the file, which some mounts do not support
        try:
            with h5py.File(stream, "r") as root:
                tensors = {name: _open_dataset(file, name, dataset) for name, dataset in _iter_datasets(root.id, path)}
        except (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError) as error:
            # h5py raises a plain OSError for a truncated file, so only the text identifies it.
            cause = "it is truncated" if "truncated file" in str(error) else f"h5py cannot read it ({error})"
            raise CorruptFileError.from_cause(path, cause) from None

    # A set, because hard links give one dataset several names.
    stored_tensors = [tensor for tensor in tensors.values() if isinstance(tensor, StoredTensor)]
    extents = sorted({(tensor.offset, tensor.nbytes) for tensor in stored_tensors})
    if any(offset + size > next_offset for (offset, size), (next_offset, _) in itertools.pairwise(extents)):
        raise CorruptFileError.from_cause(path, "its tensors overlap")
    return tensors


def rename_datasets(tensors: dict[str, Tensor], rename: Callable[[str], str], path: Path) -> dict[str, Tensor]:
    """Apply `rename` to each key of `tensors`. Raise if two names collide."""
    old_names: dict[str, str] = {}
    for name in tensors:
        if (other_name := old_names.setdefault(rename(name), name)) != name:
            raise UnsupportedFormatError(f"{path} contains both {other_name} and {name}.", "Save one model per file.")
    return {new_name: tensors[old_name] for new_name, old_name in old_names.items()}


def build_unsupported_model_error(path: Path, tensors: dict[str, Tensor]) -> UnsupportedModelError:
    first_name = next(iter(tensors), "no tensors")
    return UnsupportedModelError(
        f"{path} is an HDF5 file of another Keras model or other data, not a GPT-2: it contains {first_name}.",
        "Specify the tf_model.h5 of a GPT-2 from transformers, or a KerasHub preset of GPT-2.",
    )


def _iter_datasets(root: Any, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each dataset's name and handle. The limits end the traversal if the groups form a cycle."""
    from h5py import h5d, h5g, h5l, h5o

    stack, member_count = [(h5o.open(root, b"/"), "")], 0
    while stack:
        group, prefix = stack.pop()
        limits.enforce_limit(path, "levels of groups", prefix.count("/"), _MAX_DEPTH)
        member_count += len(group)
        limits.enforce_limit(path, "tensors and groups", member_count, limits.MAX_TENSORS)
        keys: list[bytes] = []
        group.links.iterate(keys.append)
        for key in keys:
            name = prefix + key.decode()
            if b"/" in key:  # opening it would follow any links on that path
                raise CorruptFileError.from_cause(path, f"the link name {key.decode()} contains a slash")
            if group.links.get_info(key).type != h5l.TYPE_HARD:
                raise _build_link_error(path, name)
            member = h5o.open(group, key)
            if isinstance(member, h5g.GroupID):
                stack.append((member, name + "/"))
            elif isinstance(member, h5d.DatasetID):
                yield name, member


def _open_dataset(file: File, name: str, dataset: Any) -> Tensor:
    from h5py import h5d

    properties = dataset.get_create_plist()
    # Checked first, since even the shape of a virtual dataset may be read from other files.
    if properties.get_layout() == h5d.VIRTUAL or properties.get_external_count():
        raise _build_link_error(file.path, name)
    shape, dtype = dataset.shape or (), _get_dtype(dataset.get_type())
    limits.enforce_limit(file.path, f"axes in {name}", len(shape), limits.MAX_RANK)
    if dtype is None or 0 in shape:
        return MetaTensor(shape, dtype or str(dataset.dtype))
    if properties.get_layout() != h5d.CONTIGUOUS:
        advice = "Run `h5repack -f NONE -l CONTI IN.h5 OUT.h5`, which stores it contiguously, as Keras does."
        return MetaTensor(shape, dtype, f"{file.path} stores {name} compressed or in chunks.\n{advice}")
    offset = dataset.get_offset()
    if offset is None:
        return MetaTensor(shape, dtype, f"{file.path} declares {name}, but has no data for it.\nSave the model again.")
    tensor = StoredTensor(file, offset, shape, dtype)
    if dataset.get_storage_size() != tensor.nbytes:
        raise CorruptFileError.from_cause(file.path, f"the storage size of {name} does not match its shape")
    file.require_size(offset + tensor.nbytes)
    return tensor


def _get_dtype(hdf5_type: Any) -> str | None:
    """Return the dtype name, or None for strings, big-endian numbers and other unsupported types."""
    from h5py import h5t

    if hdf5_type.get_class() == h5t.OPAQUE and hdf5_type.get_size() == 2:  # Keras' encoding, as HDF5 has no bfloat16
        return "bfloat16"
    size = hdf5_type.get_size()
    names = [name for name, dtype in READABLE_DTYPES.items() if name != "bfloat16" and dtype.itemsize == size]
    return next((name for name in names if hdf5_type == h5t.py_create(READABLE_DTYPES[name])), None)


def _build_link_error(path: Path, name: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"{path} stores {name} as a link to another dataset or file, which gpt2port never follows.",
        "Keras writes no such file. If you trust it, load the model and save it again.",
    )
