"""The distributed job of test_live_optimizer.py. Each rank trains on its shard of every batch."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import GPT2LMHeadModel  # noqa: F401 - the forked workers inherit the import

from gpt2port import convert, load_into, save
from models import TinyGPT2
from training import NO_DROPOUT, STEPS, NanoGPT, compute_loss, create_two_group_optimizer, get_batch

SIZE = TinyGPT2()


def train_steps(model, optimizer, start):
    losses = []
    for step in range(start, start + STEPS):
        loss = compute_loss(model, get_batch(step).chunk(dist.get_world_size())[dist.get_rank()])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total = loss.detach().clone()
        dist.all_reduce(total)
        losses.append(total.item() / dist.get_world_size())
    return losses


def start_run():
    model = SIZE.build_hf_model(activation_function="gelu", **NO_DROPOUT)
    for block in model.transformer.h:
        fully_shard(block)
    optimizer = create_two_group_optimizer(fully_shard(model))
    train_steps(model, optimizer, 0)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id="by-torch")
    assert save(model, "by-save", to="nanogpt", optimizer=optimizer).verified


def convert_run(rank):
    options = {"from_layout": "hf", "n_head": 4, "activation": "exact", "dropout": 0}
    convert("by-torch", "converted", to="nanogpt", format="dcp", optimizer=True, **options)


def resume_run():
    losses = {}
    model = fully_shard(NanoGPT(SIZE))
    optimizer = create_two_group_optimizer(model, lr=1.0)
    weights, state = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": state}, checkpoint_id="converted")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    losses["torch's load"] = train_steps(model, optimizer, STEPS)

    for name, wrap in [("FSDP2", fully_shard), ("DDP", torch.nn.parallel.DistributedDataParallel)]:
        model = wrap(NanoGPT(SIZE))
        optimizer = create_two_group_optimizer(model)
        load_into(model, "by-save", optimizer=optimizer)
        losses[name] = train_steps(model, optimizer, STEPS)
    if dist.get_rank() == 0:
        torch.save(losses, "losses.pth")


def run_worker(rank, process_count, function):
    store_url = Path(f"{function.__name__}.store").absolute().as_uri()
    dist.init_process_group("gloo", store_url, rank=rank, world_size=process_count)
    function()
    dist.barrier()
    os._exit(0)  # gloo's threads may abort a process that shuts down while a model still holds the group


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    start_method = "fork" if sys.platform == "linux" else "spawn"  # a forked worker does not import torch again
    for function, arguments, process_count in [
        (run_worker, (2, start_run), 2),
        (convert_run, (), 1),
        (run_worker, (3, resume_run), 3),
    ]:
        torch.multiprocessing.start_processes(function, arguments, process_count, start_method=start_method)
