"""Finishing a run: merge its top checkpoints, score what is on disk, and choose. It can be done twice."""

import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from project import folders, terminal
from project.errors import UserError
from project.merging.merge import merge
from project.runs import cautions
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
    rank, warnings = None, list[str]()
    if run.config.merge_strategy.name != "none":
        models["merged"] = run.folder / "merged"
        rank, warnings = ranks.gather(_merge(run, top, models["merged"]) if ranks.is_first() else (None, []))[0]

    scores = {"base": run.kept_scores("base")}
    for name, folder in models.items():
        if name == "last" and progress.top[0].step == progress.step:
            scores[name] = scores["best"]
        else:
            run.tuner.backbone.load(folder)
            scores[name] = run.score(name)
        run.keep_scores(name, scores[name])

    def merit(name: str) -> float:
        value = scores[name]["val"].metrics[run.tuner.metric]
        return -math.inf if math.isnan(value) else value if run.tuner.higher_is_better else -value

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
        merged_from=tuple(folder.relative_to(run.folder).as_posix() for folder in top if "merged" in models),
        merged_rank=rank,
        scores=nan_as_null({name: {split: of.metrics for split, of in by.items()} for name, by in scores.items()}),
        audit=nan_as_null(audit.metrics),
        warnings=(*cautions.before_training(run), *audit.warnings, *cautions.cut_text(run), *warnings),
    )
    if ranks.is_first():
        _publish(run, result, models[chosen], scores | {"chosen": scores[chosen]}, progress.step)
    return result


def _merge(run: Run, top: Sequence[Path], output: Path) -> tuple[int | None, list[str]]:
    settings, warnings = run.config.merge, []
    if len(top) < settings.top_k:
        warnings.append(
            f"merge.top_k is {settings.top_k}, but the run has only {len(top)} checkpoint(s), which were merged. "
            "For more, train for more steps or lower trainer.val_check_interval."
        )
    with terminal.progress("Merging", None):
        report = merge(
            top,
            output,
            run.config.merge_strategy,
            weights=settings.weights and settings.weights[: len(top)],
            rank=settings.rank,
            base=run.checkpoints.start if run.checkpoints.start.exists() else None,
        )
    return report.rank, [*warnings, *report.warnings]


def _publish(run: Run, result: Result, chosen: Path, scores: dict[str, dict[str, Scores]], step: int) -> None:
    with folders.writing(run.folder / "model") as draft:
        shutil.copytree(chosen, draft, dirs_exist_ok=True)
    result.write(run.folder)
    final = {
        f"{name}/{split}/{metric}": value
        for name, by_split in scores.items()
        for split, of in by_split.items()
        for metric, value in of.metrics.items()
    }
    run.tracker.metrics(final, step)
    run.tracker.tags({"chosen": result.chosen})
    for name in (CONFIG, RESULT, "model"):
        run.tracker.artifact(run.folder / name)
