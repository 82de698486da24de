"""Where one side's time goes, by torch's profiler."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import works
from torch.profiler import ProfilerActivity, profile

_PRODUCTS = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1}
"""The place of the first factor among each one's inputs."""
_ATTENTION = ("scaled_dot_product", "bmm", "::_softmax", "::_safe_softmax")


@contextmanager
def profiled(is_wanted: bool) -> Iterator[dict[str, float]]:
    """Gives a dict, which after the block has the seconds of each kind of operation, and the model's GFLOP."""
    found: dict[str, float] = Counter()
    if not is_wanted:
        yield found
        return
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
        yield found
    for events in profiler.key_averages(group_by_input_shape=True):
        kind, operations = _classify(events)
        found[f"{kind}_seconds"] += events.self_cpu_time_total / 1e6
        found["model_gflop"] += events.count * operations / 1e9


def _classify(events: Any) -> tuple[str, int]:
    if events.key in _PRODUCTS:
        (rows, inner), (_, columns) = events.input_shapes[_PRODUCTS[events.key] :][:2]
        if works.RANK in (inner, columns) or (rows == works.RANK and events.key == "aten::mm"):
            return "adapter_products", 0
        return "model_products", 2 * rows * inner * columns
    if any(word in events.key for word in _ATTENTION):
        return "attention", 0
    return "other_operations" if events.key.startswith("aten::") else "around_operations", 0
