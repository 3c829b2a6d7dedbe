"""Moving a training run with Adam's state, versus a plain copy and versus torch's own `dcp_to_torch_save`."""

import json

from processes import (
    build_convert_command,
    build_copy_command,
    build_parser,
    build_python_command,
    compare_commands,
    create_scratch_directory,
    measure_command,
    prepare_model,
    print_results,
)

# Random Adam moments replace real ones. torch writes the files, as in a training script.
ADD_OPTIMIZER = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("{directory}")
model.config.save_pretrained("{directory}")  # with the dropout rates, as a Trainer saves it
groups = [dict(params=[(name, p) for name, p in model.named_parameters() if p.dim() == axes]) for axes in (2, 1)]
optimizer = torch.optim.AdamW(groups)
for p in model.parameters():
    optimizer.state[p] = dict(step=torch.tensor(9.0), exp_avg=torch.rand_like(p), exp_avg_sq=torch.rand_like(p))
torch.save(optimizer.state_dict(), "{directory}/optimizer.pt")
"""
SAVE_DISTRIBUTED = """
from torch.distributed import checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
weights, state = get_state_dict(model, optimizer)
checkpoint.save(dict(model=weights, optimizer=state), checkpoint_id="{dcp}", no_dist=True)
"""
CONSOLIDATE = """
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save("{dcp}", "{output}")
"""


def main(size, runs):
    with create_scratch_directory() as work_directory:
        trainer = prepare_model(size, work_directory / "trainer", "--to", "hf", "--activation", "exact")
        dcp, output = work_directory / "dcp", work_directory / "out"
        measure_command(
            build_python_command(ADD_OPTIMIZER.format(directory=trainer) + SAVE_DISTRIBUTED.format(dcp=dcp))
        )
        nanogpt = prepare_model(trainer, work_directory / "nanogpt", "--optimizer", "--to", "nanogpt")
        n_head = json.loads((trainer / "config.json").read_text())["n_head"]

        def build_run_conversion(source, *options):
            return build_convert_command(source, output, "--optimizer", "--no-verify", *options)

        commands = {
            "a copy of nanoGPT's `ckpt.pt`": build_copy_command(nanogpt / "ckpt.pt", output),
            "Trainer to nanoGPT": build_run_conversion(trainer, "--to", "nanogpt"),
            "nanoGPT to Trainer": build_run_conversion(nanogpt, "--to", "hf"),
            "Trainer to a distributed checkpoint": build_run_conversion(trainer, "--to", "hf", "--format", "dcp"),
            "a distributed checkpoint to Trainer": build_run_conversion(
                dcp, "--to", "hf", "--n-head", n_head, "--from", "hf", "--dropout", 0
            ),
            "the same to one file, by torch's `dcp_to_torch_save`": build_python_command(
                CONSOLIDATE.format(dcp=dcp, output=output)
            ),
        }
        print_results(size, compare_commands(commands, runs, [output]))


if __name__ == "__main__":
    main(**vars(build_parser(__doc__, "124M").parse_args()))
