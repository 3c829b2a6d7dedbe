"""Finds a table's TOML file, and merges in the tables that it extends."""

import difflib
import functools
import os
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpt2port.errors import InvalidOptionError, InvalidTableError
from gpt2port.formats import resolve_format_name
from gpt2port.mapping.table import Table
from gpt2port.mapping.validation import validate_table, wrap_in_list
from gpt2port.utils import limits
from gpt2port.utils.files import BUILTIN_TABLES, file_exists, read_file_prefix, read_text

Layout = str | os.PathLike[str] | Table  # as a user names one; `load_table` returns its Table
type Document = dict[str, Any]

_DEFAULT_SCHEMA_LAYOUT = "openai"
_MAX_EXTENDS_DEPTH = 16


@functools.cache
def list_builtin_layouts() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in BUILTIN_TABLES.glob("*.toml")))


def find_builtin_layout(name_or_alias: str) -> str | None:
    """Return the name of the built-in layout that `name_or_alias` refers to."""
    name = name_or_alias.lower().replace("_", "-")
    return name if name in list_builtin_layouts() else _load_aliases().get(name)


@functools.cache
def _load_aliases() -> dict[str, str]:
    documents = {name: _read_toml(BUILTIN_TABLES / f"{name}.toml") for name in list_builtin_layouts()}
    return {alias: name for name, document in documents.items() for alias in document.get("aliases", [])}


def load_table(layout: Layout) -> Table:
    """Return the table for `layout`: a built-in layout's name, the path of a TOML file, or a `Table`."""
    if isinstance(layout, Table):
        return layout
    path = _find_table_file(os.fspath(layout), Path())
    if path.parent == BUILTIN_TABLES:
        return _load_builtin_table(path)
    return _resolve_extends(_read_toml(path), os.fspath(layout), path.parent)


def parse_table(text: str, name: str) -> Table:
    return _resolve_extends(_parse_toml(text, name), name, Path())


def load_embedded_table(document: Document, name: str) -> Table:
    """Build a table from a model file's metadata. It is self-contained, and must not refer to any other file."""
    document = {key: value for key, value in document.items() if key not in ("extends", "classifier")}
    return _resolve_extends(document, name, Path())


@functools.cache
def _load_builtin_table(path: Path) -> Table:
    return _resolve_extends(_read_toml(path), path.stem, BUILTIN_TABLES)


def _find_table_file(layout: str, directory: Path) -> Path:
    """Resolve `layout` as a built-in name, else as a path relative to `directory`, else as an alias."""
    path = directory / os.path.expanduser(layout)  # noqa: PTH111 - pathlib raises an error for `~nobody`
    if layout.lower() not in list_builtin_layouts() and file_exists(path) and not _is_model_file(path):
        return path
    if name := find_builtin_layout(layout):
        return BUILTIN_TABLES / f"{name}.toml"

    layouts_by_name = {name: name for name in list_builtin_layouts()} | _load_aliases()
    hint = ""
    if resolve_format_name(layout):
        hint = "That is a format, and a source's format is always detected. "
    elif resolve_format_name(path.suffix) or path.is_dir():
        hint = "Give a model's path as the source or the output. "
    elif close_matches := difflib.get_close_matches(layout.lower(), layouts_by_name, 1, cutoff=0.7):
        hint = f"Did you mean {layouts_by_name[close_matches[0]]}? "
    raise InvalidOptionError(
        f"{layout} is neither a built-in layout nor a table's file.",
        f"{hint}The layouts are {', '.join(list_builtin_layouts())}.",
    )


def _is_model_file(path: Path) -> bool:
    return resolve_format_name(path.suffix) is not None and b"\0" in read_file_prefix(path)


def _read_toml(path: Path) -> Document:
    return _parse_toml(read_text(path, limits.MAX_TABLE_BYTES), path)


def _parse_toml(text: str, origin: object) -> Document:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidTableError(f"{origin} is not valid TOML: {error}.", "Correct the syntax.") from None


def _resolve_extends(document: Document, name: str, directory: Path) -> Table:
    """Build the table of `document` and its ancestors. A path in `extends` is relative to `directory`."""
    chain, is_builtin = [document], directory == BUILTIN_TABLES
    while (parent := chain[-1].pop("extends", None)) is not None:
        if not isinstance(parent, str) or len(chain) > _MAX_EXTENDS_DEPTH:
            raise InvalidTableError(f"{name}: `extends` must name one other table, and must not form a cycle.")
        path = _find_table_file(parent, directory)
        chain.append(_read_toml(path))
        directory = path.parent

    table = _build_table(chain, name, is_builtin)
    layouts = [layout for layout in wrap_in_list(table.document.get("classifier", [])) if layout != name]
    return replace(table, classifiers=[_build_classifier_table(layout, chain, table) for layout in layouts])


def _build_classifier_table(layout: str, chain: list[Document], table: Table) -> Table:
    overrides = _read_toml(_find_table_file(layout, Path()))
    if table.is_builtin or layout not in list_builtin_layouts() or "classifier" not in overrides:
        return load_table(layout)
    # A user's table keeps its tensor names for a classifier, and inherits only the built-in variant's overrides.
    del overrides["extends"], overrides["description"]
    index = next(index for index, document in enumerate(chain) if "classifier" in document)
    return _build_table([*chain[:index], overrides, *chain[index:]], table.name, is_builtin=False)


def _build_table(chain: list[Document], name: str, is_builtin: bool) -> Table:
    """Merge and validate `chain`, in which each document extends the next."""
    merged: Document = {}
    for document in reversed(chain):
        if isinstance(variables := document.get("variables"), dict):  # the default rule is the identity
            merged = _merge_documents(merged, {"rules": {variable: {"to": variable} for variable in variables}})
        merged = _merge_documents(merged, document)
    merged["description"] = chain[0].get("description", "")
    merged.pop("aliases", None)  # they name one file in mappings/, and neither a copy nor a table that extends it
    merged.pop("pads_vocabulary", None)  # a key with no effect, which users' tables and stored metadata may contain
    if "variables" not in merged:
        table = validate_table(_merge_documents(_load_default_schema(), merged), name, len(chain) - 1, is_builtin)
        return replace(table, document=merged)
    table = validate_table(merged, name, len(chain) - 1, is_builtin)
    # When the document is parsed again, a variable with no rule must not get the default rule.
    return replace(table, document=merged | {"rules": dict.fromkeys(table.variables, False) | merged["rules"]})


@functools.cache
def _load_default_schema() -> Document:
    document = _read_toml(BUILTIN_TABLES / f"{_DEFAULT_SCHEMA_LAYOUT}.toml")
    return {key: document[key] for key in ("variables", "tied", "zeros")}


def _merge_documents(base: Document, overrides: Document) -> Document:
    """Merge sections key by key. `false` removes a key or a whole section."""
    merged = base | overrides
    for key, value in overrides.items():
        if isinstance(value, dict):
            entries = (base[key] if isinstance(base.get(key), dict) else {}) | value
            merged[key] = {name: entry for name, entry in entries.items() if entry is not False}
    return {key: value for key, value in merged.items() if value is not False}
