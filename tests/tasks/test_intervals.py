import math

import numpy as np
import pytest

from project.runs.result import Difference
from project.tasks.intervals import difference, intervals


def rows_of(values, name="mrr", **more):
    return [{"set": "", name: value, **more} for value in values]


def test_an_interval_is_that_of_the_normal_approximation_for_many_rows():
    values = np.random.default_rng(0).random(500)
    low, high = intervals(rows_of(values), ["mrr"])["mrr"]
    half = 1.96 * values.std() / math.sqrt(500)
    assert (low, high) == pytest.approx((values.mean() - half, values.mean() + half), abs=0.1 * half)


def test_each_set_has_its_own_interval_and_one_row_or_a_nan_has_none():
    rows = rows_of([0, 1] * 20, set="a") + rows_of([1] * 5, set="b") + rows_of([0.5], set="c")
    found = intervals(rows, ["mrr", "stop_rate"])
    assert found.keys() == {"mrr", "a/mrr", "b/mrr"} and found["b/mrr"] == (1, 1)
    assert found["a/mrr"][0] < 0.4 and found["a/mrr"][1] > 0.6
    assert intervals(rows_of([1, math.nan, 0]), ["mrr"]) == {}
    assert difference(rows_of([1, None]), rows_of([0, 0]), "mrr") is None


def test_pairing_finds_a_small_steady_gain_that_two_intervals_would_hide():
    before = np.random.default_rng(0).random(100)
    gains = np.random.default_rng(1).normal(0.01, 0.01, 100)
    paired = difference(rows_of(before + gains), rows_of(before), "mrr")
    half = 1.96 * gains.std() / 10
    assert paired == pytest.approx((gains.mean(), gains.mean() - half, gains.mean() + half, 100), abs=0.1 * half)
    assert intervals(rows_of(before + gains), ["mrr"])["mrr"][0] < before.mean()


def test_a_divergence_is_a_mean_over_tokens_and_rows_without_an_answer_are_left_out():
    first = [{"divergence": 1, "tokens": 3}, {"divergence": 5, "tokens": 1}]
    assert difference(first, rows_of([1, 1], "divergence", tokens=2), "divergence").difference == 1
    some = [{"accuracy": 1}, {}, {"accuracy": 1}]
    assert difference(some, [{"accuracy": 0}, {}, {"accuracy": 1}], "accuracy")[::3] == (0.5, 2)


@pytest.mark.parametrize(
    ("low", "high", "rows", "higher", "verdict"),
    [
        (0.1, 0.2, 50, True, "a gain"),
        (0.1, 0.2, 50, False, "a loss"),
        (-0.2, -0.1, 50, False, "a gain"),
        (0, 0.2, 50, True, "within noise"),
        (0.1, 0.2, 4, True, "4 rows are too few to tell"),
    ],
)
def test_only_an_interval_clear_of_zero_on_enough_rows_is_called_a_gain(low, high, rows, higher, verdict):
    found = Difference(model="merged", against="best", difference=(low + high) / 2, low=low, high=high, rows=rows)
    assert found.verdict(higher_is_better=higher) == verdict
