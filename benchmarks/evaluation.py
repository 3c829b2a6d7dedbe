"""`gpt2port eval` versus transformers and llama-perplexity, on the same tokens of this project's docs."""

import os

from processes import (
    BENCHMARK_DIRECTORY,
    GPT2PORT,
    build_parser,
    build_python_command,
    compare_commands,
    create_scratch_directory,
    measure_command,
    prepare_model,
    print_results,
)

WRITE_TEXT = """
import pathlib, sys, gpt2port
size, docs, count, output = sys.argv[1:]
tokenizer = gpt2port.load_tokenizer(size)
text = "".join(page.read_text("utf-8") for page in sorted(pathlib.Path(docs).glob("*.md")))
ids = tokenizer.encode_ordinary(text.encode("ascii", "ignore").decode())
pathlib.Path(output).write_text(tokenizer.decode(ids[: int(count) + 1]))
"""

TRANSFORMERS = """
import math, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
directory, path = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(directory)
ids = AutoTokenizer.from_pretrained(directory)(open(path).read(), return_tensors="pt").input_ids[0]
total = 0
with torch.inference_mode():
    for inputs, targets in zip(ids[:-1].split(1024), ids[1:].split(1024)):
        logits = model(inputs[None], use_cache=False).logits[0]
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
print(math.exp(total / (len(ids) - 1)))
"""


def main(size, runs, tokens):
    with create_scratch_directory() as work_directory:
        directory, gguf = (
            prepare_model(size, work_directory / "hf", "--to", "hf"),
            prepare_model(size, work_directory / "model.gguf"),
        )
        text = work_directory / "text.txt"
        measure_command([*build_python_command(WRITE_TEXT), size, BENCHMARK_DIRECTORY.parent / "docs", tokens, text])
        settings = ["-c", 1024, "-b", 1024, "-t", os.cpu_count(), "-ngl", 0, "--no-warmup", "--no-escape"]
        commands = {
            "`gpt2port eval`": [*GPT2PORT, "eval", directory, "--file", text, "--device", "cpu"],
            "`llama-perplexity`": ["llama-perplexity", "-m", gguf, "-f", text, *settings],
            "transformers": [*build_python_command(TRANSFORMERS), directory, text],
        }
        print_results(f"{size}, {tokens:,} tokens", compare_commands(commands, runs))


if __name__ == "__main__":
    parser = build_parser(__doc__, "124M")
    parser.add_argument("--tokens", type=int, default=4096, help="llama-perplexity needs at least 2048")
    main(**vars(parser.parse_args()))
