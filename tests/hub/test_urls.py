"""URLs from a browser work as a source, or raise an error with the right command."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import pytest
import torch

import gpt2port
from assertions import assert_error, expect_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.hub import repos
from gpt2port.hub.addresses import parse_hub_source
from models import TinyGPT2, train_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*optimizer")

ROOT_MODEL, SUBFOLDER_MODEL, STANDALONE_MODEL = (TinyGPT2(seed=seed, n_vocab=300) for seed in (1, 2, 3))


@pytest.fixture
def hub_server(server):
    train_tokenizer(ROOT_MODEL.save_hf("repo"))
    SUBFOLDER_MODEL.build_hf_model().save_pretrained("repo/runs/v1.0", max_shard_size="60KB")
    torch.save(STANDALONE_MODEL.build_nanogpt_checkpoint(), "repo/my model (1)+é.pt")
    server.host_repo("org/model", Path("repo"))
    server.host_repo("plain", Path("repo"))
    return server


MODELS_BY_URL = [
    ("https://huggingface.co/org/model", ROOT_MODEL),
    ("https://huggingface.co/org/model/?library=transformers#usage", ROOT_MODEL),
    ("HTTP://www.HuggingFace.co/org/model/tree/main/", ROOT_MODEL),
    ("huggingface.co/org/model", ROOT_MODEL),
    ("hf.co/plain/tree/v1", ROOT_MODEL),
    ("https://hf.co/org/model/blob/main/config.json", ROOT_MODEL),
    ("https://huggingface.co/org/model/commit/" + "c" * 40, ROOT_MODEL),
    ("https://huggingface.co/org/model/resolve/main/model.safetensors?download=true", ROOT_MODEL),
    ("https://huggingface.co/org/model/tree/refs%2Fpr%2F1/runs/v1.0", SUBFOLDER_MODEL),
    ("https://huggingface.co/org/model/blob/work/new/runs/v1.0/model.safetensors.index.json", SUBFOLDER_MODEL),
    ("https://huggingface.co/org/model/blob/main/my%20model%20(1)%2B%C3%A9.pt", STANDALONE_MODEL),
    ("https://huggingface.co/org/model?show_file_info=my+model+(1)%2B%C3%A9.pt", STANDALONE_MODEL),
    ("https://huggingface.co/org/model/tree/main/runs?show_file_info=runs%2Fv1.0%2Fconfig.json", SUBFOLDER_MODEL),
    ("https://huggingface.co/org/model/tree/refs/pr/1?show_file_info=runs/v1.0/config.json", SUBFOLDER_MODEL),
    ("https://huggingface.co/org/model/blob/main/model.safetensors?show_file_info=model.safetensors", ROOT_MODEL),
    ("https://huggingface.co/org/model/tree/main/runs/v1.0?show_file_info=config.json", ROOT_MODEL),
    ("https://huggingface.co/org/model.git", ROOT_MODEL),
    ("hf://org/model/my model (1)+é.pt", STANDALONE_MODEL),
]


def test_urls_load_online_and_offline(hub_server, monkeypatch):
    for url, model in MODELS_BY_URL:
        assert not gpt2port.inspect(url).problems, url
        model.assert_same_logits(gpt2port.load(url))
        with monkeypatch.context() as patch:
            patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            model.assert_same_logits(gpt2port.load(url))


def test_shard_url_selects_its_model(hub_server):
    shard = max(Path("repo/runs/v1.0").glob("model-*")).name
    SUBFOLDER_MODEL.assert_same_logits(gpt2port.load(f"https://huggingface.co/org/model/blob/main/runs/v1.0/{shard}"))


@pytest.mark.parametrize("lists_files", [True, False])
def test_file_is_fetched_with_its_prefixed_tokenizer_files(server, lists_files):
    train_tokenizer(ROOT_MODEL.save_hf("original"))
    gpt2port.convert("original", "repo/model.bin", to="llmc")
    server.host_repo("org/model", Path("repo"))
    server.lists_files = lists_files
    assert (
        gpt2port.inspect("hf://org/model/model.bin").tokenizer == gpt2port.inspect("repo/model.bin").tokenizer != "none"
    )


@pytest.mark.parametrize(
    ("layout", "file"),
    [("openai", "model.ckpt"), ("onnx", "onnx/model.onnx"), ("llmc", ""), ("nanogpt", ""), ("gguf", ""), ("hf", "")],
)
def test_an_output_converts_from_the_hub_to_the_same_bytes_as_from_disk(server, layout, file):
    train_tokenizer(ROOT_MODEL.save_hf("original"))
    Path("original/generation_config.json").write_text('{"eos_token_id": [5, 7], "temperature": 0.3}')
    activation = "exact" if layout == "nanogpt" else None
    gpt2port.convert("original", "repo/", to=layout, activation=activation, verify=False)

    def convert_and_read(source):
        gpt2port.convert(source, "out", to="hf", verify=False)
        files = {path.name: path.read_bytes() for path in Path("out").iterdir()}
        shutil.rmtree("out")
        return files

    expected = convert_and_read("repo")
    assert json.loads(expected["generation_config.json"])["eos_token_id"] == [5, 7]
    for name, path in {"root": "", "file": file}.items():  # each has its own cache
        server.host_repo(f"org/{name}", Path("repo"))
        assert convert_and_read(f"hf://org/{name}/{path}") == expected


def test_checkpoint_file_selects_the_step(server):
    ROOT_MODEL.save_tf("repo")
    for path in SUBFOLDER_MODEL.save_tf("other").glob("model.ckpt.*"):
        path.rename(Path("repo", path.name.replace("model.ckpt", "step-2")))
    Path("repo/checkpoint").write_text('model_checkpoint_path: "step-2"')
    server.host_repo("org/model", Path("repo"))
    SUBFOLDER_MODEL.assert_same_logits(gpt2port.load("hf://org/model"))
    ROOT_MODEL.assert_same_logits(gpt2port.load("hf://org/model/model.ckpt"))
    Path("repo/step-2.index").unlink()
    server.host_repo("org/broken", Path("repo"))
    assert_error(run_cli_expecting_error("inspect", "hf://org/broken"), "source_not_found", "step-2.index")


def test_missing_file_is_reported_for_a_revision_with_slashes(hub_server):
    error = run_cli_expecting_error("inspect", "hf://org/model@refs/pr/1/missing.gguf")
    assert_error(error, "source_not_found")
    assert str(error).count("missing.gguf") == 2 and str(error).count("refs/pr") == 1  # the cause names no revision


@pytest.mark.quick
def test_address_is_rejected_or_stays_inside_its_repository():
    starts = ["hf://", "hf://a/b", "https://huggingface.co/a/b", "hf.co/a/b/blob/main/", "hf.co/a?show_file_info="]
    parts = ["/", "/", "a", "b.pt", "..", ".", "%2E", "%2F", "%5C", "%", "%00", "@", ":", "?", "#", "\\", "é", "\udcff"]
    rng, parsed_count = random.Random(0), 0
    for _ in range(5000):
        with contextlib.suppress(gpt2port.Gpt2PortError):
            address = parse_hub_source(rng.choice(starts) + "".join(rng.choices(parts, k=rng.randint(0, 6))))
            for candidate in repos.parse_address(address):
                path = "/".join([candidate.repo, candidate.revision, candidate.subfolder, candidate.file]).encode()
                assert b".." not in path.split(b"/") and not set(path) & set(b"\\:\0")
            parsed_count += 1
    assert parsed_count > 500


def test_repository_with_several_models_is_ambiguous_even_if_one_is_cached(server, monkeypatch):
    Path("repo").mkdir()
    for name, model in {"a.pt": ROOT_MODEL, "b.pt": SUBFOLDER_MODEL}.items():
        torch.save(model.build_nanogpt_checkpoint(), Path("repo", name))
    server.host_repo("org/model", Path("repo"))
    SUBFOLDER_MODEL.assert_same_logits(gpt2port.load("hf://org/model/b.pt"), atol=5e-3)  # nanoGPT has the exact GELU
    error = run_cli_expecting_error("convert", "https://huggingface.co/org/model")
    assert_error(error, "missing_option", "a.pt, b.pt", "hf://org/model/a.pt")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", "HF_HUB_OFFLINE")


def test_a_url_names_a_tokenizer_and_the_repository_to_push_to(hub_server):
    SUBFOLDER_MODEL.save_hf("bare")
    run_cli("push", "bare", "https://huggingface.co/me/copy/", "--tokenizer", "hf.co/org/model/blob/main/vocab.json")
    assert hub_server.repos["me/copy"]["files"]["merges.txt"] == Path("repo/merges.txt").read_bytes()


def test_address_with_a_space_is_not_parsed_as_a_prompt(hub_server):
    assert run_cli("generate", "hf://org/model/my model (1)+é.pt", input="the").stdout.startswith("the")


def test_existing_directory_takes_precedence_over_a_url(hub_server):
    SUBFOLDER_MODEL.save_hf("huggingface.co/org/model")
    SUBFOLDER_MODEL.assert_same_logits(gpt2port.load("huggingface.co/org/model"))
    assert not hub_server.log


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("org/model", "hf://org/model"),
        ("https://huggingface.co/datasets/org/texts/tree/main", "hf download org/texts --repo-type dataset"),
        ("hf://spaces/org/demo", "hf download org/demo --repo-type space"),
        ("https://huggingface.co/org/model/discussions/3", "hf://OWNER/NAME"),
        ("https://huggingface.co", "hf://OWNER/NAME"),
        ("https://huggingface.co/org/model/blob/main/%2E%2E/x.pt", "hf://OWNER/NAME"),
        (
            "https://huggingface.co.example.org/org/model.pth",
            "curl -LO https://huggingface.co.example.org/org/model.pth",
        ),
        ("https://me:secret@example.org/model.pth?signature=secret", "curl -LO URL"),
        ("https://openaipublic.blob.core.windows.net/gpt-2/models/355M/hparams.json", " 355M "),
        ("https://me:secret@huggingface.co/org/model", "hf auth login"),
        ("hf://org/model/\udcff.pt", "hf://OWNER/NAME"),
        ("s3://bucket/model.pth", "s3://bucket/model.pth"),
    ],
)
def test_unsupported_address_gets_advice_and_makes_no_request(server, source, advice):
    with expect_error("source_not_found" if source == "org/model" else "invalid_option", advice):
        gpt2port.convert(source)
    assert "secret" not in run_cli("convert", source, status=1).output and not server.log


@pytest.mark.quick
@pytest.mark.parametrize("source", ["runs/last", "absent/model.pth"])
def test_mistyped_path_gets_no_hub_hint(source):
    Path("runs").mkdir()
    assert f"hf://{source}" not in str(run_cli_expecting_error("convert", source))
