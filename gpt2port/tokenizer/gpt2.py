"""Recognizes GPT-2's own tokenizer."""

import hashlib
from typing import Any

from gpt2port.tokenizer.file_names import HF_PAIR
from gpt2port.tokenizer.pipeline import Pipeline
from gpt2port.tokenizer.vocabularies import END_OF_TEXT

GPT2_VOCAB_SIZE = 50257
_PAIR_DIGESTS = (
    "196139668be63f3b5d6574427317ae82f612a97c5d1cdaf36ed2256dbf636783",
    "1ce1664773c50f3e0cc8842619a93edc4624525b728b188a9e0be33b7726adc5",
)
ROLES = dict.fromkeys(["bos", "eos", "unk"], END_OF_TEXT)
CONFIG = {
    "tokenizer_class": "GPT2Tokenizer",
    "added_tokens_decoder": {str(GPT2_VOCAB_SIZE - 1): {"content": END_OF_TEXT, "special": True}},
    **{f"{role}_token": text for role, text in ROLES.items()},
    "pad_token": None,
}
# The keys of tokenizer_config.json that do not affect a single text's ids, with GPT2Tokenizer's defaults.
DEFAULT_SETTINGS = {
    "padding_side": "right",
    "truncation_side": "right",
    "model_max_length": int(1e30),
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def is_original_pair(files: dict[str, bytes]) -> bool:
    """Return whether the vocab.json and merges.txt in `files` are OpenAI's encoder.json and vocab.bpe."""
    return tuple(hashlib.sha256(files[name]).hexdigest() for name in HF_PAIR) == _PAIR_DIGESTS


def is_default_config(config: dict[str, Any] | None) -> bool:
    """Return whether the tokenizer_config.json `config` is empty, or is CONFIG with any model_max_length."""
    if not config:
        return config is not None
    return {key: value for key, value in config.items() if key != "model_max_length"} == CONFIG


def has_original_settings(pipeline: Pipeline) -> bool:
    """Return whether `pipeline` is GPT-2's in its size, its special tokens and its chat templates."""
    if pipeline.roles != ROLES or list(pipeline.added) != [END_OF_TEXT] or max(pipeline.tokens) != GPT2_VOCAB_SIZE - 1:
        return False
    if any(pipeline.added[END_OF_TEXT][flag] for flag in ("lstrip", "rstrip", "single_word")):
        return False
    return not (
        any(pipeline.prefix_and_suffix_ids) or pipeline.chat_templates or pipeline.config.get("split_special_tokens")
    )
