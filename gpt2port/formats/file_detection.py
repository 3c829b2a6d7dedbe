"""Distinguishes unsupported files from those of the registered formats. No format module may import this one."""

import re
from pathlib import Path

from gpt2port.formats import list_output_formats, list_read_only_formats
from gpt2port.formats.unsupported_files import LLMC_FILE_TYPES, ONNX_SIGNATURE, validate_not_split


def is_llmc_auxiliary_file(signature: bytes) -> bool:
    return int.from_bytes(signature[:4], "little") in LLMC_FILE_TYPES


def is_third_party_onnx(signature: bytes) -> bool:
    return bool(re.match(ONNX_SIGNATURE, signature)) and not is_model_signature(signature)


def reject_split_file(path: Path) -> None:
    """Raise if `path` is a part of a split file. A numbered checkpoint, such as `model.pt.1000`, is not."""
    validate_not_split(path, is_model_signature)


def is_model_signature(signature: bytes) -> bool:
    return any(format.matches_signature(signature) for format in list_output_formats() + list_read_only_formats())
