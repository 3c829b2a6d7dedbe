"""Merging a LoRA adapter into a directory for transformers, versus PEFT's load, merge and save."""

from processes import (
    build_convert_command,
    build_parser,
    build_python_command,
    compare_commands,
    create_scratch_directory,
    measure_command,
    prepare_model,
    print_results,
)

MAKE_ADAPTER = """
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained("{base}")
model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
for name, parameter in model.named_parameters():
    if "lora_B" in name:
        parameter.data.normal_(std=0.01)
model.save_pretrained("{adapter}")
"""

MERGE = """
import peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained("{base}")
peft.PeftModel.from_pretrained(base, "{adapter}").merge_and_unload().save_pretrained("{output}")
"""


def main(size, runs):
    with create_scratch_directory() as work_directory:
        base, adapter, output = (
            prepare_model(size, work_directory / "base", "--to", "hf"),
            work_directory / "adapter",
            work_directory / "out",
        )
        measure_command(build_python_command(MAKE_ADAPTER.format(base=base, adapter=adapter)))
        commands = {
            "`gpt2port convert --no-verify`": build_convert_command(adapter, output, "--to", "hf", "--no-verify"),
            "`gpt2port convert`": build_convert_command(adapter, output, "--to", "hf"),
            "PEFT's `merge_and_unload`": build_python_command(MERGE.format(base=base, adapter=adapter, output=output)),
        }
        print_results(size, compare_commands(commands, runs, [output]))


if __name__ == "__main__":
    main(**vars(build_parser(__doc__, "355M").parse_args()))
