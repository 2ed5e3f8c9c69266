"""Export, loading, generation and saving on a device other than the CPU. test_devices.py runs this in a new process."""

import copy
import os

import hobby
import pytest
import second_device
import torch
from helpers import ARCHITECTURES, IDS, ROOT, TEXT, assert_same_logits, seeded, tiny, user
from plain_gpt import WINDOW, Plain, Rotary, largest_difference, transformers_model, variant
from reference import Twin, scramble

from export import export
from modeling_tinyllm import TinyLM

DEVICE = torch.device(name) if (name := os.environ.get("TINYLM_DEVICE")) else second_device.install()


@pytest.fixture
def default_device():
    torch.set_default_device(DEVICE)
    yield
    torch.set_default_device(None)


def assert_exports(model, folder, **options):
    on_device = copy.deepcopy(model).to(DEVICE)
    state = getattr(torch, DEVICE.type).get_rng_state()
    report = export(on_device, folder, **options)
    assert getattr(torch, DEVICE.type).get_rng_state().equal(state)
    assert all(p.device.type == DEVICE.type for p in on_device.parameters())
    with torch.device("cpu"):
        assert largest_difference(TinyLM.from_pretrained(folder), model.eval()) < 1e-4
    return report


MODELS = {
    "plain": Plain,
    "rotary": Rotary,
    "a table with an offset": lambda: variant(
        embed=lambda self, ids: self.tok(ids) + self.pos(torch.arange(2, ids.size(1) + 2, device=ids.device))
    )(WINDOW + 2),
    "GPT-2": lambda: transformers_model("GPT2"),
    "Llama": lambda: transformers_model("Llama"),
} | {name: lambda switches=switches: tiny(**switches) for name, switches in ARCHITECTURES.items()}


@pytest.mark.parametrize("name", MODELS)
def test_export(tmp_path, name):
    assert_exports(MODELS[name](), tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["plain", "rotary", "Llama"])
def test_export_in_half_precision(tmp_path, name, dtype):
    model = MODELS[name]().to(DEVICE, dtype)
    assert "it is within" in str(export(model, tmp_path))
    assert largest_difference(TinyLM.from_pretrained(tmp_path), model.to("cpu", torch.float32)) < 0.1


@pytest.mark.parametrize("seed", range(6))
def test_export_of_a_forward_that_relies_on_the_default_device(tmp_path, default_device, seed):
    with torch.device("cpu"):
        model = hobby.trained(hobby.hobby(**hobby.choose(seed) | {"trap": None}))
    report = export(copy.deepcopy(model).to(DEVICE), tmp_path, tokenizer=[chr(97 + n) for n in range(hobby.V)])
    assert torch.empty(0).device.type == DEVICE.type and report.config.block_size == hobby.WINDOW
    with torch.device("cpu"):
        assert largest_difference(TinyLM.from_pretrained(tmp_path), model.eval().logits) < 2e-4


def test_export_of_a_checkpoint_under_a_default_device(tmp_path, default_device):
    with torch.device("cpu"):
        twin = scramble(Twin())
    torch.save({"model": twin.state_dict(), "n_head": 4}, tmp_path / "run.pt")
    export(tmp_path / "run.pt", tmp_path / "out", onnx=True)
    loaded = [TinyLM.from_pretrained(tmp_path / "out"), TinyLM.from_checkpoint(tmp_path / "run.pt")]
    with torch.device("cpu"):
        for model in loaded:
            assert_same_logits(model, twin)


def test_asking_too_much_leaves_the_device_working(tmp_path):
    model = Plain().to(DEVICE)
    with pytest.raises(ValueError, match=f"block_size can be up to {WINDOW}"):
        export(model, tmp_path, block_size=WINDOW + 9)
    assert model(IDS.to(DEVICE)).isfinite().all()


def results(model):
    prompts = ["Once upon a ", "the owl said"]
    texts = [model.complete(prompts, 30, temperature=0, repetition_penalty=1.2), model.chat([user("a")], 9, seed=1)]
    return texts, "".join(model.stream(prompts[0], 30, seed=2, top_p=0.9)), pytest.approx(model.score(TEXT).loss, 1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loading_generation_and_saving(tmp_path, tokenizer, architecture):
    model = tiny(**ARCHITECTURES[architecture])
    model.tokenizer = tokenizer
    model.save_pretrained(tmp_path / "from")
    moved = TinyLM.from_pretrained(tmp_path / "from", DEVICE)
    assert results(moved) == results(model)
    assert (
        moved.generate(IDS.to(DEVICE), 20, generator=seeded(1))
        .cpu()
        .equal(model.generate(IDS, 20, generator=seeded(1)))
    )
    assert moved.generate(IDS.to(DEVICE), 3).shape == (1, 9)
    moved.save_pretrained(tmp_path / "to")
    assert_same_logits(TinyLM.from_pretrained(tmp_path / "to"), model)


@pytest.mark.parametrize("module", ["modeling_tinyllm", "onnx_tinyllm"])
@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("architecture", ["tinylm", "llama"])
def test_a_model_on_the_cpu_under_a_default_device(tmp_path, tokenizer, module, quantize, architecture):
    kind = pytest.importorskip(module).TinyLM
    model = tiny(**ARCHITECTURES[architecture])
    model.tokenizer = tokenizer
    model.save_pretrained(tmp_path)
    expected = results(kind.from_pretrained(tmp_path, quantize=quantize))
    with DEVICE:
        loaded = kind.from_pretrained(tmp_path, quantize=quantize)
        assert results(loaded) == expected
        loaded.save_pretrained(tmp_path)


def test_the_demo(demo):
    moved = TinyLM.from_pretrained(ROOT, DEVICE)
    assert moved.complete("Once upon a time", 40, seed=1) == demo.complete("Once upon a time", 40, seed=1)
