"""What the formats of other runtimes refuse, and what they leave of the files that are there."""

import os

import pytest
import torch
from helpers import contents, tiny, train_sentencepiece
from shapes import SHAPES, build_shape, train_korean

from export import export
from modeling_tinyllm import as_list

gguf = pytest.importorskip("gguf")
pytest.importorskip("transformers")


def list_names(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", [name for name in SHAPES if not SHAPES[name][3]])
def test_a_model_that_llama_cpp_cannot_compute_is_refused(convert, tmp_path, name):
    with pytest.raises(ValueError, match="no architecture of llama.cpp has (a |the |post-norm).*format='hf'"):
        convert(build_shape(name), "new/m.gguf")
    assert [path.name for path in tmp_path.iterdir()] == ["source of new"]


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("model/m.gguf", {}, "inside the model's own folder"),
        ("model/hf", {"format": "hf"}, "inside the model's own folder"),
        ("model", {"format": "hf"}, "inside the model's own folder"),
        ("other", {"format": "hf"}, "holds a TinyLM"),
        ("other", {"format": "gguf"}, "is a folder"),
        ("other/config.json/m.gguf", {}, "is a file"),
        ("m.gguf", {"format": "hf"}, "names a GGUF file"),
        ("m.gguf", {"onnx": True}, "for a page, use format='hf'"),
        ("m.gguf", {"dtype": "bfloat16"}, "one of float32, float16, q8_0"),
        ("hf", {"format": "hf", "dtype": "q8_0"}, "one of float32, bfloat16, float16"),
        ("hf", {"format": "hf", "transformers": True}, "is for a TinyLM's folder"),
        ("hf", {"format": "mlx"}, "format must be one of"),
    ],
)
def test_a_wrong_place_or_option_is_refused_even_with_force(model, folder, tmp_path, out, options, message):
    model.save_pretrained(tmp_path / "other")
    before = list_names(tmp_path)
    with pytest.raises(ValueError, match=message):
        export(folder, tmp_path / out, force=True, **options)
    assert list_names(tmp_path) == before


@pytest.mark.parametrize(
    "taken", ["m.gguf", "m.Modelfile", "hf/config.json", "hf/chat_template.jinja", "hf/index.html"]
)
def test_nothing_is_replaced_without_force(folder, tmp_path, taken):
    out, options = ("hf", {"format": "hf", "onnx": True}) if "/" in taken else ("m.gguf", {})
    (tmp_path / "hf").mkdir()
    (tmp_path / taken).write_text("mine")
    before = list_names(tmp_path)
    with pytest.raises(ValueError, match="pass force=True"):
        export(folder, tmp_path / out, **options)
    assert list_names(tmp_path) == before and (tmp_path / taken).read_text() == "mine"
    export(folder, tmp_path / out, force=True, **options)
    assert not (tmp_path / taken).exists() or (tmp_path / taken).read_bytes() != b"mine"


def test_a_gguf_file_leaves_its_neighbours_alone(folder, model, tmp_path):
    model.save_pretrained(tmp_path / "other")
    before = contents(tmp_path / "other")
    report = export(folder, tmp_path / "other/weights.bin", format="gguf", license="MIT")
    assert report.files == ["weights.bin", "weights.bin.Modelfile"]
    assert {name: data for name, data in contents(tmp_path / "other").items() if name not in report.files} == before
    assert gguf.GGUFReader(tmp_path / "other/weights.bin").fields["general.license"].contents() == "mit"


def test_a_write_that_fails_leaves_the_old_pair(folder, convert, tmp_path, monkeypatch):
    convert(train_korean(), "m.gguf")
    before, replace = contents(tmp_path), os.replace

    def refuse_the_model(source, target):
        if str(target).endswith(".gguf"):
            raise PermissionError("in use")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refuse_the_model)
    with pytest.raises(PermissionError):
        export(folder, tmp_path / "m.gguf", force=True)
    assert contents(tmp_path) == before and not list(tmp_path.glob(".*"))


def test_a_site_keeps_its_page_and_what_its_owner_wrote(folder, convert, tmp_path):
    site = convert(train_korean(), "site", format="hf", onnx=True).folder
    (site / "README.md").write_text((site / "README.md").read_text("utf-8") + "\nMy own words.\n", "utf-8")
    (site / "CNAME").write_text("mine")
    graph = (site / "onnx/model.onnx").read_bytes()
    export(folder, site, format="hf", force=True)
    card = (site / "README.md").read_text("utf-8")
    assert "My own words." in card and "고객" not in card + (site / "index.html").read_text("utf-8")
    assert (site / "onnx/model.onnx").read_bytes() != graph and (site / "CNAME").read_text() == "mine"
    with pytest.raises(ValueError, match="holds a web page"):
        export(folder, site, force=True)


def test_a_qwen3_with_sentencepiece_is_not_for_ollama(tmp_path):
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 450}
    theirs = train_sentencepiece(remove_extra_whitespaces=False, **settings)
    report = export(build_shape("qwen3", vocab_size=450), tmp_path / "m.gguf", tokenizer=theirs)
    assert "not for Ollama: it reads any Qwen3's tokenizer as byte pairs" in str(report)


def test_a_qwen3_with_another_split_is_not_for_ollama(tokenizer, tmp_path):
    report = export(build_shape("qwen3", tokenizer), tmp_path / "m.gguf")
    assert "not for Ollama: it splits" in str(report) and "FROM" not in (tmp_path / "m.Modelfile").read_text()
    export(build_shape("qwen3", vocab_size=256), tmp_path / "bytes.gguf", tokenizer="bytes")
    assert "FROM" in (tmp_path / "bytes.Modelfile").read_text()


def test_an_end_token_may_be_named_by_its_text(folder, tokenizer, tmp_path):
    report = export(folder, tmp_path / "out", eos_token="\n")
    assert tokenizer.encode("\n")[0] in as_list(report.config.eos_token_id)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}{{ loop.index }}. {{ m.content }}<|eot|>{% endfor %}",
        "{% for m in messages %}{{ m.content | upper }}<|eot|>{% endfor %}",
        "{% for m in messages %}{{ m.content.split('</think>')[-1] }}<|eot|>{% endfor %}",
        '{% for m in messages %}{{ m.content }}\n"""\nFROM other{% endfor %}',
    ],
)
def test_a_chat_format_that_ollama_cannot_have_gets_no_working_modelfile(model, convert, tmp_path, template):
    model.tokenizer.chat_template = template
    assert "not for Ollama" in str(convert(model, "m.gguf"))
    assert all(line.startswith("#") for line in (tmp_path / "m.Modelfile").read_text("utf-8").splitlines())


def test_too_many_end_tokens_are_refused(model, convert):
    model.config = type(model.config)(**vars(model.config) | {"eos_token_id": [10, 11, 12, 13]})
    with pytest.raises(ValueError, match="GGUF holds 3 end tokens"):
        convert(model, "m.gguf")


def test_a_precision_that_spoils_the_model_is_refused(convert):
    model = tiny(final_norm="layernorm")
    with torch.no_grad():
        model.tok.weight[:, 0] += 300 * torch.randn(1)
        model.pos.weight[:, 0] -= model.tok.weight[:, 0].mean()
    convert(model, "exact.gguf")
    with pytest.raises(ValueError, match="would change too much.*leave dtype= out"):
        convert(model, "rough.gguf", dtype="q8_0")
