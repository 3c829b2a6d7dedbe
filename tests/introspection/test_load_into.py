"""load_into loads into any GPT-2 module in place, or raises and leaves it unchanged."""

import copy
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import classes
import gpt2port
import peers
from assertions import assert_contains_values, assert_has_note, expect_error
from classes import assert_logits_close, take_snapshot
from commands import flip_bit_in_tensor
from models import TinyGPT2, randomize_parameters

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def source(tiny):
    return tiny.save_hf("source")


def assert_load_fails(model, source, code, *values, **options):
    """Return the error of load_into, which must have `code` and `values` and leave `model` unchanged."""
    before = take_snapshot(model)
    with expect_error(code, *values) as caught:
        gpt2port.load_into(model, source, **options)
    assert take_snapshot(model) == before
    return caught.value


LAYOUT_BUILDERS = {
    "gptmodel": lambda size: peers.require_book_module().GPTModel(size.cfg),
    "gptmodel-fast": lambda size: peers.require_book_module().GPTModelFast(size.cfg),
    "gptmodel-kv": lambda size: peers.require_book_module("kv_cache.gpt2").GPTModel(size.cfg),
    "hf": lambda size: type(TinyGPT2().build_hf_model())(size.build_hf_model().config),
}


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("layout", LAYOUT_BUILDERS)
def test_loads_the_classes_of_known_layouts(tiny, source, layout, device):
    model = randomize_parameters(LAYOUT_BUILDERS[layout](tiny), seed=5).to(device)
    if layout == "hf":
        model.tie_weights()
    assert gpt2port.load_into(model, source).layout == layout
    tiny.assert_same_logits(model)


@pytest.mark.quick
@pytest.mark.parametrize("model_class", classes.ALL_CLASSES)
def test_loads_classes_with_unknown_names(tiny, source, model_class):
    model = model_class(tiny)
    report = gpt2port.load_into(model, source)
    assert (report.layout, report.config.n_head, report.findings) == ("inferred", 4, [])
    assert_logits_close(model, tiny.ids, tiny.logits)


@pytest.mark.parametrize("seed", range(len(classes.ALL_CLASSES)))
def test_loads_any_class_at_any_size(seed):
    generator = random.Random(seed)
    head_count = generator.choice([1, 2, 3, 6])
    size = TinyGPT2(
        seed,
        generator.randint(5, 200),
        generator.randint(3, 40),
        head_count * generator.choice([6, 8]),
        head_count,
        seed % 3 + 1,
    )
    model = classes.ALL_CLASSES[seed](size)
    model.order = "".join(generator.sample("qkv", 3))
    gpt2port.load_into(model, size.save_hf("source"))
    assert_logits_close(model, size.ids, size.logits)


def test_the_real_model_in_a_class_on_the_meta_device(real_124m):
    with torch.device("meta"):
        model = classes.PerHead(TinyGPT2(0, 50257, 64, 768, 12, 12))
    report = gpt2port.load_into(model, "124M")
    assert_has_note(report.notes, "context_truncated", 64, 1024)
    tokenizer = gpt2port.load_tokenizer()
    logits = classes.compute_logits(
        model, torch.tensor([tokenizer.encode("Every effort moves you forward.\n\nThe first")])
    )
    assert tokenizer.decode(logits.argmax(-1)[3:].tolist()) == " forward.\n\nThe first step"
    diagnosis = gpt2port.doctor(model, "124M")
    assert diagnosis.ok and 0 < diagnosis.gap < diagnosis.limit and not diagnosis.notes


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_keeps_objects_dtypes_ties_flags_and_mode(tiny, source, device):
    with torch.device(device):
        model = classes.Encoder(tiny)
    model.body.layers[0].to(torch.bfloat16)
    model.position_embedding.to(torch.float64).requires_grad_(False)
    model.position_embedding.weight.label = "custom"

    def describe_parameters():
        return [(n, id(p), p.dtype, p.requires_grad) for n, p in model.named_parameters(remove_duplicate=False)]

    before, seed = describe_parameters(), torch.get_rng_state()
    assert_has_note(gpt2port.load_into(model, source).notes, "dtype_cast", "float32", "bfloat16", "float64")
    assert describe_parameters() == before and model.training and model.position_embedding.weight.label == "custom"
    assert torch.equal(seed, torch.get_rng_state())
    expected = torch.from_numpy(tiny.variables["model/h0/mlp/c_fc/w"][0]).T.bfloat16()
    assert torch.equal(model.body.layers[0].linear1.weight, expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_existing_optimizer_still_updates_the_parameters(tiny, source, device):
    with torch.device(device):
        model = classes.Encoder(tiny, dropout=0.0)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    gpt2port.load_into(model, source)
    losses = []
    for _ in range(2):
        losses.append(nn.functional.cross_entropy(model(tiny.ids)[0, :-1], tiny.ids[0, 1:]))
        losses[-1].backward()
        optimizer.step()
    assert losses[1] < losses[0]


def test_a_compiled_model_and_compiled_blocks_inside_a_wrapper(tiny, source):
    def fail_on_compile(graph, inputs):
        pytest.fail("loading compiled the model")

    inner = peers.require_book_module().GPTModel(tiny.cfg)
    inner.trf_blocks[1] = torch.compile(inner.trf_blocks[1], backend=fail_on_compile)
    model = torch.compile(nn.Sequential(inner), backend=fail_on_compile)
    with torch.autocast("cpu", torch.bfloat16):
        assert gpt2port.load_into(model, source).layout == "gptmodel"
    with torch.compiler.set_stance("force_eager"):
        tiny.assert_same_logits(model)


def test_a_user_defined_table(tiny, source, tmp_path):
    from gpt2port.mapping.toml_writer import format_toml

    (tmp_path / "custom.toml").write_text(format_toml(gpt2port.infer(classes.Fused(tiny)).document))
    model = classes.Fused(tiny)
    assert gpt2port.load_into(model, source, layout="custom.toml").layout == "custom.toml"
    assert_logits_close(model, tiny.ids, tiny.logits)
    assert_load_fails(classes.Raw(tiny), source, "layout_mismatch", "token.weight", layout="custom.toml")
    model.order = "qkv"
    assert_load_fails(model, source, "unsupported_model", "layers.0", "attention", layout="custom.toml")


def test_misleading_known_names_are_inferred(tiny, source):
    model = peers.require_book_module().GPTModelFast(tiny.cfg)
    for block in model.trf_blocks:  # K, V, Q
        block.att.qkv.register_forward_hook(lambda module, inputs, output: output.roll(32, -1))
    assert gpt2port.load_into(model, source).layout == "inferred"
    tiny.assert_same_logits(model)


@pytest.mark.parametrize(
    ("changes", "values"),
    [
        ({"qkv_bias": False}, ["qkv_bias=True"]),
        ({"emb_dim": 64}, [64, "emb_dim=32"]),
        ({"n_heads": 8}, [8, "n_heads=4"]),
        ({"n_layers": 1}, ["n_layers=2"]),
        ({"n_layers": 3}, ["n_layers=2"]),
        ({"vocab_size": 128}, ["vocab_size=101"]),
        ({"context_length": 17}, ["context_length=16"]),
    ],
)
def test_a_size_mismatch_lists_only_the_config_key_to_change(tiny, source, changes, values):
    error = assert_load_fails(peers.require_book_module().GPTModel(tiny.cfg | changes), source, "layout_mismatch")
    _title, mismatch, _advice = str(error).splitlines()
    assert_contains_values(mismatch, *values)


def test_the_config_key_is_the_layouts_and_needs_no_attribute(tiny, source):
    assert_load_fails(tiny.build_hf_model(n_head=2), source, "layout_mismatch", "n_head=4")
    assert_load_fails(classes.Textbook(tiny, "half the heads"), source, "layout_mismatch", 2, "n_heads=4")
    assert_load_fails(classes.PerHead(replace(tiny, n_head=8)), source, "layout_mismatch", 8, "n_heads=4")
    assert_load_fails(classes.Textbook(tiny, qkv_bias=False), source, "layout_mismatch", "qkv_bias=True")


def test_a_shorter_context_takes_the_first_positions(tiny, source):
    model = peers.require_book_module().GPTModel(tiny.cfg | {"context_length": 5})
    gpt2port.load_into(model, source)
    assert_logits_close(model, tiny.ids[:, :5], tiny.logits[:5])


def test_a_source_without_biases_gives_zeros(tiny):
    torch.save((original := tiny.build_book_model(qkv_bias=False)).state_dict(), "book.pth")
    model = classes.Textbook(tiny)
    assert_has_note(gpt2port.load_into(model, "book.pth", n_head=4).notes, "zero_filled", "queries.bias")
    assert_logits_close(model, tiny.ids, classes.compute_logits(original, tiny.ids))


def test_an_untied_head_does_not_load_into_a_tied_module(tiny):
    torch.save(tiny.build_book_model().state_dict(), "untied.pth")
    shared = classes.Textbook(tiny)
    shared.out.weight.data = shared.token_embedding.weight.data
    for model in (tiny.build_hf_model(), classes.Fused(tiny), shared):
        assert_load_fails(model, "untied.pth", "layout_mismatch", "head", "embedding", n_head=4)


def test_a_classifier_fits_only_a_classifier(tiny, source):
    gpt2port.save(original := gpt2port.load(source, num_classes=3), "classifier.pth")
    model = peers.require_book_module().GPTModel(tiny.cfg)
    assert_load_fails(model, "classifier.pth", "layout_mismatch", 3)
    model.out_head = nn.Linear(32, 3)
    assert_load_fails(model, source, "layout_mismatch", 3)
    gpt2port.load_into(model, "classifier.pth")
    assert_logits_close(model, tiny.ids, classes.compute_logits(original, tiny.ids))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_corruption_in_the_last_tensor_is_detected_before_writing(tiny, source, device):
    gpt2port.convert(source, "model.safetensors", to="hf", verify=False)
    flip_bit_in_tensor("model.safetensors", tiny.variables["model/ln_f/b"])
    assert_load_fails(classes.Fused(tiny).to(device), "model.safetensors", "corrupt_file", "checksum")


@pytest.mark.parametrize(("value", "cause"), [(float("nan"), "NaN"), (1e5, "float16")])
def test_nan_and_overflow_are_detected_before_writing(tiny, value, cause):
    original = tiny.build_hf_model()
    original.transformer.ln_f.bias.data[3] = value
    original.save_pretrained("source")
    assert_load_fails(classes.Fused(tiny).half(), "source", "non_finite_value", cause)


def test_nothing_is_left_on_the_meta_device(tiny, source):
    with torch.device("meta"):
        unknown, buffer, attribute, extra = classes.Textbook(tiny), *(gpt2port.GPTModel(tiny.cfg) for _ in range(3))
        buffer.register_buffer("table", torch.ones(3), persistent=False)
        attribute.table = torch.ones(3)
        extra.value_head = nn.Linear(32, 1)
    assert_load_fails(unknown, source, "module_execution_failed", "blocks.{0-1}.attention.future_mask", "meta")
    assert_load_fails(buffer, source, "module_execution_failed", "table", "meta")
    assert_load_fails(attribute, source, "module_execution_failed", "table", "meta")
    assert_load_fails(extra, source, "module_execution_failed", "value_head.weight")
    extra.value_head = nn.Linear(32, 1)
    initial_head = copy.deepcopy(extra.value_head)
    assert_has_note(gpt2port.load_into(extra, source).notes, "parameters_unchanged", "value_head")
    assert torch.equal(extra.value_head.weight, initial_head.weight)


def test_another_gelu_or_epsilon_loads_with_a_warning(tiny, source):
    for model, code, value in [
        (tiny.build_hf_model(activation_function="gelu"), "activation_exact_gelu", "GELU"),
        (tiny.build_hf_model(layer_norm_epsilon=1e-6), "wrong_epsilon", "1e-06"),
        (classes.Textbook(tiny, "exact gelu"), "activation_exact_gelu", "GELU"),
    ]:
        with pytest.warns(UserWarning, match=value) as caught:
            report = gpt2port.load_into(randomize_parameters(model, seed=5), source)
        assert [finding.code for finding in report.findings] == [code]
        assert caught[0].filename == __file__
        assert_logits_close(model, tiny.ids, tiny.logits, atol=2e-3)


def build_book_model_with_mask(size, change_mask):
    model = peers.require_book_module().GPTModel(size.cfg)
    change_mask(model.trf_blocks[1].att.mask)
    return model


# The finding's code, a value in the warning, and the builder.
FAULTY_MODELS = [
    ("no_causal_mask", "trf_blocks.1.att", lambda size: build_book_model_with_mask(size, torch.Tensor.zero_)),
    ("unknown_cause", "12", lambda size: build_book_model_with_mask(size, lambda m: m[12:, :3].fill_(1))),
    ("activation_relu", "ReLU", lambda size: size.build_hf_model(activation_function="relu")),
    ("wrong_epsilon", "0.01", lambda size: size.build_hf_model(layer_norm_epsilon=0.01)),
    ("wrong_head_count", "transformer.h.0.attn", lambda size: size.build_hf_model(n_head=2)),
    ("rotary_positions", "blocks.0.attention", lambda size: classes.Textbook(size, "rotary")),
    ("unknown_cause", "blocks.1.mlp", lambda size: classes.Textbook(size, "softsign", only_layer=1)),
]


@pytest.mark.parametrize(("code", "value", "build_model"), FAULTY_MODELS)
def test_a_class_that_computes_something_else_loads_only_without_strict(tiny, source, code, value, build_model):
    model = randomize_parameters(build_model(tiny), seed=5)
    if code == "wrong_head_count":
        assert_load_fails(model, source, "layout_mismatch", "n_head=4")
    else:
        assert_load_fails(model, source, "unsupported_model", value, "strict=False")
    with pytest.warns(UserWarning, match=value):
        report = gpt2port.load_into(model, source, strict=False)
    assert [(finding.code, finding.is_tolerated) for finding in report.findings] == [(code, False)]
    expected = torch.from_numpy(tiny.variables["model/h1/mlp/c_proj/b"])
    assert any(torch.equal(parameter, expected) for parameter in model.parameters())


def test_a_default_epsilon_in_one_layer_masks_no_large_one_in_another(tiny, source):
    model = tiny.build_hf_model()
    model.transformer.h[0].ln_2.eps, model.transformer.h[1].ln_2.eps = 1e-6, 0.01
    assert_load_fails(model, source, "unsupported_model", "epsilon", 0.01)


@pytest.mark.parametrize(("fault", "position"), [("window", 100), ("window", 255), ("blocks", 128), ("clamp", 201)])
def test_an_undeclared_late_difference_is_rejected_at_any_model_size(monkeypatch, fault, position):
    monkeypatch.setattr("gpt2port.introspection.long_sequence._MAX_TOKEN_PARAMETER_PRODUCT", 1)
    size = TinyGPT2(n_ctx=256, n_vocab=1100, n_embd=96, n_head=2)  # above 64 channels, the probe weights are sparse
    source, model = size.save_hf("source"), peers.require_book_module().GPTModel(size.cfg)
    gpt2port.load_into(model, source)
    mask = model.trf_blocks[1].att.mask
    if fault == "window":
        mask.add_(torch.ones(256, 256).tril(-position))
    elif fault == "blocks":
        mask[position:, :position] = 1
    else:
        model.pos_emb.register_forward_pre_hook(lambda module, inputs: inputs[0].clamp(max=position - 1))
    assert_load_fails(model, source, "unsupported_model", position)


@pytest.mark.parametrize("build_model", [classes.Raw, classes.HeadAxis, classes.Builtin, TinyGPT2.build_hf_model])
def test_sparse_probe_weights_fit_any_kind_of_matrix_product(build_model):
    size = TinyGPT2(n_vocab=14, n_embd=128, n_head=2, n_layer=1)
    assert gpt2port.load_into(build_model(size), size.save_hf("source")).findings == []


@pytest.mark.parametrize("module_name", ["trf_blocks.0.att.W_key", "trf_blocks.1.ff.layers.1"])
def test_sparse_probe_weights_show_a_late_difference_in_the_last_head_or_mlp_units(module_name):
    def scale_last_channels(module, inputs, output):
        output[:, 100:, -8:] *= 1.1

    size = TinyGPT2(n_vocab=28, n_ctx=128, n_embd=256)
    model = peers.require_book_module().GPTModel(size.cfg)
    model.get_submodule(module_name).register_forward_hook(scale_last_channels)
    with expect_error("unsupported_model", module_name[:14], 128):
        gpt2port.load_into(model, size.save_hf("source"))


def test_a_class_that_did_not_save_a_state_dict_does_not_supply_its_hyperparameters(tiny):
    torch.save(tiny.build_hf_model().state_dict(), "hf.pth")
    assert_load_fails(
        peers.require_book_module().GPTModel(tiny.cfg | {"n_heads": 2}), "hf.pth", "missing_option", "n_head"
    )
    assert_load_fails(classes.Textbook(tiny, "relu"), "hf.pth", "missing_option", "from_layout", n_head=4)


@pytest.mark.parametrize("mixed", ["gelu", "epsilon"])
def test_mixed_gelu_forms_or_epsilons_do_not_mask_a_sliding_window(mixed):
    size = TinyGPT2(n_vocab=28, n_ctx=64, n_layer=6)
    source, model = size.save_hf("source"), peers.require_book_module().GPTModel(size.cfg)
    for block in model.trf_blocks[1:]:
        if mixed == "gelu":
            block.ff.layers[1] = nn.GELU()
        else:
            block.norm1.eps = block.norm2.eps = 1e-12
    with pytest.warns(UserWarning):
        report = gpt2port.load_into(model, source)
    assert [finding.is_tolerated for finding in report.findings] == [True]
    model.trf_blocks[1].att.mask.add_(torch.ones(64, 64).tril(-40))
    assert_load_fails(model, source, "unsupported_model", 40)


def test_a_module_that_cannot_be_run_is_loaded_only_without_strict(tiny, source):
    class RequiresArgument(peers.require_book_module().GPTModel):
        def forward(self, ids, scaling):
            return super().forward(ids) * scaling.factor

    model = RequiresArgument(tiny.cfg)
    assert_load_fails(model, source, "module_execution_failed", "strict=False")
    with pytest.warns(UserWarning, match="RequiresArgument"):
        assert_has_note(gpt2port.load_into(model, source, strict=False).notes, "code_not_checked", "AttributeError")
    torch.testing.assert_close(
        model(tiny.ids, SimpleNamespace(factor=1))[0], torch.from_numpy(tiny.logits), atol=2e-4, rtol=0
    )
    assert_load_fails(RequiresArgument(tiny.cfg | {"n_heads": 2}), source, "layout_mismatch", "n_heads=4", strict=False)


def test_a_module_that_is_not_gpt2_is_rejected(tiny, source):
    repeated = classes.Fused(tiny)
    repeated.layers[1] = repeated.layers[0]
    named = tiny.build_book_model()
    named.trf_blocks[1] = named.trf_blocks[0]
    assert_load_fails(named, source, "unsupported_model", "trf_blocks.0", "trf_blocks.1")
    assert_load_fails(repeated, source, "unsupported_model", "layers.0", "layers.1")
    assert_load_fails(nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 9)), source, "layout_mismatch", "Sequential")
    assert_load_fails(nn.Linear(3, 3), source, "module_execution_failed", "Linear")
    assert_load_fails(tiny.build_book_model(), source, "invalid_option", "meta", device="meta")
    with expect_error("invalid_option", "Fused"):
        gpt2port.load_into(classes.Fused, source)


def test_a_meta_parameter_with_a_live_view_leaves_the_model_unchanged(tiny, source):
    with torch.device("meta"):
        model = peers.require_book_module().GPTModel(tiny.cfg)
    view = model.final_norm.scale[:2]
    with expect_error("module_execution_failed", "final_norm.scale", "meta"):
        gpt2port.load_into(model, source)
    assert all(parameter.is_meta for parameter in model.parameters())
    del view
    with torch.inference_mode():
        gpt2port.load_into(model, source)
    model(tiny.ids).sum().backward()
    tiny.assert_same_logits(model)


def test_parameters_that_share_memory_and_batch_leakage_are_rejected(tiny, source):
    model = classes.Textbook(tiny)
    model.blocks[1].attention.output_projection.weight.data = model.blocks[0].attention.output_projection.weight.data
    with expect_error(
        "unsupported_model",
        "blocks.0.attention.output_projection.weight",
        "blocks.1.attention.output_projection.weight",
    ):
        gpt2port.load_into(model, source)
    with expect_error("unsupported_model", "batch"):
        gpt2port.load_into(classes.Textbook(tiny, "mixed batch"), source)
