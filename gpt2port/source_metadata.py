"""Associates a live module with the tokenizer, settings and history of its source, so that `save` writes them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from gpt2port.formats.history import History, mark_reused
from gpt2port.loading.optimizer_detection import has_optimizer_state
from gpt2port.loading.weight_history import read_history
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.settings import Settings
from gpt2port.tokenizer import Tokenizer


@dataclass(frozen=True)
class SourceMetadata:
    tokenizer: Tokenizer | None = None
    missing_tokenizer_identity: str | None = None
    settings: Settings = field(default_factory=Settings)
    is_tokenizer_inferred: bool = False
    n_vocab: int | None = None  # of the weights as they were loaded
    history: History = ()
    had_optimizer_state: bool = False
    defaulted_dropouts: frozenset[str] = frozenset()  # the DROPOUT_KEYS that `load` had no rate for

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, rewrite_steps: History = ()) -> SourceMetadata:
        """Return the metadata of `checkpoint`. `rewrite_steps` were applied while loading it into the module."""
        return cls(
            checkpoint.own_tokenizer,
            checkpoint.missing_tokenizer_identity,
            checkpoint.settings,
            checkpoint.is_tokenizer_inferred,
            checkpoint.config.n_vocab,
            mark_reused(read_history(checkpoint.container, verify_checksums=False) + rewrite_steps),
            has_optimizer_state(checkpoint.container),
        )


# Not an attribute of the module, which would be included in the user's pickles.
_METADATA_BY_MODULE = WeakKeyDictionary[object, SourceMetadata]()


def set_source_metadata(module: object, metadata: SourceMetadata) -> None:
    if tokenizer := metadata.tokenizer:  # drop its paths: the contents are in memory, and the files may be overwritten
        metadata = replace(metadata, tokenizer=Tokenizer(tokenizer.files, tokenizer.origin))
    _METADATA_BY_MODULE[module] = metadata


def get_source_metadata(module: object) -> SourceMetadata:
    return _METADATA_BY_MODULE.get(module, SourceMetadata())


def find_source_metadata(modules: Iterable[object]) -> SourceMetadata:
    """Return the metadata of the first of `modules` that has any."""
    return next((_METADATA_BY_MODULE[module] for module in modules if module in _METADATA_BY_MODULE), SourceMetadata())
