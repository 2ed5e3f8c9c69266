"""Text ends where the model ends it, wherever its end tokens are recorded."""

import itertools
import json

import pytest
import tokenizers
from helpers import TinyLM, assistant, edit_json, scripted, tiny, train_bpe, train_sentencepiece, user

from export import export as export_function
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


def test_byte_tokens_that_are_flagged_special_are_text():
    vocab = {"<unk>": 0, "b": 1} | {f"<0x{byte:02X}>": 2 + byte for byte in range(256)}
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, [], unk_token="<unk>", byte_fallback=True))
    theirs.decoder = tokenizers.decoders.ByteFallback()
    theirs.add_special_tokens([token for token in vocab if token != "b"])
    tokenizer, ids = Tokenizer(theirs.to_str().encode()), theirs.encode("b€b").ids
    assert scripted(tokenizer, ids).complete("b", 5) == tokenizer.decode(ids, skip_special_tokens=True) == "b€b"


@pytest.mark.parametrize("is_added", [True, False])
def test_a_turns_end_marker_that_is_not_flagged_special(export, tmp_path, is_added):
    template = (
        "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<fin>\n{% endfor %}{{ 'a:' * add_generation_prompt }}"
    )
    if is_added:
        (theirs := train_bpe()).add_tokens(["<fin>"])
        tokenizer = Tokenizer(theirs.to_str().encode())
    else:
        theirs = train_sentencepiece(model_type="bpe", user_defined_symbols=["<fin>"], byte_fallback=True)
        export_function(tiny(vocab_size=len(theirs)), tmp_path / "first", tokenizer=theirs)
        tokenizer = Tokenizer.from_file(tmp_path / "first")
    tokenizer.chat_template = template
    end, x = tokenizer.vocab["<fin>"], tokenizer.vocab["x"]
    model = scripted(tokenizer, [x, end, x], after=len(tokenizer.encode("u:a<fin>\na:")))
    assert model.chat([user("a")]) == "x"
    ids, mask = model.encode_chat([user("a<fin>b"), assistant("x")])
    assert ids.count(end) == 2 and tokenizer.decode(list(itertools.compress(ids, mask))) == "x<fin>"
    model.save_pretrained(tmp_path / "model")
    assert export(tmp_path / "model").complete("u:a<fin>\na:") == "x"


def test_an_added_word_that_opens_a_turn_is_no_end_token():
    (theirs := train_bpe()).add_tokens(["고객"])
    tokenizer = Tokenizer(theirs.to_str().encode())
    tokenizer.chat_template = (
        "{% for m in messages %}{{ '고객' if m.role == 'user' else 'A' }}:{{ m.content }}\n{% endfor %}"
    )
    model = scripted(tokenizer, tokenizer.encode("x 고객님\n고객:"), after=len(tokenizer.encode("고객:a\n")))
    assert model.chat([user("a")]) == "x 고객님"


def test_plain_markers_under_a_tokenizer_that_has_no_newline(tmp_path):
    theirs = train_sentencepiece("Q: A: the fox")
    export_function(tiny(vocab_size=len(theirs)), tmp_path, tokenizer=theirs)
    tokenizer = Tokenizer.from_file(tmp_path)
    tokenizer.chat_template = (
        "{% for m in messages %}{{ 'Q' if m.role == 'user' else 'A' }}: {{ m.content }}\n{% endfor %}"
    )
    model = scripted(tokenizer, theirs.encode("fox\nQ: the"), after=len(theirs.encode("Q: the")))
    assert model.chat([user("the")]) == "fox"


def test_a_models_end_tokens_do_not_pass_to_the_next_one_in_its_folder(ending):
    model = TinyLM.from_pretrained(ending)
    edit_json(ending / "config.json", eos_token_id=1)
    (ending / "generation_config.json").write_text('{"eos_token_id": 1, "top_p": 0.9}')
    model.save_pretrained(ending)
    assert TinyLM.from_pretrained(ending).complete("a", 4) == "xyz"
    assert json.loads((ending / "generation_config.json").read_bytes())["top_p"] == 0.9
