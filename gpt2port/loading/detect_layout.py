"""Detects the layout of a container's tensors, and validates the attention masks that were saved with them."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from gpt2port.errors import InvalidOptionError, UnsupportedModelError
from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container
from gpt2port.loading.source_errors import build_architecture_error, build_layout_mismatch_error
from gpt2port.mapping import Layout, Table, TableMatch, list_builtin_layouts, load_table, match_tensors
from gpt2port.mapping.config_keys import iter_nested_dicts, read_config
from gpt2port.mapping.loading import load_embedded_table
from gpt2port.mapping.matching import find_prefix
from gpt2port.mapping.names import matches_any_glob
from gpt2port.model import releases
from gpt2port.model.releases import Release
from gpt2port.model.schema import LM_HEAD_BIAS, LM_HEAD_WEIGHT, get_transformers_table, has_builtin_schema
from gpt2port.tensors import Tensor, map_in_parallel
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils.files import file_exists, read_json


def detect_layout_match(container: Container, layout: Layout | None, skip: Sequence[str] = ()) -> TableMatch:
    """Return the match of the tensors to `layout`, or to the best built-in layout if it is None. Raise if inexact."""
    if layout is None:
        _validate_architecture(container)
    table_match = find_nearest_match(container, layout, skip)
    if table_match is None or table_match.mismatch_count:
        raise build_layout_mismatch_error(container, table_match, is_layout_given=layout is not None)
    return table_match


def find_nearest_match(container: Container, layout: Layout | None, skip: Sequence[str] = ()) -> TableMatch | None:
    """Return the match with the fewest problems, or None if no layout has any of the tensor names."""
    # Remove a skipped classification head first, since it would select a classifier's table.
    rules = [rule for table in get_transformers_table().classifiers for rule in table.rules.values()]
    head_names = tuple(name for rule in rules if rule.variable in (LM_HEAD_WEIGHT, LM_HEAD_BIAS) for name in rule.to)
    skipped_heads = [name for name in container.tensors if name.endswith(head_names) and matches_any_glob(name, skip)]
    tensors = {name: tensor for name, tensor in container.tensors.items() if name not in skipped_heads}
    if layout is None:
        matches = rank_layout_matches(container, tensors)
    elif has_builtin_schema(table := load_table(layout)):
        matches = [match_tensors(variant, tensors, container.path) for variant in [table, *table.classifiers]]
    else:
        raise InvalidOptionError(f"{table.name} is not a table of GPT-2's variables.", "Only `convert` takes those.")
    if not matches:
        return None
    best_match = min(matches, key=lambda table_match: table_match.mismatch_count)
    _match_renamed_lm_head(best_match, tensors)
    _check_lm_head_rows(best_match)
    _check_skipped_masks(best_match, tensors)
    _apply_skip_patterns(best_match, skip)
    best_match.skipped_on_request += skipped_heads
    return best_match


def rank_layout_matches(container: Container, tensors: Mapping[str, Tensor]) -> list[TableMatch]:
    """Return the match to each table that has any of the tensor names, the best first."""
    tables = [table for table in map(load_table, list_builtin_layouts()) if container.format.name in table.formats]
    if container.conversion_metadata and container.conversion_metadata.table:
        tables.append(load_embedded_table(container.conversion_metadata.table, container.conversion_metadata.layout))
    tables = [table for table in tables if has_builtin_schema(table) and find_prefix(table, tensors) is not None]
    matches = [match_tensors(table, tensors, container.path) for table in tables]

    def compute_sort_key(table_match: TableMatch) -> tuple[int, ...]:
        """Use the file's metadata and buffers to rank layouts that have the same names and shapes."""
        table = table_match.table
        config = container.metadata.get(table.config.container_key or "")
        config_keys = {keys[0] for keys in table.config.keys.values()}
        is_recorded = container.conversion_metadata is not None and container.conversion_metadata.layout == table.name
        has_all_config_keys = any(config_keys <= nested.keys() for _, nested in iter_nested_dicts(container.metadata))
        has_config_key = isinstance(config, dict) and bool(config_keys & config.keys())
        return (
            table_match.mismatch_count,
            not is_recorded,
            not (has_config_key and table.config.container_key != "config"),  # only one program saves `model_args`
            -len(config_keys) if has_all_config_keys else 0,
            not has_config_key,
            not table_match.has_buffers,  # the file has this layout's masks
            not table_match.has_buffers and bool(table.buffers),  # or else the layout has none either
            table.depth,  # a table precedes those that extend it
        )

    return sorted((match for match in matches if match.variables), key=compute_sort_key)


def find_custom_table(container: Container, layout: Layout | None) -> Table | None:
    """Return the table that `layout` or the file's metadata names, if it defines [variables] other than GPT-2's."""
    table = load_table(layout) if layout is not None else None
    if table is None and (metadata := container.conversion_metadata) and metadata.table and not metadata.config:
        table = load_embedded_table(metadata.table, metadata.layout)
    return table if table and not has_builtin_schema(table) else None


def match_custom_table(container: Container, table: Table, skip: Sequence[str]) -> TableMatch:
    """Return the match to a `table` with its own [variables]. Raise if it is inexact."""
    table_match = match_tensors(table, container.tensors, container.path)
    _apply_skip_patterns(table_match, skip)
    if table_match.mismatch_count:
        raise table_match.build_mismatch_error(
            container.path, "Correct the table, or add what is not a weight to its `ignore`."
        )
    return table_match


def detect_release(container: Container, table: Table) -> Release | None:
    """Return the OpenAI release that the header identifies. Reading the tensors enforces the header's checksums."""
    if (metadata := container.conversion_metadata) and container.checksums:
        return releases.find_release(metadata.release or "") if metadata.layout == table.name else None
    return releases.find_release_by_digest(container.index_digest) if table.name in ("openai", "hf") else None


def _validate_architecture(container: Container) -> None:
    """Raise if the config names another architecture, since some have exactly GPT-2's tensor names and shapes."""
    configs = [(load_table(layout), container.metadata, container.path)] if (layout := container.format.layout) else []
    config_path = container.path.with_name(hf_directory.CONFIG_FILE)
    if hf_directory.is_weights_file(container.path.name) and file_exists(config_path):
        configs.append((get_transformers_table(), read_json(config_path), config_path))
    for table, config, path in configs:
        for key, expected in table.config.requires.items():
            if config.get(key) not in (None, expected):
                raise build_architecture_error(path, key, config[key], expected)
        read_config(table.config, config, path)


def _match_renamed_lm_head(table_match: TableMatch, tensors: Mapping[str, Tensor]) -> None:
    """Accept an LM head that a script saved under its own name, such as `head.weight`."""
    expected_shape = (table_match.sizes.get("n_vocab"), table_match.sizes.get("n_embd"))
    for name in list(table_match.unexpected):
        if LM_HEAD_WEIGHT not in table_match.variables and re.fullmatch(r"(lm_|out_|output_)?head\.weight", name):
            if tensors[name].shape == expected_shape:
                table_match.unexpected.remove(name)
                table_match.variables[LM_HEAD_WEIGHT], table_match.sources[LM_HEAD_WEIGHT] = tensors[name], [name]


def _check_lm_head_rows(table_match: TableMatch) -> None:
    """Record a shape mismatch if the head's row count is neither n_vocab nor a plausible number of classes."""
    n_out, n_vocab, fixed = table_match.sizes.get("n_out"), table_match.sizes.get("n_vocab"), table_match.table.fixed
    if LM_HEAD_WEIGHT not in table_match.variables or not (n_out and n_vocab) or n_out == n_vocab:
        return
    is_implausible = "n_out" in fixed or (LM_HEAD_BIAS not in table_match.variables and 2 * n_out > n_vocab)
    if is_implausible and "is_classifier" not in fixed:
        name = table_match.sources[LM_HEAD_WEIGHT][0]
        table_match.shape_errors[name] = f"found {n_out} rows, expected n_vocab = {n_vocab}"


def _check_skipped_masks(table_match: TableMatch, tensors: Mapping[str, Tensor]) -> None:
    """Record a skipped mask as unexpected unless it is an attention mask, since it may prune weights or heads."""
    for name in [name for name in table_match.skipped if name.lower().endswith("mask") and name in tensors]:
        if tensors[name].size > 1 and not is_attention_mask(name, tensors[name]):
            table_match.skipped.remove(name)
            table_match.unexpected.append(name)


def _apply_skip_patterns(table_match: TableMatch, patterns: Sequence[str]) -> None:
    """Skip only unexpected tensors and extra heads, so that no pattern can remove a weight of the model."""
    unexpected, extra_heads = table_match.unexpected, table_match.extra_heads
    skipped = [name for name in [*unexpected, *extra_heads.values()] if matches_any_glob(name, patterns)]
    table_match.skipped_on_request += skipped
    table_match.unexpected = [name for name in unexpected if not matches_any_glob(name, patterns)]
    table_match.extra_heads = {head: name for head, name in extra_heads.items() if not matches_any_glob(name, patterns)}


def is_attention_mask(name: str, tensor: Tensor) -> bool:
    """Return whether a skipped tensor is an attention mask. Optimizer slots can be square too, so `name` matters."""
    is_square = len(tensor.shape) > 1 and 1 < tensor.shape[-1] == tensor.shape[-2]
    return is_square and (name.lower().endswith(("mask", "bias", "tril")) or tensor.dtype not in FLOAT_DTYPES)


def validate_causal_masks(skipped: Mapping[str, Tensor], origin: object) -> None:
    """Raise if an attention mask among the `skipped` tensors is not the causal mask."""
    names = [name for name, tensor in skipped.items() if is_attention_mask(name, tensor)]
    for name, is_causal in zip(names, map_in_parallel(lambda name: is_causal_mask(skipped[name]), names), strict=True):
        if not is_causal:
            raise UnsupportedModelError(
                f"{origin} stores an attention mask that is not GPT-2's causal one: {name}.",
                "No other program would apply it. If your model does not either, save the weights without it.",
            )


def is_causal_mask(mask: Tensor) -> bool:
    """Accept both conventions: nonzero may mark the attended positions or the masked ones."""
    nonzero = mask.view_all() != 0
    attended = np.tri(mask.shape[-1], dtype=bool)
    return bool((nonzero == attended).all() or (nonzero != attended).all())
