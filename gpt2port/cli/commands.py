"""The commands. Each is a thin wrapper around the function of its name, which is imported only when it runs."""

from typing import IO, Any

import click

import gpt2port
from gpt2port.cli.flags import count_flag, device_flag, file_flag, get_default_device, json_flag
from gpt2port.cli.parameter_types import DIRECTORY, LAYOUT, PATH, SERVER, SIZE, SOURCE
from gpt2port.cli.printing import print_report, print_result, write_log
from gpt2port.cli.usage import Command, validate_output_argument
from gpt2port.options import ConvertOptions, PushOptions, SourceOptions
from gpt2port.utils.display import format_columns
from gpt2port.utils.files import open_text

_CONVERT_SECTIONS = {
    "Common options": "--output --to --format --dtype --force --dry-run",
    "Output contents": "--optimizer --calibrate --max-shard-size --trim-padding --keep-padding --activation",
}


@click.command(cls=Command, next_argument="--dir")
@click.argument("size", type=SIZE)
@click.option("--dir", type=DIRECTORY, metavar="DIR", help="Write the files to DIR/SIZE.  [default: the cache]")
@click.option("--source", type=SERVER, help="openai, hub or a mirror's URL.  [default: $GPT2PORT_SOURCE, or both]")
@click.option("--force", is_flag=True, help="Under --dir, replace files that differ from OpenAI's.")
def download(**options: Any) -> None:
    """Fetch one of OpenAI's releases, and print its directory.

    SIZE is 124M, 355M, 774M or 1558M, or another name such as 117M or gpt2-medium.

    \b
      gpt2port download 124M
      gpt2port download gpt2-large --dir models --source hub
    """
    print_result(str(gpt2port.download(**options, progress=True)))


@click.command(cls=Command, options=ConvertOptions, sections=_CONVERT_SECTIONS)
@click.argument("source", type=SOURCE, required=False)
@click.argument("path", metavar="[OUTPUT]", type=PATH, required=False)
@click.option("-o", "--output", type=PATH, help="The same as OUTPUT.  [default: a name like gpt2_124M_pretrained.pth]")
def convert(path: str | None, as_json: bool, **options: Any) -> None:
    """Convert a model to another layout or format, and verify it.

    Without SOURCE, it takes the size that was last downloaded, or else 124M. `gpt2port mappings list` shows all
    the layouts.

    \b
      gpt2port convert 124M gpt2.safetensors
      gpt2port convert checkpoint/run1 my-model --to hf
      gpt2port convert hf://distilbert/distilgpt2 distilgpt2.gguf --dtype q8_0
    """
    if path is not None:
        validate_output_argument(path, options)
        options["output"] = path
    report = gpt2port.convert(**options, progress=True)
    write_log(sources=[report.source])
    print_report(report, as_json)


@click.command(cls=Command, options=SourceOptions, next_argument="--against")
@click.argument("source", type=SOURCE)
@click.option("--against", type=SOURCE, help="Compare it with its original: bit for bit, or by KL if it is quantized.")
@click.option("--full", is_flag=True, help="Also compare the logits over the whole context.")
@click.option("--prove", is_flag=True, help="Also run it in its target program.")
def verify(as_json: bool, **options: Any) -> None:
    """Check that a model is intact and computes the expected logits.

    \b
      gpt2port verify gpt2_124M_pretrained.pth
      gpt2port verify my-model --against checkpoint/run1 --full
    """
    report = gpt2port.verify(**options, progress=True)
    write_log(sources=[report.source], notes=report.notes)
    print_report(report, as_json, is_success=report.ok)


@click.command(cls=Command, options=SourceOptions)
@click.argument("source", type=SOURCE)
@click.option("--tensors", is_flag=True, help="List every tensor.")
def inspect(as_json: bool, **options: Any) -> None:
    """Describe a checkpoint from its headers alone.

    \b
      gpt2port inspect checkpoint/run1
      gpt2port inspect model.pth --tensors
    """
    print_report(gpt2port.inspect(**options, progress=True), as_json)


@click.command(cls=Command, options=SourceOptions)
@click.argument("a", type=SOURCE)
@click.argument("b", type=SOURCE)
def diff(as_json: bool, **options: Any) -> None:
    """Show how model B differs from model A, in any two layouts.

    The options describe B, but --from, --class, --base and --lora-scale go to whichever they match.
    The exit status is 1 if the models differ.

    \b
      gpt2port diff 124M checkpoint/run1
    """
    report = gpt2port.diff(**options, progress=True)
    write_log(sources=report.sources, notes=report.notes)
    print_report(report, as_json, is_success=report.identical)


@click.command("eval", cls=Command, options=SourceOptions, next_argument="--file")
@click.argument("source", type=SOURCE)
@file_flag(help="The text; - is standard input.  [default: a built-in passage]")
@click.option("--against", type=SOURCE, help="Also report the KL divergence and top-1 agreement with this model.")
@count_flag("--context-size", help="Score N tokens at a time.  [default: the context length]")
@device_flag()
def evaluate(source: str, file: IO[bytes] | None, device: str | None, as_json: bool, **options: Any) -> None:
    """Measure a model's perplexity, and how close it is to another.

    Every token after the first is scored once. A long text is split into windows that do not overlap.

    \b
      gpt2port eval checkpoint/run1 --file held-out.txt
      gpt2port eval small.gguf --against 124M
    """
    text = open_text(file) if file else None
    report = gpt2port.evaluate(source, text, device=device or get_default_device(), **options, progress=True)
    write_log(sources=report.sources, notes=report.notes)
    print_report(report, as_json)


@click.command(cls=Command, options=SourceOptions)
@click.argument("factory", type=PATH, metavar="FILE.py:FACTORY")
@click.argument("source", type=SOURCE, default="124M")
@click.option("--layout", type=LAYOUT, help="Your class's mapping table.  [default: detected or inferred]")
@device_flag(help="Compare this device with the CPU.  [default: the model's]")
def doctor(factory: str, as_json: bool, **options: Any) -> None:
    """Check your own GPT-2 class, and report the location and cause of each fault.

    FACTORY is a function in FILE.py that takes no arguments and returns the model. The file is run.
    SOURCE is 124M unless given. The exit status is 1 if the model differs.

    \b
      gpt2port doctor model.py:build
      gpt2port doctor model.py:build_medium 355M --device cuda
    """
    from gpt2port.introspection.user_model import build_model_from_factory

    report = gpt2port.doctor(build_model_from_factory(factory).eval(), **options, progress=True)
    write_log(sources=[report.source])
    print_report(report, as_json, is_success=report.ok)


@click.command(cls=Command, options=PushOptions)
@click.argument("source", type=SOURCE)
@click.argument("repo")
@click.option("--public", is_flag=True, help="Make the repository public.  [default: private]")
@click.option("--force", is_flag=True, help="Replace the weights that the repository already has.")
def push(as_json: bool, **options: Any) -> None:
    """Upload a model to the Hugging Face Hub, verified, for transformers.

    REPO is OWNER/NAME. Log in first with `hf auth login`.

    \b
      gpt2port push checkpoint/run1 my-name/my-model
    """
    report = gpt2port.push(**options, progress=True)
    write_log(sources=[report.conversion.source])
    print_report(report, as_json)


@click.group()
def mappings() -> None:
    """List, show and infer the tables that define layouts."""


@mappings.command("list")
@json_flag
def list_layouts(as_json: bool) -> None:
    """List the built-in layouts."""
    from gpt2port.mapping import list_builtin_layouts, load_table

    tables = [load_table(name) for name in list_builtin_layouts()]
    entries = [{"name": table.name, "formats": table.formats, "description": table.description} for table in tables]
    lines = format_columns([[table.name, ", ".join(table.formats), table.description] for table in tables])
    print_report(entries if as_json else "\n".join(lines), as_json)


@mappings.command()
@click.argument("layout", type=LAYOUT)
@json_flag
def show(layout: str, as_json: bool) -> None:
    """Print a layout's table, with what it inherits, as TOML that --to and --from take.

    \b
      gpt2port mappings show gptmodel > mine.toml
    """
    from gpt2port.mapping import load_table
    from gpt2port.mapping.toml_writer import format_toml

    document = load_table(layout).document
    print_report(document if as_json else format_toml(document), as_json)


@mappings.command()
@click.argument("factory", type=PATH, metavar="FILE.py:FACTORY")
@json_flag
def infer(factory: str, as_json: bool) -> None:
    """Print the table of your own GPT-2 class, as TOML that --to and --from take.

    FACTORY is a function in FILE.py that takes no arguments and returns the model. The file is run.

    \b
      gpt2port mappings infer model.py:build > mine.toml
      gpt2port convert 124M --to mine.toml
    """
    from gpt2port.introspection.user_model import build_model_from_factory

    table = gpt2port.infer(build_model_from_factory(factory))
    print_report(table.document if as_json else table, as_json)
