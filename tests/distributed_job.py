"""The job of two processes for introspection/test_distributed.py."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

import classes
import gpt2port
import training
from assertions import expect_error
from introspection.test_live_adapters import DISTRIBUTED_BUILDERS, perturb_parameters
from models import TinyGPT2

tiny = TinyGPT2()


def shard_model(model, blocks):
    for block in blocks:
        fully_shard(block)
    return fully_shard(model)


def train_step(model, optimizer):
    model.train()(tiny.ids.roll(dist.get_rank())).logsumexp(-1).mean().backward()
    optimizer.step()


def save_model_and_logits(model, name):
    report = gpt2port.save(model, name, to="hf")
    torch.save(
        {"verified": report and report.verified, "logits": classes.compute_logits(model, tiny.ids)},
        f"{name}{dist.get_rank()}.pth",
    )


def run_process(rank):
    dist.init_process_group("gloo", Path("group").absolute().as_uri(), rank=rank, world_size=2)
    expected_logits = torch.load("logits.pth")

    # DDP, compiled, with an optimizer that was created before the load.
    model = torch.compile(DistributedDataParallel(classes.Raw(tiny)), backend="eager")
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    gpt2port.load_into(model, "source")
    with torch.compiler.set_stance("force_eager"):
        classes.assert_logits_close(model, tiny.ids, expected_logits)
        train_step(model, optimizer)
        save_model_and_logits(model, "ddp")

    # DDP inside a user's module: a single process can run it.
    model = torch.nn.Sequential(DistributedDataParallel(classes.Textbook(tiny)))
    assert rank or gpt2port.doctor(model, "source").ok

    # FSDP2, with unknown names, after a forward pass. 101 rows do not divide evenly.
    model = classes.Textbook(tiny)
    model = shard_model(model, model.blocks)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    classes.compute_logits(model, tiny.ids)
    gathered = model.token_embedding.weight
    assert gpt2port.doctor(model, "source").ok and gpt2port.infer(model)
    assert gpt2port.save(model, "gathered.pth").verified
    assert model.token_embedding.weight is gathered and not isinstance(gathered, DTensor)  # nothing has resharded it
    gpt2port.load_into(model, "source")
    classes.assert_logits_close(model, tiny.ids, expected_logits)
    model.reshard()
    train_step(model, optimizer)
    save_model_and_logits(model, "fsdp")

    # An error in one process is raised in both, with the same code.
    with expect_error("destination_conflict", "fsdp"):
        gpt2port.save(model, "fsdp", to="hf")
    with expect_error("source_not_found", "absent"):
        gpt2port.load_into(model, "absent" if rank else "source")
    classes.assert_logits_close(model, tiny.ids, torch.load(f"fsdp{rank}.pth")["logits"], atol=0)

    for wrapper_name, wrap_model in [("ddp", DistributedDataParallel), ("fsdp", fully_shard)]:
        # Biases that the run lacks do not count in a clipped gradient norm, until the next load.
        model = wrap_model(training.NanoGPT(tiny))
        optimizer = training.create_single_group_optimizer(model)
        gpt2port.load_into(model, "run-without-biases", optimizer=optimizer)
        losses = training.train_steps(model, optimizer, training.STEPS, max_grad_norm=0.1)
        training.assert_same_losses(losses, torch.load("losses.pth"))
        gpt2port.load_into(model, "source")
        training.train_steps(model, optimizer)
        assert getattr(model, "module", model).transformer.ln_f.bias.grad.norm() > 0

        # LoRA adapters.
        for name, build_model in DISTRIBUTED_BUILDERS.items():
            model = wrap_model(perturb_parameters(build_model(TinyGPT2(seed=5)), "lora"))
            gpt2port.load_into(model, "source")
            gpt2port.save(model, f"{name}-{wrapper_name}.pth")

    # FSDP2 on the meta device, tied.
    with torch.device("meta"):
        model = gpt2port.GPTModel(tiny.cfg | {"tie_head": True})
    model = shard_model(model, model.trf_blocks)
    with expect_error("layout_mismatch", "emb_dim=768"):  # after the download of a release that neither has cached
        gpt2port.load_into(model, "124M")
    gpt2port.load_into(model, "source")
    assert model.out_head.weight is model.tok_emb.weight and len(model.tok_emb.weight.to_local()) == 51 - rank
    classes.assert_logits_close(model, tiny.ids, expected_logits)
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    DISTRIBUTED_BUILDERS["peft"](tiny)  # imports transformers and PEFT once, before the fork
    torch.multiprocessing.start_processes(run_process, nprocs=2, start_method="fork")
