"""The commands' parameter types and their shell completions. Completion never imports NumPy."""

import glob
import os
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

import gpt2port.model
from gpt2port.errors import Gpt2PortError
from gpt2port.formats import OUTPUT_FORMAT_NAMES, resolve_format_name
from gpt2port.options import DTYPES, FLOAT_DTYPES, parse_dtype
from gpt2port.utils.files import BUILTIN_TABLES


class CompletableString(click.types.StringParamType):
    """A string that the library validates, with its metavar. Completion offers `names`, and paths if `may_be_path`."""

    def __init__(self, metavar: str, names: Callable[[], Iterable[str]] = tuple, *, may_be_path: bool = False) -> None:
        self.name, self._names, self._may_be_path = metavar, names, may_be_path

    def shell_complete(self, ctx: click.Context, param: click.Parameter, incomplete: str) -> list[CompletionItem]:
        words = [name for name in self._names() if name.lower().startswith(incomplete.lower())]
        if not self._may_be_path:
            return [CompletionItem(word) for word in words]
        # The shell lists and quotes paths itself, but bash does so only if it gets no word. With a name, they must be
        # words too. Bash then inserts only what they all begin with, which needs no quotes.
        if words:
            paths = sorted(glob.glob(glob.escape(incomplete) + "*"))  # noqa: PTH207 - Path.glob lists hidden files
            words += [path + os.sep if Path(path).is_dir() else path for path in paths]
        return [CompletionItem(incomplete, type="file"), *map(CompletionItem, words)]


class _Dtype(CompletableString):
    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> str:
        try:
            return parse_dtype(value, list(self._names()))
        except Gpt2PortError as error:
            self.fail(str(error), param, ctx)


class _Format(CompletableString):
    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> str:
        is_completing = ctx is not None and ctx.resilient_parsing
        if not (is_completing or is_format_or_layout(value)):
            self.fail(f"{value} is not a format.\nGive one of {', '.join(OUTPUT_FORMAT_NAMES)}.", param, ctx)
        return value


def is_format_or_layout(word: str) -> bool:
    from gpt2port.mapping import find_builtin_layout  # it imports NumPy

    return bool(resolve_format_name(word) or find_builtin_layout(word))


def _list_release_sizes() -> list[str]:
    text = Path(gpt2port.model.__file__).with_name("releases.toml").read_text(encoding="utf-8")
    return list(tomllib.loads(text)["sizes"])


def list_layout_names() -> list[str]:
    return sorted(path.stem for path in BUILTIN_TABLES.glob("*.toml"))


SIZE = CompletableString("SIZE", _list_release_sizes)
SOURCE = CompletableString("SOURCE", _list_release_sizes, may_be_path=True)
LAYOUT = CompletableString("LAYOUT", list_layout_names, may_be_path=True)
FLOAT_DTYPE = _Dtype("DTYPE", lambda: FLOAT_DTYPES)
DEVICE = CompletableString("DEVICE", lambda: ["cpu", "cuda", "mps"])
PATH = CompletableString("PATH", may_be_path=True)
SERVER = CompletableString("SERVER", lambda: ["openai", "hub"])
DIRECTORY = click.Path(file_okay=False, readable=False)

TYPES_BY_METAVAR: dict[str | None, Any] = {
    "N": click.IntRange(min=1),
    "X": float,
    "RATE": float,
    "SOURCE": SOURCE,
    "LAYOUT": LAYOUT,
    "FORMAT": _Format("FORMAT", lambda: OUTPUT_FORMAT_NAMES),
    "DTYPE": _Dtype("DTYPE", lambda: DTYPES),
    "FILE.py:FACTORY": PATH,
    "FILE|none": CompletableString("FILE", lambda: ["none"], may_be_path=True),
}
