"""A state dict with both base and LoRA weights stores neither whether they are merged, nor a config.

The model that training started from, its original, shows the first and supplies the second.
"""

from collections.abc import Mapping
from dataclasses import replace

from gpt2port.adapters.adapter import Adapter
from gpt2port.adapters.base_history import format_history_step, iter_affecting_steps
from gpt2port.adapters.base_model import format_base_advice, read_cached_release, require_plain_base
from gpt2port.adapters.lora_layers import MODULES_TO_SAVE, LoraLayer
from gpt2port.adapters.merge_detection import find_merged_layers
from gpt2port.errors import AdapterError
from gpt2port.formats.history import Operation
from gpt2port.loading import find_tokenizer, locate
from gpt2port.loading.build_checkpoint import build_checkpoint
from gpt2port.loading.weight_history import read_history
from gpt2port.mapping.names import summarize_names
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import get_default_values
from gpt2port.model.releases import RELEASES
from gpt2port.model.schema import BIAS, LM_HEAD_WEIGHT, NORM_WEIGHT, QKV, TOKEN_EMBEDDING, get_role
from gpt2port.options import GELU_FORMS, SourceOptions
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note


def validate_tied_embedding(model: Checkpoint, adapter: Adapter) -> None:
    """Reject an adapted embedding without an LM head: a saver may drop a tied one, which is not adapted too."""
    if LM_HEAD_WEIGHT not in model.slots and TOKEN_EMBEDDING in model.slots:
        name = model.slots[TOKEN_EMBEDDING].names[0].removesuffix(".weight")
        if name in adapter.layers or any(key.startswith(name + MODULES_TO_SAVE) for key in adapter.container.tensors):
            raise AdapterError(
                f"{adapter.path} adapts {name}, but contains only one of the embedding and the LM head.",
                "Save the whole state dict with torch.save().",
            )


def load_original(adapter: Adapter, options: SourceOptions) -> Checkpoint | None:
    """Return the model that the `base` option names, or None if that is the file itself, which means "not merged"."""
    container = locate.locate_source(options["base"], options, headers_only=adapter.headers_only)
    if container.path.resolve() == adapter.path.resolve():
        return None
    base_options: SourceOptions = {"n_head": options.get("n_head"), "skip": options.get("skip")}
    return build_checkpoint(require_plain_base(container, adapter), base_options)


def find_original_release(model: Checkpoint) -> Checkpoint | None:
    """Return a cached release of the same size, if most norm weights equal its own. LoRA freezes those."""
    for release in RELEASES.values():
        has_sizes = (release.config.n_embd, release.config.n_layer) == (model.config.n_embd, model.config.n_layer)
        if has_sizes and (cached := read_cached_release(release)):
            original = build_checkpoint(cached, {})
            norms = {name: tensor for name, tensor in model.variables.items() if get_role(name).kind == NORM_WEIGHT}
            is_equal = [norm.equals(original.variables[name].cast(norm.dtype)) for name, norm in norms.items()]
            return original if 2 * sum(is_equal) > len(norms) else None
    return None


def compare_with_original(model: Checkpoint, original: Checkpoint, layers: Mapping[str, LoraLayer]) -> list[str]:
    """Return the layers that are merged already. Reject an `original` that is not the model's."""
    variables = {LM_HEAD_WEIGHT: original.variables[TOKEN_EMBEDDING]} | original.variables
    extra_heads = original.extra_heads.items()
    tensors = {name: tensor for head, tensor in extra_heads for name in model.container.tensors if name.endswith(head)}
    for variable, slot in model.slots.items():
        if variable in variables and variables[variable].shape == model.variables[variable].shape:
            tensors |= slot.to_stored_tensors(variables[variable])

    # A rewrite changes the config too, so `model` may inherit that only if it has the rewritten weights.
    compared_names = {f"{name}.weight" for name, layer in layers.items() if layer.scale}
    frozen = [name for name, slot in model.slots.items() if compared_names.isdisjoint(slot.names)]
    frozen = [name for name in frozen if name in original.variables and get_role(name).kind != BIAS]  # LoRA trains some
    for step, names in iter_affecting_steps(read_history(original.container, verify_checksums=False), frozen):
        if step.operation is Operation.REUSE:  # version 1 wrote no other rewrite that changes the config
            names = [name for name in names if get_role(name).component == QKV]
        if step.operation is not Operation.QUANTIZE and (differing := _find_differing(model, original, names)):
            raise AdapterError(
                f"{model.path} differs in {summarize_names(differing)} from {original.path}, "
                f"whose weights {format_history_step(step)}.",
                format_base_advice(),
            )
    advice = [
        f"Check {format_option('lora_scale')}, and that {original.path} is its base; "
        f"{format_option('base')} names another.",
        f"Or pass the file itself as {format_option('base')} if it is not merged, "
        f"or {format_option('lora_scale', 0)} if it is.",
    ]
    return find_merged_layers(model, tensors, layers, advice)


def _find_differing(model: Checkpoint, original: Checkpoint, names: list[str]) -> list[str]:
    actual, expected = model.variables, original.variables
    return [name for name in names if not actual[name].equals(expected[name].cast(actual[name].dtype))]


def inherit_from_original(model: Checkpoint, original: Checkpoint) -> Checkpoint:
    """Take from `original` each value that is GPT-2's default in `model`, as in a state dict without a config."""
    config, tokenizer = model.config, model.own_tokenizer
    defaults = get_default_values(config.n_vocab, config.n_embd) | {"n_head": None}
    keys = ("n_head", "activation", "epsilon", "attention_scales")
    inherited = {key: getattr(original.config, key) for key in keys if getattr(config, key) == defaults[key]}
    if not model.is_activation_known and original.config.activation not in GELU_FORMS:
        inherited["activation"] = original.config.activation
    if (config.n_embd, config.n_layer) != (original.config.n_embd, original.config.n_layer):
        raise AdapterError(f"{model.path} has another n_embd or n_layer than {original.path}.", format_base_advice())
    notes = model.notes
    if "activation" in inherited:
        notes = [note for note in notes if note.code != "gelu_assumed"]
        notes += [note for note in original.notes if note.code == "gelu_assumed"]
    text = f"took the config, settings and tokenizer that it lacks from {original.title}"

    tokenizer_source, settings = original, original.settings
    if tokenizer and not (model.is_tokenizer_inferred and original.own_tokenizer):
        tokenizer_source = model
        settings = find_tokenizer.update_settings_for_new_tokenizer(settings, original.own_tokenizer, tokenizer)
    return replace(
        model,
        model_config=replace(config, **inherited),
        is_activation_known=model.is_activation_known or original.is_activation_known,
        settings=settings | model.settings,
        files=[*model.files, *original.files],
        notes=[*notes, Note("config_from_base", text)],
        own_tokenizer=tokenizer_source.own_tokenizer,
        is_tokenizer_inferred=tokenizer_source.is_tokenizer_inferred,
        missing_tokenizer_identity="gpt2" if tokenizer_source.release else tokenizer_source.missing_tokenizer_identity,
        non_gpt2_tokenizer_evidence=model.non_gpt2_tokenizer_evidence or original.non_gpt2_tokenizer_evidence,
    )
