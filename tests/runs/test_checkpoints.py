import math

from project.runs.checkpoints import Progress


def top_steps(scores, top_k=3, higher_is_better=True):
    progress = Progress()
    for step, score in enumerate(scores, 1):
        progress = progress.model_copy(update={"step": step}).ranking(score, top_k, higher_is_better=higher_is_better)
    return [entry.step for entry in progress.top]


def test_the_top_k_are_best_first_and_the_later_wins_a_tie():
    assert top_steps([0.5, 0.9, 0.1, 0.5, 0.2]) == [2, 4, 1]
    assert top_steps([0.5, 0.9, 0.1, 0.5, 0.2], higher_is_better=False) == [3, 5, 4]


def test_nan_never_enters_the_top_k():
    assert top_steps([math.nan, 0.1, math.nan]) == [2]
