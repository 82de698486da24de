import json
import random

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file

from tests.merging.reference import (
    KARCHER,
    LINEAR,
    SLERP,
    WEIGHTS,
    best_of_rank,
    dense_karcher,
    dense_mean,
    dense_slerp,
    distance,
    error,
    expected_updates,
    loaded_updates,
    merge,
    rewrite,
    save_adapter,
    scaled,
    toy,
)

EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
CONVOLUTIONS = {"target_modules": ["conv1", "conv2", "conv3"]}


def save_all(root, *options, **shared):
    return [save_adapter(root / f"in{seed}", seed, **shared, **own) for seed, own in enumerate(options)]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "merged"


@pytest.fixture
def one(tmp_path):
    return save_adapter(tmp_path / "one", 0)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("strategy", "method"), [(SLERP, dense_slerp), (LINEAR, dense_mean), (KARCHER, dense_karcher)])
def test_random_adapters_merge_as_their_dense_updates_do(tmp_path, out, seed, strategy, method):
    draw = random.Random(seed)
    options = [
        {
            "r": draw.randint(1, 5),
            "lora_alpha": draw.randint(1, 32),
            "use_rslora": draw.random() < 0.5,
            "target_modules": draw.sample(["q", "v", "embed_tokens", "conv2"], 3),
            "rank_pattern": {"v": draw.randint(1, 5)},
        }
        for _ in range(draw.randint(2, 4))
    ]
    inputs = save_all(tmp_path, *({**own, "target_modules": [*own["target_modules"], "v"]} for own in options))
    weights = [draw.uniform(0.1, 3) for _ in inputs]
    merge(inputs, out, strategy, weights=weights)
    assert error(loaded_updates(out), expected_updates(inputs, weights, method)) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([{"r": 1}, {"r": 4}, {"r": 3, "use_rslora": True}], id="ranks and rsLoRA"),
        pytest.param(
            [{"rank_pattern": {r"^blocks\.0\.q": 5, "q": 3}}, {"alpha_pattern": {"1.v": 40, r"blocks\..*": 1}}],
            id="patterns, where the first match wins",
        ),
        pytest.param([{"target_modules": r"blocks\.\d\.(q|v)"}] * 2, id="regex targets"),
        pytest.param([{"target_modules": ["blocks.0.q", "blocks.1.v"]}] * 2, id="full names"),
        pytest.param(
            [{"target_modules": r".*\.q"}, {"layers_to_transform": 0, "layers_pattern": "blocks"}], id="mixed targets"
        ),
        pytest.param([{"exclude_modules": ["blocks.0.q"]}, {}], id="excluded in one"),
        pytest.param([{"target_modules": ["embed_tokens"], "r": r} for r in (2, 3)], id="embedding"),
        pytest.param([CONVOLUTIONS, {**CONVOLUTIONS, "r": 3}], id="convolutions"),
        pytest.param([EXPERTS, {**EXPERTS, "r": 4}], id="fused experts"),
        pytest.param(
            [{"target_modules": [], "target_parameters": ["down_proj", "gate_up_proj"]}] * 2, id="only experts"
        ),
        pytest.param([{**EXPERTS, "rank_pattern": {"gate_up_proj": 4}}, EXPERTS], id="experts of two ranks"),
        pytest.param([{"lora_dropout": 0.1}, EXPERTS], id="experts in one"),
        pytest.param([{"target_modules": ["v"], "target_parameters": ["q.weight"]}] * 2, id="a matrix parameter"),
    ],
)
def test_stock_peft_loads_the_dense_slerp_of(tmp_path, out, options):
    inputs = save_all(tmp_path, *options)
    merge(inputs, out, SLERP)
    assert error(loaded_updates(out), expected_updates(inputs)) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        pytest.param([{"modules_to_save": ["head", "norm"]}] * 3, id="modules_to_save"),
        pytest.param([{"bias": "lora_only"}] * 3, id="biases of the targets"),
        pytest.param([{"bias": "all", "target_modules": [name]} for name in "qvq"], id="all biases, mixed targets"),
        pytest.param(
            [{"lora_bias": True, "r": r, "target_modules": list(t)} for r, t in [(1, "q"), (2, "qv"), (3, "v")]],
            id="lora_bias",
        ),
    ],
)
def test_what_is_not_an_update_is_averaged(tmp_path, out, options):
    inputs = save_all(tmp_path, *options)
    merge(inputs, out, SLERP, weights=[3, 2, 1])
    expected = expected_updates(inputs, [3, 2, 1], averaged=("head", "norm", "bias"))
    assert any("bias" in name for name in expected)
    assert error(loaded_updates(out), expected) < 1e-5


def test_dora_merges_its_directions_and_magnitudes_apart_and_says_that_this_is_approximate(tmp_path, out):
    inputs = save_all(tmp_path, {}, {"r": 3}, use_dora=True, target_modules=["q", "conv2"])
    record = merge(inputs, out, SLERP, weights=[3, 1])
    assert "approximate" in json.loads((out / "merge.json").read_text())["warnings"][0] and not record.exact
    base, tuned = toy().double(), [PeftModel.from_pretrained(toy().double(), folder) for folder in inputs]
    merged = PeftModel.from_pretrained(toy().double(), out).merge_and_unload()
    for name in ("blocks.1.q", "conv2"):
        layers = [model.base_model.model.get_submodule(name) for model in tuned]
        update = dense_slerp([layer.get_delta_weight("default") for layer in layers], [3, 1])
        magnitude = dense_mean([layer.lora_magnitude_vector["default"].weight for layer in layers], [3, 1])
        direction = torch.nn.functional.normalize((base.get_submodule(name).weight + update).flatten(1))
        actual = merged.get_submodule(name).weight.flatten(1)
        torch.testing.assert_close(actual, magnitude.reshape(-1, 1) * direction, rtol=1e-4, atol=1e-5)


def tiny_moe():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 12, "moe_intermediate_size": 6, "vocab_size": 20, "head_dim": 8}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4}
    config = transformers.Qwen3MoeConfig(**sizes, **counts, num_experts_per_tok=2, mlp_only_layers=[0])
    return transformers.Qwen3MoeForCausalLM(config)


def test_a_real_moe_merges_although_peft_rewrites_its_targets_and_saves_its_embeddings(tmp_path, out):
    targets = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    options = [{"target_modules": targets}, {"target_modules": [*targets, "embed_tokens"], "r": 3}]
    inputs = save_all(tmp_path, *options, model=tiny_moe)
    assert any(key.endswith("embed_tokens.base_layer.weight") for key in load_file(inputs[1] / WEIGHTS))
    merge(inputs, out, SLERP)
    expected = expected_updates(inputs, model=tiny_moe)
    assert "model.layers.1.mlp.experts.gate_up_proj" in expected
    assert error(loaded_updates(out, tiny_moe), expected) < 1e-5


def test_a_linear_merge_fails_the_slerp_check(tmp_path, out):
    inputs = save_all(tmp_path, {}, {}, {})
    merge(inputs, out, LINEAR)
    assert error(loaded_updates(out), expected_updates(inputs)) > 1e-4


def test_negating_both_factors_changes_nothing(tmp_path, out, one):
    merge([one, rewrite(one, tmp_path / "negated", lambda _, tensor: -tensor)], out, SLERP)
    assert error(loaded_updates(out), loaded_updates(one)) < 1e-6


@pytest.mark.parametrize("copies", [1, 2, 3])
def test_an_adapter_alone_or_with_itself_keeps_its_update(out, one, copies):
    report = merge([one] * copies, out, SLERP)
    assert error(loaded_updates(out), loaded_updates(one)) < 1e-6
    assert report.warnings == ()


@pytest.mark.parametrize(("factor", "result"), [(0, 0.5), (-3, -1)], ids=["zero", "opposite"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("strategy", [SLERP, KARCHER])
def test_zero_and_opposite_updates_interpolate_linearly(tmp_path, out, one, factor, result, order, strategy):
    merge([one, scaled(one, tmp_path / "other", factor)][::order], out, strategy)
    assert error(loaded_updates(out), {name: result * x for name, x in loaded_updates(one).items()}) < 1e-6


def test_updates_that_cancel_count_as_zero_for_the_next_input(tmp_path, out, one):
    third = save_adapter(tmp_path / "third", 1)
    merge([one, scaled(one, tmp_path / "opposite", -3), third], out, SLERP, weights=[3, 1, 4])
    assert error(loaded_updates(out), {name: x / 2 for name, x in loaded_updates(third).items()}) < 1e-5


def test_untrained_adapters_merge_to_nothing(tmp_path, out, one):
    report = merge([scaled(one, tmp_path / "zero", 0)] * 2, out, SLERP, rank=1)
    assert loaded_updates(out) == {}
    assert report.truncation_error == 0


def test_an_input_of_weight_zero_adds_neither_update_nor_rank(tmp_path, out):
    inputs = save_all(tmp_path, {}, {}, {"target_modules": ["q"]})
    assert merge(inputs, out, SLERP, weights=[0, 0, 1]).rank == 2
    assert error(loaded_updates(out), loaded_updates(inputs[2])) < 1e-6


def test_nearly_opposite_updates_of_unequal_norm_warn(tmp_path, out, one):
    torch.manual_seed(1)
    other = rewrite(
        one, tmp_path / "other", lambda key, x: -3 * x + 0.3 * torch.randn_like(x) if "lora_B" in key else x
    )
    (warning,) = merge([one, other], out, SLERP).warnings
    assert "outgrew every input" in warning
    assert json.loads((out / "merge.json").read_text())["warnings"] == [warning]
    assert error(loaded_updates(out), expected_updates([one, other])) < 1e-5


def test_bf16_inputs_are_computed_in_fp32_and_saved_in_bf16(tmp_path, out):
    narrow = save_all(tmp_path, {}, {"r": 3}, dtype=torch.bfloat16, modules_to_save=["head"])
    wide = [rewrite(folder, tmp_path / f"wide{i}", lambda _, x: x.float()) for i, folder in enumerate(narrow)]
    merge(narrow, out, SLERP, rank=3)
    merge(wide, tmp_path / "wide", SLERP, rank=3)
    rounded = {key: tensor.bfloat16() for key, tensor in load_file(tmp_path / "wide" / WEIGHTS).items()}
    torch.testing.assert_close(load_file(out / WEIGHTS), rounded, rtol=0, atol=0)


@pytest.mark.parametrize("rank", [1, 4])
def test_a_capped_rank_is_the_best_approximation_and_reports_its_error(tmp_path, out, rank):
    inputs = save_all(tmp_path, {}, {}, {}, target_modules=["q", "conv2", "embed_tokens"], **EXPERTS)
    report = merge(inputs, out, SLERP, rank=rank)
    exact = expected_updates(inputs)
    best = {name: best_of_rank(name, tensor, rank) for name, tensor in exact.items()}
    assert error(loaded_updates(out), best) < 1e-4
    assert report.truncation_error == pytest.approx(distance(best, exact), 1e-4) and not report.exact
    assert report.rank == PeftModel.from_pretrained(toy(), out).peft_config["default"].r == rank


@pytest.mark.parametrize("rank", [None, 50])
def test_the_exact_rank_is_the_sum_of_the_inputs(tmp_path, out, rank):
    report = merge(save_all(tmp_path, {"r": 1}, {"r": 2}, {"r": 4}), out, SLERP, rank=rank)
    assert (report.rank, report.truncation_error) == (7, 0)


def test_angles_are_those_of_the_whole_dense_updates(tmp_path, out):
    inputs = save_all(tmp_path, {}, {"r": 3}, {"target_modules": ["q", "v"], "lora_alpha": 1})
    whole = torch.stack([torch.cat([x.flatten() for x in loaded_updates(folder).values()]) for folder in inputs])
    expected = torch.cosine_similarity(whole[:, None], whole[None], dim=2).clamp(max=1).acos().rad2deg()
    angles = torch.tensor(merge(inputs, out, SLERP).angles, dtype=torch.float64)
    torch.testing.assert_close(angles, expected, atol=1e-4, rtol=0)
