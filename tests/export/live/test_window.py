"""A live model's window is the length that it was trained on, or is asked for."""

import dataclasses
import types

import pytest
import torch
from plain_gpt import WINDOW, D, Plain, Rotary, largest_difference, sinusoids, transformers_model, variant
from torch import nn

from export import export
from modeling_tinyllm import TinyLM


class Tutorial(Plain):
    def __init__(self, length=5000, **attributes):
        super().__init__(**attributes)
        self.pos = nn.Module()
        self.pos.register_buffer("pe", sinusoids(length))

    def embed(self, ids):
        return self.tok(ids) + self.pos.pe[: ids.size(1)]


@dataclasses.dataclass
class Settings:
    sequence_len: int = WINDOW


def with_part(model, **attributes):
    vars(model.layers[0]).update(attributes)
    return model


class Generates(Tutorial):
    def generate(self, ids, count, temperature=1.0):
        print("writing")
        try:
            return self(ids[:, -WINDOW:]).argmax(-1)
        finally:
            self.train()


class Streams(Tutorial):
    def sample(self, tokens, *, count):
        yield self(torch.tensor([tokens[-WINDOW:]]))


class RemembersItsLastLength(Plain):
    def embed(self, ids):
        self.seq_len = ids.size(1)
        return super().embed(ids)


def frozen_sinusoids():
    model = Plain()
    model.pos = nn.Embedding.from_pretrained(sinusoids(1000) * 0.1)
    return model


def masked_to_match():
    model = type("Masked", (Tutorial,), {"add": lambda self, x, branch, n: x + branch + 0 * self.mask[0, 0]})(1024)
    model.register_buffer("mask", torch.ones(1024, 1024).tril())
    return model


STATED = {
    "block_size beside sinusoids": lambda: Tutorial(block_size=WINDOW),
    "block_size beside a learned table": lambda: Plain(512, block_size=WINDOW),
    "sequence_len in a config": lambda: Rotary(block_size=None, config=Settings()),
    "a dict in a namespace": lambda: Plain(512, args=types.SimpleNamespace(model={"CTX_LEN": WINDOW})),
    "in a part": lambda: with_part(Plain(512), context_length=WINDOW),
    "a tensor in a config with a short name": lambda: Plain(512, c={"block_size": torch.tensor(WINDOW)}),
    "beside vague names": lambda: Plain(512, block_size=WINDOW, window_size=8, config={"max_length": 20}),
    "not a config class's default": lambda: variant(config_class=type("Defaults", (), {"block_size": 8}))(),
    "a generator over a list crops": Streams,
    "the smallest of several": lambda: Plain(512, max_seq_len=64, max_len=100, cfg={"n_ctx": WINDOW}),
    "forward crops": lambda: variant(forward=lambda self, ids: Plain.forward(self, ids[:, -WINDOW:]))(512),
    "generate crops": Generates,
    "an offset": lambda: variant(embed=lambda s, ids: s.tok(ids) + s.pos(torch.arange(ids.size(1)) + 2))(WINDOW + 2),
    "the whole table is added": lambda: variant(embed=lambda self, ids: self.tok(ids) + self.pos.weight)(),
    "the whole table is looked up": lambda: variant(embed=lambda s, ids: s.tok(ids) + s.pos(torch.arange(WINDOW)))(),
    "a length that follows the input": lambda: RemembersItsLastLength(seq_len=9),
}


@pytest.mark.parametrize("case", STATED)
def test_the_smallest_length_that_is_stated_or_cropped_to(tmp_path, capsys, case):
    model = STATED[case]()
    assert export(model, tmp_path).config.block_size == WINDOW
    assert capsys.readouterr() == ("", "") and not model.training
    assert largest_difference(TinyLM.from_pretrained(tmp_path), model) < 1e-4


BOUNDS = {
    "sinusoids": Tutorial,
    "short sinusoids": lambda: Tutorial(200),
    "max_len": lambda: Tutorial(512, max_len=512),
    "the tutorial's length under a window's name": lambda: Tutorial(max_seq_len=5000),
    "a part's max_seq_len": lambda: with_part(Tutorial(512), max_seq_len=512),
    "max_len under a learned table": lambda: Plain(512, max_len=64),
    "a vague name": lambda: Plain(512, window=64),
    "rotary tables": lambda: Rotary(block_size=None),
    "sinusoids as a parameter": frozen_sinusoids,
    "a mask as long as the sinusoids": masked_to_match,
}


@pytest.mark.parametrize("case", BOUNDS)
def test_a_size_that_only_bounds_is_no_window(tmp_path, case):
    with pytest.raises(ValueError, match="only bounds the model's window: pass block_size=N"):
        export(BOUNDS[case](), tmp_path)
    assert export(BOUNDS[case](), tmp_path, block_size=WINDOW).config.block_size == WINDOW


def test_opt_needs_no_hint(tmp_path):
    model = transformers_model("OPT", ffn_dim=48, word_embed_proj_dim=D)
    assert export(model, tmp_path).config.block_size == 24
    assert largest_difference(TinyLM.from_pretrained(tmp_path), model) < 1e-4


def test_a_block_size_for_a_model_that_takes_only_full_windows(tmp_path):
    with pytest.raises(ValueError, match=f"takes only windows of {WINDOW} tokens: leave block_size= out"):
        export(STATED["the whole table is added"](), tmp_path, block_size=16)


@pytest.mark.parametrize("case", ["an offset", "forward crops"])
def test_a_block_size_that_is_too_long_is_told_the_limit(tmp_path, case):
    with pytest.raises(ValueError, match=f"block_size can be up to {WINDOW}$"):
        export(STATED[case](), tmp_path, block_size=WINDOW + 1)
