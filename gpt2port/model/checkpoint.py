"""A model: its weights, config, tokenizer and settings. Reading a property never downloads or runs anything."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from gpt2port.errors import TokenizerError, UnsupportedModelError
from gpt2port.formats.container import Container
from gpt2port.mapping import Table
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import Slot
from gpt2port.model.adam import AdamState
from gpt2port.model.config import ModelConfig
from gpt2port.model.releases import Release
from gpt2port.model.schema import LM_HEAD_WEIGHT
from gpt2port.model.settings import Settings
from gpt2port.tensors import Tensor
from gpt2port.tokenizer import GPT2_VOCAB_SIZE, SpecialIds, Tokenizer
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import format_truncated_list, join_lines
from gpt2port.utils.missing_facts import MissingFact
from gpt2port.utils.notes import Note, OmissionNote

GPT2_VOCAB_SIZES = (GPT2_VOCAB_SIZE, 50304)  # nanoGPT and llm.c round it up to a multiple of 64


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """`build_checkpoint` builds one from the headers, and `complete_checkpoint_from_values` from the tensor values.

    Until then, `variables` may hold an LM head that equals the embedding, and `config.n_head` may be None.
    """

    title: str  # for reports: the path and the kind of file
    container: Container
    table: Table  # the layout of the source
    variables: dict[str, Tensor]  # by their names in the table's schema
    dtype: str  # of the matrices
    model_config: ModelConfig | None  # None for a user's own [variables], which can be converted but not run
    custom_sizes: dict[str, int] = field(default_factory=dict)  # the sizes that such a schema names
    settings: Settings = field(default_factory=Settings)
    files: list[Path] = field(default_factory=list)  # every file that was read
    notes: list[Note] = field(default_factory=list)
    missing_facts: list[MissingFact] = field(default_factory=list)  # in addition to those of `container`
    release: Release | None = None  # if the header's checksums identify one
    slots: dict[str, Slot] = field(default_factory=dict)  # the source tensors of each variable
    optimizer: AdamState | None = None  # only if it is to be converted
    extra_heads: dict[str, Tensor] = field(default_factory=dict)  # such as a value head; they change no logit
    skipped_tensors: dict[str, Tensor] = field(default_factory=dict)  # masks, counters and optimizer tensors
    is_activation_known: bool = True  # up to the form of GELU; a bare state dict does not determine it
    is_in_memory: bool = False  # true for a module's weights, which even a dry run may read
    show_progress: bool = False
    module_check_detail: str | None = None  # how closely the module's own logits match these weights, if that was run
    has_stored_lm_head: bool = False  # whether the source stores an LM head, even a tied one
    padding_row_count: int = 0  # all-zero embedding rows past the tokenizer's last id

    own_tokenizer: Tokenizer | None = None
    is_tokenizer_inferred: bool = False  # only its path and size link it to the model, so it replaces no other
    missing_tokenizer_identity: str | None = None  # of a tokenizer that the model was saved with, but that is absent
    fallback_tokenizer: Tokenizer | None = None  # GPT-2's, if the model has none and no evidence excludes it
    non_gpt2_tokenizer_evidence: str | None = None  # evidence in the files that the model has another tokenizer
    fallback_failure: str | None = None  # why `fallback_tokenizer` was tried and not set

    @property
    def path(self) -> Path:
        return self.container.path

    @property
    def has_builtin_schema(self) -> bool:
        return self.model_config is not None

    @property
    def config(self) -> ModelConfig:
        """The `model_config`, for code that must run or interpret the model."""
        if self.model_config is None:
            raise UnsupportedModelError(
                f"{self.path} has the [variables] of {self.table.name}, which are not GPT-2's.",
                "gpt2port can convert, verify and inspect such a model, but not run it.",
            )
        return self.model_config

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes under the names that tables use."""
        return self.model_config.sizes if self.model_config else self.custom_sizes

    @property
    def vocab_size(self) -> int:
        """The embedding's row count. A custom schema without n_vocab takes the tokenizer's size."""
        if self.model_config:
            return self.model_config.n_vocab
        return self.sizes.get("n_vocab") or (
            self.tokenizer.size if self.tokenizer and not self.tokenizer.error_message else 0
        )

    @property
    def n_tokens(self) -> int:
        """The number of ids that can be generated."""
        return self.vocab_size - self.padding_row_count

    @property
    def is_classifier(self) -> bool:
        return self.model_config is not None and self.model_config.is_classifier

    @property
    def is_tied(self) -> bool:
        return LM_HEAD_WEIGHT not in self.variables

    @property
    def all_missing_facts(self) -> list[MissingFact]:
        return [*self.container.missing_facts, *self.missing_facts]

    def replace_config(self, **changes: Any) -> Self:
        return replace(self, model_config=replace(self.config, **changes))

    def add_notes(self, *notes: Note) -> Self:
        return replace(self, notes=[*self.notes, *notes])

    def drop_extra_heads(self) -> Self:
        if not self.extra_heads:
            return self
        note = OmissionNote("extra_head_omitted", f"left out the extra head {summarize_names(self.extra_heads)}")
        return replace(self, extra_heads={}).add_notes(note)

    @property
    def tokenizer(self) -> Tokenizer | None:
        """The model's own tokenizer, or else the fallback. Unlike `valid_tokenizer`, it may be unusable."""
        return self.own_tokenizer or self.fallback_tokenizer

    @property
    def tokenizer_identity(self) -> str | None:
        return self.own_tokenizer.identity if self.own_tokenizer else self.missing_tokenizer_identity

    @property
    def may_use_gpt2_tokenizer(self) -> bool:
        """Whether the model has no tokenizer, and nothing in its files excludes GPT-2's."""
        if self.own_tokenizer or self.missing_tokenizer_identity:
            return not self.own_tokenizer and self.missing_tokenizer_identity == "gpt2"
        return self.has_builtin_schema and self.vocab_size in GPT2_VOCAB_SIZES and not self.non_gpt2_tokenizer_evidence

    @property
    def missing_tokenizer_reason(self) -> str:
        if self.fallback_failure:
            return self.fallback_failure
        if self.missing_tokenizer_identity:
            return "has lost the tokenizer that it was saved with"
        if self.non_gpt2_tokenizer_evidence:
            return f"has no tokenizer, and GPT-2's is not taken, since {self.non_gpt2_tokenizer_evidence}"
        return f"has no tokenizer, and has {self.vocab_size:,} ids" if self.vocab_size else "has no tokenizer"

    @property
    def tokenizer_error(self) -> str | None:
        """Why text cannot be encoded for this model, and the next step."""
        tokenizer, vocab_size = self.tokenizer, self.vocab_size
        advice = f"Name the model's own with {format_option('tokenizer')}"
        advice += f", or GPT-2's with {format_option('tokenizer', '124M')}." if vocab_size >= GPT2_VOCAB_SIZE else "."
        if tokenizer is None:
            return join_lines(f"{self.path} {self.missing_tokenizer_reason}.", advice)
        if tokenizer.error_message or tokenizer.size <= vocab_size:
            return tokenizer.error_message
        cause = f"it has {tokenizer.size:,} ids and the model {vocab_size:,}"
        added_ids = {token["id"]: text for text, token in tokenizer.pipeline.added.items()}
        excess_ids = range(vocab_size, tokenizer.size)
        if all(token_id in added_ids for token_id in excess_ids):
            excess_tokens = format_truncated_list([repr(added_ids[token_id]) for token_id in excess_ids])
            cause += f", so there is no embedding row for the added {excess_tokens}"
            advice = (
                f"Call model.resize_token_embeddings({tokenizer.size}) and save the model again, "
                "or remove those tokens from the tokenizer."
            )
        return join_lines(f"The tokenizer in {tokenizer.origin} does not fit the model: {cause}.", advice)

    @property
    def valid_tokenizer(self) -> Tokenizer | None:
        return None if self.tokenizer_error else self.tokenizer

    def require_tokenizer(self, *purpose: str) -> Tokenizer:
        """Return the tokenizer, or raise an error that starts with the lines of `purpose`."""
        if self.tokenizer is None or self.tokenizer_error:
            raise TokenizerError(*purpose, *str(self.tokenizer_error).splitlines())
        return self.tokenizer

    @property
    def tokenizer_special_ids(self) -> SpecialIds:
        return get_tokenizer_special_ids(self.valid_tokenizer) if self.valid_tokenizer else SpecialIds()

    @property
    def special_ids(self) -> SpecialIds:
        """The special ids of the configs, or else those of the tokenizer."""
        configured_ids, tokenizer_ids = self.settings.get_special_ids(self.vocab_size), self.tokenizer_special_ids
        return SpecialIds(
            stop=configured_ids.stop or tokenizer_ids.stop,
            bos=tokenizer_ids.bos if configured_ids.bos is None else configured_ids.bos,
            pad=tokenizer_ids.pad if configured_ids.pad is None else configured_ids.pad,
        )

    @property
    def used_row_count(self) -> int:
        """The number of embedding rows that the tokenizer and the special ids use; all of them without a tokenizer."""
        tokenizer = self.valid_tokenizer
        return max(tokenizer.size, self.special_id_row_count) if tokenizer else self.vocab_size

    @property
    def special_id_row_count(self) -> int:
        ids = self.special_ids
        return 1 + max([*ids.stop, ids.bos or 0, ids.pad or 0])


def get_tokenizer_special_ids(tokenizer: Tokenizer) -> SpecialIds:
    eos, bos, pad = map(tokenizer.get_role_id, ("eos", "bos", "pad"))
    return SpecialIds(() if eos is None else (eos,), bos, pad)
