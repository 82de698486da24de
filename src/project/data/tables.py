"""Files to records: the one place that knows JSONL and Parquet."""

import codecs
import json
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from project.errors import UserError

Record = dict[str, Any]


def read_records(file: Path) -> Iterator[tuple[int, Record | UserError]]:
    """Yields each row's number, and its cells or what is wrong with it. A JSONL row's number is its line's."""
    reader = READERS.get(file.suffix.lower())
    if reader is None:
        raise UserError(f"{file} is not a {' or '.join(READERS)} file. Save it as one.")
    try:
        for number, record in reader(file):
            yield number, record if isinstance(record, UserError) else _by_column(list(record.items()))
    except OSError as error:
        raise UserError(f"{file} can't be read ({error.strerror or error}). Check the file.") from error


def _by_column(cells: list[tuple[str, Any]]) -> Record | UserError:
    """Column names ignore case, and spaces or hyphens in place of underscores."""
    record = {"_".join(name.lower().replace("-", " ").split()): cell for name, cell in cells}
    if len(record) < len(cells):
        return UserError("two columns have the same name, but for case or spaces. Rename one.")
    return record


def _jsonl(file: Path) -> Iterator[tuple[int, Record | UserError]]:
    # Bad bytes become lone surrogates, so that the row they are in can be named.
    with file.open(encoding=_encoding(file), errors="surrogateescape") as lines:
        try:
            for number, line in enumerate(lines, 1):
                if line := line.lstrip("\ufeff").strip(" \t\r\n\x1a"):
                    yield number, _json_record(line)
        except UnicodeError as error:
            raise UserError(f"{file} is not whole {lines.encoding} text. Save it as UTF-8.") from error


def _json_record(line: str) -> Record | UserError:
    try:
        line.encode()
        record = json.loads(line, parse_float=Decimal, object_pairs_hook=_without_repeats)  # 1.50 stays 1.50
    except UnicodeError:
        return UserError("the text is not UTF-8. Save the file as UTF-8.")
    except UserError as error:
        return error
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        return UserError(f"broken JSON ({cause}). Each line must hold one whole JSON object.")
    if not isinstance(record, dict):
        return UserError("not a JSON object. Each line must hold one whole JSON object.")
    return record


def _without_repeats(cells: list[tuple[str, Any]]) -> Record:
    record = dict(cells)
    if len(record) < len(cells):
        raise UserError("a key appears twice, so one value would be lost. Use a list for several values.")
    return record


def _encoding(file: Path) -> str:
    with file.open("rb") as handle:
        start = handle.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8"


def _parquet(file: Path) -> Iterator[tuple[int, Record | UserError]]:
    import pyarrow as pa  # slow to import, and most config mistakes are found without it
    import pyarrow.parquet as pq

    try:
        with file.open("rb") as handle:
            batches = pq.ParquetFile(handle).iter_batches(batch_size=256)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
    except pa.ArrowException as error:
        raise UserError(f"{file} is not a whole Parquet file ({error}). Write or download it again.") from error


READERS = {".jsonl": _jsonl, ".parquet": _parquet}
