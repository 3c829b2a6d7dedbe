"""Runs an output in the torch library that reads it: transformers, TransformerLens or the book's classes.

Each of those is imported only by the code that runs it, since any of them may be missing.
"""

import contextlib
import importlib.metadata
import io
import logging
import pkgutil
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from gpt2port.errors import IncompatibleTargetError
from gpt2port.formats.shards import add_index_names
from gpt2port.mapping.config_keys import write_config
from gpt2port.mapping.names import matches_any_glob, summarize_names
from gpt2port.model.config import ModelConfig
from gpt2port.model.schema import get_transformers_table
from gpt2port.tensors.torch_bridge import use_full_precision_cpu
from gpt2port.tokenizer.comparison import compare_chat_templates
from gpt2port.utils.arguments import format_option
from gpt2port.verification.runtimes.expected import Comparison, ExpectedOutputs, compare_logits

_WEIGHT_FILES = add_index_names(["model.safetensors", "pytorch_model.bin"])
_OFFLINE_OPTIONS: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
_LOADING_OPTIONS: dict[str, Any] = {"dtype": "float32", "output_loading_info": True, "ignore_mismatched_sizes": True}


@contextlib.contextmanager
def _isolate_torch_state() -> Iterator[None]:
    """Disable the caller's autocast and default device, and preserve the RNG state."""
    with use_full_precision_cpu(), torch.random.fork_rng(devices=[]), torch.no_grad():
        yield


@_isolate_torch_state()
def run_transformers(path: Path, expected: ExpectedOutputs) -> list[Comparison]:
    """Load a model directory, or a single file with the same tensor names."""
    import transformers

    is_directory = path.name in _WEIGHT_FILES and path.with_name("config.json").is_file()
    # Progress bars go to standard error. Their switch would also reset the Hub library's.
    with contextlib.ExitStack() as cleanup, contextlib.redirect_stderr(io.StringIO()):
        cleanup.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
        transformers.logging.set_verbosity(logging.CRITICAL)
        model, loading_info = _load_transformers_model(transformers, path, expected.config, is_directory)
        if mismatches := _find_key_mismatches(loading_info):
            return mismatches
        ids = torch.tensor([expected.ids])
        if hasattr(model.eval(), "score"):  # a sequence classifier's own forward keeps only the last position
            logits = model.score(model.transformer(ids, return_dict=True).last_hidden_state)
        else:
            logits = model(ids, return_dict=True).logits
        comparisons = [compare_logits(logits[0].numpy(), expected.logits)]
        if is_directory and expected.samples:
            tokenizer = transformers.AutoTokenizer.from_pretrained(path.parent, **_OFFLINE_OPTIONS)
            comparisons.append(expected.compare_samples(lambda text: tokenizer(text)["input_ids"]))
            template = tokenizer.chat_template or {}
            templates = {"default": template} if isinstance(template, str) else template
            if (difference := compare_chat_templates(templates, expected.chat_templates)) or templates:
                comparisons.append(Comparison(not difference, difference or "the same chat templates"))
        if is_directory and not expected.config.is_classifier:
            stop_ids = model.generation_config.eos_token_id
            comparisons.append(expected.compare_stop_ids([stop_ids] if isinstance(stop_ids, int) else stop_ids or []))
    return comparisons


def _load_transformers_model(transformers: Any, path: Path, config: ModelConfig, is_directory: bool) -> Any:
    """Return the model and its loading info. A single file has no config, so it gets `config`."""
    if is_directory:
        directory, options = path.parent, {"use_safetensors": ".safetensors" in path.name, **_OFFLINE_OPTIONS}
        classes = transformers.AutoConfig.from_pretrained(directory, **_OFFLINE_OPTIONS).architectures
        model_class, is_token_classifier = transformers.AutoModelForCausalLM, classes == ["GPT2ForTokenClassification"]
    else:
        state = _load_state_dict(path)
        values = asdict(config) | {"tied": "lm_head.weight" not in state}
        hf_config = transformers.GPT2Config.from_dict(write_config(get_transformers_table().config, values, {}))
        if config.is_classifier:
            hf_config.num_labels = config.n_out
        directory, options = None, {"config": hf_config, "state_dict": state}
        model_class, is_token_classifier = transformers.GPT2LMHeadModel, "classifier.weight" in state
    if config.is_classifier:
        model_class = getattr(transformers, f"GPT2For{'Token' if is_token_classifier else 'Sequence'}Classification")
    return model_class.from_pretrained(directory, **options, **_LOADING_OPTIONS)


def _find_key_mismatches(loading_info: dict[str, Any]) -> list[Comparison]:
    """Return the key mismatches, for which transformers only warns and initializes weights randomly."""
    ignored_globs = ["*.attn.masked_bias", *get_transformers_table().extra_heads]
    keys_by_kind = {
        "missing": loading_info["missing_keys"],
        "unexpected": [name for name in loading_info["unexpected_keys"] if not matches_any_glob(name, ignored_globs)],
        "misshapen": [name for name, *_shapes in loading_info["mismatched_keys"]],
    }
    return [
        Comparison(False, f"{kind} {summarize_names(sorted(names))}") for kind, names in keys_by_kind.items() if names
    ]


@_isolate_torch_state()
def run_transformer_lens(path: Path, expected: ExpectedOutputs) -> list[Comparison]:
    """Build the model from the file's own config. It names no tokenizer, so the library fetches nothing."""
    with warnings.catch_warnings(action="ignore"):  # version 3 warns of version 4
        library = importlib.import_module("transformer_lens")
        saved = torch.load(path, map_location="cpu", weights_only=True)
        config, state = saved["config"] | {"device": "cpu"}, saved["model"]
        if int(importlib.metadata.version("transformer-lens").partition(".")[0]) < 4:
            model = library.HookedTransformer(config)
        else:  # it has no HookedTransformer, and converts that class's state dict for its own
            conversion = importlib.import_module("transformer_lens.utilities.tl_checkpoint_conversion")
            model = library.TransformerBridge.boot_native(config)
            state = conversion.convert_tl_checkpoint(state, model.cfg)
        model.load_state_dict(state, strict=True)
        return [compare_logits(model.eval()(torch.tensor([expected.ids]))[0].numpy(), expected.logits)]


@_isolate_torch_state()
def run_book_class(path: Path, expected: ExpectedOutputs, class_path: str) -> list[Comparison]:
    """Build a class of the package llms_from_scratch from the source's config, since the book's files have none."""
    config, state = expected.config, _load_state_dict(path)
    model_class = pkgutil.resolve_name(f"llms_from_scratch.{class_path}")
    has_head_bias = "out_head.bias" in state
    if has_head_bias and not config.is_classifier:
        raise IncompatibleTargetError(
            f"{path.name} cannot be proved in the book's {model_class.__name__}, whose LM head has no bias.",
            f"Omit {format_option('prove', True)}.",
        )
    has_qkv_bias = any(key.endswith(("W_query.bias", "qkv.bias")) for key in state)
    with torch.device("meta"):  # draws no random numbers, and allocates nothing
        model = model_class(config.to_gptmodel_cfg(qkv_bias=has_qkv_bias))
        if config.is_classifier:  # as chapter 6 does
            model.out_head = torch.nn.Linear(config.n_embd, config.n_out, bias=has_head_bias)
    model.load_state_dict(state, strict=True, assign=True)
    return [compare_logits(model.float().eval()(torch.tensor([expected.ids]))[0].numpy(), expected.logits)]


def _load_state_dict(path: Path) -> dict[str, Any]:
    """Read `path` with torch or safetensors, according to its contents."""
    with path.open("rb") as file:
        if file.read(9)[8:] == b"{":  # the length of a JSON header, then the header
            from safetensors.torch import load_file  # gpt2port does not depend on it, and a .pth does without

            return load_file(path)
        file.seek(0)
        saved = torch.load(file, map_location="cpu", weights_only=True)
    return saved.get("model_state_dict", saved)  # where chapter 5 saves it next to the optimizer state
