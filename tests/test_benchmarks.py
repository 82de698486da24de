"""The benchmarks run, and refuse to time sides that do different work. No time is asserted."""

import importlib
import json
import os
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as tf


@pytest.fixture
def benchmark_module(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    monkeypatch.chdir(tmp_path)
    with mock.patch.dict(os.environ):  # the peers' Trainer sets some
        yield importlib.import_module


def test_the_tiny_gpu_benchmark_agrees_with_every_peer_and_reports_every_row(benchmark_module, capsys, monkeypatch):
    gpu = benchmark_module("gpu")
    # Lightning's own teardown would copy the model to the host, within our time.
    monkeypatch.setattr(gpu.ours.TaskModule, "cpu", lambda _: pytest.fail("the model left its device"))
    assert gpu.main(["--size", "tiny", "--device", "cpu", "--json", "figures.json"]) == 0
    rows, said = json.loads(Path("figures.json").read_text())["rows"], capsys.readouterr().out
    assert list(rows) == list(gpu.WORKS)
    for name, row in rows.items():
        ours, peer = row["check"]["grad_norm"]
        assert ours == pytest.approx(peer, rel=1e-3) and ours > 0
        assert row["share_of_matrix_rate"] > 0 and row["memory"]["estimate_gib"] > 0
        assert said.count(f"| `{name}` |") == 2


def test_the_gpu_benchmarks_model_has_as_many_weights_as_qwen2_vl_2b(benchmark_module):
    with torch.device("meta"):
        model = tf.AutoModelForImageTextToText.from_config(benchmark_module("qwen_shape").config_of("2b"))
    assert model.num_parameters() == 2_208_985_600


def test_without_a_gpu_the_benchmark_says_what_can_be_run(benchmark_module, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        benchmark_module("gpu").main([])
    assert "--size tiny --device cpu" in capsys.readouterr().err


def test_a_row_is_held_against_its_faster_peer_and_checked_against_both(benchmark_module):
    sides, work = benchmark_module("sides"), benchmark_module("works").WORKS["multi_vector"]
    seconds = {"ours": 2, "sentence-transformers": 8, "colpali-engine": 5}

    def run(side, _):
        same = {"loss": 1.0, "rollout_tokens": 0, "peak_gib": 1, "operations": 10}
        return same | {"seconds": seconds[side], "grad_norm": 1.01 if side == "sentence-transformers" else 1.0}

    result = sides.compare(run, work, 2, rate=20)
    assert (result["peer"], result["ratio"], result["share_of_matrix_rate"]) == ("colpali-engine", 2.5, 0.25)
    with pytest.raises(sides.Disagreement, match="don't do the same work"):
        sides.check(run, work)


def test_the_benchmark_of_fast_paths_reports_a_gain_and_what_the_fused_gate_keeps(benchmark_module, checkpoint):
    paths = benchmark_module("fast_paths")
    for _, switch in paths.PATHS.values():
        with switch():  # it raises if what it replaces is gone
            pass
    tiny = replace(paths.CACHED, model=str(checkpoint("smollm2")), backbone="smollm2", data="texts", rows=2, batch=2)
    with (
        mock.patch.dict(paths.PATHS, gate=(tiny, paths.PATHS["fused_gate"][1])),
        mock.patch.object(paths, "CACHED", tiny),
    ):
        *_, rounds, kept = paths.measure("gate", "cpu", "float32", seconds=0).strip("| %").split(" | ")
    assert rounds == "2" and 50 < int(kept) < 100
