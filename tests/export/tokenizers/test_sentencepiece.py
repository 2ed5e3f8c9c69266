"""sentencepiece models and Llama 2's folders, against sentencepiece and AutoTokenizer."""

import json
import random
import re

import pytest
import torch
from helpers import TEXT, Reads, auto_tokenizer, scripted, tiny, train_sentencepiece, user

from export import export
from export.tokenizers import spm
from modeling_tinyllm import TinyLM

sentencepiece = pytest.importorskip("sentencepiece")
ACCENTED = TEXT + "Tiếng Việt ガギパン 한글 á\n"


@pytest.fixture
def convert(tmp_path):
    def run(theirs, **options):
        torch.save(tiny(vocab_size=len(theirs), n_layer=1, block_size=64).state_dict(), tmp_path / "run.pt")
        export(tmp_path / "run.pt", tmp_path / "out", tokenizer=theirs, **options)
        return TinyLM.from_pretrained(tmp_path / "out")

    return run


def test_an_end_token_under_any_name(convert):
    theirs = train_sentencepiece(eos_piece="[fin]", eos_id=4, bos_piece="[go]")
    tokenizer = convert(theirs).tokenizer
    assert scripted(tokenizer, [*theirs.encode("fox"), 4], len(theirs.encode("the"))).complete("the") == " fox"


@pytest.mark.parametrize("rule", ["nmt_nfkc", "nfkc", "nmt_nfkc_cf", "identity"])
@pytest.mark.parametrize("keeps_spaces", [False, True])
def test_its_normaliser(convert, rule, keeps_spaces):
    settings = {"normalization_rule_name": rule, "remove_extra_whitespaces": not keeps_spaces, "byte_fallback": True}
    theirs = train_sentencepiece(ACCENTED, model_type="bpe", **settings)
    ours, draw = convert(theirs).tokenizer, random.Random(0)
    parts = ["e\u0302\u0301", "e\u0323\u0302", "ｶﾞ", "ﾊﾟ", "\u1112\u1161\u11ab", "ª\u0301", "～", "Ａ", "\r\n", "\x01"]
    parts += ["\n", "ﬁ", " ", "\u00a0", "the", "É", "™\ufe0f", "👩\u200d💻", "น้ำ", "क़ि"]
    for _ in range(300):
        text = "".join(draw.choices(parts, k=4))
        assert ours.encode(text) == theirs.encode(text), ascii(text)


def test_the_check_catches_a_normaliser_that_loses_accents(convert, monkeypatch):
    monkeypatch.setattr(spm, "mend_normalizer", lambda steps, *_: {"type": "Sequence", "normalizers": steps})
    with pytest.raises(ValueError, match="differs from yours on 'Tie"):
        convert(train_sentencepiece(ACCENTED))


def test_text_after_user_defined_chat_markers(convert):
    theirs = train_sentencepiece(model_type="bpe", user_defined_symbols=["<|user|>", "<|assistant|>", "<|eot|>"])
    model = convert(theirs)
    with Reads(model) as reads:
        model.chat([user("the fox")], 1)
    assert reads[0][0] == theirs.encode("<|user|>the fox<|eot|><|assistant|>")
    assert model.encode_chat([user("the<|eot|>")])[0].count(theirs.piece_to_id("<|eot|>")) == 1


def test_user_defined_pieces_are_not_normalised(convert):
    theirs = train_sentencepiece(model_type="bpe", user_defined_symbols=["\n", "<｜end｜>"])
    text = "the\n fox<｜end｜>｜\n\nowl"
    assert convert(theirs).tokenizer.encode(text) == theirs.encode(text)


def extended(pieces):
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(
        train_sentencepiece(model_type="bpe").serialized_model_proto()
    )
    for piece in pieces:
        model.pieces.add(piece=piece, score=0.0)
    return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())


def test_added_pieces_of_equal_score_merge_from_the_left(convert):
    theirs = extended([*"甲乙丙丁", "丙丁", "乙丙", "甲乙丙", "甲乙", "丁丁"])
    ours, draw = convert(theirs).tokenizer, random.Random(0)
    for text in ("".join(draw.choices("甲乙丙丁", k=7)) for _ in range(500)):
        assert ours.encode(text) == theirs.encode(text)


def test_equal_scores_that_no_order_can_say_are_refused_where_the_ids_differ(convert):
    with pytest.raises(ValueError, match="Of pieces with equal scores") as caught:
        convert(extended([*"甲乙", "甲乙", "乙甲"]))
    ours, theirs = re.findall(r"\[[\d, ]*\]", str(caught.value))
    assert ours != theirs


def test_a_llama_2_folder_reads_as_in_autotokenizer(tmp_path):
    """Its tokenizer.json is the legacy one, which LlamaTokenizer does not follow."""
    settings = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    theirs = train_sentencepiece(**settings, remove_extra_whitespaces=False)
    spec = json.loads(spm.from_sentencepiece(theirs.serialized_model_proto()).source)
    spaces = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, spaces]}
    spec |= {"pre_tokenizer": None, "added_tokens": [own | {"normalized": True} for own in spec["added_tokens"]]}
    config = {"tokenizer_class": "LlamaTokenizer", "legacy": False, "bos_token": "<s>", "eos_token": "</s>"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    torch.save(tiny(vocab_size=len(theirs)).state_dict(), tmp_path / "run.pt")
    export(tmp_path / "run.pt", tmp_path / "out")
    ours, auto = TinyLM.from_pretrained(tmp_path / "out").tokenizer, auto_tokenizer(tmp_path)
    for text in ("the fox</s>the owl", "<s>[INST] a </s><s> b", " the", TEXT):
        assert ours.encode(text) == auto(text).input_ids
