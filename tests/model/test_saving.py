"""Saving: the old model or the new one, and nothing lost."""

import errno
import json
import linecache
import os
import shutil
import stat
import subprocess
import threading
import time

import pytest
import safetensors.torch
import torch
from helpers import ROOT, SHAPE, assert_same_logits, contents, edit_json, python, tiny
from reference import scramble
from torch import nn
from torch.nn.utils import prune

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


def another_model():
    new = tiny(1, n_head=2)
    new.tokenizer = Tokenizer.from_text("abc")
    return new


def which_model(folder):
    """The folder must be wholly the old or the new."""
    loaded = TinyLM.from_pretrained(folder)
    is_new = loaded.config.n_head == 2
    assert_same_logits(loaded, another_model() if is_new else tiny())
    assert (loaded.tokenizer.vocab_size, loaded.tokenizer.chat_template) == ((3, None) if is_new else (300, "old"))
    return "new" if is_new else "old"


@pytest.fixture
def old_folder(folder):
    """With a file that has to go when the tokenizer changes."""
    (folder / "chat_template.jinja").write_text("old")
    return folder


def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(old_folder, tmp_path, monkeypatch, export):
    moments, is_busy = [], []

    def photographing(step):
        def run(*args, **options):
            if not is_busy:
                is_busy.append(True)
                moments.append(shutil.copytree(old_folder, tmp_path / str(len(moments))))
                is_busy.clear()
            return step(*args, **options)

        return run

    for name in ("replace", "unlink", "rmdir", "mkdir", "fsync"):
        monkeypatch.setattr(os, name, photographing(getattr(os, name)))
    another_model().save_pretrained(old_folder)
    monkeypatch.undo()
    found = [which_model(moment) for moment in moments]
    assert found == sorted(found, reverse=True) and min(found.count("old"), found.count("new")) > 5
    for moment, expected in zip(moments, found, strict=True):
        assert export(moment, "--force").config.n_head == TinyLM.from_pretrained(moment).config.n_head
        with pytest.raises(ValueError, match="may be another model's"):
            tiny(2).save_pretrained(moment)
        assert which_model(moment) == expected and (moment / "config.json").exists()  # even a refused save tidies up
        another_model().save_pretrained(moment)
        assert which_model(moment) == "new"
        assert {name for name in os.listdir(moment) if "partial" not in name} == FOUR


def test_other_programs_never_read_a_mix(old_folder, monkeypatch):
    before, seen, replace = contents(old_folder), [], os.replace
    monkeypatch.setattr(os, "replace", lambda *paths: (replace(*paths), seen.append(contents(old_folder)))[0])
    another_model().save_pretrained(old_folder)
    whole = [{k: v for k, v in files.items() if k[0] != "."} for files in seen if "config.json" in files]
    assert all(files in (before, contents(old_folder)) for files in whole) and len(whole) < len(seen)


def test_new_weights_alone_are_one_rename(model, folder, monkeypatch):
    targets, replace = [], os.replace
    monkeypatch.setattr(os, "replace", lambda source, target: targets.append(target) or replace(source, target))
    model.tok.weight.data += 1
    model.save_pretrained(folder)
    assert targets == [folder / "model.safetensors"]


def test_where_modes_cannot_be_set_nor_full_folders_renamed(old_folder, monkeypatch):
    def refuse(*args, **options):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    for name in ("chmod", "fchmod"):
        monkeypatch.setattr(os, name, refuse)
    for name in ("replace", "rename"):
        move = getattr(os, name)
        monkeypatch.setattr(os, name, lambda a, b, move=move: refuse() if os.path.isdir(a) else move(a, b))
    another_model().save_pretrained(old_folder)
    assert which_model(old_folder) == "new" and set(os.listdir(old_folder)) == FOUR


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EAGAIN])  # an old filelock takes any for the last
def test_where_files_cannot_be_locked(old_folder, monkeypatch, code):
    tries = iter(range(20))

    def refuse(*args):
        assert next(tries, None) is not None, "it would wait for ever"
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    another_model().save_pretrained(old_folder)
    assert which_model(old_folder) == "new" and set(os.listdir(old_folder)) == FOUR


def test_a_lock_on_a_file_that_the_last_save_removed_does_not_count(old_folder, monkeypatch):
    fcntl, lock, removed, is_locked = pytest.importorskip("fcntl"), old_folder / ".tinyllm-lock", [], []

    def late(*args, flock=fcntl.flock):
        if lock.exists() and not removed:
            removed.append(lock.unlink())
        flock(*args)

    monkeypatch.setattr(fcntl, "flock", late)
    monkeypatch.setattr(os, "fsync", lambda file: is_locked.append(lock.exists()))
    another_model().save_pretrained(old_folder)
    assert removed and set(is_locked) == {True}


def test_a_save_into_a_folder_of_links_stands_alone(model, folder, tmp_path):
    links = shutil.copytree(folder, tmp_path / "links", copy_function=os.symlink)
    model.save_pretrained(links)
    shutil.rmtree(folder)
    assert_same_logits(TinyLM.from_pretrained(links), model)


def test_a_slow_save_keeps_its_lock(model, old_folder, monkeypatch):
    is_slow, may_go, replace, sleep = threading.Event(), threading.Event(), os.replace, time.sleep
    waits = []

    def slowly(source, target):
        if threading.current_thread() is first:
            is_slow.set()
            may_go.wait(60)
        replace(source, target)

    monkeypatch.setattr(os, "replace", slowly)
    monkeypatch.setattr(time, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    first = threading.Thread(target=another_model().save_pretrained, args=[old_folder])
    second = threading.Thread(target=model.save_pretrained, args=[old_folder])
    first.start()
    is_slow.wait(60)
    second.start()
    while second.is_alive() and sum(waits) < 30:  # as many seconds as it believes to have waited
        sleep(0.01)
    is_still_waiting = second.is_alive()
    may_go.set()
    first.join()
    second.join()
    assert is_still_waiting
    assert_same_logits(TinyLM.from_pretrained(old_folder), model)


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


@pytest.mark.parametrize("failing", range(9))
@pytest.mark.parametrize("error", [PermissionError, KeyboardInterrupt])
def test_an_error_at_any_rename_leaves_one_model_in_place(old_folder, monkeypatch, failing, error):
    replace, calls, before = os.replace, iter(range(99)), contents(old_folder)

    def fail_once(source, target):
        if next(calls) == failing:
            raise error
        return replace(source, target)

    monkeypatch.setattr(os, "replace", fail_once)
    try:
        another_model().save_pretrained(old_folder)
        assert which_model(old_folder) == "new"
    except PermissionError:
        assert contents(old_folder) == before
    except KeyboardInterrupt:
        assert (which_model(old_folder) == "old") == (contents(old_folder) == before)
    assert not list(old_folder.glob(".tinyllm-*"))


@pytest.mark.parametrize("is_in_use_from_the_start", [True, False])
def test_a_file_that_cannot_be_replaced(old_folder, monkeypatch, is_in_use_from_the_start):
    def in_use(source, target, replace=os.replace):
        if target == old_folder / "tokenizer.json" and (is_in_use_from_the_start or source != target):
            raise PermissionError("in use by another process")
        replace(source, target)

    monkeypatch.setattr(os, "replace", in_use)
    with pytest.raises(OSError, match="^in use" if is_in_use_from_the_start else "the new model is saved and loads"):
        another_model().save_pretrained(old_folder)
    assert which_model(old_folder) == ("old" if is_in_use_from_the_start else "new")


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


def test_an_edited_model_file_is_never_replaced(model, folder):
    path = folder / "modeling_tinyllm.py"
    path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")  # which is no edit
    model.save_pretrained(folder)
    path.write_bytes(path.read_bytes() + b"MINE = 1\n")
    before = contents(folder)
    with pytest.raises(ValueError, match="modeling_tinyllm.py is edited"):
        another_model().save_pretrained(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("commit", ["2285062", "bb68ec6", "6c3f3c5"])
def test_an_earlier_releases_model_file_is_replaced(model, folder, commit):
    shown = subprocess.run(["git", "show", f"{commit}:modeling_tinyllm.py"], capture_output=True, cwd=ROOT)
    if shown.returncode:
        pytest.skip("needs the repository's history")
    (folder / "modeling_tinyllm.py").write_bytes(shown.stdout)
    model.save_pretrained(folder)
    assert (folder / "modeling_tinyllm.py").read_text("utf-8") == (ROOT / "modeling_tinyllm.py").read_text("utf-8")


@pytest.mark.parametrize("part", ["linear1.weight", "self_attn.in_proj_weight", "self_attn.out_proj.weight"])
def test_a_pruned_model_is_saved_as_it_computes(model, tmp_path, part):
    owner, _, name = part.rpartition(".")
    prune.l1_unstructured(model.blocks.layers[1].get_submodule(owner), name, 0.5)
    model.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "run.pt")
    assert_same_logits(TinyLM.from_pretrained(tmp_path), model, 1e-5)
    assert_same_logits(TinyLM.from_checkpoint(tmp_path / "run.pt", trust=True), model, 1e-5)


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
        "mixes: 0"
        in python(ROOT / "tests/support/save_race.py", tmp_path / "model", 3, env={"PYTHONPATH": str(ROOT)}).stdout
    )
