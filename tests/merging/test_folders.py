import json
import shutil
import subprocess
import sys

import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import load_file, save_file

from project import folders
from project.errors import UserError
from project.merging.merge import merge
from project.merging.settings import MergeSettings, StrategySettings
from project.settings import describe
from tests.merging.reference import LINEAR, SLERP, WEIGHTS, save_adapter

FACTOR = "base_model.model.blocks.0.q.lora_B.weight"


@pytest.fixture
def inputs(tmp_path):
    return [save_adapter(tmp_path / "run" / "checkpoints" / name, seed) for seed, name in enumerate(["best", "next"])]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run" / "merged"


def assert_refused(inputs, out, cause, **options):
    with pytest.raises(UserError, match=cause) as refusal:
        merge(inputs, out, SLERP, **options)
    assert str(inputs[-1]) in str(refusal.value)
    assert not list(out.parent.glob("*merged*"))


def test_the_output_holds_the_adapter_its_manifest_and_a_record(tmp_path, inputs, out, capsys):
    outside = shutil.copytree(inputs[1], tmp_path / "outside")
    for folder in (*inputs, outside):
        folders.write_json(folder / folders.MANIFEST, {"pooling": "last"})
        (folder / "resume.pt").touch()
    report = merge([*inputs, outside], out, SLERP, weights=[2, 1, 1])
    assert {file.name for file in out.iterdir()} == {"adapter_config.json", WEIGHTS, "merge.json", folders.MANIFEST}
    assert folders.read_json(out / folders.MANIFEST) == {"pooling": "last"}
    assert folders.read_json(out / "merge.json") == {
        "strategy": "slerp",
        "inputs": ["checkpoints/best", "checkpoints/next", str(outside.resolve())],
        "weights": [0.5, 0.25, 0.25],
        "rank": 6,
        "angles": [list(row) for row in report.angles],
        "tensor_angles": report.tensor_angles,
        "truncation_error": 0,
        "warnings": [],
    }
    assert capsys.readouterr() == ("", "")


def test_a_merge_replaces_an_earlier_one_only_if_it_succeeds(inputs, out):
    merge(inputs, out, SLERP)
    merge(inputs, out, LINEAR)
    (inputs[1] / WEIGHTS).write_bytes(b"cut short")
    with pytest.raises(UserError, match="can't be read"):
        merge(inputs, out, SLERP)
    assert folders.read_json(out / "merge.json")["strategy"] == "linear"


@pytest.mark.parametrize("path", ["checkpoints/best", "checkpoints", "checkpoints/next/merged", "link"])
def test_the_output_never_overlaps_an_input(inputs, out, path):
    (out.parent / "link").symlink_to(inputs[0])
    with pytest.raises(UserError, match="overlaps the input"):
        merge(inputs, out.parent / path, SLERP)


def test_a_folder_of_other_files_is_not_replaced(inputs, out):
    out.mkdir()
    (out / "notes.txt").touch()
    with pytest.raises(UserError, match="not an earlier merge"):
        merge(inputs, out, SLERP)
    assert (out / "notes.txt").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"base_model_name_or_path": "another/model"}, "another/model"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"use_qalora": True}, "use_qalora"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"r": 1}, "rank"),
        ({"r": None}, "valid r"),
    ],
)
def test_a_config_that_cannot_be_merged_is_refused_by_name(inputs, out, change, cause):
    path = inputs[1] / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert_refused(inputs, out, cause)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"init_lora_weights": "pissa"}, "init_lora_weights=pissa"),
        ({"use_dora": True}, "DoRA"),
        ({"target_modules": ["grouped"]}, "grouped convolution"),
        ({"modules_to_save": ["head"]}, "modules_to_save"),
        ({"bias": "all"}, "need the base model"),
        ({"target_parameters": ["gate_up_proj", "down_proj"], "alpha_pattern": {"down_proj": 1}}, "which factors"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_refused_by_name(tmp_path, inputs, out, options, cause):
    assert_refused([inputs[0], save_adapter(tmp_path / "odd", 2, **options)], out, cause)


def test_experts_with_different_targets_are_refused(tmp_path, out):
    inputs = [save_adapter(tmp_path / name, 0, target_parameters=[name]) for name in ("gate_up_proj", "down_proj")]
    assert_refused(inputs, out, "target_parameters")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({FACTOR: torch.full((16, 2), torch.nan)}, "NaN"),
        ({FACTOR: torch.ones(17, 2)}, "another shape"),
        ({FACTOR: None}, "without"),
        ({"base_model.model.head.gate": torch.ones(2)}, "head.gate"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(inputs, out, change, cause):
    tensors = load_file(inputs[1] / WEIGHTS) | change
    save_file({key: x.clone() for key, x in tensors.items() if x is not None}, inputs[1] / WEIGHTS)
    assert_refused(inputs, out, cause)


@pytest.mark.parametrize("name", ["adapter_config.json", WEIGHTS])
def test_a_missing_file_is_named(inputs, out, name):
    (inputs[1] / name).unlink()
    assert_refused(inputs, out, f"has no {name}")


def test_inputs_that_are_used_differently_are_refused(inputs, out):
    for folder, pooling in zip(inputs, ["last", "mean"], strict=True):
        folders.write_json(folder / folders.MANIFEST, {"pooling": pooling})
    assert_refused(inputs, out, "in pooling")


@pytest.mark.parametrize("weights", [(2, -1), (0, 0), (1, float("nan")), (1,)])
def test_impossible_weights_leave_no_output(inputs, out, weights):
    with pytest.raises(UserError, match="merge.weights"):
        merge(inputs, out, SLERP, weights=weights)
    assert not out.exists()


@pytest.mark.parametrize("weights", [(2, -1), (0, 0)])
def test_the_settings_refuse_impossible_weights_with_the_fix(weights):
    with pytest.raises(ValidationError) as refusal:
        MergeSettings(top_k=2, weights=weights, rank=None)
    assert describe(refusal.value).startswith("merge.weights=")
    assert "merge.weights=null" in describe(refusal.value)


def test_no_inputs_or_no_strategy_is_an_error(inputs, out):
    with pytest.raises(UserError, match="nothing to merge"):
        merge([], out, SLERP)
    with pytest.raises(UserError, match="merge=slerp"):
        merge(inputs, out, StrategySettings(name="none"))


def test_the_settings_load_without_torch():
    code = "import sys, project.merging.settings; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
