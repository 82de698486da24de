"""The distillation loss and its backward pass, in memory that doesn't grow with tokens × vocabulary."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from project.tasks.opsd.divergence import Divergence

LOGITS_PER_CHUNK = 2**23
_LOGITS_IN_CACHE = 2**20
"""The divergence goes over its inputs dozens of times, so a CPU gives it blocks of a chunk that stay in its cache."""


@dataclass(frozen=True)
class Totals:
    """Detached and unscaled, in fp32."""

    loss: Tensor  # the sum over positions
    entropy: Tensor  # the student's, at the loss temperature, summed over positions
    losses: Tensor  # (positions,)


def _unscaled(loss: Tensor) -> Tensor:
    return loss


def backward_in_chunks(
    hidden: Tensor,
    head: Callable[[Tensor], Tensor],
    teacher_hidden: Tensor,
    teacher_head: Callable[[Tensor], Tensor],
    tokens: Tensor,
    divergence: Divergence,
    *,
    scale: Callable[[Tensor], Tensor] = _unscaled,
    positions_per_chunk: int | None = None,
) -> Totals:
    """Add the gradient of scale(sum of losses) to `head` and to whatever made `hidden`; with grad mode off, only score.

    `hidden` and `teacher_hidden` are the (positions, width) states that predict `tokens` (positions,), and each head
    turns its side's states into logits. The model below `hidden` gets one backward pass, however many chunks there
    are. `scale` is applied to each chunk's sum, so it must be linear, as a loss scaler or a division is.
    """
    losses, entropies = torch.zeros(2, len(hidden), dtype=torch.float32, device=hidden.device)
    if len(hidden) == 0:
        return Totals(losses.sum(), entropies.sum(), losses)
    trains_model = hidden.requires_grad and torch.is_grad_enabled()
    size = positions_per_chunk or max(1, LOGITS_PER_CHUNK // head(hidden[:1].detach()).shape[-1])
    gradients = []
    for start in range(0, len(hidden), size):
        chunk = slice(start, start + size)
        states = hidden[chunk].detach().requires_grad_(trains_model)
        logits = head(states)
        with torch.no_grad():
            teacher_logits = teacher_head(teacher_hidden[chunk])
        block = max(1, _LOGITS_IN_CACHE // logits.shape[-1]) if logits.is_cpu else size
        blocks = [each.split(block) for each in (logits, teacher_logits, tokens[chunk])]
        chunk_losses = torch.cat(list(map(divergence, *blocks)))
        if chunk_losses.requires_grad:
            scale(chunk_losses.sum()).backward()
        if states.grad is not None:
            gradients.append(states.grad)
        losses[chunk], entropies[chunk] = chunk_losses.detach(), torch.cat(list(map(divergence.entropy, blocks[0])))
    if trains_model:
        hidden.backward(torch.cat(gradients))
    return Totals(losses.sum(), entropies.sum(), losses)
