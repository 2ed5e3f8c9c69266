"""What the proof says holds for the whole model: its own mask, every id, a batch, eval mode and half precision."""

import copy
import dataclasses
import functools
import re

import pytest
import torch
import torch.nn.functional as F
from plain_gpt import WINDOW, D, H, Plain, Rotary, V, largest_difference, masked, transformers_model, variant
from torch import nn

from export import export
from modeling_tinyllm import TinyLM


def assert_exports(model, folder, theirs=None, without=(), **options):
    report = export(model, folder, **options)
    assert report.proved and report.max_error <= report.tolerance < 1e-3
    assert largest_difference(TinyLM.from_pretrained(folder), theirs or model.eval(), without) < 1e-4
    return report


def refusal(model, folder, **options):
    with pytest.raises(ValueError) as caught:
        export(model, folder / "out", **options)
    assert not (folder / "out").exists()
    return str(caught.value)


# Masks


def test_a_sliding_window_is_named_with_the_block_size_that_does(tmp_path):
    model = transformers_model("Mistral", sliding_window=8)
    assert "attends to the last 8 tokens: block_size=8 would do" in refusal(model, tmp_path)
    assert_exports(model, tmp_path, block_size=8)


def nearby(self, q, k, v, ids, n):
    return masked(q, k, v, torch.ones(ids.size(1), ids.size(1)).triu(1 - self.reaches[n]).bool())


@pytest.mark.parametrize(("reaches", "block"), [((9, 9), 0), ((99, 9), 1), ((20, 9), 1)])
def test_local_attention_in_any_block(tmp_path, reaches, block):
    model = variant(attend=nearby)(reaches=reaches, window_size=9)
    assert "attends to the last" in (message := refusal(model, tmp_path)) and "block_size=9 would do" in message
    assert_exports(model, tmp_path, block_size=9)


def test_a_shorter_window_is_not_advised_where_it_would_not_do(tmp_path):
    model = variant(attend=nearby, forward=lambda self, ids: Plain.forward(self, ids).sin())(reaches=(9, 9))
    assert "would do" not in (message := refusal(model, tmp_path)) and "after the head" in message


class OptionalMask(Plain):
    def forward(self, ids, mask=None):
        self.visible = self.default(ids.size(1)) if mask is None else mask
        return super().forward(ids)

    def attend(self, q, k, v, ids, n):
        parts = [part.unflatten(-1, (H, -1)).transpose(1, 2) for part in (q, k, v)]
        return F.scaled_dot_product_attention(*parts, self.visible).transpose(1, 2).flatten(2)


DEFAULT_MASKS = {
    "attends to the last 12 tokens": lambda T: torch.ones(T, T).tril().triu(-11).bool(),
    "its mask is not causal": lambda T: torch.ones(T, T).tril().bool() | (torch.arange(T) < 3),
    "as ALiBi": lambda T: torch.ones(T, T).tril().log() + torch.arange(T) / 9,
}


@pytest.mark.parametrize("obstacle", DEFAULT_MASKS)
def test_a_mask_of_ours_never_replaces_the_models(tmp_path, obstacle):
    assert obstacle in refusal(OptionalMask(default=DEFAULT_MASKS[obstacle]), tmp_path)


def test_a_model_with_no_mask_of_its_own_gets_one_unless_it_says_that_it_is_not_causal(tmp_path):
    assert "no causal mask" in refusal(transformers_model("Llama", is_causal=False), tmp_path)
    assert "no causal mask" in refusal(OptionalMask(default=lambda T: None, is_causal=False), tmp_path)
    model = OptionalMask(default=lambda T: None)
    report = assert_exports(model, tmp_path, lambda ids: model(ids, torch.ones(WINDOW, WINDOW).tril().bool()))
    assert "mask: a causal mask" in str(report)


# Ids


def restarting(self, ids):
    places = torch.arange(ids.size(1))
    return self.tok(ids) + self.pos(places - torch.where(ids == 7, places, 0).cummax(1).values)


def in_python(self, ids):
    return Plain.forward(self, ids) + (41 in ids.flatten().tolist())


SPECIAL_IDS = {
    "positions restart": (7, {"embed": restarting}),
    "a segment": (7, {"embed": lambda s, i: Plain.embed(s, i) + s.pos((i == 7).cumsum(1).clamp(max=1))}),
    "documents": (
        9,
        {"attend": lambda s, q, k, v, i, n: masked(q, k, v, (d := (i == 9).cumsum(1))[:, None] == d[..., None])},
    ),
    "mapped by a clamp": (V - 1, {"forward": lambda s, i: Plain.forward(s, i.clamp(max=V - 2))}),
    "mapped by a table": (
        44,
        {"forward": lambda s, i: Plain.forward(s, torch.arange(V).index_fill(0, torch.tensor(44), 3)[i])},
    ),
    "read in Python": (41, {"forward": in_python}),
    "skipped in one block only": (0, {"attend": lambda s, q, k, v, i, n: masked(q, k, v, (i[:, None] > 0) | (n == 0))}),
    "special only at the start": (2, {"forward": lambda s, i: Plain.forward(s, i) * (1 + (i[:, :1, None] == 2))}),
}


@pytest.mark.parametrize("case", SPECIAL_IDS)
def test_an_id_that_is_treated_otherwise_is_named(tmp_path, case):
    token, methods = SPECIAL_IDS[case]
    assert f"treats the id {token} unlike the others" in refusal(variant(**methods)(), tmp_path)


def test_one_rare_id_among_thousands(tmp_path):
    model = variant(forward=lambda self, ids: Plain.forward(self, ids.where(ids != 2900, 5)))(vocab_size=3000)
    assert "the id 2900 unlike" in refusal(model, tmp_path)


def test_one_odd_row_of_a_table_too_large_to_run_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("export.live.every_id.BUDGET", 0)
    model = Plain(vocab_size=3000)
    model.tok.max_norm = 3.0
    model.tok.weight.data[1234, 0] = 3.0
    assert "id 1234" in refusal(model, tmp_path)


def skipping(is_real, **methods):
    return variant(attend=lambda self, q, k, v, ids, n: masked(q, k, v, is_real(ids)[:, None]), **methods)()


PADDING = {
    "ids != 1": ([1], lambda: skipping(lambda ids: ids != 1)),
    "ids > 0": ([0], lambda: skipping(lambda ids: ids > 0)),
    "isin": ([0, V - 1], lambda: skipping(lambda ids: ~torch.isin(ids, torch.tensor([0, V - 1])))),
    "positions skip it too": (
        [0],
        lambda: skipping(lambda i: i > 0, embed=lambda s, i: s.pos(((i > 0).cumsum(1) - 1).clamp(min=0)) + s.tok(i)),
    ),
}


@pytest.mark.parametrize("case", PADDING)
def test_pure_padding_passes_and_the_card_says_so(tmp_path, case):
    ids, make = PADDING[case]
    report = assert_exports(make(), tmp_path, without=ids)
    export(tmp_path, tmp_path)
    listed = ", ".join(map(str, ids))
    assert f"skips the id {listed}," in str(report)
    assert f"skipped the id {listed} as padding" in (tmp_path / "README.md").read_text()


def test_an_id_that_text_has_is_no_padding(tmp_path):
    letters = [chr(65 + n) for n in range(V - 1)]
    assert "gives it to the text '\\n'" in refusal(skipping(lambda ids: ids != 0), tmp_path, tokenizer=["\n", *letters])
    assert export(skipping(lambda ids: ids != 0), tmp_path, tokenizer=["<pad>", *letters]).proved


def test_an_id_that_starts_every_text_is_no_padding(tmp_path):
    letters = [chr(65 + n) for n in range(V - 1)]
    pair = (lambda text: [0, *(letters.index(c) + 1 for c in text)], lambda ids: [letters[i - 1] for i in ids if i])
    assert "the tokenizer starts a text with it" in refusal(skipping(lambda ids: ids != 0), tmp_path, tokenizer=pair)


def test_an_id_that_only_the_loss_ignores_is_an_id_like_any_other(tmp_path):
    def forward(self, ids):
        logits = Plain.forward(self, ids)
        return logits, (logits.sum(2) * (ids != 0)).mean()

    model = variant(forward=forward)()
    assert "padding" not in str(assert_exports(model, tmp_path, lambda ids: model(ids)[0]))


# Calls


@pytest.mark.parametrize("order", ["before", "after", "midway"])
def test_an_auxiliary_head_is_left_out(tmp_path, order):
    def forward(self, ids):
        early = self.aux(self.embed(ids)) if order == "midway" else None
        x = self.hidden(ids)
        results = [head(x) for head in ((self.head, self.aux) if order == "after" else (self.aux, self.head))]
        return {"aux_logits": results[order == "after"], "early": early, "logits": results[order != "after"]}

    model = variant(forward=forward)(aux=nn.Linear(D, V))
    assert "aux.weight" in str(assert_exports(model, tmp_path, lambda ids: model(ids)["logits"]))


def test_a_layer_whose_result_is_thrown_away(tmp_path):
    def add(self, x, branch, n):
        self.layers[0].up(self.layers[0].ln2(x))
        return x + branch

    assert_exports(variant(add=add)(), tmp_path)


def test_of_two_nameless_heads_the_author_chooses(tmp_path):
    model = variant(forward=lambda self, ids: (self.aux(x := self.hidden(ids)), self.head(x)))(aux=nn.Linear(D, V))
    assert "several tensors that could be its logits: pass logits=" in refusal(model, tmp_path)
    for n in range(2):
        logits = lambda ids, n=n: model(ids)[n]  # noqa: E731
        assert_exports(model, tmp_path, logits, logits=logits, force=True)


@pytest.mark.parametrize(
    "methods",
    [
        {"embed": lambda self, ids: self.tok(ids) + self.pos.weight[: len(ids), None]},
        {"add": lambda self, x, branch, n: x + branch if len(x) == 1 else x + branch.mean(0)},
    ],
    ids=["positions", "rows mix"],
)
def test_a_row_must_not_depend_on_its_batch(tmp_path, methods):
    assert "depend on its batch" in refusal(variant(**methods)(block_size=WINDOW), tmp_path)


REQUIRED = {
    "a start": (lambda s, ids, offset: s.pos(offset + torch.arange(ids.size(1))), 0),
    "positions": (lambda s, ids, input_pos: s.pos.weight[input_pos], torch.arange(WINDOW)),
}


@pytest.mark.parametrize("case", REQUIRED)
def test_a_required_position(tmp_path, case):
    places, value = REQUIRED[case]

    @functools.wraps(places)
    def forward(self, ids, **given):
        self.embed = lambda ids: self.tok(ids) + places(self, ids, **given)
        return Plain.forward(self, ids)

    model, name = variant(forward=forward)(), places.__code__.co_varnames[2]
    assert_exports(model, tmp_path, lambda ids: model(ids, **{name: value}))


def test_a_required_argument_that_changes_the_logits_is_never_made_up(tmp_path):
    model = variant(forward=lambda self, ids, kinds: self.head(self.hidden(ids) + self.pos(kinds)))()
    assert "an argument that only you can know: pass logits=" in refusal(model, tmp_path)


def test_a_required_mask_for_padding(tmp_path):
    def forward(self, ids, attention_mask):
        self.attend = lambda q, k, v, ids, n: masked(q, k, v, attention_mask[:, None].bool())
        return Plain.forward(self, ids)

    assert_exports(variant(forward=forward)(), tmp_path, Plain())


def test_an_error_in_forward_says_on_what(tmp_path):
    model = variant(forward=lambda self, ids: Plain.forward(self, ids) if ids.max() < 40 else 1 / 0)()
    assert re.search(r"fails on ids of the shape .*, up to 49, with ZeroDivisionError", refusal(model, tmp_path))


def test_a_call_that_takes_one_row_only_says_so(tmp_path):
    model = Plain()
    assert "one at a time" in str(assert_exports(model, tmp_path, logits=lambda ids: model(ids[0][None])[0]))


def test_the_call_without_targets_is_proved_too(tmp_path):
    def forward(self, ids, targets=None):
        logits = Plain.forward(self, ids) if targets is not None else self.head(self.hidden(ids)[:, -1:]) / 0.8
        return logits, None

    assert "after the head" in refusal(variant(forward=forward)(), tmp_path)


def test_advice_is_not_repeated_once_it_has_been_taken(tmp_path):
    assert "pass logits=" not in refusal(Plain(), tmp_path, logits=lambda ids: 1 / 0)
    model = Plain()
    assert "pass logits=" not in refusal(model, tmp_path, logits=lambda ids: model(ids).sum())


@pytest.mark.parametrize("made_under_it", [False, True])
def test_inference_mode(tmp_path, made_under_it):
    with torch.inference_mode(made_under_it):
        model = variant(forward=torch.inference_mode()(Plain.forward))()
    assert_exports(model, tmp_path)


# Scales on a branch

SCALES = {
    "a number": lambda self, x, branch, n: x + 0.3 * branch,
    "by depth": lambda self, x, branch, n: branch / (n + 1) ** 0.5 + x,
    "subtracted": lambda self, x, branch, n: x - branch,
    "addcmul": lambda self, x, branch, n: torch.addcmul(x, self.gains, branch),
    "alpha": lambda self, x, branch, n: torch.add(x, branch, alpha=0.5),
    "in place, after dropout": lambda self, x, branch, n: x.add_(F.dropout(branch, 0.1, self.training).mul_(2)),
    "a learned number": lambda self, x, branch, n: x + self.gate * branch,
    "a learned vector": lambda self, x, branch, n: x + branch * self.gains * 0.5,
}


@pytest.mark.parametrize("case", SCALES)
@pytest.mark.parametrize("has_out", [True, False])
def test_a_constant_scale_on_a_branch_folds_into_the_weights(tmp_path, case, has_out):
    model = variant(add=SCALES[case])(gate=nn.Parameter(torch.zeros(())), gains=nn.Parameter(torch.zeros(D)))
    for layer in () if has_out else model.layers:
        layer.out = nn.Identity()
    assert "the residual branches' scales" in str(assert_exports(model, tmp_path))


# The model is left as it was


class MergesOnEval(nn.Linear):
    """As loralib's layers do."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.a, self.b = nn.Parameter(torch.randn(2, inputs) / 4), nn.Parameter(torch.randn(outputs, 2) / 4)
        self.merged = False

    def train(self, mode=True):
        if mode == self.merged:
            self.weight.data += self.b @ self.a * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (x @ self.a.T @ self.b.T if self.training else 0)


@pytest.mark.parametrize("is_training", [True, False])
def test_what_eval_merges_is_exported_and_stays_unmerged(tmp_path, is_training):
    model = Plain()
    model.layers[1].up = MergesOnEval(D, 2 * D)
    before = copy.deepcopy(model.train(is_training))
    export(model, tmp_path)
    assert (model.training, model.layers[1].up.merged) == (is_training, not is_training)
    assert model.layers[1].up.weight.equal(before.layers[1].up.weight)
    assert largest_difference(TinyLM.from_pretrained(tmp_path), before.eval()) < 1e-4


@pytest.mark.parametrize("in_an_optimizer", [False, True])
def test_an_average_that_eval_swaps_in(tmp_path, in_an_optimizer):
    def swapping(self):
        for parameter, state in getattr(self.averages, "state", self.averages).items():
            parameter.data, state["average"] = state["average"], parameter.data
        return Plain.eval(self)

    model, expected = variant(eval=swapping)(averages={}).train(), Plain()
    model.averages = torch.optim.SGD(model.parameters()) if in_an_optimizer else {}
    getattr(model.averages, "state", model.averages)[model.head.weight] = {"average": model.head.weight.data * 2}
    export(model, tmp_path)
    assert model.head.weight.equal(expected.head.weight)
    expected.head.weight.data *= 2
    assert largest_difference(TinyLM.from_pretrained(tmp_path), expected) < 1e-4


@dataclasses.dataclass(slots=True)
class Slots:
    keys: torch.Tensor
    latest: object = None


class Cache:
    def __init__(self):
        self.length, self.layers, self.slots = 0, {"all": [[]]}, (Slots(torch.zeros(3, WINDOW, D)),)


def test_a_cache_object_and_a_weight_that_forward_writes_to(tmp_path):
    def embed(self, ids):
        self.tok.weight.data.clamp_(-0.3, 0.3)
        x = Plain.embed(self, ids)
        self.cache.length += 1
        self.cache.layers["all"][0].append(ids)
        self.cache.slots[0].latest = ids
        self.cache.slots[0].keys[:, :1] = 1
        return x

    model = variant(embed=embed)(cache=Cache())
    cache, weight, twin = model.cache, model.tok.weight.clone(), copy.deepcopy(model)
    export(model, tmp_path)
    assert model.cache is cache and (cache.length, cache.layers, cache.slots[0].latest) == (0, {"all": [[]]}, None)
    assert not cache.slots[0].keys.any() and model.tok.weight.equal(weight)
    assert largest_difference(TinyLM.from_pretrained(tmp_path), twin) < 1e-4


def test_weights_that_drift_with_each_call_are_refused_and_left_alone(tmp_path):
    model = variant(embed=lambda self, ids: (self.head.weight.data.mul_(0.9), Plain.embed(self, ids))[1])()
    weight = model.head.weight.clone()
    assert "other logits each time" in refusal(model, tmp_path) and model.head.weight.equal(weight)


# Half precision

ROTARY = {
    "tables": Rotary,
    "speeds": lambda: Rotary("speeds", 500_000),
    "tables made later": lambda: Rotary("later"),
    "an unusual scale": lambda: Rotary(scale=0.12),
    "transformers": lambda: transformers_model("Llama"),
}


def stated_tolerance(report):
    return max(map(float, re.findall(r"tolerance ([\d.e-]+)", str(report))))


@pytest.mark.parametrize("case", ROTARY)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_cast_back", [False, True])
def test_a_rotary_model_in_half_precision(tmp_path, case, dtype, is_cast_back):
    exact, model = ROTARY[case](), ROTARY[case]().to(dtype)
    model(torch.tensor([[1, 2]]))
    if is_cast_back and case != "tables made later":
        model.float()
    report = export(model, tmp_path)
    ours = TinyLM.from_pretrained(tmp_path)
    assert report.max_error <= report.tolerance <= stated_tolerance(report) * 1.05 < 160 * torch.finfo(dtype).eps
    assert largest_difference(ours, model) < 2 * stated_tolerance(report)
    for parameter in exact.parameters():
        parameter.data = parameter.to(dtype).float()
    assert largest_difference(ours, exact) < 1e-4  # so theta and the scale are right


@pytest.mark.parametrize(
    ("change", "obstacle"),
    [
        (lambda model: model.speeds[-1].mul_(0.5), "follow no theta"),
        (lambda model: model.layers[1].up.register_forward_hook(lambda m, x, y: y + y.tanh() / 2000), "first differ"),
    ],
)
def test_half_precision_excuses_nothing_else(tmp_path, change, obstacle):
    model = Rotary("speeds").bfloat16()
    change(model)
    assert obstacle in refusal(model, tmp_path)


def test_a_global_cache_is_left_in_the_models_dtype(tmp_path):
    exact = Rotary()
    turns = functools.cache(lambda T, dtype: [part.to(dtype) for part in exact.turns(T)])
    model = type("Cached", (Rotary,), {"turns": lambda self, T: turns(T, self.ln.weight.dtype)})().bfloat16()
    assert "in bfloat16 it is within" in str(export(model, tmp_path))
    assert model(torch.ones(1, WINDOW, dtype=torch.int64)).dtype == torch.bfloat16


def test_rotary_positions_that_are_rounded_past_recognition(tmp_path):
    model = Rotary("later", block_size=10 * WINDOW).bfloat16()
    model.layers[0].qkv.weight.data *= 4
    model.head.weight.data *= 4
    model(torch.tensor([[1, 2]]))
    assert "export it before it is cast" in refusal(model, tmp_path)


def test_positions_that_forward_counts_in_half_precision(tmp_path):
    def turns(self, T):
        angles = torch.arange(T).type_as(self.speeds)[:, None] * self.speeds
        return angles.cos(), angles.sin()

    model = type("Counts", (Rotary,), {"turns": turns})(block_size=1024).bfloat16()
    model.layers[0].qkv.weight.data *= 3
    model.head.weight.data *= 3
    assert "counts positions in too few bits" in refusal(model, tmp_path)


def test_float64_with_its_own_least_number_for_a_mask(tmp_path):
    model = variant(embed=lambda self, ids: Plain.embed(self, ids).clamp(min=torch.finfo(self.ln.weight.dtype).min))()
    assert_exports(model.double(), tmp_path, Plain())


def asserting(self, ids):
    x = self.hidden(ids)
    assert x.dtype == self.head.weight.dtype == torch.bfloat16
    logits = self.head(x).float()
    assert logits.dtype == torch.float32 and x.dtype == torch.bfloat16
    return logits


OWN_DTYPES = {
    "a cast": lambda: variant(embed=lambda self, ids: Plain.embed(self, ids).bfloat16())().bfloat16(),
    "self.dtype": lambda: variant(add=lambda s, x, y, n: (x + y).to(s.dtype))(dtype=torch.float16).half(),
    "an assertion": lambda: variant(forward=asserting)().bfloat16(),
    "autocast": lambda: variant(forward=torch.autocast("cpu", torch.bfloat16)(Plain.forward))(),
    "attention alone": lambda: variant(
        attend=lambda s, q, k, v, i, n: Plain.attend(s, q.half(), k.half(), v.half(), i, n).float()
    )(),
}


@pytest.mark.parametrize("case", OWN_DTYPES)
def test_a_forward_that_casts_to_or_asserts_its_own_dtype(tmp_path, case):
    model, exact = OWN_DTYPES[case](), Plain()
    exact.load_state_dict(model.state_dict())
    report = assert_exports(model, tmp_path, exact)
    assert 1e-4 < largest_difference(TinyLM.from_pretrained(tmp_path), model) < stated_tolerance(report)


def test_a_forward_that_needs_the_scripts_autocast(tmp_path):
    model = variant(embed=lambda self, ids: Plain.embed(self, ids).bfloat16())()
    assert "in bfloat16 it is within" in str(assert_exports(model, tmp_path, Plain()))


def test_a_forward_that_computes_something_else_in_half_precision(tmp_path):
    model = Plain().bfloat16()
    model.pos.weight.data += 64  # which the norms take out again in float32, and which leaves bfloat16 no digits
    assert "more than rounding" in refusal(model, tmp_path)


@pytest.mark.parametrize("part", ["pos.weight", "head.bias"])
def test_a_half_dtype_that_ruins_the_logits_is_not_proved(tmp_path, part):
    model = Plain()
    report = export(model, tmp_path / "fine", dtype="bfloat16")
    assert 1e-3 < report.max_error < report.tolerance < 0.7
    model.get_parameter(part).data += 1000 if part == "head.bias" else 24
    model.head.weight.data *= 0.2 if part == "head.bias" else 1
    assert "rounding to torch.bfloat16 moves" in refusal(model, tmp_path, dtype="bfloat16")
