import gc
import os
import shutil
import socket
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

# Without bytecode, every subprocess recompiles gpt2port, and often torch and transformers. Where writing it next to
# the sources is disabled, cache it in one ignored directory.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    sys.pycache_prefix = os.environ.setdefault(
        "PYTHONPYCACHEPREFIX", str(Path(__file__).parents[1] / ".pytest_cache/bytecode")
    )
    sys.dont_write_bytecode = False

os.environ.setdefault("GPT2PORT_SOURCE", "hub")  # the tests never contact OpenAI's host
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import huggingface_hub

import gpt2port
import models
import peers
import servers


def pytest_collection_finish():
    """Exclude the imported libraries' objects from garbage collection, which would traverse them repeatedly."""
    gc.freeze()
    gc.set_threshold(50_000)  # tests import TensorFlow and transformers later


@pytest.fixture(scope="session")
def real_124m():
    """Return the directory of OpenAI's 124M in the user's cache."""
    return gpt2port.download("124M")


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    """Run each test in an empty directory, and delete it afterwards, since some tests write gigabytes."""
    monkeypatch.chdir(tmp_path)
    yield
    monkeypatch.undo()
    shutil.rmtree(tmp_path, ignore_errors=True)


@pytest.fixture(autouse=True)
def _enforce_quick_marker(request, monkeypatch):
    """Fail a test marked `quick` that uses the real model, TensorFlow or llama.cpp."""
    if request.node.get_closest_marker("quick"):
        assert "real_124m" not in request.fixturenames, "a quick test cannot use the real model"
        monkeypatch.setattr(peers, "FORBIDDEN_PREFIXES", ("tensorflow", "llama-"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", "server" not in request.fixturenames)


@pytest.fixture
def tiny():
    """Return a factory of small GPT-2 models with random weights."""
    return models.TinyGPT2()


@pytest.fixture
def tf_directory(tiny, tmp_path):
    """Return a directory with `tiny` as a TensorFlow checkpoint."""
    return tiny.save_tf(tmp_path / "source")


@pytest.fixture
def _loopback_only(monkeypatch):
    """Fail the test when it resolves any host but loopback."""
    getaddrinfo = socket.getaddrinfo

    def resolve_loopback_host(host, *arguments, **options):
        if host not in ("127.0.0.1", "localhost"):
            pytest.fail(f"the test tried to reach {host}")
        return getaddrinfo(host, *arguments, **options)

    huggingface_hub.close_session()  # an open connection would need no DNS lookup
    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_host)


@pytest.fixture
def with_tokenizer(tiny, tf_directory):
    """Add a character tokenizer to `tf_directory`."""
    tiny.save_character_tokenizer(tf_directory)


@pytest.fixture
def server(tmp_path_factory, monkeypatch, _loopback_only):
    """Yield a loopback server that replaces OpenAI's host and the Hub, with empty caches and no retry backoff."""
    caches = tmp_path_factory.mktemp("caches")
    with servers.Server() as instance:
        environment = {"GPT2PORT_HOME": caches / "home", "HF_HOME": caches / "hf", "HF_HUB_CACHE": caches / "hub"}
        environment |= {"HF_ENDPOINT": instance.url, "HF_HUB_DISABLE_XET": 1, "HF_TOKEN": "hf_secret"}
        for key, value in environment.items():
            monkeypatch.setenv(key, str(value))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(caches / "hub"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", instance.url)
        template = instance.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("gpt2port.hub.download_sources.OPENAI_BASE_URL", f"{instance.url}/openai")
        instance.waits = []  # the seconds that each retry would have slept
        clock = SimpleNamespace(**vars(time) | {"sleep": instance.waits.append})
        for module in ("gpt2port.hub.client", "huggingface_hub.utils._http", "huggingface_hub.file_download"):
            monkeypatch.setattr(f"{module}.time", clock)
        instance.home, instance.hub_cache = caches / "home", caches / "hub"
        yield instance


@pytest.fixture
def https_server(server, tmp_path_factory):
    """Yield a second server, over HTTPS with a self-signed certificate."""
    if not shutil.which("openssl"):
        peers.skip_missing_dependency("openssl")
    certificate, key = servers.create_self_signed_certificate(tmp_path_factory.mktemp("tls"))
    with servers.Server((certificate, key)) as instance:
        instance.certificate = str(certificate)
        yield instance
