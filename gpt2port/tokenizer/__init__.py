"""A model's tokenizer: its original files, run by the `tokenizers` library. docs/tokenizers.md describes it."""

from gpt2port.tokenizer.file_names import FILE_NAMES, STYLES, list_files_to_replace, list_named_templates
from gpt2port.tokenizer.gpt2 import GPT2_VOCAB_SIZE
from gpt2port.tokenizer.tokenizer import SpecialIds, Tokenizer

__all__ = [
    "FILE_NAMES",
    "GPT2_VOCAB_SIZE",
    "STYLES",
    "SpecialIds",
    "Tokenizer",
    "list_files_to_replace",
    "list_named_templates",
]
