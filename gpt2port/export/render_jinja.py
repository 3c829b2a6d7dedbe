"""Renders a chat template for each of several chats, from JSON on standard input to JSON on standard output.

It runs in a subprocess, since Jinja's sandbox limits neither a template's time nor its memory.
"""

import json
import re
import sys
import time
from typing import Any

from jinja2 import UndefinedError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gpt2port.export.llama_cpp_jinja import LlamaCppTemplate

_MAX_MEMORY_BYTES = 1 << 30
_MAX_PROMPT_LENGTH = 1 << 20


def _dump_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Implement transformers' `tojson` filter. Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> None:
    raise ValueError(message)


def _render_chats(source: str, chats: list[dict[str, Any]], timestamp: float | None, as_llama_cpp: bool) -> list[Any]:
    """Return the fields of a `Rendering` for each of `chats`, which are the template's variables."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False
    )
    environment.filters["tojson"] = _dump_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda format: time.strftime(format, time.localtime(timestamp))
    # transformers' {% generation %} marks an assistant's message. Like {% with %}, it only opens a scope.
    source = re.sub(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})", r"\1\2with\3", source)
    try:
        template = LlamaCppTemplate(environment, source) if as_llama_cpp else environment.from_string(source)
    except Exception as error:
        return [{"error": f"{error!s:.200}"}] * len(chats)
    return [_render_chat(template, variables) for variables in chats]


def _render_chat(template: Any, variables: dict[str, Any]) -> dict[str, Any]:
    try:
        prompt = template.render(variables)
    except Exception as error:  # a template may raise any error
        return {"error": f"{error!s:.200}", "lacks_variable": isinstance(error, UndefinedError)}
    return {"prompt": prompt} if len(prompt) <= _MAX_PROMPT_LENGTH else {"error": "the prompt is too long"}


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    json.dump(_render_chats(**json.load(sys.stdin)), sys.stdout)
