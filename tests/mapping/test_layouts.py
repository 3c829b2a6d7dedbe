"""Layouts against the programs that read and write them. tests/test_conformance.py has the checks common to all."""

import logging
import pickle
import struct
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from commands import run_cli
from expected_tensors import build_expected_tensors
from models import TinyGPT2, extract_logits, train_tokenizer

BOOK_CLASSES = {
    "gptmodel": ("GPTModel", "ch04"),
    "gptmodel-kv": ("GPTModel", "kv_cache.gpt2"),
    "gptmodel-fast": ("GPTModelFast", "ch04"),
}


@pytest.mark.parametrize("layout", BOOK_CLASSES)
def test_the_expected_tensors_compute_transformers_logits_in_the_books_classes(tiny, layout):
    model = tiny.build_book_model(*BOOK_CLASSES[layout])
    model.load_state_dict(build_expected_tensors(layout), strict=True)
    tiny.assert_same_logits(model)


@pytest.mark.parametrize("layout", BOOK_CLASSES)
def test_checkpoints_are_exchanged_with_the_books_classes(tf_directory, tiny, layout):
    model = tiny.build_book_model(*BOOK_CLASSES[layout])
    torch.save(model.state_dict(), "book.pth")
    assert gpt2port.inspect("book.pth").layout == layout
    np.testing.assert_allclose(
        extract_logits(gpt2port.load("book.pth", n_head=4, from_layout=layout)(tiny.ids)),
        extract_logits(model(tiny.ids)),
        atol=2e-4,
    )

    model.load_state_dict(torch.load(gpt2port.convert(tf_directory, to=layout).path), strict=True)
    tiny.assert_same_logits(model)


@pytest.mark.parametrize(
    "options", [{}, {"max_shard_size": "40KB"}, {"format": "pth"}, {"format": "pth", "max_shard_size": 40_000}]
)
def test_transformers_loads_the_output_directory_with_no_warning(options):
    transformers, tiny = peers.require_module("transformers"), TinyGPT2(n_vocab=300)
    trained_tokenizer = train_tokenizer(tiny.save_tf("source"))
    gpt2port.convert("source", "out", to="hf", **options)
    assert bool(list(Path("out").glob("*-of-*"))) == ("max_shard_size" in options)

    log_records, handler = [], logging.Handler(logging.WARNING)
    handler.emit = log_records.append
    logging.getLogger("transformers").addHandler(handler)
    try:
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", DeprecationWarning)  # raised by its dependencies, and hidden by default
            model = transformers.AutoModelForCausalLM.from_pretrained("out")
            tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    assert not log_records
    tiny.assert_same_logits(model)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert tokenizer.encode("the lazy 模型 fox") == trained_tokenizer.encode("the lazy 模型 fox").ids
    assert (
        len(tokenizer) == 300 and model.config.eos_token_id == tokenizer.eos_token_id == 0 and model.config.n_ctx == 16
    )


@pytest.mark.parametrize("shard_size", ["40KB", "5GB"])
def test_a_directory_that_transformers_saved_is_loaded(tiny, shard_size):
    tiny.build_hf_model().save_pretrained("hf", max_shard_size=shard_size)
    tiny.assert_same_logits(gpt2port.load("hf"))


def test_tensorflow_restores_the_output_into_a_graph_that_computes_the_same_logits(tiny):
    tf = peers.require_module("tensorflow").compat.v1
    run_cli("convert", tiny.save_hf("hf"), "--format", "tf", "-o", "out")
    length, hidden_size, head_count = tiny.n_ctx, tiny.n_embd, tiny.n_head

    def apply_norm(x, name):
        mean, variance = tf.nn.moments(x, [1], keepdims=True)
        weight, bias = (tf.get_variable(f"model/{name}/{part}", [hidden_size]) for part in "gb")
        return (x - mean) * tf.rsqrt(variance + 1e-5) * weight + bias

    def apply_linear(x, name, size):
        return x @ tf.get_variable(f"model/{name}/w", [1, x.shape[1], size])[0] + tf.get_variable(
            f"model/{name}/b", [size]
        )

    with tf.Graph().as_default(), tf.Session() as session:
        wte = tf.get_variable("model/wte", [tiny.n_vocab, hidden_size])
        x = tf.gather(wte, tiny.ids[0].numpy()) + tf.get_variable("model/wpe", [length, hidden_size])
        for h in ("h0", "h1"):
            qkv = tf.reshape(
                apply_linear(apply_norm(x, f"{h}/ln_1"), f"{h}/attn/c_attn", 3 * hidden_size),
                [length, 3, head_count, -1],
            )
            q, k, v = tf.unstack(qkv, axis=1)
            scores = tf.einsum("thd,shd->hts", q, k) * (hidden_size // head_count) ** -0.5 - 1e9 * (
                1 - np.tri(length, dtype="f4")
            )
            x += apply_linear(
                tf.reshape(tf.einsum("hts,shd->thd", tf.nn.softmax(scores), v), [length, hidden_size]),
                f"{h}/attn/c_proj",
                hidden_size,
            )
            hidden = apply_linear(apply_norm(x, f"{h}/ln_2"), f"{h}/mlp/c_fc", 4 * hidden_size)
            x += apply_linear(
                peers.require_module("tensorflow").nn.gelu(hidden, approximate=True), f"{h}/mlp/c_proj", hidden_size
            )
        logits = apply_norm(x, "ln_f") @ tf.transpose(wte)
        tf.train.Saver().restore(session, tf.train.latest_checkpoint("out"))
        np.testing.assert_allclose(session.run(logits), tiny.logits, atol=2e-4)


# nanoGPT, minGPT, build-nanogpt and llm.c are not packages. These tests pin what their own code reads and writes.


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


@pytest.mark.parametrize("bias", [True, False])
def test_a_nanogpt_checkpoint_has_what_its_sampler_reads(tiny, bias):
    source = tiny.build_nanogpt_checkpoint(bias)
    torch.save(source, "source.pt")
    run_cli("convert", "source.pt", "--to", "nanogpt", "-o", "out")
    output = torch.load("out/ckpt.pt")
    assert output["model_args"] == source["model_args"] and output["config"] == {}
    assert_same_state(output["model"], tiny.build_nanogpt_state_dict(bias))


def test_nanogpt_computes_exact_gelu(tiny):
    torch.save(tiny.build_nanogpt_checkpoint(), "ckpt.pt")
    expected = extract_logits(tiny.build_hf_model(activation_function="gelu")(tiny.ids))
    np.testing.assert_allclose(extract_logits(gpt2port.load("ckpt.pt")(tiny.ids)), expected, atol=2e-5)
    assert np.abs(expected - tiny.logits).max() > 1e-4


def test_a_mingpt_state_dict_has_its_masks(tf_directory, tiny):
    masks = {f"transformer.h.{n}.attn.bias": torch.ones(16, 16).tril().view(1, 1, 16, 16) for n in range(2)}
    assert_same_state(
        torch.load(gpt2port.convert(tf_directory, to="mingpt").path), tiny.build_nanogpt_state_dict() | masks
    )
    torch.save(tiny.build_nanogpt_state_dict() | masks, "source.pt")
    assert gpt2port.inspect("source.pt").layout == "mingpt"
    tiny.assert_same_logits(gpt2port.load("source.pt", n_head=4, from_layout="mingpt"), atol=2e-5)


class GPTConfig:
    """Pickled by build-nanogpt. Opening the file must not call this."""

    def __setstate__(self, state):
        raise pickle.UnpicklingError("the config's own code ran")


@pytest.mark.parametrize("is_zip", [True, False])
def test_build_nanogpts_pickled_config_is_read_without_running_it(tiny, is_zip):
    config = GPTConfig()
    vars(config).update(block_size=16, vocab_size=101, n_layer=2, n_head=4, n_embd=32)
    saved = {"model": tiny.build_nanogpt_state_dict(), "config": config, "step": 5000, "val_loss": 3.2}
    torch.save(saved, "model_05000.pt", _use_new_zipfile_serialization=is_zip)
    assert gpt2port.inspect("model_05000.pt").layout == "build-nanogpt"
    tiny.assert_same_logits(gpt2port.load("model_05000.pt"), atol=2e-5)


@pytest.mark.parametrize(("dtype", "version"), [(torch.float32, 3), (torch.bfloat16, 5)])
def test_an_llmc_file_is_its_header_and_its_tensors_in_its_order(tf_directory, tiny, dtype, version):
    state = {name.removeprefix("transformer."): tensor for name, tensor in tiny.build_nanogpt_state_dict().items()}
    modules = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"]
    order = [f"h.{n}.{module}.{kind}" for module in modules for kind in ("weight", "bias") for n in range(2)]
    tensors = [
        state["wte.weight"],
        torch.zeros(27, 32),
        *(state[n] for n in ["wpe.weight", *order, "ln_f.weight", "ln_f.bias"]),
    ]
    expected = struct.pack("<256i", 20240326, version, 16, 101, 2, 4, 32, 128, *[0] * 248)
    expected += b"".join(tensor.to(dtype).view(torch.uint8).numpy().tobytes() for tensor in tensors)
    assert gpt2port.convert(tf_directory, format="llmc", dtype=dtype).path.read_bytes() == expected
