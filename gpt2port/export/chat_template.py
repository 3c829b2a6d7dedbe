"""Renders a tokenizer's chat template in a sandbox, and validates that llama.cpp would build the same prompts."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpt2port.errors import TokenizerError
from gpt2port.tokenizer import Tokenizer
from gpt2port.tokenizer.comparison import find_first_difference
from gpt2port.utils.arguments import format_option

type Chat = Sequence[tuple[str, str]]  # each message's role and content

_TIMEOUT_SECONDS = 10
_LONG_CHAT_ROUNDS = 50
_TURNS = [("user", "Élan of a <b> & 你好"), ("assistant", "ça va, Très\nbien é"), ("user", "über 2 ÄPFEL")]
SAMPLE_CHATS = [_TURNS[:1], _TURNS, [("system", "Écris BIEN, s'il te plaît"), *_TURNS]]


class Rendering(NamedTuple):
    prompt: str | None = None  # None if the template raises
    error: str = ""
    lacks_variable: bool = False  # whether the error is about an undefined value


def render_chats(
    tokenizer: Tokenizer, chats: Sequence[Chat], timestamp: float | None = None, *, as_llama_cpp: bool = False
) -> list[Rendering]:
    """Return transformers' prompt for each chat, without the BOS token that llama.cpp and Ollama add themselves."""
    variables = tokenizer.pipeline.named_tokens | {"tools": None, "documents": None, "add_generation_prompt": True}
    options = {"source": tokenizer.chat_templates["default"], "timestamp": timestamp, "as_llama_cpp": as_llama_cpp}
    request = json.dumps(options | {"chats": [variables | {"messages": build_messages(chat)} for chat in chats]})
    command = [sys.executable, "-P", "-m", f"{__package__}.render_jinja"]  # -P: no module of the working directory
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(os.path.isabs, map(str, sys.path)))}
    try:
        result = subprocess.run(
            command, input=request, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, env=environment
        )
    except subprocess.TimeoutExpired:
        raise _build_error(tokenizer, f"takes more than {_TIMEOUT_SECONDS} seconds to render") from None
    if result.returncode:
        raise _build_error(tokenizer, f"crashes the renderer: {result.stderr.strip()[-100:] or result.returncode}")
    renderings, bos_text = [Rendering(**fields) for fields in json.loads(result.stdout)], get_bos_text(tokenizer)
    return [item._replace(prompt=item.prompt and item.prompt.removeprefix(bos_text)) for item in renderings]


def build_long_chat(tokenizer: Tokenizer) -> Chat:
    """A template may drop old turns, truncate a message, or search it for a string literal such as </think>."""
    literals = re.findall(r"""['"]([^'"]+)['"]""", tokenizer.chat_templates["default"])
    long_text = " ".join(["Start", *["你好, and so on"] * 1000, *literals, "end"])
    return [(role, long_text) for role, _ in _TURNS[:2]] + _TURNS[:2] * _LONG_CHAT_ROUNDS + [("user", long_text)]


def validate_for_llama_cpp(tokenizer: Tokenizer) -> None:
    """Raise if llama-server would exit at startup, or would build another prompt than transformers for a sample."""
    if "default" not in tokenizer.chat_templates:
        return
    now, chats = time.time(), [*SAMPLE_CHATS, build_long_chat(tokenizer)]
    emulated = render_chats(tokenizer, chats, now, as_llama_cpp=True)
    for actual, expected in zip(emulated, render_chats(tokenizer, chats, now), strict=True):
        if expected.prompt is not None and actual.prompt != expected.prompt:
            cause = actual.error or describe_prompt_difference(actual.prompt or "", expected.prompt)
            raise _build_error(tokenizer, f"would not give transformers' prompt in llama-server: {cause}")
    if all(item.prompt is None and not item.lacks_variable for item in emulated):  # llama.cpp tolerates undefined ones
        raise _build_error(tokenizer, f"fails on a plain chat, so llama-server would exit: {emulated[0].error}")


def describe_prompt_difference(actual: str, expected: str) -> str:
    start = max(0, find_first_difference(actual, expected) - 10)
    return f"a chat's prompt has {actual[start : start + 40]!r}, not {expected[start : start + 40]!r}"


def build_messages(chat: Chat) -> list[dict[str, str]]:
    return [{"role": role, "content": content} for role, content in chat]


def get_bos_text(tokenizer: Tokenizer) -> str:
    return "".join(tokenizer.pipeline.tokens[token_id] for token_id in tokenizer.encode_prompt(""))


def _build_error(tokenizer: Tokenizer, cause: str) -> TokenizerError:
    return TokenizerError(
        f"The chat template in {tokenizer.origin} {cause}.",
        "Rewrite or remove it in chat_template.jinja or tokenizer_config.json. "
        f"If the model file embeds it, extract it with {format_option('to', 'hf')} first.",
    )
