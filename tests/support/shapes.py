"""Small models for the formats of other runtimes: one for each fold, and the lesson's Korean one."""

import functools
import random

import torch
from helpers import ARCHITECTURES, ROOT, TEXT, import_file, tiny

from modeling_tinyllm import TinyLM, Tokenizer

LLAMA = ARCHITECTURES["llama"] | {"final_norm": "rmsnorm"}
BIASED_HEAD = {"tie_word_embeddings": False, "head_bias": True}
NANOCHAT = {
    "activation": "relu2",
    "norm": "rmsnorm",
    "positions": "rope",
    "qk_norm": True,
    "tie_word_embeddings": False,
}

# The switches, whether the layers have biases, and the architecture in transformers and in llama.cpp.
SHAPES = {
    "default": ({}, True, "gpt2", "gpt2"),
    "minigpt": (ARCHITECTURES["minigpt"], True, "gpt2", "gpt2"),
    "nanogpt": ({"final_norm": "layernorm"}, True, "gpt2", "gpt2"),
    "rmsnorms": ({"norm": "rmsnorm", "n_kv_head": 2, **BIASED_HEAD}, True, "gpt2", "gpt2"),
    "no final norm": ({"final_norm": "none", "activation": "relu", **BIASED_HEAD}, True, "gpt2", "gpt2"),
    "wide heads": ({"head_size": 12, "final_norm": "layernorm"}, True, "gpt2", "gpt2"),
    "learned silu": ({"activation": "silu", "norm": "rmsnorm", "final_norm": "layernorm"}, True, "gpt2", None),
    "rotary": ({"positions": "rope", "rope_theta": 50.0, "n_kv_head": 1}, True, "gpt_neox", "gptneox"),
    "rotary silu": ({"positions": "rope", "activation": "silu"}, True, "gpt_neox", "llama"),
    "llama": (LLAMA | {"n_kv_head": 2, "rope_theta": 500.0}, False, "llama", "llama"),
    "llama with biases": (LLAMA | BIASED_HEAD | {"head_size": 6}, True, "llama", "llama"),
    "gated layernorms": (LLAMA | {"norm": "layernorm", "final_norm": "layernorm"}, True, "llama", "llama"),
    "gated gelu": (LLAMA | {"activation": "gelu"}, False, "llama", None),
    "qwen3": (LLAMA | {"qk_norm": True, "head_size": 16, "n_kv_head": 2}, False, "qwen3", "qwen3"),
    "speedrun": (NANOCHAT, False, "qwen3", "qwen3"),
    "nanochat": (NANOCHAT | {"logit_cap": 5.0, "n_kv_head": 2}, False, "nanochat", None),
    "post-norm": (ARCHITECTURES["post-norm"] | BIASED_HEAD, True, "opt", None),
    "post-norm and a final one": ({"norm_first": False, "final_norm": "layernorm"}, True, "opt", None),
    "gated learned": ({"gated_mlp": True}, True, None, None),
}
DIALOGUE = "고객: 배송은 언제 오나요?\n상담원: 내일 도착합니다.\n\n고객: 환불 되나요?\n상담원: 네, 됩니다.\n\n"


@torch.no_grad()
def build_shape(name, tokenizer=None, **settings):
    switches, has_biases, *_ = SHAPES[name]
    model = tiny(**switches | settings)
    for key, parameter in model.named_parameters():
        if key.endswith("bias") and not has_biases:
            parameter.zero_()
        if name == "nanochat" and key.endswith(("q_norm.weight", "k_norm.weight")):
            parameter.fill_(1)
    if name == "nanochat":
        model.tok.weight.copy_(torch.nn.functional.rms_norm(model.tok.weight, [model.config.d_model], eps=1e-3))
    model.tokenizer = tokenizer
    return model


@functools.cache
def train_korean():
    """The lesson's model and chat format, which has learned two answers."""
    lesson = import_file(ROOT / "examples/minigpt.py")
    tokenizer = Tokenizer.from_text(DIALOGUE)
    tokenizer.chat_template = lesson.CHAT_TEMPLATE
    torch.manual_seed(0)
    model = TinyLM(tokenizer.vocab_size, 64, 4, 2, 256, lesson.WINDOW, **ARCHITECTURES["minigpt"])
    model.tokenizer = tokenizer
    lesson.train(model, torch.tensor(tokenizer.encode(DIALOGUE * 60)), 200)
    return model.eval()


def make_texts(count, source=TEXT + " 1234567 I'LL  \t\r\n<|eot|>"):
    """Stretches of the source, run together."""
    draw = random.Random(0)
    starts = ([draw.randrange(len(source)) for _ in range(draw.randint(1, 6))] for _ in range(count))
    return ["".join(source[start : start + draw.randint(1, 14)] for start in own) for own in starts]


def measure_divergence(logits, theirs):
    ours = logits.double().log_softmax(-1)
    return float((ours.exp() * (ours - theirs.double().log_softmax(-1))).sum(-1).mean())
