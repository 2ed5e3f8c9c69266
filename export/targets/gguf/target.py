"""The GGUF target."""

import shlex
from pathlib import Path
from typing import Any

import torch

from modeling_tinyllm import ChatFormat, TinyLM, Tokenizer, check_range

from ...licenses import License
from ...optional import import_optional
from ...options import name_option
from ...proof import Evidence, Proof
from ..beside import name_modelfile
from ..rewrite.compare import compare_logits, describe_growth
from ..rewrite.forms import NoForm, fit_llama_cpp
from ..rewrite.layers import resize_vocabulary
from ..rewrite.stream import has_readout
from ..target import Target
from ..text import find_chat, list_ends, list_text_stops, make_portable_template
from .modelfile import SAMPLING, NoModelfile, make_modelfile
from .vocabulary import CONTROL, NO_MERGE, NORMAL, UNUSED, Vocabulary, convert_vocabulary

END_KEYS = ("eos", "eot", "eom")
KNOWN_ENDS = ("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>")  # llama.cpp stops at these unasked


class Gguf(Target):
    title = "the GGUF file"

    def __init__(self, path: Path, dtype: str, terms: License) -> None:
        self.gguf = import_optional("gguf", "a GGUF file")
        self.path = path
        self.dtype = dtype
        self.terms = terms
        self.vocabulary: Vocabulary | None = None
        self.notes: list[str] = []

    def check_support(self, model: TinyLM) -> None:
        """It also makes the vocabulary and the form that are then written."""
        self.chat = find_chat(model.tokenizer)
        self.ends = list_ends(model)
        rows = model.vocab_size
        muted = []
        if model.tokenizer:
            self.vocabulary = self.make_vocabulary(model.tokenizer, model.config.qk_norm)
            rows = max(self.vocabulary.tokens) + 1
            muted = model.tokenizer.list_unused_rows(rows)
        try:
            self.form = fit_llama_cpp(resize_vocabulary(model, rows), muted)
        except NoForm as obstacle:
            advice = f"try {name_option('format', 'hf')}, or ship the model folder"
            raise ValueError(f"no architecture of llama.cpp has {obstacle}: {advice}") from None
        for name, parameter in self.form.model.named_parameters() if self.dtype != "float32" else ():
            check_range(name, parameter, torch.float16)

    def make_vocabulary(self, tokenizer: Tokenizer, is_qwen3: bool) -> Vocabulary:
        """With the tokens that only llama.cpp or Ollama needs. Their rows are never drawn."""
        vocabulary = convert_vocabulary(tokenizer)
        self.notes += vocabulary.notes
        self.ends = [i for i in self.ends if i in vocabulary.tokens]
        extra = {}
        if is_qwen3:  # which Ollama tokenizes itself, and there each merge must make a token
            extra = dict.fromkeys(vocabulary.list_missing_pieces(), NORMAL)
        if not self.ends:  # llama.cpp would choose one
            extra["<|never|>"] = CONTROL
        for token, kind in extra.items():
            i = max(vocabulary.tokens) + 1
            vocabulary.tokens[i] = token
            vocabulary.types[i] = kind
        self.ends = self.ends or [max(vocabulary.tokens)]
        self.ends.sort(key=lambda i: len(self.ends) > len(END_KEYS) and vocabulary.tokens[i] in KNOWN_ENDS)
        if any(vocabulary.tokens[i] not in KNOWN_ENDS for i in self.ends[len(END_KEYS) :]):
            advice = f"name the one that matters with {name_option('eos_token')}"
            raise ValueError(f"GGUF holds {len(END_KEYS)} end tokens, and this model has {len(self.ends)}: {advice}")
        return vocabulary

    def write(self, model: TinyLM, stage: Path) -> None:
        from .tensors import ARCHITECTURES, add_network  # which needs gguf

        self.architecture = ARCHITECTURES[self.form.family]
        writer = self.gguf.GGUFWriter(stage / self.path.name, self.architecture)
        readout = f"blk.{model.config.n_layer}."
        delicate = (readout, "token_embd") if has_readout(model.config, self.form.model.config) else ()
        add_network(writer, self.form, self.dtype, delicate)
        writer.add_sampling_temp(SAMPLING["temperature"])
        writer.add_sampling_top_k(SAMPLING["top_k"])
        writer.add_sampling_top_p(SAMPLING["top_p"])
        writer.add_sampling_min_p(SAMPLING["min_p"])
        writer.add_license(self.terms.identifier)  # it leaves out what is empty
        writer.add_license_name(self.terms.get("license_name"))
        writer.add_license_link(self.terms.get("license_link"))
        start = self.add_tokenizer(writer, model.tokenizer)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        self.ollama = self.write_modelfile(stage, model, start)

    def add_tokenizer(self, writer: Any, tokenizer: Tokenizer | None) -> str:
        """Returns the token that llama.cpp will put before each text, if any."""
        vocabulary = self.vocabulary
        if not (tokenizer and vocabulary):
            writer.add_tokenizer_model("none")
            return ""
        ids = range(self.form.model.vocab_size)
        writer.add_tokenizer_model(vocabulary.kind)
        writer.add_tokenizer_pre(vocabulary.split)
        writer.add_token_list([vocabulary.tokens.get(i, f"<|unused {i}|>") for i in ids])
        writer.add_token_types([vocabulary.types.get(i, UNUSED) for i in ids])
        if vocabulary.scores:
            writer.add_token_scores([vocabulary.scores.get(i, -1e9) for i in ids])
        else:
            writer.add_token_merges(vocabulary.merges)
        writer.add_add_space_prefix(vocabulary.adds_a_space)
        writer.add_bool("tokenizer.ggml.clean_spaces", False)
        for key, i in zip(END_KEYS, self.ends, strict=False):
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", i)
        writer.add_array("tokenizer.ggml.eos_token_ids", self.ends)  # where Ollama's own engine looks

        prefix = tokenizer.encode_prompt("")
        start = vocabulary.tokens[prefix[0]] if prefix else ""
        if self.chat and not self.chat.sketch("user")[0].startswith(start):  # it would be put before a chat too
            self.notes.append(f"the chat format has no {start} at its start, so a raw prompt must bring its own")
            start = ""
        writer.add_bos_token_id((prefix or self.ends)[0])
        writer.add_add_bos_token(bool(start))
        writer.add_add_eos_token(False)
        if self.chat:
            writer.add_chat_template(make_portable_template(self.chat, is_for_llama_cpp=True))
        return start

    def write_modelfile(self, stage: Path, model: TinyLM, start: str) -> str:
        """Returns its command, or else the reason that it holds instead: an older one must not serve this model."""
        name = name_modelfile(self.path)
        is_qwen3 = self.form.family == "qwen3"
        try:
            if not self.vocabulary:
                raise NoModelfile("the model has no tokenizer")
            if is_qwen3 and self.vocabulary.kind == "llama":
                raise NoModelfile("it reads any Qwen3's tokenizer as byte pairs, and this one is sentencepiece")
            is_of_characters = model.tokenizer and model.tokenizer.kind == "characters"
            split_matters = self.vocabulary.merges != NO_MERGE and not is_of_characters
            if is_qwen3 and split_matters and self.vocabulary.split not in ("qwen2", "default"):
                raise NoModelfile("it splits any Qwen3's text in Qwen's way, which would give this one other ids")
            text = make_modelfile(self.path.name, model.block_size, self.chat, start, is_qwen3)
            advice = f"ollama create NAME -f {shlex.quote(str(self.path.with_name(name)))}"
        except NoModelfile as reason:
            advice = f"not for Ollama: {reason}"
            text = f"# This model is {advice}.\n"
        (stage / name).write_bytes(text.encode())
        return advice

    def check(self, stage: Path, model: TinyLM, evidence: Evidence | None) -> Proof:
        from .tensors import read_network

        facts = {"format": "\n".join([f"GGUF in {self.dtype}, as llama.cpp's {self.architecture}", *self.notes])}
        facts |= describe_growth(model, self.form.model)
        facts |= {"licence": self.terms.identifier} if self.terms.identifier else {}
        proof = compare_logits(model, read_network(stage / self.path.name, self.form), self.dtype, evidence)
        commands = [make_server_command(self.path, self.chat), self.ollama]
        return Proof(facts).join(proof).join(Proof({"run": "\n".join(commands)}))


def make_server_command(path: Path, chat: ChatFormat | None) -> str:
    """A GGUF file has no place for stop strings, so they are given here."""
    escaped = (stop.replace("\\", "\\\\").replace("\n", "\\n") for stop in list_text_stops(chat))
    stops = [word for stop in escaped for word in ("-r", stop)]
    return shlex.join(["llama-server", "-m", str(path), *stops])
