"""File mutators for fuzzing. Each `mutate_` function takes a file's bytes and a random generator, and returns bytes."""

import copy
import functools
import io
import json
import pickle
import re
import struct
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import gguf
import torch

from gpt2port.formats import conversion_metadata
from gpt2port.formats.bundle import index_file
from gpt2port.tensors.stored import CRC32C

_BOUNDARY_INTEGERS = [0, 1, 2, 3, 5, 127, 128, 255, 2048, 2**31 - 1, 2**31, 2**32 - 1]
_TEXT_VALUES = ["0", "-1", "3", "1e999", "nan", "true", "false", "null", "[]", "{}", "[[1]]", "[1, 0]", '""', '"x"']
_TEXT_VALUES += ['"{layer}"', '"{head}"', '"n_head"', '"9999999 * n_embd"', "1979-05-27", '{ to = "x" }', '["a", "b"]']
_TEXT_VALUES += ["99999999999999999999"]
_PLAIN_VALUES = [None, True, False, 0, 1, -1, 3, 2**31, 10**20, 0.5, float("inf"), float("nan")]
_PLAIN_VALUES += ["", "x", "(", "a b", "模", "\0", "\ud800", [], [[1]], [1, 0], [-1], ["a", "b"], [None], {}, {"x": 1}]
_TENSORS = [torch.tensor(float("nan")), torch.tensor(-1), torch.zeros(0), torch.ones(3), torch.ones(2, 8).half()]


def mutate_bytes(data, rng, max_offset=None):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        index, choice = rng.randrange(min(max_offset or len(data), len(data)) or 1), rng.randrange(8)
        if choice < 3 and data:
            data[index] ^= 1 << rng.randrange(8)
        elif choice < 6:
            data[index & ~3 : (index & ~3) + 4] = struct.pack("<I", rng.choice(_BOUNDARY_INTEGERS))
        elif choice == 6:
            data[index : index + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
        elif rng.random() < 0.3:
            del data[index:]
    return bytes(data)


def mutate_text(data, rng):
    """Usually preserve the syntax, so that the validation after the parser is reached."""
    if rng.random() < 0.15:
        return mutate_bytes(data, rng)
    text = data.decode()
    for _ in range(rng.choice([1, 1, 2])):
        tokens = list(re.finditer(r'"[^"\n]*"|-?\d[\d.e-]*|true|false|null|\[[^][\n]*\]|\{[^{}\n]*\}', text))
        token = rng.choice(tokens)
        text = (
            text[: token.start()] + rng.choice([rng.choice(_TEXT_VALUES), rng.choice(tokens)[0]]) + text[token.end() :]
        )
    return text.encode()


def mutate_index(data, rng):
    """Usually recompute the data block's CRC, which would reject nearly every mutant."""
    end = index_file.read_varint(data, len(data) - 48)[0] - 4
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    block = mutate_bytes(data[:end], rng).ljust(end, b"\0")[:end]
    return block + struct.pack("<I", index_file.mask_crc(CRC32C(block, 0))) + data[end + 4 :]


def mutate_entries(data, rng):
    items = list(index_file.parse_table(data))
    index = rng.randrange(len(items))
    key, value = items[index]
    items[index] = (key, mutate_bytes(value, rng)) if rng.random() < 0.8 else (mutate_bytes(key, rng), value)
    return index_file.encode_table(items)


def mutate_document(document, rng, values=_PLAIN_VALUES):
    """Return a copy of nested dicts and lists, in which one or two items are replaced, removed, repeated or renamed."""
    document = copy.deepcopy(document)
    for _ in range(rng.choice([1, 1, 2])):
        if not document:
            break
        parent, key = _choose_item(document, rng)
        other_parent, other_key = _choose_item(document, rng)
        choice = rng.random()
        if choice < 0.6:
            parent[key] = copy.deepcopy(rng.choice(values))
        elif choice < 0.75:
            parent[key] = copy.deepcopy(other_parent[other_key])
        elif choice < 0.9:
            del parent[key]
        elif isinstance(parent, list):
            parent.insert(key, parent[key])
        else:
            parent[mutate_bytes(str(key).encode(), rng).decode(errors="ignore")] = parent.pop(key)
    return document


def _choose_item(parent, rng):
    """Return a container and a key, descending from the root so that a long vocabulary is not favored."""
    key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    if isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85:
        return _choose_item(parent[key], rng)
    return parent, key


def mutate_json(data, rng):
    if rng.random() < 0.15:
        return mutate_bytes(data, rng)
    return json.dumps(mutate_document(json.loads(data), rng)).encode()


def mutate_pickle(data, rng):
    if rng.random() < 0.3:
        return mutate_bytes(data, rng)
    return pickle.dumps(mutate_document(pickle.loads(data), rng))


def mutate_torch_save(data, rng):
    """Return a valid archive with mutated contents."""
    document, mutant = torch.load(io.BytesIO(data), weights_only=True), io.BytesIO()
    torch.save(mutate_document(document, rng, _PLAIN_VALUES + 3 * _TENSORS), mutant)
    return mutant.getvalue()


def mutate_safetensors_header(data, rng, mutate=mutate_document):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(mutate(json.loads(data[8:end]), rng)).encode().ljust(end - 8)
    return struct.pack("<Q", len(header)) + header + data[end:]


def mutate_conversion_metadata(data, rng):
    """Recompute the metadata's CRC, which would reject every mutant."""

    def mutate_header(header, rng):
        fields = json.loads(header["__metadata__"][conversion_metadata.METADATA_KEY])
        del fields["crc"]
        fields = mutate_document(fields, rng)
        fields["crc"] = f"{zlib.crc32(json.dumps(fields, sort_keys=True).encode()):08x}"
        header["__metadata__"][conversion_metadata.METADATA_KEY] = json.dumps(fields, separators=(",", ":"))
        return header

    return mutate_safetensors_header(data, rng, mutate_header)


def mutate_gguf_vocabulary(data, rng):
    """Return a valid GGUF with mutated tokenizer keys, as another program would write it."""
    sizes, vocabulary, tensors = _read_gguf(data)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "mutant")
        while True:
            with suppress(ValueError, struct.error):  # a GGUF cannot hold None, a dict or a list of mixed types
                _write_gguf(path, sizes | mutate_document(vocabulary, rng), tensors)
                return path.read_bytes()


@functools.cache
def _read_gguf(data):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "original").write_bytes(data)
        reader = gguf.GGUFReader(Path(directory, "original"))
        keys = {name: field.contents() for name, field in reader.fields.items()}
        tensors = {tensor.name: tensor.data.copy() for tensor in reader.tensors}
    keys.pop("tokenizer.ggml.precompiled_charsmap", None)  # gguf would take a second to write it
    sizes = {name: value for name, value in keys.items() if name.startswith("gpt2.")}
    vocabulary = {name: value for name, value in keys.items() if name.startswith("tokenizer.")}
    return sizes, vocabulary, tensors


def _write_gguf(path, keys, tensors):
    writer = gguf.GGUFWriter(path, "gpt2")
    for name, value in keys.items():
        writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
