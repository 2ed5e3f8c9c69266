"""Lists of conversations, and where an error in a list stands."""

import re

import pytest
from helpers import assistant, user

TOM = [user("Tell me a story about Tom.")]
CONVERSATIONS = [
    TOM,
    [user("Tell me a story."), assistant("Once there was a cat."), user("Tell me a story about Lily.")],
    (*TOM, assistant("One day, a")),
    TOM,
]


def test_a_list_of_conversations_gives_each_ones_reply(demo):
    alone = [demo.chat(messages, 20, temperature=0) for messages in CONVERSATIONS]
    assert len(set(alone)) == 3 and demo.chat(CONVERSATIONS, 20, temperature=0) == alone
    assert [one.text for one in demo.chat(tuple(CONVERSATIONS), 20, temperature=0, details=True)] == alone
    assert demo.chat([TOM], 20, temperature=0) == alone[:1] and demo.chat([TOM, TOM], 0) == ["", ""]


@pytest.mark.parametrize(
    ("method", "good", "bad", "error", "message"),
    [
        ("complete", "a", "", ValueError, "prompts[250]: the prompt '' is empty"),
        ("complete", "a", None, TypeError, "prompts[250]: the prompt must be a string"),
        ("complete", "a", "\ud800", ValueError, "prompts[250]: the prompt holds the lone surrogate"),
        ("score", "a cat", "", ValueError, "texts[250]: the text to score '' is empty"),
        ("chat", TOM, [], ValueError, "conversations[250]: messages is empty"),
        ("chat", TOM, TOM[0], TypeError, "conversations[250]: messages must be a list"),
        ("chat", TOM, [user("a " * 300)], ValueError, "conversations[250]: the last turn takes"),
        ("chat", TOM, [*TOM, {"role": "bot"}], ValueError, "conversations[250]: messages[1]: a message's role"),
        ("chat", TOM[0], "Hi", TypeError, "messages[250]: 'Hi' is not a dict"),
        ("encode_chat", TOM[0], user(3), TypeError, "messages[250]: a message's content must be a string"),
    ],
)
def test_an_error_names_the_items_place(demo, method, good, bad, error, message):
    with pytest.raises(error, match=f"^{re.escape(message)}"):
        getattr(demo, method)([good] * 250 + [bad] + [good] * 250)


def test_an_error_that_is_no_items_names_no_place(demo):
    with pytest.raises(ValueError, match="^the prompt '' is empty"):
        demo.complete("")
    with pytest.raises(TypeError, match="^context must be"):
        demo.score(["a cat"], context=3)
