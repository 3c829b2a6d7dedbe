"""Small training runs that follow the conventions of real scripts. A step's batch depends only on its index."""

from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import gpt2port
import peers

ADAM_OPTIONS = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-6}
STEPS = 3  # before the conversion, and again after it
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


class NanoGPT(nn.Module):
    """A GPT-2 with nanoGPT's names and order of parameters, its exact GELU and its tied head."""

    def __init__(self, size, bias=True):
        super().__init__()
        hidden_size, self.head_count = size.n_embd, size.n_head

        def build_linears(**shapes):
            return nn.ModuleDict({name: nn.Linear(*shape, bias=bias) for name, shape in shapes.items()})

        def build_block():
            parts = {"ln_1": nn.LayerNorm(hidden_size, bias=bias)}
            parts["attn"] = build_linears(c_attn=(hidden_size, 3 * hidden_size), c_proj=(hidden_size, hidden_size))
            parts["ln_2"] = nn.LayerNorm(hidden_size, bias=bias)
            parts["mlp"] = build_linears(c_fc=(hidden_size, 4 * hidden_size), c_proj=(4 * hidden_size, hidden_size))
            return nn.ModuleDict(parts)

        parts = {"wte": nn.Embedding(size.n_vocab, hidden_size), "wpe": nn.Embedding(size.n_ctx, hidden_size)}
        parts |= {
            "h": nn.ModuleList(build_block() for _ in range(size.n_layer)),
            "ln_f": nn.LayerNorm(hidden_size, bias=bias),
        }
        self.transformer = nn.ModuleDict(parts)
        self.lm_head = nn.Linear(hidden_size, size.n_vocab, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, ids):
        backbone = self.transformer
        x = backbone.wte(ids) + backbone.wpe.weight[: ids.shape[1]]
        for block in backbone.h:
            q, k, v = block.attn.c_attn(block.ln_1(x)).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
            attention = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + block.attn.c_proj(attention.transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x))))
        return self.lm_head(backbone.ln_f(x))


def create_two_group_optimizer(model, **settings):
    """Return AdamW as nanoGPT and the Trainer build it: only the matrices have weight decay."""
    parameters = list(model.parameters())
    groups = [
        {"params": [parameter for parameter in parameters if parameter.dim() > 1], "weight_decay": 0.3},
        {"params": [parameter for parameter in parameters if parameter.dim() < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, **ADAM_OPTIONS | settings)


def create_single_group_optimizer(model, **settings):
    """Return AdamW as the book builds it."""
    return torch.optim.AdamW(model.parameters(), **ADAM_OPTIONS | {"weight_decay": 0.3} | settings)


def get_batch(step):
    return torch.randint(95, (6, 16), generator=torch.Generator().manual_seed(step))


def compute_loss(model, ids):
    ids = ids.to(next(model.parameters()).device)
    output = model(ids)
    logits = output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def train_steps(model, optimizer, start=0, max_grad_norm=None):
    """Train for STEPS steps, and return their losses."""
    losses = []
    for step in range(start, start + STEPS):
        loss = compute_loss(model, get_batch(step))
        optimizer.zero_grad()
        loss.backward()
        if max_grad_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
        optimizer.step()
        losses.append(loss.item())
    return losses


def assert_same_losses(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected), atol=2e-5, rtol=0)


def save_as_nanogpt(model, optimizer, size, path="ckpt.pt"):
    checkpoint = size.build_nanogpt_checkpoint(bias=model.transformer.ln_f.bias is not None)
    checkpoint["model"] = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save(checkpoint | {"optimizer": optimizer.state_dict(), "iter_num": STEPS}, path)


def build_trainer(model, output_directory, steps, callbacks=None, optimizer=None, **overrides):
    """Return transformers' own Trainer, with the batches above."""
    transformers = peers.require_module("transformers")
    # Each train() runs the garbage collector to free GPU memory, which takes longer than these runs.
    peers.require_module("accelerate.utils.memory").gc = SimpleNamespace(collect=lambda: 0)
    sequences = [ids for step in range(steps) for ids in get_batch(step)]
    rows = [{"input_ids": ids, "labels": F.pad(ids[1:], (1, 0), value=-100)} for ids in sequences]
    options = {"max_steps": steps, "per_device_train_batch_size": 6, "train_sampling_strategy": "sequential"}
    options |= {"learning_rate": ADAM_OPTIONS["lr"], "lr_scheduler_type": "constant", "max_grad_norm": 0.0}
    options |= {"save_steps": STEPS, "logging_steps": 1, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(str(Path(output_directory)), **options | overrides)
    return transformers.Trainer(
        model, arguments, train_dataset=rows, eval_dataset=rows[:2], callbacks=callbacks, optimizers=(optimizer, None)
    )


def run_trainer(model, output_directory, steps, resume=None, **overrides):
    """Return the losses that the Trainer logged."""
    trainer = build_trainer(model, output_directory, steps, **overrides)
    trainer.train(resume_from_checkpoint=resume and gpt2port.prepare_resume(trainer, resume))
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]
