"""Converting versus a script and versus a plain copy, and inspecting a file and a repository on the Hub."""

import json
import statistics
import sys

from processes import (
    BENCHMARK_DIRECTORY,
    GPT2PORT,
    build_convert_command,
    build_copy_command,
    build_parser,
    build_python_command,
    compare_commands,
    create_scratch_directory,
    download_release,
    format_ratio,
    measure_command,
    prepare_model,
    print_results,
    print_row,
    print_table_header,
    remove_paths,
)

REPOSITORIES = {"124M": "gpt2", "355M": "gpt2-medium", "774M": "gpt2-large"}
SAVE_WITH_TORCH = "import gpt2port, torch; torch.save(gpt2port.state_dict('{size}'), '{path}')"

# Runs the CLI, and counts the bytes read from its TLS sockets.
COUNT_RECEIVED_BYTES = """
import atexit, pathlib, runpy, ssl
counts, read = [], ssl.SSLSocket.read

def counting_read(*arguments):
    result = read(*arguments)
    counts.append(result if isinstance(result, int) else len(result))
    return result

ssl.SSLSocket.read = counting_read
atexit.register(lambda: pathlib.Path('{log}').write_text(str(sum(counts))))
runpy.run_module("gpt2port", run_name="__main__")
"""


def find_largest_file(path):
    return max(path.iterdir(), key=lambda file: file.stat().st_size) if path.is_dir() else path


def benchmark_against_script(size, runs, work_directory):
    output = work_directory / "out.pth"
    commands = {
        "`gpt2port convert --no-verify`": build_convert_command(size, output, "--no-verify"),
        "`gpt2port convert`": build_convert_command(size, output),
        "TensorFlow and the book's code": [
            sys.executable,
            BENCHMARK_DIRECTORY / "by_hand.py",
            download_release(size),
            output,
        ],
    }
    print_results(f"{size} to a `.pth`", compare_commands(commands, runs, [output]))


def benchmark_against_copy(size, pth, runs, work_directory):
    release, hf, output = (
        download_release(size),
        prepare_model(size, work_directory / "hf", "--to", "hf"),
        work_directory / "out",
    )
    n_head = json.loads((hf / "config.json").read_text())["n_head"]
    pth_arguments = (pth, "--format", "safetensors")
    conversions = {
        "OpenAI's checkpoint to a `.pth`": (release, "--format", "pth"),
        "OpenAI's checkpoint to transformers": (release, "--to", "hf"),
        "a `.pth` from `torch.save` to safetensors": (*pth_arguments, "--n-head", n_head, "--from", "gptmodel"),
        "the same without `--from`": (*pth_arguments, "--n-head", n_head),
        "the same without `--from` and `--n-head`": pth_arguments,
        "transformers to nanoGPT": (hf, "--to", "nanogpt", "--activation", "exact"),
        "transformers to GGUF": (hf, "--to", "gguf"),
        "transformers to OpenAI's checkpoint": (hf, "--to", "openai"),
    }
    print_table_header(
        f"{size}, with `--no-verify`", "time", "peak memory", "a copy of the source", "relative to the copy"
    )
    for name, (source, *options) in conversions.items():
        commands = {
            "copy": build_copy_command(find_largest_file(source), output),
            "conversion": build_convert_command(source, f"{output}/", *options, "--no-verify"),
        }
        copy, conversion = compare_commands(commands, runs, [output]).values()
        print_row(
            name, *conversion.format_cells(), f"{copy.seconds:.2f} s", format_ratio(conversion.seconds, copy.seconds)
        )


def benchmark_startup(size, pth, runs):
    commands = {
        '`python -c "import numpy"`': build_python_command("import numpy"),
        "`gpt2port --help`": [*GPT2PORT, "--help"],
        "`inspect` of OpenAI's checkpoint": [*GPT2PORT, "inspect", size],
        "`inspect` of a `.pth` from `torch.save`": [*GPT2PORT, "inspect", pth],
        "`convert --dry-run` of OpenAI's checkpoint": [*GPT2PORT, "convert", size, "--dry-run"],
    }
    print_results(size, compare_commands(commands, runs))


def benchmark_hub_access(size, runs, work_directory):
    source, cache, log = (
        f"hf://openai-community/{REPOSITORIES[size]}",
        work_directory / "cache",
        work_directory / "received",
    )
    # Xet would download outside Python, where no bytes are counted.
    environment = [f"HF_HUB_CACHE={cache}/hub", f"GPT2PORT_HOME={cache}/home", "HF_HUB_DISABLE_XET=1"]
    command = ["env", *environment, *build_python_command(COUNT_RECEIVED_BYTES.format(log=log))]
    weights_bytes = find_largest_file(download_release(size)).stat().st_size
    print_table_header(f"`{source}`", "time", "downloaded", "size of the weights")
    for arguments in (["inspect"], ["convert", "--dry-run"]):
        times = []
        for _ in range(runs):
            remove_paths(cache)
            times.append(measure_command([*command, *arguments, source]).seconds)
        sizes = [f"{count / 1e6:,.2f} MB" for count in (int(log.read_text()), weights_bytes)]
        print_row(f"`{' '.join(arguments)}`", f"{statistics.median(times):.2f} s", *sizes)


def main(size, runs):
    with create_scratch_directory() as work_directory:
        benchmark_against_script("124M", runs, work_directory)
        pth = work_directory / "saved.pth"
        measure_command(build_python_command(SAVE_WITH_TORCH.format(size=size, path=pth)))
        benchmark_against_copy(size, pth, 2 * runs - 1, work_directory)
        benchmark_startup(size, pth, 3 * runs)
        benchmark_hub_access(size, runs, work_directory)


if __name__ == "__main__":
    main(**vars(build_parser(__doc__, "355M").parse_args()))
