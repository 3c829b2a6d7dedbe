"""Messages name CLI flags or Python keywords depending on the caller, and only options that the caller accepts."""

import ast
import inspect
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import gpt2port
from assertions import assert_contains_values, assert_error, expect_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.cli import cli
from gpt2port.tensors import map_in_parallel
from gpt2port.utils.arguments import format_option, keyword_to_flag, set_call_context

pytestmark = pytest.mark.quick

PACKAGE = Path(gpt2port.__file__).parent
TREES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(PACKAGE.rglob("*.py"))
    if path.parent.name != "cli" and path.name != "arguments.py"
}
FUNCTIONS = [getattr(gpt2port, name) for name in gpt2port.__all__ if name[0].islower()]
KEYWORDS = {name for function in FUNCTIONS for name in inspect.signature(function).parameters}
FLAGS = {flag for command in cli.commands.values() for param in command.params for flag in param.opts if flag[0] == "-"}


def iter_strings(node):
    """Yield the strings under `node`, except docstrings. An f-string is one string, with {} for each value."""
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from iter_strings(child)


def find_hardcoded_options(text, pattern):
    """Return the matches of `pattern` in `text`, outside backticked shell commands and Python calls."""
    return re.findall(pattern, re.sub(r"`[a-z][\w-]* [^`]*`|\w\([^()]*\)", "", text))


def find_option_calls(node):
    names = ("format_option", "format_option_name", "has_option")
    return [child for child in ast.walk(node) if isinstance(child, ast.Call) and getattr(child.func, "id", "") in names]


def get_error_message(function, *arguments, **options):
    with pytest.raises(gpt2port.Gpt2PortError) as caught:
        function(*arguments, **options)
    return str(caught.value)


def test_no_message_hardcodes_a_flag():
    violations = [
        (name, flag)
        for name, tree in TREES.items()
        if name != "verification/runtimes/llama_cpp.py"  # llama-server has flags of the same names
        for text in iter_strings(tree)
        for flag in find_hardcoded_options(text, r"(?<![\w-])--?[a-z][a-z-]*")
        if flag.replace("--no-", "--") in FLAGS
    ]
    assert violations == []


def test_no_message_hardcodes_a_keyword_that_has_a_flag():
    torch_keywords = {
        ("introspection/diagnosis.py", "device"),
        ("introspection/probe.py", "device"),
        ("introspection/faults.py", "activation"),
    }
    violations = [
        (name, keyword)
        for name, tree in TREES.items()
        for text in iter_strings(tree)
        for keyword in find_hardcoded_options(text, r"(?:^| )(\w+)=")
        if keyword in KEYWORDS and keyword_to_flag(keyword) in FLAGS and (name, keyword) not in torch_keywords
    ]
    assert violations == []


def test_each_option_that_a_message_names_exists():
    calls = [call for tree in TREES.values() for call in find_option_calls(tree)]
    keywords = {call.args[0].value for call in calls if isinstance(call.args[0], ast.Constant)}
    assert {"force", "n_head", "to"} <= keywords <= KEYWORDS
    assert {keyword_to_flag(keyword) for keyword in keywords} <= FLAGS


def test_no_option_is_formatted_at_import_time():
    for name, tree in TREES.items():
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        inside = {call for function in functions for line in function.body for call in find_option_calls(line)}
        assert set(find_option_calls(tree)) == inside, name


def test_error_names_flag_or_keyword_and_preserves_path(tiny):
    source = tiny.save_hf(Path("source"))
    output = Path("my --force force=True.pth")
    output.write_bytes(b"mine")
    cli_error = run_cli_expecting_error("convert", source, "-o", output)
    assert_error(cli_error, "destination_conflict", output)
    assert re.findall(r"--force|force=True", str(cli_error).replace(str(output), "")) == ["--force"]
    for function, model in [(gpt2port.convert, source), (gpt2port.save, tiny.build_hf_model())]:
        with expect_error("destination_conflict", output) as caught:
            function(model, output)
        assert re.findall(r"--force|force=True", str(caught.value).replace(str(output), "")) == ["force=True"]


def test_suggested_option_works_in_cli_and_python(tiny):
    source = Path("my model.pth")
    state = tiny.build_hf_model().state_dict() | {"probe.weight": torch.ones(3)}
    torch.save({"model": state, "config": {"activation_function": "gelu_new"}}, source)
    n_head = tiny.build_hf_model().config.n_head

    flags = re.search(r"(--skip .*)\.", str(run_cli_expecting_error("convert", source)))[1]
    run_cli("convert", source, "a.pth", "--n-head", n_head, *shlex.split(flags))

    message = get_error_message(gpt2port.convert, source)
    keyword, value = re.search(r"\b(skip)=(.*)\.", message).groups()
    assert gpt2port.convert(source, "b.pth", n_head=n_head, **{keyword: ast.literal_eval(value)}).verified
    quote = '"' if sys.platform == "win32" else "'"
    assert f"`gpt2port inspect --tensors {quote}my model.pth{quote}`" in message


def test_advice_names_only_what_the_function_takes(tiny):
    source = tiny.save_hf(Path("source"), activation_function="silu")
    assert 'to="hf"' in get_error_message(gpt2port.convert, source, to="nanogpt")
    assert 'layout="hf"' in get_error_message(gpt2port.state_dict, source, "nanogpt")
    with set_call_context(["--force"], is_command=False):
        assert format_option("to", "hf") == 'convert(to="hf")'
    with set_call_context(["--force"], is_command=True):
        assert format_option("to", "hf") == "`gpt2port convert --to hf`"


def test_a_check_on_a_number_names_the_flag_in_the_command():
    assert_contains_values(run_cli("generate", "124M", "I am", "--top-k", "-1", status=2).stderr, "--top-k", "-1")


def test_option_style_propagates_to_workers_only():
    def format_advice(_):
        return format_option("n_head", 12)

    with set_call_context(["--n-head"], is_command=True), ThreadPoolExecutor(1) as unrelated:
        assert map_in_parallel(format_advice, range(3)) == ["--n-head 12"] * 3
        assert unrelated.submit(format_advice, None).result() == "n_head=12"
    assert format_advice(None) == "n_head=12"
