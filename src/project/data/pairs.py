"""The formats that pairs come in."""

import re
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

from project.data.cells import Album, as_list, as_text, interleave
from project.data.formats import Format
from project.data.rows import Item, Pair
from project.data.tables import Record
from project.errors import UserError

Side = tuple[str, str]
"""The names of a text column and of the image column that goes with it."""


@dataclass(frozen=True)
class _Layout:
    query: Side
    positive: Side
    negatives: tuple[Side, ...]
    placeholder: re.Pattern[str] | None = None

    def as_format(self, name: str) -> Format[Pair]:
        return Format(name, self.query, (*self.query, *self.positive, *chain(*self.negatives)), self.read)

    def read(self, record: Record, album: Album, origin: str) -> Pair:
        query, positive = (self._required(record, side, album) for side in (self.query, self.positive))
        negatives = [item for side in self.negatives for item in self._listed(record, side, album)]
        return Pair(query, positive, tuple(negatives), origin)

    def _required(self, record: Record, side: Side, album: Album) -> Item:
        item = self._item(record.get(side[0]), record.get(side[1]), side, album)
        if not item.parts:
            raise UserError(f"it has neither {side[0]} nor {side[1]}. Fill one in, or remove the row.")
        return item

    def _listed(self, record: Record, side: Side, album: Album) -> list[Item]:
        texts, images = as_list(record.get(side[0])), as_list(record.get(side[1]))
        if texts and images and len(texts) != len(images):
            raise UserError(
                f"{side[0]} has {len(texts)} entries and {side[1]} has {len(images)}, but they pair by position. "
                "Put null where a negative has no text or no image."
            )
        items = (self._item(text, image, side, album) for text, image in zip_longest(texts, images))
        return [item for item in items if item.parts]

    def _item(self, text: Any, image: Any, side: Side, album: Album) -> Item:
        return interleave(as_text(text, side[0]), album.pictures(image, side[1]), self.placeholder, side[0])


PAIR_FORMATS = (
    _Layout(
        query=("query_text", "query_image"),
        positive=("positive_text", "positive_image"),
        negatives=(("negative_text", "negative_image"),),
    ).as_format("our own"),
    _Layout(
        query=("qry", "qry_image_path"),
        positive=("pos_text", "pos_image_path"),
        negatives=(("neg_text", "neg_image_path"), ("hard_neg_text", "hard_neg_image_path")),
        placeholder=re.compile(r"<\|image_\d+\|>\n?"),
    ).as_format("MMEB-train's"),
)
