"""Time whole processes, and print the tables of docs/measurements.md.

It imports nothing large: a child's peak memory starts from its parent's.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).parent
GPT2PORT = [sys.executable, "-m", "gpt2port"]
# Some machines pin an old OpenBLAS kernel, or keep no bytecode. Both slow a program for reasons of their own.
_EXCLUDED_ENV_PREFIXES = ("OPENBLAS_", "PYTHONDONTWRITEBYTECODE")
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith(_EXCLUDED_ENV_PREFIXES)}


@dataclass
class Result:
    seconds: float
    mebibytes: float  # peak resident memory

    def format_cells(self):
        return f"{self.seconds:.2f} s", f"{self.mebibytes:,.0f} MiB"


def build_parser(description, size):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--size", default=size)
    parser.add_argument("--runs", type=int, default=3)
    return parser


def build_python_command(code):
    return [sys.executable, "-c", code]


def build_copy_command(source, output):
    return ["dd", f"if={source}", f"of={output}", "bs=4M", "conv=fsync"]


def build_convert_command(source, output, *options):
    return [*GPT2PORT, "convert", source, "-o", output, *options]


def prepare_model(source, output, *options):
    """Convert `source` to `output` as untimed setup."""
    measure_command(build_convert_command(source, output, *options, "--no-verify", "--force"))
    return output


def download_release(size):
    process = subprocess.run([*GPT2PORT, "download", size], check=True, capture_output=True, text=True)
    return Path(process.stdout.strip())


def remove_paths(*paths):
    for path in map(Path, paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def measure_command(command):
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, env=ENVIRONMENT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode()}")
    return Result(seconds, usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10))


def compare_commands(commands, runs, outputs=()):
    """Return each command's median time and peak memory. Runs are interleaved, so that noise affects all equally."""
    results = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            remove_paths(*outputs)
            os.sync()  # flush the previous run's dirty pages
            results[name].append(measure_command(command))
    remove_paths(*outputs)
    times = {name: [run.seconds for run in all_runs] for name, all_runs in results.items()}
    peaks = {name: max(run.mebibytes for run in all_runs) for name, all_runs in results.items()}
    return {name: Result(statistics.median(times[name]), peaks[name]) for name in commands}


def run_interleaved(candidates, rounds):
    """Call each of `candidates` once per round, and return their results. Odd rounds run in reverse order."""
    results = {name: [] for name in candidates}
    for index in range(rounds):
        for name in list(candidates)[:: -1 if index % 2 else 1]:
            results[name].append(candidates[name]())
    return results


def print_row(*format_cells):
    print("| " + " | ".join(map(str, format_cells)) + " |", flush=True)


def print_table_header(*titles):
    print()
    print_row(*titles)
    print_row(*["---"] * len(titles))


def format_ratio(seconds, baseline_seconds):
    return f"{seconds / baseline_seconds:.1f}\N{MULTIPLICATION SIGN}"


def print_results(title, results):
    """Print `results` as a table, with times also relative to the first row."""
    print_table_header(title, "time", "peak memory", "relative time")
    baseline = next(iter(results.values()))
    for name, result in results.items():
        print_row(name, *result.format_cells(), format_ratio(result.seconds, baseline.seconds))


@contextmanager
def create_scratch_directory():
    """Yield a temporary directory under the working directory, since the system's may be a tmpfs."""
    with tempfile.TemporaryDirectory(prefix="benchmark-", dir=".") as directory:
        yield Path(directory).absolute()
