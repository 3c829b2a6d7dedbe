"""The package works when installed outside the checkout, and when imported from one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gpt2port
import peers

ROOT = Path(__file__).parents[1]


def run_command(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, encoding="utf-8", **options
    ).stdout


def copy_working_tree(directory):
    """Copy the sources, with uncommitted changes, to `directory`. A build would leave artifacts in the checkout."""
    for name in ("gpt2port", "mappings"):
        shutil.copytree(ROOT / name, Path(directory, name), ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, directory)
    return Path(directory).absolute()


def read_package_files(directory):
    paths = [path for pattern in ("*.py", "*.toml") for path in directory.rglob(pattern)]
    return {path.relative_to(directory): path.read_bytes() for path in paths}


@pytest.mark.parametrize("install_method", ["wheel", "git"])
def test_an_installed_copy_downloads_and_converts(real_124m, tiny, install_method):
    pip, source_directory = [sys.executable, "-m", "pip", "--quiet"], copy_working_tree("tree")
    if install_method == "wheel":
        run_command(*pip, "wheel", "--no-deps", "--wheel-dir", "dist", source_directory)
        (package,) = Path("dist").iterdir()
    else:
        git = [peers.require_program("git"), "-C", source_directory]
        git += ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        run_command(*git, "init", "--quiet")
        run_command(*git, "add", ".")
        run_command(*git, "commit", "--quiet", "--no-gpg-sign", "--message", "The working tree")
        package = f"git+{source_directory.as_uri()}"
    run_command(*pip, "install", "--no-deps", "--no-compile", "--target", "site", package)

    site = Path("site").absolute()
    env = os.environ | {"PYTHONPATH": str(site)}
    assert run_command(sys.executable, "-c", "import gpt2port.mappings as m; print(m.__file__)", env=env).startswith(
        str(site)
    )
    assert run_command(site / "bin/gpt2port", "--version", env=env).split()[-1] == gpt2port.__version__
    assert run_command(site / "bin/gpt2port", "download", "124M", env=env).strip() == str(real_124m)
    assert "gpt2_124M_pretrained.pth" in run_command(site / "bin/gpt2port", "convert", "--dry-run", env=env)
    options = [] if install_method == "wheel" else ["--no-verify"]  # both install identical files
    run_command(site / "bin/gpt2port", "convert", tiny.save_hf("source"), "-o", "out.safetensors", *options, env=env)
    tiny.assert_same_logits(gpt2port.load("out.safetensors"))
    installed = read_package_files(site / "gpt2port")
    tables = {"mappings" / path: data for path, data in read_package_files(ROOT / "mappings").items()}
    assert installed == read_package_files(ROOT / "gpt2port") | tables
    assert Path("mappings/lora/book.toml") in installed


def test_python_started_in_a_checkout_finds_its_tables():
    copy_working_tree(".")
    shutil.copy("mappings/gptmodel.toml", "mappings/only-here.toml")
    names = run_command(
        sys.executable, "-c", "from gpt2port.mapping import list_builtin_layouts; print(*list_builtin_layouts())"
    ).split()
    assert {"gptmodel", "only-here"} <= set(names)
