"""Translates a tokenizer's Jinja chat template into a Go template for Ollama.

Ollama does not run the Jinja in a GGUF. It substitutes a similar built-in template, or else sends the bare prompt. So
the Jinja is rendered in a sandbox to measure the separators between messages, which must then reproduce longer chats.
"""

import itertools
import json
from dataclasses import dataclass

from gpt2port.errors import TokenizerError
from gpt2port.export.chat_template import Chat, build_long_chat, get_bos_text, render_chats
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note

_ROLES = ("system", "user", "assistant")
_START = "start"  # the previous role of the first message
_PREFIXES_BY_LAST_ROLE = {_START: [], "system": ["system"], "user": ["user"], "assistant": ["user", "assistant"]}
_LONG_CHAT_ROLES = ["user", "assistant", "user", "assistant", "user"]


@dataclass
class _ChatFormat:
    separators: dict[tuple[str, str], str]  # by the previous and the next role, for each transition that is allowed
    generation_prompt: str  # follows the user's last message
    omitted_role: str = ""  # "system" if the template skips those messages

    def render_chat(self, chat: Chat) -> str | None:
        chat = [message for message in chat if message[0] != self.omitted_role]
        transitions = list(itertools.pairwise([_START, *(role for role, _ in chat)]))
        if not self.separators.keys() >= set(transitions):
            return None
        parts = [self.separators[roles] + content for roles, (_, content) in zip(transitions, chat, strict=True)]
        return "".join(parts) + self.generation_prompt

    def to_go(self) -> str:
        lines = [f'{{{{- $before := "{_START}" }}}}', "{{- range .Messages }}"]
        if self.omitted_role:
            lines.append(f'{{{{- if ne .Role "{self.omitted_role}" }}}}')
        for index, ((previous_role, role), text) in enumerate(self.separators.items()):
            condition = f'{"else if" if index else "if"} and (eq $before "{previous_role}") (eq .Role "{role}")'
            lines.append(f"{{{{- {condition} }}}}{{{{ {_quote_go_string(text)} }}}}")
        lines += [
            '{{- else }}{{ template "the model\'s chat template has no such order of roles" . }}',  # raises an error
            "{{- end }}{{ .Content }}{{ $before = .Role }}",
            "{{- end }}" * (2 if self.omitted_role else 1),
            f'{{{{- if eq $before "user" }}}}{{{{ {_quote_go_string(self.generation_prompt)} }}}}{{{{ end }}}}',
        ]
        return "\n".join(lines)


def translate_chat_template(tokenizer: Tokenizer) -> tuple[str, list[Note]]:
    """Return the Go template, and notes on how Ollama differs. Raise if the Jinja does more than add separators."""
    source, chat_format = tokenizer.chat_templates["default"], _measure_chat_format(tokenizer)
    chats = [_build_chat(prefix + _LONG_CHAT_ROLES[:length]) for prefix in ([], ["system"]) for length in (1, 3, 5)]
    chats.append(build_long_chat(tokenizer))
    padded_chat = [("user", " Some text\n")]
    *prompts, padded_prompt = (rendering.prompt for rendering in render_chats(tokenizer, [*chats, padded_chat]))
    if "strftime_now" in source and prompts != [past.prompt for past in render_chats(tokenizer, chats, timestamp=1e6)]:
        raise _build_error(tokenizer, "it prints the current date with strftime_now, and a Modelfile would freeze that")
    # If the template drops the system message, but does not simply skip it, the Go template rejects such a chat.
    expected = [
        None if role == "system" and not chat_format.omitted_role and content not in (prompt or "") else prompt
        for ((role, content), *_), prompt in zip(chats, prompts, strict=True)
    ]
    if not any(expected) or list(map(chat_format.render_chat, chats)) != expected:
        raise _build_error(tokenizer, "it fails, or does more than put fixed text around each message")
    notes = [Note("chat_template_translated", "the chat template is translated into a Go template, without tool calls")]
    if chat_format.render_chat(padded_chat) != padded_prompt:
        notes.append(Note("chat_whitespace_kept", "the chat template trims each message, and Ollama cannot"))
    if bos_text := get_bos_text(tokenizer):
        text = f"Ollama starts each chat with one {bos_text}, whether or not the template does"
        notes.append(Note("chat_bos_added", text))
    return chat_format.to_go(), notes


def _build_error(tokenizer: Tokenizer, cause: str) -> TokenizerError:
    return TokenizerError(
        f"The chat template in {tokenizer.origin} cannot be translated for Ollama: {cause}.",
        f"Convert with {format_option('to', 'gguf')}, and write a Modelfile with your own TEMPLATE.",
    )


def _measure_chat_format(tokenizer: Tokenizer) -> _ChatFormat:
    cases = list(itertools.product(_PREFIXES_BY_LAST_ROLE.items(), _ROLES))
    chats = [_build_chat([*prefix, role] if role == "user" else [*prefix, role, "user"]) for (_, prefix), role in cases]
    system_chat = _build_chat(["system", "user"])
    *prompts, with_system, without = (r.prompt for r in render_chats(tokenizer, [*chats, system_chat, system_chat[1:]]))
    chat_format = _ChatFormat({}, "", omitted_role="system" if with_system == without else "")
    for ((previous_role, prefix), role), chat, prompt in zip(cases, chats, prompts, strict=True):
        if prompt and all(content in prompt for _, content in chat):
            head, _, tail = prompt.partition(chat[len(prefix)][1])
            separator = head.partition(chat[len(prefix) - 1][1])[2] if prefix else head
            chat_format.separators[previous_role, role] = separator
            if role == "user":
                chat_format.generation_prompt = tail
    return chat_format


def _build_chat(roles: list[str]) -> Chat:
    """Return a chat whose messages are unique, so that each can be located in the prompt."""
    return [(role, f"Message {index},\n\nin 2 Parts.") for index, role in enumerate(roles)]


def _quote_go_string(text: str) -> str:
    """Return a one-line literal. It escapes unprintable characters, which a Modelfile drops."""
    literal = json.dumps(text, ensure_ascii=False)
    return "".join(character if character.isprintable() else f"\\U{ord(character):08x}" for character in literal)
