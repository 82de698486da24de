import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from project.data.formats import read_rows
from project.data.images import Picture
from project.data.pairs import PAIR_FORMATS
from project.data.rows import Item, Pair, fingerprint
from project.errors import UserError
from tests.helpers import SAMPLES, write_jsonl

CAPTIONS = ["a red circle", "a blue square", "a green triangle", "an orange ring"]
PICTURES = [Picture.of(SAMPLES / f"img/{index}.png") for index in range(4)]
EXPECTED = [
    Pair(Item((PICTURES[index], "Name the shape.")), Item((CAPTIONS[index],)), (Item((CAPTIONS[(index + 1) % 4],)),))
    for index in range(4)
]
GOOD = {"query_text": "q", "positive_text": "p"}


def read(file):
    return read_rows(file, PAIR_FORMATS, SAMPLES)


def records(name):
    return [json.loads(line) for line in (SAMPLES / f"{name}.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["own", "mmeb_train", "mmeb_hard_neg"])
def test_every_format_gives_the_same_rows_from_jsonl_and_parquet(tmp_path, name):
    pq.write_table(pa.Table.from_pylist(records(name)), tmp_path / "rows.parquet")
    assert read_rows(SAMPLES / f"{name}.jsonl", PAIR_FORMATS) == read(tmp_path / "rows.parquet") == EXPECTED


def test_images_embedded_in_parquet_are_the_same_as_their_files(tmp_path):
    rows = [row | {"query_image": {"bytes": (SAMPLES / row["query_image"]).read_bytes()}} for row in records("own")]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    assert fingerprint(read(tmp_path / "rows.parquet")) == fingerprint(EXPECTED) != fingerprint(EXPECTED[::-1])


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: ("\n" + text.replace("\n", "\n  \n")).encode(),
        lambda text: text.replace("img/", "img\\\\").encode(),
        lambda text: text.replace("query_text", " Query Text").encode(),
    ],
    ids=["bom", "utf-16", "crlf", "blank rows", "windows paths", "header case"],
)
def test_a_resaved_file_gives_the_rows_of_the_clean_one(tmp_path, resave):
    (tmp_path / "rows.jsonl").write_bytes(resave((SAMPLES / "own.jsonl").read_text()))
    assert read(tmp_path / "rows.jsonl") == EXPECTED


def test_captions_that_look_like_values_stay_as_written(tmp_path):
    cells = ['"NA"', '"null"', '"007"', '"1e5"', "0", "1.50", '"a\u2028b"']
    lines = "".join(f'{{"query_text": "q", "positive_text": {cell}}}\n' for cell in cells)
    (tmp_path / "rows.jsonl").write_text(lines, encoding="utf-8")
    assert [pair.positive.text for pair in read(tmp_path / "rows.jsonl")] == [cell.strip('"') for cell in cells]


def test_negatives_pair_by_position_and_may_lack_either_half(tmp_path):
    row = GOOD | {"negative_text": ["a", None, "c"], "negative_image": [None, ["img/0.png", "img/1.png"], "img/2.png"]}
    (pair,) = read(write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert [item.parts for item in pair.negatives] == [("a",), tuple(PICTURES[:2]), (PICTURES[2], "c")]


def test_only_a_formats_own_placeholder_marks_an_image(tmp_path):
    text = "is <image> like <|image_1|> this"
    rows = [
        {"qry": text, "qry_image_path": "img/0.png", "pos_text": "p"},
        {"query_text": text, "query_image": "img/0.png", "positive_text": "p"},
    ]
    mmeb, own = read(write_jsonl(tmp_path / "rows.jsonl", rows))
    assert mmeb.query.parts == ("is <image> like ", PICTURES[0], " this")
    assert own.query.parts == (PICTURES[0], text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"query_text": "q", "posi', "broken JSON"),
        (b"[1]", "not a JSON object"),
        (b'{"query_text": "caf\xe9", "positive_text": "p"}', "not UTF-8"),
        (b'{"query_text": "\\ud83d", "positive_text": "p"}', "surrogate"),
        (b'{"query_text": "q", "positive_text": "a", "positive_text": "b"}', "appears twice"),
        (b'{"question": "q", "reply": "p"}', r"columns \(question, reply\) match no format.*query_text"),
        (b'{"query_text": "q", "positive_text": " "}', "neither positive_text nor positive_image"),
        (b'{"query_text": "q", "positive_text": ["a", "b"]}', "positive_text holds a list"),
        (b'{"query_image": "img/9.png", "positive_text": "p"}', 'image "img/9.png" not found under .*data.image_root'),
        (b'{"query_image": "own.jsonl", "positive_text": "p"}', "not a known image format"),
        (b'{"query_image": "https://example.invalid/a.png", "positive_text": "p"}', "URLs are not fetched"),
        (b'{"qry": "<|image_1|> q", "qry_image_path": "", "pos_text": "p"}', "place of 1 image"),
        (json.dumps(GOOD | {"negative_text": ["a", "b"], "negative_image": "img/0.png"}).encode(), "by position"),
    ],
)
def test_a_bad_row_is_named_with_its_cause_and_a_count_of_the_rest(tmp_path, line, cause):
    (tmp_path / "rows.jsonl").write_bytes(b"\n".join([json.dumps(GOOD).encode(), line, line, line]))
    with pytest.raises(UserError, match=rf"rows.jsonl, row 2: .*{cause}.*2 more bad rows"):
        read(tmp_path / "rows.jsonl")


@pytest.mark.parametrize(("name", "cause"), [("a.jsonl", "no rows"), ("a.parquet", "not a whole"), ("a.xls", "not a")])
def test_an_empty_or_foreign_file_is_refused(tmp_path, name, cause):
    (tmp_path / name).touch()
    with pytest.raises(UserError, match=cause):
        read(tmp_path / name)


def test_a_misspelt_column_is_pointed_out(tmp_path, capsys):
    read(write_jsonl(tmp_path / "rows.jsonl", [GOOD | {"negative_texts": ["n"]}]))
    assert "not used: negative_texts" in capsys.readouterr().out
