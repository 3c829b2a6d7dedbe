"""Live models with LoRA adapters. peft, loralib and the book compute the expected logits, and transformers reads."""

from pathlib import Path

import pytest
import torch
from torch import nn

import classes
import gpt2port
import peers
from assertions import assert_has_note, expect_error
from classes import assert_logits_close, compute_logits, take_snapshot
from models import TinyGPT2, randomize_parameters

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL_LINEAR = ["c_attn", "c_proj", "c_fc"]


@pytest.fixture
def tiny():
    """Its position embedding is square, so that no shape shows a wrong transpose."""
    return TinyGPT2(n_ctx=32)


def perturb_parameters(model, name_filter=""):
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and name_filter in name:
            parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
    return model


def build_lora_config(**changes):
    return peers.require_module("peft").LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ALL_LINEAR} | changes)


def add_peft_adapter(base, **changes):
    torch.manual_seed(0)
    return peers.require_module("peft").get_peft_model(base, build_lora_config(**changes))


def assert_save_preserves_logits(model, tiny, auto_class="AutoModelForCausalLM", **options):
    before = take_snapshot(model)
    report = gpt2port.save(model, "out", to="hf", force=True, **options)
    assert take_snapshot(model) == before
    output = getattr(peers.require_module("transformers"), auto_class).from_pretrained("out")
    assert_logits_close(output, tiny.ids, compute_logits(model.float(), tiny.ids), atol=1e-3)
    return report


# ---- PEFT


@pytest.mark.parametrize(
    "config",
    [
        {"use_rslora": True, "rank_pattern": {"c_fc": 5}},
        {"use_dora": True, "target_modules": [*ALL_LINEAR, "wte", "wpe", "lm_head"]},
        {"target_modules": ["wte"]},
        {"target_modules": ["lm_head"], "ensure_weight_tying": True},
        {"target_modules": ["c_attn"], "modules_to_save": ["wte", "ln_f", "mlp"], "bias": "all"},
        {"bias": "lora_only", "lora_bias": True, "lora_dropout": 0.3, "task_type": "CAUSAL_LM"},
    ],
)
def test_save_merges_a_peft_model(tiny, config):
    assert assert_save_preserves_logits(
        perturb_parameters(add_peft_adapter(tiny.build_hf_model(), **config)).train(), tiny
    ).verification.ok


def test_save_follows_which_adapters_are_active_merged_or_disabled(tiny):
    model = add_peft_adapter(tiny.build_hf_model(), modules_to_save=["ln_f"])
    model.add_adapter("other", build_lora_config(r=2, target_modules=["c_fc"]))
    perturb_parameters(model.requires_grad_())
    assert_save_preserves_logits(model, tiny)
    with model.disable_adapter():
        assert_save_preserves_logits(model, tiny)
    model.merge_adapter()
    assert_save_preserves_logits(model, tiny)
    model.unmerge_adapter()
    model.set_adapter("other")
    assert_save_preserves_logits(model, tiny)


def test_save_merges_all_active_adapters_of_a_transformers_model(tiny):
    perturb_parameters(add_peft_adapter(tiny.build_hf_model())).save_pretrained("adapter")
    model = tiny.build_hf_model()
    model.load_adapter("adapter", "first")
    model.add_adapter(build_lora_config(r=2), "second")
    model.set_adapter(["first", "second"])
    assert_has_note(assert_save_preserves_logits(perturb_parameters(model), tiny).notes, "lora_merged", 16)


def test_a_16_bit_base_does_not_round_the_update(tiny):
    assert_save_preserves_logits(perturb_parameters(add_peft_adapter(tiny.build_hf_model().bfloat16())), tiny)


def test_a_peft_classifier_keeps_its_trained_head(tiny):
    model = add_peft_adapter(tiny.build_hf_model("GPT2ForSequenceClassification", num_labels=3), task_type="SEQ_CLS")
    assert_save_preserves_logits(perturb_parameters(model), tiny, "AutoModelForSequenceClassification")


def test_the_tokenizer_is_kept_when_wrapping_after_loading(tiny):
    base = tiny.build_book_model()
    gpt2port.load_into(base, tiny.save_character_tokenizer(tiny.save_hf("source")))
    assert_save_preserves_logits(
        perturb_parameters(add_peft_adapter(base, target_modules=["W_query", "out_proj"])), tiny
    )
    assert gpt2port.load_tokenizer("out").encode("ab") == [65, 66]


def test_other_methods_are_rejected_by_name(tiny):
    peft = peers.require_module("peft")
    with expect_error("adapter_error", "IA3"):
        gpt2port.save(peft.get_peft_model(tiny.build_hf_model(), peft.IA3Config()), "out.pth", verify=False)


def test_load_into_loads_a_peft_models_base_and_its_untrained_copies(tiny):
    model = add_peft_adapter(TinyGPT2(seed=5, n_ctx=32).build_hf_model(), modules_to_save=["ln_f"])
    gpt2port.load_into(model, tiny.save_hf("source"))
    tiny.assert_same_logits(model)

    expected = compute_logits(perturb_parameters(model), tiny.ids)
    for name, parameter in model.named_parameters():
        if "base_layer" in name or "original_module" in name:
            parameter.data.zero_()
    gpt2port.load_into(model, "source")
    assert_logits_close(model, tiny.ids, expected)
    assert gpt2port.doctor(model, "source").ok

    model.merge_adapter()
    with expect_error("adapter_error", "unmerge_adapter"):
        gpt2port.load_into(model, "source")


def test_load_into_gives_an_untied_head_to_pefts_copy_of_a_tied_one(tiny):
    trained = perturb_parameters(add_peft_adapter(tiny.build_hf_model(), modules_to_save=["lm_head"]))
    trained.save_pretrained("adapter")
    model = add_peft_adapter(TinyGPT2(seed=5, n_ctx=32).build_hf_model(), modules_to_save=["lm_head"])
    gpt2port.load_into(model, "adapter", base=tiny.save_hf("source"))
    assert_logits_close(model, tiny.ids, compute_logits(trained, tiny.ids))


@pytest.mark.parametrize(
    ("config", "method"), [({"use_dora": True}, "DoRA"), ({"init_lora_weights": "pissa"}, "pissa")]
)
def test_load_into_rejects_an_adapter_that_was_made_from_the_old_weights(tiny, config, method):
    with expect_error("adapter_error", method):
        gpt2port.load_into(add_peft_adapter(tiny.build_hf_model(), **config), tiny.save_hf("source"))


# ---- Custom LoRA layers


class CustomLoraLinear(nn.Linear):
    def __init__(self, layer, activation=lambda x: x):
        super().__init__(layer.in_features, layer.out_features, layer.bias is not None)
        self.activation = activation
        self.lora_in = nn.Parameter(0.1 * torch.randn(layer.in_features, 4))
        self.lora_out = nn.Parameter(torch.zeros(layer.out_features, 4))

    def forward(self, x):
        return super().forward(x) + self.activation(x @ self.lora_in) @ self.lora_out.T / 7


def replace_layers(model, layer_class, build_layer):
    torch.manual_seed(0)
    for name, module in list(model.named_modules()):
        if type(module) is layer_class:
            replacement = build_layer(module)
            replacement.load_state_dict(module.state_dict(), strict=False)
            model.set_submodule(name, replacement)
    return model


def build_loralib_model(tiny):
    loralib = peers.require_module("loralib")

    def build_linear(layer):
        sizes = (layer.in_features, layer.out_features)
        if layer.out_features == 3 * layer.in_features:
            return loralib.MergedLinear(*sizes, r=2, lora_alpha=3, enable_lora=[False, True, True])
        return loralib.Linear(*sizes, r=3, lora_alpha=5, lora_dropout=0.2, bias=layer.bias is not None)

    model = replace_layers(randomize_parameters(classes.Fused(tiny), 3), nn.Linear, build_linear)
    return replace_layers(model, nn.Embedding, lambda layer: loralib.Embedding(*layer.weight.shape, r=2)).train()


def build_appendix_e_model(tiny, model=None):
    model = model or tiny.build_book_model()
    torch.manual_seed(0)
    peers.require_book_module("appendix_e").replace_linear_with_lora(model, rank=4, alpha=3)
    return model


def build_custom_lora_model(tiny):
    return replace_layers(tiny.build_book_model(), nn.Linear, CustomLoraLinear)


BUILDERS = [build_loralib_model, build_appendix_e_model, build_custom_lora_model]


@pytest.mark.parametrize("build_model", BUILDERS)
def test_save_merges_in_training_mode_and_in_eval_mode(tiny, build_model):
    model = perturb_parameters(build_model(tiny), "lora")
    assert_save_preserves_logits(model.train(), tiny, verify=False)
    assert assert_save_preserves_logits(model.eval(), tiny).verification.ok


def test_the_books_classifier_has_lora_matrices_larger_than_its_head(tiny):
    model = tiny.build_book_model()
    model.out_head = nn.Linear(tiny.n_embd, 2)
    gpt2port.save(perturb_parameters(build_appendix_e_model(tiny, model), "lora"), "out.pth")
    assert_logits_close(gpt2port.load("out.pth").eval(), tiny.ids, compute_logits(model.eval(), tiny.ids))


@pytest.mark.parametrize("build_model", BUILDERS)
def test_load_into_doctor_and_infer_use_the_base_model(tiny, build_model):
    model = build_model(tiny).eval()
    gpt2port.load_into(model, tiny.save_hf("source"))
    assert_logits_close(model.train(), tiny.ids, tiny.logits)

    expected = compute_logits(perturb_parameters(model.train(), "lora").eval(), tiny.ids)
    assert gpt2port.doctor(model, "source").ok
    assert "lora" not in str(gpt2port.infer(model).document)
    gpt2port.load_into(model.train(), "source")
    assert_logits_close(model.eval(), tiny.ids, expected)


def build_peft_model(tiny):
    return add_peft_adapter(tiny.build_hf_model())


@pytest.mark.parametrize("build_model", [build_peft_model, build_loralib_model, build_appendix_e_model])
def test_load_into_restores_an_adapter_and_never_applies_it_twice(tiny, build_model):
    model = perturb_parameters(build_model(tiny), "lora").train()
    torch.save(model.state_dict(), "best.pth")
    gpt2port.save(model, "merged.pth", verify=False)
    with expect_error("adapter_error", "merged.pth"):
        gpt2port.load_into(perturb_parameters(model, "lora"), "merged.pth")
    gpt2port.load_into(model, "best.pth")
    torch.testing.assert_close(dict(model.state_dict()), dict(torch.load("best.pth")), atol=0, rtol=0)


def test_load_into_does_not_restore_a_state_dict_that_may_be_merged(tiny):
    model = perturb_parameters(build_peft_model(tiny))
    model.merge_adapter()
    torch.save(model.state_dict(), "merged.pth")
    with expect_error("missing_option", "merged.pth"):
        gpt2port.load_into(build_peft_model(tiny), "merged.pth")


def test_load_into_rejects_loralibs_merged_lora_matrices(tiny):
    with expect_error("adapter_error", "train()"):
        gpt2port.load_into(perturb_parameters(build_loralib_model(tiny), "lora").eval(), tiny.save_hf("source"))


@pytest.mark.parametrize(
    ("activation", "code", "value"),
    [
        (torch.tanh, "unsupported_model", "lora_in"),
        (lambda x: x * (x.shape[1] < 4), "adapter_error", "merge_and_unload()"),
    ],
    ids=["nonlinear", "length-dependent"],
)
def test_an_adapter_that_no_merge_reproduces_is_rejected_without_verification_too(tiny, activation, code, value):
    model = perturb_parameters(
        replace_layers(tiny.build_book_model(), nn.Linear, lambda layer: CustomLoraLinear(layer, activation)), "lora"
    )
    with expect_error(code, value):
        gpt2port.save(model, "out.pth", verify=False)


def test_a_state_dict_with_lora_matrices_is_opened_through_its_class(tiny):
    Path("model.py").write_text(
        "import peers\nfrom models import TinyGPT2\n\n"
        "def build():\n"
        "    model = TinyGPT2(n_ctx=32).build_book_model()\n"
        "    peers.require_book_module('appendix_e').replace_linear_with_lora(model, rank=4, alpha=3)\n"
        "    return model\n"
    )
    model = perturb_parameters(build_appendix_e_model(tiny)).eval()
    torch.save(model.state_dict(), "lora.pth")
    gpt2port.convert("lora.pth", "out", to="hf", model_class="model.py:build")
    output = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out")
    assert_logits_close(output, tiny.ids, compute_logits(model, tiny.ids), atol=1e-3)


# test_distributed.py runs these under DDP and FSDP2.
DISTRIBUTED_BUILDERS = {"peft": build_peft_model, "book": build_appendix_e_model}
