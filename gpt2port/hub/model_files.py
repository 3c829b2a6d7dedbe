"""Selects the files of a repository that make up a model, by their names."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from gpt2port.errors import MissingOptionError, SourceNotFoundError
from gpt2port.formats import bundle, dcp, list_output_formats, list_read_only_formats, llmc, onnx, shards
from gpt2port.formats.bundle import checkpoint_state
from gpt2port.formats.dcp import metadata_file
from gpt2port.formats.dcp.metadata_file import METADATA_FILE_NAME
from gpt2port.formats.hf_directory import CONFIG_FILE, ENTRY_FILES
from gpt2port.formats.shards import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES, SETTINGS_SUFFIX
from gpt2port.hub.addresses import Address
from gpt2port.mapping import load_table
from gpt2port.mapping.config_keys import list_config_file_names
from gpt2port.model.releases import HPARAMS_FILE
from gpt2port.model.schema import get_transformers_table
from gpt2port.tokenizer import FILE_NAMES, Tokenizer
from gpt2port.tokenizer.file_names import TOKENIZER_CONFIG, is_named_template
from gpt2port.utils.display import format_truncated_list

_RANGE_READABLE_SUFFIXES = (".safetensors", ".gguf", ".pth", ".pt", ".bin", ".ckpt", ".distcp")
_DATA_FILE = r"\.data-\d{5}-of-\d{5}$"  # of a TensorFlow checkpoint
DCP_NAMES = [METADATA_FILE_NAME, f"pytorch_model_fsdp_0/{METADATA_FILE_NAME}"]  # torch's own, and accelerate's


class NotFoundError(SourceNotFoundError):
    """The repository has no model at this revision and subfolder. The message is a one-line cause."""

    advice = "Check the name, the revision and the subfolder."


def list_config_names() -> list[str]:
    return [CONFIG_FILE, *get_transformers_table().directory.extra_files]


def list_all_weight_names() -> list[str]:
    return [*ENTRY_FILES, *(name for format in list_read_only_formats() for name in format.default_file_names)]


def _list_nested_weight_names() -> list[str]:
    """Return the weights paths that are in a subfolder of their config and tokenizer."""
    return list(load_table("onnx").directory.weights.values())


def is_range_readable(name: str) -> bool:
    """Return whether a few ranges contain the file's header. HDF5 and msgpack spread theirs over the whole file."""
    return name.lower().endswith(_RANGE_READABLE_SUFFIXES) or bool(re.search(_DATA_FILE, name))


def filter_model_files(names: Iterable[str]) -> list[str]:
    """Return those of `names` that may be a model. A shard or a data file is replaced by its index."""
    suffixes = (*(suffix for format in list_output_formats() for suffix in format.suffixes), ".ckpt", ".index")
    names = [re.sub(_DATA_FILE, ".index", name) for name in names if "/" not in name and name != llmc.TOKENIZER_NAME]
    names = [name for name in names if not shards.TRAINING_STATE_PATTERN.fullmatch(name)]
    return sorted({shards.get_index_name(name) or name for name in names if name.lower().endswith(suffixes)})


@dataclass
class ModelFetcher:
    """Requests each file that a model may have, from the Hub or from the cache."""

    fetch_file: Callable[[Path], bool]  # fetches or verifies a file, and returns whether it exists
    list_files: Callable[[Path], list[str]]  # the paths below a directory; empty if the server lists none

    def fetch_model(self, directory: Path, address: Address, weights: bool) -> Path:
        """Fetch the model in `directory`, and return the path to open.

        The vocabulary follows the tokenizer's other files and the weights come last, so that an interrupted download
        does not look complete.
        """
        self._fetch_all(directory, list_config_names())
        self._fetch_tokenizer(directory)
        if address.subfolder:
            if directory.name in [Path(name).parent.name for name in _list_nested_weight_names() + DCP_NAMES]:
                self._fetch_all(directory.parent, list_config_names())
            if not Tokenizer.find(directory):  # a training run saves it once, in the checkpoints' parent
                self._fetch_tokenizer(directory.parent)
        if weights:
            return self._fetch_weights(directory, address)
        return self._fetch_required(directory / address.file) if address.file else directory

    def _fetch_tokenizer(self, directory: Path) -> None:
        for name in reversed(FILE_NAMES):
            if self.fetch_file(directory / name) and name == TOKENIZER_CONFIG:  # named templates are saved only with it
                self._fetch_all(directory, filter(is_named_template, self.list_files(directory)))

    def _fetch_weights(self, directory: Path, address: Address) -> Path:
        has_adapter = self.fetch_file(directory / ADAPTER_CONFIG_FILE)
        sidecar_names = (*list_config_names(), *FILE_NAMES, HPARAMS_FILE, checkpoint_state.FILE_NAME)
        if address.file and address.file not in (*sidecar_names, ADAPTER_CONFIG_FILE, *ADAPTER_WEIGHT_FILES):
            return self._fetch_named_model(directory / address.file)
        if address.file in ADAPTER_WEIGHT_FILES or has_adapter:
            names = [address.file] if address.file in ADAPTER_WEIGHT_FILES else ADAPTER_WEIGHT_FILES
            adapter_path = self._fetch_first(directory, names) or self._fetch_required(directory / names[0])
            self._fetch_first(directory, ENTRY_FILES)  # TRL saves a value head under such a name
            return adapter_path
        if path := self._fetch_default_weights(directory):
            self._fetch_listed(directory, [name for name in list_config_file_names(path.stem) if name != CONFIG_FILE])
            return path
        path = self._find_current_checkpoint(directory)
        return self._fetch_named_model(path or directory / _select_only_model(address, self.list_files(directory)))

    def _fetch_default_weights(self, directory: Path) -> Path | None:
        """Fetch the weights under a default name of transformers, torch's distributed checkpoints or KerasHub."""
        path = self._fetch_first(directory, [*ENTRY_FILES, *DCP_NAMES])
        for format in list_read_only_formats():
            if not path:
                self._fetch_all(directory, format.optional_file_names)
                path = self._fetch_first(directory, format.default_file_names)
        return path

    def _find_current_checkpoint(self, directory: Path) -> Path | None:
        """If all models are TensorFlow checkpoints, return the index of the one that the `checkpoint` file selects."""
        names = self.list_files(directory)
        models = filter_model_files(names)
        prefixes = [name.removesuffix(".index") for name in models if name.endswith(".index")]
        needs_state_file = len(prefixes) == len(models) > 1 and checkpoint_state.FILE_NAME in names
        if needs_state_file and self.fetch_file(directory / checkpoint_state.FILE_NAME):
            return bundle.get_index_path(checkpoint_state.select_prefix(directory, prefixes)[0])
        return None

    def _fetch_named_model(self, path: Path) -> Path:
        """Fetch `path` and its sidecar files."""
        prefix = checkpoint_state.get_prefix(path)
        suffixes = [*(f".{name}" for name in FILE_NAMES), SETTINGS_SUFFIX, onnx.DATA_SUFFIX]
        sidecar_names = [HPARAMS_FILE, *((prefix or path).name + suffix for suffix in suffixes)]
        for format in list_read_only_formats():
            if path.name in format.default_file_names:
                sidecar_names += format.optional_file_names
        self._fetch_listed(path.parent, sidecar_names + list_config_file_names(path.stem))

        if prefix:
            index = self._fetch_required(bundle.get_index_path(prefix))
            data_names = [name for name in self.list_files(path.parent) if name.startswith(f"{prefix.name}.data-")]
            for name in [name for name in data_names if "/" not in name] or [bundle.get_data_path(prefix).name]:
                self._fetch_required(path.with_name(name))
            return index
        entry_name = METADATA_FILE_NAME if dcp.is_checkpoint_file(path) else path.name
        names = filter(None, [shards.get_index_name(path.name), entry_name])
        return self._fetch_first(path.parent, names) or self._fetch_required(path)

    def _fetch_all(self, directory: Path, names: Iterable[str]) -> None:
        for name in names:
            self.fetch_file(directory / name)

    def _fetch_listed(self, directory: Path, names: list[str]) -> None:
        """Fetch those of `names` that the server lists, or all if it lists no files."""
        listed = self.list_files(directory) or names
        self._fetch_all(directory, [name for name in names if name in listed])

    def _fetch_first(self, directory: Path, names: Iterable[str]) -> Path | None:
        """Fetch the first of `names` that exists, with its shards if it is an index."""
        path = next((directory / name for name in names if self.fetch_file(directory / name)), None)
        if path:
            for shard in _list_shards(path):
                self._fetch_required(path.with_name(shard))
        return path

    def _fetch_required(self, path: Path) -> Path:
        if not self.fetch_file(path):
            raise NotFoundError(f"the repository has no file {path.name}")
        return path


def _select_only_model(address: Address, names: list[str]) -> str:
    models = filter_model_files(names) or [name for name in _list_nested_weight_names() if name in names]
    if not models:
        raise NotFoundError(f"the repository has none of {', '.join(list_all_weight_names())}")
    if len(models) > 1:
        example = next((name for name in models if name in names), models[0])
        raise MissingOptionError(
            f"{replace(address, file='')} contains several models: {format_truncated_list(models)}.",
            f"Add the file name, as in {replace(address, file=quote(example))}.",
        )
    return models[0]


def _list_shards(path: Path) -> list[str]:
    if path.name == METADATA_FILE_NAME:
        return sorted(metadata_file.group_chunks_by_shard(metadata_file.read(path)[0], path))
    return shards.read_shard_names(path) if path.name.endswith((shards.INDEX_SUFFIX, ".weights.json")) else []
