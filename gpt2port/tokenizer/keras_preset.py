"""Converts the tokenizer of a KerasHub preset into transformers' files."""

from pathlib import Path
from typing import Any

from gpt2port.errors import TokenizerError
from gpt2port.tokenizer import file_names as names
from gpt2port.tokenizer.tokenizer import Tokenizer
from gpt2port.tokenizer.vocabularies import END_OF_TEXT
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import file_exists, read_json, serialize_json
from gpt2port.utils.notes import Note

_ASSETS = ("assets/tokenizer/vocabulary.json", "assets/tokenizer/merges.txt")
_TOKENIZER = "tokenizer.json"  # Keras' constructor arguments, unrelated to transformers' tokenizer.json
_PREPROCESSOR = "preprocessor.json"
FILES = (*_ASSETS, _TOKENIZER, _PREPROCESSOR)


def has_tokenizer(directory: Path) -> bool:
    return any(file_exists(directory / name) for name in _ASSETS)


def read_tokenizer(directory: Path) -> tuple[Tokenizer, list[Note]]:
    """Return the preset's tokenizer, and notes on where KerasHub's ids differ.

    KerasHub's preprocessor starts each text with the end-of-text token, and appends one only for training.
    """
    options = _read_keras_config(directory / _TOKENIZER, "GPT2Tokenizer")
    adds_start = _read_keras_config(directory / _PREPROCESSOR, "GPT2CausalLMPreprocessor").get("add_start_token", True)
    config: dict[str, Any] = {
        "tokenizer_class": "GPT2Tokenizer",
        "add_bos_token": bool(adds_start),
        "add_prefix_space": bool(options.get("add_prefix_space")),
    }
    if options.get("unsplittable_tokens") not in (None, [END_OF_TEXT]):
        config["additional_special_tokens"] = options["unsplittable_tokens"]

    notes = []
    if not adds_start:
        text = "its tokenizer adds no start token, as the preset says; KerasHub's generate() adds one anyway"
        notes.append(Note("keras_start_token_differs", text))
    if config["add_prefix_space"]:
        text = "unlike KerasHub's, its tokenizer adds the prefix space after special tokens too, and not before a space"
        notes.append(Note("keras_prefix_space_differs", text))
    # A missing asset is left for the tokenizer to report, so that --tokenizer can replace it.
    assets = {name: directory / asset for name, asset in zip(names.HF_PAIR, _ASSETS, strict=True)}
    files = {name: names.read_tokenizer_file(path) for name, path in assets.items() if file_exists(path)}
    paths = tuple(directory / name for name in FILES if file_exists(directory / name))
    return Tokenizer(files | {names.TOKENIZER_CONFIG: serialize_json(config)}, str(directory), paths), notes


def _read_keras_config(path: Path, class_name: str) -> dict[str, Any]:
    """Return the constructor arguments that Keras saved in `path`. Without the file, the class's defaults apply."""
    if not file_exists(path):
        return {}
    saved = read_json(path)
    if saved.get("class_name") != class_name or not isinstance(saved.get("config"), dict):
        raise TokenizerError(
            f"{path} does not describe KerasHub's {class_name}, but {saved.get('class_name')!r:.60}.",
            f"Move it and `assets` elsewhere, and give the model's tokenizer with {format_option('tokenizer')}.",
        )
    return saved["config"]
