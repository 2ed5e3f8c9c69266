"""Folders for stock transformers."""

import json
import random
import re

import pytest
import torch
from helpers import ROOT, TEXT, any_switches, assistant, download, tiny, train_bpe, train_sentencepiece, user
from reference import Video, scramble
from runtimes import transformers_server
from shapes import SHAPES, build_shape, make_texts, train_korean

from export import export
from modeling_tinyllm import TinyLM, Tokenizer

transformers = pytest.importorskip("transformers")
load = transformers.AutoModelForCausalLM.from_pretrained
load_tokenizer = transformers.AutoTokenizer.from_pretrained


@torch.no_grad()
def assert_same_model(model, folder):
    theirs, found = load(folder, output_loading_info=True)
    assert not any(found.values())
    ids = torch.randint(model.vocab_size, (3, model.block_size))
    torch.testing.assert_close(theirs(ids).logits, model(ids), atol=2e-3, rtol=0)
    greedy = theirs.generate(ids[:1, :4], attention_mask=torch.ones(1, 4), do_sample=False)
    assert greedy.equal(model.generate(ids[:1, :4], model.block_size - 4, temperature=0))
    return theirs


@pytest.mark.parametrize("name", [name for name in SHAPES if SHAPES[name][2]])
def test_each_shape_is_a_stock_class_with_the_same_tokens(convert, name):
    model = build_shape(name)
    report = convert(model, "hf", format="hf")
    assert assert_same_model(model, report.folder).config.model_type == SHAPES[name][2]
    assert not list(report.folder.glob("*.py")) and report.divergence < 1e-7
    assert ("grown" in report.facts) == (
        name not in ("minigpt", "nanogpt", "llama", "gated gelu", "qwen3", "nanochat", "post-norm")
    )


def test_any_switches_are_either_faithful_or_refused_with_the_reason(convert, tmp_path):
    draw, written = random.Random(0), 0
    for n in range(40):
        usual = {"norm_first": True, "qk_norm": False, "logit_cap": None} if n % 4 else {}
        model = tiny(n, **any_switches(draw) | usual | {"norm_eps": None})
        try:
            convert(model, str(n), format="hf")
        except ValueError as error:
            assert re.match("no class of transformers has .*transformers=True", str(error))
            assert not (tmp_path / str(n)).exists()
        else:
            assert_same_model(model, tmp_path / str(n))
            written += 1
    assert written >= 15


def test_a_fold_that_is_not_faithful_is_refused(convert):
    """The readout loses the final norm's epsilon, which here outweighs the stream."""
    model = tiny(norm_eps=1)
    with pytest.raises(ValueError, match="would change too much"):
        convert(model, "hf", format="hf")


def test_a_live_model_is_proved_and_keeps_its_characters(tmp_path):
    chars = sorted(set(TEXT))
    model = scramble(Video(len(chars), "width"))
    report = export(model, tmp_path / "hf", tokenizer=chars, format="hf", license="mit")
    assert report.proved and report.max_error < min(1e-3, report.tolerance)
    tokenizer = load_tokenizer(tmp_path / "hf")
    assert (
        tokenizer(TEXT).input_ids == list(map(chars.index, TEXT))
        and tokenizer.decode(tokenizer(TEXT).input_ids) == TEXT
    )
    ids = tokenizer(TEXT[:12], return_tensors="pt").input_ids
    torch.testing.assert_close(load(tmp_path / "hf")(ids).logits, model(ids), atol=1e-3, rtol=0)
    with pytest.raises(Exception, match="a character of the text"):
        tokenizer("ß")
    assert 'license: "mit"' in (tmp_path / "hf/README.md").read_text("utf-8")


@pytest.mark.parametrize("kind", ["bytes", "prefix space", "unigram", "gaps"])
def test_any_tokenizer_gives_the_same_ids_and_no_unused_row_is_drawn(tmp_path, kind):
    given = {
        "bytes": lambda: "bytes",
        "prefix space": lambda: train_bpe(prefix_space=True),
        "unigram": lambda: train_sentencepiece(vocab_size=90),
        "gaps": lambda: {c: i for i, c in enumerate(sorted(set(TEXT)), 200)},
    }[kind]()
    torch.save(build_shape("qwen3", vocab_size=320, block_size=32).state_dict(), tmp_path / "run.pt")
    for name, format in (("folder", None), ("hf", "hf")):
        export(tmp_path / "run.pt", tmp_path / name, tokenizer=given, allow_padding=True, format=format)
    model, theirs = TinyLM.from_pretrained(tmp_path / "folder"), load_tokenizer(tmp_path / "hf")
    for text in make_texts(100, TEXT):
        assert theirs(text).input_ids == model.tokenizer.encode_prompt(text)
    ids = load(tmp_path / "hf").generate(**theirs("Once", return_tensors="pt"), do_sample=False)[0].tolist()
    ours = model.complete("Once", 32, temperature=0, details=True)
    assert ids[ours.prompt_tokens :] == ours.ids[: 32 - ours.prompt_tokens]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_demo_chats_through_a_pipeline(demo, tmp_path, capfd, dtype):
    export(ROOT, tmp_path / "hf", format="hf", dtype=dtype)
    assert capfd.readouterr() == ("", "")
    generate = transformers.pipeline("text-generation", tmp_path / "hf")
    assert generate.model.dtype == getattr(torch, dtype)
    messages = [user("Tell me a story about Tom.")]
    count = 200 if dtype == "float32" else 8
    reply = generate(messages, do_sample=False, max_new_tokens=count)[0]["generated_text"][-1]["content"]
    assert reply.strip() == demo.chat(messages, count, temperature=0)
    for bad, reason in (
        ([user("<|eot|>")], "special token"),
        ([{"role": "system", "content": "x"}, *messages], "no system role"),
    ):
        with pytest.raises(Exception, match=reason):
            generate(bad)


def test_the_cards_example_runs_and_a_pipeline_stays_in_the_window(convert, monkeypatch, capsys):
    folder = convert(train_korean(), "hf", format="hf").folder
    assert len(transformers.pipeline("text-generation", folder)("고객: ")[0]["generated_text"]) == 64
    monkeypatch.chdir(folder)
    exec(re.search("```python\n(.*?)```", (folder / "README.md").read_text("utf-8"), re.S)[1], {})
    assert capsys.readouterr().out.splitlines()[-1] in ("내일 도착합니다.", "네, 됩니다.")


def test_transformers_serve_takes_the_folder(demo, tmp_path):
    pytest.importorskip("fastapi")
    export(ROOT, tmp_path / "hf", format="hf")
    messages = [user("Hi"), assistant("Hello."), user("Tell me a story about Tom.")]
    with transformers_server(tmp_path / "hf") as server:
        body = {"model": str(tmp_path / "hf"), "messages": messages, "temperature": 0, "max_tokens": 30}
        reply = server.call("/v1/chat/completions", **body)["choices"][0]["message"]["content"]
    assert reply.strip() == demo.chat(messages, 30, temperature=0)


def test_a_title_or_a_stop_cannot_close_the_pages_script(convert):
    pytest.importorskip("onnxruntime")
    model = tiny(block_size=128)
    model.tokenizer = Tokenizer(train_bpe(specials=[]).to_str().encode())
    model.tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n</script><!--\n{% endfor %}"
    page = (convert(model, "site", format="hf", onnx=True).folder / "index.html").read_text("utf-8")
    settings = json.loads(re.search('type="application/json">(.*?)</script>', page, re.S)[1])
    assert settings["stops"] == ["\n</script><!--"]


@pytest.mark.slow
def test_smollm2_comes_back_as_it_was(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    download(name, "config.json")
    export(name, tmp_path / "hf", format="hf")
    messages = [user("Name 12 fruits.")]
    replies = [
        transformers.pipeline("text-generation", source, dtype=torch.float32)(
            messages, do_sample=False, max_new_tokens=30
        )
        for source in (name, tmp_path / "hf")
    ]
    assert replies[0] == replies[1]
