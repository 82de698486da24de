"""What a merge measured: angles, truncation error and warnings."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from project.merging.strategies import norm

GROWTH_TOLERANCE = 1.001
"""SLERP keeps equal norms equal, so rounding alone can put a result just above its inputs."""


@dataclass(frozen=True)
class Trace:
    """One tensor's merge: the inputs' inner products (k, k), their coefficients (k), and the squared norm cut off."""

    gram: Tensor
    coefficients: Tensor
    cut: float = 0.0


@dataclass(frozen=True)
class MergeReport:
    """The measured part of `merge.json`. Angles are in degrees."""

    weights: tuple[float, ...]
    """Scaled to sum to one."""
    rank: int | None
    """The largest in the result; None for full weights."""
    angles: tuple[tuple[float, ...], ...]
    """Between each pair of inputs, over the whole update."""
    tensor_angles: dict[str, float]
    """The min, median and max over tensors of the widest angle between two inputs."""
    truncation_error: float
    """Frobenius norm of what `rank` cut off, relative to the exact result."""
    warnings: tuple[str, ...]


def summarise(traces: Mapping[str, Trace], weights: Tensor, rank: int | None) -> MergeReport:
    """Sums the tensors' traces into one report."""
    whole = torch.stack([trace.gram for trace in traces.values()]).sum(dim=0)
    widest = [float(_angles(trace.gram).max()) for trace in traces.values() if trace.gram.any()] or [0.0]
    exact = sum(norm(trace.gram, trace.coefficients) ** 2 for trace in traces.values())
    cut = sum(trace.cut for trace in traces.values())
    return MergeReport(
        weights=tuple(weights.tolist()),
        rank=rank,
        angles=tuple(tuple(row) for row in _angles(whole).tolist()),
        tensor_angles={"min": min(widest), "median": statistics.median(widest), "max": max(widest)},
        truncation_error=min(cut / exact, 1.0) ** 0.5 if exact else 0.0,
        warnings=_growth_warnings(traces),
    )


def _angles(gram: Tensor) -> Tensor:
    """Pairwise, in degrees. A zero update is orthogonal to every other."""
    lengths = gram.diagonal().clamp(min=0).sqrt()
    scale = lengths.outer(lengths)
    cosines = torch.where(scale > 0, gram / scale, 0.0).clamp(-1, 1)
    return cosines.acos().rad2deg().fill_diagonal_(0)


def _growth_warnings(traces: Mapping[str, Trace]) -> tuple[str, ...]:
    growth = {
        name: norm(trace.gram, trace.coefficients) / largest**0.5
        for name, trace in traces.items()
        if (largest := float(trace.gram.diagonal().max())) > 0
    }
    grown = [name for name in growth if growth[name] > GROWTH_TOLERANCE]
    if not grown:
        return ()
    worst = max(grown, key=growth.__getitem__)
    return (
        f"The merged update outgrew every input in {len(grown)} of {len(traces)} tensors (most in {worst}, "
        f"{growth[worst]:.2f} times), because the inputs point in opposing directions with unequal norms. "
        "Check the merged model's score, or use merge=linear.",
    )
