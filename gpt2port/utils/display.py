"""Output to a terminal or a notebook: escaping of untrusted text, reports and progress."""

import re
import shlex
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

type ProgressCallback = Callable[[int], object]  # takes the number of units that were just completed

_LOG_INTERVAL_SECONDS = 10
_REDRAW_INTERVAL_SECONDS = 1  # in a notebook, whose server limits the message rate

# Terminal control characters, and the Unicode marks that reorder a line.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_control_characters(text: str) -> str:
    """Escape the control characters in `text`, except line breaks and tabs."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_line(text: object) -> str:
    """Escape control characters and line breaks, so that a name cannot forge a line of a report."""
    return escape_control_characters(str(text)).replace("\n", "\\n")


def join_lines(*items: object) -> str:
    """Join `items` into a report or a message in which each item is exactly one line."""
    return "\n".join(map(escape_line, items))


def format_truncated_list(names: list[str]) -> str:
    """Join the first 12 of `names`, followed by a count of the rest."""
    return ", ".join(names[:12]) + (f" and {len(names) - 12} more" if names[12:] else "")


def format_columns(rows: list[list[str]]) -> list[str]:
    """Return `rows` as lines of left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows]


def format_command(arguments: Iterable[str]) -> str:
    """Return a command line for this platform's shells: a POSIX shell, or both cmd.exe and PowerShell."""
    return " ".join(map(quote_argument, arguments))


def quote_argument(argument: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(argument)
    if re.fullmatch(r"[\w./\\:=+-]+", argument):
        return argument
    if re.search(r'[$`%"\u201c-\u201e]', argument):  # double quotes do not protect these; PowerShell's single ones do
        return "'" + re.sub(r"['\u2018-\u201b]", r"\g<0>\g<0>", argument) + "'"
    return '"' + re.sub(r"\\+\Z", r"\g<0>\g<0>", argument) + '"'


class SourceTitle(str):
    """A source's path followed by its description, as text reports show it. JSON reports give only `path`."""

    path: str


def build_title(path: object, description: str) -> SourceTitle:
    title = SourceTitle(f"{path} ({description})")
    title.path = str(path)
    return title


class Report:
    """A result that is displayed as text in a REPL or a notebook. Declare it with `@dataclass(repr=False)`."""

    def __str__(self) -> str:
        """Return what the command prints on standard output."""
        raise NotImplementedError

    def _format_heading(self) -> list[str]:
        """Return the lines that precede the text. The command prints the sources and their notes on stderr."""
        return []

    def __repr__(self) -> str:
        return "\n".join([*map(escape_line, self._format_heading()), escape_control_characters(str(self))])


def print_status(text: str) -> None:
    """Write `text` to stderr. A full or closed log must not stop the work."""
    if sys.stderr is not None:
        with suppress(OSError):
            print(text, end="", file=sys.stderr, flush=True)


@contextmanager
def show_progress_bar(
    label: str, total: int, enabled: bool, initial: int = 0, unit: str = "B"
) -> Iterator[ProgressCallback]:
    """Yield a thread-safe function that advances the bar by a count of `unit`. A log gets one line, not a bar."""
    label = escape_line(label)
    if not (enabled and _can_redraw()):
        if enabled:
            print_status(f"{label} ({total / 1e6:,.1f} MB)\n" if unit == "B" else f"{label} ({total:,} {unit})\n")
        yield lambda count: None
        return

    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # its default lock imports and starts multiprocessing
    leave = _is_notebook()  # where a cleared bar would leave an empty box
    with tqdm(desc=label, total=total, initial=initial, unit=unit, unit_scale=unit == "B", leave=leave) as bar:
        yield bar.update


@contextmanager
def show_status_line(enabled: bool) -> Iterator[Callable[[str], None]]:
    """Yield a function that redraws a status line, or in a log periodically appends one."""
    can_redraw = _can_redraw()
    min_interval = _REDRAW_INTERVAL_SECONDS if _is_notebook() else 0 if can_redraw else _LOG_INTERVAL_SECONDS
    last_update_time, line_length = time.monotonic(), 0

    def update_status(status: str) -> None:
        nonlocal last_update_time, line_length
        if enabled and time.monotonic() - last_update_time >= min_interval:
            print_status(f"\r{status:<{line_length}}" if can_redraw else f"{status}\n")
            last_update_time, line_length = time.monotonic(), len(status)

    try:
        yield update_status
    finally:
        if can_redraw and line_length:
            print_status(f"\r{'':<{line_length}}\r")


def _can_redraw() -> bool:
    return sys.stderr is not None and (sys.stderr.isatty() or _is_notebook())


def _is_notebook() -> bool:
    """Return whether stderr is a notebook's, which is not a TTY but redraws a line after a carriage return."""
    return type(sys.stderr).__module__.startswith("ipykernel.")


if _is_notebook():  # importing huggingface_hub would ask for ipywidgets, though its bars work as text too
    warnings.filterwarnings("ignore", "IProgress not found", module="tqdm")
