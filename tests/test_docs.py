"""The docs match the code. `python tests/test_docs.py` writes the command reference."""

import re
from pathlib import Path

import click
import pytest

import gpt2port
from commands import run_cli
from gpt2port.cli import cli
from gpt2port.mapping import list_builtin_layouts
from gpt2port.utils import limits

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]


def read_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def render_help_sections(command, name, parent=None):
    context = click.Context(command, parent, name, terminal_width=100, **command.context_settings)
    text = command.get_help(context)
    if name != "convert":  # most commands share these options, and the page lists them once
        text = re.sub(r"(Source options:)(\n  .*)+", r"\1 see `gpt2port convert`.", text)
    yield f"## {context.command_path}\n\n```text\n{text}\n```\n"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from render_help_sections(subcommand, name, context)


def render_command_reference():
    intro = (
        "# Commands\n\nThis page is generated from `--help` by `python tests/test_docs.py`.\n"
        "The README [defines](../README.md#words) layout and mapping table.\n\n"
        "Results go to standard output; progress and errors go to standard error. The exit status is 0 on success,\n"
        "1 for an error or a difference, and 2 for a usage error.\n"
    )
    return "\n".join([intro, *render_help_sections(cli, "gpt2port")])


def test_command_reference_matches_help():
    assert read_page("docs/commands.md") == render_command_reference(), "run `python tests/test_docs.py`"


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    links = re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", path.read_text(encoding="utf-8"))
    for target, anchor in links:
        text = (path.parent / target if target else path).read_text(encoding="utf-8")
        anchors = [
            re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)
        ]
        assert not anchor or anchor in anchors


def test_every_page_function_layout_and_limit_is_documented():
    assert all(f"(docs/{path.name})" in read_page("README.md") for path in ROOT.glob("docs/*.md"))
    assert all(f"`{name}" in read_page("docs/library.md") for name in gpt2port.__all__)
    assert all(f"| `{name}` |" in read_page("docs/layouts.md") for name in list_builtin_layouts())
    documented_limits = [
        f"{limits.MAX_HEADER_BYTES >> 20} MiB",
        f"{limits.MAX_TABLE_BYTES >> 20} MiB",
        f"{limits.MAX_TENSORS:,}",
        f"{limits.MAX_LAYERS:,}",
    ]
    assert all(f"| {limit} |" in read_page("docs/limits.md") for limit in documented_limits)


def test_ci_runs_readme_test_command():
    (command,) = re.findall(r"^pip install .* && pytest$", read_page("README.md"), re.M)
    assert command in read_page(".ci/run")


def test_readme_transcript_matches_output(real_124m):
    transcript = read_page("README.md").partition("$ gpt2port convert --format safetensors\n")[2].partition("```")[0]
    stdout = run_cli("convert", "124M", "--format", "safetensors").stdout
    tolerance_pattern = r"within \S+"  # its last digit depends on the processor
    assert re.sub(tolerance_pattern, "", stdout) == re.sub(
        tolerance_pattern, "", transcript[transcript.index("Wrote") :]
    )


def test_the_chinese_readme_shows_the_same_commands_and_figures():
    def extract_code_and_figures(name):
        text = read_page(name)
        code = "".join(re.findall(r"^```\w+\n(.*?)^```", text, re.M | re.S))
        lines = {line.partition("#")[0].strip() for line in code.splitlines()}
        return lines | set(re.findall(r"`gpt2port[ .].*?`|[\d.,]+ (?:s|MiB|MB|GB)\b", text))

    assert extract_code_and_figures("README.md") <= extract_code_and_figures("README.zh-CN.md")


def test_the_example_tables_work(tf_directory, tiny):
    table, *_ = re.findall(r"```toml\n(.*?)```", read_page("docs/tables.md"), re.S)
    Path("mine.toml").write_text(table)
    tiny.assert_same_logits(gpt2port.load(gpt2port.convert(tf_directory, to="mine.toml").path, from_layout="mine.toml"))


if __name__ == "__main__":
    (ROOT / "docs/commands.md").write_text(render_command_reference(), encoding="utf-8")
