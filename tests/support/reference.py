"""Independent truth: models made of torch's own layers, and generation without a cache. Nothing here imports ours."""

import torch
import torch.nn.functional as F
from torch import nn


class Twin(nn.Module):
    """The architecture under the harness's names."""

    def __init__(self, vocab_size=300, d_model=32, n_head=4, n_layer=2, d_ff=64, block_size=16, activation="gelu"):
        super().__init__()
        self.block_size = block_size
        self.tok, self.pos = nn.Embedding(vocab_size, d_model), nn.Embedding(block_size, d_model)
        layer = nn.TransformerEncoderLayer(d_model, n_head, d_ff, 0.0, activation, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(layer, n_layer, nn.RMSNorm(d_model), enable_nested_tensor=False)
        self.head = nn.Linear(d_model, vocab_size, bias=False)
        self.head.weight = self.tok.weight

    def forward(self, ids):
        length = ids.shape[1]
        x = self.tok(ids) + self.pos(torch.arange(length))
        return self.head(self.blocks(x, nn.Transformer.generate_square_subsequent_mask(length), is_causal=True))


class Lesson(nn.Module):
    """The architecture under the MiniGPT lesson's names."""

    def __init__(self, vocab_size, width=32, heads=4, block_size=16):
        super().__init__()
        self.block_size = block_size
        self.tok_emb, self.pos_emb = nn.Embedding(vocab_size, width), nn.Embedding(block_size, width)
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {
                    "ln1": nn.LayerNorm(width),
                    "attn": nn.MultiheadAttention(width, heads, batch_first=True),
                    "ln2": nn.LayerNorm(width),
                    "ff": nn.Sequential(nn.Linear(width, 4 * width), nn.ReLU(), nn.Linear(4 * width, width)),
                }
            )
            for _ in range(2)
        )
        self.ln, self.head = nn.LayerNorm(width), nn.Linear(width, vocab_size)

    def forward(self, ids):
        places = torch.arange(ids.shape[1])
        x = self.tok_emb(ids) + self.pos_emb(places)
        for block in self.blocks:
            x = x + block.attn(*[block.ln1(x)] * 3, attn_mask=places > places[:, None])[0]
            x = x + block.ff(block.ln2(x))
        return self.head(self.ln(x))


class Nano(nn.Module):
    """The architecture under nanoGPT's names."""

    def __init__(self, vocab_size, bias, width=32, heads=4, block_size=16):
        super().__init__()

        def block():
            attn = {"c_attn": nn.Linear(width, 3 * width, bias), "c_proj": nn.Linear(width, width, bias)}
            mlp = {"c_fc": nn.Linear(width, 4 * width, bias), "c_proj": nn.Linear(4 * width, width, bias)}
            norms = {name: nn.LayerNorm(width, bias=bias) for name in ("ln_1", "ln_2")}
            return nn.ModuleDict({"attn": nn.ModuleDict(attn), "mlp": nn.ModuleDict(mlp), **norms})

        tables = {"wte": nn.Embedding(vocab_size, width), "wpe": nn.Embedding(block_size, width)}
        body = {"h": nn.ModuleList([block(), block()]), "ln_f": nn.LayerNorm(width, bias=bias)}
        self.transformer, self.heads = nn.ModuleDict(tables | body), heads
        self.lm_head = nn.Linear(width, vocab_size, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, ids):
        x = self.transformer.wte(ids) + self.transformer.wpe.weight[: ids.shape[1]]
        for block in self.transformer.h:
            parts = block.attn.c_attn(block.ln_1(x)).chunk(3, -1)
            x = x + block.attn.c_proj(attend(*parts, self.heads))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x))))
        return self.lm_head(self.transformer.ln_f(x))


def attend(q, k, v, heads, scale=None):
    parts = [part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (q, k, v)]
    return F.scaled_dot_product_attention(*parts, is_causal=True, scale=scale).transpose(1, 2).flatten(2)


def named(**parts):
    module = nn.Module()
    for name, part in parts.items():
        module.register_buffer(name, part) if type(part) is torch.Tensor else setattr(module, name, part)
    return module


class Video(nn.Module):
    """The architecture under the names of Karpathy's video."""

    def __init__(self, vocab_size, scale):
        super().__init__()

        def head():
            layers = {name: nn.Linear(32, 8, bias=False) for name in ("key", "query", "value")}
            return named(**layers, tril=torch.ones(16, 16).tril())

        def block():
            sa = named(heads=nn.ModuleList(head() for _ in range(4)), proj=nn.Linear(32, 32))
            ffwd = named(net=nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)))
            return named(sa=sa, ffwd=ffwd, ln1=nn.LayerNorm(32), ln2=nn.LayerNorm(32))

        self.scale = (8 if scale == "head" else 32) ** -0.5
        self.token_embedding_table, self.position_embedding_table = nn.Embedding(vocab_size, 32), nn.Embedding(16, 32)
        self.blocks = nn.ModuleList([block(), block()])
        self.ln_f, self.lm_head = nn.LayerNorm(32), nn.Linear(32, vocab_size)

    def forward(self, ids):
        x = self.token_embedding_table(ids) + self.position_embedding_table.weight[: ids.shape[1]]
        for block in self.blocks:
            y = block.ln1(x)
            heads = [attend(head.query(y), head.key(y), head.value(y), 1, self.scale) for head in block.sa.heads]
            x = x + block.sa.proj(torch.cat(heads, -1))
            x = x + block.ffwd.net(block.ln2(x))
        return self.lm_head(self.ln_f(x))


class Book(nn.Module):
    """The architecture under the names of Raschka's book."""

    def __init__(self, vocab_size, qkv_bias):
        super().__init__()

        def norm():
            return named(scale=nn.Parameter(torch.ones(32)), shift=nn.Parameter(torch.zeros(32)))

        def block():
            layers = {f"W_{name}": nn.Linear(32, 32, qkv_bias) for name in ("query", "key", "value")}
            att = named(**layers, out_proj=nn.Linear(32, 32), mask=torch.ones(16, 16).triu(1))
            ff = named(layers=nn.Sequential(nn.Linear(32, 128), nn.GELU("tanh"), nn.Linear(128, 32)))
            return named(att=att, ff=ff, norm1=norm(), norm2=norm())

        self.tok_emb, self.pos_emb = nn.Embedding(vocab_size, 32), nn.Embedding(16, 32)
        self.trf_blocks = nn.ModuleList([block(), block()])
        self.final_norm, self.out_head = norm(), nn.Linear(32, vocab_size, bias=False)

    def forward(self, ids):
        def normed(x, norm):
            return F.layer_norm(x, (32,), norm.scale, norm.shift)

        x = self.tok_emb(ids) + self.pos_emb.weight[: ids.shape[1]]
        for block in self.trf_blocks:
            y, att = normed(x, block.norm1), block.att
            x = x + att.out_proj(attend(att.W_query(y), att.W_key(y), att.W_value(y), 4))
            x = x + block.ff.layers(normed(x, block.norm2))
        return self.out_head(normed(x, self.final_norm))


@torch.no_grad()
def scramble(model, seed=0):
    """Give every weight, bias and gain a value that shows in the logits, so that no mistake hides."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 2:
            parameter.copy_(noise * 1.5 / parameter.size(1) ** 0.5)
        else:
            parameter.copy_(noise * 0.1 + name.endswith(("weight", "scale")))
    return model.eval()


@torch.no_grad()
def uncached(model, ids, count, temperature=0.8, top_k=40, generator=None, slide=1):
    """Run the whole window for every token, and draw with torch.multinomial."""
    start = max(0, ids.shape[1] - model.block_size)
    for _ in range(count):
        if ids.shape[1] - start > model.block_size:
            start += slide
        scores = model(ids[:, start:])[:, -1]
        if top_k:
            floor = scores.sort(descending=True).values[:, :top_k].amin(1, keepdim=True)
            scores = torch.where(scores >= floor, scores, -torch.inf)
        if temperature:
            token = torch.multinomial(F.softmax(scores / temperature, 1), 1, generator=generator)
        else:
            token = scores.argmax(1, keepdim=True)
        ids = torch.hstack([ids, token])
    return ids
