"""Each token is read once, and that changes no result."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import ARCHITECTURES, ROOT, TEXT, Reads, TinyLM, assistant, peak_growth, tiny, user
from reference import uncached

import modeling_tinyllm
from modeling_tinyllm import PromptCache, Tokenizer

CHARACTERS = Tokenizer.from_text(TEXT + "0123456789")
STORY = TEXT[:100]


def build(seed=0, **settings):
    """It takes a token a character, and never ends."""
    model = tiny(
        seed, **{"vocab_size": CHARACTERS.vocab_size, "block_size": 160, "tie_word_embeddings": False} | settings
    )
    model.tokenizer = CHARACTERS
    return model


def count_reads(model, work):
    with Reads(model) as reads:
        result = work()
    return sum(len(row) for batch in reads for row in batch), result


def write_plainly(model, prompt, count):
    ids = torch.tensor([CHARACTERS.encode(prompt)])
    return CHARACTERS.decode(uncached(model, ids, count, temperature=0)[0, ids.size(1) :])


@torch.no_grad()
def score_plainly(model, text, context):
    ids = torch.tensor(CHARACTERS.encode(context + text))
    return model(ids[None, :-1])[0].log_softmax(1).gather(1, ids[1:, None])[max(0, len(context) - 1) :, 0].tolist()


@pytest.fixture(params=ARCHITECTURES)
def each_model(request):
    return build(**ARCHITECTURES[request.param])


def test_a_cache_reads_only_what_is_new(each_model):
    cache, text = PromptCache(), STORY[:40]
    for new in (40, 4, 4):  # the last token that was written, and three more
        count, reply = count_reads(each_model, lambda: each_model.complete(text, 10, temperature=0, cache=cache))  # noqa: B023
        assert (count, reply) == (new + 9, write_plainly(each_model, text, 10))
        text += reply + "fox"


def test_a_chat_reads_each_turn_once():
    model, cache, history = TinyLM.from_pretrained(ROOT), PromptCache(), []
    for line in ("Tell me a story about Tom.", "Tell me a story about a cat.", "Go on."):
        history.append(user(line))
        count, reply = count_reads(model, lambda: "".join(model.stream(history, 20, seed=1, cache=cache)))
        assert reply == model.chat(history, 20, seed=1)
        assert count <= len(model.tokenizer.encode(line)) + 5 + 19
        history.append(assistant(reply))


@pytest.mark.parametrize("seed", range(6))
def test_a_cache_is_right_whatever_becomes_of_the_history(seed, monkeypatch):
    """It is edited, cut, repeated, put in a list, and slides; and streams are abandoned."""
    monkeypatch.setattr(modeling_tinyllm, "CHUNK", 13)
    draw, cache, text = random.Random(seed), PromptCache(), STORY[:30]
    model = build(seed, **list(ARCHITECTURES.values())[seed], block_size=48)
    for _ in range(25):
        at = draw.randrange(1, len(text) + 1)
        text = draw.choice([text, text[:at], text[:at] + "7" + text[at:], text + STORY[at % 50 :][:20], text[at - 1 :]])
        prompts, options = draw.choice([text, [text, text + "1", text]]), {"seed": seed, "slide": draw.choice([1, 12])}
        count = draw.choice([0, 1, 5, 30])
        assert (reply := model.complete(prompts, count, cache=cache, **options)) == model.complete(
            prompts, count, **options
        )
        text += reply if isinstance(reply, str) else next(model.stream(text, 9, cache=cache))


CHANGES = {
    "one weight": lambda model: model.blocks.layers[0].linear1.weight.data[3, 5].add_(0.01),
    "one row of the table": lambda model: model.tok.weight.data[CHARACTERS.vocab["O"]].neg_(),
    "a norm": lambda model: model.blocks.layers[0].norm1.bias.data.add_(0.1),
    "the precision": lambda model: model.double(),
    "a hook": lambda model: model.blocks.layers[0].register_forward_hook(lambda *args: args[2] * 2),
    "another model": lambda model: build(1),
    "other heads on the same weights": lambda model: build(n_head=2),
    "another size": lambda model: build(d_model=48, block_size=120),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_never_serves_other_weights(change):
    model, cache = build(), PromptCache()
    model.complete(STORY, 3, cache=cache)
    model = changed if isinstance(changed := CHANGES[change](model), TinyLM) else model
    count, found = count_reads(model, lambda: model.complete(STORY, 3, temperature=0, details=True, cache=cache))
    assert found.logprobs == pytest.approx(model.complete(STORY, 3, temperature=0, details=True).logprobs, abs=1e-5)
    assert count >= len(STORY) or change in ("the precision", "a hook")  # which leave the add-on's runs


def test_a_cache_notices_one_gain_in_half_precision():
    model, cache = build().bfloat16(), PromptCache()
    for gain in model.blocks.layers[0].norm1.weight.data:
        gain.mul_(1.05)
        assert count_reads(model, lambda: model.complete(STORY, 1, cache=cache))[0] == len(STORY)


def test_a_changed_model_with_any_parameters_takes_a_cache():
    model = build()
    model.extras = torch.nn.ParameterList([torch.ones(()), torch.ones(2, 3, 4)])
    model.blocks.register_forward_hook(lambda *args: None)
    assert model.complete(STORY, 5, temperature=0, cache=PromptCache()) == write_plainly(model, STORY, 5)


def test_an_abandoned_stream_does_not_keep_the_cache_from_others():
    model, cache = build(), PromptCache()
    next(stream := model.stream(STORY, 9, cache=cache))
    assert [count_reads(model, lambda: model.complete(STORY, 1, cache=cache))[0] for _ in range(2)] == [100, 1]
    stream.close()


def test_streams_and_threads_can_share_a_cache():
    model, cache = build(), PromptCache()
    prompts = [STORY[:50] + str(n) for n in range(6)]
    expected = [model.complete(prompt, 20, seed=1) for prompt in prompts]
    together = zip(*(model.stream(prompt, 20, seed=1, cache=cache) for prompt in prompts), strict=True)
    assert ["".join(pieces) for pieces in zip(*together, strict=True)] == expected
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda prompt: model.complete(prompt, 20, seed=1, cache=cache), prompts)) == expected
    assert model.complete(prompts[0], 20, seed=1, cache=copy.deepcopy(cache)) == expected[0]


def test_an_interrupted_read_leaves_the_cache_true(monkeypatch):
    monkeypatch.setattr(modeling_tinyllm, "CHUNK", 16)
    model, cache, honest = build(), PromptCache(), modeling_tinyllm.Pass.make_inputs
    model.complete(STORY, 1, cache=cache)

    def interrupt(one, device):
        if one.start > 40:
            raise KeyboardInterrupt
        return honest(one, device)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(modeling_tinyllm.Pass, "make_inputs", interrupt)
        model.complete(STORY[:20] + STORY, 1, cache=cache)
    for prompt in (STORY[:20] + STORY, STORY):
        assert model.complete(prompt, 9, temperature=0, cache=cache) == write_plainly(model, prompt, 9)


def test_something_else_is_no_cache():
    for wrong in (True, {}, PromptCache):
        with pytest.raises(TypeError, match=r"must be a PromptCache\(\)"):
            build().complete("Once", cache=wrong)


@pytest.mark.parametrize(
    ("prompts", "distinct"),
    [
        ([STORY] * 6, 100),
        ([STORY] * 70, 100 + 1),  # in two groups
        ([STORY + str(n) * 5 for n in range(6)], 100 + 6 * 5),
        ([start + str(n) * 3 for n in range(3) for start in (STORY[:50], STORY[10:90])], 50 + 80 + 6 * 3),
        ([STORY[:40] + middle + str(n) for middle in ("1" * 30, "2" * 30) for n in range(3)], 40 + 2 * 30 + 6),
    ],
)
def test_a_start_that_prompts_share_is_read_once(each_model, prompts, distinct):
    assert count_reads(each_model, lambda: each_model.complete(prompts, 1))[0] == distinct
    expected = {prompt: write_plainly(each_model, prompt, 6) for prompt in set(prompts)}
    assert each_model.complete(prompts, 6, temperature=0) == [expected[prompt] for prompt in prompts]


def test_a_context_is_read_once(each_model):
    options = ["fox", "owl", "see", "123", "the"]
    count, scores = count_reads(each_model, lambda: each_model.score(options, context=STORY))
    assert count == len(STORY) - 1 + 5 * 3  # its last token predicts each option's first
    for option, score in zip(options, scores, strict=True):
        assert score.logprobs == pytest.approx(score_plainly(each_model, option, STORY), abs=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_any_tree_of_texts_gives_what_each_gives_alone(seed, monkeypatch):
    draw, texts = random.Random(seed), [STORY[:9]]
    monkeypatch.setattr(modeling_tinyllm, "CHUNK", draw.choice([7, 40, 512]))
    model = build(seed, **draw.choice(list(ARCHITECTURES.values())))
    for _ in range(14):
        stem = draw.choice(texts)[: draw.choice([0, 2, 20, 50, 70])]
        texts.append(stem + "".join(draw.choices("0123", k=draw.choice([2, 3, 30]))))
    assert model.complete(texts, 4, temperature=0) == [write_plainly(model, text, 4) for text in texts]
    context = STORY[: draw.choice([0, 1, 33])]
    for text, score in zip(texts, model.score(texts, context), strict=True):
        assert score.logprobs == pytest.approx(score_plainly(model, text, context), abs=1e-4)


@pytest.mark.parametrize("work", ["model.score(text)", "model.complete(text, 1)"])
def test_a_long_window_takes_little_memory(work):
    setup = f"""
from {TinyLM.__module__} import TinyLM, Tokenizer
model = TinyLM(49152, 64, 32, 1, 64, 8192, positions="rope").eval()
model.tokenizer = Tokenizer.from_text("".join(chr(0x20000 + i) for i in range(49152)))
text = chr(0x20000) * 8192
model.score(text[:9])"""
    assert peak_growth(setup, work) < 300e6


def test_a_short_stride_does_not_hold_every_window_at_once():
    setup = f"""
from {TinyLM.__module__} import TinyLM, Tokenizer
import contextlib
model = TinyLM(2, 16, 2, 1, 16, 1024).eval()
model.tokenizer = Tokenizer.from_text("ab")
model.score("ab")"""
    work = "with contextlib.suppress(ArithmeticError): model.score('ab' * 50_000, stride=1, progress=lambda *_: 1 / 0)"
    assert peak_growth(setup, work) < 100e6
