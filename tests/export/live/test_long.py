"""The shortcuts on a long window miss nothing. Here every single row counts as long."""

import contextlib
import copy

import hobby
import pytest
import torch
import torch.nn.functional as F
from plain_gpt import WINDOW, H, Plain, largest_difference, masked, transformers_model, variant

from export import export
from export.live.compare import Pair
from modeling_tinyllm import TinyLM


@pytest.fixture(autouse=True)
def every_row_is_long(monkeypatch):
    monkeypatch.setattr("export.narrow.LONG", 0)
    monkeypatch.setattr("export.live.compare.MOST_LOGITS", 300)


def attend_plainly(self, q, k, v, ids, n, **options):
    parts = [part.unflatten(-1, (H, -1)).transpose(1, 2) for part in (q, k, v)]
    return F.scaled_dot_product_attention(*parts, is_causal=True, **options).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_a_usual_model_is_proved_by_the_shortcuts_alone_and_left_as_it_was(tmp_path, monkeypatch, name):
    verdicts, honest = [], Pair.compare_long

    def compare_long(pair, ids):
        verdicts.append((comparison := honest(pair, ids)).agrees)
        return comparison

    monkeypatch.setattr(Pair, "compare_long", compare_long)
    model = transformers_model(name)
    before = copy.deepcopy(model.state_dict())
    assert export(model, tmp_path, dtype="float32").proved and len(verdicts) > 5 and all(verdicts)
    assert all(tensor.equal(before[key]) for key, tensor in model.state_dict().items())
    assert largest_difference(TinyLM.from_pretrained(tmp_path), lambda ids: model.eval()(ids).logits) < 1e-4


@pytest.mark.parametrize("seed", range(6))
def test_any_habits_export(tmp_path, seed):
    model = hobby.trained(hobby.hobby(**hobby.choose(seed) | {"trap": None}))
    export(model, tmp_path, tokenizer=[chr(97 + n) for n in range(hobby.V)], dtype="float16" if seed % 2 else "float32")
    assert largest_difference(TinyLM.from_pretrained(tmp_path), model.eval().logits) < (0.1 if seed % 2 else 2e-4)


def in_the_last_block_of_a_full_window(change):
    def attend(self, q, k, v, ids, n):
        is_changed = n == 1 and ids.size(1) == WINDOW
        return change(self, q, k, v, ids, n) if is_changed else attend_plainly(self, q, k, v, ids, n)

    return {"attend": attend}


def edit_one_key(self, q, k, v, ids, n):
    k = k.clone()
    k[:, WINDOW - 2] *= 2
    return attend_plainly(self, q, k, v, ids, n)


def mask_late_columns(self, ids):
    logits = Plain.forward(self, ids)
    logits[:, WINDOW - 2 :, 30:] = -1e4
    return logits


def favour_one_token_at_the_end(self, ids):
    logits = self.hidden(ids)[:, -1:] @ self.head.weight.T + self.head.bias
    logits[..., 0] += 10 * (ids.size(1) == WINDOW)
    return logits


def clamp_a_weight_on_a_full_window(self, ids):
    if ids.size(1) == WINDOW:
        self.layers[0].qkv.weight.data.clamp_(-0.05, 0.05)
    return Plain.forward(self, ids)


def test_a_forward_that_writes_to_a_weight_leaves_the_users_alone(tmp_path):
    model = variant(forward=clamp_a_weight_on_a_full_window)()
    before = model.layers[0].qkv.weight.clone()
    with contextlib.suppress(ValueError):
        export(model, tmp_path)
    assert model.layers[0].qkv.weight.equal(before)


DEPARTURES = {
    "late columns": {"forward": mask_late_columns},
    "one token, where only the last position is given": {"forward": favour_one_token_at_the_end},
    "a scale": in_the_last_block_of_a_full_window(lambda *args: attend_plainly(*args, scale=1.0)),
    "one key": in_the_last_block_of_a_full_window(edit_one_key),
    "a mask": in_the_last_block_of_a_full_window(lambda s, q, k, v, i, n: masked(q, k, v, torch.arange(WINDOW) != 1)),
    "its result": in_the_last_block_of_a_full_window(lambda *args: attend_plainly(*args).mul_(1.1)),
    "the logits": {"forward": lambda self, ids: Plain.forward(self, ids) * (1.1 if ids.size(1) == WINDOW else 1)},
}


@pytest.mark.parametrize("case", DEPARTURES)
def test_a_departure_on_a_full_window_alone_is_refused(tmp_path, case):
    with pytest.raises(ValueError, match="cannot express this model"):
        export(variant(**DEPARTURES[case])(), tmp_path / "out")
