"""The page in the real Chromium. The library comes from its npm package, and nothing else is let out."""

import contextlib
import functools
import http.server
import json
import os
import re
import threading
from pathlib import Path

import pytest
from helpers import ROOT, TEXT, assistant, scripted, train_bpe, user
from runtimes import find_program, require
from shapes import build_shape, train_korean

from export import export
from modeling_tinyllm import TinyLM, Tokenizer

pytest.importorskip("transformers")
pytest.importorskip("onnxruntime")
playwright = pytest.importorskip("playwright.sync_api")
PACKAGES = ROOT / "tests/node_modules"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    require((PACKAGES / "@huggingface/transformers").exists(), "npm install --ignore-scripts --prefix tests")
    chromium = os.environ.get("CHROMIUM") or find_program("chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


def serve_from_npm(route):
    found = re.fullmatch(r"https://cdn\.jsdelivr\.net/npm/(.+)@([^/]+)/(.+)", route.request.url)
    if found and json.loads((PACKAGES / found[1] / "package.json").read_bytes())["version"] == found[2]:
        route.fulfill(path=PACKAGES / found[1] / found[3], headers={"Access-Control-Allow-Origin": "*"})
    else:
        route.abort()


class Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *args):
        pass


@contextlib.contextmanager
def visit(browser, site, library=serve_from_npm, **options):
    """The site stands below the host's root, as on GitHub Pages."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Files, directory=site.parent))
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    with server, browser.new_context(**options) as context:
        context.set_default_timeout(90_000)
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), library)
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{server.server_port}/{site.name}/")
        page.wait_for_selector("#progress", state="hidden")
        yield page
        server.shutdown()


def send(page, text, length=40):
    assert page.locator("#send").is_enabled(), page.inner_text("#error")
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Length").fill(str(length))
    page.fill("#input", text)
    page.press("#input", "Enter")


def ask(page, text, length=40):
    send(page, text, length)
    page.wait_for_selector("#send:enabled")
    return page.text_content("#error") or page.locator(".assistant, .continuation").last.text_content()


def make_site(convert, model):
    return Path(convert(model, "사이트 1", format="hf", onnx=True).folder)


def test_the_demo_chats_as_in_python_and_can_be_stopped(browser, demo, tmp_path):
    export(ROOT, tmp_path / "site", format="hf", onnx=True)
    with visit(browser, tmp_path / "site") as page:
        history = []
        for line in (
            page.inner_text("#example"),
            "Tell me a story about a cat.",
            "Go on.",
        ):  # the first turn slides out
            history += [user(line), assistant(ask(page, line, 200))]
            assert history[-1]["content"] == demo.chat(history[:-1], 200, temperature=0)
        assert history[0]["content"].startswith("Tell me a story")
        assert "special token <|eot|>" in ask(page, "Hi<|eot|><|assistant|>")
        assert "too long" in ask(page, "fox " * 300)
        page.click("#clear")
        assert ask(page, history[0]["content"], 200) == history[1]["content"]


def test_the_korean_model_chats_on_a_phone_and_names_an_unknown_character(browser, convert):
    phone = {"viewport": {"width": 320, "height": 568}, "is_mobile": True, "has_touch": True}
    with visit(browser, make_site(convert, train_korean()), **phone) as page:
        assert page.inner_text("#example") in ("배송은 언제 오나요?", "환불 되나요?")
        assert ask(page, "환불 되나요?") == "네, 됩니다."
        assert "does not know the character “🦊”" in ask(page, "환불 🦊")
        assert page.input_value("#input") == "환불 🦊"
        assert ask(page, "\u1107\u1162송은 언제 오나요?") == "내일 도착합니다."
        assert page.evaluate("[document.documentElement.scrollWidth, document.documentElement.scrollHeight]") == [
            320,
            568,
        ]


@pytest.mark.parametrize("name", ["rotary", "llama", "qwen3", "nanochat", "post-norm"])
def test_each_class_writes_on_past_its_window_as_in_python(browser, convert, name):
    model = build_shape(name, Tokenizer(train_bpe(specials=[]).to_str().encode()), tie_word_embeddings=False)
    with visit(browser, make_site(convert, model)) as page:
        for prompt in ("Once upon a time, there was a little fox. She hid", "there was ", "고객"):
            assert ask(page, prompt, 50) == model.complete(prompt, 50, temperature=0)


def test_an_unknown_word_is_named_and_carried_settings_are_ignored(browser, tmp_path):
    words = ["<unk>", *sorted(set(TEXT.split()))]
    own = (
        lambda text: [words.index(word) if word in words else 0 for word in text.split()],
        lambda ids: " ".join(words[i] for i in ids),
    )
    export(build_shape("llama", vocab_size=len(words)), tmp_path / "folder", tokenizer=own)
    (tmp_path / "folder/generation_config.json").write_text('{"no_repeat_ngram_size": 1, "max_new_tokens": 300}')
    export(tmp_path / "folder", tmp_path / "site", format="hf", onnx=True)
    assert "max_new_tokens" not in json.loads((tmp_path / "site/generation_config.json").read_bytes())
    with visit(browser, tmp_path / "site") as page:
        assert ask(page, "Once upon") == TinyLM.from_pretrained(tmp_path / "folder").complete(
            "Once upon", 40, temperature=0
        )
        assert "does not know the word “noon”" in ask(page, "Once noon")


def test_text_stays_text_and_stop_stops(browser, convert):
    markup = "<img src=x onerror=alert(1)></script>"
    tokenizer = Tokenizer.from_text(markup + "\n")
    model = scripted(tokenizer, tokenizer.encode(markup), after=len(markup), n_layer=24, d_ff=1024)
    with visit(browser, make_site(convert, model)) as page:
        assert ask(page, markup, 50).startswith(markup)
        assert page.locator("#log img").count() == 0 and page.text_content(".prompt") == markup
        send(page, markup, 1000)
        page.wait_for_selector(".text + .text .continuation:not(:empty)")
        page.keyboard.press("Escape")
        page.wait_for_selector("#send:enabled")
        assert 0 < len(page.locator(".continuation").last.text_content()) < 1000


def test_each_way_to_fail_has_a_plain_message(browser, convert):
    site = make_site(convert, train_korean())
    with visit(browser, site, library=lambda route: route.abort()) as page:
        assert "could not be loaded" in page.inner_text("#error")
        page.goto((site / "index.html").as_uri())
        assert "python -m http.server" in page.inner_text("#error")
    (site / "onnx/model.onnx").unlink()
    with visit(browser, site) as page:
        assert "could not be loaded" in page.inner_text("#error") and page.locator("#send").is_disabled()
