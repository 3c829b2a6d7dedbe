"""The config values that a resumed training run requires: its dropout rates, and its exact hyperparameters."""

from dataclasses import dataclass, replace

from gpt2port.formats.container import Format
from gpt2port.mapping import Table
from gpt2port.mapping.table import OptimizerSection, WrapperSection
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import DROPOUT_KEYS, ModelConfig
from gpt2port.model.settings import Settings
from gpt2port.utils.arguments import format_option, format_option_name, validate_float
from gpt2port.utils.missing_facts import MissingFact


@dataclass(frozen=True)
class UnconstrainedOptimizerSection(OptimizerSection):
    """No training script prescribes the parameter groups, so the run keeps its own."""


def build_training_checkpoint_table(table: Table, format: Format) -> Table:
    """Return the layout in which `save` writes a run if `to` is not given.

    No program was named, so nothing constrains the parameter groups or the hyperparameters.
    """
    if table.optimizer is None or not format.supports_nested_state_dict:
        return table
    return replace(table, optimizer=UnconstrainedOptimizerSection(**vars(table.optimizer)))


def relax_training_checkpoint_table(table: Table, config: ModelConfig) -> Table:
    """If `config` differs from the fixed values of a default run layout, store it with the weights instead."""
    has_fixed_values = all(getattr(config, key, value) == value for key, value in table.fixed.items())
    fits_layout = has_fixed_values and not config.attention_scales
    if fits_layout or not isinstance(table.optimizer, UnconstrainedOptimizerSection):
        return table
    return replace(table, fixed={}, wrapper=WrapperSection(table.optimizer.weights_key), program=None)


def resolve_dropout(
    checkpoint: Checkpoint, target: Table, dropout: float | None, *, is_layout_given: bool
) -> Checkpoint:
    """Apply `dropout`. Without it, a run must specify the rates that the config of `target` would otherwise default."""
    if dropout is not None:
        rate = validate_float(format_option_name("dropout"), dropout, lambda value: 0 <= value < 1, "from 0 to below 1")
        return replace(checkpoint, settings=checkpoint.settings | Settings.from_canonical({"dropout": rate}))
    target_keys = target.config.keys.keys() & {"dropout", *DROPOUT_KEYS}
    if not (checkpoint.optimizer and target_keys and (target.config.file or target.wrapper.key)):
        return checkpoint

    # Any script can save a state dict with a layout's names, so those do not show that its fixed dropout applies.
    container = checkpoint.container
    is_confirmed = is_layout_given or container.conversion_metadata or not container.format.supports_nested_state_dict
    fixed_values = checkpoint.table.fixed if is_confirmed and not checkpoint.is_in_memory else {}
    settings = Settings.from_canonical(fixed_values) | checkpoint.settings
    rates = settings.get_dropout_rates()
    if len(rates) < len(DROPOUT_KEYS):
        cause = (
            f"It is stored nowhere, or under keys that conflict, and the {target.name} layout would apply a default."
        )
    elif len(set(rates.values())) > 1 and not target_keys.issuperset(DROPOUT_KEYS):
        listed_rates = ", ".join(f"{name}={rate:g}" for name, rate in rates.items())
        cause = f"The run has {listed_rates}, and the {target.name} layout has one rate."
    else:
        return replace(checkpoint, settings=settings)
    advice = f"{cause} Pass the training rate with {format_option('dropout')}; 0 disables dropout."
    missing_fact = MissingFact("the dropout rate of the run", advice, {"dropout": "RATE"})
    return replace(checkpoint, missing_facts=[*checkpoint.missing_facts, missing_fact])
