"""Finishing a run: merge its top checkpoints, score what is on disk, and choose. It can be done twice."""

import shutil
from pathlib import Path

from project import folders
from project.errors import UserError
from project.merging.merge import merge
from project.merging.record import MergeRecord
from project.merging.selection import Selection, select
from project.runs import cautions, greedy
from project.runs.config import CONFIG
from project.runs.result import RESULT, Result
from project.runs.run import Run, nan_as_null
from project.tasks import ranks
from project.tasks.tuner import Scores


def finish(run: Run) -> Result:
    ranks.gather(None)  # the first rank has written every checkpoint once it gets here
    progress = run.checkpoints.progress()
    top = [run.checkpoints.at(entry.step) for entry in progress.top]
    if not top:
        raise UserError(
            f"No checkpoint has a validation {run.tuner.metric} that is a number, so there is nothing to choose from. "
            "Lower optimizer.lr, or set trainer.precision=32-true."
        )
    models = {"best": top[0], "last": run.checkpoints.last}
    record = None
    if run.config.merge_strategy.name != "none":
        models["merged"] = run.folder / "merged"
        record = merge_checkpoints(run, select([str(run.folder)], run.config.merge), models["merged"])
    warnings = list(record.warnings if record else ())

    scores = {"base": run.kept_scores("base")}
    for name, folder in models.items():
        if name == "last" and progress.top[0].step == progress.step:
            scores[name] = scores["best"]
        else:
            run.tuner.backbone.load(folder)
            scores[name] = run.score(name)
        run.keep_scores(name, scores[name])

    def merit(name: str) -> float:
        return greedy.merit(scores[name]["val"].metrics[run.tuner.metric], higher_is_better=run.tuner.higher_is_better)

    chosen = "merged" if "merged" in models and merit("merged") >= merit("best") else "best"
    if merit("base") > merit(chosen):
        warnings.append(
            f"The untuned model has a better validation {run.tuner.metric} than any tuned one, so don't use model/ as "
            "it is. Lower optimizer.lr, train on more rows, or check the data."
        )
    warnings += [f"In the chosen model, {warning}" for warning in scores[chosen]["val"].warnings]
    audit = run.kept_scores("audit")["val"]
    result = Result(
        task=run.config.task.name,
        metric=run.tuner.metric,
        higher_is_better=run.tuner.higher_is_better,
        chosen=chosen,
        mlflow_run_id=run.tracker.run_id,
        best=top[0].relative_to(run.folder).as_posix(),
        merged_from=record.inputs if record else (),
        merged_rank=record.rank if record else None,
        scores=nan_as_null({name: {split: of.metrics for split, of in by.items()} for name, by in scores.items()}),
        audit=nan_as_null(audit.metrics),
        warnings=(*cautions.before_training(run), *audit.warnings, *cautions.cut_text(run), *warnings),
    )
    if ranks.is_first():
        _publish(run, result, models[chosen], scores | {"chosen": scores[chosen]}, progress.step)
    return result


def merge_checkpoints(run: Run, selection: Selection, output: Path) -> MergeRecord:
    """The first rank writes the merge, and every rank gets its record."""
    strategy, settings = run.config.merge_strategy, run.config.merge
    if settings.greedy:
        selection = greedy.narrow(run, selection, output)
    if ranks.is_first():
        merge(selection, output, strategy, settings)
    ranks.gather(None)
    return MergeRecord.read(output)


def final_metrics(scores: dict[str, dict[str, Scores]]) -> dict[str, float]:
    """Scores by model and split, under their names in MLflow."""
    return {
        f"{name}/{split}/{metric}": value
        for name, by_split in scores.items()
        for split, of in by_split.items()
        for metric, value in of.metrics.items()
    }


def _publish(run: Run, result: Result, chosen: Path, scores: dict[str, dict[str, Scores]], step: int) -> None:
    with folders.writing(run.folder / "model") as draft:
        shutil.copytree(chosen, draft, dirs_exist_ok=True)
    result.write(run.folder)
    run.tracker.metrics(final_metrics(scores), step)
    run.tracker.tags({"chosen": result.chosen})
    for name in (CONFIG, RESULT, "model"):
        run.tracker.artifact(run.folder / name)
