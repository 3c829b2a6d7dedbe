"""Small random GPT-2s, built and saved by the reference libraries, independently of gpt2port."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

import peers

_TF_TO_HF_MODULES = {"ln_1": "ln_1", "ln_2": "ln_2", "attn/c_attn": "attn.c_attn", "attn/c_proj": "attn.c_proj"}
_TF_TO_HF_MODULES |= {"mlp/c_fc": "mlp.c_fc", "mlp/c_proj": "mlp.c_proj"}


def randomize_parameters(module, seed=0):
    """Randomize every parameter, including biases and norm weights, whose defaults would hide swapped tensors."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.normal_(std=0.25 if parameter.dim() > 1 else 0.6, generator=generator)
    return module.eval()


def save_bundle(prefix, variables):
    """Write `variables` to `prefix` with TensorFlow's SaveV2 op."""
    tf = peers.require_module("tensorflow")
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    values = [tf.convert_to_tensor(value) for value in variables.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=list(variables), shape_and_slices=[""] * len(values), tensors=values
    )


def write_checkpoint_pointer(directory, path):
    Path(directory, "checkpoint").write_text(f'model_checkpoint_path: "{path}"\n', encoding="utf-8")


def extract_logits(output):
    return (output.logits if hasattr(output, "logits") else output).detach().float().numpy()[0]


@dataclass
class TinyGPT2:
    seed: int = 0
    n_vocab: int = 101
    n_ctx: int = 16
    n_embd: int = 32
    n_head: int = 4
    n_layer: int = 2

    @property
    def hparams(self):
        return {key: getattr(self, key) for key in ("n_vocab", "n_ctx", "n_embd", "n_head", "n_layer")}

    @property
    def cfg(self):
        """The config dict of the book's classes."""
        sizes = {"vocab_size": self.n_vocab, "context_length": self.n_ctx, "emb_dim": self.n_embd}
        return {**sizes, "n_heads": self.n_head, "n_layers": self.n_layer, "drop_rate": 0.0, "qkv_bias": True}

    @property
    def ids(self):
        return torch.randint(self.n_vocab, (1, self.n_ctx), generator=torch.Generator().manual_seed(1))

    def build_hf_model(self, class_name="GPT2LMHeadModel", **overrides):
        transformers = peers.require_module("transformers")
        sizes = {"vocab_size": self.n_vocab, "n_positions": self.n_ctx, "n_embd": self.n_embd}
        sizes |= {"n_head": self.n_head, "n_layer": self.n_layer, "bos_token_id": None, "eos_token_id": None}
        return randomize_parameters(
            getattr(transformers, class_name)(transformers.GPT2Config(**sizes | overrides)), self.seed
        )

    def build_book_model(self, class_name="GPTModel", chapter="ch04", **overrides):
        """Build a model of the book. Its weights differ from the transformers model's, and its LM head is untied."""
        return randomize_parameters(
            getattr(peers.require_book_module(chapter), class_name)(self.cfg | overrides), self.seed
        )

    @cached_property
    def logits(self):
        """The logits that transformers computes for `ids`."""
        return extract_logits(self.build_hf_model()(self.ids))

    @cached_property
    def variables(self):
        """The transformers model's weights under OpenAI's names."""
        state = {
            name.removeprefix("transformer."): tensor.numpy()
            for name, tensor in self.build_hf_model().state_dict().items()
        }
        variables = {"model/wte": state["wte.weight"], "model/wpe": state["wpe.weight"]}
        layers = {f"model/h{n}/{a}": f"h.{n}.{b}" for n in range(self.n_layer) for a, b in _TF_TO_HF_MODULES.items()}
        for tf_name, hf_name in (layers | {"model/ln_f": "ln_f"}).items():
            weight = state[f"{hf_name}.weight"]
            variables |= {f"{tf_name}/g": weight} if "ln_" in tf_name else {f"{tf_name}/w": weight[None]}
            variables[f"{tf_name}/b"] = state[f"{hf_name}.bias"]
        return variables

    def build_nanogpt_state_dict(self, bias=True):
        """Return the transformers model's weights as a nanoGPT state dict."""
        state = self.build_hf_model().state_dict()
        transposed = {
            name: tensor.T.contiguous() if ".c_" in name and tensor.dim() == 2 else tensor
            for name, tensor in state.items()
        }
        return {name: tensor for name, tensor in transposed.items() if bias or not name.endswith(".bias")}

    def build_nanogpt_checkpoint(self, bias=True):
        """Return the dict that nanoGPT's train.py saves after torch.compile."""
        args = {"n_layer": self.n_layer, "n_head": self.n_head, "n_embd": self.n_embd, "block_size": self.n_ctx}
        return {
            "model": {f"_orig_mod.{name}": tensor for name, tensor in self.build_nanogpt_state_dict(bias).items()},
            "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": []},
            "model_args": args | {"bias": bias, "vocab_size": self.n_vocab, "dropout": 0.0},
            "iter_num": 2000,
            "best_val_loss": torch.tensor(3.1),
            "config": {"dataset": "openwebtext"},
        }

    def save_tf(self, directory, name="model.ckpt", variables=None):
        directory = Path(directory)
        save_bundle(directory / name, variables or self.variables)
        write_checkpoint_pointer(directory, name)
        (directory / "hparams.json").write_text(json.dumps(self.hparams))
        return directory

    def save_character_tokenizer(self, directory):
        """Write a character tokenizer into `directory`, since GGUF export requires a tokenizer."""
        characters = [chr(ord(" ") + index) for index in range(min(self.n_vocab, 95))]
        Path(directory, "characters.json").write_text(json.dumps(characters))
        return Path(directory)

    def save_hf(self, directory, **overrides):
        self.build_hf_model(**overrides).save_pretrained(directory)
        return Path(directory)

    def assert_same_logits(self, model, atol=2e-4):
        """Assert that `model` computes `self.logits` within `atol`."""
        np.testing.assert_allclose(extract_logits(model.eval()(self.ids)), self.logits, atol=atol)


def train_tokenizer(directory, size=300, special_tokens=("<|endoftext|>",)):
    """Train and save a byte-level BPE. Its special tokens come first, so its ids differ from its merge ranks."""
    text = ["the quick brown fox jumps over the lazy dog, and I am a fan of the idea", "模型权重 café naïve"] * 9
    trainer = peers.require_module("tokenizers").ByteLevelBPETokenizer()
    trainer.train_from_iterator(text, size, min_frequency=1, special_tokens=list(special_tokens), show_progress=False)
    Path(directory).mkdir(parents=True, exist_ok=True)
    trainer.save_model(str(directory))
    return trainer
