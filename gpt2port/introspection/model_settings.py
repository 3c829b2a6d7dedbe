"""A user's module's settings and tokenizer: those of its source, unless the module or an option overrides them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from gpt2port.formats.history import mark_reused
from gpt2port.introspection.binding import Binding
from gpt2port.introspection.user_model import UserModel
from gpt2port.loading import find_tokenizer, resolve_settings
from gpt2port.loading.weight_history import read_pretrained_history
from gpt2port.mapping.config_keys import get_unknown_entries
from gpt2port.model.checkpoint import Checkpoint, get_tokenizer_special_ids
from gpt2port.model.schema import TOKEN_EMBEDDING, get_transformers_table
from gpt2port.model.settings import CLASS_KEY, Settings
from gpt2port.options import SaveOptions
from gpt2port.source_metadata import SourceMetadata, find_source_metadata
from gpt2port.tokenizer import GPT2_VOCAB_SIZE, SpecialIds, Tokenizer
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import AssumptionNote, Note, OmissionNote

_DEFAULT_TOKEN_ID = GPT2_VOCAB_SIZE - 1  # the default bos_token_id and eos_token_id of transformers' GPT2Config


def attach_settings_and_tokenizer(
    checkpoint: Checkpoint, model: UserModel, binding: Binding, options: SaveOptions
) -> Checkpoint:
    """Return `checkpoint` with those of `model`. Its current settings were measured, and take precedence."""
    # The ancestors of the token embedding, outermost first: the model may have been wrapped since it was loaded.
    components = binding.slots[TOKEN_EMBEDDING].names[0].split(".")
    ancestors = [model.modules[".".join(components[:depth])] for depth in range(len(components))]
    metadata = find_source_metadata(ancestors)
    # A wrapper, such as PEFT's or TRL's, may expose the config of the model inside it, but not its other attributes.
    candidates = [module for module in ancestors if _is_transformers_model(module)]
    pretrained = min(candidates, key=lambda module: "name_or_path" not in vars(module), default=None)

    if pretrained is None:
        settings = metadata.settings
        for config in model.get_configs():
            settings |= resolve_settings.read_document_settings(config)
    else:
        settings = _read_transformers_settings(pretrained, metadata, checkpoint.config.n_vocab).drop_keys(CLASS_KEY)
    if binding.tables and CLASS_KEY in (keys := binding.tables[0].config).kept_keys:
        settings |= Settings({CLASS_KEY: keys.constants[CLASS_KEY]})
    settings = (settings | checkpoint.settings).drop_stale_labels(checkpoint.config)
    name_or_path = str(getattr(pretrained, "name_or_path", ""))
    history = metadata.history if metadata.n_vocab else mark_reused(read_pretrained_history(name_or_path))
    container = replace(checkpoint.container, history=history + checkpoint.container.history)
    checkpoint = replace(checkpoint, container=container, settings=settings)
    return _attach_tokenizer(checkpoint, metadata, name_or_path, options)


def find_pretrained_tokenizer(name_or_path: str, n_vocab: int) -> tuple[Tokenizer | None, list[Note]]:
    """Return the tokenizer in the directory that transformers loaded a model from, if it fits `n_vocab`."""
    tokenizer = find_tokenizer.find_directory_tokenizer(Path(name_or_path)) if name_or_path else None
    if not (tokenizer and find_tokenizer.has_matching_vocab_size(tokenizer, n_vocab)):
        return None, []
    text = f"that its tokenizer is the one in {name_or_path}, from which it was loaded"
    return tokenizer, [AssumptionNote("tokenizer_assumed", text)]


def _attach_tokenizer(
    checkpoint: Checkpoint, metadata: SourceMetadata, name_or_path: str, options: SaveOptions
) -> Checkpoint:
    n_vocab, settings = checkpoint.config.n_vocab, checkpoint.settings
    tokenizer, is_assumed, notes = metadata.tokenizer, metadata.is_tokenizer_inferred, list[Note]()
    if not tokenizer and name_or_path:
        tokenizer, notes = find_pretrained_tokenizer(name_or_path, n_vocab)
        is_assumed = tokenizer is not None
    is_resized = metadata.n_vocab not in (None, n_vocab)
    lost_identity = metadata.missing_tokenizer_identity
    if options["tokenizer"] is not None:
        replacement = find_tokenizer.load_tokenizer_option(options["tokenizer"], options["progress"])
        settings = find_tokenizer.update_settings_for_new_tokenizer(settings, tokenizer, replacement)
        tokenizer, is_assumed, notes = replacement, False, []
    elif metadata.tokenizer and is_resized:  # its ids may mean other tokens now
        text = f"omitted the source's tokenizer, since the embedding was resized; give {format_option('tokenizer')}"
        notes.append(OmissionNote("tokenizer_omitted", text))
        tokenizer, is_assumed, lost_identity = None, False, metadata.tokenizer.identity
    elif tokenizer:
        tokenizer = tokenizer.with_class(settings.tokenizer_class)
    if is_resized and lost_identity == "gpt2":  # whether GPT-2's tokenizer still fits is decided as for any model
        lost_identity = None
    evidence = None
    if not tokenizer:
        evidence = find_tokenizer.find_evidence_against_gpt2_tokenizer(
            checkpoint.container, checkpoint.table, settings, n_vocab
        )
    return replace(
        checkpoint,
        settings=settings,
        own_tokenizer=tokenizer,
        is_tokenizer_inferred=is_assumed,
        missing_tokenizer_identity=lost_identity,
        non_gpt2_tokenizer_evidence=evidence,
        notes=checkpoint.notes + notes,
    )


def _read_transformers_settings(module: Any, metadata: SourceMetadata, n_vocab: int) -> Settings:
    """Return the source's settings, overridden by the `config` and `generation_config` of `module`.

    A token id that still has transformers' default was not set by the user, so it does not override the source's.
    """
    table, source_settings = get_transformers_table(), metadata.settings
    generation = None
    if (generation_config := getattr(module, "generation_config", None)) is not None:
        generation = (source_settings.generation or {}) | generation_config.to_diff_dict()
    module_settings = Settings(get_unknown_entries(table.config, module.config.to_diff_dict()), generation)
    module_settings |= resolve_settings.read_table_settings(module.config.to_dict(), table)

    def is_default(key: str, default: int | None) -> bool:
        return all(getattr(config, key, None) in (default, None) for config in (module.config, generation_config))

    configured_ids, tokenizer_ids = source_settings.get_special_ids(n_vocab), SpecialIds()
    if metadata.tokenizer and not metadata.tokenizer.error_message:
        tokenizer_ids = get_tokenizer_special_ids(metadata.tokenizer)
    bos = tokenizer_ids.bos if configured_ids.bos is None else configured_ids.bos
    source_ids = SpecialIds(
        stop=(configured_ids.stop or tokenizer_ids.stop) if is_default("eos_token_id", _DEFAULT_TOKEN_ID) else (),
        bos=bos if is_default("bos_token_id", _DEFAULT_TOKEN_ID) else None,
        pad=configured_ids.pad if is_default("pad_token_id", None) else None,
    )
    return (source_settings | module_settings).replace_special_ids(source_ids)


def _is_transformers_model(module: Any) -> bool:
    config = getattr(module, "config", None)
    return getattr(config, "model_type", None) == "gpt2" and hasattr(config, "to_diff_dict")
