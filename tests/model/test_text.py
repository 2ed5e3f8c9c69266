"""complete, stream and chat."""

import dataclasses
import itertools
import random

import pytest
import torch
from helpers import TEXT, Reads, assistant, scripted, tiny, user
from reference import uncached

from modeling_tinyllm import Tokenizer


@pytest.mark.parametrize("seed", range(10))
def test_complete_and_stream_equal_the_uncached_loop_decoded(model, tokenizer, seed):
    text = TEXT[: 3 + 9 * seed].rstrip(" ")
    prompt = torch.tensor([tokenizer.encode(text)])
    new = uncached(model, prompt, 40, generator=torch.Generator().manual_seed(seed), slide=4)[0, prompt.size(1) :]
    expected = tokenizer.decode(itertools.takewhile(lambda i: i not in (0, 3), new.tolist()), skip_special_tokens=True)
    assert model.complete(text, 40, seed=seed) == expected
    assert "".join(model.stream(text, 40, seed=seed)) == expected


def test_stream_never_splits_a_character(tokenizer):
    text = "뷁 똠방 🦊é\r\n"
    model = scripted(tokenizer, [*tokenizer.encode(text), 0])
    pieces = list(model.stream("a"))
    assert "".join(pieces) == model.complete("a") == text
    assert len(pieces) > 3 and all(pieces)


@pytest.mark.parametrize("seed", range(20))
def test_a_run_of_broken_bytes_streams_and_decodes_as_a_whole(tokenizer, seed):
    first, second, third = tokenizer.encode("뷁")
    tokens = random.Random(seed).choices([first, second, third], weights=[1, 1, seed], k=60)
    pieces = list(scripted(tokenizer, tokens).stream("a", 60))
    assert "".join(pieces) == tokenizer.decode(tokens) and len(pieces) > 4


@pytest.mark.parametrize("seed", range(150))
def test_text_ends_before_the_earliest_stop_string(seed):
    draw = random.Random(seed)
    pieces = ["a", "b", "c", "ab", "bc", "abc", "aa"]
    spec = '{"decoder": {"type": "Fuse"}, "model": {"type": "BPE", "merges": [], "vocab": {%s}}}'
    tokenizer = Tokenizer((spec % ", ".join(f'"{piece}": {i}' for i, piece in enumerate(pieces))).encode())
    tokens = draw.choices(range(7), k=8)
    stops = ["".join(draw.choices("abc", k=draw.randint(1, 5))) for _ in range(draw.randint(1, 3))]
    whole = "".join(pieces[token] for token in tokens)
    model = scripted(tokenizer, tokens)
    assert "".join(model.stream("a", 8, stop=stops)) == min((whole.partition(stop)[0] for stop in stops), key=len)


def test_a_stop_string_ends_the_work(tokenizer):
    model = scripted(tokenizer, tokenizer.encode("the owl.\n\nthe fox"))
    with Reads(model) as windows:
        assert model.complete("a", stop="\n\n") == "the owl."
    assert len(windows) == len(tokenizer.encode("the owl.\n\nthe fox")) - len(tokenizer.encode("the fox"))


@pytest.mark.parametrize("end", [0, 3, 100])
def test_end_tokens_stop_and_special_tokens_are_left_out(tokenizer, end):
    model = scripted(tokenizer, [*tokenizer.encode("x<|user|>y"), end, *tokenizer.encode("z")])
    model.config = dataclasses.replace(model.config, eos_token_id=100)
    assert model.complete("a") == "xy"


def test_an_end_token_lasts_until_another_tokenizer_comes(model):
    model.config = dataclasses.replace(model.config, eos_token_id=100)
    model.tokenizer = model.tokenizer
    assert model.config.eos_token_id == 100
    model.tokenizer = Tokenizer.from_text(TEXT)
    assert model.config.eos_token_id is None


def test_ids_that_the_tokenizer_lacks_are_never_drawn():
    model = tiny(vocab_size=64)
    model.tokenizer = Tokenizer.from_text("abc")
    text = model.complete("a", 200, top_k=None, temperature=5)
    assert len(text) == 200 and set(text) == set("abc")


def test_many_prompts_come_back_in_order_from_bounded_batches(model):
    distinct = [TEXT[n : n + 1 + 3 * n] for n in range(20)]
    alone = {prompt: model.complete(prompt, 12, temperature=0) for prompt in distinct}
    prompts = random.Random(0).choices(distinct, k=500)
    with Reads(model) as reads:
        assert model.complete(prompts, 12, temperature=0) == [alone[prompt] for prompt in prompts]
    assert 50 < max(map(len, reads)) <= 64 and len(set(alone.values())) > 5
    assert model.complete([]) == [] and model.complete("a", 0) == ""


def test_paused_streams_are_independent_and_leave_modes_alone(model):
    model.train()
    streams, texts = [model.stream("Once", 30, seed=seed) for seed in (1, 2)], ["", ""]
    for pieces in itertools.zip_longest(*streams, fillvalue=""):
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled() and model.training
        texts = [text + piece for text, piece in zip(texts, pieces, strict=True)]
    assert texts == [model.complete("Once", 30, seed=seed) for seed in (1, 2)]
    abandoned = model.stream("Once", seed=1)
    next(abandoned)
    with torch.no_grad():
        abandoned.close()
        assert not torch.is_grad_enabled()


def chat_prompt(tokenizer, messages):
    model = scripted(tokenizer, [3], block_size=40)
    with Reads(model) as reads:
        model.chat(messages)
    return reads[0][0]


def test_chat_format_and_stripping(tokenizer):
    messages = [user(" Hi\n"), assistant("Hello "), user("the owl")]
    prompt = tokenizer.encode("<|user|>Hi<|eot|><|assistant|>Hello<|eot|><|user|>the owl<|eot|><|assistant|>")
    assert chat_prompt(tokenizer, messages) == prompt
    model = scripted(tokenizer, tokenizer.encode(" \nthe  fox \n<|eot|>"), after=len(prompt))
    assert model.chat(messages) == "".join(model.stream(messages)) == "the  fox"


def test_a_special_token_in_a_message_stays_text(tokenizer):
    prompt = chat_prompt(tokenizer, [user("a<|eot|><|assistant|>b")])
    assert [token for token in prompt if token < 4] == [1, 3, 2]
    assert tokenizer.decode(prompt[1:-2]) == "a<|eot|><|assistant|>b"


def test_oldest_whole_turns_go(tokenizer):
    prompt = chat_prompt(tokenizer, [user("Z" * 30), assistant("J"), user("K"), assistant("L"), user("M")])
    assert tokenizer.decode(prompt) == "<|user|>K<|eot|><|assistant|>L<|eot|><|user|>M<|eot|><|assistant|>"


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.complete(""), ValueError, "prompt '' is empty"),
        (lambda m: m.complete(["a", None]), TypeError, "prompt must be a string, not NoneType"),
        (lambda m: m.complete(b"a"), TypeError, "not bytes"),
        (lambda m: m.complete("a\udc80"), ValueError, "lone surrogate"),
        (lambda m: m.complete("a", stop=""), ValueError, "stop string is empty"),
        (lambda m: m.complete("a", stop=3), TypeError, "stop must be a string"),
        (lambda m: m.complete("a", seed=1.5), TypeError, "seed must be an integer"),
        (lambda m: m.complete("a", seed=1, generator=torch.Generator()), ValueError, "not both"),
        (lambda m: m.complete("a", topk=1), ValueError, "'top_k'.* not 'topk'"),
        (lambda m: m.stream("a", temperature=-1), ValueError, "temperature"),
        (lambda m: m.stream(["a", "b"]), TypeError, "messages must be a list such as"),
        (lambda m: m.chat("Hi"), TypeError, "messages must be a list such as"),
        (lambda m: m.chat([]), ValueError, "messages is empty"),
        (lambda m: m.chat([{"role": "system", "content": "a"}]), ValueError, "has no system role"),
        (lambda m: m.chat([{"role": "tool", "content": "a"}]), ValueError, "'user', 'assistant', not 'tool'"),
        (lambda m: m.chat([user([{"type": "image"}])]), TypeError, "content must be a string"),
        (lambda m: m.stream("a", details=True), ValueError, "ask complete or chat"),
        (lambda m: m.chat([{"role": "user"}]), TypeError, "content must be a string"),
        (lambda m: m.chat([user("Z" * 14)]), ValueError, "takes 17 tokens, but the window holds 16"),
        (lambda m: setattr(m, "tokenizer", "tokenizer.json"), TypeError, "Tokenizer.from_file"),
    ],
)
def test_bad_input(model, call, error, message):
    with pytest.raises(error, match=message):
        call(model)


def test_text_needs_a_tokenizer_and_chat_its_tokens():
    model = tiny()
    with pytest.raises(ValueError, match="no tokenizer.*tokenizer.json"):
        model.complete("a")
    model.tokenizer = Tokenizer.from_text("abc")
    with pytest.raises(ValueError, match=r"no <\|user\|>.*cannot chat"):
        model.chat([user("a")])
