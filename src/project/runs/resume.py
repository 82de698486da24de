"""What may differ when a run is carried on."""

import re
from collections.abc import Mapping
from pathlib import Path

from project.errors import UserError
from project.runs.config import RunConfig
from project.runs.state import State
from project.tasks.opsd.settings import SELF_TEACHERS

_MAY_CHANGE = {
    *("trainer.devices", "trainer.num_nodes", "trainer.checkpoint_minutes", "data.chunk_size", "data.workers"),
    *("tracking.uri", "tracking.experiment"),
    *("model", "backbone.path", "backbone.feature_cache_dir"),
}
_DATA_PATH = re.compile(r"data\.(sets\.[^.]+\.)?(path|val|test|image_root)")


def check_settings(saved: RunConfig, config: RunConfig, run: Path) -> None:
    before, after = saved.flat(), config.flat()
    changed = [key for key in before | after if before.get(key) != after.get(key) and key not in _MAY_CHANGE]
    changed = [key for key in changed if not _DATA_PATH.fullmatch(key)]
    if "task.teacher" in changed and not {before.get("task.teacher"), after.get("task.teacher")} & {*SELF_TEACHERS}:
        changed.remove("task.teacher")  # a moved path
    if changed:
        raise refusal({key: (before.get(key), after.get(key)) for key in changed}, run)


def refusal(changes: Mapping[str, tuple[object, object]], run: Path) -> UserError:
    listed = "; ".join(f"{key} was {before} and is now {after}" for key, (before, after) in changes.items())
    return UserError(
        f"The run in {run} can't be resumed with other settings: {listed}. Only the rank count, data.chunk_size, "
        "data.workers, tracking and moved paths may change. Drop the change, or start a new run."
    )


def check_contents(state: State, digests: Mapping[str, str], run: Path) -> None:
    if changed := [key for key, digest in digests.items() if state.digests.get(key) != digest]:
        raise UserError(
            f"The run in {run} can't be resumed, because the content of {' and '.join(changed)} is not what it "
            "started with. Point to the original, or start a new run."
        )
