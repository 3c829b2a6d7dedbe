"""Convert without gpt2port: TensorFlow reads the checkpoint, the book's code fills its class, and torch saves it.

python benchmarks/by_hand.py DIRECTORY OUTPUT
"""

import json
import sys
from pathlib import Path

import torch
from llms_from_scratch.ch04 import GPTModel
from llms_from_scratch.ch05 import load_gpt2_params_from_tf_ckpt, load_weights_into_gpt

from gpt2port.formats.bundle.tensorflow_import import import_tensorflow

tf = import_tensorflow()  # a plain import fails with NumPy 2.6
directory, output = sys.argv[1:]
hparams = json.loads(Path(directory, "hparams.json").read_text())
config = {
    "vocab_size": hparams["n_vocab"],
    "context_length": hparams["n_ctx"],
    "emb_dim": hparams["n_embd"],
    "n_heads": hparams["n_head"],
    "n_layers": hparams["n_layer"],
    "drop_rate": 0.1,
    "qkv_bias": True,
}
model = GPTModel(config)
load_weights_into_gpt(model, load_gpt2_params_from_tf_ckpt(tf.train.latest_checkpoint(directory), hparams))
torch.save(model.state_dict(), output)
