"""Merge strategies.

Each result is a linear combination of the inputs, so a strategy maps their inner products (k, k) and their weights
(k, summing to one) to k coefficients, all in fp64. It never sees a tensor, and serves adapters and full weights alike.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Strategy = Callable[[Tensor, Tensor], Tensor]

PARALLEL = 0.9995
"""Above this |cos θ|, sin θ is too small to divide by."""
CANCELLED = 1e-6
"""A sum this much shorter than its terms is rounding noise, and has no direction."""


def linear(gram: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean."""
    return weights


def slerp(gram: Tensor, weights: Tensor) -> Tensor:
    """Spherical interpolation. Each input in turn joins the result so far, at t = wᵢ / (w₀ + … + wᵢ)."""
    inputs = torch.eye(len(weights), dtype=torch.float64)
    result = inputs[0]
    for i in range(1, len(weights)):
        if weights[i] > 0:
            t = float(weights[i] / weights[: i + 1].sum())
            keep, take = _arc(_cosine(gram, result, inputs[i]), t)
            result = keep * result + take * inputs[i]
    return result


def norm(gram: Tensor, coefficients: Tensor) -> float:
    """Frobenius norm of a combination of the inputs."""
    return float((coefficients @ gram @ coefficients).clamp(min=0).sqrt())


def _arc(cosine: float | None, t: float) -> tuple[float, float]:
    if cosine is None or abs(cosine) > PARALLEL:
        return 1 - t, t
    theta = math.acos(cosine)
    return math.sin((1 - t) * theta) / math.sin(theta), math.sin(t * theta) / math.sin(theta)


def _cosine(gram: Tensor, x: Tensor, y: Tensor) -> float | None:
    """Of the angle between two combinations of the inputs; None if either is zero."""
    lengths = gram.diagonal().clamp(min=0).sqrt()
    if any(norm(gram, v) <= CANCELLED * (v.abs() @ lengths) for v in (x, y)):
        return None
    return float(x @ gram @ y) / (norm(gram, x) * norm(gram, y))
