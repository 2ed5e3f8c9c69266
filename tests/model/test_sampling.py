import random

import pytest
import torch
from helpers import IDS, TinyLM, seeded


def with_logits(logits):
    """A model whose logits are always these."""
    model = TinyLM(len(logits), 4, 1, 1, 4, 4, tie_word_embeddings=False, head_bias=True)
    model.head.weight.data.zero_()
    model.head.bias.data.copy_(logits)
    return model


@pytest.mark.parametrize("seed", range(40))
def test_filters_agree_with_transformers(seed):
    transformers = pytest.importorskip("transformers")
    draw, logits = random.Random(seed), torch.randn(200, generator=seeded(seed)) * 2
    temperature, top_k = draw.uniform(0.2, 2), draw.choice([None, 1, 7, 199, 500])
    top_p, min_p = draw.choice([None, 0.0, 0.3, 0.9, 1.0]), draw.choice([None, 0.05, 0.5])
    if top_p is None and seed % 2:
        logits = logits.round()  # ties
    scores = logits[None] / temperature
    for name, value in (("TopK", top_k), ("TopP", top_p), ("MinP", min_p)):
        if value is not None:
            scores = getattr(transformers, f"{name}LogitsWarper")(value)(None, scores)
    generator = seeded(seed)
    expected = [torch.multinomial(scores.softmax(1), 1, generator=generator).item() for _ in range(100)]
    options = {"top_p": top_p, "min_p": min_p, "generator": seeded(seed)}
    assert with_logits(logits).generate(IDS[:, :1], 100, temperature, top_k, **options)[0, 1:].tolist() == expected


@pytest.mark.parametrize("penalty", [0.5, 1.3, 4.0])
def test_repetition_penalty_agrees_with_transformers(model, penalty):
    processor = pytest.importorskip("transformers").RepetitionPenaltyLogitsProcessor(penalty)
    ids = IDS
    for _ in range(25):
        ids = torch.hstack([ids, processor(ids, model(ids[:, -16:])[:, -1]).argmax(1, keepdim=True)])
    assert model.generate(IDS, 25, temperature=0, repetition_penalty=penalty).equal(ids)


def test_sampled_rows_follow_the_distribution(model):
    top, tokens = (model(IDS)[0, -1].detach() / 0.8).topk(5)
    drawn = model.generate(IDS.expand(4000, -1), 1, top_k=5, generator=seeded(0))[:, -1]
    torch.testing.assert_close((drawn[:, None] == tokens).float().mean(0), top.softmax(0), atol=0.03, rtol=0)
    assert set(drawn.tolist()) == set(tokens.tolist())


@pytest.mark.parametrize("temperature", [1e-300, 1e-40, 1e-5])
def test_a_tiny_temperature_is_greedy(temperature):
    model = with_logits(torch.tensor([90.0, 100.0, -100.0]))
    assert model.generate(torch.tensor([[0]]), 3, temperature).tolist() == [[0, 1, 1, 1]]


def test_numpys_numbers_and_a_huge_temperature_are_numbers(model):
    numpy = pytest.importorskip("numpy")
    for ids in (IDS, IDS.repeat(2, 1)):
        expected = model.generate(ids, 5, 1e9, 40, generator=seeded(0))
        assert model.generate(ids, 5, 10**40, numpy.uint8(40), generator=seeded(0)).equal(expected)


def test_seed_repeats_and_leaves_the_global_generator_alone(model):
    state = torch.get_rng_state()
    texts = [model.complete("Once", 30, seed=seed) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert texts[0] == model.complete("Once", 30, generator=seeded(1))
    assert torch.get_rng_state().equal(state)
