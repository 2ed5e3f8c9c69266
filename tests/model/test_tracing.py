"""A pass of `TorchBackend` is a function of tensors, which torch can trace whole."""

import pytest
import torch

from modeling_tinyllm import Cache, TorchBackend, bind_kernels


class Decoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.parts = bind_kernels(model.requires_grad_(False))

    def forward(self, ids, positions, store):
        cache = Cache(store, positions, 7 if ids.size(1) == 1 else ids.size(1))
        return TorchBackend(self.parts, positions, cache).run(ids)


def compiled(decoder, inputs):
    torch.compiler.reset()
    return torch.compile(decoder, fullgraph=True, backend="eager")


def exported(decoder, inputs):
    return torch.export.export(decoder, tuple(tensor.clone() for tensor in inputs)).module()


@pytest.mark.parametrize("trace", [compiled, exported])
def test_a_traced_prompt_and_traced_steps_equal_forward(any_model, trace):
    ids, positions = torch.randint(300, (2, 7)), torch.arange(7).expand(2, 7)
    expected, decoder = any_model(ids).detach(), Decoder(any_model)
    cache = torch.zeros(2, 2, 2, any_model.config.head_counts[1], 7, any_model.config.d_head)
    prompt = (ids[:, :4].clone(), positions[:, :4].clone(), cache)
    torch.testing.assert_close(trace(decoder, prompt)(*prompt).view(2, 4, -1), expected[:, :4], atol=1e-4, rtol=0)
    step = trace(decoder, (ids[:, 4:5].clone(), positions[:, 4:5].clone(), cache))
    for t in range(4, 7):  # each step needs what the one before it wrote into the cache
        logits = step(ids[:, t : t + 1].clone(), positions[:, t : t + 1].clone(), cache)
        torch.testing.assert_close(logits, expected[:, t], atol=1e-4, rtol=0)
