"""The README and the license files that `push` uploads."""

from pathlib import Path

import huggingface_hub
import pytest
import torch

import gpt2port
import peers
from models import TinyGPT2, train_tokenizer

CARD = "---\nlicense: mit  # the author's choice\nlanguage: [fr]\n---\n# Mon modèle\n\nlibrary_name: in the body\n"


@pytest.fixture(autouse=True)
def _skip_proof(monkeypatch):
    monkeypatch.setattr("gpt2port.api.push.is_installed", lambda program: False)


def push_files(server, source, **options):
    gpt2port.push(source, "me/model", **options)
    return server.repos["me/model"]["files"]


@pytest.mark.parametrize("source", ["model", "model/model.safetensors", "hf://org/model"])
def test_the_sources_readme_and_license_are_uploaded(server, tiny, source):
    tiny.save_hf("model")
    Path("model/README.md").write_text(CARD, encoding="utf-16")
    Path("model/LICENSE.txt").write_bytes(b"Copyright \xa9\r\n")
    Path("model/notes.txt").write_text("private")
    server.host_repo("org/model", Path("model"))
    files = push_files(server, source)
    assert files["README.md"] == CARD.encode() and files["LICENSE.txt"] == b"Copyright \xa9\r\n"
    assert "notes.txt" not in files


def test_readme_next_to_a_standalone_checkpoint_is_not_published(server, tiny):
    torch.save(tiny.build_nanogpt_checkpoint(), "ckpt.pt")
    Path("README.md").write_text("Internal project notes")
    assert b"Internal" not in push_files(server, "ckpt.pt")["README.md"]


def test_the_repositorys_readme_and_license_are_not_replaced(server, tiny):
    existing = {"README.md": b"edited on the Hub", "LICENSE": b"old terms"}
    server.repos["me/model"] = {"private": True, "files": dict(existing)}
    tiny.save_hf("model")
    for name in [*existing, "NOTICE"]:
        Path("model", name).write_text("local")
    files = push_files(server, "model", force=True)
    assert existing.items() <= files.items() and files["NOTICE"] == b"local"


def test_a_card_for_another_library_names_transformers(server, tiny):
    (tiny.save_hf("model") / "README.md").write_text("---\nlicense: mit\nlibrary_name: peft\n---\nText\n")
    card = huggingface_hub.ModelCard(push_files(server, "model")["README.md"].decode())
    assert card.data.to_dict() == {"license": "mit", "library_name": "transformers"} and card.text == "Text\n"


@pytest.mark.parametrize("has_tokenizer", [True, False])
@pytest.mark.parametrize(
    "class_name", ["GPT2LMHeadModel", "GPT2ForSequenceClassification", "GPT2ForTokenClassification"]
)
def test_the_generated_cards_example_loads_the_pushed_class(server, class_name, has_tokenizer):
    transformers = peers.require_module("transformers")
    TinyGPT2(n_vocab=300, n_ctx=512).build_hf_model(class_name).save_pretrained("model")
    if has_tokenizer:
        train_tokenizer("model")
    Path("me/model").mkdir(parents=True)  # transformers prefers a local directory to the Hub
    for name, data in push_files(server, "model").items():
        Path("me/model", name).write_bytes(data)
    card = huggingface_hub.ModelCard.load("me/model/README.md")
    exec(card.text.partition("```python")[2].partition("```")[0], {})
    (auto_class,) = transformers.pipelines.SUPPORTED_TASKS[card.data.pipeline_tag]["pt"]
    assert type(auto_class.from_pretrained("me/model")).__name__ == class_name


@pytest.mark.parametrize("is_absolute", [True, False])
def test_merged_adapters_card_has_no_local_base_model_or_adapter_tag(server, tiny, is_absolute):
    peft = peers.require_module("peft")
    base = tiny.save_hf("private-run/base")
    model = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained(
        str(base.absolute()) if is_absolute else "private-run/base"
    )
    peft.get_peft_model(model, peft.LoraConfig(r=2, fan_in_fan_out=True)).save_pretrained("adapter")
    assert "private-run" in Path("adapter/README.md").read_text(encoding="utf-8")
    text = push_files(server, "adapter")["README.md"].decode()
    assert "private-run" not in text and "base_model" not in text
    assert "lora" in huggingface_hub.ModelCard(text).data.tags


def test_base_model_on_the_hub_stays_in_the_card(server, tiny):
    card = "---\nbase_model: org/base\ntags: [base_model:adapter:org/base, story]\n---\nText\n"
    (tiny.save_hf("model") / "README.md").write_text(card)
    pushed = huggingface_hub.ModelCard(push_files(server, "model")["README.md"].decode())
    assert pushed.data.to_dict() == {"base_model": "org/base", "tags": ["story"]} and pushed.text == "Text\n"
