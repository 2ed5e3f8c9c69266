import io
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TEXT, python, scripted, tiny, user
from reference import Twin, scramble

from modeling_tinyllm import Tokenizer, __version__, main

SCRIPT = ROOT / "modeling_tinyllm.py"


def test_a_story_needs_only_torch_and_safetensors(demo, tmp_path):
    for name in ("numpy", "tokenizers", "transformers", "deeptool"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
    result = python(SCRIPT, "Once upon a time", "--seed", 1, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)})
    assert result.stdout == f"Once upon a time{demo.complete('Once upon a time', seed=1)}\n"
    assert len(result.stdout.split()) > 30 and "a second]" in result.stderr


def test_the_file_copied_alone_next_to_a_checkpoint(model, tmp_path):
    torch.save({"model": scramble(Twin()).state_dict()}, tmp_path / "best.pt")
    model.tokenizer.save(tmp_path / "tokenizer.json")
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    options = ["Once", "--n-head", 4, "--seed", 1, "--trust-checkpoint"]
    assert python(shutil.copy(SCRIPT, tmp_path), *options).stdout == f"Once{model.complete('Once', seed=1)}\n"


def test_the_current_folder_is_the_second_choice(folder, tmp_path):
    output = python(shutil.copy(SCRIPT, tmp_path), "--info", cwd=folder).stdout
    facts = dict(line.split(None, 1) for line in output.splitlines())
    assert facts["n_head"] == "4" and facts["parameters"] == f"{sum(p.numel() for p in Twin().parameters()):,}"
    assert facts["tokenizer"] == "byte-level BPE, 300 tokens" and facts["modeling_tinyllm.py"] == __version__
    assert "rope_theta" not in facts and "None" not in facts.values()


def test_a_piped_prompt_in_a_locale_that_is_not_utf8(tmp_path):
    model = tiny()
    model.tokenizer = Tokenizer.from_text(TEXT)
    model.save_pretrained(tmp_path)
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = python(SCRIPT, "--model", tmp_path, "--seed", 1, input="\ufeff고객:\r\n안녕\r\n".encode(), env=env)
    assert result.stdout == "고객:\n안녕" + model.complete("고객:\n안녕", seed=1) + "\n"


def test_chat_keeps_its_history(demo):
    history = []
    for line in ("Tell me a story about Tom.", "Go on."):
        history.append({"role": "user", "content": line})
        history.append({"role": "assistant", "content": demo.chat(history, 20, seed=1)})
    output = python(SCRIPT, "--chat", "-n", 20, "--seed", 1, input=b"Tell me a story about Tom.\n\nGo on.\n").stdout
    assert output == f"{history[1]['content']}\n{history[3]['content']}\n"


def test_a_newline_as_a_stop_string(tokenizer, tmp_path, capsys):
    scripted(tokenizer, tokenizer.encode("the owl\nthe fox")).save_pretrained(tmp_path)
    assert main(["a", "--model", str(tmp_path), "--stop", r"\n"]) == 0
    assert capsys.readouterr().out == "athe owl\n"


def test_score_of_a_file_as_windows_saves_it(model, folder, capsys):
    (folder / "text.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    assert main(["--model", str(folder), "--score", str(folder / "text.txt")]) == 0
    assert f"loss {model.score(TEXT).loss:.4f}" in capsys.readouterr().out


PROMPTS = ["Once upon a time", 'She said, "고객\u2028\\n', "  Tom had a ", "Once upon a time"]


def read_records(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.split("\n")[:-1]]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
@pytest.mark.parametrize(("gap", "end"), [("\n", ""), ("\n\n \t\n", "\n\n")])
def test_a_file_of_prompts_as_people_save_it(demo, tmp_path, capsys, encoding, newline, gap, end):
    (tmp_path / "질문.txt").write_text(end + gap.join(PROMPTS) + end, encoding, newline=newline)
    assert main(["--prompts", str(tmp_path / "질문.txt"), "-n", "9", "--seed", "1", "--stop", "."]) == 0
    expected = demo.complete(PROMPTS, 9, seed=1, stop=".", details=True)
    assert read_records(capsys) == [{"prompt": p, **vars(c)} for p, c in zip(PROMPTS, expected, strict=True)]


def test_piped_prompts_as_messages(demo):
    lines = ["Tell me a story about Tom.", "Tell me a story about Lily."]
    piped = ("\ufeff" + "\r\n\r\n".join(lines)).encode()
    output = python(SCRIPT, "--prompts", "-", "--chat", "-n", 12, "--temperature", 0, input=piped).stdout
    replies = [(line, demo.chat([user(line)], 12, temperature=0)) for line in lines]
    assert [(record["prompt"], record["text"]) for record in map(json.loads, output.splitlines())] == replies


def test_many_prompts_come_in_order_and_as_they_are_done(model, folder, monkeypatch):
    prompts = [TEXT[n % 60 : n % 60 + 1 + n % 7] + "." for n in range(150)]
    (folder / "prompts.txt").write_text("\n".join(prompts), "utf-8")
    monkeypatch.setattr("time.monotonic", itertools.count().__next__)
    monkeypatch.setattr("sys.stdout", both := io.StringIO())
    monkeypatch.setattr("sys.stderr", both)
    assert (
        main(["--model", str(folder), "--prompts", str(folder / "prompts.txt"), "-n", "5", "--temperature", "0"]) == 0
    )
    lines = both.getvalue().split("\n")
    texts = [json.loads(line)["text"] for line in lines if line.startswith("{")]
    assert texts == [model.complete(prompt, 5, temperature=0) for prompt in prompts]
    assert lines.index("[128 of 150 prompts]") > [line[:1] for line in lines].index("{")


def test_a_bad_prompt_is_named_by_its_line_before_any_is_written(tmp_path, capsys):
    model = tiny()
    model.tokenizer = Tokenizer.from_text("abc")
    model.save_pretrained(tmp_path)
    command = ["--model", str(tmp_path), "--prompts", str(tmp_path / "prompts.txt")]
    for content, encoding, message in [
        ("a\n\nb\naéc\n", "utf-8", "line 4: 'é' (U+00E9) is not in the vocabulary"),
        ("\n \n", "utf-8-sig", "holds no prompt"),
        ("abc", "utf-16", "is not UTF-8 text"),
    ]:
        (tmp_path / "prompts.txt").write_text(content, encoding)
        assert main(command) == 1
        out, error = capsys.readouterr()
        assert not out and message in error
    (tmp_path / "prompts.txt").write_text("a\n" + "b" * 20)
    assert main(command) == 0 and "line 2: the model sees only the last 16 of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["a", "--model", "nowhere"], "found no model in nowhere"),
        (["a", "--temperature", "-1"], "temperature must be"),
        (["a", "--n-head", "2"], "2 from you, but 4 from config.json"),
        ([""], "is empty"),
        (["--prompts", "a.txt", "--score", "b.txt"], "take no prompts"),
        (["--score", ""], "is a folder"),
        (["--score", "missing.txt"], "missing.txt does not exist"),
        (["--score", str(ROOT / "model.safetensors")], "is not UTF-8 text"),
    ],
)
def test_an_error_is_one_line(folder, capsys, options, message):
    assert main(["--model", str(folder), *options]) == 1
    out, error = capsys.readouterr()
    assert not out and error.count("\n") == 1 and message in error


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize(("ending", "code"), [("interrupt", 130), ("closed pipe", 141)])
def test_quiet_endings(tmp_path, ending, code):
    model = tiny()
    model.tokenizer = Tokenizer.from_text("abc")
    model.save_pretrained(tmp_path)
    with subprocess.Popen(
        [sys.executable, SCRIPT, "a", "--model", tmp_path, "-n", "1000000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert len(process.stdout.read(5)) == 5
        process.send_signal(signal.SIGINT) if ending == "interrupt" else process.stdout.close()
        assert process.wait(60) == code
        assert not process.stderr.read().strip()
