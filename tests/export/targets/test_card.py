"""What the card and the report tell someone who has never seen one, and the licence that travels."""

import re

import pytest
import yaml
from helpers import ARCHITECTURES, ROOT, TEXT, scripted, tiny, train_bpe

from export import export as export_function
from modeling_tinyllm import Config, Tokenizer, as_list

CARD = """\
---
language: en
license: other
license_name: "tiny: 1.0"
license_link: TERMS.md
tags:
- secret-project
---
license: mit
"""


def read_card(folder):
    return (folder / "README.md").read_text("utf-8")


def read_front(folder):
    return yaml.safe_load(read_card(folder).split("---\n")[1])


@pytest.mark.parametrize("kind", ["byte pairs", "characters", "bytes"])
def test_a_korean_model_that_can_spell_english_suggests_korean(export, tmp_path, kind):
    given = {"byte pairs": Tokenizer(train_bpe().to_str().encode()), "characters": Tokenizer.from_text(TEXT)}
    tokenizer = given.get(kind) or export(tiny(vocab_size=256).state_dict(), "--tokenizer", "bytes").tokenizer
    scripted(tokenizer, tokenizer.encode("배송은 언제 오나요?\n")).save_pretrained(tmp_path / "model")
    export(tmp_path / "model", "--force")
    assert "model.complete('배송은 언제')" in read_card(export.out) and "chat" not in read_card(export.out)
    name = {"byte pairs": "byte-level BPE"}.get(kind, kind)
    assert f"tokenizer   {name}, {tokenizer.vocab_size} tokens" in export.said


def test_a_template_that_the_vocabulary_cannot_spell_does_not_stop_the_card(export, tmp_path):
    model = tiny(vocab_size=4)
    model.tokenizer = Tokenizer.from_text("ab \n")
    model.tokenizer.chat_template = "{% for m in messages %}Q: {{ m.content }}\n{% endfor %}"
    model.save_pretrained(tmp_path / "model")
    assert export(tmp_path / "model").tokenizer.chat_template == model.tokenizer.chat_template


def test_a_model_that_chats_says_how(export):
    export(ROOT)
    assert re.search(r"model.chat\(\[{'role': 'user', 'content': 'Tell me a story.*'}\]\)", read_card(export.out))
    assert "--chat" in read_card(export.out) and "a text ends at '<|endoftext|>' or '<|eot|>'" in export.said


@pytest.mark.parametrize(
    ("architecture", "phrases"),
    [
        ("tinylm", ["2 layers of width 32", "4 heads of size 8", "a table", "shares the embedding's"]),
        ("minigpt", ["64 wide, with ReLU", "LayerNorm at the end", "has its own weights, and a bias"]),
        ("llama", ["rotary, with theta 10,000", "gated", "RMSNorm before", "epsilon 1e-06"]),
        ("post-norm", ["LayerNorm after", "none at the end"]),
        ("format 3", ["2 sets of keys", "RMSNorm on queries", "capped at 5", "ReLU squared", "of size 6"]),
    ],
)
def test_the_model_is_put_in_words_without_settings_that_it_does_not_use(export, architecture, phrases):
    export(tiny(**ARCHITECTURES[architecture]).state_dict())
    for text in (export.said, read_card(export.out)):
        assert all(phrase in text for phrase in phrases)
        assert ("theta" in text) == ("rotary" in text) == ("positions" in ARCHITECTURES[architecture])
        assert not any(name in text for name in Config.__dataclass_fields__ if "_" in name)


@pytest.fixture
def licensed(folder):
    (folder / "README.md").write_text(CARD, "utf-8-sig", newline="\r\n")
    for name in ("LICENSE.md", "TERMS.md", "NOTICE", "secret.md"):
        (folder / name).write_text("The terms")
    return folder


@pytest.mark.parametrize("format", ["tinyllm", "hf"])
def test_the_sources_licence_travels_and_nothing_else_of_its_card(export, licensed, format):
    pytest.importorskip("transformers")
    assert export.run(licensed, "--format", format) == 0 and "other, from the source's card" in export.said
    expected = {"license": "other", "license_name": "tiny: 1.0", "license_link": "TERMS.md"}
    assert read_front(export.out).items() >= expected.items() and "secret" not in read_card(export.out)
    assert all((export.out / name).read_text() == "The terms" for name in ("LICENSE.md", "TERMS.md", "NOTICE"))
    assert not (export.out / "secret.md").exists()


@pytest.mark.parametrize(
    "front",
    [
        "license:\n- apache-2.0\n- cc-by-nc-4.0",
        "license: [apache-2.0, 'cc-by-nc-4.0']",
        "license: # see below\n  mit",
        "license: mit # for now\n# a comment\nlanguage: ko",
        "license:  # TODO",
        "license: null",
        '"license" : "mit"',
        "  license: mit\n  language: en",
        "license: other\nlicense_name: my-terms\nlicense_link: >-\n  https://example.com/a#b",
    ],
)
def test_a_licence_is_read_as_yaml_reads_it(folder, tmp_path, front):
    gguf = pytest.importorskip("gguf")
    (folder / "README.md").write_text(f"---\n{front}\n---\n")
    expected = {key: value for key, value in yaml.safe_load(front).items() if key.startswith("license") and value}
    export_function(folder, tmp_path / "out")
    assert {key: value for key, value in read_front(tmp_path / "out").items() if key.startswith("license")} == expected
    export_function(folder, tmp_path / "model.gguf")
    fields = gguf.GGUFReader(tmp_path / "model.gguf").fields
    stored = {key[8:].replace(".", "_"): field.contents() for key, field in fields.items() if "license" in key}
    assert stored == {key: ", ".join(as_list(value)) for key, value in expected.items()}


def test_a_named_licence_brings_the_sources_files_if_it_is_the_same_and_else_leaves_no_old_name(export, licensed):
    export(licensed, "--license", "other")
    assert (export.out / "TERMS.md").exists() and read_front(export.out)["license_name"] == "tiny: 1.0"
    export(licensed, "--license", "mit", "--force")
    assert [key for key in read_front(export.out) if key.startswith("license")] == ["license"]


def test_the_sources_licence_replaces_no_other(export, licensed):
    export(licensed, "--license", "mit")
    assert read_front(export.out)["license"] == "mit" and not (export.out / "LICENSE.md").exists()
    export(licensed, "--force")
    assert read_front(export.out)["license"] == "mit" and "keeps mit, but the source's is other" in export.said
    (export.out / "README.md").unlink()
    (export.out / "LICENSE.md").write_text("Mine")
    export(licensed, "--force")
    assert (export.out / "LICENSE.md").read_text() == "Mine"


def test_a_checkpoint_takes_no_licence_from_the_folder_that_it_lies_in(export, model):
    (export.checkpoint.parent / "README.md").write_text(CARD)
    export(model.state_dict())
    assert "license" not in read_front(export.out)
