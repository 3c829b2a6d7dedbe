"""`hf://` sources and `push`, on a loopback mock of the Hub."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch

import gpt2port
import peers
import servers
import tokenizer_zoo
from assertions import assert_error, assert_has_note
from commands import flip_bit_in_tensor, run_cli, run_cli_expecting_error, snapshot_directory, spawn_cli
from gpt2port.hub.repos import fetch_model
from gpt2port.publishing import build_model_card
from models import TinyGPT2, train_tokenizer


def get_fetched_names(server):
    return {path.rpartition("/")[2] for method, path, _ in server.log if method == "GET" and "/resolve/" in path}


def enable_offline_mode(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def clone_repo(server, repo):
    Path("clone").mkdir()
    for name, data in server.repos[repo]["files"].items():
        Path("clone", name).parent.mkdir(exist_ok=True)
        Path("clone", name).write_bytes(data)
    return "clone"


@pytest.fixture
def hosted_model(server):
    """A model with its own tokenizer, in the directory `repo` and on the server as org/model."""
    tiny = TinyGPT2(n_vocab=300)
    train_tokenizer(tiny.save_hf("repo"))
    server.host_repo("org/model", Path("repo"))
    return tiny


def test_only_required_files_are_fetched_into_the_shared_cache(server, tiny):
    directory = tiny.save_hf("repo")
    torch.save(tiny.build_hf_model().state_dict(), directory / "pytorch_model.bin")
    (directory / "tf_model.h5").write_bytes(b"large")
    server.host_repo("org/model", directory)
    tiny.assert_same_logits(gpt2port.load("hf://org/model@v1"))
    assert get_fetched_names(server) == {"config.json", "generation_config.json", "model.safetensors"}
    cached = peers.require_module("huggingface_hub").try_to_load_from_cache(
        "org/model", "model.safetensors", revision="v1"
    )
    assert Path(cached).read_bytes() == (directory / "model.safetensors").read_bytes()


@pytest.mark.parametrize("error_codes", [True, False])
def test_shards_are_fetched_and_the_cache_loads_offline(server, tiny, monkeypatch, error_codes):
    server.error_codes = error_codes
    tiny.build_hf_model().save_pretrained("repo", max_shard_size="40KB")
    server.host_repo("org/model", Path("repo"))
    tiny.assert_same_logits(gpt2port.load("hf://org/model"))
    enable_offline_mode(monkeypatch)
    server.log.clear()
    tiny.assert_same_logits(gpt2port.load("hf://org/model"))
    assert not server.log


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_corrupt_download_is_deleted_from_the_cache(server, tiny, name):
    server.host_repo("org/model", tiny.save_hf("repo"))
    server.faults[name] = ["corrupt"] * 2 + [503, "truncate", "ignore range"]
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", name, "digest")
    assert not list(server.hub_cache.rglob(f"snapshots/*/{name}"))
    assert bytes(Path("repo", name).stat().st_size) not in snapshot_directory(server.hub_cache).values()
    tiny.assert_same_logits(gpt2port.load("hf://org/model"))


@pytest.mark.quick
def test_shard_index_cannot_point_outside_the_repository(server, tiny):
    server.repos["org/model"] = {"files": {"model.safetensors.index.json": b'{"weight_map": {"a": "../../x"}}'}}
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "corrupt_file", "../../x")


@pytest.mark.parametrize("address", ["hf://org/../x", "hf://", "hf://a--b/c", "hf://datasets/a/b"])
@pytest.mark.quick
def test_invalid_address_is_rejected(server, address):
    assert_error(run_cli_expecting_error("convert", address), "invalid_option", address)


@pytest.mark.parametrize("send_token", [False, True])
def test_mirror_gets_the_token_only_on_request(server, tiny, monkeypatch, send_token):
    monkeypatch.setenv("GPT2PORT_SEND_TOKEN", "1" if send_token else "")
    server.host_repo("org/model", tiny.save_hf("repo"))
    output = run_cli("push", "hf://org/model", "me/copy").output + str(
        run_cli_expecting_error("convert", "hf://org/absent")
    )
    assert {"hf_secret" in str(headers) for method, _, headers in server.log if method != "PUT"} == {send_token}
    written = [*snapshot_directory(server.hub_cache).values(), *server.repos["me/copy"]["files"].values()]
    assert "hf_secret" not in output and not any(b"hf_secret" in data for data in written if data)


def test_push_uploads_a_private_repository_that_transformers_loads(server):
    tiny = TinyGPT2(n_vocab=300)
    train_tokenizer(tiny.save_tf("my secret run"))
    assert "(private)" in run_cli("push", "my secret run", "me/model").stdout
    repo = server.repos["me/model"]
    clone_repo(server, "me/model")
    tiny.assert_same_logits(peers.require_module("transformers").AutoModelForCausalLM.from_pretrained("clone"))
    card = peers.require_module("huggingface_hub").ModelCard.load("clone/README.md")
    assert repo["private"] and card.data.pipeline_tag == "text-generation" and "reference, passed" in card.text
    assert not any(b"secret run" in data for data in repo["files"].values())
    assert all(line.startswith("    ") for line in card.text.partition("Greedy text:\n\n")[2].splitlines())


def test_push_requires_force_to_replace_weights_and_deletes_stale_ones(server, tf_directory):
    existing_files = {"model.safetensors": b"old", "README.md": b"mine", "notes.txt": b"mine"}
    server.repos["me/model"] = {"private": True, "files": dict(existing_files)}
    assert_error(
        run_cli_expecting_error("push", tf_directory, "me/model"),
        "destination_conflict",
        "model.safetensors",
        "--force",
    )
    assert server.repos["me/model"]["files"] == existing_files
    run_cli("push", tf_directory, "me/model", "--force", "--max-shard-size", "60KB")
    files = server.repos["me/model"]["files"]
    assert "model.safetensors.index.json" in files and "model.safetensors" not in files
    assert files["README.md"] == files["notes.txt"] == b"mine"


def test_public_repository_requires_public(server, tf_directory):
    server.repos["me/open"] = {"private": False, "files": {}}
    assert_error(run_cli_expecting_error("push", tf_directory, "me/open"), "destination_conflict", "--public")
    assert not server.repos["me/open"]["files"]
    run_cli("push", tf_directory, "me/new", "--public")
    assert not server.repos["me/new"]["private"]


def test_invalid_source_creates_no_repository(server, tf_directory):
    (tf_directory / "model.ckpt.data-00000-of-00001").write_bytes(b"")
    assert_error(
        run_cli_expecting_error("push", tf_directory, "me/model"), "corrupt_file", "model.ckpt.data-00000-of-00001"
    )
    assert not server.repos


def test_a_new_revision_that_fails_is_not_replaced_by_the_cached_one(server, tiny, monkeypatch):
    server.host_repo("org/model", tiny.save_hf("repo"))
    fetch_model("hf://org/model")
    monkeypatch.setattr("servers.COMMIT", "d" * 40)
    server.host_repo("org/model", TinyGPT2(seed=1).save_hf("repo"))
    server.faults["model.safetensors"] = [503] * 5
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", 503)
    enable_offline_mode(monkeypatch)
    tiny.assert_same_logits(gpt2port.load("hf://org/model"))  # the last complete commit still loads


def test_corrupt_cached_file_is_repaired_online_and_rejected_offline(server, tiny, monkeypatch):
    server.host_repo("org/model", tiny.save_hf("repo"))
    cached = fetch_model("hf://org/model").path
    flip_bit_in_tensor(cached, tiny.variables["model/wpe"])
    assert gpt2port.diff("repo", "hf://org/model").identical
    flip_bit_in_tensor(cached, tiny.variables["model/wpe"])
    enable_offline_mode(monkeypatch)
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "corrupt_file", "model.safetensors", "digest")


# ---- Mirrors, proxies and limits.


@pytest.mark.parametrize("redirect", ["absolute", "relative"])
def test_a_mirrors_redirects_are_followed(server, hosted_model, redirect):
    server.redirect = redirect
    hosted_model.assert_same_logits(gpt2port.load("hf://org/model"))


def test_very_large_timeouts_are_accepted(hosted_model):
    timeouts = dict.fromkeys(["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"], "1500000000")
    setup_code = "import gpt2port; gpt2port.inspect('hf://org/model')"
    process = spawn_cli(
        "convert", "-o", "out.pth", "--no-verify", "hf://org/model", setup_code=setup_code, env=timeouts
    )
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr


def test_the_token_does_not_follow_a_redirect_to_another_host(server, hosted_model, monkeypatch):
    monkeypatch.setenv("GPT2PORT_SEND_TOKEN", "1")
    with servers.Server() as storage:
        storage.url = storage.url.replace("127.0.0.1", "localhost")
        server.redirect = storage
        hosted_model.assert_same_logits(gpt2port.load("hf://org/model"))
    assert "hf_secret" in str(server.log)
    assert storage.log and "hf_secret" not in str(storage.log)


@pytest.mark.parametrize("method", ["head_faults", "faults"])
@pytest.mark.parametrize("name", ["config.json", "merges.txt", "model.safetensors"])
def test_transient_404_from_a_proxy_is_retried_and_not_cached(server, hosted_model, method, name):
    getattr(server, method)[name] = [404, 404]
    assert snapshot_directory(fetch_model("hf://org/model").directory) == snapshot_directory("repo")
    assert not list(server.hub_cache.rglob(f".no_exist/*/{name}"))


def test_a_listed_file_that_stays_missing_is_an_error(server, hosted_model):
    server.head_faults["merges.txt"] = [404] * 20
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", "merges.txt", 404)


def test_mirror_without_an_api_works_and_its_404_is_not_cached(server, hosted_model):
    server.error_codes = server.lists_files = False
    server.head_faults["model.safetensors"] = [404]
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "source_not_found", "model.safetensors")
    assert snapshot_directory(fetch_model("hf://org/model").directory) == snapshot_directory("repo")


@pytest.mark.parametrize("response", [b"<html>Hello</html>", b'{"error": "x"}', b"[]", b'{"id": "x", "siblings": [1]}'])
def test_mirror_with_invalid_api_responses_serves_files_and_rejects_a_push(server, hosted_model, response):
    server.error_codes, server.api_response = False, response
    assert snapshot_directory(fetch_model("hf://org/model").directory) == snapshot_directory("repo")
    assert_error(run_cli_expecting_error("push", "repo", "me/model"), "network_error", "me/model", "/api/models")
    assert "me/model" not in server.repos


@pytest.mark.parametrize("method", ["head_faults", "faults"])
@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_rate_limit_is_honored(server, hosted_model, method, name):
    getattr(server, method)[name] = ["rate limit"] * 2
    hosted_model.assert_same_logits(gpt2port.load("hf://org/model"))
    assert max(server.waits) == 43


def test_retry_after_applies_while_quota_remains(server, hosted_model):
    server.head_faults["config.json"] = [(429, {"Retry-After": 2, "RateLimit": '"resolvers";r=499;t=280'})]
    fetch_model("hf://org/model")
    assert server.waits == [2]


@pytest.mark.parametrize("status", [400, 402, 403, 451])
def test_http_error_quotes_the_hubs_explanation_without_the_token(server, hosted_model, monkeypatch, status):
    monkeypatch.setenv("GPT2PORT_SEND_TOKEN", "1")
    server.head_faults["config.json"] = [(status, {"X-Error-Message": "Egress allowance used by hf_secret."})]
    error = run_cli_expecting_error("inspect", "hf://org/model")
    assert_error(error, "network_error", status, "Egress allowance used")
    assert "hf_secret" not in str(error) and ("hf auth login" in str(error)) == (status == 403)


def test_private_certificate_authority_requires_ssl_cert_file(https_server, tiny, monkeypatch):
    https_server.host_repo("org/model", tiny.save_hf("repo"))
    monkeypatch.setenv("HF_ENDPOINT", https_server.url)
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", "SSL_CERT_FILE")
    process = spawn_cli("diff", "repo", "hf://org/model", env={"SSL_CERT_FILE": https_server.certificate})
    output = process.communicate()
    assert process.returncode == 0, output


def test_a_read_only_cache_works_online(server, hosted_model):
    for name in snapshot_directory("repo"):
        huggingface_hub.hf_hub_download("org/model", name, revision=servers.COMMIT, endpoint=server.url, token=False)
    files_before = snapshot_directory(server.home.parent)
    process = spawn_cli("diff", "repo", "hf://org/model", setup_code=servers.build_read_only_setup(server.home.parent))
    output = process.communicate()
    assert process.returncode == 0, output
    assert snapshot_directory(server.home.parent) == files_before


def test_response_without_a_digest_is_rejected(server, hosted_model):
    server.repos["org/model"]["etag"] = "version-7"
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", "ETag")


@pytest.mark.parametrize(
    ("address", "code", "value"),
    [
        ("hf://org/model@v9", "source_not_found", "v9"),
        ("hf://org/absent", "source_not_found", "hf auth login"),
        ("hf://org/gated", "network_error", "gated"),
        ("hf://org/model/nowhere", "source_not_found", "config"),
        ("hf://org/model/absent.gguf", "source_not_found", "absent.gguf"),
    ],
)
def test_error_code_distinguishes_a_missing_source_from_a_denied_request(server, hosted_model, address, code, value):
    server.repos["org/gated"] = server.repos["org/model"] | {"gated": True}
    assert_error(run_cli_expecting_error("convert", address), code, address, value)


# ---- Addresses, and file selection.


@pytest.mark.parametrize(
    ("address", "subfolder"),
    [
        ("hf://models/org/model", ""),
        ("hf://org/model@refs/pr/1", ""),
        ("hf://org/model@work/new", ""),
        ("hf://org/model/runs/last", "runs/last"),
        ("hf://models/org/model@v1/runs/last/", "runs/last"),
        ("hf://org/model@refs%2Fpr%2F1/runs/last", "runs/last"),
    ],
)
def test_every_form_of_address_opens_online_and_then_offline(server, monkeypatch, address, subfolder):
    models = {"": TinyGPT2(seed=1), "runs/last": TinyGPT2(seed=2)}
    for directory, model in models.items():
        model.build_hf_model().save_pretrained(Path("repo", directory))
    server.host_repo("org/model", Path("repo"))
    models[subfolder].assert_same_logits(gpt2port.load(address))
    enable_offline_mode(monkeypatch)
    models[subfolder].assert_same_logits(gpt2port.load(address))


def test_checkpoint_in_a_subfolder_includes_the_tokenizer_of_its_run(server, hosted_model):
    hosted_model.build_hf_model().save_pretrained("repo/checkpoint-5")
    server.host_repo("org/model", Path("repo"))
    parent = fetch_model("hf://org/model/checkpoint-5").directory.parent
    assert (parent / "merges.txt").is_file() and not (parent / "model.safetensors").exists()


@pytest.mark.parametrize("has_base_weights", [True, False])
def test_adapter_files_are_fetched(server, tiny, has_base_weights):
    files = snapshot_directory(tiny.save_hf("repo")) if has_base_weights else {}
    files |= {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"weights"}
    server.repos["org/model"] = {"files": files}
    assert snapshot_directory(fetch_model("hf://org/model").directory) == files


@pytest.mark.parametrize(
    ("expected_names", "other_names"),
    [
        (["tf_model.h5"], ["flax_model.msgpack", "model.weights.h5"]),
        (["flax_model.msgpack"], ["model.weights.h5"]),
        (["model.weights.h5", "assets/tokenizer/vocabulary.json", "assets/tokenizer/merges.txt"], ["metadata.json"]),
        (["model.weights.h5", "task.weights.h5", "preprocessor.json"], []),
    ],
)
def test_weights_of_other_frameworks_have_the_lowest_priority(server, expected_names, other_names):
    server.repos["org/model"] = {"files": dict.fromkeys(["config.json", *expected_names, *other_names], b"{}")}
    fetched = snapshot_directory(fetch_model("hf://org/model").directory)
    assert {name for name, data in fetched.items() if data} == {"config.json", *expected_names}


def test_a_tokenizer_is_fetched_without_the_weights_and_loads_offline(server, hosted_model, monkeypatch):
    directory = fetch_model("hf://org/model", weights=False).directory
    assert "merges.txt" in get_fetched_names(server) and "model.safetensors" not in get_fetched_names(server)
    enable_offline_mode(monkeypatch)
    assert fetch_model("hf://org/model", weights=False).directory == directory
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", "HF_HUB_OFFLINE")


@pytest.mark.parametrize("subfolder", ["", "/checkpoint-5"])
def test_named_chat_templates_are_fetched_and_load_offline(server, monkeypatch, subfolder):
    source = tokenizer_zoo.save_tokenizer("bpe_named_templates", "repo")
    TinyGPT2(n_vocab=source.size).build_hf_model().save_pretrained("repo" + subfolder)
    server.host_repo("org/model", Path("repo"))
    for output in ("first", "second", "offline"):
        server.log.clear()
        gpt2port.convert("hf://org/model" + subfolder, output, to="hf")
        assert tokenizer_zoo.load_with_transformers(output).chat_template == source.chat_template
        if output == "second":
            assert len(server.log) == 1
            enable_offline_mode(monkeypatch)


def test_a_second_use_takes_one_request(server, hosted_model):
    fetch_model("hf://org/model")
    server.log.clear()
    fetch_model("hf://org/model")
    assert len(server.log) == 1


# ---- The cache.


def test_cached_commit_is_used_with_a_note_while_the_hub_is_unavailable(server, hosted_model):
    fetch_model("hf://org/model")
    server.head_faults["config.json"] = [503] * 5
    assert_has_note(fetch_model("hf://org/model").notes, "hub_unavailable", servers.COMMIT[:8])


def test_version_1_manifest_is_used_only_offline(server, hosted_model, monkeypatch):
    fetched = fetch_model("hf://org/model")
    (manifest,) = (server.home / "manifests").iterdir()
    manifest.rename(manifest.with_name(manifest.name.replace("-2.json", ".json")))
    with monkeypatch.context() as patch:
        enable_offline_mode(patch)
        patch.setattr("gpt2port.hub.snapshots.read_blob_digest", lambda path: None)  # as in a cache without symlinks
        assert fetch_model("hf://org/model").digests == fetched.digests

    server.log.clear()
    fetch_model("hf://org/model")
    assert any("/api/models/" in str(request) for request in server.log)


def test_cache_without_the_tokenizer_is_incomplete_offline(server, hosted_model, monkeypatch):
    for name in ("config.json", "model.safetensors"):
        huggingface_hub.hf_hub_download("org/model", name, endpoint=server.url, token=False)
    enable_offline_mode(monkeypatch)
    assert_error(run_cli_expecting_error("convert", "hf://org/model"), "network_error", "HF_HUB_OFFLINE")


@pytest.mark.parametrize("filled_by", ["gpt2port", "another program"])
def test_a_xet_backed_file_is_checked_offline_and_repaired_online(server, hosted_model, monkeypatch, filled_by):
    weights = fetch_model("hf://org/model").directory / "model.safetensors"
    if filled_by == "another program":
        shutil.rmtree(server.home)
    blob, shared = weights.resolve(), server.hub_cache / "blobs/ab" / ("ab" * 32)
    shared.parent.mkdir(parents=True)
    blob.rename(shared)
    blob.symlink_to(os.path.relpath(shared, blob.parent))
    with monkeypatch.context() as patch:
        enable_offline_mode(patch)
        digest = hashlib.sha256(Path("repo/model.safetensors").read_bytes()).hexdigest()
        assert fetch_model("hf://org/model").get_digest(weights) == digest
        flip_bit_in_tensor(shared, hosted_model.variables["model/wpe"])
        assert_error(
            run_cli_expecting_error("convert", "hf://org/model"), "corrupt_file", "model.safetensors", "digest"
        )
    hosted_model.assert_same_logits(gpt2port.load("hf://org/model"))


def test_cache_without_symlinks_is_verified(server, hosted_model, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    weights = fetch_model("hf://org/model").directory / "model.safetensors"
    assert not weights.is_symlink()
    flip_bit_in_tensor(weights, hosted_model.variables["model/wpe"])
    with monkeypatch.context() as patch:
        enable_offline_mode(patch)
        assert_error(
            run_cli_expecting_error("convert", "hf://org/model"), "corrupt_file", "model.safetensors", "digest"
        )
    assert gpt2port.diff("repo", "hf://org/model").identical


# ---- What push replaces.


def test_stale_adapter_requires_force_and_is_deleted(server, tf_directory, tiny):
    adapter = json.dumps({"peft_type": "LORA", "base_model_name_or_path": "org/base"}).encode()
    server.repos["me/model"] = {"private": True, "files": {"adapter_config.json": adapter}}
    assert_error(
        run_cli_expecting_error("push", tf_directory, "me/model"), "destination_conflict", "adapter_config.json"
    )
    server.repos["me/model"]["files"] |= {"adapter_model.safetensors": b"old", "adapter_model.bin": b"old"}
    run_cli("push", tf_directory, "me/model", "--force")
    assert not any(name.startswith("adapter") for name in server.repos["me/model"]["files"])
    tiny.assert_same_logits(
        peers.require_module("transformers").AutoModelForCausalLM.from_pretrained(clone_repo(server, "me/model"))
    )


def test_force_removes_the_old_model_and_tokenizer_and_nothing_else(server, hosted_model):
    old_names = [
        "pytorch_model.bin",
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
        "added_tokens.json",
    ]
    old_names += ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"]
    other_names = [
        "vocab.txt",
        "tokenizer.model",
        "spiece.model",
        "model_ema.safetensors",
        "pytorch_model_old.bin",
        "model.safetensors.sha256",
    ]
    other_names += ["training_args.bin", "adapter_model.bin", "run/config.json", "run/model.safetensors"]
    server.repos["me/model"] = {
        "private": True,
        "files": dict.fromkeys([*old_names, *other_names, "merges.txt"], b"old"),
    }
    run_cli("push", "repo", "me/model", "--force")
    assert [name for name, data in server.repos["me/model"]["files"].items() if data == b"old"] == other_names
    source, pushed = (
        tokenizer_zoo.load_with_transformers(directory) for directory in ("repo", clone_repo(server, "me/model"))
    )
    assert all(pushed.encode(text) == source.encode(text) for text in source.generate_texts(20))


@pytest.mark.parametrize("has_run_tokenizer", [False, True])
def test_repository_tokenizer_is_kept_unless_the_source_has_its_own(server, has_run_tokenizer):
    expected = tokenizer_zoo.save_tokenizer("wordpiece", "repo")
    tiny = TinyGPT2(n_vocab=expected.size)
    server.host_repo("me/model", Path(tiny.save_hf("repo", **expected.config)), private=True)
    if has_run_tokenizer:
        tokenizer_zoo.save_tokenizer("wordpiece", "run")
        Path("run/vocab.txt").write_text(Path("repo/vocab.txt").read_text().replace("fox", "cat"))
    assert gpt2port.push(tiny.save_hf("run/checkpoint-5"), "me/model", force=True).conversion.verified
    assert tokenizer_zoo.load_with_transformers(clone_repo(server, "me/model")).encode("the fox") == expected.encode(
        "the fox"
    )


@pytest.mark.parametrize("name", ["vocab.txt", "meta.pkl"])
def test_word_list_in_the_repository_is_not_treated_as_its_tokenizer(server, name):
    expected = train_tokenizer("run")
    server.repos["me/model"] = {"private": True, "files": {name: b"apple\npear\n"}}
    run_cli("push", TinyGPT2(n_vocab=300).save_hf("run/checkpoint-5"), "me/model", "--force")
    pushed = tokenizer_zoo.load_with_transformers(clone_repo(server, "me/model"))
    assert pushed.encode("the fox") == expected.encode("the fox").ids
    assert server.repos["me/model"]["files"][name] == b"apple\npear\n"


def test_an_assumed_tokenizer_does_not_replace_the_repositorys(real_124m, server):
    (server.home / "124M").mkdir(parents=True)
    for name in ("encoder.json", "vocab.bpe"):
        shutil.copy(real_124m / name, server.home / "124M")
    existing_files = {"vocab.json": b"existing", "merges.txt": b"existing", "tokenizer.json": b"existing"}
    server.repos["me/model"] = {"private": True, "files": dict(existing_files)}
    push = ["push", TinyGPT2(n_vocab=50257).save_hf("bare"), "me/model", "--force"]
    assert_error(run_cli_expecting_error(*push), "destination_conflict", "me/model", "--tokenizer")
    assert server.repos["me/model"]["files"] == existing_files
    run_cli(*push, "--tokenizer", "124M")
    files = server.repos["me/model"]["files"]
    assert b"existing" not in files.values() and files["merges.txt"] == (real_124m / "vocab.bpe").read_bytes()


def test_model_card_escapes_control_characters(hosted_model):
    conversion = gpt2port.convert("repo", "out", to="hf")
    conversion.verification.text = "a\x1b]0;title\x07\rb\u2028c\n# d"
    conversion.verification.checks[0].detail = "e\x1b[2J\n- forged, passed"
    card = build_model_card("me/model", conversion)
    assert all(line.isprintable() for line in card.split("\n"))
    assert r"    a\x1b]0;title\x07\rb\u2028c" in card and "\n    # d" in card and "\n- forged" not in card


@pytest.mark.parametrize(("file", "lists_files"), [("", True), ("", False), ("/model.safetensors", False)])
def test_script_config_is_fetched_despite_a_transformers_config(server, tiny, file, lists_files):
    config = json.loads((tiny.save_hf("repo") / "config.json").read_text())
    del config["activation_function"]
    Path("repo/config.json").write_text(json.dumps(config | {"architectures": ["CustomLMHeadModel"]}))
    sizes = {key: config[key] for key in ("n_embd", "n_layer", "n_head")}
    Path("repo/model_args.json").write_text(json.dumps(sizes | {"mup_output_alpha": 4.0}))
    server.host_repo("org/model", Path("repo"))
    server.lists_files = lists_files
    for source in ("repo", "hf://org/model"):
        assert_error(run_cli_expecting_error("convert", source + file), "unsupported_model", "mup_output_alpha")
