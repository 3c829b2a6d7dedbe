"""An option is declared once, and shows in the signature, in help(), on the command line and to a type checker."""

import inspect
import pydoc

import pytest

import gpt2port
from assertions import expect_error
from commands import run_cli

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("name", ["convert", "save"])
def test_signature_and_help_list_each_option_with_default(name):
    function = getattr(gpt2port, name)
    parameters = inspect.signature(function).parameters
    assert (parameters["verify"].default, parameters["force"].default, parameters["to"].default) == (True, False, None)
    assert "options" not in parameters
    assert "  trim_padding: " in pydoc.render_doc(function)


def test_command_has_flag_for_each_keyword():
    flags = run_cli("convert", "--help").stdout
    keywords = set(inspect.signature(gpt2port.convert).parameters) - {
        "source",
        "progress",
        "from_layout",
        "model_class",
    }
    assert [name for name in keywords if f"--{name.replace('_', '-')}" not in flags] == []


@pytest.mark.parametrize(
    "call",
    [lambda: gpt2port.convert("124M", froce=True), lambda: gpt2port.save(None, "out", lora_scale=2)],
)
def test_unknown_keyword_raises_type_error(call):
    with pytest.raises(TypeError, match="unexpected keyword"):
        call()


def test_line_break_in_name_is_escaped_in_error():
    with expect_error("source_not_found", "gone\\n  passed   read back"):
        gpt2port.convert("gone\n  passed   read back")
