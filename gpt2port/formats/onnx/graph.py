"""GPT-2's forward pass as a graph of ONNX's standard operators, over the tensors of mappings/onnx.toml.

B is the batch, T the new tokens, P the cached ones, C hidden_size, H the head count and D head_dim. Outside
attention, the batch and token axes are flattened into one, so that each linear layer is a single Gemm.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from gpt2port.tensors import Tensor

OPSET, IR_VERSION = 20, 9  # the first with Gelu
_FLOAT, _INT64 = TensorProto.FLOAT, TensorProto.INT64
_BATCH, _SEQUENCE, _PAST = "batch_size", "sequence_length", "past_sequence_length"
_TOTAL = f"{_PAST} + {_SEQUENCE}"  # optimum evaluates this to allocate the outputs


def build_graph(tensors: Mapping[str, Tensor], config: Mapping[str, Any], pad_id: int | None) -> GraphProto:
    """Return the graph without initializers. `config` has `CONFIG_KEYS`. Only a sequence classifier uses `pad_id`."""
    builder = _GraphBuilder(tensors, config)
    if "score.weight" in tensors:
        builder.build_sequence_classifier(pad_id)
    elif "classifier.weight" in tensors:
        builder.build_token_classifier()
    else:
        builder.build_language_model()
    return builder.graph


class _GraphBuilder:
    """Tensors are passed and returned as the names of graph values."""

    def __init__(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> None:
        self.tensors, self.config = tensors, config
        self.head_dim = config["n_embd"] // config["n_head"]
        self.head_count = self.kv_head_count = config["n_head"]
        self.graph = GraphProto(name="gpt2")
        self.add_input("input_ids", _INT64, [_BATCH, _SEQUENCE])

    # optimum passes a classifier neither position_ids nor a KV cache, so its positions start at 0 and include
    # padding, as in transformers.

    def build_language_model(self) -> None:
        self.add_input("attention_mask", _INT64, [_BATCH, _TOTAL])
        self.add_input("position_ids", _INT64, [_BATCH, _SEQUENCE])
        self.add_token_logits("lm_head", "position_ids", has_cache=True)

    def build_token_classifier(self) -> None:
        self.add_input("attention_mask", _INT64, [_BATCH, _SEQUENCE])
        self.add_token_logits("classifier", self.add_range(self.add_sequence_length("input_ids")), has_cache=False)

    def build_sequence_classifier(self, pad_id: int | None) -> None:
        """Score the last token that is neither masked nor `pad_id`."""
        self.add_input("attention_mask", _INT64, [_BATCH, _SEQUENCE])
        self.add_output("logits", [_BATCH, self.config["n_out"]])
        positions = self.add_range(self.add_sequence_length("input_ids"))
        x = self.add_decoder(positions, has_cache=False)
        x = self.add_op("Reshape", x, self.add_token_shape(self.config["n_embd"]))  # [B, T, C]
        is_token = self.add_op("Cast", "attention_mask", to=TensorProto.BOOL)
        if pad_id is not None:
            is_padding = self.add_op("Equal", "input_ids", self.add_int64(pad_id))
            is_token = self.add_op("And", is_token, self.add_op("Not", is_padding))
        token_positions = self.add_op("Where", is_token, positions, self.add_int64(0))  # [B, T]
        last_position = self.add_op("ArgMax", token_positions, axis=1, keepdims=1)  # [B, 1]
        x = self.add_op("GatherND", x, last_position, batch_dims=1)
        self.add_op("Identity", self.add_head(x, "score"), output="logits")

    def add_token_logits(self, head_name: str, positions: str, has_cache: bool) -> None:
        self.add_output("logits", [_BATCH, _SEQUENCE, self.config["n_out"]])
        logits = self.add_head(self.add_decoder(positions, has_cache), head_name)
        self.add_op("Reshape", logits, self.add_token_shape(self.config["n_out"]), output="logits")

    def add_decoder(self, positions: str, has_cache: bool) -> str:
        """[B, T] -> [B * T, C]"""
        x = self.add_embedding("tokens.weight", "input_ids")
        x = self.add_op("Add", x, self.add_embedding("positions.weight", positions))
        x = self.add_op("Flatten", x, axis=2)
        mask = self.add_attention_mask()
        qkv_shape = self.add_token_shape(self.head_count + 2 * self.kv_head_count, self.head_dim)
        for layer in range(self.config["n_layer"]):
            x = self.add_op("Add", x, self.add_attention(x, layer, mask, qkv_shape, has_cache))
            x = self.add_op("Add", x, self.add_mlp(x, f"layers.{layer}.mlp"))
        return self.add_layer_norm(x, "norm")

    def add_attention_mask(self) -> str:
        """Return the additive mask [B, 1, T, P + T]. It is finite, since a padding token may attend to no token."""
        total = self.add_sequence_length("attention_mask")
        past = self.add_op("Sub", total, self.add_sequence_length("input_ids"))
        query_positions = self.add_op("Range", past, total, self.add_int64(1))
        query_positions = self.add_op("Unsqueeze", query_positions, self.add_int64([1]))
        is_causal = self.add_op("LessOrEqual", self.add_range(total), query_positions)  # [T, P + T]
        is_token = self.add_op("Cast", "attention_mask", to=TensorProto.BOOL)
        is_visible = self.add_op("And", is_causal, self.add_op("Unsqueeze", is_token, self.add_int64([1, 2])))
        return self.add_op("Where", is_visible, self.add_float32(0), self.add_float32(float(np.finfo(np.float32).min)))

    def add_attention(self, x: str, layer: int, mask: str, qkv_shape: str, has_cache: bool) -> str:
        """[B * T, C] -> [B * T, C]"""
        name = f"layers.{layer}.attention"
        qkv = self.add_linear(self.add_layer_norm(x, f"{name}.norm"), f"{name}.qkv")
        qkv = self.add_op("Transpose", self.add_op("Reshape", qkv, qkv_shape), perm=[0, 2, 1, 3])  # [B, 3H, T, D]
        q, k, v = (f"{name}.{part}" for part in "qkv")  # each [B, H, T, D]
        self.graph.node.append(helper.make_node("Split", [qkv], [q, k, v], f"{name}.split", axis=1, num_outputs=3))
        if has_cache:
            k, v = self.add_kv_cache(k, f"{layer}.key"), self.add_kv_cache(v, f"{layer}.value")  # each [B, H, P + T, D]
        scales = self.config["attention_scales"]
        scores = self.add_op("MatMul", q, self.add_op("Transpose", k, perm=[0, 1, 3, 2]))  # [B, H, T, P + T]
        scores = self.add_op("Mul", scores, self.add_float32(scales[layer] if scales else self.head_dim**-0.5))
        context = self.add_op("MatMul", self.add_op("Softmax", self.add_op("Add", scores, mask)), v)  # [B, H, T, D]
        context = self.add_op("Flatten", self.add_op("Transpose", context, perm=[0, 2, 1, 3]), axis=2)
        return self.add_linear(context, f"{name}.out")

    def add_kv_cache(self, new_states: str, name: str) -> str:
        self.add_input(f"past_key_values.{name}", _FLOAT, [_BATCH, self.kv_head_count, _PAST, self.head_dim])
        self.add_output(f"present.{name}", [_BATCH, self.kv_head_count, _TOTAL, self.head_dim])
        return self.add_op("Concat", f"past_key_values.{name}", new_states, axis=2, output=f"present.{name}")

    def add_mlp(self, x: str, name: str) -> str:
        """[B * T, C] -> [B * T, C]"""
        hidden = self.add_linear(self.add_layer_norm(x, f"{name}.norm"), f"{name}.up")
        return self.add_linear(self.add_activation(hidden), f"{name}.down")

    def add_activation(self, x: str) -> str:
        activation = self.config["activation"]
        if activation == "relu":
            return self.add_op("Relu", x)
        if activation == "silu":
            return self.add_op("Mul", x, self.add_op("Sigmoid", x))
        return self.add_op("Gelu", x, approximate={"tanh": "tanh", "exact": "none"}[activation])

    def add_head(self, x: str, name: str) -> str:
        """[N, C] -> [N, n_out]. A tied LM head uses the token embedding."""
        matrix = f"{name}.weight" if f"{name}.weight" in self.tensors else "tokens.weight"
        logits = self.add_op("MatMul", x, self.add_op("Transpose", self.load_weight(matrix), perm=[1, 0]))
        bias = f"{name}.bias"
        return self.add_op("Add", logits, self.load_weight(bias)) if bias in self.tensors else logits

    def add_embedding(self, weight_name: str, ids: str) -> str:
        return self.add_op("Gather", self.load_weight(weight_name), ids)

    def add_layer_norm(self, x: str, name: str) -> str:
        norm_weight, bias = self.load_weight(f"{name}.weight"), self.load_weight(f"{name}.bias")
        return self.add_op("LayerNormalization", x, norm_weight, bias, epsilon=float(self.config["epsilon"]))

    def add_linear(self, x: str, name: str) -> str:
        return self.add_op("Gemm", x, self.load_weight(f"{name}.weight"), self.load_weight(f"{name}.bias"))

    def load_weight(self, name: str) -> str:
        """Return the weight as float32. A runtime constant-folds the cast when it loads the graph."""
        return name if self.tensors[name].dtype == "float32" else self.add_op("Cast", name, to=_FLOAT)

    def add_token_shape(self, *lengths: int) -> str:
        """Return the shape [B, T, *lengths]."""
        return self.add_op("Concat", self.add_op("Shape", "input_ids"), self.add_int64(list(lengths)), axis=0)

    def add_sequence_length(self, batch: str) -> str:
        return self.add_op("Gather", self.add_op("Shape", batch), self.add_int64(1))

    def add_range(self, count: str) -> str:
        return self.add_op("Range", self.add_int64(0), count, self.add_int64(1))

    def add_int64(self, value: int | list[int]) -> str:
        return self.add_op("Constant", value=numpy_helper.from_array(np.array(value, np.int64)))

    def add_float32(self, value: float) -> str:
        return self.add_op("Constant", value=numpy_helper.from_array(np.array(value, np.float32)))

    def add_op(self, op_type: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        name = f"{op_type}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name

    def add_input(self, name: str, dtype: int, shape: list[int | str]) -> None:
        self.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))

    def add_output(self, name: str, shape: list[int | str]) -> None:
        self.graph.output.append(helper.make_tensor_value_info(name, _FLOAT, shape))
