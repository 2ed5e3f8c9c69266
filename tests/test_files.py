"""Loading and saving."""

import argparse
import errno
import importlib.util
import json
import os
import shutil
import stat
from pathlib import Path

import pytest
import safetensors.torch
import torch
from helpers import IDS, SHAPE, assert_same_logits, contents, edit_json, python, tiny
from reference import Twin, scramble
from torch import nn

from modeling_tinyllm import TinyLM, Tokenizer

FOUR = {"config.json", "model.safetensors", "tokenizer.json", "modeling_tinyllm.py"}


def edit_weights(folder, changes):
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes()) | changes
    safetensors.torch.save_file({k: v for k, v in state.items() if v is not None}, folder / "model.safetensors")


def test_round_trip(any_model, tokenizer, tmp_path):
    any_model.tokenizer = tokenizer
    any_model.save_pretrained(folder := tmp_path / "새 폴더" / "모델")
    state = torch.get_rng_state()
    loaded = TinyLM.from_pretrained(str(folder))
    assert torch.get_rng_state().equal(state) and not loaded.training
    assert_same_logits(loaded, any_model)
    assert loaded.config == any_model.config and loaded.tokenizer.vocab == tokenizer.vocab
    assert (loaded.head.weight is loaded.tok.weight) == loaded.config.tie_word_embeddings
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert set(os.listdir(folder)) == FOUR


def test_format_version_1(folder):
    switches = {"activation": "gelu", "final_norm": "rmsnorm", "tie_word_embeddings": True, "head_bias": False}
    marks = {"model_type": "tinyllm", "format_version": 1, "eos_token_id": 0}
    assert json.loads((folder / "config.json").read_bytes()) == SHAPE | switches | marks
    loaded = Twin().load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"), strict=False)
    assert loaded == (["head.weight"], [])


def test_a_folder_made_for_the_original_file(tmp_path):
    twin = scramble(Twin())
    safetensors.torch.save_file(dict(twin.named_parameters()), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"dropout": 0.1, "eos_token_id": [0, 3]}))
    assert_same_logits(TinyLM.from_pretrained(tmp_path), twin)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(model, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert TinyLM.from_pretrained(folder).complete("Once", seed=1) == model.complete("Once", seed=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(model, folder, dtype):
    assert TinyLM.from_pretrained(folder, dtype=dtype).tok.weight.dtype == dtype
    model.to(dtype).save_pretrained(folder)
    assert_same_logits(TinyLM.from_pretrained(folder), model.float())


def test_a_stored_head_equal_to_the_embedding(model, folder):
    edit_weights(folder, {"head.weight": model.tok.weight.detach()})
    assert_same_logits(TinyLM.from_pretrained(folder), model)


def test_a_loaded_model_outlives_its_files(model, folder):
    loaded = TinyLM.from_pretrained(folder)
    for path in folder.iterdir():
        path.write_bytes(b"")
    assert loaded.complete("Once", seed=1) == model.complete("Once", seed=1)


def test_saving_after_the_download_has_gone(folder, tmp_path):
    code = "import os; from modeling_tinyllm import *; m = TinyLM.from_pretrained('.')\n"
    python("-c", code + "os.remove('modeling_tinyllm.py'); m.save_pretrained('../again')", cwd=folder)
    assert set(os.listdir(tmp_path / "again")) == FOUR


def test_a_subclass_keeps_its_buffers(folder):
    class Scaled(TinyLM):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.register_buffer("scale", torch.empty(1).fill_(2), persistent=False)

    assert Scaled.from_pretrained(folder).scale.tolist() == [2]


def test_import_by_path_from_a_symlinked_snapshot(model, folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for n, path in enumerate(list(folder.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(folder / f"blob{n}"))
    spec = importlib.util.spec_from_file_location("downloaded", snapshot / "modeling_tinyllm.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    loaded, text = module.TinyLM.from_pretrained(snapshot), model.complete("Once", 9, seed=1)
    assert loaded.complete("Once", 9, seed=1) == text
    assert python(snapshot / "modeling_tinyllm.py", "Once", "-n", 9, "--seed", 1).stdout == f"Once{text}\n"
    blobs = contents(folder)
    loaded.half().save_pretrained(snapshot)
    assert contents(folder) == blobs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_head": ...}, "lacks n_head"),
        ({"n_head": True}, "n_head must be an integer .* not True"),
        ({"d_ff": "64"}, "d_ff must be an integer .* not '64'"),
        ({"n_head": 5}, "5 does not divide 32"),
        ({"n_layer": 10_000_000}, "n_layer is 10000000, but the weights have 2"),
        ({"vocab_size": 10**12}, r"tok.weight has the shape \(300, 32\).*vocab_size 1000000000000"),
        ({"activation": "swish"}, "activation must be one of .* not 'swish'"),
        ({"head_bias": "false"}, "head_bias must be one of True, False"),
        ({"eos_token_id": 300}, "eos_token_id .* 0 to 299"),
        ({"format_version": 2}, "format_version 2 is newer"),
    ],
)
def test_bad_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pos.weight": None}, "lack tensors.*pos.weight"),
        ({"extra": torch.ones(1)}, "unknown tensors.*extra"),
        ({"pos.weight": torch.ones(8, 32)}, r"pos.weight has the shape \(8, 32\), not \(16, 32\)"),
        ({"pos.weight": torch.ones(16, 32, dtype=torch.int32)}, "pos.weight holds torch.int32"),
        ({"pos.weight": torch.eye(16, 32).log()}, "pos.weight holds NaN or infinity"),
        ({"pos.weight": (-torch.eye(16, 32)).sqrt()}, "pos.weight holds NaN or infinity"),
        ({"head.weight": torch.ones(300, 32)}, "head.weight differs from tok.weight"),
    ],
)
def test_bad_tensors(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer.*git lfs pull"),
        (lambda data: data[:-9], "cut short|cannot use .*config.json"),
    ],
)
def test_bad_files(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} does not exist"):
        TinyLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "gpu"}, "device 'gpu'"), ({"dtype": torch.int8}, "dtype must be"), ({"quantize": "int4"}, "'int4'")],
)
def test_bad_loading_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"{", "cannot read tokenizer.json"),
        (b"version https://git-lfs.github.com/spec/v1", "tokenizer.json is a Git LFS pointer"),
        (Tokenizer.from_characters([chr(i) for i in range(301)]).source, "301 tokens .* 300 rows"),
    ],
    ids=["broken", "pointer", "too long"],
)
def test_token_ids_need_no_usable_tokenizer(model, folder, source, message):
    (folder / "tokenizer.json").write_bytes(source)
    loaded = TinyLM.from_pretrained(folder)
    assert loaded.generate(IDS, 5, 0).equal(model.generate(IDS, 5, 0))
    with pytest.raises(ValueError, match=message):
        loaded.complete("a")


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

    monkeypatch.setattr(Path, "replace", photograph)
    new.save_pretrained(folder)
    assert len(moments) == 4
    for moment in moments:
        with pytest.raises(FileNotFoundError, match="config.json"):
            TinyLM.from_pretrained(moment)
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


def test_only_saving_needs_numpy(folder):
    code = "import sys; sys.modules['numpy'] = None; from modeling_tinyllm import *; m = TinyLM.from_pretrained('.')\n"
    result = python("-c", code + "m.complete('a'); print('wrote'); m.save_pretrained('x')", cwd=folder, check=False)
    assert result.stdout == "wrote\n"
    assert "saving needs numpy: pip install 'safetensors[torch]'" in result.stderr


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
    changed = tiny()
    changed.blocks.layers[0].activation = torch.relu
    with pytest.raises(ValueError, match="does not record its activation"):
        load(tmp_path, changed.state_dict(), n_head=4)
    with pytest.raises(ValueError, match="does not record its activation"):
        load(tmp_path, dict(tiny(final_norm="layernorm").state_dict()), n_head=4)
    with pytest.raises(ValueError, match="norm_first .* False from hparams"):
        load(tmp_path, {"model": state, "hparams": {"n_head": 4, "norm_first": False}})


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
