"""Checkpoints as the real tools write them."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from helpers import LOOPBACK, SUPPORT, assert_same_logits, python
from reference import Twin, scramble

from modeling_tinyllm import TinyLM


def batches():
    ids = torch.randint(300, (8, 17))
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(ids[:, :-1], ids[:, 1:]), 4)


def test_deeptool(export, tokenizer, tmp_path):
    deeptool = pytest.importorskip("deeptool")

    class Harnessed(Twin, deeptool.Module):
        def __init__(self, n_head=2, lr=0.0123):
            super().__init__(n_head=n_head)
            self.save_hyperparameters()

        def loss(self, logits, targets):
            return F.cross_entropy(logits.transpose(1, 2), targets)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), self.lr)

    class Data(deeptool.DataModule):
        def get_dataloader(self, train):
            return batches()

    twin, trainer = Harnessed(), deeptool.Trainer(max_steps=4, device="cpu", plot=False, best_path=tmp_path / "best.pt")
    trainer.fit(twin, Data())
    trainer.save_checkpoint(tmp_path / "last.pt")
    tokenizer.save(tmp_path / "words.json")

    assert_same_logits(export(tmp_path / "last.pt", "--tokenizer", tmp_path / "words.json"), twin)
    five = ["README.md", "config.json", "model.safetensors", "modeling_tinyllm.py", "tokenizer.json"]
    assert sorted(os.listdir(export.out)) == five
    for fact in ("harness", "2, from hparams", "of width 32", "optim", "head.weight", "exactly the converted tensors"):
        assert fact in export.said
    assert_same_logits(TinyLM.from_checkpoint(tmp_path / "last.pt"), twin)

    export.out = tmp_path / "best"
    assert "--n-head N, or --sample-text" in export.refusal(tmp_path / "best.pt")
    assert_same_logits(export(tmp_path / "best.pt", "--n-head", 2), twin)


def test_lightning(export, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self, n_head, data):
            super().__init__()
            self.save_hyperparameters()
            self.net = Twin(n_head=n_head)

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]).transpose(1, 2), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lit = Lit(8, Path("data"))
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.fit(lit, batches())
    assert_same_logits(export(next(tmp_path.rglob("*.ckpt"))), lit.net)
    assert "8, from hyper_parameters" in export.said


DDP = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from pathlib import Path
from reference import Twin

def work(rank, folder):
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.manual_seed(rank)
    model, ids = torch.nn.parallel.DistributedDataParallel(Twin()), torch.randint(300, (2, 8))
    model(ids).square().mean().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.save({"model_state_dict": model.state_dict()} if rank else model.module.state_dict(), folder / f"{rank}.pt")
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "sharded")
    dist.barrier()
    os._exit(0)  # tearing gloo down can hang

if __name__ == "__main__":
    torch.multiprocessing.spawn(work, (Path(sys.argv[1]),), 2)
"""


def test_two_process_ddp_and_its_distributed_checkpoint(export, tmp_path):
    (tmp_path / "ddp.py").write_text(DDP)
    python(tmp_path / "ddp.py", tmp_path, env={"PYTHONPATH": str(SUPPORT), "GLOO_SOCKET_IFNAME": LOOPBACK})
    twin = Twin()
    twin.load_state_dict(torch.load(tmp_path / "0.pt"))
    assert_same_logits(export(tmp_path / "1.pt", "--n-head", 4), twin)

    python(*export.refusal(tmp_path / "sharded").splitlines()[-1].split()[1:], cwd=tmp_path)
    assert_same_logits(export(tmp_path / "whole.pt", "--n-head", 4, "--force"), twin)


def test_torch_compile_inside_and_out(export):
    twin = scramble(Twin())
    twin.blocks.layers[1] = torch.compile(twin.blocks.layers[1], backend="eager")
    state = torch.compile(torch.nn.DataParallel(twin), backend="eager").state_dict()
    assert "_orig_mod.module.blocks.layers.1._orig_mod.norm1.bias" in state
    assert_same_logits(export(state, "--n-head", 4), scramble(Twin()))
