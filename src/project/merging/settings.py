"""What a user can set about a merge."""

import math
from collections.abc import Sequence
from typing import Literal

from pydantic import Field, model_validator

from project.errors import UserError
from project.settings import Settings


class MergeSettings(Settings):
    """How many checkpoints are merged, with what weights (None: equal), and to what rank (None: exact)."""

    top_k: int = Field(default=3, ge=1)
    weights: tuple[float, ...] | None = None
    rank: int | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _check_weights(self) -> "MergeSettings":
        if self.weights is not None:
            check_weights(self.weights)
        return self

    def check_for_run(self, strategy: "StrategySettings", *, full_weights: bool) -> None:
        """Refuses, before training, a merge that could not be done after it."""
        if self.weights is not None and len(self.weights) != self.top_k:
            raise UserError(
                f"merge.weights has {len(self.weights)} entries and merge.top_k is {self.top_k}. "
                "Give one weight for each checkpoint, best first."
            )
        if self.rank and full_weights:
            raise UserError("merge.rank is an adapter's rank, and lora=none tunes full weights. Remove one of them.")


class StrategySettings(Settings):
    """How the updates are combined."""

    name: Literal["slerp", "linear", "none"] = "slerp"


def check_weights(weights: Sequence[float]) -> None:
    """Refuses weights that can't be scaled into shares of one."""
    if not all(0 <= weight < math.inf for weight in weights) or not any(weights):
        raise UserError(
            f"merge.weights={list(weights)}: each weight must be a finite number of 0 or more, and one must be "
            "above 0. Correct them, or set merge.weights=null for equal weights."
        )
