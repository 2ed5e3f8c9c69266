"""One short GPT whose steps a test can override, one at a time. Nothing here imports ours."""

import math

import pytest
import torch
import torch.nn.functional as F
from reference import attend, scramble
from torch import nn

V, D, H, WINDOW = 50, 32, 4, 32


def sinusoids(length):
    angles = torch.arange(length)[:, None] * torch.exp(-math.log(10000) * torch.arange(0, D, 2) / D)
    return torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


class Plain(nn.Module):
    def __init__(self, rows=WINDOW, vocab_size=V, **attributes):
        super().__init__()
        self.tok, self.pos = nn.Embedding(vocab_size, D), nn.Embedding(rows, D)
        sizes = {"qkv": (D, 3 * D), "out": (D, D), "up": (D, 2 * D), "down": (2 * D, D)}
        self.layers = nn.ModuleList(
            nn.ModuleDict({k: nn.Linear(*v) for k, v in sizes.items()} | {k: nn.LayerNorm(D) for k in ("ln1", "ln2")})
            for _ in range(2)
        )
        self.ln, self.head = nn.LayerNorm(D), nn.Linear(D, vocab_size)
        for name, value in attributes.items():
            setattr(self, name, value)
        scramble(self)

    def embed(self, ids):
        return self.tok(ids) + self.pos(torch.arange(ids.size(1), device=ids.device))

    def attend(self, q, k, v, ids, n):
        return attend(q, k, v, H)

    def add(self, x, branch, n):
        return x + branch

    def hidden(self, ids):
        x = self.embed(ids)
        for n, layer in enumerate(self.layers):
            x = self.add(x, layer.out(self.attend(*layer.qkv(layer.ln1(x)).chunk(3, -1), ids, n)), 2 * n)
            x = self.add(x, layer.down(F.gelu(layer.up(layer.ln2(x)))), 2 * n + 1)
        return self.ln(x)

    def forward(self, ids):
        return self.head(self.hidden(ids))


def variant(**methods):
    return type("Variant", (Plain,), methods)


def masked(q, k, v, visible):
    """`visible` is (B, T, T), or broadcasts to it. The causal mask is added, and each token sees itself."""
    T = q.size(1)
    itself = torch.eye(T, dtype=torch.bool, device=q.device)
    visible = (visible & torch.ones_like(itself).tril() | itself).expand(len(q), T, T)
    parts = [part.unflatten(-1, (H, -1)).transpose(1, 2) for part in (q, k, v)]
    return F.scaled_dot_product_attention(*parts, visible[:, None]).transpose(1, 2).flatten(2)


class Rotary(Plain):
    """`keeps` says what it holds: the speeds, tables, or tables that the first call makes from the speeds."""

    def __init__(self, keeps="tables", theta=10000, scale=None, **attributes):
        super().__init__(**{"block_size": WINDOW} | attributes)
        self.keeps, self.scale, self.pos, self.made = keeps, scale, None, None
        self.register_buffer("speeds", theta ** -(torch.arange(0, D // H, 2) / (D // H)))
        angles = torch.arange(10 * WINDOW)[:, None] * self.speeds
        self.register_buffer("table", torch.stack([angles.cos(), angles.sin()], 2) if keeps == "tables" else None)

    def embed(self, ids):
        return self.tok(ids)

    def turns(self, T):
        if self.keeps == "tables":
            return self.table[:T].unbind(2)
        if self.keeps == "speeds":
            angles = torch.arange(T, device=self.speeds.device)[:, None] * self.speeds.float()
            return angles.cos().to(self.speeds), angles.sin().to(self.speeds)
        if self.made is None:
            self.made = torch.arange(10 * WINDOW).to(self.speeds)[:, None] * self.speeds
        return self.made[:T].cos(), self.made[:T].sin()

    def attend(self, q, k, v, ids, n):
        cos, sin = (table[:, None] for table in self.turns(q.size(1)))
        pairs = [part.unflatten(-1, (H, -1, 2)).unbind(-1) for part in (q, k)]
        q, k = (torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(2) for a, b in pairs)
        return attend(q, k, v, H, self.scale)


def transformers_model(family, **settings):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": D, "num_hidden_layers": 2, "num_attention_heads": H, "max_position_embeddings": 24}
    sizes |= {"vocab_size": V, "intermediate_size": 48, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(**sizes | settings)
    return scramble(transformers.AutoModelForCausalLM.from_config(config))


@torch.no_grad()
def largest_difference(ours, theirs, without=()):
    """On a batch of full windows that hold every id."""
    ids = torch.tensor([i for i in range(ours.vocab_size) if i not in without])
    ids = ids[torch.randperm(8 * ours.block_size + len(ids)) % len(ids)]
    ids = ids[: len(ids) // ours.block_size * ours.block_size].view(-1, ours.block_size)
    expected = theirs(ids)
    return float((ours(ids) - getattr(expected, "logits", expected)).abs().max())
