"""Finishing a run: merge its top checkpoints, score what is on disk, and choose. It can be done twice."""

import shutil
from pathlib import Path

from project import folders, terminal
from project.errors import NO_RESUME, UserError
from project.merging.merge import merge
from project.merging.record import MergeRecord
from project.merging.selection import Selection, select
from project.runs import cautions, greedy
from project.runs.config import CONFIG
from project.runs.report.page import write_report
from project.runs.result import REPORT, RESULT, Difference, Result, nan_as_null
from project.runs.run import Run
from project.tasks import ranks
from project.tasks.intervals import difference
from project.tasks.tuner import Scores


def finish(run: Run) -> Result:
    ranks.gather(None)  # the first rank has written every checkpoint once it gets here
    progress = run.checkpoints.progress()
    top = [run.checkpoints.at(entry.step) for entry in progress.top]
    if not top:
        raise UserError(
            f"No checkpoint has a validation {run.tuner.metric} that is a number, so there is nothing to choose from. "
            f"{NO_RESUME}. Start a new run with a lower optimizer.lr, or with trainer.precision=32-true."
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
    audit, foreseen = (
        run.kept_scores("audit")["val"],
        cautions.before_training(run.config, run.splits, run.tuner.backbone),
    )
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
        differences=_differences(scores, chosen, run.tuner.metric),
        warnings=(*foreseen, *audit.warnings, *cautions.cut_text(run), *warnings),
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


def _differences(scores: dict[str, dict[str, Scores]], chosen: str, metric: str) -> tuple[Difference, ...]:
    """On test, since validation has picked both sides."""
    found = []
    for model, against in ((chosen, "base"), ("merged", "best")):
        if model in scores and (paired := difference(scores[model]["test"].rows, scores[against]["test"].rows, metric)):
            found.append(Difference(model=model, against=against, **paired._asdict()))
    return tuple(found)


def _publish(run: Run, result: Result, chosen: Path, scores: dict[str, dict[str, Scores]], step: int) -> None:
    with folders.writing(run.folder / "model") as draft:
        shutil.copytree(chosen, draft, dirs_exist_ok=True)
    result.write(run.folder)
    run.tracker.metrics(final_metrics(scores), step)
    run.tracker.tags({"chosen": result.chosen})
    try:
        write_report(run, result)
    except UserError as error:  # an image has gone since it was scored
        terminal.warn(f"{REPORT} could not be made, and the rest of the run is whole: {error}")
    for name in (CONFIG, RESULT, REPORT, "model"):
        if (run.folder / name).exists():
            run.tracker.artifact(run.folder / name)
