"""Teach a model to chat, or to chat better. It learns only the replies.

python examples/finetune_chat.py my-model chats.jsonl my-chat-model

Each line of the file is {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}.
A base model gets a chat format first, with a new token for each role and one that ends a turn.
"""

import argparse
import dataclasses
import itertools
import json
import math
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from tinyllm_export import export
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from modeling_tinyllm import TinyLM, Tokenizer

SKIP = -100  # a target that the loss leaves out
END = "<|eot|>"
TEMPLATE = """\
{%- for message in messages -%}
  {%- if message.role not in ROLES -%}
    {{ raise_exception('this chat format has no ' ~ message.role ~ ' role') }}
  {%- endif -%}
  {{ '<|' ~ message.role ~ '|>' }}{{ message.content | trim }}<|eot|>
{%- endfor -%}
{%- if add_generation_prompt -%}<|assistant|>{%- endif -%}"""

Chats = dict[int, list[dict[str, Any]]]  # by line
Example = tuple[Tensor, Tensor]  # inputs and targets


def read_chats(path: Path) -> Chats:
    chats = {}
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        if line.strip():
            try:
                chats[number] = [{**message} for message in json.loads(line)["messages"]]
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f'line {number} is not {{"messages": [...]}}, as --help shows: {error!r}') from None
    return chats


def get_tokenizer(model: TinyLM) -> Tokenizer:
    if model.tokenizer is None:
        raise ValueError("this model has no tokenizer: put its tokenizer.json in its folder")
    return model.tokenizer


def give_chat_format(model: TinyLM, chats: Chats) -> TinyLM:
    """The model with what it lacks: the tokens of a format and, if it reads characters, those of these chats."""
    old = get_tokenizer(model)
    messages = [message for chat in chats.values() for message in chat]
    roles = ["user", "assistant"]
    if any(message.get("role") == "system" for message in messages):
        roles.append("system")
    marks = [] if old.chat_template else [*(f"<|{role}|>" for role in roles), END]
    marks = [mark for mark in marks if mark not in old.vocab]
    text = "".join(message["content"] for message in messages if isinstance(message.get("content"), str))
    characters = sorted(set(text) - old.vocab.keys()) if old.kind == "characters" else []
    if not marks and not characters:
        return model

    print(f"Adding {len(marks)} chat tokens" + f" and {len(characters)} characters" * bool(characters))
    tokenizer = add_tokens(old, marks, characters)
    if marks:
        start = "{{ bos_token }}" if old.encode_prompt("") else ""  # if every text has one
        tokenizer.chat_template = start + TEMPLATE.replace("ROLES", json.dumps(roles))
    return add_rows(model, old, tokenizer)


def add_tokens(old: Tokenizer, marks: list[str], characters: list[str]) -> Tokenizer:
    spec = json.loads(old.source)
    new_ids = {token: i for i, token in enumerate(marks + characters, old.vocab_size)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec.setdefault("added_tokens", [])
    spec["added_tokens"] += [{"id": new_ids[mark], "content": mark, "special": True, **flags} for mark in marks]
    if isinstance(spec["model"]["vocab"], dict):  # there an id is stated; an added token's is only counted
        spec["model"]["vocab"] = old.vocab | new_ids
    return Tokenizer(json.dumps(spec, ensure_ascii=False).encode(), old.files)


def add_rows(model: TinyLM, old: Tokenizer, tokenizer: Tokenizer) -> TinyLM:
    """A new token starts as the mean of the old ones. The end of a turn starts as the end of a text."""
    state = model.state_dict()
    for name in state.keys() & {"tok.weight", "head.weight", "head.bias"}:
        rows = state[name][: old.vocab_size]
        new = [rows.mean(0)] * (tokenizer.vocab_size - old.vocab_size)
        if END in tokenizer.vocab.keys() - old.vocab.keys() and old.eos_token_id is not None:
            new[tokenizer.vocab[END] - old.vocab_size] = rows[old.eos_token_id]
        state[name] = torch.cat([rows, torch.stack(new)])
    grown = TinyLM(**vars(dataclasses.replace(model.config, vocab_size=tokenizer.vocab_size)))
    grown.load_state_dict(state)
    grown.tokenizer = tokenizer
    return grown


def encode_to_its_end(model: TinyLM, messages: list[dict[str, Any]]) -> tuple[list[int], list[bool]]:
    """Where no token ends a turn, a reply ends at the next turn's marker, so the last needs one to learn."""
    ids, mask = model.encode_chat(messages)
    if get_tokenizer(model).special_ids & set(itertools.compress(ids, mask)) or messages[-1]["role"] != "assistant":
        return ids, mask
    return model.encode_chat([*messages, {"role": "user", "content": ""}])


def encode_chats(model: TinyLM, chats: Chats) -> list[Example]:
    examples = []
    cut = 0
    for number, messages in chats.items():
        try:
            ids, is_reply = map(torch.tensor, encode_to_its_end(model, messages))
        except (TypeError, ValueError) as error:
            raise ValueError(f"line {number}: {error}") from None
        cut += len(ids) > model.block_size + 1
        targets = ids.where(is_reply, SKIP)[1 : model.block_size + 1]
        if (targets != SKIP).any():
            examples.append((ids[: len(targets)], targets))
    print(f"{len(chats):,} conversations: {cut:,} cut at the window of {model.block_size:,} tokens, ", end="")
    print(f"{len(chats) - len(examples):,} left out for having no reply within it")
    if not examples:
        raise ValueError("there is no reply to learn")
    return examples


def check_spelling(tokenizer: Tokenizer, examples: list[Example]) -> None:
    """Replies of unknown tokens are easy to learn, so the loss would look good."""
    spec = json.loads(tokenizer.source)["model"]
    unknown = spec.get("unk_id", tokenizer.vocab.get(spec.get("unk_token")))
    replies = torch.cat([targets[targets != SKIP] for _, targets in examples]).tolist()
    if share := replies.count(unknown) / len(replies):
        print(f"{share:.1%} of the replies' tokens are {tokenizer.decode([unknown])}, which stands for unknown text")
    if share > 0.05:
        raise ValueError("this tokenizer cannot spell these conversations: choose a model of their language")


def compute_loss(model: TinyLM, batch: tuple[Example, ...]) -> tuple[Tensor, int]:
    """The mean over the replies' tokens, and how many those are."""
    inputs = pad_sequence([inputs for inputs, _ in batch], batch_first=True)
    targets = pad_sequence([targets for _, targets in batch], batch_first=True, padding_value=SKIP)
    device = model.tok.weight.device
    return model.loss(model(inputs.to(device)), targets.to(device)), int((targets != SKIP).sum())


def average(losses: list[tuple[Tensor, int]]) -> float:
    return float(sum(loss * count for loss, count in losses)) / sum(count for _, count in losses)


@torch.no_grad()
def describe_held_out(model: TinyLM, examples: list[Example], batch_size: int) -> str:
    losses = [compute_loss(model.eval(), batch) for batch in itertools.batched(examples, batch_size)]
    return f"held-out loss {average(losses):.3f}" if losses else "no held-out loss, as there are under 5 conversations"


def train(model: TinyLM, examples: list[Example], args: argparse.Namespace) -> None:
    shuffle = random.Random(0).shuffle
    shuffle(examples)
    count = min(200, (len(examples) + 5) // 10)
    held_out, training = examples[:count], examples[count:]
    print(f"Training on {len(training):,} and holding out {count}, on {args.device}")
    print(f"before: {describe_held_out(model, held_out, args.batch_size)}", flush=True)

    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    for epoch in range(1, args.epochs + 1):
        shuffle(training)
        losses = []
        for batch in itertools.batched(training, args.batch_size):
            loss, tokens = compute_loss(model.train(), batch)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            losses.append((loss.detach(), tokens))
            if sys.stderr.isatty():
                print(f"batch {len(losses)} of {math.ceil(len(training) / args.batch_size)}", end="\r", file=sys.stderr)
        held = describe_held_out(model, held_out, args.batch_size)
        print(f"epoch {epoch}: loss {average(losses):.3f}, {held}", flush=True)


def fine_tune(args: argparse.Namespace) -> None:
    if args.out.is_file() or any(args.out.glob("*")):
        raise ValueError(f"{args.out} is in use: choose a new folder")
    args.out.mkdir(parents=True, exist_ok=True)  # so that a bad place fails before the training
    chats = read_chats(args.chats)
    with tempfile.TemporaryDirectory() as folder:
        export(args.model, folder)  # which takes other projects' models too, and carries the licence
        model = give_chat_format(TinyLM.from_pretrained(folder), chats)
        examples = encode_chats(model, chats)
        check_spelling(get_tokenizer(model), examples)
        train(model.to(args.device), examples, args)
        model.save_pretrained(folder)
        export(folder, args.out)  # with a card for what the model is now
    print(f"Next: python {args.out / 'modeling_tinyllm.py'} --chat")


def main() -> None:
    best = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a model folder or a Hub id, such as distilbert/distilgpt2")
    parser.add_argument("chats", type=Path, help="a UTF-8 file of JSON lines")
    parser.add_argument("out", type=Path, help="a new folder")
    for name, default in {"epochs": 3, "lr": 3e-4, "batch-size": 8, "device": best}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help="default: %(default)s")
    try:
        fine_tune(parser.parse_args())
    except UnicodeError as error:
        raise SystemExit(f"error: save the conversations as UTF-8 ({error})") from None
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    main()
