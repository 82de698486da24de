"""Ways in which the model saw less than the user gave it, or its scores say less than they seem to."""

from typing import Any

from project.data.cutting import overlap
from project.data.splits import Splits
from project.models.backbone import Backbone
from project.runs.reading import tell_skipped
from project.runs.result import FEW_ROWS
from project.runs.run import Run
from project.runs.using import tell_cuts
from project.tasks import ranks

_HEAVY = 3
"""Shrinking each side by this factor or more loses small print and fine detail."""
_MANY = 0.1
_SAMPLE = 10_000
"""The rows of a split whose images are looked at."""
SKIPPED = "skipped.json"


def before_training(splits: Splits[Any], backbone: Backbone) -> list[str]:
    cautions = [*_shrunk_images(splits, backbone), *_overlaps(splits)]
    if splits.skipped:
        cautions.append(f"{tell_skipped(splits.skipped)} {SKIPPED} in the run's folder lists them all.")
    if len(splits.val) < FEW_ROWS:
        cautions.append(
            f"The validation split has {len(splits.val)} row(s), too few to tell checkpoints apart, so the scores "
            "say little. Add rows, or set data.val."
        )
    return cautions


def cut_items(run: Run) -> set[str]:
    return set().union(*ranks.gather({item for backbone in run.tuner.backbones() for item in backbone.cut}))


def cut_text(run: Run) -> list[str]:
    cut = cut_items(run)
    run.tracker.metrics({"data/cut_items": len(cut)}, run.tuner.step)
    return [tell_cuts(len(cut), run.tuner.backbone, run.config.collator)] if cut else []


def _overlaps(splits: Splits[Any]) -> list[str]:
    cautions = []
    for name, rows in (("validation", splits.val), ("test", splits.test)):
        shared, same = overlap(splits.train, rows)
        if shared:
            cautions.append(
                f"{shared} of {len(rows)} {name} rows have a query whose image (or, with none, whose text) is in train "
                f"too, and {same} are the very same row, so {name} scores may be too high. Take them out of one split."
            )
    return cautions


def _shrunk_images(splits: Splits[Any], backbone: Backbone) -> list[str]:
    rows = (row for split in splits.named().values() for row in split[:: 1 + len(split) // _SAMPLE])
    pictures = {picture for row in rows for item in row.items for picture in item.pictures}
    if not pictures:
        return []
    areas = {picture: picture.size[0] * picture.size[1] for picture in pictures}
    largest = max(pictures, key=lambda picture: (areas[picture], picture.digest))
    budget = backbone.pixels_seen(largest)
    shrunk = sum(area >= _HEAVY**2 * budget for area in areas.values())
    if shrunk < _MANY * len(pictures):
        return []
    return [
        f"{shrunk} of {len(pictures)} images are shrunk {_HEAVY}× or more a side: the largest, {largest.size[0]}×"
        f"{largest.size[1]}, is seen at about {round(budget**0.5)} px. If detail matters, raise collator.image_size."
    ]
