"""Results go to standard output, and log lines go to standard error."""

import dataclasses
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import click

from gpt2port.utils.display import SourceTitle, escape_control_characters, escape_line
from gpt2port.utils.notes import Note, format_notes


def print_result(text: str, *, newline: bool = True) -> None:
    click.echo(escape_control_characters(text), nl=newline)


def write_log(*, sources: Iterable[str] = (), notes: Iterable[Note] = ()) -> None:
    with suppress(OSError):  # a log that is full or closed does not stop the work
        for line in [*(f"Opened {title}" for title in sources), *format_notes(notes)]:
            click.echo(escape_line(line), err=True)


def print_report(report: Any, as_json: bool, *, is_success: bool = True) -> None:
    print_result(json.dumps(_to_json_value(report), indent=2, default=str) if as_json else str(report))
    if not is_success:
        click.get_current_context().exit(1)


def _to_json_value(value: Any) -> Any:
    """Convert each dataclass to a dict of its public fields and properties, such as `ok`."""
    match value:
        case SourceTitle():
            return value.path
        case dict():
            return {key: _to_json_value(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_to_json_value, value))
    if not dataclasses.is_dataclass(value):
        return value
    names = [name for name, member in vars(type(value)).items() if isinstance(member, property)]
    names += [field.name for field in dataclasses.fields(value)]
    members = {name: _to_json_value(getattr(value, name)) for name in names if not name.startswith("_")}
    if "notes" in members:
        members["note_codes"] = [note.code for note in members["notes"]]
    return members
