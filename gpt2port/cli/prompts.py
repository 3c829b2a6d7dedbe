"""Reads the prompts of `gpt2port generate` from arguments, a file, standard input or a terminal."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, cast

import click

from gpt2port.errors import InvalidOptionError
from gpt2port.utils import limits
from gpt2port.utils.files import iter_text_chunks, open_text


def read_prompts(arguments: tuple[str, ...], file: IO[bytes] | None, whole: bool) -> list[str]:
    if has_prompt_arguments(arguments):
        if file or whole:
            raise click.UsageError("Give prompts as arguments or in a file, not both.")
        prompts = list(arguments)
    elif file or arguments or not sys.stdin.isatty():
        prompts = _read_prompt_file(open_text(file or sys.stdin.buffer), whole)
    else:
        raise click.UsageError('Give a PROMPT, --file or --interactive. The PROMPT "" generates unconditionally.')
    for prompt in prompts:
        limits.validate_prompt_length(prompt)
    return prompts


def has_prompt_arguments(arguments: tuple[str, ...]) -> bool:
    """Return whether `arguments` are prompts. A single dash means standard input."""
    return arguments not in [(), ("-",)]


def _read_prompt_file(file: IO[str], whole: bool) -> list[str]:
    name = getattr(file, "name", "<stdin>")
    text = limits.join_prompt_chunks(iter_text_chunks(file, name), name)
    if not text.strip():
        raise InvalidOptionError(f"{name} contains no prompt.", 'Write one on each line, or pass the empty PROMPT "".')
    # Editors end a file with a line break, which would have the model start a new paragraph.
    return [text.removesuffix("\n")] if whole else [line for line in text.split("\n") if line.strip()]


def read_interactive_prompts() -> Iterator[str]:
    """Yield each prompt as it is entered, until EOF. A trailing backslash continues the line."""
    # With surrogateescape, invalid bytes affect only their own prompt.
    file: IO[str] = sys.stdin if sys.stdin.isatty() else open_text(sys.stdin.buffer, errors="surrogateescape")
    if file.isatty():
        click.echo("Type a prompt. End a line with \\ to add another. Ctrl-C stops a text, and Ctrl-D quits.", err=True)
        cast(io.TextIOWrapper, file).reconfigure(encoding="utf-8", errors="surrogateescape")
        with suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline  # noqa: F401 - it gives `input` the arrow keys and a history

    prompt = ""
    while True:
        try:
            prompt += _read_line(file, "... " if prompt else ">>> ")
        except EOFError:
            break
        limits.validate_prompt_length(prompt)
        if prompt.endswith("\\"):
            prompt = prompt[:-1] + "\n"
            continue
        if prompt.strip():
            yield prompt
        prompt = ""
    if prompt.strip():
        yield prompt


def _read_line(file: IO[str], marker: str) -> str:
    if file.isatty() and sys.stdout.isatty():
        return input(marker)
    if file.isatty():  # `input` would write the marker to the redirected standard output
        click.echo(marker, nl=False, err=True)
    line = file.readline(limits.MAX_PROMPT_CHARACTERS + 1)
    if not line:
        raise EOFError
    return line.removesuffix("\n")
