"""The interface of a format: the values that it reads and writes, and its traits."""

import glob
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from gpt2port.errors import Gpt2PortError, InvalidOptionError
from gpt2port.formats.conversion_metadata import METADATA_KEY, TOKENIZER_KEY, ConversionMetadata
from gpt2port.formats.history import History
from gpt2port.formats.tensor_data import Extents
from gpt2port.tensors import Checksum, File, Tensor
from gpt2port.tokenizer import SpecialIds, Tokenizer
from gpt2port.utils.display import ProgressCallback
from gpt2port.utils.missing_facts import MissingFact
from gpt2port.utils.notes import Note


@dataclass
class Contents:
    """The input of a writer. A format omits the fields that it cannot store."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any] = field(default_factory=dict)  # the entries other than the weights; may contain tensors
    state_dict_key: str | None = None  # the key of the state dict among those entries
    conversion_metadata: ConversionMetadata | None = None
    tokenizer: Tokenizer | None = None
    special_ids: SpecialIds = field(default_factory=SpecialIds)

    def serialize_embedded_entries(self, extents: list[tuple[int, int]], crcs: list[int]) -> dict[str, str]:
        """Return the conversion metadata and the tokenizer by stored key. Both lists start with the weights."""
        entries = {}
        if self.conversion_metadata:
            weight_extents = dict(zip(self.tensors, extents, strict=False))
            metadata = self.conversion_metadata.add_checksums(weight_extents, crcs[: len(weight_extents)])
            entries[METADATA_KEY] = metadata.dumps()
        if self.tokenizer:
            entries[TOKENIZER_KEY] = self.tokenizer.pack()
        return entries


@dataclass(kw_only=True)
class Container(Contents):
    """The parsed header of a file, or of the files of one model. Its tensors are lazy."""

    path: Path
    format: Format
    files: list[Path]
    # Optimizer state dicts by dotted key. The CRC of a tensor in them is checked only when it is read.
    optimizers: dict[str, dict[str, Any]] = field(default_factory=dict)
    checksums: list[Checksum] = field(default_factory=list)  # a mismatch means corruption
    stale_checksums: list[Checksum] = field(default_factory=list)  # copied by another program; a mismatch means an edit
    index_digest: str | None = None  # of a TensorFlow index, which contains every tensor's CRC
    quantization: str | None = None  # the block type of tensors that are dequantized to float32
    read_error: Gpt2PortError | None = None  # set if the header is readable and the tensor data is not
    optimizer_read_error: Gpt2PortError | None = None  # set if separate optimizer files are unreadable
    is_adapter: bool = False  # the tensors were merged from an adapter and a separate base
    is_tokenizer_inferred: bool = False  # such a tokenizer does not override another
    notes: list[Note] = field(default_factory=list)
    history: History = ()  # operations on the weights that the conversion metadata does not list
    missing_facts: list[MissingFact] = field(default_factory=list)

    def require_tensor_data(self) -> Self:
        """Return `self`, or raise the error that makes its tensor data unreadable."""
        if self.read_error:
            raise self.read_error
        return self

    def parse_embedded_entries(self, entries: dict[str, Any]) -> None:
        """Pop the conversion metadata and the tokenizer from `entries`, if present, into their fields."""
        if METADATA_KEY in entries:
            self.conversion_metadata = ConversionMetadata.loads(entries.pop(METADATA_KEY), self.path)
        if packed_tokenizer := entries.pop(TOKENIZER_KEY, None):
            self.tokenizer = Tokenizer.unpack(packed_tokenizer, self.path)

    def attach_checksums(
        self, file: File, data_offset: int, extents: Extents, is_original_header: bool
    ) -> dict[str, Checksum]:
        """Store the checksums from the conversion metadata. Return by tensor name those that detect corruption.

        Another program may save changed weights with the old conversion metadata. That is not corruption, so those
        checksums are only kept for `verify` to list the changed tensors.
        """
        if self.conversion_metadata is None:
            return {}
        checksums = {
            name: Checksum(file, data_offset + offset, size, int(self.conversion_metadata.checksums[name], 16), name)
            for name, (offset, size) in extents.items()
            if name in self.conversion_metadata.checksums
        }
        if is_original_header and self.conversion_metadata.matches_extents(extents):
            self.checksums = list(checksums.values())
            return checksums
        self.stale_checksums = list(checksums.values())
        return {}


def _reject_write(path: Path, contents: Contents, advance: ProgressCallback) -> None:
    raise InvalidOptionError(f"The format of {path} is read-only.", "Choose another format.")


@dataclass(frozen=True, kw_only=True)
class Format:
    """A file format. Other packages branch on these traits, never on `name`."""

    name: str
    suffixes: tuple[str, ...]  # the first is the default
    dtypes: tuple[str, ...] = ()  # writable dtypes
    read: Callable[[Path], Container]
    write: Callable[[Path, Contents, ProgressCallback], None] = _reject_write
    matches_signature: Callable[[bytes], bool] = lambda signature: False  # given a file's first bytes
    default_file_names: tuple[str, ...] = ()  # of a read-only format: the files that its program loads from a directory
    optional_file_names: tuple[str, ...] = ()  # of a read-only format: optional files that belong to the model
    normalize_index_key: Callable[[str], str] = lambda key: key  # a key of the shard index -> the tensor name

    layout: str | None = None  # of the program that defines the format, if there is one
    is_self_contained: bool = False  # the file contains that layout's config, so no other layout is allowed
    is_directory: bool = False  # several files, whose names derive from a prefix
    entry_file_name: str | None = None  # of the file that loaders open first, if it is fixed
    tokenizer_style: str = "openai"  # of the tokenizer files in that directory, unless the layout sets one
    # An output name -> glob patterns of the files that are written. Loaders open the first.
    get_file_patterns: Callable[[str], list[str]] = lambda name: [glob.escape(name)]
    supports_mixed_dtypes: bool = True
    supports_nested_state_dict: bool = False  # the state dict can be nested in a dict, with a config
    stores_tied_lm_head: bool = False  # a tied LM head must also be stored under its own name
    stores_conversion_metadata: bool = True
    stores_tokenizer: bool = True
    stores_graph: bool = False  # the file contains the forward pass, which only its runtime can verify
    preserves_tensor_order: bool = False  # tensors are in the order of the saved state dict
    has_named_optimizer_state: bool = False  # optimizer state is keyed by parameter name, in any layout
    requires_tokenizer: bool = False  # its program cannot run a file without one
    # (tokenizer, vocab_size, special ids) -> the tokenizer files that its program reads, by name.
    build_tokenizer_files: Callable[[Tokenizer, int, SpecialIds], dict[str, bytes]] | None = None

    # Before writing: raise if its program could not run the model, and return notes on that program's behavior.
    check_contents: Callable[[Contents], list[Note]] = lambda contents: []
    # Before writing: return the entries that its program needs in config.json.
    build_config_entries: Callable[[Contents], dict[str, Any]] = lambda contents: {}
    # After writing: describe how its program's token ids or stop ids differ from the given ones, or return None.
    find_tokenizer_mismatch: Callable[[Path, Tokenizer, SpecialIds], str | None] = lambda path, tokenizer, ids: None
