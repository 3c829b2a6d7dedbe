"""Matches the tensors of a file with those of the model whose state dict it may be."""

from collections import Counter
from dataclasses import replace

import torch

from gpt2port.errors import LayoutMismatchError, UnsupportedModelError
from gpt2port.formats.container import Container
from gpt2port.introspection.execution import get_state_dict
from gpt2port.introspection.user_model import UserModel, is_square
from gpt2port.loading import resolve_settings
from gpt2port.loading.build_checkpoint import (
    attach_tokenizer,
    get_skip_patterns,
    report_ignored_metadata,
    report_skipped_tensors,
)
from gpt2port.loading.detect_layout import is_attention_mask, is_causal_mask, validate_causal_masks
from gpt2port.mapping.matching import strip_wrapper_names
from gpt2port.mapping.names import matches_any_glob, summarize_names
from gpt2port.mapping.shapes import format_shape
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.settings import Settings
from gpt2port.options import SourceOptions
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.tensors.torch_bridge import from_torch
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import build_title


class StateDictMatch:
    """The correspondence between the tensors of `container` and those of `model`."""

    def __init__(self, container: Container, model: UserModel) -> None:
        self.container, self.model = container, model
        file_names = {strip_wrapper_names(name): name for name in container.tensors}
        model_names = {strip_wrapper_names(name): name for name in model.tensors}
        prefixes: Counter[str] = Counter()  # a wrapper module may have added one to all names
        for name in file_names:
            starts = [0, *(index + 1 for index, character in enumerate(name) if character == ".")]
            prefixes.update(name[:start] for start in starts if name[start:] in model_names)
        prefix = prefixes.most_common(1)[0][0] if prefixes else ""
        # By the model's name, the file's name of each tensor that both have.
        self.stored_names = {
            name: file_names[prefix + key] for key, name in model_names.items() if prefix + key in file_names
        }

    def map_tensor_ids(self) -> dict[int, str]:
        """Return the file's name by the id of the model's tensor. A tied one may be stored under only one name."""
        tensors = self.model.tensors
        return {id(tensors[name]): stored_name for name, stored_name in reversed(self.stored_names.items())}

    def map_loaded_tensor_ids(self) -> dict[int, str]:
        """Like `map_tensor_ids`, but the class keeps a causal mask of its own, which may have the other convention."""
        names = self.map_tensor_ids()
        for buffer in self.model.buffers.values():
            if id(buffer) in names and is_square(buffer) and not (buffer.is_meta or buffer.is_complex()):
                if is_causal_mask(from_torch(buffer.float())) and is_causal_mask(
                    self.container.tensors[names[id(buffer)]]
                ):
                    del names[id(buffer)]
        return names

    def list_shared_names(self) -> list[str]:
        """Return the file's name of each tied parameter that it lacks under another of the model's names."""
        names = self.map_tensor_ids()
        unstored = [tensor for name, tensor in self.model.parameters.items() if name not in self.stored_names]
        return [names[id(tensor)] for tensor in unstored if id(tensor) in names]

    def has_all_parameters(self) -> bool:
        return not self.find_unstored_tensors(self.model.parameters)

    def has_all_parameters_and_shapes(self) -> bool:
        return self.has_all_parameters() and not self._find_shape_mismatches()

    def find_unstored_tensors(self, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Return those of the model's `tensors` that the file lacks. A tied one needs only one of its names there."""
        stored_ids = {id(tensors[name]) for name in self.stored_names if name in tensors}
        return {name: tensor for name, tensor in tensors.items() if id(tensor) not in stored_ids}

    def validate(self, options: SourceOptions) -> None:
        """Raise unless the file is the model's state dict, apart from the `skipped_names` that `options` select."""
        container, model, patterns = self.container, self.model, get_skip_patterns(options)
        unmatched = container.tensors.keys() - self.stored_names.values()
        unmatched_names = sorted(
            name for name in unmatched if container.tensors[name].dtype in FLOAT_DTYPES or name.endswith("mask")
        )
        self.skipped_names = [name for name in unmatched_names if matches_any_glob(name, patterns)]
        unexpected_names = self._remove_derived_tensors(sorted(set(unmatched_names) - set(self.skipped_names)))

        problems = []
        if missing_names := [*self.find_unstored_tensors(model.parameters), *self._find_missing_buffers()]:
            problems.append(f"  missing      {summarize_names(missing_names)}")
        if unexpected_names:
            problems.append(f"  unexpected   {summarize_names(unexpected_names)}")
        if names := self._find_shape_mismatches():
            actual, expected = container.tensors[self.stored_names[names[0]]].shape, model.tensors[names[0]].shape
            shapes = f"the first is {format_shape(actual)}, and in the class {format_shape(expected)}"
            problems.append(f"  wrong shape  {summarize_names(names)}; {shapes}")
        if problems:
            advice = "Build the model as it was trained, with the same sizes."
            if unexpected_names and len(problems) == 1:
                skip_option = format_option("skip", "PATTERN")
                advice += f" If the logits do not depend on those tensors, omit them with {skip_option}."
            raise LayoutMismatchError(f"{container.path} does not fit {model.name}", *problems, advice)
        self._validate_parameters()

    def _find_shape_mismatches(self) -> list[str]:
        stored, tensors = self.container.tensors, self.model.tensors
        return [name for name, key in self.stored_names.items() if stored[key].shape != tuple(tensors[name].shape)]

    def _find_missing_buffers(self) -> list[str]:
        """Return the persistent buffers that the file lacks, except masks and counters, which the class builds."""
        unstored = self.find_unstored_tensors(self.model.buffers)
        unstored = {name: buffer for name, buffer in unstored.items() if buffer.is_floating_point()}
        state_dict = get_state_dict(self.model) if unstored else {}
        return [name for name in unstored if name in state_dict and not _is_mask_buffer(self.model, name)]

    def _remove_derived_tensors(self, names: list[str]) -> list[str]:
        """Return the file's `names` without causal masks and the tensors that the class's `state_dict` computes."""
        tensors, state_dict = self.container.tensors, get_state_dict(self.model) if names else {}
        values = {key: value for key, value in state_dict.items() if torch.is_tensor(value) and not value.is_meta}
        values = {f".{strip_wrapper_names(key)}": value for key, value in values.items()}

        def is_computed(name: str) -> bool:
            candidates = [value for suffix, value in values.items() if f".{strip_wrapper_names(name)}".endswith(suffix)]
            return any(from_torch(value).equals(tensors[name]) for value in candidates)

        names = [name for name in names if not is_computed(name)]
        masks = {name: tensors[name] for name in names if is_attention_mask(name, tensors[name])}
        validate_causal_masks(masks, self.container.path)
        return [name for name in names if name not in masks]

    def _validate_parameters(self) -> None:
        """Raise unless each stored parameter is floating-point, and equal to those that the model ties it to."""
        path, tensors = self.container.path, self.container.tensors
        first_names = self.map_tensor_ids()
        for name, stored_name in self.stored_names.items():
            if name not in self.model.parameters:
                continue
            if tensors[stored_name].dtype not in FLOAT_DTYPES:
                raise UnsupportedModelError(f"{path}: {stored_name} is quantized.", "Save the model in floating point.")
            first_name = first_names[id(self.model.parameters[name])]
            if first_name != stored_name and not tensors[first_name].equals(tensors[stored_name]):
                raise LayoutMismatchError(
                    f"{self.model.name} ties {first_name} to {stored_name}, and in {path} they differ.",
                    "Build the model as it was trained, without that tie.",
                )


def _is_mask_buffer(model: UserModel, name: str) -> bool:
    """Return whether the buffer `name` is an attention mask, which the class builds. A pruning mask is learned."""
    buffer = model.buffers[name]
    if not (is_square(buffer) or "mask" in name) or name.removesuffix("mask") + "orig" in model.parameters:
        return False
    return buffer.is_meta or bool(((buffer == buffer.min()) | (buffer == buffer.max())).all())


def attach_file(checkpoint: Checkpoint, match: StateDictMatch, options: SourceOptions) -> Checkpoint:
    """Return a model's `checkpoint` with the names, settings and tokenizer of its state dict."""
    container, stored_names = match.container, match.stored_names
    settings, paths = resolve_settings.read_saved_settings(container, checkpoint.config)
    measured_dropout = Settings.from_canonical(checkpoint.settings.get_dropout_rates())
    notes = container.notes + report_ignored_metadata(container, None) + checkpoint.notes
    checkpoint = replace(
        checkpoint,
        title=build_title(container.path, f"{container.format.name} format, a state dict of {checkpoint.title}"),
        container=container,
        slots={
            variable: replace(slot, names=[stored_names[name] for name in slot.names])
            for variable, slot in checkpoint.slots.items()
            if stored_names.keys() >= set(slot.names)
        },
        settings=(checkpoint.settings | settings | measured_dropout).drop_stale_labels(checkpoint.config),
        files=[*container.files, *paths],
        notes=notes + report_skipped_tensors(match.skipped_names, get_skip_patterns(options)),
    )
    return attach_tokenizer(checkpoint, options)
