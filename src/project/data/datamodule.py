"""The order of training: which rows make up each optimiser step."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic

import numpy as np
from lightning import LightningDataModule

from project.data.formats import R
from project.data.loader import Loader


class Batches(Generic[R]):
    """The rows of a step follow from the seed and the step alone. An epoch's last batch may be short."""

    def __init__(self, rows: Sequence[R], batch_size: int, seed: int, prepare: Callable[[Sequence[R]], Any]) -> None:
        self._rows, self._batch_size, self._seed, self._prepare = rows, batch_size, seed, prepare
        self._steps_per_epoch = math.ceil(len(rows) / batch_size)
        self._epoch, self._order = -1, np.arange(0)

    def rows(self, step: int) -> list[R]:
        """Steps count from 0."""
        epoch, position = divmod(step, self._steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self._seed, epoch]).permutation(len(self._rows))
        start = position * self._batch_size
        return [self._rows[index] for index in self._order[start : start + self._batch_size]]

    def __call__(self, step: int) -> Any:
        return self._prepare(self.rows(step))


class DataModule(LightningDataModule):
    """Gives Lightning a whole run as one pass over its steps."""

    def __init__(self, batches: Batches[Any], steps: range, workers: int) -> None:
        super().__init__()
        self._loader = Loader(steps, batches, workers)

    def train_dataloader(self) -> Loader[int, Any]:
        return self._loader

    def transfer_batch_to_device(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """The backbone pads and moves one chunk at a time."""
        return batch
