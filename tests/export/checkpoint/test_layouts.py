"""Other projects' names, wrappers and vocabularies."""

import argparse
import collections
import dataclasses
import enum
import os
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from helpers import IDS, TEXT, assert_same_logits, download, edit_json, seeded, train_bpe
from reference import Lesson, Nano, Twin, scramble, uncached
from torch import nn


@pytest.fixture
def twin():
    return scramble(Twin())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("read_as", ["utf-8", "utf-8-sig"])
def test_minigpt(export, tmp_path, encoding, read_as):
    (path := tmp_path / "대화.txt").write_text(TEXT, encoding, newline="\r\n")
    chars = sorted(set(path.read_text(read_as)))
    lesson = scramble(Lesson(len(chars)))
    model = export(lesson.state_dict(), "--chars", path, "--n-head", 4)
    assert_same_logits(model, lesson, 1e-5)
    ids = uncached(lesson, torch.tensor([[chars.index(c) for c in "고객: "]]), 80, 1.0, None, seeded(1))
    text = model.complete("고객: ", 80, temperature=1.0, top_k=None, generator=seeded(1), slide=1)
    assert "고객: " + text == "".join(chars[i] for i in ids[0])


def test_chars_of_another_text(export, tmp_path):
    (tmp_path / "text.txt").write_text("abc")
    error = export.refusal(Lesson(50).state_dict(), "--chars", tmp_path / "text.txt", "--n-head", 4)
    assert "has 3 different characters, but the checkpoint has 50" in error


@pytest.mark.parametrize(
    "held",
    [{"chars": "zab"}, {"chars": list("zab")}, {"stoi": {"a": 1, "z": 0, "b": 2}}, {"itos": dict(enumerate("zab"))}],
)
def test_a_vocabulary_in_the_checkpoint(export, tmp_path, held):
    checkpoint = {"model": Lesson(3).state_dict(), "config": {"num_heads": 4}, **held}
    (tmp_path / "text.txt").write_text("zab")
    assert "from --chars differs" in export.refusal(checkpoint, "--chars", tmp_path / "text.txt")
    assert export(checkpoint).tokenizer.encode("abz") == [1, 2, 0]


@pytest.mark.parametrize(
    "held",
    [
        {"chars": list("ab")},
        {"chars": set("zab")},
        {"args": {"chars": "a.md"}},
        {"chars": "zab", "stoi": {"the": 0, "a": 1, "b": 2}},
    ],
)
def test_characters_that_may_not_be_the_ids_of_training_are_not_used(export, held):
    assert export({"model": Lesson(3).state_dict(), **held}, "--n-head", 4).tokenizer is None


def test_settings_beside_a_learning_rate_and_a_parameter_count(export, twin):
    assert export({"model": twin.state_dict(), "config": {"n_head": 2, "lr": 0.01, "params": 9}}).config.n_head == 2


def test_settings_are_found_under_any_key(export, twin):
    model = export({"model": twin.state_dict(), "model_kwargs": {"n_head": numpy.int64(2), "hidden_act": "relu"}})
    assert (model.config.n_head, model.config.activation) == (2, "relu")


@pytest.mark.parametrize("bias", [False, True])
def test_nanogpt(export, tokenizer, tmp_path, bias):
    nano = scramble(Nano(320, bias))
    state = nano.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 16, 16).tril()}
    checkpoint = {"model": state, "model_args": {"n_head": 4}, "config": {"init_from": "resume", "n_head": 12}}
    tokenizer.save(tmp_path / "tokenizer.json")
    model = export(checkpoint | {"best_val_loss": torch.tensor(1.5)})
    assert_same_logits(model, nano, 1e-5)
    assert model.tokenizer.vocab_size == 300 and "nanoGPT" in export.said


@pytest.fixture
def gpt2(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=300, n_positions=16, n_embd=32, n_layer=2, n_head=4, n_inner=32)
    model = scramble(transformers.GPT2LMHeadModel(config))
    model.save_pretrained(tmp_path / "gpt2")
    return model


def test_gpt2_folder_with_the_older_tokenizer_files(export, gpt2, tmp_path):
    theirs = train_bpe(specials=["<|endoftext|>"])
    theirs.model.save(str(tmp_path / "gpt2"))
    model = export(tmp_path / "gpt2")
    torch.testing.assert_close(model(IDS), gpt2(IDS).logits, atol=1e-4, rtol=0)
    assert model.tokenizer.encode(TEXT + "<|endoftext|>") == theirs.encode(TEXT + "<|endoftext|>").ids
    assert model.config.eos_token_id == 0


@pytest.mark.parametrize(
    "setting",
    [
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"activation_function": "mish"},
        {"model_type": "mixtral"},
    ],
)
def test_a_gpt2_setting_that_cannot_be_reproduced(export, gpt2, tmp_path, setting):
    edit_json(tmp_path / "gpt2/config.json", **setting)
    assert repr(*setting.values()) in export.refusal(tmp_path / "gpt2")


def test_a_gpt2_with_another_epsilon(export, gpt2, tmp_path):
    edit_json(tmp_path / "gpt2/config.json", layer_norm_epsilon=0.01)
    expected = type(gpt2).from_pretrained(tmp_path / "gpt2")(IDS).logits
    torch.testing.assert_close(export(tmp_path / "gpt2")(IDS), expected, atol=1e-4, rtol=0)


def test_distilgpt2(export):
    transformers = pytest.importorskip("transformers")
    folder = download("distilbert/distilgpt2", "config.json", "model.safetensors", "tokenizer.json")
    model, theirs = export(folder), transformers.GPT2LMHeadModel.from_pretrained(folder)
    ids = torch.tensor([model.tokenizer.encode("The little fox did not like the rain, so")])
    with torch.no_grad():
        torch.testing.assert_close(model(ids), theirs(ids).logits, atol=1e-3, rtol=0)
    greedy = theirs.generate(ids, max_new_tokens=25, do_sample=False)[0, ids.size(1) :]
    assert model.complete("The little fox did not like the rain, so", 25, temperature=0) == model.tokenizer.decode(
        greedy
    )


def test_our_own_folder(export, model, folder):
    assert export(folder).complete("Once", seed=1) == model.complete("Once", seed=1)


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict", "anything"])
@pytest.mark.parametrize("prefix", ["", "model._orig_mod.module.", "module.gpt._orig_mod."])
def test_weights_are_found_by_structure(export, twin, key, prefix):
    state = {prefix + name: tensor for name, tensor in twin.state_dict().items()}
    assert_same_logits(export({key: state, "config": {"model": {"n_head": 4}}}), twin)


def test_a_state_dict_in_a_tuple(export, twin):
    assert_same_logits(
        export((twin.state_dict(), torch.optim.Adam(twin.parameters()).state_dict()), "--n-head", 4), twin
    )


def test_safetensors_that_kept_only_the_head_of_a_tied_pair(export, twin, tmp_path):
    safetensors.torch.save_model(twin, tmp_path / "run.safetensors")
    assert_same_logits(export(tmp_path / "run.safetensors", "--n-head", 4), twin)


def test_the_user_chooses_among_several_sets(export, twin):
    average = torch.optim.swa_utils.AveragedModel(scramble(Twin(), 1))
    for checkpoint in (
        {"model": twin.state_dict(), "ema": average.state_dict()},
        nn.ModuleDict({"model": twin, "ema": average}).state_dict(),
    ):
        assert "model, ema. Choose with --weights" in export.refusal(checkpoint, "--n-head", 4, "--force")
        assert_same_logits(export(checkpoint, "--n-head", 4, "--weights", "ema", "--force"), average.module)


@dataclasses.dataclass
class Settings:
    n_head: int


class Attributes(dict):
    pass


class Items(list):
    pass


class Colour(enum.Enum):
    RED = 1


class Toucher:
    """Makes a file or a folder when it is unpickled."""

    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("holder", [dict, argparse.Namespace, Attributes, lambda **more: [Settings(4), more][0]])
def test_objects_open_without_running(export, twin, tmp_path, holder):
    objects = {"loss": nn.CrossEntropyLoss(), "best": numpy.float64(1), "array": numpy.ones(2), "items": Items([1, 2])}
    objects |= {
        "colour": Colour.RED,
        "counts": collections.defaultdict(int, a=1),
        "trap": Toucher(open, str(tmp_path / "ran"), "w"),
    }
    checkpoint = {"model": twin.state_dict(), "hparams": holder(n_head=4, data=Path("data")), "more": objects}
    assert_same_logits(export(checkpoint), twin)
    assert not (tmp_path / "ran").exists() and "numpy" in export.said


def test_a_call_to_the_operating_system_is_refused(export, twin, tmp_path):
    assert "mkdir, which torch refuses" in export.refusal([twin.state_dict(), Toucher(os.mkdir, str(tmp_path / "ran"))])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("recorded", "name"),
    [(nn.GELU("tanh"), "gelu_tanh"), (nn.functional.relu, "relu"), (nn.ReLU, "relu"), ("GELU", "gelu")],
)
def test_a_recorded_activation(export, twin, recorded, name):
    assert (
        export({"model": twin.state_dict(), "hparams": {"n_head": 4, "activation": recorded}}).config.activation == name
    )


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"model": model, "step": 1}])
def test_a_whole_pickled_model_gets_a_line_that_converts_it(export, twin, tmp_path, monkeypatch, wrap):
    monkeypatch.chdir(tmp_path)
    exec(export.refusal(wrap(twin)).splitlines()[-1].strip())
    assert_same_logits(export(tmp_path / "weights.pt", "--n-head", 4), twin)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {"layers.0.wq.weight": torch.ones(2, 2)}, "did not match: layers.0.wq.weight"),
        (lambda state: state | {"blocks.layers.0.gate.weight": torch.ones(2)}, "did not match: blocks.layers.0.gate"),
        (lambda state: state | {"mask": torch.ones(16, 16).tril().triu(-3)}, "did not match: mask"),
        (
            lambda state: {f"body.{k}" if "head" not in k else k: v for k, v in state.items()},
            "did not match: head.weight",
        ),
        (
            lambda state: {k: v for k, v in state.items() if "1.norm2.bias" not in k},
            "lack tensors (1): blocks.layers.1",
        ),
        (lambda state: {"head": {"weight": state.pop("head.weight") + 1}, "model": state}, "not match: head.weight"),
        (lambda state: {f"net.{k}": v for k, v in state.items()} | {"shift": torch.ones(300)}, "not match: shift"),
        (lambda state: state | {"pos.weight": state["pos.weight"].to("meta")}, "pos.weight is a meta"),
        (lambda state: [1, 2], "holds no state_dict"),
    ],
)
def test_what_does_not_match_is_named(export, twin, change, message):
    assert message in export.refusal(change(twin.state_dict()), "--n-head", 4)
