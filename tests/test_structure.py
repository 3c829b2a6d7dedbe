"""The package has the structure that docs/architecture.md describes."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import gpt2port
from gpt2port import errors

pytestmark = pytest.mark.quick

ROOT = Path(__file__).parents[1]
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text("utf-8"))
    for path in sorted((ROOT / "gpt2port").rglob("*.py"))
}


def list_imports(node):
    """Yield the package's modules that `node` imports, also inside functions, but not under TYPE_CHECKING."""
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.dump(node.test):
        return
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names if alias.name in TREES)
    elif isinstance(node, ast.ImportFrom) and node.module in TREES:
        submodules = [f"{node.module}.{alias.name}" for alias in node.names]
        yield from (name if name in TREES else node.module for name in submodules)
    for child in ast.iter_child_nodes(node):
        yield from list_imports(child)


def get_package_name(module_name):
    return module_name.split(".")[1]


def read_documented_layers():
    """Return the row index of each package in the architecture page's table. Names in one row are one layer."""
    table = (ROOT / "docs/architecture.md").read_text("utf-8").partition("## Packages")[2].partition("\n## ")[0]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    return {name: index for index, row in enumerate(rows) for name in re.findall(r"`(\w+)(?:/|\.py)`", row)}


def test_modules_have_no_import_cycle():
    graph = {name: set(list_imports(tree)) - {name} for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)  # CycleError names the modules


def test_imports_follow_documented_layer_order():
    layers = read_documented_layers()
    upward_imports = [
        f"{name} imports {imported}"
        for name, tree in TREES.items()
        if name not in ("gpt2port", "gpt2port.__main__")
        for imported in list_imports(tree)
        if imported != "gpt2port" and layers[get_package_name(imported)] < layers[get_package_name(name)]
    ]
    assert upward_imports == []


def test_each_public_function_has_its_own_module():
    functions = [name for name in gpt2port.__all__ if name.islower()]
    assert [getattr(gpt2port, name).__module__ for name in functions] == [f"gpt2port.api.{name}" for name in functions]


def test_every_error_has_a_specific_code():
    modules_with_base_error = [
        name
        for name, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "Gpt2PortError"
    ]
    assert modules_with_base_error == []


def test_error_codes_are_unique_and_documented():
    codes = [
        value.code
        for value in vars(errors).values()
        if isinstance(value, type) and errors.Gpt2PortError in value.__bases__
    ]
    section = (ROOT / "docs/library.md").read_text("utf-8").partition("## Errors")[2].partition("\n## ")[0]
    assert sorted(codes) == sorted(re.findall(r"^\| `(\w+)`", section, re.MULTILINE))


def test_only_model_package_contains_variable_names():
    def find_variable_names(tree):
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        literals = [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in docstrings]
        return [text for text in literals if re.search(r"^model/|c_attn|c_proj|c_fc|\bln_[12f]\b", str(text))]

    # The runtimes that judge an output have their own names, so that a wrong name in the schema cannot pass.
    exempt = ("gpt2port.model.", "gpt2port.verification.runtimes.")
    matches = {name: find_variable_names(tree) for name, tree in TREES.items() if not name.startswith(exempt)}
    assert {name: literals for name, literals in matches.items() if literals} == {}


def test_each_package_has_quick_tests():
    packages = [path.parent.name for path in (ROOT / "gpt2port").glob("*/__init__.py")]
    sources = {
        name: [path.read_text("utf-8") for path in (ROOT / "tests" / name).glob("test_*.py")] for name in packages
    }
    assert [name for name in packages if not any("mark.quick" in text for text in sources[name])] == []
