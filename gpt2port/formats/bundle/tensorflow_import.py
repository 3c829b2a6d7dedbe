"""Imports TensorFlow, which only `--reader tensorflow` and `--prove` need."""

import functools
import importlib
import os
from types import ModuleType

import numpy as np


def import_tensorflow() -> ModuleType:
    """Import TensorFlow without its C++ logging, and with a workaround for NumPy 2.6.

    TensorFlow 2.22 sets an attribute on `np.issubdtype`, which fails because that is a C function in NumPy 2.6. So a
    wrapper that accepts attributes replaces it during the import.
    """
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # read once, on import
    original = np.issubdtype
    np.issubdtype = functools.update_wrapper(functools.partial(original), original)
    try:
        return importlib.import_module("tensorflow")
    finally:
        np.issubdtype = original
