"""What peft trains is what it merges."""

import pytest
import torch
from helpers import ARCHITECTURES, IDS, from_transformers, tiny

from modeling_tinyllm import TinyLM

peft = pytest.importorskip("peft")


def logits(model):
    output = model(IDS)
    return getattr(output, "logits", output)


@pytest.mark.parametrize("architecture", ["tinylm", "format 3"])
def test_all_linear_trains_every_matrix_of_a_block(export, architecture):
    before = export(tiny(**ARCHITECTURES[architecture]).state_dict(), "--transformers").state_dict()
    model = peft.get_peft_model(from_transformers(export.out), peft.LoraConfig(target_modules="all-linear")).train()
    model(IDS, labels=IDS).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()
    adapted = logits(model.eval())
    model.merge_and_unload().save_pretrained(export.out)
    merged = TinyLM.from_pretrained(export.out)
    torch.testing.assert_close(merged(IDS), adapted, atol=1e-4, rtol=0)
    moved = {name for name, tensor in merged.state_dict().items() if not tensor.equal(before[name])}
    assert moved == {name for name, tensor in before.items() if name.startswith("blocks") and tensor.dim() == 2}


@pytest.mark.parametrize("targets", [["self_attn"], ["out_proj"], ["linear1", "linear2"]])
@pytest.mark.parametrize("through_transformers", [False, True])
@pytest.mark.parametrize("architecture", ["tinylm", "format 3"])
def test_lora_trains_and_merges(export, targets, through_transformers, architecture):
    model = tiny(**ARCHITECTURES[architecture])
    if through_transformers:
        export(model.state_dict(), "--transformers")
        model = from_transformers(export.out)
    before = logits(model).detach()
    if architecture == "format 3" and targets == ["self_attn"]:  # peft takes that module's matrix to be (3 * d, d)
        targets = ["in_proj"] if through_transformers else ["out_proj", "linear1"]
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False)).train()
    logits(model).square().mean().backward()
    assert all(p.grad is not None and p.grad.any() for name, p in model.named_parameters() if "lora_" in name)
    with torch.no_grad():
        adapted = logits(model.eval())
        assert (adapted - before).abs().max() > 0.1
        torch.testing.assert_close(logits(model.merge_and_unload()), adapted, atol=1e-4, rtol=0)
