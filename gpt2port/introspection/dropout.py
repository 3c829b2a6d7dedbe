"""Measures a model's dropout rates by tracing a private copy in training mode, and compares them with a run's."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from torch import nn

from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.execution import CannotRunError, run_model
from gpt2port.introspection.measurement import ProbeResult
from gpt2port.introspection.probe_weights import build_probe_weights, get_probe_ids
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping.names import summarize_names
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import DEFAULT_DROPOUT, DROPOUT_KEYS
from gpt2port.model.schema import ATTENTION_OUT, MLP_OUT, QKV, build_layer_path
from gpt2port.model.settings import Settings
from gpt2port.source_metadata import find_source_metadata
from gpt2port.utils.missing_facts import MissingFact, require_no_missing_facts
from gpt2port.utils.notes import AssumptionNote, Note, OmissionNote

_EMBEDDING, _ATTENTION, _RESIDUAL = DROPOUT_KEYS
_LABELS = {_ATTENTION: "attention", _RESIDUAL: "residual"}


def measure_dropout(model: BaseModelView, probe_result: ProbeResult) -> tuple[dict[str, float], list[Note]]:
    """Return the rate for each key of `DROPOUT_KEYS`, and notes on any dropout that those rates do not express.

    GPT-2 has one rate for all layers. Where the model's differ, the minimum is taken, so that none is increased.
    """
    config, trace = probe_result.config, Trace(probe_result.config.n_embd)
    weights, _ = build_probe_weights(model, probe_result.binding, config)
    for training in (True, False):  # training mode may require targets, and in eval mode a call still passes its rate
        with suppress(CannotRunError):
            run_model(model, weights, [get_probe_ids(model, config)], trace, training=training)
            calls = [call for call in trace.dropout_calls if call.is_active or not training]
            break
    else:
        rate = min((module.p for module in model.modules.values() if isinstance(module, nn.Dropout)), default=0.0)
        text = f"a dropout rate of {rate:g}, the minimum of its nn.Dropout modules, since it cannot be run"
        return dict.fromkeys(DROPOUT_KEYS, rate), [AssumptionNote("dropout_assumed", text)]

    # A site is one of GPT-2's dropouts: its key, and the stage whose output it applies to.
    site_rates = {(_EMBEDDING, ""): 0.0}
    stage_by_parameter: dict[str, str] = {}
    for layer in range(config.n_layer):
        for key, kind in [(_ATTENTION, QKV), (_RESIDUAL, ATTENTION_OUT), (_RESIDUAL, MLP_OUT)]:
            stage = build_layer_path(layer, kind)
            site_rates[key, stage] = 0.0
            stage_by_parameter |= dict.fromkeys(probe_result.binding.list_parameter_names(stage), stage)
    unmatched_modules = []
    for call in calls:
        key = _ATTENTION if call.is_on_attention_weights else _RESIDUAL
        site = (_EMBEDDING, "") if call.is_before_blocks else (key, stage_by_parameter.get(call.last_parameter, ""))
        if site in site_rates:
            site_rates[site] = max(site_rates[site], call.rate)
        else:
            unmatched_modules.append(call.module or model.name)

    rates, notes = {}, list[Note]()
    for key in DROPOUT_KEYS:
        rates[key], *higher_rates = sorted({rate for (site_key, _), rate in site_rates.items() if site_key == key})
        if higher_rates:
            rate_range = f"its {_LABELS[key]} dropout ranges from {rates[key]:g} to {higher_rates[-1]:g}"
            text = f"{rate_range}; GPT-2 has a single rate, which is set to {rates[key]:g}"
            notes.append(OmissionNote("dropout_rates_merged", text))
    if unmatched_modules and not model.adapter_names:  # merging an adapter removes its dropout
        names = summarize_names(list(dict.fromkeys(unmatched_modules)))
        notes.append(OmissionNote("dropout_omitted", f"omitted the dropout in {names}, since GPT-2 has none there"))
    return rates, notes


def compare_dropout(
    checkpoint: Checkpoint, model: BaseModelView, probe_result: ProbeResult, *, has_layout: bool
) -> list[Note]:
    """Return a note on the rates in which `model` differs from the run in `checkpoint`. Raise if one is unknown.

    `has_layout` is False for the state dict of `model`'s own class, for which no table fixes a rate.
    """
    layout_settings = Settings.from_canonical(checkpoint.table.fixed if has_layout else {})
    run_rates = (layout_settings | checkpoint.settings).get_dropout_rates()
    model_rates, _ = measure_dropout(model, probe_result)
    if _select_defaulted_rates(model, model_rates).keys() - run_rates.keys():
        advice = (
            f"It is stored nowhere, or under keys that conflict, and {model.name} has the default of gpt2port.load, "
            f"{DEFAULT_DROPOUT:g}. Build the model with gpt2port.load(source, drop_rate=RATE); 0 disables dropout."
        )
        require_no_missing_facts(checkpoint.path, [MissingFact("the dropout rate of the run", advice, {})])
    differences = "; ".join(
        f"{key}={model_rates[key]:g}, and the run had {rate:g}"
        for key, rate in run_rates.items()
        if not math.isclose(model_rates[key], rate, rel_tol=1e-6)
    )
    return [OmissionNote("dropout_kept", f"the model keeps its dropout: {differences}")] if differences else []


def remove_defaulted_dropout(checkpoint: Checkpoint, model: UserModel) -> Checkpoint:
    """Return `checkpoint` without the rates that `load` defaulted for a run, since they are not that run's rates."""
    if not find_source_metadata(model.modules.values()).had_optimizer_state:
        return checkpoint
    defaulted = Settings.from_canonical(_select_defaulted_rates(model, checkpoint.settings.get_dropout_rates()))
    return replace(checkpoint, settings=checkpoint.settings.drop_keys(*defaulted.entries))


def _select_defaulted_rates(model: UserModel, rates: Mapping[str, float]) -> dict[str, float]:
    """Return those of the measured `rates` that `load` defaulted, and that have not been changed since."""
    keys = find_source_metadata(model.modules.values()).defaulted_dropouts
    return {key: rate for key, rate in rates.items() if key in keys and rate == DEFAULT_DROPOUT}
