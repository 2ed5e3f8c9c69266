"""Loading a folder."""

import json
import os

import pytest
import safetensors.torch
import torch
from helpers import IDS, SHAPE, assert_same_logits, contents, edit_json, import_file, peak_growth, python
from reference import Twin, scramble

from modeling_tinyllm import TinyLM, Tokenizer

FOUR = {"config.json", "model.safetensors", "tokenizer.json", "modeling_tinyllm.py"}


def edit_weights(folder, changes):
    state = safetensors.torch.load((folder / "model.safetensors").read_bytes()) | changes
    safetensors.torch.save_file({k: v for k, v in state.items() if v is not None}, folder / "model.safetensors")


def test_round_trip(any_model, tokenizer, tmp_path):
    any_model.tokenizer = tokenizer
    any_model.save_pretrained(folder := tmp_path / "새 폴더" / "모델")
    state = torch.get_rng_state()
    loaded = TinyLM.from_pretrained(str(folder))
    assert torch.get_rng_state().equal(state) and not loaded.training
    assert_same_logits(loaded, any_model)
    assert loaded.config == any_model.config and loaded.tokenizer.vocab == tokenizer.vocab
    assert (loaded.head.weight is loaded.tok.weight) == loaded.config.tie_word_embeddings
    assert all(parameter.requires_grad for parameter in loaded.parameters())
    assert set(os.listdir(folder)) == FOUR


def test_format_version_1(folder):
    switches = {"activation": "gelu", "final_norm": "rmsnorm", "tie_word_embeddings": True, "head_bias": False}
    marks = {"model_type": "tinyllm", "format_version": 1, "eos_token_id": 0}
    assert json.loads((folder / "config.json").read_bytes()) == SHAPE | switches | marks
    loaded = Twin().load_state_dict(safetensors.torch.load_file(folder / "model.safetensors"), strict=False)
    assert loaded == (["head.weight"], [])


def test_a_folder_made_for_the_original_file(tmp_path):
    twin = scramble(Twin())
    safetensors.torch.save_file(dict(twin.named_parameters()), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"dropout": 0.1, "eos_token_id": [0, 3]}))
    assert_same_logits(TinyLM.from_pretrained(tmp_path), twin)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(model, folder, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    assert TinyLM.from_pretrained(folder).complete("Once", seed=1) == model.complete("Once", seed=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(model, folder, dtype):
    assert TinyLM.from_pretrained(folder, dtype=dtype).tok.weight.dtype == dtype
    model.to(dtype).save_pretrained(folder)
    assert_same_logits(TinyLM.from_pretrained(folder), model.float())


def test_a_stored_head_equal_to_the_embedding(model, folder):
    edit_weights(folder, {"head.weight": model.tok.weight.detach()})
    assert_same_logits(TinyLM.from_pretrained(folder), model)


def test_a_loaded_model_outlives_its_files(model, folder):
    loaded = TinyLM.from_pretrained(folder)
    for path in folder.iterdir():
        path.write_bytes(b"")
    assert loaded.complete("Once", seed=1) == model.complete("Once", seed=1)


def test_saving_after_the_download_has_gone(folder, tmp_path):
    code = "import os; from modeling_tinyllm import *; m = TinyLM.from_pretrained('.')\n"
    python("-c", code + "os.remove('modeling_tinyllm.py'); m.save_pretrained('../again')", cwd=folder)
    assert set(os.listdir(tmp_path / "again")) == FOUR


def test_a_subclass_keeps_its_buffers(folder):
    class Scaled(TinyLM):
        def __init__(self, **settings):
            super().__init__(**settings)
            self.register_buffer("scale", torch.empty(1).fill_(2), persistent=False)

    assert Scaled.from_pretrained(folder).scale.tolist() == [2]


def test_import_by_path_from_a_symlinked_snapshot(model, folder, tmp_path):
    (snapshot := tmp_path / "snapshot").mkdir()
    for n, path in enumerate(list(folder.iterdir())):
        (snapshot / path.name).symlink_to(path.rename(folder / f"blob{n}"))
    module = import_file(snapshot / "modeling_tinyllm.py")
    loaded, text = module.TinyLM.from_pretrained(snapshot), model.complete("Once", 9, seed=1)
    assert loaded.complete("Once", 9, seed=1) == text
    assert python(snapshot / "modeling_tinyllm.py", "Once", "-n", 9, "--seed", 1).stdout == f"Once{text}\n"
    blobs = contents(folder)
    loaded.half().save_pretrained(snapshot)
    assert contents(folder) == blobs


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_head": ...}, "lacks n_head"),
        ({"n_head": True}, "n_head must be an integer .* not True"),
        ({"d_ff": "64"}, "d_ff must be an integer .* not '64'"),
        ({"n_head": 5}, "5 does not divide 32"),
        ({"n_layer": 10_000_000}, "n_layer is 10000000, but the weights have 2"),
        ({"vocab_size": 10**12}, r"tok.weight has the shape \(300, 32\).*vocab_size 1000000000000"),
        ({"activation": "swish"}, "activation must be one of .* not 'swish'"),
        ({"head_bias": "false"}, "head_bias must be one of False, True"),
        ({"eos_token_id": 300}, "eos_token_id .* 0 to 299"),
        ({"format_version": 99}, "format_version 99 is newer"),
    ],
)
def test_bad_config(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"pos.weight": None}, "lack tensors.*pos.weight"),
        ({"extra": torch.ones(1)}, "unknown tensors.*extra"),
        ({"pos.weight": torch.ones(8, 32)}, r"pos.weight has the shape \(8, 32\), not \(16, 32\)"),
        ({"pos.weight": torch.ones(16, 32, dtype=torch.int32)}, "pos.weight holds torch.int32"),
        ({"pos.weight": torch.eye(16, 32).log()}, "pos.weight holds NaN or infinity"),
        ({"pos.weight": (-torch.eye(16, 32)).sqrt()}, "pos.weight holds NaN or infinity"),
        ({"head.weight": torch.ones(300, 32)}, "head.weight differs from tok.weight"),
    ],
)
def test_bad_tensors(folder, changes, message):
    edit_weights(folder, changes)
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer.*git lfs pull"),
        (lambda data: data[:-9], "cut short|cannot use .*config.json"),
    ],
)
def test_bad_files(folder, name, damage, message):
    (folder / name).write_bytes(damage((folder / name).read_bytes()))
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder)
    (folder / name).unlink()
    with pytest.raises(FileNotFoundError, match=f"{name} does not exist"):
        TinyLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"device": "gpu"}, "device 'gpu'"), ({"dtype": torch.int8}, "dtype must be"), ({"quantize": "int4"}, "'int4'")],
)
def test_bad_loading_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        TinyLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"{", "cannot read tokenizer.json"),
        (b"version https://git-lfs.github.com/spec/v1", "tokenizer.json is a Git LFS pointer"),
        (Tokenizer.from_characters([chr(i) for i in range(301)]).source, "301 tokens .* 300 rows"),
    ],
    ids=["broken", "pointer", "too long"],
)
def test_token_ids_need_no_usable_tokenizer(model, folder, source, message):
    (folder / "tokenizer.json").write_bytes(source)
    loaded = TinyLM.from_pretrained(folder)
    assert loaded.generate(IDS, 5, 0).equal(model.generate(IDS, 5, 0))
    with pytest.raises(ValueError, match=message):
        loaded.complete("a")


def test_a_subclass_with_a_constructor_of_its_own(model, folder):
    class Learner(TinyLM):
        def __init__(self, vocab_size, d_model, n_head, n_layer, block_size, lr=0.1):
            super().__init__(vocab_size, d_model, n_head, n_layer, 2 * d_model, block_size)

    assert_same_logits(Learner.from_pretrained(folder), model)
    edit_json(folder / "config.json", activation="relu")
    with pytest.raises(ValueError, match="'relu' from the weights, but 'gelu' from Learner's constructor"):
        Learner.from_pretrained(folder)


def test_loading_holds_one_copy_of_the_weights(tmp_path):
    TinyLM().save_pretrained(tmp_path)
    growth = peak_growth("from modeling_tinyllm import TinyLM", "TinyLM.from_pretrained(sys.argv[1])", tmp_path)
    assert growth < 1.25 * (tmp_path / "model.safetensors").stat().st_size


def test_only_saving_needs_numpy(folder):
    code = "import sys; sys.modules['numpy'] = None; from modeling_tinyllm import *; m = TinyLM.from_pretrained('.')\n"
    result = python("-c", code + "m.complete('a'); print('wrote'); m.save_pretrained('x')", cwd=folder, check=False)
    assert result.stdout == "wrote\n"
    assert "saving needs numpy: pip install 'safetensors[torch]'" in result.stderr
