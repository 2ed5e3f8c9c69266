"""Nothing wrong, nothing lost."""

import re

import pytest
import safetensors.torch
import torch
import yaml
from helpers import assert_same_logits, contents, edit_json, peak_growth, tiny
from reference import Twin, scramble

from export import export as export_function
from modeling_tinyllm import TinyLM, Tokenizer


def test_a_head_that_differs_is_kept(export):
    twin = scramble(Twin())
    twin.head.weight = torch.nn.Parameter(twin.tok.weight.detach().clone())
    twin.head.weight.data[7, 3] += 1e-3
    assert_same_logits(export(twin.state_dict(), "--n-head", 4), twin)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [(torch.nan, "float32", "holds NaN"), (-torch.inf, "float32", "holds NaN"), (7e4, "float16", "reaches 70000")],
)
def test_numbers_that_cannot_be_stored(export, model, value, dtype, message):
    model.pos.weight.data[3, 3] = value
    assert f"pos.weight {message}" in export.refusal(model.state_dict(), "--dtype", dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(export, any_model, dtype):
    exported = export(any_model.state_dict(), "--dtype", dtype)
    assert_same_logits(exported, any_model.to(getattr(torch, dtype)).float())
    stored = safetensors.torch.load_file(export.out / "model.safetensors")
    assert {tensor.dtype for tensor in stored.values()} == {getattr(torch, dtype)} and "rounding" in export.said


def test_conflicts(export, model):
    assert "2 from you, but 4 from" in export.refusal(model.state_dict(), "--n-head", 2)
    assert "'relu' from you, but 'gelu'" in export.refusal(model.state_dict(), "--activation", "relu")
    assert "--activation" in export.refusal(dict(tiny(final_norm="layernorm").state_dict()), "--n-head", 4)
    assert "n_head must be an integer of at least 1, not 0" in export.refusal(Twin().state_dict(), "--n-head", 0)


def test_the_tokenizer_must_fit(export, tokenizer, tmp_path):
    tokenizer.save(tmp_path / "tokenizer.json")
    assert "300 tokens and the embedding 299" in export.refusal(tiny(vocab_size=299).state_dict(), "--allow-padding")
    assert "300 tokens and the embedding 429" in export.refusal(tiny(vocab_size=429).state_dict())
    assert export(tiny(vocab_size=429).state_dict(), "--allow-padding").tokenizer.vocab_size == 300


def test_end_token(export, model, tmp_path):
    model.tokenizer.save(tmp_path / "tokenizer.json")
    assert "'END' is not a token" in export.refusal(model.state_dict(), "--eos-token", "END")
    assert export(model.state_dict(), "--eos-token", "!").config.eos_token_id == model.tokenizer.vocab["!"]


def test_replacing_needs_force_and_spares_the_rest(export, model):
    export(model.state_dict())
    (export.out / "README.md").write_text("mine")
    (export.out / "notes.txt").write_text("mine too")
    before = contents(export.out)
    assert "--force" in export.refusal(tiny(1).state_dict())
    assert contents(export.out) == before
    assert_same_logits(export(tiny(1).state_dict(), "--force"), tiny(1))
    assert {name for name, data in contents(export.out).items() if data != before[name]} <= {
        "model.safetensors",
        "config.json",
    }


def test_the_checkpoint_is_never_replaced(export, folder):
    before, export.out = contents(folder), folder
    for checkpoint in (folder, folder / "model.safetensors"):
        assert "is the checkpoint itself" in export.refusal(checkpoint, "--force", "--dtype", "float16")
    assert contents(folder) == before


@pytest.mark.parametrize("fault", ["weights", "head count"])
def test_a_folder_that_fails_the_check_never_appears(export, model, monkeypatch, fault):
    def faulty(tensors, path, metadata, honest=safetensors.torch.save_file):
        if fault == "weights":
            tensors["pos.weight"] = tensors["pos.weight"].roll(1, 0)
        else:
            edit_json(path.with_name("config.json"), n_head=2)
        honest(tensors, path, metadata)

    monkeypatch.setattr(safetensors.torch, "save_file", faulty)
    assert "differs from the checkpoint" in export.refusal(model.state_dict())


@pytest.mark.parametrize(("size", "message"), [(0, "is empty"), (999, "is cut short")])
def test_a_damaged_checkpoint(export, model, size, message):
    torch.save(model.state_dict(), export.checkpoint)
    export.checkpoint.write_bytes(export.checkpoint.read_bytes()[:size])
    assert message in export.refusal(export.checkpoint)


@pytest.mark.parametrize("vocabulary", ["words", "`\"'\\\n", "고객: ", None])
def test_the_cards_example_runs_and_nothing_leaks(export, tokenizer, tmp_path, monkeypatch, capsys, vocabulary):
    tokenizer = tokenizer if vocabulary == "words" else vocabulary and Tokenizer.from_text(vocabulary)
    if tokenizer:
        tokenizer.save(tmp_path / "tokenizer.json")
    state = tiny(vocab_size=tokenizer.vocab_size if tokenizer else 9).state_dict()
    export({"model": state, "hparams": {"data": "/home/private", "lr": 0.0123}}, "--license", "Apache-2.0")
    card = (export.out / "README.md").read_text("utf-8")
    assert yaml.safe_load(card.split("---\n")[1])["license"] == "apache-2.0"
    assert not re.search(f"private|0123|{re.escape(tmp_path.name)}", card + (export.out / "config.json").read_text())
    assert ("token ids" in export.said) == ("token ids" in card) == (vocabulary is None)
    monkeypatch.chdir(export.out)
    exec(re.search(r"```python\n(.*?)\n```", card, re.S)[1])
    assert len(capsys.readouterr().out) > 1


@pytest.mark.parametrize(("given", "message"), [("mit\nextra: 1", "does not know"), ("apache2", "try apache-2.0")])
def test_a_licence_is_one_that_the_hub_knows(export, model, given, message):
    assert message in export.refusal(model.state_dict(), "--license", given)


def test_optimizer_state_stays_on_disk(tmp_path):
    state = TinyLM().state_dict()
    moments = {n: {"exp_avg": tensor.clone(), "exp_avg_sq": tensor.clone()} for n, tensor in enumerate(state.values())}
    torch.save({"model": state, "optim": {"state": moments}}, tmp_path / "run.pt")
    growth = peak_growth("from export import export", "export(*sys.argv[1:])", tmp_path / "run.pt", tmp_path / "out")
    assert growth < 2.5 * (tmp_path / "out/model.safetensors").stat().st_size


def test_the_report_claims_only_what_was_checked(export):
    export(Twin().state_dict(), "--n-head", 4)
    assert "logits are identical" not in export.said and "not compared with your model's own forward" in export.said
    assert "gelu, assumed from the harness layout" in export.said and "each tensor's role" in export.said


def test_force_refreshes_the_card_and_keeps_what_a_person_wrote(export, model):
    export(model.state_dict(), "--license", "mit")
    card = export.out / "README.md"
    card.write_text(card.read_text().replace("tags:", "language: ko\ntags:") + "\n## Data\nMy own stories.\n")
    bigger = export(tiny(n_layer=3).state_dict(), "--force", "--license", "apache-2.0")
    text = card.read_text()
    assert f"of {sum(p.numel() for p in bigger.parameters()):,} parameters" in text and "with 3 layers" in text
    assert text.endswith("## Data\nMy own stories.\n") and text.count("# A TinyLM") == 1
    assert yaml.safe_load(text.split("---\n")[1]).items() >= {"license": "apache-2.0", "language": "ko"}.items()
    export(model.state_dict(), "--force")
    assert "apache-2.0" in card.read_text()


def test_a_passage_that_its_owner_has_edited_is_theirs(export, model):
    export(model.state_dict())
    card = export.out / "README.md"
    text = card.read_text().replace("A GPT with", "My GPT has").replace("parameters\n", "parameters, by me\n")
    card.write_text(text, "utf-8-sig", newline="\r\n")
    bigger = export(tiny(n_layer=3).state_dict(), "--force")
    text = card.read_text()
    assert f"of {sum(p.numel() for p in bigger.parameters()):,} parameters, by me\n" in text
    assert "My GPT has 2 layers" in text and "3 layers" not in text
    assert "as you edited them, so check them: shape" in export.said


def test_a_formatter_makes_no_passage_the_owners(export, model):
    export_function(model, export.out, no_tokenizer=True)
    card = export.out / "README.md"
    card.write_text(card.read_text().replace("-->\n", "-->\n\n").replace("attention heads", "attention\nheads"))
    export(tiny(n_layer=3).state_dict(), "--force")
    assert "3 layers" in card.read_text() and "As exported" not in card.read_text()


def test_what_is_written_under_an_empty_passage_keeps_its_line(export, model):
    export(model.state_dict())
    card = export.out / "README.md"
    card.write_text(re.sub(r"(proof 0 .*\n)", r"\1## Training", card.read_text()))
    export_function(model, export.out, force=True)
    assert "trained model's.\n\n## Training\n" in card.read_text()


UNMARKED_CARD = """\
---
pipeline_tag: text-generation
tags: [tinyllm]
---
# A TinyLM of 27,232 parameters

Mine, above.

A GPT with 2 layers of width 32, 4 attention heads, a vocabulary of 300 tokens and a window of 16. As exported, its \
logits were within 1.4e-06 of the trained model's. Mine, after.

After `pip install torch "safetensors[torch]"`, run this in the model's folder:

```python
from modeling_tinyllm import TinyLM

model = TinyLM.from_pretrained(".")
print(model.complete('My own prompt'))
```

`python modeling_tinyllm.py --help` lists the command line's options.
"""


@pytest.mark.parametrize("is_the_same_model", [True, False])
def test_a_card_without_markers_is_refreshed_and_keeps_what_its_owner_wrote(export, model, is_the_same_model):
    model.save_pretrained(export.out)
    (export.out / "README.md").write_text(UNMARKED_CARD)
    export(
        export.out if is_the_same_model else tiny(n_layer=3).state_dict(),
        "--force",
        "--transformers",
        "--tokenizer",
        export.out,
    )
    text = (export.out / "README.md").read_text()
    assert all(own in text for own in ("Mine, above.", "Mine, after.", "My own prompt", "trust_remote_code"))
    assert ("within 1.4e-06" in text) == ("with 2 layers" in text) == is_the_same_model


def test_an_unmarked_example_that_the_new_model_cannot_spell_is_replaced(export):
    export.out.mkdir()
    (export.out / "README.md").write_text(UNMARKED_CARD)
    export(tiny(vocab_size=2).state_dict(), "--force", "--tokenizer", "가나")
    assert re.search(r"model.complete\('[가나]+'\)", (export.out / "README.md").read_text("utf-8"))


def test_the_cards_install_line_brings_numpy(export, model):
    export(model.state_dict())
    assert 'pip install torch "safetensors[torch]"' in (export.out / "README.md").read_text()


def test_of_two_exports_at_once_only_one_succeeds(export, model, monkeypatch):
    def overtaken(*args, honest=safetensors.torch.save_file):
        monkeypatch.undo()
        tiny(1).save_pretrained(export.out)
        honest(*args)

    export.out.mkdir()
    monkeypatch.setattr(safetensors.torch, "save_file", overtaken)
    assert "--force" in export.refusal(model.state_dict())
    assert_same_logits(TinyLM.from_pretrained(export.out), tiny(1))
