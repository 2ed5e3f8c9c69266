"""The wheel, the examples and the README."""

import json
import os
import re
import shutil
import zipfile

import pytest
import torch
from helpers import ROOT, TEXT, assert_same_logits, assistant, import_file, python, user

from modeling_tinyllm import TinyLM

STORIES = "<|endoftext|>\n".join([TEXT] * 20)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with the wheel installed in it."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "tests")
    )
    python("-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", source, "-w", tmp_path)
    wheel, site = next(tmp_path.glob("*.whl")), tmp_path / "site"
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if ".dist-info" not in name}
    assert tops == {"modeling_tinyllm.py", "onnx_tinyllm.py", "tinyllm_export"}
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    return site


def test_the_installed_wheel_exports_and_writes(model, site, tmp_path):
    def installed(*args, cwd=tmp_path):
        return python(*args, cwd=cwd, env={"PYTHONPATH": str(site)}).stdout

    torch.save(model.state_dict(), tmp_path / "run.pt")
    model.tokenizer.save(tmp_path / "tokenizer.json")
    installed(site / "bin/tinyllm-export", "run.pt", "out", "--transformers", "--onnx")
    text = installed(site / "bin/tinyllm", "Once", "--seed", 1, cwd=tmp_path / "out")
    assert text == f"Once{model.complete('Once', seed=1)}\n"
    installed(site / "bin/tinyllm-export", "out", "site", "--format", "hf", "--onnx")
    installed(site / "bin/tinyllm-export", "out", "out.gguf")
    assert (tmp_path / "site/index.html").exists() and (tmp_path / "out.Modelfile").exists()
    assert installed("-c", "import modeling_tinyllm as m; print(m.__file__)").startswith(str(site))


def test_a_model_in_the_videos_style_is_exported_by_one_line_and_writes(site, tmp_path):
    code = """
import sys, torch
from reference import Video
from tinyllm_export import export
text = "the quick brown fox jumps over the lazy dog. " * 9
chars = sorted(set(text))
windows, model = torch.tensor([chars.index(c) for c in text]).unfold(0, 17, 1)[:45], Video(len(chars), "width")
optimizer = torch.optim.Adam(model.parameters(), 0.01)
for _ in range(60):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).backward()
    optimizer.step()
assert export(model, "my-model", tokenizer=chars).proved
"""
    shutil.copy(ROOT / "tests/support/reference.py", tmp_path)
    python("-c", code, cwd=tmp_path, env={"PYTHONPATH": str(site)})
    written = python("my-model/modeling_tinyllm.py", "the quick", "-n", 21, "--temperature", 0, cwd=tmp_path).stdout
    assert written == "the quick brown fox jumps over\n"


def example(name, tmp_path, *options, text=STORIES):
    (tmp_path / "text.txt").write_text(text, "utf-8-sig", newline="\r\n")
    arguments = [ROOT / "examples" / name, tmp_path / "text.txt", tmp_path / "run", *options]
    output = python(*arguments, env={"PYTHONPATH": str(ROOT)}).stdout
    losses = [float(loss) for loss in re.findall(r"(?:train_loss=|: loss )([\d.]+)", output)]
    assert losses[-1] < losses[0] - 0.5
    return output


@pytest.mark.parametrize("name", ["train.py", "demo_recipe.py"])
def test_train_examples(export, tmp_path, name):
    pytest.importorskip("deeptool")
    example(name, tmp_path, "--steps", 30, "--d-model", 24, "--n-layer", 1, "--block-size", 32, "--lr", 0.01)
    model = export(tmp_path / "run/checkpoint.pt")
    assert model.config.n_head == 6
    assert model.tokenizer.encode("<|endoftext|><|user|><|assistant|><|eot|>") == [0, 1, 2, 3]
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
    finally:
        page.close()


def test_readme_examples(demo, tmp_path, monkeypatch, capsys):
    demo.save_pretrained(tmp_path)
    demo.save_pretrained(tmp_path / "my-model")
    torch.save({"model": demo.state_dict()}, tmp_path / "checkpoint.pt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)
    assert examples
    for code in examples:
        exec(code, {})
        assert capsys.readouterr().out.strip()


def test_the_demo_model_is_small_and_knows_english(demo):
    assert os.path.getsize(ROOT / "model.safetensors") <= 5_000_000
    story = "<|endoftext|>Once upon a time, there was a little girl named Lily. She liked to play in the park."
    assert demo.score(story).bits_per_char < 0.6
