"""The ONNX Runtime add-on, and export --onnx."""

import copy
import importlib
import json
import pickle
import random
import types

import numpy as np
import pytest
import torch
from helpers import ARCHITECTURES, IDS, ROOT, TEXT, WIDE, any_switches, peak_growth, python, seeded, tiny
from reference import scramble, uncached

pytest.importorskip("onnxruntime")
import onnx_tinyllm  # noqa: E402
from onnx_tinyllm import TinyLM  # noqa: E402

LARGE = {"vocab_size": 8000, "d_model": 512, "n_head": 8, "n_layer": 2, "d_ff": 1024, "block_size": 48}  # it is drafted


def test_generation_text_and_scoring_pass_on_this_class_too():
    files = [
        f"tests/model/test_{name}.py"
        for name in ("generate", "sampling", "text", "score", "results", "chat", "sharing")
    ]
    files.append("tests/export/test_ends.py")
    assert "passed" in python("-m", "pytest", "-q", *files, env={"TINYLM_MODULE": "onnx_tinyllm"}).stdout


def twins(tmp_path, tokenizer, quantize=None, **settings):
    model = tiny(**settings)
    model.tokenizer = tokenizer
    model.save_pretrained(tmp_path)
    return TinyLM.from_pretrained(tmp_path, quantize=quantize), model


@pytest.fixture
def runs(monkeypatch):
    """The shape of the ids in each run of a session."""
    shapes, honest = [], onnx_tinyllm.Run.__call__
    monkeypatch.setattr(
        onnx_tinyllm.Run, "__call__", lambda run, *args: shapes.append(run.ids.shape) or honest(run, *args)
    )
    return shapes


@pytest.mark.parametrize("seed", range(16))
def test_any_switches_and_any_head_size(tmp_path, tokenizer, runs, seed):
    draw = random.Random(seed)
    switches = any_switches(draw)
    size = draw.choice([2, 6, 8, 12, 20] if switches["positions"] == "rope" else [1, 3, 7, 12])
    switches["head_size"] = None  # so that the size is this one
    fast, plain = twins(tmp_path, tokenizer, d_model=3 * size, n_head=3, **switches)
    assert fast.generate(IDS, 30, generator=seeded(1)).equal(plain.generate(IDS, 30, generator=seeded(1)))
    assert fast.score(TEXT).logprobs == pytest.approx(plain.score(TEXT).logprobs, abs=1e-3) and len(runs) > 30


def test_the_demo_writes_the_model_files_text(demo):
    fast, prompts = TinyLM.from_pretrained(ROOT), ["Once upon a time", "Tom had a", "The"]
    assert fast.complete(prompts[0], 300, seed=1) == demo.complete(prompts[0], 300, seed=1)
    assert fast.complete(prompts, 60, seed=2) == demo.complete(prompts, 60, seed=2)
    assert python("onnx_tinyllm.py", "Tom", "--seed", 1).stdout == f"Tom{demo.complete('Tom', seed=1)}\n"


@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": None, "slide": 12}, {"repetition_penalty": 1.3}])
def test_the_draft_changes_no_token_and_leaves_the_generator_the_same(tmp_path, tokenizer, runs, options):
    fast, plain = twins(tmp_path, tokenizer, **LARGE)
    results = []
    for model in (fast, plain):
        torch.manual_seed(1)
        results.append((model.generate(IDS, 70, **options).tolist(), torch.get_rng_state().tolist()))
    assert results[0] == results[1]
    assert 0 < runs.count((1, 8)) < 20  # each checks several guesses


def test_a_draft_that_guesses_wrong_changes_no_token(tmp_path, tokenizer, monkeypatch):
    fast, plain = twins(tmp_path, tokenizer, **LARGE)
    honest = onnx_tinyllm.DraftedReader.guess

    def guess(*args):
        newest, *guesses = honest(*args)
        return [newest] + [7] * len(guesses)

    monkeypatch.setattr(onnx_tinyllm.DraftedReader, "guess", guess)
    assert fast.generate(IDS, 30, generator=seeded(1)).equal(plain.generate(IDS, 30, generator=seeded(1)))


@pytest.mark.parametrize("seed", range(20))
def test_the_top_of_a_large_vocabulary_is_torchs(seed):
    draw = random.Random(seed)
    values = torch.randn(draw.choice([1, 5]), draw.randrange(4000, 60_000), generator=seeded(seed))
    values[:, -1] = 9  # which folding may leave over
    k = draw.choice([1, 2, 41, 300])
    top, tokens = onnx_tinyllm.NumpySampler().find_top(values.numpy(), k)
    assert top.tolist() == values.topk(k).values.tolist() == values.gather(1, torch.tensor(tokens.copy())).tolist()


def test_each_int8_kernel_of_a_large_model_steps_near_float32(tmp_path, tokenizer):
    fast, plain = twins(tmp_path, tokenizer, "int8", **LARGE)
    for rows in (1, 5):
        found = fast.complete([TEXT[:20]] * rows, 8, seed=1, details=True)[-1]
        ids = torch.tensor([tokenizer.encode(TEXT[:20]) + found.ids])
        exact = plain(ids)[0, -len(found.ids) - 1 : -1].log_softmax(1).gather(1, torch.tensor(found.ids)[:, None])
        assert 1e-5 < (torch.tensor(found.logprobs) - exact[:, 0]).abs().mean() < 0.25


EDITS = {
    "one number": lambda w: w[700, 3].add_(9),
    "two columns swapped": lambda w: w.copy_(w[:, [2, 1, 0, *range(3, 512)]]),
    "negated": lambda w: w.neg_(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_copy_is_ever_stale(tmp_path, tokenizer, edit, quantize):
    fast, _ = twins(tmp_path, tokenizer, quantize, **WIDE)
    before = fast.score(TEXT)
    EDITS[edit](fast.blocks.layers[0].linear1.weight.data)
    fast.save_pretrained(tmp_path)
    assert before != fast.score(TEXT) == TinyLM.from_pretrained(tmp_path, quantize=quantize).score(TEXT)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_int8_is_near_float32_and_a_small_models_row_does_not_depend_on_its_batch(tmp_path, tokenizer, architecture):
    fast, plain = twins(tmp_path, tokenizer, "int8", **WIDE | ARCHITECTURES[architecture])
    assert 1e-5 < abs(fast.score(TEXT).loss - plain.score(TEXT).loss) < 0.02
    texts = [TEXT[n : n + 10 + n] for n in range(0, 20, 2)]
    assert fast.complete(texts, 8, temperature=0) == [fast.complete(text, 8, temperature=0) for text in texts]
    for text, score in zip(texts, fast.score(texts), strict=True):
        assert score.logprobs == pytest.approx(fast.score(text).logprobs, abs=0.01)


def test_int8_bears_a_few_huge_inputs(tmp_path, tokenizer):
    fast, _ = twins(tmp_path, tokenizer, "int8", **WIDE, tie_word_embeddings=False)
    with torch.no_grad():  # the same function, with one input of the head 300 times the rest, as in GPT-2
        fast.blocks.norm.weight[5] *= 300
        fast.head.weight[:, 5] /= 300
    exact = twins(tmp_path, tokenizer, **WIDE, tie_word_embeddings=False)[1].score(TEXT)
    assert fast.score(TEXT).logprobs == pytest.approx(exact.logprobs, abs=0.3)


def test_int8_bears_huge_inputs_inside_a_block(tmp_path, tokenizer):
    fast, plain = twins(tmp_path, tokenizer, "int8", **WIDE)
    exact = np.array(plain.score(TEXT).logprobs)
    usual_error = abs(fast.score(TEXT).logprobs - exact).mean()
    layer = fast.blocks.layers[0]
    with torch.no_grad():  # the same function, with an input in every 50 that is 100 times the rest
        layer.norm2.weight[::50] *= 100
        layer.norm2.bias[::50] *= 100
        layer.linear1.weight[:, ::50] /= 100
    assert abs(fast.score(TEXT).logprobs - exact).mean() < 1.5 * usual_error


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_has_run_can_be_copied(clone):
    model = scramble(TinyLM(300, 32, 4, 2, 64, 16))
    tokens = model.generate(IDS, 9, temperature=0)
    assert clone(model).generate(IDS, 9, temperature=0).equal(tokens)


def test_in_a_data_loaders_worker():
    code = """
import signal, torch
from onnx_tinyllm import TinyLM
torch.set_num_threads(2)
model = TinyLM.from_pretrained(".")
def write(prompts):
    signal.alarm(60)
    return model.complete(prompts, 5, temperature=0)
expected = write(["Once"])
loader = torch.utils.data.DataLoader(["Once"], collate_fn=write, num_workers=1, multiprocessing_context="fork")
print(list(loader) == [expected], write(["Once"]) == expected)
"""
    assert python("-c", code).stdout == "True True\n"


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_where_numpys_integers_have_32_bits(export, tmp_path, tokenizer, monkeypatch, quantize):
    def narrowing(function):
        def run(*args, **options):
            result = function(*args, **options)
            is_default = not isinstance(args[0], np.ndarray | np.generic) and np.int64 not in args[1:2]
            return result.astype(np.int32) if is_default and result.dtype == np.int64 else result

        return run

    names = vars(np) | {name: narrowing(getattr(np, name)) for name in ("asarray", "arange")}
    for module in (onnx_tinyllm, importlib.import_module("export.targets.portable_graph")):
        monkeypatch.setattr(module, "np", types.SimpleNamespace(**names))
    fast, plain = twins(tmp_path / "model", tokenizer, quantize, **ARCHITECTURES["llama"])
    rows = IDS.expand(3, -1)
    assert fast.generate(rows, 2, temperature=0).equal(plain.generate(rows, 2, temperature=0))
    export(tmp_path / "model", "--onnx")


@pytest.mark.parametrize("name", ["blocks.layers.0.linear1.weight", "blocks.layers.0.norm2.bias", "pos.weight"])
def test_int8_does_not_write_on_with_nan_weights(tmp_path, tokenizer, name):
    fast, _ = twins(tmp_path, tokenizer, "int8")
    fast.get_parameter(name).data.view(-1)[3] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        fast.complete("the owl", 5)


def test_memory(tmp_path):
    TinyLM().save_pretrained(tmp_path)
    work = "model = TinyLM.from_pretrained(sys.argv[1]); model.generate(torch.tensor([[1]]), 20)"
    growth = peak_growth("import torch; from onnx_tinyllm import TinyLM", work, tmp_path, field="RssAnon")
    assert growth < 2.5 * (tmp_path / "model.safetensors").stat().st_size


def test_missing_packages_get_the_install_line_and_the_model_file_needs_none(tmp_path):
    for name in ("onnx", "onnxruntime"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name='{name}')")
    result = python("onnx_tinyllm.py", "Tom", check=False, env={"PYTHONPATH": str(tmp_path)})
    assert result.stderr == "onnx_tinyllm needs onnxruntime: pip install onnx onnxruntime\n"
    assert python("modeling_tinyllm.py", "Tom", env={"PYTHONPATH": str(tmp_path)}).stdout.startswith("Tom")
    assert "onnx" not in (ROOT / "modeling_tinyllm.py").read_text("utf-8").lower()


GREEDY = """
import json, sys
import numpy as np, onnxruntime
session = onnxruntime.InferenceSession("onnx/model.onnx")
past = {i.name: np.zeros((1, i.shape[1], 0, i.shape[3]), np.float32) for i in session.get_inputs() if "past" in i.name}
ids = new = json.loads(sys.argv[1])
for _ in range(10):
    inputs = {"input_ids": [new], "attention_mask": [[1] * len(ids)], "position_ids": [range(len(ids))[-len(new) :]]}
    names = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    logits, *present = session.run(names, {name: np.array(value) for name, value in inputs.items()} | past)
    past, new = dict(zip(past, present)), [int(logits[0, -1].argmax())]
    ids = ids + new
assert not [name for name in sys.modules if name in ("torch", "modeling_tinyllm", "onnx_tinyllm")]
print(ids)
"""


def test_the_portable_graph_generates_without_torch(export, any_model):
    export(any_model.state_dict(), "--onnx")
    written = json.loads(python("-c", GREEDY, IDS[0].tolist(), cwd=export.out).stdout)
    assert written == uncached(any_model, IDS, 10, temperature=0)[0].tolist()


def test_saving_again_never_leaves_the_graph_stale(export, model):
    export(model.state_dict(), "--onnx")
    export(tiny(1).state_dict(), "--force")
    written = json.loads(python("-c", GREEDY, IDS[0].tolist(), cwd=export.out).stdout)
    assert written == uncached(tiny(1), IDS, 10, temperature=0)[0].tolist()
    model.save_pretrained(export.out)
    assert not (export.out / "onnx/model.onnx").exists()
    assert (
        python("onnx_tinyllm.py", "the", "--seed", 1, cwd=export.out).stdout == f"the{model.complete('the', seed=1)}\n"
    )


def test_a_wrong_graph_is_not_written(export, model, monkeypatch):
    monkeypatch.setattr(onnx_tinyllm.Graph, "activate", lambda graph, x: graph.op("Relu", x))
    assert "model.onnx differs from the model" in export.refusal(model.state_dict(), "--onnx")


def test_an_activation_that_the_graphs_lack_is_refused(export, monkeypatch):
    monkeypatch.delitem(onnx_tinyllm.ACTIVATIONS, "relu")
    model = TinyLM(300, 32, 4, 2, 64, 16, activation="relu")
    with pytest.raises(ValueError, match="no activation 'relu'"):
        model.generate(IDS, 1)
    assert "no activation 'relu'" in export.refusal(model.state_dict(), "--onnx")
