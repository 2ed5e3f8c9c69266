"""Small GPTs with the habits that people's own have, under meaningless names. Nothing here imports ours."""

import dataclasses
import math
import random
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

V, D, H, WINDOW = 23, 24, 3, 40

# Each habit's usual value comes first.
HABITS = {
    "qkv": ["fused", "separate", "a layer a head", "head by head", "row by row", "matmul", "torch's"],
    "order": ["qkv", "kqv", "vkq"],
    "key_heads": [H, 1],
    "scale": ["head", "width", "none"],
    "kernel": ["matmul", "sdpa", "einsum"],
    "out_projection": [True, False],
    "bias": [True, False],
    "norm": ["LayerNorm", "by hand", "unbiased", "bare", "RMSNorm", "rms by hand", "one plus", "rms with a bias"],
    "epsilon": [1e-5, 1e-3],
    "norm_first": [True, False],
    "final_norm": [True, False],
    "activation": ["relu", "gelu", "gelu_tanh", "silu", "relu2"],
    "gate": [None, "first", "second", "fused"],
    "positions": ["table", "parameter", "sinusoids", "unsaved", "halves", "pairs", "complex", "backwards"],
    "theta": [10000, 500],
    "embedding_scale": [1, D**0.5],
    "logit_scale": [1, 0.7],
    "tied": [False, True],
    "returns": ["logits", "pair", "dict", "dataclass", "loss", "last", "last unless targets", "log-probabilities"],
    "takes": ["ids", "mask", "full windows", "time first"],
    "trap": [
        None,
        "unused table",
        "blocks twice",
        "dropout always",
        "padding mask",
        "counts its calls",
        "zero is masked",
        "growing cache",
    ],
    "head_size": [D // H, 6, 12],
    "qk_norm": [None, "bare", "bare, after", "RMSNorm", "rms by hand", "one plus", "shared", "unit length"],
    "logit_cap": [None, 4],
    "fault": [None],
}
FAULTS = [
    "no mask",
    "experts",
    "alibi",
    "hard cap",
    "parallel",
    "local",
    "embedding norm",
    "mish",
    "qk LayerNorm",
    "last block",
]


def choose(seed):
    draw = random.Random(seed)
    habits = {name: draw.choice(values) for name, values in HABITS.items()}
    if habits["qkv"] not in ("fused", "separate", "matmul"):
        habits["key_heads"] = H
    if habits["qkv"] == "torch's" and habits["positions"] in HABITS["positions"][4:]:
        habits["qkv"] = "fused"
    if habits["qkv"] == "torch's" or not habits["out_projection"]:
        habits["head_size"] = D // H
    if habits["norm"] == "rms with a bias":
        habits["norm_first"] = True
    return habits


class Nameless(nn.Module):
    """Keeps its parts under names drawn by lot, which may well mislead."""

    def put(self, **parts):
        self.names = getattr(self, "names", {})
        for role, part in sorted(parts.items(), key=lambda item: random.random()):
            self.names[role] = random.choice(["ln", "proj", "head", "q", "wte", "x"]) + str(len(self.names))
            setattr(self, self.names[role], part)

    def __getitem__(self, role):
        return getattr(self, self.names[role])


class Norm(nn.Module):
    def __init__(self, kind, epsilon, size=D):
        super().__init__()
        self.kind, self.epsilon = kind, epsilon
        self.a = nn.Parameter(torch.zeros(size) if kind == "one plus" else torch.ones(size))
        if kind in ("by hand", "unbiased", "rms with a bias"):
            self.b = nn.Parameter(torch.zeros(D))

    def forward(self, x):
        if self.kind in ("by hand", "unbiased"):
            variance = x.var(-1, keepdim=True, unbiased=self.kind == "unbiased")
            return self.a * (x - x.mean(-1, keepdim=True)) / (variance + self.epsilon).sqrt() + self.b
        x = x * ((x * x).mean(-1, keepdim=True) + self.epsilon).rsqrt()
        return x * (1 + self.a) if self.kind == "one plus" else x * self.a + getattr(self, "b", 0)


def norm(h):
    if h.norm in ("LayerNorm", "bare"):
        return nn.LayerNorm(D, h.epsilon, elementwise_affine=h.norm != "bare", bias=h.bias)
    return nn.RMSNorm(D, h.epsilon) if h.norm == "RMSNorm" else Norm(h.norm, h.epsilon)


def head_norm(h):
    if h.fault == "qk LayerNorm":
        return nn.LayerNorm(h.head_size)
    if h.qk_norm in ("rms by hand", "one plus"):
        return Norm(h.qk_norm, 1e-2, h.head_size)
    has_one = h.qk_norm in ("bare", "RMSNorm", "shared")
    return nn.RMSNorm(h.head_size, 1e-6, h.qk_norm != "bare") if has_one else nn.Identity()


class Matmul(nn.Module):
    def __init__(self, inputs, outputs, bias):
        super().__init__()
        self.w = nn.Parameter(torch.randn(inputs, outputs) * 0.02)
        self.c = nn.Parameter(torch.zeros(outputs)) if bias else 0

    def forward(self, x):
        return x @ self.w + self.c


def rotate(x, h):
    size = x.size(-1)
    angles = torch.arange(x.size(-2))[:, None] * torch.exp(-math.log(h.theta) * torch.arange(0, size, 2) / size)
    if h.positions == "complex":
        turned = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous()) * torch.polar(torch.ones(()), angles)
        return torch.view_as_real(turned).flatten(-2)
    cos, sin = angles.cos(), -angles.sin() if h.positions == "backwards" else angles.sin()
    a, b = (x[..., ::2], x[..., 1::2]) if h.positions == "pairs" else x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


class Attention(Nameless):
    def __init__(self, h):
        super().__init__()
        self.h, size = h, h.head_size
        self.sizes = {name: H * size if name == "q" else h.key_heads * size for name in h.order}
        if h.qkv == "torch's":
            self.put(whole=nn.MultiheadAttention(D, H, bias=h.bias, batch_first=True))
            return
        if h.qkv == "separate":
            self.put(**{name: nn.Linear(D, rows, h.bias) for name, rows in self.sizes.items()})
        elif h.qkv == "a layer a head":
            self.put(**{f"{name}{n}": nn.Linear(D, size, h.bias) for name in "qkv" for n in range(H)})
        else:
            self.put(fused=(Matmul if h.qkv == "matmul" else nn.Linear)(D, sum(self.sizes.values()), h.bias))
        self.put(out=nn.Linear(H * size, D, h.bias) if h.out_projection else nn.Identity())
        norms = [head_norm(h) for _ in "qk"]
        self.put(q_norm=norms[0], k_norm=norms[0 if h.qk_norm == "shared" else 1])

    def forward(self, x, visible):
        h, size = self.h, self.h.head_size
        if h.qkv == "torch's":
            return self["whole"](x, x, x, attn_mask=~visible, need_weights=h.kernel != "sdpa")[0]
        if h.qkv == "a layer a head":
            heads = [{name: self[f"{name}{n}"](x)[:, None] for name in h.order} for n in range(H)]
            return self["out"](torch.cat([self.attend(visible, **head) for head in heads], -1))
        if h.qkv == "separate":
            parts = [self[name](x) for name in h.order]
        elif h.qkv in ("head by head", "row by row"):
            parts = [
                p.flatten(2)
                for p in self["fused"](x).unflatten(2, (H if "head" in h.qkv else H * size, 3, -1)).unbind(3)
            ]
        else:
            parts = self["fused"](x).split(list(self.sizes.values()), -1)
        heads = [part.unflatten(2, (-1, size)).transpose(1, 2) for part in parts]
        heads = [part.repeat_interleave(H // part.size(1), 1) for part in heads]
        return self["out"](self.attend(visible, **dict(zip(h.order, heads, strict=True))))

    def attend(self, visible, q, k, v):
        h = self.h
        q, k = self["q_norm"](q), self["k_norm"](k)
        if h.positions in HABITS["positions"][4:]:
            q, k = rotate(q, h), rotate(k, h)
        if h.qk_norm == "bare, after":
            q, k = F.rms_norm(q, q.shape[-1:]), F.rms_norm(k, k.shape[-1:])
        if h.qk_norm == "unit length":
            q, k = F.normalize(q, dim=-1), F.normalize(k, dim=-1)
        scale = {"head": q.size(-1), "width": D, "none": 1}[h.scale] ** -0.5
        if h.kernel == "sdpa":
            dropout = 0.1 if h.trap == "dropout always" else 0
            return F.scaled_dot_product_attention(q, k, v, visible, dropout, scale=scale).transpose(1, 2).flatten(2)
        scores = torch.einsum("bhtc,bhsc->bhts", q * scale, k) if h.kernel == "einsum" else q @ k.mT * scale
        if h.trap == "zero is masked":
            visible = scores * visible != 0
        if h.fault == "alibi":
            scores = scores + torch.arange(q.size(2)) / 64
        return (scores.masked_fill(~visible, -1e9).softmax(-1) @ v).transpose(1, 2).flatten(2)


ACTIVATIONS = {"relu": F.relu, "gelu": F.gelu, "silu": lambda x: x * x.sigmoid(), "mish": F.mish}
ACTIVATIONS["relu2"] = lambda x: x.clamp(min=0) ** 2
ACTIVATIONS["gelu_tanh"] = lambda x: x / 2 * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh())


class MLP(Nameless):
    def __init__(self, h, activation):
        super().__init__()
        self.gate, self.activation = h.gate, activation
        self.put(up=nn.Linear(D, 80 if h.gate == "fused" else 40, h.bias), down=nn.Linear(40, D, h.bias))
        if h.gate in ("first", "second"):
            self.put(other=nn.Linear(D, 40, h.bias))

    def forward(self, x):
        act, y = ACTIVATIONS[self.activation], self["up"](x)
        if self.gate is None:
            return self["down"](act(y))
        a, b = y.chunk(2, -1) if self.gate == "fused" else (y, self["other"](x))
        return self["down"](act(a) * b if self.gate == "first" else a * act(b))


class Experts(nn.Module):
    def __init__(self, h):
        super().__init__()
        self.router, self.experts = nn.Linear(D, 2), nn.ModuleList([MLP(h, "relu"), MLP(h, "relu")])

    def forward(self, x):
        weights = self.router(x).softmax(-1)
        return sum(weights[..., n, None] * expert(x) for n, expert in enumerate(self.experts))


class Block(Nameless):
    def __init__(self, h, activation):
        super().__init__()
        self.h = h
        mlp = Experts(h) if h.fault == "experts" else MLP(h, activation)
        self.put(first=norm(h), attention=Attention(h), second=norm(h), mlp=mlp)

    def forward(self, x, visible):
        if self.h.fault == "parallel":
            return x + self["attention"](self["first"](x), visible) + self["mlp"](self["second"](x))
        if self.h.norm_first:
            x = x + self["attention"](self["first"](x), visible)
            return x + self["mlp"](self["second"](x))
        x = self["first"](x + self["attention"](x, visible))
        return self["second"](self["mlp"](x) + x)


@dataclasses.dataclass
class Output:
    hidden: torch.Tensor
    scores: torch.Tensor


def sinusoids(length):
    return (
        torch.arange(length)[:, None] / 10000 ** (torch.arange(D) // 2 * 2 / D) + torch.arange(D) % 2 * math.pi / 2
    ).sin()


class Hobby(Nameless):
    def __init__(self, **habits):
        super().__init__()
        self.h = h = SimpleNamespace(**{name: values[0] for name, values in HABITS.items()} | habits)
        activations = {"mish": ["mish"] * 2, "last block": ["gelu", "gelu_tanh"]}.get(h.fault, [h.activation] * 2)
        self.put(tokens=nn.Embedding(V, D), blocks=nn.ModuleList(Block(h, name) for name in activations))
        self.put(last=norm(h) if h.final_norm else nn.Identity(), head=nn.Linear(D, V, h.bias))
        if h.tied:
            self["head"].weight = self["tokens"].weight
        if h.positions == "table" or h.trap == "unused table":
            self.put(table=nn.Embedding(WINDOW, D))
        if h.positions == "parameter":
            self.put(places=nn.Parameter(torch.randn(1, WINDOW, D)))
        if h.positions == "sinusoids":
            self.register_buffer("waves", sinusoids(500))
        if h.trap == "blocks twice":
            self.put(again=nn.Sequential(*self["blocks"]))
        self.history = []
        self.cache = torch.ones(9, 9, dtype=torch.bool)
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("triangle", torch.ones(WINDOW, WINDOW).tril())

    def logits(self, ids, visible=None):
        h, T = self.h, ids.size(1)
        if visible is None:
            visible = self.triangle[:T, :T].bool()
        visible = {"no mask": visible | True, "local": visible.triu(-24)}.get(h.fault, visible)
        if h.trap == "growing cache":
            if len(self.cache) < T:
                self.cache = torch.ones(T, T, dtype=torch.bool)
            visible = visible & self.cache[:T, :T]
        if h.trap == "padding mask":
            visible = visible & (ids != 0) | torch.eye(T, dtype=torch.bool)
        if h.trap == "counts its calls":
            self.calls += 1
            self.latest = ids
            self.history.append(T)
        x = self["tokens"](ids) * h.embedding_scale
        if h.positions == "table":
            x = x + self["table"](torch.arange(T))
        elif h.positions == "parameter":
            x += self["places"][:, :T]
        elif h.positions in ("sinusoids", "unsaved"):
            x = x + (self.waves[:T] if h.positions == "sinusoids" else sinusoids(T))
        x = F.dropout(x, 0.1, self.training or h.trap == "dropout always")
        if h.fault == "embedding norm":
            x = F.layer_norm(x, (D,))
        for block in self["blocks"]:
            x = block(x, visible)
        logits = self["head"](self["last"](x)) * h.logit_scale
        if h.fault == "hard cap":
            logits = logits.clamp(max=1)
        return h.logit_cap * (logits / h.logit_cap).tanh() if h.logit_cap else logits

    def finish(self, logits, targets):
        loss = None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        return {
            "logits": logits,
            "pair": (logits, loss),
            "dict": {"loss": loss, "out": logits},
            "dataclass": Output(torch.zeros(1, 1, D), logits),
            "loss": loss,
            "last": logits[:, -1],
            "last unless targets": (logits[:, [-1]] if targets is None else logits, loss),
            "log-probabilities": logits.log_softmax(-1) if self.h.returns == "log-probabilities" else None,
        }[self.h.returns]

    def forward(self, ids, targets=None):
        assert self.h.takes != "full windows" or ids.size(1) == WINDOW
        return self.finish(self.logits(ids.T if self.h.takes == "time first" else ids), targets)


class NeedsMask(Hobby):
    def forward(self, ids, mask, targets=None):
        return self.finish(self.logits(ids, mask.bool() & self.triangle[: ids.size(1), :1].bool()), targets)


def hobby(**habits):
    random.seed(str(habits))
    return (NeedsMask if habits.get("takes") == "mask" else Hobby)(**habits)


@torch.no_grad()
def trained(model):
    """Weights as unlike their starting values as training leaves them."""
    for parameter in model.parameters():
        parameter.add_(torch.randn(parameter.shape) * 0.15)
    return model
