"""What is known of a frozen weight that is split over ranks. `training/sharding/` splits and gathers them."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

SAMPLE = 4096
"""How many of a weight's first numbers tell one checkpoint from another."""
GATHERED = 2
"""Layers that a rank has room for beside its shards: the one at work, and an all-gather's buffer."""
_MARK = "vlmtune_shard"


@dataclass(frozen=True)
class Shard:
    layer: str | None
    """None for the embeddings and the output layer, which are never gathered."""
    ranks: int
    start: Tensor | None = None
    """The first numbers of the whole weight, unless the model is only laid out."""
    look_up: Callable[[Tensor], Tensor] | None = None
    """For those two: the rows of some tokens."""

    def mark(self, weight: Tensor) -> None:
        setattr(weight, _MARK, self)


def shard_of(weight: Tensor) -> Shard | None:
    return getattr(weight, _MARK, None)


def is_sharded(model: nn.Module) -> bool:
    return any(map(shard_of, model.parameters()))


def start_of(weight: Tensor) -> Tensor:
    """The same numbers, whether the weight is sharded or whole."""
    shard = shard_of(weight)
    return shard.start if shard and shard.start is not None else weight.data.flatten()[:SAMPLE]


def rows_of(weight: Tensor, ids: Sequence[int]) -> Tensor:
    """Those of some tokens, whether the weight is sharded or whole."""
    if (shard := shard_of(weight)) and shard.look_up:
        return shard.look_up(torch.tensor(ids, device=weight.device))
    return torch.stack([weight[token] for token in ids])


def spared_numbers(model: nn.Module) -> float:
    """How many fewer numbers a rank holds than the whole model has."""
    layers, spared = Counter[str | None](), 0.0
    for weight in model.parameters():
        if shard := shard_of(weight):
            layers[shard.layer] += weight.numel() if shard.layer else 0
            spared += weight.numel() * (1 - 1 / shard.ranks)
    return spared - GATHERED * max(layers.values(), default=0)
