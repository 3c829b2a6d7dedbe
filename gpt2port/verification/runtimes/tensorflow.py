"""Reads a checkpoint with TensorFlow, and runs it with the sizes in its hparams.json."""

from pathlib import Path
from typing import Any

from gpt2port.formats.bundle.tensorflow_import import import_tensorflow
from gpt2port.utils.files import read_json
from gpt2port.verification.runtimes.expected import Comparison, ExpectedOutputs, compare_logits

tf = import_tensorflow()


def run_model(path: Path, expected: ExpectedOutputs) -> list[Comparison]:
    with tf.device("/CPU:0"):
        reader, hparams = tf.train.load_checkpoint(str(path)), read_json(path.with_name("hparams.json"))
        return [compare_logits(_compute_logits(reader, hparams, expected.ids).numpy(), expected.logits)]


def _compute_logits(reader: Any, hparams: dict[str, int], ids: list[int]) -> Any:
    """Return the logits [T, n_vocab] of `ids` [T], with the computation and variable names of OpenAI's code."""
    length, hidden_size, n_head = len(ids), hparams["n_embd"], hparams["n_head"]

    def read_variable(name: str, *shape: int) -> Any:
        value = reader.get_tensor(f"model/{name}")
        if value.shape != shape:
            raise ValueError(f"model/{name} has the shape {list(value.shape)}, and hparams.json implies {list(shape)}")
        return tf.cast(value, tf.float32)

    def apply_layer_norm(x: Any, name: str) -> Any:
        mean, variance = tf.nn.moments(x, axes=[-1], keepdims=True)
        normalized = (x - mean) * tf.math.rsqrt(variance + 1e-5)
        return normalized * read_variable(f"{name}/g", hidden_size) + read_variable(f"{name}/b", hidden_size)

    def apply_linear(x: Any, name: str, size: int) -> Any:
        return x @ read_variable(f"{name}/w", 1, x.shape[-1], size)[0] + read_variable(f"{name}/b", size)

    def apply_attention(x: Any, name: str) -> Any:
        qkv = tf.reshape(apply_linear(x, f"{name}/c_attn", 3 * hidden_size), [length, 3, n_head, -1])
        q, k, v = tf.unstack(qkv, axis=1)  # each [T, H, C/H]
        scores = tf.einsum("thd,shd->hts", q, k) * (hidden_size // n_head) ** -0.5  # [H, T, T]
        is_visible = tf.sequence_mask(tf.range(1, length + 1))  # the lower triangle
        weights = tf.nn.softmax(tf.where(is_visible, scores, -1e10))
        mixed = tf.reshape(tf.einsum("hts,shd->thd", weights, v), [length, hidden_size])
        return apply_linear(mixed, f"{name}/c_proj", hidden_size)

    def apply_mlp(x: Any, name: str) -> Any:
        hidden = tf.nn.gelu(apply_linear(x, f"{name}/c_fc", 4 * hidden_size), approximate=True)
        return apply_linear(hidden, f"{name}/c_proj", hidden_size)

    embedding = read_variable("wte", hparams["n_vocab"], hidden_size)
    x = tf.gather(embedding, ids) + read_variable("wpe", hparams["n_ctx"], hidden_size)[:length]
    for layer in range(hparams["n_layer"]):
        x += apply_attention(apply_layer_norm(x, f"h{layer}/ln_1"), f"h{layer}/attn")
        x += apply_mlp(apply_layer_norm(x, f"h{layer}/ln_2"), f"h{layer}/mlp")
    return tf.matmul(apply_layer_norm(x, "ln_f"), embedding, transpose_b=True)
