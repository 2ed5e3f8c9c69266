"""Text ends where the model ends it, wherever its end tokens are recorded."""

import json

import pytest
from helpers import TinyLM, edit_json, scripted, train_bpe

from modeling_tinyllm import Tokenizer


@pytest.fixture
def ending(tmp_path):
    """A folder whose model writes "xy", then the unusual end token 1, and then more."""
    tokenizer = Tokenizer(train_bpe(specials=["<start>", "<done>"]).to_str().encode())
    scripted(tokenizer, [*tokenizer.encode("xy"), 1, *tokenizer.encode("z")]).save_pretrained(tmp_path / "model")
    assert TinyLM.from_pretrained(tmp_path / "model").complete("a", 4) == "xyz"
    return tmp_path / "model"


RECORDS = {
    "a list for the original file": ("config.json", {"eos_token_id": [0, 1], "format_version": ..., "model_type": ...}),
    "a list": ("config.json", {"eos_token_id": [0, 1], "format_version": 2}),
    "generation_config": ("generation_config.json", {"eos_token_id": [0, 1]}),
    "tokenizer_config": ("tokenizer_config.json", {"eos_token": "<done>"}),
    "an added token": ("tokenizer_config.json", {"eos_token": {"content": "<done>"}}),
}


@pytest.mark.parametrize("record", RECORDS)
def test_end_tokens_are_found_and_travel(export, ending, tmp_path, record):
    name, keys = RECORDS[record]
    if not (ending / name).exists():
        (ending / name).write_text("{}")
    edit_json(ending / name, **keys)
    model = TinyLM.from_pretrained(ending)
    model.save_pretrained(tmp_path / "again")
    for loaded in (model, TinyLM.from_pretrained(tmp_path / "again"), export(ending)):
        assert loaded.complete("a") == "xy"


def test_a_list_of_end_tokens_needs_format_2(ending):
    edit_json(ending / "config.json", eos_token_id=[0, 1])
    TinyLM.from_pretrained(ending).save_pretrained(ending)
    assert json.loads((ending / "config.json").read_bytes())["format_version"] == 2


def test_a_tokenizer_that_is_copied_in_later(ending):
    train_bpe(specials=["<s>", "</s>"]).save(str(ending / "tokenizer.json"))
    assert TinyLM.from_pretrained(ending).complete("a") == "xy"


def test_a_special_token_as_a_stop_string(ending):
    model = TinyLM.from_pretrained(ending)
    assert model.complete("a", stop="<done>") == model.complete("a", stop=["q", "<done>"]) == "xy"
    with pytest.raises(ValueError, match="can never match: pass the special token <done> alone"):
        model.complete("a", stop="y<done>")
