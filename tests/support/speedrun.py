"""A GPT with nanochat's names and arithmetic, and with the later tricks of its kind. Nothing here imports ours."""

import torch
import torch.nn.functional as F
from reference import named, scramble
from torch import nn

D, H, KV, WINDOW = 32, 4, 2, 24
SIZE = D // H


def rms(x):
    return F.rms_norm(x, x.shape[-1:])


class Speedrun(nn.Module):
    def __init__(self, vocab_size=50, tricks=(), tables=torch.float32):
        super().__init__()
        self.sequence_len, self.vocab_size, self.tricks = WINDOW, vocab_size, tricks

        def block():
            sizes = {"c_q": D, "c_k": KV * SIZE, "c_v": KV * SIZE, "c_proj": D}
            attn = named(**{name: nn.Linear(D, rows, bias=False) for name, rows in sizes.items()})
            return named(attn=attn, mlp=named(c_fc=nn.Linear(D, 4 * D, False), c_proj=nn.Linear(4 * D, D, False)))

        rows = vocab_size + -vocab_size % 64
        self.transformer = named(wte=nn.Embedding(rows, D), h=nn.ModuleList(block() for _ in range(3)))
        self.lm_head = nn.Linear(D, rows, bias=False)
        if tricks:
            self.resid_lambdas, self.x0_lambdas = nn.Parameter(torch.ones(3)), nn.Parameter(torch.zeros(3))
            self.value_embeds, self.smear_gate = nn.Embedding(rows, KV * SIZE), nn.Linear(6, 1)
            self.gain = nn.Parameter(torch.ones(SIZE))
        angles = torch.arange(10 * WINDOW).outer(1e4 ** -(torch.arange(0, SIZE, 2) / SIZE))
        self.register_buffer("cos", angles.cos().to(tables), persistent=False)
        self.register_buffer("sin", angles.sin().to(tables), persistent=False)
        scramble(self)

    def turn(self, x):
        cos, sin = self.cos[: x.size(2)], self.sin[: x.size(2)]
        a, b = x.chunk(2, -1)
        x = rms(torch.cat([a * cos + b * sin, b * cos - a * sin], -1))
        return x * self.gain if "QK_GAINS_AFTER" in self.tricks else x

    def forward(self, ids):
        x = rms(self.transformer.wte(ids))
        if "TOKEN_MIXING" in self.tricks:
            x = torch.cat([x[:, :1], x[:, 1:] + self.smear_gate(x[:, 1:, :6]).sigmoid() * x[:, :-1]], 1)
        streams, first_values = [x], None
        visible = torch.ones(ids.size(1), ids.size(1), dtype=torch.bool).tril()
        visible = visible.triu(-7) if "LOCAL_ATTENTION" in self.tricks else visible
        for n, block in enumerate(self.transformer.h):
            if "STREAM_SCALE" in self.tricks:
                x = self.resid_lambdas[n] * x
            if "EMBEDDING_AGAIN" in self.tricks and n:
                x = x + self.x0_lambdas[n] * streams[0]
            y = rms(x)
            q, k, v = block.attn.c_q(y), block.attn.c_k(y), block.attn.c_v(y)
            if "VALUE_EMBEDDINGS" in self.tricks and n == 1:
                v = v + self.value_embeds(ids)
            if "VALUE_RESIDUAL" in self.tricks:
                v, first_values = (v, v) if n == 0 else (v / 2 + first_values / 2, first_values)
            q, k, v = (part.unflatten(2, (-1, SIZE)).transpose(1, 2) for part in (q, k, v))
            k, v = (part.repeat_interleave(H // KV, 1) for part in (self.turn(k), v))
            mixed = F.scaled_dot_product_attention(self.turn(q), k, v, visible)
            x = x + block.attn.c_proj(mixed.transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(block.mlp.c_fc(rms(x)).relu() ** 2)
            streams.append(x)
        if "SKIP_CONNECTION" in self.tricks:
            x = x - 0.2 * streams[1]
        return 15 * (self.lm_head(rms(x))[..., : self.vocab_size] / 15).tanh()
