"""Save small GPT-2s and their logits with TensorFlow, Flax or KerasHub. peers.py runs this in a subprocess.

Usage: python other_frameworks.py tensorflow|flax|keras_hub|optimum
The working directory holds a vocab.json and a merges.txt. Each model is saved to NAME, and its logits to NAME.npy.
For optimum, it holds ONNX directories instead, and each gets an optimum.json with optimum's token ids and outputs.
"""

import gc
import json
import shutil
import sys
from pathlib import Path

import numpy as np

IDS = np.array([[5, 17, 3, 44, 9, 21, 30, 2]], np.int32)
TEXT = "the quick  brown fox, it's 12345!\n\nI am 模型<|endoftext|>"
SIZES = {"vocab_size": 320, "n_positions": 16, "n_embd": 24, "n_layer": 2, "n_head": 4}
RNG = np.random.default_rng(0)


def sample_weights(shape):
    return RNG.normal(0, 0.3, shape).astype(np.float32)


def build_config(**overrides):
    from transformers import GPT2Config

    return GPT2Config(**SIZES | {"bos_token_id": 1, "eos_token_id": 7} | overrides)


def save_model(name, model, logits, **options):
    model.save_pretrained(name, **options)
    for file in ("vocab.json", "merges.txt"):
        shutil.copy(file, name)
    np.save(name, np.asarray(logits, np.float32))


def save_tensorflow_models():
    import transformers

    def build_model(class_name, **overrides):
        model = getattr(transformers, class_name)(build_config(**overrides))
        model(IDS)
        model.set_weights([sample_weights(weight.shape) for weight in model.weights])
        return model

    model = build_model("TFGPT2LMHeadModel")
    model.generation_config.top_k = 11
    model.generation_config.do_sample = True
    save_model("lm", model, model(IDS).logits)
    save_model("sharded", model, model(IDS).logits, max_shard_size="32KB")

    model = build_model("TFGPT2LMHeadModel", activation_function="relu", n_inner=40, layer_norm_epsilon=0.01)
    save_model("unusual", model, model(IDS).logits)  # Keras numbers this second model's names
    model = build_model("TFGPT2Model")
    save_model("base", model, model(IDS).last_hidden_state.numpy() @ model.transformer.wte.embeddings.numpy().T)
    model = build_model("TFGPT2ForSequenceClassification", num_labels=3)
    save_model("classifier", model, model(IDS).logits)
    save_model("sharded-classifier", model, model(IDS).logits, max_shard_size="32KB")

    import tf_keras

    sequential = tf_keras.Sequential([tf_keras.layers.Dense(2, input_shape=[3])])
    sequential.compile("adam", "mse")
    sequential.save("other.h5")


def save_flax_models():
    import jax
    import transformers
    from flax import serialization

    jax.config.update("jax_disable_most_optimizations", True)  # compiling takes longer than running

    def build_model(class_name, **overrides):
        """Return the model, and its parameters. Flax would compile its own initializer for each shape."""
        model = getattr(transformers, class_name)(build_config(**overrides), _do_init=False)
        return model, jax.tree.map(lambda leaf: jax.numpy.asarray(sample_weights(leaf.shape)), model.params_shape_tree)

    model, params = build_model("FlaxGPT2LMHeadModel")
    logits = model(IDS, params=params).logits
    save_model("lm", model, logits, params=params)
    save_model("sharded", model, logits, params=params, max_shard_size="32KB")
    params = model.to_bf16(params)
    save_model("bfloat16", model, model(IDS, params=model.to_fp32(params)).logits, params=params)

    model, params = build_model("FlaxGPT2Model")
    logits = model(IDS, params=params).last_hidden_state @ params["wte"]["embedding"].T
    save_model("base", model, logits, params=params)
    model, params = build_model("FlaxGPT2LMHeadModel", tie_word_embeddings=False, activation_function="silu")
    logits = model(IDS, params=params).logits
    save_model("untied", model, logits, params=params)
    serialization.MAX_CHUNK_SIZE = 1000  # Flax chunks arrays of more than 1 GiB
    save_model("chunked", model, logits, params=params)


def save_keras_hub_models():
    import keras
    import keras_hub
    import tensorflow as tf

    def build_model(**options):
        backbone = keras_hub.models.GPT2Backbone(
            vocabulary_size=320,
            num_layers=3,
            num_heads=4,
            hidden_dim=24,
            intermediate_dim=40,
            max_sequence_length=16,
            dropout=0.25,
            **options,
        )
        backbone.set_weights([sample_weights(weight.shape) for weight in backbone.weights])
        return backbone

    def save_logits(name, task=None):
        task = task or keras_hub.models.GPT2CausalLM.from_preset(name, preprocessor=None)  # in float32
        np.save(name, keras.ops.convert_to_numpy(task({"token_ids": IDS, "padding_mask": np.ones_like(IDS)})))

    def save_token_ids(name):
        """Save the token ids that the tf.data pipeline produces, without the final EOS token."""
        preprocessor = keras_hub.models.GPT2CausalLMPreprocessor.from_preset(name)
        packed, _, _ = next(iter(tf.data.Dataset.from_tensors([TEXT]).map(preprocessor)))
        ids = np.asarray(packed["token_ids"])[np.asarray(packed["padding_mask"], bool)][:-1]
        Path(f"{name}.json").write_text(json.dumps(ids.tolist()))

    def build_tokenizer(**options):
        merges = Path("merges.txt").read_text(encoding="utf-8").splitlines()[1:]
        return keras_hub.models.GPT2Tokenizer("vocab.json", merges, **options)

    build_model().save_to_preset("backbone")
    build_tokenizer().save_to_preset("backbone")
    build_model().save_to_preset("sharded", max_shard_size=32_000 / 2**30)
    build_model(dtype="bfloat16").save_to_preset("bfloat16")

    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor(
        build_tokenizer(add_prefix_space=True), add_start_token=False
    )
    task = keras_hub.models.GPT2CausalLM(build_model(), preprocessor)
    task.save_to_preset("task")
    task.optimizer.build(task.trainable_variables)
    Path("training").mkdir()
    task.save_weights("training/epoch-3.weights.h5")
    save_logits("training", task)

    adapted = build_model()
    adapted.enable_lora(2)
    for weight in adapted.trainable_weights:
        weight.assign(sample_weights(weight.shape))
    adapted.save_to_preset("lora")
    adapted.save_lora_weights("adapter.lora.h5")
    for name in ("backbone", "sharded", "bfloat16", "task"):
        save_logits(name)
    save_logits("lora", keras_hub.models.GPT2CausalLM(adapted))
    for name in ("backbone", "task"):
        save_token_ids(name)

    gc.freeze()  # quantize() collects explicitly
    quantized = build_model()
    quantized.quantize("int8")
    quantized.save_to_preset("int8")
    keras_hub.models.BertBackbone(10, 1, 1, 4, 4).save_to_preset("bert")


def save_optimum_outputs():
    from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSequenceClassification
    from transformers import AutoTokenizer

    texts = ["the lazy dog", "a"]
    for directory in Path().iterdir():
        tokenizer = AutoTokenizer.from_pretrained(directory)
        ids = tokenizer(texts).input_ids
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(0)
        padding_side = "right" if directory.name == "classifier" else "left"  # a classifier's positions include padding
        batch = tokenizer.pad({"input_ids": ids}, padding_side=padding_side, return_tensors="pt")
        if directory.name == "classifier":
            outputs = ORTModelForSequenceClassification.from_pretrained(directory)(**batch).logits.tolist()
        else:
            model = ORTModelForCausalLM.from_pretrained(directory)
            generated = model.generate(**batch, max_new_tokens=8, do_sample=False, pad_token_id=0)
            outputs = [row[len(ids[0]) :] for row in generated.tolist()]
            (eos_token_id,) = model.generation_config.eos_token_id
            outputs = [row[: row.index(eos_token_id) + 1] if eos_token_id in row else row for row in outputs]
        (directory / "optimum.json").write_text(json.dumps({"ids": ids, "outputs": outputs}))


if __name__ == "__main__":
    gc.disable()  # each collection would traverse the millions of objects that the frameworks import
    handlers = {
        "tensorflow": save_tensorflow_models,
        "flax": save_flax_models,
        "keras_hub": save_keras_hub_models,
        "optimum": save_optimum_outputs,
    }
    handlers[sys.argv[1]]()
