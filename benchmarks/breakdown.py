"""Where one side's time goes, by torch's profiler."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch.profiler import ProfilerActivity, profile

_PRODUCTS = ("aten::mm", "aten::addmm", "aten::addmm_")
_ATTENTION = ("scaled_dot_product", "bmm", "::_softmax", "::_safe_softmax")


@contextmanager
def profiled(is_wanted: bool) -> Iterator[dict[str, float]]:
    """Gives a dict, which after the block has the seconds of each kind of operation."""
    found: dict[str, float] = Counter()
    if not is_wanted:
        yield found
        return
    # `record_shapes` would keep tensors alive, and the page faults would double the small operations.
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        yield found
    for events in profiler.key_averages():
        if events.key.startswith("aten::"):
            found[_kind(events.key)] += events.self_cpu_time_total / 1e6


def _kind(name: str) -> str:
    if name in _PRODUCTS:
        return "products"
    return "attention" if any(word in name for word in _ATTENTION) else "other_operations"
