"""save: build a Checkpoint from a user's module (introspection/saving.py), and write it with `convert`."""

from dataclasses import replace
from typing import Unpack

from torch import nn
from torch.optim import Optimizer

from gpt2port.api.convert import convert
from gpt2port.errors import ModuleExecutionError
from gpt2port.introspection.distributed import gather_tensors, run_in_first_process
from gpt2port.introspection.effective_weights import create_effective_view
from gpt2port.introspection.execution import StateDict
from gpt2port.introspection.live_optimizer import OptimizerTensors
from gpt2port.introspection.load_plan import create_live_optimizer
from gpt2port.introspection.saving import build_checkpoint_from_module
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping.names import summarize_names
from gpt2port.options import SaveOptions, Source, public
from gpt2port.verification.report import Conversion


@public
def save(
    model: nn.Module, path: Source, *, optimizer: Optimizer | None = None, **options: Unpack[SaveOptions]
) -> Conversion | None:
    """Write any GPT-2 module to `path` in the layout `to`, with `convert`'s options. `from_layout` is the module's.

    The hyperparameters are measured by running `model`. What GPT-2 lacks is rewritten exactly, or rejected.
    `optimizer` is the module's Adam or AdamW, whose state is then written too.
    Under FSDP2, call this in every process: all get the report.
    Under DDP only process 0 needs to call it: the others get None immediately.
    """
    user_model = UserModel(model)
    if meta_names := [name for name, parameter in user_model.parameters.items() if parameter.is_meta]:
        raise ModuleExecutionError(
            f"{user_model.name}'s {summarize_names(meta_names)} is on the meta device.", "Load its weights first."
        )

    user_model = create_effective_view(user_model)
    live_optimizer = create_live_optimizer(optimizer, user_model)
    optimizer_tensors = live_optimizer.get_tensors() if live_optimizer else {}

    def write_output(weights: StateDict, optimizer_tensors: OptimizerTensors) -> Conversion:
        checkpoint, comparator = build_checkpoint_from_module(user_model, weights, options)
        # The probe ran only the base model, so it misses a wrong merge of the adapters.
        if (options["verify"] and not options["dry_run"]) or comparator.model.adapter_names:
            checkpoint = replace(checkpoint, module_check_detail=comparator.verify_logits())
        if live_optimizer:
            checkpoint = live_optimizer.add_state_to_checkpoint(checkpoint, optimizer_tensors)
        return convert(checkpoint, path, **options)

    if user_model.is_sharded:
        gathered = gather_tensors(user_model.parameters), gather_tensors(optimizer_tensors)
        return run_in_first_process(lambda: write_output(*gathered))
    if user_model.ddp_group and user_model.ddp_group.rank() != 0:
        return None
    return write_output(user_model.parameters, optimizer_tensors)
