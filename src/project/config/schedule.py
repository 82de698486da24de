"""How long a run is, and when it is validated."""

import math
from itertools import pairwise

from project.config.schema import RunConfig

LIMITS = ("max_epochs", "max_steps")
"""The keys of `trainer` that say how long a run is."""
_LEAST_VALIDATIONS = 6


def count_steps(config: RunConfig, rows: int) -> int:
    epochs = config.trainer.max_epochs
    by_epochs = epochs and epochs * math.ceil(rows / config.data.batch_size)
    return min(limit for limit in (by_epochs, config.trainer.max_steps) if limit)


def warmup_steps(config: RunConfig, rows: int) -> int:
    """A run that was extended keeps the warm-up that it began with."""
    return config.optimizer.warmup_steps(_ends(config, rows)[0])


def validation_steps(config: RunConfig, rows: int) -> frozenset[int]:
    """Each extension adds those that a run of its length would have after the former end."""
    parts = pairwise((0, *_ends(config, rows)))
    return frozenset(step for start, end in parts for step in _validations(config, rows, end) if step > start)


def _ends(config: RunConfig, rows: int) -> tuple[int, ...]:
    return *config.extended_from, count_steps(config, rows)


def _validations(config: RunConfig, rows: int, steps: int) -> set[int]:
    """Always the last step. By default they are spread evenly, so that the top k are a choice among twice as many."""
    interval = config.trainer.val_check_interval
    if interval is None:
        count = min(steps, max(_LEAST_VALIDATIONS, 2 * config.merge.top_k))
        return {math.ceil(steps * index / count) for index in range(1, count + 1)}
    if isinstance(interval, float):
        interval = max(1, int(interval * math.ceil(rows / config.data.batch_size)))
    return {*range(interval, steps, interval), steps}
