"""Help in sections, and suggestions for mistyped commands and for other programs' flags."""

import os
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import click

from gpt2port.cli.flags import add_option_flags, json_flag
from gpt2port.cli.parameter_types import is_format_or_layout, list_layout_names
from gpt2port.errors import Gpt2PortError, SourceNotFoundError
from gpt2port.formats import resolve_format_name
from gpt2port.options import SourceOptions, get_declared_options, parse_dtype
from gpt2port.utils.display import format_command

# Other programs' names for each flag.
_FLAG_SYNONYMS = {
    "--output": "--out --outfile --output-file --output-path --output-dir --out-dir --outdir --dest",
    "--dir": "-o --output --out --output-dir --out-dir --local-dir --models-dir --cache-dir",
    "--to": "-t --target --layout --mapping --framework",
    "--dtype": "--outtype --torch-dtype --precision --quant --quantize --quantization",
    "--force": "--overwrite",
    "--n-head": "--heads --n-heads --num-heads",
    "--against": "--reference --original",
    "--num-samples": "--num-return-sequences --nsamples --samples",
    "--repetition-penalty": "--repeat-penalty",
    "--stop": "--stop-strings --truncate",
    "--temperature": "--temp",
    "--max-new-tokens": "--max-tokens --max-length --length --n-predict",
}
_SOURCE_FLAGS = ["-m", "--model", "--model-path", "--model-size", "--size", "-i", "--input", "--source", "--checkpoint"]
_COMMAND_SYNONYMS = {
    "convert": "export save",
    "download": "get fetch pull",
    "generate": "run sample chat infer complete",
    "verify": "check validate test",
    "inspect": "show describe",
    "diff": "compare",
    "eval": "perplexity ppl",
    "push": "upload publish",
    "mappings list": "list ls layouts formats",
}


class Command(click.Command):
    """A command with --json and a flag for each of `options`, if it has any.

    `sections` maps each heading of the help to its flags. `next_argument` is the flag for one argument too many.
    """

    def __init__(
        self, options: type | None = None, sections: Mapping[str, str] = {}, next_argument: str = "", **settings: Any
    ) -> None:
        super().__init__(**settings)
        self._sections, self._next_argument = sections, next_argument
        if options:
            add_option_flags(self, options)
            json_flag(self)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = {option.opts[-1]: option for option in self.get_params(ctx) if isinstance(option, click.Option)}
        sections = {title: [options.pop(flag) for flag in flags.split()] for title, flags in self._sections.items()}
        source_options = [option for option in options.values() if option.name in get_declared_options(SourceOptions)]
        other_options = [option for option in options.values() if option not in source_options]
        sections |= {"Other options" if sections else "Options": other_options, "Source options": source_options}
        for title, members in sections.items():
            if rows := [row for option in members if (row := option.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        arguments = list(args)
        ctx.allow_extra_args = True
        try:
            extra = super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            for server in {"hub", "openai"}.intersection(_get_flag_values("--source", arguments)):
                ctx.fail(f"Only download has --source. For other commands, set GPT2PORT_SOURCE={server}.")
            if (suggestion := self._translate_flags(arguments)) != arguments:
                raise _build_suggestion_error(f"There is no option {error.option_name}.", ctx, suggestion) from None
            raise
        if ctx.resilient_parsing:
            return extra
        _validate_layout_and_format(ctx, arguments)
        if extra:
            cause = f"There are too many arguments: {format_command(extra)}."
            if "to" in arguments and any("--to" in param.opts for param in self.params):
                flag = "--to" if is_format_or_layout(extra[0]) else "--dtype" if _parse_dtype(extra[0]) else "-o"
                raise _build_suggestion_error(cause, ctx, [flag if word == "to" else word for word in arguments])
            is_second_size = self._next_argument == "--dir" and _is_size(extra[0])
            if self._next_argument and len(extra) == 1 and self._next_argument not in arguments and not is_second_size:
                raise _build_suggestion_error(cause, ctx, _insert_flag(arguments, self._next_argument, extra[0]))
            ctx.fail(f"{cause}\nRun the command once for each model, and put quotes around a path that has a space.")
        return extra

    def _translate_flags(self, arguments: list[str]) -> list[str]:
        """Return `arguments` with other programs' flags replaced by this command's."""
        known_flags = {flag for param in self.params for flag in param.opts}
        source: list[str] = []
        translated: list[str] = []
        words = iter(arguments)
        for word in words:
            name, *value = word.split("=", 1)
            flag = name.replace("_", "-")
            if flag in known_flags or not flag.startswith("-"):
                translated.append(word)
            elif flag in _SOURCE_FLAGS:
                source += value or islice(words, 1)
            else:
                replacement = _translate_flag(flag, known_flags)
                translated += [word] if replacement is None else replacement + value
        return source + translated


def _get_flag_values(flag: str, arguments: list[str]) -> list[str]:
    """Return the values of `flag`, given as `--flag value` or as `--flag=value`."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    return [value for word, value in pairwise(words) if word == flag]


def _validate_layout_and_format(ctx: click.Context, arguments: list[str]) -> None:
    """Fail if --to or --format has both a layout and a format, since click would keep only the last."""
    to, format = set(_get_flag_values("--to", arguments)), set(_get_flag_values("--format", arguments))
    has_format_in_to = len(to) > 1 and any(resolve_format_name(word) and word not in list_layout_names() for word in to)
    if has_format_in_to or (len(format) > 1 and not all(map(resolve_format_name, format))):
        ctx.fail("--to or --format is given twice.\nGive one layout with --to, and one format with --format.")


def _translate_flag(flag: str, known_flags: set[str]) -> list[str] | None:
    for known_flag, synonyms in _FLAG_SYNONYMS.items():
        if flag in synonyms.split() and known_flag in known_flags:
            return [known_flag]
    if flag == "--prompt" and "--max-new-tokens" in known_flags:  # a prompt is a plain argument
        return []
    value = flag.removeprefix("--")  # as in --gguf and --fp16
    if "--to" in known_flags and is_format_or_layout(value):
        return ["--to", value]
    dtype = _parse_dtype(value)
    return ["--dtype", dtype] if dtype and "--dtype" in known_flags else None


def suggest_command(ctx: click.Context, arguments: list[str]) -> None:
    """Suggest a command for a recognizable first argument. Otherwise, leave the error to click."""
    word, *rest = arguments
    cause = f"There is no command {word}."
    for command, synonyms in _COMMAND_SYNONYMS.items():
        if word in synonyms.split():
            raise _build_suggestion_error(cause, ctx, [*command.split(), *rest])
    if word == "quantize":
        has_target_flag = _get_flag_values("--to", rest) or _get_flag_values("--format", rest)
        to = [] if has_target_flag or any("." in argument for argument in rest[1:]) else ["--to", "gguf"]
        dtype = [] if _get_flag_values("--dtype", rest) else ["--dtype", "q8_0"]
        raise _build_suggestion_error(cause, ctx, ["convert", *(rest or ["SOURCE"]), *to, *dtype])
    if word == "merge":  # programs differ in the order of its arguments
        raise _build_suggestion_error(cause, ctx, ["convert", "ADAPTER", "OUTPUT", "--base", "BASE", "--to", "hf"])
    from gpt2port.model import releases

    if releases.find_release(word) or "://" in word or os.path.lexists(word):
        raise _build_suggestion_error(cause, ctx, ["convert", *arguments], *([] if rest else [["inspect", word]]))


def validate_output_argument(output: str, options: Mapping[str, Any]) -> None:
    """Fail if `convert`'s second argument may be a second match of a shell glob, or an option's value."""
    ctx = click.get_current_context()
    if options["output"] is not None:
        ctx.fail(f"There are two outputs: {output} and {options['output']}.\nGive one source and one output.")
    arguments = ctx.meta["arguments"][1:]
    as_output = _insert_flag(arguments, "-o", output)
    if is_format_or_layout(output) and not (options["to"] or options["format"]):
        cause = f"{output} is a layout or a format, where a path should be."
        raise _build_suggestion_error(cause, ctx, _insert_flag(arguments, "--to", output), as_output)
    if (dtype := _parse_dtype(output)) and not options["dtype"]:
        cause = f"{output} is a dtype, where a path should be."
        raise _build_suggestion_error(cause, ctx, _insert_flag(arguments, "--dtype", output, dtype), as_output)
    if _is_size(output):
        raise _build_suggestion_error(f"{output} is a size, not a path. Convert one model at a time.", ctx, as_output)

    is_file = Path(output).is_file()
    may_be_source = is_file or (options["force"] and os.path.lexists(output)) or _contains_model(output)
    if may_be_source and is_on_disk(options["source"]) and not options["dry_run"]:
        suggestion = ["--force", *as_output] if is_file and not options["force"] else as_output
        ctx.fail(
            f"{output} already exists, and may be a second source, as from a shell glob.\n"
            f"Convert one model at a time. To write to {output}, name it with -o:\n"
            f"  {ctx.command_path} {format_command(suggestion)}"
        )


def _insert_flag(arguments: list[str], flag: str, word: str, replacement: str | None = None) -> list[str]:
    """Return `arguments` in which the last `word`, or its `replacement`, is the value of `flag`."""
    index = max(index for index, argument in enumerate(arguments) if argument == word)
    return [*arguments[:index], flag, replacement or word, *arguments[index + 1 :]]


def is_on_disk(path: str) -> bool:
    """Return whether `path` exists as a file, a directory or the prefix of a TensorFlow checkpoint."""
    return os.path.lexists(path) or os.path.lexists(f"{path}.index")


def _contains_model(path: str) -> bool:
    """Return whether `path` contains a model, which another model written there would shadow."""
    if not is_on_disk(path) or Path(path).name in ("", ".."):  # no pattern matches . or ..
        return False
    from gpt2port.loading.locate import read_local_header

    try:
        read_local_header(Path(path))
    except SourceNotFoundError:
        return any(Path(path).glob("checkpoint-*"))  # as in the directory of a Trainer's run
    except Gpt2PortError, OSError:  # several, or a corrupt one
        pass
    return True


def _parse_dtype(word: str) -> str | None:
    with suppress(Gpt2PortError):
        return parse_dtype(word)
    return None


def _is_size(word: str) -> bool:
    """Return whether `word` is a size such as 124M. A name such as gpt2 is also a natural name for an output."""
    from gpt2port.model import releases

    return word[:1].isdigit() and bool(releases.find_release(word))


def _build_suggestion_error(cause: str, ctx: click.Context, *choices: list[str]) -> click.UsageError:
    commands = [f"  {ctx.command_path} {format_command(arguments)}" for arguments in choices]
    return click.UsageError("\n".join([f"{cause} Did you mean:", *commands]), ctx)
