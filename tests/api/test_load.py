"""load returns a model that is ready to fine-tune."""

import pytest
import torch
import torch.nn.functional as F

import gpt2port
import peers
from assertions import expect_error
from classes import assert_logits_close, compute_logits
from commands import snapshot_directory
from models import TinyGPT2, train_tokenizer


@pytest.fixture
def source(tiny):
    return tiny.save_hf("source")


def run_training_steps(model, ids, steps=3):
    optimizer = torch.optim.SGD(model.train().parameters(), 0.05)
    for _ in range(steps):
        loss = F.cross_entropy(model(ids)[0, :-1].float(), ids[0, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def test_training_matches_transformers_and_leaves_source_unchanged(tiny, source):
    before, model = snapshot_directory(), gpt2port.load(source, drop_rate=0)
    assert not model.training and all(p.requires_grad and p.is_contiguous() for p in model.parameters())
    reference = tiny.build_hf_model(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    reference.register_forward_hook(lambda module, inputs, output: output.logits)
    assert list(run_training_steps(model, tiny.ids)) == pytest.approx(
        list(run_training_steps(reference, tiny.ids)), abs=1e-4
    )
    assert snapshot_directory() == before


def test_model_trains_compiled_under_autocast(tiny, source):
    expected = list(run_training_steps(gpt2port.load(source, drop_rate=0), tiny.ids))
    model = torch.compile(gpt2port.load(source, drop_rate=0), backend="aot_eager", fullgraph=True)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        actual = list(run_training_steps(model, tiny.ids))
    assert actual == pytest.approx(expected, abs=0.05) and actual[-1] < actual[0] - 0.1


def test_dropout_rates_can_be_overridden(tiny, source):
    model = gpt2port.load(source, drop_rate=0.3, drop_att=0.0)
    block = model.trf_blocks[0]
    assert (model.drop_emb.p, block.att.dropout.p, block.drop_resid.p) == (0.3, 0.0, 0.3)
    assert not torch.equal(model.train()(tiny.ids), model(tiny.ids))


def test_shorter_context_keeps_first_positions(tiny, source):
    model = gpt2port.load(source, context_length=5)
    assert model.pos_emb.weight.shape == (5, 32)
    assert_logits_close(model, tiny.ids[:, :5], tiny.logits[:5])


@pytest.mark.parametrize("tie_head", [None, False])
def test_added_tokens_get_mean_logit(tiny, source, tie_head):
    model = gpt2port.load(source, added_tokens=3, tie_head=tie_head)
    assert (model.out_head.weight.data_ptr() == model.tok_emb.weight.data_ptr()) == (tie_head is None)
    actual, expected = compute_logits(model, tiny.ids), torch.from_numpy(tiny.logits)
    torch.testing.assert_close(
        actual, torch.cat([expected, expected.mean(-1, True).expand(-1, 3)], 1), atol=2e-4, rtol=0
    )


def test_added_tokens_are_not_trimmed_as_padding():
    tokens = train_tokenizer("source").get_vocab_size()
    added = [f"<|role{n}|>" for n in range(-tokens % 8 or 8)]
    TinyGPT2(n_vocab=tokens).save_hf("source")
    gpt2port.save(gpt2port.load("source", added_tokens=added), "out", to="hf")
    transformers = peers.require_module("transformers")
    assert transformers.AutoConfig.from_pretrained("out").vocab_size == tokens + len(added)
    assert transformers.AutoTokenizer.from_pretrained("out").encode(added[-1]) == [tokens + len(added) - 1]
    with expect_error("tokenizer_error", added[0]):
        gpt2port.load("out", added_tokens=added[:1])


def test_classifier_head_reads_same_features(tiny, source):
    model = gpt2port.load(source, num_classes=3)
    features = tiny.build_hf_model().transformer(tiny.ids).last_hidden_state[0]
    assert model.out_head.weight.shape == (3, 32) and model.out_head.weight.std() > 0.01
    assert_logits_close(model, tiny.ids, model.out_head(features).detach())
    gpt2port.save(model, "three.pth")
    assert gpt2port.load("three.pth", num_classes=5, added_tokens=2)(tiny.ids).shape == (1, 16, 5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "code", "value"),
    [
        ({"context_length": 17}, "invalid_option", 16),
        ({"context_length": 0}, "invalid_option", "context_length"),
        ({"drop_rate": 1.5}, "invalid_option", 1.5),
        ({"added_tokens": -1}, "invalid_option", "added_tokens"),
        ({"added_tokens": "<pad>"}, "invalid_option", "['<pad>']"),
        ({"added_tokens": ["a", "a"]}, "invalid_option", "['a', 'a']"),
        ({"num_classes": 0}, "invalid_option", "num_classes"),
        ({"num_classes": 2, "tie_head": True}, "invalid_config", "tie_head"),
        ({"tie_head": True}, "incompatible_target", "tie_head"),
        ({"device": "abacus"}, "invalid_option", "abacus"),
    ],
)
def test_invalid_overrides_are_refused(tiny, options, code, value):
    torch.save(tiny.build_book_model().state_dict(), "untied.pth")
    with expect_error(code, value):
        gpt2port.load("untied.pth", n_head=4, from_layout="gptmodel", **options)
