"""Serializes a table's document with one rule per line. TOML libraries would give each rule a section."""

import json
import re
from typing import Any


def format_toml(document: dict[str, Any]) -> str:
    lines = [_format_entry(key, value) for key, value in document.items() if not isinstance(value, dict)]
    for section, entries in document.items():
        if isinstance(entries, dict) and entries:
            key_width = max(len(_format_key(key)) for key in entries)
            lines += ["", f"[{section}]", *(_format_entry(key, value, key_width) for key, value in entries.items())]
    return "\n".join(lines).lstrip()


def _format_entry(key: str, value: Any, key_width: int = 0) -> str:
    return f"{_format_key(key):<{key_width}} = {_format_value(value)}"


def _format_key(key: str) -> str:
    return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else _format_value(key)


def _format_value(value: Any) -> str:
    if isinstance(value, dict) and value:
        return "{ " + ", ".join(_format_entry(key, item) for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
