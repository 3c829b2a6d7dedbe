"""The real programs that the tests compare with. Outside CI, a test whose peer is missing is skipped."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpt2port.formats.bundle.tensorflow_import import import_tensorflow

FORBIDDEN_PREFIXES = ()  # prefixes of the modules and programs that the running test may not use


def skip_missing_dependency(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed; see docs/development.md")


def require_module(name):
    assert not name.startswith(FORBIDDEN_PREFIXES), f"a quick test cannot use {name}"
    try:
        return import_tensorflow() if name == "tensorflow" else importlib.import_module(name)
    except ImportError:
        skip_missing_dependency(name)


def require_program(name):
    assert not name.startswith(FORBIDDEN_PREFIXES), f"a quick test cannot use {name}"
    return shutil.which(name) or skip_missing_dependency(name)


def require_book_module(chapter="ch04"):
    """Import the module `chapter` of `llms-from-scratch`, the book's package."""
    return require_module(f"llms_from_scratch.{chapter}")


def run_framework_script(framework, directory):
    """Run other_frameworks.py for `framework` in `directory`, with the packages of other_frameworks.txt."""
    packages = os.environ.get("GPT2PORT_TEST_FRAMEWORKS")
    if not (packages and Path(packages, "transformers").is_dir()):
        skip_missing_dependency(f"{framework} (GPT2PORT_TEST_FRAMEWORKS)")
    environment = {"PYTHONPATH": packages, "KERAS_BACKEND": "numpy", "JAX_PLATFORMS": "cpu"}
    # These stop transformers from importing an unused framework.
    uses_torch, uses_tensorflow = framework == "optimum", framework not in ("flax", "optimum")
    environment |= {"USE_TORCH": str(int(uses_torch)), "USE_TF": str(int(uses_tensorflow)), "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, Path(__file__).with_name("other_frameworks.py"), framework]
    process = subprocess.run(
        command, cwd=directory, env=os.environ | environment, capture_output=True, encoding="utf-8"
    )
    assert process.returncode == 0, process.stderr
    return directory
