"""The target for stock transformers."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from modeling_tinyllm import State, TinyLM, check_range, write_json

from ...generation import pick_sampling_defaults
from ...optional import import_optional
from ...options import name_option
from ...proof import Evidence, Proof
from ...report import count_parameters
from ..destination import WEIGHTS
from ..example import write_greeting, write_message, write_opening
from ..rewrite.compare import compare_logits, describe_growth
from ..rewrite.forms import NoForm, fit_transformers
from ..rewrite.layers import resize_vocabulary
from ..target import Target
from ..text import find_chat, list_ends, list_text_stops
from .layouts import CLASSES, make_config, make_tensors
from .tokenizer import check_tokenizer, write_tokenizer


class StockFolder(Target):
    metadata = {"library_name": "transformers"}

    def __init__(self, dtype: str, generation: dict[str, Any]) -> None:
        self.transformers = import_optional("transformers", name_option("format", "hf"))
        self.dtype = dtype
        self.generation = generation

    def check_support(self, model: TinyLM) -> None:
        """It also makes the form that is then written."""
        self.model = model
        rows = model.tokenizer.vocab_size if model.tokenizer else model.vocab_size
        try:
            self.form = fit_transformers(resize_vocabulary(model, rows))
        except NoForm as obstacle:
            advice = f"use {name_option('transformers', True)}, whose adapter takes any model"
            raise ValueError(f"no class of transformers has {obstacle}: {advice}") from None
        for name, parameter in self.form.model.named_parameters():
            check_range(name, parameter, getattr(torch, self.dtype))

    @functools.cached_property
    def example(self) -> str:
        chat = find_chat(self.model.tokenizer)
        return (write_message(self.model, chat) or write_greeting(self.model)) if chat else write_opening(self.model)

    def write(self, model: TinyLM, stage: Path) -> None:
        tokenizer = model.tokenizer
        rows = self.form.model.vocab_size
        ends = [i for i in list_ends(model) if i < rows]
        starts = tokenizer.encode_prompt("") if tokenizer else []
        ids = {"bos_token_id": next(iter(starts), None), "eos_token_id": ends[0] if len(ends) == 1 else ends or None}
        settings = make_config(self.form)
        write_json(stage / "config.json", settings | ids | {"pad_token_id": None, "dtype": self.dtype})

        generation = pick_sampling_defaults(self.generation) | ids | {"pad_token_id": next(iter(ends), None)}
        generation |= {"max_length": model.block_size, "max_new_tokens": None}  # or a pipeline would write past it
        if tokenizer and (unused := tokenizer.list_unused_rows(rows)):
            generation["suppress_tokens"] = unused
        write_json(stage / "generation_config.json", {key: v for key, v in generation.items() if v is not None})

        save_tensors(make_tensors(self.form, settings), getattr(torch, self.dtype), stage)
        if tokenizer:
            write_tokenizer(stage, model)

    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        name = CLASSES[self.form.family]
        if not hasattr(self.transformers, name):
            raise ValueError(f"this model is a {name}, which needs a newer transformers: pip install -U transformers")
        with keep_quiet(self.transformers.logging):
            theirs = self.transformers.AutoModelForCausalLM.from_pretrained(stage, dtype=torch.float32)
            proof = compare_logits(model, lambda ids: theirs(ids, use_cache=False).logits, self.dtype, evidence)
            if model.tokenizer:
                verdict = check_tokenizer(self.transformers.AutoTokenizer.from_pretrained(stage), model.tokenizer)
                proof = proof.join(Proof({"check": verdict}))
        facts = {"format": f"transformers' {name}, in {self.dtype}"} | describe_growth(model, self.form.model)
        return Proof(facts).join(proof)

    def make_passages(self, model: TinyLM) -> dict[str, str]:
        chat = find_chat(model.tokenizer)
        if model.tokenizer:
            arguments = repr([{"role": "user", "content": self.example}] if chat else self.example)
            result = '[0]["generated_text"]' + '[-1]["content"]' * bool(chat)
            for stop in list_text_stops(chat)[:1]:  # `stop_strings` fails on a vocabulary without Latin letters
                result += f".partition({stop!r})[0]"
            code = 'from transformers import pipeline\n\ngenerate = pipeline("text-generation", ".")\n'
            code += f"print(generate({arguments}){result})"
        else:
            code = 'from transformers import AutoModelForCausalLM\n\nmodel = AutoModelForCausalLM.from_pretrained(".")'
        return {
            "title": f"# A small GPT of {count_parameters(model):,} parameters",
            "install": "After `pip install torch transformers`, run this in the model's folder:",
            "example": f"```python\n{code}\n```",
            "notes": f"It is stored as a `{CLASSES[self.form.family]}`. A prompt and its reply must fit the window.",
        }


def save_tensors(tensors: State, dtype: torch.dtype, stage: Path) -> None:
    for name, tensor in tensors.items():
        tensors[name] = tensor.to(dtype, copy=True).contiguous()  # safetensors refuses shared memory
    (stage / WEIGHTS).write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))  # its own writer ignores the umask


@contextlib.contextmanager
def keep_quiet(logging: Any) -> Iterator[None]:
    """Export prints nothing."""
    with contextlib.ExitStack() as stack:
        stack.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if logging.is_progress_bar_enabled():
            stack.callback(logging.enable_progress_bar)
            logging.disable_progress_bar()
        yield
