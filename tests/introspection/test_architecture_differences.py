"""Classes with more or fewer parts than GPT-2, other connections or other functions: each difference has its code."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import classes
import gpt2port
import peers
from assertions import assert_error, expect_error
from gpt2port import Gpt2PortError
from gpt2port.introspection.probe import probe_model
from gpt2port.introspection.user_model import UserModel
from gpt2port.model.config import ModelConfig
from models import TinyGPT2, randomize_parameters

ACTIVATIONS = {
    "relu": F.relu,
    "exact": F.gelu,
    "leaky": lambda x: F.leaky_relu(x, 0.2),
    "elu": F.elu,
    "selu": F.selu,
    "mish": F.mish,
    "hardswish": F.hardswish,
    "softplus": F.softplus,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "squared": lambda x: F.relu(x) ** 2,
    "cubic": lambda x: x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.44715 * x**3))),
    "no root": lambda x: x / 2 * (1 + torch.tanh(2 / math.pi * (x + 0.044715 * x**3))),
}


def build_norm(hidden_size, features):
    return (
        nn.RMSNorm(hidden_size, 1e-5)
        if "rms" in features
        else nn.LayerNorm(hidden_size, elementwise_affine="bare norms" not in features)
    )


class Attention(nn.Module):
    def __init__(self, size, features):
        super().__init__()
        self.features, self.size = features, size
        self.head_dim = size.n_embd // size.n_head // (2 if "narrow" in features else 1)
        query_size = self.head_dim * size.n_head
        kv_size = query_size // 2 if "grouped" in features else query_size
        self.q, self.k, self.v = (
            nn.Linear(size.n_embd, out_features) for out_features in (query_size, kv_size, kv_size)
        )
        count = 0 if "no projection" in features else 2 if "two projections" in features else 1
        self.out = nn.Sequential(*(nn.Linear(query_size, size.n_embd) for _ in range(count)))
        self.q_norm = nn.LayerNorm(self.head_dim) if "query norm" in features else nn.Identity()

    def forward(self, x):
        features, length = self.features, self.size.n_ctx if "fixed length" in self.features else x.shape[1]
        q, k, v = (f(x).unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for f in (self.q, self.k, self.v))
        k, v = (part.repeat_interleave(q.shape[1] // part.shape[1], 1) for part in (k, v))
        if "rotary" in features:
            q, k = classes.apply_rope(q), classes.apply_rope(k)
        scores = self.q_norm(q) @ k.mT / (1 if "no scale" in features else math.sqrt(self.head_dim))
        distance = torch.arange(length)[:, None] - torch.arange(length)
        if "alibi" in features:
            scores = scores - torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None, None] * distance
        mask = distance >= (
            -1 if "attends next" in features else 1 if "not itself" in features else -99 if "no mask" in features else 0
        )
        if "window" in features:
            mask &= distance < 4
        if "added mask" in features:
            weights = (scores + mask.float()).softmax(-1)
        elif "late mask" in features:
            weights = scores.softmax(-1) * mask
        else:
            scores = scores.masked_fill(~mask, 0 if "zero mask" in features else -1e9)
            weights = scores.softmax(-2 if "queries" in features else 1 if "across heads" in features else -1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, size, features):
        super().__init__()
        self.features, hidden_size = features, size.n_embd
        self.norm1, self.norm2, self.norm3 = (build_norm(hidden_size, features) for _ in range(3))
        self.attention = Attention(size, features)
        self.up, self.gate = nn.Linear(hidden_size, 4 * hidden_size), nn.Linear(hidden_size, 4 * hidden_size)
        self.down = nn.Linear(4 * hidden_size, hidden_size)

    def apply_mlp(self, x):
        activation = next((ACTIVATIONS[name] for name in self.features if name in ACTIVATIONS), classes.apply_gelu)
        x = self.down(self.up(x) * activation(self.gate(x)) if "gated" in self.features else activation(self.up(x)))
        return x.relu() if "late activation" in self.features else x

    def forward(self, x):
        features = self.features
        mlp_norm = self.norm1 if "one norm" in features else nn.Identity() if "unused norm" in features else self.norm2
        if "post-norm" in features:
            x = self.norm1(self.attention(x) + (0 if "no residual" in features else x))
            return mlp_norm(x + self.apply_mlp(x))
        attended = self.attention(self.norm1(x))
        if "parallel" in features:
            return x + attended + self.apply_mlp(mlp_norm(x))
        if "sandwich" in features:
            attended = self.norm3(attended)
        middle = x + (attended / 2 if "halved branch" in features else attended)
        if "residual twice" in features:
            middle = middle + x
        return (x if "block residual" in features else middle) + self.apply_mlp(mlp_norm(middle))


class Variant(nn.Module):
    """GPT-2, except for `features`."""

    def __init__(self, size, *features):
        super().__init__()
        self.features, hidden_size = features, size.n_embd
        self.token_embedding = (
            nn.Linear(size.n_vocab, hidden_size, False)
            if "one-hot" in features
            else nn.Embedding(size.n_vocab, hidden_size)
        )
        self.position_embedding = nn.Embedding(size.n_ctx, hidden_size)
        self.embedding_norm = build_norm(hidden_size, features) if "embedding norm" in features else nn.Identity()
        self.blocks = nn.Sequential(*(Block(size, features) for _ in range(size.n_layer)))
        self.final_norm = nn.Identity() if "no final norm" in features else build_norm(hidden_size, features)
        self.dense = nn.Linear(hidden_size, hidden_size) if "deep head" in features else nn.Identity()
        self.out = nn.Linear(hidden_size, size.n_vocab, bias=False)
        self.temperature = nn.Parameter(torch.full([1], 2.0)) if "temperature" in features else 1
        self.register_buffer("mask", torch.ones(size.n_ctx, size.n_ctx).tril())

    def forward(self, ids):
        if "unbatched" in self.features:
            (length,) = ids.shape
            return self.compute_logits(ids.view(1, length))[0]
        return self.compute_logits(ids).mT if "time last" in self.features else self.compute_logits(ids)

    def compute_logits(self, ids):
        x = self.token_embedding(F.one_hot(ids, self.out.out_features).float() if "one-hot" in self.features else ids)
        x = self.blocks(self.embedding_norm(x + self.position_embedding.weight[: ids.shape[1]]))
        return self.out(self.dense(self.final_norm(x))) / self.temperature


CODES = {
    "relu": "activation_relu",
    "leaky": "activation_leaky_relu",
    "elu": "activation_elu",
    "selu": "activation_selu",
    "mish": "activation_mish",
    "hardswish": "activation_hard_swish",
    "softplus": "activation_softplus",
    "tanh": "activation_plain_tanh",
    "sigmoid": "activation_sigmoid",
    "squared": "activation_squared_relu",
    "cubic": "activation_gelu_cubic_coefficient",
    "no root": "activation_gelu_tanh_factor",
    "late activation": "activation_on_output",
    "gated": "gated_mlp",
    "rms": "rms_norm",
    "bare norms": "norm_without_parameters",
    "one norm": "shared_norm",
    "unused norm": "no_norm",
    "embedding norm": "embedding_norm",
    "sandwich": "extra_norm",
    "query norm": "norm_inside_sublayer",
    "no final norm": "no_final_norm",
    "post-norm": "post_norm",
    "parallel": "parallel_residual",
    "block residual": "residual_from_block_input",
    "residual twice": "double_residual",
    "halved branch": "scaled_residual_branch",
    "no projection": "no_output_projection",
    "two projections": "second_output_projection",
    "grouped": "grouped_query_attention",
    "narrow": "wrong_head_dim",
    "rotary": "rotary_positions",
    "alibi": "alibi",
    "window": "sliding_window",
    "no scale": "no_attention_scale",
    "no mask": "no_causal_mask",
    "attends next": "causal_mask_off_by_one",
    "not itself": "causal_mask_off_by_one",
    "zero mask": "mask_filled_with_zero",
    "added mask": "binary_mask_added",
    "late mask": "mask_after_softmax",
    "queries": "softmax_over_queries",
    "across heads": "softmax_over_heads",
    "deep head": "extra_linear_before_lm_head",
    "temperature": "scaled_logits",
}
MEASURED_CONSTANTS = {"leaky": "0.2", "cubic": "0.44715", "no root": "0.63662"}


@pytest.fixture(scope="module")
def tiny():
    """The comparison covers every id, so a small vocabulary saves forward passes."""
    return TinyGPT2(n_vocab=28, n_ctx=18, n_embd=16)


@pytest.fixture(scope="module")
def source(tiny, tmp_path_factory):
    return tiny.save_hf(tmp_path_factory.mktemp("source"))


def diagnose_model(model, source):
    """Return doctor's findings. If the source does not fit the model, return the probe's, which the error must list."""
    try:
        return gpt2port.doctor(model, source).findings
    except Gpt2PortError as error:
        config = ModelConfig(n_vocab=28, n_ctx=18, n_embd=16, n_head=4, n_layer=2, n_inner=64, n_out=28)
        findings = probe_model(UserModel(model), likely=config).find_differences(config)
        assert_error(error, "unsupported_model", *findings)
        return findings


def get_codes(model, source):
    return {finding.code for finding in diagnose_model(model, source)}


@pytest.mark.parametrize("feature", CODES)
def test_reports_each_difference_and_nothing_else(tiny, source, feature):
    (finding,) = diagnose_model(Variant(tiny, feature), source)
    assert finding.code == CODES[feature] and MEASURED_CONSTANTS.get(feature, "") in finding.cause


@pytest.mark.parametrize(
    "features",
    [
        ("rms", "grouped", "rotary", "gated", "relu"),
        ("embedding norm", "queries", "no scale", "leaky", "no final norm"),
        ("unused norm", "relu", "no mask"),
        ("parallel", "one norm", "rotary", "no scale"),
        ("no projection", "no mask", "post-norm", "relu"),
        ("bare norms", "two projections", "block residual", "cubic"),
        ("query norm", "squared", "deep head"),
        ("post-norm", "zero mask", "gated", "no final norm"),
    ],
    ids=", ".join,
)
def test_one_difference_does_not_mask_a_later_one(tiny, source, features):
    assert get_codes(Variant(tiny, *features), source) == {CODES[name] for name in features}


@pytest.mark.parametrize("n_layer", [1, 2])
def test_a_missing_mask_shows_behind_post_norm_with_no_residual(n_layer):
    size = TinyGPT2(n_embd=16, n_layer=n_layer)
    model = Variant(size, "post-norm", "no residual", "no mask")
    assert get_codes(model, size.save_hf("source")) == {
        "post_norm",
        "no_residual",
        "no_causal_mask",
    }


@pytest.mark.parametrize("feature", ["one-hot", "unbatched", "fixed length", "time last"])
def test_a_gpt2_loads_with_any_input_shape(tiny, source, feature):
    model = Variant(tiny, feature)
    assert gpt2port.doctor(model, source).ok
    gpt2port.load_into(model, source)
    torch.testing.assert_close(model.compute_logits(tiny.ids)[0], torch.from_numpy(tiny.logits), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "feature", ["bare norms", "no projection", "halved branch", "temperature", "one-hot", "unbatched", "fixed length"]
)
def test_a_trained_class_gives_its_logits_in_transformers(tiny, feature):
    model = randomize_parameters(Variant(tiny, feature, "relu"), seed=3)
    gpt2port.save(model, "out", to="hf")
    exported = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("out")
    torch.testing.assert_close(exported(tiny.ids).logits, model.compute_logits(tiny.ids), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("feature", ["bare norms", "no projection", "two projections", "embedding norm", "grouped"])
def test_a_class_with_other_parts_is_not_loaded(tiny, source, feature):
    model = Variant(tiny, feature)
    with expect_error("unsupported_model", *diagnose_model(model, source)):
        gpt2port.load_into(model, source)


def test_a_block_that_is_run_twice_is_named():
    size = TinyGPT2(n_layer=1)
    model = Variant(size, "relu")
    model.blocks.forward = lambda x: model.blocks[0](model.blocks[0](x))
    assert get_codes(model, size.save_hf("source")) >= {"shared_layer_weights", "activation_relu"}


def test_a_missing_norm_does_not_mask_the_form_of_gelu(tiny, source):
    assert get_codes(Variant(tiny, "unused norm", "exact"), source) == {"no_norm", "activation_exact_gelu"}


def test_where_no_table_can_be_inferred_the_trace_still_names_features(tiny, source):
    model = Variant(tiny, "relu", "rms")
    model.blocks[1].down = nn.Sequential(nn.Linear(64, 7), nn.Linear(7, 9), nn.Linear(9, 16))
    with expect_error("layout_mismatch", "Variant", "ReLU", "RMSNorm"):
        gpt2port.doctor(model, source)
