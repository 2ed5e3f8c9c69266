"""Measuring the head count and the activation."""

import pytest
import torch
from helpers import ROOT, download, tiny


@pytest.fixture
def sample(demo, tmp_path):
    """Stories like the training text."""
    stories = demo.complete(["<|endoftext|>"] * 8, seed=0)
    (tmp_path / "sample.txt").write_text("\n".join(stories), "utf-8")
    return "--sample-text", tmp_path / "sample.txt", "--tokenizer", ROOT / "tokenizer.json"


def test_the_demo_models_count_is_found(export, demo, sample):
    assert export(dict(demo.state_dict()), *sample).config == demo.config
    assert "6, from a measurement" in export.said and "  192 " in export.said


def test_a_stated_count_that_loses_is_refused(export, demo, sample):
    assert "n_head 4 (from you) clearly loses to 6" in export.refusal(dict(demo.state_dict()), *sample, "--n-head", 4)
    assert export(dict(demo.state_dict()), "--n-head", 4).config.n_head == 4


@pytest.mark.parametrize("seed", range(3))
def test_random_weights_have_no_winner(export, sample, seed):
    state = dict(tiny(seed, vocab_size=2048).state_dict())
    assert "no clear winner" in export.refusal(state, *sample)
    assert export(state, *sample, "--n-head", 2).config.n_head == 2
    assert "no clear winner" in export.said


def test_an_assumed_activation_gives_way_and_a_stated_one_is_refused(export, demo, sample):
    names = {"tok.": "tok_emb.", "pos.": "pos_emb.", "blocks.norm.": "ln.", "layers.": "", "self_attn": "attn"}
    names |= {"norm": "ln", "linear1": "ff.0", "linear2": "ff.2"}
    state = dict(demo.state_dict()) | {"blocks.norm.bias": torch.zeros(192)}
    for ours, theirs in names.items():
        state = {name.replace(ours, theirs): tensor for name, tensor in state.items()}
    assert export(state, "--n-head", 6).config.activation == "relu"
    assert export(state, *sample, "--force").config.activation == "gelu"
    assert "relu (from you) clearly loses to gelu" in export.refusal(state, *sample, "--force", "--activation", "relu")


def test_too_little_text(export, demo, sample):
    sample[1].write_text("Once upon a time")
    assert "has 4 tokens: give more than 512" in export.refusal(demo.state_dict(), *sample)


def test_distilgpt2_has_12(export, sample):
    folder = download("distilbert/distilgpt2", "model.safetensors", "tokenizer.json")
    (weights := export.checkpoint.with_name("weights.safetensors")).symlink_to(folder / "model.safetensors")
    sample[1].write_text(sample[1].read_text("utf-8")[:2700], "utf-8")
    assert export(weights, *sample[:3], folder / "tokenizer.json").config.n_head == 12
