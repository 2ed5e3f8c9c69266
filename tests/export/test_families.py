"""Qwen, Mistral and NanoChat against transformers' own classes, and the families that are refused."""

import re

import pytest
import torch
from helpers import edit_json, from_transformers
from plain_gpt import V, largest_difference, transformers_model

from export import export
from export.obstacles import Obstacle
from modeling_tinyllm import TinyLM

FAMILIES = {
    "Qwen3": {"head_dim": 12},
    "Qwen2": {"tie_word_embeddings": True},
    "Mistral": {"head_dim": 6, "sliding_window": None},
    "NanoChat": {"final_logit_softcapping": 3.0, "tie_word_embeddings": True},
}


def as_source(model, is_live, tmp_path):
    model.save_pretrained(tmp_path / "theirs")
    return model if is_live else tmp_path / "theirs"


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_every_back_end_agrees_with_transformers(tmp_path, family, is_live):
    onnxruntime = pytest.importorskip("onnxruntime")
    theirs = transformers_model(family, **FAMILIES[family])
    letters = [chr(0x100 + n) for n in range(V)]
    source = as_source(theirs, is_live, tmp_path)
    folder = export(source, tmp_path / "out", tokenizer=letters, transformers=True, onnx=True).folder
    ids = torch.randint(V, (3, 24))
    expected = theirs(ids).logits
    greedy = theirs.generate(ids[:, :5], max_new_tokens=19, do_sample=False, eos_token_id=None, pad_token_id=V)
    logprobs = expected[0, :-1].log_softmax(1)[range(23), ids[0, 1:]].tolist()

    for kind in (TinyLM, pytest.importorskip("onnx_tinyllm").TinyLM):
        ours = kind.from_pretrained(folder)
        assert ours.config.n_kv_head == 2 and largest_difference(ours, theirs) < 1e-4
        assert ours.score("".join(letters[i] for i in ids[0])).logprobs == pytest.approx(logprobs, abs=1e-4)
        assert ours.generate(ids[:, :5], 19, temperature=0).equal(greedy)

    adapter = from_transformers(folder)
    torch.testing.assert_close(adapter(ids).logits, expected, atol=1e-4, rtol=0)
    assert adapter.generate(ids[:, :5], max_new_tokens=19, eos_token_id=None, pad_token_id=V).equal(greedy)

    graph = onnxruntime.InferenceSession(folder / "onnx/model.onnx")
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(24).repeat(3, 1)}
    inputs |= {past.name: torch.zeros(3, 2, 0, past.shape[3]) for past in graph.get_inputs()[3:]}
    (logits,) = graph.run(["logits"], {name: value.numpy() for name, value in inputs.items()})
    torch.testing.assert_close(torch.from_numpy(logits), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["Qwen3", "NanoChat"])
def test_in_half_precision(tmp_path, family, dtype):
    model = transformers_model(family, **FAMILIES[family]).to(dtype)
    exact = transformers_model(family, **FAMILIES[family])
    exact.load_state_dict(model.state_dict())
    assert export(model, tmp_path).proved
    assert largest_difference(TinyLM.from_pretrained(tmp_path), exact) < 1e-4


SLIDING = {
    "Mistral": {"sliding_window": 10},
    "Qwen2": {"use_sliding_window": True, "sliding_window": 10, "max_window_layers": 1},
}


@pytest.mark.parametrize("family", SLIDING)
def test_a_sliding_window_is_refused_with_the_block_size_that_does(export, tmp_path, family):
    theirs = transformers_model(family, **SLIDING[family])
    source = as_source(theirs, False, tmp_path)
    assert "over the last 10 tokens: --block-size 10 would do" in export.refusal(source)
    assert "--block-size 10 would do" in export.refusal(source, "--block-size", 11)
    ours = export(source, "--block-size", 10)
    assert ours.block_size == 10 and largest_difference(ours, theirs) < 1e-4


@pytest.mark.parametrize("settings", [{"use_sliding_window": False}, {"max_window_layers": 2, "layer_types": ...}])
def test_a_sliding_window_that_no_block_uses_is_no_obstacle(export, tmp_path, settings):
    source = as_source(theirs := transformers_model("Qwen2"), False, tmp_path)
    edit_json(source / "config.json", **{"use_sliding_window": True, "sliding_window": 10} | settings)
    assert largest_difference(export(source), theirs) < 1e-4


def test_a_mistral_slides_whatever_qwens_keys_say(export, tmp_path):
    source = as_source(transformers_model("Mistral", sliding_window=10, use_sliding_window=False), False, tmp_path)
    assert "--block-size 10 would do" in export.refusal(source)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"is_causal": False}, "is_causal False"),
        ({"num_hidden_layers": 1}, "num_hidden_layers is in conflict"),
        ({"num_attention_heads": 8}, "num_key_value_heads is in conflict"),
        ({"use_sliding_window": True, "layer_types": ..., "max_window_layers": "1"}, "max_window_layers must be"),
        ({"model_type": ["qwen2"]}, "which is no name"),
    ],
)
def test_a_config_that_means_another_model_is_refused(export, tmp_path, settings, message):
    source = as_source(transformers_model("Qwen2"), False, tmp_path)
    edit_json(source / "config.json", **settings)
    assert message in export.refusal(source)


def test_settings_that_a_layout_does_not_use_are_no_obstacle(export, model, tmp_path):
    unused = {"rope_type": "none", "rotary_pct": 0.0, "sliding_window": 4}
    assert largest_difference(export({"model": model.state_dict(), "args": unused}), model) < 1e-5
    source = as_source(theirs := transformers_model("Llama"), False, tmp_path)
    edit_json(source / "config.json", sliding_window=4, attn_logit_softcapping=50)
    export.out = tmp_path / "llama"
    assert largest_difference(export(source), theirs) < 1e-4


def test_block_size_only_shortens_a_checkpoints_window(export, model):
    assert "--block-size can be up to that" in export.refusal(model.state_dict(), "--block-size", 17)
    assert largest_difference(export(model.state_dict(), "--block-size", 9), model) < 1e-5
    assert "is the checkpoint itself" in export.refusal(export.out, "--block-size", 5, "--force")


REFUSED = {
    "Gemma3Text": (
        {"head_dim": 8, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]},
        ["BRANCH_NORM", "LOCAL_ATTENTION", "MIXED_THETAS"],
    ),
    "Gemma2": ({"head_dim": 8, "sliding_window": 24}, ["BRANCH_NORM", "SCORE_CAP"]),
    "GPTNeoX": ({"num_attention_heads": 2}, ["PARALLEL_BLOCKS", "PARTIAL_ROTATION"]),
    "Phi": ({}, ["PARALLEL_BLOCKS", "PARTIAL_ROTATION"]),
    "Mixtral": ({}, ["EXPERTS"]),
}


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize("family", REFUSED)
def test_a_refusal_lists_every_obstacle_and_no_other(tmp_path, family, is_live):
    settings, expected = REFUSED[family]
    with pytest.raises(ValueError, match="cannot express") as refusal:
        export(as_source(transformers_model(family, **settings), is_live, tmp_path), tmp_path / "out")
    assert [obstacle.name for obstacle in Obstacle if obstacle.value in str(refusal.value)] == expected
    assert len(re.findall("^- ", str(refusal.value), re.MULTILINE)) == len(expected)
