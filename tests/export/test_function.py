"""`export` as a function."""

import ast
import dataclasses
import inspect
import time

import pytest
import torch
from helpers import ROOT, assert_same_logits
from reference import Twin, scramble

import modeling_tinyllm
from export import export as export_function
from export.cli import main, make_parser
from export.options import Options
from export.targets.folder import ModelFolder
from modeling_tinyllm import TinyLM


def test_it_returns_what_the_command_prints_and_prints_nothing(export, tokenizer, tmp_path, capsys):
    twin = scramble(Twin())
    torch.save(twin.state_dict(), tmp_path / "run.pt")
    tokenizer.save(tmp_path / "tokenizer.json")
    report = export_function(str(tmp_path / "run.pt"), export.out, n_head=4, dtype=torch.float32)
    assert capsys.readouterr() == ("", "")
    assert (report.folder, report.config.n_head, report.proved) == (export.out, 4, False)
    assert_same_logits(TinyLM.from_pretrained(export.out), twin)
    (export.out / "README.md").unlink()
    export(tmp_path / "run.pt", "--n-head", 4, "--force")
    assert export.said == f"{report}\n"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "pass n_head=N, or sample_text=FILE"),
        ({"heads": 4}, TypeError, "no option 'heads'; it has .*n_head"),
        ({"dtype": "int8"}, ValueError, "dtype must be one of"),
        ({"chars": "a.txt", "no_tokenizer": True}, ValueError, "only one of"),
    ],
)
def test_it_raises_in_its_own_keywords(tmp_path, options, error, message):
    torch.save(Twin().state_dict(), tmp_path / "run.pt")
    with pytest.raises(error, match=message):
        export_function(tmp_path / "run.pt", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_each_keyword_is_in_the_signature_and_is_a_flag():
    parameters = inspect.signature(export_function).parameters.values()
    keywords = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
    assert list(keywords) == [field.name for field in dataclasses.fields(Options)]
    flags = vars(make_parser().parse_args(["a", "b"]))
    assert flags | {"logits": None} == keywords | {"source": "a", "out": "b"}


def test_a_path_that_looks_like_an_option_is_printed_as_it_is(export, model, tmp_path):
    export.out = tmp_path / "n_head=4 force=True"
    export(model.state_dict())
    assert str(export.out) in export.said
    assert f"{export.out} already has" in export.refusal(model.state_dict()) and "pass --force" in export.error
    with pytest.raises(ValueError, match="pass force=True"):
        export_function(export.checkpoint, export.out)


# All that export and the add-ons may use besides the public names.
SHARED = """
ACTIVATIONS BYTE_OF Backend Block CHUNK CachedReader ChatFormat GENERATION_TAG GONE HARNESS_CHAT MOST_PADDING Memory
Messages Network Parts Pass Reader Record Row Sampler Settings Sources State TorchBackend USUAL_EPSILONS WORTH_SHARING
Window apply_pruning as_list assemble_model attend bind_float bind_kernel bind_kernels check_agreement check_fit
check_integer check_range count_shared fetch_folder find_claims find_named_tokens find_near_misses find_settings
find_switches get_weight_and_bias holds_a_model infer_config is_customised is_edited is_key_of list_add_ons list_files
list_outputs locate_file lock_folder look_up main make_rotation merge_pairs pack_ends read_checkpoint read_json
read_text read_weights require_tokenizer run_command split_heads stage_files walk_dicts write_json write_model
"""


def imported_names(pattern):
    nodes = [node for path in ROOT.glob(pattern) for node in ast.walk(ast.parse(path.read_bytes()))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module == "modeling_tinyllm"]
    return {name.name for node in imports for name in node.names} - {*modeling_tinyllm.__all__, "__version__"}


def test_only_the_declared_names_of_the_model_file_are_used():
    assert imported_names("export/**/*.py") | imported_names("onnx_tinyllm.py") == set(SHARED.split())
    assert not imported_names("examples/*.py")


def test_the_command_names_the_steps_of_long_work_only(folder, tmp_path, capsys, monkeypatch):
    assert main([str(folder), str(tmp_path / "quick")]) == 0 and capsys.readouterr().err == ""

    shown, honest = [], ModelFolder.check

    def check_slowly(*args):
        for _ in range(3000):
            shown.append(capsys.readouterr().err)
            if "s  checking the folder" in "".join(shown):
                return honest(*args)
            time.sleep(0.01)
        pytest.fail("no progress was shown")

    monkeypatch.setattr("export.cli.PATIENCE", 0.01)
    monkeypatch.setattr(ModelFolder, "check", check_slowly)
    assert main([str(folder), str(tmp_path / "slow")]) == 0 and "checking" not in capsys.readouterr().out
