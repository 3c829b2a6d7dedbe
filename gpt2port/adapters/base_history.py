"""Checks a base that is not the model that an adapter names: the `base` option's, or one that was overwritten.

It must be a copy or a fine-tune of the configured base. A rewritten or calibrated model is neither: it has its source's
logits but other weights, so one LoRA update changes the two differently. PEFT stores no digest of the base, so the
evidence is the history of both models, and a comparison if the configured base is available offline.
"""

import math
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gpt2port.adapters.adapted_model import build_adapted_model
from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.base_model import format_base_advice, is_in_configured_directory, load_configured_base
from gpt2port.adapters.lora_layers import apply_lora_layers, list_input_first_layers
from gpt2port.adapters.merge_detection import compute_distance
from gpt2port.errors import AdapterError
from gpt2port.formats import hf_directory
from gpt2port.formats.history import History, HistoryStep, Operation
from gpt2port.loading.weight_history import is_transformers_layout, read_history
from gpt2port.mapping.config_keys import are_scales_equal
from gpt2port.mapping.names import summarize_names
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig
from gpt2port.model.query_scaling import rescale_queries
from gpt2port.model.schema import FINAL_NORM, LM_HEAD, QKV, TOKEN_EMBEDDING, get_role
from gpt2port.options import GELU_FORMS, SourceOptions
from gpt2port.tensors import Tensor, zeros
from gpt2port.tensors.digest import compute_value_crc
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import file_exists
from gpt2port.utils.notes import Note

_SIZE_KEYS = ("n_embd", "n_layer", "n_inner")


def restore_trained_model(
    base: Checkpoint, history: History, adapter: Adapter, options: SourceOptions
) -> tuple[Checkpoint, History]:
    """Return the adapted model with the weights that `adapter` was trained on, and their history, or reject `base`."""
    if _is_configured_base(base.path, adapter, options.get("base")):
        return build_adapted_model(base, adapter, options)[0], history
    configured = load_configured_base(adapter, base, options)
    configured_history = read_history(configured.container, verify_checksums=False) if configured else ()
    if Operation.RESCALE_QUERIES not in _list_operations(configured_history):
        base, history = _undo_query_rescaling(base, history, adapter)
    model, adapted_variables = build_adapted_model(base, adapter, options)

    # Version 1 metadata does not show that there was a change, so the user can confirm that there was none.
    is_confirmed = bool(options.get("from_layout"))
    ignored = {Operation.REUSE} if is_confirmed or adapter.headers_only or adapter.is_adjacent_to(base.path) else set()
    changes = _list_changes(configured, configured_history, adapted_variables, ignored) if configured else []
    if adapter.is_transformers_model and is_transformers_layout(base.table.name):
        ignored |= {Operation.FOLD_HEAD_BIAS, Operation.FOLD_CLASS_FEATURES}  # transformers cannot load their input
    changes = _list_changes(base, history, adapted_variables, ignored) + changes
    if changes and configured:
        has_equal_steps = _list_operations(history) == _list_operations(configured_history)
        is_copy = has_equal_steps if adapter.headers_only else _has_equal_weights(base, configured)
        changes = [] if is_copy else [f"it differs from {configured.path}, and {changes[0]}"]
    if changes:
        raise _build_error(base, adapter, changes[0], _format_renaming_advice(base.path, adapter))

    cause = None
    if configured and not is_confirmed and all(base.sizes[key] == configured.sizes[key] for key in _SIZE_KEYS):
        is_rescaled = Operation.RESCALE_QUERIES in _list_operations(history + configured_history)
        cause = _find_config_difference(base, configured, adapter, is_rescaled=is_rescaled)
        cause = cause or _find_weight_difference(model, configured, adapter, options)
    elif base.config.attention_scales and not (is_confirmed or adapter.is_transformers_model):
        if base.table.name != model.table.name and any(get_role(name).component == QKV for name in adapted_variables):
            cause = f"its attention scales may have been folded into the Q weights of the {model.table.name} model"
    if cause:
        raise _build_error(base, adapter, cause, f"add {format_option('from_layout', base.table.name)}")
    return model, history


def build_merge_step(matrices: Iterable[Tensor]) -> HistoryStep:
    """Return the step for an adapter's LoRA `matrices`. Its digest does not depend on their order."""
    crcs = "".join(sorted(map(compute_value_crc, matrices)))
    return HistoryStep(Operation.MERGE_ADAPTER, adapter_digest=f"{zlib.crc32(crcs.encode()):08x}")


def format_history_step(step: HistoryStep) -> str:
    """Return the predicate of a sentence whose subject is "the weights"."""
    if step.operation is Operation.REUSE:
        return "derive from a file whose version 1 metadata does not state whether they were rewritten or calibrated"
    if step.operation is Operation.MERGE_ADAPTER:
        return "have an adapter merged in"
    if step.operation is not Operation.QUANTIZE:
        return f"were rewritten ({step.operation})"
    if step.is_calibrated is None:
        return f"were quantized to {step.dtype}, and may have been calibrated, which reorders their channels"
    calibrated = " and calibrated, which reorders their channels" if step.is_calibrated else ""
    return f"were quantized to {step.dtype}{calibrated}"


def iter_affecting_steps(history: History, variables: Collection[str]) -> Iterator[tuple[HistoryStep, list[str]]]:
    """Yield each step, the latest first, with those of `variables` that it changed or whose values it relies on.

    A history that starts with REUSE follows operations that metadata version 1 does not list, so that step counts too.
    """
    components = {Operation.RESCALE_QUERIES: [QKV], Operation.FOLD_HEAD_BIAS: [TOKEN_EMBEDDING, FINAL_NORM, LM_HEAD]}
    for index, step in reversed(list(enumerate(history))):
        if step.operation is Operation.MERGE_ADAPTER or (step.operation is Operation.REUSE and index > 0):
            continue
        affected = components.get(step.operation)
        if names := [name for name in variables if affected is None or get_role(name).component in affected]:
            yield step, names


def list_contradictions(expected: Mapping[str, object], config: ModelConfig) -> list[str]:
    """Describe each of the `expected` fields that `config` differs in. A format may round a float to float32."""
    contradictions = []
    for key, value in expected.items():
        match value, actual := getattr(config, key):
            case float(), float():
                is_equal = math.isclose(value, actual, rel_tol=1e-6)
            case tuple(), tuple():
                is_equal = are_scales_equal(value, actual)
            case _:
                is_equal = value == actual
        if not is_equal:
            contradictions.append(f"{key}={value!r:.60} instead of {actual!r:.60}")
    return contradictions


def _is_configured_base(path: Path, adapter: Adapter, base_option: object) -> bool:
    """Return whether the weights at `path` are those that the config names, and so were trained on as stored."""
    if (config := adapter.config) is None:
        return False
    if is_in_configured_directory(path, adapter):
        return path.stat().st_mtime_ns <= config.path.stat().st_mtime_ns
    name = config.base_model_name_or_path
    is_same_repository = str(base_option).partition("@")[0] == f"hf://{name}"
    return base_option is None or (bool(name) and (is_same_repository or Path(name).absolute() == path.absolute()))


def _undo_query_rescaling(base: Checkpoint, history: History, adapter: Adapter) -> tuple[Checkpoint, History]:
    """Undo the last step if it folded the attention scale into Q, and transformers can only have loaded its input."""
    step = history[-1] if history else None
    if not (step and step.operation is Operation.RESCALE_QUERIES and is_transformers_layout(step.source_layout)):
        return base, history
    if not adapter.is_transformers_model or is_transformers_layout(base.table.name):
        return base, history
    scales = step.attention_scales
    if base.config.n_head is None or (scales is not None and len(scales) != base.config.n_layer):
        raise AdapterError(
            f"The attention_scales in the history of {base.path} do not match its config.", format_base_advice()
        )
    config = replace(base.config, attention_scales=scales)
    note = Note("query_rescaling_undone", "restored the base's original attention scales and Q weights before merging")
    base = replace(base, model_config=config, variables=rescale_queries(base.variables, base.config, config))
    return base.add_notes(note), history[:-1]


def _format_renaming_advice(path: Path, adapter: Adapter) -> str:
    if adapter.config is None:
        return "load the LoRA weights into the model, and write it with gpt2port.save()"
    if is_in_configured_directory(path, adapter):
        return f"which were modified after {adapter.config.path}, update the modification time of that file"
    return f"set base_model_name_or_path in {adapter.config.path} to {path}"


def _build_error(base: Checkpoint, adapter: Adapter, cause: str, confirmation: str) -> AdapterError:
    return AdapterError(
        f"Cannot merge {adapter.path} into {base.path}: {cause}.",
        format_base_advice(),
        f"If it was trained on these weights, {confirmation}.",
    )


def _list_operations(history: History) -> list[Operation]:
    return [step.operation for step in history if step.operation is not Operation.REUSE]


def _list_changes(model: Checkpoint, history: History, variables: list[str], ignored: set[Operation]) -> list[str]:
    """Describe each step of `history` that involves `variables`."""
    confirmation = f"({format_option('from_layout', model.table.name)} confirms that they were not)"
    return [
        f"the weights of {model.path} {format_history_step(step)}"
        + (f" {confirmation}" if step.operation is Operation.REUSE else f"; that affects {summarize_names(names)}")
        for step, names in iter_affecting_steps(history, variables)
        if step.operation not in ignored
    ]


def _has_equal_weights(base: Checkpoint, configured: Checkpoint) -> bool:
    """Compare in the dtype of `base`, and without rows that only one has, such as vocabulary padding."""
    for name in base.variables.keys() & configured.variables.keys():
        actual, expected = base.variables[name], configured.variables[name]
        row_count = min(actual.shape[0], expected.shape[0])
        if not actual.slice_axis(0, 0, row_count).equals(expected.slice_axis(0, 0, row_count).cast(actual.dtype)):
            return False
    return True


def _find_config_difference(
    base: Checkpoint, configured: Checkpoint, adapter: Adapter, *, is_rescaled: bool
) -> str | None:
    """Compare the hyperparameters that both models state, unless the adapter's own config.json supersedes them."""
    if file_exists(adapter.path.with_name(hf_directory.CONFIG_FILE)):
        return None
    activations = {base.config.activation, configured.config.activation}
    is_compared = {
        "n_head": base.config.n_head and configured.config.n_head,
        "activation": base.is_activation_known and configured.is_activation_known and activations - {*GELU_FORMS},
        "epsilon": True,
        "attention_scales": not is_rescaled,
    }
    expected = {key: getattr(configured.config, key) for key, value in is_compared.items() if value}
    contradictions = list_contradictions(expected, base.config)
    return f"the configured base, {configured.path}, has {'; '.join(contradictions)}" if contradictions else None


def _find_weight_difference(
    model: Checkpoint, configured: Checkpoint, adapter: Adapter, options: SourceOptions
) -> str | None:
    """A fine-tune's adapted weights are nearer to the configured base's than to the merged ones, and correlate."""
    with suppress(AdapterError):  # then the adapter cannot have been trained on `configured`
        original, _ = build_adapted_model(configured, adapter, {"skip": options.get("skip")})
        actual, expected = model.container.tensors, original.container.tensors
        # A weight that the adapter saved is the same in both models, so it is no evidence about the base.
        layers = {
            name: layer
            for name, layer in adapter.layers.items()
            if "weight" not in layer.tensors and actual[f"{name}.weight"].shape == expected[f"{name}.weight"].shape
        }
        names = [f"{name}.weight" for name in layers if actual[f"{name}.weight"] is not expected[f"{name}.weight"]]
        if adapter.headers_only or not (distance := compute_distance(actual, expected, names)):
            return None
        merged = apply_lora_layers(expected, layers, list_input_first_layers(original.slots), adapter.path)
        if compute_distance(actual, merged, names) < distance:
            return f"it includes the adapter already, according to a comparison with {configured.path}"
        norm = compute_distance(expected, {name: zeros(expected[name].shape, "float32") for name in names}, names)
        if distance > norm and not adapter.is_adjacent_to(model.path):
            return f"its weights are unrelated to those of the configured base, {configured.path}, or reordered"
    return None
