"""The outcomes of single rows to the metrics of a split."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


def means_by_set(
    rows: Sequence[Mapping[str, Any]], names: Sequence[str], weight: str | None = None
) -> dict[str, float]:
    """The mean of each name over all rows that have it, then as `SET/name` over those of each named set.

    `weight` is the key of what each row counts for.
    """
    groups: dict[str, list[Mapping[str, Any]]] = defaultdict(list, {"": list(rows)})
    for row in rows:
        if row["set"]:
            groups[f"{row['set']}/"].append(row)
    means = {}
    for prefix, group in groups.items():
        for name in names:
            if having := [row for row in group if name in row]:
                weights = [row[weight] for row in having] if weight else None
                means[prefix + name] = fmean([row[name] for row in having], weights)
    return means
