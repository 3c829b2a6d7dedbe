"""Assertions on the codes and values of errors and notes. No test depends on the sentence around them."""

import re
from contextlib import contextmanager

import pytest

from gpt2port import Gpt2PortError


def assert_contains_values(text, *values):
    """Assert that `text` names each value. An int may have thousands separators, but must be a whole token."""
    for value in values:
        if type(value) is int:
            assert re.search(rf"(?<!\d)({value}|{value:,})(?!\d)", text), f"{value} is not in {text!r}"
        else:
            assert str(value) in text, f"{str(value)!r} is not in {text!r}"


def assert_error(error, code, *values):
    assert error.code == code, f"expected {code}, got {error.code}: {error}"
    assert_contains_values(str(error), *values)


@contextmanager
def expect_error(code, *values):
    """Like `pytest.raises`, for a Gpt2PortError with `code` whose message names `values`."""
    with pytest.raises(Gpt2PortError) as caught:
        yield caught
    assert_error(caught.value, code, *values)


def get_note_codes(notes):
    return [note.code for note in notes]


def assert_has_note(notes, code, *values):
    """Assert that there is a note with `code`, and that the notes with that code name `values`."""
    matches = [note for note in notes if note.code == code]
    assert matches, f"{code} is not in {get_note_codes(notes)}"
    assert_contains_values("\n".join(matches), *values)
