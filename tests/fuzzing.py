"""Mutate valid files and load them. Only Gpt2PortError may be raised.

The tests make a short run. For a long one: python tests/fuzzing.py COUNT [TARGET...]
"""

import argparse
import contextlib
import random
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass, field
from unittest import mock

import gpt2port
from fuzz_targets import TARGETS


@dataclass
class Outcomes:
    opened_count: int = 0
    rejected_count: int = 0
    crashes: dict[str, str] = field(default_factory=dict)  # the first traceback for each line that raised


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # a mutant may name any repository as its base
@mock.patch("os.fsync", lambda descriptor: None)  # the outputs are discarded
def fuzz_target(target_name, count=None, seed=0):
    """Load `count` mutants of the target's file. The working directory must be empty."""
    target, rng, outcomes = TARGETS[target_name](), random.Random(seed), Outcomes()
    target.load()  # the unmodified file must load, or rejecting its mutants proves nothing
    originals = target.originals or [target.path.read_bytes()]
    for index in range(count or target.default_count):
        mutant = target.mutate(rng.choice(originals), rng)
        target.path.write_bytes(mutant)
        try:
            target.load()
            outcomes.opened_count += 1
        except gpt2port.Gpt2PortError:
            outcomes.rejected_count += 1
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            error.add_note(f"mutant {index} of {target_name}, seed {seed}: {mutant[:1000]!r}")
            line = traceback.format_tb(error.__traceback__)[-1]
            outcomes.crashes.setdefault(line, traceback.format_exc())
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="mutants for each target")
    parser.add_argument("targets", metavar="TARGET", nargs="*", default=list(TARGETS))
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    warnings.simplefilter("ignore")
    crash_count = 0
    for target_name in arguments.targets:
        start = time.perf_counter()
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            outcomes = fuzz_target(target_name, arguments.count, arguments.seed)
        seconds = time.perf_counter() - start
        summary = (
            f"{target_name}: {outcomes.opened_count} opened and {outcomes.rejected_count} rejected in {seconds:.0f} s"
        )
        print(summary, *outcomes.crashes.values(), sep="\n", flush=True)
        crash_count += len(outcomes.crashes)
    sys.exit(1 if crash_count else 0)


if __name__ == "__main__":
    main()
