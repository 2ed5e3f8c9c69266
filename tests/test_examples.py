"""The programs in examples/, run as their users run them."""

import html
import json
import re

import pytest
import torch
from helpers import (
    ARCHITECTURES,
    ROOT,
    TEXT,
    assert_same_logits,
    assistant,
    import_file,
    python,
    tiny,
    train_bpe,
    train_sentencepiece,
    user,
)
from plain_gpt import transformers_model

from export import export as export_function
from modeling_tinyllm import TinyLM, Tokenizer

STORIES = "<|endoftext|>\n".join([TEXT] * 20)


def example(name, tmp_path, *options, text=STORIES):
    (tmp_path / "text.txt").write_text(text, "utf-8-sig", newline="\r\n")
    arguments = [ROOT / "examples" / name, tmp_path / "text.txt", tmp_path / "run", *options]
    output = python(*arguments, env={"PYTHONPATH": str(ROOT)}).stdout
    losses = [float(loss) for loss in re.findall(r"(?:train_loss=|: loss )([\d.]+)", output)]
    assert losses[-1] < losses[0] - 0.5
    return output


@pytest.mark.parametrize(
    ("name", "more", "chats"),
    [
        ("train.py", "", False),
        ("train.py", "<|user|>a<|eot|><|assistant|>b<|eot|>", True),
        ("demo_recipe.py", "", True),
    ],
)
def test_train_examples(export, tmp_path, name, more, chats):
    pytest.importorskip("deeptool")
    options = ["--steps", 30, "--d-model", 24, "--n-layer", 1, "--block-size", 32, "--lr", 0.01]
    example(name, tmp_path, *options, text=STORIES + more)
    model = export(tmp_path / "run/checkpoint.pt")
    assert model.config.n_head == 6
    marks = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|eot|>"]
    assert list(map(model.tokenizer.vocab.get, marks)) == ([0, 1, 2, 3] if chats else [0, None, None, None])
    assert_same_logits(import_file(ROOT / "examples/train.py").Learner.from_pretrained(export.out), model)


def test_minigpt_example(tmp_path):
    dialogue = "고객: 배송은 언제 오나요?\n상담원: 내일 도착합니다.\n\n고객: 환불 되나요?\n상담원: 네, 됩니다.\n\n"
    assert "validation" in example("minigpt.py", tmp_path, "--steps", 100, text=dialogue * 60)
    model = TinyLM.from_pretrained(tmp_path / "run")
    assert model.chat([user("환불 되나요?")], temperature=0) == "네, 됩니다."


def test_fine_tuning_example(tmp_path):
    chat = [user("What is your name?"), assistant("I am Tiny.")]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n\n", "utf-8-sig")
    python(ROOT / "examples/finetune_chat.py", ROOT, tmp_path / "chats.jsonl", tmp_path / "out", "--epochs", 20)
    assert TinyLM.from_pretrained(tmp_path / "out").chat(chat[:1], temperature=0) == "I am Tiny."


def test_the_chat_page_holds_two_turns(demo):
    client = pytest.importorskip("gradio_client")
    page = import_file(ROOT / "examples/chat_page.py").chat_page(demo, max_new_tokens=12, seed=1)
    try:
        _, url, _ = page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
        browser, history = client.Client(url, verbose=False, analytics_enabled=False), []
        for line in ("Tell me a story about Tom.", "Go on."):
            history += [user(line), assistant(browser.predict(line, api_name="/reply"))]
            assert history[-1]["content"] == demo.chat(history[:-1], 12, seed=1)
            assert "shorten it" in str(browser.predict("fox " * 400, api_name="/reply"))  # and it is forgotten
    finally:
        page.close()


def test_the_page_of_a_base_model_continues_a_text():
    client = pytest.importorskip("gradio_client")
    model = tiny()
    model.tokenizer = Tokenizer.from_text(TEXT)
    page = import_file(ROOT / "examples/chat_page.py").chat_page(model, max_new_tokens=12, seed=1)
    try:
        _, url, _ = page.launch(server_name="127.0.0.1", prevent_thread_lock=True, quiet=True)
        browser = client.Client(url, verbose=False, analytics_enabled=False)
        assert "/reply" not in browser.view_api(return_format="dict")["named_endpoints"]
        assert browser.predict("고객: ", api_name="/write") == "고객: " + model.complete("고객: ", 12, seed=1)
        with pytest.raises(Exception, match="not in the vocabulary"):
            browser.predict("§", api_name="/write")
    finally:
        page.close()


@pytest.fixture
def fine_tune(tmp_path, monkeypatch, capsys):
    """Runs the example in this process, on a file as Windows saves it."""

    def run(lines, *options):
        text = "\n\n".join(line if isinstance(line, str) else json.dumps({"messages": line}) for line in lines)
        (tmp_path / "대화.jsonl").write_text(text + "\n", "utf-8-sig", newline="\r\n")
        arguments = [tmp_path / "base", tmp_path / "대화.jsonl", tmp_path / "out", *options]
        monkeypatch.setattr("sys.argv", ["finetune_chat.py", *map(str, arguments)])
        import_file(ROOT / "examples/finetune_chat.py").main()
        return capsys.readouterr().out

    return run


BASES = {
    "byte pairs": (lambda: train_bpe(specials=["<|endoftext|>"]), 300, "tinylm"),
    "byte pairs, padded": (lambda: train_bpe(specials=[]), 320, "format 3"),
    "characters": (lambda: "".join(sorted(set("the owl fox"))), 9, "minigpt"),
    "characters from 1": (lambda: {c: i for i, c in enumerate(sorted(set("the owl fox")), 1)}, 10, "tinylm"),
    "sentencepiece": (lambda: train_sentencepiece(byte_fallback=True), 400, "llama"),
}
ANSWERS = {"the owl?": "said no", "배송은?": "내일", "fox": "I hide"}


@pytest.mark.parametrize("base", BASES)
def test_a_base_model_learns_to_chat(fine_tune, tmp_path, base):
    make_tokenizer, rows, architecture = BASES[base]
    model = TinyLM(rows, 64, 4, 2, 128, 32, **ARCHITECTURES[architecture])
    export_function(model, tmp_path / "base", tokenizer=make_tokenizer(), license="cc-by-4.0", allow_padding=True)
    system = [{"role": "system", "content": "no"}] * (base == "byte pairs")
    chats = [[*system, user(question), assistant(answer)] for question, answer in ANSWERS.items()] * 6
    too_long = [[user("the"), assistant("owl " * 40)], [user("fox " * 40), assistant("no")]]
    said = fine_tune(chats + too_long, "--epochs", 50, "--lr", 3e-3)

    assert "20 conversations: 2 cut at the window of 32 tokens, 1 left out" in said and "holding out 2" in said
    losses = list(map(float, re.findall(r"held-out loss ([\d.]+)", said)))
    assert len(losses) == 51 and losses[-1] < losses[0] / 2
    tuned, before = TinyLM.from_pretrained(tmp_path / "out"), TinyLM.from_pretrained(tmp_path / "base")
    assert tuned.chat([chat[:-1] for chat in chats[:3]], temperature=0) == list(ANSWERS.values())
    assert tuned.tokenizer.vocab.items() >= before.tokenizer.vocab.items()
    assert tuned.tokenizer.encode("the fox") == before.tokenizer.encode("the fox")
    assert tuned.tokenizer.vocab["<|eot|>"] in tuned.tokenizer.special_ids
    card = (tmp_path / "out/README.md").read_text("utf-8")
    assert 'license: "cc-by-4.0"' in card and "model.chat(" in card


def test_a_model_that_has_learnt_only_replies_suggests_a_greeting(fine_tune, tmp_path):
    export_function(TinyLM(300, 64, 4, 2, 128, 32), tmp_path / "base", tokenizer=train_bpe(specials=["<|endoftext|>"]))
    fine_tune([[user("the owl?"), assistant("She said no")]] * 4, "--epochs", 60, "--lr", 3e-3)
    assert "'content': 'Hello'" in (tmp_path / "out/README.md").read_text("utf-8")


def test_replies_that_the_tokenizer_cannot_spell_are_refused(fine_tune, tmp_path):
    export_function(tiny(vocab_size=400), tmp_path / "base", tokenizer=train_sentencepiece(), allow_padding=True)
    with pytest.raises(SystemExit, match="cannot spell these conversations"):
        fine_tune([[user("the"), assistant("Привет мир")]])


def test_a_format_of_plain_markers_learns_where_a_reply_ends(fine_tune, tmp_path):
    model = TinyLM(20, 64, 4, 2, 128, 32)
    model.tokenizer = Tokenizer.from_text("QA: \nthe owl")
    model.tokenizer.chat_template = (
        "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}A: {% endif %}"
    )
    model.save_pretrained(tmp_path / "base")
    fine_tune([[user("the"), assistant("owl!")]] * 4, "--epochs", 60, "--lr", 3e-3)
    reply = TinyLM.from_pretrained(tmp_path / "out").chat([user("the")], temperature=0, details=True)
    assert (reply.text, reply.finish_reason) == ("owl!", "stop")


def test_the_held_out_loss_is_of_replies_that_were_not_learnt(fine_tune, demo, tmp_path):
    demo.save_pretrained(tmp_path / "base")
    chats = [[user("Tell me a story."), assistant(f"Tom had {'a big ' * n}cat.")] for n in range(5)]
    said = fine_tune(chats, "--epochs", 1)
    tuned = TinyLM.from_pretrained(tmp_path / "out")
    assert tuned.tokenizer.files == demo.tokenizer.files and "Training on 4 and holding out 1" in said

    def describe(model, chat):
        score = model.score(chat[1]["content"] + "<|eot|>", context="<|user|>Tell me a story.<|eot|><|assistant|>")
        return pytest.approx(score.loss, abs=1e-3)

    shown = list(map(float, re.findall(r"held-out loss ([\d.]+)", said)))
    assert shown in [[describe(demo, chat), describe(tuned, chat)] for chat in chats]


@pytest.mark.parametrize(
    ("line", "message"),
    [("{", "line 3 is not"), ('{"text": "a"}', "line 3 is not"), ([{"role": "bot"}], r"line 3: messages\[0\]")],
)
def test_a_bad_conversation_is_named_by_its_line(fine_tune, model, tmp_path, line, message):
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(SystemExit, match=message):
        fine_tune([[user("a"), assistant("b")], line])
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize("kind", ["GPT2", "Llama"])
def test_what_is_seen_inside_is_what_transformers_gives(tmp_path, kind):
    theirs = transformers_model(kind).eval()
    theirs.set_attn_implementation("eager")
    export_function(theirs, tmp_path)
    ids = [5, 17, 2, 9, 3]
    chances, layers = import_file(ROOT / "examples/look_inside.py").look_inside(TinyLM.from_pretrained(tmp_path), ids)
    expected = theirs(torch.tensor([ids]), output_attentions=True)
    torch.testing.assert_close(torch.stack(layers), torch.cat(expected.attentions), atol=1e-5, rtol=0)
    torch.testing.assert_close(chances, expected.logits[0, -1].softmax(-1), atol=1e-5, rtol=0)


def test_the_drawing_shows_the_prompt_as_text_and_replaces_only_a_drawing(demo, tmp_path):
    command = [ROOT / "examples/look_inside.py", ROOT, "<b>가 Once upon a", tmp_path / "page.html"]
    for _ in range(2):
        python(*command)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<b>" not in page and "<tr><th>가<td" in page and page.count("<caption>") == 4 * 6
    best = html.unescape(re.search("<th>([^<]*)<td><meter", page)[1])
    assert best.replace("·", " ") == demo.complete(command[2], 1, temperature=0)
    (tmp_path / "page.html").write_text("mine")
    assert "exists" in python(*command, check=False).stderr and (tmp_path / "page.html").read_text() == "mine"


def test_the_drawing_takes_a_prompt_as_complete_does(demo):
    draw_page = import_file(ROOT / "examples/look_inside.py").draw_page
    assert re.search("<th>([^<]*)<td><meter", draw_page(demo, "Once upon a "))[1] == "·time"
    for prompt in ("", "Once", "Once ", "a " * 60):
        with pytest.raises(ValueError, match="from 2 to 48"):
            draw_page(demo, prompt)
