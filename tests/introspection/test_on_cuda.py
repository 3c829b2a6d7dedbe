"""The functions that take a user's model, on a model that is on a CUDA device. They skip where there is none."""

import contextlib
import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import classes
import gpt2port
import peers
from assertions import expect_error
from models import randomize_parameters
from training import NO_DROPOUT, STEPS, assert_same_losses, create_single_group_optimizer, train_steps

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def source(tiny):
    return tiny.save_hf("source")


@contextlib.contextmanager
def enable_tf32():
    before, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, "tf32"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


SETTINGS = {
    "plain": contextlib.nullcontext,
    "TF32": enable_tf32,
    "autocast": lambda: torch.autocast("cuda"),
    "default device": lambda: torch.device("cuda"),
}


class OnlyOnCuda(classes.Fused):
    """Like many first models, it hard-codes its device in `forward`."""

    def positions(self, length):
        return self.position(torch.arange(length, device="cuda"))


def assert_computes_tiny(model, tiny, device="cuda"):
    actual = classes.compute_logits(model, tiny.ids.to(device)).cpu()
    torch.testing.assert_close(actual, torch.from_numpy(tiny.logits), atol=2e-4, rtol=0)


def load_with_transformers(path):
    return peers.require_module("transformers").AutoModelForCausalLM.from_pretrained(path)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize(
    "model_class", [classes.Textbook, classes.HeadAxis, classes.Raw, OnlyOnCuda, "build_book_model", "build_hf_model"]
)
def test_a_class_is_loaded_diagnosed_scored_and_saved(tiny, source, model_class, setting):
    model = randomize_parameters(
        getattr(tiny, model_class)() if isinstance(model_class, str) else model_class(tiny), seed=5
    ).cuda()
    ids, random_state = tiny.ids[0].tolist(), torch.cuda.get_rng_state()
    with SETTINGS[setting]():
        gpt2port.load_into(model, source)
        diagnosis = gpt2port.doctor(model, source)
        evaluation = gpt2port.evaluate(model, ids, against=source, context_size=tiny.n_ctx)
        assert gpt2port.save(model, "out", to="hf").verified
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert_computes_tiny(model, tiny)
    assert_computes_tiny(load_with_transformers("out"), tiny, "cpu")
    assert evaluation.kl < 1e-6 and evaluation.top1 == 1
    assert diagnosis.ok or (model_class is OnlyOnCuda and diagnosis.code == "device_error"), diagnosis


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision(tiny, source, dtype):
    model = tiny.build_book_model().to("cuda", dtype)
    gpt2port.load_into(model, source)
    assert gpt2port.doctor(model, source).ok and gpt2port.save(model, "out", to="hf").verified
    expected = tiny.build_hf_model().to(dtype).state_dict()
    torch.testing.assert_close(load_with_transformers("out").to(dtype).state_dict(), expected, atol=0, rtol=0)


def test_doctor_finds_faults_and_a_device_that_disagrees(tiny, source):
    assert gpt2port.doctor(classes.Textbook(tiny, "no mask").cuda(), source).code == "no_causal_mask"
    assert gpt2port.doctor(classes.Textbook(tiny, "dropout").cuda(), source).code == "dropout_in_eval_mode"
    assert gpt2port.doctor(classes.Textbook(tiny, "device"), source, device="cuda").code == "device_mismatch"
    assert gpt2port.doctor(classes.Builtin(tiny), source, device="cuda").code == "device_error"


def test_sources_open_on_the_device(tiny, source):
    assert_computes_tiny(gpt2port.load(source, "cuda"), tiny)
    book = tiny.build_book_model()
    book.load_state_dict(gpt2port.state_dict(source, device="cuda"), assign=True)
    assert_computes_tiny(book, tiny)
    with torch.device("meta"):
        empty = peers.require_book_module().GPTModel(tiny.cfg)
    gpt2port.load_into(empty, source, device="cuda")
    assert_computes_tiny(empty, tiny)
    ids = tiny.ids[0].tolist()
    assert gpt2port.evaluate(source, ids, device="cuda").perplexity == pytest.approx(
        tiny.build_hf_model()(tiny.ids, labels=tiny.ids).loss.exp().item(), rel=1e-4
    )
    with expect_error("invalid_option", "cuda:99"):
        gpt2port.load(source, "cuda:99")


@pytest.mark.parametrize("use_zipfile", [True, False])
def test_a_state_dict_that_was_saved_from_the_device_converts(tiny, use_zipfile):
    torch.save(tiny.build_hf_model().cuda().state_dict(), "run.pth", _use_new_zipfile_serialization=use_zipfile)
    gpt2port.convert("run.pth", "out", to="hf", n_head=tiny.n_head, from_layout="hf")
    assert_computes_tiny(load_with_transformers("out"), tiny, "cpu")


@pytest.mark.parametrize("settings", [{}, {"fused": True}, {"capturable": True}])
def test_a_run_moves_with_its_optimizer(tiny, settings):
    model = tiny.build_hf_model(**NO_DROPOUT).cuda()
    optimizer = create_single_group_optimizer(model, **settings)
    train_steps(model, optimizer)
    gpt2port.save(model, "run", to="hf", optimizer=optimizer)
    target_model = classes.PerHead(tiny).cuda()
    target_optimizer = create_single_group_optimizer(target_model, **settings)
    gpt2port.load_into(target_model, "run", optimizer=target_optimizer)
    assert_same_losses(train_steps(target_model, target_optimizer, STEPS), train_steps(model, optimizer, STEPS))


def test_an_adapter_is_merged(tiny):
    peft = peers.require_module("peft")
    config = peft.LoraConfig(fan_in_fan_out=True, target_modules=["c_attn"], init_lora_weights=False)
    model = peft.get_peft_model(tiny.build_hf_model(), config).cuda()
    assert gpt2port.save(model, "out", to="hf").verified
    classes.assert_logits_close(
        load_with_transformers("out"), tiny.ids, classes.compute_logits(model, tiny.ids.cuda()).cpu()
    )


@pytest.mark.parametrize("wrap", [torch.nn.parallel.DistributedDataParallel, fully_shard])
def test_a_distributed_model_with_nccl(tiny, source, wrap, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", Path("group").absolute().as_uri(), rank=0, world_size=1)
    try:
        model = wrap(classes.Textbook(tiny).cuda())
        gpt2port.load_into(model, source)
        assert_computes_tiny(model, tiny)
        assert gpt2port.save(model, "out", to="hf").verified
    finally:
        dist.destroy_process_group()
    assert_computes_tiny(load_with_transformers("out"), tiny, "cpu")


def test_generate_runs_any_module(tiny):
    model = tiny.build_hf_model()
    expected = gpt2port.generate(model, [[1, 2], [3]], 20, top_k=5, seed=0)
    actual = gpt2port.generate(copy.deepcopy(model).cuda(), [[1, 2], [3]], 20, top_k=5, seed=0)
    assert actual.is_cuda and actual.tolist() == expected.tolist()
