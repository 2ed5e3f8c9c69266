"""What an editor shows, as a type checker reads it."""

import re

import pytest
from helpers import python

RESULTS = {
    "model.complete('a', top_k=3)": "str",
    "model.complete(['a'], details=False)": "list[str]",
    "model.complete('a', details=True)": "Completion",
    "model.complete(['a'], details=True)": "list[Completion]",
    "model.chat([{'role': 'user'}], seed=1)": "str",
    "model.chat([{'role': 'user'}], details=True)": "Completion",
    "model.chat([[{'role': 'user'}]])": "list[str]",
    "model.chat([[{'role': 'user'}]], details=True)": "list[Completion]",
    "model.stream('a', stop='.')": "Iterator[str]",
    "model.score('a')": "Score",
    "model.score(['a'])": "list[Score]",
}


def test_results_have_their_types_and_a_wrong_keyword_is_seen():
    pytest.importorskip("mypy")
    lines = ["from modeling_tinyllm import TinyLM", "model = TinyLM()", "model.stream('a', topk=3)"]
    code = "\n".join(lines + [f"reveal_type({call})" for call in RESULTS])
    said = python("-m", "mypy", "--config-file=", "--no-site-packages", "-c", code, check=False).stdout
    types = [re.sub(r"\w+\.", "", found) for found in re.findall(r'Revealed type is "(.*)"', said)]
    assert types == list(RESULTS.values())
    assert 'Unexpected keyword argument "topk"' in said
