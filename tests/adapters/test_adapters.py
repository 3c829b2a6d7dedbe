"""Adapters as sources. PEFT and loralib write each one, and their own logits are the expected values."""

import copy
import itertools
import json
import random
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import gpt2port
import peers
from assertions import assert_error, assert_has_note, expect_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.adapters.lora_math import LoraWeights, merge_lora
from gpt2port.tensors import InMemoryTensor
from models import TinyGPT2, extract_logits, train_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALL_LINEAR = ["c_attn", "c_proj", "c_fc"]


@pytest.fixture
def tiny():
    """The position embedding is square, as in 355M, so that no shape reveals a wrong transpose."""
    return TinyGPT2(n_ctx=32)


def perturb_parameters(model, seed=0):
    """Perturb every trainable parameter, and no other."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.15 * torch.randn(parameter.shape, generator=generator)
    return model.eval()


def create_adapter(
    tiny, class_name="GPT2LMHeadModel", vocab_size=None, untied=False, load_options=(), save_options=(), **config
):
    """Return a trained PeftModel. Save it in `adapter`, and its base in `base`."""
    peft, transformers = peers.require_module("peft"), peers.require_module("transformers")
    tiny.save_hf("base", tie_word_embeddings=not untied, **dict(save_options))
    torch.manual_seed(0)
    base = getattr(transformers, class_name).from_pretrained(Path("base").absolute(), **dict(load_options))
    if vocab_size:
        base.resize_token_embeddings(vocab_size, mean_resizing=False)
    model = perturb_parameters(peft.get_peft_model(base, peft.LoraConfig(**{"r": 3, "lora_alpha": 5} | config)))
    model.save_pretrained("adapter")
    return model


def edit_config(directory="adapter", **changes):
    path = Path(directory, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_same_logits(model, source, tiny, **options):
    actual_model = gpt2port.load(source, **options).eval()
    np.testing.assert_allclose(extract_logits(actual_model(tiny.ids)), extract_logits(model(tiny.ids)), atol=5e-4)


CONFIGS = {
    "plain": {},
    "rslora": {"use_rslora": True, "target_modules": ALL_LINEAR},
    "dora": {"use_dora": True, "target_modules": [*ALL_LINEAR, "wte", "wpe", "lm_head"]},
    "patterns": {
        "target_modules": ALL_LINEAR,
        "rank_pattern": {r"h\.1\.attn\.c_proj": 5, "c_proj": 2, "attn": 7},
        "alpha_pattern": {"^transformer.h.0.mlp.c_fc": 11, "^h.1.mlp.c_fc": 99, "proj": 99},
    },
    "embedding alone": {"target_modules": ["wte"]},
    "head alone": {"target_modules": ["lm_head"]},
    "tied LoRA weights": {"target_modules": ["lm_head"], "ensure_weight_tying": True},
    "a copy of the embedding": {"modules_to_save": ["wte", "ln_f", "mlp"], "bias": "all"},
    "tied copies": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "resized": {"vocab_size": 110},
    "resized, and only the head is saved": {"vocab_size": 110, "target_modules": ["lm_head"]},
    "biases": {"bias": "lora_only", "lora_bias": True},
    "velora": {"velora_config": {"num_groups": 4}},
    "tokens": {"trainable_token_indices": [7, 2, 100]},
    "new tokens": {"trainable_token_indices": {"wte": [101, 102]}, "vocab_size": 103},
    "tokens and an adapted head": {"trainable_token_indices": [7, 2], "target_modules": ["lm_head"]},
    "tokens for each": {"trainable_token_indices": {"wte": [7, 2], "lm_head": [3]}},
    "an init that keeps the base": {"init_lora_weights": "orthogonal", "r": 4},
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_merged_adapter_has_the_peft_models_logits(tiny, name):
    assert_same_logits(create_adapter(tiny, **CONFIGS[name]), "adapter", tiny)


@pytest.mark.parametrize("seed", range(10))
def test_options_of_peft_combine(tiny, seed):
    rng = random.Random(seed)
    targets = rng.sample([*ALL_LINEAR, "wte", "wpe", "lm_head"], rng.randint(1, 4))
    others = [name for name in ("wte", "lm_head", "ln_1", "c_proj") if name not in targets]
    config = {
        "target_modules": targets,
        "modules_to_save": rng.sample(others, rng.randint(0, min(2, len(others)))),
        "use_rslora": rng.random() < 0.5,
        "use_dora": rng.random() < 0.4,
        "bias": rng.choice(["none", "all", "lora_only"]),
        "rank_pattern": {rng.choice(targets): rng.randint(1, 6)},
        "alpha_pattern": {rng.choice([*targets, r"h\.0\..*"]): rng.uniform(1, 9)},
        "vocab_size": rng.choice([None, None, 104]),
        "untied": rng.random() < 0.3,
    }
    if config["untied"] and "lm_head" in targets:  # peft would not save the resized embedding
        config["vocab_size"] = None
    # peft cannot run trainable tokens with these, or saves them incompletely.
    conflicts = {"wte", "lm_head"} & {*targets, *config["modules_to_save"]}
    if not conflicts and rng.random() < 0.7:
        config["trainable_token_indices"] = rng.sample(tiny.ids[0].unique().tolist(), 3)
    model = create_adapter(tiny, **config)
    if config["vocab_size"]:
        model.save_pretrained("adapter", save_embedding_layers=True)
    assert_same_logits(model, "adapter", tiny)


def test_every_command_takes_an_adapter_and_transformers_runs_the_result(tiny):
    model = create_adapter(tiny, target_modules=["c_attn", "wte"], use_dora=True)
    assert_has_note(gpt2port.inspect("adapter").notes, "lora_merged", 3, "base")
    run_cli("inspect", "adapter")
    run_cli("convert", "adapter", "--to", "hf", "-o", "out", "--dry-run")
    run_cli("convert", "adapter/adapter_model.safetensors", "--to", "hf", "-o", "out")
    loaded_model = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out")
    np.testing.assert_allclose(extract_logits(loaded_model(tiny.ids)), extract_logits(model(tiny.ids)), atol=5e-4)
    run_cli("verify", "adapter")
    assert_error(run_cli_expecting_error("verify", "adapter", "--prove"), "invalid_option", "--prove")
    Path("base").rename("moved")
    run_cli("verify", "out", "--against", "adapter", "--base", "moved")
    run_cli("diff", "adapter", "out", "--base", "moved")  # the status is 0 only for identical models
    run_cli("diff", "moved", "adapter", "--base", "moved", status=1)


def test_the_base_may_be_in_any_layout(tiny):
    model = create_adapter(tiny, target_modules=[*ALL_LINEAR, "wpe"], trainable_token_indices=[1])
    tiny.save_character_tokenizer("base").rename("moved")
    for layout in ["openai", "gptmodel", "mingpt", "llmc", "gguf", "transformer-lens"]:
        base = gpt2port.convert("moved", f"{layout}/", to=layout, verify=False).path
        assert_same_logits(model, "adapter", tiny, base=base)
        assert_same_logits(model, "adapter", tiny, base=base, from_layout=layout)


def test_an_adapter_of_the_books_class_finds_its_layers(tiny):
    peft = peers.require_module("peft")
    torch.save(tiny.build_book_model().state_dict(), "base.pth")
    config = peft.LoraConfig(r=2, target_modules=["W_key", "out_proj", "tok_emb"], modules_to_save=["W_value"])
    model = perturb_parameters(peft.get_peft_model(tiny.build_book_model(), config))
    model.save_pretrained("adapter")
    assert_error(run_cli_expecting_error("convert", "adapter"), "missing_option", "base_model_name_or_path", "--base")
    assert_same_logits(model, "adapter", tiny, base="base.pth", n_head=4, from_layout="gptmodel")


def test_an_adapter_of_the_backbone_applies(tiny):
    backbone = create_adapter(tiny, "GPT2Model", target_modules=ALL_LINEAR)
    expected = backbone(tiny.ids).last_hidden_state @ backbone.wte.weight.T
    np.testing.assert_allclose(extract_logits(gpt2port.load("adapter")(tiny.ids)), extract_logits(expected), atol=5e-4)


def test_a_classifier_keeps_its_head_and_labels(tiny):
    labels = {0: "bad", 1: "fair", 2: "good"}
    load_options = {"id2label": labels, "pad_token_id": 100}
    model = create_adapter(tiny, "GPT2ForSequenceClassification", load_options=load_options, task_type="SEQ_CLS")
    model.config.save_pretrained("adapter")
    run_cli("convert", "adapter", "--to", "hf", "-o", "out")
    loaded_model = peers.require_module("transformers").AutoModelForSequenceClassification.from_pretrained("out")
    np.testing.assert_allclose(extract_logits(loaded_model(tiny.ids)), extract_logits(model(tiny.ids)), atol=5e-4)
    assert (loaded_model.config.id2label, loaded_model.config.pad_token_id) == (labels, 100)

    create_adapter(tiny)
    edit_config(task_type="SEQ_CLS")
    assert_error(run_cli_expecting_error("convert", "adapter"), "adapter_error", "score.weight")


def test_an_adapter_with_adjacent_weights_matches_what_transformers_loads(tiny):
    create_adapter(tiny)
    TinyGPT2(seed=5, n_ctx=32).save_hf("adapter")
    edit_config(base_model_name_or_path="adapter")
    assert_same_logits(
        peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("adapter"), "adapter", tiny
    )
    assert_has_note(gpt2port.inspect("adapter/model.safetensors").notes, "adapter_omitted")


def test_a_trainer_checkpoint_uses_its_runs_tokenizer_and_its_own_generation_config():
    tiny = TinyGPT2(n_vocab=290)
    model = create_adapter(tiny, vocab_size=300)
    tiny.save_character_tokenizer("base")
    tokenizer = train_tokenizer("run")
    model.save_pretrained("run/checkpoint-5", safe_serialization=False)
    torch.save({"state": {}, "param_groups": []}, "run/checkpoint-5/optimizer.pt")
    Path("run/checkpoint-5/generation_config.json").write_text('{"eos_token_id": 7}')
    assert_same_logits(model, "run/checkpoint-5", tiny)
    assert gpt2port.load_tokenizer("run/checkpoint-5").encode("the fox") == tokenizer.encode("the fox").ids
    run_cli("convert", "run/checkpoint-5", "--to", "hf", "-o", "out")
    assert json.loads(Path("out/generation_config.json").read_text()) == {"eos_token_id": 7, "bos_token_id": 0}


def test_no_output_overwrites_the_base_or_the_adapter_or_is_shadowed_by_the_adapter(tiny):
    create_adapter(tiny)
    for output in ["base", "adapter", "adapter/adapter_model.safetensors"]:
        error = run_cli_expecting_error("convert", "adapter", "--to", "hf", "-o", output, "--force")
        assert_error(error, "destination_conflict", output)
    error = run_cli_expecting_error("convert", "base", "--to", "openai", "-o", "adapter", "--force")
    assert_error(error, "destination_conflict", "adapter_config.json")


INVALID_CONFIGS = [
    ({"peft_type": "IA3"}, "adapter_error", "IA3"),
    *(
        ({"init_lora_weights": init}, "adapter_error", init)
        for init in ("pissa_niter_4", "olora", "loftq", "corda", "lora_ga")
    ),
    ({"layer_replication": [[0, 2], [1, 2]]}, "adapter_error", "layer_replication"),
    ({"alora_invocation_tokens": [0]}, "adapter_error", "alora_invocation_tokens"),
    ({"unknown_key": 0}, "adapter_error", "unknown_key"),
    ({"r": 4}, "adapter_error", "[3, 32]"),
    ({"use_dora": True}, "adapter_error", "use_dora"),
    ({"lora_alpha": "8"}, "adapter_error", "'8'"),
    ({"lora_alpha": None}, "adapter_error", "lora_alpha"),
    ({"rank_pattern": {"(": 2}}, "adapter_error", "'('"),
    ({"base_model_name_or_path": "/home/someone/else"}, "missing_option", "--base"),
    ({"base_model_name_or_path": "./missing"}, "missing_option", "--base"),
    ({"base_model_name_or_path": "C:\\models\\base"}, "missing_option", "--base"),
    ({"base_model_name_or_path": "adapter"}, "adapter_error", "--base"),
]


def test_an_invalid_or_unsupported_config_value_is_rejected_by_name(tiny):
    create_adapter(tiny)
    config_path = Path("adapter/adapter_config.json")
    valid_config = config_path.read_text()
    for changes, code, value in INVALID_CONFIGS:
        edit_config(**changes)
        assert_error(run_cli_expecting_error("convert", "adapter"), code, value)
        (problem,) = gpt2port.inspect("adapter").problems
        assert value.replace("--base", "base=") in str(problem)
        config_path.write_text(valid_config)


def test_inapplicable_options_and_a_wrong_base_are_rejected(tiny):
    create_adapter(tiny)
    assert_error(
        run_cli_expecting_error("convert", "adapter", "--lora-scale", 2),
        "invalid_option",
        "--lora-scale",
        "adapter_config.json",
    )
    assert_error(run_cli_expecting_error("convert", "base", "--base", "base"), "invalid_option", "--base")
    assert_error(
        run_cli_expecting_error("convert", "adapter", "--base", TinyGPT2(n_embd=16).save_hf("narrow")),
        "adapter_error",
        "[3, 32]",
        "[16, 48]",
    )
    assert_error(
        run_cli_expecting_error("convert", "adapter", "--base", TinyGPT2(n_layer=1).save_hf("shallow")),
        "adapter_error",
        "h.1.attn.c_attn",
    )


def test_an_adapter_on_the_hub_gets_its_base_at_the_revision_that_it_names(server, tiny):
    model = create_adapter(tiny)
    server.host_repo("org/base", Path("base"))
    edit_config(base_model_name_or_path="org/base", revision="v1")
    TinyGPT2(seed=5, n_ctx=32).save_hf("adapter")  # from the Hub, transformers ignores these
    server.host_repo("org/adapter", Path("adapter"))
    assert_same_logits(model, "hf://org/adapter", tiny)
    revisions = {path.split("/")[4] for _, path, _ in server.log if path.startswith("/org/base/resolve/")}
    assert "v1" in revisions and "main" not in revisions


@pytest.mark.parametrize("name", ["absolute", "base", "org/adapter", "models/base"])
def test_an_adapter_on_the_hub_opens_no_local_directory_and_no_other_repository(server, tiny, name):
    model = create_adapter(tiny)
    if name != "absolute":
        edit_config(base_model_name_or_path=name)
    if name == "models/base":
        server.host_repo("base", Path("base"))
    server.host_repo("org/adapter", Path("adapter"))
    code = "adapter_error" if name == "org/adapter" else "missing_option"
    assert_error(run_cli_expecting_error("convert", "hf://org/adapter"), code, "--base")
    assert_same_logits(model, "hf://org/adapter", tiny, base="base")


def test_a_dry_run_does_not_download_the_release_that_is_the_base(server):
    create_adapter(TinyGPT2(n_embd=768, n_layer=1))
    edit_config(base_model_name_or_path="gpt2")
    assert "124M" in run_cli("convert", "adapter", "--dry-run").stdout
    assert server.log == []


def test_gpt2_is_the_cached_release_and_shows_which_weights_are_merged(real_124m, monkeypatch):
    peft, transformers = peers.require_module("peft"), peers.require_module("transformers")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with torch.device("meta"):
        base = transformers.GPT2LMHeadModel(transformers.GPT2Config(name_or_path="openai-community/gpt2"))
    base.load_state_dict(gpt2port.state_dict("124M", layout="hf"), strict=False, assign=True)
    base.tie_weights()
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=["c_attn"], layers_to_transform=[0])
    model = perturb_parameters(peft.get_peft_model(base, config))
    model.save_pretrained("adapter", save_embedding_layers=False)
    assert gpt2port.inspect("adapter").release is None
    assert gpt2port.load_tokenizer("adapter").encode("I am") == [40, 716]
    model.merge_adapter()
    torch.save(model.state_dict(), "after.pt")
    expected = base.transformer.h[0].attn.c_attn.base_layer.weight
    for source, options in [("adapter", {}), ("after.pt", {"lora_scale": 0.5, "n_head": 12})]:
        actual = gpt2port.state_dict(source, layout="hf", **options)["transformer.h.0.attn.c_attn.weight"]
        np.testing.assert_allclose(actual, expected, atol=1e-5)

    TinyGPT2(n_embd=768, n_layer=1).save_hf("adapter")  # adjacent weights are compared with the release too
    with expect_error("adapter_error", "transformer.h.0.attn.c_attn"):
        gpt2port.load("adapter")


# ---- State dicts.


@pytest.mark.parametrize("name", ["dora", "a copy of the embedding", "biases", "velora"])
def test_a_peft_models_state_dict_merges_at_the_given_scale(tiny, name):
    model = create_adapter(tiny, **CONFIGS[name])
    torch.save(model.state_dict(), "model.pt")
    assert_error(run_cli_expecting_error("convert", "model.pt", "--n-head", 4), "missing_option", "--lora-scale")
    assert_same_logits(model, "model.pt", tiny, lora_scale=5 / 3, base="model.pt", n_head=4, from_layout="hf")


@pytest.mark.parametrize(
    "config",
    [
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["wte"]},
        {"modules_to_save": ["wte"], "vocab_size": 110},
        {"target_modules": ["c_attn", "lm_head"], "vocab_size": 110},
        CONFIGS["tied copies"],
        CONFIGS["resized"],
    ],
)
def test_pefts_saved_state_dict_unties_only_a_trained_copy(tiny, config):
    model = create_adapter(tiny, **config)
    torch.save(peers.require_module("peft").get_peft_model_state_dict(model), "lora.pt")
    assert_same_logits(model, "lora.pt", tiny, base="base", lora_scale=5 / 3)


def test_one_tied_name_without_pefts_prefix_is_rejected(tiny):
    state = peers.require_module("peft").get_peft_model_state_dict(create_adapter(tiny, modules_to_save=["wte"]))
    torch.save({name.removeprefix("base_model.model."): tensor for name, tensor in state.items()}, "lora.pt")
    with expect_error("adapter_error", "wte", "modules_to_save"):
        gpt2port.load("lora.pt", base="base", lora_scale=5 / 3)


def test_trainable_parameters_with_a_copy_of_a_tied_embedding_are_rejected(tiny):
    model = create_adapter(tiny, **CONFIGS["tied copies"])
    torch.save({name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}, "lora.pt")
    with expect_error("adapter_error", "wte", "ensure_weight_tying"):
        gpt2port.load("lora.pt", base="base", lora_scale=5 / 3)


def assert_same_converted_logits(model, source, tiny, **options):
    gpt2port.convert(source, "out", to="hf", force=True, **options)
    actual_model = type(model.get_base_model()).from_pretrained("out")
    np.testing.assert_allclose(extract_logits(actual_model(tiny.ids)), extract_logits(model(tiny.ids)), atol=5e-4)


CLASSIFIER = {"class_name": "GPT2ForSequenceClassification", "save_options": {"pad_token_id": 100}}


@pytest.mark.parametrize(
    ("prefix", "config"),
    [
        ("model.", {}),
        ("", CLASSIFIER | {"task_type": "SEQ_CLS"}),
        ("net.", {"class_name": "GPT2ForTokenClassification", "task_type": "TOKEN_CLS"}),
    ],
)
def test_the_trainable_parameters_of_a_peft_model_merge_into_a_base(tiny, prefix, config):
    model = create_adapter(tiny, **config)
    state = {prefix + name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    torch.save({"state_dict": state}, "lora.pt")
    assert_same_converted_logits(model, "lora.pt", tiny, base="base", lora_scale=5 / 3)


@pytest.mark.parametrize(("layer", "config"), [("score", CLASSIFIER), ("wte", {"vocab_size": 110})])
def test_a_replaced_layer_takes_the_merge_state_of_the_others(tiny, layer, config):
    model = create_adapter(tiny, target_modules=["c_attn", layer], **config)
    for _ in ("unmerged", "merged"):
        torch.save(model.state_dict(), "model.pt")
        assert_same_converted_logits(model, "model.pt", tiny, base="base", lora_scale=5 / 3)
        model.merge_adapter()
    model.base_model.model.transformer.h[0].attn.c_attn.unmerge()
    torch.save(model.state_dict(), "mixed.pt")
    with expect_error("adapter_error", layer, "other layers"):
        gpt2port.load("mixed.pt", base="base", lora_scale=5 / 3)


def test_the_books_layers_may_adapt_a_new_head(tiny):
    model = tiny.build_book_model()
    torch.save({"model": model.state_dict(), "config": tiny.cfg}, "base.pt")
    model.out_head = torch.nn.Linear(tiny.n_embd, 2)
    peers.require_book_module("appendix_e").replace_linear_with_lora(model.requires_grad_(False), rank=2, alpha=0.5)
    torch.save(perturb_parameters(model).state_dict(), "model.pt")
    assert_same_logits(
        model, "model.pt", tiny, base="base.pt", lora_scale=0.5 / getattr(model.out_head.lora, "rank", 1)
    )


@pytest.mark.parametrize("config", [{}, {"untied": True}, {"vocab_size": 110}])
@pytest.mark.parametrize("layer", ["wte", "lm_head"])
def test_a_saved_embedding_does_not_mask_a_merged_base(tiny, layer, config):
    model = create_adapter(tiny, target_modules=["h.0.attn.c_proj", layer], **config)
    model.merge_and_unload().save_pretrained("merged")
    with expect_error("adapter_error", "includes the adapter already"):
        gpt2port.load("adapter", base="merged")


def test_a_saved_head_restores_a_merged_base(tiny):
    model = create_adapter(tiny, **CONFIGS["head alone"])
    copy.deepcopy(model).merge_and_unload().save_pretrained("merged")
    assert_same_logits(model, "adapter", tiny, base="merged")


def test_an_ambiguous_state_dict_is_rejected(tiny):
    model = create_adapter(tiny, target_modules=["wte"])
    torch.save({name: t for name, t in model.state_dict().items() if "lm_head" not in name}, "headless.pt")
    assert_error(
        run_cli_expecting_error("convert", "headless.pt", "--lora-scale", 1), "adapter_error", "wte", "torch.save"
    )
    model.add_adapter("french", peers.require_module("peft").LoraConfig(target_modules=["c_fc"]))
    torch.save(model.state_dict(), "two.pt")
    assert_error(run_cli_expecting_error("convert", "two.pt", "--lora-scale", 1), "adapter_error", "default", "french")
    torch.save(create_adapter(tiny, trainable_token_indices=[1]).state_dict(), "tokens.pt")
    assert_error(
        run_cli_expecting_error("convert", "tokens.pt", "--lora-scale", 1),
        "adapter_error",
        "tokens.pt",
        "save_pretrained",
    )
    torch.save(create_adapter(tiny, **CONFIGS["tokens and an adapted head"]).state_dict(), "tokens.pt")
    assert_error(
        run_cli_expecting_error("convert", "tokens.pt", "--lora-scale", 1),
        "adapter_error",
        "tokens.pt",
        "save_pretrained",
    )


def create_loralib_model(tiny, enable_lora=(True, False, True), merge_weights=False):
    """Return transformers' class with loralib's layers at scale 2, in training mode. Save its base in `base`."""
    loralib = peers.require_module("loralib")
    tiny.save_hf("base", tie_word_embeddings=False)
    model = tiny.build_hf_model(tie_word_embeddings=False)
    state, options = model.state_dict(), {"r": 2, "lora_alpha": 4, "merge_weights": merge_weights}
    model.transformer.wpe = loralib.Embedding(32, 32, **options)
    for block in model.transformer.h:
        block.attn.c_attn = loralib.MergedLinear(32, 96, enable_lora=list(enable_lora), fan_in_fan_out=True, **options)
        block.attn.c_proj = loralib.Linear(32, 32, fan_in_fan_out=True, **options)
    model.load_state_dict(state, strict=False)
    loralib.mark_only_lora_as_trainable(model, bias="all")
    return perturb_parameters(model).train()


@pytest.mark.parametrize("enable_lora", [(True, False, True), (True, True, False), (False, True, False), (True,) * 3])
def test_a_lora_state_dict_merges_into_a_base(tiny, enable_lora):
    model = create_loralib_model(tiny, enable_lora)
    torch.save({"model_state_dict": peers.require_module("loralib").lora_state_dict(model, "all")}, "lora.pt")
    assert_error(run_cli_expecting_error("convert", "lora.pt", "--lora-scale", 2), "missing_option", "--base")
    targets = None if all(enable_lora) else ",".join(itertools.compress("qkv", enable_lora))
    assert_same_logits(model.eval(), "lora.pt", tiny, base="base", lora_scale=2, lora_targets=targets)
    if targets:
        assert_error(
            run_cli_expecting_error("convert", "lora.pt", "--lora-scale", 2, "--base", "base"),
            "missing_option",
            "--lora-targets LIST",
        )


@pytest.mark.parametrize("is_merged", [False, True])
def test_a_full_loralib_checkpoint_is_never_merged_twice(tiny, is_merged):
    model = create_loralib_model(tiny, merge_weights=True)
    torch.save(model.train(not is_merged).state_dict(), "full.pt")
    model.eval()
    assert_error(
        run_cli_expecting_error("convert", "full.pt", "--lora-scale", 2),
        "missing_option",
        "--base ORIGINAL",
        "--lora-scale 0",
    )
    assert_same_logits(model, "full.pt", tiny, base="base", lora_scale=2, lora_targets="q,v")
    options = {"lora_scale": 0} if is_merged else {"lora_scale": 2, "base": "full.pt", "lora_targets": "q,v"}
    assert_same_logits(model, "full.pt", tiny, n_head=4, from_layout="hf", **options)
    other = TinyGPT2(seed=5, n_ctx=32).save_hf("other")
    for base, targets in [(other, "q,v"), *([("base", "q,k")] if is_merged else [])]:
        error = run_cli_expecting_error(
            "convert", "full.pt", "--lora-scale", 2, "--base", base, "--lora-targets", targets
        )
        assert_error(error, "adapter_error", "c_attn" if base == "base" else "wpe")


def test_one_error_lists_every_missing_fact(tiny):
    model = create_loralib_model(tiny)
    torch.save(model.state_dict(), "full.pt")
    torch.save(peers.require_module("loralib").lora_state_dict(model), "lora.pt")
    lora_flags = "--lora-scale X --lora-targets LIST --base ORIGINAL"
    assert_error(
        run_cli_expecting_error("convert", "lora.pt"), "missing_option", f"gpt2port convert lora.pt {lora_flags}"
    )
    assert_error(
        run_cli_expecting_error("convert", "full.pt"),
        "missing_option",
        f"gpt2port convert full.pt {lora_flags} --n-head N --from hf",
    )
    assert_error(
        run_cli_expecting_error("convert", "lora.pt", "--base", "base", "--dry-run"), "missing_option", "--lora-scale X"
    )


@pytest.mark.parametrize(
    ("enable_lora", "targets", "value"),
    [
        ((False, False, True), "q,v", "--lora-targets q,v"),
        ((True, False, True), "query", "'query'"),
        ((True,) * 3, "q", "full.pt"),
    ],
)
def test_lora_targets_must_match_the_lora_weights(tiny, enable_lora, targets, value):
    torch.save(create_loralib_model(tiny, enable_lora).state_dict(), "full.pt")
    assert_error(
        run_cli_expecting_error("convert", "full.pt", "--lora-scale", 2, "--base", "base", "--lora-targets", targets),
        "invalid_option",
        value,
    )


def test_one_scale_is_rejected_for_several_ranks_unless_they_are_merged(tiny):
    model = create_adapter(tiny, target_modules=["c_attn", "c_fc"], rank_pattern={"c_fc": 7})
    torch.save(model.state_dict(), "before.pt")
    error = run_cli_expecting_error("convert", "before.pt", "--lora-scale", 5 / 3, "--base", "base")
    assert_error(error, "adapter_error", 3, 7, "c_attn", "c_fc", "--class")
    model.merge_adapter()
    torch.save(model.state_dict(), "after.pt")
    assert_same_logits(model, "after.pt", tiny, lora_scale=0, base="base")


def test_a_peft_class_does_not_determine_the_merge_state(tiny):
    model = create_adapter(tiny, target_modules=["c_attn", "c_fc"], rank_pattern={"c_fc": 7})
    torch.save(model.state_dict(), "model.pt")
    Path("factory.py").write_text(
        "import peft, transformers\n"
        "def build():\n"
        "    base = transformers.GPT2LMHeadModel(transformers.GPT2Config.from_pretrained('base'))\n"
        "    return peft.get_peft_model(base, peft.LoraConfig.from_pretrained('adapter'))\n"
    )
    with expect_error("missing_option", 'base="model.pt"'):
        gpt2port.load("model.pt", model_class="factory.py:build")
    assert_same_logits(model, "model.pt", tiny, model_class="factory.py:build", base="model.pt")


def test_an_adapter_is_merged_before_the_weights_of_a_class_are_rewritten(tiny):
    """The class has names of its own, and scales its embeddings, which gpt2port folds into the adapted weight."""
    Path("scaled_model.py").write_text(
        "import models, torch\n"
        "def build():\n"
        "    model = models.TinyGPT2(n_ctx=32).build_book_model()\n"
        "    model.drop_emb.register_forward_hook(lambda module, ids, output: 3 * output)\n"
        "    for block in model.trf_blocks:\n"
        "        block.ff.layers = torch.nn.Sequential(block.ff.layers)\n"
        "    return model\n"
    )
    peft, base = peers.require_module("peft"), runpy.run_path("scaled_model.py")["build"]()
    torch.save(base.state_dict(), "base.pt")
    config = peft.LoraConfig(r=2, lora_alpha=4, target_modules=["pos_emb", "out_proj", "layers.0.2"])
    model = perturb_parameters(peft.get_peft_model(base, config))
    model.save_pretrained("adapter")
    torch.save(model.state_dict(), "model.pt")
    assert_same_logits(model, "adapter", tiny, base="base.pt", model_class="scaled_model.py:build")
    assert_same_logits(model, "model.pt", tiny, base="model.pt", lora_scale=2, model_class="scaled_model.py:build")


def test_the_lora_weights_of_the_books_layers_merge_into_a_base(tiny):
    model = tiny.build_book_model().requires_grad_(False)
    torch.save({"model": model.state_dict(), "config": tiny.cfg}, "base.pt")
    peers.require_book_module("appendix_e").replace_linear_with_lora(model, rank=2, alpha=0.5)
    torch.save({name: t for name, t in perturb_parameters(model).state_dict().items() if "lora" in name}, "lora.pt")
    rank_scale = 0.5 / getattr(model.out_head.lora, "rank", 1)  # editions differ in whether they divide by the rank
    assert_same_logits(model, "lora.pt", tiny, base="base.pt", lora_scale=rank_scale)


def test_one_scale_is_rejected_if_an_embedded_config_has_an_alpha_pattern(tiny):
    model = create_adapter(tiny, alpha_pattern={"h.1.attn.c_attn": 32})
    torch.save({"model": model.state_dict(), "lora_config": model.peft_config["default"].to_dict()}, "model.pt")
    with expect_error("adapter_error", "model.pt", "alpha_pattern"):
        gpt2port.load("model.pt", lora_scale=5 / 3, base="base")


def test_the_trained_class_determines_the_head(tiny):
    classifier = {"class_name": "GPT2ForSequenceClassification"}
    assert_same_logits(create_adapter(tiny, save_options=classifier, task_type="CAUSAL_LM"), "adapter", tiny)
    create_adapter(tiny, **classifier)  # without a task_type, PEFT does not save the head
    with expect_error("adapter_error", "score.weight"):
        gpt2port.load("adapter")


@pytest.mark.parametrize("source", ["adapter", "model.pt"])
def test_a_16_bit_base_does_not_round_the_update(tiny, source):
    peft, transformers = peers.require_module("peft"), peers.require_module("transformers")
    tiny.build_hf_model().bfloat16().save_pretrained("base")
    base = transformers.GPT2LMHeadModel.from_pretrained("base", dtype=torch.bfloat16)
    extras = {"trainable_token_indices": tiny.ids[0, :2].tolist()} if source == "adapter" else {}
    model = perturb_parameters(
        peft.get_peft_model(base, peft.LoraConfig(r=3, lora_alpha=5, target_modules=ALL_LINEAR, **extras))
    )
    model.save_pretrained("adapter")
    torch.save(model.state_dict(), "model.pt")
    options = {"lora_scale": 5 / 3, "base": "base"} if source == "model.pt" else {}
    assert gpt2port.convert(source, "out.pth", verify=False, **options).dtype == "float32"
    assert_same_logits(model.float(), "out.pth", tiny)


def test_an_adapter_does_not_determine_the_activation_of_a_base_without_a_config(tiny):
    model = create_adapter(tiny)
    torch.save(tiny.build_hf_model().state_dict(), "hf.pt")
    gpt2port.convert("base", "book.pth", verify=False)
    torch.save(torch.load("book.pth"), "gptmodel.pt")
    for layout in ("hf", "gptmodel"):
        assert_error(
            run_cli_expecting_error("convert", "adapter", "--base", f"{layout}.pt", "--n-head", 4),
            "missing_option",
            f"--from {layout}",
        )
        assert_same_logits(model, "adapter", tiny, base=f"{layout}.pt", n_head=4, from_layout=layout)


@pytest.mark.quick
@pytest.mark.parametrize("is_input_first", [False, True])
def test_a_merged_weight_is_bit_identical_in_any_region(is_input_first):
    rng = np.random.default_rng(0)
    weight, lora_a, lora_b, magnitude = (rng.normal(size=shape) for shape in [(1100, 150), (40, 150), (1100, 40), 1100])
    expected = weight + 0.3 * lora_b @ lora_a
    expected *= (magnitude / np.linalg.norm(expected, axis=1))[:, None]
    lora = LoraWeights(InMemoryTensor(lora_a), InMemoryTensor(lora_b), InMemoryTensor(magnitude))
    merged = merge_lora(InMemoryTensor(weight.T if is_input_first else weight), lora, 0.3, is_input_first)
    actual = merged.view_all()
    np.testing.assert_allclose(actual.T if is_input_first else actual, expected, atol=1e-12)
    for _ in range(30):
        region = tuple(slice(*sorted(rng.choice(length + 1, 2, replace=False))) for length in merged.shape)
        assert np.array_equal(merged.view(region), actual[region])


def test_a_token_classifiers_adapter_gives_a_token_classifier(tiny):
    class_name = "GPT2ForTokenClassification"
    model = create_adapter(
        tiny, class_name, load_options={"num_labels": 3}, task_type="TOKEN_CLS", target_modules=ALL_LINEAR
    )
    gpt2port.convert("adapter", "out", to="hf", prove=True)
    merged = getattr(peers.require_module("transformers"), class_name).from_pretrained("out")
    np.testing.assert_allclose(extract_logits(merged(tiny.ids)), extract_logits(model(tiny.ids)), atol=2e-4)


# ---- Weights that may be merged already.


@pytest.mark.parametrize("name", ["plain", "dora", "biases", "head alone", "embedding alone", "resized", "tokens"])
def test_adjacent_weights_get_the_lora_update_once(tiny, name):
    model = create_adapter(tiny, **CONFIGS[name])
    for adjacent_model in (tiny.build_hf_model(), copy.deepcopy(model).merge_and_unload()):
        adjacent_model.save_pretrained("adapter")
        assert_same_logits(model, "adapter", tiny)


def test_adjacent_weights_that_the_base_does_not_explain_are_rejected_with_both_alternatives(tiny):
    model = create_adapter(tiny)
    TinyGPT2(seed=5, n_ctx=32).save_hf("other")
    weights = str(tiny.save_hf("adapter") / "model.safetensors")
    for name in ["missing", "org/model", "", "other"]:
        edit_config(base_model_name_or_path=name)
        code = "adapter_error" if name == "other" else "missing_option"
        assert_error(run_cli_expecting_error("convert", "adapter"), code, f"--base {weights}")
        assert_same_logits(model, "adapter", tiny, base=weights)
    tiny.assert_same_logits(gpt2port.load(weights))


@pytest.mark.parametrize("use_dora", [False, True])
def test_a_state_dict_after_merge_adapter_is_not_merged_again(tiny, use_dora):
    model = create_adapter(tiny, use_dora=use_dora, target_modules=ALL_LINEAR)
    torch.save(model.state_dict(), "before.pt")
    model.merge_adapter()
    torch.save(model.state_dict(), "after.pt")
    for source, scale in [("before.pt", 5 / 3), ("after.pt", 5 / 3), ("after.pt", 0)]:
        assert_same_logits(model, source, tiny, lora_scale=scale, base="base")
    assert_error(
        run_cli_expecting_error("convert", "before.pt", "--lora-scale", 0, "--base", "base"),
        "adapter_error",
        "before.pt",
        "c_attn",
    )
    for source in ("before.pt", "after.pt"):
        assert_error(
            run_cli_expecting_error("convert", source, "--lora-scale", 5 / 3, "--n-head", 4, "--from", "hf"),
            "missing_option",
            "--base ORIGINAL",
        )


def test_a_lora_state_dict_is_rejected_at_scale_0(tiny):
    torch.save(peers.require_module("loralib").lora_state_dict(create_loralib_model(tiny)), "lora.pt")
    assert_error(
        run_cli_expecting_error("convert", "lora.pt", "--lora-scale", 0, "--base", "base"),
        "invalid_option",
        "--lora-scale 0",
    )


# ---- The base's config, and the adapter's sidecar files.

NONDEFAULT_CONFIGS = [
    {"activation_function": "relu"},
    {"layer_norm_epsilon": 0.1},
    {"scale_attn_by_inverse_layer_idx": True},
    {"n_head": 2},
]


@pytest.mark.parametrize("changes", NONDEFAULT_CONFIGS)
def test_a_state_dict_inherits_the_hyperparameters_settings_and_tokenizer_of_its_base(changes):
    tiny = TinyGPT2(n_vocab=300)
    model = create_adapter(tiny, save_options=changes | {"eos_token_id": 7})
    tokenizer = train_tokenizer("base")
    torch.save(model.state_dict(), "model.pt")
    gpt2port.convert("model.pt", "out", to="hf", base="base", lora_scale=5 / 3, verify=False)
    loaded_model = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("out")
    np.testing.assert_allclose(extract_logits(loaded_model(tiny.ids)), extract_logits(model(tiny.ids)), atol=5e-4)
    assert loaded_model.config.eos_token_id == 7
    assert gpt2port.load_tokenizer("out").encode("the fox") == tokenizer.encode("the fox").ids
    assert_error(
        run_cli_expecting_error("convert", "model.pt", "--lora-scale", 1, "--base", "adapter"),
        "adapter_error",
        "adapter_model.safetensors",
        "--base",
    )


@pytest.mark.parametrize("changes", NONDEFAULT_CONFIGS)
def test_the_adapters_sidecar_config_may_not_contradict_the_base(tiny, changes):
    model = create_adapter(tiny, load_options=changes)
    model.config.save_pretrained("adapter")
    assert_error(run_cli_expecting_error("convert", "adapter"), "adapter_error", Path("adapter/config.json"))
    assert_same_logits(model, "adapter", tiny, base=tiny.save_hf("copy", **changes))


@pytest.mark.parametrize("has_config", [False, True])
def test_the_value_head_that_trl_saves_with_an_adapter_is_preserved(tiny, has_config):
    model = create_adapter(tiny)
    head = {"v_head.summary.weight": torch.randn(1, 32), "v_head.summary.bias": torch.randn(1)}
    torch.save(head, "adapter/pytorch_model.bin")
    if has_config:
        model.config.save_pretrained("adapter")
    gpt2port.convert("adapter", "out", to="hf")
    written = peers.require_module("safetensors.torch").load_file("out/model.safetensors")
    assert all(torch.equal(written[name], tensor) for name, tensor in head.items())
    assert_same_logits(model, "out", tiny)


@pytest.mark.parametrize(
    ("class_name", "targets", "output"),
    [
        ("GPT2ForQuestionAnswering", ["c_attn"], "start_logits"),
        ("GPT2ForQuestionAnswering", ["qa_outputs"], "start_logits"),
        ("GPT2DoubleHeadsModel", ["c_attn", "summary"], "mc_logits"),
    ],
)
def test_the_bases_extra_head_is_preserved_and_merged(tiny, class_name, targets, output):
    model = create_adapter(tiny, class_name, save_options={"class_name": class_name}, target_modules=targets)
    torch.save(model.state_dict(), "model.pt")
    for source, scale in [("adapter", None), ("model.pt", 5 / 3)]:
        gpt2port.convert(source, f"{source}-merged", to="hf", base="base", lora_scale=scale, verify=False)
        loaded_model = getattr(peers.require_module("transformers"), class_name).from_pretrained(f"{source}-merged")
        torch.testing.assert_close(loaded_model(tiny.ids)[output], model(tiny.ids)[output], atol=5e-4, rtol=0)


def test_lora_bias_on_the_lm_head_becomes_a_head_bias(tiny):
    model = create_adapter(tiny, target_modules=["lm_head"], lora_bias=True)
    torch.save(model.state_dict(), "model.pt")
    assert_same_logits(model, "adapter", tiny)
    assert_same_logits(model, "model.pt", tiny, lora_scale=5 / 3, base="model.pt", n_head=4, from_layout="hf")
    assert_same_logits(model, "model.pt", tiny, lora_scale=5 / 3, base="base")
    gpt2port.convert("adapter", "out.pth")
    assert_same_logits(model, "out.pth", tiny)


def test_a_base_that_is_no_local_model_is_reported_under_its_configured_name(server, tiny):
    create_adapter(tiny)
    Path("empty").mkdir()
    for name in ["models/mine", str(Path("empty").absolute()), "org/missing"]:
        edit_config(base_model_name_or_path=name)
        error = run_cli_expecting_error("convert", "adapter")
        assert_error(error, "missing_option", repr(name), "--base")
        assert "models/models" not in str(error) and "models/org" not in str(error)
        assert bool(server.log) == (name == "org/missing")


def test_the_configured_base_may_be_a_flax_directory(tiny):
    model = create_adapter(tiny)
    tree = {}
    for name, tensor in tiny.build_hf_model().transformer.state_dict().items():
        *path, role = name.split(".")
        if role == "weight":
            role = {"w": "embedding", "l": "scale", "c": "kernel"}[path[-1][0]]
        values = (tensor.T if role == "kernel" else tensor).numpy()
        packed = peers.require_module("msgpack").packb((values.shape, "float32", values.tobytes()))
        branch = tree
        for key in ["transformer", *path]:
            branch = branch.setdefault(key, {})
        branch[role] = peers.require_module("msgpack").ExtType(1, packed)
    Path("base/flax_model.msgpack").write_bytes(peers.require_module("msgpack").packb(tree))
    Path("base/model.safetensors").unlink()
    assert_same_logits(model, "adapter", tiny)
