"""Each program behind one interface. They import their libraries late, so that a process holds only its own."""

import ctypes
import importlib
import itertools
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Prompts = list[list[int]]
Entry = tuple[int, int, int, bool]  # for llama.cpp: a row, a position, a token, and whether its logits are wanted


def spell(ids: Iterable[int]) -> str:
    """The text that the benchmark's character tokenizer reads as these ids."""
    return "".join(chr(0x20000 + i) for i in ids)


def left_padded(prompts: Prompts) -> dict[str, Any]:
    import torch

    longest = max(map(len, prompts))
    ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts])
    return {"ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}


class Contestant:
    """Every contestant samples at temperature 0.8 from the top 40, and returns only the new tokens."""

    def __init__(self, folder: Path, precision: str, threads: int) -> None:
        self.folder, self.precision, self.threads = folder, precision, threads
        self.window = json.loads((folder / "tinyllm/config.json").read_bytes())["block_size"]
        self.model: Any = None

    def load(self) -> None:
        raise NotImplementedError

    def generate(self, prompts: Prompts, count: int) -> Prompts:
        raise NotImplementedError

    def score(self, ids: list[int]) -> None:
        raise NotImplementedError

    def sample_nucleus(self, prompt: list[int], count: int) -> list[int]:
        """With a top-p of 0.9, and no top-k."""
        raise NotImplementedError

    def answer(self, history: list[int]) -> None:
        """One token, with whatever the last call has read still at hand."""
        raise NotImplementedError

    def score_options(self, context: list[int], options: Prompts) -> None:
        raise NotImplementedError

    def branch(self, start: list[int], ends: Prompts, count: int) -> None:
        """Generate from this start with each of these ends."""
        self.generate([start + end for end in ends], count)

    def forget(self) -> None:
        """Free any cache that it keeps between calls."""

    def past_the_window(self, prompt: list[int], count: int) -> list[int]:
        """Learned positions cannot shift, so a peer starts again from its last three quarters of a window."""
        tokens = list(prompt)
        while (left := len(prompt) + count - len(tokens)) > 0:
            kept = tokens[-(self.window * 3 // 4) :]
            tokens += self.generate([kept], min(left, self.window - len(kept)))[0]
        return tokens[len(prompt) :]


class Ours(Contestant):
    module = "modeling_tinyllm"

    def load(self) -> None:
        quantize = "int8" if self.precision == "int8" else None
        self.library = importlib.import_module(self.module)
        self.model = self.library.TinyLM.from_pretrained(self.folder / "tinyllm", quantize=quantize)
        self.cache = None

    def generate(self, prompts: Prompts, count: int) -> Prompts:
        return self.model.generate(max_new_tokens=count, **left_padded(prompts))[:, -count:].tolist()

    def score(self, ids: list[int]) -> None:
        self.model.score(spell([*ids, 0]))

    def sample_nucleus(self, prompt: list[int], count: int) -> list[int]:
        return self.model.tokenizer.encode(self.model.complete(spell(prompt), count, top_k=None, top_p=0.9))

    def answer(self, history: list[int]) -> None:
        self.cache = self.cache or self.library.PromptCache()
        self.model.complete(spell(history), 1, cache=self.cache)

    def score_options(self, context: list[int], options: Prompts) -> None:
        self.model.score(list(map(spell, options)), spell(context))

    def past_the_window(self, prompt: list[int], count: int) -> list[int]:
        return self.model.tokenizer.encode(self.model.complete(spell(prompt), count))


class OursOnnx(Ours):
    module = "onnx_tinyllm"


class Baseline(Ours):
    """Another copy of the model file, such as an earlier release's."""

    module = "baseline"

    def load(self) -> None:
        sys.path.append(str(self.folder))
        super().load()


class Uncached(Contestant):
    """Torch's layers on the whole window for each token, initialised and then loaded."""

    def load(self) -> None:
        from safetensors.torch import load_file

        from modeling_tinyllm import SIZES
        from tests.support.reference import Twin

        config = json.loads((self.folder / "tinyllm/config.json").read_bytes())
        self.model = Twin(**{name: config[name] for name in SIZES}).eval()
        self.model.load_state_dict(load_file(self.folder / "tinyllm/model.safetensors"), strict=False)

    def generate(self, prompts: Prompts, count: int) -> Prompts:
        from tests.support.reference import uncached

        return uncached(self.model, left_padded(prompts)["ids"], count)[:, -count:].tolist()

    def score(self, ids: list[int]) -> None:
        import torch

        with torch.no_grad():
            self.model(torch.tensor([ids]))


class Transformers(Contestant):
    def load(self) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.folder / "hf")

    def generate(self, prompts: Prompts, count: int) -> Prompts:
        ids, mask = left_padded(prompts).values()
        options = {"do_sample": True, "temperature": 0.8, "top_k": 40, "pad_token_id": 0}
        return self.model.generate(ids, attention_mask=mask, max_new_tokens=count, **options)[:, -count:].tolist()

    def score(self, ids: list[int]) -> None:
        import torch

        with torch.inference_mode():
            self.model(torch.tensor([ids]), use_cache=False)


class CTranslate2(Contestant):
    def load(self) -> None:
        import ctranslate2

        path = str(self.folder / f"ct2-{self.precision}")
        self.model = ctranslate2.Generator(path, compute_type=self.precision, intra_threads=self.threads)

    def generate(self, prompts: Prompts, count: int) -> Prompts:
        lengths = {"max_length": count, "end_token": []}
        options = {"sampling_topk": 40, "sampling_temperature": 0.8, "include_prompt_in_result": False}
        results = self.model.generate_batch([list(spell(prompt)) for prompt in prompts], **lengths, **options)
        return [result.sequences_ids[0] for result in results]

    def score(self, ids: list[int]) -> None:
        self.model.forward_batch([ids])


class LlamaCpp(Contestant):
    """Through the C interface, with llama.cpp's own sampler: the Python class would slow it down."""

    def load(self) -> None:
        import llama_cpp as llama

        self.llama: Any = llama
        self.silence = llama.llama_log_callback(lambda *args: None)
        llama.llama_log_set(self.silence, ctypes.c_void_p())
        llama.llama_backend_init()
        path = str(self.folder / f"{self.precision}.gguf").encode()
        self.model = llama.llama_model_load_from_file(path, llama.llama_model_default_params())
        self.contexts: dict[tuple[int, bool], Any] = {}
        self.context(1)
        self.known: list[int] = []
        self.batch = llama.llama_batch_init(4096, 0, 1)
        self.sampler = self.chain(llama.llama_sampler_init_top_k(40), llama.llama_sampler_init_temp(0.8))
        self.nucleus = self.chain(llama.llama_sampler_init_temp(0.8), llama.llama_sampler_init_top_p(0.9, 1))

    def chain(self, *stages: Any) -> Any:
        sampler = self.llama.llama_sampler_chain_init(self.llama.llama_sampler_chain_default_params())
        for stage in (*stages, self.llama.llama_sampler_init_dist(0)):
            self.llama.llama_sampler_chain_add(sampler, stage)
        return sampler

    def context(self, rows: int, is_shared: bool = False) -> Any:
        """An empty one. Rows that share a start lie in one cache, and hold that start once."""
        if (rows, is_shared) not in self.contexts:
            settings = self.llama.llama_context_default_params()
            settings.n_ctx = self.window * (1 if is_shared else rows)
            settings.n_seq_max, settings.n_batch, settings.kv_unified = rows, 4096, is_shared
            settings.n_threads = settings.n_threads_batch = self.threads
            settings.flash_attn_type = self.llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
            self.contexts[rows, is_shared] = self.llama.llama_init_from_model(self.model, settings)
        self.llama.llama_memory_clear(self.llama.llama_get_memory(self.contexts[rows, is_shared]), False)
        return self.contexts[rows, is_shared]

    def forget(self) -> None:
        while self.contexts:
            self.llama.llama_free(self.contexts.popitem()[1])

    def decode(self, context: Any, entries: list[Entry], size: int = 4096) -> list[int]:
        """Run them, so many at a time; return the places in the last batch that have logits."""
        batch = self.batch
        for start in range(0, len(entries), size):
            part = entries[start : start + size]
            batch.n_tokens = len(part)
            for i, entry in enumerate(part):
                batch.n_seq_id[i] = 1
                batch.seq_id[i][0], batch.pos[i], batch.token[i], batch.logits[i] = entry
            if self.llama.llama_decode(context, batch):
                raise RuntimeError("llama_decode failed")
        return [i for i, entry in enumerate(part) if entry[3]]

    def write(self, context: Any, prompts: Prompts, known: int, count: int, sampler: Any) -> Prompts:
        """The context holds each prompt's first `known` tokens."""
        steps = []
        entries = [(r, t, ids[t], t == len(ids) - 1) for r, ids in enumerate(prompts) for t in range(known, len(ids))]
        for step in range(count):
            steps.append([self.llama.llama_sampler_sample(sampler, context, i) for i in self.decode(context, entries)])
            entries = [(r, len(prompts[r]) + step, token, True) for r, token in enumerate(steps[-1])]
        return [list(row) for row in zip(*steps, strict=True)]

    def share(self, start: list[int], rows: int) -> Any:
        """A context in which each row holds all of this start but its last token."""
        context = self.context(8, is_shared=True)
        self.decode(context, [(0, t, token, False) for t, token in enumerate(start[:-1])])
        for row in range(1, rows):
            self.llama.llama_memory_seq_cp(self.llama.llama_get_memory(context), 0, row, -1, -1)
        return context

    def generate(self, prompts: Prompts, count: int) -> Prompts:
        return self.write(self.context(len(prompts)), prompts, 0, count, self.sampler)

    def sample_nucleus(self, prompt: list[int], count: int) -> list[int]:
        return self.write(self.context(1), [prompt], 0, count, self.nucleus)[0]

    def answer(self, history: list[int]) -> None:
        context = self.contexts[1, False]
        known = sum(itertools.takewhile(bool, map(int.__eq__, self.known, history[:-1])))
        self.llama.llama_memory_seq_rm(self.llama.llama_get_memory(context), 0, known, -1)
        self.write(context, [history], known, 1, self.sampler)
        self.known = list(history)

    def branch(self, start: list[int], ends: Prompts, count: int) -> None:
        self.write(self.share(start, len(ends)), [start + end for end in ends], len(start) - 1, count, self.sampler)

    def score_options(self, context: list[int], options: Prompts) -> None:
        rows = [enumerate(context[-1:] + option[:-1], len(context) - 1) for option in options]
        shared = self.share(context, len(options))
        self.decode(shared, [(r, t, token, True) for r, row in enumerate(rows) for t, token in row])
        self.llama.llama_get_logits(shared)

    def score(self, ids: list[int]) -> None:
        context = self.context(1)
        self.decode(context, [(0, t, token, True) for t, token in enumerate(ids)], size=512)
        self.llama.llama_get_logits(context)


CONTESTANTS: dict[str, tuple[type[Contestant], str]] = {
    "ours ONNX float32": (OursOnnx, "float32"),
    "ours float32": (Ours, "float32"),
    "baseline float32": (Baseline, "float32"),
    "uncached": (Uncached, "float32"),
    "transformers": (Transformers, "float32"),
    "CTranslate2 float32": (CTranslate2, "float32"),
    "llama.cpp F32": (LlamaCpp, "F32"),
    "ours ONNX int8": (OursOnnx, "int8"),
    "ours int8": (Ours, "int8"),
    "baseline int8": (Baseline, "int8"),
    "CTranslate2 int8": (CTranslate2, "int8"),
    "llama.cpp Q8_0": (LlamaCpp, "Q8_0"),
}
