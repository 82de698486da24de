"""InfoNCE."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy


def info_nce(
    queries: Tensor, documents: Tensor, pairs: Tensor, relevant: Tensor, temperature: float, *, symmetric: bool = False
) -> Tensor:
    """The loss of each row, (rows,).

    `queries` (Q, width) and `documents` (D, width) are distinct unit vectors; the documents include hard negatives.
    `pairs` (rows, 2) holds each row's query and positive. `relevant` (Q, D) marks all that belong together, which are
    never each other's negatives. `symmetric` averages in the loss of picking the query, given the positive.
    """
    logits = queries @ documents.T / temperature
    query, positive = pairs.unbind(1)
    loss = _pick(logits[query], relevant[query], positive)
    if symmetric:
        loss = (loss + _pick(logits.T[positive], relevant.T[positive], query)) / 2
    return loss


def _pick(logits: Tensor, relevant: Tensor, target: Tensor) -> Tensor:
    also_right = relevant.scatter(1, target[:, None], False)
    return cross_entropy(logits.masked_fill(also_right, -torch.inf), target, reduction="none")
