import itertools

import pytest

from project.data.pairs import PAIR_FORMATS
from project.data.settings import DataSettings
from project.data.splits import EMBEDDED_SETS, read_splits
from project.errors import UserError
from tests.helpers import noise, write_jsonl


def text_rows(count, name="q"):
    return [{"query_text": f"{name}{index}", "positive_text": f"p{index}"} for index in range(count)]


def splits_of(path, **settings):
    return read_splits(DataSettings(path=path, **settings), PAIR_FORMATS)


def sizes(splits):
    return [len(rows) for rows in splits.named().values()]


@pytest.mark.parametrize(("count", "expected"), [(3, [1, 1, 1]), (100, [80, 10, 10]), (12000, [10000, 1000, 1000])])
def test_missing_splits_are_a_tenth_each_up_to_a_thousand(tmp_path, count, expected):
    splits = splits_of(write_jsonl(tmp_path / "rows.jsonl", text_rows(count)))
    assert sizes(splits) == expected
    assert len({*splits.train, *splits.val, *splits.test}) == count


def test_a_query_image_or_text_lands_in_one_split_only(tmp_path):
    for index in range(40):
        noise(index % 30, (4, 4)).save(tmp_path / f"{index}.png")  # ten are copies under another name
    rows = [{"query_image": f"{i % 40}.png", "query_text": f"q{i}", "positive_text": "p"} for i in range(80)]
    rows += [{"query_image": [f"{i}.png", f"{i + 1}.png"], "positive_text": "p"} for i in range(0, 30, 3)]
    rows += [{"query_text": f"t{i % 20}", "positive_text": f"p{i}"} for i in range(60)]
    splits = splits_of(write_jsonl(tmp_path / "rows.jsonl", rows)).named().values()
    keys = [{key for pair in split for key in pair.query.pictures or [pair.query.text]} for split in splits]
    assert all(keys)
    assert not any(first & second for first, second in itertools.combinations(keys, 2))


def test_a_folder_gives_its_splits_and_shards(tmp_path):
    for name, count in (("train-00000-of-00002", 6), ("train-00001-of-00002", 4), ("validation", 3)):
        write_jsonl(tmp_path / f"{name}.jsonl", text_rows(count, name))
    splits = splits_of(tmp_path)
    assert (sizes(splits), splits.cut) == ([9, 3, 1], ("test",))
    given = write_jsonl(tmp_path / "other.jsonl", text_rows(5))
    assert sizes(splits_of(tmp_path, val=given, test=given, max_rows=4)) == [8, 4, 4]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["rows.jsonl"], "has no train.jsonl"),
        (["train.jsonl", "val.jsonl", "valid.jsonl"], "several val files"),
        (["train.jsonl", "test.xlsx"], "test.xlsx is not a"),
    ],
)
def test_an_unclear_folder_is_refused(tmp_path, names, message):
    for name in names:
        write_jsonl(tmp_path / name, text_rows(20))
    with pytest.raises(UserError, match=message):
        splits_of(tmp_path)


def test_too_few_queries_to_cut_is_an_error(tmp_path):
    with pytest.raises(UserError, match="2 different queries.*data.val"):
        splits_of(write_jsonl(tmp_path / "rows.jsonl", text_rows(2) * 10))


def test_the_emoji_set_has_no_picture_or_name_twice():
    splits = splits_of(EMBEDDED_SETS / "emoji")
    assert sizes(splits) == [384, 100, 200]
    assert len({item for rows in splits.named().values() for pair in rows for item in pair.items}) == 2 * 684
