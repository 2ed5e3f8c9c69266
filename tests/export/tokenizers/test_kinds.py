"""Tokenizers as people have them, and the layouts of the two courses."""

import json
import os
import pickle
import sys

import pytest
import tokenizers
import torch
from helpers import TEXT, assert_same_logits, download, scripted, tiny, train_bpe, train_sentencepiece
from reference import Book, Video, scramble

from export import export as export_function
from modeling_tinyllm import TinyLM

CHARS = sorted(set(TEXT), reverse=True)
STOI = {character: i for i, character in enumerate(CHARS)}


@pytest.fixture
def convert(tmp_path):
    def run(tokenizer, rows):
        torch.save(tiny(vocab_size=rows, n_layer=1).state_dict(), tmp_path / "run.pt")
        export_function(tmp_path / "run.pt", tmp_path / "out", tokenizer=tokenizer)
        return TinyLM.from_pretrained(tmp_path / "out").tokenizer

    return run


class OwnClass:
    def __init__(self, shift=0):
        self.marks, self.table, self.shift = {"<pad>": 0}, STOI, shift

    def encode(self, text):
        return [self.table[character] + self.shift for character in text]


@pytest.mark.parametrize("given", ["".join(CHARS), CHARS, STOI, dict(enumerate(CHARS)), OwnClass()], ids=range(5))
def test_characters(convert, given):
    tokenizer = convert(given, len(CHARS))
    assert tokenizer.kind == "characters" and tokenizer.encode(TEXT) == [STOI[character] for character in TEXT]


def test_characters_among_marks(convert):
    tokenizer = convert(["<pad>", "a", "b", "<eos>"], 4)
    assert (tokenizer.encode("ab<eos>"), tokenizer.eos_token_id, tokenizer.special_ids) == ([1, 2, 3], 3, {0, 3})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["the", "owl"], "does not say how a text is split"),
        ("the whole training text", "a string with repeats"),
        ({"a": 0, "b": 2}, "no gap"),
        ("char", "4 characters do not fill"),
        ([chr(n) for n in range(299)], "299 characters do not fill"),
        (set("ab"), "cannot convert a set"),
        (OwnClass(1), "cannot convert a OwnClass"),
        ("missing.json", "does not exist"),
    ],
)
def test_what_is_no_tokenizer(convert, given, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        convert(given, 300)


def test_characters_in_a_json_file(convert, tmp_path):
    (tmp_path / "vocab.json").write_text(json.dumps(STOI))
    assert convert(tmp_path / "vocab.json", len(CHARS)).vocab == STOI


def test_merges_that_are_not_byte_level_are_refused(export, tmp_path):
    theirs = tokenizers.CharBPETokenizer()
    theirs.train_from_iterator([TEXT], show_progress=False)
    theirs.save_model(str(tmp_path))
    assert "is not byte-level BPE" in export.refusal(tiny().state_dict())


def test_bytes(convert):
    tokenizer = convert("bytes", 256)
    assert tokenizer.kind == "bytes" and tokenizer.encode(TEXT) == list(TEXT.encode())


@pytest.fixture(scope="module")
def gpt2():
    return tokenizers.Tokenizer.from_file(str(download("openai-community/gpt2", "tokenizer.json") / "tokenizer.json"))


def test_gpt2_by_name(export, gpt2):
    state = tiny(vocab_size=50304, d_model=4, n_layer=1).state_dict()
    assert export(state).tokenizer is None and "pass --tokenizer gpt2" in export.said
    tokenizer = export(state, "--tokenizer", "gpt2", "--force").tokenizer
    assert tokenizer.kind == "bytes" and tokenizer.encode(TEXT) == gpt2.encode(TEXT).ids


@pytest.mark.parametrize("wrapped", [False, True])
def test_objects_of_tokenizers_and_transformers(convert, wrapped):
    given = theirs = train_bpe()
    if wrapped:
        given = pytest.importorskip("transformers").PreTrainedTokenizerFast(
            tokenizer_object=theirs, eos_token="<|eot|>"
        )
    tokenizer = convert(given, 300)
    assert tokenizer.encode(TEXT) == theirs.encode(TEXT).ids and tokenizer.eos_token_id == (3 if wrapped else 0)


PATTERNS = {
    "bytes": r"""'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s++$|\s+(?!\S)|\s""",
    "BPE through tokenizers": r"""[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+|\s+(?!\S)|\s""",
}


@pytest.mark.parametrize("kind", PATTERNS)
def test_tiktoken(convert, gpt2, kind):
    tiktoken = pytest.importorskip("tiktoken")
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != 32]
    byte_of = {chr(b): b for b in visible} | {chr(256 + n): b for n, b in enumerate(sorted({*range(256)} - {*visible}))}
    ranks = {bytes(map(byte_of.get, token)): i for token, i in gpt2.get_vocab().items() if i < 5000}
    theirs = tiktoken.Encoding(
        "own", pat_str=PATTERNS[kind], mergeable_ranks=ranks, special_tokens={"<|endoftext|>": 5000}
    )
    tokenizer, text = convert(theirs, 5001), f"{TEXT} 1234567<|endoftext|>"
    assert tokenizer.kind == kind and tokenizer.encode(text) == theirs.encode(text, allowed_special="all")
    assert tokenizer.eos_token_id == 5000


@pytest.mark.parametrize("settings", [{"model_type": "unigram"}, {"model_type": "bpe", "byte_fallback": True}])
def test_sentencepiece(export, tmp_path, settings):
    theirs = train_sentencepiece(**settings)
    (tmp_path / "spm.model").write_bytes(theirs.serialized_model_proto())
    tokenizer = export(tiny(vocab_size=len(theirs)).state_dict(), "--tokenizer", tmp_path / "spm.model").tokenizer
    assert tokenizer.encode(TEXT) == theirs.encode(TEXT) and tokenizer.eos_token_id == theirs.eos_id()
    prompt, new = theirs.encode("the"), theirs.encode("little fox said")
    assert scripted(tokenizer, [*new, theirs.eos_id()], len(prompt)).complete("the") == " little fox said"


def test_a_conversion_that_differs_is_refused(convert):
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast(tokenizer_object=train_bpe())

    class Lowering(type(theirs)):
        def __call__(self, text, **options):
            return super().__call__(text.lower(), **options)

    theirs.__class__ = Lowering
    with pytest.raises(ValueError, match="differs from yours on .Once upon"):
        convert(theirs, 300)


def test_a_missing_package_is_named(convert, tmp_path, monkeypatch):
    (tmp_path / "spm.model").write_bytes(b"x")
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    with pytest.raises(ValueError, match="pip install sentencepiece"):
        convert(tmp_path / "spm.model", 300)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_meta_pkl_is_found_and_never_run(export, tmp_path):
    state = tiny(vocab_size=len(CHARS)).state_dict()
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"stoi": STOI, "extra": MakesAFolder(tmp_path / "ran")}))
    assert "mkdir object, which is not run" in export.refusal(state) and not (tmp_path / "ran").exists()
    (tmp_path / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(CHARS), "stoi": STOI}))
    assert export(state).tokenizer.vocab == STOI


@pytest.mark.parametrize("scale", ["head", "width"])
def test_the_videos_scale_is_never_presumed(export, scale):
    video = scramble(Video(300, scale))
    assert "--attention-scale head|width" in export.refusal(video.state_dict())
    assert_same_logits(export(video.state_dict(), "--attention-scale", scale), video, 1e-5)


@pytest.mark.parametrize("scale", ["head", "width"])
def test_the_videos_scale_is_measured(export, tmp_path, scale):
    video, ids = Video(len(CHARS), scale), torch.tensor([STOI[character] for character in TEXT * 8])
    optimizer, windows = torch.optim.Adam(video.parameters(), 0.01), ids.unfold(0, 17, 1)
    for _ in range(120):
        batch = windows[torch.randint(len(windows), (16,))]
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(video(batch[:, :-1]).mT, batch[:, 1:]).backward()
        optimizer.step()
    (tmp_path / "sample.txt").write_text(TEXT * 20, "utf-8")
    model = export({"model": video.state_dict(), "stoi": STOI}, "--sample-text", tmp_path / "sample.txt")
    assert_same_logits(model, video, 1e-4)


@pytest.mark.parametrize("qkv_bias", [False, True])
def test_the_book(export, qkv_bias):
    book = scramble(Book(300, qkv_bias))
    assert_same_logits(export({"model_state_dict": book.state_dict()}, "--n-head", 4), book, 1e-5)


def test_any_other_layout_gets_the_one_line(export):
    assert '  export(model, "my-model", tokenizer=chars)' in export.refusal({"embed.weight": torch.ones(4, 4)})
