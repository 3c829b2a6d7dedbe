"""Download GPT-2, convert it between layouts and formats, and prove that the result is the same model."""

import importlib
from typing import TYPE_CHECKING, Any

from gpt2port.errors import (
    CorruptFileError,
    Gpt2PortError,
    InvalidOptionError,
    MissingOptionError,
    NetworkError,
    SourceNotFoundError,
    UnsupportedModelError,
    VerificationError,
)

if TYPE_CHECKING:
    from gpt2port.api.convert import convert
    from gpt2port.api.diff import diff
    from gpt2port.api.doctor import doctor
    from gpt2port.api.download import download
    from gpt2port.api.evaluate import evaluate
    from gpt2port.api.generate import generate
    from gpt2port.api.infer import infer
    from gpt2port.api.inspect import inspect
    from gpt2port.api.load import load
    from gpt2port.api.load_into import load_into
    from gpt2port.api.load_tokenizer import load_tokenizer
    from gpt2port.api.prepare_resume import prepare_resume
    from gpt2port.api.push import push
    from gpt2port.api.save import save
    from gpt2port.api.state_dict import state_dict
    from gpt2port.api.verify import verify
    from gpt2port.runtime.model import GPTModel

__version__ = "0.5.0"

__all__ = [
    "CorruptFileError",
    "GPTModel",
    "Gpt2PortError",
    "InvalidOptionError",
    "MissingOptionError",
    "NetworkError",
    "SourceNotFoundError",
    "UnsupportedModelError",
    "VerificationError",
    "convert",
    "diff",
    "doctor",
    "download",
    "evaluate",
    "generate",
    "infer",
    "inspect",
    "load",
    "load_into",
    "load_tokenizer",
    "prepare_resume",
    "push",
    "save",
    "state_dict",
    "verify",
]


def _import_on_use(name: str) -> Any:
    """Each name is imported when it is first used: torch alone takes longer than a whole conversion."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "runtime.model" if name == "GPTModel" else f"api.{name}"
    return getattr(importlib.import_module(f"{__name__}.{home}"), name)


if not TYPE_CHECKING:  # a type checker that saw this would accept any name, such as `gpt2port.lod`
    __getattr__ = _import_on_use


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
