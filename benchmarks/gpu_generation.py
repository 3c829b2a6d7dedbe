"""Decoding speed on a CUDA device, versus transformers.

The model has 124M's shapes and random weights, so needs no download. No optimization on a GPU depends on values.
"""

import argparse
import random

import torch
import transformers

from generation import NEW_TOKENS, print_speeds
from generation_engines import Gpt2Port, Job, Transformers
from processes import create_scratch_directory

CONFIG = transformers.GPT2Config()


class CompiledTransformers(Transformers):
    """With a static cache, transformers compiles its step for each shape. It runs only greedy jobs."""

    def __init__(self, source):
        super().__init__(source, "cuda", cache_implementation="static")
        self.compiled_for = None

    def time_job(self, job):
        if job.top_p or job.num_beams > 1 or job.new_tokens != NEW_TOKENS:
            return None
        if self.compiled_for != len(job.prompts):
            self.compiled_for = len(job.prompts)
            super().time_job(job)
        return super().time_job(job)


def build_jobs(seed):
    rng = random.Random(seed)
    prompts = [rng.choices(range(CONFIG.vocab_size), k=16 - index % 12) for index in range(32)]
    return {
        "greedy": Job(prompts[:1], NEW_TOKENS),
        "top-p 0.9": Job(prompts[:1], NEW_TOKENS, top_p=0.9),
        "batch of 32": Job(prompts, NEW_TOKENS),
        "4 beams": Job(prompts[:1], NEW_TOKENS, num_beams=4),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")

    with create_scratch_directory() as directory:
        transformers.GPT2LMHeadModel(CONFIG).save_pretrained(directory)
        engines = {"gpt2port": Gpt2Port(directory, "cuda")}
        first_call = engines["gpt2port"].time_job(build_jobs(0)["greedy"])
        print(f"On {torch.cuda.get_device_name()}, the first call of the process took {first_call:.2f} s.")
        engines |= {
            "gpt2port, `cuda_graph=True`": Gpt2Port(directory, "cuda", cuda_graph=True),
            "the same in bfloat16": Gpt2Port(directory, "cuda", "bfloat16", cuda_graph=True),
            "transformers": Transformers(directory, "cuda"),
            "transformers, compiled": CompiledTransformers(directory),
        }
        print_speeds(engines, [build_jobs(seed) for seed in range(rounds)])


if __name__ == "__main__":
    main()
