import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TEXT, python, scripted, tiny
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
    assert facts["tokenizer"] == "bytes, 300 tokens" and facts["modeling_tinyllm.py"] == __version__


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["a", "--model", "nowhere"], "found no model in nowhere"),
        (["a", "--temperature", "-1"], "temperature must be"),
        (["a", "--n-head", "2"], "2 from you, but 4 from config.json"),
        ([""], "is empty"),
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
