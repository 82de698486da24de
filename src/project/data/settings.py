"""The `data` config group."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from project.settings import Settings

AbsolutePath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
"""So that a stored config means the same from any folder."""


class DataSettings(Settings):
    path: AbsolutePath
    val: AbsolutePath | None = None
    test: AbsolutePath | None = None
    image_root: AbsolutePath | None = None
    max_rows: PositiveInt | None = None
    batch_size: PositiveInt = 32
    chunk_size: PositiveInt | None = None
    workers: NonNegativeInt | None = None
