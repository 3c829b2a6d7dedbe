"""The JSON metadata that gpt2port embeds in each output, so that it opens with no options: docs/formats.md's record."""

import json
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from gpt2port.errors import CorruptFileError, UnsupportedFormatError
from gpt2port.formats.history import History, parse_history
from gpt2port.formats.tensor_data import Extents

METADATA_VERSION = 2
METADATA_KEY = "gpt2port.record"
TOKENIZER_KEY = "gpt2port.tokenizer"

# The keys of `config`. Version 1 lacks is_classifier.
CONFIG_KEYS = (
    *("n_vocab", "n_ctx", "n_embd", "n_head", "n_layer", "n_inner", "n_out"),
    *("activation", "epsilon", "attention_scales", "is_classifier"),
)
# Stored key -> (field of ConversionMetadata, its JSON type), in stored order. A key stays if its field is renamed.
_FIELDS: dict[str, tuple[str, Any]] = {
    "layout": ("layout", str),
    "config": ("config", dict),
    "release": ("release", str | None),
    "tokenizer": ("tokenizer_identity", str | None),
    "table": ("table", dict | None),
    "kept": ("settings", dict),
    "header": ("header_fingerprint", str),
    "checksums": ("checksums", dict),
    "seal": ("extents_crc", str),
}


@dataclass(frozen=True)
class ConversionMetadata:
    layout: str
    config: dict[str, Any]
    release: str | None = None
    tokenizer_identity: str | None = None
    table: dict[str, Any] | None = None  # the mapping table, if it is user-defined
    settings: dict[str, Any] = field(default_factory=dict)  # such as the stop ids and the labels
    history: History | None = ()  # None in version 1, which does not store it
    header_fingerprint: str = ""  # changes when another program rewrites the header
    checksums: dict[str, str] = field(default_factory=dict)
    extents_crc: str = ""  # changes when another program moves the tensors

    def add_checksums(self, extents: Extents, crcs: list[int] | None = None) -> Self:
        """Return a copy with `crcs`. They default to zeros, which gives the final serialized length."""
        checksums = {name: f"{crc:08x}" for name, crc in zip(extents, crcs or [0] * len(extents), strict=True)}
        return replace(self, checksums=checksums, extents_crc=_compute_crc(sorted(extents.items())))

    def matches_extents(self, extents: Extents) -> bool:
        return self.extents_crc == _compute_crc(sorted(extents.items()))

    def dumps(self) -> str:
        fields = {key: getattr(self, name) for key, (name, _) in _FIELDS.items()}
        document = {"version": METADATA_VERSION, **fields, "history": [step.to_json() for step in self.history or ()]}
        return json.dumps({**document, "crc": _compute_crc(document)}, separators=(",", ":"))

    @classmethod
    def loads(cls, text: str | bytes, path: Path) -> Self:
        with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
            document = json.loads(text)
            if document.pop("crc") == _compute_crc(document):
                if (version := document["version"]) not in (1, METADATA_VERSION):
                    raise UnsupportedFormatError(
                        f"{path} was written by a newer gpt2port: its record has version {version!r:.20}.",
                        "Upgrade gpt2port to read it.",
                    )
                return cls._from_json(document)
        raise CorruptFileError.from_cause(path, "its gpt2port record fails its checksum")

    @classmethod
    def _from_json(cls, document: dict[str, Any]) -> Self:
        history = None if document["version"] == 1 else parse_history(document["history"])
        fields = {name: document[key] for key, (name, _) in _FIELDS.items() if key in document}
        metadata = cls(**fields, history=history)
        has_valid_types = all(isinstance(getattr(metadata, name), json_type) for name, json_type in _FIELDS.values())
        if not (has_valid_types and all(re.fullmatch("[0-9a-f]{8}", crc) for crc in metadata.checksums.values())):
            raise ValueError("a value has the wrong type")
        return metadata


def _compute_crc(value: object) -> str:
    return f"{zlib.crc32(json.dumps(value, sort_keys=True).encode()):08x}"
