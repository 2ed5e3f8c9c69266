"""nanochat's design of 2025, live and from its own files."""

import json
import pickle

import pytest
import torch
from helpers import TEXT, assistant, user
from plain_gpt import Rotary, largest_difference
from speedrun import KV, WINDOW, H, Speedrun

from export import export as export_function
from export.obstacles import Obstacle
from modeling_tinyllm import TinyLM

MARKS = ["<|bos|>", "<|user_start|>", "<|user_end|>", "<|assistant_start|>", "<|assistant_end|>", "<|python_start|>"]


@pytest.fixture
def encoding():
    pytest.importorskip("transformers")  # which export converts it with
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 256, b"the": 257, b" the": 258}
    marks = {mark: len(ranks) + n for n, mark in enumerate(MARKS)}
    kind = pytest.importorskip("tiktoken").Encoding
    return kind("own", pat_str=r" ?\p{L}+|\p{N}{1,2}|\s+|[^\s\p{L}\p{N}]+", mergeable_ranks=ranks, special_tokens=marks)


def save_run(base, model, encoding=None, **settings):
    folder = base / "chatsft_checkpoints/d3"
    folder.mkdir(parents=True)
    config = {"sequence_len": WINDOW, "vocab_size": model.vocab_size, "n_head": H, "n_kv_head": KV} | settings
    torch.save({f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}, folder / "model_000650.pt")
    (folder / "meta_000650.json").write_text(json.dumps({"model_config": config, "user_config": {"n_head": 1}}))
    torch.save({}, folder / "model_000090.pt")
    if encoding:
        (base / "tokenizer").mkdir()
        (base / "tokenizer/tokenizer.pkl").write_bytes(pickle.dumps(encoding))
    return folder


@pytest.mark.parametrize("name", ["", "model_000650.pt"])
def test_its_own_files(export, tmp_path, encoding, name):
    model = Speedrun(encoding.n_vocab)
    ours = export(save_run(tmp_path, model, encoding) / name)
    assert largest_difference(ours, model) < 1e-4 and ours.block_size == WINDOW
    assert ours.tokenizer.encode(TEXT) == encoding.encode(TEXT)
    assert ours.config.eos_token_id == [encoding.encode_single_token(MARKS[n]) for n in (0, 4)]


def test_its_chat_format(tmp_path, encoding):
    class Wrapper:
        def encode(self, text):
            return encoding.encode_ordinary(text)

        def decode(self, ids):
            return encoding.decode(ids)

    export_function(Speedrun(encoding.n_vocab), tmp_path, tokenizer=Wrapper())
    messages = [{"role": "system", "content": "Be kind."}, user("a <|bos|>"), assistant(" the end"), user("Go on")]
    ids, mask = TinyLM.from_pretrained(tmp_path).encode_chat(messages)
    bos, opens_user, ends_user, opens_reply, ends_reply = map(encoding.encode_single_token, MARKS[:5])
    first, reply, last = map(encoding.encode_ordinary, ["Be kind.\n\na <|bos|>", " the end", "Go on"])
    assert ids == [bos, opens_user, *first, ends_user, opens_reply, *reply, ends_reply, opens_user, *last, ends_user]
    assert [i for i, counts in zip(ids, mask, strict=True) if counts] == [*reply, ends_reply]


def test_its_names_alone_are_not_enough(export):
    assert "meta_STEP.json is not beside" in export.refusal(Speedrun().state_dict(), "--n-head", H)


def test_later_files_are_refused_with_their_obstacles(export, tmp_path):
    message = export.refusal(save_run(tmp_path, Speedrun(tricks=["TOKEN_MIXING"]), window_pattern="SSSL"))
    expected = ["TOKEN_MIXING", "VALUE_EMBEDDINGS", "STREAM_SCALE", "EMBEDDING_AGAIN", "LOCAL_ATTENTION"]
    assert [obstacle.name for obstacle in Obstacle if obstacle.value in message] == expected


@pytest.mark.parametrize("tables", [torch.float32, torch.bfloat16])
def test_live(tmp_path, monkeypatch, tables):
    monkeypatch.setattr("export.live.every_id.BUDGET", 0)  # so that most ids go only as far as the first block
    report = export_function(Speedrun(700, tables=tables), tmp_path)
    assert report.proved and "the norm on the embedding" in str(report)
    assert largest_difference(TinyLM.from_pretrained(tmp_path), Speedrun(700)) < 1e-4


@pytest.mark.parametrize("norm", [torch.nn.LayerNorm, torch.nn.RMSNorm])
def test_a_norm_with_gains_on_a_scaled_and_tied_embedding(tmp_path, norm):
    model = type("Normed", (Rotary,), {"embed": lambda self, ids: self.first(self.tok(ids) * 3)})(first=norm(32, 0.1))
    model.head.weight = model.tok.weight
    assert export_function(model, tmp_path).proved
    assert largest_difference(TinyLM.from_pretrained(tmp_path), model) < 1e-4
