"""Pairs of a query and a document to one logit each."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from project.core import terminal
from project.core.errors import UserError
from project.data.collate.collator import Collator
from project.data.collate.pair_collator import PairCollator
from project.data.collate.prepared import Prepared
from project.data.loader import Loader, chunked
from project.data.rows import Item
from project.models.backbone import Backbone
from project.models.embedder import by_likeness, passes_for
from project.models.inputs import as_items, warn_of_cuts
from project.models.memory import PassSize
from project.models.shards import rows_of

ItemPair = tuple[Item, Item]


def prepare_pairs(collator: Collator, pairs: Iterable[ItemPair]) -> list[Prepared]:
    assert isinstance(collator, PairCollator), "the model is no reranker"
    return collator.prepare_pairs(pairs)


def answer_ids(backbone: Backbone) -> tuple[int, ...]:
    assert backbone.profile.head and isinstance(backbone.collator, PairCollator)
    return backbone.profile.head.answer_ids or backbone.collator.answer_ids


def pair_logits(backbone: Backbone, items: Sequence[Prepared], share: float = 1) -> Tensor:
    """(pairs,), in float32: a cross-encoder's one number, or a chat model's logit of yes less that of no."""
    if backbone.profile.classifies:
        return backbone.classify(items)[:, 0].float()
    hidden, mask = backbone(items, [share] * len(items))
    last = hidden[torch.arange(len(items), device=hidden.device), mask.sum(1) - 1]
    logits = _logits_of(backbone, last, answer_ids(backbone))
    return logits[:, 0] - logits[:, 1:].sum(1)


def _logits_of(backbone: Backbone, hidden: Tensor, ids: Sequence[int]) -> Tensor:
    """Of those tokens alone, and in float32, since in 16 bits many pairs would tie."""
    layer, config = backbone.model.get_output_embeddings(), backbone.model.config.get_text_config()

    def rows(tensor: Tensor) -> Tensor:
        return rows_of(tensor, ids).float()

    if isinstance(layer, torch.nn.Linear) and layer.weight.is_floating_point():
        logits = linear(hidden.float(), rows(layer.weight), None if layer.bias is None else rows(layer.bias))
    else:  # an adapter is on it, or it is quantised
        with backbone.autocast():
            logits = rows(layer(hidden).T).T
    logits = logits * (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    return (logits / cap).tanh() * cap if (cap := getattr(config, "final_logit_softcapping", None)) else logits


@torch.no_grad()
def score_pairs(
    backbone: Backbone,
    pairs: Sequence[ItemPair],
    passes: PassSize,
    workers: int = 0,
    advance: Callable[[int], None] = lambda _: None,
) -> Tensor:
    """(pairs,), on the CPU and in order. Neighbours of like length share a pass."""
    chunks, logits = chunked(by_likeness(pairs, len(pairs), passes), passes.rows), torch.empty(len(pairs))
    backbone.eval()
    loader = Loader(chunks, partial(_prepare, backbone.collator, pairs), workers)
    for places, prepared in zip(chunks, loader, strict=True):
        found = passes.map(lambda each: pair_logits(backbone, each).tolist(), prepared, passes.length)
        logits[places] = torch.tensor(found)
        advance(len(places))
    if not logits.isfinite().all():
        raise UserError("The reranker gives scores that are not numbers. Set dtype=float32, or check its weights.")
    return logits


def _prepare(collator: Collator, pairs: Sequence[ItemPair], places: Sequence[int]) -> list[Prepared]:
    return prepare_pairs(collator, map(pairs.__getitem__, places))


class Reranker:
    """What `project.load` gives for a reranker.

    A query or a document is a string or `{"text": …, "image": …}`; an image is a path, a PIL image or a list of them.
    """

    def __init__(self, backbone: Backbone) -> None:
        self._backbone, self._passes = backbone, PassSize.of(backbone)

    def predict(self, pairs: Iterable[Sequence[Any]], batch_size: int | None = None) -> np.ndarray:
        """A float32 logit for each (query, document). `batch_size` is the most pairs in one pass."""
        passes = passes_for(self._backbone, batch_size, self._passes)
        found = [_as_pair(pair, index) for index, pair in enumerate(pairs)]
        with warn_of_cuts(self._backbone), terminal.progress("Reranking", len(found)) as advance:
            return score_pairs(self._backbone, found, passes, 0, advance).numpy()


def _as_pair(pair: Any, index: int) -> ItemPair:
    if not isinstance(pair, list | tuple | np.ndarray) or len(pair) != 2:
        raise UserError(f"pairs[{index}] is {pair!r:.80}. Pass a list of pairs: [(query, document), …].")
    try:
        query, document = as_items(pair)
    except UserError as error:
        raise UserError(str(error).replace("items[", f"pairs[{index}][", 1)) from error
    return query, document
