"""Any live model is proved or refused."""

import copy
import dataclasses
import re

import hobby
import pytest
import torch
from helpers import ARCHITECTURES, LOOPBACK, assert_same_logits, peak_growth, python, tiny
from reference import Lesson, Nano, Twin, scramble

from export import export
from export.live import examine
from modeling_tinyllm import TinyLM

IDS = torch.randint(1, hobby.V, (3, hobby.WINDOW), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def assert_exports(tmp_path, **habits):
    model = hobby.trained(hobby.hobby(**habits))
    report = export(model, tmp_path / "out")
    assert report.proved and report.max_error < 2e-4 and report.config.block_size == hobby.WINDOW
    model.h.trap = None
    torch.testing.assert_close(TinyLM.from_pretrained(report.folder)(IDS), model.eval().logits(IDS), atol=2e-4, rtol=0)
    return report


@pytest.mark.parametrize(("habit", "value"), [(k, v) for k, values in hobby.HABITS.items() for v in values[1:]])
def test_each_habit(tmp_path, habit, value):
    assert_exports(tmp_path, **{habit: value})


@pytest.mark.parametrize("seed", range(40))
def test_habits_together(tmp_path, seed):
    assert_exports(tmp_path, **hobby.choose(seed))


PLACES = {
    "no mask": "in block 0, attention sees later tokens",
    "experts": "a mixture of experts",
    "alibi": "attention weighs tokens by their distance.*in block 0",
    "hard cap": "first differ after the head",
    "parallel": "parallel blocks.*in block 0",
    "local": "in block 0, it attends to the last 25 tokens: block_size=25 would do",
    "embedding norm": "a norm after adding positions",
    "mish": "an activation that TinyLM lacks: in block 0",
    "qk LayerNorm": "not one RMSNorm for each head: LayerNorm",
    "last block": "first differ in block 1, at its activation",
}


@pytest.mark.parametrize("fault", hobby.FAULTS)
@pytest.mark.parametrize("is_trained", [False, True])
def test_what_cannot_be_expressed_is_refused_with_its_place(tmp_path, fault, is_trained):
    model = hobby.hobby(fault=fault)
    with pytest.raises(ValueError, match=PLACES[fault]):
        export(hobby.trained(model) if is_trained else model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_an_untrained_or_half_precision_model_does_not_pass_by_luck(tmp_path, activation, dtype):
    model = hobby.hobby(activation=activation, scale="width", order="kqv").to(dtype)
    for parameter in model.parameters():
        if parameter.dim() == 2:
            parameter.data *= 0.01
    report = export(model, tmp_path)
    assert (report.config.activation, report.config.n_head) == (activation, hobby.H) and "0.5774" in str(report)
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def heads_with(**changes):
    return lambda r: dataclasses.replace(
        r, heads=dataclasses.replace(r.heads, **{k: f(r.heads) for k, f in changes.items()})
    )


def with_switches(**changes):
    return lambda r: dataclasses.replace(r, switches=r.switches | changes)


CORRUPTIONS = {
    "heads": heads_with(n_head=lambda a: 1),
    "queries and keys": heads_with(queries=lambda a: a.keys, keys=lambda a: a.queries),
    "values": heads_with(values=lambda a: a.values.roll(1)),
    "scale": heads_with(scale=lambda a: a.scale * 1.01),
    "theta": with_switches(rope_theta=9000.0),
    "activation": with_switches(activation="gelu_tanh"),
    "gate": lambda r: dataclasses.replace(r, gate_and_up=r.gate_and_up.roll(40)),
    "embedding": lambda r: dataclasses.replace(r, scales=r.scales | {"tok": 1.01}),
    "logits": lambda r: dataclasses.replace(r, scales=r.scales | {"head": 1.001}),
    "norm order": with_switches(norm_first=False),
    "norm kind": with_switches(norm="rmsnorm"),
    "epsilon": with_switches(norm_eps=1e-4),
    "final norm": with_switches(final_norm="none"),
}


@pytest.mark.parametrize("step", CORRUPTIONS)
def test_corrupting_any_choice_fails_the_proof(tmp_path, monkeypatch, step):
    monkeypatch.setattr(examine, "identify", lambda *args, right=examine.identify: CORRUPTIONS[step](right(*args)))
    with pytest.raises(ValueError, match="first differ"):
        export(hobby.hobby(positions="halves", activation="gelu", gate="first"), tmp_path / "out")


@pytest.mark.parametrize("name", [name for name, _ in tiny(**ARCHITECTURES["minigpt"], n_layer=1).named_parameters()])
def test_corrupting_any_tensor_fails_the_proof(tmp_path, monkeypatch, name):
    def corrupted(*args, right=examine.make_model):
        model = copy.deepcopy(right(*args))
        model.get_parameter(name).data = model.get_parameter(name).roll(1, 0)
        return model

    monkeypatch.setattr(examine, "make_model", corrupted)
    with pytest.raises(ValueError, match="first differ"):
        export(hobby.hobby(), tmp_path / "out")


@pytest.mark.parametrize("fault", [None, "hard cap"])
def test_the_model_is_left_as_it_was(tmp_path, fault):
    model = hobby.hobby(trap="counts its calls", fault=fault).half().train()
    model["blocks"][0].eval()
    model["head"].register_forward_hook(lambda *args: None)

    def snapshot():
        tensors = [
            (id(t), t.data_ptr(), t.dtype, t.requires_grad, t.tolist())
            for t in model.state_dict(keep_vars=True).values()
        ]
        modules = [(m.training, list(vars(m)), dict(m._forward_hooks)) for m in model.modules()]
        return tensors, modules, torch.get_rng_state().tolist(), torch.get_float32_matmul_precision()

    torch.set_float32_matmul_precision("medium")
    try:
        before = snapshot()
        with torch.autocast("cpu"), pytest.raises(ValueError) if fault else torch.inference_mode():
            assert export(model, tmp_path / "out").max_error < 1e-4
        assert snapshot() == before and model.history == []
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("make", [Twin, lambda: Lesson(300), lambda: Nano(300, False), lambda: Twin(activation="relu")])
def test_torchs_own_layers(tmp_path, make):
    model = scramble(make())
    assert export(model, tmp_path).config.format_version == 1
    assert_same_logits(TinyLM.from_pretrained(tmp_path), model, 1e-5)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_our_own_class_comes_out_as_it_went_in(tmp_path, tokenizer, architecture):
    model = tiny(**ARCHITECTURES[architecture])
    model.tokenizer = tokenizer
    assert export(model, tmp_path).config == model.config
    loaded = TinyLM.from_pretrained(tmp_path)
    assert all(tensor.equal(model.state_dict()[name]) for name, tensor in loaded.state_dict().items())
    assert loaded.tokenizer.vocab == tokenizer.vocab


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_transformers_models(tmp_path, family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 16}
    config = getattr(transformers, f"{family}Config")(vocab_size=300, intermediate_size=48, eos_token_id=7, **sizes)
    model = scramble(transformers.AutoModelForCausalLM.from_config(config))
    assert export(model, tmp_path).config.eos_token_id == 7
    torch.testing.assert_close(
        TinyLM.from_pretrained(tmp_path)(IDS[:, :16]), model(IDS[:, :16]).logits, atol=1e-4, rtol=0
    )


def test_compiled_and_in_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")
    lit, twin = lightning.LightningModule(), scramble(Twin())
    twin.blocks.layers[0] = torch.compile(twin.blocks.layers[0], backend="eager")
    lit.net = torch.compile(twin, backend="eager")
    assert export(lit, tmp_path).proved
    assert_same_logits(TinyLM.from_pretrained(tmp_path), scramble(Twin()))


def test_ddp_goes_on_training(tmp_path):
    code = """
import os, sys, torch
from export import export
from reference import Twin
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model, reduced = torch.nn.parallel.DistributedDataParallel(Twin()), []
def hook(state, bucket):
    reduced.append(bucket)
    return torch.distributed.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
model.register_comm_hook(None, hook)
proved = export(model, sys.argv[1]).proved
model(torch.tensor([[1, 2]])).sum().backward()
print(proved, bool(reduced), flush=True)
os._exit(0)  # tearing gloo down can hang
"""
    assert (
        python("-c", code, tmp_path, env={"PYTHONPATH": "tests/support", "GLOO_SOCKET_IFNAME": LOOPBACK}).stdout
        == "True True\n"
    )


class Unusual(hobby.Hobby):
    def forward(self, batch):
        return self.logits(batch["text"], torch.ones(batch["text"].size(1), batch["text"].size(1)).tril().bool())


def test_logits_and_block_size_are_asked_for_only_where_needed(tmp_path):
    model = Unusual(positions="halves")
    with pytest.raises(ValueError, match="pass logits=lambda ids"):
        export(model, tmp_path)
    with pytest.raises(ValueError, match="pass block_size=N"):
        export(model, tmp_path, logits=lambda ids: model({"text": ids}))
    assert export(model, tmp_path, logits=lambda ids: model({"text": ids}), block_size=50).config.block_size == 50
    with pytest.raises(ValueError, match="forward fails on 41 tokens"):
        export(hobby.hobby(), tmp_path / "other", block_size=41)


def test_the_report_and_the_card_give_the_largest_error(tmp_path):
    report = assert_exports(tmp_path, trap="unused table", positions="pairs")
    card = (report.folder / "README.md").read_text()
    assert f"within {report.max_error:.2g} of" in str(report) and f"within {report.max_error:.2g} of" in card
    assert re.search(r"dropped +\w+\.weight", str(report))
    rounded = export(hobby.trained(hobby.hobby()), report.folder, force=True, dtype="bfloat16")
    assert rounded.max_error > 1e-3 and (report.folder / "README.md").read_text().count("As exported") == 1


def test_memory(tmp_path):
    setup = "import sys; sys.path.append('tests/support'); from export import export; from reference import Twin\n"
    setup += "model = Twin(8000, 512, 8, 8, 2048, 512)"
    growth = peak_growth(setup, "export(model, sys.argv[1])", tmp_path)
    assert growth < 2.5 * (tmp_path / "model.safetensors").stat().st_size
