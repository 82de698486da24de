"""Algebra on low-rank updates. Only `pieces` and `factorise` meet an (out, in) matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from project.merging import dense


@dataclass(frozen=True)
class LowRank:
    """The update `up @ down`: up is (experts, out, r), down is (experts, r, in). A plain layer is one expert."""

    up: Tensor
    down: Tensor

    @property
    def rank(self) -> int:
        return self.down.shape[1]

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.up.shape[0], self.up.shape[1], self.down.shape[2]

    def pieces(self) -> Iterator[Tensor]:
        """The dense update, flat, some rows at a time."""
        for up, down in zip(self.up, self.down, strict=True):
            for rows in up.split(max(1, dense.PIECE // down.shape[1])):
                yield (rows @ down).flatten()

    def double(self) -> "LowRank":
        return LowRank(self.up.double(), self.down.double())


def inner(x: LowRank, y: LowRank) -> Tensor:
    """Frobenius product of two updates, from two r×r products."""
    return ((x.up.mT @ y.up) * (x.down @ y.down.mT)).sum()


def gram(updates: Sequence[LowRank]) -> Tensor:
    """Every pair's inner product, (k, k). In fp64, because small angles live in the last digits of a cosine."""
    precise = [update.double() for update in updates]
    products = torch.zeros(len(updates), len(updates), dtype=torch.float64)
    for i, j in combinations_with_replacement(range(len(updates)), 2):
        products[i, j] = products[j, i] = inner(precise[i], precise[j])
    return products


def combine(updates: Sequence[LowRank], coefficients: Sequence[float]) -> LowRank:
    """Σ cᵢ·updateᵢ, exactly: the factors side by side. An update with cᵢ = 0 adds no rank."""
    terms = [(c, update) for c, update in zip(coefficients, updates, strict=True) if c and update.rank]
    if not terms:
        return with_rank(with_rank(updates[0], 0), 1)  # peft has no rank 0
    return LowRank(torch.cat([c * x.up for c, x in terms], dim=2), torch.cat([x.down for _, x in terms], dim=1))


def truncate(update: LowRank, rank: int) -> tuple[LowRank, float]:
    """The closest update of at most `rank` for each expert, and the squared Frobenius norm of what was cut."""
    if update.rank <= rank:
        return update, 0.0
    left, left_core = torch.linalg.qr(update.up)
    right, right_core = torch.linalg.qr(update.down.mT)
    u, values, vh = torch.linalg.svd(left_core @ right_core.mT, full_matrices=False)
    root = values[:, :rank].sqrt()  # shared evenly, so that neither factor underflows in half precision
    kept = LowRank(left @ u[:, :, :rank] * root[:, None, :], root[:, :, None] * vh[:, :rank] @ right.mT)
    return kept, float(values[:, rank:].double().square().sum())


def factorise(matrices: Tensor, rank: int) -> tuple[LowRank, float]:
    """As `truncate`, for a dense update (experts, out, in).

    The singular vectors of the shorter side are the eigenvectors of its Gram matrix. In fp64 that is more precise than
    an SVD in fp32, and it needs no second copy of the update.
    """
    if matrices.shape[1] > matrices.shape[2]:
        turned, cut = factorise(matrices.mT, rank)
        return LowRank(turned.down.mT, turned.up.mT), cut
    ups, downs, cut = [], [], 0.0
    for matrix in matrices:
        products = torch.zeros(len(matrix), len(matrix), dtype=torch.float64)
        for columns in matrix.split(1024, dim=1):
            precise = columns.double()
            products.addmm_(precise, precise.T)
        squares, vectors = torch.linalg.eigh(products)  # smallest first
        left = vectors[:, -rank:].flip(1).float()
        right = left.T @ matrix
        root = right.norm(dim=1).sqrt()
        ups.append(left * root)
        downs.append(right / torch.where(root > 0, root, 1)[:, None])
        cut += float(squares[:-rank].sum().clamp(min=0))
    return LowRank(torch.stack(ups), torch.stack(downs)), cut


def with_rank(update: LowRank, rank: int) -> LowRank:
    """Pads the factors with zeros, or drops their last components, to reach `rank`."""
    extra = rank - update.rank
    pad = torch.nn.functional.pad
    return LowRank(pad(update.up, (0, extra)), pad(update.down, (0, 0, 0, extra)))
