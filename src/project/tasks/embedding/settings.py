"""The `task=embedding` config."""

from typing import Literal

from pydantic import PositiveFloat

from project.models.settings import Readout


class EmbeddingSettings(Readout):
    name: Literal["embedding"] = "embedding"
    temperature: PositiveFloat = 0.02
    symmetric: bool = False
    metric: Literal["recall_at_1", "recall_at_5", "mrr", "ndcg_at_10"] = "mrr"
