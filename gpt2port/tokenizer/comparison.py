"""Compares two tokenizers. Each difference is returned as one line of text, and None means that there is none."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from gpt2port.errors import Gpt2PortError
from gpt2port.tokenizer.pipeline import ROLES, try_encode

if TYPE_CHECKING:
    from gpt2port.tokenizer.tokenizer import Tokenizer

type Encode = Callable[[str], list[int]]

_SAMPLES = [
    "Hello world, I'm sure it's the 12345th time: don't stop!",
    " the  quick   brown fox\n\nJUMPS over\tthe (lazy) dog. ",
    "你好，世界。模型 权重 こんにちは Привет мир café naïve 🙂 ２ ﬁ",  # noqa: RUF001
]


def build_sample_texts(tokenizer: Tokenizer) -> list[str]:
    """Return texts that `tokenizer` can encode: mixed scripts, some of its tokens, and every added token."""
    pipeline = tokenizer.pipeline
    ordinary_ids = [token_id for text, token_id in pipeline.ids.items() if text not in pipeline.added]
    sampled_ids = sorted(ordinary_ids)[:: 1 + len(ordinary_ids) // 200]
    texts = [_drop_unknown_text(tokenizer, text) for text in [*_SAMPLES, tokenizer.decode(sampled_ids)]]
    space, letter = _drop_unknown_text(tokenizer, " "), "".join(texts).strip()[:1]
    # Each added token appears next to a letter, between spaces, and next to itself.
    contexts = [f"{t}{letter}{space}{t}{space}{letter}{t}{t}{space}{space}" for t in pipeline.added]
    return [text for text in [*texts, "".join(contexts)] if text]


def compare_tokenizers(expected: Tokenizer, actual: Tokenizer) -> str | None:
    if expected.identity == actual.identity:
        return None
    if expected.error_message or actual.error_message:
        if expected.error_message and actual.error_message and expected.build_files("hf") == actual.build_files("hf"):
            return None  # both are unusable, but their files are equal
        return actual.error_message.splitlines()[0] if actual.error_message else "its files are different"
    expected_tokens, actual_tokens = expected.pipeline.tokens, actual.pipeline.tokens
    if expected_tokens != actual_tokens:
        token_id = min(token_id for token_id, _ in expected_tokens.items() ^ actual_tokens.items())
        return f"id {token_id} is {actual_tokens.get(token_id)!r}, not {expected_tokens.get(token_id)!r}"
    for role in ROLES:
        if expected.get_role_id(role) != actual.get_role_id(role):
            return f"its {role} token has the id {actual.get_role_id(role)}, not {expected.get_role_id(role)}"
    if difference := compare_chat_templates(actual.chat_templates, expected.chat_templates):
        return difference
    return compare_ids(expected, expected.encode, actual.encode)


def compare_ids(tokenizer: Tokenizer, encode_expected: Encode, encode_actual: Encode) -> str | None:
    """Describe a short part of the sample texts of `tokenizer` that the two functions encode differently."""

    def is_counterexample(text: str) -> bool:
        with suppress(Gpt2PortError):  # a part of a word may have no token
            return bool(text) and encode_actual(text) != encode_expected(text)
        return False

    for text in build_sample_texts(tokenizer):
        expected = encode_expected(text)
        try:
            actual = encode_actual(text)
        except Gpt2PortError as error:
            return str(error).splitlines()[0]
        if actual != expected:
            text = _shrink_text(text, is_counterexample)
            return f"{text!r} gets the ids {encode_actual(text)}, not {encode_expected(text)}"
    return None


def _drop_unknown_text(tokenizer: Tokenizer, text: str) -> str:
    """Remove from `text` the characters, and then the words, for which `tokenizer` has no token."""
    model = tokenizer.pipeline.model
    unknown_id = model.get("unk_id", tokenizer.pipeline.ids.get(model.get("unk_token", "")))

    def is_known(part: str) -> bool:
        ids = try_encode(tokenizer.backend, part)
        if ids == []:  # normal for whitespace, but a character table drops only the characters that it lacks
            return not part or (part.isspace() and not tokenizer.pipeline.is_character_table)
        return ids is not None and unknown_id not in ids

    characters = "".join(filter(is_known, text))
    return " ".join(filter(is_known, characters.split(" ")))


def find_first_difference(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the first index at which two sequences differ, or else the length of the shorter one."""
    differing = (position for position, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def compare_chat_templates(actual: dict[str, str], expected: dict[str, str]) -> str | None:
    for name in sorted(actual.keys() | expected.keys()):
        if name not in actual:
            return f"it lacks the chat template {name!r}"
        if actual[name] != expected.get(name):
            return f"its chat template {name!r} is not the source's"
    return None


def _shrink_text(text: str, is_counterexample: Callable[[str], bool]) -> str:
    """Return a short substring of `text` for which `is_counterexample` still holds."""
    step = len(text) // 2
    while step:
        if shorter := next(filter(is_counterexample, [text[:-step], text[step:]]), None):
            text = shorter
        else:
            step //= 2
    return text
