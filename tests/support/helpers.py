import contextlib
import importlib
import importlib.util
import io
import json
import os
import subprocess
import sys
import unittest.mock
import zipfile
from pathlib import Path

import pytest
import torch
from reference import scramble

import modeling_tinyllm

# What `tiny` and `scripted` build. test_onnx.py runs the tests of generation, text and scoring again on its class.
TinyLM = importlib.import_module(os.environ.get("TINYLM_MODULE", "modeling_tinyllm")).TinyLM
ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
SPECIALS = ["<|endoftext|>", "<|user|>", "<|assistant|>", "<|eot|>"]
SHAPE = {"vocab_size": 300, "d_model": 32, "n_head": 4, "n_layer": 2, "d_ff": 64, "block_size": 16}
ARCHITECTURES = {
    "tinylm": {},
    "minigpt": {"activation": "relu", "final_norm": "layernorm", "tie_word_embeddings": False, "head_bias": True},
    "gpt2": {"activation": "gelu_tanh", "final_norm": "layernorm"},
    "llama": {"activation": "silu", "norm": "rmsnorm", "gated_mlp": True, "positions": "rope", "norm_eps": 1e-6},
    "post-norm": {"activation": "relu", "norm_first": False, "final_norm": "none"},
    "format 3": {"activation": "relu2", "positions": "rope", "qk_norm": True, "logit_cap": 5.0},
}
ARCHITECTURES["format 3"] |= {"n_kv_head": 2, "head_size": 6}
SWITCHES = {
    "activation": ["gelu", "relu", "gelu_tanh", "silu", "relu2"],
    "norm": ["layernorm", "rmsnorm"],
    "norm_first": [True, False],
    "norm_eps": [None, 1e-2],
    "final_norm": ["rmsnorm", "layernorm", "none"],
    "gated_mlp": [False, True],
    "positions": ["learned", "rope"],
    "rope_theta": [10000.0, 50.0],
    "tie_word_embeddings": [True, False],
    "head_bias": [False, True],
    "n_kv_head": [None, 1],
    "head_size": [None, 6, 16],
    "qk_norm": [False, True],
    "logit_cap": [None, 3.0],
}
WIDE = {"vocab_size": 1100, "d_model": 512, "n_layer": 1, "d_ff": 1024, "block_size": 32}  # reaches every fast kernel
TEXT = (
    "Once upon a time, there was a little fox. She didn't like the rain, so she'd hide in 12 boxes!\n\n"
    '"We\'ll see," said the owl.  고객: 안녕하세요, 배송은 언제 오나요? 상담원: 내일 도착합니다. café 🦊🦉\n'
)
IDS = torch.tensor([[5, 17, 42, 9, 30, 21]])


def tiny(seed=0, **settings):
    return scramble(TinyLM(**SHAPE | settings), seed)


def any_switches(draw):
    return {name: draw.choice(values) for name, values in SWITCHES.items()}


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def python(*args, check=True, env=None, cwd=ROOT, **options):
    command = [sys.executable, *map(str, args)]
    result = subprocess.run(command, capture_output=True, cwd=cwd, env=os.environ | (env or {}), timeout=600, **options)
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def edit_json(path, **changes):
    """Set keys; `...` removes one."""
    content = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}), "utf-8")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@torch.no_grad()
def assert_same_logits(model, other, tolerance=0.0):
    torch.testing.assert_close(model.eval()(IDS), other.eval()(IDS), atol=tolerance, rtol=0)


def download(name, *files):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return [Path(hub.hf_hub_download(name, file)) for file in files][0].parent
    except hub.errors.LocalEntryNotFoundError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded")


def train_bpe(vocab_size=300, specials=SPECIALS, full_alphabet=True, prefix_space=False):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet() if full_alphabet else []
    settings = {"vocab_size": vocab_size, "special_tokens": specials, "initial_alphabet": alphabet}
    tokenizer.train_from_iterator([TEXT], trainers.BpeTrainer(show_progress=False, **settings))
    return tokenizer


def train_sentencepiece(text=TEXT, **settings):
    pytest.importorskip("transformers")  # which export converts it with
    sentencepiece, proto = pytest.importorskip("sentencepiece"), io.BytesIO()
    settings = {"vocab_size": 400, "hard_vocab_limit": False, "minloglevel": 2, "character_coverage": 1.0} | settings
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(text.split("\n")), model_writer=proto, **settings)
    return sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())


def scripted(tokenizer, tokens, after=1, **settings):
    """A plain model that writes these tokens in turn after a prompt of `after` tokens: its logits follow position."""
    shape = {"vocab_size": tokenizer.vocab_size, "d_model": 96, "n_layer": 1, "block_size": 96}
    model = TinyLM(**SHAPE | shape | settings, tie_word_embeddings=False).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.blocks.norm.weight.fill_(1)
        for position in range(model.block_size):
            model.pos.weight[position, position] = 1
            model.head.weight[tokens[(position + 1 - after) % len(tokens)], position] = 100
    model.tokenizer = tokenizer
    return model


class Reads(torch.overrides.TorchFunctionMode):
    """Collects each batch of ids that a model embeds. Unlike a hook, it leaves the model on its cached path."""

    def __init__(self, model):
        self.table, self.batches = model.tok.weight, []

    def __enter__(self):
        super().__enter__()
        self.patches = contextlib.ExitStack()
        if TinyLM is not modeling_tinyllm.TinyLM:
            run = sys.modules[TinyLM.__module__].Run

            def call(own, *args, honest=run.__call__):
                result = honest(own, *args)
                self.batches.append(own.ids.tolist())
                return result

            self.patches.enter_context(unittest.mock.patch.object(run, "__call__", call))
        return self.batches

    def __exit__(self, *error):
        self.patches.close()
        return super().__exit__(*error)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.embedding and args[1] is self.table:
            self.batches.append(args[0].tolist())
        return function(*args, **kwargs or {})


def runs_cached(model):
    with Reads(model) as reads:
        model.generate(IDS, 2)
    return len(reads[-1][0]) == 1


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def rezip(path):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(path.with_stem("again"), "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return path.with_stem("again")


def import_file(path):
    spec = importlib.util.spec_from_file_location("downloaded", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def from_transformers(folder, **options):
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def auto_tokenizer(folder):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder, trust_remote_code=True)


def peak_growth(setup, work, *args, field="VmHWM"):
    """How many bytes a new process's peak memory, or another field of its status, rises while it does the work."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    peak = f"int(re.search(r'{field}:\\s*(\\d+)', open('/proc/self/status').read())[1]) * 1024"
    code = f"import re, sys\n{setup}\nbefore = {peak}\n{work}\nprint({peak} - before)"
    return int(python("-c", code, *args).stdout.split()[-1])
