"""Decoding on a GPU matches the CPU. A test is skipped if its device is unavailable."""

import copy
import functools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gpt2port
import models
import peers
from assertions import expect_error
from commands import run_cli
from gpt2port.cli.flags import get_default_device
from gpt2port.runtime.decoders import CachedDecoder
from gpt2port.runtime.generation import complete
from gpt2port.runtime.graph_decoder import GraphDecoder
from gpt2port.runtime.kernels import Kernels

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an MPS device")
on_each_backend = pytest.mark.parametrize(
    ("device", "graph"),
    [
        pytest.param("cuda", False, marks=cuda),
        pytest.param("cuda", True, marks=cuda),
        pytest.param("mps", False, marks=mps),
    ],
)
LONG = models.TinyGPT2(n_ctx=700)
STRATEGIES = [
    {},
    {"num_beams": 3, "num_samples": 2},
    {"top_k": 10, "top_p": 0.9},
    {"temperature": 0.9, "num_samples": 3},
    {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2},
]


def build_model(size, **changes):
    return models.randomize_parameters(gpt2port.GPTModel(size.cfg | changes))


def assert_same_rows(actual, expected, atol=2e-4):
    assert [row.ids for row in actual] == [row.ids for row in expected]
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert actual_row.logprobs == pytest.approx(expected_row.logprobs, abs=atol)


def assert_logprobs_match(model, prompt, row, atol=2e-4):
    ids = torch.tensor([prompt + row.ids], device=model.tok_emb.weight.device)
    logprobs = model(ids)[0, len(prompt) - 1 : -1].float().log_softmax(-1)
    assert row.logprobs == pytest.approx(logprobs[range(len(row.ids)), row.ids].tolist(), abs=atol)


@pytest.fixture
def replays(monkeypatch):
    """A list with one entry per CUDA graph replay."""
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(1) or replay(graph))
    return calls


@on_each_backend
@pytest.mark.parametrize("prompts", [[[40, 716]], [[40, 716], [6109, 3626, 6100, 345], [464]]])
def test_124m_greedy_ids_match_the_cpu(real_124m, device, graph, prompts):
    expected = complete(gpt2port.load(real_124m), prompts, 300)
    actual = complete(gpt2port.load(real_124m, device), prompts, 300, cuda_graph=graph)
    assert_same_rows(actual, expected, atol=1e-3)


@on_each_backend
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_124m_in_half_precision_is_close_to_float32(real_124m, device, graph, dtype):
    prompts = [[40, 716], [6109, 3626, 6100, 345], [464]]
    actual = complete(gpt2port.load(real_124m, device, dtype=dtype), prompts, 60, top_p=0.9, seed=0, cuda_graph=graph)
    reference = gpt2port.load(real_124m)
    for prompt, row in zip(prompts, actual, strict=True):
        logprobs = reference(torch.tensor([prompt + row.ids]))[0, len(prompt) - 1 : -1].log_softmax(-1)
        errors = logprobs[range(60), row.ids] - torch.tensor(row.logprobs)
        assert errors.abs().mean() < {"float16": 0.01, "bfloat16": 0.15}[dtype]


@on_each_backend
@pytest.mark.parametrize("seed", range(20))
def test_rows_that_finish_or_exceed_the_context_match_the_cpu(tiny, device, graph, seed):
    rng, model = random.Random(seed), build_model(tiny)
    prompts = [rng.choices(range(101), k=rng.randint(1, 18)) for _ in range(rng.choice([1, 2, 7]))]
    options = STRATEGIES[seed % 5] | {"seed": seed, "eos_id": rng.sample(range(101), 4)}
    expected = complete(model, prompts, 20, **options)
    assert_same_rows(complete(model.to(device), prompts, 20, cuda_graph=graph, **options), expected)


@on_each_backend
def test_long_run_with_rows_finishing_at_different_steps(device, graph):
    model = build_model(LONG)
    prompts = [[index % 101] * (1 + index % 9) for index in range(150)]
    actual = complete(copy.deepcopy(model).to(device), prompts, 600, top_k=0, seed=0, eos_id=7, cuda_graph=graph)
    assert max(len(row.ids) for row in actual) > 300 > min(len(row.ids) for row in actual)
    for prompt, row in zip(prompts, actual, strict=True):
        assert_logprobs_match(model, prompt, row)


@on_each_backend
@pytest.mark.parametrize("changes", [{"qkv_bias": False, "activation": "relu"}, {"activation": "exact"}])
@pytest.mark.parametrize("size", [models.TinyGPT2(), models.TinyGPT2(n_embd=15, n_head=5)])
def test_other_hyperparameters_and_odd_sizes_match_the_cpu(size, changes, device, graph):
    model, prompts = build_model(size, attention_scales=[0.2, 0.1], **changes), [[1], [2, 3, 4]]
    expected = complete(model, prompts, 12)
    assert_same_rows(complete(model.to(device), prompts, 12, cuda_graph=graph), expected)
    assert gpt2port.generate(model.half(), prompts, 2, cuda_graph=graph)[1, 3:].tolist() == expected[1].ids[:2]


@on_each_backend
@pytest.mark.parametrize("options", STRATEGIES)
def test_nan_raises_an_error_and_leaves_the_device_usable(tiny, device, graph, options):
    model = build_model(tiny).to(device)
    expected = gpt2port.generate(model, [[1, 2]], 3, cuda_graph=graph).tolist()
    model.pos_emb.weight.data[6] = torch.nan
    with expect_error("non_finite_value", "NaN"):
        gpt2port.generate(model, [[1, 2]], 10, cuda_graph=graph, **options)
    assert gpt2port.generate(model, [[1, 2]], 3, cuda_graph=graph).tolist() == expected


@cuda
def test_cuda_graph_replays_every_step_including_with_lora(tiny, replays):
    model = build_model(tiny).cuda()
    gpt2port.generate(model, [[1, 2]], 10)
    assert not replays
    gpt2port.generate(model, [[1, 2]], 10, cuda_graph=True)
    assert len(replays) == 9

    peft = peers.require_module("peft")
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["W_query"], init_lora_weights=False), model)
    expected = complete(copy.deepcopy(model).cpu(), [[1, 2]], 10)
    assert_same_rows(complete(model, [[1, 2]], 10, cuda_graph=True), expected)
    assert len(replays) == 18


@cuda
@pytest.mark.parametrize("prompt", [[1], [1, 2]])
@pytest.mark.parametrize("autocast", [False, True])
def test_generating_between_training_steps_uses_new_weights_and_preserves_losses(tiny, autocast, prompt):
    def train_model(with_generation):
        torch.manual_seed(0)
        model = build_model(tiny, drop_rate=0.1).cuda().train()
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
        for _ in range(3):
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                if with_generation:
                    (row,) = complete(model, [prompt], 10, cuda_graph=True)
                    assert_logprobs_match(copy.deepcopy(model).eval(), prompt, row, atol=0.2 if autocast else 2e-4)
                loss = model(tiny.ids.cuda()).logsumexp(-1).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    assert train_model(with_generation=True) == pytest.approx(
        train_model(with_generation=False), abs=1e-2 if autocast else 1e-4
    )


@cuda
def test_repeated_calls_do_not_leak_memory(tiny):
    model, memory_usage = build_model(tiny).cuda(), []
    for _ in range(40):
        gpt2port.generate(model, [[1, 2]], 10, cuda_graph=True)
        memory_usage.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert memory_usage[-1] == memory_usage[3]


@cuda
@pytest.mark.parametrize("graph", [False, True])
def test_threads_generate_concurrently(tiny, graph):
    model = build_model(tiny)
    expected = [gpt2port.generate(model, [[index, 2]], 12).tolist() for index in range(40)]
    model.cuda()
    with ThreadPoolExecutor(4) as executor:
        actual = executor.map(lambda n: gpt2port.generate(model, [[n, 2]], 12, cuda_graph=graph).tolist(), range(40))
        assert list(actual) == expected


@cuda
def test_worker_thread_generates_during_training(tiny):
    model, trained = build_model(tiny), build_model(tiny, drop_rate=0.1).cuda().train()
    expected = gpt2port.generate(model, [[1, 2]], 12).tolist()
    model.cuda()
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(lambda: [gpt2port.generate(model, [[1, 2]], 12).tolist() for _ in range(20)])
        while not future.done():
            trained(tiny.ids.cuda()).sum().backward()
            torch.cuda.synchronize()
    assert future.result() == [expected] * 20


@cuda
def test_callback_may_generate_or_raise(tiny):
    model, inner = build_model(tiny), []
    expected = [complete(model, [[token]], 12) for token in (1, 2)]
    complete_with_graph = functools.partial(complete, model.cuda(), max_new_tokens=12, cuda_graph=True)
    with pytest.raises(ZeroDivisionError):
        complete_with_graph([[1]], on_token=lambda row, token: 1 / 0)
    outer = complete_with_graph([[1]], on_token=lambda row, token: inner.append(complete_with_graph([[2]])))
    assert_same_rows(outer, expected[0])
    assert_same_rows(inner[-1], expected[1])


@cuda
def test_callers_stream_default_device_and_cuda_graph_still_work(tiny):
    model = build_model(tiny)
    expected = complete(model, [[1, 2], [3]], 12, top_k=5, seed=0)
    model.cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), torch.device("cuda"):
        assert_same_rows(complete(model, [[1, 2], [3]], 12, top_k=5, seed=0, cuda_graph=True), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        noise = torch.rand(4, device="cuda")
    graph.replay()
    first = noise.tolist()
    assert_same_rows(complete(model, [[1, 2], [3]], 12, top_k=5, seed=0, cuda_graph=True), expected)
    graph.replay()
    assert noise.tolist() != first


@cuda
def test_cli_defaults_to_cuda(tiny):
    source = tiny.save_character_tokenizer(tiny.save_hf("source"))
    on_cpu, on_default_device = (
        json.loads(run_cli("generate", source, "I am", "--max-new-tokens", 8, "--json", *options).stdout)
        for options in (["--device", "cpu"], [])
    )
    assert on_default_device["device"] == "cuda"
    assert on_default_device["completions"][0]["new_ids"] == on_cpu["completions"][0]["new_ids"]


@pytest.mark.parametrize("decoder_type", [CachedDecoder, GraphDecoder])
def test_step_stays_on_the_models_device_without_host_reads(tiny, decoder_type):
    """The meta device raises on both faults, and is available on every machine."""
    with torch.device("meta"):
        model = gpt2port.GPTModel(tiny.cfg).eval().requires_grad_(False)
    decoder = decoder_type(model, Kernels(), context_size=4, slot_count=3, max_length=8)
    decoder.compute_logits([[1], [1, 2, 3, 4]], None, [[], []])
    logits = decoder.compute_logits([[1, 5], [1, 6], [1, 2, 3, 4, 5]], [0, 0, 1], [[], [], []])
    assert (logits.device.type, logits.shape) == ("meta", (3, tiny.n_vocab))


@pytest.mark.parametrize(("has_cuda", "has_mps", "expected"), [(1, 1, "cuda"), (0, 1, "mps"), (0, 0, "cpu")])
def test_cli_prefers_cuda_then_mps(monkeypatch, has_cuda, has_mps, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert get_default_device() == expected
