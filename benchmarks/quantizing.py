"""gpt2port's quantized files versus llama-quantize's, scored by `llama-perplexity --kl-divergence` against float32."""

import argparse
import os
import re
import subprocess
from pathlib import Path

from processes import (
    build_convert_command,
    create_scratch_directory,
    measure_command,
    prepare_model,
    print_row,
    print_table_header,
    remove_paths,
)

CONTEXT_LENGTH = 512
CALIBRATION_TOKENS = 8192  # as many as gpt2port calibrates on
LLAMA_OPTIONS = ["-c", CONTEXT_LENGTH, "-b", CONTEXT_LENGTH, "-t", os.cpu_count()]


def run_llama_perplexity(model, logits, chunks, *options):
    command = ["llama-perplexity", "-m", model, "--kl-divergence-base", logits, "--chunks", chunks, "--no-warmup"]
    process = subprocess.run(
        list(map(str, [*command, *LLAMA_OPTIONS, *options])), capture_output=True, text=True, check=True
    )
    return process.stdout + process.stderr


def measure_quality(model, logits, chunks):
    log = run_llama_perplexity(model, logits, chunks, "--kl-divergence")
    kl, top = (float(re.search(rf"{label}:\s*(\S+)", log)[1]) for label in (r"Mean\s+KLD", "Same top p"))
    return f"{kl:.5f}", f"{top:.1f}%"


def build_quantize_commands(float32_model, calibration, output):
    """Map each quantization method to the commands that produce `output`."""
    imatrix = output.with_name("imatrix.gguf")
    convert_command = build_convert_command(float32_model, output, "--no-verify", "--dtype")
    # IQ4_XS with a Q8_0 embedding is a mix of about the size of q4.
    imatrix_commands = [
        [
            "llama-imatrix",
            "-m",
            float32_model,
            "-f",
            calibration,
            "-o",
            imatrix,
            "--chunks",
            CALIBRATION_TOKENS // CONTEXT_LENGTH,
            *LLAMA_OPTIONS,
        ],
        ["llama-quantize", "--imatrix", imatrix, "--token-embedding-type", "q8_0", float32_model, output, "IQ4_XS"],
    ]
    return {
        "`--dtype q8_0`": [[*convert_command, "q8_0"]],
        "llama-quantize, Q8_0": [["llama-quantize", float32_model, output, "Q8_0"]],
        "`--dtype q4`": [[*convert_command, "q4"]],
        "`--dtype q4 --calibrate FILE`": [[*convert_command, "q4", "--calibrate", calibration]],
        "`--dtype q4 --calibrate none`": [[*convert_command, "q4", "--calibrate", "none"]],
        "llama-quantize, Q4_K_M": [["llama-quantize", float32_model, output, "Q4_K_M"]],
        "llama-imatrix, then IQ4_XS with a Q8_0 embedding": imatrix_commands,
    }


def main(size, calibrate, texts, chunks):
    with create_scratch_directory() as work_directory:
        float32_model, output = prepare_model(size, work_directory / "float32.gguf"), work_directory / "out.gguf"
        logits = [work_directory / f"{index}.logits" for index in range(len(texts))]
        for text, path in zip(texts, logits, strict=True):
            run_llama_perplexity(float32_model, path, chunks, "-f", text)

        titles = [f"{text.stem}: {figure}" for text in texts for figure in ("KL", "same top token")]
        print_table_header(size, "size", *titles, "time", "peak memory")
        for name, commands in build_quantize_commands(float32_model, calibrate, output).items():
            remove_paths(output)
            results = [measure_command(command) for command in commands]
            seconds, mebibytes = sum(result.seconds for result in results), max(result.mebibytes for result in results)
            scores = [figure for path in logits for figure in measure_quality(output, path, chunks)]
            print_row(
                name, f"{output.stat().st_size / 1e6:.1f} MB", *scores, f"{seconds:.0f} s", f"{mebibytes:,.0f} MiB"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="to score on; none may be the text to calibrate on")
    parser.add_argument("--calibrate", required=True, type=Path)
    parser.add_argument("--size", default="124M")
    parser.add_argument("--chunks", type=int, default=3, help=f"of {CONTEXT_LENGTH} tokens, from each text")
    main(**vars(parser.parse_args()))
