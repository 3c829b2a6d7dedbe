"""A class that is nearly GPT-2 is exported with its logits and loads again, or the error names the feature."""

import json
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import classes
import gpt2port
import peers
from assertions import assert_has_note, expect_error, get_note_codes
from classes import Textbook, assert_logits_close, compute_logits, take_snapshot
from models import TinyGPT2, randomize_parameters

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def tiny():
    """The comparison covers every id, so a small vocabulary saves forward passes."""
    return TinyGPT2(n_vocab=28)


def export_to_transformers(model, kind="AutoModelForCausalLM", **options):
    report = gpt2port.save(model, "out", to="hf", **options)
    assert report.verified
    return getattr(peers.require_module("transformers"), kind).from_pretrained("out"), report


def assert_round_trip(build_model, ids):
    """Save, reload and diagnose a model from `build_model`. Return the report of `save`."""
    model = randomize_parameters(build_model())
    before, expected = take_snapshot(model), compute_logits(model, ids)
    exported, report = export_to_transformers(model)
    assert take_snapshot(model) == before
    assert_logits_close(exported, ids, expected)
    gpt2port.load_into(reloaded := build_model(), "out")
    assert_logits_close(reloaded, ids, expected)
    assert gpt2port.doctor(reloaded, "out").ok
    return report


def build_scaled_model(size, scales):
    class Scaled(classes.Fused):
        def attention(self, layer, x):
            k, v, q = (part.unflatten(-1, (size.n_head, -1)).transpose(1, 2) for part in layer.fused(x).chunk(3, -1))
            scale = scales[list(self.layers).index(layer)]
            attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
            return layer.out(attended.transpose(1, 2).flatten(2))

    return Scaled(size)


class Sinusoidal(classes.Fused):
    """Tied, with a scaled embedding, and with sinusoids that it computes or keeps in a buffer."""

    def __init__(self, size, table=None):
        super().__init__(size)
        del self.position
        self.token.register_forward_hook(lambda module, inputs, output: output * size.n_embd**0.5)
        self.register_buffer("table", table)

    def positions(self, length):
        return classes.build_sinusoids(length, self.size.n_embd) if self.table is None else self.table[:length]


@pytest.mark.parametrize(
    "features",
    [
        ("silu", "no scale", "scaled embedding", "scaled positions"),
        ("scaled by width", "small epsilon", "sinusoids", "relu"),
        ("custom scale", "sigmoid gelu", "no positions"),
        ("unbiased", "weight plus one", "scaled logits"),
    ],
)
def test_rewritable_features_round_trip_through_transformers(tiny, features):
    assert_round_trip(lambda: Textbook(tiny, *features), tiny.ids)


@pytest.mark.parametrize("scales", [(8**-0.5, 8**-0.5 / 2, 8**-0.5 / 3), (0.2371, 1.0, 0.06183)])
def test_any_attention_scale_is_measured(scales):
    size = TinyGPT2(n_vocab=28, n_layer=3)
    assert_round_trip(lambda: build_scaled_model(size, scales), size.ids)
    report = gpt2port.load_into(model := build_scaled_model(size, scales), size.save_hf("source"))
    assert report.config.attention_scales == pytest.approx(scales, rel=1e-5)
    assert_logits_close(model, size.ids, size.logits)


@pytest.mark.parametrize("scales", [(1.0, 1.0), (0.3, 0.3), (8**-0.5, 8**-0.5 / 2), (1.0, 0.5)])
def test_an_inferred_table_states_the_scales(tiny, scales):
    model = randomize_parameters(build_scaled_model(tiny, scales))
    torch.save(model.state_dict(), "trained.pth")
    loaded = gpt2port.load("trained.pth", from_layout=gpt2port.infer(model), n_head=4)
    assert_logits_close(loaded, tiny.ids, compute_logits(model, tiny.ids))


@pytest.mark.parametrize(("kind", "context"), [("computed", 1024), ("buffer", 70)])
def test_sinusoids_become_a_table_of_the_whole_context(tiny, kind, context):
    table = classes.build_sinusoids(context, tiny.n_embd, interleaved=False) if kind == "buffer" else None
    report = assert_round_trip(lambda: Sinusoidal(tiny, table), TinyGPT2(n_vocab=tiny.n_vocab, n_ctx=context).ids)
    assert_has_note(report.notes, "positions_tabulated", "sinusoidal", context)
    assert_has_note(report.notes, "head_untied")
    assert ("context_length_assumed" in get_note_codes(report.notes)) == (kind == "computed")


def test_other_sinusoids_are_refused(tiny):
    gpt2port.save(Sinusoidal(tiny, classes.build_sinusoids(70, 32)), "out", to="hf")
    table = classes.build_sinusoids(70, 32)
    table[69] = 0
    with expect_error("unsupported_model", "sinusoidal positions"):
        gpt2port.load_into(Sinusoidal(tiny, table), "out")


def test_a_tied_class_with_a_scaled_embedding_takes_a_tied_source(tiny):
    model = classes.Fused(tiny)
    model.token.register_forward_hook(lambda module, inputs, output: 3 * output)
    assert_has_note(gpt2port.load_into(model, tiny.save_hf("source")).notes, "feature_compensated", 3)
    assert_logits_close(model, tiny.ids, tiny.logits)


@pytest.mark.parametrize("n_vocab", [20, 101])
def test_a_tied_head_with_a_bias_round_trips(n_vocab):
    size = TinyGPT2(n_vocab=n_vocab)

    def build_model():
        model = Textbook(size)
        model.out = nn.Linear(size.n_embd, n_vocab)
        model.out.weight = model.token_embedding.weight
        return model

    assert_round_trip(build_model, size.ids)
    gpt2port.save(randomize_parameters(Textbook(size)), "untied", to="hf")
    with expect_error("layout_mismatch", "untied", "LM head"):
        gpt2port.load_into(build_model(), "untied")


def test_a_final_log_softmax_is_omitted_from_the_output(tiny):
    model = randomize_parameters(Textbook(tiny, "softmax"))
    exported, report = export_to_transformers(model)
    assert_has_note(report.notes, "returns_probabilities")
    assert_logits_close(model, tiny.ids, compute_logits(exported, tiny.ids).log_softmax(-1))


def test_positions_that_change_late_in_the_context_are_exported():
    size = TinyGPT2(n_ctx=80)
    model = randomize_parameters(classes.Fused(size))
    model.positions = lambda length: model.position(torch.arange(length).clamp(max=60))
    assert_logits_close(export_to_transformers(model)[0], size.ids, compute_logits(model, size.ids))


def test_the_modules_logits_detect_one_wrong_row_of_the_table(tiny, monkeypatch):
    from gpt2port.introspection.embedding import read_positions

    def read_corrupt_positions(*arguments):
        table = read_positions(*arguments)
        table[50:51, 0] += 0.1
        return table

    monkeypatch.setattr("gpt2port.introspection.saving.read_positions", read_corrupt_positions)
    with expect_error("unsupported_model", 50, 70):
        gpt2port.save(randomize_parameters(Sinusoidal(tiny, classes.build_sinusoids(70, 32))), "out", to="hf")


def test_positions_that_depend_on_the_length_are_refused(tiny):
    model = randomize_parameters(classes.Fused(tiny))
    model.positions = lambda length: model.position.weight[-length:]
    with expect_error("unsupported_model", "positions", "length"):
        gpt2port.save(model, "out", to="hf", verify=False)


class Gated(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(hidden_size, 80),
            nn.Linear(hidden_size, 80),
            nn.Linear(80, hidden_size),
        )

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.parametrize(
    ("features", "label"),
    [
        (("post-norm",), "post-norm"),
        (("rotary", "no positions"), "rotary"),
        (("rms",), "RMSNorm"),
        (("gated",), "gated MLP"),
        (("no final norm",), "no final norm"),
        (("shifted",), "shifted input"),
    ],
)
def test_the_error_names_the_feature_and_only_that(tiny, features, label):
    model = Textbook(tiny, "relu", "scaled embedding", *features)
    if "gated" in features:
        for block in model.blocks:
            block.mlp = Gated(tiny.n_embd)
    with expect_error("unsupported_model", label) as caught:
        gpt2port.save(model, "out", to="hf")
    assert not any(word in str(caught.value).lower() for word in ("relu", "scaled", "does not know"))


def test_a_class_is_compared_with_the_sources_hyperparameters(tiny):
    source = tiny.save_hf("source", activation_function="relu", scale_attn_weights=False)
    assert gpt2port.doctor(Textbook(tiny, "relu", "no scale"), source).ok
    assert [finding.code for finding in gpt2port.doctor(Textbook(tiny), source).findings] == [
        "wrong_attention_scale",
        "activation_tanh_gelu",
    ]
    for model in (Textbook(tiny), tiny.build_book_model()):
        with expect_error("unsupported_model", "nn.ReLU()"):
            gpt2port.load_into(model, source)
    with expect_error("unsupported_model", 'nn.GELU(approximate="tanh")'):
        gpt2port.load_into(Textbook(tiny, "relu"), tiny.save_hf("gelu"))


def test_a_model_trained_on_characters_generates_the_same_text_in_each_runtime():
    text = "the quick brown fox jumps over the lazy dog, and sphinx of black quartz judges my vow. " * 4
    characters = sorted(set(text))
    data = torch.tensor([characters.index(character) for character in text])
    torch.manual_seed(0)
    model = classes.CharacterModel(TinyGPT2(n_vocab=len(characters), n_ctx=48))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(80):
        batch = data.unfold(0, 49, 1)[torch.randint(len(data) - 48, [8])]
        optimizer.zero_grad()
        model(batch[:, :-1], batch[:, 1:]).backward()
        optimizer.step()

    ids = data[None, :9]
    for _ in range(30):
        ids = torch.cat([ids, compute_logits(model, ids)[-1].argmax().view(1, 1)], 1)
    expected = "".join(characters[number] for number in ids[0])
    assert expected.startswith("the quick brown fox")

    Path("characters.json").write_text(json.dumps(characters))
    exported, _ = export_to_transformers(model, tokenizer="characters.json")
    tokenizer = peers.require_module("transformers").AutoTokenizer.from_pretrained("out")
    prompt = tokenizer(text[:9], return_tensors="pt")
    assert tokenizer.decode(exported.generate(**prompt, max_new_tokens=30, do_sample=False)[0]) == expected

    gpt2port.save(model, "out.gguf", tokenizer="characters.json")
    command = [peers.require_program("llama-simple"), "-m", "out.gguf", "-n", "30", text[:9]]
    printed = subprocess.run(command, capture_output=True, text=True, check=True, stdin=subprocess.DEVNULL).stdout
    assert printed.strip() == expected.strip()


def test_the_books_classifier_round_trips_through_transformers(tiny):
    def build_model():
        model = tiny.build_book_model()
        model.out_head = nn.Linear(tiny.n_embd, 2)
        return model

    model = randomize_parameters(build_model(), seed=3)
    exported, _ = export_to_transformers(model, "AutoModelForSequenceClassification")
    torch.testing.assert_close(
        compute_logits(exported, tiny.ids), compute_logits(model, tiny.ids)[-1:], atol=2e-4, rtol=0
    )
    gpt2port.load_into(reloaded := build_model(), "out")
    assert_logits_close(reloaded, tiny.ids, compute_logits(model, tiny.ids))
