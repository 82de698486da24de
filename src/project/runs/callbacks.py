"""What happens around the optimiser steps."""

from collections.abc import Callable, Set
from contextlib import ExitStack
from typing import Any

from lightning import Callback

from project import folders, terminal
from project.runs import finishing, summary
from project.runs.checkpoints import Progress, save_model
from project.runs.result import Result
from project.runs.run import Run
from project.tasks import ranks
from project.tasks.tuner import Scores


class Curves(Callback):
    """Sends each step's figures to the progress bar and to MLflow, and keeps its examples."""

    def __init__(self, run: Run) -> None:
        self._run, self._bar = run, ExitStack()
        self._advance: Callable[..., None]

    def on_train_start(self, *_: Any) -> None:
        tuner = self._run.tuner
        self._advance = self._bar.enter_context(terminal.progress("Training", tuner.plan.steps, tuner.step))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._run.tracker.metrics(outputs, self._run.tuner.step)
        if ranks.is_first() and (write := self._run.tuner.examples()):
            folder = self._run.folder / "examples" / f"step-{self._run.tuner.step:06d}"
            with folders.writing(folder) as draft:
                write(draft)
            self._run.tracker.artifact(folder, "examples")
        self._advance(note=f"loss {outputs['train/loss']:.3f}" if "train/loss" in outputs else "")

    def on_train_end(self, *_: Any) -> None:
        self._bar.close()

    def on_exception(self, *_: Any) -> None:
        self._bar.close()


class Checkpointing(Callback):
    """Scores the untuned model; then, at each validation step, scores the weights and saves them."""

    def __init__(self, run: Run, validation_steps: Set[int]) -> None:
        self._run, self._validation_steps = run, validation_steps
        self._progress = Progress()

    def on_fit_start(self, *_: Any) -> None:
        run = self._run
        scores = run.score("base")
        run.keep_scores("base", scores)
        audit = run.tuner.audit(scores["val"])
        run.keep_scores("audit", {"val": audit})
        run.tracker.metrics(audit.metrics, 0)
        summary.audit(audit.metrics, audit.warnings)
        self._report(scores["val"])
        if ranks.is_first() and not run.tuner.backbone.adapter:
            save_model(run.tuner, run.manifest, run.checkpoints.start)

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run, tuner = self._run, self._run.tuner
        if tuner.step not in self._validation_steps:
            return
        scores = tuner.score(run.splits.val, "Validating")
        self._report(scores, outputs.get("train/loss"))
        self._progress = self._progress.model_copy(update={"step": tuner.step}).ranking(
            scores.metrics[tuner.metric], run.config.merge.top_k, higher_is_better=tuner.higher_is_better
        )
        if ranks.is_first():
            run.checkpoints.save(tuner, run.manifest, self._progress)

    def _report(self, scores: Scores, loss: float | None = None) -> None:
        tuner = self._run.tuner
        self._run.tracker.metrics({f"val/{name}": value for name, value in scores.metrics.items()}, tuner.step)
        step = f"step {tuner.step:>{len(str(tuner.plan.steps))}}/{tuner.plan.steps}"
        trained = "" if loss is None else f"  loss {loss:.3f}"
        terminal.say(f"{step}  val {tuner.metric} {scores.metrics[tuner.metric]:.3f}{trained}")
        for warning in scores.warnings:
            terminal.warn(f"At step {tuner.step}, {warning}")


class MergeAfterFit(Callback):
    """Finishes the run. It acts at `on_fit_end`, which Lightning calls even when there was no step left to take."""

    result: Result

    def __init__(self, run: Run) -> None:
        self._run = run

    def on_fit_end(self, trainer: Any, module: Any) -> None:
        self._run.tuner.release()
        self._run.tuner.to(trainer.strategy.root_device)  # Lightning has moved it to the CPU by now
        self.result = finishing.finish(self._run)
