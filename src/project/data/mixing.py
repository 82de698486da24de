"""Which rows make up each batch of an epoch, from one set or from several."""

import math
from collections.abc import Sequence

import numpy as np


def batches_of(
    epoch: int, sets: Sequence[np.ndarray], weights: Sequence[float], size: int, seed: int, *, one_set_each: bool
) -> list[np.ndarray]:
    """`sets` has the places of each set's rows. An epoch is as long as all sets together, whatever their weights.

    Each set is an endless stream that goes through all its rows, in a new order, before it repeats one. An epoch takes
    each set's share from where the last one left off, so no row is starved, and no state is needed.
    """
    rows, shuffler = sum(map(len, sets)), np.random.default_rng([seed, epoch])
    if len(sets) == 1:
        return np.split(shuffler.permutation(rows), range(size, rows, size))
    draws = math.ceil(rows / size) if one_set_each else rows
    before, after = (apportion(count * draws, weights) for count in (epoch, epoch + 1))
    if not one_set_each:
        drawn = [_stream(places, [seed, number], before[number], after[number]) for number, places in enumerate(sets)]
        return np.split(shuffler.permutation(np.concatenate(drawn)), range(size, rows, size))
    batches: list[np.ndarray] = []
    for number, places in enumerate(sets):
        each = min(size, len(places))
        batches.extend(_stream(places, [seed, number], before[number] * each, after[number] * each).reshape(-1, each))
    return [batches[place] for place in shuffler.permutation(len(batches))]


def apportion(total: int, weights: Sequence[float]) -> list[int]:
    """Whole shares of `total`, by Sainte-Laguë's method, in which no share falls when the total grows."""
    shares = np.asarray(weights, dtype=float) / sum(weights)
    counts = np.floor(max(0, total - len(shares)) * shares).astype(int)
    for _ in range(total - counts.sum()):
        counts[np.argmin((counts + 0.5) / shares)] += 1
    return counts.tolist()


def _stream(places: np.ndarray, seed: list[int], start: int, stop: int) -> np.ndarray:
    first = start // len(places)
    rounds = range(first, stop // len(places) + 1)
    orders = [np.random.default_rng([*seed, turn, 1]).permutation(places) for turn in rounds]
    return np.concatenate(orders)[start - first * len(places) :][: stop - start]
