"""An author's own tokenizer is taken by what it does, or refused with the first text that differs."""

import random
import re

import pytest
import tokenizers
import torch
from helpers import scripted, tiny, train_bpe
from home_made import (
    CORPUS,
    GPT2,
    GPT4,
    AlwaysEnds,
    Batched,
    BytePairs,
    CharacterPairs,
    Characters,
    LongestMatch,
    WithEnds,
    Words,
)

from export import export
from export.tokenizers.guesses import WORD_SPLITS, word_ends
from modeling_tinyllm import TinyLM


@pytest.fixture
def convert(tmp_path):
    def run(tokenizer, rows, **options):
        torch.save(tiny(vocab_size=rows, n_layer=1).state_dict(), tmp_path / "run.pt")
        export(tmp_path / "run.pt", tmp_path / "out", tokenizer=tokenizer, force=True, **options)
        return TinyLM.from_pretrained(tmp_path / "out").tokenizer

    return run


def texts(by_word=False):
    """Stretches of the corpus, spliced together."""
    draw = random.Random(1)
    units = CORPUS.split() if by_word else CORPUS
    for _ in range(150):
        starts = [draw.randrange(len(units) - 9) for _ in range(5)]
        yield (" " if by_word else "").join(unit for at in starts for unit in units[at : at + draw.randint(1, 9)])


def split_at_marks(text):
    return [word.strip() for word in re.split(r'([,.:;?_!"()\']|--|\s)', text) if word.strip()]


WITHOUT_A_PACKAGE = {
    "characters": Characters,
    "characters from 1": lambda: Characters(1),
    "characters and an unknown mark": lambda: Characters(0, ["<pad>", "<unk>"], "<unk>"),
    "a space for what is unknown": lambda: Characters(unknown=" "),
    "shifted bytes": lambda: BytePairs(merges=0, marks=["<pad>", "<s>", "</s>"]),
    "pairs with no split": BytePairs,
    "pairs with GPT-2's split and a mark": lambda: BytePairs(GPT2, marks=["<|endoftext|>"]),
    "marks of any look": lambda: BytePairs(GPT2, marks=["###", "<|end of text|>"]),
    "a decode that raises": lambda: BytePairs(GPT2, errors="strict"),
    "a decode that skips": lambda: BytePairs(errors="ignore"),
    "a decode token by token": lambda: BytePairs(by_token=True),
    "ids in another order than merges": lambda: BytePairs(GPT2, shuffle=True),
}
OTHERS = {
    "lower case": lambda: Characters(lower=True),
    "bos and eos by default": AlwaysEnds,
    "GPT-4's split": lambda: BytePairs(GPT4),
    "a split of its own": lambda: BytePairs(r"\d\d?|[aeiou]+\s?|[^\daeiou]+"),
    "pairs of characters": lambda: CharacterPairs(r"[\s\S]+"),
    "pairs of characters in words": lambda: CharacterPairs(r"\w+|\W"),
    "</w> apart": lambda: CharacterPairs(r"\S+", "apart"),
    "</w> attached": lambda: CharacterPairs(r"\S+", "attached"),
    "</w> after punctuation, sorted": lambda: CharacterPairs(r"\w+|[^\w\s]", "apart", in_order=False),
    "the longest match": lambda: LongestMatch(r"[\s\S]+"),
    "words": lambda: Words(str.split),
    "lower-case words": lambda: Words(lambda text: re.findall(r"[a-z']+|[.,!]", text.lower())),
    "words without punctuation": lambda: Words(lambda text: text.translate(dict.fromkeys(b'.,!"')).split()),
    "words with stripped ends": lambda: Words(lambda text: [w.strip(".,!") for w in text.split() if w.strip(".,!")]),
    "a word for a newline": lambda: Words(lambda text: text.replace("\n", " <nl> ").replace(",", " , ").split()),
    "words split at marks": lambda: Words(split_at_marks),
}


@pytest.mark.parametrize("kind", WITHOUT_A_PACKAGE | OTHERS)
@pytest.mark.parametrize("as_a_pair", [False, True])
def test_the_ids_and_the_text_are_the_authors(convert, tmp_path, kind, as_a_pair):
    theirs = (WITHOUT_A_PACKAGE | OTHERS)[kind]()
    ours = convert((lambda s: theirs.encode(s), lambda i: theirs.decode(i)) if as_a_pair else theirs, len(theirs))
    assert ("tokenizers" in ours.kind) == (kind in OTHERS)
    library = tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
    for text in texts():
        assert ours.encode(text) == (ids := theirs.encode(text)) == library.encode(text).ids
        if "token by token" not in kind:
            assert ours.decode(ids, skip_special_tokens="bos" in kind) == theirs.decode(ids)


@pytest.mark.parametrize("pattern", [*WORD_SPLITS, r"\w+|\S", r"[a-z]+|\d|[.,!]+"])
def test_word_ends_need_nothing_of_one_regex_engine(pattern):
    for text in texts():
        assert [m.end() for m in re.finditer(word_ends(pattern), text)] == [m.end() for m in re.finditer(pattern, text)]
    assert not word_ends(pattern + r"(?:'\w+)?")


def test_what_the_vocabulary_lacks_goes_as_in_the_source(convert):
    for theirs in (Characters(0, ["<unk>"], "<unk>"), Words(str.split), BytePairs(GPT4)):
        assert convert(theirs, len(theirs)).encode("Ж the ж") == theirs.encode("Ж the ж")


def test_a_mark_is_found_in_a_text_only_where_the_source_finds_it(convert):
    ignoring = BytePairs(GPT2, marks=["<|endoftext|>", "<pad>"])
    ignoring.marks = ()
    for theirs in (ignoring, BytePairs(marks=["<|endoftext|>", "<pad>"]), Characters(0, ["<pad>", "<unk>"], "<unk>")):
        ours, text = convert(theirs, len(theirs)), "a<|endoftext|>the <pad> <unk>"
        assert ours.encode(text) == theirs.encode(text) and {0, 1} <= ours.special_ids


def test_a_tokenizer_that_learns_as_it_encodes_is_left_as_it_was(convert):
    class Learns(Words):
        def encode(self, text):
            self.words += [word for word in text.split() if word not in self.words]
            return super().encode(text)

    theirs = Learns(str.split)
    with pytest.raises(ValueError, match="cannot convert"):
        convert(theirs, len(theirs))
    assert theirs.words == Words(str.split).words


def test_words_with_no_unknown_token(convert):
    theirs = Words(str.split, unknown=False)
    ours = convert(theirs, len(theirs))
    assert all(ours.encode(text) == theirs.encode(text) for text in texts(by_word=True))
    with pytest.raises(ValueError, match="'zebra' is not in the vocabulary"):
        ours.encode("the zebra said")


def test_a_batch_in_and_out(convert):
    theirs = Batched()
    assert convert(theirs, len(theirs)).encode(CORPUS) == theirs.encode([CORPUS])[0].tolist()


def test_bos_and_eos_arguments_show_the_end_token(convert):
    theirs = WithEnds()
    ours = convert(theirs, len(theirs))
    assert ours.kind == "characters" and ours.encode(CORPUS) == theirs.encode(CORPUS, False, False)
    assert scripted(ours, theirs.encode("fox", False, True)).complete("a") == "fox"


def test_bytes_that_make_room_for_nameless_marks(convert):
    class Shifted:
        EOS_ID = 2
        encode = lambda self, text: torch.tensor([byte + 3 for byte in text.encode()])  # noqa: E731
        decode = lambda self, ids: bytes(i - 3 for i in ids.tolist() if i > 2).decode(errors="replace")  # noqa: E731

    ours = convert(Shifted(), 259)
    assert ours.encode(CORPUS) == Shifted().encode(CORPUS).tolist() and ours.eos_token_id == 2


def test_bytes_by_name_must_fill_the_table(convert):
    with pytest.raises(ValueError, match="256 bytes do not fill the embedding's 259 rows"):
        convert("bytes", 259)
    assert convert("bytes", 259, allow_padding=True).encode("a") == [97]


def test_a_dict_that_is_numbered_from_1(convert):
    for table in ({"a": 1, "b": 2}, {1: "a", 2: "b"}, ({"a": 1, "b": 2}, {1: "a", 2: "b"})):
        assert convert(table, 3).encode("ba") == [2, 1]


def test_ord_and_chr(convert):
    assert convert((lambda text: map(ord, text), lambda ids: "".join(map(chr, ids))), 128).encode("a\n") == [97, 10]


def test_a_wrapped_library_under_any_name_and_with_a_start_of_its_own(convert):
    inner = tokenizers.BertWordPieceTokenizer()
    inner.train_from_iterator([CORPUS], show_progress=False)

    def encode(text):
        return [inner.token_to_id("[CLS]"), *inner.encode(text, add_special_tokens=False).ids]

    ours = convert((encode, inner.decode), inner.get_vocab_size())
    assert all(ours.encode(text) == encode(text) for text in texts())


class Capitals(Characters):
    def encode(self, text):
        return super().encode(text.replace("    ", "\t"))


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (Capitals, "' one   three    four"),
        (
            lambda: type("Backwards", (BytePairs,), {"split": None, "encode": lambda s, t: [*t.encode()][::-1]})(),
            ".Once",
        ),
        (
            lambda: type("Cut", (BytePairs,), {"encode": lambda s, t: BytePairs.encode(s, t.replace("١", "1"))})(),
            "'Привет",
        ),
    ],
    ids=["runs of spaces", "backwards", "another script"],
)
def test_what_no_guess_does_is_refused_with_the_first_text_that_differs(convert, make, text):
    theirs = make()
    with pytest.raises(ValueError, match=f"differs from yours on {text}"):
        convert(theirs, len(theirs))


def test_a_tokenizer_that_is_longer_than_the_table(convert):
    with pytest.raises(ValueError, match="more tokens than the embedding's 300 rows"):
        convert(BytePairs(), 300)
    inner = train_bpe()
    with pytest.raises(ValueError, match="probably another model's"):
        convert((lambda text: inner.encode(text).ids, inner.decode), 280)
