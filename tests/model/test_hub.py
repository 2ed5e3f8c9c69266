"""Hub ids."""

import fnmatch
import shutil
import sys
import unittest.mock
from pathlib import Path

import pytest
import torch
from helpers import assert_same_logits, download, tiny, train_sentencepiece

from modeling_tinyllm import TinyLM, main

hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def requests(folder, tmp_path, monkeypatch):
    """Each request to a Hub that holds `folder` under every name."""
    made = []

    def snapshot_download(name, revision, allow_patterns):
        made.append((name, revision))
        for path in folder.iterdir():
            if any(fnmatch.fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, tmp_path / "cache")
        return str(tmp_path / "cache")

    (tmp_path / "cache").mkdir()
    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(tmp_path)
    return made


def test_an_id_brings_the_data_and_never_the_code(model, requests, tmp_path, capsys):
    loaded = TinyLM.from_pretrained("owner/name-1.5", revision="v2")
    assert loaded.complete("the", seed=1) == model.complete("the", seed=1) and requests == [("owner/name-1.5", "v2")]
    assert not list((tmp_path / "cache").glob("*.py"))
    assert main(["the", "--model", "owner/name", "--seed", "1"]) == 0
    assert capsys.readouterr().out == f"the{model.complete('the', seed=1)}\n"


def test_a_local_folder_wins(requests):
    tiny(1).save_pretrained("owner/name")
    assert_same_logits(TinyLM.from_pretrained("owner/name"), tiny(1))
    assert not requests


@pytest.mark.parametrize(
    "path", ["missing", "./a/b", "../a", "/a/b", "a/b/c", "a/b/", "model/typo", "a/b.pt", Path("a/b")]
)
def test_a_plainly_local_path_causes_no_request(requests, path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        TinyLM.from_pretrained(path)
    assert not requests


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match="owner/name is no folder here.*pip install huggingface_hub"):
        TinyLM.from_pretrained("owner/name")


def test_export_takes_an_id(export):
    download("distilbert/distilgpt2", "config.json")
    assert export.main("distilbert/distilgpt2") == 0
    assert TinyLM.from_pretrained(export.out).complete("The United States of", 1, temperature=0) == " America"


def test_export_fetches_pickled_weights_and_a_sentencepiece_model(export, folder, requests, tmp_path):
    theirs = train_sentencepiece()
    for path in folder.iterdir():
        path.unlink()
    torch.save((model := tiny(vocab_size=len(theirs))).state_dict(), folder / "pytorch_model.bin")
    (folder / "tokenizer.model").write_bytes(theirs.serialized_model_proto())
    assert export(model.state_dict(), "--tokenizer", "owner/name").tokenizer.encode("the fox") == theirs.encode(
        "the fox"
    )
    assert export.main("owner/name", "--force") == 0
    assert_same_logits(loaded := TinyLM.from_pretrained(export.out), model)
    assert loaded.tokenizer.encode("the fox") == theirs.encode("the fox")


def test_pickled_weights_are_not_fetched_beside_safetensors(export, folder, requests, tmp_path):
    (folder / "pytorch_model.bin").write_bytes(b"large")
    assert export.main("owner/name") == 0 and not (tmp_path / "cache/pytorch_model.bin").exists()


@pytest.mark.parametrize(
    ("error", "advice"),
    [("GatedRepoError", "is gated.*hf auth login"), ("RepositoryNotFoundError", "no such model, or it is private")],
)
def test_a_gated_or_missing_repository_is_explained(monkeypatch, error, advice):
    def refuse(*args, **options):
        raise getattr(hub.errors, error)("401 Client Error.\n\nMore", response=unittest.mock.MagicMock())

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    with pytest.raises(FileNotFoundError, match=advice):
        TinyLM.from_pretrained("owner/name")
