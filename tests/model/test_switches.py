"""Llama-style and post-norm models, and the format that says them."""

import json
import random
import subprocess

import pytest
import torch
from helpers import (
    ARCHITECTURES,
    IDS,
    ROOT,
    SHAPE,
    TEXT,
    any_switches,
    assert_same_logits,
    edit_json,
    from_transformers,
    import_file,
    peak_growth,
    runs_cached,
    tiny,
)
from reference import Twin, scramble, uncached
from torch import nn

from modeling_tinyllm import TinyLM

FORMAT_1 = "2285062"  # the commit that wrote tests/support/format_1
FORMAT_2 = "bb68ec6"


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("training", [False, True])
def test_post_norm_equals_torchs_own_layer(activation, training):
    twin = Twin()
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0.0, activation, 1e-3, batch_first=True, norm_first=False)
    twin.blocks = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = TinyLM(**SHAPE, activation=activation, norm_first=False, final_norm="none", norm_eps=1e-3)
    model.load_state_dict(scramble(twin).state_dict())
    with torch.set_grad_enabled(training):
        assert model.train(training)(IDS).equal(twin.train(training)(IDS))


@pytest.mark.parametrize("seed", range(12))
def test_any_combination_works_everywhere(export, tokenizer, tmp_path, seed):
    model = tiny(seed, **any_switches(random.Random(seed)))
    model.tokenizer = tokenizer
    model.loss(model.train()(IDS), IDS).backward()
    assert all(p.grad.any() for p in model.parameters()) and runs_cached(model)

    model.save_pretrained(tmp_path / "saved")
    loaded = TinyLM.from_pretrained(tmp_path / "saved")
    assert loaded.config == model.config and loaded.complete("the", seed=1) == model.complete("the", seed=1)
    int8 = TinyLM.from_pretrained(tmp_path / "saved", quantize="int8")
    assert int8.score(TEXT).loss == pytest.approx(model.score(TEXT).loss, rel=0.02)
    torch.save({k: v.cpu() for k, v in model.state_dict().items()}, tmp_path / "run.pt")
    assert_same_logits(TinyLM.from_checkpoint(tmp_path / "run.pt", n_head=4, trust=True), model)

    assert_same_logits(export(tmp_path / "saved", "--transformers"), model)
    theirs = from_transformers(export.out)
    torch.testing.assert_close(theirs(IDS).logits, model(IDS), atol=1e-4, rtol=0)
    assert theirs.generate(IDS, max_new_tokens=15, eos_token_id=None).equal(model.generate(IDS, 15, temperature=0))
    theirs.save_pretrained(tmp_path / "again")
    assert_same_logits(TinyLM.from_pretrained(tmp_path / "again"), model)


def test_a_rotary_cache_grows_with_the_text():
    setup = "import torch; from modeling_tinyllm import TinyLM; ids = torch.ones(1, 3, dtype=torch.long)\n"
    setup += "model = TinyLM(9, 512, 8, 8, 8, 8192, positions='rope'); first = int(model.generate(ids, 1, 0)[0, -1])"
    whole_window = 2 * 8 * 8192 * 512 * 4
    assert peak_growth(setup, "model.generate(ids, 10**6, 0, stop_id=first)") < whole_window / 8


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_later_format_is_written_only_where_needed(tmp_path, architecture):
    tiny(**ARCHITECTURES[architecture]).save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_bytes())
    assert stored["format_version"] == {"llama": 2, "post-norm": 2, "format 3": 3}.get(architecture, 1)
    tiny().save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_bytes()).keys() & {"norm", "positions", "qk_norm"} == set()


def test_format_1_ignores_the_keys_of_format_2(model, folder):
    edit_json(folder / "config.json", norm="pre", positions=512, norm_first=None)
    assert_same_logits(TinyLM.from_pretrained(folder), model)


def test_a_folder_of_the_first_release_opens():
    model = TinyLM.from_pretrained(ROOT / "tests/support/format_1")
    expected = json.loads((ROOT / "tests/support/format_1/expected.json").read_bytes())
    assert model.score("the red fox.").logprobs == pytest.approx(expected["logprobs"], abs=1e-4)
    assert model.complete("the", 20, temperature=0) == expected["text"]


def import_release(commit, tmp_path):
    shown = subprocess.run(["git", "show", f"{commit}:modeling_tinyllm.py"], cwd=ROOT, capture_output=True)
    if shown.returncode:
        pytest.skip("needs the project's git history")
    (tmp_path / "release.py").write_bytes(shown.stdout)
    return import_file(tmp_path / "release.py")


@pytest.fixture
def first_release(tmp_path):
    return import_release(FORMAT_1, tmp_path)


def test_the_first_release_refuses_format_2_and_opens_format_1(first_release, model, folder, tmp_path):
    assert_same_logits(first_release.TinyLM.from_pretrained(folder), model)
    tiny(norm_first=False).save_pretrained(tmp_path / "post-norm")
    with pytest.raises(ValueError, match="format_version 2 is newer than this file reads"):
        first_release.TinyLM.from_pretrained(tmp_path / "post-norm")


FORMAT_3 = [{"n_kv_head": 2}, {"head_size": 6}, {"qk_norm": True}, {"activation": "relu2"}, {"logit_cap": 9.0}]


@pytest.mark.parametrize("switch", FORMAT_3)
def test_the_second_release_refuses_format_3_and_opens_format_2(tmp_path, switch):
    second = import_release(FORMAT_2, tmp_path)
    tiny(**switch).save_pretrained(tmp_path / "new")
    with pytest.raises(ValueError, match="format_version 3 is newer than this file reads"):
        second.TinyLM.from_pretrained(tmp_path / "new")
    llama = tiny(**ARCHITECTURES["llama"], n_kv_head=4, head_size=8)  # which are what it would have anyway
    llama.save_pretrained(tmp_path / "ours")
    second.TinyLM.from_pretrained(tmp_path / "ours").save_pretrained(tmp_path / "theirs")
    edit_json(tmp_path / "theirs/config.json", head_size="large", logit_cap=1, qk_norm=True)  # unknown to format 2
    assert_same_logits(TinyLM.from_pretrained(tmp_path / "theirs"), llama)


@pytest.mark.parametrize("switch", FORMAT_3)
def test_a_state_dict_of_format_3_loads_as_no_other_model(model, switch):
    with pytest.raises(RuntimeError, match=f"{next(iter(switch))}="):
        model.load_state_dict({name: tensor.cpu() for name, tensor in tiny(**switch).state_dict().items()})


def test_numpys_numbers_can_be_saved(tmp_path):
    numpy = pytest.importorskip("numpy")
    tiny(logit_cap=numpy.float32(15), n_kv_head=numpy.int64(2)).save_pretrained(tmp_path)
    assert TinyLM.from_pretrained(tmp_path).config == tiny(logit_cap=15, n_kv_head=2).config


def test_heads_of_their_own_size_need_not_divide_the_width():
    model = tiny(n_head=5, head_size=4)
    assert model.generate(IDS, 15, temperature=0).equal(uncached(model, IDS, 15, temperature=0))


def test_grouped_keys_are_cached_once():
    setup = "import sys, torch; from modeling_tinyllm import TinyLM; ids = torch.ones(16, 3, dtype=torch.long)\n"
    setup += (
        "model = TinyLM(9, 8, 8, 8, 8, 256, head_size=64, n_kv_head=1); first = int(model.generate(ids, 1, 0)[0, -1])"
    )
    repeated = 2 * 8 * 16 * 8 * 256 * 64 * 4
    assert peak_growth(setup, "model.generate(ids, 250, 0, stop_id=first)") < repeated / 4


def test_the_first_release_writes_the_same_text(first_release, demo):
    first, prompts = first_release.TinyLM.from_pretrained(ROOT), ["Once upon a time", "Tom had a", "The"]
    assert_same_logits(first, demo)
    assert first.complete(prompts[0], 300, seed=1) == demo.complete(prompts[0], 300, seed=1)
    assert first.complete(prompts, 60, seed=2) == demo.complete(prompts, 60, seed=2)


@pytest.mark.parametrize(
    ("switches", "message"),
    [
        ({"positions": "alibi"}, "'learned', 'rope'"),
        ({"positions": "rope", "n_head": 32}, "even head size, not 1"),
        ({"positions": "rope", "head_size": 7}, "even head size, not 7"),
        ({"n_kv_head": 3}, "3 does not divide 4"),
        ({"head_size": 0}, "head_size must be .* at least 1"),
        ({"logit_cap": 0}, "logit_cap must be"),
    ],
)
def test_bad_switches(switches, message):
    with pytest.raises(ValueError, match=message):
        tiny(**switches)
