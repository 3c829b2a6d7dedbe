"""The canonical schema: the name and the role of each variable. Their shapes are in mappings/openai.toml.

A name is a module path and a letter: `model/h3/attn/c_attn/w` is the weight (w) of layer 3's QKV projection. `b` is a
bias, and `g` a norm weight. The reference spells these names itself; all other code uses the constants here.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpt2port.mapping import Table, load_table
from gpt2port.tensors import ComputedTensor, Tensor, dtypes

# The components outside the layers.
TOKEN_EMBEDDING, POSITION_EMBEDDING = "model/wte", "model/wpe"
FINAL_NORM, LM_HEAD = "model/ln_f", "model/head"
LM_HEAD_WEIGHT, LM_HEAD_BIAS = f"{LM_HEAD}/w", f"{LM_HEAD}/b"

# The components of a layer, in execution order.
ATTENTION_NORM, QKV, ATTENTION_OUT = "ln_1", "attn/c_attn", "attn/c_proj"
MLP_NORM, MLP_IN, MLP_OUT = "ln_2", "mlp/c_fc", "mlp/c_proj"

# The kinds of variable.
WEIGHT, BIAS, NORM_WEIGHT, EMBEDDING = "w", "b", "g", "embedding"

_LAYER_PATH = re.compile(r"model/h(\d+)/?(.*)")


def get_schema_table() -> Table:
    """Return the table that defines the schema, in which each variable keeps its name."""
    return load_table("openai")


def get_transformers_table() -> Table:
    """Return the table of this architecture's tensor names and config keys in transformers."""
    return load_table("hf")


def has_builtin_schema(table: Table) -> bool:
    """Return whether `table` maps this schema, and not a user's own [variables]."""
    return table.variables == get_schema_table().variables


class Role(NamedTuple):
    """What a variable is in the schema, such as the `BIAS` of `QKV` in layer 3."""

    layer: int | None
    component: str
    kind: str

    @property
    def is_layer_matrix(self) -> bool:
        """Whether it is the weight of a linear module inside a layer. The schema stores those as [1, in, out]."""
        return self.kind == WEIGHT and self.layer is not None

    @property
    def is_input_first(self) -> bool:
        """Whether the input axis precedes the output axis in the schema. Only the LM head is [out, in]."""
        return self.component != LM_HEAD


def get_role(variable: str) -> Role:
    if variable in (TOKEN_EMBEDDING, POSITION_EMBEDDING):
        return Role(None, variable, EMBEDDING)
    layer, path = split_layer_index(variable)
    component, _, kind = (variable if layer is None else path).rpartition("/")
    return Role(layer, component, kind)


def build_layer_path(layer: int, *parts: str) -> str:
    """Return a path in `layer`: `model/h3/attn/c_attn/b` for `(3, QKV, BIAS)`."""
    return "/".join([f"model/h{layer}", *parts])


def split_layer_index(path: str) -> tuple[int | None, str]:
    """Split the `path` of a variable or a module into its layer index, if it has one, and the rest."""
    match = _LAYER_PATH.fullmatch(path)
    return (int(match[1]), match[2]) if match else (None, path.removeprefix("model/"))


def get_module_path(path: str) -> str:
    """Return the path of the module that contains the variable or module at `path`."""
    return path if path in (TOKEN_EMBEDDING, POSITION_EMBEDDING) else path.rpartition("/")[0]


def list_vocabulary_variables(variables: Mapping[str, Tensor], is_classifier: bool) -> list[str]:
    """Return the names of the `variables` whose first axis is the vocabulary."""
    names = [TOKEN_EMBEDDING] if is_classifier else [TOKEN_EMBEDDING, LM_HEAD_WEIGHT, LM_HEAD_BIAS]
    return [name for name in names if name in variables]


def has_qkv_bias(variables: Mapping[str, Tensor]) -> bool:
    return build_layer_path(0, QKV, BIAS) in variables


def drop_tied_lm_head(variables: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Drop an LM head that equals the token embedding bit for bit, whatever a config says."""
    is_tied = LM_HEAD_WEIGHT in variables and variables[LM_HEAD_WEIGHT].equals(variables[TOKEN_EMBEDDING])
    return {name: tensor for name, tensor in variables.items() if not (name == LM_HEAD_WEIGHT and is_tied)}


def scale_tensor(tensor: Tensor, factor: float) -> Tensor:
    """Return `tensor * factor` in at least float32, since a 16-bit dtype would round the product."""
    upcast = tensor.cast(dtypes.promote_dtypes([tensor.dtype, "float32"]))
    return ComputedTensor(upcast.shape, upcast.dtype, lambda region: upcast.view(region) * factor)


def get_matrix_dtype(variables: Mapping[str, Tensor]) -> str:
    """Return the model's dtype, which is that of its matrices: a GGUF file always stores its vectors in float32."""
    return dtypes.promote_dtypes(
        t.dtype for name, t in variables.items() if name == TOKEN_EMBEDDING or get_role(name).kind == WEIGHT
    )
