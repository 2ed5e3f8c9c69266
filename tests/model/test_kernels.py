"""The private kernels, and int8."""

import copy
import gc
import warnings

import pytest
import torch
from helpers import IDS, SUPPORT, TEXT, WIDE, python, tiny

from modeling_tinyllm import TinyLM

PARITY = ["-m", "pytest", "-q", "-W", "error", "-m", "parity"]
PARITY += [f"tests/model/test_{name}.py" for name in ("generate", "score", "kernels")]
needs_x86 = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86 kernels")


def test_parity_without_the_private_kernels():
    assert "passed" in python(*PARITY, "-p", "without_kernels", env={"PYTHONPATH": str(SUPPORT)}).stdout


def test_parity_on_avx2():
    assert "passed" in python(*PARITY, env={"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}).stdout


@pytest.fixture
def wide(tokenizer, tmp_path):
    model = tiny(**WIDE)
    model.tokenizer = tokenizer
    model.save_pretrained(tmp_path)
    return model


@pytest.fixture
def quantized(wide, tmp_path):
    return TinyLM.from_pretrained(tmp_path, quantize="int8")


def short_scores(model):
    """Texts of up to four tokens take the kernels that a step of generation takes."""
    return torch.tensor([logprob for text in TEXT.split()[:9] for logprob in model.score(f"Z{text[:2]}").logprobs])


@needs_x86
def test_the_fast_kernels_are_used(wide, quantized):
    with torch.profiler.profile() as profile:
        wide.generate(IDS, 2)
        wide.generate(IDS.expand(8, -1), 16)
        quantized.generate(IDS, 2)
    used = {event.name.partition("::")[2] for event in profile.events()}
    assert used >= {"baddbmm", "_linear_pointwise", "_reorder_linear_weight", "_weight_int8pack_mm"}


def test_a_wrong_kernel_is_not_used(wide, tmp_path):
    code = """
import sys, torch
from modeling_tinyllm import TinyLM
torch._weight_int8pack_mm = lambda *args, right=torch._weight_int8pack_mm: right(*args) * 2
print(TinyLM.from_pretrained(sys.argv[1], quantize="int8").complete("Once upon a time", 9, seed=1).encode())
"""
    assert python("-c", code, tmp_path).stdout == f"{wide.complete('Once upon a time', 9, seed=1).encode()}\n"


def test_a_calls_copies_and_cache_go_with_it(wide):
    def tensors():
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = tensors()
        wide.generate(IDS.expand(16, -1), 20)
        wide.complete(["a", "the owl"], 20)
        wide.score(TEXT)
        assert tensors() == before
    finally:
        gc.enable()


@pytest.mark.parity
def test_int8_stays_near_float32_without_warnings(wide, quantized):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (short_scores(quantized) - short_scores(wide)).abs().max() < 0.3
        assert quantized.score(TEXT).loss == pytest.approx(wide.score(TEXT).loss, abs=0.01)


def test_a_few_huge_inputs_cost_a_score_nothing(wide, quantized):
    with torch.no_grad():  # the same function, with one input of a matrix 300 times the rest, as trained models have
        quantized.blocks.layers[0].norm2.weight[5] *= 300
        quantized.blocks.layers[0].norm2.bias[5] *= 300
        quantized.blocks.layers[0].linear1.weight[:, 5] /= 300
    assert quantized.score(TEXT).logprobs == pytest.approx(wide.score(TEXT).logprobs, abs=0.01)


@needs_x86
def test_int8_is_really_int8(wide, quantized):
    assert (short_scores(quantized) - short_scores(wide)).abs().max() > 1e-3


def train_step(model, **options):
    model.loss(model(IDS), IDS).backward()
    torch.optim.Adam(model.parameters(), 0.01, **options).step()


@needs_x86
@pytest.mark.parametrize(
    "change",
    [
        train_step,
        lambda model: train_step(model, fused=True),
        lambda model: model.load_state_dict(tiny(1, **WIDE).state_dict()),
        lambda model: model.to(torch.float8_e5m2).float(),
        lambda model: model.blocks.layers[0].linear1.weight.data[700, 3].add_(5),
    ],
)
def test_int8_follows_the_weights(quantized, tmp_path, change):
    before = short_scores(quantized)
    change(quantized)
    quantized.save_pretrained(tmp_path)
    fresh = TinyLM.from_pretrained(tmp_path, quantize="int8")
    assert short_scores(quantized).equal(short_scores(fresh)) and not short_scores(fresh).equal(before)
    assert short_scores(copy.deepcopy(quantized)).equal(short_scores(fresh))
    assert not short_scores(TinyLM.from_pretrained(tmp_path)).equal(short_scores(fresh))


def test_an_int8_model_saves_its_float_weights(quantized, tmp_path):
    quantized.complete("Once", 3)
    quantized.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()
