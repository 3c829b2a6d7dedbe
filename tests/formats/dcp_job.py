"""FSDP2 jobs for test_dcp.py, over loopback. Each line of stdin is a job: ["save" or "load", WORLD_SIZE, DIRECTORY]."""

import copy
import json
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from models import TinyGPT2

TINY = TinyGPT2()


def train_step(model, optimizer):
    loss = model(TINY.ids, labels=TINY.ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def save_checkpoints(model, optimizer, mesh):
    train_step(model, optimizer)
    weights, state = get_state_dict(model, optimizer)
    writer = dcp.FileSystemWriter("nested", thread_count=2)
    dcp.save({"app": {"model": weights, "optim": state}, "step": 1}, storage_writer=writer)
    _, flat = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    dcp.save({**weights, "optimizer": flat, "train_state": {"step": torch.tensor(1)}}, checkpoint_id="flat")

    # The calls of accelerate's save_fsdp_model and save_fsdp_optimizer.
    dcp.save({"model": weights}, checkpoint_id="checkpoint-1/pytorch_model_fsdp_0")
    dcp.save({"optimizer": state}, checkpoint_id="checkpoint-1/optimizer_0")

    weights, state = get_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
    placements = [Shard(-1), Replicate(), Shard(0)]
    mixed = {name: distribute_tensor(weights[name], mesh, [placements[i % 3]]) for i, name in enumerate(weights)}
    one_row = distribute_tensor(torch.ones(1, 3), mesh, [Shard(0)])  # the shard of rank 1 is empty
    dcp.save({"model": mixed, "losses": one_row}, checkpoint_id="mixed")
    return copy.deepcopy({"weights": weights, "optimizer": state})


def load_checkpoint(model, optimizer):
    weights, state = get_state_dict(model, optimizer)
    checkpoint = {"model": weights, "optimizer": state}
    dcp.load(checkpoint, checkpoint_id=".")
    set_state_dict(model, optimizer, model_state_dict=checkpoint["model"], optim_state_dict=checkpoint["optimizer"])
    return {}


def run_rank(rank, mode, world_size, directory):
    os.chdir(directory)
    dist.init_process_group("gloo", store=dist.FileStore("rendezvous", world_size), rank=rank, world_size=world_size)
    mesh, model = init_device_mesh("cpu", (world_size,)), TinyGPT2(seed=0 if mode == "save" else 1).build_hf_model()
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2 if mode == "save" else 1.0)
    result = save_checkpoints(model, optimizer, mesh) if mode == "save" else load_checkpoint(model, optimizer)
    result["losses"] = [train_step(model, optimizer) for _ in range(3)]
    if rank == 0:
        torch.save(result, f"{mode}.pth")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    TINY.build_hf_model()  # imports transformers once, for all forked ranks
    start_method = "fork" if sys.platform == "linux" else "spawn"
    for job in map(json.loads, sys.stdin):
        torch.multiprocessing.start_processes(run_rank, job, nprocs=job[1], start_method=start_method)
        print("done", flush=True)
