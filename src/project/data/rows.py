"""Typed rows: what every file format is read into."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol

from project.data.images import Picture


@dataclass(frozen=True, slots=True)
class Item:
    """Text and pictures in reading order. Two items are equal when their text and their image content are."""

    parts: tuple[str | Picture, ...]

    @classmethod
    def of(cls, *parts: str | Picture) -> "Item":
        """Drops empty text and joins neighbouring text, so that equal content makes equal items."""
        joined: list[str | Picture] = []
        for part in parts:
            if isinstance(part, str) and joined and isinstance(joined[-1], str):
                joined[-1] += part
            elif part:
                joined.append(part)
        return cls(tuple(joined))

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def pictures(self) -> tuple[Picture, ...]:
        return tuple(part for part in self.parts if isinstance(part, Picture))

    @property
    def digest(self) -> str:
        return digest_of([part if isinstance(part, str) else [part.digest] for part in self.parts])


class Row(Protocol):
    """What splitting, batching and tracking need from a row of any task."""

    @property
    def origin(self) -> str:
        """The file and row, for messages."""

    @property
    def items(self) -> tuple[Item, ...]:
        """All that the model reads, starting with the item that asks."""

    @property
    def digest(self) -> str:
        """Changes whenever the row's content does."""


@dataclass(frozen=True, slots=True)
class Pair:
    query: Item
    positive: Item
    negatives: tuple[Item, ...] = ()
    origin: str = field(default="", compare=False)

    @property
    def items(self) -> tuple[Item, ...]:
        return (self.query, self.positive, *self.negatives)

    @property
    def digest(self) -> str:
        return digest_of([item.digest for item in self.items])


def digest_of(content: object) -> str:
    """A hash of JSON-like content that is the same in every process."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def fingerprint(rows: Iterable[Row]) -> str:
    """Equal for the same rows in the same order, whatever file or format they came from."""
    return digest_of([row.digest for row in rows])[:16]
