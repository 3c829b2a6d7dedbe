"""The options that several functions and commands share, each declared once.

`@public` puts them into a function's signature and help, `Unpack` shows them to a type checker, and the command line
makes its flags from the same declarations.
"""

import annotationlib
import functools
import inspect
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Protocol, TypedDict, get_args

from gpt2port.errors import InvalidOptionError, wrap_resource_errors
from gpt2port.formats import OUTPUT_FORMAT_NAMES
from gpt2port.utils.arguments import format_option_name, keyword_to_flag, set_call_context

if TYPE_CHECKING:
    from gpt2port.mapping import Layout


# These are not `type` aliases, so that `help()` shows their members in a signature.
Source = str | os.PathLike[str]
Characters = list[str] | tuple[str, ...] | Mapping[str, int] | Mapping[int, str]  # in the order of their ids, or by id
FLOAT_DTYPES = ("float32", "float16", "bfloat16")
QUANTIZED_DTYPES = ("q8_0", "q4")
DTYPES = (*FLOAT_DTYPES, *QUANTIZED_DTYPES)
_DTYPE_ALIASES = {
    **dict.fromkeys(["fp32", "f32", "float", "single"], "float32"),
    **dict.fromkeys(["fp16", "f16", "half"], "float16"),
    "bf16": "bfloat16",
    "q8": "q8_0",
}
GELU_FORMS = ("tanh", "exact")
READERS = ("native", "tensorflow")


class TokenizerObject(Protocol):
    """A tokenizer of tokenizers, transformers, tiktoken or SentencePiece, or the result of `load_tokenizer`."""

    def decode(self, ids: list[int], /) -> Any: ...


TokenizerSource = Source | Characters | TokenizerObject


@dataclass(frozen=True)
class Option:
    help: str
    default: Any = None
    metavar: str | None = None  # it determines the type of the flag's value
    choices: Sequence[str] = ()
    has_flag: bool = True
    is_repeatable: bool = False  # whether the flag can be given several times


class ModelOptions(TypedDict, total=False):
    """The options that describe a model, whether it is a file or a live module."""

    from_layout: Annotated[Layout | None, Option("The layout of the source.  [default: detected]", metavar="LAYOUT")]
    n_head: Annotated[int | None, Option("The number of attention heads, if no file specifies it.", metavar="N")]
    tokenizer: Annotated[TokenizerSource | None, Option("The model or directory with the tokenizer.", metavar="SOURCE")]
    progress: Annotated[bool, Option("Show progress on standard error.", default=False, has_flag=False)]


class SourceOptions(ModelOptions, total=False):
    """The options of every function that loads a source."""

    model_class: Annotated[
        str | None, Option("Run FILE.py, and read the source as a state dict of its model.", metavar="FILE.py:FACTORY")
    ]
    base: Annotated[Source | None, Option("A LoRA adapter's base model.  [default: from its config]", metavar="SOURCE")]
    lora_scale: Annotated[float | None, Option("The LoRA scale, usually alpha / rank.", metavar="X")]
    lora_targets: Annotated[str | None, Option("What loralib's MergedLinear adapts, as in q,v.", metavar="LIST")]
    skip: Annotated[
        str | Sequence[str] | None,
        Option("Omit extra tensors whose names match, as in 'probe.*'.", metavar="PATTERN", is_repeatable=True),
    ]
    reader: Annotated[str | None, Option("The reader of TensorFlow checkpoints.  [default: native]", choices=READERS)]


class WeightOptions(TypedDict, total=False):
    """The options for how weights are stored."""

    dtype: Annotated[
        object, Option("float32, float16, bfloat16, or GGUF's q8_0 or q4.  [default: the source's]", metavar="DTYPE")
    ]
    max_shard_size: Annotated[int | str | None, Option("Shard the weights at this size, as in 500MB.", metavar="SIZE")]
    keep_padding: Annotated[bool, Option("Keep the vocabulary padding, even if it is all zeros.", False)]
    trim_padding: Annotated[bool, Option("Remove the vocabulary padding, even if it is not all zeros.", False)]


class OutputOptions(WeightOptions, total=False):
    """The options for writing and verifying an output."""

    to: Annotated[
        Layout | None,
        Option(
            "The target program's layout: hf (transformers), gguf, ollama, onnx, nanogpt and others.  "
            "[default: gptmodel, or the format's own]",
            metavar="LAYOUT",
        ),
    ]
    format: Annotated[
        str | None,
        Option(f"One of {', '.join(OUTPUT_FORMAT_NAMES)}.  [default: by the suffix or the layout]", metavar="FORMAT"),
    ]
    activation: Annotated[str | None, Option("Switch GELU's form; the logits change slightly.", choices=GELU_FORMS)]
    dropout: Annotated[float | None, Option("The config's dropout rate.  [default: the source's]", metavar="RATE")]
    calibrate: Annotated[
        Source | None,
        Option("Calibration text for q8_0 and q4, or none.  [default: generated text]", metavar="FILE|none"),
    ]
    verify: Annotated[bool, Option("Read the output back and run it.  [default: verify]", True)]
    prove: Annotated[bool, Option("Also run the output in its target program.", False)]
    force: Annotated[bool, Option("Replace an existing output.", False)]
    dry_run: Annotated[bool, Option("Show the plan, and write nothing.", False)]


class ConvertOptions(OutputOptions, SourceOptions, total=False):
    optimizer: Annotated[bool, Option("Also convert Adam's state, so that training can resume.", False)]


class SaveOptions(OutputOptions, ModelOptions):
    pass


class PushOptions(WeightOptions, SourceOptions):
    pass


def parse_dtype(dtype: object, allowed: Sequence[str] = DTYPES) -> str:
    """Return the canonical name of `dtype`, which may be an alias such as bf16, or a torch or NumPy dtype."""
    given_name = getattr(dtype, "__name__", str(dtype))
    name = given_name.lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name in allowed:
        return name

    advice = f"Give one of {', '.join(allowed)}."
    if name in QUANTIZED_DTYPES:
        raise InvalidOptionError(f"{name} exists only in GGUF files.", advice)
    if name == "auto":
        advice += f" Omit {format_option_name('dtype')} for the default."
    elif "q4" in allowed and re.fullmatch(r"(u?int|i|q)?8(-?bit|_\w+)?", name):
        advice = "For 8 bits, give q8_0, which is for GGUF."
    elif "q4" in allowed and re.fullmatch(r"(u?int|i?q|nf)?[1-6](-?bit|_\w+)?", name):
        advice = "Give q4, a GGUF mix of about Q4_K_M's size. For other types, run llama-quantize on a float16 GGUF."
    raise InvalidOptionError(f"{given_name} is not a dtype that gpt2port writes.", advice)


def get_declared_options(group: type) -> dict[str, tuple[Any, Option]]:
    """Return the type and the `Option` of each key in `group`, which is one of the TypedDicts above."""
    annotations = annotationlib.get_annotations(group, format=annotationlib.Format.FORWARDREF)
    return {name: get_args(annotation) for name, annotation in annotations.items()}


def public[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a public function of the library.

    A full disk or a lack of memory becomes a Gpt2PortError. If the function takes `**options: Unpack[Group]`, it gets
    every option of the group, with its default if the caller omitted it, and a misspelt keyword is a TypeError.
    """
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    parameters = dict(signature.parameters)
    group = parameters.pop("options", None)
    options = get_declared_options(get_args(group.annotation)[0]) if group else {}
    for name, (annotation, option) in options.items():
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters[name] = inspect.Parameter(name, kind, default=option.default, annotation=annotation)
    defaults = {name: option.default for name, (_, option) in options.items()}
    flags = {keyword_to_flag(name) for name in parameters}

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> T:
        if unknown := sorted(kwargs.keys() - parameters.keys()):
            raise TypeError(f"{function.__name__}() got an unexpected keyword argument {unknown[0]!r}")
        with set_call_context(flags, is_command=False), wrap_resource_errors():
            return function(*args, **defaults | kwargs)

    vars(wrapper)["__signature__"] = signature.replace(parameters=list(parameters.values()))
    if options:
        help_lines = [f"  {name}: {option.help}" for name, (_, option) in options.items()]
        wrapper.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "", "Options:", *help_lines])
    return wrapper
