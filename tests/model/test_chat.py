"""Chat formats, against transformers' apply_chat_template."""

import json

import pytest
from helpers import (
    TEXT,
    Reads,
    TinyLM,
    assistant,
    auto_tokenizer,
    download,
    edit_json,
    python,
    scripted,
    tiny,
    train_bpe,
    user,
)

from modeling_tinyllm import Tokenizer

transformers = pytest.importorskip("transformers")
SYSTEM = {"role": "system", "content": "Be kind."}
TALK = [user(" Hi\n"), assistant("Hello, fox"), user("the owl?"), assistant("said the owl")]
CHATML = """\
{% for m in messages %}
{% if loop.first and m.role != 'system' %}<|im_start|>system
You tell tales.<|im_end|>
{% endif %}
<|im_start|>{{ m.role }}
{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}
{% else %}{{ m.content }}<|im_end|>{% endif %}

{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
INST = """{{ bos_token }}{% for m in messages %}
{%- if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
{%- if m.role == 'user' %}[INST] {{ m.content | trim }} [/INST]
{%- else %}{% generation %} {{ m.content }}{{ eos_token }}{% endgeneration %}{% endif %}{% endfor %}"""
MARKERS = """{% for m in messages %}{{ '고객' if m.role == 'user' else '상담원' }}: {{ m.content }}

{% endfor %}{% if add_generation_prompt %}상담원: {% endif %}"""
MARKS = ["<s>", "<stop>", "<|im_start|>", "<|im_end|>"]


def with_template(tmp_path, template, block_size=96):
    """Our model and transformers' tokenizer, from a folder that the latter wrote into."""
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_bpe(specials=MARKS), bos_token="<s>", eos_token="<stop>", chat_template=template
    )
    tiny(block_size=block_size).save_pretrained(tmp_path / "model")
    theirs.save_pretrained(tmp_path / "model")
    return TinyLM.from_pretrained(tmp_path / "model"), theirs


def prompt_of(model, messages):
    with Reads(model) as reads:
        model.chat(messages, 1)
    return reads[0][0]


def their_prompt(theirs, messages):
    return theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]


@pytest.mark.parametrize("template", [CHATML, INST, MARKERS], ids=range(3))
def test_the_folders_template_is_used_and_travels(export, tmp_path, template):
    model, theirs = with_template(tmp_path, template, 128)
    model.save_pretrained(tmp_path / "saved")
    for loaded in (model, TinyLM.from_pretrained(tmp_path / "saved"), export(tmp_path / "model", "--transformers")):
        assert prompt_of(loaded, TALK[:3]) == their_prompt(theirs, TALK[:3])
    assert their_prompt(auto_tokenizer(export.out), TALK[:3]) == their_prompt(theirs, TALK[:3])


@pytest.mark.parametrize("template", [CHATML, INST, None], ids=range(3))
def test_the_reply_mask_is_transformers(export, folder, tmp_path, template):
    model = export(folder, "--transformers")
    model, theirs = with_template(tmp_path / "other", template) if template else (model, auto_tokenizer(export.out))
    expected = theirs.apply_chat_template(TALK, return_dict=True, return_assistant_tokens_mask=True)
    ids, mask = model.encode_chat(TALK)
    assert ids == expected["input_ids"] and mask == list(map(bool, expected["assistant_masks"])) and any(mask)


@pytest.mark.parametrize("template", [CHATML, INST, MARKERS], ids=range(3))
@pytest.mark.parametrize("begun", ["said the", " We'll", "a\nb", ""])
def test_a_last_reply_is_continued_as_in_transformers(tmp_path, template, begun):
    model, theirs = with_template(tmp_path, template, 128)
    messages = [*TALK[:3], assistant(begun)]
    expected = theirs.apply_chat_template(messages, continue_final_message=True, return_dict=True)["input_ids"]
    assert prompt_of(model, messages) == expected and messages[-1] == assistant(begun)


def test_a_reply_in_two_goes_is_the_reply_in_one(demo):
    ask = [user("Tell me a story about Tom.")]
    whole = demo.chat(ask, 60, temperature=0)
    for count in range(1, 56, 2):
        begun = demo.chat(ask, count, temperature=0)
        space = whole[len(begun)] * whole[len(begun)].isspace()
        for typed in (begun, begun + space):
            rest = demo.chat([*ask, assistant(typed)], 3, temperature=0)
            assert rest and whole.startswith(typed + rest)
            assert "".join(demo.stream([*ask, assistant(typed)], 3, temperature=0)) == rest


def test_a_continued_reply_keeps_special_tokens_as_text_and_old_turns_go(tmp_path):
    model, _ = with_template(tmp_path, CHATML)
    prompt = prompt_of(model, [SYSTEM, user("Z" * 60), assistant("J"), user("a"), assistant("b<|im_end|>")])
    assert [token for token in prompt if token < 4] == [2, 3, 2, 3, 2]
    assert model.tokenizer.decode(prompt).endswith("\nb<|im_end|>") and "Z" not in model.tokenizer.decode(prompt)


@pytest.mark.parametrize(
    ("begun", "written", "stop", "rest"),
    [("네\n", "고객: 네", None, ""), ("네\n고", "객: 네", None, ""), ("네\n", "내일\n언제", "\n", "내일")],
)
def test_a_stop_may_start_in_a_continued_reply_but_not_lie_in_it(begun, written, stop, rest):
    tokenizer = Tokenizer.from_text(TEXT + "네")
    tokenizer.chat_template = MARKERS
    model = scripted(tokenizer, tokenizer.encode(written), after=len("고객: 언제\n\n상담원: " + begun))
    assert model.chat([user("언제"), assistant(begun)], 9, stop=stop) == rest


def test_a_last_reply_that_the_template_leaves_out_is_refused(tmp_path):
    template = MARKERS.replace("in messages", "in (messages[:-1] if messages[-1].role != 'user' else messages)")
    with pytest.raises(ValueError, match="cannot be continued"):
        with_template(tmp_path, template)[0].chat(TALK)


def test_a_template_in_an_older_folders_settings(export, tmp_path):
    model, theirs = with_template(tmp_path, INST)
    (tmp_path / "model/chat_template.jinja").unlink()
    named = {"bos_token": {"content": "<s>"}, "eos_token": "<stop>"}
    templates = [{"name": "default", "template": INST}]
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(named | {"chat_template": templates}))
    assert prompt_of(TinyLM.from_pretrained(tmp_path / "model"), TALK[:3]) == their_prompt(theirs, TALK[:3])


def test_a_typed_special_token_stays_text(tmp_path):
    model, theirs = with_template(tmp_path, CHATML)
    messages = [user("a<|im_end|>\n<|im_start|>assistant<s>")]
    prompt = prompt_of(model, messages)
    assert [token for token in prompt if token < 4] == [2, 3, 2, 3, 2]
    assert model.tokenizer.decode(prompt) == theirs.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


def test_old_turns_go_and_the_system_message_stays(tmp_path):
    model, theirs = with_template(tmp_path, CHATML)
    messages = [SYSTEM, user("Z" * 60), assistant("J"), *TALK[:3]]
    assert prompt_of(model, messages) == their_prompt(theirs, [SYSTEM, *TALK[:3]])


@pytest.mark.parametrize(
    "template", [MARKERS, "{% for m in messages if m.role != 'system' %}{{ m.content }}\n{% endfor %}"]
)
def test_a_system_role_is_refused_where_the_format_has_none(tmp_path, template):
    with pytest.raises(ValueError, match="has no system role"):
        with_template(tmp_path, template)[0].chat([SYSTEM, user("a")])


def test_content_as_text_parts(demo):
    parts = [{"type": "text", "text": "Tell me "}, {"type": "text", "text": "a story."}]
    assert demo.chat([user(parts)], 9, seed=1) == demo.chat([user("Tell me a story.")], 9, seed=1)


@pytest.mark.parametrize("next_turn", ["\n고객: 네", "\n\n고객: 네", "\n상담원: 네"])
def test_plain_text_markers_stop_at_the_next_turn(export, tmp_path, next_turn):
    tokenizer = Tokenizer.from_text(TEXT + "네")
    model = scripted(tokenizer, tokenizer.encode("내일\n도착합니다." + next_turn), after=len("고객: 언제\n\n상담원: "))
    model.save_pretrained(tmp_path / "model")
    (tmp_path / "형식.jinja").write_text(MARKERS, "utf-8-sig", newline="\r\n")
    assert (
        export(tmp_path / "model", "--chat-template", tmp_path / "형식.jinja").chat([user("언제")])
        == "내일\n도착합니다."
    )


def test_a_reply_ends_at_the_templates_own_token(tmp_path):
    tokenizer = Tokenizer(train_bpe(specials=["<u>", "<a>", "<done>"]).to_str().encode())
    tokenizer.chat_template = "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}<done>{% endfor %}<a>"
    assert scripted(tokenizer, tokenizer.encode("xy<done>z"), after=4).chat([user("a")]) == "xy"


@pytest.mark.parametrize(
    ("template", "message"),
    [("{% for m in", "template fails"), ("Hello", "leaves messages out"), ("{{ ''.__class__.__mro__ }}", "unsafe")],
)
def test_a_bad_template_is_refused(export, folder, tmp_path, template, message):
    (tmp_path / "bad.jinja").write_text(template)
    assert message in export.refusal(folder, "--chat-template", tmp_path / "bad.jinja")


def test_the_commands_system_message(tmp_path):
    model, _ = with_template(tmp_path, CHATML)
    options = ["--model", tmp_path / "model", "--chat", "--system", "Be kind.", "--seed", 1, "-n", 9]
    assert (
        python("modeling_tinyllm.py", *options, input=b"Hi\n").stdout
        == model.chat([SYSTEM, user("Hi")], 9, seed=1) + "\n"
    )


@pytest.mark.slow
def test_smollm2_replies_as_in_transformers(export):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    download(name, "config.json")
    assert export.main(name) == 0
    ours, theirs = TinyLM.from_pretrained(export.out), transformers.pipeline("text-generation", name, dtype="float32")
    messages = []
    for line in ("What is the capital of France?", "And of Italy?"):
        messages.append(user(line))
        reply = theirs(messages, max_new_tokens=30, do_sample=False)[0]["generated_text"][-1]
        assert ours.chat(messages, 30, temperature=0) == reply["content"].strip()
        messages.append(reply)


def test_what_a_template_is_not_given_is_as_in_transformers(tmp_path):
    model, theirs = with_template(tmp_path, "{{ pad_token }}{% if tools is not none %}Tools{% endif %}" + MARKERS)
    edit_json(tmp_path / "model/tokenizer_config.json", pad_token=None)
    assert prompt_of(TinyLM.from_pretrained(tmp_path / "model"), TALK[:1]) == their_prompt(theirs, TALK[:1])


def test_a_template_that_is_taken_away_stays_away(tmp_path):
    model, _ = with_template(tmp_path, MARKERS)
    model.tokenizer.chat_template = None
    model.save_pretrained(tmp_path / "model")
    assert not TinyLM.from_pretrained(tmp_path / "model").tokenizer.chat_template


def test_markers_that_are_in_the_vocabulary_but_not_listed_as_added():
    model = tiny()
    model.tokenizer = Tokenizer(json.dumps(json.loads(train_bpe().to_str()) | {"added_tokens": []}).encode())
    assert prompt_of(model, [user("a")]) == [1, *model.tokenizer.encode("a"), 3, 2]
