"""Folders from export --transformers."""

import pytest
import torch
from helpers import (
    ARCHITECTURES,
    IDS,
    ROOT,
    TEXT,
    assert_same_logits,
    auto_tokenizer,
    contents,
    from_transformers,
    python,
    tiny,
    train_bpe,
)
from tokenizers import processors

from export.cli import main
from modeling_tinyllm import TinyLM, Tokenizer

transformers = pytest.importorskip("transformers")
MESSAGES = [{"role": "user", "content": " Hi\n"}, {"role": "assistant", "content": "Hello"}]
MESSAGES += [{"role": "user", "content": "Tell me a story about Tom."}]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transformers") / "demo"
    assert main([str(ROOT), str(folder), "--transformers"]) == 0
    return folder


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_logits_training_saving_and_reloading(export, tmp_path, architecture):
    ours = export(tiny(**ARCHITECTURES[architecture]).state_dict(), "--transformers")
    theirs = from_transformers(export.out)
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS), atol=1e-4, rtol=0)
    losses = theirs.train()(IDS, labels=IDS).loss, ours.loss(ours(IDS)[:, :-1], IDS[:, 1:])
    torch.testing.assert_close(*losses)
    for model, loss in zip((theirs, ours), losses, strict=True):
        loss.backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    theirs.save_pretrained(tmp_path / "again")
    torch.testing.assert_close(from_transformers(tmp_path / "again")(IDS).logits, ours(IDS), atol=1e-4, rtol=0)
    assert_same_logits(TinyLM.from_pretrained(tmp_path / "again"), ours, 1e-4)


def test_left_padded_batch_with_a_cache_and_past_the_window(export, model, tmp_path):
    model.tokenizer.save(tmp_path / "tokenizer.json")
    export(model.state_dict(), "--transformers")
    batch = auto_tokenizer(export.out)(["Once upon a", "the"], padding=True, return_tensors="pt")
    theirs, widths = from_transformers(export.out), []
    theirs.tok.register_forward_pre_hook(lambda module, args: widths.append(args[0].size(1)))
    result = theirs.generate(**batch, max_new_tokens=25, eos_token_id=None)
    assert result.equal(model.generate(batch.input_ids, 25, temperature=0, attention_mask=batch.attention_mask))
    assert widths[1:4] == [1, 1, 1] and widths[-1] == 16


def test_beams_keep_their_caches_apart(exported):
    model, batch = (
        from_transformers(exported),
        auto_tokenizer(exported)(["Once upon", "Tom"], padding=True, return_tensors="pt"),
    )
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
        auto_tokenizer(exported).apply_chat_template([{"role": role, "content": content}])


def test_a_character_model_with_a_padded_vocabulary(export, tmp_path):
    Tokenizer.from_text(TEXT).save(tmp_path / "tokenizer.json")
    ours, tokenizer = export(tiny(vocab_size=128).state_dict(), "--transformers"), auto_tokenizer(export.out)
    ids = from_transformers(export.out).generate(**tokenizer("고객: ", return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(ids[0]) == "고객: " + ours.complete("고객: ", 20, temperature=0, slide=1)


def test_the_folder_still_works_without_transformers(exported, demo):
    code = "import sys; sys.modules['transformers'] = None; from modeling_tinyllm import *\n"
    code += "print(TinyLM.from_pretrained('.').complete('Once', 9, seed=1))"
    assert python("-c", code, cwd=exported).stdout == demo.complete("Once", 9, seed=1) + "\n"


def test_a_prompt_gets_no_dropout_and_no_end_marker(export, model, tmp_path):
    theirs = train_bpe()
    theirs.model.dropout = 0.5
    marks = [("<|user|>", 1), ("<|eot|>", 3)]
    theirs.post_processor = processors.TemplateProcessing("<|user|> $A <|eot|>", special_tokens=marks)
    theirs.save(str(tmp_path / "tokenizer.json"))
    ours, tokenizer = export(model.state_dict(), "--transformers"), auto_tokenizer(export.out)
    assert tokenizer(TEXT).input_ids == ours.tokenizer.encode_prompt(TEXT)
    pipeline = transformers.pipeline("text-generation", str(export.out), trust_remote_code=True, device="cpu")
    written = pipeline("the owl", max_new_tokens=5, do_sample=False, return_tensors=True)[0]["generated_token_ids"]
    prompt = torch.tensor([ours.tokenizer.encode_prompt("the owl")])
    assert written == ours.generate(prompt, 5, temperature=0)[0].tolist()


@pytest.mark.parametrize("how", ["export", "save_pretrained"])
@pytest.mark.parametrize("resaved", [False, True])
def test_saving_another_model_keeps_the_adapter_working(export, model, tmp_path, how, resaved):
    model.tokenizer.save(tmp_path / "tokenizer.json")
    export(model.state_dict(), "--transformers")
    if resaved:  # transformers writes the tokenizer's settings out
        from_transformers(export.out).save_pretrained(export.out)
        auto_tokenizer(export.out).save_pretrained(export.out)
    other = tiny(1, block_size=32, n_head=2)
    other.tokenizer = Tokenizer(train_bpe(290, ["<pad>", "</s>"]).to_str().encode())
    if how == "export":
        other.tokenizer.save(tmp_path / "tokenizer.json")
        export(other.state_dict(), "--force")
    else:
        other.save_pretrained(export.out)
    theirs, tokenizer = from_transformers(export.out), auto_tokenizer(export.out)
    torch.testing.assert_close(theirs(IDS).logits, other(IDS), atol=1e-4, rtol=0)
    assert (tokenizer.eos_token, tokenizer.model_max_length, len(tokenizer)) == ("</s>", 32, 290)
    assert not tokenizer.chat_template and theirs.generation_config.eos_token_id == [1]
    assert theirs.generation_config.suppress_tokens == list(range(290, 300))


def test_a_folder_exported_onto_itself_gains_the_adapter(export, model, folder):
    model.half().save_pretrained(folder)
    before, export.out = contents(folder), folder
    export(folder, "--transformers")
    assert all(contents(folder)[name] == before[name] for name in ("model.safetensors", "tokenizer.json"))
    torch.testing.assert_close(from_transformers(folder).float()(IDS).logits, model.float()(IDS), atol=1e-4, rtol=0)


def test_an_adapter_is_never_left_with_another_releases_model_file(export, model):
    export(model.state_dict(), "--transformers")
    (export.out / "modeling_tinyllm.py").write_text("# another release")
    with pytest.raises(ValueError, match="is another release's, and has add-ons.*onto itself, with --force"):
        tiny(1).save_pretrained(export.out)
    assert "already has modeling_tinyllm.py" in export.refusal(export.out)
    export(export.out, "--force")
    tiny(1).save_pretrained(export.out)
    torch.testing.assert_close(from_transformers(export.out)(IDS).logits, tiny(1)(IDS), atol=1e-4, rtol=0)


def test_saving_to_a_new_folder_leaves_no_trace_of_the_adapter(export, folder, tmp_path):
    model = export(folder, "--transformers")
    model.save_pretrained(tmp_path / "new")
    model.save_pretrained(export.out)
    assert b"transformers_tinyllm" not in (tmp_path / "new/tokenizer_config.json").read_bytes()
    assert auto_tokenizer(tmp_path / "new")("the owl").input_ids == model.tokenizer.encode("the owl")
    assert type(auto_tokenizer(export.out)).__name__ == "TinyLMTokenizer"


def test_attentions_and_hidden_states_are_torchs_own(export, model):
    export(model.state_dict(), "--transformers")
    output = from_transformers(export.out)(IDS, output_attentions=True, output_hidden_states=True)
    x, future = model.tok(IDS) + model.pos.weight[:6], torch.ones(6, 6).triu(1).bool()
    for n, layer in enumerate(model.blocks.layers):
        torch.testing.assert_close(output.hidden_states[n], x)
        weights = layer.self_attn(*[layer.norm1(x)] * 3, attn_mask=future, average_attn_weights=False)[1]
        torch.testing.assert_close(output.attentions[n], weights)
        x = layer(x, future)
    torch.testing.assert_close(output.hidden_states[-1], model.blocks.norm(x))


def test_generate_from_embeddings_and_chosen_logits(exported, demo):
    model = from_transformers(exported)
    new = model.generate(inputs_embeds=model.tok(IDS), max_new_tokens=9, eos_token_id=None)
    assert new.equal(demo.generate(IDS, 9, temperature=0)[:, 6:])
    torch.testing.assert_close(model(IDS, logits_to_keep=torch.tensor([1, 4])).logits, model(IDS).logits[:, [1, 4]])


def test_gradient_checkpointing_recomputes_and_gives_the_same_gradients(exported):
    plain, frugal, calls = from_transformers(exported).train(), from_transformers(exported).train(), []
    frugal.gradient_checkpointing_enable()
    frugal.blocks.layers[0].linear1.register_forward_hook(lambda *args: calls.append(1))
    for model in (plain, frugal):
        model(IDS, labels=IDS).loss.backward()
    torch.testing.assert_close([p.grad for p in frugal.parameters()], [p.grad for p in plain.parameters()])
    assert len(calls) == 2


def test_device_map(exported, demo, tmp_path):
    places = {"tok": "cpu", "pos": "cpu", "head": "cpu", "blocks.norm": "cpu"}
    places |= {f"blocks.layers.{n}": "disk" if n % 2 else "cpu" for n in range(4)}
    for device_map in ("auto", places):
        model = from_transformers(exported, device_map=device_map, offload_folder=tmp_path, dtype=torch.float32)
        torch.testing.assert_close(model(IDS).logits, demo(IDS), atol=1e-4, rtol=0)


def test_a_wrapped_layer_takes_part(export, model):
    class Steered(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, *args):
            return self.layer(*args) + torch.arange(32) / 10

    ours = export(model.state_dict(), "--transformers")
    theirs = from_transformers(export.out)
    theirs.blocks.layers[0] = Steered(theirs.blocks.layers[0])
    ours.blocks.layers[0].register_forward_hook(lambda layer, inputs, x: x + torch.arange(32) / 10)
    torch.testing.assert_close(theirs(IDS).logits, ours(IDS), atol=1e-4, rtol=0)


def test_a_character_that_the_vocabulary_lacks_is_an_error_and_not_skipped(export, tmp_path):
    export(tiny(vocab_size=3).state_dict(), "--tokenizer", "abc", "--transformers")
    theirs = auto_tokenizer(export.out)
    assert theirs("cab").input_ids == [2, 0, 1]
    with pytest.raises(Exception, match="a character of the text"):
        theirs("a🦊b")
    theirs.save_pretrained(export.out)
    ours = TinyLM.from_pretrained(export.out).tokenizer
    assert ours.kind == "characters" and ours.encode("cab") == [2, 0, 1]
