"""A new format is one module and one line of registration."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

ROOT = Path(__file__).parents[2]

TOY_FORMAT = '''
"""A signature, the conversion metadata, and then the names and the arrays as NumPy saves them."""

import numpy as np

from gpt2port.formats.container import Container, Format
from gpt2port.formats.conversion_metadata import ConversionMetadata
from gpt2port.tensors import InMemoryTensor


def read(path):
    with path.open("rb") as file:
        file.readline()
        conversion_metadata = ConversionMetadata.loads(file.readline(), path)
        tensors = {str(name): InMemoryTensor(np.load(file)) for name in np.load(file)}
    return Container(tensors, conversion_metadata=conversion_metadata, path=path, format=FORMAT, files=[path])


def write(path, contents, advance):
    with path.open("wb") as file:
        file.write(f"TOY\\n{contents.conversion_metadata.dumps()}\\n".encode())
        np.save(file, list(contents.tensors))
        for tensor in contents.tensors.values():
            np.save(file, tensor.to_numpy())
            advance(tensor.nbytes)


FORMAT = Format(
    name="toy",
    suffixes=(".toy",),
    dtypes=("float32",),
    read=read,
    write=write,
    matches_signature=lambda signature: signature.startswith(b"TOY"),
    stores_tokenizer=False,
)
'''


def run_cli(*arguments):
    """Python imports the copy of the package in the working directory."""
    process = subprocess.run([sys.executable, "-m", "gpt2port", *arguments], capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_toy_format_is_written_verified_detected_and_read_back(tiny):
    for directory in ("gpt2port", "mappings"):
        shutil.copytree(ROOT / directory, directory)
    Path("gpt2port/formats/toy.py").write_text(TOY_FORMAT)
    registry = Path("gpt2port/formats/__init__.py")
    registry.write_text(registry.read_text().replace('"llmc": "llmc",', '"llmc": "llmc", "toy": "toy",'))
    Path("own.toml").write_text('extends = "gptmodel"\nformats = ["toy"]\n')
    tiny.save_hf("source")

    report = run_cli("convert", "source", "--to", "own.toml", "--format", "toy", "-o", "out/", "--json")
    assert json.loads(report)["verification"]["ok"]
    run_cli("convert", "source", "--to", "own.toml", "-o", "by-suffix/model.toy", "--no-verify")
    (output_path,) = Path("out").glob("*.toy")
    assert output_path.read_bytes() == Path("by-suffix/model.toy").read_bytes()
    with output_path.open("rb") as file:
        assert file.readline() == b"TOY\n" and file.readline()
        assert "tok_emb.weight" in np.load(file)

    run_cli("convert", "out", "--to", "hf", "-o", "back", "--no-verify")
    expected, actual = (
        safetensors.torch.load_file(f"{directory}/model.safetensors") for directory in ("source", "back")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
