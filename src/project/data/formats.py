"""Records to typed rows. A format is recognised by its columns, and every row is checked."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from project import terminal
from project.data.cells import Album, is_absent
from project.data.rows import Row
from project.data.tables import Record, read_records
from project.errors import UserError

R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Format(Generic[R]):
    name: str
    marks: tuple[str, ...]
    """A record with any of these columns is in this format."""
    columns: tuple[str, ...]
    """Every column that `read` looks at."""
    read: Callable[[Record, Album, str], R]
    """Takes a record, the file's album, and the row's origin."""


def read_rows(
    file: Path, formats: Sequence[Format[R]], image_root: Path | None = None, max_rows: int | None = None
) -> list[R]:
    """Every row of a file, or one error that names the first bad row and counts the rest."""
    album = Album(image_root or file.parent)
    rows: list[R] = []
    problems: list[str] = []
    unused: set[str] = set()
    with terminal.progress(f"Checking {file.name}", None) as advance:
        for number, record in itertools.islice(read_records(file), max_rows):
            origin = f"{file}, row {number}"
            try:
                if isinstance(record, UserError):
                    raise record
                found = _recognise(record, formats)
                rows.append(found.read(record, album, origin))
                unused.update(name for name in record if name not in found.columns and not is_absent(record[name]))
            except UserError as error:
                problems.append(f"{origin}: {error}")
            advance()
    refuse_rows(problems)
    if not rows:
        raise UserError(f"{file} has no rows. Check that it is the right file.")
    if unused:
        terminal.say(f"Columns of {file.name} that are not used: {', '.join(sorted(unused))}")
    return rows


def refuse_rows(problems: Sequence[str]) -> None:
    if problems:
        rest = len(problems) - 1
        raise UserError(problems[0] + (f" ({rest} more bad row{'s' * (rest > 1)}.)" if rest else ""))


def _recognise(record: Record, formats: Sequence[Format[R]]) -> Format[R]:
    for candidate in formats:
        if record.keys() & candidate.marks:
            return candidate
    known = "; or ".join(f"{candidate.name} ({', '.join(candidate.columns[:6])})" for candidate in formats)
    raise UserError(
        f"its columns ({', '.join(record)}) match no format of this task. Check task=, or rename them to {known}."
    )
