"""The result of `load_tokenizer`: a tiktoken encoding if that gives the same ids, and otherwise a compatible object."""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import tiktoken
import tokenizers
from tiktoken_ext.openai_public import r50k_pat_str as GPT2_PATTERN

from gpt2port.tokenizer.pipeline import Pipeline
from gpt2port.tokenizer.tokenizer import Tokenizer
from gpt2port.tokenizer.vocabularies import ALL_BYTES, END_OF_TEXT, format_placeholder, get_merges, token_to_bytes

SpecialTokenSet = Literal["all"] | Collection[str]


def build_encoding(tokenizer: Tokenizer, vocab_size: int) -> tiktoken.Encoding | Encoding:
    pipeline = tokenizer.require_usable().pipeline
    if not (_has_plain_special_tokens(pipeline) and (tokenizer.has_gpt2_merges or _has_tiktoken_merge_order(pipeline))):
        return Encoding(tokenizer, vocab_size)
    ranks = {token_to_bytes(token): token_id for token, token_id in pipeline.ids.items() if token not in pipeline.added}
    # Vocabulary padding decodes as `<|id|>`. No text encodes to it, since GPT-2's pattern splits that in three.
    padding_ids = [token_id for token_id in range(vocab_size) if token_id not in pipeline.tokens]
    ranks |= {format_placeholder(token_id).encode(): token_id for token_id in padding_ids}
    special = {text: pipeline.ids[text] for text in pipeline.added}
    encoding = tiktoken.Encoding(
        tokenizer.identity[:12], pat_str=GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special
    )
    vars(encoding)["source_tokenizer"] = tokenizer  # tiktoken has no field for the roles and the chat templates
    return encoding


def _has_plain_special_tokens(pipeline: Pipeline) -> bool:
    """Return whether tiktoken supports the added tokens: it adds no BOS, strips no spaces and has no longest match."""
    if any(pipeline.prefix_and_suffix_ids) or pipeline.config.get("split_special_tokens"):
        return False
    if "eos" in pipeline.roles and END_OF_TEXT not in pipeline.added:  # its `eot_token` would fail
        return False
    tokens = pipeline.added.values()
    if any(not token["special"] or token["lstrip"] or token["rstrip"] or token["single_word"] for token in tokens):
        return False
    return not any(longer.startswith(text) for text, longer in pairwise(sorted(pipeline.added)))


def _has_tiktoken_merge_order(pipeline: Pipeline) -> bool:
    """Return whether tiktoken's merge algorithm gives this tokenizer's ids.

    tiktoken has no list of merges: it joins any two parts that form a token, the lowest id first. That is equivalent if
    the ids increase with the merges, and the merges build each token from its own bytes.
    """
    if not pipeline.has_gpt2_pre_tokenizer:
        return False
    merged = [merge.replace(" ", "") for merge in get_merges(pipeline.model)]
    reachable = {*merged, *ALL_BYTES}
    if not reachable <= pipeline.ids.keys() - pipeline.added.keys():
        return False
    if any(pipeline.ids[first] >= pipeline.ids[second] for first, second in pairwise(merged)):
        return False
    model, split = pipeline.backend.model, pipeline.backend.pre_tokenizer.pre_tokenize_str
    # tiktoken would also produce tokens that no merge builds, unless the pre-tokenizer always splits them.
    unreachable = pipeline.ids.keys() - reachable - pipeline.added.keys()
    are_always_split = all(len(split(token_to_bytes(token).decode(errors="replace"))) > 1 for token in unreachable)
    return are_always_split and all(len(model.tokenize(token)) == 1 for token in merged)


class Encoding:
    """The common methods of `tiktoken.Encoding`, for any tokenizer. Pickles name this class and its arguments."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.name = tokenizer.identity[:12]
        self.n_vocab = max(vocab_size, tokenizer.size)
        self.max_token_value = self.n_vocab - 1
        self.eot_token = tokenizer.get_role_id("eos")
        self.special_tokens_set = {text for text, token in tokenizer.pipeline.added.items() if token["special"]}
        self.source_tokenizer = tokenizer
        self._backends: dict[frozenset[str], tokenizers.Tokenizer] = {}

    def __reduce__(self) -> tuple[type, tuple[Tokenizer, int]]:  # data loaders pickle tokenizers
        return Encoding, (replace(self.source_tokenizer, paths=()), self.n_vocab)  # without its cached properties

    def __repr__(self) -> str:
        return f"<Encoding {self.name!r}>"

    def encode(
        self, text: str, *, allowed_special: SpecialTokenSet = (), disallowed_special: SpecialTokenSet = "all"
    ) -> list[int]:
        """Encode `text` as a prompt. As in tiktoken, a special token raises unless it is allowed or plain text."""
        allowed = self.special_tokens_set if allowed_special == "all" else set(allowed_special)
        disallowed = self.special_tokens_set - allowed if disallowed_special == "all" else disallowed_special
        for token in disallowed:
            if token in text:
                raise ValueError(
                    f"The text contains the special token {token!r}.\n"
                    "Pass allowed_special='all' to encode it as that token, or disallowed_special=() for plain text."
                )
        if self.special_tokens_set <= allowed:
            return self.source_tokenizer.encode_prompt(text)
        prefix_ids = self.source_tokenizer.pipeline.prefix_and_suffix_ids[0]
        backend = self._get_backend(frozenset(allowed))
        return prefix_ids + self.source_tokenizer.encode_without_post_processor(text, backend)

    def encode_ordinary(self, text: str) -> list[int]:
        return self.encode(text, disallowed_special=())

    def encode_batch(self, text: Iterable[str], *, num_threads: int = 8, **options: SpecialTokenSet) -> list[list[int]]:
        return [self.encode(item, **options) for item in text]

    def encode_ordinary_batch(self, text: Iterable[str], *, num_threads: int = 8) -> list[list[int]]:
        return [self.encode_ordinary(item) for item in text]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.source_tokenizer.decode(tokens)

    def decode_batch(self, batch: Iterable[Sequence[int]], *, num_threads: int = 8) -> list[str]:
        return [self.decode(tokens) for tokens in batch]

    def _get_backend(self, allowed: frozenset[str]) -> tokenizers.Tokenizer:
        """Return a backend that treats special tokens outside `allowed` as plain text."""
        if allowed not in self._backends:
            document, disallowed = self.source_tokenizer.pipeline.document, self.special_tokens_set - allowed
            added = [token | {"special": token["content"] in disallowed} for token in document["added_tokens"]]
            backend = tokenizers.Tokenizer.from_str(json.dumps(document | {"added_tokens": added}))
            backend.encode_special_tokens = True
            self._backends[allowed] = backend
        return self._backends[allowed]
