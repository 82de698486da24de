import pytest
import torch
from safetensors.torch import load_file, save_file

from project.errors import UserError
from project.folders import TRAINED_WEIGHTS
from project.merging import full
from project.merging.merge import merge
from tests.merging.reference import LINEAR, SLERP, dense_mean, dense_slerp, error, save_adapter

SHAPES = {"proj.weight": (7, 5), "proj.bias": (7,), "experts": (2, 3, 4), "temperature": ()}


def save(folder, tensors):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / TRAINED_WEIGHTS)
    return folder


def updates(folder, base):
    start = load_file(base / TRAINED_WEIGHTS)
    return {name: x.double() - start[name].double() for name, x in load_file(folder / TRAINED_WEIGHTS).items()}


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    return save(tmp_path / "base", {name: torch.randn(shape) for name, shape in SHAPES.items()})


@pytest.fixture
def inputs(tmp_path, base):
    start = load_file(base / TRAINED_WEIGHTS)
    return [save(tmp_path / n, {name: x + 0.1 * torch.randn_like(x) for name, x in start.items()}) for n in "abc"]


@pytest.mark.parametrize(("strategy", "method"), [(SLERP, dense_slerp), (LINEAR, dense_mean)], ids=["slerp", "linear"])
def test_full_weights_merge_on_their_differences_from_the_base(tmp_path, monkeypatch, inputs, base, strategy, method):
    monkeypatch.setattr(full, "CHUNK", 16)
    report = merge(inputs, tmp_path / "merged", strategy, weights=[3, 1, 2], base=base)
    expected = {name: method([updates(folder, base)[name] for folder in inputs], [3, 1, 2]) for name in SHAPES}
    assert error(updates(tmp_path / "merged", base), expected) < 1e-4
    assert {file.name for file in (tmp_path / "merged").iterdir()} == {TRAINED_WEIGHTS, "merge.json"}
    assert (report.rank, report.truncation_error) == (None, 0)


def test_full_weights_need_a_base_and_take_no_rank(tmp_path, inputs, base):
    with pytest.raises(UserError, match="Pass base"):
        merge(inputs, tmp_path / "merged", SLERP)
    with pytest.raises(UserError, match="merge.rank=null"):
        merge(inputs, tmp_path / "merged", SLERP, base=base, rank=4)


def test_the_base_is_never_overwritten(inputs, base):
    with pytest.raises(UserError, match="overlaps"):
        merge(inputs, base, SLERP, base=base)


def test_adapters_and_full_weights_do_not_mix(tmp_path, inputs, base):
    with pytest.raises(UserError, match="one kind"):
        merge([*inputs, save_adapter(tmp_path / "adapter", 0)], tmp_path / "merged", SLERP, base=base)


@pytest.mark.parametrize("bias", [torch.ones(8), torch.full((7,), torch.nan)], ids=["shape", "NaN"])
def test_a_bad_tensor_names_its_input_and_leaves_no_output(tmp_path, inputs, base, bias):
    save(inputs[2], load_file(base / TRAINED_WEIGHTS) | {"proj.bias": bias})
    with pytest.raises(UserError, match="proj.bias") as refusal:
        merge(inputs, tmp_path / "merged", SLERP, base=base)
    assert str(inputs[2]) in str(refusal.value)
    assert not list(tmp_path.glob("*merged*"))
