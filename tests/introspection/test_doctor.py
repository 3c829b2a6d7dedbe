"""doctor reports the module and the code of each injected fault, and finds none in a correct class."""

import json
from pathlib import Path

import pytest
import torch

import classes
import gpt2port
import peers
from assertions import assert_contains_values, assert_error, assert_has_note, expect_error
from classes import Textbook, take_snapshot
from commands import run_cli, run_cli_expecting_error
from models import TinyGPT2

FAULTS = {
    "no mask": ("blocks.0.attention", "no_causal_mask"),
    "no scale": ("blocks.0.attention", "no_attention_scale"),
    "scaled by width": ("blocks.0.attention", "wrong_attention_scale"),
    "custom scale": ("blocks.0.attention", "wrong_attention_scale"),
    "half the heads": ("blocks.0.attention", "wrong_head_count"),
    "relu": ("blocks.0.mlp", "activation_relu"),
    "exact gelu": ("blocks.0.mlp", "activation_exact_gelu"),
    "unbiased": ("blocks.0.attention_norm", "unbiased_variance"),
    "small epsilon": ("blocks.0.attention_norm", "wrong_epsilon"),
    "custom epsilon": ("blocks.0.attention_norm", "wrong_epsilon"),
    "std": ("blocks.0.attention_norm", "epsilon_outside_sqrt"),
    "no attention residual": ("blocks.0", "no_residual"),
    "no feed-forward residual": ("blocks.0", "no_residual"),
    "normed residual": ("blocks.0", "residual_after_norm"),
    "post-norm": ("blocks.0", "post_norm"),
    "no final norm": ("", "no_final_norm"),
    "no positions": ("", "no_position_embedding"),
    "scaled embedding": ("token_embedding", "scaled_embedding"),
    "softmax": ("out", "softmax_output"),
    "dropout": ("blocks.0.attention", "dropout_in_eval_mode"),
    "own dropout": ("blocks.0.mlp", "dropout_in_eval_mode"),
    "mixed batch": ("", "batch_leakage"),
    "no merge transpose": ("blocks.0.attention", "heads_merged_without_transpose"),
    "no split transpose": ("blocks.0.attention", "heads_split_without_transpose"),
    "rotary": ("blocks.0.attention", "rotary_positions"),
    "shifted": ("token_embedding", "shifted_input"),
    "sinusoids": ("", "sinusoidal_positions"),
    "scaled positions": ("position_embedding", "scaled_positions"),
    "scaled logits": ("out", "scaled_logits"),
    "silu": ("blocks.0.mlp", "activation_silu"),
    "sigmoid gelu": ("blocks.0.mlp", "activation_sigmoid_gelu"),
    "rms": ("blocks.0.attention_norm", "rms_norm"),
    "weight plus one": ("blocks.0.attention_norm", "norm_weight_plus_one"),
    "tanh on embedding": ("token_embedding", "unknown_cause"),
    "capped scores": ("blocks.0.attention", "unknown_cause"),
    "halved residual": ("blocks.0", "unknown_cause"),
    "softsign": ("blocks.0.mlp", "unknown_cause"),
}
MEASURED_VALUES = {
    "custom scale": "1.7.",
    "custom epsilon": "0.00037,",
    "scaled positions": "0.3",
    "scaled logits": "0.25",
}
SIZES_124M = TinyGPT2(0, 50257, 32, 768, 12, 12)


@pytest.fixture(scope="module")
def tiny():
    """The comparison covers every id, so a small vocabulary saves forward passes."""
    return TinyGPT2(n_vocab=28)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    return tiny.save_hf(tmp_path_factory.mktemp("source"))


def get_findings(diagnosis):
    return [(finding.module, finding.code) for finding in diagnosis.findings]


def build_on_meta(*faults, **options):
    with torch.device("meta"):
        model = Textbook(SIZES_124M, *faults, **options)
    for block in model.blocks:
        block.attention.future_mask = torch.ones(32, 32).triu(1).bool()
    return model


@pytest.mark.parametrize("build_model", [*classes.ALL_CLASSES, TinyGPT2.build_book_model, TinyGPT2.build_hf_model])
def test_a_correct_class_is_correct_and_unchanged(tiny, source, build_model):
    model = build_model(tiny).train()
    before = take_snapshot(model)
    diagnosis = gpt2port.doctor(model, source)
    assert diagnosis.ok and diagnosis.code is None
    assert_has_note(diagnosis.notes, "training_mode", ".eval()")
    assert take_snapshot(model) == before


@pytest.mark.parametrize("fault", FAULTS)
def test_reports_each_fault_and_nothing_else(tiny, source, fault):
    if fault in ("small epsilon", "std"):  # these move the logits only where the variance is small
        small = tiny.build_hf_model()
        for table in (small.transformer.wte, small.transformer.wpe):
            table.weight.data *= 0.02
        small.save_pretrained(source := "small")
    diagnosis = gpt2port.doctor(Textbook(tiny, fault), source)
    assert not diagnosis.ok and get_findings(diagnosis) == [FAULTS[fault]] == [(diagnosis.place, diagnosis.code)]
    assert_contains_values(str(diagnosis), diagnosis.place, diagnosis.cause, MEASURED_VALUES.get(fault, ""))


@pytest.mark.parametrize("fault", ["no mask", "relu", "no attention residual", "softsign"])
def test_finds_a_fault_in_one_late_layer(fault):
    size = TinyGPT2(n_vocab=28, n_embd=16, n_layer=4)
    module, code = FAULTS[fault]
    diagnosis = gpt2port.doctor(Textbook(size, fault, only_layer=2), size.save_hf("source"))
    assert get_findings(diagnosis) == [(module.replace("0", "2"), code)] and diagnosis.findings[0].places <= 2


@pytest.mark.quick
@pytest.mark.parametrize(
    "faults",
    [
        ("no positions", "unbiased", "half the heads", "no mask", "no scale", "exact gelu", "no final norm"),
        ("dropout", "small epsilon", "custom scale", "no attention residual", "relu"),
        ("shifted", "scaled embedding", "sinusoids", "no split transpose", "no merge transpose", "silu"),
        ("tanh on embedding", "unbiased", "no mask", "relu"),
        ("capped scores", "relu", "no final norm"),
        ("capped scores", "softsign", "scaled logits"),
        ("no scale", "halved residual", "relu"),
    ],
)
def test_one_fault_does_not_mask_a_later_one(tiny, source, faults):
    assert get_findings(gpt2port.doctor(Textbook(tiny, *faults), source)) == [FAULTS[fault] for fault in faults]


def test_an_unknown_norm_masks_no_later_fault(tiny, source):
    findings = gpt2port.doctor(Textbook(tiny, "l1 norm", "no scale", "relu"), source).findings
    assert [finding.code for finding in findings if finding.is_explained] == ["no_attention_scale", "activation_relu"]
    assert [finding.module for finding in findings if not finding.is_explained] == [
        "blocks.0.attention_norm",
        "blocks.0.mlp_norm",
        "final_norm",
    ]


def test_the_smallest_faults_on_the_real_model(real_124m):
    faults = ("unbiased", "small epsilon", "exact gelu")
    assert get_findings(gpt2port.doctor(build_on_meta(*faults), "124M")) == [FAULTS[fault] for fault in faults]


def test_faults_in_the_books_class(tiny, source):
    no_norm, no_mask = tiny.build_book_model(), tiny.build_book_model()
    no_norm.final_norm.forward = lambda x: x
    no_mask.trf_blocks[1].att.mask.zero_()
    assert get_findings(gpt2port.doctor(no_norm, source)) == [("final_norm", "no_final_norm")]
    assert get_findings(gpt2port.doctor(no_mask, source)) == [("trf_blocks.1.att", "no_causal_mask")]
    fast = peers.require_book_module().GPTModelFast(tiny.cfg | {"drop_rate": 0.1})
    fast.trf_blocks[1].att.train = lambda mode: None
    assert get_findings(gpt2port.doctor(fast, source)) == [("trf_blocks.1.att", "dropout_in_eval_mode")]


def test_faults_in_transformer_encoder_layer(tiny, source):
    def get_codes(**changes):
        return [code for _, code in get_findings(gpt2port.doctor(classes.Encoder(tiny, **changes), source))]

    assert get_codes(norm_first=False, activation="relu") == ["post_norm", "activation_relu"]
    assert get_codes(activation="gelu") == ["activation_exact_gelu"]
    assert get_codes(activation=torch.nn.GELU("tanh")) == ["fused_exact_gelu"]  # on its fused path only


def test_a_fault_that_only_a_longer_text_shows(tiny, source):
    model = tiny.build_book_model()
    model.trf_blocks[1].att.mask[12:, :3] = 1
    assert get_findings(gpt2port.doctor(model, source)) == [("trf_blocks.1.att", "unknown_cause")]


def test_doctor_and_load_into_agree_on_a_window_near_the_end_of_the_context():
    size = TinyGPT2(n_ctx=1100, n_embd=8, n_head=1, n_layer=1)
    model, source = size.build_book_model(), size.save_hf("source")
    model.trf_blocks[0].att.mask += torch.ones(1100, 1100).tril(-1050)
    (finding,) = gpt2port.doctor(model, source).findings
    assert finding.module == "trf_blocks.0.att" and "1050" in finding.advice
    with expect_error("unsupported_model", finding):
        gpt2port.load_into(model, source)


def test_a_late_fault_that_only_the_trained_weights_trigger():
    size = TinyGPT2(n_ctx=40, n_layer=1)
    trained, model = size.build_hf_model(), size.build_book_model()
    trained.transformer.wpe.weight.data[30, :2] = torch.tensor([500, 200])
    trained.save_pretrained("source")
    model.trf_blocks.register_forward_pre_hook(lambda module, inputs: inputs[0].clamp(max=20))
    (finding,) = gpt2port.doctor(model, "source").findings
    assert finding.code == "unknown_cause"
    assert_contains_values(finding.advice, 40, 30)


def test_a_device_mismatch_is_reported(tiny, source):
    classes.get_lazy_device()
    assert_has_note(gpt2port.doctor(Textbook(tiny), source, device="lazy").notes, "device_matches", "lazy")
    diagnosis = gpt2port.doctor(Textbook(tiny, "device", only_layer=1), source, device="lazy")
    assert get_findings(diagnosis) == [("blocks.1.mlp.down", "device_mismatch")]
    assert gpt2port.doctor(classes.Builtin(tiny), source, device="lazy").code == "device_error"


def test_a_16_bit_dtype_is_no_fault_unless_it_overflows(tiny, source):
    diagnosis = gpt2port.doctor(Textbook(tiny).bfloat16(), source)
    assert diagnosis.ok
    assert_has_note(diagnosis.notes, "dtype_drift", "bfloat16")
    large = tiny.build_hf_model()
    large.transformer.wpe.weight.data *= 5000
    large.save_pretrained("large")
    diagnosis = gpt2port.doctor(Textbook(tiny).half(), "large")
    assert diagnosis.code == "dtype_overflow" and "torch.float16" in diagnosis.cause


def test_cli_output_and_errors(source):
    Path("model.py").write_text(
        "import classes, models\nprint('noise')\n"
        "def correct(): return classes.Raw(models.TinyGPT2(n_vocab=28))\n"
        "def faulty(): return classes.Textbook(models.TinyGPT2(n_vocab=28), 'no mask')\n"
        "def broken(): return 1 / 0\n"
        "def number(): return 3\n"
        "needs_size = classes.Raw\n"
    )
    assert "Raw" in run_cli("doctor", "model.py:correct", source).stdout
    report = json.loads(run_cli("doctor", "model.py:faulty", source, "--json", status=1).stdout)
    assert (report["ok"], report["place"], report["code"]) == (False, "blocks.0.attention", "no_causal_mask")
    assert report["cause"] == report["findings"][0]["cause"]
    keys = {
        "code",
        "cause",
        "advice",
        "module",
        "stage",
        "place",
        "places",
        "as_feature",
        "is_explained",
        "is_tolerated",
    }
    assert report["findings"][0].keys() == keys
    for factory, code, *values in [
        ("model.py", "invalid_option", "FILE.py:FACTORY"),
        ("other.py:correct", "invalid_option", "other.py"),
        ("model.py:absent", "invalid_option", "model.py", "absent"),
        ("model.py:broken", "module_execution_failed", "ZeroDivisionError", 5),
        ("model.py:number", "invalid_option", "torch.nn.Module", 3),
        ("model.py:needs_size", "module_execution_failed", "TypeError", "FACTORY"),
    ]:
        assert_error(run_cli_expecting_error("doctor", factory, source), code, *values)


class BiasLast(classes.Textbook):
    """`x + h @ w + b` adds the residual before the bias."""

    def forward(self, ids):
        x = self.token_embedding(ids) + self.position_embedding.weight[: ids.shape[1]]
        for block in self.blocks:
            attention, mlp, normed = block.attention, block.mlp, block.attention_norm(x)
            attended = classes.apply_attention(
                attention.queries(normed), attention.keys(normed), attention.values(normed), attention.n_head
            )
            x = x + attended @ attention.output_projection.weight.T + attention.output_projection.bias
            x = x + classes.apply_gelu(mlp.up(block.mlp_norm(x))) @ mlp.down.weight.T + mlp.down.bias
        return self.out(self.final_norm(x))


def test_a_bias_added_after_the_residual_is_correct(tiny, source):
    model = BiasLast(tiny)
    assert gpt2port.doctor(model, source).ok
    gpt2port.load_into(model, source)
    tiny.assert_same_logits(model)


def test_notes_wrong_weights_in_correct_code(tiny, source):
    model = Textbook(tiny).eval()
    assert_has_note(gpt2port.doctor(model, source).notes, "weights_differ")
    gpt2port.load_into(model, source)
    assert not gpt2port.doctor(model, source).notes
    model.blocks[1].attention.output_projection.weight.data = model.blocks[
        1
    ].attention.output_projection.weight.data.T.clone()
    assert_has_note(
        gpt2port.doctor(model, source).notes, "weights_transposed", "blocks.1.attention.output_projection.weight"
    )


def test_a_config_that_does_not_fit_masks_no_fault_in_the_code(tiny, source):
    with expect_error("unsupported_model", "qkv_bias=True", "ReLU"):
        gpt2port.doctor(Textbook(tiny, "relu", qkv_bias=False), source)


def test_layers_in_a_plain_list_are_named(tiny, source):
    model = Textbook(tiny)
    model.blocks = list(model._modules.pop("blocks"))
    with expect_error("module_execution_failed", "blocks", "nn.ModuleList"):
        gpt2port.doctor(model, source)
