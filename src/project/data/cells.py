"""Cells to text, pictures and items."""

import math
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from project.data.images import Picture
from project.data.rows import Item
from project.errors import UserError


def is_absent(cell: Any) -> bool:
    """Null, NaN (which is how pandas spells null), blank text, or an empty list. The number 0 is present."""
    if isinstance(cell, str):
        return not cell.strip()
    return (
        cell is None or (isinstance(cell, float) and math.isnan(cell)) or (isinstance(cell, list | dict) and not cell)
    )


def as_list(cell: Any) -> list[Any]:
    return [] if is_absent(cell) else cell if isinstance(cell, list) else [cell]


def as_text(cell: Any, column: str) -> str:
    if is_absent(cell):
        return ""
    if isinstance(cell, bool):
        return str(cell).lower()
    if not isinstance(cell, str | int | float | Decimal):
        raise UserError(f"{column} holds a {type(cell).__name__}. It must be one piece of text.")
    try:
        return str(cell).encode().decode()
    except UnicodeError as error:
        raise UserError(f"{column} holds half of a Unicode surrogate pair. Remove it, or complete it.") from error


def interleave(text: str, pictures: list[Picture], placeholder: re.Pattern[str] | None, column: str) -> Item:
    """Puts each picture where its format's placeholder stands; with no placeholders, pictures come first."""
    first, *rest = placeholder.split(text) if placeholder else [text]
    if not rest:
        return Item.of(*pictures, text)
    if len(rest) != len(pictures):
        raise UserError(
            f"{column} marks the place of {len(rest)} image(s), but {len(pictures)} are given. Make the two agree."
        )
    return Item.of(first, *(part for pair in zip(pictures, rest, strict=True) for part in pair))


class Album:
    """Turns image cells into pictures, reading each file once."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._seen: dict[str, Picture] = {}

    def pictures(self, cell: Any, column: str) -> list[Picture]:
        """A cell is a path, bytes, the {bytes, path} that `datasets` writes, or a list of those."""
        found = []
        for source in as_list(cell):
            if isinstance(source, dict) and source.keys() & {"bytes", "path"}:
                source = source.get("bytes") or source.get("path")
            if isinstance(source, bytes):
                found.append(Picture.of(source))
            elif is_absent(source):
                continue
            elif isinstance(source, str):
                found.append(self._from_file(source))
            else:
                raise UserError(f"{column} holds a {type(source).__name__}. It must be an image's path or bytes.")
        return found

    def _from_file(self, name: str) -> Picture:
        if name not in self._seen:
            self._seen[name] = Picture.of(self._locate(name))
        return self._seen[name]

    def _locate(self, name: str) -> Path:
        if re.match(r"\s*(https?://|s3://|gs://|data:)", name):
            raise UserError(f'image "{name[:80]}" is a URL, and URLs are not fetched. Save it, and give its path.')
        for spelling in (name, name.strip().replace("\\", "/")):
            try:
                if (path := self._root / spelling).is_file():
                    return path
            except OSError:  # too long to be a path
                break
        raise UserError(f'image "{name[:200]}" not found under {self._root}. Fix the path, or set data.image_root.')
