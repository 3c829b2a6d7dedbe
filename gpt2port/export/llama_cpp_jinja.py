"""Emulates llama.cpp's implementation of Jinja. tests/export/test_chat_templates.py compares it with llama-server."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jinja2 import Environment, Undefined, nodes
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

SUPPORTED_FILTERS = {
    *("abs", "capitalize", "default", "dictsort", "first", "float", "indent", "int", "items", "join", "last"),
    *("length", "list", "lower", "map", "reject", "rejectattr", "replace", "reverse", "safe", "select", "selectattr"),
    *("sort", "string", "title", "tojson", "trim", "upper"),
}
SUPPORTED_METHODS = {
    *("capitalize", "endswith", "lower", "lstrip", "replace", "rsplit", "rstrip", "split", "startswith", "strip"),
    *("title", "upper", "get", "items", "keys", "values"),
}
_UNPARSABLE_NODES = {
    nodes.FloorDiv: "the // operator",
    nodes.Pow: "the ** operator",
    nodes.Block: "{% block %}",
    nodes.CallBlock: "{% call %}",
    nodes.ScopedEvalContextModifier: "{% autoescape %}",
}
_UNPARSABLE_SPELLINGS = {
    "a test's argument without parentheses": r"\bis\s+(not\s+)?+\w++\s+(?!(and|or|if|else)\b)[\w\"\[]",
    "a number after a dot, as in messages.0": r"(\b[^\W\d]\w*|[\])])\.\d",
}
_SUPPORTED_ESCAPES = "ntrbfv\\'\""


class LlamaCppTemplate:
    """Raises for a construct that llama.cpp cannot parse, or that a chat reaches and llama.cpp cannot evaluate."""

    def __init__(self, environment: Environment, source: str) -> None:
        tree = environment.parse(_split_into_bytes(source))
        errors = [*map(_describe_unparsable, tree.find_all(nodes.Node)), *_find_unparsable_tokens(environment, source)]
        if any(errors):
            raise ValueError(f"it cannot parse {', '.join(dict.fromkeys(filter(None, errors)))}")
        dump_json = environment.filters["tojson"]
        environment.filters["tojson"] = lambda value, *arguments, **options: _split_into_bytes(
            dump_json(json.loads(_join_bytes(dump_json(value))), *arguments, **options)
        )
        environment.filters |= {"required": _require_value, "none_as_empty": lambda text: "" if text is None else text}
        environment.globals["builtin_namespace"] = Namespace  # a template may shadow `namespace`
        environment.finalize = _format_output
        self.template = environment.from_string(_Emulator(environment).visit(tree).set_environment(environment))

    def render(self, variables: dict[str, Any]) -> str:
        byte_variables = json.loads(_split_into_bytes(json.dumps(variables, ensure_ascii=False)))
        return _join_bytes(self.template.render(byte_variables))


def _split_into_bytes(text: str) -> str:
    """llama.cpp's strings are UTF-8 bytes. As a surrogate, each non-ASCII byte has length 1 and no case."""
    return text.encode().decode("ascii", "surrogateescape")


def _join_bytes(text: str) -> str:
    return text.encode(errors="surrogateescape").decode(errors="replace")


def _format_output(value: Any) -> Any:
    """llama.cpp prints the items of a list without separators, and nothing for a dict or None."""
    if isinstance(value, list):
        return "".join(str(_format_output(item)) for item in value)
    return "" if value is None or isinstance(value, dict) else value


def _require_value(value: Any) -> Any:
    if value is None or isinstance(value, Undefined):
        raise ValueError("it cannot call, or search for, a value that is undefined or none")
    return value


def _apply_filter(name: str, node: nodes.Expr) -> nodes.Expr:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Emulator(NodeTransformer):
    """Rewrites a syntax tree, so that Jinja evaluates it as llama.cpp does."""

    def __init__(self, environment: Environment) -> None:
        self.parse = environment.parse

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        if construct := _describe_unimplemented(node):
            message = nodes.Const(f"it does not implement {construct}")
            return nodes.Call(nodes.Name("raise_exception", "load"), [message], [], None, None).set_lineno(node.lineno)
        match super().generic_visit(node):
            case nodes.Concat() as concatenation:
                concatenation.nodes = [_apply_filter("none_as_empty", operand) for operand in concatenation.nodes]
            case nodes.Compare(ops=[nodes.Operand(op="in" | "notin")]) as comparison:
                comparison.expr = _apply_filter("required", comparison.expr)
            case nodes.Call(node=nodes.Getattr(attr="split" | "rsplit"), args=[]) as call:
                call.args = [nodes.Const(" ")]  # and not any run of whitespace
            case nodes.Call(node=nodes.Name()) as call:
                call.node = _apply_filter("required", call.node)
        return node

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        """Jinja resets a variable for each iteration. llama.cpp keeps its value, as a namespace does."""
        self.generic_visit(loop)
        names = {name.name for node in loop.body for name in node.find_all(nodes.Name) if name.ctx == "store"}
        names -= {name.name for name in nodes.Output([loop.target]).find_all(nodes.Name)}
        carried = f"carried_{id(loop)}"
        store = self.parse("".join(f"{{% set {carried}.{name} = {name} %}}" for name in names)).body
        load = self.parse("".join(f"{{% set {name} = {carried}.{name} %}}" for name in names)).body
        loop.body = [*load, *loop.body, *store]
        return [*self.parse(f"{{% set {carried} = builtin_namespace() %}}").body, *store, loop]


def _describe_unimplemented(node: nodes.Node) -> str | None:
    match node:
        case nodes.Filter(name=name) if name not in SUPPORTED_FILTERS:
            return f"the filter |{name}"
        case nodes.Filter(name="map", args=[_, *_]):
            return "|map with a filter name"
        case nodes.Filter(name="replace") | nodes.Call(node=nodes.Getattr(attr="replace")):
            return "replace with a count" if len(node.args) + len(node.kwargs) > 2 else None
        case nodes.Test(name="escaped" | "filter" | "le" | "sameas" as name):
            return f"the test `is {name}`"
        case nodes.Call(node=nodes.Getattr(attr=name)) if name not in SUPPORTED_METHODS:
            return f"the method .{name}()"
        case nodes.Call(node=nodes.Name(name="cycler" | "dict" | "joiner" | "lipsum" as name)):
            return f"the function {name}()"
        case nodes.Mod(left=nodes.Const(value=str())):
            return "string formatting with %"
    return None


def _describe_unparsable(node: nodes.Node) -> str | None:
    match node:
        case nodes.Neg(node=operand) if not isinstance(operand, nodes.Const):
            return "unary - on a variable"
        case nodes.Compare(ops=[_, _, *_]):
            return "a chained comparison"
        case nodes.With(targets=[_, *_]):  # one without targets replaces {% generation %}
            return "{% with %}"
        case nodes.For(recursive=True):
            return "a recursive {% for %}"
    return _UNPARSABLE_NODES.get(type(node))


def _find_unparsable_tokens(environment: Environment, source: str) -> Iterator[str]:
    """Yield the constructs that leave no trace in the syntax tree."""
    code = ""  # the tokens so far, without the contents of strings and of the template's text
    for _, token_type, text in environment.lex(source):
        code += {"string": '""', "data": "", "comment": ""}.get(token_type, text)
        if token_type == "raw_begin":
            yield "{% raw %}"
        elif token_type == "string":
            yield from (f"the escape \\{char}" for char in re.findall(r"\\(.)", text) if char not in _SUPPORTED_ESCAPES)
    yield from (construct for construct, pattern in _UNPARSABLE_SPELLINGS.items() if re.search(pattern, code))
