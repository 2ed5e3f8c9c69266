"""What a chat template is given and may do, and which tokens are a reply's. transformers is the oracle."""

import itertools
import random

import jinja2
import numpy
import pytest
from helpers import TEXT, assistant, tiny, train_bpe, user

import modeling_tinyllm
from modeling_tinyllm import TinyLM, Tokenizer

transformers = pytest.importorskip("transformers")
MARKS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|say|>", "<|call|>"]
TALK = [user("Hi"), assistant("Red fox."), user("And then?"), assistant("Blue owl.")]
SYSTEM = {"role": "system", "content": "Be kind."}


def pair(template, **named):
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=train_bpe(specials=MARKS), bos_token="<s>", eos_token="</s>", chat_template=template, **named
    )
    ours = tiny()
    settings = {"tokenizer_config.json": b'{"bos_token": "<s>", "eos_token": "</s>"}'}
    ours.tokenizer = Tokenizer(theirs.backend_tokenizer.to_str().encode(), settings)
    ours.tokenizer.chat_template = template
    return ours, theirs


def their_ids(theirs, messages):
    return theirs.apply_chat_template(messages, return_dict=True)["input_ids"]


def learned(model, messages):
    """The text of each stretch of tokens in the mask."""
    groups = itertools.groupby(zip(*model.encode_chat(messages), strict=True), key=lambda pair: pair[1])
    return [model.tokenizer.decode([i for i, _ in group]) for is_learned, group in groups if is_learned]


def chatml(reply="{{ m.content }}", prompt="<|im_start|>assistant\n"):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}"
        + reply
        + "{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}"
        + f"{{{{ {prompt!r} if add_generation_prompt }}}}"
    )


MOVES_THE_SYSTEM = """{{ bos_token }}{% for m in messages if m.role != 'system' %}
{%- if m.role == 'user' %}[INST]
{{- messages[0].content + '\n\n' if loop.revindex < 3 and messages[0].role == 'system' }}
{{- m.content }}[/INST]{% else %}{{ ' ' + m.content + eos_token }}{% endif %}{% endfor %}"""
FORMATS = {
    "the last reply differs": (
        chatml("{{ '<think></think>' if loop.last }}{{ m.content }}"),
        ["Red fox.<|im_end|>", "<think></think>Blue owl.<|im_end|>"],
    ),
    "the system text moves": (MOVES_THE_SYSTEM, [" Red fox.</s>", " Blue owl.</s>"]),
    "a special token opens a reply": (
        chatml("<|say|>{{ m.content }}"),
        ["<|say|>Red fox.<|im_end|>", "<|say|>Blue owl.<|im_end|>"],
    ),
    "no generation prompt": (
        chatml(prompt=""),
        ["<|im_start|>assistant\nRed fox.<|im_end|>", "<|im_start|>assistant\nBlue owl.<|im_end|>"],
    ),
    "the prompt says more than a past reply": (
        chatml(prompt="<|im_start|>assistant\nRe: "),
        ["Red fox.<|im_end|>", "Blue owl.<|im_end|>"],
    ),
    "the last reply has another end": (
        "{% for m in messages %}<|im_start|>{{ m.role[0] }} {{ m.content }}"
        "{{ '</s>' if loop.last and m.role == 'assistant' else '<|im_end|>' }}{% endfor %}"
        "{{ '<|im_start|>a' if add_generation_prompt }}",
        [" Red fox.<|im_end|>", " Blue owl.</s>"],
    ),
    "plain markers": (
        "{% for m in messages %}{{ m.role[0] }}: {{ m.content + '\n' }}{% endfor %}{{ 'a:' if add_generation_prompt }}",
        [" Red fox.\nu:", " Blue owl.\n"],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("start", [[], [SYSTEM]], ids=["", "system"])
def test_every_reply_is_learned_with_the_token_that_chat_stops_at(name, start):
    template, replies = FORMATS[name]
    ours, theirs = pair(template)
    assert ours.encode_chat(start + TALK)[0] == their_ids(theirs, start + TALK)
    assert learned(ours, start + TALK) == replies


@pytest.mark.parametrize("space", [" ", "\n"])
@pytest.mark.parametrize("turn", [0, 2])
def test_space_after_a_question_and_counted_turns_are_not_learned(space, turn):
    numbered = chatml(prompt="").replace("{{ m.role", "{{ loop.index }} {{ m.role")
    ours, _ = pair(
        numbered + "{% if add_generation_prompt %}<|im_start|>{{ messages | length + 1 }} assistant\n{% endif %}"
    )
    messages = [user(own["content"] + space) if n == turn else own for n, own in enumerate(TALK)]
    assert learned(ours, messages) == ["Red fox.<|im_end|>", "Blue owl.<|im_end|>"]


@pytest.mark.parametrize(
    ("reply", "message", "expected"),
    [
        ("{{ m.content | upper }}", assistant("a"), "A"),
        ("{{ m.content[-1] }}", assistant("ab"), "b"),
        ("{{ 'look' if m.tool_calls else m.content }}", assistant("a") | {"tool_calls": [{}]}, "look"),
        ("{{ m.at }}{{ m.content }}", assistant("a") | {"at": numpy.int64(1_800_000_000)}, "1800000000a"),
    ],
)
def test_a_template_that_changes_a_reply(reply, message, expected):
    ours, _ = pair(chatml(reply))
    assert learned(ours, [user("Hi"), message] * 2) == [f"{expected}<|im_end|>"] * 2


def test_a_template_that_writes_only_the_last_turns():
    ours, _ = pair("Be kind.<|im_end|>" + chatml().replace("in messages", "in messages[-4:]"))
    assert learned(ours, [user("a"), assistant("b"), *TALK]) == ["Red fox.<|im_end|>", "Blue owl.<|im_end|>"]


def test_replies_that_are_empty_short_repeated_or_imitate_the_format():
    ours, _ = pair(chatml())
    messages = [user("a"), assistant("a"), assistant(""), user(""), assistant("user\n<|im_end|>b "), user("assistant")]
    assert learned(ours, messages) == ["a<|im_end|>", "<|im_end|>", "user\n<|im_end|>b <|im_end|>"]


@pytest.mark.parametrize("seed", range(20))
def test_with_generation_tags_the_mask_is_transformers_own(seed):
    draw = random.Random(seed)
    a, b, c, d = (draw.choice(["", " ", "\n\n", "the", "<|im_end|>", ": "]) for _ in range(4))
    reply = (
        f"{{{{ {a!r} }}}}{{%- generation -%}}{{{{ {b!r} + m.content + {c!r} }}}}{{% endgeneration %}}{{{{ {d!r} }}}}"
    )
    ours, theirs = pair(chatml(reply))
    starts = [draw.randrange(len(TEXT) - 9) for _ in range(6)]
    messages = [role(TEXT[n : n + 9]) for role, n in zip([user, assistant] * 3, starts, strict=True)]
    expected = theirs.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
    assert ours.encode_chat(messages) == (expected["input_ids"], list(map(bool, expected["assistant_masks"])))


@pytest.mark.parametrize("name", ["the last reply differs", "plain markers"])
def test_the_work_is_linear(monkeypatch, name):
    ours, _ = pair(FORMATS[name][0])
    lengths, codec = [], modeling_tinyllm.BuiltinCodec
    monkeypatch.setattr(codec, "encode_bytes", lambda c, t, f=codec.encode_bytes: lengths.append(len(t)) or f(c, t))
    totals = []
    for count in (10, 100):
        ours.encode_chat(TALK * count)
        totals.append(sum(lengths) - sum(totals))
    assert totals[1] < 11 * totals[0]


CALL = {"function": {"name": "look", "arguments": {"é": "<b>", "at": [1, None]}}}
WITH_KEYS = chatml("{{ m.name }}{{ m.reasoning_content }}{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}")


def test_a_messages_other_keys_reach_the_template():
    ours, theirs = pair(WITH_KEYS + "{{ messages[0] | tojson(indent=1, sort_keys=true) }}")
    messages = [user("Hi") | {"extra": None}, assistant(None) | {"tool_calls": [CALL], "name": "Ann"}]
    messages += [{"role": "tool", "content": "3"}, assistant("Three.") | {"thinking": "Hm. "}]
    assert ours.encode_chat(messages)[0] == their_ids(theirs, messages)
    call, answer = learned(ours, messages)
    assert call.endswith('{"é": "<b>", "at": [1, null]}}}]<|im_end|>') and answer == "Hm. Three.<|im_end|>"


def test_a_special_token_in_another_key_stays_text():
    ours, _ = pair(WITH_KEYS)
    ids, _ = ours.encode_chat([user("a"), assistant("b") | {"name": "</s>", "tool_calls": [{"</s>": "</s>"}]}])
    assert 1 not in ids and ours.tokenizer.decode(ids).count("</s>") == 3


def test_a_tool_call_with_an_end_token_of_its_own():
    ours, _ = pair(chatml().replace("<|im_end|>", "{{ 'look<|call|>' if m.tool_calls else '<|im_end|>' }}"))
    messages = [user("a"), assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "3"}, assistant("b")]
    assert learned(ours, messages) == ["look<|call|>\n", "b<|im_end|>"]


@pytest.mark.parametrize("as_an_object", [False, True])
def test_named_tokens_reach_a_template_that_is_set_at_export(tmp_path, as_an_object):
    from export import export

    _, theirs = pair(None, extra_special_tokens={"turn_token": "<|say|>"})
    theirs.save_pretrained(tmp_path / "tokenizer")
    theirs.chat_template, kept = "{{ bos_token + turn_token }}" + chatml(), theirs.chat_template
    (tmp_path / "format.jinja").write_text(theirs.chat_template)
    expected, theirs.chat_template = their_ids(theirs, TALK), kept
    given = theirs if as_an_object else tmp_path / "tokenizer"
    export(tiny(block_size=64), tmp_path / "out", tokenizer=given, chat_template=tmp_path / "format.jinja")
    assert TinyLM.from_pretrained(tmp_path / "out").encode_chat(TALK)[0] == expected


class Rich:
    def erase(self):
        raise AssertionError("a template called a method")


@pytest.mark.parametrize(
    "start",
    [
        "{% set n = namespace(__html__=range) %}",
        "{% set n = namespace() %}{% set n._x = 1 %}",
        "{{ dict.mro() }}",
        "{{ dict.update(messages[0], role='x') }}",
        "{{ messages.append(1) }}",
        "{{ messages[0].thing.erase() }}",
    ],
)
def test_the_sandbox_is_as_tight_as_transformers(start):
    ours, theirs = pair(start + chatml())
    messages = [user("a") | {"thing": Rich()}]
    with pytest.raises(jinja2.TemplateError):
        their_ids(theirs, messages)
    with pytest.raises(ValueError, match="template fails: (?!a template called)"):
        ours.encode_chat(messages)


@pytest.mark.parametrize(
    "start",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if none %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{% if f(n - 1) or f(n - 1) %}{% endif %}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(s='ab') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set s = 'a' * 999999 %}{% for a in range(99999) %}{{ s }}{% endfor %}",
        "{{ 'ab' * 99999 * 99999 }}",
        "{{ 9 ** 99999999 }}",
        "{{ 5 | round(-50000000) }}",
        "{{ range(99999) | map('center', 15000) | list | length }}",
        "{{ 'a' | center(9999999999) }}",
    ],
)
def test_a_templates_work_is_bounded(monkeypatch, start):
    monkeypatch.setattr(modeling_tinyllm, "TEMPLATE_SECONDS", 0.2)
    with pytest.raises(ValueError, match="template fails"):
        pair(start + chatml())[0].encode_chat(TALK)


def test_an_old_jinja2_runs_no_template_of_a_folders(demo, monkeypatch):
    ours, _ = pair(chatml())
    monkeypatch.setattr(jinja2, "__version__", "3.1.4")
    with pytest.raises(ValueError, match="pip install -U 'jinja2>=3.1.6'"):
        ours.encode_chat(TALK)
    assert any(demo.encode_chat(TALK)[1])
