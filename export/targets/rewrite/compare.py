"""How far another runtime's files are from the model, and whether that is faithful."""

from collections.abc import Callable

import torch
from torch import Tensor

from modeling_tinyllm import TinyLM

from ...options import name_option
from ...proof import Evidence, Proof, prove
from ...report import Facts, count_parameters

# The second number is a share of the largest logit.
LIMITS = {"float32": (1e-4, 0.01), "float16": (1e-3, 0.03), "bfloat16": (0.02, 0.2), "q8_0": (0.02, 0.3)}


def make_samples(model: TinyLM, used: Tensor) -> list[Tensor]:
    """Random ids, and texts that the model writes itself."""
    generator = torch.Generator().manual_seed(0)
    drawn = used[torch.randint(len(used), (1, min(256, model.block_size)), generator=generator)]
    written = model.generate(drawn[:, :8].T, min(32, model.block_size) - 1, generator=generator)
    return [drawn, written.where(torch.isin(written, used), used[0])]


def compare_logits(model: TinyLM, run: Callable[[Tensor], Tensor], dtype: str, evidence: Evidence | None) -> Proof:
    """`run` gives the written model's logits. Rows that no token has are banned in `model`, and may differ."""
    rows = model.tokenizer.vocab.values() if model.tokenizer else range(model.vocab_size)
    used = torch.tensor(sorted(set(rows)))
    divergences = []
    errors = []
    largest = 1.0
    for ids in make_samples(model, used):
        ours = model(ids)[..., used]
        theirs = run(ids)[..., used]
        expected, found = (logits.flatten(0, 1).double().log_softmax(1) for logits in (ours, theirs))
        divergences.append((expected.exp() * (expected - found)).sum(1))
        errors.append((ours - theirs).abs().max())
        largest = max(largest, float(ours.abs().max()))
    divergence = abs(float(torch.cat(divergences).mean()))
    error = float(torch.stack(errors).max())

    most_divergence, share = LIMITS[dtype]
    figures = f"a mean KL divergence of {divergence:.2g}, and logits within {error:.2g}"
    if not (divergence <= most_divergence and error <= share * largest):
        advice = "ship the model folder" if dtype == "float32" else f"leave {name_option('dtype')} out"
        limits = f"the limits are {most_divergence:g} and {share * largest:.2g}"
        raise ValueError(f"in this format and {dtype}, the model would change too much ({figures}; {limits}): {advice}")
    compared = Proof({"check": f"read back and run in torch, it matches the model: {figures}"})
    proof = prove(model, evidence, torch.float32)
    if proof.max_error is not None and proof.tolerance is not None:
        proof = proof._replace(max_error=proof.max_error + error, tolerance=proof.tolerance + share * largest)
    claim = f"As exported, it matched the model that it was made from with {figures}."
    return proof.join(compared)._replace(claim=claim, divergence=divergence)


def describe_growth(model: TinyLM, rewritten: TinyLM) -> Facts:
    old, new = model.config, rewritten.config
    if count_parameters(rewritten) <= count_parameters(model):
        return {}
    sizes = {"d_model": "width", "n_head": "heads", "d_ff": "MLP units", "n_layer": "layers"}
    sizes |= {"vocab_size": "tokens", "block_size": "positions"}
    grown = [key for key in sizes if getattr(old, key) < getattr(new, key)]
    changes = [f"{sizes[key]} from {getattr(old, key)} to {getattr(new, key)}" for key in grown]
    others = {
        "an output layer of its own": old.tie_word_embeddings and not new.tie_word_embeddings,
        "keys and values for each head": old.n_kv_head and not new.n_kv_head,
        "a gate in each MLP": new.gated_mlp and not old.gated_mlp,
    }
    changes += [name for name in others if others[name]]
    counts = f"from {count_parameters(model):,} to {count_parameters(rewritten):,} parameters"
    return {"grown": f"{counts}, to fit that architecture\n{', '.join(changes)}"}
