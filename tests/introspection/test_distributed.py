"""load_into, doctor and save in two processes on the CPU."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import classes
import gpt2port
import peers
import training
from introspection.test_live_adapters import DISTRIBUTED_BUILDERS, perturb_parameters
from models import TinyGPT2, randomize_parameters

DATA_FILE = "model.ckpt.data-00000-of-00001"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_ddp_and_fsdp2_with_one_download(tiny, real_124m, server):
    tiny.save_hf("source")
    torch.save(torch.from_numpy(tiny.logits), "logits.pth")
    model = randomize_parameters(training.NanoGPT(tiny, bias=False))
    training.train_steps(model, optimizer := training.create_single_group_optimizer(model), max_grad_norm=0.1)
    gpt2port.save(model, "run-without-biases", to="nanogpt", optimizer=optimizer)
    torch.save(training.train_steps(model, optimizer, training.STEPS, max_grad_norm=0.1), "losses.pth")
    server.files |= {f"/124M/{path.name}": path.read_bytes() for path in real_124m.iterdir() if path.is_file()}
    job = Path(__file__).parents[1] / "distributed_job.py"
    subprocess.run([sys.executable, job], env=os.environ | {"GPT2PORT_SOURCE": server.url}, check=True, timeout=600)
    assert len(server.list_get_requests(DATA_FILE)) == 1

    for name, verified in [("ddp", [True, None]), ("fsdp", [True, True])]:
        output = peers.require_module("transformers").AutoModelForCausalLM.from_pretrained(name)
        results = [torch.load(f"{name}{rank}.pth") for rank in range(2)]
        assert [result["verified"] for result in results] == verified
        for result in results:
            classes.assert_logits_close(output, tiny.ids, result["logits"])
            assert abs(result["logits"].numpy() - tiny.logits).max() > 0.01  # it was trained

    for name, build_model in DISTRIBUTED_BUILDERS.items():
        gpt2port.load_into(unwrapped := perturb_parameters(build_model(TinyGPT2(seed=5)), "lora"), "source")
        for wrapper_name in ("ddp", "fsdp"):
            output = gpt2port.load(f"{name}-{wrapper_name}.pth")
            classes.assert_logits_close(output, tiny.ids, classes.compute_logits(unwrapped, tiny.ids), atol=1e-3)
