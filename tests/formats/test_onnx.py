"""ONNX outputs, checked with ONNX Runtime and optimum against transformers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo
from assertions import assert_error, assert_has_note
from commands import flip_bit, flip_bit_in_tensor, run_cli, run_cli_expecting_error, snapshot_directory, spawn_cli
from models import TinyGPT2

IDS = np.array([[5, 9, 33, 2, 70, 41, 8], [0, 0, 0, 17, 64, 3, 90]])
ATTENTION_MASK = (IDS != 0).astype(np.int64)
POSITIONS = np.maximum(ATTENTION_MASK.cumsum(1) - 1, 0)


def create_session(path):
    peers.require_module("onnx").checker.check_model(str(path), full_check=True)
    return peers.require_module("onnxruntime").InferenceSession(path)


def compute_logits(model, **inputs):
    return model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits.detach().numpy()


def assert_decodes_like(path, model):
    """Run a prompt of five tokens and then two at once, in a batch that is padded on the left."""
    session, parts = create_session(path), []
    names = [f"past_key_values.{layer}.{kind}" for layer in range(2) for kind in ("key", "value")]
    cache = [np.zeros((2, 4, 0, 8), np.float32)] * 4
    for start, end in [(0, 5), (5, 7)]:
        feed = {"input_ids": IDS[:, start:end], "attention_mask": ATTENTION_MASK[:, :end]}
        feed |= {"position_ids": POSITIONS[:, start:end], **dict(zip(names, cache, strict=True))}
        logits, *cache = session.run(["logits", *(name.replace("past_key_values", "present") for name in names)], feed)
        parts.append(logits)
    actual = np.concatenate(parts, axis=1)
    expected = compute_logits(model, input_ids=IDS, attention_mask=ATTENTION_MASK, position_ids=POSITIONS)
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[ATTENTION_MASK == 1], expected[ATTENTION_MASK == 1], atol=2e-4)


@pytest.fixture
def source(tiny):
    peers.require_module("onnxruntime")
    return tiny.save_character_tokenizer(tiny.save_hf("source"))


@pytest.fixture
def external_data(monkeypatch):
    monkeypatch.setattr("gpt2port.formats.onnx.MAX_INLINE_BYTES", 1000)


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"activation_function": "gelu", "layer_norm_epsilon": 1e-2, "n_inner": 48},
        {"activation_function": "relu", "scale_attn_weights": False},
        {"activation_function": "silu", "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ],
    ids=str,
)
def test_graph_decodes_as_transformers_does(tiny, changes):
    report = gpt2port.convert(tiny.save_hf("source", **changes), "model.onnx")
    assert report.verified and "cached steps" in str(report)
    assert not any("config" in note for note in report.notes)
    assert_decodes_like("model.onnx", tiny.build_hf_model(**changes))


def test_lm_head_bias_is_added(tiny):
    model = tiny.build_hf_model(tie_word_embeddings=False)
    model.save_pretrained("source")
    state, bias = gpt2port.state_dict("source"), torch.linspace(-3, 3, tiny.n_vocab)
    torch.save(state | {"out_head.bias": bias}, "biased.pth")
    gpt2port.convert("biased.pth", "model.onnx", n_head=4, from_layout="gptmodel")
    model.lm_head.bias = torch.nn.Parameter(bias)
    assert_decodes_like("model.onnx", model)


def test_float16_halves_the_weights_and_computes_with_them_in_float32(tiny, source):
    gpt2port.convert(source, "model.onnx", dtype="float16")
    onnx = peers.require_module("onnx")
    assert {initializer.data_type for initializer in onnx.load("model.onnx").graph.initializer} == {
        onnx.TensorProto.FLOAT16
    }
    assert_decodes_like("model.onnx", tiny.build_hf_model().half().float())
    assert_error(
        run_cli_expecting_error("convert", source, "-o", "other.onnx", "--dtype", "bfloat16"),
        "invalid_option",
        "bfloat16",
    )


@pytest.mark.parametrize("kind", ["GPT2ForSequenceClassification", "GPT2ForTokenClassification"])
def test_classifier_scores_the_tokens_that_transformers_does(tiny, kind):
    model = tiny.build_hf_model(kind, num_labels=3, pad_token_id=0)
    model.save_pretrained("source")
    gpt2port.convert("source", "model.onnx")
    session, right_padded_ids = create_session("model.onnx"), IDS[:, ::-1].copy()
    for ids, mask in [
        (IDS, ATTENTION_MASK),
        (right_padded_ids, ATTENTION_MASK[:, ::-1].copy()),
        (right_padded_ids, np.ones_like(right_padded_ids)),  # only its id marks the padding
    ]:
        (actual,) = session.run(None, {"input_ids": ids, "attention_mask": mask})
        expected = compute_logits(model, input_ids=ids, attention_mask=mask)
        is_compared = mask == 1 if "Token" in kind else ...
        np.testing.assert_allclose(actual[is_compared], expected[is_compared], atol=2e-4)
    gpt2port.convert("model.onnx", "back", to="hf")
    assert json.loads(Path("back/config.json").read_text())["architectures"] == [kind]


def test_tied_embedding_is_stored_once_and_output_is_deterministic(tiny, source):
    data = gpt2port.convert(source, format="onnx", verify=False).path.read_bytes()
    assert data.count(tiny.variables["model/wte"].tobytes()) == 1
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules))"
    stdout, _ = spawn_cli("convert", source, "-o", "again.onnx", "--no-verify", setup_code=code).communicate()
    assert stdout.endswith("False\n")
    assert Path("again.onnx").read_bytes() == data


@pytest.mark.parametrize("output", [["-o", "out.onnx"], ["-o", "out", "--to", "onnx"]])
def test_output_opens_again_with_its_tokenizer(tiny, source, output):
    run_cli("convert", source, *output)
    tiny.assert_same_logits(gpt2port.load(output[1]))
    assert gpt2port.load_tokenizer(output[1]).encode("!A") == [1, 33]
    assert "ONNX Runtime" in run_cli("verify", output[1], "--against", source, "--prove").stdout


def test_directory_config_is_read_and_not_reused_for_a_single_file(source):
    gpt2port.convert(source, "out", to="onnx")
    Path("out/generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    gpt2port.convert("out", "back", to="hf")
    assert json.loads(Path("back/generation_config.json").read_text())["eos_token_id"] == [7, 9]
    assert_error(
        run_cli_expecting_error("convert", source, "-o", "out/onnx/model.onnx", "--force"),
        "destination_conflict",
        "config",
    )


def test_large_weights_become_external_data(tiny, source, external_data):
    assert_has_note(gpt2port.convert(source, "out", to="onnx").notes, "onnx_external_data", "onnx_data")
    assert_decodes_like("out/onnx/model.onnx", tiny.build_hf_model())
    assert json.loads(Path("out/config.json").read_text())["transformers.js_config"]["use_external_data_format"]
    tiny.assert_same_logits(gpt2port.load("out"))
    flip_bit_in_tensor("out/onnx/model.onnx_data", tiny.variables["model/wpe"])
    assert_error(run_cli_expecting_error("convert", "out", "-o", "x.pth"), "corrupt_file", "checksum")
    Path("out/onnx/model.onnx_data").unlink()
    assert_error(run_cli_expecting_error("inspect", "out"), "corrupt_file", "model.onnx_data")


def test_replacing_a_directory_removes_old_external_data(source, monkeypatch):
    Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr("gpt2port.formats.onnx.MAX_INLINE_BYTES", 1000)
        gpt2port.convert(
            TinyGPT2(seed=1).save_character_tokenizer(TinyGPT2(seed=1).save_hf("old")), "out", to="onnx", verify=False
        )
    assert_error(
        run_cli_expecting_error("convert", source, "--to", "onnx", "-o", "out"), "destination_conflict", "--force"
    )
    gpt2port.convert(source, "out", to="onnx", force=True)
    gpt2port.convert(source, "fresh", to="onnx", verify=False)
    assert snapshot_directory("out") == snapshot_directory("fresh")


def test_third_party_graph_is_rejected_and_does_not_shadow_a_model(source):
    onnx = peers.require_module("onnx")
    gpt2port.convert(source, "original.onnx", verify=False)
    Path("directory").mkdir()
    onnx.save(onnx.load("original.onnx"), "directory/model.onnx")
    assert_error(run_cli_expecting_error("inspect", "directory"), "unsupported_format", "model.onnx", "ONNX")
    assert_error(
        run_cli_expecting_error("convert", source, "--to", "onnx", "-o", "directory"),
        "destination_conflict",
        "model.onnx",
    )
    gpt2port.convert(source, "directory/weights.pth", verify=False)
    assert gpt2port.inspect("directory").layout == "gptmodel"


def test_corrupt_graph_is_detected(source):
    data = gpt2port.convert(source, "model.onnx", verify=False).path.read_bytes()
    flip_bit("model.onnx", data.index(b"Softmax"))
    assert_error(run_cli_expecting_error("inspect", "model.onnx"), "corrupt_file", "graph", "checksum")
    Path("model.onnx").write_bytes(data[:-9])
    assert_error(run_cli_expecting_error("inspect", "model.onnx"), "corrupt_file", "truncated")


@pytest.mark.parametrize(
    ("method", "faulty_method", "expected_text"),
    [
        ("add_activation", lambda self, x: self.add_op("Relu", x), "logits"),
        ("add_embedding", lambda self, table, ids: self.add_op("Gather", table, "input_ids"), "ONNX Runtime"),
        (  # it corrupts the KV cache, which a single forward pass does not use
            "add_kv_cache",
            lambda self, new_values, name, cached: (
                cached(self, new_values, name)
                and self.add_op("Concat", self.add_op("Neg", f"past_key_values.{name}"), new_values, axis=2)
            ),
            "cached steps",
        ),
    ],
)
def test_verification_catches_a_wrong_graph(source, monkeypatch, method, faulty_method, expected_text):
    builder = peers.require_module("gpt2port.formats.onnx.graph")._GraphBuilder
    original_methods = [builder.add_kv_cache] if method == "add_kv_cache" else []
    monkeypatch.setattr(builder, method, lambda *arguments: faulty_method(*arguments, *original_methods))
    assert_error(run_cli_expecting_error("convert", source, "-o", "model.onnx"), "verification_failed", expected_text)


def test_missing_runtime_is_reported_before_writing(source, monkeypatch):
    monkeypatch.setattr("gpt2port.verification.programs.is_installed", lambda program: False)
    assert_error(run_cli_expecting_error("convert", source, "-o", "model.onnx"), "missing_dependency", '".[onnx]"')
    run_cli("convert", source, "-o", "model.onnx", "--no-verify")


def test_optimum_loads_the_output_directories(monkeypatch):
    expected = {}
    for kind in ["bpe_pair", "bpe_added_tokens", "bpe_single_digits", "characters_list", "classifier"]:
        saved = tokenizer_zoo.save_tokenizer("bpe_pair" if kind == "classifier" else kind, "source")
        tiny, prompts = TinyGPT2(n_vocab=saved.size, n_ctx=64), [saved.encode(text) for text in ["the lazy dog", "a"]]
        expected[kind] = {"ids": prompts}
        if kind == "classifier":
            model = tiny.build_hf_model("GPT2ForSequenceClassification", num_labels=3, pad_token_id=0)
            expected[kind]["outputs"] = [compute_logits(model, input_ids=[ids])[0].round(2).tolist() for ids in prompts]
            monkeypatch.setattr("gpt2port.formats.onnx.MAX_INLINE_BYTES", 1000)
        else:
            model, options = tiny.build_hf_model(tie_word_embeddings=False), {"max_new_tokens": 8, "do_sample": False}
            model.generation_config.eos_token_id = [model.generate(torch.tensor(prompts[:1]), **options)[0, -4].item()]
            new_values = [model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist() for ids in prompts]
            expected[kind]["outputs"] = new_values
        model.save_pretrained("source")
        gpt2port.convert("source", kind, to="onnx")
        shutil.rmtree("source")
    peers.run_framework_script("optimum", Path.cwd())
    for kind, expected_result in expected.items():
        actual = json.loads(Path(kind, "optimum.json").read_text())
        assert actual["ids"] == expected_result["ids"]
        for actual_output, expected_output in zip(actual["outputs"], expected_result["outputs"], strict=True):
            np.testing.assert_allclose(actual_output, expected_output, atol=0.006)
