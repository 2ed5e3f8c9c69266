import math
import random

import pytest
import torch
from helpers import TEXT, any_switches, tiny, train_bpe

from modeling_tinyllm import Tokenizer


@torch.no_grad()
def one_by_one(model, ids, stride):
    """Predict each token from the earliest window that reaches it."""
    logprobs = []
    for n in range(1, len(ids)):
        start = max(0, math.ceil((n - model.block_size) / stride) * stride)
        logprobs.append(model(torch.tensor([ids[start:n]]))[0, -1].log_softmax(0)[ids[n]].item())
    return logprobs


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parity
def test_score_equals_cross_entropy_through_forward(seed):
    draw = random.Random(seed)
    model = tiny(seed, block_size=draw.choice([1, 7, 16]), **any_switches(draw))
    model.tokenizer, stride = Tokenizer.from_text(TEXT), draw.choice([None, 1, model.block_size])
    if seed % 3 == 0:
        model.register_forward_hook(lambda module, args, logits: logits * 2)
    texts = [TEXT[:length] for length in (2, model.block_size + 1, model.block_size + 2, draw.randint(3, 60))]
    for text, score in zip(texts, model.score(texts, stride=stride), strict=True):
        expected = one_by_one(model, model.tokenizer.encode(text), stride or max(1, model.block_size // 2))
        assert score.logprobs == pytest.approx(expected, abs=1e-4)


def test_summary_figures(model, tokenizer):
    text, reports = "<|endoftext|>Once upon 고객", []
    ids = torch.tensor([tokenizer.encode(text)])
    loss, count = model.loss(model(ids[:, :-1]), ids[:, 1:]).item(), ids.size(1) - 1
    score = model.score(text, progress=lambda *report: reports.append(report))
    assert (score.loss, score.perplexity) == pytest.approx((loss, math.exp(loss)), rel=1e-4)
    assert score.bits_per_char == pytest.approx(loss * count / math.log(2) / len("Once upon 고객"), rel=1e-4)
    assert reports == [(count, count)]


@pytest.mark.parametrize("text", ["the owl said", " the owl said"])
def test_the_first_word_is_not_counted_when_the_tokenizer_adds_a_space(text):
    model = tiny()
    model.tokenizer = Tokenizer(train_bpe(prefix_space=True).to_str().encode())
    assert model.tokenizer.decode(model.tokenizer.encode(text)[:1]) == " the"
    score = model.score(text)
    assert score.bits_per_char == pytest.approx(-sum(score.logprobs) / math.log(2) / len(" owl said"))


@pytest.mark.parametrize(("text", "message"), [("", "is empty"), ("a", "'a' is too short")])
def test_nothing_to_predict(model, text, message):
    with pytest.raises(ValueError, match=message):
        model.score(text)
