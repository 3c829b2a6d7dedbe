"""Binds GPT-2's variables to a model's parameters, by the names in a mapping table."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gpt2port.errors import InvalidOptionError
from gpt2port.formats import get_output_format
from gpt2port.formats.container import Container
from gpt2port.introspection.faults import Step
from gpt2port.introspection.trace import ParameterUse
from gpt2port.introspection.user_model import UserModel
from gpt2port.loading.detect_layout import rank_layout_matches
from gpt2port.mapping import Layout, Table, TableMatch, load_table, match_tensors
from gpt2port.mapping.slots import Slot, build_buffers
from gpt2port.model import schema
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import build_layer_path, get_module_path, get_role, has_builtin_schema
from gpt2port.tensors import Tensor

ATTENTION, MLP = get_module_path(schema.QKV), get_module_path(schema.MLP_IN)  # each covers two linear layers
NORM_BY_SUBLAYER = {ATTENTION: schema.ATTENTION_NORM, MLP: schema.MLP_NORM}


@dataclass
class Binding:
    """Which of a model's parameters hold each variable, and in what layout."""

    slots: dict[str, Slot]  # by variable
    tables: list[Table] = field(default_factory=list)  # those that match the model's names; empty if it is inferred
    masks: dict[str, Tensor] = field(default_factory=dict)  # the model's buffers that these tables can generate
    extra_heads: dict[str, str] = field(default_factory=dict)  # from the name in a file to the parameter name
    extra_norms: dict[str, Slot] = field(default_factory=dict)  # by variable, in stages that GPT-2 lacks
    extra_linears: list[str] = field(default_factory=list)  # the parameters of square layers that GPT-2 lacks
    structural_faults: list[Step] = field(default_factory=list)  # those that the shapes and the order of use show

    @property
    def is_inferred(self) -> bool:
        return not self.tables

    def read_variables(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the variables, given `tensors` under the model's names."""
        return {variable: slot.from_stored_tensors(tensors) for variable, slot in self.slots.items()}

    def list_parameter_names(self, *paths: str) -> list[str]:
        """Return the parameter names of the variables or stages `paths`, or of all variables."""
        prefixes = tuple(f"{path}/" for path in paths) or ""
        return [name for path, slot in self.slots.items() if f"{path}/".startswith(prefixes) for name in slot.names]

    def get_module_name(self, stage: str) -> str:
        """Return the innermost submodule that holds all parameters of `stage`, or else the first parameter."""
        names = self.list_parameter_names(stage)
        common_path = os.path.commonprefix([name.split(".")[:-1] for name in names])
        return ".".join(common_path) or next(iter(names), "")

    def find_first_uses(self, uses: Mapping[str, ParameterUse]) -> dict[str, ParameterUse]:
        """Return the first use of any parameter of each norm, attention, MLP and the LM head."""
        variables = {name: variable for variable, slot in self.slots.items() for name in slot.names}
        first_uses: dict[str, ParameterUse] = {}
        for name, use in uses.items():
            if variable := variables.get(name):
                stage = get_module_path(variable)
                is_sublayer = get_role(variable).component in (schema.QKV, schema.MLP_IN)
                first_uses.setdefault(get_module_path(stage) if is_sublayer else stage, use)
        return first_uses

    def list_unbound_parameters(self, model: UserModel) -> list[str]:
        """Return the parameters that hold none of GPT-2's variables, such as a value head's."""
        bound_ids = {id(model.parameters[name]) for name in self.list_parameter_names()}
        return [name for name, parameter in model.parameters.items() if id(parameter) not in bound_ids]

    def is_tied(self, model: UserModel) -> bool:
        if schema.LM_HEAD_WEIGHT not in self.slots:
            return True
        head_name, embedding_name = (
            self.slots[schema.LM_HEAD_WEIGHT].names[0],
            self.slots[schema.TOKEN_EMBEDDING].names[0],
        )
        return model.get_memory_key(head_name) == model.get_memory_key(embedding_name)

    def infer_config(self, model: UserModel) -> ModelConfig:
        """Return the sizes that the shapes determine, with no `n_head`, and the default activation and epsilon."""
        variables = self.read_variables(model.get_tensor_headers())
        shapes = {variable: tensor.shape for variable, tensor in variables.items()}
        return ModelConfig(
            n_vocab=shapes[schema.TOKEN_EMBEDDING][0],
            n_ctx=shapes[schema.POSITION_EMBEDDING][0] if schema.POSITION_EMBEDDING in shapes else 0,
            n_embd=shapes[schema.TOKEN_EMBEDDING][1],
            n_head=None,
            n_layer=len({get_role(variable).layer for variable in shapes} - {None}),
            n_inner=shapes[build_layer_path(0, schema.MLP_IN, schema.WEIGHT)][-1],
            n_out=shapes.get(schema.LM_HEAD_WEIGHT, shapes[schema.TOKEN_EMBEDDING])[0],
            is_classifier=bool(self.tables and self.tables[0].fixed.get("is_classifier")),
        )


def build_container(model: UserModel, tensors: dict[str, Tensor]) -> Container:
    """Return `tensors` as if they had been read from a .pth file with the model's name."""
    return Container(tensors, path=Path(model.name), format=get_output_format("pth"), files=[])


def bind_by_names(model: UserModel, layout: Layout | None) -> Binding | None:
    """Bind with the table `layout`, or else with the built-in tables that match. Return None if none does."""
    headers = model.get_tensor_headers()

    def is_complete(match: TableMatch) -> bool:
        """Allow extra parameters, such as a second head. Running the model shows whether they affect the logits."""
        are_parameters = all(name in model.parameters for names in match.sources.values() for name in names)
        return are_parameters and not match.missing and not match.shape_errors

    if layout is None:
        if not (matches := list(filter(is_complete, rank_layout_matches(build_container(model, {}), headers)))):
            return None
    elif not has_builtin_schema(table := load_table(layout)):
        raise InvalidOptionError(f"{table.name} is not a table of GPT-2's variables.", "Remove its [variables].")
    elif is_complete(match := match_tensors(table, headers, model.name)):
        matches = [match]
    else:
        raise match.build_mismatch_error(model.name, "Correct the table, or omit it to infer the layout.")

    masks: dict[str, Tensor] = {}
    for match in matches:
        for name, mask in build_buffers(match.table, match.sizes, "float32").items():
            masks.setdefault(match.prefix + name, mask)
    masks = {name: mask for name, mask in masks.items() if name in headers and headers[name].shape == mask.shape}
    extra_heads = {head: name for head, name in matches[0].extra_heads.items() if name in model.parameters}
    return Binding(matches[0].build_slots(), [match.table for match in matches], masks, extra_heads)
