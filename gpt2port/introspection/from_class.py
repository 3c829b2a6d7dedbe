"""The `model_class` option: opens a state dict through its class, which determines its layout and hyperparameters."""

import os
from dataclasses import replace

import torch
from torch import nn

from gpt2port.errors import InvalidOptionError, LayoutMismatchError, MissingOptionError
from gpt2port.formats.container import Container
from gpt2port.introspection.base_model_view import is_merging_loralib_layer
from gpt2port.introspection.config_agreement import validate_against_file
from gpt2port.introspection.effective_weights import create_effective_view
from gpt2port.introspection.execution import run_model
from gpt2port.introspection.private_copy import preserve_random_state
from gpt2port.introspection.saving import build_checkpoint_from_module
from gpt2port.introspection.state_dicts import StateDictMatch, attach_file
from gpt2port.introspection.user_model import UserModel, build_model_from_factory, set_tensor
from gpt2port.mapping.names import summarize_names
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig
from gpt2port.model.reference import LogitDiff
from gpt2port.options import SaveOptions, SourceOptions
from gpt2port.tensors.torch_bridge import CPU, materialize_tensors
from gpt2port.utils.arguments import format_option
from gpt2port.verification.model_checks import build_probe_ids

_PROBE_LENGTH = 7  # tokens


def open_with_model_class(container: Container, options: SourceOptions) -> Checkpoint:
    """Build the model, assign it the tensors of `container`, and measure it as `save` does. This reads all weights."""
    with preserve_random_state():
        match = StateDictMatch(container, _build_user_model(options["model_class"]))
        match.validate(options)
        if any(map(is_merging_loralib_layer, match.model.modules.values())):
            raise MissingOptionError(
                f"{container.path} is from loralib, whose eval() adds each LoRA update to its weight: "
                "it may be merged already.",
                "If it was saved in training mode, build its layers with merge_weights=False. If not, build them with "
                f"r=0, and add {format_option('skip', '*.lora_?')}.",
            )
        model = create_effective_view(UserModel(_assign_tensors(match)))
        match.model = model  # frees the initial weights
        rebuilt_model = create_effective_view(_build_user_model(options["model_class"]))

    save_options: SaveOptions = {
        "from_layout": options.get("from_layout"),
        "n_head": options.get("n_head"),
        "progress": options.get("progress", False),
        "tokenizer": None,
        "verify": True,  # or a class that is no GPT-2 would be written by its parameter names only
    }
    checkpoint, comparator = build_checkpoint_from_module(model, model.parameters, save_options, must_verify=True)
    _reject_random_tensors(match, rebuilt_model, checkpoint.config)
    del rebuilt_model
    validate_against_file(container, comparator.model, checkpoint, options.get("n_head"))
    comparator.checkpoint = attach_file(checkpoint, match, options)
    return replace(comparator.checkpoint, module_check_detail=comparator.verify_logits())


def match_containers_to_class(containers: list[Container], factory: str) -> list[bool]:
    """Return whether each container has the parameters of `factory`'s class, and no gpt2port metadata."""
    with preserve_random_state():
        model = _build_user_model(factory)
    matches = (StateDictMatch(container, model) for container in containers)
    return [not match.container.conversion_metadata and match.has_all_parameters() for match in matches]


def _build_user_model(factory: object) -> UserModel:
    if not isinstance(factory, str | os.PathLike):
        raise InvalidOptionError(
            f'model_class takes a string such as "model.py:build", and got the {type(factory).__name__} itself.',
            "For a model that you can build here, load its state dict into it and call gpt2port.save(model, path).",
        )
    return UserModel(build_model_from_factory(factory))


def _reject_random_tensors(match: StateDictMatch, rebuilt_model: UserModel, config: ModelConfig) -> None:
    """Raise if a value that the file lacks differs in `rebuilt_model`, which is from a second call of the factory."""
    model = match.model

    def is_random(name: str, buffer: torch.Tensor) -> bool:
        other = rebuilt_model.buffers.get(name)
        return other is None or not (buffer.is_meta or torch.equal(buffer.nan_to_num(), other.nan_to_num()))

    unstored = match.find_unstored_tensors(model.buffers)
    random_names = summarize_names([name for name, buffer in unstored.items() if is_random(name, buffer)])
    if not random_names:  # a tensor in a list, a closure or a global shows only in the logits
        stored_buffers = {name: buffer for name, buffer in model.buffers.items() if name in match.stored_names}
        rebuilt_model.call, batch = model.call, [build_probe_ids(config, _PROBE_LENGTH)]
        logits = [run_model(built, model.parameters | stored_buffers, batch) for built in (rebuilt_model, model)]
        if LogitDiff.from_logits(*logits).is_within_tolerance:
            return
    raise LayoutMismatchError(
        f"{match.container.path} does not hold {random_names or 'a value that the logits depend on'}, "
        f"which differs each time that {model.name} is built.",
        "Have the factory give it the value that it was trained with, or call gpt2port.save on the live model.",
    )


def _assign_tensors(match: StateDictMatch) -> nn.Module:
    """Replace the model's tensors with the file's, in the file's dtypes. Tied tensors stay tied."""
    model, stored_names_by_id = match.model, match.map_loaded_tensor_ids()
    values = materialize_tensors({name: match.container.tensors[name] for name in stored_names_by_id.values()}, CPU)
    replacements: dict[int, torch.Tensor] = {}
    for name, tensor in model.tensors.items():
        if id(tensor) in stored_names_by_id:
            value = values[stored_names_by_id[id(tensor)]]
            value = nn.Parameter(value) if name in model.parameters else value
            set_tensor(model.modules, name, replacements.setdefault(id(tensor), value))
    return model.module
