"""Scoring by generation, or by divergence where a split has no answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from project import terminal
from project.data.loader import Loader, chunked
from project.data.privileged.context import Lesson
from project.data.store import places_by_set
from project.models.backbone import Backbone
from project.models.sampling import Completion, complete
from project.tasks import ranks
from project.tasks.means import means_by_set
from project.tasks.opsd.batches import View, Viewer
from project.tasks.opsd.judge import Judge
from project.tasks.opsd.memory import ChunkSize
from project.tasks.opsd.picking import extract
from project.tasks.tuner import Scores

Outcome = dict[str, Any]


@dataclass(frozen=True)
class Exam:
    scorer: str
    chunk: ChunkSize
    workers: int

    def student(self, backbone: Backbone, rows: Sequence[Lesson], label: str, max_new_tokens: int) -> Scores:
        """The accuracy of greedy answers to the plain questions."""
        backbone.leave_room(max_new_tokens)

        def answer(views: Sequence[View]) -> list[Completion]:
            return complete(backbone, [view.student for view in views], max_new_tokens)

        return self.accuracy(rows, label, Viewer(backbone.collator, None), answer)

    def accuracy(
        self, rows: Sequence[Lesson], label: str, viewer: Viewer, answer: Callable[[Sequence[View]], list[Completion]]
    ) -> Scores:
        """The mean over the rows that have an answer."""
        judges = {
            name: Judge(self.scorer, (rows[place].question for place in places.tolist()))
            for name, places in places_by_set(rows).items()
        }
        completions = self._each_row(rows, label, viewer, answer)
        outcomes: list[Outcome] = [
            _outcome(lesson, each)
            | {"prediction": extract(each.text, lesson.question.prompt.text)}
            | judges[lesson.set_name](each.text, lesson.question)
            for lesson, each in zip(rows, completions, strict=True)
        ]
        names = ("accuracy", "strict_accuracy") if self.scorer == "relaxed" else ("accuracy",)
        return Scores(dict.fromkeys(names, math.nan) | means_by_set(outcomes, names) | _stop_rate(outcomes), outcomes)

    def divergence(
        self,
        rows: Sequence[Lesson],
        label: str,
        viewer: Viewer,
        losses: Callable[[Sequence[View]], list[tuple[Completion, Tensor]]],
    ) -> Scores:
        """The mean over all completion tokens."""
        found = self._each_row(rows, label, viewer, lambda views: [(c, float(t.mean())) for c, t in losses(views)])
        outcomes = [
            _outcome(lesson, each) | {"divergence": loss, "tokens": len(each.ids)}
            for lesson, (each, loss) in zip(rows, found, strict=True)
        ]
        return Scores(means_by_set(outcomes, ["divergence"], weight="tokens") | _stop_rate(outcomes), outcomes)

    @torch.no_grad()
    def _each_row(
        self, rows: Sequence[Lesson], label: str, viewer: Viewer, work: Callable[[Sequence[View]], list[Any]]
    ) -> list[Any]:
        """Each rank works on its share, and all get every result, in the order of `rows`."""
        mine = range(len(rows))[ranks.share()]
        found: dict[int, Any] = {}
        with terminal.progress(label, len(mine)) as advance:
            for views in Loader(chunked(mine, self.chunk.rows), partial(_views, viewer, rows), self.workers):
                found.update(zip((view.place for view in views), self.chunk.map(work, views), strict=True))
                advance(len(views))
        everyone = {place: result for part in ranks.gather(found) for place, result in part.items()}
        return [everyone[place] for place in range(len(rows))]


def _views(viewer: Viewer, rows: Sequence[Lesson], places: Sequence[int]) -> list[View]:
    return viewer.views([(place, rows[place]) for place in places])


def _outcome(lesson: Lesson, completion: Completion) -> Outcome:
    return {"set": lesson.set_name, "completion": completion.text, "stopped": completion.stopped}


def _stop_rate(outcomes: Sequence[Outcome]) -> dict[str, float]:
    return {"stop_rate": fmean(outcome["stopped"] for outcome in outcomes)}
