"""The private kernels, and int8."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from helpers import IDS, ROOT, TEXT, WIDE, python, tiny

import modeling_tinyllm
from modeling_tinyllm import CachedEngine, Linear, Row, TinyLM, int8_copy, works

PARITY = ["-m", "pytest", "-q", "-W", "error", "tests/test_generate.py", "tests/test_score.py", "tests/test_kernels.py"]
PARITY += ["-k", "equals or int8_stays"]


def test_parity_without_the_private_kernels():
    assert "passed" in python(*PARITY, "-p", "without_kernels", env={"PYTHONPATH": str(ROOT / "tests")}).stdout


def test_parity_on_avx2():
    assert "passed" in python(*PARITY, env={"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2"}).stdout


@pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="x86 kernels")
@pytest.mark.parametrize("name", ["sliced", "onednn", "onednn_packed", "int8_weights"])
def test_the_fast_kernels_pass_their_check(name):
    assert works(getattr(Linear, name))


@pytest.mark.parametrize("cpu", ["AVX2", "AVX512", "DEFAULT"])
@pytest.mark.parametrize("shape", [(64, 32), (1024, 512), (1001, 512)])
def test_each_choice_of_kernel_equals_f_linear(monkeypatch, cpu, shape):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: cpu)
    weight, bias = torch.randn(shape) / 16, torch.randn(shape[0])
    linear = Linear(weight, bias)
    for rows in [100, *[16] * 20, 7, 2, 1, 100]:  # long enough to be packed, then shrinking as a batch does
        x = torch.randn(rows, shape[1])
        torch.testing.assert_close(linear(x), F.linear(x, weight, bias), atol=1e-4, rtol=0)


def test_a_calls_copies_and_cache_go_with_it(tokenizer):
    model = tiny(**WIDE)
    model.tokenizer = tokenizer
    gc.collect()
    gc.disable()
    try:
        model.generate(IDS.expand(16, -1), 20)
        model.complete(["a", "the owl"], 20)
        model.score(TEXT)
        assert not [thing for thing in gc.get_objects() if type(thing) in (Linear, CachedEngine)]
    finally:
        gc.enable()


def test_a_wrong_kernel_is_not_used(monkeypatch):
    monkeypatch.setattr(Linear, "candidates", lambda self, rows: [lambda linear, x: linear.plain(x) * 1.1])
    weight, x = torch.randn(8, 32), torch.randn(2, 32)
    assert Linear(weight, None)(x).allclose(F.linear(x, weight), atol=1e-5)


@pytest.mark.parametrize("kernel", [Linear.int8_weights, Linear.int8_products])
def test_int8_rows_are_scaled_on_their_own(kernel):
    if not works(kernel):
        pytest.skip("this torch lacks the kernel")
    weight, x = torch.randn(67, 96), torch.randn(5, 96) * torch.tensor([[1e-4], [1], [1e4], [3], [0]])
    result, exact = kernel(Linear(weight, None, int8_copy(weight)), x), F.linear(x, weight)
    assert ((result - exact).norm(dim=1) <= 0.02 * exact.norm(dim=1)).all()


@pytest.fixture(params=["this CPU", "VNNI"])
def quantized(request, tokenizer, tmp_path, monkeypatch):
    if request.param == "VNNI":
        monkeypatch.setattr(modeling_tinyllm, "has_vnni", lambda: True)
    model = tiny(**WIDE)
    model.tokenizer = tokenizer
    model.save_pretrained(tmp_path)
    return TinyLM.from_pretrained(tmp_path, quantize="int8")


def step_error(model, rows=1):
    """The largest difference from `forward` in one cached step."""
    engine, live = model._engine(), [Row(IDS[0, :-1].tolist(), 32) for _ in range(rows)]
    with engine.running():
        engine.open(rows, 32)
        engine.next_logits(live)
        for row in live:
            row.tokens, row.cached = IDS[0].tolist(), True
        return float((engine.next_logits(live) - model(IDS)[:, -1]).abs().max())


def test_int8_stays_near_float32_without_warnings(quantized, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert max(step_error(quantized, rows) for rows in (1, 3, 20)) < 0.3
        assert quantized.score(TEXT).loss == pytest.approx(TinyLM.from_pretrained(tmp_path).score(TEXT).loss, abs=0.01)


def test_int8_is_float32_where_no_kernel_is_fast(quantized, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert quantized.complete("Once", 9, seed=1) == TinyLM.from_pretrained(tmp_path).complete("Once", 9, seed=1)
    assert not quantized._int8


def train_step(model, **options):
    model.loss(model(IDS), IDS).backward()
    torch.optim.Adam(model.parameters(), 0.01, **options).step()


@pytest.mark.parametrize(
    "change",
    [
        train_step,
        lambda model: train_step(model, fused=True),
        lambda model: model.load_state_dict(tiny(1, **WIDE).state_dict()),
        lambda model: model.to(torch.float8_e5m2).float(),
    ],
)
def test_int8_follows_the_weights(quantized, change):
    step_error(quantized)
    change(quantized)
    fresh = copy.deepcopy(quantized)
    fresh._int8 = {}
    assert step_error(quantized) == step_error(fresh)
    assert all(quantized._int8[name].values.equal(own.values) for name, own in fresh._int8.items())


def test_an_int8_model_saves_its_float_weights(quantized, tmp_path):
    quantized.complete("Once", 3)
    quantized.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "model.safetensors").read_bytes()
