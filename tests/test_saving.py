"""Saving: the old model or the new one, and nothing lost."""

import errno
import json
import linecache
import os
import shutil
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import ROOT, SHAPE, assert_same_logits, contents, edit_json, python, tiny
from reference import scramble
from torch import nn

from modeling_tinyllm import TinyLM, Tokenizer

FOUR = {"config.json", "model.safetensors", "tokenizer.json", "modeling_tinyllm.py"}


def test_saving_keeps_other_files_and_follows_the_umask(model, folder):
    (folder / "README.md").write_text("mine")
    old = os.umask(0o027)
    try:
        model.save_pretrained(folder)
    finally:
        os.umask(old)
    assert set(os.listdir(folder)) == FOUR | {"README.md"} and (folder / "README.md").read_text() == "mine"
    assert {stat.S_IMODE((folder / name).stat().st_mode) for name in FOUR} == {0o640}


def test_a_full_disk_leaves_the_old_model(model, folder, monkeypatch):
    def full(tensors, path, metadata):
        path.write_bytes(b"part")
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(folder)
    monkeypatch.setattr(safetensors.torch, "save_file", full)
    with pytest.raises(OSError, match="No space"):
        model.half().save_pretrained(folder)
    assert contents(folder) == before and set(os.listdir(folder)) == FOUR


def test_a_kill_at_any_rename_never_leaves_a_mix_that_loads(folder, tmp_path, monkeypatch):
    new, replace, moments = tiny(1, n_head=2), Path.replace, []
    new.tokenizer = Tokenizer.from_text("abc")

    def photograph(source, target):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return replace(source, target)

    before = contents(folder)
    monkeypatch.setattr(Path, "replace", photograph)
    new.save_pretrained(folder)
    monkeypatch.undo()
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # a load waits for a save that seems to be running
    assert_same_logits(TinyLM.from_pretrained(moments[0]), tiny())
    assert_same_logits(TinyLM.from_pretrained(moments[-1]), new)
    assert len(moments) == 9
    new.save_pretrained(moments[-1])
    assert set(os.listdir(moments[-1])) >= FOUR and not (moments[-1] / ".tinyllm-replacing").exists()
    for moment in moments[1:-1]:
        with pytest.raises(FileNotFoundError, match="was killed: its config.json and other old files are in"):
            TinyLM.from_pretrained(moment)
        with pytest.raises(ValueError, match="may be another model's"):
            tiny(2).save_pretrained(moment)
        assert contents(moment) == before  # the next save puts the old model back, even one that is then refused
        new.save_pretrained(moment)
        assert_same_logits(TinyLM.from_pretrained(moment), new)
    assert_same_logits(TinyLM.from_pretrained(folder), new)


def test_new_weights_never_join_an_old_tokenizer(folder):
    before = contents(folder)
    with pytest.raises(ValueError, match="tokenizer.json may be another model's"):
        tiny(1).save_pretrained(folder)
    assert contents(folder) == before


def test_a_changed_model_is_saved_as_it_is_or_refused(model, folder):
    model.head = nn.Linear(32, 300)
    model.save_pretrained(folder)
    assert_same_logits(TinyLM.from_pretrained(folder), model)
    model.blocks.layers[1].activation = torch.tanh
    with pytest.raises(ValueError, match="blocks.layers.1 has been changed"):
        model.save_pretrained(folder)


@pytest.mark.parametrize("failing", range(8))
def test_an_error_at_any_rename_leaves_the_old_model(folder, monkeypatch, failing):
    new, replace, calls, before = tiny(1, n_head=2), Path.replace, iter(range(99)), contents(folder)
    new.tokenizer = Tokenizer.from_text("abc")

    def fail_once(source, target):
        if next(calls) == failing:
            raise PermissionError("in use by another process")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", fail_once)
    with pytest.raises(PermissionError):
        new.save_pretrained(folder)
    assert contents(folder) == before and set(os.listdir(folder)) == FOUR


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_training_runs_own_files_are_not_replaced(model, tmp_path, name):
    (tmp_path / name).write_text(json.dumps(SHAPE | {"lr": 0.1}))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is not part of a TinyLM's folder"):
        model.save_pretrained(tmp_path)
    assert contents(tmp_path) == before and os.listdir(tmp_path) == [name]


def test_saving_beside_the_tokenizer_from_training(model, tmp_path):
    model.tokenizer.save(tmp_path)
    model.save_pretrained(tmp_path)
    assert set(os.listdir(tmp_path)) == FOUR


@pytest.mark.parametrize("interrupted", range(6))
def test_ctrl_c_just_after_any_rename_leaves_the_old_model(tmp_path, tokenizer, monkeypatch, interrupted):
    tiny().save_pretrained(tmp_path)
    new, replace, calls, before = tiny(1), Path.replace, iter(range(99)), contents(tmp_path)
    new.tokenizer = tokenizer

    def interrupt_once(source, target):
        replace(source, target)
        if next(calls) == interrupted:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        new.save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_code_that_a_person_appended_to_the_file_is_saved(folder):
    edited = (folder / "modeling_tinyllm.py").read_bytes() + b"\nMINE = 1\n"
    (folder / "modeling_tinyllm.py").write_bytes(edited)
    python("-c", "from modeling_tinyllm import *; TinyLM.from_pretrained('.').save_pretrained('.')", cwd=folder)
    assert (folder / "modeling_tinyllm.py").read_bytes() == edited


def test_a_persons_keys_in_the_config_stay(model, folder):
    edit_json(folder / "config.json", trained_on="stories")
    model.tokenizer = Tokenizer.from_text("abc")
    model.save_pretrained(folder)
    stored = json.loads((folder / "config.json").read_bytes())
    assert stored["trained_on"] == "stories" and "eos_token_id" not in stored


class Doubling(TinyLM):
    def forward(self, ids):
        return 2 * super().forward(ids)


class LateCap(TinyLM):
    def forward(self, ids):
        logits = super().forward(ids)
        return torch.cat([logits[:, :12], logits[:, 12:].tanh()], 1)


def hooked():
    model = tiny()
    model.blocks.layers[1].linear2.register_forward_hook(lambda module, args, out: out * 1.01)
    return model


@pytest.mark.parametrize("make", [lambda: Doubling(**SHAPE), lambda: scramble(LateCap(**SHAPE)), hooked])
def test_a_forward_that_changes_the_logits_is_refused(tmp_path, make):
    with pytest.raises(ValueError, match="forward or hooks change its logits"):
        make().save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


class WithLoss(TinyLM):
    def forward(self, ids, targets=None):
        logits = super().forward(ids)
        return logits, None if targets is None else self.loss(logits, targets)


class LossFirst(TinyLM):
    def forward(self, ids, labels):
        logits = super().forward(ids)
        return {"loss": self.loss(logits, labels), "logits": logits}


@pytest.mark.parametrize("kind", [WithLoss, LossFirst, TinyLM])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_forward_that_leaves_the_logits_alone_is_saved(tmp_path, kind, dtype):
    model = scramble(kind(**SHAPE, dropout=0.5)).train().to(dtype)
    model.blocks.layers[0].linear1.register_forward_hook(lambda *args: None)
    model.save_pretrained(tmp_path)
    assert_same_logits(TinyLM.from_pretrained(tmp_path), tiny().to(dtype).float())
    assert model.training


def test_the_file_pasted_into_a_notebook_cell(tmp_path, monkeypatch):
    source = (ROOT / "modeling_tinyllm.py").read_text("utf-8")
    cell, names = source + "\nTOKEN = 'private'\n", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, "<cell 1>", (len(cell), None, cell.splitlines(True), "<cell 1>"))  # as IPython
    exec(compile(cell, "<cell 1>", "exec"), names)
    scramble(names["TinyLM"](**SHAPE)).save_pretrained(tmp_path)
    assert (tmp_path / "modeling_tinyllm.py").read_text("utf-8") == source
    assert_same_logits(TinyLM.from_pretrained(tmp_path), tiny())


def test_saves_and_loads_from_several_processes_never_mix(tmp_path):
    assert (
        "mixes: 0" in python(ROOT / "tests/save_race.py", tmp_path / "model", 3, env={"PYTHONPATH": str(ROOT)}).stdout
    )
