"""What happens around the optimiser steps."""

import math
import time
from collections.abc import Callable, Set
from contextlib import ExitStack
from typing import Any

from lightning import Callback

from project import folders, terminal
from project.errors import Stopped
from project.runs import cautions, finishing, summary
from project.runs.checkpoints import Progress, save_model
from project.runs.launch import stopping
from project.runs.result import Result
from project.runs.run import Run
from project.tasks import ranks
from project.tasks.tuner import Scores


class Curves(Callback):
    """Sends each step's figures to the progress bar and to the run's curves, and keeps its examples."""

    def __init__(self, run: Run) -> None:
        self._run, self._bar = run, ExitStack()
        self._advance: Callable[..., None]

    def on_train_start(self, *_: Any) -> None:
        tuner = self._run.tuner
        self._advance = self._bar.enter_context(terminal.progress("Training", tuner.plan.steps, tuner.step))

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._run.log(outputs)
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
    """Scores the untuned model, validates, and saves: at each validation, on a timer, and when asked to stop."""

    def __init__(self, run: Run, progress: Progress, validation_steps: Set[int]) -> None:
        self._run, self._progress, self._validation_steps = run, progress, validation_steps
        self._request, self._signals = stopping.Request(), ExitStack()
        self._saved_at = time.monotonic()

    def setup(self, *_: Any, **__: Any) -> None:
        """Lightning has no hold on signals yet, so until training starts they stop the run at once."""
        run = self._run
        if self._progress.step or ranks.gather(run.has_scores("audit"))[0]:
            return
        if ranks.is_first() and not run.tuner.backbone.adapter:
            save_model(run.tuner, run.manifest, run.checkpoints.start)
        scores = run.score("base")
        run.keep_scores("base", scores)
        audit = run.tuner.audit(scores["val"])
        run.tracker.metrics(audit.metrics, 0)
        summary.audit(audit.metrics, audit.warnings)
        self._report(scores["val"])
        run.keep_scores("audit", {"val": audit})

    def on_train_start(self, *_: Any) -> None:
        self._signals.enter_context(stopping.handling(self._request))
        self._saved_at = time.monotonic()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        run, tuner = self._run, self._run.tuner
        self._progress = self._progress.model_copy(update={"step": tuner.step})
        if is_validated := tuner.step in self._validation_steps:
            scores = tuner.score(run.splits.val, "Validating")
            self._report(scores, outputs.get("train/loss"))
            score, top_k = scores.metrics[tuner.metric], run.config.merge.top_k
            self._progress = self._progress.ranking(score, top_k, higher_is_better=tuner.higher_is_better)
        is_due = time.monotonic() - self._saved_at > 60 * (run.config.trainer.checkpoint_minutes or math.inf)
        signals, dues = zip(*ranks.gather((self._request.number, is_due)), strict=True)
        if is_validated or any(dues) or any(signals):
            self._save()
        if any(signals):
            terminal.say(f"Saved step {tuner.step}.")
            ranks.gather(None)  # a rank that left now would have the first one ended in the middle of its save
            raise Stopped(max(signals))

    def on_train_end(self, *_: Any) -> None:
        self._signals.close()
        if number := max(ranks.gather(self._request.number)):  # it came during the last save
            raise Stopped(number)

    def on_exception(self, *_: Any) -> None:
        self._signals.close()

    def _save(self) -> None:
        progress = self._progress.model_copy(update={"cut": tuple(sorted(cautions.cut_items(self._run)))})
        if ranks.is_first():
            self._run.checkpoints.save(self._run.tuner, self._run.manifest, progress)
        self._saved_at = time.monotonic()

    def _report(self, scores: Scores, loss: float | None = None) -> None:
        tuner = self._run.tuner
        self._run.log({f"val/{name}": value for name, value in scores.metrics.items()})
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
