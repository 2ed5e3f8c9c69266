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
            heads = [part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts]
            x = x + block.attn.c_proj(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(F.gelu(block.mlp.c_fc(block.ln_2(x))))
        return self.lm_head(self.transformer.ln_f(x))


@torch.no_grad()
def scramble(model, seed=0):
    """Give every weight, bias and gain a value that shows in the logits, so that no mistake hides."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() == 2:
            parameter.copy_(noise * 1.5 / parameter.size(1) ** 0.5)
        else:
            parameter.copy_(noise * 0.1 + name.endswith("weight"))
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
