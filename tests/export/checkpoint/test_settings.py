"""A recorded setting is never missed, however it is held."""

import argparse
import collections
import dataclasses
import enum
import functools
import types

import numpy
import pytest
import torch
from helpers import assert_same_logits
from reference import Twin, scramble
from torch import nn

from modeling_tinyllm import TinyLM

Named = collections.namedtuple("Named", "width activation")


@dataclasses.dataclass(slots=True)
class Slots:
    activation: str


class Kind(enum.Enum):
    RELU = "relu"


def swoosh(x):
    return x.relu()


def omega(**settings):
    return pytest.importorskip("omegaconf").OmegaConf.create(settings)


HOLDERS = {
    "namedtuple": lambda: Named(32, "relu"),
    "slots": lambda: Slots("relu"),
    "init_from": lambda: {"init_from": "resume", "activation": "relu"},
    "SimpleNamespace": lambda: types.SimpleNamespace(act_fn="ReLU"),
    "OmegaConf": lambda: omega(model={"activation": "relu"}),
    "Hydra": lambda: omega(activation={"_target_": "torch.nn.ReLU"}),
    "Enum": lambda: {"activation": Kind.RELU},
    "np.str_": lambda: {"activation": numpy.str_("relu")},
    "torch.relu": lambda: {"activation": torch.relu},
    "partial": lambda: {"activation": functools.partial(nn.functional.relu, inplace=True)},
    "a list": lambda: [argparse.Namespace(activation="relu")],
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_recorded_activation_is_used(export, holder):
    twin = scramble(Twin(activation="relu"))
    checkpoint = {"model": twin.state_dict(), "config": HOLDERS[holder]()}
    assert "conflict" in export.refusal(checkpoint, "--n-head", 4, "--activation", "gelu")
    assert_same_logits(export(checkpoint, "--n-head", 4), twin)


@pytest.mark.parametrize("recorded", [swoosh, 2])
def test_an_activation_without_a_readable_name_is_asked_for(export, recorded):
    twin = scramble(Twin(activation="relu"))
    checkpoint = {"model": twin.state_dict(), "hparams": {"n_head": 4, "activation": recorded}}
    assert "pass --activation" in export.refusal(checkpoint)
    assert_same_logits(export(checkpoint, "--activation", "relu"), twin)


@pytest.mark.parametrize("recorded", ["tanh", "quick_gelu", nn.ELU(), Named(32, "tanh")])
def test_an_activation_that_we_lack_is_refused(export, recorded):
    checkpoint = {"model": Twin().state_dict(), "n_head": 4, "config" if type(recorded) is Named else "act": recorded}
    assert "activation must be one of" in export.refusal(checkpoint)


@pytest.mark.parametrize("kind", [numpy.float32, numpy.float64])
def test_an_epsilon_as_a_numpy_scalar(export, kind):
    state = Twin().state_dict()
    assert "layer_norm_eps" in export.refusal({"model": state, "n_head": 4, "layer_norm_eps": kind(1e-3)})
    assert export({"model": state, "n_head": numpy.uint8(4), "layer_norm_eps": kind(1e-5)}).config.n_head == 4


def test_norm_first_as_a_numpy_scalar(export):
    assert export({"model": Twin().state_dict(), "n_head": 4, "norm_first": numpy.False_}).config.norm_first is False


@pytest.mark.parametrize("held", [{"probe_activation": "relu"}, {"sae": {"activation": "relu"}}])
def test_a_near_miss_is_asked_about_and_the_caller_decides(export, held):
    twin = scramble(Twin())
    checkpoint = {"model": twin.state_dict(), "hparams": {"n_head": 4, **held}}
    assert "_activation 'relu' may be another part's" in export.refusal(checkpoint)
    assert_same_logits(export(checkpoint, "--activation", "gelu"), twin)
    with pytest.raises(ValueError, match="only .*_activation 'relu': pass activation"):
        TinyLM.from_checkpoint(export.checkpoint)
    assert_same_logits(TinyLM.from_checkpoint(export.checkpoint, activation="gelu"), twin)


@pytest.mark.parametrize("held", [{"probe_activation": "relu", "activation": "gelu"}, {"log_activation": True}])
def test_a_near_miss_that_leaves_no_doubt(export, held):
    twin = scramble(Twin())
    assert_same_logits(export({"model": twin.state_dict(), "hparams": {"n_head": 4, **held}}), twin)
    assert_same_logits(TinyLM.from_checkpoint(export.checkpoint), twin)
