import itertools
import math

import pytest
import torch
from torch.nn.functional import normalize
from torchmetrics.functional import retrieval

from project.data.rows import Item, Pair
from project.tasks.embedding import scoring
from project.tasks.embedding.metrics import ranking_metrics
from project.tasks.embedding.retrieval import Retrieval
from project.tasks.embedding.scoring import score_embeddings


def pairs_of(*texts):
    return Retrieval.of([Pair(Item.of(query), Item.of(positive)) for query, positive in texts])


def test_metrics_equal_torchmetrics():
    generator = torch.Generator().manual_seed(0)
    scores = torch.rand(30, 40, generator=generator) + 0.1
    relevant = (torch.rand(30, 40, generator=generator) < torch.linspace(0, 0.4, 30)[:, None]) | torch.eye(
        30, 40
    ).bool()
    references = {
        "recall_at_1": lambda *row: retrieval.retrieval_hit_rate(*row, top_k=1),
        "recall_at_5": lambda *row: retrieval.retrieval_hit_rate(*row, top_k=5),
        "mrr": retrieval.retrieval_reciprocal_rank,
        "ndcg_at_10": lambda *row: retrieval.retrieval_normalized_dcg(*row, top_k=10),
    }
    for name, values in ranking_metrics(scores, relevant).items():
        expected = [float(references[name](*row)) for row in zip(scores, relevant, strict=True)]
        assert values.tolist() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_a_tie_counts_as_the_mean_over_every_order(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.randint(3, (1, 7), generator=generator).float()
    relevant = torch.randperm(7, generator=generator)[None] <= seed % 3
    orders = torch.tensor(list(itertools.permutations(range(7))))
    untied = ranking_metrics(scores + orders / 10, relevant.expand_as(orders))
    for name, value in ranking_metrics(scores, relevant).items():
        assert float(value) == pytest.approx(float(untied[name].mean()))


def test_a_collapsed_model_scores_chance_and_is_warned_of():
    same = normalize(torch.rand(1, 33, generator=torch.Generator().manual_seed(0))).expand(50, -1)
    scores = score_embeddings(same, same, pairs_of(*((f"q{i}", f"p{i}") for i in range(50))))
    assert scores.metrics["recall_at_1"] == pytest.approx(1 / 50)
    assert scores.metrics["mrr"] == pytest.approx(sum(1 / rank for rank in range(1, 51)) / 50)
    assert "collapsed" in scores.warnings[0]


@pytest.mark.parametrize("side", [0, 1])
def test_nan_embeddings_score_nan_and_not_full_marks(side):
    sides = [torch.eye(2), torch.eye(2)]
    sides[side][0] = torch.nan
    scores = score_embeddings(*sides, pairs_of(("a", "x"), ("b", "y")))
    assert all(map(math.isnan, scores.metrics.values()))


def test_rows_that_share_a_query_or_a_positive_are_not_each_others_negatives(monkeypatch):
    monkeypatch.setattr(scoring, "_SCORES_PER_BLOCK", 1)
    problem = pairs_of(("a", "x"), ("a", "y"), ("b", "z"), ("c", "z"))
    queries = normalize(torch.tensor([[1, 0.9, 0], [0, 0, 1], [0.1, 0, 1]]))
    scores = score_embeddings(queries, torch.eye(3), problem)
    assert scores.metrics == pytest.approx(dict.fromkeys(scores.metrics, 1))
    assert (len(scores.rows), scores.warnings) == (3, ())
