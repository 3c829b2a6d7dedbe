"""Builds the errors for a source that has no model or matches no layout. Each names what the source is instead."""

import glob
import re
from collections.abc import Iterable
from pathlib import Path

from gpt2port.errors import (
    Gpt2PortError,
    LayoutMismatchError,
    SourceNotFoundError,
    UnsupportedFormatError,
    UnsupportedModelError,
)
from gpt2port.formats.bundle import checkpoint_state
from gpt2port.formats.container import Container
from gpt2port.formats.file_detection import reject_split_file
from gpt2port.mapping import TableMatch
from gpt2port.mapping.names import split_at_first_number, summarize_names
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import format_truncated_list, quote_argument
from gpt2port.utils.files import validate_file_signature

_ONLY_GPT2 = "gpt2port converts only GPT-2. transformers saves such models, and llama.cpp's convert_hf_to_gguf.py many."
_CONVERT_MEGATRON = (
    "Turn it into a transformers directory with convert_megatron_gpt2_checkpoint.py, from transformers' repository, "
    "and give that directory."
)
_NANOCHAT = "a nanochat or modded-nanogpt model"
_USE_TRAINING_CODE = "No option or table can convert it. Run it with the code that trained it."
_DEQUANTIZE = "Give the model that it was quantized from, or dequantize it in its own library and save it again."
_SAVE_EFFECTIVE_WEIGHTS = "Pass its class, or call gpt2port.save on the live model."

# A tensor name pattern that GPT-2 lacks -> the kind of model that has it, and the next step. The first match wins.
_UNSUPPORTED_MODELS = {
    r"^newslm/": ("a Grover model", _ONLY_GPT2),
    r"_CHECKPOINTABLE_OBJECT_GRAPH|/\.ATTRIBUTES/": (
        "a TensorFlow 2 object checkpoint",
        "Restore it in the program that saved it, and save the weights under OpenAI's names or with save_pretrained().",
    ),
    r"attn\.attention\.q_proj|^gpt2/h\d+/attn/[qkvo]$": ("a GPT-Neo model", _ONLY_GPT2),
    r"gpt_neox\.": ("a GPT-NeoX model", _ONLY_GPT2),
    r"word_embeddings_layernorm": ("a BLOOM model", _ONLY_GPT2),
    r"layers\.\d+\.(self_)?attention\.(query_key_value|linear_qkv)": ("a Megatron-LM checkpoint", _CONVERT_MEGATRON),
    r"^transformer\.h\.\d+\.mlp\.fc_in\.": ("a GPT-J model", _ONLY_GPT2),
    r"(self_attn|att)\.q_norm\.|\.attn_q_norm\.": ("a Qwen 3 model or a close relative", _ONLY_GPT2),
    r"\.(gate_proj|feed_forward\.w3|ff\.fc3|ffn_gate)\.": ("a model of the Llama family, such as Qwen", _ONLY_GPT2),
    r"decoder\.embed_positions\.": ("a model of the OPT or BART family", _ONLY_GPT2),
    r"^bert[./]": ("a BERT model", _ONLY_GPT2),
    r"^(transformer\.)?tokens_embed\.": ("a GPT-1 model", _ONLY_GPT2),
    r"(^|\.)((resid|x0)_lambdas$|value_embeds\.|smear_gate\.)": (_NANOCHAT, _USE_TRAINING_CODE),
    r"rotary\w*\.inv_freq$": ("a model with rotary position embeddings", _ONLY_GPT2),
    r"\.SCB$|\.weight\.(absmax$|quant_state\.)": ("a model quantized with bitsandbytes", _DEQUANTIZE),
    r"\.qweight$": ("a model quantized with GPTQ or AWQ", _DEQUANTIZE),
    r"\.(weight_scale(_inv)?|weight_packed|weight\._scale|W_q)$": ("a quantized model", _DEQUANTIZE),
    r"\.parametrizations\.|\.weight_u$": ("a state dict with a parametrization", _SAVE_EFFECTIVE_WEIGHTS),
}
_UNSUPPORTED_DIRECTORIES = {  # by a file name that identifies it
    "zero_to_fp32.py": ("a DeepSpeed checkpoint", "Join its shards with zero_to_fp32.py, and give what that writes."),
    "latest_checkpointed_iteration.txt": ("a Megatron-LM checkpoint", _CONVERT_MEGATRON),
    "mp_rank_00": ("a Megatron-LM checkpoint", _CONVERT_MEGATRON),
    "saved_model.pb": ("a TensorFlow SavedModel", "Give the checkpoint or the tf_model.h5 that it was exported from."),
}
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar", ".npz")


def build_no_model_error(directory: Path, file_names: list[str]) -> Gpt2PortError:
    """Return the error for `directory`, none of whose `file_names` is that of a weights file."""
    for name in file_names:  # a failed download or an archive has a more specific error
        is_archive_or_state = name == checkpoint_state.FILE_NAME or name.lower().endswith(_ARCHIVE_SUFFIXES)
        if is_archive_or_state and (directory / name).is_file():
            validate_file_signature(directory / name)
    for name in file_names:
        reject_split_file(directory / name)
    for name, (kind, next_step) in _UNSUPPORTED_DIRECTORIES.items():
        if name in file_names:
            return UnsupportedFormatError(f"{directory} is {kind}, which gpt2port does not read.", next_step)
    if step_names := [name for name in file_names if re.fullmatch(r"checkpoint-\d+", name)]:
        latest = max(step_names, key=lambda name: (len(name), name))
        return SourceNotFoundError(
            f"{directory} contains no model, but a Trainer's checkpoints.", f"The latest is {directory / latest}."
        )
    contents = f"It contains {format_truncated_list(file_names)}. " if file_names else "It is empty. "
    return SourceNotFoundError(
        f"{directory} contains no model.", f"{contents}Give the directory or file that has the weights."
    )


def build_architecture_error(path: Path, key: str, actual: object, expected: object) -> Gpt2PortError:
    return UnsupportedModelError(f'Unsupported {key} "{actual!s:.60}" in {path}; expected "{expected}".', _ONLY_GPT2)


def build_layout_mismatch_error(
    container: Container, nearest: TableMatch | None, *, is_layout_given: bool
) -> Gpt2PortError:
    """Return the error for tensors that match no layout, or not the given one. `nearest` is the closest match."""
    path = container.path
    for pattern, (kind, next_step) in _UNSUPPORTED_MODELS.items():
        if name := next(filter(re.compile(pattern).search, container.tensors), None):
            return UnsupportedModelError(
                f"{path} is {kind}, which gpt2port does not read: it contains {name}.", next_step
            )
    # Earlier versions of nanochat have ordinary names, but no norm weights and no position embedding.
    if any(name.endswith(".attn.c_q.weight") for name in container.tensors) and not any(
        len(tensor.shape) == 1 or re.search("wpe|pos", name) for name, tensor in container.tensors.items()
    ):
        return UnsupportedModelError(
            f"{path} is {_NANOCHAT}: it has no norm weights or position embedding.", _USE_TRAINING_CODE
        )
    if container.metadata.get("format") == "mlx" and not is_layout_given:
        return LayoutMismatchError(
            f"{path} was saved by MLX, whose layouts gpt2port does not know.",
            "Convert the model that it was made from. "
            f"If it is not quantized, a table for {format_option('from_layout')} can describe it too.",
        )

    advice = [f"Run `gpt2port inspect --tensors {quote_argument(str(path))}` to list its tensors."]
    if container.format.layout is None:
        class_option = format_option("model_class", "FILE.py:FACTORY")
        table_advice = "" if is_layout_given else f", or its table with {format_option('from_layout')}"
        advice.append(f"If it is the state dict of your own GPT-2 class, give that with {class_option}{table_advice}.")
    if nearest and nearest.unexpected and not (nearest.missing or nearest.shape_errors):
        patterns = format_option("skip", _suggest_skip_patterns(nearest.unexpected))
        advice.insert(0, f"If the model's logits do not depend on those tensors, leave them out with {patterns}.")
    if nearest and nearest.mismatch_count <= len(nearest.variables):
        return nearest.build_mismatch_error(path, *advice)
    tensor_names = summarize_names(container.tensors) or "no tensors"
    layout = f"the {nearest.table.name} layout" if nearest and is_layout_given else "any layout that gpt2port knows"
    return LayoutMismatchError(f"{path} does not fit {layout}: it contains {tensor_names}.", *advice)


def _suggest_skip_patterns(names: Iterable[str]) -> list[str]:
    """Return up to 3 patterns that cover `names`: `probe.*` for `probe.weight`, and `h.*.gate` for `h.3.gate`."""
    patterns: dict[str, None] = {}
    for name in names:
        before, number, after = split_at_first_number(re.sub(r"\.(weight|bias)$", ".*", glob.escape(name)))
        patterns[before + "*" * bool(number) + after] = None
    return list(patterns) if len(patterns) <= 3 else ["PATTERN"]
