"""Strategies whose result is a linear combination of the inputs.

Each maps the inputs' inner products (k, k) and their weights (k, summing to one) to k coefficients, all in fp64. It
never sees a tensor, and serves adapters and full weights alike.
"""

import math

import torch
from torch import Tensor

PARALLEL = 0.9995
"""Above this |cos θ|, sin θ is too small to divide by."""
CANCELLED = 1e-6
"""A sum this much shorter than its terms is rounding noise, and has no direction."""
_MOST_STEPS, _SETTLED = 1000, 1e-12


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


def karcher(gram: Tensor, weights: Tensor) -> Tensor:
    """The direction with the least weighted sum of squared angles to the inputs, at their mean length.

    A zero update has no direction, and only shortens the result. Opposed inputs have no such mean, and are averaged.
    """
    lengths, between = _lengths(gram), cosines(gram)
    shares = weights * (lengths > 0)
    if norm(between, shares) <= CANCELLED * shares.sum():
        return weights
    shares = shares / shares.sum()
    mean = shares / norm(between, shares)  # as a combination of the inputs' unit vectors
    for _ in range(_MOST_STEPS):
        towards = torch.where(shares > 0, between @ mean, 1.0).clamp(-1, 1)
        if towards.min() < -PARALLEL:
            return weights
        pull = shares / torch.sinc(towards.acos() / math.pi)  # wᵢ·θᵢ / sin θᵢ
        step = pull - (pull @ towards) * mean  # the mean of the tangents that lead to the inputs
        angle = norm(between, step)
        if angle < _SETTLED:
            break
        mean = math.cos(angle) * mean + math.sin(angle) / angle * step
        mean = mean / norm(between, mean)
    return torch.where(lengths > 0, mean * (weights @ lengths) / lengths, 0.0)


def model_stock(gram: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean, shrunk towards the base by how little the inputs agree.

    With equal weights the factor is k·cos θ / (1 + (k−1)·cos θ), for the mean cosine between two inputs. The cosine
    estimates the share of an update that is signal, so below zero it counts as zero.
    """
    pairs = weights.outer(weights).fill_diagonal_(0)
    if not pairs.any():
        return weights
    signal = ((pairs * cosines(gram)).sum() / pairs.sum()).clamp(min=0)
    return weights * signal / (signal + (1 - signal) * weights.square().sum())


def cosines(gram: Tensor) -> Tensor:
    """Between each pair of inputs, (k, k). A zero update is orthogonal to every other."""
    scale = _lengths(gram).outer(_lengths(gram))
    return torch.where(scale > 0, gram / scale, 0.0).clamp(-1, 1).fill_diagonal_(1)


def norm(gram: Tensor, coefficients: Tensor) -> float:
    """Frobenius norm of a combination of the inputs."""
    return float((coefficients @ gram @ coefficients).clamp(min=0).sqrt())


def _lengths(gram: Tensor) -> Tensor:
    return gram.diagonal().clamp(min=0).sqrt()


def _arc(cosine: float | None, t: float) -> tuple[float, float]:
    if cosine is None or abs(cosine) > PARALLEL:
        return 1 - t, t
    theta = math.acos(cosine)
    return math.sin((1 - t) * theta) / math.sin(theta), math.sin(t * theta) / math.sin(theta)


def _cosine(gram: Tensor, x: Tensor, y: Tensor) -> float | None:
    """Of the angle between two combinations of the inputs; None if either is zero."""
    if any(norm(gram, v) <= CANCELLED * (v.abs() @ _lengths(gram)) for v in (x, y)):
        return None
    return float(x @ gram @ y) / (norm(gram, x) * norm(gram, y))
