"""Builds the tokenizer files that each program reads: transformers, OpenAI's code and nanoGPT."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from gpt2port.tokenizer import file_names as names
from gpt2port.tokenizer import gpt2, vocabularies
from gpt2port.tokenizer.pipeline import Pipeline
from gpt2port.utils.files import decode_text, serialize_json

if TYPE_CHECKING:
    from gpt2port.tokenizer.tokenizer import Tokenizer


def build_files(tokenizer: Tokenizer, style: str, other_names: Collection[str]) -> dict[str, bytes]:
    if style == "nanogpt":
        pipeline = None if tokenizer.error_message or tokenizer.has_gpt2_files else tokenizer.pipeline
        if not (pipeline and pipeline.is_character_table) or pipeline.added:  # nanoGPT reads one character at a time
            return {}
        return {names.NANOGPT_META: vocabularies.serialize_nanogpt_meta(pipeline.ids)}

    files = rename_pair(tokenizer.files, names.HF_PAIR)
    if tokenizer.has_gpt2_files:
        files[names.TOKENIZER_CONFIG] = serialize_json(gpt2.CONFIG | tokenizer.nondefault_settings)
    else:
        files = {name: _reserialize_file(name, data) for name, data in files.items()}
        files = files if tokenizer.error_message else _complete_transformers_files(tokenizer.pipeline, files)
    if style == "openai":
        if tokenizer.identity == "gpt2":
            files = {name: files[name] for name in names.HF_PAIR}
            if tokenizer.nondefault_settings:
                files[names.TOKENIZER_CONFIG] = serialize_json(gpt2.CONFIG | tokenizer.nondefault_settings)
        return rename_pair(files, names.OPENAI_PAIR)
    # Without a tokenizer.json, transformers loads any tokenizer.model as the vocabulary.
    if "tokenizer.model" in other_names and names.TOKENIZER_JSON not in files and not tokenizer.error_message:
        files |= build_tokenizer_json(tokenizer.pipeline)
    return files


def _complete_transformers_files(pipeline: Pipeline, source_files: dict[str, bytes]) -> dict[str, bytes]:
    """Add to `source_files` what AutoTokenizer needs to give the ids of `pipeline`."""
    # transformers reads neither kind of character table.
    files = {name: data for name, data in source_files.items() if name in names.STYLES["hf"]}
    if pipeline.has_gpt2_pre_tokenizer or (pipeline.is_byte_level and names.HF_PAIR[0] in files):
        files |= serialize_pair(pipeline.model)
    if files.keys().isdisjoint([names.TOKENIZER_JSON, names.WORDPIECE_VOCAB, *names.HF_PAIR]):
        files |= build_tokenizer_json(pipeline)
    elif not pipeline.is_explicit:
        files[names.TOKENIZER_CONFIG] = serialize_json(pipeline.build_explicit_config())
    return files


def build_tokenizer_json(pipeline: Pipeline) -> dict[str, bytes]:
    """Return a self-contained tokenizer.json and its config, for a program that knows no class's defaults."""
    config = pipeline.build_explicit_config()
    # transformers 4, which optimum needs, fails on these version 5 names. Both versions read the older ones.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config["tokenizer_class"] == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    document = json.dumps(pipeline.document).encode()
    return {names.TOKENIZER_JSON: document, names.TOKENIZER_CONFIG: serialize_json(config)}


def serialize_pair(model: dict[str, Any]) -> dict[str, bytes]:
    """Return the vocab.json and merges.txt of a BPE `model`, as OpenAI wrote them, so GPT-2's keep their digests."""
    ids = dict(sorted(model["vocab"].items(), key=lambda item: item[1]))
    merges = "\n".join(["#version: 0.2", *vocabularies.get_merges(model), ""])
    return dict(zip(names.HF_PAIR, [json.dumps(ids).encode(), merges.encode()], strict=True))


def _reserialize_file(name: str, data: bytes) -> bytes:
    """Return a text file in UTF-8 without a byte order mark. A binary or unparsable file is returned as is."""
    with suppress(ValueError, RecursionError):
        if name.endswith((".txt", ".jinja")):
            return decode_text(data, "strict").encode()
        if name.endswith(".json"):
            document = json.loads(data)
            is_vocabulary = name in (names.TOKENIZER_JSON, names.HF_PAIR[0])  # indentation would triple its size
            return json.dumps(document).encode() if is_vocabulary else serialize_json(document)
    return data


def rename_pair(files: dict[str, bytes], pair: tuple[str, str]) -> dict[str, bytes]:
    new_names = dict(zip(names.OPENAI_PAIR + names.HF_PAIR, pair + pair, strict=True))
    return {new_names.get(name, name): data for name, data in files.items()}
