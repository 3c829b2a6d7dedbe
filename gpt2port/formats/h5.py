"""transformers 4's tf_model.h5: the weights of a TensorFlow model, as Keras 2 saves them in HDF5."""

import re
from pathlib import Path

from gpt2port.formats import hdf5, keras_hub
from gpt2port.formats.attention_scaling import validate_attention_scaling
from gpt2port.formats.container import Container, Format

_BLOCK_PREFIX = "/h_._"  # precedes the layer index


def read(path: Path) -> Container:
    datasets = hdf5.read_datasets(path)
    if any("/vars/" in name for name in datasets):  # Keras 3's group for a layer's variables
        return keras_hub.read_weights(path, datasets)
    is_shard = re.search(r"-\d{5}-of-\d{5}$", path.stem)  # a shard may contain only the embedding
    if not (is_shard or any(_BLOCK_PREFIX in name for name in datasets)):
        raise hdf5.build_unsupported_model_error(path, datasets)
    validate_attention_scaling(path, "TensorFlow")
    return Container(hdf5.rename_datasets(datasets, _normalize_name, path), path=path, format=FORMAT, files=[path])


def _normalize_name(name: str) -> str:
    """Convert `transformer/tfgpt2_model_1/transformer/x:0` to `transformer/x`.

    Keras groups variables by layer name. A variable's own name repeats the layer name after the model name, which
    varies with the class, the version of transformers, and the number of models built earlier.
    """
    layer, *parts = name.removeprefix("model_weights/").removesuffix(":0").split("/")
    if layer in parts:
        parts = parts[parts.index(layer) + 1 :]
    return "/".join([layer, *parts])


FORMAT = Format(
    name="h5",
    suffixes=(".h5", ".hdf5"),
    read=read,
    matches_signature=lambda signature: signature.startswith(hdf5.MAGIC),
    default_file_names=("tf_model.h5", "tf_model.h5.index.json"),
    normalize_index_key=lambda key: _normalize_name(key.partition("/")[2]),  # only the index prefixes the model name
)
