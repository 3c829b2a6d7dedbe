"""Continues token ids with the bundled model, or with any module that maps ids to logits."""

import contextlib
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Protocol, TypedDict, Unpack

import torch
from torch import Tensor, nn

from gpt2port.errors import InvalidOptionError, MissingOptionError, ModuleExecutionError
from gpt2port.options import Option, public
from gpt2port.runtime.decoders import CachedDecoder, Ids, UncachedDecoder, supports_kv_cache
from gpt2port.runtime.graph_decoder import GraphDecoder
from gpt2port.runtime.kernels import Kernels, should_pack_weights
from gpt2port.runtime.lookahead import should_use_lookahead
from gpt2port.runtime.model import GPTModel
from gpt2port.runtime.model_utils import (
    get_context_length,
    get_model_device,
    get_vocab_size,
    is_float32_model,
    unwrap_model,
    use_eval_mode,
)
from gpt2port.runtime.search import Search
from gpt2port.runtime.sequences import Callbacks, Continuation, SequenceState, StoppingCriteria
from gpt2port.runtime.strategy import STRATEGY_OPTIONS, DecodingStrategy
from gpt2port.source_metadata import get_source_metadata
from gpt2port.utils.arguments import format_option, format_option_name, validate_integer

Prompts = Tensor | Sequence[Tensor | Sequence[int]]


class SupportsDecode(Protocol):
    """A tokenizer from gpt2port, tiktoken or transformers."""

    def decode(self, ids: list[int], /) -> Any: ...


class DecodingOptions(TypedDict, total=False):
    """The options of `generate` and `complete`, in addition to the arguments of the book's `generate`."""

    top_p: Annotated[float | None, Option("Sample from the most likely tokens whose probabilities add up to this.")]
    repetition_penalty: Annotated[float | None, Option("Above 1, previously seen tokens become less likely.")]
    no_repeat_ngram_size: Annotated[int | None, Option("Never repeat an n-gram of this size.")]
    stop: Annotated[str | Sequence[str] | None, Option("End before this text, or before the first of several.")]
    tokenizer: Annotated[SupportsDecode | None, Option("Used by stop and on_text.  [default: the loaded source's]")]
    num_samples: Annotated[int, Option("Give each prompt this many rows: samples, or the best beams.", default=1)]
    num_beams: Annotated[int, Option("Search with this many beams.", default=1)]
    preset: Annotated[str | None, Option('A named temperature, top_k and top_p, such as "story".')]
    seed: Annotated[int | None, Option("Make sampling repeatable.  [default: drawn from torch's generator]")]
    n_tokens: Annotated[int | None, Option('Generate only ids below this.  [default: cfg["n_tokens"], or all ids]')]
    batch_size: Annotated[int | None, Option("The number of rows per batch.  [default: all]")]
    on_token: Annotated[Callable[[int, int], None] | None, Option("Called with a row's index and each new id.")]
    on_text: Annotated[Callable[[int, str], None] | None, Option("Called with a row's index and each text chunk.")]
    lookahead: Annotated[bool, Option("Run repeated text several tokens at a time. The result is the same.", True)]
    pack: Annotated[bool, Option("Speed up long runs with a copy of up to 2 GiB of weights.", True)]
    cuda_graph: Annotated[bool, Option("Replay each step as a CUDA graph.", False)]


@public
def complete(
    model: nn.Module,
    idx: Prompts,
    max_new_tokens: int,
    *,
    context_size: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    eos_id: int | Sequence[int] | None = None,
    **options: Unpack[DecodingOptions],
) -> list[Continuation]:
    """Return each row's new ids with their log-probabilities. The arguments are those of `generate`."""
    all_options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, **options}
    strategy = DecodingStrategy.from_options(**{name: all_options[name] for name in STRATEGY_OPTIONS})
    prompts = parse_prompts(idx)
    model = unwrap_model(model)  # a compiled model would recompile for each length, and DDP would wait for other ranks
    max_new_tokens = validate_integer("max_new_tokens", max_new_tokens, minimum=0)
    criteria = StoppingCriteria(max_new_tokens, parse_eos_ids(eos_id), _parse_stop_strings(options["stop"]))
    callbacks = Callbacks(_resolve_decode(model, options), options["on_token"], options["on_text"])
    context_size = resolve_context_size(model, context_size)
    n_tokens = _resolve_n_tokens(model, options["n_tokens"])
    seed = _resolve_seed(options["seed"], strategy)
    vocab_size = get_vocab_size(model)
    _validate_model_inputs(model, prompts, vocab_size)

    # The seeds are such that raising num_samples does not change a prompt's first samples.
    states: list[SequenceState] = []
    for (prompt_index, prompt), sample_index in itertools.product(enumerate(prompts), range(strategy.num_samples)):
        sequence_seed = f"{seed}/{prompt_index}" + (f".{sample_index}" if sample_index else "")
        states.append(SequenceState(len(states), prompt, sequence_seed, criteria, callbacks))
    # One beam search produces all sequences of a prompt. In sampling, each sequence is its own group.
    group_size = strategy.num_samples if strategy.num_beams > 1 else 1
    groups = [states[start : start + group_size] for start in range(0, len(states), group_size)]
    batch_size = options["batch_size"]
    batch_size = len(groups) if batch_size is None else validate_integer("batch_size", batch_size, minimum=1)

    cached_model = model if isinstance(model, GPTModel) and supports_kv_cache(model) else None
    if (cuda_graph := options["cuda_graph"]) and not cached_model:
        raise InvalidOptionError(
            f"{format_option_name('cuda_graph')} requires an unmodified gpt2port.GPTModel.",
            "Omit it for other modules.",
        )
    max_slot_count, is_float32 = min(batch_size, len(groups)) * strategy.num_beams, is_float32_model(model)
    kernels = Kernels(options["pack"] and should_pack_weights(max_slot_count, max_new_tokens, is_float32), n_tokens)
    # Below float32, the different summation order of lookahead could change a token.
    lookahead = options["lookahead"] and not cuda_graph and is_float32 and should_use_lookahead(model, strategy)

    def build_search(batch: list[Ids]) -> Search:
        if not (cached_model and context_size):
            return Search(UncachedDecoder(model, context_size), strategy, n_tokens, vocab_size)
        slot_count, max_length = len(batch) * strategy.num_beams, max(map(len, batch)) + max_new_tokens - 1
        decoder_type = GraphDecoder if cuda_graph else CachedDecoder
        decoder = decoder_type(cached_model, kernels, context_size, slot_count, max_length)
        return Search(decoder, strategy, n_tokens, vocab_size, context_size if lookahead else 0)

    if max_new_tokens == 0:
        for state in states:
            state.mark_finished()
        return [state.result for state in states]
    groups.sort(key=lambda group: len(group[0].prompt))  # each step attends over the longest sequence of its batch
    # Inference mode is faster, but an inference tensor that an unknown module retained would break later training.
    with use_eval_mode(model), torch.inference_mode() if cached_model else torch.no_grad():
        for start in range(0, len(groups), batch_size):
            batch = groups[start : start + batch_size]
            search = build_search([group[0].prompt for group in batch])
            with contextlib.closing(search.decoder):
                if strategy.num_beams > 1:
                    search.run_beam_search(batch)
                else:
                    search.run_sampling([state for (state,) in batch])
    return [state.result for state in states]


def _resolve_decode(model: nn.Module, options: DecodingOptions) -> Callable[[Ids], str] | None:
    advice = (
        f"Give {format_option('tokenizer')}gpt2port.load_tokenizer(source), or a tiktoken or transformers tokenizer."
    )
    tokenizer = options["tokenizer"]
    if tokenizer is None:
        if not (options["stop"] or options["on_text"]):
            return None
        if (tokenizer := get_source_metadata(model).tokenizer) is None:
            name = format_option_name("stop" if options["stop"] else "on_text")
            raise MissingOptionError(f"{name} requires a tokenizer, and this model was not loaded with one.", advice)
    if not hasattr(tokenizer, "decode"):
        raise InvalidOptionError(f"{tokenizer!r:.60} is not a tokenizer: it has no decode method.", advice)
    return tokenizer.decode


def parse_prompts(idx: Prompts) -> list[Ids]:
    try:
        prompts = [list(map(operator.index, row.tolist() if isinstance(row, Tensor) else row)) for row in idx]
    except TypeError as error:
        raise InvalidOptionError(
            "idx is not a batch of token ids.",
            "Give an integer tensor [batch, time] or a list of lists, such as [tokenizer.encode(text)].",
        ) from error
    if not prompts:
        raise InvalidOptionError("idx has 0 prompts.", "Give at least one.")
    for index, prompt in enumerate(prompts):
        if not prompt:
            raise InvalidOptionError(
                f"idx[{index}] is empty, but the model requires at least one token.",
                "For unconditional generation, start from <|endoftext|>, which is 50256 in GPT-2.",
            )
        if min(prompt) < 0:
            raise InvalidOptionError(f"idx[{index}] contains the id {min(prompt)}.", "Give prompts without padding.")
    return prompts


def parse_eos_ids(eos_id: int | Sequence[int] | None) -> tuple[int, ...]:
    return tuple(validate_integer("eos_id", token, minimum=0) for token in _to_tuple(eos_id))


def _parse_stop_strings(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    for value in _to_tuple(stop):
        if not (isinstance(value, str) and value):
            raise InvalidOptionError(
                f"{format_option_name('stop')} contains {value!r:.60}.",
                f"Give a non-empty string, or a list of them. For a token id, give {format_option_name('eos_id')}.",
            )
    return _to_tuple(stop)


def _to_tuple(value: object) -> tuple[Any, ...]:
    return () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)


def resolve_context_size(model: nn.Module, context_size: int | None) -> int | None:
    """Return how many trailing tokens of a sequence `model` receives, or None for all of them."""
    limit = get_context_length(model)
    if context_size is None:
        return limit
    context_size = validate_integer("context_size", context_size, minimum=1)
    if limit and context_size > limit:
        raise InvalidOptionError(
            f"{format_option_name('context_size')} is {context_size}, but the model has {limit} positions.",
            f"Give at most {limit}, or omit it.",
        )
    return context_size


def _resolve_n_tokens(model: nn.Module, n_tokens: int | None) -> int | None:
    if n_tokens is None and isinstance(cfg := getattr(model, "cfg", None), Mapping):
        n_tokens = cfg.get("n_tokens")
    return None if n_tokens is None else validate_integer("n_tokens", n_tokens, minimum=1)


def _resolve_seed(seed: int | None, strategy: DecodingStrategy) -> int:
    if seed is not None:
        return validate_integer("seed", seed, minimum=0)
    # Sampling without a seed follows torch.manual_seed, as the book's `generate` does.
    return int(torch.randint(2**62, (), device="cpu")) if strategy.temperature else 0


def _validate_model_inputs(model: nn.Module, prompts: list[Ids], vocab_size: int | None) -> None:
    if get_model_device(model).type == "meta":
        raise ModuleExecutionError("The model is on the meta device and has no weights.", "Load them first.")
    # On CUDA, an out-of-range id triggers a device-side assertion, which makes the CUDA context unusable.
    if vocab_size and (max_id := max(map(max, prompts))) >= vocab_size:
        raise InvalidOptionError(
            f"A prompt contains the id {max_id}, but the model has {vocab_size} tokens.",
            "Encode it with the model's own tokenizer.",
        )
