import re
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests import tiny
from tests.helpers import write_pairs
from tests.models.plain import TEXT_ONLY


def counts(out, part):
    return [int(cell.replace(",", "")) for cell in re.search(rf"(?m)^\s*{part} +([\d,]+) +([\d,]+)", out).groups()]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_parts_add_up_to_the_checkpoint(ok, checkpoint, tmp_path, family):
    data = write_pairs(tmp_path / "data", 12, images=family not in TEXT_ONLY)
    out = ok("preview", f"backbone={family}", f"backbone.path={checkpoint(family)}", f"data.path={data}")
    stored = load_file(next(checkpoint(family).glob("*.safetensors")))
    assert counts(out, "all")[0] == sum(t.numel() for name, t in stored.items() if "e_score_correction" not in name)
    assert counts(out, "all")[1] == counts(out, "language_model")[1] > 0 and "answer" in out


def test_it_shows_what_the_run_then_trains_without_reading_weights_or_leaving_a_trace(ok, train, tiny_run, checkpoint):
    shutil.copytree(checkpoint("qwen2_vl"), "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    options = ["lora.parts=[attention]", "lora.full_parts=[projector]", "task.query_instruction=Find [b]it[/b]"]
    out = ok("preview", *tiny_run(*options, "backbone.path=bare"))
    assert sorted(str(path) for path in Path().glob("[!b]*/**/*")) == ["outputs/mlflow.db"] and not Path("run").exists()
    assert "model.language_model.layers.{0,1}.self_attn.q_proj" in out and "LoRA goes on 8 matrices" in out
    assert re.search(
        r"<\|image_pad\|>×\d+ <\|vision_end\|>Find \[b\]it\[/b\]<\|im_end\|>\\n<\|im_start\|>assistant", out
    )
    assert "encoded at each use" in out and counts(out, "projector")[0] == counts(out, "projector")[1]
    train(*options, "trainer.max_steps=1")
    assert counts(out, "all")[1] == sum(
        t.numel() for t in load_file("run/checkpoints/last/adapter_model.safetensors").values()
    )
    assert counts(ok("preview", "resume=run"), "all") == counts(out, "all")
    assert "run/model on " in ok("preview", "model=run")


def test_for_opsd_it_shows_the_students_and_the_teachers_turn(ok, tiny_run):
    out = ok("preview", *tiny_run("task=opsd", "lora=none"))
    student, teacher = (re.findall(rf"  {role}: .*\n.*", out) for role in ("student", "teacher"))
    assert len(student) == 4 and not any("Reference answer" in turn for turn in student)
    assert all("Reference answer: red" in turn for turn in teacher) and " crop, seen at" in out and "no LoRA" in out
