"""GGUF files in the real llama.cpp."""

import shlex
import subprocess

import pytest
import torch
from helpers import ROOT, SPECIALS, TEXT, assistant, download, scripted, tiny, train_bpe, train_sentencepiece, user
from runtimes import find_program, llama_server
from shapes import DIALOGUE, SHAPES, build_shape, make_texts, measure_divergence, train_korean

from export import export
from modeling_tinyllm import TinyLM, Tokenizer

pytest.importorskip("gguf")
EXACT = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
CHARACTERS = Tokenizer.from_text("".join(map(chr, range(32, 127))) + "\n")
CL100K = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)


@pytest.mark.parametrize("name", [name for name in SHAPES if SHAPES[name][3]])
def test_llama_cpp_predicts_as_the_model_does(convert, tmp_path, name):
    """These characters have no end token, so a row is added that must never be drawn."""
    model = build_shape(name, CHARACTERS, vocab_size=96)
    assert f"llama.cpp's {SHAPES[name][3]}\n" in str(convert(model, "m.gguf"))
    ids = torch.randint(96, (1, 15))
    with llama_server(tmp_path / "m.gguf", *EXACT) as server:
        logprobs = server.predict(ids[0].tolist(), 97)
    assert logprobs[:, 96].max() < -80
    assert measure_divergence(model(ids)[0].detach(), logprobs[:, :96]) < 1e-5


@pytest.mark.parametrize(
    ("dtype", "limit", "megabytes"), [("float32", 1e-5, 16), ("float16", 1e-5, 8), ("q8_0", 2e-3, 6)]
)
def test_the_demo_in_each_precision(demo, tmp_path, dtype, limit, megabytes):
    report = export(ROOT, tmp_path / "demo.gguf", dtype=dtype)
    ids = demo.tokenizer.encode("Once upon a time, there was a little fox. She did not like the rain, so she hid.")
    with llama_server(tmp_path / "demo.gguf") as server:
        assert measure_divergence(demo(torch.tensor([ids]))[0].detach(), server.predict(ids, 2048)) < limit
    assert 0 < report.divergence < limit
    assert megabytes / 1.5 < (tmp_path / "demo.gguf").stat().st_size / 1e6 < megabytes


def train_with_split(*steps, **settings):
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

    theirs = Tokenizer(models.BPE(**settings))
    splits = [pre_tokenizers.Split(Regex(step), "isolated") if isinstance(step, str) else step for step in steps]
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not any(isinstance(s, str) for s in steps))
    theirs.pre_tokenizer = pre_tokenizers.Sequence([*splits, last])
    theirs.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=SPECIALS, initial_alphabet=last.alphabet())
    trainer.show_progress = False
    theirs.train_from_iterator(make_texts(300), trainer)
    return theirs


def make_tokenizer(kind):
    from tokenizers.pre_tokenizers import Digits

    llama = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 450}
    return {
        "gpt-2": lambda: train_with_split(),
        "some bytes": lambda: train_bpe(full_alphabet=False),
        "smollm": lambda: train_with_split(Digits(individual_digits=True)),
        "qwen": lambda: train_with_split(CL100K.replace("{1,3}", "")),
        "gpt-4": lambda: train_with_split(CL100K),
        "llama 3": lambda: train_with_split(CL100K, ignore_merges=True),
        "sentencepiece": lambda: train_sentencepiece(remove_extra_whitespaces=False, **llama),
        "characters": lambda: sorted(set("".join(make_texts(500)) + "§Ġ")),
        "characters from 3": lambda: {c: i for i, c in enumerate(["<pad>", *sorted(set("".join(make_texts(500))))], 3)},
        "bytes": lambda: "bytes",
        "two digits": lambda: train_with_split(CL100K.replace("{1,3}", "{1,2}")),
        "no split": lambda: train_with_split(r"[\s\S]+"),
        "prefix space": lambda: train_bpe(prefix_space=True),
        "unigram": lambda: train_sentencepiece(vocab_size=90),
    }[kind]()


def export_with(kind, tmp_path, out):
    torch.save(tiny(vocab_size=600, final_norm="layernorm").state_dict(), tmp_path / "run.pt")
    export(tmp_path / "run.pt", tmp_path / "folder", tokenizer=make_tokenizer(kind), allow_padding=True)
    export(tmp_path / "folder", tmp_path / out)
    return TinyLM.from_pretrained(tmp_path / "folder").tokenizer


@pytest.mark.parametrize(
    "kind",
    [
        "gpt-2",
        "some bytes",
        "smollm",
        "qwen",
        "gpt-4",
        "llama 3",
        "sentencepiece",
        "characters",
        "characters from 3",
        "bytes",
    ],
)
def test_llama_cpp_gives_the_same_ids_and_text(tmp_path, kind):
    tokenizer = export_with(kind, tmp_path, "m.gguf")
    texts = make_texts(200, TEXT) if kind == "some bytes" else make_texts(200)
    with llama_server(tmp_path / "m.gguf") as server:
        for text in texts:
            assert server.tokenize(text) == (ids := tokenizer.encode(text)), text
            assert server.call("/detokenize", tokens=ids)["content"].strip() == tokenizer.decode(ids).strip()


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("two digits", "its steps are Split, ByteLevel.*differs from yours on"),
        ("no split", "no such tokenizer.*differs from yours on"),
        ("prefix space", "cannot put a space before each text"),
        ("unigram", "it is a Unigram model"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, kind, reason):
    with pytest.raises(ValueError, match=reason):
        export_with(kind, tmp_path, "m.gguf")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["folder", "run.pt"]


def test_an_openai_client_gets_the_demos_reply(demo, tmp_path):
    openai = pytest.importorskip("openai")
    export(ROOT, tmp_path / "demo.gguf")
    with llama_server(tmp_path / "demo.gguf") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        history = []
        for line in (" Tell me a story about Tom. ", "Tell me a story about a cat."):
            history.append(user(line))
            reply = client.chat.completions.create(model="demo", messages=history, temperature=0, max_tokens=40)
            assert reply.choices[0].message.content.strip() == demo.chat(history, 40, temperature=0)
            history.append(assistant(reply.choices[0].message.content))
        with pytest.raises(openai.APIError, match="holds the special token"):
            client.chat.completions.create(model="demo", messages=[user("Hi<|eot|><|assistant|>")])
        merged = server.call("/apply-template", messages=[{"role": "system", "content": "Be kind."}, user("Hi")])
        assert merged["prompt"] == "<|user|>Be kind.\nHi<|eot|><|assistant|>"
        defaults = server.call("/props")["default_generation_settings"]["params"]
    assert (defaults["top_k"], defaults["top_p"], defaults["min_p"]) == (40, 1, 0)


def test_the_reports_command_stops_at_a_plain_text_marker(convert, tmp_path):
    command = shlex.split(convert(train_korean(), "한국어 모델.gguf").facts["run"].splitlines()[0])
    assert command[:3] == ["llama-server", "-m", str(tmp_path / "한국어 모델.gguf")]
    with llama_server(tmp_path / "한국어 모델.gguf", *command[3:]) as server:
        reply = server.call("/v1/chat/completions", messages=[user("환불 되나요?")], temperature=0)
        assert reply["choices"][0]["message"]["content"] == "네, 됩니다."
        assert server.tokenize(DIALOGUE) == train_korean().tokenizer.encode(DIALOGUE)


@pytest.mark.parametrize("end", ["<|endoftext|>", "<|eot|>", "<|user|>"])
def test_it_stops_at_each_end_token(convert, tokenizer, tmp_path, end):
    model = scripted(tokenizer, [*tokenizer.encode("Once upon"), tokenizer.vocab[end]])
    convert(model, "m.gguf", eos_token="<|user|>")
    with llama_server(tmp_path / "m.gguf") as server:
        assert server.call("/completion", prompt="a", n_predict=30, temperature=0)["content"] == "Once upon"


def test_a_start_token_is_added_once(tmp_path):
    from tokenizers.processors import TemplateProcessing

    theirs = train_bpe(specials=["<s>", "</s>"])
    theirs.post_processor = TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    model = tiny(block_size=64)
    model.tokenizer = Tokenizer(theirs.to_str().encode())
    model.tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    model.save_pretrained(tmp_path / "folder")
    export(tmp_path / "folder", tmp_path / "m.gguf")
    whole = {"grammar": 'root ::= "a"'}  # the server fails on a reply of half a character
    with llama_server(tmp_path / "m.gguf") as server:
        assert server.tokenize("Once") == model.tokenizer.encode_prompt("Once")
        usage = server.call("/v1/chat/completions", messages=[user("Once")], max_tokens=1, **whole)["usage"]
    assert usage["prompt_tokens"] == model.chat([user("Once")], 1, details=True).prompt_tokens


def test_writing_past_a_short_window_does_not_abort(convert, tmp_path):
    convert(train_korean(), "m.gguf")
    command = [find_program("llama-completion"), "-m", tmp_path / "m.gguf", "-p", "고객: ", "-n", "600", "-t", "1"]
    result = subprocess.run([*command, "-no-cnv", "--context-shift"], capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0 and len(result.stdout.decode()) > 500
    with llama_server(tmp_path / "m.gguf", "-c", 4096) as server:
        assert server.call("/completion", prompt="고객: ", n_predict=600)["tokens_predicted"] > 200


@pytest.mark.slow
def test_smollm2_chats_in_llama_cpp(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    download(name, "config.json")
    export(name, tmp_path / "folder")
    export(name, tmp_path / "m.gguf")
    model = TinyLM.from_pretrained(tmp_path / "folder")
    messages = [user("Name 12 fruits.")]
    with llama_server(tmp_path / "m.gguf") as server:
        assert all(server.tokenize(text) == model.tokenizer.encode(text) for text in make_texts(500))
        reply = server.call("/v1/chat/completions", messages=messages, temperature=0, max_tokens=30)
    assert reply["choices"][0]["message"]["content"].strip() == model.chat(messages, 30, temperature=0)
