"""OpenAI's releases: their names, shapes and pinned digests."""

import difflib
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from gpt2port.errors import InvalidOptionError
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import MLP_IN, WEIGHT, build_layer_path
from gpt2port.tensors import Tensor
from gpt2port.tokenizer import GPT2_VOCAB_SIZE
from gpt2port.utils.files import FileDigest

CHECKPOINT_PREFIX = "model.ckpt"
INDEX_FILE, GRAPH_FILE = f"{CHECKPOINT_PREFIX}.index", f"{CHECKPOINT_PREFIX}.meta"
DATA_FILE = f"{CHECKPOINT_PREFIX}.data-00000-of-00001"
HPARAMS_FILE, HUB_WEIGHTS_FILE = "hparams.json", "model.safetensors"
TOKENIZER_FILES = {"encoder.json": "vocab.json", "vocab.bpe": "merges.txt"}  # OpenAI's name -> the Hub's
# The graph is not required: the Hub lacks it, and no converter reads it.
REQUIRED_FILES = ("checkpoint", HPARAMS_FILE, *TOKENIZER_FILES, INDEX_FILE, DATA_FILE)
PROMPT, PROMPT_IDS = "I am", (40, 716)
_CONTEXT_LENGTH = 1024
_MIN_SIGN_AGREEMENT = 0.7  # 8 standard deviations above that of unrelated weights


@dataclass(frozen=True)
class Release:
    name: str
    aliases: list[str]
    repo: str
    config: ModelConfig
    pins: dict[str, FileDigest]
    greedy: list[int] = field(default_factory=list)  # the ids that OpenAI's own graph generates after the prompt
    signs: str = ""  # see releases.toml


def _load_releases() -> dict[str, Release]:
    document = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    releases = {}
    for name, fields in document["sizes"].items():
        pins = {file: FileDigest(**pin) for file, pin in (document["shared"] | fields.pop("pins")).items()}
        n_embd, n_head, n_layer = (fields.pop(size) for size in ("n_embd", "n_head", "n_layer"))
        config = ModelConfig(
            GPT2_VOCAB_SIZE, _CONTEXT_LENGTH, n_embd, n_head, n_layer, n_inner=4 * n_embd, n_out=GPT2_VOCAB_SIZE
        )
        releases[name] = Release(name=name, config=config, pins=pins, **fields)
    return releases


RELEASES = _load_releases()


def _index_by_alias() -> dict[str, Release]:
    return {name.lower(): release for release in RELEASES.values() for name in [release.name, *release.aliases]}


def find_release(name: str) -> Release | None:
    return _index_by_alias().get(name.strip().lower())


def require_release(name: str) -> Release:
    if release := find_release(name):
        return release
    raise InvalidOptionError(
        f"{name} is not a size of GPT-2.", f"{suggest_release(name)}The sizes are {', '.join(RELEASES)}."
    )


def suggest_release(name: str) -> str:
    """Return "Did you mean ...? " for the release nearest to `name`, or an empty string."""
    if number := re.fullmatch(r"(\d{1,6}(?:\.\d+)?) ?([mb]?)b?", name.strip().lower()):
        millions = float(number[1]) * (1000 if number[2] == "b" else 1)
        sizes = [size for size in RELEASES if size[:-1].isdigit()]
        return f"Did you mean {min(sizes, key=lambda size: abs(int(size[:-1]) - millions))}? "
    matches = difflib.get_close_matches(name.lower(), _index_by_alias(), 1, 0.75)
    return f"Did you mean {_index_by_alias()[matches[0]].name}? " if matches else ""


def find_release_by_digest(digest: str | None) -> Release | None:
    """Return the release whose index file, or whose weights file on the Hub, has the SHA-256 `digest`."""
    return next(
        (r for r in RELEASES.values() if digest in (r.pins[INDEX_FILE].sha256, r.pins[HUB_WEIGHTS_FILE].sha256)), None
    )


def find_release_by_shape(config: ModelConfig) -> Release | None:
    """Return the release with `config`'s hidden_size and layer count, whatever the weights are."""
    shape = (config.n_embd, config.n_layer)
    return next((r for r in RELEASES.values() if (r.config.n_embd, r.config.n_layer) == shape), None)


def find_ancestor(variables: Mapping[str, Tensor], config: ModelConfig) -> Release | None:
    """Return the release that these weights were fine-tuned from. Fine-tuning changes the sign of few weights."""
    for release in RELEASES.values():
        if release.signs and (release.config.n_embd, release.config.n_inner) == (config.n_embd, config.n_inner):
            expected = np.unpackbits(np.frombuffer(bytes.fromhex(release.signs), np.uint8))
            row = variables[build_layer_path(0, MLP_IN, WEIGHT)].slice_axis(1, 0, 1).cast("float32").view_all().ravel()
            if np.mean((row[: len(expected)] > 0) == expected) >= _MIN_SIGN_AGREEMENT:
                return release
    return None
