import pytest

from project.data.datamodule import Batches
from project.data.loader import Loader
from project.errors import UserError


def test_each_epoch_has_every_row_once_in_a_new_order():
    batches = Batches(range(10), 4, 0, list)
    first, second = ([row for step in steps for row in batches(step)] for steps in (range(3), range(3, 6)))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


def test_a_steps_rows_depend_on_the_seed_and_the_step_alone():
    walked = Batches(range(10), 4, 0, list)
    steps = [walked(step) for step in range(8)]
    assert Batches(range(10), 4, 0, list)(7) == steps[7] != Batches(range(10), 4, 1, list)(7)


def refuse(job):
    raise UserError(f"job {job} is bad")


def test_a_mistake_found_in_a_worker_comes_back_without_a_traceback():
    with pytest.raises(UserError, match=r"^job 1 is bad$"):
        list(Loader([1, 2], refuse, workers=1))
