"""Independent implementations of GPT-2, under names that match no table. Each takes a `models.TinyGPT2`."""

import math
from collections import OrderedDict
from functools import cache
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import peers


def apply_gelu(x):
    return F.gelu(x, approximate="tanh")


def apply_attention(q, k, v, n_head):
    """Apply causal attention to `q`, `k` and `v`, each [B, T, C]."""
    q, k, v = (part.unflatten(-1, (n_head, -1)).transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)


def build_sinusoids(length, hidden_size, interleaved=True):
    angles = torch.outer(torch.arange(length), 1e4 ** -torch.linspace(0, 1, hidden_size // 2))
    return torch.stack([angles.sin(), angles.cos()], -1 if interleaved else 1).flatten(1)


def apply_rope(x):
    """Apply RoPE to `x` [B, H, T, head_dim]."""
    angles = torch.outer(torch.arange(x.shape[2]), 1e4 ** (-torch.arange(0, x.shape[3], 2) / x.shape[3]))
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * torch.exp(1j * angles)).flatten(3)


def build_mlp(hidden_size):
    return nn.Sequential(
        nn.Linear(hidden_size, 4 * hidden_size), nn.GELU("tanh"), nn.Linear(4 * hidden_size, hidden_size)
    )


class Textbook(nn.Module):
    """Implements every stage explicitly, so that `faults` can inject an error into any. Its LM head is untied."""

    def __init__(self, size, *faults, only_layer=None, qkv_bias=True):
        super().__init__()
        self.faults = faults
        self.token_embedding = nn.Embedding(size.n_vocab, size.n_embd)
        self.position_embedding = nn.Embedding(size.n_ctx, size.n_embd)
        self.blocks = nn.ModuleList(
            TextbookBlock(size, faults if only_layer in (None, layer) else (), qkv_bias)
            for layer in range(size.n_layer)
        )
        self.final_norm = TextbookNorm(size.n_embd, faults if only_layer is None else ())
        self.out = nn.Linear(size.n_embd, size.n_vocab, bias=False)

    def forward(self, ids):
        x = self.token_embedding(F.pad(ids, (1, -1)) if "shifted" in self.faults else ids)
        if "scaled embedding" in self.faults:
            x = x * math.sqrt(x.shape[-1])
        positions = torch.arange(ids.shape[1], device=ids.device)
        if "sinusoids" in self.faults:
            x = x + build_sinusoids(ids.shape[1], x.shape[-1])
        elif "no positions" not in self.faults:
            x = x + self.position_embedding(positions) * (0.3 if "scaled positions" in self.faults else 1)
        if "tanh on embedding" in self.faults:
            x = (40 * x).tanh() / 40
        for block in self.blocks:
            x = block(x)
        logits = self.out(x if "no final norm" in self.faults else self.final_norm(x))
        if "scaled logits" in self.faults:
            logits = logits / 4
        return logits.log_softmax(-1) if "softmax" in self.faults else logits


class TextbookBlock(nn.Module):
    def __init__(self, size, faults, qkv_bias):
        super().__init__()
        self.faults = faults
        self.attention = TextbookAttention(size, faults, qkv_bias)
        self.mlp = TextbookFeedForward(size.n_embd, faults)
        self.attention_norm, self.mlp_norm = (TextbookNorm(size.n_embd, faults) for _ in range(2))

    def forward(self, x):
        if "post-norm" in self.faults:
            x = self.attention_norm(x + self.attention(x))
            return self.mlp_norm(x + self.mlp(x))
        if "normed residual" in self.faults:
            x = self.attention_norm(x)
            x = x + self.attention(x)
        elif "halved residual" in self.faults:
            x = x / 2 + self.attention(self.attention_norm(x))
        else:
            x = self.attention(self.attention_norm(x)) + (0 if "no attention residual" in self.faults else x)
        return self.mlp(self.mlp_norm(x)) + (0 if "no feed-forward residual" in self.faults else x)


class TextbookNorm(nn.Module):
    def __init__(self, hidden_size, faults):
        super().__init__()
        self.faults = faults
        self.beta, self.gamma = nn.Parameter(torch.zeros(hidden_size)), nn.Parameter(torch.ones(hidden_size))

    def forward(self, x):
        epsilon = 1e-6 if "small epsilon" in self.faults else 3.7e-4 if "custom epsilon" in self.faults else 1e-5
        variance = x.var(-1, keepdim=True, unbiased="unbiased" in self.faults)
        denominator = variance.sqrt() + epsilon if "std" in self.faults else (variance + epsilon).sqrt()
        if "rms" in self.faults:
            return self.beta + self.gamma * F.rms_norm(x, x.shape[-1:], eps=epsilon)
        if "l1 norm" in self.faults:
            denominator = x.abs().mean(-1, keepdim=True)
        weight = 1 + self.gamma if "weight plus one" in self.faults else self.gamma
        return self.beta + weight * (x - x.mean(-1, keepdim=True)) / denominator


class TextbookAttention(nn.Module):
    def __init__(self, size, faults, qkv_bias):
        super().__init__()
        self.faults, self.n_head = faults, size.n_head // 2 if "half the heads" in faults else size.n_head
        self.values, self.keys, self.queries = (nn.Linear(size.n_embd, size.n_embd, qkv_bias) for _ in range(3))
        self.output_projection = nn.Linear(size.n_embd, size.n_embd)
        self.register_buffer("future_mask", torch.ones(size.n_ctx, size.n_ctx).triu(1).bool())

    def forward(self, x):
        batch, time, hidden_size = x.shape
        k, v, q = (
            f(x).view(batch, time, self.n_head, -1).transpose(1, 2) for f in (self.keys, self.values, self.queries)
        )
        if "no split transpose" in self.faults:
            k, v, q = (part.transpose(1, 2).reshape(part.shape) for part in (k, v, q))
        if "rotary" in self.faults:
            q, k = apply_rope(q), apply_rope(k)
        divisors = {"no scale": 1, "scaled by width": math.sqrt(hidden_size), "custom scale": 1.7}
        scores = q @ k.mT / next((divisors[f] for f in self.faults if f in divisors), math.sqrt(q.shape[-1]))
        if "capped scores" in self.faults:
            scores = scores.tanh()
        if "no mask" not in self.faults:
            scores = scores.masked_fill(self.future_mask[:time, :time], -math.inf)
        weights = F.dropout(scores.softmax(-1), 0.1, self.training or "dropout" in self.faults)
        attended = weights @ v
        if "mixed batch" in self.faults:
            attended = attended.roll(1, 0)
        if "no merge transpose" not in self.faults:
            attended = attended.transpose(1, 2)
        return self.output_projection(attended.reshape(batch, time, hidden_size))


class TextbookFeedForward(nn.Module):
    def __init__(self, hidden_size, faults):
        super().__init__()
        self.faults = faults
        self.down, self.up = nn.Linear(4 * hidden_size, hidden_size), nn.Linear(hidden_size, 4 * hidden_size)

    def forward(self, x):
        x = self.up(x)
        activations = {"relu": F.relu, "exact gelu": F.gelu, "softsign": F.softsign, "silu": F.silu}
        activations["sigmoid gelu"] = lambda x: x * torch.sigmoid(1.702 * x)
        x = next((activations[f] for f in self.faults if f in activations), apply_gelu)(x)
        if "own dropout" in self.faults:
            x = x * (torch.rand_like(x) > 0.1) / 0.9
        if "device" in self.faults and x.device.type != "cpu":
            x = x * 0.9
        return self.down(x)


class Skeleton(nn.Module):
    """A tied LM head with no module of its own. Each subclass defines the attention."""

    def __init__(self, size):
        super().__init__()
        self.size = size
        self.token, self.position = nn.Embedding(size.n_vocab, size.n_embd), nn.Embedding(size.n_ctx, size.n_embd)
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {"a": nn.LayerNorm(size.n_embd), "b": nn.LayerNorm(size.n_embd), "mlp": build_mlp(size.n_embd)}
                | self.build_attention_modules(size.n_embd, size.n_head)
            )
            for _ in range(size.n_layer)
        )
        self.norm = nn.LayerNorm(size.n_embd)

    def forward(self, ids):
        x = self.positions(ids.shape[1]) + self.token(ids)
        for layer in self.layers:
            x = x + self.attention(layer, layer.a(x))
            x = x + layer.mlp(layer.b(x))
        return self.wrap_output(self.norm(x) @ self.token.weight.T)

    def positions(self, length):
        return self.position.weight[:length]

    def wrap_output(self, logits):
        return logits


class Fused(Skeleton):
    """One matrix, in the order K, V, Q. It returns a tuple."""

    order = "kvq"

    def build_attention_modules(self, hidden_size, heads):
        return {"fused": nn.Linear(hidden_size, 3 * hidden_size), "out": nn.Linear(hidden_size, hidden_size)}

    def attention(self, layer, x):
        parts = dict(zip(self.order, layer.fused(x).chunk(3, -1), strict=True))
        return layer.out(apply_attention(parts["q"], parts["k"], parts["v"], self.size.n_head))

    def wrap_output(self, logits):
        return torch.tensor(0.0), logits


class Interleaved(Fused):
    """One matrix, with each head's Q, K and V adjacent. It returns a dict."""

    def attention(self, layer, x):
        q, k, v = (part.flatten(2) for part in layer.fused(x).unflatten(-1, (self.size.n_head, -1)).chunk(3, -1))
        return layer.out(apply_attention(q, k, v, self.size.n_head))

    def wrap_output(self, logits):
        return {"logits": logits}


class PerHead(Skeleton):
    """A module for each head. It returns `.logits`."""

    def build_attention_modules(self, hidden_size, heads):
        head_modules = [
            nn.ModuleDict({name: nn.Linear(hidden_size, hidden_size // heads) for name in "kqv"}) for _ in range(heads)
        ]
        return {"heads": nn.ModuleList(head_modules), "out": nn.Linear(hidden_size, hidden_size)}

    def attention(self, layer, x):
        outputs = []
        for head in layer.heads:
            k, q, v = head.k(x), head.q(x), head.v(x)
            outputs.append(apply_attention(q, k, v, 1))
        return layer.out(torch.cat(outputs, -1))

    def wrap_output(self, logits):
        return SimpleNamespace(logits=logits)


class FusedPerHead(Skeleton):
    """One matrix for each head."""

    def build_attention_modules(self, hidden_size, heads):
        head_modules = nn.ModuleList(nn.Linear(hidden_size, 3 * hidden_size // heads) for _ in range(heads))
        return {"heads": head_modules, "out": nn.Linear(hidden_size, hidden_size)}

    def attention(self, layer, x):
        return layer.out(torch.cat([apply_attention(*head(x).chunk(3, -1), 1) for head in layer.heads], -1))


class KeysWithValues(Skeleton):
    """V and K in one matrix, separate from Q."""

    def build_attention_modules(self, hidden_size, heads):
        return {
            "vk": nn.Linear(hidden_size, 2 * hidden_size),
            "q": nn.Linear(hidden_size, hidden_size),
            "out": nn.Linear(hidden_size, hidden_size),
        }

    def attention(self, layer, x):
        q, (v, k) = layer.q(x), layer.vk(x).chunk(2, -1)
        return layer.out(apply_attention(q, k, v, self.size.n_head))


class HeadAxis(Skeleton):
    """Weights with an axis for the head, and positions of [1, T, C]."""

    matrix, output = "hcd", "hdc"

    def __init__(self, size):
        super().__init__(size)
        self.position = nn.ParameterDict({"table": torch.randn(1, size.n_ctx, size.n_embd)})

    def positions(self, length):
        return self.position.table[:, :length]

    def build_attention_modules(self, hidden_size, heads):
        lengths = {"h": heads, "c": hidden_size, "d": hidden_size // heads}
        axes = dict.fromkeys(["wk", "wq", "wv"], self.matrix) | dict.fromkeys(["bk", "bq", "bv"], "hd")
        axes |= {"wo": self.output, "bo": "c"}
        return {"weights": nn.ParameterDict({name: torch.randn([lengths[a] for a in axes[name]]) for name in axes})}

    def attention(self, layer, x):
        weights = layer.weights
        k, q, v = (
            torch.einsum(f"btc,{self.matrix}->bthd", x, weights[f"w{part}"]) + weights[f"b{part}"] for part in "kqv"
        )
        attended = apply_attention(q.flatten(2), k.flatten(2), v.flatten(2), self.size.n_head).view(v.shape)
        return torch.einsum(f"bthd,{self.output}->btc", attended, weights.wo) + weights.bo


class HeadAxisInside(HeadAxis):
    matrix, output = "chd", "chd"


class Builtin(Skeleton):
    """nn.MultiheadAttention, with time first."""

    def build_attention_modules(self, hidden_size, heads):
        return {"attention": nn.MultiheadAttention(hidden_size, heads, dropout=0.1)}

    def attention(self, layer, x):
        x = x.transpose(0, 1)
        future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
        return layer.attention(x, x, x, attn_mask=future)[0].transpose(0, 1)


class Encoder(nn.Module):
    """nn.TransformerEncoderLayer, and a tied head that is declared first."""

    def __init__(self, size, activation=apply_gelu, **changes):
        super().__init__()
        self.decode = nn.Linear(size.n_embd, size.n_vocab, bias=False)
        self.encode, self.position_embedding = (
            nn.Embedding(size.n_vocab, size.n_embd),
            nn.Embedding(size.n_ctx, size.n_embd),
        )
        self.decode.weight = self.encode.weight
        options = {"activation": activation, "batch_first": True, "norm_first": True} | changes
        layer = nn.TransformerEncoderLayer(size.n_embd, size.n_head, 4 * size.n_embd, **options)
        self.body = nn.TransformerEncoder(layer, size.n_layer, nn.LayerNorm(size.n_embd), enable_nested_tensor=False)

    def forward(self, ids):
        mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])
        x = self.position_embedding(torch.ones_like(ids).cumsum(1) - 1) + self.encode(ids)
        return self.decode(self.body(x, mask, is_causal=True))


class Raw(nn.Module):
    """Bare [in, out] parameters in flat lists, with an untied [in, out] head."""

    def __init__(self, size):
        super().__init__()
        hidden_size, self.size = size.n_embd, size
        shapes = dict.fromkeys(["wo", "wv", "wk", "wq"], (hidden_size, hidden_size))
        shapes |= dict.fromkeys(["bq", "bk", "bv", "bo", "b2", "s1", "g1", "s2", "g2"], (hidden_size,))
        shapes |= {"w1": (hidden_size, 4 * hidden_size), "b1": (4 * hidden_size,), "w2": (4 * hidden_size, hidden_size)}
        for name, shape in shapes.items():
            setattr(self, name, nn.ParameterList(torch.randn(shape) for _ in range(size.n_layer)))
        self.E, self.P = (
            nn.Parameter(torch.randn(size.n_vocab, hidden_size)),
            nn.Parameter(torch.randn(size.n_ctx, hidden_size)),
        )
        self.U = nn.Parameter(torch.randn(hidden_size, size.n_vocab))
        self.g, self.s = nn.Parameter(torch.ones(hidden_size)), nn.Parameter(torch.zeros(hidden_size))

    def forward(self, ids):
        def norm(x, weight, bias):
            return torch.addcmul(bias, F.layer_norm(x, x.shape[-1:]), weight)

        x = self.E[ids] + self.P[: ids.shape[1]]
        for n in range(self.size.n_layer):
            h = norm(x, self.g1[n], self.s1[n])
            v, q, k = h @ self.wv[n], h @ self.wq[n], torch.einsum("btc,cd->btd", h, self.wk[n])
            x = x + (
                apply_attention(q + self.bq[n], k + self.bk[n], v + self.bv[n], self.size.n_head) @ self.wo[n]
                + self.bo[n]
            )
            x = x + (self.b2[n] + apply_gelu(norm(x, self.g2[n], self.s2[n]) @ self.w1[n] + self.b1[n]) @ self.w2[n])
        return norm(x, self.g, self.s) @ self.U


class Chain(nn.Sequential):
    """Blocks named from one, positions of [1, T, C], lambdas, in-place additions, and only the last row of logits."""

    class Start(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.table = nn.Embedding(size.n_vocab, size.n_embd)
            self.offsets = nn.Parameter(torch.zeros(1, size.n_ctx, size.n_embd))

        def forward(self, ids):
            return self.table(ids) + self.offsets[:, : ids.shape[1]]

    class Block(nn.Module):
        def __init__(self, size):
            super().__init__()
            hidden_size = size.n_embd
            self.n1, self.n2, self.mlp = nn.LayerNorm(hidden_size), nn.LayerNorm(hidden_size), build_mlp(hidden_size)
            self.qkv, self.o = nn.Linear(hidden_size, 3 * hidden_size), nn.Linear(hidden_size, hidden_size)
            self.attention = lambda x: self.o(apply_attention(*self.qkv(self.n1(x)).chunk(3, -1), size.n_head))

        def forward(self, x):
            x = x.clone()
            x += self.attention(x.clone())
            x += self.mlp(self.n2(x.clone()))
            return x

    class End(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.n, self.head = nn.LayerNorm(size.n_embd), nn.Linear(size.n_embd, size.n_vocab)

        def forward(self, x):
            return self.head(self.n(x[:, -1]))

    def __init__(self, size):
        blocks = {f"block{n + 1}": self.Block(size) for n in range(size.n_layer)}
        super().__init__(OrderedDict(start=self.Start(size), **blocks, end=self.End(size)))


class CharacterModel(nn.Module):
    """As in tutorials: a module for each head, ReLU, a bias in the head, and none in Q, K and V."""

    def __init__(self, size):
        super().__init__()
        hidden_size, head_dim = size.n_embd, size.n_embd // size.n_head

        def build_layer():
            heads = [{name: nn.Linear(hidden_size, head_dim, bias=False) for name in "kqv"} for _ in range(size.n_head)]
            mlp = nn.Sequential(
                nn.Linear(hidden_size, 4 * hidden_size),
                nn.ReLU(),
                nn.Linear(4 * hidden_size, hidden_size),
                nn.Dropout(0.1),
            )
            parts = {
                "heads": nn.ModuleList(map(nn.ModuleDict, heads)),
                "out": nn.Linear(hidden_size, hidden_size),
                "mlp": mlp,
            }
            return nn.ModuleDict(parts | {"a": nn.LayerNorm(hidden_size), "b": nn.LayerNorm(hidden_size)})

        self.token_embedding, self.position_embedding = (
            nn.Embedding(size.n_vocab, hidden_size),
            nn.Embedding(size.n_ctx, hidden_size),
        )
        self.layers = nn.ModuleList(build_layer() for _ in range(size.n_layer))
        self.norm, self.lm_head = nn.LayerNorm(hidden_size), nn.Linear(hidden_size, size.n_vocab)

    def forward(self, ids, targets=None):
        x = self.token_embedding(ids) + self.position_embedding(torch.arange(ids.shape[1]))
        for layer in self.layers:
            normed = layer.a(x)
            x = x + layer.out(
                torch.cat([apply_attention(*(head[n](normed) for n in "qkv"), 1) for head in layer.heads], -1)
            )
            x = x + layer.mlp(layer.b(x))
        logits = self.lm_head(self.norm(x))
        return logits if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


CLASSES_WITH_TABLES = [Textbook, Fused, Interleaved, PerHead, FusedPerHead, Builtin, Encoder, Raw]
CLASSES_WITH_TABLES += [KeysWithValues, HeadAxis, HeadAxisInside]
ALL_CLASSES = [*CLASSES_WITH_TABLES, Chain]


def compute_logits(model, ids):
    """Return the logits [T, n_out], or their last row, from any output type."""
    with torch.no_grad():
        output = model.eval()(ids)
    output = output["logits"] if isinstance(output, dict) else getattr(output, "logits", output)
    output = output[-1] if isinstance(output, tuple) else output
    return output.float().reshape(-1, output.shape[-1])


def assert_logits_close(model, ids, expected, atol=2e-4):
    actual = compute_logits(model, ids)
    torch.testing.assert_close(actual, torch.as_tensor(expected)[-len(actual) :], atol=atol, rtol=0)


@cache
def get_lazy_device():
    """Return torch's lazy device, the only non-CPU device in every build. It can be initialized only once."""
    peers.require_module("torch._lazy.ts_backend").init()
    return "lazy"


def take_snapshot(model):
    """Return the state that a failed call must not modify."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    values = [(name, id(t), t.device, None if t.is_meta else t.detach().float().tolist()) for name, t in tensors]
    return values, [(module.training, sorted(vars(module)), len(module._forward_hooks)) for module in model.modules()]
