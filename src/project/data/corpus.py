"""What `search` and `encode` read: documents or queries, with ids, from wherever they are."""

from collections.abc import Sequence, Set
from dataclasses import replace
from functools import partial
from pathlib import Path

from project.data.files import headerless, image_folders, sources
from project.data.files.collections import find_collection
from project.data.files.tables import Table, tables_in
from project.data.formats.base import Format, Formats
from project.data.formats.documents import Entry, Side, document_formats, id_column
from project.data.formats.entries import read_entries, side_formats
from project.data.formats.layouts import layout_of
from project.data.settings import InputSettings
from project.data.splits import Split


def read_corpus(settings: InputSettings) -> Split[Entry]:
    """A collection's, a table, a PDF, or a folder of pictures and PDFs."""
    return _read_with_ids(settings, "document", "columns")


def read_queries(settings: InputSettings, columns_key: str = "columns") -> Split[Entry]:
    """A collection's, a table, or lines of text with or without ids. `columns_key` is what sets their columns."""
    return _read_with_ids(settings, "query", columns_key)


def _read_with_ids(settings: InputSettings, side: Side, columns_key: str) -> Split[Entry]:
    collection = find_collection(settings.input)
    formats = formats_of(side, columns_key, in_collection=bool(collection))
    part = "corpus" if side == "document" else "queries"
    tables = partial(collection.tables, part) if collection else partial(_tables, settings.input)
    return read_entries(settings, formats, tables, unique=True, columns_key=columns_key)


def read_to_encode(settings: InputSettings, side: Side) -> Split[Entry]:
    """As those two, but a table's ids may repeat, and pictures with captions or in classes are pairs."""
    path = settings.input
    if is_corpus(path):
        return _read_with_ids(settings, side, "columns")
    formats = formats_of(side, captions_are_pairs=True, side_is_set=True)
    return read_entries(settings, formats, lambda: sources.whole(path) if path.is_dir() else _tables(path))


def is_corpus(path: Path) -> bool:
    """A collection, or a folder of documents."""
    return path.is_dir() and bool(find_collection(path) or _is_documents(path))


def _is_documents(folder: Path) -> bool:
    """Rather than pairs, or a table's pictures."""
    if any(image_folders.pictures_in(folder, image_folders.PDF)):
        return not _has_table(folder)
    is_pairs = any(tables_in(folder)) or image_folders.captioned(folder) or image_folders.classified(folder)
    return not is_pairs and any(image_folders.pictures_in(folder))


def _has_table(folder: Path) -> bool:
    return any(file.stem.lower() == "metadata" for file in tables_in(folder))


def _tables(path: Path) -> Sequence[Table]:
    if path.exists() and not (path.is_dir() and _has_table(path)) and (listed := image_folders.documents(path)):
        return [listed]
    return [headerless.texts(path)] if path.is_file() else sources.whole(path)


def formats_of(
    side: Side,
    columns_key: str = "columns",
    *,
    captions_are_pairs: bool = False,
    in_collection: bool = False,
    side_is_set: bool = False,
) -> Formats[Entry]:
    """A table of pairs gives one of its sides."""
    plain = document_formats(side, in_collection=in_collection)
    of_pairs = side_formats(side, columns_key, side_is_set=side_is_set)

    def recognise(columns: Set[str], chosen: Set[str]) -> Format[Entry] | None:
        layout, order = layout_of(columns, chosen - {"id"}), (plain, of_pairs)
        if layout and not layout.is_captions and columns & {*layout.positive}:
            return of_pairs.recognise(columns, chosen)
        if captions_are_pairs and layout and layout.positive and (layout.query or not id_column(side, columns)):
            order = (of_pairs, plain)
        return order[0].recognise(columns, chosen) or order[1].recognise(columns, chosen)

    return replace(of_pairs, recognise=recognise, known=plain.known | of_pairs.known)
