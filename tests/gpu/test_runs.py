"""The commands on one GPU."""

import json
from pathlib import Path

import pytest

import project
from tests.helpers import needs_gpus, relative_error, result_of
from tests.processes import TRAIN, adapter_in, started

pytestmark = needs_gpus(1)
ON_GPU = "trainer.accelerator=gpu"


def test_a_run_ends_with_the_weights_and_scores_of_one_on_the_cpu(train):
    train("hydra.run.dir=cpu")
    assert "cuda, float32" in train(ON_GPU).out
    assert relative_error(adapter_in("run/checkpoints/last"), adapter_in("cpu/checkpoints/last")) < 0.02
    on_gpu, on_cpu = (project.load("run", device=device).encode_query(["red", "a ring"]) for device in ("cuda", "cpu"))
    assert relative_error(on_gpu, on_cpu) < 1e-5


@pytest.mark.parametrize("option", ["trainer.precision=bf16-mixed", "trainer.precision=16-mixed", "lora=none"])
@pytest.mark.parametrize("task", ["embedding", "opsd"])
def test_a_runs_model_gives_the_scores_that_the_run_reported(train, ok, pairs_file, questions_file, task, option):
    file = pairs_file if task == "embedding" else questions_file
    train(ON_GPU, f"task={task}", f"data.test={file}", option)
    ok("evaluate", "model=run", f"data.path={file}", "output=scores.json")
    result = result_of()
    scores = json.loads(Path("scores.json").read_text())["metrics"]
    assert scores == pytest.approx(result["scores"][result["chosen"]]["test"], abs=0.03)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("task", "metric", "gain"), [("embedding", "recall_at_1", 0.15), ("opsd", "accuracy", 0.2)])
def test_the_main_jobs_improve_smolvlm(command, task, metric, gain):
    arguments = [f"task={task}", ON_GPU, "trainer.devices=auto", "hydra.run.dir=run"]
    with started([*TRAIN, *arguments], HF_HUB_OFFLINE="0") as process:
        output = process.communicate()[0]
        assert process.returncode == 0, output
    scores = result_of()["scores"]
    assert scores["merged"]["test"][metric] >= scores["base"]["test"][metric] + gain
