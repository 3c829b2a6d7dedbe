"""The tensors that each layout's program expects for `TINY`, built from transformers' weights without any table."""

import functools
import math

import gguf
import torch

from models import TinyGPT2

TINY = TinyGPT2()
LAYER_MODULES = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]  # in transformers
CLASSIFIER_WEIGHT = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
CLASSIFIER_BIAS = torch.zeros(3)  # a nonzero one would not fit GPT2ForSequenceClassification

build_nanogpt = functools.cache(TINY.build_nanogpt_state_dict)  # transformers' names, with matrices as [out, in]


@functools.cache
def build_hf():
    return {name: tensor for name, tensor in TINY.build_hf_model().state_dict().items() if name != "lm_head.weight"}


def replace_substrings(tensors, replacements):
    for old, new in replacements.items():
        tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
    return tensors


def build_gptmodel_fast():
    names = {"transformer.h.": "trf_blocks.", "transformer.": "", "wte": "tok_emb", "wpe": "pos_emb"}
    names |= {"ln_f": "final_norm", "lm_head": "out_head"}
    modules = ["norm1", "att.qkv", "att.proj", "norm2", "ff.layers.0", "ff.layers.2"]
    return replace_substrings(build_nanogpt(), names | dict(zip(LAYER_MODULES, modules, strict=True)))


def build_gptmodel_kv():
    state = {}
    for name, tensor in build_gptmodel_fast().items():
        if ".qkv." in name:
            parts = [name.replace("qkv", part) for part in ("W_query", "W_key", "W_value")]
            state |= dict(zip(parts, tensor.chunk(3), strict=True))
        elif "norm" in name:
            state[name.replace("weight", "scale").replace("bias", "shift")] = tensor
        else:
            state[name.replace(".proj.", ".out_proj.")] = tensor
    return state


def build_gptmodel():
    return build_gptmodel_kv() | {f"trf_blocks.{n}.att.mask": torch.ones(16, 16).triu(1) for n in range(2)}


def build_mingpt():
    return build_nanogpt() | {f"transformer.h.{n}.attn.bias": torch.ones(1, 1, 16, 16).tril() for n in range(2)}


def build_transformer_lens():
    source = replace_substrings(build_hf(), {"transformer.": ""})
    state = {"embed.W_E": source["wte.weight"], "pos_embed.W_pos": source["wpe.weight"]}
    state |= {"ln_final.w": source["ln_f.weight"], "ln_final.b": source["ln_f.bias"]}
    state |= {"unembed.W_U": source["wte.weight"].T, "unembed.b_U": torch.zeros(TINY.n_vocab)}
    weight_names = ["ln1.w", "qkv", "attn.W_O", "ln2.w", "mlp.W_in", "mlp.W_out"]
    bias_names = ["ln1.b", "qkv_bias", "attn.b_O", "ln2.b", "mlp.b_in", "mlp.b_out"]
    for n in range(TINY.n_layer):
        block = {"attn.mask": torch.ones(16, 16).tril(), "attn.IGNORE": torch.tensor(-math.inf)}
        for module, weight, bias in zip(LAYER_MODULES, weight_names, bias_names, strict=True):
            block |= {weight: source[f"h.{n}.{module}.weight"], bias: source[f"h.{n}.{module}.bias"]}
        weights, biases = block.pop("qkv").view(32, 3, 4, 8).permute(1, 2, 0, 3), block.pop("qkv_bias").view(3, 4, 8)
        for part, weight, bias in zip("QKV", weights, biases, strict=True):
            block |= {f"attn.W_{part}": weight, f"attn.b_{part}": bias}
        block["attn.W_O"] = block["attn.W_O"].view(4, 8, 32)
        state |= {f"blocks.{n}.{name}": tensor for name, tensor in block.items()}
    return state


def build_gguf():
    """The names come from llama.cpp's own package."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, TINY.n_layer)
    state = {name: tensor for name, tensor in build_nanogpt().items() if name != "lm_head.weight"}
    return {names.get_name(name, (".weight", ".bias")): tensor for name, tensor in state.items()}


def build_llmc():
    """In file order, under the field names of llm.c's struct."""
    source = replace_substrings(build_nanogpt(), {"transformer.": ""})
    state = {"wte": source["wte.weight"], "wpe": source["wpe.weight"]}
    for module, field in zip(LAYER_MODULES, ["ln1", "qkv", "attproj", "ln2", "fc", "fcproj"], strict=True):
        for kind in ("weight", "bias"):
            state |= {f"{field}{kind[0]}.{n}": source[f"h.{n}.{module}.{kind}"] for n in range(TINY.n_layer)}
    return state | {"lnfw": source["ln_f.weight"], "lnfb": source["ln_f.bias"]}


def build_onnx():
    """The names are gpt2port's own. tests/formats/test_onnx.py runs the graph that uses them."""
    names = {"transformer.": "", "wte": "tokens", "wpe": "positions", "ln_f": "norm", "h.": "layers."}
    modules = ["attention.norm", "attention.qkv", "attention.out", "mlp.norm", "mlp.up", "mlp.down"]
    return replace_substrings(build_hf(), names | dict(zip(LAYER_MODULES, modules, strict=True)))


def build_hf_flax():
    state = {}
    for name, tensor in build_hf().items():
        kind = "scale" if "ln_" in name else "kernel" if ".c_" in name else "embedding"
        name = name.replace("weight", kind).replace(".", "/")
        state[name] = tensor.T if name.endswith("kernel") else tensor
    return state


def build_hf_tf():
    state = {}
    for name, tensor in build_hf().items():
        name = name.replace(".", "/").replace("/h/", "/h_._")
        if "ln_" in name:
            state[name.replace("weight", "gamma").replace("bias", "beta")] = tensor
        elif "/c_" in name:
            state[name] = torch.atleast_2d(tensor)
        else:
            state[name.replace("weight", "embeddings")] = tensor
    return state


def build_keras_hub():
    state = {}
    for name, tensor in build_hf().items():
        if ".c_attn." in name:
            for part, values in zip(["query", "key", "value"], tensor.chunk(3, -1), strict=True):
                state[name.replace("c_attn", f"{part}_dense")] = values.unflatten(-1, (4, 8))
        else:
            state[name] = tensor.view(4, 8, 32) if name.endswith("attn.c_proj.weight") else tensor
    names = {"transformer.h.": "layers/transformer_decoder_", "transformer.": "layers/", "ln_f": "layer_normalization"}
    names |= {"wte": "reversible_embedding", "wpe": "position_embedding", "ln_1": "self_attention_layer_norm"}
    names |= {"ln_2": "feedforward_layer_norm", "mlp.c_fc": "feedforward_intermediate_dense"}
    names |= {"mlp.c_proj": "feedforward_output_dense", "c_proj": "output_dense", "attn": "self_attention_layer"}
    return replace_substrings(state, names | {"weight": "vars/0", "bias": "vars/1", ".": "/"})


def build_classifier(module):
    return {f"{module}.weight": CLASSIFIER_WEIGHT, f"{module}.bias": CLASSIFIER_BIAS}


BUILDERS = {
    "openai": lambda: {name: torch.from_numpy(array) for name, array in TINY.variables.items()},
    "gptmodel": build_gptmodel,
    "gptmodel-kv": build_gptmodel_kv,
    "gptmodel-fast": build_gptmodel_fast,
    "hf": build_hf,
    "hf-classifier": lambda: build_hf() | {"score.weight": CLASSIFIER_WEIGHT},
    "hf-token-classifier": lambda: build_hf() | build_classifier("classifier"),
    "hf-flax": build_hf_flax,
    "hf-tf": build_hf_tf,
    "keras-hub": build_keras_hub,
    "nanogpt": build_nanogpt,
    "build-nanogpt": build_nanogpt,
    "mingpt": build_mingpt,
    "transformer-lens": build_transformer_lens,
    "gguf": build_gguf,
    "ollama": build_gguf,
    "llmc": build_llmc,
    "onnx": build_onnx,
    "onnx-classifier": lambda: build_onnx() | build_classifier("score"),
    "onnx-token-classifier": lambda: build_onnx() | build_classifier("classifier"),
}


def build_expected_tensors(layout):
    assert layout in BUILDERS, f"add the tensors that {layout}'s program expects to tests/expected_tensors.py"
    return BUILDERS[layout]()
