"""Formats options for messages, and validates numeric arguments.

No message hard-codes a flag: `format_option` gives `--n-head 12` in the CLI and `n_head=12` in Python.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral, Real

from gpt2port.errors import InvalidOptionError
from gpt2port.utils.display import quote_argument

_IRREGULAR_FLAGS = {"from_layout": "--from", "model_class": "--class", "text": "--file"}
_NUMBER_PLACEHOLDERS = ("N", "X", "RATE")  # unquoted in Python, since the option takes a number


@dataclass(frozen=True)
class _CallContext:
    flags: Collection[str]  # a function's keywords are stored as flags too
    is_command: bool
    arguments: Sequence[str]  # the command line, as the user typed it


_current_call: ContextVar[_CallContext | None] = ContextVar("call", default=None)  # thread pool jobs inherit it


def keyword_to_flag(keyword: str) -> str:
    return _IRREGULAR_FLAGS.get(keyword, "--" + keyword.replace("_", "-"))


@contextmanager
def set_call_context(flags: Collection[str], *, is_command: bool, arguments: Sequence[str] = ()) -> Iterator[None]:
    """Format options for the caller of this command or function. In nested calls, the outermost context applies."""
    token = _current_call.set(_current_call.get() or _CallContext(flags, is_command, arguments))
    try:
        yield
    finally:
        _current_call.reset(token)


def has_option(keyword: str) -> bool:
    """Return whether the command or function that the user called has the option `keyword`."""
    call = _current_call.get()
    return call is None or keyword_to_flag(keyword) in call.flags


def format_option(keyword: str, value: object = None) -> str:
    """Format an option for the current call: `--to hf` or `to="hf"`, `--force` or `force=True`, `--base` or `base=`.

    If the call lacks that option, it is shown as `convert`'s: `gpt2port convert --to hf` or `convert(to="hf")`.
    """
    if _is_command():
        text = _format_flag(keyword_to_flag(keyword), value)
        return text if has_option(keyword) else f"`gpt2port convert {text}`"
    text = f"{keyword}={_format_python_value(value)}"
    return text if has_option(keyword) else f"convert({text}{'...' if value is None else ''})"


def format_option_name(keyword: str) -> str:
    """Format the name of an option for the current call: `--n-head` or `n_head`."""
    return keyword_to_flag(keyword) if _is_command() and has_option(keyword) else keyword


def format_call_with(options: Mapping[str, object]) -> str:
    """Return a line that tells the user how to repeat the current call with `options` added."""
    added = [format_option(keyword, value) for keyword, value in options.items()]
    call = _current_call.get()
    if call and call.arguments and all(map(has_option, options)):
        name, *arguments = call.arguments
        end = arguments.index("--") if "--" in arguments else len(arguments)  # no flag is parsed after `--`
        before, after = (list(map(quote_argument, part)) for part in (arguments[:end], arguments[end:]))
        return " ".join(["Run: gpt2port", name, *before, *added, *after])
    return f"Add {', '.join(added)}."


def _is_command() -> bool:
    call = _current_call.get()
    return call is not None and call.is_command


def _format_flag(flag: str, value: object) -> str:
    if value is None or value is True:
        return flag
    if value is False:
        return flag.replace("--", "--no-", 1)
    values = value if isinstance(value, list) else [value]
    return " ".join(f"{flag} {quote_argument(str(item))}" for item in values)


def _format_python_value(value: object) -> str:
    if isinstance(value, str | os.PathLike | list) and value not in _NUMBER_PLACEHOLDERS:
        return json.dumps(value, ensure_ascii=False, default=os.fspath)
    return "" if value is None else str(value)


def validate_integer(name: str, value: object, minimum: int) -> int:
    """Return `value` as an int. NumPy integers are accepted, but True and 2.0 are not."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        advice = f"Give a whole number of {minimum} or more."
        raise InvalidOptionError(f"{format_option_name(name)} is {value!r}.", advice)
    return int(value)


def validate_float(name: str, value: object, predicate: Callable[[float], bool], range_description: str) -> float:
    """Return `value` as a float if it satisfies the predicate, which the last argument describes: "from 0 to 1"."""
    if isinstance(value, bool) or not isinstance(value, Real) or not predicate(float(value)):
        raise InvalidOptionError(f"{format_option_name(name)} is {value!r}.", f"Give a number {range_description}.")
    return float(value)
