"""The embeddings and the output layer, split over the ranks by token.

They are never gathered: each is larger than a layer, and a loss uses the output layer once for every chunk of logits.
The ids or hidden states go to the ranks that hold the rows, and the embeddings or logits come back.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from project.training.sharding.exchange import Exchange, Service
from project.training.sharding.layer import padded

_ALIGNMENT = 64
"""Of a rank's number of tokens, so that a product's rounding doesn't depend on what other ranks have asked for."""


class ShardedVocabulary:
    """A frozen matrix (tokens, width). The weight becomes one NaN in its shape, so that no other use goes unseen."""

    def __init__(self, weight: nn.Parameter, exchange: Exchange, *, is_mapped: bool) -> None:
        """If it `is_mapped` from the checkpoint, rows take no memory until they are used, and a copy would."""
        self._exchange, self._ranks, self._tokens = exchange, exchange.mesh.size(), len(weight)
        self._each = each = padded(len(weight), _ALIGNMENT * self._ranks) // self._ranks
        self._dtype = weight.dtype
        mine = weight.data[exchange.mesh.get_local_rank() * each :][:each].to(exchange.device, copy=not is_mapped)
        weight.data = mine.new_full((), torch.nan).expand_as(weight)
        self._rows = exchange.offer(Service(mine.new_empty(0, dtype=torch.long), mine.__getitem__))
        self._logits = exchange.offer(Service(mine[:0], lambda hidden: pad(hidden @ mine.T, (0, each - len(mine)))))
        self._slopes = exchange.offer(Service(mine.new_empty(0, each), lambda slopes: slopes[:, : len(mine)] @ mine))

    def take_over(self, layer: nn.Module) -> None:
        """An `nn.Embedding` or `nn.Linear` whose weight this is."""
        layer.forward = self.look_up if isinstance(layer, nn.Embedding) else partial(self._project, layer)

    def look_up(self, ids: Tensor) -> Tensor:
        """The rows (…, width) of the matrix."""
        distinct, places = ids.unique(return_inverse=True)
        counts = (distinct // self._each).bincount(minlength=self._ranks).tolist()
        if (distinct >= self._tokens).any():
            raise IndexError(f"token {int(distinct[-1])} is not among the model's {self._tokens}")
        return self._exchange.ask(self._rows, distinct % self._each, counts)[places]

    def _project(self, layer: nn.Module, hidden: Tensor) -> Tensor:
        logits = _Project.apply(hidden.reshape(-1, hidden.shape[-1]).to(self._dtype), self)[:, : self._tokens]
        return (logits if layer.bias is None else logits + layer.bias).reshape(*hidden.shape[:-1], self._tokens)

    def logits_of(self, hidden: Tensor) -> Tensor:
        """(positions, width) to (positions, the tokens and their padding)."""
        parts = self._exchange.ask(self._logits, hidden.repeat(self._ranks, 1), [len(hidden)] * self._ranks)
        return torch.cat(parts.chunk(self._ranks), dim=1)

    def slopes_of(self, gradient: Tensor) -> Tensor:
        """The gradient by the hidden states, from that by the logits."""
        by_rank = torch.cat(gradient.chunk(self._ranks, dim=1))
        parts = self._exchange.ask(self._slopes, by_rank, [len(gradient)] * self._ranks)
        return parts.unflatten(0, (self._ranks, len(gradient))).sum(0, dtype=torch.float32).to(self._dtype)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, vocabulary: ShardedVocabulary) -> Tensor:
        ctx.vocabulary = vocabulary
        return vocabulary.logits_of(hidden)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.vocabulary.slopes_of(gradients[0]), None
