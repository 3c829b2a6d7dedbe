"""The entry points for loading a source. gpt2port/loading/__init__.py lists the steps."""

from typing import cast

from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.lora_layers import has_adapter
from gpt2port.adapters.merge_adapter import merge_adapter
from gpt2port.adapters.split_adapter import split_adapter
from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container
from gpt2port.loading import detect_layout
from gpt2port.loading.build_checkpoint import build_checkpoint, get_skip_patterns
from gpt2port.loading.locate import locate_source
from gpt2port.loading.read_values import complete_checkpoint_from_values
from gpt2port.mapping import Layout, load_table, match_tensors
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.optimizer import state_reader
from gpt2port.options import Source, SourceOptions


def load_checkpoint(source: Source | None, options: SourceOptions, *, need_tokenizer: bool = False) -> Checkpoint:
    """Run every loading step, and return a runnable checkpoint without extra heads."""
    checkpoint = load_checkpoint_metadata(source, options)
    return complete_checkpoint_from_values(checkpoint, need_tokenizer=need_tokenizer).drop_extra_heads()


def load_checkpoint_metadata(
    source: Source | None, options: SourceOptions, *, headers_only: bool = False, with_optimizer: bool = False
) -> Checkpoint:
    """Run every loading step except reading tensor values. With `headers_only`, weights are not downloaded."""
    if layout := options.get("from_layout"):
        load_table(layout)  # reject an invalid name before any download
    container = locate_source(source, options, headers_only=headers_only)
    container, adapter = split_adapter(source, container.require_tensor_data(), options, headers_only=headers_only)
    checkpoint = build_merged_checkpoint(container, adapter, options)
    return state_reader.resolve_optimizer_state(
        checkpoint, with_optimizer=with_optimizer, is_layout_given=layout is not None
    )


def build_merged_checkpoint(container: Container, adapter: Adapter | None, options: SourceOptions) -> Checkpoint:
    """Build the checkpoint from the detected layout, or from the user's `model_class`, and merge `adapter` into it."""
    build = build_checkpoint
    if options.get("model_class") is not None:
        from gpt2port.introspection.from_class import open_with_model_class as build  # imports torch
    checkpoint = build(container, options)
    return merge_adapter(checkpoint, adapter, options, build) if adapter else checkpoint


def load_checkpoint_metadata_pair(main: Source, other: Source, options: SourceOptions) -> tuple[Checkpoint, Checkpoint]:
    """Load the metadata of two sources to compare.

    `options` apply to `main`, except that a layout, a class and the LoRA options apply to each source that they match.
    """
    factory, skip = options.get("model_class"), options.get("skip")
    pair: list[SourceOptions] = [
        options.copy(),
        {"progress": options.get("progress", False), "skip": skip, "model_class": factory},
    ]

    def assign_options(matches: list[bool], *keys: str) -> None:
        for own_options, is_match in zip(pair, matches, strict=True) if any(matches) else ():
            cast(dict[str, object], own_options).update({key: options.get(key) if is_match else None for key in keys})

    sources = (main, other)
    containers = [locate_source(*arguments, headers_only=False) for arguments in zip(sources, pair, strict=True)]
    assign_options(list(map(has_adapter, containers)), "base")
    needs_scale = [has_adapter(item) and not hf_directory.is_adapter_file(item.path) for item in containers]
    assign_options(needs_scale, "lora_scale", "lora_targets")
    splits = [
        split_adapter(source, container.require_tensor_data(), own_options, headers_only=False)
        for source, container, own_options in zip(sources, containers, pair, strict=True)
    ]

    bases = [base for base, _ in splits]
    layout, patterns = options.get("from_layout"), get_skip_patterns(options)
    assign_options([_matches_layout(base, layout, patterns) for base in bases], "from_layout")
    if factory is not None:
        from gpt2port.introspection.from_class import match_containers_to_class

        matches = match_containers_to_class(bases, factory)
        assign_options(matches if any(matches) else [True, False], "model_class")
    return build_merged_checkpoint(*splits[0], pair[0]), build_merged_checkpoint(*splits[1], pair[1])


def _matches_layout(container: Container, layout: Layout | None, skip: list[str]) -> bool:
    if not layout:
        return False
    table = detect_layout.find_custom_table(container, layout)
    table_match = (
        match_tensors(table, container.tensors) if table else detect_layout.find_nearest_match(container, layout, skip)
    )
    return table_match is not None and not table_match.mismatch_count
