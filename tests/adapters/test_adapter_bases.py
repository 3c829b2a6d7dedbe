"""An adapter is merged into the weights that it was trained on, or rejected. PEFT's logits are the expected values."""

import json
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, expect_error
from commands import run_cli_expecting_error
from gpt2port.formats.conversion_metadata import ConversionMetadata
from models import TinyGPT2, extract_logits

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TINY = TinyGPT2(n_vocab=95)


def train_adapter(base, targets=("c_attn", "c_fc"), **config):
    """Return a PeftModel with random LoRA weights, and save it in `adapter`. `base` is a module or a directory."""
    peft = peers.require_module("peft")
    if not isinstance(base, torch.nn.Module):
        base = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained(base)
    torch.manual_seed(0)
    lora_config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=targets, init_lora_weights=False, **config)
    model = peft.get_peft_model(base, lora_config).eval()
    model.save_pretrained("adapter")
    return model


def save_base(**changes):
    return TINY.save_character_tokenizer(TINY.save_hf("base", **changes))


def convert_without_verify(source, output, **options):
    gpt2port.convert(source, output, verify=False, **options)
    return output


def assert_same_logits(expected_model, source, **options):
    actual = extract_logits(gpt2port.load(source, **options)(TINY.ids))
    np.testing.assert_allclose(actual, extract_logits(expected_model(TINY.ids)), atol=5e-4)


@pytest.mark.quick
def test_a_calibrated_base_is_rejected_after_any_further_conversion():
    train_adapter(save_base())
    bases = [convert_without_verify("base", "small.gguf", dtype="q8_0")]
    for output, layout in [("copy.pth", "gptmodel"), ("tf", "openai"), ("copy.bin", "llmc"), ("hf", "hf")]:
        bases.append(convert_without_verify(bases[-1], output, to=layout))
    gpt2port.save(gpt2port.load("small.gguf"), "saved.pth", verify=False)
    for base in [*bases, "saved.pth"]:
        assert_error(
            run_cli_expecting_error("convert", "adapter", "--base", base), "adapter_error", "q8_0", "calibrated"
        )

    model = train_adapter("hf")  # which names that directory
    assert_same_logits(model, "adapter")
    assert_same_logits(model, "adapter", base=Path("hf").absolute())
    train_adapter("base")
    base = convert_without_verify("base", "plain.gguf", dtype="q4", calibrate="none")
    assert_error(run_cli_expecting_error("convert", "adapter", "--base", base), "adapter_error", "q4")


@pytest.mark.parametrize("changes", [{"scale_attn_weights": False}, {"scale_attn_by_inverse_layer_idx": True}])
def test_a_query_rescaling_is_undone(changes):
    model = train_adapter(save_base(**changes), bias="all", use_dora=True)
    convert_without_verify("base", "base.gguf")
    assert_same_logits(model, "adapter", base="base.gguf")
    assert_same_logits(model, "adapter", base=convert_without_verify("base.gguf", "copy.pth"))


@pytest.mark.parametrize(("layout", "output"), [("openai", "tf"), ("llmc", "model.bin")])
def test_a_query_rescaling_in_a_sidecar_history_is_undone(layout, output):
    model = train_adapter(save_base(scale_attn_by_inverse_layer_idx=True))
    assert_same_logits(model, "adapter", base=convert_without_verify("base", output, to=layout))


@pytest.mark.parametrize("noise_std", [0, 0.05])
def test_a_base_that_peft_merged_the_adapter_into_is_rejected_and_another_fine_tune_is_not(noise_std):
    def save_fine_tune(model, directory):
        for parameter in model.parameters():
            parameter.data += noise_std * torch.randn_like(parameter)
        model.save_pretrained(directory)

    save_fine_tune(train_adapter(save_base()).merge_and_unload(), "merged")
    with expect_error("adapter_error", "merged", "from_layout"):
        gpt2port.load("adapter", base="merged")

    save_fine_tune(train_adapter("base").unload(), "other")
    for base, options in [("other", {}), ("merged", {"from_layout": "hf"})]:
        base_model = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained(base)
        expected_model = peers.require_module("peft").PeftModel.from_pretrained(base_model, "adapter")
        assert_same_logits(expected_model, "adapter", base=base, **options)


def test_a_rewritten_base_that_transformers_loads_needs_the_adapter_to_name_it():
    convert_without_verify(save_base(scale_attn_weights=False), "base.gguf")
    convert_without_verify("base.gguf", "rewritten", to="hf")
    model = train_adapter("rewritten")
    Path("rewritten").rename("moved")
    assert_error(
        run_cli_expecting_error("convert", "adapter", "--base", "moved"),
        "adapter_error",
        "base_model_name_or_path",
        "rescale_queries",
    )
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "moved"}))
    assert_same_logits(model, "adapter", base="moved")


def test_a_state_dict_does_not_take_the_config_of_a_rewritten_base():
    model = train_adapter(save_base(scale_attn_weights=False), ["c_fc"])
    torch.save(model.state_dict(), "model.pt")
    base = convert_without_verify("base", "base.gguf")
    assert_error(
        run_cli_expecting_error("convert", "model.pt", "--lora-scale", 1, "--base", base),
        "adapter_error",
        "rescale_queries",
    )


def test_a_folded_head_bias_matters_only_to_an_adapter_of_the_head():
    def build_original():
        model = TINY.build_book_model()
        torch.manual_seed(0)
        model.out_head = torch.nn.Linear(TINY.n_embd, TINY.n_vocab)
        return model

    gpt2port.save(build_original(), "folded", to="hf", verify=False)
    train_adapter(build_original(), ["out_head"])
    assert_error(run_cli_expecting_error("convert", "adapter", "--base", "folded"), "adapter_error", "fold_head_bias")
    assert_same_logits(train_adapter(build_original(), ["W_key"]), "adapter", base="folded")

    model = train_adapter("folded", ["lm_head"])  # transformers cannot have loaded the original
    assert_same_logits(model, "adapter", base=Path("folded").rename("moved"))


def test_a_relu_base_in_gguf_is_the_original():
    model = train_adapter(save_base(activation_function="relu"))
    assert_same_logits(model, "adapter", base=convert_without_verify("base", "base.gguf"))


def test_a_base_whose_norms_transformer_lens_folded_is_rejected():
    train_adapter(save_base())
    state = gpt2port.state_dict("base", layout="transformer-lens")
    without_norms = {name: tensor for name, tensor in state.items() if "ln" not in name}
    torch.save({"model": without_norms, "config": {"normalization_type": "LNPre", "act_fn": "gelu_new"}}, "folded.pt")
    assert_error(
        run_cli_expecting_error("convert", "adapter", "--base", "folded.pt", "--from", "transformer-lens"),
        "adapter_error",
        "fold_norms",
    )


def test_a_query_rescaling_is_not_undone_if_the_adapter_may_be_newer():
    convert_without_verify(save_base(scale_attn_weights=False), "first.gguf")
    model = train_adapter(convert_without_verify("first.gguf", "rewritten", to="hf"))
    convert_without_verify("rewritten", "second.gguf")
    assert_same_logits(model, "adapter", base="first.gguf")  # it equals the configured base
    with expect_error("adapter_error", Path("rewritten/model.safetensors"), "rescale_queries"):
        gpt2port.load("adapter", base="base")

    Path("rewritten").rename("moved")
    gpt2port.save(gpt2port.load("first.gguf"), "saved.pth", verify=False)
    for base in ("second.gguf", "saved.pth"):
        assert_error(run_cli_expecting_error("convert", "adapter", "--base", base), "adapter_error", "rescale_queries")


def test_save_keeps_the_history_after_load_into_and_from_pretrained():
    train_adapter(save_base(scale_attn_weights=False))
    gpt2port.load_into(model := TINY.build_hf_model(), "base")
    gpt2port.save(model, "first", to="hf", verify=False)
    model = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("first")
    gpt2port.save(model, "second", to="hf", verify=False)
    for base in ("first", "second"):
        assert_error(run_cli_expecting_error("convert", "adapter", "--base", base), "adapter_error", "rescale_queries")


def test_an_adapter_is_merged_once_and_another_may_follow():
    gpt2port.save(train_adapter(save_base(), ["c_attn", "wpe"]), "saved.pth", verify=False)
    convert_without_verify(convert_without_verify("adapter", "merged", to="hf"), "copy.pth")
    Path("base").rename("moved")  # so that only the history shows it
    for base in ("copy.pth", "saved.pth"):
        assert_error(run_cli_expecting_error("convert", "adapter", "--base", base), "adapter_error", base, "--base")
    assert_same_logits(train_adapter("merged", ["c_proj"]), "adapter", base="copy.pth")


def test_load_into_rejects_a_quantized_base_for_trained_lora_weights():
    model = train_adapter(save_base())
    with expect_error("adapter_error", "small.gguf", "q8_0"):
        gpt2port.load_into(model, convert_without_verify("base", "small.gguf", dtype="q8_0", calibrate="none"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.zeros_(parameter)
    gpt2port.load_into(model, "small.gguf")
    assert_same_logits(model, "small.gguf")


def convert_as_version_1(source, output, **options):
    """Write `output` with metadata that lists no operations, as version 1 has."""

    def dump_version_1(record):
        document = json.loads(dump_record(record))
        document = {key: value for key, value in document.items() if key not in ("history", "crc")} | {"version": 1}
        return json.dumps(document | {"crc": f"{zlib.crc32(json.dumps(document, sort_keys=True).encode()):08x}"})

    dump_record = ConversionMetadata.dumps
    with mock.patch.object(ConversionMetadata, "dumps", dump_version_1):
        return convert_without_verify(source, output, **options)


@pytest.mark.quick
def test_a_version_1_base_is_compared_with_the_configured_base():
    model = train_adapter(save_base(scale_attn_weights=False))
    assert_same_logits(model, "adapter", base=convert_as_version_1("base", "same", to="hf"))
    convert_as_version_1("base", "rewritten.gguf")
    convert_as_version_1(
        convert_without_verify("base", "small.gguf", dtype="q8_0", calibrate="none"), "dequantized.pth"
    )
    for base in ("rewritten.gguf", "dequantized.pth", convert_without_verify("rewritten.gguf", "copy.pth")):
        assert_error(
            run_cli_expecting_error("convert", "adapter", "--base", base),
            "adapter_error",
            Path("base/model.safetensors"),
            "version 1",
        )

    Path("base").rename("moved")
    assert_error(run_cli_expecting_error("convert", "adapter", "--base", "same"), "adapter_error", "--from hf")
    assert_same_logits(model, "adapter", base="same", from_layout="hf")


def test_a_configured_version_1_base_takes_only_an_equal_substitute():
    convert_without_verify(save_base(scale_attn_weights=False), "base.gguf")
    model = train_adapter(convert_as_version_1("base.gguf", "rewritten", to="hf"))
    assert_same_logits(model, "adapter")
    assert_same_logits(model, "adapter", base=convert_without_verify("rewritten", "copy.pth"))
    assert_error(run_cli_expecting_error("convert", "adapter", "--base", "base"), "adapter_error", "version 1")


def test_a_state_dict_does_not_take_the_config_of_a_rewritten_version_1_base():
    torch.save(train_adapter(save_base(scale_attn_weights=False), ["c_fc"]).state_dict(), "model.pt")
    base = convert_as_version_1("base", "base.gguf")
    assert_error(
        run_cli_expecting_error("convert", "model.pt", "--lora-scale", 1, "--base", base),
        "adapter_error",
        base,
        "c_attn",
    )


@pytest.mark.quick
@pytest.mark.parametrize("convert", [convert_without_verify, convert_as_version_1])
def test_a_configured_directory_that_was_overwritten_with_rewritten_weights_is_rejected(convert):
    model = train_adapter(save_base(scale_attn_weights=False))
    convert_without_verify("base", "original", to="hf")
    convert(convert_without_verify("base", "base.gguf"), "base", to="hf", force=True)
    for arguments in ([], ["--base", "base"]):
        assert_error(
            run_cli_expecting_error("convert", "adapter", *arguments),
            "adapter_error",
            "adapter_config.json",
        )
    convert_without_verify("original", "base", to="hf", force=True)
    assert_same_logits(model, "adapter")


@pytest.mark.parametrize(
    ("changes", "value"),
    [
        ({"n_head": 2}, "n_head=4"),
        ({"scale_attn_by_inverse_layer_idx": True}, "attention_scales="),
        ({"activation_function": "relu"}, "activation="),
        ({"layer_norm_epsilon": 0.1}, "epsilon="),
    ],
)
def test_a_base_with_other_hyperparameters_than_the_configured_one_is_rejected(changes, value):
    train_adapter(save_base())
    TINY.save_hf("other", **changes)
    with expect_error("adapter_error", Path("base/model.safetensors"), value, 'from_layout="hf"'):
        gpt2port.load("adapter", base="other")
    model = peers.require_module("peft").PeftModel.from_pretrained(TINY.build_hf_model(**changes), "adapter")
    assert_same_logits(model, "adapter", base="other", from_layout="hf")


def test_a_rewritten_or_unrelated_base_without_a_history_is_rejected():
    train_adapter(save_base(scale_attn_weights=False))
    TinyGPT2(n_vocab=95, seed=5).save_hf("unrelated", scale_attn_weights=False)
    convert_without_verify("base", "model.bin", to="llmc")
    Path("model.bin.settings.json").unlink()  # as before metadata version 2
    for base in ("unrelated", "model.bin"):
        with expect_error("adapter_error", base, Path("base/model.safetensors")):
            gpt2port.load("adapter", base=base)


def test_the_history_in_a_config_outlasts_save_pretrained():
    train_adapter(save_base())
    step = {"operation": "quantize", "source_layout": "hf", "dtype": "q8_0", "calibrated": False, "source_digest": None}
    TINY.build_hf_model(**{"gpt2port.history": [step]}).save_pretrained("resaved")
    Path("base").rename("moved")
    with expect_error("adapter_error", "resaved", "q8_0"):
        gpt2port.load("adapter", base="resaved")


def test_a_base_whose_attention_scale_load_into_may_have_folded_is_rejected():
    gpt2port.load_into(model := TINY.build_book_model(), save_base(scale_attn_by_inverse_layer_idx=True))
    train_adapter(model, ["W_query"])
    with expect_error("adapter_error", "gptmodel", "from_layout="):
        gpt2port.load("adapter", base="base")
