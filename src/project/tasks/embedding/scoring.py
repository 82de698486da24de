"""Scoring an embedder: every query of a split against every document of that split."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from project import terminal
from project.data.collator import Collator
from project.data.loader import Loader, chunked
from project.data.rows import Item, Pair
from project.models.backbone import Backbone
from project.models.embedder import embed
from project.models.settings import Readout
from project.tasks import ranks
from project.tasks.embedding.gradcache import Chunk
from project.tasks.embedding.metrics import METRICS, ranking_metrics, spread
from project.tasks.embedding.retrieval import Retrieval
from project.tasks.tuner import Scores

Entry = tuple[int, Item, str]
"""A place in the matrix of queries and then documents, the item there, and its instruction."""

_SCORES_PER_BLOCK = 2**22
_COLLAPSED = 1e-4


def entries_of(retrieval: Retrieval, readout: Readout) -> list[Entry]:
    sides = [(retrieval.queries, readout.query_instruction), (retrieval.documents, readout.document_instruction)]
    entries = [(item, instruction) for items, instruction in sides for item in items]
    return [(place, *entry) for place, entry in enumerate(entries)]


def prepare_chunk(collator: Collator, entries: Sequence[Entry]) -> Chunk:
    return Chunk([entry[0] for entry in entries], [collator.prepare(item, told) for _, item, told in entries])


@torch.no_grad()
def score_pairs(
    backbone: Backbone, readout: Readout, pairs: Sequence[Pair], chunk_size: int, workers: int, label: str
) -> Scores:
    retrieval = Retrieval.of(pairs)
    sizes = [len(retrieval.queries), len(retrieval.documents)]
    entries = entries_of(retrieval, readout)[ranks.share()]
    entries.sort(key=lambda entry: (len(entry[1].pictures), len(entry[1].text)))
    embeddings = torch.zeros(sum(sizes), backbone.width, device=backbone.device)
    backbone.eval()
    with terminal.progress(label, len(entries)) as advance:
        for chunk in Loader(chunked(entries, chunk_size), partial(prepare_chunk, backbone.collator), workers):
            embeddings[chunk.places] = embed(backbone, chunk.items, readout.pooling)
            advance(len(chunk.items))
    queries, documents = ranks.add_up(embeddings).cpu().split(sizes)
    return score_embeddings(queries, documents, retrieval)


def score_embeddings(queries: Tensor, documents: Tensor, retrieval: Retrieval) -> Scores:
    size = max(1, _SCORES_PER_BLOCK // len(documents))
    # Equal documents are scored once: a matrix product may round equal columns differently, and so break their tie.
    distinct, column = documents.nan_to_num().unique(dim=0, return_inverse=True)
    distinct[column[~documents.isfinite().all(1)]] = torch.nan
    blocks = [
        ranking_metrics((queries[block] @ distinct.T)[:, column], torch.from_numpy(retrieval.relevance(block)))
        for block in (slice(start, start + size) for start in range(0, len(queries), size))
    ]
    values = {name: torch.cat([block[name] for block in blocks]) for name in METRICS}
    rows = [dict(zip(METRICS, row, strict=True)) for row in torch.stack(list(values.values()), 1).tolist()]
    warnings = []
    if min(len(queries), len(documents)) > 1 and (found := spread(queries, documents)) < _COLLAPSED:
        warnings.append(
            f"the embeddings have collapsed: scores hardly depend on the pairing (they vary by {found:.0e}). "
            "Lower optimizer.lr, raise collator.image_size, or check task.pooling and the instructions."
        )
    return Scores({name: float(each.mean()) for name, each in values.items()}, rows, tuple(warnings))
