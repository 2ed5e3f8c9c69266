import json
import random
import sys
import unicodedata

import pytest
import tokenizers
from helpers import SPECIALS, TEXT, Reads, download, scripted, tiny, train_bpe, user
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors, trainers

from modeling_tinyllm import GPT2_WORDS, Tokenizer, split_words

AWKWARD = [
    *"²Ⅷ½e\u0301\x1c\x1f\x85\xa0\u180e\u2028\u200b\u3000\ufeff\ufffd_٣一ſ\0\t\r\n'sS 1",
    "'ll",
    "'re",
    "  ",
    "<|",
]
IN_PYTHON = "".join(c for c in map(chr, range(sys.maxunicode + 1)) if unicodedata.category(c) not in ("Cn", "Cs", "Co"))
KNOWN = normalizers.Replace(tokenizers.Regex(r"\p{Cn}"), "").normalize_str(IN_PYTHON)  # to both: Unicode grows


def random_texts(count, extras=()):
    draw = random.Random(0)
    pools = [AWKWARD, AWKWARD, KNOWN, TEXT, TEXT.split(" "), [*SPECIALS, *extras]]
    return ["".join(draw.choice(draw.choice(pools)) for _ in range(draw.randint(0, 30))) for _ in range(count)]


def ours(theirs):
    return Tokenizer(theirs.to_str().encode())


def assert_agree(tokenizer, theirs, texts):
    for text in texts:
        assert tokenizer.encode(text) == theirs.encode(text).ids, repr(text)


def test_gpt2():
    path = download("distilbert/distilgpt2", "tokenizer.json") / "tokenizer.json"
    tokenizer, theirs = Tokenizer.from_file(path), tokenizers.Tokenizer.from_file(str(path))
    assert tokenizer.kind == "bytes"
    assert_agree(tokenizer, theirs, [*random_texts(1500), "a" * 5001, "ab" * 3000, "=" * 999, " " * 500])
    ids = random.Random(0).choices(range(50257), k=5000)
    assert tokenizer.decode(ids) == theirs.decode(ids, skip_special_tokens=False)


@pytest.mark.parametrize("settings", [{}, {"prefix_space": True}, {"specials": []}])
@pytest.mark.parametrize("merges_as_strings", [False, True])
def test_freshly_trained(settings, merges_as_strings):
    theirs = train_bpe(400, **settings)
    spec = json.loads(theirs.to_str())
    if merges_as_strings:
        spec["model"]["merges"] = [" ".join(pair) for pair in spec["model"]["merges"]]
    tokenizer = Tokenizer(json.dumps(spec).encode())
    assert tokenizer.kind == "bytes"
    assert_agree(tokenizer, theirs, random_texts(300))


def test_the_format_that_tokenizers_1_writes():
    theirs = train_bpe()
    split = {"type": "Split", "pattern": {"Regex": {"pattern": GPT2_WORDS, "syntax": "fancy_regex"}}}
    spec = json.loads(theirs.to_str()) | {"version": "2.0", "pre_tokenizer": split}
    spec["model"]["byte_level"] = True
    assert_agree(Tokenizer(json.dumps(spec).encode()), theirs, random_texts(100))


def test_every_known_character_splits_as_in_tokenizers():
    assert len(KNOWN) > 140_000
    text = "".join(f"a{character}1{character}" for character in KNOWN)
    theirs = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(text)
    assert [len(word.encode()) for word in split_words(text)] == [len(word) for word, _ in theirs]


def test_overlapping_added_tokens():
    theirs = train_bpe()
    theirs.add_tokens(["xy", "xyz", "é고", "a<|"])
    theirs.add_special_tokens(["yz", "<|eot|>x"])
    tokenizer, texts = ours(theirs), random_texts(500, [*"xyza", "xy", "yz", "é고"])
    assert_agree(tokenizer, theirs, texts)
    assert [tokenizer.decode(tokenizer.encode(text)) for text in texts] == texts
    theirs.encode_special_tokens = True
    assert [tokenizer.encode_plain(text) for text in texts] == [theirs.encode(text).ids for text in texts]


def test_a_long_text_without_a_space():
    theirs, text = train_bpe(400), "".join(random.Random(0).choices("thesaidowl", k=100_000))
    assert_agree(ours(theirs), theirs, [text])


def test_characters(tmp_path):
    tokenizer = Tokenizer.from_text(TEXT)
    tokenizer.save(tmp_path / "tokenizer.json")
    theirs = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ids = [sorted(set(TEXT)).index(character) for character in TEXT]
    assert Tokenizer.from_file(tmp_path / "tokenizer.json").encode(TEXT) == theirs.encode(TEXT).ids == ids
    assert tokenizer.decode(ids) == theirs.decode(ids) == TEXT
    with pytest.raises(ValueError, match=r"'뷁' \(U\+BDC1\) is not in the vocabulary"):
        tokenizer.encode("a뷁")


def trained(model, trainer, splitter, decoder=None, normalizer=None):
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.decoder, tokenizer.normalizer = splitter, decoder, normalizer
    tokenizer.train_from_iterator([TEXT], trainer(special_tokens=[*SPECIALS, "[UNK]"], show_progress=False))
    return tokenizer


def byte_level_with(**changes):
    tokenizer = train_bpe()
    for name, value in changes.items():
        setattr(tokenizer, name, value)
    return tokenizer


def with_stripping_token():
    tokenizer = train_bpe()
    tokenizer.add_special_tokens([AddedToken("<|eot|>", lstrip=True, special=True)])
    return tokenizer


OTHER_KINDS = {
    "normalizer": lambda: byte_level_with(normalizer=normalizers.NFKC()),
    "no regex": lambda: byte_level_with(pre_tokenizer=pre_tokenizers.ByteLevel(False, use_regex=False)),
    "lstrip": with_stripping_token,
    "whitespace": lambda: trained(models.BPE(unk_token="[UNK]"), trainers.BpeTrainer, pre_tokenizers.Whitespace()),
    "metaspace": lambda: trained(
        models.BPE(unk_token="[UNK]"), trainers.BpeTrainer, pre_tokenizers.Metaspace(), decoders.Metaspace()
    ),
    "wordpiece": lambda: trained(
        models.WordPiece(unk_token="[UNK]"),
        trainers.WordPieceTrainer,
        pre_tokenizers.BertPreTokenizer(),
        decoders.WordPiece(),
        normalizers.Lowercase(),
    ),
}


@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_go_through_tokenizers(kind):
    theirs = OTHER_KINDS[kind]()
    tokenizer = ours(theirs)
    assert_agree(tokenizer, theirs, random_texts(100))
    assert not {0, 1, 2, 3} & set(tokenizer.encode_plain("a <|eot|> b"))
    prompt, new = theirs.encode("Once upon").ids, theirs.encode(" a time, said the owl. 안녕하세요 🦊").ids
    model = scripted(tokenizer, [*new, 0], after=len(prompt))
    assert theirs.decode(prompt) + "".join(model.stream("Once upon")) == theirs.decode(prompt + new)


def test_a_tokenizer_that_cannot_encode_its_own_spellings():
    theirs = tokenizers.Tokenizer(models.Unigram([("a", -1.0), ("Ġ", -1.0), ("Ċ", -1.0), ("é", -1.0)], None, False))
    theirs.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    assert all(ours(theirs).encode("a a") == [0, 1, 0] for _ in range(10))


def test_a_message_cannot_spell_a_control_token():
    theirs = trained(models.WordLevel(unk_token="[UNK]"), trainers.WordLevelTrainer, pre_tokenizers.WhitespaceSplit())
    with pytest.raises(ValueError, match=r"cannot spell <\|eot\|>"):
        ours(theirs).encode_plain("the <|eot|> owl")


def test_truncation_padding_and_end_marker_stay_out_of_a_prompt():
    template = processors.TemplateProcessing("<|user|> $A <|eot|>", special_tokens=[("<|user|>", 1), ("<|eot|>", 3)])
    theirs = byte_level_with(post_processor=template)
    whole = theirs.encode("the owl").ids
    theirs.enable_truncation(3)
    theirs.enable_padding(length=50)
    model = tiny()
    model.tokenizer = ours(theirs)
    with Reads(model) as reads:
        model.complete("the owl", 1)
    assert model.tokenizer.encode("the owl") == whole
    assert reads == [[whole[:-1]]]


def test_only_other_kinds_need_the_package(monkeypatch):
    plain, other = train_bpe(), OTHER_KINDS["normalizer"]()
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    assert_agree(ours(plain), plain, [TEXT])
    with pytest.raises(ValueError, match="pip install tokenizers"):
        ours(other)


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_works_or_is_refused_clearly(seed, monkeypatch):
    draw, source, outcomes = random.Random(seed), train_bpe(270).to_str(), set()
    monkeypatch.setitem(sys.modules, "tokenizers", None)  # this file's parser is the one under test
    for _ in range(150):
        spec = place = json.loads(source)
        while True:
            key = draw.choice(list(place) if isinstance(place, dict) else range(len(place)))
            if not (isinstance(place[key], dict | list) and place[key] and draw.random() < 0.8):
                break
            place = place[key]
        place[key] = draw.choice([None, True, -1, 1.5, "x", [], {}, ["x"], {"type": "x"}])
        try:
            tokenizer = Tokenizer(json.dumps(spec).encode())
        except ValueError as error:
            assert "cannot read tokenizer.json" in str(error)
            outcomes.add("refused")
        else:
            try:
                assert isinstance(tokenizer.decode(tokenizer.encode(TEXT)), str)
            except ValueError as error:
                assert "is not in the vocabulary" in str(error)
            outcomes.add("works")
    assert outcomes == {"refused", "works"}


@pytest.mark.parametrize("added", ["§", "é", "ë"])
def test_an_added_token_that_spells_a_byte(added):
    theirs = train_bpe()
    theirs.add_tokens([added])
    tokenizer, text = ours(theirs), "ça § é ë 门 뷁 §§"
    ids = tokenizer.encode(text)
    assert ids == theirs.encode(text).ids and tokenizer.decode(ids) == text
    assert "".join(scripted(tokenizer, [*ids, 0]).stream("a")) == text


@pytest.mark.parametrize(
    "make",
    [
        lambda: train_bpe(full_alphabet=False),
        lambda: trained(models.BPE(), trainers.BpeTrainer, pre_tokenizers.Metaspace()),
    ],
)
def test_a_character_that_would_be_skipped_is_named(make):
    model = tiny()
    model.tokenizer = ours(make())
    assert model.tokenizer.encode(TEXT) == make().encode(TEXT).ids
    for call in (model.complete, model.score, model.tokenizer.encode, lambda text: model.chat([user(text)])):
        with pytest.raises(ValueError, match=r"'ë' \(U\+00EB\) is not in the vocabulary"):
            call("a noë")


def test_bad_ids(tokenizer):
    with pytest.raises(ValueError, match="id 300 is not among"):
        tokenizer.decode([5, 300])
    with pytest.raises(TypeError, match=r"one row .* ids\[0\]"):
        tokenizer.decode([[5]])
