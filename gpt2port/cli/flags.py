"""Builds a command's flags from the options that the library declares."""

from functools import partial
from typing import Any

import click

from gpt2port.cli.parameter_types import DEVICE, TYPES_BY_METAVAR
from gpt2port.options import get_declared_options
from gpt2port.utils.arguments import keyword_to_flag

count_flag = partial(click.option, type=click.IntRange(min=1), metavar="N")
device_flag = partial(click.option, "--device", type=DEVICE, help="Torch device.  [default: cuda, else mps, else cpu]")
file_flag = partial(click.option, "--file", type=click.File("rb"), metavar="PATH")  # binary, for `files.open_text`
json_flag = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def get_default_device() -> str:
    import torch

    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def add_option_flags(command: click.Command, group: type) -> None:
    """Add a flag for each option in `group`."""
    for name, (_, option) in get_declared_options(group).items():
        flag = keyword_to_flag(name)
        settings: dict[str, Any] = {"is_flag": True, "default": option.default}
        if option.default is True:
            flag += f"/--no-{flag[2:]}"
        elif option.default is None:
            value_type = TYPES_BY_METAVAR.get(option.metavar, str)
            if option.choices:
                value_type = click.Choice(option.choices, case_sensitive=False)
            settings = {"type": value_type, "metavar": option.metavar, "multiple": option.is_repeatable}
        if option.has_flag:
            command.params.append(click.Option([flag, name], help=option.help, **settings))
