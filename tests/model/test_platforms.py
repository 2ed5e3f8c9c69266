"""Faults of Windows and MPS, acted out on this machine as their reports describe them. Neither was at hand."""

import errno
import sys

import pytest
import torch
import torch.nn.functional as F
from helpers import IDS, WIDE, python, seeded, tiny

from modeling_tinyllm import Sampler, TinyLM


def test_windows_does_not_get_the_scalar_int8_kernel(tmp_path, monkeypatch):
    tiny(**WIDE).save_pretrained(tmp_path)
    model, calls = TinyLM.from_pretrained(tmp_path, quantize="int8"), []
    monkeypatch.setattr(torch, "_weight_int8pack_mm", lambda *args: calls.append(args))
    monkeypatch.setattr(sys, "platform", "win32")
    assert model.generate(IDS, 3).shape == (1, 9) and not calls


def test_a_closed_pipe_on_windows_is_quiet():
    code = f"""
import sys, modeling_tinyllm
def closed(text):
    raise OSError({errno.EINVAL}, "Invalid argument")
sys.platform, sys.stdout.write = "win32", closed
sys.exit(modeling_tinyllm.main(["Once"]))
"""
    result = python("-c", code, check=False)
    assert (result.returncode, result.stderr) == (141, "")


def test_mps_gets_contiguous_tensors_and_a_mask_of_its_own(model, monkeypatch):
    def fragile(q, k, v, mask=None, dropout=0.0, is_causal=False, sound=F.scaled_dot_product_attention):
        assert q.is_contiguous() and k.is_contiguous() and v.is_contiguous() and not is_causal
        return sound(q, k, v, mask, dropout)

    logits, tokens = model(IDS), model.generate(IDS, 20, temperature=0)
    monkeypatch.setattr(F, "scaled_dot_product_attention", fragile)
    monkeypatch.setattr(torch.Tensor, "is_mps", True, raising=False)
    torch.testing.assert_close(model(IDS), logits)
    assert model.generate(IDS, 20, temperature=0).equal(tokens)


class CalledMps(str):
    """A device's name, which claims to be of another type."""

    type = "mps"


@pytest.mark.parametrize("top_k", [None, 5])
def test_noise_of_minus_zero_is_harmless(model, monkeypatch, top_k):
    def draw_noise(sampler, shape, device, pick, honest=Sampler.draw_noise):
        return honest(sampler, shape, CalledMps("cpu"), pick)

    monkeypatch.setattr(Sampler, "draw_noise", draw_noise)
    monkeypatch.setattr(torch.Tensor, "exponential_", lambda self, generator: self.fill_(-0.0))
    rows = IDS.expand(2, -1)
    assert model.generate(rows, 5, top_k=top_k, generator=seeded(0)).equal(model.generate(rows, 5, temperature=0))
