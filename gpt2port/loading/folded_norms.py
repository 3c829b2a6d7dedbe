"""Restores the norms that TransformerLens folded into the following layers and omitted from the state dict.

Such a norm, which it calls LNPre, is a LayerNorm with weight 1 and bias 0.
"""

from dataclasses import replace

import numpy as np

from gpt2port.errors import MissingOptionError, UnsupportedModelError
from gpt2port.formats.container import Container
from gpt2port.formats.history import HistoryStep, Operation
from gpt2port.loading.saved_configs import read_layout_config
from gpt2port.mapping import load_table, match_tensors
from gpt2port.mapping.config_keys import read_config
from gpt2port.mapping.matching import find_prefix
from gpt2port.mapping.names import matches_any_glob
from gpt2port.model.schema import ATTENTION_NORM, FINAL_NORM, MLP_NORM, NORM_WEIGHT, TOKEN_EMBEDDING, get_role
from gpt2port.tensors import InMemoryTensor
from gpt2port.utils.notes import Note


def restore_folded_norms(container: Container, skip: list[str]) -> Container:
    """Return `container` with identity norm parameters added if its norms were folded, and otherwise unchanged."""
    table = load_table("transformer-lens")
    if find_prefix(table, container.tensors) is None:
        return container
    table_match = match_tensors(table, container.tensors, container.path)
    if not table_match.mismatch_count or TOKEN_EMBEDDING not in table_match.variables:
        return container
    config = read_layout_config(container, table)
    read_config(table.config, config.document, config.origin)  # raises for a config key that explains the mismatch

    norms = {}
    for pattern, variable, index in table.iter_variables(table_match.sizes):
        role = get_role(variable)
        if role.component in (ATTENTION_NORM, MLP_NORM, FINAL_NORM):
            [name] = table.rules[pattern].list_targets(index, table_match.sizes)
            values = np.full(table_match.sizes["n_embd"], 1 if role.kind == NORM_WEIGHT else 0, np.float32)
            norms[table_match.prefix + name] = InMemoryTensor(values).cast(table_match.variables[TOKEN_EMBEDDING].dtype)

    norm_type = config.document.get("normalization_type", config.document.get("normalization", "LN"))
    if norm_type not in ("LN", "LNPre"):
        raise UnsupportedModelError(
            f"{config.origin} sets normalization_type to {norm_type!r:.60}, where GPT-2 has a LayerNorm.",
            "That is another architecture, which gpt2port cannot convert.",
        )
    has_unexpected_tensors = not all(matches_any_glob(name, skip) for name in table_match.unexpected)
    if has_unexpected_tensors or set(table_match.missing) != norms.keys():
        return container
    if norm_type != "LNPre":
        raise MissingOptionError(
            f"{container.path} has no norm weights, and no config says whether they were folded (fold_ln) or absent.",
            'Save it with its config: torch.save({"model": model.state_dict(), "config": model.cfg.to_dict()}, ...).',
        )
    note = Note("norms_folded", "the norms were folded into the next layers (LNPre), so they have weight 1 and bias 0")
    history = (*container.history, HistoryStep(Operation.FOLD_NORMS))
    return replace(container, tensors=container.tensors | norms, notes=[*container.notes, note], history=history)
