"""The `task=embedding` config."""

from typing import Annotated, Literal

from pydantic import AfterValidator, NonNegativeFloat, PositiveFloat, PositiveInt

from project.models.settings import Readout

Dims = Annotated[tuple[PositiveInt, ...], AfterValidator(lambda dims: tuple(sorted(set(dims), reverse=True)))]


class EmbeddingSettings(Readout):
    name: Literal["embedding"] = "embedding"
    temperature: PositiveFloat = 0.02
    learn_temperature: bool = False
    symmetric: bool = False
    hardness: NonNegativeFloat = 0
    false_negative_margin: NonNegativeFloat | None = None
    matryoshka_dims: Dims = ()
    metric: Literal["recall_at_1", "recall_at_5", "mrr", "ndcg_at_10"] = "mrr"
