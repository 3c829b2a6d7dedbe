"""Builds Ollama's Modelfile, and the `ollama create` command for it."""

import re
import sys
from pathlib import Path
from typing import Any

from gpt2port.errors import IncompatibleTargetError
from gpt2port.export.go_template import translate_chat_template
from gpt2port.export.sampling_parameters import build_parameters
from gpt2port.export.writer import OutputFiles
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.settings import GENERATION_FILE
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import quote_argument
from gpt2port.utils.notes import Note

MODELFILE = "Modelfile"
_MAX_NAME_LENGTH = 80


def add_modelfile(checkpoint: Checkpoint, output: OutputFiles) -> None:
    """Add the Modelfile, the command that reads it, and notes on how Ollama differs from transformers."""
    output.next_command, notes = build_create_command(output.destination.path)
    output.notes += notes
    if not (tokenizer := checkpoint.valid_tokenizer):  # a dry run may not have fetched it; any other run is refused
        return
    if tokenizer.suffix_ids and tokenizer.pipeline.is_wordpiece:
        raise IncompatibleTargetError(
            f"Ollama would end each prompt for {checkpoint.path} with {tokenizer.decode(tokenizer.suffix_ids)}, "
            "as for any WordPiece tokenizer, so the model would not continue it.",
            f"Convert it with {format_option('to', 'gguf')}, and pass llama-server the prompt as the report says.",
        )
    context_length = checkpoint.config.n_ctx
    # Ollama's default repeat_penalty is 1.1, which can make a small model's answer empty.
    parameters: dict[str, Any] = {"num_ctx": context_length, "repeat_penalty": 1.0}
    parameters |= build_parameters(checkpoint.settings, context_length, "ollama")
    stop_strings = _list_stop_tokens(tokenizer, checkpoint.special_ids.stop)
    stop_strings += _get_stop_strings(parameters.pop("stop", []), checkpoint.path)
    lines = [
        f"FROM ./{output.destination.weights_name}",
        *(f"PARAMETER {name} {value}" for name, value in parameters.items()),
        *(f"PARAMETER stop {_quote_value(text)}" for text in stop_strings),
    ]
    if "default" in tokenizer.chat_templates:
        template, notes = translate_chat_template(tokenizer)
        lines.append(f'TEMPLATE """{template}"""')
        output.notes += notes
    if names := [name for name in tokenizer.chat_templates if name != "default"]:
        text = f"Ollama supports only the default chat template, and does not use {', '.join(names)}"
        output.notes.append(Note("named_templates_unused", text))
    output.sidecar_files[MODELFILE] = "\n".join([*lines, ""]).encode()


def build_create_command(directory: Path) -> tuple[str, list[Note]]:
    """Return the command and notes on it. The model is named after `directory`, in the characters Ollama allows."""
    name = re.sub(r"[^a-z0-9_.]+", "-", directory.resolve().name.lower())[:_MAX_NAME_LENGTH].strip(".-")
    command, path = f"ollama create {name or 'gpt2'}", quote_argument(str(directory / MODELFILE))
    # cmd.exe keeps single quotes. Without -f, Ollama reads the Modelfile in the working directory.
    if sys.platform == "win32" and path.startswith("'"):
        text = f"run `{command}` in {directory}, a path that cmd.exe and PowerShell quote differently"
        return command, [Note("working_directory_required", text)]
    return f"{command} -f {path}", []


def _get_stop_strings(configured: Any, source_path: Path) -> list[str]:
    """Return `stop_strings` as a list. Raise if a Modelfile cannot represent one of them."""
    texts = configured if isinstance(configured, list) else [configured]
    for text in texts:
        # A Modelfile drops unprintable characters, and a quote within a multi-line value could end that value.
        is_text = isinstance(text, str) and text and text.replace("\n", "").isprintable()
        if not is_text or {'"', "\n"} <= set(text):
            raise IncompatibleTargetError(
                f"stop_strings of {source_path} contains {text!r:.60}, which a Modelfile cannot represent.",
                f"Remove it from {GENERATION_FILE}, or convert with {format_option('to', 'gguf')}.",
            )
    return texts


def _list_stop_tokens(tokenizer: Tokenizer, stop_ids: tuple[int, ...]) -> list[str]:
    """Return the printable special tokens among `stop_ids`. Ollama stops at every stop id in the GGUF in any case.

    It also stops wherever the text contains a listed string, so listing `.` would truncate the token `...`.
    """
    special = {token["id"]: text for text, token in tokenizer.pipeline.added.items() if token["special"]}
    return [special[token_id] for token_id in stop_ids if token_id in special and special[token_id].isprintable()]


def _quote_value(text: str) -> str:
    """A Modelfile has no escapes. From a one-line value, it strips only the outer quotes."""
    return f'"""{text}"""' if '"' in text or "\n" in text else f'"{text}"'
