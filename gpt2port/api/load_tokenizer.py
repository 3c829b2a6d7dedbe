"""load_tokenizer: a source's tokenizer, with tiktoken's interface."""

import os
from pathlib import Path
from typing import Unpack

import tiktoken

from gpt2port.errors import Gpt2PortError, SourceNotFoundError
from gpt2port.hub.addresses import parse_hub_source
from gpt2port.loading.find_tokenizer import load_tokenizer_option
from gpt2port.loading.read_values import attach_gpt2_tokenizer
from gpt2port.options import Source, SourceOptions, public
from gpt2port.source_loader import load_checkpoint_metadata
from gpt2port.tokenizer.encoding import Encoding, build_encoding


@public
def load_tokenizer(source: Source = "124M", **options: Unpack[SourceOptions]) -> tiktoken.Encoding | Encoding:
    """Return the source's tokenizer, or GPT-2's if it has none and no evidence excludes that one.

    `source` is a model, or a tokenizer's directory, file or repository.
    The result is a `tiktoken.Encoding` if that is exact, and otherwise an object with the same `encode` and `decode`.
    """
    try:
        checkpoint = load_checkpoint_metadata(source, options, headers_only=True)
    except Gpt2PortError as error:
        is_file = isinstance(source, str | Path) and Path(os.path.expanduser(source)).is_file()  # noqa: PTH111
        may_be_tokenizer = isinstance(error, SourceNotFoundError) or is_file or parse_hub_source(source)
        if options["tokenizer"] is not None or not may_be_tokenizer:
            raise
        try:
            tokenizer = load_tokenizer_option(source, options["progress"])
        except Gpt2PortError:
            raise error from None  # it is not a tokenizer either, and the first error is more informative
        return build_encoding(tokenizer, vocab_size=0)
    if checkpoint.may_use_gpt2_tokenizer:
        checkpoint = attach_gpt2_tokenizer(checkpoint, options["progress"])
    return build_encoding(checkpoint.require_tokenizer(), checkpoint.vocab_size)
