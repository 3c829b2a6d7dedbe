"""Decoding speed on the CPU versus transformers, CTranslate2 and llama.cpp, and what bfloat16 changes.

The engines are interleaved within a round, and each ratio is taken within a round, because a shared machine's
memory speed drifts by more than most of the differences. A single sequence has a new prompt each round.
"""

import argparse
import dataclasses
import functools
import statistics

import gpt2port
from generation_engines import (
    REPOSITORIES,
    CTranslate2,
    Gpt2Port,
    Isolated,
    Job,
    LlamaCpp,
    LlamaCppSampling,
    Transformers,
)
from processes import create_scratch_directory, print_row, print_table_header, run_interleaved

PROMPTS = [
    "The harbour closed early that winter, and the fishermen",
    "To replace a bicycle chain, you will need",
    "City council members voted on Tuesday to delay the new tram line after residents complained that",
    "Photosynthesis is",
    "Dear Ms. Okafor,\n\nThank you for your letter of 3 March. I regret to say",
    "def parse_header(line):\n    ",
    "Q: Why does bread go stale faster in the fridge?\nA:",
    "In the second half, the visitors changed their formation and",
]
NEW_TOKENS = 128


def build_jobs(prompts):
    return {
        "greedy": Job(prompts[:1], NEW_TOKENS),
        "top-p 0.9": Job(prompts[:1], NEW_TOKENS, top_p=0.9),
        "batch of 8": Job(prompts, NEW_TOKENS),
        "4 beams": Job(prompts[:1], NEW_TOKENS, num_beams=4),
        "first token after 512": Job([[token for prompt in prompts * 8 for token in prompt][:512]], 1),
    }


def time_engines(engines, jobs):
    """Return each engine's seconds per job, or None for a job that it does not support."""

    def time_next_job(engine, job_iterator):
        return engine.time_job(next(job_iterator))

    for engine in engines.values():
        engine.time_job(dataclasses.replace(jobs[0], new_tokens=2))
    candidates = {name: functools.partial(time_next_job, engine, iter(jobs)) for name, engine in engines.items()}
    return run_interleaved(candidates, len(jobs))


def format_speed(job, seconds, baseline_seconds):
    if None in seconds:
        return ""
    median, tokens = statistics.median(seconds), job.new_tokens * len(job.prompts)
    speed = f"{median * 1000:.0f} ms" if tokens == 1 else f"{tokens / median:,.0f} tokens/s"
    if seconds is baseline_seconds:
        return speed
    relative = statistics.median(
        baseline / candidate for baseline, candidate in zip(baseline_seconds, seconds, strict=True)
    )
    return f"{speed} ({relative:.2f}\N{MULTIPLICATION SIGN})"


def print_speeds(engines, rounds_of_jobs):
    columns = {}
    for case in rounds_of_jobs[0]:
        jobs = [jobs[case] for jobs in rounds_of_jobs]
        seconds = time_engines(engines, jobs)
        columns[case] = [format_speed(jobs[0], times, seconds["gpt2port"]) for times in seconds.values()]
    print_table_header("program", *columns)
    for format_cells in zip(engines, *columns.values(), strict=True):
        print_row(*format_cells)


def print_agreement(size, prompts):
    """Print each bfloat16 engine's top-1 agreement with float32, over all prefixes of sampled text."""
    reference = Gpt2Port(size)
    texts = gpt2port.generate(reference.model, prompts, NEW_TOKENS // 2, top_p=0.9, seed=0).tolist()
    prefixes = [
        text[: len(prompt) + new] for text, prompt in zip(texts, prompts, strict=True) for new in range(NEW_TOKENS // 2)
    ]
    batches = [Job(prefixes[start : start + 16], 1) for start in range(0, len(prefixes), 16)]

    def predict_top_tokens(engine):
        return [token for job in batches for (token,) in engine.generate_ids(job)]

    expected = predict_top_tokens(reference)
    print_table_header("program", f"same top token, of {len(expected)}")
    for name, engine_class in {"gpt2port": Gpt2Port, "transformers": Transformers}.items():
        actual = predict_top_tokens(engine_class(size, dtype="bfloat16"))
        print_row(f"{name}, bfloat16", f"{statistics.mean(a == b for a, b in zip(actual, expected, strict=True)):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", choices=REPOSITORIES, default="124M")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    size = arguments.size

    prompts = gpt2port.load_tokenizer(size).encode_batch(PROMPTS)
    with create_scratch_directory() as directory:
        engines = {
            "gpt2port": Isolated(Gpt2Port, size),
            "gpt2port, `lookahead=False`": Isolated(Gpt2Port, size, lookahead=False),
            "gpt2port, bfloat16": Isolated(Gpt2Port, size, dtype="bfloat16"),
            "llama.cpp, without sampling": LlamaCpp(size, directory),
            "llama.cpp, with sampling": LlamaCppSampling(size, directory),
            "CTranslate2": Isolated(CTranslate2, size, directory),
            "transformers": Isolated(Transformers, size),
        }
        offsets = [index % len(prompts) for index in range(arguments.rounds)]
        print_speeds(engines, [build_jobs(prompts[offset:] + prompts[:offset]) for offset in offsets])
    print_agreement(size, prompts)


if __name__ == "__main__":
    main()
