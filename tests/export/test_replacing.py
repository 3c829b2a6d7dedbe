"""--force replaces a model, and no other file of the user's."""

import pickle
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo
from assertions import assert_error, assert_has_note, expect_error
from commands import run_cli, run_cli_expecting_error, snapshot_directory
from gpt2port.utils.staging import stage_output
from models import TinyGPT2, train_tokenizer

TINY = TinyGPT2(n_vocab=300)


def encode_sample(directory):
    return peers.require_module("transformers").AutoTokenizer.from_pretrained(directory).encode("the lazy fox")


@pytest.mark.quick
def test_existing_tokenizer_is_kept_if_model_has_none():
    expected = train_tokenizer("out")
    before = snapshot_directory("out")
    assert_has_note(gpt2port.save(TINY.build_hf_model(), "out", to="hf").notes, "tokenizer_assumed", "in out")
    gpt2port.save(TINY.build_hf_model(), "out", to="hf", force=True)
    assert (
        before.items() <= snapshot_directory("out").items()
        and encode_sample("out") == expected.encode("the lazy fox").ids
    )


@pytest.mark.parametrize("n_vocab", [320, 50257])
def test_incompatible_existing_tokenizer_requires_option(real_124m, n_vocab):
    train_tokenizer(TINY.save_hf("out"))
    assert_error(
        run_cli_expecting_error(
            "convert", TinyGPT2(n_vocab=n_vocab).save_hf("new"), "--to", "hf", "-o", "out", "--force"
        ),
        "destination_conflict",
        "--tokenizer",
    )
    before = encode_sample("out")
    run_cli("convert", "new", "--to", "hf", "-o", "out", "--force", "--tokenizer", "out")
    assert encode_sample("out") == before


@pytest.mark.quick
def test_own_tokenizer_replaces_old_one_but_not_unrelated_vocab_txt():
    train_tokenizer("old", special_tokens=["<s>", "<|endoftext|>"])
    peers.require_module("transformers").GPT2Tokenizer.from_pretrained("old").save_pretrained(TINY.save_hf("out"))
    Path("out/vocab.txt").write_text("my word list")
    expected = train_tokenizer(TINY.save_hf("new"))
    run_cli("convert", "new", "--to", "hf", "-o", "out", "--force")
    assert encode_sample("out") == expected.encode("the lazy fox").ids
    assert Path("out/vocab.txt").read_text() == "my word list"


@pytest.mark.quick
def test_old_adapter_config_is_renamed(tiny):
    Path("out").mkdir()
    Path("out/adapter_config.json").write_text('{"peft_type": "LORA"}')
    Path("out/adapter_model.safetensors").write_text("weights")
    assert_error(
        run_cli_expecting_error("convert", tiny.save_hf("new"), "--to", "hf", "-o", "out"),
        "destination_conflict",
        "adapter_config.json",
        "--force",
    )
    Path("out/adapter_config.json.old").write_text("earlier")
    assert_has_note(gpt2port.convert("new", "out", to="hf", force=True).notes, "adapter_config_renamed", ".old.old")
    assert Path("out/adapter_config.json.old.old").read_text() == '{"peft_type": "LORA"}'
    assert peers.require_module("transformers.utils").find_adapter_config_file("out") is None
    assert sorted(path.name for path in Path("out").glob("adapter*")) == [
        "adapter_config.json.old",
        "adapter_config.json.old.old",
        "adapter_model.safetensors",
    ]


@pytest.mark.parametrize("name", ["m.ort", "m.H5", "m.npz"])
def test_unsupported_output_suffix_is_refused(tf_directory, name):
    assert_error(run_cli_expecting_error("convert", tf_directory, "-o", name), "invalid_option", name, ".safetensors")


def test_tokenizer_from_parent_directory_replaces_none():
    train_tokenizer("run")
    expected = train_tokenizer("out", special_tokens=["<s>", "<|endoftext|>"])
    gpt2port.convert(TINY.save_hf("run/checkpoint-5"), "out", to="hf", force=True)
    assert (
        encode_sample("out") == expected.encode("the lazy fox").ids != train_tokenizer("run").encode("the lazy fox").ids
    )


def test_character_table_without_replacement_is_kept():
    Path("out").mkdir()
    Path("out/meta.pkl").write_bytes(table := pickle.dumps({"stoi": {"a": 0}, "itos": {0: "a"}}))
    train_tokenizer(TINY.save_hf("new", activation_function="gelu"))
    gpt2port.convert("new", "out", to="nanogpt", force=True)
    assert Path("out/meta.pkl").read_bytes() == table and gpt2port.load_tokenizer("out").n_vocab == 300


def test_output_shadowed_by_another_model_is_refused(tiny):
    new = tiny.save_hf("new", activation_function="gelu")
    assert_error(
        run_cli_expecting_error("convert", new, "--to", "nanogpt", "-o", tiny.save_hf("out"), "--force"),
        "destination_conflict",
        "model.safetensors",
    )


@pytest.mark.parametrize("name", ["tokenizer.model", "spiece.model"])
def test_unrelated_sentencepiece_model_is_kept(name):
    train_tokenizer(TINY.save_hf("out"), special_tokens=["<s>", "<|endoftext|>"])
    Path("out", name).write_bytes(b"for another experiment")
    expected = train_tokenizer(TINY.save_hf("new"))
    run_cli("convert", "new", "--to", "hf", "-o", "out", "--force")
    assert Path("out", name).read_bytes() == b"for another experiment"
    assert encode_sample("out") == expected.encode("the lazy fox").ids


def save_tokenizer_with_named_template(directory):
    train_tokenizer(directory)
    tokenizer = peers.require_module("transformers").GPT2Tokenizer.from_pretrained(directory)
    tokenizer.chat_template = {"default": "old", "tool_use": "old tools"}
    tokenizer.save_pretrained(directory)
    Path(directory, "additional_chat_templates/notes.txt").write_text("mine")


def test_named_templates_are_removed_with_old_tokenizer():
    save_tokenizer_with_named_template(TINY.save_hf("out"))
    train_tokenizer(TINY.save_hf("new"))
    run_cli("convert", "new", "--to", "hf", "-o", "out", "--force")
    assert not peers.require_module("transformers").AutoTokenizer.from_pretrained("out").chat_template
    assert [path.name for path in Path("out/additional_chat_templates").iterdir()] == ["notes.txt"]


def test_kept_tokenizer_keeps_named_template_paths():
    save_tokenizer_with_named_template("out")
    before = snapshot_directory("out")
    gpt2port.save(TINY.build_hf_model(), "out", to="hf")
    assert before.items() <= snapshot_directory("out").items() and not Path("out/tool_use.jinja").exists()


def test_source_deleted_during_conversion_is_named_in_error(tiny, monkeypatch):
    weights = Path(tiny.save_hf("source"), "model.safetensors")
    monkeypatch.setattr("gpt2port.api.convert.stage_output", lambda path: weights.unlink() or stage_output(path))
    with expect_error("resource_error", weights):
        gpt2port.convert("source", "out.pth")


@pytest.mark.parametrize("kind", ["wordpiece", "xlm_roberta", "sentencepiece_unigram"])
@pytest.mark.parametrize("route", ["adopted", "named", "named for another directory"])
def test_existing_tokenizer_encodes_equally_under_new_config(kind, route):
    expected = tokenizer_zoo.save_tokenizer(kind, "out")
    tiny = TinyGPT2(n_vocab=expected.size)
    tiny.save_hf("out", **expected.config)
    output = "other" if route == "named for another directory" else "out"
    gpt2port.convert(tiny.save_hf("new"), output, to="hf", force=True, tokenizer=None if route == "adopted" else "out")
    assert encode_sample(output) == expected.encode("the lazy fox")


def test_kept_tokenizer_config_is_unchanged_and_config_names_class():
    expected = tokenizer_zoo.save_tokenizer("wordpiece", "out")
    Path("out/tokenizer_config.json").write_text('{"model_max_length": 16}')
    TinyGPT2(n_vocab=expected.size).save_hf("out", **expected.config)
    gpt2port.convert(TinyGPT2(n_vocab=expected.size).save_hf("new"), "out", to="hf", force=True)
    assert Path("out/tokenizer_config.json").read_text() == '{"model_max_length": 16}'
    assert encode_sample("out") == expected.encode("the lazy fox")


@pytest.mark.filterwarnings("ignore:.*assumed")
@pytest.mark.parametrize("route", ["load and save", "a loose file"])
def test_guessed_tokenizer_replaces_none_on_any_route(route):
    train_tokenizer("run")
    expected = train_tokenizer("out", special_tokens=["<s>", "<|endoftext|>"])
    if route == "load and save":
        gpt2port.save(gpt2port.load(TINY.save_hf("run/checkpoint-5")), "out", to="hf", force=True)
    else:
        torch.save(TINY.build_hf_model().state_dict(), "run/weights.pt")
        gpt2port.convert("run/weights.pt", "out", to="hf", force=True, n_head=4, from_layout="hf")
    assert encode_sample("out") == expected.encode("the lazy fox").ids


def test_unrelated_tokenizer_model_is_kept_by_second_run():
    expected = tokenizer_zoo.save_tokenizer("wordpiece_added_tokens", "new")
    TinyGPT2(n_vocab=expected.size).save_hf("new", **expected.config)
    Path(TINY.save_hf("out"), "tokenizer.model").write_bytes(b"my own word2vec")
    for _ in range(2):
        run_cli("convert", "new", "--to", "hf", "-o", "out", "--force")
    assert Path("out/tokenizer.model").read_bytes() == b"my own word2vec"


@pytest.mark.parametrize("is_linked", [True, False])
def test_unrelated_chat_template_is_not_deleted(is_linked):
    save_tokenizer_with_named_template("elsewhere")
    Path("out").mkdir()
    if is_linked:
        train_tokenizer("out")
        Path("out/additional_chat_templates").symlink_to("../elsewhere/additional_chat_templates")
    else:
        Path("out/chat_template.jinja").write_text("mine")
    train_tokenizer(TINY.save_hf("new"))
    assert_error(
        run_cli_expecting_error("convert", "new", "--to", "hf", "-o", "out", "--force"),
        "destination_conflict",
        ".jinja",
    )


def test_tokenizer_incompatible_with_configured_class_is_not_adopted():
    train_tokenizer("out")
    source = TINY.save_hf("new", tokenizer_class="BertTokenizer")
    assert_error(
        run_cli_expecting_error("convert", source, "--to", "hf", "-o", "out", "--force"),
        "destination_conflict",
        "--tokenizer",
    )


def test_stop_ids_follow_kept_tokenizer():
    train_tokenizer("run")
    train_tokenizer("out", special_tokens=["<pad>", "<s>", "<|endoftext|>"])
    gpt2port.convert(TINY.save_hf("run/checkpoint-5", eos_token_id=0, bos_token_id=0), "out", to="hf")
    assert peers.require_module("transformers").GenerationConfig.from_pretrained("out").eos_token_id == 2
