"""The figures are those that follow from transformers' logits."""

import io
import json
import math
import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gpt2port
import peers
from assertions import assert_error, expect_error
from commands import run_cli, run_cli_expecting_error
from gpt2port.model.evaluation_text import EVALUATION_TEXT
from gpt2port.tokenizer import Tokenizer
from gpt2port.tokenizer.chunked_encoding import encode_in_chunks
from models import TinyGPT2, train_tokenizer

quick = pytest.mark.quick
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps."
IDS = [ord(character) - ord(" ") for character in TEXT]


def compute_log_probabilities(model, ids, window, rows=None):
    with torch.no_grad():
        outputs = [model(part[None]) for part in torch.tensor(ids[:-1]).split(window)]
    return torch.cat([getattr(result, "logits", result)[0, :, :rows] for result in outputs]).double().log_softmax(-1)


def approximate_perplexity(model, ids, window=16, rows=None):
    return pytest.approx(
        math.exp(F.nll_loss(compute_log_probabilities(model, ids, window, rows), torch.tensor(ids[1:]))), 1e-4
    )


def save_model(tiny, name="model", **changes):
    return tiny.save_character_tokenizer(tiny.save_hf(name, **changes))


@quick
@pytest.mark.parametrize("length", [2, 16, 17, 18, 33, 64])
def test_every_token_after_the_first_is_scored_once(tiny, length):
    report = gpt2port.evaluate(save_model(tiny), TEXT[:length])
    assert (report.tokens, report.kl, report.top1) == (length - 1, None, None)
    assert report.perplexity == approximate_perplexity(tiny.build_hf_model(), IDS[:length])


@quick
def test_kl_is_from_the_other_model_over_shared_ids_in_the_shorter_context():
    model, baseline = TinyGPT2(n_vocab=1300), TinyGPT2(seed=1, n_vocab=1100, n_ctx=12)
    ids = random.Random(0).choices(range(1100), k=200)
    q, p = (compute_log_probabilities(tiny.build_hf_model(), ids, 12, rows=1100) for tiny in (model, baseline))
    report = gpt2port.evaluate(model.save_hf("model"), ids, against=baseline.build_hf_model())
    assert report.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=1e-4)
    assert report.perplexity == approximate_perplexity(model.build_hf_model(), ids, 12)
    assert report.top1 == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).double().mean()))
    same = gpt2port.evaluate("model", torch.tensor([ids]), against="model")
    assert (same.kl, same.top1) == (0, 1)


@quick
def test_vocabulary_padding_takes_no_probability():
    tiny = TinyGPT2(n_vocab=95)
    padded = tiny.build_hf_model()
    padded.resize_token_embeddings(128, mean_resizing=False)
    padded.lm_head.weight.data[95:] = 0
    padded.save_pretrained("padded")
    tiny.save_character_tokenizer("padded")
    for model in ("padded", padded):
        report = gpt2port.evaluate(model, TEXT, against=save_model(tiny), tokenizer="padded")
        assert report.perplexity == approximate_perplexity(tiny.build_hf_model(), IDS) and report.kl < 1e-6


class LastOnly(nn.Module):
    """Like nanoGPT's class."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, idx, targets=None):
        logits = self.inner(idx).logits
        return (logits[:, -1:], None) if targets is None else (logits, logits.mean())


@quick
@pytest.mark.parametrize("kind", ["hf", "bundled", "book", "last only"])
def test_a_live_module_is_scored_without_dropout_and_left_as_it_was(tiny, kind):
    plain = tiny.build_book_model(drop_rate=0.5) if kind == "book" else tiny.build_hf_model()
    expected = approximate_perplexity(plain, IDS)
    model = {"bundled": gpt2port.load(save_model(tiny)), "last only": LastOnly(plain)}.get(kind, plain).train()
    state = torch.get_rng_state()
    assert gpt2port.evaluate(model, TEXT, tokenizer="model").perplexity == expected
    assert all(result.training for result in model.modules()) and torch.equal(state, torch.get_rng_state())
    assert all(result.grad is None and result.requires_grad for result in model.parameters())


@quick
def test_a_module_that_is_no_gpt2_needs_only_a_context_size():
    torch.manual_seed(0)
    bigrams = nn.Embedding(101, 101)
    with expect_error("missing_option", "context_size"):
        gpt2port.evaluate(bigrams, IDS)
    assert gpt2port.evaluate(bigrams, IDS, context_size=8).perplexity == approximate_perplexity(bigrams, IDS)


@quick
def test_what_cannot_be_scored_is_refused(tiny):
    classifier = tiny.build_hf_model("GPT2ForSequenceClassification")
    classifier.save_pretrained("classifier")
    train_tokenizer(TinyGPT2(n_vocab=300).save_hf("other"))
    cases = [
        (("classifier", IDS), "unsupported_model", "classifier"),
        ((classifier, IDS), "unsupported_model", "classifier"),
        ((tiny.build_hf_model("GPT2ForTokenClassification"), IDS), "unsupported_model", "classifier"),
        ((tiny.save_hf("bare"), TEXT), "tokenizer_error", "tokenizer"),
        ((tiny.build_hf_model(), TEXT), "tokenizer_error", "tokenizer"),
        ((save_model(tiny), TEXT, "other"), "tokenizer_error", "other"),
        (("model", [1, 101]), "invalid_option", 101),
        (("model", [0.5, 1.5]), "invalid_option", "ids"),
        (("model", "one\ttwo"), "tokenizer_error", r"\t"),
        (("model", None), "tokenizer_error", "built-in"),
        (("model", io.BytesIO(b"text")), "invalid_option", "binary"),
    ]
    for arguments, code, value in cases:
        with expect_error(code, value):
            gpt2port.evaluate(*arguments)


@quick
def test_text_files_work_as_users_save_them():
    tiny, text = TinyGPT2(n_vocab=300), "the café\nand the dog\n"
    ids = train_tokenizer(tiny.save_hf("model")).encode(text).ids
    windows = b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()
    Path("text.txt").write_bytes(windows)
    for file in ("text.txt", "-"):
        report = json.loads(run_cli("eval", "model", "--file", file, "--json", input=windows).stdout)
        assert (report["perplexity"], report["tokens"]) == (
            approximate_perplexity(tiny.build_hf_model(), ids),
            len(ids) - 1,
        )
    assert gpt2port.evaluate("model", Path("text.txt")).perplexity == approximate_perplexity(tiny.build_hf_model(), ids)
    for data, code in [
        (b"", "invalid_option"),
        (b"a", "invalid_option"),
        (text.encode("utf-16-le"), "unsupported_format"),
    ]:
        Path("bad.txt").write_bytes(data)
        assert_error(run_cli_expecting_error("eval", "model", "--file", "bad.txt"), code, "bad.txt")


@quick
@pytest.mark.parametrize("kind", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer", "BertWordPieceTokenizer"])
def test_encoding_in_pieces_changes_no_id_and_holds_little_text(kind):
    words = [*EVALUATION_TEXT.split(), "\n\n", "   ", "河边的老图书馆" * 40, "a" * 301, "<|endoftext|>", "'s"]
    text = " ".join(random.Random(0).choices(words, k=20_000))
    reference = getattr(peers.require_module("tokenizers"), kind)()
    reference.train_from_iterator([text], vocab_size=600, show_progress=False)
    reference.add_special_tokens(["<|endoftext|>"])
    reference.save("tokenizer.json")
    tokenizer, lengths = Tokenizer.from_file(Path("tokenizer.json")), []

    def encode(piece):
        lengths.append(len(piece))
        return tokenizer.encode_without_post_processor(piece)

    pieces = (text[start : start + 999] for start in range(0, len(text), 999))
    actual = [number for ids in encode_in_chunks(pieces, encode) for number in ids]
    assert actual == reference.encode(text, add_special_tokens=False).ids and max(lengths) < len(text) / 10


@quick
def test_a_long_run_logs_its_progress(tiny, monkeypatch):
    monkeypatch.setattr("gpt2port.utils.display._LOG_INTERVAL_SECONDS", 0)
    Path("text.txt").write_text(TEXT)
    assert "Scored 32 tokens (50%)" in run_cli("eval", save_model(tiny), "--file", "text.txt").stderr


def test_124m_and_its_cast_get_transformers_metrics(real_124m):
    transformers = peers.require_module("transformers")
    gpt2port.convert("124M", "full", to="hf", verify=False)
    cast = gpt2port.convert("124M", "cast", to="hf", dtype="bfloat16")
    assert cast.drift > 0.01 and "not_a_release" in [check.code for check in cast.verification.checks]
    assert gpt2port.inspect("cast").release is None
    ids = transformers.AutoTokenizer.from_pretrained("full")(EVALUATION_TEXT).input_ids
    load = transformers.GPT2LMHeadModel.from_pretrained
    p, q = (compute_log_probabilities(load(name, dtype=torch.float32), ids, 1024) for name in ("full", "cast"))
    report = gpt2port.evaluate("cast", against="124M")
    assert report.perplexity == pytest.approx(math.exp(F.nll_loss(q, torch.tensor(ids[1:]))), rel=1e-4)
    for result in (report, cast):
        assert result.kl == pytest.approx(float((p.exp() * (p - q)).sum(-1).mean()), rel=0.01)
        assert result.top1 == pytest.approx(float((p.argmax(-1) == q.argmax(-1)).double().mean()), abs=0.003)
