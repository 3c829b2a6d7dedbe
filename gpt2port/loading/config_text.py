"""Parses a config that was saved as text: JSON, YAML or a Python repr. Nothing is evaluated."""

import ast
import re
import warnings
from contextlib import suppress
from typing import Any

from gpt2port.loading.script_config import is_foreign_name, parse_configs, parse_scalar
from gpt2port.utils import limits

_CONFIG_CLASS = re.compile(r"[\w.]*(namespace|dict|config|cfg|args|arguments|params|options|settings)(?=\(|$)", re.I)
_DICT_START = re.compile(r"(\w+ )?(?=\{)")  # transformers' repr is a class name and JSON
# A string literal, or a repr such as <Mode.FAST: 1> or <class 'torch.nn.ReLU'>, with the name in it as a group.
_STRING_OR_OBJECT = re.compile(
    r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|<(?:class '|(?:built-in )?function )?([\w.]++)(?:[^<>]|<[^<>]*+>)*+>"""
)
_FIELD_LIST = re.compile(r"([\w.]+)\((\w+=.*)\)|(\w+=.*)", re.DOTALL)  # a dataclass's repr, or pydantic's str
_YAML_KEY = re.compile(r"^[\w.-]+:\s", re.MULTILINE)


def parse_config_text(key: str, value: Any) -> Any:
    """Return the dict that `value`, a checkpoint's entry `key`, is the text of. Return any other value unchanged."""
    if not isinstance(value, str):
        return value
    text = value[: limits.MAX_TABLE_BYTES].strip()
    if fields := _FIELD_LIST.fullmatch(text):
        text = f"{fields[1] or ''}_config({re.sub(r'(?<![,\s])\s+(?=\w+=)', ', ', fields[2] or fields[3])})"
    if (match := _DICT_START.match(text)) or _CONFIG_CLASS.match(text):
        expression = text[match.end() :] if match else text
        expression = _STRING_OR_OBJECT.sub(lambda token: repr(token[1]) if token[1] else token[0], expression)
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError), warnings.catch_warnings(action="ignore"):
            document = _convert_node(ast.parse(expression, mode="eval").body)
            if isinstance(document, dict) and (not fields or parse_configs({key: document})[1:]):
                return document
    document = parse_yaml(text) if match or _YAML_KEY.search(text) else None
    # Prose can be valid YAML too, so its key or its sizes must mark it as a config.
    return document if isinstance(document, dict) and (match or parse_configs({key: document})[1:]) else value


def _convert_node(node: ast.expr) -> Any:
    """Convert containers and constants. Any other expression, such as `torch.float16`, stays text."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Dict(keys, values):
            return {str(_convert_node(key)): _convert_node(item) for key, item in zip(keys, values, strict=True) if key}
        case ast.List(items) | ast.Tuple(items):
            return list(map(_convert_node, items))
        case ast.Call(function, [ast.Dict() as fields], []) if _CONFIG_CLASS.match(ast.unparse(function)):
            return _convert_node(fields)
        case ast.Call(function, [], keywords) if len(keywords) > 2 or (
            keywords and _CONFIG_CLASS.match(ast.unparse(function))
        ):
            entries = {keyword.arg: _convert_node(keyword.value) for keyword in keywords}
            class_name = ast.unparse(function).removesuffix("_config")  # which parse_config_text added
            return {"class": class_name} | entries if is_foreign_name(class_name) else entries
    return parse_scalar(ast.unparse(node))


def parse_yaml(text: str) -> Any:
    """Tags such as !!python/object are not resolved, so no code runs."""
    import yaml

    class Loader(yaml.BaseLoader):
        def construct_scalar(self, node: Any) -> Any:
            return node.value if node.style else parse_scalar(node.value)  # YAML 1.1 would take 1e-05 for text

    try:
        return yaml.load(text[: limits.MAX_TABLE_BYTES], Loader)
    except yaml.YAMLError, RecursionError:
        return None
