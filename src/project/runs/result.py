"""A run's outcome, as `result.json` holds it."""

from pathlib import Path
from typing import Self

from project import folders
from project.settings import Settings

RESULT = "result.json"

Figures = dict[str, dict[str, float | None]]
"""One model's scores, by split and metric. A score that was not a number is null."""


class Result(Settings):
    task: str
    metric: str
    higher_is_better: bool
    chosen: str
    """Which of the scored models `model/` is."""
    mlflow_run_id: str | None
    best: str
    merged_from: tuple[str, ...]
    """Best first."""
    merged_rank: int | None
    scores: dict[str, Figures]
    """By model."""
    audit: dict[str, float | None]
    """What the task measured before training, such as its teacher's accuracy."""
    warnings: tuple[str, ...]

    @property
    def validation_score(self) -> float:
        score = self.scores[self.chosen]["val"][self.metric]
        return float("nan") if score is None else score

    @classmethod
    def read(cls, run: Path) -> Self:
        return cls.model_validate(folders.read_json(run / RESULT))

    def write(self, run: Path) -> None:
        folders.write_json(run / RESULT, self.model_dump(mode="json"))
