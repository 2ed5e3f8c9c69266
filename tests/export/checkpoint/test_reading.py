"""The right weights and the right tokenizer, from files as people leave them."""

import argparse
import json
import zoneinfo

import pytest
import safetensors.torch
import torch
import torch.nn.utils.prune
from helpers import TEXT, assert_same_logits, edit_json, rezip, train_bpe
from reference import Twin, scramble


@pytest.fixture
def twin():
    return scramble(Twin())


@pytest.fixture
def run(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text('{"n_head": 4}')
    return tmp_path / "run"


def test_an_older_file_beside_the_weights_is_not_read(export, twin, run):
    torch.save(twin.state_dict(), run / "pytorch_model.bin")
    torch.save(Twin().state_dict(), run / "pytorch_model_old.bin")
    assert_same_logits(export(run), twin)


def test_only_the_shards_that_the_index_names_are_read(export, twin, run):
    shards = {
        name: f"model-0000{n % 2 + 1}-of-00002.safetensors" for n, (name, _) in enumerate(twin.named_parameters())
    }
    for shard in set(shards.values()):
        safetensors.torch.save_file({k: v for k, v in twin.named_parameters() if shards[k] == shard}, run / shard)
    safetensors.torch.save_file(dict(Twin().named_parameters()), run / "model-00003-of-00003.safetensors")
    (run / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    assert_same_logits(export(run), twin)


def test_two_sets_in_a_folders_file_are_not_merged(export, twin, run):
    torch.save({"model": twin.state_dict(), "ema": Twin().state_dict()}, run / "pytorch_model.bin")
    assert "model, ema. Choose with --weights" in export.refusal(run)
    assert_same_logits(export(run, "--weights", "model"), twin)


def test_a_checkpoint_that_was_zipped_again(export, twin):
    torch.save(twin.state_dict(), export.checkpoint)
    assert_same_logits(export(rezip(export.checkpoint), "--n-head", 4), twin)


class Trainer:
    class Settings:
        def __init__(self):
            self.n_head = 4


def test_a_nested_class_and_a_time_zone(export, twin):
    checkpoint = {"model": twin.state_dict(), "config": Trainer.Settings(), "zone": zoneinfo.ZoneInfo("UTC")}
    assert_same_logits(export(checkpoint), twin)


def test_the_legacy_format_with_a_namespace(export, twin):
    checkpoint = {"model": twin.state_dict(), "args": argparse.Namespace(n_head=4)}
    torch.save(checkpoint, export.checkpoint, _use_new_zipfile_serialization=False)
    if torch.__version__ < "2.14" or export.run(export.checkpoint) == 0:
        assert_same_logits(export(export.checkpoint, "--force"), twin)
    else:  # torch 2.16 reads that format only by running it
        assert "torch's before 1.6" in export.error and "save only the weights" in export.error


def test_pruning_masks_are_applied(export, twin):
    torch.nn.utils.prune.l1_unstructured(twin.blocks.layers[0].linear1, "weight", 0.5)
    assert_same_logits(export(twin.state_dict(), "--n-head", 4), twin, 1e-5)


def test_an_accelerate_state_folder(export, twin, tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    accelerator.prepare(twin, torch.optim.Adam(twin.parameters()))
    accelerator.save_state(tmp_path / "state")
    assert "--n-head N" in export.refusal(tmp_path / "state")
    assert_same_logits(export(tmp_path / "state", "--n-head", 4), twin)


def test_a_lora_adapter_gets_its_next_step(export, twin, tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(twin, peft.LoraConfig(target_modules=["linear1"]))
    model.save_pretrained(tmp_path / "lora")
    for source in (tmp_path / "lora", tmp_path / "lora/adapter_model.safetensors", model.state_dict()):
        assert "merge_and_unload" in export.refusal(source)


SIDE_FILES = {
    "an added word": {"added_tokens_decoder": {"300": {"content": "owlet", "special": False}}},
    "named special tokens": {"bos_token": "<s>", "eos_token": "<stop>", "pad_token": "<pad>"},
    "add_bos_token": {"bos_token": "<s>", "add_bos_token": True},
    "add_prefix_space": {"add_prefix_space": True},
}


@pytest.mark.parametrize("side_file", SIDE_FILES)
@pytest.mark.parametrize("has_tokenizer_json", [False, True])
def test_the_tokenizer_is_autotokenizers(export, run, side_file, has_tokenizer_json):
    transformers = pytest.importorskip("transformers")
    torch.save(Twin(vocab_size=301).state_dict(), run / "pytorch_model.bin")
    trained = train_bpe(specials=["<|endoftext|>", "<s>", "<stop>", "<pad>"])
    trained.model.save(str(run))
    if has_tokenizer_json:
        trained.save(str(run / "tokenizer.json"))
    (run / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    edit_json(run / "tokenizer_config.json", **SIDE_FILES[side_file])
    theirs, model = transformers.AutoTokenizer.from_pretrained(run), export(run)
    text = f"{TEXT}the owlet<s><stop><pad><|endoftext|>"
    ids = model.tokenizer.encode(text)
    assert ids == theirs(text).input_ids and model.config.eos_token_id == theirs.eos_token_id
    assert model.tokenizer.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
