"""Binds a model whose names match no table, from each parameter's shape and the order in which `forward` uses it.

That leaves open the order of Q, K and V, and whether a square matrix is [in, out] or [out, in]. attention_layout.py
resolves those from the traced values.
"""

import itertools
import math
from dataclasses import replace

import numpy as np
import torch

from gpt2port.errors import LayoutMismatchError
from gpt2port.introspection import faults
from gpt2port.introspection.binding import ATTENTION, MLP, Binding
from gpt2port.introspection.blocks import Block, ParameterGroup, assign_norms, group_parameters, split_blocks
from gpt2port.introspection.execution import run_model
from gpt2port.introspection.faults import Fault, Step
from gpt2port.introspection.trace import ParameterUse, Trace
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping.names import summarize_names
from gpt2port.mapping.slots import Slot
from gpt2port.mapping.table import Rule
from gpt2port.model import schema
from gpt2port.model.config import list_head_counts
from gpt2port.model.schema import build_layer_path, get_role
from gpt2port.tensors import MetaTensor

_IDS = (5, 41)
# The torch functions that GPT-2 does not call, with their labels in an error.
_NON_GPT2_FUNCTIONS = {
    **{"relu": "ReLU", "leaky_relu": "leaky ReLU", "silu": "SiLU", "elu": "ELU", "mish": "Mish"},
    **{"rms_norm": "RMSNorm", "batch_norm": "batch norm", "group_norm": "group norm"},
    **{"conv1d": "convolutions", "topk": "a top-k choice, as in a mixture of experts", "lstm": "an LSTM"},
}


class LayoutInferrer:
    """Assumes that Q, K and V are in order of use, and that square matrices are [out, in]."""

    def __init__(self, model: UserModel) -> None:
        self._model = model
        self._shapes = {name: _strip_unit_axes(tuple(tensor.shape)) for name, tensor in model.parameters.items()}
        self._uses: dict[str, ParameterUse] = {}
        self._operations: set[str] = set()
        self._slots: dict[str, Slot] = {}
        self._faults: list[tuple[str, Fault]] = []  # each with its stage
        self._hidden_size = 0

    def bind_parameters(self) -> Binding:
        ids = self._trace_uses()
        if high_rank := [name for name in self._uses if len(self._shapes[name]) > 3]:
            raise self._build_error(f"{summarize_names(high_rank)} has more than three axes")
        uses = self._bind_embeddings(ids)
        uses = [use for use in uses if math.prod(self._shapes[use.name]) > 1]  # a scalar's effect is measured

        norms, linears = group_parameters(uses, self._shapes, self._hidden_size)
        blocks, head_layers = split_blocks(linears, self._hidden_size)
        if not blocks:
            raise self._build_error(
                f"it runs {len(linears)} linear layers and {len(norms)} norms, "
                "where each block has four (counting Q, K and V as one) and two"
            )
        assigned_norms = assign_norms(norms, blocks)
        self._bind_stages(blocks, assigned_norms, head_layers)

        gpt2_slots, self._slots = self._slots, {}
        extra_norms = [norm for norm in norms if norm not in assigned_norms]
        self._bind_extra_norms(extra_norms, blocks)
        extra_linears = [*(group for block in blocks for group in block.output_projections[1:]), *head_layers[:-1]]
        linear_names, steps = _list_parameter_names(extra_linears), [Step(*fault) for fault in self._faults]
        binding = Binding(gpt2_slots, extra_norms=self._slots, extra_linears=linear_names, structural_faults=steps)
        known_names = {*binding.list_parameter_names(), *linear_names, *_list_parameter_names(extra_norms)}
        if unbound := [use.name for use in uses if use.name not in known_names]:
            raise self._build_error(f"GPT-2 has no variable for {summarize_names(unbound)}")
        return binding

    def _trace_uses(self) -> list[int]:
        """Run the model, and return the ids. Only the order of use matters, so the weights are zeros."""
        row_counts = [shape[0] for shape in self._shapes.values() if len(shape) == 2]
        if not row_counts:
            raise self._build_error("it has no matrices")
        model, trace = self._model, Trace()
        ids = [token % min(row_counts) for token in model.call.pad_ids(_IDS)]  # valid in any matrix
        zeros = {name: torch.from_numpy(np.zeros(value.shape, np.float32)) for name, value in model.parameters.items()}
        run_model(model, zeros, [ids], trace)
        self._uses, self._operations = trace.uses, trace.operations
        return ids

    def _bind_embeddings(self, ids: list[int]) -> list[ParameterUse]:
        """Return the uses that follow the embeddings. The model may shift `ids` by one position."""
        uses = list(self._uses.values())
        matrices = [use for use in uses if len(self._shapes[use.name]) == 2]
        lookups = [use for use in matrices if use.lookup_ids == ids]
        lookups += [use for use in matrices if use.lookup_ids[1:] == ids[:-1]]
        if not lookups:
            raise self._build_error("it has no embedding that is indexed by the ids")
        tokens = lookups[0]
        uses.remove(tokens)
        is_transposed = tokens.output_size != self._shapes[tokens.name][1]  # as an nn.Linear on one-hot rows is
        self._hidden_size = self._shapes[tokens.name][0 if is_transposed else 1]
        self._add_slot(Rule(schema.TOKEN_EMBEDDING, (), transpose=is_transposed), [tokens.name])

        # Any other addend, such as a start vector, is measured as a part of the positions.
        early_uses = itertools.takewhile(lambda use: not use.is_factor or math.prod(self._shapes[use.name]) == 1, uses)
        addends = [use.name for use in early_uses]
        for transpose in dict.fromkeys([is_transposed, False]):
            shapes = {name: self._shapes[name][:: -1 if transpose else 1] for name in addends}
            if names := [name for name in addends if shapes[name][1:] == (self._hidden_size,)]:
                self._add_slot(
                    Rule(schema.POSITION_EMBEDDING, (), transpose=transpose), [max(names, key=shapes.__getitem__)]
                )
                break
        return uses[len(addends) :]

    def _bind_stages(
        self, blocks: list[Block], norms: list[ParameterGroup | None], head_layers: list[ParameterGroup]
    ) -> None:
        hidden_size = self._hidden_size
        for layer, block in enumerate(blocks):
            self._bind_norm(build_layer_path(layer, schema.ATTENTION_NORM), norms[2 * layer])
            self._bind_attention(layer, block)
            self._bind_norm(build_layer_path(layer, schema.MLP_NORM), norms[2 * layer + 1])
            if block.up.size != block.down.size:  # the gate and the up projection are bound as one variable
                self._faults.append((build_layer_path(layer, MLP), faults.GATED_MLP))
            self._bind_linear(build_layer_path(layer, schema.MLP_IN), block.up, hidden_size)
            self._bind_linear(
                build_layer_path(layer, schema.MLP_OUT), block.down, block.down.size // hidden_size, hidden_size
            )
        self._bind_norm(schema.FINAL_NORM, norms[-1])
        if head_layers:
            self._bind_linear(schema.LM_HEAD, head_layers[-1], hidden_size)
        if len(head_layers) > 1:
            self._faults.append((schema.LM_HEAD, faults.EXTRA_HEAD_LINEAR))

    def _bind_attention(self, layer: int, block: Block) -> None:
        hidden_size, projections = self._hidden_size, block.output_projections
        query_size = projections[0].size // hidden_size if projections else hidden_size
        conditions = {
            faults.WRONG_HEAD_DIM: query_size != hidden_size,
            faults.GROUPED_QUERIES: block.qkv.size != 3 * hidden_size * query_size,
            faults.NO_OUTPUT_PROJECTION: not projections,
            faults.SECOND_OUTPUT_PROJECTION: len(projections) > 1,
        }
        stage = build_layer_path(layer, ATTENTION)
        self._faults += [(stage, fault) for fault, applies in conditions.items() if applies]
        self._bind_linear(build_layer_path(layer, schema.QKV), block.qkv, hidden_size)
        if projections:
            self._bind_linear(build_layer_path(layer, schema.ATTENTION_OUT), projections[0], query_size, hidden_size)

    def _bind_extra_norms(self, norms: list[ParameterGroup], blocks: list[Block]) -> None:
        """Report the norms inside a sublayer, and bind the others, which the replay will locate."""
        spans = {
            build_layer_path(layer, sublayer): span
            for layer, block in enumerate(blocks)
            for sublayer, span in zip((ATTENTION, MLP), block.sublayer_spans, strict=True)
        }
        for norm in norms:
            if stages := [stage for stage, (start, end) in spans.items() if start < norm.use_index < end]:
                self._faults.append((stages[0], faults.NORM_INSIDE_SUBLAYER))
            else:
                self._bind_norm(f"extra{norm.use_index}", norm)

    def _bind_norm(self, stage: str, group: ParameterGroup | None) -> None:
        if group:
            self._add_matching_slot([Rule(f"{stage}/{schema.NORM_WEIGHT}", ())], (self._hidden_size,), group.weights)
            self._bind_bias(stage, group, self._hidden_size)

    def _bind_linear(self, stage: str, group: ParameterGroup, in_features: int, out_features: int = 0) -> None:
        variable, out_features = f"{stage}/{schema.WEIGHT}", out_features or group.size // in_features
        role = get_role(variable)
        if role.is_input_first:
            split = 1 if role.component == schema.QKV or len(group.weights) > 1 else None
            out_first = Rule(variable, (), squeeze=0, split=split, shares=self._get_shares(group), transpose=True)
            shape: tuple[int, ...] = (1, in_features, out_features)
        else:
            out_first, shape = Rule(variable, ()), (out_features, in_features)
        rules = [out_first, replace(out_first, transpose=not out_first.transpose)]
        if role.component in (schema.QKV, schema.ATTENTION_OUT):
            for rule, heads_first in itertools.product(list(rules), (False, True)):
                out_axis = 0 if rule.transpose else 1
                head_axis = out_axis if role.component == schema.QKV else 1 - out_axis
                rules.append(replace(rule, heads=head_axis, heads_first=heads_first))
        self._add_matching_slot(rules, shape, group.weights)
        self._bind_bias(stage, group, out_features)

    def _bind_bias(self, stage: str, group: ParameterGroup, length: int) -> None:
        biases, variable = group.biases, f"{stage}/{schema.BIAS}"
        if not biases:
            return
        if len(biases) != len(group.weights):
            cause = f"{summarize_names(group.weights)} is followed by the biases {summarize_names(biases)}"
            raise self._build_error(cause)
        bias_by_weight = {self._uses[bias].previous_parameter: bias for bias in biases}
        if bias_by_weight.keys() == set(group.weights):  # each is added in a separate operation, in any order
            biases = [bias_by_weight[weight] for weight in group.weights]
        rules = [Rule(variable, ())]
        if get_role(variable).component == schema.QKV or len(biases) > 1:
            rule = Rule(variable, (), split=0, shares=self._get_shares(group))
            rules = [rule, replace(rule, heads=0)]
        self._add_matching_slot(rules, (length,), biases)

    def _get_shares(self, group: ParameterGroup) -> tuple[int, ...]:
        """Return `Rule.shares`: for example, (1, 2) for Q followed by fused K and V."""
        sizes = [math.prod(self._shapes[name]) for name in group.weights]
        return tuple(size // math.gcd(*sizes) for size in sizes) if len(set(sizes)) > 1 else ()

    def _add_matching_slot(self, rules: list[Rule], shape: tuple[int, ...], names: list[str]) -> None:
        """Add a slot with the first rule that splits a variable of `shape` into the shapes of `names`."""
        actual, expected = [self._shapes[name] for name in names], []
        for rule in rules:
            n_head = None
            if rule.heads is not None:
                n_head = dict(enumerate(actual[0])).get(0 if rule.heads_first else rule.heads)
                if not n_head or n_head not in list_head_counts(self._hidden_size)[:-1]:  # head_dim is at least 2
                    continue
            parts = rule.to_stored_tensors(MetaTensor(shape, "float32"), len(names), n_head)
            if [_strip_unit_axes(part.shape) for part in parts] == actual:
                self._add_slot(rule, names, n_head, parts[0].shape)
                return
            expected.append(parts[0].shape)
        raise self._build_error(f"{names[0]} has shape {list(actual[0])}, expected {list(expected[0])}")

    def _add_slot(self, rule: Rule, names: list[str], n_head: int | None = None, shape: tuple[int, ...] = ()) -> None:
        unit_axes = self._model.parameters[names[0]].dim() - len(shape or self._shapes[names[0]])
        self._slots[rule.variable] = Slot(replace(rule, unit_axes=unit_axes), names, n_head=n_head)

    def _build_error(self, cause: str) -> LayoutMismatchError:
        if self._uses and (unused := [name for name in self._model.parameters if name not in self._uses]):
            cause += f", and it never uses {summarize_names(unused)}"
        features = [fault.cause for _, fault in self._faults]
        features += [label for name, label in _NON_GPT2_FUNCTIONS.items() if name in self._operations]
        feature_lines = [f"  {feature}" for feature in dict.fromkeys(features)]
        return LayoutMismatchError(
            f"{self._model.name} has the names of no known layout, and no table can be inferred: {cause}.",
            *(["Its code differs from GPT-2's in these too:", *feature_lines] if features else []),
            "Compare it with GPT-2's blocks, or write its table, starting from `gpt2port mappings show gptmodel`.",
        )


def _list_parameter_names(groups: list[ParameterGroup]) -> list[str]:
    return [name for group in groups for name in group.weights + group.biases]


def _strip_unit_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    while len(shape) > 1 and shape[0] == 1:
        shape = shape[1:]
    return shape
