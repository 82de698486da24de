"""Finding the train, validation and test rows, and cutting the missing ones from train."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from project.data.formats import Format, R, read_rows
from project.data.rows import Row, digest_of
from project.data.settings import DataSettings
from project.data.tables import READERS
from project.errors import UserError

EMBEDDED_SETS = Path(__file__).parent / "sets"
_HELD_OUT_SHARE, _HELD_OUT_MOST = 0.1, 1000
_STEMS = {"train": "train", "val": "val.*?", "test": "test"}
_SHARD = r"-\d+-of-\d+(-[0-9a-f]+)?"


@dataclass(frozen=True)
class Splits(Generic[R]):
    train: Sequence[R]
    val: Sequence[R]
    test: Sequence[R]
    cut: tuple[str, ...] = ()
    """The splits that had no file of their own."""

    def named(self) -> dict[str, Sequence[R]]:
        return {"train": self.train, "val": self.val, "test": self.test}


def read_splits(data: DataSettings, formats: Sequence[Format[R]]) -> Splits[R]:
    rows = {
        split: [row for file in files for row in read_rows(file, formats, data.image_root, data.max_rows)]
        for split, files in _find_files(data).items()
    }
    missing = tuple(split for split in ("val", "test") if not rows[split])
    if missing:
        rows.update(_cut(rows["train"], missing, data.path))
    return Splits(rows["train"], rows["val"], rows["test"], missing)


def _find_files(data: DataSettings) -> dict[str, list[Path]]:
    for key in ("path", "val", "test", "image_root"):
        if (path := getattr(data, key)) and not path.exists():
            raise UserError(f"data.{key}: {path} does not exist. Check the path.")
    files = {"train": _files_of(data.path, "train", required=True)}
    for split, given in (("val", data.val), ("test", data.test)):
        if given:
            files[split] = _files_of(given, split, required=True)
        else:
            files[split] = _files_of(data.path, split, required=False) if data.path.is_dir() else []
    return files


def _files_of(path: Path, split: str, *, required: bool) -> list[Path]:
    if not path.is_dir():
        return [path]
    named = re.compile(f"{_STEMS[split]}({_SHARD})?", re.IGNORECASE)
    found = sorted(file for file in path.iterdir() if file.is_file() and file.suffix and named.fullmatch(file.stem))
    # A split in a form that we can't read must end in that error, not in a silent cut from train.
    files = [file for file in found if file.suffix.lower() in READERS] or found
    if len({re.sub(_SHARD, "", file.name) for file in files}) > 1:
        key = "path" if split == "train" else split
        names = ", ".join(file.name for file in files)
        raise UserError(f"{path} has several {split} files ({names}). Keep one, or name one with data.{key}.")
    if required and not files:
        raise UserError(f"{path} has no {split}.jsonl or {split}.parquet. Add one, or name the file itself.")
    return files


def _cut(rows: Sequence[R], splits: Sequence[str], path: Path) -> dict[str, list[R]]:
    """The cut depends on content alone, so that runs with different seeds are scored on the same rows."""
    groups = _groups(rows)
    if len(groups) <= len(splits):
        raise UserError(
            f"{path} has {len(groups)} different queries, too few to cut {' and '.join(splits)} rows from. "
            "Add rows, or set data.val and data.test."
        )
    wanted = min(max(1, round(len(rows) * _HELD_OUT_SHARE)), _HELD_OUT_MOST)
    held_out: dict[int, str] = {}
    for split in splits:
        free = [group for group in groups if group[0] not in held_out]
        taken: list[int] = []
        for group in free:
            if len(taken) + len(group) <= wanted:
                taken += group
        smallest = min(free, key=len)
        held_out.update(dict.fromkeys(taken or smallest, split))
    return {
        split: [row for index, row in enumerate(rows) if held_out.get(index, "train") == split]
        for split in ("train", *splits)
    }


def _groups(rows: Sequence[Row]) -> list[list[int]]:
    """Rows that must stay together, because their queries share an image or, having none, their text."""
    leader: dict[str, str] = {}

    def find(key: str) -> str:
        while leader.setdefault(key, key) != key:
            leader[key] = leader.setdefault(leader[key], leader[key])
            key = leader[key]
        return key

    keys = [[picture.digest for picture in row.items[0].pictures] or [row.items[0].digest] for row in rows]
    for shared in keys:
        roots = {find(key) for key in shared}
        leader.update(dict.fromkeys(roots, min(roots)))
    groups = defaultdict(list)
    for index, shared in enumerate(keys):
        groups[find(shared[0])].append(index)
    return [groups[root] for root in sorted(groups, key=digest_of)]
