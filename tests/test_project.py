"""The wheel, the README and the demo model."""

import os
import re
import shlex
import shutil
import zipfile

import pytest
import torch
from helpers import ROOT, python

README = (ROOT / "README.md").read_text("utf-8")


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


def test_readme_examples(demo, tmp_path, monkeypatch, capsys):
    demo.save_pretrained(tmp_path)
    demo.save_pretrained(tmp_path / "my-model")
    torch.save({"model": demo.state_dict()}, tmp_path / "checkpoint.pt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", README, re.S)
    assert examples
    for code in examples:
        exec(code, {})
        assert capsys.readouterr().out.strip()


def test_the_demo_model_is_small_and_knows_english(demo):
    assert os.path.getsize(ROOT / "model.safetensors") <= 5_000_000
    story = "<|endoftext|>Once upon a time, there was a little girl named Lily. She liked to play in the park."
    assert demo.score(story).bits_per_char < 0.6


def test_the_readme_shows_what_its_first_command_prints():
    command, story = re.search(r"pip install \. && python (.*)\n```\n\n```text\n([^`]*)", README).groups()
    assert python(*shlex.split(command)).stdout == story


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_each_link_leads_somewhere(page):
    for name, _, anchor in re.findall(r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text("utf-8")):
        assert (target := page.parent / name if name else page).exists()
        headings = re.findall("^#+ (.*)", target.read_text("utf-8"), re.M)
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
