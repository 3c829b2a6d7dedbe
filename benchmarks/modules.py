"""Loading a model and training it, versus transformers."""

from processes import (
    build_parser,
    build_python_command,
    compare_commands,
    create_scratch_directory,
    prepare_model,
    print_results,
)

# For each library: the code that loads the model, and the code that gives its logits.
LIBRARIES = {
    "`gpt2port.load`": ("import gpt2port; model = gpt2port.load('{size}')", "model(inputs)"),
    "transformers' `from_pretrained`": (
        "import transformers; model = transformers.GPT2LMHeadModel.from_pretrained('{directory}')",
        "model(inputs, use_cache=False).logits",
    ),
}
RUN = """
{load}
import torch
inputs = torch.arange(16)[None]
with torch.no_grad():
    {logits}
"""
TRAIN = """
{load}
import torch
ids = torch.randint(50257, (2, 129), generator=torch.Generator().manual_seed(0))
inputs, targets = ids[:, :-1], ids[:, 1:]
optimizer = torch.optim.AdamW(model.train().parameters(), 1e-5, fused=True)
torch.nn.functional.cross_entropy({logits}.flatten(0, 1), targets.flatten()).backward()
optimizer.step()
"""


def main(size, runs):
    with create_scratch_directory() as work_directory:
        directory = prepare_model(size, work_directory / "hf", "--to", "hf")
        for title, program in {"load and run": RUN, "load and train one step": TRAIN}.items():
            commands = {
                name: build_python_command(
                    program.format(load=load.format(size=size, directory=directory), logits=logits)
                )
                for name, (load, logits) in LIBRARIES.items()
            }
            print_results(f"{size}: {title}", compare_commands(commands, runs))


if __name__ == "__main__":
    main(**vars(build_parser(__doc__, "774M").parse_args()))
