"""Pairs as a retrieval problem: distinct queries, distinct documents, and which belong together."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass

import numpy as np

from project.data.rows import Item, Pair


def positives_by_query(pairs: Iterable[Pair]) -> dict[Item, set[Item]]:
    positives = defaultdict(set)
    for pair in pairs:
        positives[pair.query].add(pair.positive)
    return dict(positives)


@dataclass(frozen=True)
class Retrieval:
    queries: list[Item]
    documents: list[Item]
    pairs: np.ndarray
    """(rows, 2): each row's query and positive, as indices."""
    relevant: list[list[int]]
    """For each query, the documents that are right."""

    @classmethod
    def of(cls, pairs: Sequence[Pair], known: Mapping[Item, Set[Item]] | None = None) -> "Retrieval":
        """`known` gives each query's positives from a larger set that `pairs` were drawn from."""
        queries = _numbered(pair.query for pair in pairs)
        documents = _numbered(item for pair in pairs for item in (pair.positive, *pair.negatives))
        positives = known or positives_by_query(pairs)
        return cls(
            list(queries),
            list(documents),
            np.array([(queries[pair.query], documents[pair.positive]) for pair in pairs]),
            [sorted(documents[item] for item in documents.keys() & positives[query]) for query in queries],
        )

    def relevance(self, block: slice = slice(None)) -> np.ndarray:
        """(queries in the block, documents), true where the document is right."""
        relevant = self.relevant[block]
        mask = np.zeros((len(relevant), len(self.documents)), dtype=bool)
        for row, columns in zip(mask, relevant, strict=True):
            row[columns] = True
        return mask


def _numbered(items: Iterable[Item]) -> dict[Item, int]:
    return {item: index for index, item in enumerate(dict.fromkeys(items))}
