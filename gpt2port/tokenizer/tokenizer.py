"""A model's tokenizer, stored as its files, so that an output gets them even if gpt2port cannot run them."""

import base64
import hashlib
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gpt2port.errors import CorruptFileError, Gpt2PortError, TokenizerError
from gpt2port.tokenizer import comparison, export, gpt2, vocabularies
from gpt2port.tokenizer import file_names as names
from gpt2port.tokenizer.gpt2 import GPT2_VOCAB_SIZE
from gpt2port.tokenizer.pipeline import (
    Pipeline,
    get_custom_named_tokens,
    move_templates_into_config,
    parse_json_object,
    read_pipeline,
    try_encode,
)
from gpt2port.tokenizer.vocabularies import build_added_token, format_placeholder
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import decode_text, read_file_prefix, serialize_json, validate_file_signature

if TYPE_CHECKING:
    import tokenizers


@dataclass(frozen=True)
class SpecialIds:
    """The special token ids that generation uses. They may differ from the roles in the model's tokenizer."""

    stop: tuple[int, ...] = ()
    bos: int | None = None
    pad: int | None = None


@dataclass
class Tokenizer:
    """Pickles name this class, its module and its three fields."""

    files: dict[str, bytes]  # by file name; named chat templates are merged into tokenizer_config.json
    origin: str  # where it was found, for messages
    paths: tuple[Path, ...] = ()  # every file that was read, including named chat templates

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Drop the cached properties, whose classes may have changed since the pickle was written."""
        vars(self).update(files=state["files"], origin=state["origin"], paths=state["paths"])

    @classmethod
    def find(cls, directory: Path, style: str = "hf", prefix: str = "", any_style: bool = True) -> Tokenizer | None:
        """Return the tokenizer in `directory` whose file names start with `prefix`, or None.

        A directory may have one in each style. With `any_style`, other styles are tried if there is none in `style`.
        """
        files = names.read_tokenizer_files(directory, prefix, names.STYLES[style])
        if not files and any_style:
            files = names.read_tokenizer_files(directory, prefix, names.FILE_NAMES)
        if not files:
            return None
        paths = tuple(directory / (prefix + name) for name in files)
        try:
            files = move_templates_into_config(files)
        except ValueError as error:
            raise build_template_error(directory, error) from None
        origin = str(directory / f"{prefix}*" if prefix else directory)
        tokenizer = cls(names.normalize_character_table(files), origin, paths)
        # The files of a tokenizer that gpt2port cannot run are copied, so they keep their names.
        return cls(files, origin, paths) if tokenizer.files != files and tokenizer.error_message else tokenizer

    @classmethod
    def from_file(cls, path: Path) -> Tokenizer | None:
        """Read the tokenizer in `path`, which may have any name. A standard name includes its sibling files."""
        file_prefix = read_file_prefix(path)
        # A list of characters may also be named vocab.json.
        is_list = path.suffix == ".json" and decode_text(file_prefix).lstrip().startswith("[")
        for style, style_names in names.STYLES.items():
            if path.name in style_names and not is_list:
                tokenizer = cls.find(path.parent, style, any_style=False)
                if tokenizer and path in tokenizer.paths:
                    return tokenizer
        if not names.has_vocabulary_signature(file_prefix):
            return None
        data = names.read_tokenizer_file(path)
        name = names.detect_file_name(data)
        return cls(names.normalize_character_table({name: data}), str(path), (path,)) if name else None

    @classmethod
    def unpack(cls, packed: str | bytes, path: Path) -> Tokenizer:
        """Invert `pack`. `path` is the model file that contains `packed`."""
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            document = json.loads(packed)
            files = {name: base64.b64decode(document[name]) for name in names.FILE_NAMES if name in document}
            if document["sha256"] == _compute_digest(files):
                return cls(files, str(path))
        raise CorruptFileError.from_cause(path, "the tokenizer inside it fails its checksum")

    @cached_property
    def pipeline(self) -> Pipeline:
        for path in self.paths:
            if path.suffix != ".jinja":  # a template may look like an HTML page
                validate_file_signature(path)
        return self._call_checked(lambda: read_pipeline(self.files))

    @cached_property
    def error_message(self) -> str | None:
        """The error message that encoding raises, or None if the tokenizer is usable."""
        if self.identity == "gpt2":
            return None
        try:
            self.encode("")
        except Gpt2PortError as error:
            return str(error)
        return None

    def require_usable(self, *context: str) -> Self:
        """Return `self`, or raise its error after the lines of `context`."""
        if self.error_message:
            raise TokenizerError(*context, *self.error_message.splitlines())
        return self

    @cached_property
    def identity(self) -> str:
        """`gpt2` if it behaves exactly like GPT-2's tokenizer, and otherwise a digest of its files."""
        with suppress(Gpt2PortError):
            if self.has_gpt2_files or self._call_checked(
                lambda: gpt2.has_original_settings(self.pipeline) and self.has_gpt2_merges
            ):
                return "gpt2"
        return _compute_digest(self.files)

    @property
    def is_declared(self) -> bool:
        """Whether its files include a tokenizer_config.json, which shows that they are meant as a tokenizer."""
        return names.TOKENIZER_CONFIG in self.files

    @property
    def nondefault_settings(self) -> dict[str, Any]:
        """The entries of its tokenizer_config.json that the identity `gpt2` does not imply, such as padding_side."""
        config, defaults = self._config_file or {}, gpt2.DEFAULT_SETTINGS
        if names.TOKENIZER_JSON in self.files and not self.error_message:  # it may have the padding or truncation side
            config = {key: value for key, value in self.pipeline.config.items() if key.endswith("_side")} | config
        settings = {key: config[key] for key in defaults if config.get(key) not in (None, defaults[key])}
        return settings | get_custom_named_tokens(config)

    @cached_property
    def size(self) -> int:
        return GPT2_VOCAB_SIZE if self.has_gpt2_files else 1 + max(self.pipeline.tokens)

    @property
    def chat_templates(self) -> dict[str, str]:
        """The templates by name. A single one is named "default"."""
        return {} if self.has_gpt2_files else self.pipeline.chat_templates

    @property
    def suffix_ids(self) -> list[int]:
        """The ids that the post-processor appends to each text, such as [SEP] or </s>."""
        return self._call_checked(lambda: self.pipeline.prefix_and_suffix_ids[1])

    def get_role_id(self, role: str) -> int | None:
        """Return the id of the "bos", "eos", "pad", "unk", "sep" or "cls" token."""
        if self.has_gpt2_files:
            return GPT2_VOCAB_SIZE - 1 if role in gpt2.ROLES else None
        text = self.pipeline.roles.get(role)
        return None if text is None else self.pipeline.ids[text]

    def encode(self, text: str) -> list[int]:
        """Encode `text` with all the special tokens that the post-processor adds."""
        return self.encode_prompt(text) + self.suffix_ids

    def encode_prompt(self, text: str) -> list[int]:
        """Encode `text` without a final [SEP] or </s>, which would tell the model that the text has ended."""
        prefix_ids, _ = self._call_checked(lambda: self.pipeline.prefix_and_suffix_ids)
        return prefix_ids + self.encode_without_post_processor(text)

    def encode_without_post_processor(self, text: str, backend: tokenizers.Tokenizer | None = None) -> list[int]:
        """Encode `text` without the post-processor. `backend` may be one that matches fewer special tokens."""
        backend = backend or self.backend
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # the library rejects lone surrogates
        if (ids := try_encode(backend, text)) is None:
            unknown = next((character for character in text if try_encode(backend, character) is None), text)
            raise self._build_error(f"has no token for {unknown!r}", "Remove it from the text.")
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """Decode `ids`. An id without a token becomes `<|id|>`."""
        tokens = [self._decoder_tokens.get(token_id, format_placeholder(token_id)) for token_id in map(int, ids)]
        decoder = self.backend.decoder
        return decoder.decode(tokens) if decoder and tokens else " ".join(tokens)

    def list_token_bytes(self, vocab_size: int) -> list[bytes]:
        """Return the bytes that each id below `vocab_size` adds to a text, which may be part of a character."""
        tokens = [self._decoder_tokens.get(token_id, format_placeholder(token_id)) for token_id in range(vocab_size)]
        if self.pipeline.is_byte_level:
            return [vocabularies.token_to_bytes(token) for token in tokens]

        def decode_token(token_id: int) -> bytes:
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", tokens[token_id]):
                return bytes.fromhex(byte[1])
            # At the start of a text, a token would lose the space before it.
            return self.decode([token_id, token_id]).removeprefix(self.decode([token_id])).encode()

        return list(map(decode_token, range(vocab_size)))

    def describe_difference(self, other: Tokenizer) -> str | None:
        return comparison.compare_tokenizers(self, other)

    def with_class(self, name: str | None) -> Tokenizer:
        """Return a copy with `name`, the `tokenizer_class` of the model's config.json, unless its files set a class."""
        if not name or self._config_file is None or self._config_file.get("tokenizer_class"):
            return self
        return self.with_config_entries({"tokenizer_class": name})

    def with_config_entries(self, entries: dict[str, Any]) -> Tokenizer:
        """Return a copy with `entries` in its tokenizer_config.json, or itself if that file is not valid JSON."""
        if not entries or self._config_file is None:
            return self
        config = serialize_json(self._config_file | entries)
        return Tokenizer(self.files | {names.TOKENIZER_CONFIG: config}, self.origin, self.paths)

    def with_added_tokens(self, texts: Sequence[str], first_id: int) -> Tokenizer:
        """Return a copy with the special tokens `texts` from `first_id` on. Unused ids before them become `<|id|>`."""
        new_tokens = [*map(format_placeholder, range(self.size, first_id)), *texts]
        seen = set(self.pipeline.ids)
        for text in new_tokens:
            if text in seen or not text:
                raise self._build_error(f"already has {text!r}", "Add only new tokens.")
            seen.add(text)
        if first_id < self.size:
            raise self._build_error(f"already uses id {first_id}", f"Add tokens from id {self.size} on.")
        added = {token_id: build_added_token(text) for token_id, text in enumerate(new_tokens, start=self.size)}
        files, config = self.build_files("hf"), self.pipeline.build_explicit_config()
        config["added_tokens_decoder"] |= {str(token_id): token for token_id, token in added.items()}
        files[names.TOKENIZER_CONFIG] = serialize_json(config)
        if names.TOKENIZER_JSON in files:  # some programs read only this file
            entries = self.pipeline.document["added_tokens"] + [{"id": key, **token} for key, token in added.items()]
            document = json.loads(files[names.TOKENIZER_JSON]) | {"added_tokens": entries}
            files[names.TOKENIZER_JSON] = json.dumps(document).encode()
        return Tokenizer(files, self.origin)

    def pack(self) -> str:
        """Serialize all files into one string, to be embedded in a model file."""
        encoded = {name: base64.b64encode(self.files[name]).decode() for name in sorted(self.files)}
        return json.dumps({"sha256": _compute_digest(self.files), **encoded})

    def validate_files(self) -> None:
        """Raise for a failed download or invalid JSON, on which the program that reads an output would fail."""
        for path in self.paths:
            if path.suffix != ".jinja" and path.stat().st_size:  # transformers accepts an empty merges.txt
                validate_file_signature(path)
        for name, data in self.files.items():
            try:
                if name.endswith(".json") and not self.has_gpt2_files:
                    json.loads(data)
            except (ValueError, RecursionError) as error:
                advice = f"Correct that file, or give another tokenizer with {format_option('tokenizer')}."
                raise self._build_error(f"has invalid JSON in {name}: {error}", advice) from None

    def build_files(self, style: str, other_names: Collection[str] = ()) -> dict[str, bytes]:
        """Return the files to write in `style`, a key of STYLES, given the names of the directory's other files."""
        return export.build_files(self, style, other_names)

    @cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return self._call_checked(lambda: self.pipeline.backend)

    @cached_property
    def _config_file(self) -> dict[str, Any] | None:
        """The parsed tokenizer_config.json, or None if it is invalid."""
        with suppress(ValueError):
            return parse_json_object(self.files, names.TOKENIZER_CONFIG)
        return None

    @cached_property
    def _decoder_tokens(self) -> dict[int, str]:
        """The tokens by id. Added ones are byte-encoded too, or a byte-level decoder would garble an `é`."""
        pipeline = self.pipeline
        if not pipeline.is_byte_level:
            return pipeline.tokens
        words = [text for text in pipeline.added if len(text) > 1 or text not in pipeline.model["vocab"]]
        return pipeline.tokens | {pipeline.ids[text]: vocabularies.bytes_to_token(text.encode()) for text in words}

    @cached_property
    def has_gpt2_files(self) -> bool:
        """Whether the files are byte-identical to GPT-2's. That is the common case, and it needs no parsing."""
        files = export.rename_pair(self.files, names.HF_PAIR)
        is_pair = files.keys() - {names.TOKENIZER_CONFIG} == set(names.HF_PAIR)
        return is_pair and gpt2.is_default_config(self._config_file) and gpt2.is_original_pair(files)

    @property
    def has_gpt2_merges(self) -> bool:
        """Whether its vocabulary and merges are GPT-2's, regardless of added tokens."""
        return self.has_gpt2_files or (
            self.pipeline.has_gpt2_pre_tokenizer and gpt2.is_original_pair(export.serialize_pair(self.pipeline.model))
        )

    def _call_checked[T](self, read: Callable[[], T]) -> T:
        """Call `read`, and convert any exception that malformed files cause into a TokenizerError."""
        try:
            return read()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            advice = f"Give another with {format_option('tokenizer')}."
            raise self._build_error(f"cannot be used: {cause}", advice) from None

    def _build_error(self, cause: str, advice: str) -> TokenizerError:
        return TokenizerError(f"The tokenizer in {self.origin} {cause}.", advice)


def build_template_error(directory: Path, error: ValueError) -> Gpt2PortError:
    return TokenizerError(
        f"The chat templates in {directory} cannot be read: {error}.",
        "Correct that JSON file, or save each template as UTF-8.",
    )


def _compute_digest(files: dict[str, bytes]) -> str:
    digests = [name.encode() + hashlib.sha256(files[name]).digest() for name in sorted(files)]
    return hashlib.sha256(b"".join(digests)).hexdigest()
