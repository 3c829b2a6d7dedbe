"""Identifies files that users mistake for a model, so that an intact file is never reported as corrupt."""

import glob
import re
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np

from gpt2port.errors import UnsupportedFormatError
from gpt2port.tensors import File
from gpt2port.utils.display import format_command, quote_argument
from gpt2port.utils.files import read_file_prefix, validate_file_signature

_CONVERT_ORIGINAL = "Convert the model that it was made from."
_SPECIFY_LLMC_MODEL = "Specify the model file instead, such as model_00001000.bin or gpt2_124M.bin."
_RENAME_BUNDLE = "Put both TensorFlow files in one directory, as model.ckpt.index and model.ckpt.data-00000-of-00001."
LLMC_FILE_TYPES = {  # magic number -> (description, advice)
    20240527: ("llm.c's training state, which contains the optimizer and not the model", _SPECIFY_LLMC_MODEL),
    20240327: ("llm.c's debug state, which contains logits and gradients and not the model", _SPECIFY_LLMC_MODEL),
    20240328: ("llm.c's tokenizer", _SPECIFY_LLMC_MODEL),
    20240520: ("llm.c's training data", _SPECIFY_LLMC_MODEL),
    20240522: ("llm.c's evaluation data", _SPECIFY_LLMC_MODEL),
    20240801: ("llm.c's training data", _SPECIFY_LLMC_MODEL),
    20240803: ("an llm.c Llama 3 model, not a GPT-2", "gpt2port converts only GPT-2."),
}
ONNX_SIGNATURE = rb"\x08[\x02-\x14][\x12\x3a]"
_FILE_TYPES = {  # signature pattern -> (description, advice)
    rb"lmgg|fmgg|tjgg": ("a model in ggml's old format, which predates GGUF", _CONVERT_ORIGINAL),
    rb"....TFL3": ("a TensorFlow Lite model", _CONVERT_ORIGINAL),
    rb"\x08\x01\x12": ("a TensorFlow SavedModel", _CONVERT_ORIGINAL),
    ONNX_SIGNATURE: ("an ONNX model that another program wrote or re-saved", _CONVERT_ORIGINAL),
    rb"[^\x00-\x08\x0e-\x1f]{8,}\Z": ("a text file, not model weights", "Specify the weights file or its directory."),
}
_TF_INDEX_MAGIC = bytes.fromhex("57fb808b247547db")  # at the end of the file
_PART_NAME = re.compile(r"(.+\.[\w-]*?[a-z][\w-]*)[._](?:part[._-]?)?(\d{1,4}|a[a-z])", re.IGNORECASE | re.DOTALL)


def build_unsupported_file_error(path: Path, format_names: Iterable[str]) -> UnsupportedFormatError:
    """Return the error for a file whose signature matches none of `format_names`."""
    validate_file_signature(path)
    signature, file = read_file_prefix(path), File(path)
    if file_type := _identify_file_type(signature):
        description, advice = file_type
    elif file.read_range(max(0, file.size - 8), min(file.size, 8)) == _TF_INDEX_MAGIC:
        description, advice = "the index of a TensorFlow checkpoint, under another name", _RENAME_BUNDLE
    elif _is_raw_float32(signature):
        description, advice = "raw float32 values, and may be the renamed data file of a checkpoint", _RENAME_BUNDLE
    else:
        description = f"in none of the formats that gpt2port reads: {', '.join(format_names)}"
        advice = "If it should be in one, copy or download it again."
    return UnsupportedFormatError(f"{path} is {description}.", advice)


def validate_not_split(path: Path, is_model_signature: Callable[[bytes], bool] = lambda signature: False) -> None:
    """Raise if `path` is one part of a file that was split to fit a size limit, or is that missing file."""

    def is_standalone(part: Path) -> bool:  # complete checkpoints are numbered too, as are directories and logs
        if not part.is_file():
            return True
        signature = read_file_prefix(part)
        return bool(_identify_file_type(signature)) or is_model_signature(signature)

    match = _PART_NAME.fullmatch(path.name)
    joined = path.with_name(match[1]) if match and path.exists() else path
    siblings = joined.parent.glob(f"{glob.escape(joined.name)}[._]*")
    parts = [part for part in siblings if (match := _PART_NAME.fullmatch(part.name)) and match[1] == joined.name]
    parts.sort(key=lambda part: (len(part.name), part.name))
    if len(parts) > 1 and not joined.exists() and not any(map(is_standalone, parts[1:])):
        if sys.platform == "win32":
            command = f"cmd /c copy /b {' + '.join(map(quote_argument, map(str, parts)))} {quote_argument(str(joined))}"
        else:
            command = f"cat {format_command(map(str, parts))} > {quote_argument(str(joined))}"
        raise UnsupportedFormatError(f"{joined} was split into {len(parts)} pieces.", f"Join them first: {command}")


def _identify_file_type(signature: bytes) -> tuple[str, str] | None:
    matches = (file_type for pattern, file_type in _FILE_TYPES.items() if re.match(pattern, signature, re.DOTALL))
    return LLMC_FILE_TYPES.get(int.from_bytes(signature[:4], "little")) or next(matches, None)


def _is_raw_float32(data: bytes) -> bool:
    """Test the magnitudes, which are extreme for random bytes. The first 8 bytes may be a step count."""
    values = np.abs(np.frombuffer(data[8 : len(data) // 4 * 4], "<f4"))
    with np.errstate(invalid="ignore"):
        return bool(values.any() and ((values == 0) | ((values > 1e-12) & (values < 1e4))).all())
