"""What a set of scores came from: which runs, merged how, and scored on which rows. `compare` groups by this."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from project.config.schema import RunConfig, flatten
from project.core import folders
from project.core.errors import UserError
from project.core.settings import Settings
from project.data.rows import Row
from project.data.store import digest_of_fields
from project.runs.state import State
from project.tasks import registry

PROVENANCE = "provenance.json"
_NOT_SETTINGS = ("name", "choices", "parent_run_id", "trust_id", "warnings")


class RunOrigin(Settings):
    folder: str
    choices: dict[str, str]
    settings: dict[str, Any]
    """By dotted key, with `dtype`."""
    digests: dict[str, str]
    test_rows: str | None

    @classmethod
    def read(cls, run: Path) -> Self:
        """Runs none of the run's code, and does without its plugin."""
        values, state = RunConfig.read_values(run), State.read(run)
        if state is None:
            raise UserError(f"The run in {run} has not begun. Start it with python -m project.train resume={run}.")
        if registry.is_known(str(values.get("task", {}).get("name"))):
            values = RunConfig.parse(values).model_dump(mode="json")  # with the defaults that an older one lacks
        settings = flatten({key: value for key, value in values.items() if key not in _NOT_SETTINGS})
        return cls(
            folder=str(run.resolve()),
            choices=values["choices"],
            settings=settings | {"dtype": state.dtype},
            digests=state.digests,
            test_rows=state.test_rows,
        )

    def split_digest(self, split: str) -> str | None:
        """None with a shuffled context, which differs from seed to seed, as do the digests of its rows."""
        return None if self.settings.get("privileged_profile.shuffle") else self.digests.get(f"the {split} split")

    def was_extended_since(self) -> bool:
        """Whether the run's folder has been given more steps since this was read from it."""
        now = self.read(Path(self.folder))
        return now.settings.get("extended_from", []) != self.settings.get("extended_from", [])


class Provenance(Settings):
    """A scored merge stores this. It holds its runs' settings, so the runs may move or go."""

    runs: tuple[RunOrigin, ...]
    """All that could have been picked."""
    merge: dict[str, Any] | None = None
    """By dotted key, as they were asked for. A run has none, and a list has no `merge.top_k`."""
    listed: tuple[str, ...] = ()
    """Which models of their runs a list named, such as `model` or `last`."""
    test_rows: str | None = None
    """None if they are the runs' own."""

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Of a run, or of a scored merge."""
        if (folder / PROVENANCE).is_file():
            return cls.parse(folders.read_json(folder / PROVENANCE))
        return cls(runs=(RunOrigin.read(folder),))

    def write(self, folder: Path) -> None:
        folders.write_json(folder / PROVENANCE, self.model_dump(mode="json"))


def identify(rows: Sequence[Row]) -> str:
    """Equal for the same rows in the same order and sets, whatever a task adds to them."""
    return digest_of_fields(rows, "digest", "set")
