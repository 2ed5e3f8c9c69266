"""A chat page for a model folder or a Hub id. Needs `pip install gradio`.

python examples/chat_page.py my-model
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import gradio

from modeling_tinyllm import PromptCache, TinyLM


def chat_page(model: TinyLM, **options: Any) -> Any:
    cache = PromptCache()  # so that a turn reads only what is new

    def reply(message: str, history: list[dict[str, Any]]) -> Iterator[str]:
        try:
            pieces = model.stream([*history, {"role": "user", "content": message}], cache=cache, **options)
        except ValueError as error:  # such as a message that is longer than the window
            raise gradio.Error(str(error)) from None
        yield from itertools.accumulate(pieces, initial="")

    return gradio.ChatInterface(reply, title="TinyLM", analytics_enabled=False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    chat_page(TinyLM.from_pretrained(parser.parse_args().model)).launch()
