"""The entry point of the command line interface."""

import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click

from gpt2port.cli import commands, generate_command
from gpt2port.cli.usage import suggest_command
from gpt2port.errors import Gpt2PortError
from gpt2port.utils.arguments import set_call_context
from gpt2port.utils.display import escape_control_characters, escape_line

_COMMAND_ALIASES = {"evaluate": "eval", "info": "inspect"}


class _Group(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if args[:1] in (["help"], ["version"]) and not ctx.resilient_parsing:
            args = [*args[1:], f"--{args[0]}"]
        ctx.meta["arguments"] = list(args)
        with _convert_errors(ctx.meta["arguments"]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _convert_errors(ctx.meta["arguments"]):
            return super().invoke(ctx)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return super().get_command(ctx, _COMMAND_ALIASES.get(cmd_name, cmd_name))

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        command = self.get_command(ctx, args[0])
        if not ctx.resilient_parsing:  # which it is while a shell completes
            if command:
                flags = [flag for param in command.params for flag in param.opts]
                ctx.with_resource(set_call_context(flags, is_command=True, arguments=args))
            else:
                suggest_command(ctx, args)
        return super().resolve_command(ctx, args)


@contextmanager
def _convert_errors(arguments: list[str]) -> Iterator[None]:
    """Convert exceptions to messages without a traceback or terminal control characters."""
    try:
        yield
    except click.ClickException as error:  # click repeats arguments as they were typed
        message = error.message
        parts = [part for argument in arguments for part in argument.split("=")]
        for part in sorted(parts, key=len, reverse=True):
            message = message.replace(part, escape_line(part))
        vars(error)["message"] = escape_control_characters(message)  # click declares it final
        raise
    except Gpt2PortError as error:
        raise click.ClickException(str(error)) from error
    except BrokenPipeError:  # click exits without a message, as `| head` expects
        raise
    except OSError as error:  # the library wraps its own, so this one is from printing
        advice = "Check where standard output goes, and the free space."
        raise click.ClickException(f"Could not print the result: {error.strerror}.\n{advice}") from None


@click.group(
    cls=_Group,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.replace("_", "-"),  # --dry_run, as the keyword is spelled
    },
)
@click.version_option(package_name="gpt2port")
def cli() -> None:
    """Download GPT-2, convert it between layouts and formats, and prove that it is the same model.

    \b
      gpt2port download 124M
      gpt2port convert 124M gpt2.gguf
      gpt2port generate 124M "I am"

    A SOURCE is a size (124M, 355M, 774M, 1558M), a file, a directory, a checkpoint's prefix, or
    hf://OWNER/NAME[@REVISION][/SUBFOLDER]. A LAYOUT is a name from `gpt2port mappings list`, or the path of a table.
    """


for name in ["download", "convert", "verify", "inspect", "diff", "doctor", "push", "mappings", "evaluate"]:
    cli.add_command(getattr(commands, name))
cli.add_command(generate_command.generate)


def main() -> None:
    _configure_streams()
    # Importing torch makes a million long-lived objects. Searching them for cycles, during the import
    # and again at exit, costs a third of a second.
    gc.set_threshold(1_000_000)
    # By default NumPy's BLAS threads spin for 0.1 s after its import and after each product, on cores that we need.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    try:
        cli(prog_name="gpt2port", windows_expand_args=False)  # or a prompt's $, % and * would be rewritten
    finally:
        if "triton" not in sys.modules:  # it would report its frozen objects as leaks
            gc.freeze()
        _drop_unwritten_output()


def _configure_streams() -> None:
    for name, mode in [("stdin", "r"), ("stdout", "w"), ("stderr", "w")]:
        stream = getattr(sys, name)
        if stream is None:  # after `2>&-`, the next opened file would receive libraries' warnings
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: PTH123, SIM115
        if mode == "w" and isinstance(stream, io.TextIOWrapper):
            # A file or a pipe gets UTF-8, which is what gpt2port reads, and not the locale's legacy code page.
            is_configured = stream.isatty() or "PYTHONIOENCODING" in os.environ
            stream.reconfigure(encoding=stream.encoding if is_configured else "utf-8", errors="backslashreplace")


def _drop_unwritten_output() -> None:
    """Close a stream that cannot be flushed, or Python retries at exit and changes the exit status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with suppress(OSError):
                stream.close()
