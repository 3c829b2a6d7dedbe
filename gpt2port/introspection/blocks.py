"""Groups a model's parameters into blocks, by their sizes and the order in which `forward` first uses them.

A block may have more or fewer layers than GPT-2's, so that the rest of such a model can still be checked.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpt2port.introspection.trace import ParameterUse

_LINEARS_PER_BLOCK = (4, 3, 5)  # with one output projection as in GPT-2, with none, and with two


@dataclass
class ParameterGroup:
    """The parameters of one stage: a norm's weight or a linear layer's matrices, and the biases that follow."""

    weights: list[str]
    biases: list[str] = field(default_factory=list)
    size: int = 0  # the element count of `weights`
    use_index: int = 0  # of its first weight


@dataclass
class Block:
    qkv: ParameterGroup
    output_projections: list[ParameterGroup]
    up: ParameterGroup
    down: ParameterGroup

    @property
    def sizes(self) -> list[int]:
        return [group.size for group in (self.qkv, *self.output_projections, self.up, self.down)]

    @property
    def sublayer_spans(self) -> list[tuple[int, int]]:
        """The first and last `use_index` of the attention and of the MLP."""
        attention_end = [self.qkv, *self.output_projections][-1]
        return [(self.qkv.use_index, attention_end.use_index), (self.up.use_index, self.down.use_index)]


def group_parameters(
    uses: list[ParameterUse], shapes: Mapping[str, tuple[int, ...]], hidden_size: int
) -> tuple[list[ParameterGroup], list[ParameterGroup]]:
    """Return the norms and the linear layers in order of use. Matrices with one input, such as Q, K and V, are one."""
    norms: list[ParameterGroup] = []
    linears: list[ParameterGroup] = []
    group = ParameterGroup([])  # collects any bias that precedes the first stage
    previous_parameter = None
    for index, use in enumerate(uses):
        shape = shapes[use.name]
        size = math.prod(shape)
        is_per_head_bias = not use.is_factor and hidden_size not in shape and size <= 3 * hidden_size
        if len(shape) > 1 and not is_per_head_bias:
            # nn.MultiheadAttention is one function, so its output projection appears to have the input of Q, K and V.
            has_new_input = use.previous_parameter != previous_parameter
            if has_new_input or (not use.is_factor and linears[-1].size == 3 * hidden_size**2):
                linears.append(ParameterGroup([], use_index=index))
            group, previous_parameter = linears[-1], use.previous_parameter
            group.weights.append(use.name)
            group.size += size
        elif use.is_factor:
            group = ParameterGroup([use.name], size=size, use_index=index)
            norms.append(group)
        else:
            group.biases.append(use.name)
    return norms, linears


def split_blocks(linears: list[ParameterGroup], hidden_size: int) -> tuple[list[Block], list[ParameterGroup]]:
    """Return blocks of equal sizes, if any, and the remaining layers: the LM head, and at most one before it."""
    for count in _LINEARS_PER_BLOCK:
        n_layer = len(linears) // count
        chunks = [linears[layer * count : (layer + 1) * count] for layer in range(n_layer)]
        blocks = [Block(qkv, projections, up, down) for qkv, *projections, up, down in chunks]
        remaining = linears[n_layer * count :]
        is_uniform = blocks and all(block.sizes == blocks[0].sizes for block in blocks)
        has_valid_head = len(remaining) < 2 or (len(remaining) == 2 and remaining[0].size == hidden_size**2)
        if is_uniform and has_valid_head and _has_consistent_sizes(blocks[0], hidden_size):
            return blocks, remaining
    return [], linears


def _has_consistent_sizes(block: Block, hidden_size: int) -> bool:
    """Allow K and V that are smaller than Q, and a gated MLP, whose up projection is twice the down projection."""
    query_size, *extra_sizes = [group.size for group in block.output_projections] or [hidden_size**2]
    has_attention = query_size < block.qkv.size <= 3 * query_size and set(extra_sizes) <= {hidden_size**2}
    return has_attention and block.up.size in (block.down.size, 2 * block.down.size)


def assign_norms(norms: list[ParameterGroup], blocks: list[Block]) -> list[ParameterGroup | None]:
    """Return the norm of each attention and MLP, and then the final one. None is a norm without parameters."""
    spans = [span for block in blocks for span in block.sublayer_spans]
    bounds = zip([-1, *(end for _, end in spans)], [*(start for start, _ in spans), math.inf], strict=True)
    gaps = [[norm for norm in norms if low < norm.use_index < high] for low, high in bounds]
    outside_sublayers: list[ParameterGroup | None] = [norm for gap in gaps for norm in gap]

    # With one norm for each sublayer, pre-norm and post-norm give the same assignment.
    has_embedding_norm = len(gaps[0]) > 1 and gaps[1]
    if len(outside_sublayers) - len(spans) in (0, 1) and not has_embedding_norm:
        return [*outside_sublayers, None][: len(gaps)]
    return [gap[-1] if gap else None for gap in gaps]
