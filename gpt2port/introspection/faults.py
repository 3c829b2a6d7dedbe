"""The structural faults that a model can have, and the record of how it computes each stage."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gpt2port.model.config import ModelConfig


@dataclass(frozen=True)
class Fault:
    """A difference from GPT-2. Logic reads `code`; `cause` and `advice` are only printed."""

    code: str
    cause: str
    advice: str
    is_tolerated: bool = False  # the logits drift slightly, or the caller has one operation left to apply

    def find_faults(self, config: ModelConfig, layer: int) -> list[Fault]:
        return [self]


class Implementation(Protocol):
    """How a model computes a stage: a variant, such as `NormVariant`, or a Fault that no variant expresses."""

    def find_faults(self, config: ModelConfig, layer: int) -> list[Fault]:
        """Return the differences from that stage of `layer` in a GPT-2 with `config`."""


class Step(NamedTuple):
    stage: str  # the common prefix of its variables' names
    implementation: Implementation


RUN_OWN_CODE_ADVICE = "Another program would get other logits, so run it in its own code."
UNKNOWN = Fault("unknown_cause", "unknown", "No fault that gpt2port knows reproduces this output.")

# ---- Embedding

NO_POSITIONS = Fault("no_position_embedding", "no positions", "Add the position embedding to the token embedding.")
SINUSOIDAL_POSITIONS = Fault("sinusoidal_positions", "sinusoidal positions", "Use a learned nn.Embedding instead.")
CONSTANT_POSITIONS = Fault(
    "constant_positions", "the same position for every token", "Index positions by the time axis, not the batch axis."
)
WRONG_POSITIONS = Fault("wrong_positions", "other positions", "Add row i of the position embedding to token i.")
SHIFTED_INPUT = Fault("shifted_input", "shifted input", "Position i receives token i - 1. Shift the targets instead.")

# ---- Residual connections

NO_RESIDUAL = Fault("no_residual", "missing residual", "Add the sublayer's input to its output: x = x + f(norm(x)).")
RESIDUAL_AFTER_NORM = Fault(
    "residual_after_norm", "residual taken after the norm", "Add the input from before the norm: x = x + f(norm(x))."
)
RESIDUAL_FROM_BLOCK_INPUT = Fault(
    "residual_from_block_input", "residual taken from the block's input", "Add the MLP's output to the MLP's input."
)
DOUBLE_RESIDUAL = Fault("double_residual", "residual added twice", "Add it in the sublayer or in the block, not both.")
PARALLEL_RESIDUAL = Fault(
    "parallel_residual", "parallel attention and feed-forward", "The MLP must read the attention's result."
)

# ---- Norms

POST_NORM = Fault("post_norm", "norm after instead of before", "GPT-2 is pre-norm: x = x + f(norm(x)).")
NO_NORM = Fault("no_norm", "no norm", "Apply it to the sublayer's input: x = x + f(norm(x)).")
NO_FINAL_NORM = Fault("no_final_norm", "no final norm", "Apply a LayerNorm between the last block and the LM head.")
SHARED_NORM = Fault("shared_norm", "one norm used twice", "Give the attention and the MLP separate LayerNorms.")
NO_NORM_WEIGHT = Fault("norm_without_parameters", "norm without parameters", "Use nn.LayerNorm with weight and bias.")
EMBEDDING_NORM = Fault("embedding_norm", "norm after the embedding", "GPT-2's first block reads the embedding itself.")
EXTRA_NORM = Fault("extra_norm", "extra norm", "GPT-2 has two in each block, and one before the LM head.")
NORM_INSIDE_SUBLAYER = Fault(
    "norm_inside_sublayer", "extra norm inside a sublayer", "GPT-2 has no QK norm, and no norm inside its MLP."
)

# ---- Attention and MLP

OPTIONAL_MASK = Fault(
    "optional_causal_mask", "no causal mask unless one is passed", "Always pass one, or build it in forward.", True
)
NO_OUTPUT_PROJECTION = Fault("no_output_projection", "no output projection", "Add a linear layer after the heads.")
SECOND_OUTPUT_PROJECTION = Fault(
    "second_output_projection", "second output projection", "GPT-2 has one, and nn.MultiheadAttention includes it."
)
GROUPED_QUERIES = Fault("grouped_query_attention", "grouped-query attention", "GPT-2 has one KV head per query head.")
WRONG_HEAD_DIM = Fault(
    "wrong_head_dim", "n_head * head_dim differs from hidden_size", "Set head_dim = hidden_size // n_head."
)
GATED_MLP = Fault("gated_mlp", "gated MLP", "GPT-2's is two linear layers and an activation, unlike SwiGLU.")
ACTIVATION_ON_OUTPUT = Fault(
    "activation_on_output", "activation on the sublayer's output", "Apply one only between the MLP's linear layers."
)
FUSED_GELU = Fault(
    "fused_exact_gelu",
    "exact GELU",
    "In eval mode, nn.TransformerEncoderLayer replaces any nn.GELU with the exact one. "
    'Pass activation=lambda x: F.gelu(x, approximate="tanh").',
)

# ---- LM head

NO_LM_HEAD = Fault(
    "no_lm_head", "no head", "It returns hidden states. Multiply by the transposed token embedding.", True
)
SOFTMAX_OUTPUT = Fault(
    "softmax_output", "softmax on the output", "Return logits: the loss and the sampler apply the softmax.", True
)
EXTRA_HEAD_LINEAR = Fault(
    "extra_linear_before_lm_head", "extra linear layer before the head", "GPT-2's LM head is one matrix."
)

# ---- Whole model

EVAL_DROPOUT = Fault("dropout_in_eval_mode", "dropout left on", "It runs in eval mode. Make it follow self.training.")
BATCH_LEAKAGE = Fault(
    "batch_leakage", "sequences of a batch mix", "Batch size 1 is correct. Check the axes of each view and transpose."
)
SHARED_LAYER_WEIGHTS = Fault(
    "shared_layer_weights", "weights shared between layers", "It runs one block repeatedly. Build one for each layer."
)
