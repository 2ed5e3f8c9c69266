"""A prompt for the card and the page. The model writes it, so it is in the model's language."""

import contextlib

import torch

from modeling_tinyllm import ChatFormat, TinyLM, Tokenizer, require_tokenizer

from .text import list_ends

LONGEST = 24  # tokens
TRIES = 8


def write_opening(model: TinyLM) -> str:
    """The first words of a text or, if it writes nothing readable, a token."""
    tokenizer = require_tokenizer(model)
    lines = [line for line, _ in sample_lines(model, find_start(model))]
    openings = [" ".join(line.split(" ")[:-1][:4]).rstrip(", ") or line.rstrip("\ufffd")[:4] for line in lines]
    return choose_example(tokenizer, openings) or choose_token(tokenizer)


def write_message(model: TinyLM, chat: ChatFormat) -> str:
    """What the model expects a user to say, if it has learnt that."""
    with contextlib.suppress(ValueError):  # the vocabulary may not spell the template's own text
        start = chat.encode(chat.sketch("user")[0]) or find_start(model)
        lines = [line.strip() for line, end in sample_lines(model, start) if end in (chat.end_tokens or ["\n"])]
        message = choose_example(chat.tokenizer, lines)
        if message and expects_a_reply(model, chat, message):
            return message
    return ""


def expects_a_reply(model: TinyLM, chat: ChatFormat, message: str) -> bool:
    """Whether it predicts the marks that follow a user's turn. One that has learnt only replies does not."""
    prompt = chat.render([{"role": "user", "content": message}], is_prompt=True)
    head, _, _ = prompt.rpartition(message)
    ids = chat.encode(prompt.rstrip(" "))[: model.block_size]
    first = len(chat.encode(head + message)) + 1  # where the message ends is open
    chances = model(torch.tensor([ids]))[0].softmax(-1)
    return all(chances[n - 1, ids[n]] > 0.1 for n in range(first, len(ids)))


def write_greeting(model: TinyLM) -> str:
    """For a model that cannot say what its users do: still in its own script."""
    opening = write_opening(model)
    return "Hello" if opening.isascii() and can_spell(require_tokenizer(model), "Hello") else opening


def find_start(model: TinyLM) -> list[int]:
    """What comes before a text or, failing that, before a line or a word."""
    tokenizer = require_tokenizer(model)
    starts = [tokenizer.encode_prompt(""), list_ends(model)[:1]]
    for text in ("\n", ". ", " "):
        with contextlib.suppress(ValueError):  # it may not be in the vocabulary
            starts.append(tokenizer.encode_prompt(text))
    return next(filter(None, starts), [min(tokenizer.vocab.values())])


def sample_lines(model: TinyLM, start: list[int]) -> list[tuple[str, str]]:
    """Each with what ends it: a newline, a special token or nothing."""
    tokenizer = require_tokenizer(model)
    token_of = {i: token for token, i in tokenizer.vocab.items()}
    generator = torch.Generator().manual_seed(0)
    rows = model.generate(torch.tensor([start] * TRIES), min(LONGEST, model.block_size // 3), 0.6, generator=generator)
    lines = []
    for ids in rows[:, len(start) :].tolist():
        count = next((n for n, i in enumerate(ids) if i in tokenizer.special_ids or i not in token_of), len(ids))
        line, newline, _ = tokenizer.decode(ids[:count]).lstrip().partition("\n")
        lines.append((line, newline or "".join(token_of.get(i, "") for i in ids[count : count + 1])))
    return lines


def choose_example(tokenizer: Tokenizer, texts: list[str]) -> str:
    """The commonest that can be read and typed, and starts as a sentence does."""
    readable = [text for text in texts if text.isprintable() and "\ufffd" not in text and any(map(str.isalnum, text))]
    spelled = [text for text in readable if can_spell(tokenizer, text)]
    return min(spelled, key=lambda text: (text[0].islower(), -spelled.count(text)), default="")


def choose_token(tokenizer: Tokenizer) -> str:
    texts = [tokenizer.decode([i], skip_special_tokens=True) for i in sorted(tokenizer.vocab.values())[:1000]]
    return max(texts, key=lambda text: (text.isalpha(), bool(text.strip())))


def can_spell(tokenizer: Tokenizer, text: str) -> bool:
    try:
        spelled = tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)
    except ValueError:
        return False
    return spelled.strip().lower() == text.strip().lower()
