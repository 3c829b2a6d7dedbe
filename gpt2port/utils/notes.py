"""The notes in a report: strings that carry a `code`. Logic reads a note's class or code, never its text."""

import warnings
from collections.abc import Iterable
from typing import Self

from gpt2port.utils.display import escape_line


class Note(str):
    """A remark about how a source was read or an output was written."""

    code: str
    label = "note"  # the first column of its line in a text report

    def __new__(cls, code: str, text: str) -> Self:
        note = super().__new__(cls, text)
        note.code = code
        return note

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))


class AssumptionNote(Note):
    """A value that no file states and no measurement determines, such as the form of GELU."""

    label = "assumed"


class OmissionNote(Note):
    """Data that the source contains and the result omits, such as optimizer state."""


class RewriteNote(Note):
    """A change to the weights that preserves the logits, such as a scale folded into a matrix."""

    label = "rewrote"


def filter_notes[T: Note](notes: Iterable[Note], note_type: type[T]) -> list[T]:
    return [note for note in notes if isinstance(note, note_type)]


def format_notes(notes: Iterable[Note]) -> list[str]:
    """Return one report line for each note."""
    return [f"  {note.label:<7}  {escape_line(note)}" for note in notes]


def emit_warnings(notes: Iterable[Note], source: object) -> None:
    """Warn of assumptions, omissions and rewrites, at the line that called a public function with no report."""
    for note in notes:
        if isinstance(note, AssumptionNote | OmissionNote | RewriteNote):
            prefix = "" if isinstance(note, OmissionNote) else f"{note.label} "
            warnings.warn(escape_line(f"{source}: {prefix}{note}"), stacklevel=4)
