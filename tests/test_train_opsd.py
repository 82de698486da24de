"""Whole OPSD runs on tiny checkpoints, and answering with the result."""

import json
from pathlib import Path
from unittest import mock

import pytest
from PIL import Image
from safetensors.torch import load_file

import project
from project.models import memory
from tests.helpers import SAMPLES, mlflow_runs, noise, read_jsonl, result_of, write_jsonl, write_questions


def test_a_run_merges_logs_its_audit_and_keeps_examples(train):
    outcome = train("task=opsd", "privileged_profile=hybrid", "merge=slerp", "task.examples_every=4")
    result = result_of()
    assert (result["task"], result["metric"], len(result["merged_from"])) == ("opsd", "accuracy", 3)
    assert "no better than the student's" in outcome.out and "cut off at 4 tokens" in outcome.out
    client, (run,) = mlflow_runs()
    assert run.info.run_name == "opsd-qwen2_vl-hybrid-slerp" and run.data.tags["privileged_profile"] == "hybrid"
    assert {"merged/test/accuracy", "teacher/val/accuracy", "audit/entropy"} <= run.data.metrics.keys()
    assert run.data.metrics["audit/gold_in_context"] == 1
    assert run.data.metrics["audit/rows_crop_box"] + run.data.metrics["audit/rows_crop_none"] == 32
    (examples,) = Path("run/examples").iterdir()
    assert "Reference answer: red" in (examples / "0.txt").read_text()
    assert Image.open(next(examples.glob("*-crop.png"))).width == 28
    assert client.list_artifacts(run.info.run_id, "examples")[0].path == "examples/step-000004"


@pytest.mark.parametrize("options", [[], ["lora=none", "optimizer.lr=1e-3"], ["task.teacher=ema"]], ids=str)
def test_a_text_model_with_no_answers_learns_and_is_selected_on_divergence(train, checkpoint, tmp_path, options):
    file = write_questions(tmp_path / "data", images=False, answers=False)
    model = ["backbone=smollm2", f"backbone.path={checkpoint('smollm2')}"]
    train("task=opsd", *model, f"data.path={file}", "trainer.max_steps=12", *options)
    result = result_of()
    divergence = {name: scores["val"]["divergence"] for name, scores in result["scores"].items()}
    assert result["metric"] == "divergence"
    assert divergence[result["chosen"]] == min(divergence["best"], divergence["merged"]) < divergence["base"]
    assert divergence["best"] <= divergence["last"]


def test_another_model_can_teach(train, checkpoint):
    train("task=opsd", "privileged_profile=none", f"task.teacher={checkpoint('qwen2_vl', 1)}", "trainer.max_steps=1")
    assert mlflow_runs()[1][0].data.metrics["train/loss"] > 0.1
    assert "task.teacher is not one of fixed" in train("task=opsd", "task.teacher=fixd", "hydra.run.dir=b", code=1).err


def test_a_pass_leaves_room_for_the_weights_of_another_model_that_teaches(ok, tiny_run, checkpoint):
    def weights_counted(*options):
        with mock.patch.object(memory, "token_limit", wraps=memory.token_limit) as limit:
            ok("preview", *tiny_run("task=opsd", *options))
        return {call.args[1] for call in limit.call_args_list}

    (alone,), (both,) = weights_counted(), weights_counted(f"task.teacher={checkpoint('qwen2_vl', 1)}")
    assert both - alone == sum(each.nbytes for each in load_file(checkpoint("qwen2_vl") / "model.safetensors").values())


def test_distilling_wrong_rollouts_needs_answers(train, tmp_path):
    file = write_questions(tmp_path / "data", answers=False)
    assert "has no answer" in train("task=opsd", f"data.path={file}", "task.rollouts=wrong", code=1).err


def test_the_command_and_python_give_the_answers_that_the_run_scored(train, command, checkpoint):
    questions = SAMPLES / "questions.jsonl"
    train("task=opsd", f"data.test={questions}")
    scored = json.loads(Path(f"run/scores/{result_of()['chosen']}.json").read_text())["test"]["rows"]
    assert command("generate", "model=run", f"input={questions}", "output=out/answers.jsonl").code == 0
    rows = read_jsonl("out/answers.jsonl")
    completions = [row.pop("completion") for row in rows]
    assert [row | {"prediction": 0} for row in rows] == [row | {"prediction": 0} for row in read_jsonl(questions)]
    items = [{"text": row["prompt"], "image": row.get("image") and SAMPLES / row["image"]} for row in rows]
    assert completions == project.load("run").generate(items) == [row["completion"] for row in scored]

    untuned = ["backbone=qwen2_vl", f"backbone.path={checkpoint('qwen2_vl')}", "max_new_tokens=4", "dtype=float32"]
    assert command("generate", *untuned, f"input={questions}", "output=base.jsonl").code == 0
    base = json.loads(Path("run/scores/base.json").read_text())["test"]["rows"]
    assert [row["completion"] for row in read_jsonl("base.jsonl")] == [row["completion"] for row in base] != completions


def test_generate_refuses_what_would_be_wrong_or_lose_data(train, command):
    train("trainer.max_steps=1")
    train("task=opsd", "trainer.max_steps=1", "hydra.run.dir=asks")
    given = f"input={SAMPLES}/questions.jsonl"
    for arguments, message in [
        (["model=run", given, "output=a.jsonl"], "was trained with task=embedding"),
        (["model=asks", given], "output is missing"),
        (["model=asks", "input=a.jsonl", "output=./a.jsonl"], "other than the input"),
        (["model=asks", "input=absent.jsonl", "output=a.jsonl"], "absent.jsonl does not exist"),
        (["model=asks", "backbone=smollm2", given, "output=a.jsonl"], "Leave backbone= out"),
    ]:
        outcome = command("generate", *arguments)
        assert outcome.code == 1 and message in outcome.err
    assert not Path("a.jsonl").exists()


def test_a_teacher_with_nothing_more_or_with_less_than_the_student_is_pointed_out(ok, tiny_run, checkpoint, tmp_path):
    words = write_questions(tmp_path / "data", images=False)
    out = ok("preview", *tiny_run("task=opsd", "privileged_profile=visual", f"data.path={words}"))
    assert "In 100% of the training rows the teacher sees only" in out and "provider visual_facts adds nothing" in out
    tiling = tiny_run("task=opsd", "backbone=llava_onevision", f"backbone.path={checkpoint('llava_onevision')}")
    assert "less detail than the student" in ok("preview", *tiling)
    assert "less detail" not in ok("preview", *tiling, "privileged_profile.providers.crop=null")


def test_a_row_whose_images_cannot_fit_is_named_before_the_run_begins(train, tmp_path):
    rows = [{"prompt": f"{index}", "image": "big.png" if index == 7 else None, "answer": "a"} for index in range(24)]
    noise(0, (112, 112)).save(tmp_path / "big.png")
    arguments = [f"data.path={write_jsonl(tmp_path / 'rows.jsonl', rows)}", "collator.max_length=24"]
    assert "row 8: The template with image" in train("task=opsd", *arguments, code=1).err and not Path("run").exists()


def test_a_model_with_dropout_and_few_positions_has_zero_loss_and_room_for_its_answer(train, checkpoint, tmp_path):
    rows = [
        {"prompt": f"{index} " + "word " * 999 * (index == 0), "hint": "x" * 2000, "answer": "a"} for index in range(4)
    ]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    given = ["task=opsd", "backbone=auto", f"backbone.path={checkpoint('gpt2')}", "trainer.max_steps=1"]
    given += [f"data.{key}={file}" for key in ("path", "val", "test")]
    assert "cut to fit 1020 tokens" in train(*given, "privileged_profile=none").out
    assert mlflow_runs()[1][0].data.metrics["train/loss"] == 0
    assert "The teacher's turn is cut at 1020 tokens" in train(*given, "hydra.run.dir=other").out
