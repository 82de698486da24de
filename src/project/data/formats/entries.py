"""The input of a command that writes one row for each that it reads."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from project.core.errors import UserError
from project.data.cells import Record, as_text, column_name
from project.data.files import sources
from project.data.files.tables import Table
from project.data.formats.base import Format, Formats, Place
from project.data.formats.checking import Checker
from project.data.formats.documents import Entry, Side, with_id, without_repeats
from project.data.formats.image_reader import ImageReader
from project.data.formats.layouts import IMAGE_COLUMNS, KNOWN_COLUMNS, TEXT_COLUMNS, Layout, layout_of
from project.data.formats.pairs import filled
from project.data.formats.questions import question_formats
from project.data.problems import BadRow, Problems
from project.data.rows import Item
from project.data.settings import InputSettings, SetSettings
from project.data.splits import Split

__all__ = ["Entry", "Side"]

_DATA_KEY = re.compile(r"\bdata\.(image_root|columns|fetch_urls|on_error)")


def read_side(settings: InputSettings, side: Side) -> Split[Entry]:
    """Each record with its query or its positive. Plain `text` and `image` columns make one item, for either side."""
    return read_entries(settings, side_formats(side), lambda: sources.whole(settings.input))


def side_formats(side: Side, columns_key: str = "columns", *, side_is_set: bool = True) -> Formats[Entry]:
    """`side_is_set` if the user chose it, with `side=`."""
    text, image, fix = f"{columns_key}.text", f"{columns_key}.image", "Check side=, or name" if side_is_set else "Name"
    advice = f"Nothing there holds a {side}. {fix} the columns: {text}=… or {image}=…."
    unused = f"Columns of {{file}} that are not embedded: {{columns}}. To choose, set {text}, {image} or both."
    return Formats(
        lambda columns, chosen: with_id(_recognise(side, columns, chosen - {"id"}), side, columns),
        KNOWN_COLUMNS | {"id"},
        advice,
        unused,
    )


def read_prompts(settings: InputSettings) -> Split[Entry]:
    """Each record with its question."""
    questions = question_formats(answers=False)

    def recognise(columns: Set[str], chosen: Set[str]) -> Format[Entry] | None:
        found = questions.recognise(columns, chosen)

        def read(record: Record, image_reader: ImageReader, place: Place) -> list[Entry]:
            assert found
            return [Entry.of(each.prompt, place) for each in found.read(record, image_reader, place)]

        return Format(found.columns, read) if found else None

    advice = "Name them: columns.prompt=…, and columns.image=… if there are images."
    formats = Formats(recognise, questions.known, advice, unused=None)
    return read_entries(settings, formats, lambda: sources.whole(settings.input))


def refuse_columns(entries: Iterable[Entry], added: Sequence[str], source: Path) -> None:
    """For a command that is about to add columns."""
    for name in {name for entry in entries for name in entry.record}:
        if column_name(name) in added:
            raise UserError(f"{source} has a column {name}, which this command would replace. Rename it.")


@contextmanager
def top_level_keys(columns_key: str = "columns") -> Iterator[None]:
    """For the commands that take `input=`, whose errors must not name keys under `data`."""
    try:
        yield
    except UserError as error:
        raise UserError(_at_top_level(str(error), columns_key)) from error


def read_entries(
    settings: InputSettings,
    formats: Formats[Entry],
    tables: Callable[[], Sequence[Table]],
    *,
    unique: bool = False,
    columns_key: str = "columns",
) -> Split[Entry]:
    """`columns_key` is the command's name for `settings.columns`."""
    source = SetSettings(path=settings.input, image_root=settings.image_root, columns=settings.columns)
    problems = Problems(skip=settings.on_error == "skip")
    checker = Checker(formats, problems, fetch_urls=settings.fetch_urls)
    with top_level_keys(columns_key):
        rows = checker.read(tables(), source)
        if unique:
            rows = without_repeats(rows, problems)[0]
        checker.check_found(settings.columns)
    return Split(rows, [BadRow(origin, _at_top_level(cause, columns_key)) for origin, cause in problems.skipped])


def _at_top_level(message: str, columns_key: str) -> str:
    return _DATA_KEY.sub(lambda key: columns_key if key[1] == "columns" else key[1], message)


def _recognise(side: Side, columns: Set[str], chosen: Set[str]) -> Format[Entry] | None:
    if (layout := layout_of(columns, chosen)) is None:
        return None
    image, text = (next(iter(names), "") for names in (layout.query, layout.positive))
    is_captions = image in ("", *IMAGE_COLUMNS) and text in ("", *TEXT_COLUMNS)
    if is_captions and (not (image and text) or (image, text) == ("image", "text") or chosen):
        plain = {name for name in (image, text) if name in chosen or not chosen}
        return Format(plain, partial(_plain, image * (image in plain), text * (text in plain))) if any(plain) else None
    wanted = layout.query if side == "query" else layout.positive
    return Format((*wanted, *layout.shared), partial(_one_side, layout, wanted, side)) if columns & {*wanted} else None


def _plain(image: str, text: str, record: Record, image_reader: ImageReader, place: Place) -> list[Entry]:
    item = Item.of(*image_reader.pictures(record.get(image), image), as_text(record.get(text), text))
    image_reader.refuse_file_names([item])
    return [Entry.of(filled([item], [name for name in (text, image) if name])[0], place)]


def _one_side(
    layout: Layout, wanted: tuple[str, ...], side: Side, record: Record, image_reader: ImageReader, place: Place
) -> list[Entry]:
    sides = layout.read({name: record[name] for name in (*wanted, *layout.shared) if name in record}, image_reader)
    items = filled([sides.query] if side == "query" else sides.positives, wanted)
    image_reader.refuse_file_names(items)
    if len(items) > 1:
        raise UserError(f"{wanted[0]} holds {len(items)} documents, and a row gets one embedding. Give each a row.")
    return [Entry.of(items[0], place)]
