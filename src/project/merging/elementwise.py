"""Strategies that treat each element apart, and so need the dense updates. They yield the result's flat pieces."""

import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from project.merging.dense import Dense, joined


def ties(updates: Dense, weights: Tensor, density: float) -> Iterator[Tensor]:
    """Keeps each input's largest elements, elects a sign by their weighted sum, and averages those that have it."""
    cutoffs = torch.tensor([_cutoff(pieces(), updates.size, density) for pieces in updates.inputs])
    for block in updates.blocks():
        votes = weights[:, None] * block * (block.float().abs() >= cutoffs[:, None])
        agrees = torch.where(votes.sum(dim=0) >= 0, votes > 0, votes < 0)
        share = weights @ agrees.double()
        yield (votes * agrees).sum(dim=0) / torch.where(share > 0, share, 1)


def dare(updates: Dense, weights: Tensor, density: float, seed: int) -> Iterator[Tensor]:
    """Keeps each element with probability `density`, scales it to keep its expectation, and takes the weighted mean.

    Each tensor of each input has a random stream of its own, so neither the order of work nor the pieces matter.
    """
    tensor = zlib.crc32(updates.name.encode())
    streams = [np.random.default_rng([seed, index, tensor]) for index in range(len(weights))]
    for block in updates.blocks():
        kept = np.stack([stream.random(block.shape[1]) < density for stream in streams])
        yield weights @ (block * torch.from_numpy(kept)) / density


def _cutoff(pieces: Iterable[Tensor], size: int, density: float) -> float:
    """The smallest magnitude among the largest `density` of a tensor."""
    magnitudes = joined(pieces, size).abs_().numpy()
    place = size - max(1, round(density * size))
    magnitudes.partition(place)  # in place, where torch would copy it and add 64-bit indices
    return float(magnitudes[place])
