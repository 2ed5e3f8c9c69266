"""A page that continues a text and, if the model can, chats. Needs `pip install gradio`.

python examples/chat_page.py my-model
"""

import argparse
import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import gradio

from modeling_tinyllm import PromptCache, TinyLM

REFUSED = "The model cannot read that message"


def drop_refused_turns(history: list[dict[str, Any]]) -> list[dict[str, Any]]:
    kept: list[dict[str, Any]] = []
    for message in history:
        if (message.get("metadata") or {}).get("title") == REFUSED:
            kept.pop()
        else:
            kept.append(message)
    return kept


def chat_page(model: TinyLM, **options: Any) -> Any:
    cache = PromptCache()  # so that a turn reads only what is new

    def reply(message: str, history: list[dict[str, Any]]) -> Iterator[Any]:
        messages = [*drop_refused_turns(history), {"role": "user", "content": message}]
        try:
            yield from itertools.accumulate(model.stream(messages, cache=cache, **options), initial="")
        except ValueError as error:  # such as a message that is too long. A gradio.Error would lock the input
            yield gradio.ChatMessage(str(error), metadata={"title": REFUSED})

    def write(prompt: str) -> Iterator[str]:
        try:
            yield from itertools.accumulate(model.stream(prompt, cache=cache, **options), initial=prompt)
        except ValueError as error:
            raise gradio.Error(str(error), print_exception=False) from None

    tabs = {}
    with contextlib.suppress(ValueError):  # a base model has no chat format
        model.chat([{"role": "user", "content": ""}], 0)
        tabs["Chat"] = gradio.ChatInterface(reply, analytics_enabled=False)
    boxes = gradio.Textbox(label="The start of a text", lines=4), gradio.Textbox(label="How it goes on", lines=12)
    tabs["Write"] = gradio.Interface(write, *boxes, flagging_mode="never", analytics_enabled=False)
    return gradio.TabbedInterface(list(tabs.values()), list(tabs), title="TinyLM", analytics_enabled=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a model folder or a Hub id")
    try:
        chat_page(TinyLM.from_pretrained(parser.parse_args().model)).launch()
    except (OSError, ValueError) as error:
        raise SystemExit(f"error: {error}") from None
