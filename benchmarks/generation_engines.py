"""gpt2port and its peers behind one interface, `time_job`."""

import dataclasses
import json
import multiprocessing
import os
import re
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gpt2port
from processes import ENVIRONMENT

REPOSITORIES = {"124M": "openai-community/gpt2", "355M": "openai-community/gpt2-medium"}
THREADS = int(os.environ.setdefault("OMP_NUM_THREADS", str(os.cpu_count())))


@dataclasses.dataclass
class Job:
    prompts: list[list[int]]
    new_tokens: int
    top_p: float | None = None
    num_beams: int = 1


class Isolated:
    """An engine in a process of its own: two libraries' thread pools in one process slow each other."""

    engine = None

    def __init__(self, engine_class, *args, **kwargs):
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.process.submit(self._build, engine_class, args, kwargs).result()

    def time_job(self, job):
        return self.process.submit(self._run, job).result()

    @classmethod
    def _build(cls, engine_class, args, kwargs):
        cls.engine = engine_class(*args, **kwargs)

    @classmethod
    def _run(cls, job):
        return cls.engine.time_job(job)


class Library:
    """Timed from the prompts' ids to the new ids. No row may stop early."""

    def time_job(self, job):
        start = time.perf_counter()
        rows = self.generate_ids(job)
        elapsed = time.perf_counter() - start
        if [len(row) for row in rows] != [job.new_tokens] * len(job.prompts):
            raise RuntimeError(f"{type(self).__name__} did not make {job.new_tokens} tokens a row")
        return elapsed


class Gpt2Port(Library):
    def __init__(self, source, device="cpu", dtype="float32", **options):
        self.model = gpt2port.load(source, device, dtype=dtype)
        self.options = options

    def generate_ids(self, job):
        rows = gpt2port.generate(
            self.model, job.prompts, job.new_tokens, top_p=job.top_p, num_beams=job.num_beams, **self.options
        )
        return [row[len(prompt) :][: job.new_tokens] for row, prompt in zip(rows.tolist(), job.prompts, strict=True)]


class Transformers(Library):
    def __init__(self, source, device="cpu", dtype="float32", **options):
        import transformers

        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        model = transformers.GPT2LMHeadModel.from_pretrained(REPOSITORIES.get(source, source), dtype=dtype)
        self.model, self.options = model.to(device).eval(), options
        self.model.generation_config.eos_token_id = None

    def generate_ids(self, job):
        import torch

        length = max(map(len, job.prompts))
        ids = torch.tensor([[-1] * (length - len(prompt)) + prompt for prompt in job.prompts]).to(self.model.device)
        sampling = {"do_sample": True, "top_p": job.top_p, "top_k": 0} if job.top_p else {}
        rows = self.model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=job.new_tokens,
            num_beams=job.num_beams,
            **sampling,
            **self.options,
        )
        return rows[:, length:].tolist()


class CTranslate2(Library):
    def __init__(self, size, directory: Path):
        import ctranslate2

        model_directory = directory / f"{size}-ctranslate2"
        ctranslate2.converters.TransformersConverter(REPOSITORIES[size]).convert(str(model_directory))
        self.generator = ctranslate2.Generator(str(model_directory), compute_type="float32", intra_threads=THREADS)
        self.tokens = json.loads((model_directory / "vocabulary.json").read_text(encoding="utf-8"))

    def generate_ids(self, job):
        sampling = {"sampling_topp": job.top_p, "sampling_topk": 0} if job.top_p else {}
        results = self.generator.generate_batch(
            [[self.tokens[token] for token in prompt] for prompt in job.prompts],
            max_length=job.new_tokens,
            beam_size=job.num_beams,
            include_prompt_in_result=False,
            end_token=[],
            **sampling,
        )
        return [result.sequences_ids[0] for result in results]


class LlamaCpp:
    """Timed by its own llama-batched-bench, which feeds random tokens and so excludes sampling."""

    def __init__(self, size, directory: Path):
        self.file = directory / f"{size}-{type(self).__name__}.gguf"
        gpt2port.convert(size, self.file)

    def time_job(self, job):
        if job.num_beams > 1:
            return None
        options = {
            "--model": self.file,
            "--threads": THREADS,
            "--ctx-size": 1024 * len(job.prompts),
            "-npp": round(statistics.mean(map(len, job.prompts))),
            "-ntg": job.new_tokens - 1,  # the first new token comes with the prompt's pass
            "-npl": len(job.prompts),
            "--output-format": "jsonl",
        }
        output = capture_output(["llama-batched-bench", *(word for option in options.items() for word in option)])
        return float(re.search(r'"t": ([\d.]+)', output)[1])  # not quite JSON: the speed of no tokens is nan


class LlamaCppSampling(LlamaCpp):
    """Timed by its own llama-completion, which does sample. It runs only top-p jobs."""

    def __init__(self, size, directory: Path):
        super().__init__(size, directory)
        self.tokenizer = gpt2port.load_tokenizer(size)

    def time_job(self, job):
        if not job.top_p:
            return None
        command = ["llama-completion", "--model", self.file, "--threads", THREADS, "-no-cnv", "--ignore-eos"]
        command += ["--prompt", self.tokenizer.decode(job.prompts[0]), "-n", job.new_tokens]
        command += ["--top-p", job.top_p, "--top-k", 0, "--min-p", 0, "--temp", 1]
        return float(re.search(r"total time = +([\d.]+) ms", capture_output(command))[1]) / 1000


def capture_output(command):
    process = subprocess.run(list(map(str, command)), capture_output=True, check=True, env=ENVIRONMENT, input=b"")
    return (process.stdout + process.stderr).decode(errors="replace")
