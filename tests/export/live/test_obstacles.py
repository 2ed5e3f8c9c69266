"""A refusal names what the model has, and nothing else."""

import pytest
import torch
import torch.nn.functional as F
from plain_gpt import H, Plain, Rotary, largest_difference, masked, variant
from reference import attend
from speedrun import Speedrun

from export import export
from export.obstacles import Obstacle
from modeling_tinyllm import TinyLM

TRICKS = ["TOKEN_MIXING", "VALUE_EMBEDDINGS", "VALUE_RESIDUAL", "STREAM_SCALE", "EMBEDDING_AGAIN", "SKIP_CONNECTION"]
TRICKS += ["LOCAL_ATTENTION", "QK_GAINS_AFTER"]


def find_obstacles(model, tmp_path):
    with pytest.raises(ValueError, match="cannot express") as refusal:
        export(model, tmp_path)
    return [obstacle.name for obstacle in Obstacle if obstacle.value in str(refusal.value)]


@pytest.mark.parametrize("tricks", [*([trick] for trick in TRICKS), TRICKS])
def test_each_trick_is_named_alone_and_among_the_others(tmp_path, tricks):
    assert find_obstacles(Speedrun(tricks=tricks), tmp_path) == tricks


def norm_heads(x):
    return F.rms_norm(x.unflatten(-1, (H, -1)), (x.size(-1) // H,)).flatten(2)


def attend_nearby_by_baddbmm(self, q, k, v, ids, n):
    q, k, v = (part.unflatten(-1, (H, -1)).transpose(1, 2).flatten(0, 1) for part in (q, k, v))
    mask = torch.ones(ids.size(1), ids.size(1)).tril().triu(-7).log()
    return (torch.baddbmm(mask, q, k.mT).softmax(-1) @ v).unflatten(0, (-1, H)).transpose(1, 2).flatten(2)


def with_a_norm_inside():
    model = Plain()
    for layer in model.layers:
        layer.down = torch.nn.Sequential(torch.nn.RMSNorm(64), layer.down)
    return model


def with_a_second_table():
    kind = variant(embed=lambda self, ids: Plain.embed(self, ids) + self.kinds(ids % 2))
    return kind(kinds=torch.nn.Embedding(2, 32))


MODELS = {
    "OTHER_TABLE": with_a_second_table,
    "MLP_NORM": with_a_norm_inside,
    "ROUNDED_TABLES": lambda: Speedrun(tables=torch.bfloat16).float(),
    "LOCAL_ATTENTION": variant(attend=attend_nearby_by_baddbmm),
    "VALUE_NORM": variant(attend=lambda self, q, k, v, ids, n: attend(q, k, norm_heads(v), H)),
    "CLIPPING": variant(attend=lambda self, q, k, v, ids, n: masked(q, k, v.clamp(-8, 8), torch.tensor(True))),
}


@pytest.mark.parametrize("obstacle", MODELS)
def test_one_obstacle_is_not_taken_for_another(tmp_path, obstacle):
    assert find_obstacles(MODELS[obstacle](), tmp_path) == [obstacle]


@pytest.mark.parametrize("statistic", [torch.tanh, lambda y: F.normalize(y, dim=-1)])
def test_a_statistic_on_the_side_is_no_obstacle(tmp_path, statistic):
    model = Rotary()
    for layer in (model.layers[0].qkv, model.head):
        layer.register_forward_hook(lambda module, inputs, y: setattr(module, "seen", statistic(y).mean()))
    assert export(model, tmp_path).proved


def test_a_cap_that_is_no_round_number(tmp_path):
    model = variant(forward=lambda self, ids: 15 * (Plain.forward(self, ids) / 15).tanh() / 0.9)()
    assert export(model, tmp_path).config.logit_cap == pytest.approx(15 / 0.9)
    assert largest_difference(TinyLM.from_pretrained(tmp_path), model) < 2e-5
