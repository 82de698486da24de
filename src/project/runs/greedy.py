"""Greedy selection: a checkpoint joins a merge only if validation doesn't get worse."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

from project.merging.destination import name_of
from project.merging.merge import merge
from project.merging.record import Trial
from project.merging.selection import Selection
from project.runs.run import Run
from project.tasks import ranks


def narrow(run: Run, selection: Selection, output: Path) -> Selection:
    """Tries the candidates best first, each time scoring the very merge that would result. Every rank takes part."""
    draft = output.with_name(f".{output.name}.trial")
    kept, trials, best = list[int](), [], -math.inf
    try:
        for place in (place for place, weight in enumerate(selection.weights) if weight):
            if ranks.is_first():
                merge(selection.only([*kept, place]), draft, run.config.merge_strategy, run.config.merge)
            ranks.gather(None)
            run.tuner.backbone.load(draft)
            candidate = selection.folders[place]
            score = run.tuner.score(run.splits.val, f"Trying {candidate.name}").metrics[run.tuner.metric]
            ranks.gather(None)  # no rank is still reading the draft
            value = merit(score, higher_is_better=run.tuner.higher_is_better)
            if joins := value >= best:
                kept, best = [*kept, place], value
            name = name_of(candidate, selection, output)
            trials.append(Trial(input=name, score=score if math.isfinite(score) else None, joined=joins))
    finally:
        if ranks.is_first():
            shutil.rmtree(draft, ignore_errors=True)
    return replace(selection.only(kept), greedy=tuple(trials))


def merit(score: float, *, higher_is_better: bool) -> float:
    """More is better, and NaN is the worst."""
    return -math.inf if math.isnan(score) else score if higher_is_better else -score
