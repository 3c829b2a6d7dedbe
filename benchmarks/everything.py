"""Every command and function once, on a tiny model and on a release. `push` is left out: its time is the network's."""

import argparse
import os

from adapters import MAKE_ADAPTER
from processes import (
    GPT2PORT,
    build_convert_command,
    build_python_command,
    create_scratch_directory,
    measure_command,
    prepare_model,
    print_row,
    print_table_header,
    remove_paths,
)
from runs import ADD_OPTIMIZER

MAKE_TINY = """
import gpt2port
cfg = dict(vocab_size=50257, context_length=64, emb_dim=64, n_heads=1, n_layers=2, drop_rate=0.0, qkv_bias=True)
gpt2port.save(gpt2port.GPTModel(cfg | dict(tie_head=True)), "{directory}", to="openai", tokenizer="124M")
"""
FACTORY = """
import gpt2port
from llms_from_scratch.ch04 import GPTModel

def build():
    return GPTModel(gpt2port.inspect("{source}").model_config)
"""
CALIBRATION_ROW = "`convert --dtype q4 --no-verify`"  # it would take longer on a release than all the others together


def build_cli_commands(source, release, copy, hf, adapter, factory, output):
    no_verify = "--no-verify"
    return {
        "`download`, already cached": [*GPT2PORT, "download", release],
        "`inspect`": [*GPT2PORT, "inspect", source],
        "`convert`": build_convert_command(source, output, "--format", "safetensors"),
        "`convert --no-verify`": build_convert_command(source, output, "--format", "safetensors", no_verify),
        "`convert --no-verify` of an adapter": build_convert_command(adapter, output, "--to", "hf", no_verify),
        "`convert --optimizer --no-verify`": build_convert_command(
            hf, output, "--optimizer", "--to", "hf", "--format", "dcp", no_verify
        ),
        "`convert --to onnx --no-verify`": build_convert_command(source, output, "--to", "onnx", no_verify),
        "`convert --dtype q4 --calibrate none --no-verify`": build_convert_command(
            source, output, "--to", "gguf", "--dtype", "q4", "--calibrate", "none", no_verify
        ),
        CALIBRATION_ROW: build_convert_command(source, output, "--to", "gguf", "--dtype", "q4", no_verify),
        "`verify`": [*GPT2PORT, "verify", copy],
        "`diff`": [*GPT2PORT, "diff", source, copy],
        "`eval`": [*GPT2PORT, "eval", source],
        "`generate`": [*GPT2PORT, "generate", source, "I am"],
        "`doctor`": [*GPT2PORT, "doctor", f"{factory}:build", source],
        "`mappings infer`": [*GPT2PORT, "mappings", "infer", f"{factory}:build"],
        "`mappings list`": [*GPT2PORT, "mappings", "list"],
        "`mappings show`": [*GPT2PORT, "mappings", "show", "hf"],
    }


def build_library_commands(source, release, copy, factory, output):
    build = f"import runpy; model = runpy.run_path('{factory}')['build']()"
    calls = {
        "`download`, already cached": f"gpt2port.download('{release}')",
        "`inspect`": "gpt2port.inspect(source)",
        "`convert`": f"gpt2port.convert(source, '{output}', format='safetensors')",
        "`verify`": f"gpt2port.verify('{copy}')",
        "`diff`": f"gpt2port.diff(source, '{copy}')",
        "`evaluate`": "gpt2port.evaluate(source)",
        "`load_tokenizer`": "gpt2port.load_tokenizer(source)",
        "`state_dict`": "gpt2port.state_dict(source)",
        "`load`": "gpt2port.load(source)",
        "`load`, then `generate`": "gpt2port.generate(gpt2port.load(source), [[40, 716]], 25)",
        "`load`, then `save`": f"gpt2port.save(gpt2port.load(source), '{output}', format='safetensors')",
        "building the book's class": build,
        "that, then `load_into`": f"{build}; gpt2port.load_into(model, source)",
        "that, then `infer`": f"{build}; gpt2port.infer(model)",
        "that, then `doctor`": f"{build}; gpt2port.doctor(model, source)",
    }
    return {name: build_python_command(f"import gpt2port; source = '{source}'; {code}") for name, code in calls.items()}


def measure_model(model, work_directory):
    """Return the table cells of the CLI commands and of the library functions."""
    source, release = (work_directory / "tiny", "124M") if model == "tiny" else (model, model)
    if model == "tiny":
        measure_command(build_python_command(MAKE_TINY.format(directory=source)))
    copy, hf = (
        prepare_model(source, work_directory / "copy.safetensors"),
        prepare_model(source, work_directory / "hf", "--to", "hf"),
    )
    adapter, factory, output = work_directory / "adapter", work_directory / "factory.py", work_directory / "out"
    measure_command(build_python_command(MAKE_ADAPTER.format(base=hf, adapter=adapter)))
    measure_command(build_python_command(ADD_OPTIMIZER.format(directory=hf)))
    factory.write_text(FACTORY.format(source=source))

    def format_cells(name, command):
        if name == CALIBRATION_ROW and model != "tiny":
            return "not run", ""
        remove_paths(output)
        os.sync()
        return measure_command(command).format_cells()

    tables = [
        build_cli_commands(source, release, copy, hf, adapter, factory, output),
        build_library_commands(source, release, copy, factory, output),
    ]
    return [{name: format_cells(name, command) for name, command in table.items()} for table in tables]


def main(models):
    results = []
    for model in models:
        with create_scratch_directory() as work_directory:
            results.append(measure_model(model, work_directory))
    titles = [f"{model}: {figure}" for model in models for figure in ("time", "peak memory")]
    for kind, columns in zip(["command", "function"], zip(*results, strict=True), strict=True):
        print_table_header(kind, *titles)
        for name in columns[0]:
            print_row(name, *(cell for column in columns for cell in column[name]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["tiny", "124M"])
    main(**vars(parser.parse_args()))
