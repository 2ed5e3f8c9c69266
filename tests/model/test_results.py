"""details=, score's context, and prompts as people type them."""

import unicodedata

import pytest
import torch
from helpers import ROOT, TEXT, Reads, TinyLM, scripted, tiny, user

from modeling_tinyllm import Tokenizer, main


@torch.no_grad()
def logprobs_after(model, prompt, new):
    logits = model(torch.tensor([prompt + new[:-1]]))[0, len(prompt) - 1 :]
    return logits.log_softmax(1)[range(len(new)), new].tolist()


@pytest.fixture(scope="module")
def demo():
    return TinyLM.from_pretrained(ROOT)


def test_details(demo):
    prompts, options = ["Once upon a time", "Tom"], {"seed": 1, "temperature": 1.5, "repetition_penalty": 1.3}
    results = demo.complete(prompts, 20, details=True, **options)
    assert [result.text for result in results] == demo.complete(prompts, 20, **options)
    for prompt, result in zip(map(demo.tokenizer.encode, prompts), results, strict=True):
        assert (result.finish_reason, result.prompt_tokens, len(result.ids)) == ("length", len(prompt), 20)
        assert demo.tokenizer.decode(result.ids) == result.text
        assert result.logprobs == pytest.approx(logprobs_after(demo, prompt, result.ids), abs=1e-4)


def test_why_it_stopped(tokenizer):
    model = scripted(tokenizer, tokenizer.encode("xy<|eot|>"), after=4)
    reply = model.chat([user("a")], details=True)
    assert (reply.text, reply.ids, reply.finish_reason) == ("xy", tokenizer.encode("xy<|eot|>"), "stop")
    assert model.chat([user("a")], 2, stop="y", details=True).finish_reason == "stop"
    assert model.chat([user("a")], 2, details=True).finish_reason == "length"


def test_a_prompt_that_lost_its_start_is_reported(model, folder, capsys):
    assert model.complete("Z" * 40, 1, details=True).prompt_tokens == 16
    for length, expected in ((40, True), (16, False)):
        assert main(["Z" * length, "--model", str(folder), "-n", "1"]) == 0
        assert ("only the last 16 of the prompt's 40 tokens" in capsys.readouterr().err) == expected


@pytest.mark.parametrize(
    ("context", "text"),
    [("They went to the", " park."), ("They went to the ", "park."), ("They went to the pa", "rk.")],
)
def test_only_the_text_is_scored_wherever_the_boundary_falls(demo, context, text):
    expected = logprobs_after(demo, demo.tokenizer.encode("They went to the"), demo.tokenizer.encode(" park."))
    score = demo.score(text, context=context)
    assert score.logprobs == pytest.approx(expected, abs=1e-4)
    assert score.bits_per_char == pytest.approx(-sum(expected) / 0.693147 / len(text), rel=1e-3)


def test_multiple_choice(demo):
    park, spoon = demo.score(["park", "spoon"], context="They went to the ")
    assert sum(park.logprobs) > sum(spoon.logprobs) + 3


def test_a_long_context_is_read_only_as_far_back_as_the_window():
    model = tiny()
    model.tokenizer = Tokenizer.from_text(TEXT)
    with Reads(model) as reads:
        score = model.score("fox", context=TEXT)
    ids = model.tokenizer.encode(TEXT + "fox")
    assert len(reads) == 1 and score.logprobs == pytest.approx(logprobs_after(model, ids[-17:-3], ids[-3:]), abs=1e-4)
    with pytest.raises(ValueError, match="is empty"):
        model.score("", context="the")


def test_a_trailing_space_gives_the_word_that_would_have_followed(demo):
    assert " " + demo.complete("Once upon a ", 9, temperature=0) == demo.complete("Once upon a", 9, temperature=0)
    assert demo.complete("Once upon a time", 1, temperature=0) == ","
    texts = demo.complete(["Once upon a time "] * 30 + ["Once upon a time"], 1, seed=1)
    assert all(text[0].isalpha() for text in texts[:30])
    assert "".join(demo.stream("Once upon a ", 9, seed=1)) == demo.complete("Once upon a ", 9, seed=1)


def test_a_character_model_keeps_its_trailing_space():
    model = tiny()
    model.tokenizer = Tokenizer.from_text(TEXT)
    assert model.complete("고객: ", 1, details=True).prompt_tokens == 4


@pytest.mark.parametrize("kind", ["characters", "bytes"])
def test_decomposed_hangul(model, kind):
    if kind == "characters":
        model.tokenizer = Tokenizer.from_text(TEXT)
        model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}"
    parts = unicodedata.normalize("NFD", "고객")
    assert model.complete(parts, 9, seed=1) == model.complete("고객", 9, seed=1)
    assert model.chat([user(parts)], 9, seed=1) == model.chat([user("고객")], 9, seed=1)
    assert model.score(parts + ": ") == model.score("고객: ")


def test_a_vocabulary_of_decomposed_hangul_keeps_it():
    model, parts = tiny(), unicodedata.normalize("NFD", "고객")
    model.tokenizer = Tokenizer.from_text(parts)
    assert model.complete(parts, 1, details=True).prompt_tokens == 5
