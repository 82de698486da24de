"""A run's rows, read and checked before torch loads."""

from typing import Any

from project import terminal
from project.data.pairs import PAIR_FORMATS
from project.data.privileged.context import Lesson, build_lessons
from project.data.questions import question_formats
from project.data.rows import Pair
from project.data.splits import Splits, read_splits
from project.errors import UserError
from project.functions import UserFunction
from project.runs.config import RunConfig
from project.tasks.opsd.settings import SCORERS, OpsdSettings


def read_data(config: RunConfig) -> Splits[Any]:
    task = config.task
    splits: Splits[Any] = _lessons(config, task) if isinstance(task, OpsdSettings) else _pairs(config)
    if not config.model_profile.vision_tower:
        for row in (row for rows in splits.named().values() for row in rows):
            if any(item.pictures for item in row.items):
                raise UserError(
                    f"{row.origin} has an image, and {config.backbone.path} reads text only. "
                    "Set data.path to rows without images, or choose a backbone that sees."
                )
    return splits


def _pairs(config: RunConfig) -> Splits[Pair]:
    splits = read_splits(config.data, PAIR_FORMATS)
    documents = {item for pair in splits.train for item in pair.items[1:]}
    alone = config.data.batch_size == 1 and not any(pair.negatives for pair in splits.train)
    if alone or len(documents) < 2:
        raise UserError(
            "No query would ever meet a negative, so nothing could be learned. Use data.batch_size=2 or more with "
            "rows whose positives differ, or add hard negatives."
        )
    return splits


def _lessons(config: RunConfig, task: OpsdSettings) -> Splits[Lesson]:
    profile = config.privileged_profile
    assert profile is not None
    if task.scorer not in SCORERS:
        UserFunction(task.scorer)
    questions = read_splits(config.data, question_formats(profile.columns()))
    for split, rows in questions.named().items():
        unanswered = [question for question in rows if not question.answers]
        if unanswered and split == "train" and task.rollouts == "wrong":
            raise UserError(
                f"{unanswered[0].origin} has no answer ({len(unanswered)} such rows), so task.rollouts=wrong can't "
                "tell whether a rollout is wrong. Add the answers, or set task.rollouts=all."
            )
        if 0 < len(unanswered) < len(rows) and split != "train":
            terminal.say(f"{len(unanswered)} of {len(rows)} {split} rows have no answer; accuracy is over the rest.")
    lessons = {split: build_lessons(rows, profile, config.seed) for split, rows in questions.named().items()}
    return Splits(lessons["train"], lessons["val"], lessons["test"], questions.cut)
