"""Folders from export --transformers."""

import pytest
import torch
from helpers import ARCHITECTURES, IDS, ROOT, TEXT, assert_same_logits, python, tiny

from export.cli import main
from modeling_tinyllm import TinyLM, Tokenizer

transformers = pytest.importorskip("transformers")
MESSAGES = [{"role": "user", "content": " Hi\n"}, {"role": "assistant", "content": "Hello"}]
MESSAGES += [{"role": "user", "content": "Tell me a story about Tom."}]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def load_tokenizer(folder):
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers") / "demo"
    assert main([str(ROOT), str(folder), "--transformers"]) == 0
    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_training_saving_and_reloading(export, tmp_path, architecture):
    ours = export(tiny(**ARCHITECTURES[architecture]).state_dict(), "--transformers")
    theirs = load(export.out)
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS), atol=1e-4, rtol=0)
    losses = theirs.train()(IDS, labels=IDS).loss, ours.loss(ours(IDS)[:, :-1], IDS[:, 1:])
    torch.testing.assert_close(*losses)
    for model, loss in zip((theirs, ours), losses, strict=True):
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    theirs.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(load(tmp_path / "again")(IDS).logits, ours(IDS), atol=1e-4, rtol=0)
    assert_same_logits(TinyLM.from_pretrained(tmp_path / "again"), ours, 1e-4)


def test_left_padded_batch_with_a_cache_and_past_the_window(export, model, tmp_path):
    model.tokenizer.save(tmp_path / "tokenizer.json")
    export(model.state_dict(), "--transformers")
    batch = load_tokenizer(export.out)(["Once upon a", "the"], padding=True, return_tensors="pt")
    theirs, widths = load(export.out), []
    theirs.tok.register_forward_pre_hook(lambda module, args: widths.append(args[0].size(1)))
    result = theirs.generate(**batch, max_new_tokens=25, eos_token_id=None)
    assert result.equal(model.generate(batch.input_ids, 25, temperature=0, attention_mask=batch.attention_mask))
    assert widths[1:4] == [1, 1, 1] and widths[-1] == 16


def test_beams_keep_their_caches_apart(exported):
    model, batch = load(exported), load_tokenizer(exported)(["Once upon", "Tom"], padding=True, return_tensors="pt")
    cached, plain = (model.generate(**batch, max_new_tokens=12, num_beams=3, use_cache=use) for use in (True, False))
    assert cached.equal(plain)


def test_pipeline(exported, demo):
    pipeline = transformers.pipeline("text-generation", str(exported), trust_remote_code=True, device="cpu")
    greedy = {"max_new_tokens": 20, "do_sample": False}
    assert pipeline("Once upon", **greedy)[0]["generated_text"] == "Once upon" + demo.complete(
        "Once upon", 20, temperature=0
    )
    assert pipeline(MESSAGES, **greedy)[0]["generated_text"][-1]["content"].strip() == demo.chat(
        MESSAGES, 20, temperature=0
    )
    assert len(pipeline("Once upon a time")[0]["generated_text"]) > 50


@pytest.mark.parametrize(("role", "content", "message"), [("system", "a", "system"), ("user", "a<|eot|>", "control")])
def test_the_chat_template_refuses_what_it_cannot_say(exported, role, content, message):
    with pytest.raises(Exception, match=message):
        load_tokenizer(exported).apply_chat_template([{"role": role, "content": content}])


def test_a_character_model_with_a_padded_vocabulary(export, tmp_path):
    Tokenizer.from_text(TEXT).save(tmp_path / "tokenizer.json")
    ours, tokenizer = export(tiny(vocab_size=128).state_dict(), "--transformers"), load_tokenizer(export.out)
    ids = load(export.out).generate(**tokenizer("고객: ", return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(ids[0]) == "고객: " + ours.complete("고객: ", 20, temperature=0, slide=1)


def test_the_folder_still_works_without_transformers(exported, demo):
    code = "import sys; sys.modules['transformers'] = None; from modeling_tinyllm import *\n"
    code += "print(TinyLM.from_pretrained('.').complete('Once', 9, seed=1))"
    assert python("-c", code, cwd=exported).stdout == demo.complete("Once", 9, seed=1) + "\n"
