import os

import pytest
import torch
from helpers import ARCHITECTURES, ROOT, tiny, train_bpe

from export.cli import main as export_main
from modeling_tinyllm import TinyLM, Tokenizer

os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # for a slow mirror. One of weeks overflows in the Hub's HTTP client


@pytest.fixture(autouse=True)
def fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tokenizer_source():
    return train_bpe().to_str().encode()


@pytest.fixture
def tokenizer(tokenizer_source):
    return Tokenizer(tokenizer_source)


@pytest.fixture
def model(tokenizer):
    model = tiny()
    model.tokenizer = tokenizer
    return model


@pytest.fixture(params=ARCHITECTURES)
def any_model(request):
    return tiny(**ARCHITECTURES[request.param])


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.fixture(scope="session")
def demo():
    return TinyLM.from_pretrained(ROOT)


class Exporter:
    """Runs export in this process. A checkpoint that is not a path is saved first."""

    def __init__(self, folder, capsys):
        self.checkpoint, self.out, self.capsys = folder / "checkpoint.pt", folder / "out", capsys

    def run(self, checkpoint, *options):
        if not hasattr(checkpoint, "exists"):
            torch.save(checkpoint, self.checkpoint)
            checkpoint = self.checkpoint
        return self.main(checkpoint, *options)

    def main(self, checkpoint, *options):
        code = export_main([str(argument) for argument in (checkpoint, self.out, *options)])
        self.said, self.error = self.capsys.readouterr()
        return code

    def __call__(self, checkpoint, *options):
        assert self.run(checkpoint, *options) == 0, self.error
        return TinyLM.from_pretrained(self.out)

    def refusal(self, checkpoint, *options):
        existed = self.out.exists()
        assert self.run(checkpoint, *options) == 1
        assert self.out.exists() == existed
        assert not list(self.out.parent.rglob(".tinyllm-partial-*"))
        return self.error


@pytest.fixture
def export(tmp_path, capsys):
    return Exporter(tmp_path, capsys)


@pytest.fixture(autouse=True)
def no_progress(monkeypatch):
    """What the export command prints must not depend on this machine's speed."""
    monkeypatch.setattr("export.cli.PATIENCE", 3600)
