"""TinyLM is an ordinary nn.Module."""

import copy
import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import IDS, LOOPBACK, SHAPE, assert_same_logits, python, runs_cached, tiny
from reference import Twin, scramble
from torch import nn

from modeling_tinyllm import TinyLM


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_logits_equal_torchs_own_layers_bit_for_bit(training, grad):
    twin, model = scramble(Twin()).train(training), TinyLM(**SHAPE).train(training)
    model.load_state_dict(twin.state_dict())
    with torch.set_grad_enabled(grad):
        assert model(IDS).equal(twin(IDS))


def test_default_shape():
    with torch.device("meta"):
        assert sum(p.numel() for p in TinyLM().parameters()) == 29_577_728


def test_fresh_model_is_near_uniform_and_learns():
    model, ids = TinyLM(**SHAPE), torch.randint(300, (4, 17))
    first, second = model.blocks.layers
    assert not first.linear1.weight.equal(second.linear1.weight)
    assert not first.self_attn.in_proj_weight.equal(second.self_attn.in_proj_weight)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
    for _ in range(30):
        optimizer.zero_grad()
        loss = model.loss(model(ids[:, :-1]), ids[:, 1:])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(math.log(300), abs=0.1)
    assert losses[-1] < 1


def test_loss_is_mean_cross_entropy(model):
    logits = model(IDS)
    torch.testing.assert_close(model.loss(logits, IDS), F.cross_entropy(logits.transpose(1, 2), IDS))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_whole_and_stay_fast(any_model, tokenizer, clone):
    any_model.tokenizer = tokenizer
    twin = clone(any_model)
    assert (twin.head.weight is twin.tok.weight) == twin.config.tie_word_embeddings
    assert twin.complete("Once", 20, seed=1) == any_model.complete("Once", 20, seed=1)
    assert runs_cached(twin)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_precisions(any_model, dtype):
    exact = any_model(IDS)
    any_model.to(dtype)
    torch.testing.assert_close(any_model(IDS).float(), exact, atol=0.25, rtol=0)
    assert any_model.generate(IDS, 20, temperature=0)[0, 6] in exact[0, -1].topk(2).indices


def test_rms_epsilon_is_float32s_in_half_precision():
    small = torch.full((1, 32), 0.01)
    norm = TinyLM(**SHAPE).blocks.norm
    torch.testing.assert_close(norm(small), norm.bfloat16()(small.bfloat16()).float(), atol=0.02, rtol=0)


@pytest.mark.parametrize("grad", [False, True])
def test_autocast(any_model, grad):
    exact, tokens = any_model(IDS), any_model.generate(IDS, 20, temperature=0)
    with torch.autocast("cpu", torch.bfloat16), torch.set_grad_enabled(grad):
        torch.testing.assert_close(any_model(IDS).float(), exact, atol=0.25, rtol=0)
        assert any_model.generate(IDS, 20, temperature=0).equal(tokens)


@pytest.mark.parametrize("training", [False, True])
def test_compile_in_one_graph(any_model, training):
    torch.compiler.reset()
    compiled = torch.compile(any_model.train(training), backend="aot_eager", fullgraph=True)
    with torch.set_grad_enabled(training):
        torch.testing.assert_close(compiled(IDS), any_model(IDS))


def test_torch_export(any_model):
    torch.testing.assert_close(torch.export.export(any_model, (IDS,)).module()(IDS), any_model(IDS))


def test_torch_export_with_any_length(any_model):
    if any_model.config.n_kv_head and torch.__version__ < "2.13":
        pytest.skip("torch 2.10's repeat_interleave fixes the length")
    length = torch.export.Dim("length", min=2, max=16)
    program = torch.export.export(any_model, (IDS,), dynamic_shapes=({1: length},))
    torch.testing.assert_close(program.module()(IDS[:, :4]), any_model(IDS[:, :4]))


def test_ddp_gives_the_same_gradients():
    code = """
import os, torch
from helpers import IDS, tiny
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model, plain = tiny().train(), tiny().train()
networks = torch.nn.parallel.DistributedDataParallel(model), plain
for network in networks:
    model.loss(network(IDS), IDS).backward()
torch.testing.assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
print("same", flush=True)
os._exit(0)  # tearing gloo down can hang
"""
    assert python("-c", code, env={"PYTHONPATH": "tests/support", "GLOO_SOCKET_IFNAME": LOOPBACK}).stdout.endswith(
        "same\n"
    )


class Doubled(nn.Module):
    """Looks like the layer that it wraps, as adapters do."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.weight, self.bias = inner, inner.weight, inner.bias

    def forward(self, x):
        return 2 * self.inner(x)


def test_evaluation_runs_a_wrapped_sublayer():
    model, twin = tiny(), tiny()
    model.blocks.layers[0].linear2 = Doubled(model.blocks.layers[0].linear2)
    for parameter in twin.blocks.layers[0].linear2.parameters():
        parameter.data *= 2
    assert_same_logits(model, twin, 1e-5)


def test_evaluation_keeps_the_tanh_approximation():
    model, twin = tiny(activation="gelu_tanh"), scramble(Twin(activation=nn.GELU("tanh"))).train()
    with torch.no_grad():
        torch.testing.assert_close(model(IDS), twin(IDS), atol=1e-5, rtol=0)


def test_import_has_no_side_effects():
    code = """
import sys, threading, warnings, safetensors.torch, torch
def state():
    return (torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled(), list(warnings.filters),
            torch.backends.mha.get_fastpath_enabled(), threading.active_count(), sys.stdout.encoding)
before, loaded = state(), set(sys.modules)
import modeling_tinyllm
assert state() == before
print(*sorted({name.split(".")[0] for name in set(sys.modules) - loaded} - sys.stdlib_module_names - {"torch"}))
"""
    assert python("-c", code).stdout == "modeling_tinyllm\n"


@pytest.mark.parametrize(
    ("ids", "error", "message"),
    [
        (torch.zeros(1, 17, dtype=torch.long), ValueError, "17 tokens do not fit block_size 16"),
        (torch.tensor([[1, 300]]), ValueError, "id 300 is out of range.* 0 to 299"),
        (torch.tensor([[-1]]), ValueError, "id -1 is out of range"),
        (torch.tensor([1, 2]), ValueError, r"shape \(batch, tokens\).*\(2,\)"),
        (torch.zeros(1, 0, dtype=torch.long), ValueError, "not be empty"),
        (torch.ones(1, 2), TypeError, "int64 tensor.*torch.float32"),
        ([[1, 2]], TypeError, "int64 tensor.*list"),
    ],
)
def test_bad_ids(model, ids, error, message):
    with pytest.raises(error, match=message):
        model(ids)
