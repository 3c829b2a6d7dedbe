"""gpt2port.generate against the book's loop, model_index has no KV cache."""

import inspect
import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import gpt2port
import models
import peers
from assertions import expect_error
from gpt2port import GPTModel, generate
from gpt2port.runtime import kernels
from gpt2port.runtime.decoders import CachedDecoder
from gpt2port.runtime.generation import complete
from gpt2port.runtime.kv_cache import KVCache

LONG = models.TinyGPT2(n_ctx=160)


def build_model_pair(tiny):
    """Return the bundled model and the book's, with the same weights."""
    book, model = tiny.build_book_model(), GPTModel(tiny.cfg).eval()
    model.load_state_dict(book.state_dict())
    return model, book


def generate_with_book_loop(model, prompt, count, context=16):
    return peers.require_book_module().generate_text_simple(model, torch.tensor([prompt]), count, context)[0].tolist()


def build_random_prompts(rng, count, max_length):
    return [[rng.randrange(101) for _ in range(rng.randint(1, max_length))] for _ in range(count)]


@pytest.fixture
def decoder_calls(monkeypatch):
    """A list with one entry per forward pass of the cached decoder."""
    calls, compute_logits = [], CachedDecoder.compute_logits
    monkeypatch.setattr(CachedDecoder, "compute_logits", lambda *args: calls.append(1) or compute_logits(*args))
    return calls


@pytest.mark.parametrize("seed", range(15))
def test_each_row_matches_the_books_loop(tiny, seed):
    """Rows of different lengths reach EOS or exceed the context at different steps."""
    rng = random.Random(seed)
    model, book = build_model_pair(tiny)
    prompts, count = build_random_prompts(rng, rng.choice([1, 2, 3, 7]), 20), rng.randint(1, 20)
    context = rng.choice([1, 5, 16, 16])
    expected = [generate_with_book_loop(book, prompt, count, context)[len(prompt) :] for prompt in prompts]
    eos_id = rng.choice(rng.choice(expected))
    truncated = [ids[: ids.index(eos_id)] if eos_id in ids else ids for ids in expected]
    for module, options in [(model, {}), (model, {"cuda_graph": True}), (model, {"batch_size": 2}), (book, {})]:
        actual = complete(module, prompts, count, context_size=context, eos_id=eos_id, **options)
        assert [row.ids for row in actual] == truncated
        assert [row.reached_eos for row in actual] == [eos_id in ids for ids in expected]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("row_count", [1, 2, 4, 9])
@pytest.mark.parametrize("max_length", [5, 140])
def test_cached_logits_match_uncached(pack, row_count, max_length):
    model, book = build_model_pair(LONG)
    rng = random.Random(row_count)
    sequences = [[*prompt, 1] for prompt in build_random_prompts(rng, row_count - 1, max_length)] + [[2] * max_length]
    with torch.no_grad():
        decoder, parents = CachedDecoder(model, kernels.Kernels(pack), LONG.n_ctx, row_count, LONG.n_ctx), None
        for step in range(8):
            drafts = [[rng.randrange(3) for _ in range(rng.choice([0, 0, step % 2 * 4]))] for _ in sequences]
            expected = [
                book(torch.tensor([row + draft]))[0, len(row) - 1 :]
                for row, draft in zip(sequences, drafts, strict=True)
            ]
            actual = decoder.compute_logits(sequences, parents, drafts)
            torch.testing.assert_close(actual, torch.cat(expected), atol=2e-4, rtol=0)
            parents = [rng.randrange(len(sequences)) for _ in range(rng.randint(1, row_count))]
            sequences = [[*sequences[parent], rng.randrange(3)] for parent in parents]


@pytest.mark.parametrize("options", [{}, {"pack": False}, {"cuda_graph": True}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize(("kv_head_count", "v_head_dim"), [(2, 6), (1, 10)])
def test_decoding_supports_unequal_q_k_and_v_sizes(kv_head_count, v_head_dim, options, decoder_calls):
    """The reference is the book's class, with each KV head repeated and the narrower heads padded with zeros."""
    head_count, head_dim, book_head_dim = 4, 6, 10
    sizes = models.TinyGPT2(n_ctx=160, n_embd=head_count * book_head_dim)
    model, book = build_model_pair(sizes)

    def expand_heads(tensor, count):
        heads = tensor.unflatten(-1, (count, -1)).repeat_interleave(head_count // count, dim=-2)
        return F.pad(heads, (0, book_head_dim - heads.shape[-1])).flatten(-2)

    shapes = {"W_query": (head_count, head_dim), "W_key": (kv_head_count, head_dim)}
    shapes["W_value"] = (kv_head_count, v_head_dim)
    for block, book_block in zip(model.trf_blocks, book.trf_blocks, strict=True):
        for seed, (name, (count, size)) in enumerate(shapes.items()):
            layer = models.randomize_parameters(torch.nn.Linear(sizes.n_embd, count * size), seed)
            setattr(block.att, name, layer)
            scale = (book_head_dim / head_dim) ** 0.5 if name == "W_query" else 1
            state = {"weight": expand_heads(layer.weight.T, count).T, "bias": expand_heads(layer.bias, count)}
            getattr(book_block.att, name).load_state_dict({key: value * scale for key, value in state.items()})
        block.att.out_proj = models.randomize_parameters(torch.nn.Linear(head_count * v_head_dim, sizes.n_embd))
        state = block.att.out_proj.state_dict()
        book_block.att.out_proj.load_state_dict(state | {"weight": expand_heads(state["weight"], head_count)})

    torch.testing.assert_close(model(sizes.ids), book(sizes.ids), atol=2e-4, rtol=0)
    prompts = [[1], [2, 3], list(range(70))]
    step_count = 12 if options else kernels.MIN_PACKING_STEPS
    actual = complete(model, prompts, step_count, **options)
    assert decoder_calls
    for prompt, row in zip(prompts, actual, strict=True):
        logprobs = book(torch.tensor([prompt + row.ids]))[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert row.logprobs == pytest.approx(logprobs[range(step_count), row.ids].tolist(), abs=2e-4)


@pytest.mark.parametrize("thread_count", [1, 3, 7])
@pytest.mark.parametrize("activation", ["tanh", "exact"])
@pytest.mark.parametrize("is_intel", [False, True])
def test_kernels_match_forward_for_any_thread_count_and_gelu(monkeypatch, is_intel, thread_count, activation):
    monkeypatch.setattr(kernels, "has_mkl_on_intel", lambda: is_intel)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    model = models.randomize_parameters(GPTModel(LONG.cfg | {"activation": activation, "qkv_bias": False}))
    with torch.no_grad():
        for seq_len in (1, 2, 3, 20, 100):
            ids, positions = LONG.ids[:, :seq_len], torch.arange(seq_len)
            for ops in (kernels.Kernels(), kernels.Kernels(pack=True)):
                actual = ops.apply_linear(model.out_head, model.compute_hidden_states(ids, positions, ops))
                torch.testing.assert_close(actual, model(ids), atol=5e-5, rtol=0)


def test_generation_works_without_onednn(tiny, monkeypatch):
    model, book = build_model_pair(tiny)
    monkeypatch.setattr(torch.ops, "mkldnn", SimpleNamespace())
    assert generate(model, [[1, 2]] * 3, 50).tolist() == [generate_with_book_loop(book, [1, 2], 50)] * 3


@pytest.mark.parametrize(("row_count", "count", "options"), [(1, 100, {}), (8, 25, {}), (8, 100, {"pack": False})])
def test_weights_are_packed_only_for_long_batched_runs(monkeypatch, row_count, count, options):
    if not kernels._is_onednn_linear(torch.nn.Linear(1, 1)):
        pytest.skip("this platform never packs")
    model, packed, pack = build_model_pair(LONG)[0], [], kernels.pack_onednn_weight
    monkeypatch.setattr(
        kernels, "pack_onednn_weight", lambda weight, row_count: packed.append(weight) or pack(weight, row_count)
    )
    generate(model, [[1]] * row_count, count, **options)
    assert not packed
    monkeypatch.setattr(kernels, "MAX_PACKED_BYTES", 60_000)
    assert torch.equal(generate(model, [[1]] * 8, 100), generate(model, [[1]] * 8, 100, pack=False))
    assert 0 < sum(weight.nbytes for weight in packed) <= 60_000


@pytest.mark.parametrize("options", [{}, {"temperature": 0.2}, {"temperature": 0.5, "top_k": 2}])
@pytest.mark.parametrize("seed", range(3))
def test_lookahead_saves_passes_and_changes_no_token(options, seed, decoder_calls):
    model, _ = build_model_pair(models.TinyGPT2(seed, n_ctx=64))
    with torch.no_grad():
        model.pos_emb.weight /= 10  # so that the text repeats, as a trained model's does
    prompts = [[4, 5, 6, 7, 4, 5, 6], [8], [9, 9, 9, 9]][: 1 + seed % 3]
    baseline = complete(model, prompts, 70, seed=1, lookahead=False, **options)
    baseline_pass_count = len(decoder_calls)
    speculative = complete(model, prompts, 70, seed=1, **options)
    assert len(decoder_calls) - baseline_pass_count < baseline_pass_count
    assert [row.ids for row in speculative] == [row.ids for row in baseline]
    assert speculative[0].logprobs == pytest.approx(baseline[0].logprobs, abs=1e-4)


def test_logprobs_ignore_sampling_options(tiny):
    model, book = build_model_pair(tiny)
    [actual] = complete(model, [[1, 2]], 10, temperature=2, top_k=30, seed=0)
    logprobs = book(torch.tensor([[1, 2, *actual.ids]]))[0, 1:-1].log_softmax(-1)
    assert actual.logprobs == pytest.approx(logprobs[range(10), actual.ids].tolist(), abs=1e-4)


@pytest.mark.quick
def test_samples_do_not_depend_on_batch_size(tiny):
    model, book = build_model_pair(tiny)
    prompts = build_random_prompts(random.Random(0), 5, 8)
    batched = generate(model, prompts, 12, top_p=0.9, seed=3)
    assert torch.equal(generate(model, prompts, 12, top_p=0.9, seed=3, batch_size=1), batched)
    assert torch.equal(generate(book, prompts, 12, top_p=0.9, seed=3), batched)


@pytest.mark.quick
def test_short_rows_are_padded(tiny):
    model, book = build_model_pair(tiny)
    short, long = generate_with_book_loop(book, [1], 3), generate_with_book_loop(book, [2, 3, 4], 3)
    prompts = [torch.tensor([1]), (2, 3, 4)]
    assert generate(model, prompts, 3).tolist() == [[*short, -1, -1], long]
    assert generate(model, prompts, 3, eos_id=500).tolist() == [[*short, 500, 500], long]
    assert generate(model, prompts, 3, eos_id=500, pad_id=0).tolist() == [[*short, 0, 0], long]
    assert generate(model, [[1]], 3, eos_id=short[1]).tolist() == [[1]]
    assert generate(model, [[1]], 0).tolist() == [[1]]


def test_on_token_receives_each_rows_tokens_in_order(tiny):
    streamed_ids = {0: [], 1: []}
    actual = complete(
        build_model_pair(tiny)[0], [[1, 2, 3], [4]], 5, on_token=lambda row, token: streamed_ids[row].append(token)
    )
    assert list(streamed_ids.values()) == [row.ids for row in actual]


class OutputWrapper(torch.nn.Module):
    def __init__(self, model, wrap):
        super().__init__()
        self.model, self.wrap = model, wrap

    def forward(self, idx):
        return self.wrap(self.model(idx))


@pytest.mark.parametrize(
    "wrap",
    [lambda x: (x[:, -1:], None), lambda x: (x.sum(), x), lambda x: {"logits": x}, lambda x: SimpleNamespace(logits=x)],
)
def test_any_module_that_returns_logits_generates(tiny, wrap):
    book = tiny.build_book_model()
    assert generate(OutputWrapper(book, wrap), [[1, 2]], 20, 16).tolist() == [generate_with_book_loop(book, [1, 2], 20)]


def test_context_size_is_read_from_a_transformers_model(tiny):
    hf = tiny.build_hf_model()
    assert generate(hf, [[1, 2]], 20).tolist() == [
        generate_with_book_loop(OutputWrapper(hf, lambda out: out.logits), [1, 2], 20)
    ]


def add_lora(model):
    peers.require_book_module("appendix_e").replace_linear_with_lora(model, rank=2, alpha=2)
    models.randomize_parameters(model)


class ReversedLogitsModel(GPTModel):
    def forward(self, idx):
        return super().forward(idx).flip(-1)


@pytest.mark.parametrize(
    "modify_model",
    [
        add_lora,
        lambda model: model.trf_blocks.pop(0),
        lambda model: model.register_forward_hook(lambda module, args, y: -y),
        lambda model: model.trf_blocks[0].att.W_value.register_forward_hook(lambda module, args, y: -y),
        lambda model: model.trf_blocks[0].ff.layers.__setitem__(1, torch.nn.Tanh()),
        lambda model: setattr(model, "__class__", ReversedLogitsModel),
        lambda model: model.trf_blocks[1].register_forward_pre_hook(lambda module, args: (-args[0],)),
        lambda model: model.trf_blocks.register_forward_hook(lambda module, args, y: y.cumsum(1)),
        lambda model: model.trf_blocks.__setitem__(1, torch.nn.Identity()),
        lambda model: model.trf_blocks[0].ff.layers.append(torch.nn.Tanh()),
        lambda model: setattr(
            model.trf_blocks[0], "att", torch.nn.Sequential(model.trf_blocks[0].att, torch.nn.Tanh())
        ),
        lambda model: setattr(model, "tok_emb", torch.nn.Sequential(model.tok_emb, torch.nn.Tanh())),
    ],
)
def test_modifications_of_the_bundled_model_are_respected(modify_model):
    model, book = build_model_pair(LONG)
    modify_model(model)
    expected = generate_with_book_loop(model, [1, 2], 50, LONG.n_ctx)
    assert generate(model, [[1, 2]] * 3, 50).tolist() == [expected] * 3
    assert expected != generate_with_book_loop(book, [1, 2], 50, LONG.n_ctx)


@pytest.mark.parametrize("row_count", [1, 4])
def test_weight_updates_between_calls_take_effect(row_count):
    model, _ = build_model_pair(LONG)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)

    def run_training_step():
        model(generate(model, [[1]], 5)).square().mean().backward()
        optimizer.step()

    outputs = set()
    for modify_model in (lambda: None, run_training_step, lambda: model.trf_blocks[0].ff.layers[2].weight.data.neg_()):
        modify_model()
        actual = generate(model, [[1, 2]] * row_count, 50)[-1].tolist()
        assert actual == generate_with_book_loop(model, [1, 2], 50, LONG.n_ctx)
        outputs.add(tuple(actual))
    assert len(outputs) == 3


@pytest.mark.parametrize("is_bundled", [True, False])
def test_modes_and_weights_are_preserved_even_on_interrupt(tiny, is_bundled):
    model = (
        models.randomize_parameters(GPTModel(tiny.cfg | {"drop_rate": 0.5}))
        if is_bundled
        else tiny.build_book_model(drop_rate=0.5)
    )
    expected = generate_with_book_loop(model, [1, 2], 10)
    model.train().trf_blocks[0].eval()
    modes = [module.training for module in model.modules()]
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def raise_interrupt(row, token):
        raise KeyboardInterrupt

    assert generate(model, [[1, 2]], 10).tolist() == [expected]
    with pytest.raises(KeyboardInterrupt):
        generate(model, [[1, 2]], 10, on_token=raise_interrupt)
    assert [module.training for module in model.modules()] == modes
    assert torch.is_grad_enabled()
    torch.testing.assert_close(dict(model.state_dict()), state, atol=0, rtol=0)


@pytest.mark.parametrize("precision", [torch.float64, torch.bfloat16, torch.float16, "autocast"])
def test_other_precisions_are_close_to_float32(precision):
    model, book = build_model_pair(LONG)
    prompts = [[1], [2] * 70]
    with torch.autocast("cpu", enabled=precision == "autocast"):
        actual = complete(model if precision == "autocast" else model.to(precision), prompts, 6)
    for prompt, row in zip(prompts, actual, strict=True):
        logprobs = book(torch.tensor([prompt + row.ids]))[0, len(prompt) - 1 : -1].log_softmax(-1)
        assert row.logprobs == pytest.approx(logprobs.max(-1).values.tolist(), abs=0.15)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pack", [False, True])
def test_half_precision_lm_head_keeps_float32_resolution_near_minus_100(dtype, pack):
    torch.manual_seed(0)
    lm_head, x = torch.nn.Linear(64, 3000), torch.randn(1, 3, 64) * 4
    with torch.no_grad():
        lm_head.weight[:, 0], x[0, :, 0] = -0.5, torch.tensor([200, 100, 300])
        lm_head, x = lm_head.to(dtype), x.to(dtype)
        expected = x.double() @ lm_head.weight.double().T + lm_head.bias.double()
        actual = kernels.Kernels(pack).compute_logits(lm_head, x)
        rounded = lm_head(x)
    error, top_ids = (actual - expected).abs(), expected.topk(20).indices
    assert actual.dtype == torch.float32
    assert error.gather(-1, top_ids).max() < 1e-4 < (rounded - expected).abs().gather(-1, top_ids).max() / 100
    assert (error <= (expected.amax(-1, keepdim=True) - expected) / 256 + 1e-2).all()


def test_vocabulary_padding_does_not_change_bfloat16_logprobs(tiny):
    def compute_logprobs(vocab_size):
        model = GPTModel(tiny.cfg | {"vocab_size": vocab_size, "n_tokens": 2000, "tie_head": False})
        padded = {
            name: F.pad(state[name], (0, 0, 0, vocab_size - 2000)) for name in ("tok_emb.weight", "out_head.weight")
        }
        model.load_state_dict(state | padded)
        return complete(model.bfloat16(), [[1, 2, 3]], 10)[0].logprobs

    state = models.randomize_parameters(GPTModel(tiny.cfg | {"vocab_size": 2000, "tie_head": False})).state_dict()
    state["out_head.weight"][:, 0], state["final_norm.shift"][0] = -0.5, 200  # logits near -100, as GPT-2 has
    assert compute_logprobs(3000) == pytest.approx(compute_logprobs(2000), abs=1e-4)


def test_samples_share_one_prefill_of_a_long_prompt(monkeypatch):
    model, book = build_model_pair(LONG)
    token_counts, embed_tokens = [], GPTModel.embed_tokens
    monkeypatch.setattr(
        GPTModel, "embed_tokens", lambda *args: token_counts.append(args[1].numel()) or embed_tokens(*args)
    )
    prompts = [[3, 4] * 30, [5] * 7]
    actual = generate(model, prompts, 5, num_samples=3, seed=1)
    assert token_counts[:2] == [67, 6]
    assert torch.equal(actual, generate(book, prompts, 5, num_samples=3, seed=1))


def test_cfg_n_tokens_excludes_vocabulary_padding(tiny):
    model = models.randomize_parameters(GPTModel(tiny.cfg | {"n_tokens": 4}))
    assert set(generate(model, [[1]], 60, temperature=50, seed=0)[0].tolist()) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("idx", "options", "values"),
    [
        ([[1], []], {}, ["idx[1]"]),
        (torch.zeros(1, 0, dtype=torch.long), {}, ["idx[0]", "<|endoftext|>"]),
        ([], {}, ["idx", 0]),
        ("I am", {}, ["tokenizer.encode"]),
        (torch.tensor([1, 2]), {}, ["[batch, time]"]),
        (torch.tensor([[1.0]]), {}, ["integer"]),
        ([[1, -1]], {}, ["idx[0]", "-1"]),
        ([[102]], {}, [102, 101]),
        ([[101]], {}, [101]),
        ([[1]], {"context_size": 17}, ["context_size", 17, 16]),
        ([[1]], {"context_size": 0}, ["context_size", 0]),
        ([[1]], {"max_new_tokens": -1}, ["max_new_tokens", "-1"]),
        ([[1]], {"eos_id": "<|endoftext|>"}, ["eos_id", "<|endoftext|>"]),
        ([[1]], {"pad_id": 0.5}, ["pad_id", 0.5]),
    ],
)
def test_invalid_input_is_rejected(tiny, idx, options, values):
    with expect_error("invalid_option", *values):
        generate(GPTModel(tiny.cfg), idx, **{"max_new_tokens": 1} | options)


@pytest.mark.quick
def test_generate_exposes_its_signature_and_wraps_out_of_memory(tiny):
    assert inspect.signature(generate).parameters["num_beams"].default == 1
    with pytest.raises(TypeError, match=r"generate\(\) .* 'top_q'"):
        generate(GPTModel(tiny.cfg), [[1]], 1, top_q=0.9)
    with expect_error("resource_error"):
        generate(OutputWrapper(tiny.build_book_model(), lambda x: torch.empty(2**60)), [[1]], 1)


def test_kv_cache_allocation_failure_is_a_resource_error():
    with expect_error("resource_error", "batch_size", 2**30):
        KVCache(layer_count=2**20, slot_count=4, max_length=2**30).allocate_kv_cache(*torch.zeros(2, 1, 4, 1, 8))


def test_models_that_cannot_generate_are_rejected(tiny):
    classifier = GPTModel(tiny.cfg)
    classifier.out_head = torch.nn.Linear(tiny.n_embd, 2)
    with torch.device("meta"):
        meta_model = GPTModel(tiny.cfg)
    for model, code, value in [
        (GPTModel(tiny.cfg | {"num_classes": 2}), "unsupported_model", 2),
        (classifier, "unsupported_model", 2),
        (meta_model, "module_execution_failed", "meta"),
        ("124M", "invalid_option", "gpt2port.load"),
        (OutputWrapper(tiny.build_book_model(), torch.sum), "module_execution_failed", ".logits"),
        (
            OutputWrapper(tiny.build_book_model(), lambda x: {"last_hidden_state": x}),
            "module_execution_failed",
            ".logits",
        ),
        (OutputWrapper(tiny.build_book_model(), torch.neg), "module_execution_failed", "context_size"),
    ]:
        with expect_error(code, value):
            generate(model, [[1]], 20)


def test_global_hook_is_respected_and_lora_keeps_the_kv_cache(decoder_calls):
    model, _ = build_model_pair(LONG)
    add_lora(model)
    plain = generate(model, [[1, 2]], 20).tolist()
    assert decoder_calls
    with torch.nn.modules.module.register_module_forward_hook(lambda m, _, y: -y if type(m) is torch.nn.Linear else y):
        assert (
            generate(model, [[1, 2]], 20).tolist() == [generate_with_book_loop(model, [1, 2], 20, LONG.n_ctx)] != plain
        )


@pytest.mark.parametrize("model_index", [0, 1], ids=["bundled", "book"])
def test_classifier_with_a_replaced_head_is_rejected(tiny, model_index):
    model = build_model_pair(tiny)[model_index]
    model.out_head = torch.nn.Linear(tiny.n_embd, 2)
    add_lora(model)
    with expect_error("unsupported_model", 2):
        generate(model, [[1, 2]], 3)


def test_half_precision_disables_lookahead(decoder_calls):
    model, _ = build_model_pair(LONG)
    with torch.no_grad():
        model.pos_emb.weight.zero_()
    generate(model.bfloat16(), [[9] * 8], 20)
    assert len(decoder_calls) == 20


@pytest.fixture(scope="module")
def release(real_124m):
    """OpenAI's 124M in gpt2port and in transformers."""
    transformers = peers.require_module("transformers")
    texts = ["I am", "Every effort moves you", "The committee met on Monday, and after a long debate it decided"]
    tokenizer = gpt2port.load_tokenizer(real_124m)
    return SimpleNamespace(
        model=gpt2port.load(real_124m),
        tokenizer=tokenizer,
        prompts=tokenizer.encode_batch(texts),
        hf=transformers.GPT2LMHeadModel.from_pretrained("openai-community/gpt2"),
        hf_tokenizer=transformers.AutoTokenizer.from_pretrained("openai-community/gpt2"),
    )


def generate_with_transformers(hf, prompt, count, **options):
    ids = hf.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **options)[0].tolist()
    return [token for token in ids[len(prompt) :] if token != options.get("eos_token_id")]


def test_124m_greedy_search_matches_transformers_batched_and_unbatched(release):
    rows = complete(release.model, release.prompts, kernels.MIN_PACKING_STEPS)
    for prompt, row in zip(release.prompts, rows, strict=True):
        with torch.no_grad():
            logits = release.hf(torch.tensor([prompt + row.ids])).logits[0, len(prompt) - 1 : -1]
        assert row.ids == logits.argmax(-1).tolist() and len(row.ids) == kernels.MIN_PACKING_STEPS
    unbatched = complete(release.model, release.prompts, 4, batch_size=1)
    assert [row.ids for row in unbatched] == [row.ids[:4] for row in rows]


def test_124m_beam_search_matches_transformers(release):
    prompts = release.prompts[:2]
    expected = [generate_with_transformers(release.hf, prompt, 10, num_beams=4, eos_token_id=13) for prompt in prompts]
    rows = complete(release.model, prompts, 10, num_beams=4, eos_id=13)
    assert [row.ids for row in rows] == expected
    assert any(row.reached_eos for row in rows)


@pytest.mark.parametrize("num_beams", [1, 3])
def test_124m_stop_strings_match_transformers_with_any_tokenizer(release, num_beams):
    prompt, stops = release.prompts[0], ["ea of", "."]
    options = {"num_beams": num_beams, "stop_strings": stops, "tokenizer": release.hf_tokenizer}
    expected = release.hf_tokenizer.decode(generate_with_transformers(release.hf, prompt, 20, **options))
    expected = expected[: min(expected.index(stop) for stop in stops if stop in expected)]
    for tokenizer in (None, release.tokenizer, release.hf_tokenizer) if num_beams == 1 else (None,):
        (row,) = complete(release.model, [prompt], 20, num_beams=num_beams, stop=stops, tokenizer=tokenizer)
        assert row.text == expected


def test_124m_generates_repetitive_text_in_two_passes(release, decoder_calls):
    assert generate(release.model, [[16, 17, 18, 19] * 6], 32).tolist() == [[16, 17, 18, 19] * 14]
    assert len(decoder_calls) == 2


def test_124m_stops_at_eos_inside_a_draft(release):
    (row,) = complete(release.model, [[16, 17, 18, 19] * 6], 32, eos_id=18)
    assert (row.ids, row.reached_eos) == ([16, 17], True)


def test_124m_exits_a_loop_only_with_no_repeat_ngram_size(release):
    prompt = release.tokenizer.encode("I like cats. " * 30)[:-1]

    def count_trigrams(**options):
        (row,) = complete(release.model, [prompt], 10, preset="no-repeat", seed=0, **options)
        return len(set(zip(row.ids, row.ids[1:], row.ids[2:], strict=False)))

    assert (count_trigrams(), count_trigrams(no_repeat_ngram_size=0)) == (8, 4)
