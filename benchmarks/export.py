"""Time and peak memory of exporting GPT-2's shape from a checkpoint with Adam state: python -m benchmarks.export"""

import multiprocessing
import tempfile
from pathlib import Path

import torch

from export import export
from modeling_tinyllm import TinyLM

from .compare import SHAPES
from .workloads import peak_megabytes, seconds


def write_checkpoint(path: Path) -> None:
    model = TinyLM(*SHAPES["GPT-2"], activation="gelu_tanh", final_norm="layernorm")
    optimizer, ids = torch.optim.Adam(model.parameters()), torch.arange(8)[None]
    model.loss(model(ids), ids).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, path)


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        checkpoint, out = Path(name, "run.pt"), Path(name, "out")
        with multiprocessing.get_context("spawn").Pool(1) as pool:  # so that training does not count towards the peak
            pool.apply(write_checkpoint, (checkpoint,))
        before, elapsed = peak_megabytes(), seconds(lambda: export(checkpoint, out))
        size, weights = (path.stat().st_size / 2**20 for path in (checkpoint, out / "model.safetensors"))
    growth = peak_megabytes() - before
    print(f"{size:,.0f} MB checkpoint, {weights:,.0f} MB of weights: {elapsed:.1f} s, ", end="")
    print(f"peak {growth:,.0f} MB above torch's {before:,.0f} MB ({growth / weights:.2f} times the weights)")


if __name__ == "__main__":
    main()
