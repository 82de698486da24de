"""One tensor of each input, met a piece at a time, so that memory doesn't grow with the tensor or with their number."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

PIECE = 1 << 16
"""Elements of each input that are held at once."""


@dataclass(frozen=True)
class Dense:
    name: str
    size: int
    inputs: Sequence[Callable[[], Iterable[Tensor]]]
    """Each gives its input's flat pieces in order, as often as it is called. All cut at the same places."""

    def blocks(self) -> Iterator[Tensor]:
        """The same piece of every input, (k, n), in fp64."""
        for pieces in zip(*(pieces_of() for pieces_of in self.inputs), strict=True):
            yield torch.stack([piece.double() for piece in pieces])

    def gram(self) -> Tensor:
        """Every pair's inner product, (k, k)."""
        products = torch.zeros(len(self.inputs), len(self.inputs), dtype=torch.float64)
        for block in self.blocks():
            products += block @ block.T
        return products


def joined(pieces: Iterable[Tensor], size: int) -> Tensor:
    """The whole flat tensor in fp32, without holding its pieces as well."""
    whole, start = torch.empty(size, dtype=torch.float32), 0
    for piece in pieces:
        whole[start : start + len(piece)] = piece
        start += len(piece)
    return whole
