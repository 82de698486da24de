"""Scoring by generation, or by divergence where a split has no answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from project import terminal
from project.data.loader import Loader, chunked
from project.data.privileged.context import Lesson
from project.models.sampling import Completion
from project.tasks import ranks
from project.tasks.opsd.answers import extract
from project.tasks.opsd.batches import View, Viewer
from project.tasks.opsd.judge import Judge
from project.tasks.opsd.memory import ChunkSize
from project.tasks.tuner import Scores

Outcome = dict[str, Any]


@dataclass(frozen=True)
class Exam:
    scorer: str
    chunk: ChunkSize
    workers: int

    def accuracy(
        self, rows: Sequence[Lesson], label: str, viewer: Viewer, answer: Callable[[Sequence[View]], list[Completion]]
    ) -> Scores:
        """The mean over the rows that have an answer."""
        judge = Judge(self.scorer, (lesson.question for lesson in rows))
        completions = self._each_row(rows, label, viewer, answer)
        outcomes: list[Outcome] = [
            _outcome(each) | {"prediction": extract(each.text)} | judge(each.text, lesson.question)
            for lesson, each in zip(rows, completions, strict=True)
        ]
        judged = [outcome for outcome in outcomes if "accuracy" in outcome]
        names = ("accuracy", "strict_accuracy") if self.scorer == "relaxed" else ("accuracy",)
        metrics = {name: fmean(outcome[name] for outcome in judged) if judged else math.nan for name in names}
        return Scores(metrics | {"stop_rate": fmean(each.stopped for each in completions)}, outcomes)

    def divergence(
        self,
        rows: Sequence[Lesson],
        label: str,
        viewer: Viewer,
        losses: Callable[[Sequence[View]], list[tuple[Completion, Tensor]]],
    ) -> Scores:
        """The mean over all completion tokens."""
        found = self._each_row(rows, label, viewer, lambda views: [(c, float(t.mean())) for c, t in losses(views)])
        metrics = {
            "divergence": fmean([loss for _, loss in found], weights=[len(each.ids) for each, _ in found]),
            "stop_rate": fmean(each.stopped for each, _ in found),
        }
        return Scores(metrics, [_outcome(each) | {"divergence": loss} for each, loss in found])

    @torch.no_grad()
    def _each_row(
        self, rows: Sequence[Lesson], label: str, viewer: Viewer, work: Callable[[Sequence[View]], list[Any]]
    ) -> list[Any]:
        """Each rank works on its share, and all get every result, in the order of `rows`."""
        mine = list(enumerate(rows))[ranks.share()]
        found: dict[int, Any] = {}
        with terminal.progress(label, len(mine)) as advance:
            for views in Loader(chunked(mine, self.chunk.rows), viewer.views, self.workers):
                found.update(zip((view.place for view in views), self.chunk.map(work, views), strict=True))
                advance(len(views))
        everyone = {place: result for part in ranks.gather(found) for place, result in part.items()}
        return [everyone[place] for place in range(len(rows))]


def _outcome(completion: Completion) -> Outcome:
    return {"completion": completion.text, "stopped": completion.stopped}
