"""The gradient of a loss that needs a whole batch, in the memory of one chunk (GradCache, arXiv 2101.06983)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from project.data.collator import Prepared
from project.tasks import ranks


@dataclass(frozen=True)
class Chunk:
    places: list[int]
    """The rows of the whole batch's embedding matrix that these items fill."""
    items: list[Prepared]


def backward(
    embed: Callable[[list[Prepared]], Tensor],
    chunks: Sequence[Chunk],
    embeddings: Tensor,
    losses_of: Callable[[Tensor], Tensor],
    *,
    scale: Callable[[Tensor], Tensor],
    keep_graph: bool,
    loss_weights: Sequence[Tensor] = (),
) -> Tensor:
    """Returns `losses_of(embeddings)`, and adds this rank's share of the gradient of their scaled sum to the weights.

    `embeddings` starts as zeros. Every rank computes the whole loss on all ranks' embeddings, and carries the gradient
    back through its own chunks, so the shares add up to the gradient of one process. Without `keep_graph` each chunk is
    embedded a second time, with the same dropout. The gradient of `loss_weights`, which the loss itself uses, is the
    first rank's share alone.
    """
    seeds = torch.randint(2**62, (len(chunks),)).tolist()

    def run(chunk: Chunk, seed: int) -> Tensor:
        torch.manual_seed(seed)
        return embed(chunk.items)

    with torch.set_grad_enabled(keep_graph):
        parts = [run(chunk, seed) for chunk, seed in zip(chunks, seeds, strict=True)]
    for chunk, part in zip(chunks, parts, strict=True):
        embeddings[chunk.places] = part.detach()
    losses = losses_of(ranks.add_up(embeddings).requires_grad_())
    scale(losses.sum()).backward(inputs=[embeddings, *(loss_weights if ranks.is_first() else ())])
    gradient = embeddings.grad
    assert gradient is not None
    for chunk, seed, part in zip(chunks, seeds, parts, strict=True):
        live = part if keep_graph else run(chunk, seed)
        if live.requires_grad:  # text alone reaches no trained weight when only vision parts are tuned
            live.backward(gradient[chunk.places])
    return losses.detach()
