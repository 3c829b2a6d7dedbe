"""gpt2port generate: reads prompts as text, and prints their continuations as text."""

import dataclasses
import os
import random
import re
import sys
from typing import TYPE_CHECKING, Any

import click

from gpt2port.cli.flags import count_flag, device_flag, file_flag, get_default_device
from gpt2port.cli.parameter_types import FLOAT_DTYPE, SOURCE
from gpt2port.cli.printing import print_report, print_result, write_log
from gpt2port.cli.prompts import has_prompt_arguments, read_interactive_prompts, read_prompts
from gpt2port.cli.usage import Command, is_on_disk
from gpt2port.errors import Gpt2PortError, SourceNotFoundError, wrap_resource_errors
from gpt2port.options import SourceOptions, get_declared_options
from gpt2port.runtime.strategy import PRESETS, STRATEGY_OPTIONS, DecodingStrategy
from gpt2port.utils.display import format_command
from gpt2port.utils.notes import Note

if TYPE_CHECKING:
    from gpt2port.cli.text_model import TextModel

_PRESET_TABLE = "\b\nPreset       temperature  top-k  top-p  no-repeat-ngram-size\n" + "\n".join(
    f"  {name:<11}{preset.temperature:<13}{preset.top_k or 'off':<7}{preset.top_p or 'off':<7}"
    f"{preset.no_repeat_ngram_size or 'off'}"
    for name, preset in PRESETS.items()
)
_SECTIONS = {
    "Prompts": "--file --whole --interactive --num-samples",
    "Stopping criteria": "--max-new-tokens --stop --eos-id --ignore-eos",
    "Decoding": "--preset --temperature --top-k --top-p --repetition-penalty --no-repeat-ngram-size --num-beams --seed",
}
_ESCAPES = {"\\n": "\n", "\\t": "\t", "\\\\": "\\"}
_NON_NEGATIVE = click.IntRange(min=0)
_PRESET = click.Choice(list(PRESETS), case_sensitive=False)


@click.command(cls=Command, options=SourceOptions, sections=_SECTIONS, epilog=_PRESET_TABLE)
@click.argument("source", type=SOURCE, required=False)
@click.argument("prompts", metavar="[PROMPT]...", nargs=-1)
@file_flag(help="Read one prompt from each line; - is standard input.")
@click.option("--whole", is_flag=True, help="Read the file or standard input as one prompt.")
@click.option("--interactive", is_flag=True, help="Load the model once, and continue each prompt that you type.")
@count_flag("--num-samples", type=int, default=1, show_default=True, help="Sample N completions for each prompt.")
@count_flag("--max-new-tokens", type=_NON_NEGATIVE, default=25, show_default=True, help="Generate at most N tokens.")
@click.option("--stop", metavar="TEXT", multiple=True, help="Stop before TEXT, in which \\n is a newline. Repeatable.")
@click.option("--eos-id", type=_NON_NEGATIVE, metavar="ID", help="Stop at this token.  [default: the model's stop ids]")
@click.option("--ignore-eos", is_flag=True, help="Continue past the model's stop ids.")
@click.option("--preset", type=_PRESET, metavar="NAME", help="Take the defaults from a row of the table below.")
@click.option(
    "--temperature",
    type=float,
    metavar="T",
    help="The sampling temperature; 0 is greedy.  [default: 0; 1 with --top-k, --top-p or --num-samples]",
)
@click.option("--top-k", type=int, metavar="K", help="Sample from the K most likely tokens; 0 disables it.")
@click.option("--top-p", type=float, metavar="P", help="Sample from the top P of the probability mass; 1 disables it.")
@click.option("--repetition-penalty", type=float, metavar="X", help="Penalize repeats, as in 1.2; 1 disables it.")
@count_flag("--no-repeat-ngram-size", type=int, help="Prevent any N-gram from occurring twice; 0 disables it.")
@count_flag("--num-beams", type=int, default=1, help="Run beam search with N beams.")
@count_flag("--seed", type=_NON_NEGATIVE, help="Make sampling reproducible.")
@count_flag("--context-size", help="Run the model on only the last N tokens.")
@count_flag("--batch-size", default=16, show_default=True, help="Run N sequences at a time.")
@device_flag()
@click.option("--dtype", type=FLOAT_DTYPE, default="float32", show_default=True, help="float32, float16 or bfloat16.")
@click.option("--cuda-graph", is_flag=True, help="Replay each step as a CUDA graph. Experimental.")
@wrap_resource_errors()
def generate(source: str | None, prompts: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Continue prompts with a model. The default is greedy search.

    Without SOURCE, it takes the size that was last downloaded, or else 124M. Without PROMPT or --file, the prompts
    are the lines of standard input. --json adds ids and log-probabilities.

    \b
      gpt2port generate "I am"
      gpt2port generate 355M "Once upon a time" --preset story --seed 1 --max-new-tokens 200
      gpt2port generate checkpoint/run1 --interactive --preset no-repeat --stop '\\n\\n'
    """
    from gpt2port.source_loader import load_checkpoint

    # Validate the arguments before anything is opened. The options that remain are those of `generation.complete`.
    file, whole, interactive = options.pop("file"), options.pop("whole"), options.pop("interactive")
    ignore_eos, device, dtype = options.pop("ignore_eos"), options.pop("device"), options.pop("dtype")
    source_options: Any = {name: options.pop(name) for name in get_declared_options(SourceOptions) if name in options}
    if ignore_eos and options["eos_id"] is not None:
        raise click.UsageError("Give --eos-id or --ignore-eos, not both.")
    if interactive and (prompts or file or whole):
        raise click.UsageError("--interactive reads its own prompts. Omit PROMPT, --file and --whole.")
    if "" in options["stop"]:
        raise click.UsageError("--stop is empty. For a line break, give --stop '\\n'.")
    options["stop"] = [re.sub(r"\\[nt\\]", lambda match: _ESCAPES[match[0]], text) for text in options["stop"]]
    try:
        strategy = DecodingStrategy.from_options(**{name: options.pop(name) for name in STRATEGY_OPTIONS})
    except Gpt2PortError as error:
        raise click.UsageError(str(error)) from None
    options |= dataclasses.asdict(strategy)
    if source is not None and not (file or whole or interactive) and _is_prompt(source, is_alone=not prompts):
        prompts = (source,)
        source = None
    texts = [] if interactive else read_prompts(prompts, file, whole)

    checkpoint = load_checkpoint(source, source_options | {"progress": True}, need_tokenizer=True)
    if (options["eos_id"] or 0) >= checkpoint.config.n_vocab:
        raise click.UsageError(f"--eos-id is {options['eos_id']}, but the model has {checkpoint.config.n_vocab} ids.")
    from gpt2port.cli.text_model import TextModel

    model = TextModel(checkpoint, device or get_default_device(), dtype)
    write_log(sources=[f"{checkpoint.title} on {model.device}"], notes=checkpoint.notes)
    if options["eos_id"] is None and not ignore_eos and (stop_ids := model.special_ids.stop):
        options["eos_id"] = list(stop_ids) if len(stop_ids) > 1 else stop_ids[0]
    if len(texts) > 1 and not has_prompt_arguments(prompts):
        text = f"read {len(texts):,} lines as separate prompts; to read them as one: {_format_command_with('--whole')}"
        write_log(notes=[Note("prompt_per_line", text)])

    for batch in ([prompt] for prompt in read_interactive_prompts()) if interactive else [texts]:
        try:
            _print_completions(model, batch, options, as_json)
        except (Gpt2PortError, KeyboardInterrupt) as error:
            if not (interactive and sys.stdin.isatty()):  # on a terminal, the model stays loaded for the next prompt
                raise
            if isinstance(error, Gpt2PortError):
                click.ClickException(str(error)).show()


def _print_completions(model: TextModel, prompts: list[str], options: dict[str, Any], as_json: bool) -> None:
    write_log(notes=model.build_prompt_notes(prompts, options["context_size"]))
    if options["temperature"] and options["seed"] is None:
        options = options | {"seed": random.randrange(2**32)}  # --json reports it, so that any run can be repeated
    if as_json:
        run = {"source": model.title, "device": model.device, "dtype": model.dtype, "options": options}
        print_report(run | {"completions": model.complete(prompts, **options)}, as_json)
    elif len(prompts) * options["num_samples"] > 1:
        print_result("\n---\n".join(row["prompt"] + row["continuation"] for row in model.complete(prompts, **options)))
    else:
        print_result(prompts[0], newline=False)
        try:
            model.complete(prompts, on_text=lambda _, text: print_result(text, newline=False), **options)
        finally:
            print_result("")


def _is_prompt(argument: str, is_alone: bool) -> bool:
    """Return whether the first argument is a prompt and not a source. Raise if it may be either."""
    from gpt2port.model import releases

    is_release = releases.find_release(argument) or releases.suggest_release(argument)  # a typo gets a suggestion later
    path = os.path.expanduser(argument)  # noqa: PTH111 - pathlib raises an error for "~nobody"
    is_phrase, resembles_path = is_alone and len(argument.split()) > 1, re.search(r"[/\\]|\.\w+\Z", argument)
    if is_release or argument.lower().startswith("hf://") or is_on_disk(path) or (resembles_path and not is_phrase):
        return False
    if is_phrase and not resembles_path:  # one word, or "my runs/last", may be a misspelled path
        return True
    raise SourceNotFoundError(
        f"{argument} does not exist. The first argument is the model: a size, a file, a directory or hf://OWNER/NAME.",
        "If it is a prompt, name a model before it. A prompt of several words needs quotes.",
        f"  {_format_command_with('124M')}",
    )


def _format_command_with(word: str) -> str:
    """Return the command line with `word` inserted before its arguments."""
    ctx = click.get_current_context()
    return f"{ctx.command_path} {format_command([word, *ctx.meta['arguments'][1:]])}"
