"""Time and peak memory of exporting a checkpoint of GPT-2's shape, and live models: python -m benchmarks.export"""

import tempfile
from pathlib import Path

import torch
import transformers

from export import export
from modeling_tinyllm import TinyLM

from .compare import SHAPES, process
from .models import SMOLLM2
from .workloads import measure_growth


def write_checkpoint(path: Path) -> None:
    """With Adam's state."""
    model = TinyLM(*SHAPES["GPT-2"], activation="gelu_tanh", final_norm="layernorm")
    optimizer, ids = torch.optim.Adam(model.parameters()), torch.arange(8)[None]
    model.loss(model(ids), ids).backward()
    optimizer.step()
    torch.save({"model": model.state_dict(), "optim": optimizer.state_dict()}, path)


def measure(source: Path | str, out: Path) -> str:
    """A name is loaded by transformers, and exported live."""
    model = tokenizer = None
    if isinstance(source, str):
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()  # from its file into memory, as after training
    elapsed, growth = measure_growth(lambda: export(model or source, out, tokenizer=tokenizer, force=True))
    weights = (out / "model.safetensors").stat().st_size / 2**20
    return f"{elapsed:.1f} s, and {growth:,.0f} MB more: {growth / weights:.2f} times its {weights:,.0f} MB of weights"


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        checkpoint = Path(name, "run.pt")
        with process() as worker:
            worker.submit(write_checkpoint, checkpoint).result()
        sources: list[Path | str] = [checkpoint, "openai-community/gpt2", SMOLLM2]
        for source in sources:
            with process() as worker:
                print(f"{Path(source).name}: {worker.submit(measure, source, Path(name, 'out')).result()}", flush=True)


if __name__ == "__main__":
    main()
