"""Hugging Face llama folders and llama2.c checkpoints."""

import random
import re
import struct

import pytest
import safetensors.torch
import torch
from helpers import download, edit_json, train_bpe
from plain_gpt import transformers_model
from reference import scramble

from export import export as export_function

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 16}


def llama(seed=0, theta=10000.0, **settings):
    config = transformers.LlamaConfig(**SIZES | settings, rope_parameters={"rope_type": "default", "rope_theta": theta})
    return scramble(transformers.LlamaForCausalLM(config), seed)


def assert_agree(ours, theirs):
    ids = torch.randint(300, (2, 16))
    torch.testing.assert_close(ours(ids), theirs(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(12))
def test_random_llamas(export, tmp_path, seed):
    draw = random.Random(seed)
    flags = {name: draw.random() < 0.5 for name in ("tie_word_embeddings", "attention_bias", "mlp_bias")}
    numbers = {"rms_norm_eps": draw.choice([1e-6, 1e-5, 1e-2]), "num_key_value_heads": draw.choice([1, 2, 4])}
    theirs = llama(seed, draw.choice([50.0, 1e4, 5e5]), hidden_act=draw.choice(["silu", "gelu"]), **flags, **numbers)
    theirs.save_pretrained(tmp_path / "llama", max_shard_size=draw.choice(["20KB", "1GB"]))
    assert_agree(export(tmp_path / "llama"), theirs)


def test_a_config_from_transformers_4(export, tmp_path):
    (theirs := llama(theta=500.0)).save_pretrained(tmp_path / "llama")
    edit_json(tmp_path / "llama/config.json", rope_parameters=..., rope_theta=500, rope_scaling=None)
    assert_agree(export(tmp_path / "llama"), theirs)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"rope_parameters": {"rope_type": "llama3", "factor": 8}},
            "rope scaling, or other rotary speeds that follow no theta (rope_type 'llama3')",
        ),
        ({"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 2}}, "follow no theta (type 'linear')"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
    ],
)
def test_what_cannot_be_reproduced_is_named(export, tmp_path, settings, message):
    llama().save_pretrained(tmp_path / "llama")
    edit_json(tmp_path / "llama/config.json", **settings)
    assert message in export.refusal(tmp_path / "llama")


def test_keys_that_are_left_out_have_transformers_defaults(export, tmp_path):
    llama(hidden_size=64, num_attention_heads=32, max_position_embeddings=2048).save_pretrained(tmp_path / "llama")
    (tmp_path / "llama/generation_config.json").unlink()
    keys = ("max_position_embeddings", "num_attention_heads", "num_key_value_heads", "head_dim", "eos_token_id")
    edit_json(
        tmp_path / "llama/config.json", **dict.fromkeys((*keys, "rms_norm_eps", "hidden_act", "rope_parameters"), ...)
    )
    ours, theirs = export(tmp_path / "llama"), transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "llama")
    assert (ours.block_size, ours.config.eos_token_id) == (
        theirs.config.max_position_embeddings,
        theirs.config.eos_token_id,
    )
    assert_agree(ours, theirs)


@pytest.mark.parametrize("family", ["Llama", "GPT2"])
def test_a_tied_pair_that_is_stored_as_the_head_alone(export, tmp_path, family):
    theirs = transformers_model(family, tie_word_embeddings=True, vocab_size=300)
    theirs.save_pretrained(tmp_path / "run")
    state = {name: tensor for name, tensor in theirs.state_dict().items() if not re.search("embed_tokens|wte", name)}
    safetensors.torch.save_file(state, tmp_path / "run/model.safetensors")
    assert_agree(export(tmp_path / "run"), theirs)
    edit_json(tmp_path / "run/config.json", tie_word_embeddings=False)
    assert "did not match" in export.refusal(tmp_path / "run", "--force")


@pytest.mark.parametrize("is_live", [False, True])
def test_sampling_defaults_are_carried_and_named(tmp_path, is_live):
    theirs = llama()
    theirs.generation_config.update(do_sample=True, temperature=0.6, top_p=0.9)
    theirs.save_pretrained(tmp_path / "llama")
    report = export_function(theirs if is_live else tmp_path / "llama", tmp_path / "out")
    assert re.search("temperature 0.6.*top_p 0.9.*TinyLM's own methods do not", str(report), re.DOTALL)
    export_function(tmp_path / "out", tmp_path / "again")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "again").temperature == 0.6


def test_another_family_under_the_same_names_is_refused(export):
    model = llama()
    config = model.config.to_dict() | {"model_type": "gemma"}
    assert "model_type 'gemma'" in export.refusal({"model": model.state_dict(), "config": config})


def test_a_head_size_of_its_own(export, tmp_path):
    (theirs := llama(head_dim=16)).save_pretrained(tmp_path / "llama")
    assert_agree(export(tmp_path / "llama"), theirs)
    edit_json(tmp_path / "llama/config.json", num_attention_heads=8)
    assert "head_dim is in conflict" in export.refusal(tmp_path / "llama", "--force")


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"1.self_attn.q_proj": (16, 32), "1.self_attn.k_proj": (32, 32)}, "1.self_attn.q_proj.weight (16, 32)"),
        ({"0.self_attn.k_proj": (16, 30)}, "k_proj.weight has the shape (16, 30)"),
        ({"0.mlp.up_proj": ()}, "up_proj.weight has the shape ()"),
    ],
)
def test_a_misshapen_piece_of_a_layer_is_named(export, shapes, message):
    model = llama(num_key_value_heads=2)
    state = model.state_dict() | {f"model.layers.{name}.weight": torch.ones(shape) for name, shape in shapes.items()}
    assert message in export.refusal({"model": state, "config": model.config.to_dict()})


def as_llama2c(model):
    """A Hugging Face model's tensors under llama2.c's names, with rotary pairs as neighbours."""
    names = {"model.": "", "embed_tokens": "tok_embeddings", "lm_head": "output", "input_layernorm": "attention_norm"}
    names |= {"post_attention_layernorm": "ffn_norm", "self_attn": "attention", "mlp": "feed_forward"}
    names |= {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"} | {f"{c}_proj": f"w{c}" for c in "qkvo"}
    state = {}
    for name, tensor in model.state_dict().items():
        if "q_proj" in name or "k_proj" in name:
            tensor = tensor.view(-1, 8, 32)[:, [0, 4, 1, 5, 2, 6, 3, 7]].reshape(-1, 32)
        for theirs, own in names.items():
            name = name.replace(theirs, own)
        state[name] = tensor
    return state


def test_a_llama2c_checkpoint(export):
    theirs = llama(num_key_value_heads=2, rms_norm_eps=1e-5, tie_word_embeddings=True)
    resumed = {"init_from": "resume", "n_heads": 6, "max_seq_len": 256}
    checkpoint = {"model": as_llama2c(theirs), "model_args": {"n_heads": 4, "max_seq_len": 16}, "config": resumed}
    assert_agree(export(checkpoint), theirs)


def test_a_llama2c_story_ends_where_the_next_begins(export, tmp_path):
    train_bpe(specials=["<unk>", "<s>", "</s>"]).save(str(tmp_path / "tokenizer.json"))
    checkpoint = {"model": as_llama2c(llama()), "model_args": {"n_heads": 4, "max_seq_len": 16}}
    assert export(checkpoint).config.eos_token_id == [2, 1]


@pytest.mark.parametrize("tied", [False, True])
def test_a_llama2c_bin_file(export, tmp_path, tied):
    theirs = llama(theta=500.0, num_key_value_heads=2, rms_norm_eps=1e-5, tie_word_embeddings=tied)
    state = as_llama2c(theirs)
    kinds = ["tok_embeddings", "attention_norm", "wq", "wk", "wv", "wo", "ffn_norm", "w1", "w2", "w3", "norm"]
    tensors = [tensor for kind in kinds for name, tensor in state.items() if name.split(".")[-2] == kind]
    angles = torch.arange(16).outer(500 ** -(torch.arange(4) / 4))
    tensors += [angles.cos(), angles.sin(), *([] if tied else [state["output.weight"]])]
    header = struct.pack("<7i", 32, 48, 2, 4, 2, 300 if tied else -300, 16)
    (tmp_path / "model.bin").write_bytes(data := header + b"".join(tensor.numpy().tobytes() for tensor in tensors))
    assert_agree(export(tmp_path / "model.bin"), theirs)
    (tmp_path / "model.bin").write_bytes(data[:-4])
    assert "cut short" in export.refusal(tmp_path / "model.bin", "--force")


@pytest.mark.slow
def test_smollm2(export):
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct", *files)
    ours, theirs = export(folder), transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert sum(p.numel() for p in ours.parameters()) < 135e6 and ours.config.n_kv_head == 3
    ids = tokenizer("The 3 little foxes did not like the rain, so", return_tensors="pt").input_ids
    assert ours.tokenizer.encode("The 3 little foxes did not like the rain, so") == ids[0].tolist()
    greedy = theirs.generate(ids, max_new_tokens=100, do_sample=False, eos_token_id=None)
    assert greedy.size(1) == ids.size(1) + 100 and ours.generate(ids, 100, temperature=0).equal(greedy)
