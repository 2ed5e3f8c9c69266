"""from_checkpoint, and what a state_dict records."""

import argparse

import pytest
import safetensors.torch
import torch
from helpers import SHAPE, assert_same_logits, rezip, tiny
from reference import Twin, scramble
from torch import nn

from modeling_tinyllm import TinyLM


def load(tmp_path, checkpoint, **options):
    torch.save(checkpoint, tmp_path / "run.pt")
    return TinyLM.from_checkpoint(tmp_path / "run.pt", trust=True, **options)


def test_our_checkpoints_describe_themselves(any_model, tmp_path):
    assert_same_logits(load(tmp_path, any_model.state_dict()), any_model)
    assert_same_logits(load(tmp_path, {"model": nn.DataParallel(any_model).state_dict()}), any_model)


def test_head_count_and_activation_are_never_guessed(tmp_path):
    twin = scramble(Twin())
    state = twin.state_dict()
    assert_same_logits(load(tmp_path, {"model": state, "hparams": {"n_head": 4}}), twin)
    assert_same_logits(load(tmp_path, {"model": state}, n_head=4), twin)
    with pytest.raises(ValueError, match="head count.*--n-head"):
        load(tmp_path, {"model": state})
    with pytest.raises(ValueError, match="2 from you, but 4 from hparams"):
        load(tmp_path, {"model": state, "hparams": {"n_head": 4}}, n_head=2)
    with pytest.raises(ValueError, match="2 from you, but 4 from config.model"):
        load(tmp_path, {"model": state, "config": {"model": {"num_heads": 4}}}, n_head=2)
    with pytest.raises(ValueError, match="does not record its activation"):
        load(tmp_path, dict(tiny(final_norm="layernorm").state_dict()), n_head=4)
    assert not load(tmp_path, {"model": state, "hparams": {"n_head": 4, "norm_first": False}}).config.norm_first
    with pytest.raises(ValueError, match="1e-06 from hparams, but 1e-05"):
        load(tmp_path, {"model": state, "hparams": {"n_head": 4, "layer_norm_eps": 1e-6}})


@pytest.mark.parametrize(("rows", "used"), [(299, False), (300, True), (428, True), (429, False)])
def test_the_tokenizer_beside_a_checkpoint_must_fit(tokenizer, tmp_path, rows, used):
    tokenizer.save(tmp_path / "tokenizer.json")
    loaded = load(tmp_path, tiny(vocab_size=rows).state_dict())
    assert (loaded.tokenizer is not None) == used
    if not used:
        with pytest.raises(ValueError, match=f"300 tokens and the embedding {rows} rows"):
            loaded.complete("a")


def test_objects_in_a_checkpoint_are_named_and_not_run(model, tmp_path):
    with pytest.raises(ValueError, match="argparse.Namespace.*export"):
        load(tmp_path, {"model": model.state_dict(), "hparams": argparse.Namespace(n_head=4)})


def test_an_old_torch_needs_trust(model, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1+cpu"))
    assert_same_logits(load(tmp_path, model.state_dict()), model)
    with pytest.raises(ValueError, match="torch 2.9.1.*trust=True"):
        TinyLM.from_checkpoint(tmp_path / "run.pt")


COPIES = {
    "cpu": lambda state: {k: v.cpu() for k, v in state.items()},
    "half": lambda state: {k: v.bfloat16() for k, v in state.items()},
    "average": lambda state: {k: v * 0.3 + v * 0.7 for k, v in state.items()},
    "safetensors": lambda state: safetensors.torch.load(
        safetensors.torch.save({k: v.clone() for k, v in state.items()})
    ),
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_copied_state_dict_still_knows_its_activation(export, tmp_path, copy):
    state = COPIES[copy](tiny(activation="relu").state_dict())
    assert load(tmp_path, state, n_head=4).config.activation == "relu"
    assert export(state, "--n-head", 4, "--trust-checkpoint").config.activation == "relu"
    tiny(activation="relu").load_state_dict(state)
    with pytest.raises(RuntimeError, match="activation=relu"):
        tiny().load_state_dict(state)


def test_state_dicts_without_a_record_keep_loading():
    assert list(tiny().state_dict()) == list(Twin().state_dict())
    twin, model = scramble(Twin(activation="relu")), TinyLM(**SHAPE, activation="relu")
    model.load_state_dict(twin.state_dict())
    assert_same_logits(model, twin)


@pytest.mark.parametrize("copy", [lambda state: state, COPIES["cpu"]])
def test_a_changed_model_is_never_loaded_as_a_plain_one(export, model, tmp_path, copy):
    model.blocks.layers[1].norm_first = False
    checkpoint = {"model": copy(model.state_dict()), "hparams": {"n_head": 4, "activation": "gelu"}}
    with pytest.raises(ValueError, match="layers were changed"):
        load(tmp_path, checkpoint)
    assert "layers were changed" in export.refusal(checkpoint, "--trust-checkpoint")
    model.load_state_dict(checkpoint["model"])


def test_compiling_a_layer_is_no_change(model, tmp_path):
    model.blocks.layers[1] = torch.compile(model.blocks.layers[1], backend="eager")
    assert_same_logits(load(tmp_path, model.state_dict()), tiny())


def test_a_setting_at_any_depth_and_in_any_case(tmp_path):
    settings = {"a": {"b": [{"c": {"d": {"FFN_activation": "ReLU", "num_heads": 4}}}]}}
    twin = scramble(Twin(activation="relu"))
    assert_same_logits(load(tmp_path, {"model": twin.state_dict(), **settings}), twin)


def test_the_prefix_that_the_harness_recommends(model, tmp_path):
    assert_same_logits(load(tmp_path, {"model": nn.ModuleDict({"net": model}).state_dict()}), model)


def test_a_checkpoint_that_was_zipped_again(model, tmp_path):
    torch.save(model.state_dict(), tmp_path / "run.pt")
    assert_same_logits(TinyLM.from_checkpoint(rezip(tmp_path / "run.pt"), trust=True), model)


@pytest.mark.parametrize("other", [{"activation": "relu"}, {"n_head": 2}, {"norm_first": False}])
def test_our_state_dict_never_loads_as_another_model(model, other):
    with pytest.raises(RuntimeError, match=f"{next(iter(other))}="):
        tiny(**other).load_state_dict(model.state_dict())
    assert tiny(**other).load_state_dict(model.state_dict(), strict=False).missing_keys == []


def test_a_second_models_record_is_not_taken(tmp_path):
    first, second = (tiny(positions="rope", rope_theta=theta).state_dict() for theta in (50.0, 500.0))
    with pytest.raises(ValueError, match="rope_theta is in conflict"):
        load(tmp_path, {"model": first, "teacher": second})
