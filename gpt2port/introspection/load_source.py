"""Opens the source of `load_into` or `doctor`. The user's model supplies the hyperparameters that the file lacks.

A file that has the model's parameter names may be that model's state dict. Then its tensors are loaded verbatim,
where a plain GPT-2's might be permuted or rescaled.
"""

from dataclasses import dataclass, field, replace
from functools import partial

from gpt2port.adapters.merge_adapter import merge_adapter
from gpt2port.adapters.split_adapter import split_adapter
from gpt2port.errors import MissingOptionError
from gpt2port.formats import hf_directory
from gpt2port.formats.container import Container
from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.binding import MLP
from gpt2port.introspection.config_agreement import (
    find_contradicted_faults,
    find_excluding_entries,
    find_lora_mismatches,
    find_unimplemented_keys,
    read_configured_values,
)
from gpt2port.introspection.effective_weights import compute_weights
from gpt2port.introspection.embedding import DEFAULT_CONTEXT_LENGTH, get_declared_context_length, read_positions
from gpt2port.introspection.equivalent import EquivalentModel
from gpt2port.introspection.faults import GATED_MLP, Step
from gpt2port.introspection.findings import Finding, list_faults
from gpt2port.introspection.from_class import open_with_model_class
from gpt2port.introspection.long_sequence import find_long_sequence_faults
from gpt2port.introspection.measurement import ProbeResult
from gpt2port.introspection.probe import probe_model
from gpt2port.introspection.saving import DIVERGED_ADVICE
from gpt2port.introspection.state_dicts import StateDictMatch, attach_file
from gpt2port.introspection.user_model import UserModel, is_sharded
from gpt2port.loading import detect_layout
from gpt2port.loading.build_checkpoint import build_checkpoint, get_skip_patterns
from gpt2port.loading.effective_tensors import merge_reparametrized_tensors, reject_reparametrized_tie
from gpt2port.loading.locate import locate_source
from gpt2port.loading.read_values import complete_checkpoint_from_values
from gpt2port.loading.validate_config import UnsupportedConfigError
from gpt2port.mapping import Layout, load_table
from gpt2port.model import loss
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ACTIVATION_LABELS, list_head_counts
from gpt2port.model.schema import POSITION_EMBEDDING, get_matrix_dtype, get_schema_table, split_layer_index
from gpt2port.optimizer import state_reader
from gpt2port.options import GELU_FORMS, Source, SourceOptions
from gpt2port.tensors import InMemoryTensor, Tensor
from gpt2port.tensors.torch_bridge import CPU, from_torch, materialize_tensors
from gpt2port.utils.arguments import format_option
from gpt2port.utils.missing_facts import MissingFactsError
from gpt2port.utils.notes import Note

_MIN_LOSS_DIFFERENCE = 0.05  # nats per token
_MAX_TRAINED_LOSS_RATIO = 0.75  # to the loss of a uniform distribution


@dataclass(frozen=True)
class ModelSource:
    checkpoint: Checkpoint
    probe_result: ProbeResult
    # If the file is the model's state dict: its tensors, by the full model's names. The checkpoint's variables are
    # then the model's own, which may differ from a plain GPT-2's.
    state_dict: dict[str, Tensor] | None = None
    # The model's differences from GPT-2 that such a file does not contradict, so its weights were trained with them.
    own_features: list[Finding] = field(default_factory=list)

    def to_plain_checkpoint(self, model: BaseModelView) -> Checkpoint:
        """Return the plain GPT-2 that computes what the source does."""
        if self.state_dict is None:
            return self.checkpoint
        n_ctx, binding, embedding = self.checkpoint.config.n_ctx, self.probe_result.binding, self.probe_result.embedding
        variables = EquivalentModel(self.probe_result).to_standard_variables(self.checkpoint.variables)
        if embedding and embedding.position_fault:
            tensors = model.select_base_items(self.state_dict)
            names = [*binding.list_parameter_names(POSITION_EMBEDDING), *(tensors.keys() & model.buffers.keys())]
            weights = materialize_tensors({name: tensors[name] for name in names}, CPU)
            variables[POSITION_EMBEDDING] = InMemoryTensor(read_positions(model, binding, weights, embedding, n_ctx))
        return replace(self.checkpoint, variables=variables)


def open_model_source(
    source: Source, options: SourceOptions, model: BaseModelView, layout: Layout | None, *, with_optimizer: bool = False
) -> ModelSource:
    """Open `source` and probe `model`, whose mapping table is `layout` if that is given."""
    if from_layout := options.get("from_layout"):
        load_table(from_layout)  # an invalid name is rejected before any download
    is_explicit = any(options.get(key) is not None for key in ("from_layout", "model_class", "base", "lora_scale"))
    resolve_optimizer_state = partial(
        state_reader.resolve_optimizer_state, with_optimizer=with_optimizer, is_layout_given=from_layout is not None
    )

    def open_state_dict(
        container: Container, probe_result: ProbeResult | None = None, all_keys: bool = False
    ) -> ModelSource:
        match = StateDictMatch(container.require_tensor_data(), stored_model)
        opened = _read_state_dict(match, model, probe_result or probe_model(model, layout), options, all_keys)
        checkpoint = resolve_optimizer_state(opened.checkpoint)
        return replace(opened, checkpoint=complete_checkpoint_from_values(checkpoint, measure_hyperparameters=False))

    container, stored_model = locate_source(source, options, headers_only=False), UserModel(model.module)
    if model.adapter_names and not is_explicit:
        if _is_unmerged_state_dict(StateDictMatch(container, stored_model), model):
            return open_state_dict(container)

    container, adapter = split_adapter(source, container.require_tensor_data(), options, headers_only=False)
    match = None
    if not (is_explicit or container.conversion_metadata or adapter or model.adapter_names):
        match = StateDictMatch(container, stored_model)
        if not match.has_all_parameters():  # the model may be unpruned
            match = StateDictMatch(merge_reparametrized_tensors(container), stored_model)
            reject_reparametrized_tie(container, match.list_shared_names())
        if match.stored_names:
            nearest = detect_layout.find_nearest_match(match.container, None, get_skip_patterns(options))
            if nearest is None or (nearest.mismatch_count and match.has_all_parameters()):  # no layout fits the file
                return open_state_dict(match.container)

    open_checkpoint = build_checkpoint if options.get("model_class") is None else open_with_model_class
    try:
        lazy_checkpoint = open_checkpoint(container, options)
    except UnsupportedConfigError:  # `model` may be the class that implements those keys
        if not (match and match.has_all_parameters_and_shapes()):
            raise
        return open_state_dict(match.container, all_keys=True)
    if adapter:
        lazy_checkpoint = merge_adapter(lazy_checkpoint, adapter, options, open_checkpoint)
    probe_result = probe_model(model, layout, likely=lazy_checkpoint.config)
    checkpoint = _open_with_model_defaults(resolve_optimizer_state(lazy_checkpoint), model, probe_result)
    if match and _is_ambiguous(lazy_checkpoint, match, probe_result):
        as_state_dict = open_state_dict(match.container, probe_result)
        if _should_prefer_state_dict(lazy_checkpoint, checkpoint, as_state_dict.to_plain_checkpoint(model), model):
            return replace(as_state_dict, own_features=[])  # with a layout's names, it may be a plain GPT-2's
    return ModelSource(checkpoint, probe_result)


def _is_unmerged_state_dict(match: StateDictMatch, model: BaseModelView) -> bool:
    """A file does not show whether PEFT or loralib had merged its LoRA, unless its base weights are the model's."""
    is_merged = any(getattr(module, "merged", False) is True for module in match.model.modules.values())
    if is_merged or not match.has_all_parameters():
        return False
    stored_tensors = {key: match.container.tensors[name] for key, name in match.map_tensor_ids().items()}
    return all(
        not (weight.is_meta or is_sharded(weight)) and from_torch(weight).equals(stored_tensors[id(weight)])
        for weight in (match.model.parameters[name] for name in model.list_mergeable_weights())
    )


def _needs_rewrite(probe_result: ProbeResult) -> bool:
    """Return whether the probed model's weights differ from those of the equivalent plain GPT-2."""
    has_own_positions = probe_result.embedding and probe_result.embedding.position_fault
    has_own_scales = probe_result.config.attention_scales
    return bool(has_own_positions or has_own_scales or EquivalentModel(probe_result).features)


def _open_with_model_defaults(checkpoint: Checkpoint, model: BaseModelView, probe_result: ProbeResult) -> Checkpoint:
    """Open `checkpoint`, and take from `model` a hyperparameter that neither its config nor its loss determines.

    A file with other names is from another class. It gets only a GELU from `model`, which its layout implies too.
    """
    try:
        return complete_checkpoint_from_values(checkpoint)
    except MissingFactsError as error:
        config, measured = checkpoint.config, EquivalentModel(probe_result).probe_result.config
        is_own = checkpoint.table.name in {table.name for table in probe_result.binding.tables}
        is_own = is_own or StateDictMatch(checkpoint.container, model).has_all_parameters()
        # The activation may be measurable once the head count is known, so this resolves one value at a time.
        if config.n_head is None and any("n_head" in fact.options for fact in error.facts):
            if not is_own or measured.n_head not in list_head_counts(config.n_embd):
                raise
            setting = f"{measured.n_head} heads"
            checkpoint = replace(checkpoint, model_config=replace(config, n_head=measured.n_head))
        elif checkpoint.is_activation_known or probe_result.run_error:
            raise
        elif is_own or measured.activation in GELU_FORMS:
            setting = ACTIVATION_LABELS[measured.activation]
            config = replace(config, activation=measured.activation)
            notes = [note for note in checkpoint.notes if getattr(note, "code", None) != "gelu_assumed"]
            checkpoint = replace(checkpoint, model_config=config, is_activation_known=True, notes=notes)
        else:
            raise
    text = f"took {setting} from {model.name}, since neither the file nor its loss shows that"
    note = Note("hyperparameter_from_module", text)
    return _open_with_model_defaults(checkpoint, model, probe_result).add_notes(note)


def _is_ambiguous(checkpoint: Checkpoint, match: StateDictMatch, probe_result: ProbeResult) -> bool:
    """Return whether the file has the model's names, but would load differently as a plain GPT-2 in its layout."""
    container = checkpoint.container
    is_standard_file = container.format.is_directory or hf_directory.is_weights_file(container.path.name)
    if checkpoint.release or is_standard_file:  # its config names its class
        return False
    if checkpoint.config.attention_scales or not (probe_result.binding.is_inferred or _needs_rewrite(probe_result)):
        return False
    return match.has_all_parameters_and_shapes()


def _should_prefer_state_dict(
    lazy_checkpoint: Checkpoint, as_layout: Checkpoint, as_state_dict: Checkpoint, model: BaseModelView
) -> bool:
    """Choose the interpretation with the lower loss. Failing that, a file without a config is the state dict."""
    for ids in loss.encode_passages(as_layout.valid_tokenizer, as_layout.config):
        layout_loss, state_dict_loss = (
            loss.compute_loss(loss.ModelHypothesis(checkpoint.variables, checkpoint.config).compute_logits(ids), ids)
            for checkpoint in (as_layout, as_state_dict)
        )
        max_trained_loss = _MAX_TRAINED_LOSS_RATIO * loss.compute_uniform_loss(as_layout.config)
        is_trained = min(layout_loss, state_dict_loss) < max_trained_loss
        if is_trained and abs(layout_loss - state_dict_loss) >= _MIN_LOSS_DIFFERENCE:
            return state_dict_loss < layout_loss
    if not lazy_checkpoint.is_activation_known:
        return True
    path, layout = as_layout.path, lazy_checkpoint.table.name
    raise MissingOptionError(
        f"{path} has the names of both {model.name} and the {layout} layout, which use its weights differently.",
        f"If a plain GPT-2 saved it, give {format_option('from_layout', layout)}. "
        f"If {model.name} did, give {format_option('model_class', 'FILE.py:FACTORY')}, or call load_state_dict.",
    )


def _read_state_dict(
    match: StateDictMatch, model: BaseModelView, probe_result: ProbeResult, options: SourceOptions, all_keys: bool
) -> ModelSource:
    """Open a file as the state dict of `model`. With `all_keys`, an unknown config key is a finding too."""
    if probe_result.run_error:
        raise probe_result.run_error
    match.validate(options)
    container, tensors = match.container, _read_stored_tensors(match, model.full_model)
    variables = probe_result.binding.read_variables(model.select_base_items(tensors))
    plain = EquivalentModel(probe_result).probe_result
    n_ctx = plain.config.n_ctx or get_declared_context_length(model, plain.config.n_embd) or DEFAULT_CONTEXT_LENGTH
    configured = read_configured_values(container, replace(plain.config, n_ctx=n_ctx), options.get("n_head"))
    config = replace(plain.config, n_ctx=n_ctx, **configured)
    checkpoint = Checkpoint(
        title=f"{model.name} ({probe_result.layout} layout)",
        container=container,
        table=get_schema_table(),
        variables=variables,
        dtype=get_matrix_dtype(variables),
        model_config=config,
        slots={} if model.adapter_names else probe_result.binding.slots,
        show_progress=options.get("progress", False),
    )

    # A configured activation decides what the MLPs must compute. An unexplained attention hides a wrong head count.
    steps = [step for step in plain.steps if "activation" not in configured or not _is_activation_step(step)]
    has_head_count = config.n_head == plain.config.n_head
    own_features = list_faults(replace(plain, steps=steps).find_faults()) if has_head_count else []
    causes = find_unimplemented_keys(container, model.full_model, config, _needs_rewrite(probe_result), all_keys)
    causes += find_contradicted_faults(container, config, list_faults(probe_result.find_faults()))
    causes += find_lora_mismatches(container, model, config)
    advice = "Build the model as it was trained."
    findings = [Finding("unimplemented_config_key", cause, advice, "") for cause in causes]
    if find_excluding_entries(container, config, "sliding_window") and POSITION_EMBEDDING in variables:
        if not plain.find_differences(config):  # the probe is too short to show a long window
            findings += find_long_sequence_faults(model, probe_result, checkpoint)
    probe_result = replace(probe_result, general_findings=probe_result.general_findings + findings)
    return ModelSource(attach_file(checkpoint, match, options), probe_result, tensors, own_features)


def _is_activation_step(step: Step) -> bool:
    return split_layer_index(step.stage)[1] == MLP and step.implementation != GATED_MLP


def _read_stored_tensors(match: StateDictMatch, view: UserModel) -> dict[str, Tensor]:
    """Return the file's parameters and buffers by the model's names, and the weights computed from them."""
    container, stored_names_by_id, tensors = match.container, match.map_loaded_tensor_ids(), {}
    for name, tensor in match.model.tensors.items():
        if stored_name := stored_names_by_id.get(id(tensor)):
            values = container.tensors[stored_name]
            if name in match.model.parameters:
                cause = f"{container.path}: {stored_name} holds NaN or infinity."
                values = values.require_finite(cause, DIVERGED_ADVICE)
            tensors[name] = values
    if methods := {name: method for name, method in view.computed_weights.items() if name not in tensors}:
        inputs = materialize_tensors({name: tensors[name] for name in tensors.keys() - view.tensors.keys()}, CPU)
        tensors |= {name: from_torch(weight) for name, weight in compute_weights(view, methods, inputs).items()}
    return tensors
