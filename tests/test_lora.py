"""What peft trains is what it merges."""

import pytest
import torch
from helpers import IDS, from_transformers, tiny

peft = pytest.importorskip("peft")


def logits(model):
    output = model(IDS)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("targets", [["self_attn"], ["out_proj"], ["linear1", "linear2"]])
@pytest.mark.parametrize("through_transformers", [False, True])
def test_lora_trains_and_merges(export, targets, through_transformers):
    model = tiny()
    if through_transformers:
        export(model.state_dict(), "--transformers")
        model = from_transformers(export.out)
    before = logits(model).detach()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).train()
    logits(model).square().mean().backward()
    assert all(p.grad is not None and p.grad.any() for name, p in model.named_parameters() if "lora_" in name)
    with torch.no_grad():
        adapted = logits(model.eval())
        assert (adapted - before).abs().max() > 0.1
        torch.testing.assert_close(logits(model.merge_and_unload()), adapted, atol=1e-4, rtol=0)
