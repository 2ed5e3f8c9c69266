"""The cached path gives what an uncached loop gives."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import IDS, SHAPE, WIDE, Reads, any_switches, seeded, tiny
from reference import scramble, uncached
from torch import nn

from modeling_tinyllm import TinyLM


def left_padded(prompts):
    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
    return ids, (ids >= 0).long()


def follows_forward(model):
    return model.generate(IDS, 20, generator=seeded(1)).equal(uncached(model, IDS, 20, generator=seeded(1)))


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parity
def test_cached_equals_uncached(seed):
    draw = random.Random(seed)
    shape = {"n_head": draw.choice([1, 2, 8]), "n_layer": draw.randint(1, 3), "block_size": draw.choice([1, 5, 16])}
    model = tiny(seed, **shape, **any_switches(draw))
    ids = torch.randint(300, (1, draw.randint(1, 20)))
    options = {"temperature": draw.choice([0, 0.8, 1.0]), "top_k": draw.choice([None, 0, 1, 40, 299, 1000])}
    options["slide"] = draw.choice([1, draw.randint(1, model.block_size)])
    torch.manual_seed(seed)
    expected, state = uncached(model, ids, 30, **options), torch.get_rng_state()
    torch.manual_seed(seed)
    assert model.generate(ids, 30, **options).equal(expected)
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("rows", [1, 3, 9])
@pytest.mark.parity
def test_cached_equals_uncached_on_wide_layers(rows):
    model, ids = tiny(**WIDE), torch.randint(1100, (rows, 5))
    assert model.generate(ids, 40, temperature=0, slide=8).equal(uncached(model, ids, 40, temperature=0, slide=8))


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parity
def test_greedy_batch_equals_its_rows_alone(seed, hooked):
    draw = random.Random(seed)
    model = tiny(seed, vocab_size=12, **any_switches(draw) | {"tie_word_embeddings": False})
    prompts = [draw.choices(range(12), k=draw.randint(1, 22)) for _ in range(draw.randint(2, 7))]
    stop, slide = draw.randrange(12), draw.choice([1, 4, 16])
    alone = [uncached(model, torch.tensor([p]), 30, temperature=0, slide=slide)[0, len(p) :].tolist() for p in prompts]
    alone = [row[: row.index(stop) + 1] if stop in row else row for row in alone]
    if hooked:
        model.register_forward_hook(lambda *args: None)
    ids, mask = left_padded(prompts)
    result = model.generate(ids, 30, temperature=0, stop_id=stop, attention_mask=mask, slide=slide)
    assert result[:, : ids.size(1)].equal(ids)
    assert result[:, ids.size(1) :].tolist() == [row + [stop] * (max(map(len, alone)) - len(row)) for row in alone]


def test_finished_rows_are_no_longer_computed():
    model = tiny(vocab_size=12, block_size=64)
    with Reads(model) as reads:
        new = model.generate(torch.ones(16, 1, dtype=torch.long), 50, temperature=5, stop_id=3)[:, 1:]
    sizes = [len(batch) for batch in reads[1:]]
    assert sizes == [int((new[:, :n] != 3).all(1).sum()) for n in range(1, new.size(1))]
    assert sizes[-1] < sizes[0]


def test_thousands_of_rows_go_in_groups(model):
    ids = torch.randint(300, (1000, 3))
    with Reads(model) as reads:
        result = model.generate(ids, 4, temperature=0)
    assert max(map(len, reads)) == 64 and result.equal(uncached(model, ids, 4, temperature=0))


def test_a_cache_that_has_to_grow():
    model, ids = tiny(block_size=600, n_layer=1), torch.randint(300, (2, 3))
    assert model.generate(ids, 280, temperature=0).equal(uncached(model, ids, 280, temperature=0))


def test_result_can_be_trained_on(model):
    ids = model.generate(IDS, 5)
    model.loss(model(ids[:, :-1]), ids[:, 1:]).backward()
    assert not ids.is_inference() and model.tok.weight.grad.any()


def test_no_new_tokens_and_a_huge_limit(model):
    assert model.generate(IDS, 0).equal(IDS)
    first = model.generate(IDS, 1, temperature=0)
    assert model.generate(IDS, 10**15, temperature=0, stop_id=int(first[0, -1])).equal(first)


def optimizer_step(model):
    model.loss(model(IDS), IDS).backward()
    torch.optim.Adam(model.parameters(), 0.1).step()


def patch_forward(model):
    layer = model.blocks.layers[0].linear2
    layer.forward = lambda x: -nn.Linear.forward(layer, x)


class Negated(nn.Module):
    def forward(self, weight):
        return -weight


CHANGES = {
    "optimizer step": optimizer_step,
    "load_state_dict": lambda m: m.load_state_dict(tiny(1).state_dict()),
    "assign": lambda m: m.load_state_dict(tiny(1).state_dict(), assign=True),
    "to": lambda m: m.to(torch.float8_e5m2).to(torch.float64),
    "data edit": lambda m: m.blocks.layers[1].linear1.weight.data.neg_(),
    "hook": lambda m: m.register_forward_hook(lambda module, args, out: -out),
    "inner hook": lambda m: m.blocks.layers[0].linear1.register_forward_hook(lambda module, args, out: -out),
    "pre-hook": lambda m: m.head.register_forward_pre_hook(lambda module, args: -args[0]),
    "hook on out_proj": lambda m: m.blocks.layers[0].self_attn.out_proj.register_forward_hook(lambda *args: -args[2]),
    "patched forward": patch_forward,
    "replaced norm": lambda m: setattr(m.blocks, "norm", nn.Tanh()),
    "plain norm": lambda m: setattr(m.blocks, "norm", nn.RMSNorm(32, m.blocks.norm.eps, elementwise_affine=False)),
    "replaced head": lambda m: setattr(m, "head", nn.Linear(32, 300)),
    "replaced dropout": lambda m: setattr(m, "drop", nn.Tanh()),
    "activation": lambda m: setattr(m.blocks.layers[0], "activation", torch.sigmoid),
    "post-norm": lambda m: setattr(m.blocks.layers[0], "norm_first", False),
    "removed layer": lambda m: m.blocks.layers.pop(0),
    "parametrization": lambda m: nn.utils.parametrize.register_parametrization(m.pos, "weight", Negated()),
    "shorter window": lambda m: setattr(m, "block_size", 4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_is_missed(model, change):
    before = model.generate(IDS, 20, generator=seeded(1))
    CHANGES[change](model)
    assert follows_forward(model)
    assert not model.generate(IDS, 20, generator=seeded(1)).equal(before)


def test_overridden_forward_and_global_hook_are_used(model):
    class Contrary(TinyLM):
        def forward(self, ids):
            return -super().forward(ids)

    assert follows_forward(scramble(Contrary(**SHAPE)))
    with nn.modules.module.register_module_forward_hook(lambda module, args, out: -out if module is model else None):
        assert follows_forward(model)


@pytest.mark.parametrize("hooked", [False, True])
def test_dropout_is_off_and_flags_are_kept(hooked):
    model = tiny(dropout=0.5)
    expected = uncached(model, IDS, 20, temperature=0)
    model.train().blocks.layers[1].eval()
    flags, attributes = [module.training for module in model.modules()], set(vars(model))
    if hooked:
        model.register_forward_hook(lambda *args: None)
    assert model.generate(IDS, 20, temperature=0).equal(expected)
    model.head.register_forward_hook(lambda *args: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.generate(IDS, 1)
    assert [module.training for module in model.modules()] == flags
    assert set(vars(model)) - {"_sessions"} == attributes and torch.is_grad_enabled()


@pytest.mark.parametrize("hooked", [False, True])
def test_eight_threads_give_what_they_give_alone(tokenizer, hooked):
    model = tiny(dropout=0.5).train()
    model.tokenizer = tokenizer
    if hooked:
        model.register_forward_hook(lambda *args: None)

    def work(n):
        texts = model.complete([f"Once {n}", "고객"], 30, seed=n), "".join(model.stream("the", 30, seed=n))
        return texts, model.generate(IDS + n, 30, generator=seeded(n)).tolist(), model.score("the owl " * (n + 1))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(work, range(8)))
    assert together == list(map(work, range(8)))
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": -1}, ValueError, "temperature must be .* at least 0, not -1"),
        ({"temperature": float("nan")}, ValueError, "temperature .* not nan"),
        ({"temperature": float("inf")}, ValueError, "temperature must be a finite"),
        ({"temperature": "0.8"}, TypeError, "temperature .* not '0.8'"),
        ({"top_k": -1}, ValueError, "top_k .* not -1"),
        ({"top_k": 0.9}, TypeError, "top_k must be an integer"),
        ({"top_p": 40}, ValueError, "top_p .* from 0 to 1, not 40"),
        ({"min_p": -0.1}, ValueError, "min_p"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty .* not 0"),
        ({"generator": 1}, TypeError, "torch.Generator, not int"),
        ({"max_new_tokens": -1}, ValueError, "max_new_tokens .* not -1"),
        ({"slide": 17}, ValueError, "slide .* from 1 to 16, not 17"),
        ({"stop_id": 300}, ValueError, "stop_id .* 0 to 299, not 300"),
        ({"ids": torch.tensor([[300]])}, ValueError, "id 300 is out of range"),
        ({"ids": torch.tensor([[]], dtype=torch.long)}, ValueError, "not be empty"),
        ({"attention_mask": torch.ones(1, 2)}, ValueError, r"shape of ids, \(1, 6\)"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 1, 0, 0]])}, ValueError, "row 0 .* pad on the left"),
        ({"attention_mask": torch.zeros(1, 6)}, ValueError, "at least one 1"),
    ],
)
def test_bad_options(model, options, error, message):
    with pytest.raises(error, match=message):
        model.generate(**{"ids": IDS, "max_new_tokens": 3} | options)


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_diverged_weights_are_an_error(model, temperature):
    model.pos.weight.data[2] = torch.nan
    with pytest.raises(ValueError, match="logits are NaN"):
        model.generate(IDS, 3, temperature)


def test_logits_are_told_from_hidden_states_beside_them(model):
    class Talkative(TinyLM):
        def forward(self, ids):
            return (self.tok(ids),), super().forward(ids)

    talkative = Talkative(**SHAPE).eval()
    talkative.load_state_dict(model.state_dict())
    assert talkative.generate(IDS, 5, temperature=0).equal(model.generate(IDS, 5, temperature=0))


@pytest.mark.parametrize("part", ["", "self_attn", "norm1", "linear2"])
def test_a_part_that_is_wrapped_for_checkpointing_is_the_same_part(model, part):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    expected = model.generate(IDS, 9, temperature=0)
    owner, _, name = f"blocks.layers.1.{part}".strip(".").rpartition(".")
    setattr(model.get_submodule(owner), name, checkpoint_wrapper(model.get_submodule(f"{owner}.{name}")))
    assert model.generate(IDS, 9, temperature=0).equal(expected)
