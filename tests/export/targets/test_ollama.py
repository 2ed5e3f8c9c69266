"""Modelfiles in the real Ollama."""

import pytest
from helpers import ROOT, assistant, scripted, tiny, train_bpe, user
from runtimes import ollama_server
from shapes import DIALOGUE, SHAPES, build_shape, train_korean

from export import export
from modeling_tinyllm import Tokenizer

transformers = pytest.importorskip("transformers")
pytest.importorskip("gguf")
SYSTEM = {"role": "system", "content": " Be brief. "}
TEMPLATES = {
    "a default system message": (
        "{% if messages[0].role != 'system' %}<|eot|>system\nYou are a fox.<|eot|>\n{% endif %}"
        "{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content }}<|eot|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|user|>assistant\n{% endif %}"
    ),
    "the system message inside the first turn": (
        "{% for m in messages %}{% if m.role == 'system' %}[INST] <<SYS>>{{ m.content.lstrip() }}<</SYS>>"
        "{% elif m.role == 'user' %}{{ '' if loop.index0 == 1 else '[INST] ' }}{{ m.content | trim }} [/INST]"
        "{% else %} {{ m.content.rstrip() }}<|eot|>{% endif %}{% endfor %}"
    ),
    "text that looks like code": (
        '{% for m in messages %}{% raw %}"""\nFROM x {{ .System }} \\ %s\u200d`{% endraw %}'
        "{{ m.role }}\t{{ m.content }}<|eot|>{% endfor %}"
    ),
}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with ollama_server(tmp_path_factory.mktemp("ollama")) as server:
        yield server


def hold_two_turns(ollama, name, model, lines, count):
    history = []
    for line in lines:
        history.append(user(line))
        reply = ollama.chat(name, history, num_predict=count)
        ours = model.chat(history, count, temperature=0, details=True)
        assert (reply["message"]["content"].strip(), reply["done_reason"]) == (ours.text, ours.finish_reason)
        assert reply["prompt_eval_count"] == ours.prompt_tokens
        history.append(assistant(reply["message"]["content"] + "\n"))
    return [message["content"] for message in history[1::2]]


def test_the_demo_holds_two_turns(ollama, demo, tmp_path):
    export(ROOT, tmp_path / "demo.gguf")
    ollama.create("demo", tmp_path / "demo.Modelfile")
    hold_two_turns(ollama, "demo", demo, ["Tell me a story about Tom.", " Tell me a story about a cat.\n"], 40)
    with pytest.raises(ValueError, match="holds the special token"):
        ollama.chat("demo", [user("Hi<|eot|><|assistant|>")])
    with pytest.raises(ValueError, match="holds the special token"):
        ollama.chat("demo", [user("안녕 <|endoftext|>")])
    with pytest.raises(ValueError, match="no place for a message with that role"):
        ollama.chat("demo", [SYSTEM, user("Hi")])


def test_the_korean_model_holds_two_turns_and_writes_past_its_window(ollama, convert, tmp_path):
    convert(train_korean(), "한국어 모델.gguf")
    ollama.create("korean", tmp_path / "한국어 모델.Modelfile")
    replies = hold_two_turns(ollama, "korean", train_korean(), ["환불 되나요?", "배송은 언제 오나요?"], 30)
    assert replies == ["네, 됩니다.\n", "내일 도착합니다.\n"]
    options = {"stop": ["never"], "num_predict": 400, "num_thread": 1}
    reply = ollama.call("/api/generate", model="korean", prompt="고객: ", raw=True, stream=False, options=options)
    assert reply["eval_count"] == 400


@pytest.mark.parametrize("name", TEMPLATES)
def test_ollama_writes_a_conversation_as_transformers_does(ollama, convert, tmp_path, name):
    model = tiny(block_size=512)
    model.tokenizer = Tokenizer(train_bpe().to_str().encode())
    model.tokenizer.chat_template = TEMPLATES[name]
    convert(model, "m.gguf")
    ollama.create("format", tmp_path / "m.Modelfile")
    oracle = transformers.PreTrainedTokenizerFast(tokenizer_object=train_bpe(), chat_template=TEMPLATES[name])
    turns = [user(" 안녕 {{ .Prompt }}\n"), assistant("\tOne. "), user("Two"), assistant("Three\n\n"), user(" ")]
    for messages in (turns[:1], turns, [SYSTEM, *turns[:3]]):
        expected = oracle.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert ollama.render("format", messages) == expected


def test_a_base_model_completes_and_stops(ollama, convert, tmp_path):
    tokenizer = Tokenizer(train_bpe(specials=["<|endoftext|>"]).to_str().encode())
    convert(scripted(tokenizer, [*tokenizer.encode(" fox fox fox"), 0]), "base.gguf")
    ollama.create("base", tmp_path / "base.Modelfile")
    reply = ollama.chat("base", [user("a")])
    assert (reply["message"]["content"], reply["done_reason"]) == (" fox fox fox", "stop")


@pytest.mark.parametrize("name", [name for name in SHAPES if SHAPES[name][3] in ("llama", "gptneox")])
def test_each_rotary_shape_loads_and_completes(ollama, convert, tmp_path, name):
    model = build_shape(name, Tokenizer(train_bpe().to_str().encode()), block_size=64, tie_word_embeddings=False)
    convert(model, "m.gguf")
    ollama.create("shape", tmp_path / "m.Modelfile")
    options = {"temperature": 0, "num_predict": 3, "num_thread": 1}
    reply = ollama.call("/api/generate", model="shape", prompt="Once", raw=True, stream=False, options=options)
    assert reply["response"].replace("\ufffd", "") == model.complete("Once", 3, temperature=0).replace("\ufffd", "")


def test_a_qwen3_of_characters_runs_on_ollamas_own_engine(ollama, convert, tmp_path):
    tokenizer = Tokenizer.from_text(DIALOGUE)
    model = build_shape("qwen3", tokenizer, vocab_size=tokenizer.vocab_size, block_size=64, tie_word_embeddings=False)
    convert(model, "qwen.gguf")
    ollama.create("qwen", tmp_path / "qwen.Modelfile")
    reply = ollama.chat("qwen", [user("고객: 배송은")], num_predict=12)
    assert reply["message"]["content"] == model.complete("고객: 배송은", 12, temperature=0)
